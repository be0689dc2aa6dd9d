//! Disks that take every write, and fail when they are asked to sync it.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use doggedly_flaky::{Config, Reply, Server};
use nix::errno::Errno::{self, EIO, ENOSPC};

use crate::workspace::{RESULTS, Ran, STATE, Workspace};

const ALWAYS: u32 = 1 << 30;

/// See `failing_sync.c`.
#[derive(Clone, Copy, Debug)]
struct Fault {
    file: &'static str,
    errno: Errno,
    calls: (u32, u32),
    loses: bool,
}

impl Fault {
    fn of(file: &'static str, errno: Errno, from: u32, to: u32) -> Self {
        Self { file, errno, calls: (from, to), loses: false }
    }

    #[track_caller]
    fn run(self, workspace: &Workspace, arguments: &str) -> Ran {
        let Self { file, errno, calls: (from, to), loses } = self;
        let (errno, loses) = (errno as i32, if loses { "FAIL_LOSES=1" } else { "" });
        workspace.write("failing.c", include_str!("failing_sync.c"));
        let ran = workspace.script(&format!(
            "test -e failing.so || cc -w -shared -fPIC -o failing.so failing.c
             LD_PRELOAD=./failing.so FAIL_FILE={file} FAIL_ERRNO={errno} FAIL_FROM={from} \
             FAIL_TO={to} {loses} exec doggedly {arguments}"
        ));
        let has_failed = fs::remove_file(workspace.path("failed-syncs")).is_ok();
        assert!(has_failed, "no sync met {self:?}: {}", ran.stderr);
        ran
    }
}

fn answering(body_bytes: usize) -> Server {
    Server::with(Config { reply: Reply::ok("x".repeat(body_bytes)), ..Config::default() })
}

/// Each job was sent once, and the state alone can give all of the results.
#[track_caller]
fn assert_finishes(workspace: &Workspace, server: &Server, batch: &str, jobs: usize) {
    workspace.run(batch).exits(0);
    workspace.assert_results_once(jobs);
    let whole = workspace.read(RESULTS);
    fs::remove_file(workspace.path(RESULTS)).unwrap();
    workspace.run(batch).exits(0);
    assert!(workspace.read(RESULTS) == whole);
    let paths: BTreeSet<_> = server.log().into_iter().map(|seen| seen.path).collect();
    assert_eq!((paths.len(), server.log().len()), (jobs, jobs));
}

#[test]
fn a_failed_sync_of_the_log_sends_nothing_more_and_keeps_what_was_in_flight() {
    for (errno, to) in [(EIO, ALWAYS), (ENOSPC, 10)] {
        let server = answering(10);
        server.script("/job/0", [Reply::status(200).delay(Duration::from_millis(500))]);
        let workspace = Workspace::with_jobs(&server, 100);
        let batch = "batch in.txt -X POST -c 4";
        Fault::of("-wal", errno, 10, to).run(&workspace, batch).exits(3).says("cannot sync");
        let sent = server.stats().requests as usize;
        assert!((1..=40).contains(&sent), "{sent} requests");
        workspace.assert_results_once(sent);
        assert_finishes(&workspace, &server, batch, 100);
    }
}

#[test]
fn writes_are_not_reported_done_unless_their_last_outcomes_are_synced() {
    let server = answering(10);
    let workspace = Workspace::with_jobs(&server, 1);
    let batch = "batch in.txt -X POST";
    Fault::of("-wal", EIO, 2, ALWAYS).run(&workspace, batch).exits(3).says("cannot sync");
    assert_eq!(server.stats().requests, 1);
    assert_finishes(&workspace, &server, batch, 1);
}

#[test]
fn the_log_stays_once_a_sync_of_the_state_has_failed() {
    // Failures, unlike results, are all in the log, and these are enough for it to be moved.
    let server = answering(300_000);
    let workspace = Workspace::with_jobs(&server, 100);
    let batch = "batch in.txt -c 4 --attempts 1 --keep-going";
    let rejecting = format!("{batch} --fail-if bad_request true");
    Fault::of(".state", ENOSPC, 1, 1).run(&workspace, &rejecting).exits(3).says("cannot sync");
    assert!(workspace.path(&format!("{STATE}-wal")).exists());
    assert_finishes(&workspace, &server, batch, 100);
}

#[test]
fn results_whose_sync_failed_are_written_again_or_else_restored() {
    for loses in [false, true] {
        let server = answering(200_000);
        let workspace = Workspace::with_jobs(&server, 40);
        let batch = "batch in.txt -X POST -c 1";
        let fault = Fault { loses, ..Fault::of("-results-1", EIO, 3, 3) };
        fault.run(&workspace, batch).exits(3).says("Input/output error");
        let sent = server.stats().requests;
        workspace.assert_results_once(sent as usize);
        if loses {
            workspace.run(batch).exits(0).says("1 damaged result, now restored");
        } else {
            Fault::of("-results-1", ENOSPC, 1, 1).run(&workspace, batch).says("No space left");
            assert_eq!(server.stats().requests, sent);
        }
        assert_finishes(&workspace, &server, batch, 40);
    }
}

#[test]
fn a_results_file_that_did_not_reach_the_disk_is_written_anew() {
    let server = answering(1000);
    let workspace = Workspace::with_jobs(&server, 20);
    workspace.run("batch in.txt --limit 10").exits(0);
    let fault = Fault::of(RESULTS, EIO, 1, 1);
    fault.run(&workspace, "batch in.txt").exits(3).says("to write it anew");
    assert!(!workspace.path(RESULTS).exists());
    assert_finishes(&workspace, &server, "batch in.txt", 20);
}

#[test]
fn a_download_whose_sync_failed_gets_no_name_and_is_not_continued() {
    // The longer one is synced while it comes, and the last sync then has nothing to report.
    for (errno, length) in [(EIO, 10_000), (ENOSPC, 10 << 20)] {
        let (server, workspace, content) = (Server::start(), Workspace::new(), "x".repeat(length));
        let reply = Reply::ok(content.clone()).header("etag", "\"1\"");
        server.handle(move |_| Some(reply.clone()));
        workspace.write("file", "the old file");
        let get = format!("get {} -o file", server.url("/file"));
        let fault = Fault { loses: true, ..Fault::of("-part", errno, 1, 1) };
        fault.run(&workspace, &get).exits(3);
        assert_eq!(workspace.read("file"), "the old file");
        workspace.run(&get).exits(0);
        assert!(workspace.read("file") == content);
        assert!(server.log().iter().all(|seen| seen.header("range").is_none()));
    }
}
