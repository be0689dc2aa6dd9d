//! `doggedly get`, against servers that break every rule about ranges.

use std::process::Stdio;

use doggedly_flaky::{Config, Reply, Server};

use crate::support::{Folder, Ran, wait_until};

const OLD: &str = "0123456789";
const NEW: &str = "abcdefghij";
const OLD_SHA256: &str = "84d89877f0d4041efb6bf91a16f0248f2fd573e6af05c19f96bedb9f882f7882";

fn whole(content: &'static str, tag: &str) -> Reply {
    Reply::ok(content).header("etag", tag)
}

fn rest(content: &'static str, tag: &str, from: usize) -> Reply {
    let range = format!("bytes {from}-{}/{}", content.len() - 1, content.len());
    Reply::status(206).body(&content[from..]).header("etag", tag).header("content-range", range)
}

fn first_four() -> Reply {
    whole(OLD, "\"1\"").cut_after(4)
}

struct Case {
    folder: Folder,
    server: Server,
}

impl Case {
    fn new(replies: impl IntoIterator<Item = Reply>) -> Self {
        let server = Server::start();
        server.script("/f", replies);
        Self { folder: Folder::new(), server }
    }

    fn script(&self, flags: &str) -> String {
        format!("exec doggedly get $FAST {} -o file {flags}", self.server.url("/f"))
    }

    fn get(&self, flags: &str) -> Ran {
        self.folder.sh(&self.script(flags))
    }

    /// Asserts that the file, and nothing else, is there, and which range each request asked for.
    #[track_caller]
    fn has(&self, content: &str, ranges: &[&str]) {
        let log = self.server.log();
        let asked: Vec<_> = log
            .iter()
            .map(|seen| seen.header("range").unwrap_or("=").split_once('=').unwrap().1)
            .collect();
        assert_eq!((&*self.folder.text("file"), &*asked), (content, ranges));
        assert_eq!(self.folder.list(""), ["file"]);
    }

    #[track_caller]
    fn gives(self, content: &str, ranges: &[&str]) -> Self {
        self.get("").ends(0, "");
        self.has(content, ranges);
        self
    }
}

#[test]
fn resumes_under_a_strong_validator() {
    let case = Case::new([first_four(), rest(OLD, "\"1\"", 4)]).gives(OLD, &["", "4-"]);
    let second = &case.server.log()[1];
    assert_eq!(
        (second.header("if-range"), second.header("accept-encoding")),
        (Some("\"1\""), Some("identity"))
    );

    let dated = Reply::ok(OLD).header("last-modified", "Sun, 06 Nov 1994 08:49:37 GMT");
    Case::new([dated.cut_after(4), rest(OLD, "\"1\"", 4)]).gives(OLD, &["", "4-"]);
}

#[test]
fn starts_again_without_one() {
    let date = "Sun, 06 Nov 1994 08:49:37 GMT";
    let weak = whole(OLD, "W/\"1\"").header("last-modified", date);
    let just_written = Reply::ok(OLD).header("last-modified", date).header("date", date);
    for first in [Reply::ok(OLD), weak, just_written] {
        Case::new([first.cut_after(4), Reply::ok(NEW)]).gives(NEW, &["", ""]);
    }
}

#[test]
fn a_tag_from_the_second_of_the_last_change_counts_unless_it_is_made_of_that() {
    let date = "Sun, 06 Nov 1994 08:49:37 GMT";
    let fresh = |tag| whole(OLD, tag).header("last-modified", date).header("date", date);
    let tag = "\"781e5e245d69b566\"";
    let case = Case::new([fresh(tag).cut_after(4), rest(OLD, tag, 4), 304.into()]);
    case.gives(OLD, &["", "4-"]).get("").ends(0, "unchanged");
    for tag in ["\"2ebc98a1-a\"", "\"cyu8ipa\"", "\"10-784111777\""] {
        Case::new([fresh(tag).cut_after(4), whole(NEW, tag)]).gives(NEW, &["", ""]);
    }
}

#[test]
fn a_200_replaces_and_is_never_appended() {
    Case::new([first_four(), whole(OLD, "\"1\"")]).gives(OLD, &["", "4-"]);
    Case::new([first_four(), whole("ab", "\"2\"")]).gives("ab", &["", "4-"]);
}

#[test]
fn a_range_that_does_not_fit_is_never_joined() {
    let fitting = rest(NEW, "\"1\"", 4);
    let mut untagged = fitting.clone();
    untagged.headers.remove("etag");
    for misfit in [
        rest(NEW, "\"2\"", 4),
        rest(NEW, "\"1\"", 5),
        rest("abcdefghijk", "\"1\"", 4),
        untagged,
        fitting.clone().gzip(),
        fitting.clone().body("too long for its range"),
        fitting.header("content-range", "bytes 9-4/10"),
        Reply::status(416).header("content-range", "bytes */4"),
    ] {
        Case::new([first_four(), misfit, whole(NEW, "\"2\"")]).gives(NEW, &["", "4-", ""]);
    }
}

#[test]
fn an_earlier_or_shorter_range_than_asked_for_is_used() {
    Case::new([first_four(), rest(OLD, "\"1\"", 2)]).gives(OLD, &["", "4-"]);
    let short = rest(OLD, "\"1\"", 4).body("45").header("content-range", "bytes 4-5/10");
    Case::new([first_four(), short, rest(OLD, "\"1\"", 6)]).gives(OLD, &["", "4-", "6-"]);
}

#[test]
fn a_416_for_a_part_that_is_whole_is_a_success() {
    let case = Case::new([
        first_four(),
        404.into(),
        Reply::status(416).header("content-range", "bytes */10"),
    ]);
    case.get("").ends(1, "4 B are kept");
    // As a kill just before the rename leaves it.
    case.folder.write("file.doggedly-part", OLD);
    case.gives(OLD, &["", "4-", "10-"]);
}

#[test]
fn a_compressed_answer_gives_the_same_bytes_cut_or_not() {
    let packed = || whole(OLD, "\"1\"").gzip();
    let uncut = Case::new([packed()]);
    uncut.get("").ends(0, "");
    let bytes = uncut.folder.bytes("file");
    let range = format!("bytes 9-{}/{}", bytes.len() - 1, bytes.len());
    let rest = rest(OLD, "\"1\"", 0)
        .body(bytes[9..].to_vec())
        .header("content-range", range)
        .header("content-encoding", "gzip");
    let cut = Case::new([packed().cut_after(9), rest]);
    cut.get("").ends(0, "2 attempts");
    assert_eq!(cut.folder.bytes("file"), bytes);
}

#[test]
fn a_try_that_gets_further_is_not_counted() {
    let case = Case::new(
        [first_four()]
            .into_iter()
            .chain((4..9).map(|from| rest(OLD, "\"1\"", from).cut_after(1)))
            .chain([503.into(), rest(OLD, "\"1\"", 9)]),
    );
    case.get("--attempts 2").ends(0, "8 attempts");
    assert_eq!(case.folder.text("file"), OLD);
}

#[test]
fn a_restart_from_zero_is_counted() {
    let case = Case::new((1..10).map(|length| whole(OLD, "\"1\"").cut_after(length)));
    case.get("--attempts 3").ends(1, "does not send ranges");
    assert_eq!(case.server.stats().requests, 1 + 3);

    // Each version gets somewhere before the next one appears.
    let versions = (0..50).flat_map(|n| {
        [
            whole(OLD, &format!("\"{n}\"")).cut_after(2),
            rest(OLD, &format!("\"{n}\""), 2).cut_after(2),
        ]
    });
    let case = Case::new(versions);
    case.get("--attempts 3").ends(1, "no longer the same");
    assert!(case.server.stats().requests < 12);
}

#[test]
fn first_pieces_from_ever_new_paths_are_not_collected_for_ever() {
    let case = Case::new((0..100).map(|n| Reply::redirect(302, format!("/mirror/{n}"))));
    let piece = rest(OLD, "\"1\"", 0).body("01").header("content-range", "bytes 0-1/10");
    case.server.handle(move |_| Some(piece.clone()));
    case.get("--attempts 2").ends(1, "does not fit");
    assert_eq!(case.server.stats().requests, 8);
}

#[test]
fn a_killed_run_resumes_and_a_second_one_at_once_is_refused() {
    let case = Case::new([whole(OLD, "\"1\"").stall_after(4), rest(OLD, "\"1\"", 4)]);
    case.folder.write("file", "good");
    let mut child = case.folder.command(&case.script("")).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| case.folder.text("file.doggedly-part") == "0123");
    case.get("").ends(2, "already running");
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(case.folder.text("file"), "good");
    case.gives(OLD, &["", "4-"]);
}

#[test]
fn a_signal_keeps_the_progress() {
    let case = Case::new([whole(OLD, "\"1\"").stall_after(4), rest(OLD, "\"1\"", 4)]);
    let script = format!(
        "({}) & until [ -s file.doggedly-part ]; do sleep 0.01; done; kill $!; wait $!",
        case.script("")
    );
    case.folder.sh(&script).ends(143, "same command");
    case.gives(OLD, &["", "4-"]);
}

#[test]
fn a_part_from_another_url_is_not_continued_even_under_the_same_tag() {
    let case = Case::new([whole(NEW, "\"1\"")]);
    let other = case.server.script("/other", [first_four(), 404.into()]);
    case.folder.sh(&format!("doggedly get $FAST {other} -o file")).ends(1, "404");
    case.gives(NEW, &["", "4-", ""]);

    let case = Case::new([Reply::redirect(302, "/v1"), Reply::redirect(302, "/v2")]);
    case.server.script("/v1", [first_four()]);
    case.server.script("/v2", [whole(NEW, "\"1\"")]);
    case.gives(NEW, &["", "", "", ""]);
}

#[test]
fn an_expired_signed_url_is_fetched_afresh() {
    let case = Case::new([
        Reply::redirect(302, "{other}/blob?sig=1"),
        Reply::redirect(302, "{other}/blob?sig=2"),
    ]);
    case.server.script("/blob?sig=1", [first_four(), 403.into()]);
    case.server.script("/blob?sig=2", [rest(OLD, "\"1\"", 4)]);
    case.gives(OLD, &["", "", "", "4-"]);
}

#[test]
fn a_stop_between_two_hops_is_on_record() {
    let case = Case::new([Reply::redirect(302, "/later").retry_after(7200)]);
    case.get("--log log").ends(1, "1 attempt (throttled, retry_after_too_long)");
    let records = case.folder.records("log");
    assert_eq!((records.len(), case.server.log().len()), (1, 1));
    assert!(records[0]["status"] == 302 && records[0]["final_state"] == "retry_after_too_long");
}

#[test]
fn a_good_file_is_never_damaged() {
    let case = Case::new([404.into(), whole(NEW, "\"2\"")]);
    case.folder.write("file", OLD);
    case.get("").ends(1, "404 Not Found");
    case.get(&format!("--sha256 {}", "0".repeat(64))).ends(1, "SHA-256 is 72399361");
    case.get(&format!("--sha256 '{}  file'", OLD_SHA256.to_uppercase())).ends(0, "already there");
    case.has(OLD, &["", ""]);
}

#[test]
fn the_hash_covers_resumed_bytes() {
    let case = Case::new([first_four(), rest(OLD, "\"1\"", 4)]);
    case.get(&format!("--sha256 {OLD_SHA256}")).ends(0, "");
    case.has(OLD, &["", "4-"]);
}

#[test]
fn a_replaced_file_keeps_its_link_and_its_permissions() {
    let case = Case::new([whole(NEW, "\"2\"")]);
    case.folder.sh("echo old >real; chmod 700 real; ln -s real file").ends(0, "");
    case.get("").ends(0, "");
    assert_eq!(case.folder.text("real"), NEW);
    assert!(case.folder.sh("ls -l real").stdout.starts_with("-rwx------"));
}

#[test]
fn a_full_disk_keeps_what_was_written() {
    let content = "x".repeat(5000).leak();
    let case = Case::new([whole(content, "\"1\""), rest(content, "\"1\"", 2048)]);
    case.folder.sh(&format!("ulimit -f 2; {}", case.script(""))).ends(3, "cannot write");
    case.gives(content, &["", "2048-"]);
}

#[test]
fn bad_usage_sends_nothing() {
    let case = Case::new([whole(OLD, "\"1\"")]);
    let url = case.server.url("/f");
    case.folder.write("taken.doggedly-state", "my notes");
    case.folder.write("newer.doggedly-state", r#"{"doggedly_transfer":2,"state":{}}"#);
    for (arguments, saying) in [
        (format!("{url} -o ."), "name of a file"),
        (format!("{url} -o -"), "name of a file"),
        (format!("{url} -o missing/file"), "create the folder"),
        (format!("{url} -o taken"), "move it away"),
        (format!("{url} -o newer"), "newer doggedly"),
        (format!("{url} -o file --sha256 abc"), "64 hexadecimal"),
        (format!("{url} -o file -H 'Range: bytes=1-'"), "leave it out"),
        (format!("'{url}?${{UNSET_VARIABLE}}' -o file"), "UNSET_VARIABLE"),
        ("example.com/f -o file".into(), "https://"),
    ] {
        case.folder.sh(&format!("doggedly get {arguments}")).ends(2, saying);
    }
    assert_eq!((case.server.stats().requests, case.folder.list("").len()), (0, 2));
}

#[test]
fn a_state_file_of_version_1_is_read() {
    let case = Case::new([first_four(), 404.into()]);
    case.get("").ends(1, "");
    let state = &case.folder.records("file.doggedly-state")[0];
    let expected = serde_json::json!({"doggedly_transfer": 1, "state": {
        "url": state["state"]["url"],
        "served_by": case.folder.sh("printf /f | sha256sum").stdout[..32],
        "version": {"validator": {"etag": "\"1\""}, "encoding": "identity"},
        "length": 10,
    }});
    case.folder.write("file.doggedly-state", expected.to_string());
    case.server.script("/f", [rest(OLD, "\"1\"", 4)]);
    case.gives(OLD, &["", "4-", "4-"]);
}

#[test]
fn no_secret_is_shown_or_stored() {
    let case = Case::new([
        first_four(),
        Reply::status(403).body("bad CANARY-one CANARY-two CANARY-three"),
    ]);
    let url = case.server.url("/f?token=CANARY-one").replace("://", "://me:CANARY-two@");
    let ran = case
        .folder
        .sh(&format!(
            "KEY=CANARY-three doggedly get $FAST '{url}' -o file --log log -H 'X-Thing: ${{KEY}}'"
        ))
        .ends(1, "403");
    assert!(!ran.stderr.contains("CANARY"), "{ran:?}");
    assert_eq!(case.folder.sh("grep -r CANARY .").stdout, "");
    assert!(case.server.log()[1].header("authorization").is_some());
}

#[test]
fn tls_needs_a_trusted_certificate() {
    let case = Case { folder: Folder::new(), server: Server::tls(Config::default()) };
    case.server.script("/f", [first_four(), rest(OLD, "\"1\"", 4)]);
    case.get("").ends(1, "1 attempt (tls, permanent)");
    case.folder.write("ca.pem", case.server.ca_pem());
    case.get("--cacert ca.pem").ends(0, "");
    assert!(case.folder.text("file") == OLD && case.server.log()[1].http2);
}

#[test]
fn an_answer_that_is_not_the_file_does_not_replace_it() {
    let promise = Reply::status(202).body("come back later");
    for (reply, cause) in [(promise, "not ready"), (Reply::status(204), "the old file is kept")] {
        let case = Case::new([reply]);
        case.folder.write("file", OLD);
        case.get("").ends(1, cause);
        case.has(OLD, &[""]);
    }
}

#[test]
fn a_link_to_a_file_that_is_not_there_yet_stays_a_link() {
    let case = Case::new([whole(NEW, "\"1\"")]);
    case.folder.sh("mkdir disk; ln -s disk/link file; ln -s target disk/link");
    case.get("").ends(0, "");
    assert!(case.folder.path("file").is_symlink());
    assert_eq!(case.folder.text("disk/target"), NEW);
}

#[test]
fn the_log_is_never_the_file_itself() {
    let case = Case::new([whole(NEW, "\"1\"")]);
    case.get("--log ./file").ends(2, "both the file and --log");
    case.folder.write("file", OLD);
    case.get("--log file").ends(2, "both the file and --log");
    let put = format!("doggedly put file {} --log file", case.server.url("/f"));
    case.folder.sh(&put).ends(2, "both the file and --log");
    case.has(OLD, &[]);
}

#[test]
fn a_read_only_file_stays_read_only() {
    let case = Case::new([whole(NEW, "\"1\"")]);
    case.folder.sh("echo old >file; chmod 440 file");
    assert!(case.gives(NEW, &[""]).folder.sh("ls -l file").stdout.starts_with("-r--r-----"));
}

#[test]
fn a_host_that_cannot_be_reached_is_named() {
    let server = Server::start();
    let closed = server.closed_url("");
    let url = server.script("/f", [Reply::status(302).header("location", &closed)]);
    let ran = Folder::new().sh(&format!("doggedly get $FAST {url} -o file"));
    ran.ends(1, &format!("cannot reach {closed}: "));
}
