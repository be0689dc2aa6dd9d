//! Disks that fill up, and files that are tampered with during a run.

use std::collections::BTreeSet;

use doggedly_flaky::{Config, Reply, Server};

use crate::workspace::{RESULTS, STATE, Workspace, finish, wait_until};

fn answering(body_bytes: usize, latency: f64) -> Server {
    Server::with(Config { reply: Reply::ok("x".repeat(body_bytes)), latency, ..Config::default() })
}

/// Runs `script` with a disk of this size at `disk`. Then finishes the batch with room to spare.
fn on_a_small_disk(workspace: &Workspace, size: &str, batch: &str, script: &str) -> String {
    workspace.write(
        "small.sh",
        format!(
            "mkdir disk && mount -t tmpfs -o size={size} tmpfs disk || exit 99
             {script}
             echo halted with $?
             mount -o remount,size=1g disk && exec {batch}"
        ),
    );
    workspace.script("exec unshare --map-root-user --mount sh small.sh").exits(0).stdout
}

#[test]
fn a_disk_that_the_batch_fills_loses_no_response() {
    for (size, body_bytes, jobs) in [("1m", 3000, 600), ("6m", 100_000, 150), ("24m", 400_000, 100)]
    {
        let server = answering(body_bytes, 0.02);
        let workspace = Workspace::with_jobs(&server, jobs);
        let batch = "doggedly batch in.txt -X POST --state disk/state";
        let script = format!("{batch}; status=$?; test -s {RESULTS} && (exit $status)");
        assert_eq!(on_a_small_disk(&workspace, size, batch, &script), "halted with 3\n", "{size}");
        workspace.assert_results_once(jobs);
        assert_eq!(server.stats().requests, jobs as u64);
    }
}

#[test]
fn a_disk_that_something_else_fills_loses_no_response() {
    let server = answering(20_000, 0.2);
    let workspace = Workspace::with_jobs(&server, 1000);
    let batch = "doggedly batch in.txt -X POST -o disk/results";
    let script = format!(
        "{batch} & until test -s disk/results; do sleep 0.01; done; cat /dev/zero > disk/filler; wait $!"
    );
    assert_eq!(on_a_small_disk(&workspace, "64m", batch, &script), "halted with 3\n");
    assert_eq!(server.stats().requests, 1000);
}

#[test]
fn a_disk_that_holds_the_finished_batch_is_enough() {
    // The state and the results file take 40 MB each.
    let server = answering(1_000_000, 0.3);
    let workspace = Workspace::with_jobs(&server, 40);
    let batch = "doggedly batch in.txt -X POST -o disk/results";
    assert_eq!(on_a_small_disk(&workspace, "100m", batch, batch), "halted with 0\n");
    assert_eq!(server.stats().requests, 40);
}

#[test]
fn a_write_whose_file_finds_no_room_says_so() {
    let server = answering(200_000, 0.0);
    let workspace = Workspace::with_jobs(&server, 20);
    let batch = "doggedly batch in.txt -X POST -c 4 --save disk/files";
    let script = format!("{batch} --summary summary.json");
    on_a_small_disk(&workspace, "1m", &format!("sh -c '{batch}; test $? = 1'"), &script);
    let failures = workspace.failures();
    assert_eq!(workspace.summary()["failed"], failures.len());
    for failure in &failures {
        assert_eq!(failure["reason"], "unsafe");
        assert!(failure.to_string().contains("No space left"), "{failure}");
    }
    workspace.assert_results_once(20 - failures.len());
    assert_eq!(server.stats().requests, 20);
}

#[test]
fn nothing_done_to_the_files_lets_a_second_run_in() {
    let replace = |files| format!("for f in {files}; do if cp $f copy; then mv copy $f; fi; done");
    let (all, log) = ("in.results.*", format!("{STATE}-wal"));
    let restore_log = format!("while test -e {log}; do sleep 0.01; done; mv old {log}");
    for (tampering, flags) in [
        (format!("rm {STATE}-lock"), ""),
        (format!("rm {STATE}-* {RESULTS}"), ""),
        (format!("rm {STATE}"), ""),
        (format!("rm {all}"), ""),
        (format!("rm {all}"), "--fresh"),
        (replace(all), ""),
        (replace(STATE), ""),
        // SQLite would take any log of that name for its own.
        (format!("cp {log} old; {}; {restore_log}", replace(STATE)), ""),
        (format!("mv {STATE} moved"), "--state moved -o other"),
        (format!("ln {STATE} linked"), "--state linked -o other"),
    ] {
        let server = Server::with(Config { latency: 0.3, ..Config::default() });
        let workspace = Workspace::with_jobs(&server, 500);
        let first = workspace.spawn("batch in.txt -X POST -c 8");
        wait_until(|| server.stats().requests > 8);
        workspace.script(&tampering).exits(0);
        workspace.run(&format!("batch in.txt -X POST {flags}")).exits(2).says("in use");
        server.configure(Config::default());
        finish(first).exits(0);
        workspace.assert_results_once(500);
        assert_eq!(server.stats().requests, 500, "{tampering}");
    }
}

#[test]
fn a_run_whose_log_was_deleted_still_outlasts_a_kill() {
    for file in ["wal", "shm"] {
        let server = Server::with(Config { latency: 0.02, ..Config::default() });
        let workspace = Workspace::with_jobs(&server, 1000);
        let mut run = workspace.spawn("batch in.txt -X POST -c 4");
        wait_until(|| server.stats().requests > 20);
        let deleted = workspace.path(&format!("{STATE}-{file}"));
        std::fs::remove_file(&deleted).unwrap();
        wait_until(|| deleted.exists());
        let sent = server.stats().requests;
        wait_until(|| server.stats().requests > sent + 20);
        run.kill().unwrap();
        run.wait().unwrap();
        server.configure(Config::default());
        workspace.batch("in.txt -X POST");
        let paths: BTreeSet<_> = server.log().into_iter().map(|seen| seen.path).collect();
        assert_eq!(paths.len(), server.log().len());
        let in_doubt = workspace.failures().len();
        assert!(in_doubt <= 4, "{in_doubt} failed");
        workspace.assert_results_once(1000 - in_doubt);
    }
}
