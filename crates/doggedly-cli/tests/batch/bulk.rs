//! Batches whose results are large enough for the state's bulk file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use doggedly_flaky::{Reply, Server};

use crate::workspace::{RESULTS, STATE, Workspace, finish, json_lines, wait_until};

const JOBS: usize = 60;

fn bulk() -> String {
    format!("{STATE}-results-1")
}

/// Every fifth is small.
fn body(path: &str) -> String {
    path.repeat(if path.ends_with(['0', '5']) { 1 } else { 25_000 })
}

fn start(delay: u64) -> (Server, Workspace) {
    let server = Server::start();
    server
        .handle(move |seen| Some(Reply::ok(body(&seen.path)).delay(Duration::from_millis(delay))));
    let workspace = Workspace::with_jobs(&server, JOBS);
    (server, workspace)
}

#[track_caller]
fn assert_whole(workspace: &Workspace, jobs: usize) {
    workspace.assert_results_once(jobs);
    for result in workspace.results() {
        let url = result["url"].as_str().unwrap();
        assert!(result["text"] == body(&url[url.find("/job").unwrap()..]), "{url}");
    }
}

fn open(workspace: &Workspace, name: &str) -> File {
    File::options().write(true).open(workspace.path(name)).unwrap()
}

#[test]
fn results_are_restored_exported_and_redone_from_it() {
    let (server, workspace) = start(0);
    workspace.batch("in.txt -c 4").exits(0);
    let [state, bulk_file] = [STATE, &bulk()].map(|it| fs::metadata(workspace.path(it)).unwrap());
    assert!(state.len() < 5 << 20 && bulk_file.len() > 3 << 20);
    assert_eq!(bulk_file.permissions().mode() & 0o777, 0o600);
    let whole = workspace.read(RESULTS);
    for damage in ["rm", "truncate -s -1", "truncate -s 6000000"] {
        workspace.script(&format!("{damage} {RESULTS}")).exits(0);
        workspace.batch("in.txt").exits(0).says("restored");
        assert!(workspace.read(RESULTS) == whole, "{damage}");
    }
    let exported = workspace.run(&format!("export --state {STATE}")).exits(0).stdout;
    assert!(BTreeSet::from_iter(exported.lines()) == whole.lines().collect());
    assert_eq!(server.stats().requests, JOBS as u64);

    workspace.run(&format!("redo --state {STATE} --if '.line > 50'")).exits(0).says("10 jobs");
    workspace.batch("in.txt").exits(0);
    assert_whole(&workspace, JOBS);
    workspace.batch("in.txt --fresh --limit 2").exits(0);
    assert!(workspace.files(".").iter().all(|name| !name.contains(".old") && *name != bulk()));
}

#[test]
fn a_large_body_is_whole_in_its_line_whatever_falls_on_the_edges_of_its_parts() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut cases = Vec::new();
    for length in
        [0, 24 << 10, 48 << 10, 1 << 20, 44 * (24 << 10)].into_iter().flat_map(|it| it..it + 3)
    {
        let mut fill = |pieces: &[&str]| {
            let mut text = String::new();
            while text.len() < length {
                text += pieces[rng.usize(..pieces.len())];
            }
            text
        };
        let text = fill(&["words ", "\"", "\\", "\n", "\u{1b}", "é", "東京", "🙂", "🙂🙂🙂"]);
        cases.push(("text", serde_json::to_string(&text).unwrap(), text.into_bytes()));
        let indent = format!("\r\n{}1.10,", " \t".repeat(50));
        let json = format!("[{}0]", fill(&["\n  \"a  \\n\" ,", "[\n\n],", &indent, " null,"]));
        let line = String::from_iter(json.split(['\r', '\n']).map(str::trim_start));
        cases.push(("json", line, format!("\u{feff} {json}\n").into_bytes()));
        let bytes = Vec::from_iter((0..length).map(|_| rng.u8(..)).chain([0]));
        cases.push(("base64", format!("\"{}\"", BASE64_STANDARD.encode(&bytes)), bytes));
    }
    let server = Server::start();
    for (job, (.., body)) in cases.iter().enumerate() {
        server.script(&format!("/job/{job}"), [Reply::ok(body.clone())]);
    }
    let workspace = Workspace::with_jobs(&server, cases.len());
    workspace.batch("in.txt").exits(0);
    workspace.assert_results_once(cases.len());
    for (line, result) in workspace.read(RESULTS).lines().zip(workspace.results()) {
        let job = result["line"].as_u64().unwrap() as usize - 1;
        let (name, value, _) = &cases[job];
        assert!(line.ends_with(&format!(",\"{name}\":{value}}}")), "job {job}");
    }
}

#[test]
fn a_body_in_the_memory_of_an_earlier_one_has_nothing_of_it() {
    // The second fits where the first was, and the others do not.
    let bodies = [("a", 17 << 20), ("b", 15 << 20), ("c", 300_000), ("d", 2 << 20)];
    let bodies = bodies.map(|(letter, length)| letter.repeat(length));
    let server = Server::start();
    for (job, body) in bodies.iter().enumerate() {
        let reply = Reply::ok(body.clone()).delay(Duration::from_millis(200));
        server.script(&format!("/job/{job}"), [reply]);
    }
    let workspace = Workspace::with_jobs(&server, bodies.len());
    workspace.batch("in.txt -c 1").exits(0);
    let whole = workspace.read(RESULTS);
    for body in &bodies {
        let end = format!(",\"text\":\"{body}\"}}");
        assert_eq!(whole.lines().filter(|line| line.ends_with(&end)).count(), 1);
    }
    fs::remove_file(workspace.path(RESULTS)).unwrap();
    workspace.batch("in.txt").exits(0);
    assert!(workspace.read(RESULTS) == whole);
}

#[test]
fn a_long_row_is_stored_once_and_its_result_outlasts_a_change_to_it() {
    let server = Server::start();
    server.handle(|seen| Some(Reply::ok(seen.path.repeat(1 + seen.path.len() % 2 * 300))));
    let workspace = Workspace::new();
    let write = |note: &str| {
        let prompt = |row| String::from_iter((0..3000).map(|word| format!("w{row}x{word} ")));
        let rows = (0..200).map(|row| format!("{row},{},{note}", prompt(row)));
        workspace.write_lines("in.csv", ["id,prompt,note".to_owned()].into_iter().chain(rows));
    };
    let batch = format!("in.csv --id id --url {}", server.url("/job/{id}"));
    write("first");
    workspace.batch(&batch).exits(0);
    let size = |name: &str| fs::metadata(workspace.path(name)).map_or(0, |file| file.len());
    assert!(size(STATE) + size(&bulk()) < size("in.csv") * 5 / 4);
    let whole = workspace.read(RESULTS);
    for note in ["first", "second", "third"] {
        write(note);
        fs::remove_file(workspace.path(RESULTS)).unwrap();
        workspace.batch(&batch).exits(0);
        assert!(workspace.read(RESULTS) == whole, "{note}");
        let exported = workspace.run(&format!("export --state {STATE} --failed")).exits(0).stdout;
        let current = whole.replace(r#""note":"first""#, &format!(r#""note":"{note}""#));
        assert!(BTreeSet::from_iter(exported.lines()) == current.lines().collect(), "{note}");
    }
    assert_eq!(server.stats().requests, 200);
}

#[test]
fn an_edit_that_keeps_the_length_and_the_time_of_the_results_is_noticed() {
    let server = Server::start();
    let workspace = Workspace::with_jobs(&server, 5);
    workspace.batch("in.txt").exits(0);
    let (whole, file) = (workspace.read(RESULTS), open(&workspace, RESULTS));
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"201", whole.find("\"status\":").unwrap() as u64 + 9).unwrap();
    file.set_modified(modified).unwrap();
    workspace.batch("in.txt").exits(0).says("written anew");
    assert_eq!(workspace.read(RESULTS), whole);
}

#[test]
fn what_a_power_cut_takes_from_both_files_is_fetched_again() {
    for is_cut in [true, false] {
        let (server, workspace) = start(0);
        workspace.batch("in.txt -c 4").exits(0);
        let file = open(&workspace, &bulk());
        match is_cut {
            true => file.set_len(file.metadata().unwrap().len() - 200_000).unwrap(),
            false => file.write_all_at(&[0; 4096], 1 << 20).unwrap(),
        }
        fs::remove_file(workspace.path(RESULTS)).unwrap();
        workspace.batch("in.txt").exits(0).says("that no results file has");
        assert_whole(&workspace, JOBS);
        assert!((1..=2).contains(&(server.stats().requests - JOBS as u64)));
        assert_eq!(workspace.summary()["done"], JOBS);
    }
}

#[test]
fn damage_is_repaired_from_the_results_file() {
    let (server, workspace) = start(0);
    // Long rows, whose results are stored without them.
    let rows = (0..JOBS).map(|job| format!("{job},{}", format!("word{job} ").repeat(100)));
    workspace.write_lines("in.csv", ["id,note".to_owned()].into_iter().chain(rows));
    let batch = format!("in.csv --id id -X POST -c 4 --url {}", server.url("/job/{id}"));
    workspace.batch(&format!("{batch} --limit 30")).exits(0);
    workspace.script(&format!("cp {} old", bulk())).exits(0);
    workspace.batch(&batch).exits(0);
    let whole = workspace.run(&format!("export {RESULTS}")).exits(0).stdout;
    for damage in [
        "truncate -s 2000000 $f",
        ": > $f",
        "printf Q | dd of=$f bs=1 seek=2000000 conv=notrunc",
        "dd if=/dev/zero of=$f bs=4096 seek=100 count=100 conv=notrunc",
        "cp old $f",
    ] {
        workspace.script(&format!("f={}; {damage}", bulk())).exits(0);
        workspace.batch(&batch).exits(0).says("now restored from the results file");
        assert!(workspace.run(&format!("export {RESULTS}")).exits(0).stdout == whole, "{damage}");
        assert!(!workspace.batch(&batch).exits(0).stderr.contains("damaged"));
    }
    assert_eq!(server.stats().requests, JOBS as u64);
}

#[test]
fn a_changed_byte_costs_only_its_result() {
    let (server, workspace) = start(0);
    workspace.batch("in.txt -X POST -c 4").exits(0);
    open(&workspace, &bulk()).write_all_at(b"\0", 1 << 20).unwrap();
    fs::remove_file(workspace.path(RESULTS)).unwrap();
    let export = |flags| workspace.run(&format!("export --state {STATE} {flags}")).exits(2);
    assert_eq!(export("--format csv").stdout.lines().count(), 1 + JOBS - 1);
    let exported = export("").says("run the batch again");
    assert_eq!(json_lines(&exported.stdout).len(), JOBS - 1);

    let ran = workspace.batch("in.txt -X POST").exits(1);
    let [failure] = &workspace.failures()[..] else { panic!("{}", ran.stderr) };
    let id = failure["id"].as_str().unwrap();
    ran.says(&format!("such as that of {id};"));
    exported.says(id);
    assert_whole(&workspace, JOBS - 1);
    assert_eq!(server.stats().requests, JOBS as u64);
}

/// A run takes the file to be as it left it, just as it would after a fault of the disk.
#[test]
fn damage_that_only_a_reader_meets_is_repaired_by_the_next_run() {
    let (server, workspace) = start(0);
    server.handle(|seen| (seen.path != "/job/59").then(|| Reply::ok(body(&seen.path))));
    server.script("/job/59", [Reply::silence()]);
    let mut run = workspace.spawn("batch in.txt -X POST -c 4");
    wait_until(|| {
        workspace.path(RESULTS).exists()
            && workspace.read(RESULTS).matches('\n').count() == JOBS - 1
    });
    open(&workspace, &bulk()).write_all_at(b"\0", 1 << 20).unwrap();
    drop(server);
    assert_eq!(run.wait().unwrap().code(), Some(1));
    workspace.run(&format!("export {RESULTS}")).exits(2).says("run the batch again");
    workspace.batch("in.txt -X POST").exits(1).says("1 damaged result, now restored");
    workspace.run(&format!("export {RESULTS}")).exits(0);
}

#[test]
fn a_cut_line_is_not_trusted_and_the_advice_works() {
    let (server, workspace) = start(0);
    workspace.batch("in.txt -X POST -c 1 --limit 3").exits(0);
    workspace.script(&format!("rm {STATE}; truncate -s -10 {RESULTS}")).exits(0);
    let ran = workspace.batch("in.txt -X POST --trust-results").exits(2).says("line 3 is damaged");
    assert!(!ran.stderr.contains("same command"), "{}", ran.stderr);
    workspace.script(&format!("sed -i 3d {RESULTS} in.txt")).exits(0);
    workspace.batch("in.txt -X POST --trust-results").exits(0);
    assert_whole(&workspace, JOBS - 1);
    assert_eq!(server.stats().requests, JOBS as u64);
}

#[test]
fn a_write_whose_result_a_power_cut_took_is_not_sent_again() {
    let (server, workspace) = start(0);
    server.script("/job/59", [Reply::silence()]);
    server.handle(|seen| (seen.path != "/job/59").then(|| Reply::ok(body(&seen.path))));
    let mut run = workspace.spawn("batch in.txt -X POST -c 4");
    wait_until(|| {
        workspace.path(RESULTS).exists()
            && workspace.read(RESULTS).matches('\n').count() == JOBS - 1
    });
    run.kill().and_then(|()| run.wait()).unwrap();
    let file = open(&workspace, &bulk());
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    fs::remove_file(workspace.path(RESULTS)).unwrap();
    workspace.batch("in.txt -X POST").exits(1);
    assert_whole(&workspace, JOBS - 2);
    assert!(workspace.failures().iter().all(|failure| failure["reason"] == "unsafe"));
    assert_eq!(server.stats().requests, JOBS as u64);
}

#[test]
fn a_state_without_it_sends_nothing_until_it_is_back() {
    let (server, workspace) = start(0);
    workspace.batch("in.txt -c 4 --limit 50").exits(0);
    fs::rename(workspace.path(&bulk()), workspace.path("moved")).unwrap();
    workspace.batch("in.txt").exits(3).says("is missing; put it back");
    assert_eq!(server.stats().requests, 50);
    fs::rename(workspace.path("moved"), workspace.path(&bulk())).unwrap();
    workspace.batch("in.txt").exits(0);
    assert_whole(&workspace, JOBS);
    assert_eq!(server.stats().requests, JOBS as u64);
}

#[test]
fn it_is_put_back_if_it_is_deleted_or_replaced_during_a_run() {
    for tampering in ["rm $f", "cp $f copy; mv copy $f"] {
        let (server, workspace) = start(40);
        let run = workspace.spawn("batch in.txt -c 2");
        wait_until(|| workspace.path(&bulk()).exists());
        workspace.script(&format!("f={}; {tampering}", bulk())).exits(0);
        finish(run).exits(0);
        fs::remove_file(workspace.path(RESULTS)).unwrap();
        workspace.batch("in.txt").exits(0);
        assert_whole(&workspace, JOBS);
        assert_eq!(server.stats().requests, JOBS as u64);
    }
}

#[test]
fn kills_lose_no_result_and_repeat_no_write() {
    let (server, workspace) = start(5);
    for sent in [35, 42, 49] {
        let mut run = workspace.spawn("batch in.txt -X POST -c 2");
        wait_until(|| server.stats().requests >= sent);
        run.kill().and_then(|()| run.wait()).unwrap();
    }
    workspace.batch("in.txt -X POST");
    let in_doubt = workspace.failures().len();
    assert!(in_doubt <= 6, "{in_doubt} failed");
    assert_whole(&workspace, JOBS - in_doubt);
    let paths: BTreeSet<_> = server.log().into_iter().map(|seen| seen.path).collect();
    assert_eq!(paths.len(), server.log().len());
    let exported = workspace.run(&format!("export --state {STATE}")).stdout;
    assert_eq!(json_lines(&exported).len(), JOBS - in_doubt);
}
