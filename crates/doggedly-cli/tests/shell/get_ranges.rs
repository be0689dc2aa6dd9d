//! `doggedly get` of a large file whose first response stalls, so that it must be split.

use std::process::Stdio;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use doggedly_flaky::{Reply, Seen, Server};

use crate::real_servers::Running;
use crate::support::{Folder, Ran, noise, wait_until};

const SIZE: usize = 12 << 20;

fn content(version: u64) -> Bytes {
    noise(version, SIZE).into()
}

/// What a correct server would send.
fn serve(content: &Bytes, tag: &str, seen: &Seen) -> Reply {
    let range = seen.header("range").filter(|_| seen.header("if-range") == Some(tag));
    let reply = match range.and_then(|it| it["bytes=".len()..].split_once('-')) {
        Some((first, last)) => {
            let (first, last) = (first.parse().unwrap(), last.parse().unwrap_or(SIZE - 1));
            let range = format!("bytes {first}-{last}/{SIZE}");
            Reply::status(206).body(content.slice(first..=last)).header("content-range", range)
        }
        None => Reply::ok(content.clone()),
    };
    reply.header("etag", tag).header("accept-ranges", "bytes")
}

struct Case {
    folder: Folder,
    server: Server,
}

impl Case {
    /// `change` gets each request's number, the request, and the correct reply for version 1.
    fn new(mut change: impl FnMut(usize, &Seen, Reply) -> Reply + Send + 'static) -> Self {
        let (server, content, mut count) = (Server::start(), content(1), 0..);
        server.handle(move |seen| {
            Some(change(count.next().unwrap(), seen, serve(&content, "\"1\"", seen)))
        });
        Self { folder: Folder::new(), server }
    }

    fn script(&self, flags: &str) -> String {
        format!("exec doggedly get $FAST {} {flags}", self.server.url("/file"))
    }

    #[track_caller]
    fn gives(&self, version: u64, flags: &str) -> Ran {
        let ran = self.folder.sh(&self.script(flags)).ends(0, "");
        assert!(self.folder.bytes("file") == content(version));
        assert_eq!(self.folder.list(""), ["file"]);
        ran
    }

    fn ranges(&self) -> Vec<String> {
        self.server.log().iter().filter_map(|it| it.header("range").map(String::from)).collect()
    }
}

#[test]
fn a_slow_download_is_split_over_connections_and_outlasts_cuts() {
    let case = Case::new(|number, _, reply| match number {
        0 => reply.stall_after(1000),
        _ if reply.body.as_ref().unwrap().len() > 50_000 => reply.cut_after(50_000),
        _ => reply,
    });
    case.gives(1, "--read-timeout 3s --attempts 20");
    assert!(case.ranges().len() > 200 && case.ranges().iter().all(|it| !it.ends_with('-')));
    case.gives(1, "").ends(0, "unchanged");
}

#[test]
fn nothing_is_split_against_the_flag_or_the_servers_word() {
    let stalls = |number, reply: Reply| if number == 0 { reply.stall_after(1000) } else { reply };
    let case = Case::new(move |number, _, reply| stalls(number, reply));
    case.gives(1, "-x 1 --read-timeout 2s");
    assert!(case.ranges().iter().all(|it| it.ends_with('-')));
    let case = Case::new(move |number, _, it| stalls(number, it).header("accept-ranges", "none"));
    case.gives(1, "--read-timeout 2s");
    assert!(case.ranges().iter().all(|it| it.ends_with('-')));
}

#[test]
fn nothing_is_split_that_may_change_again_under_its_tag() {
    let (date, tag, next) = ("Sun, 06 Nov 1994 08:49:37 GMT", "\"2ebc98a1-c00000\"", content(2));
    let case = Case::new(move |number, seen, reply| {
        let reply = if number == 0 { reply.stall_after(1000) } else { serve(&next, tag, seen) };
        reply.header("etag", tag).header("last-modified", date).header("date", date)
    });
    case.gives(2, "--read-timeout 2s");
}

#[test]
fn connections_that_are_refused_or_misled_leave_the_work_to_the_first() {
    let other = content(2);
    for odd in [Reply::status(503), Reply::status(403), Reply::ok(other).header("etag", "\"2\"")] {
        let case = Case::new(move |number, seen, reply| match number {
            0 => reply.stall_after(1000),
            _ if seen.header("range").unwrap().starts_with("bytes=1000-") => reply,
            _ => odd.clone(),
        });
        case.gives(1, "--read-timeout 3s");
        assert!(case.ranges().len() < 10, "{:?}", case.ranges());
    }
}

#[test]
fn a_file_that_changes_between_ranges_is_not_mixed() {
    let next = content(2);
    let case = Case::new(move |number, seen, reply| match number {
        0 => reply.stall_after(1000),
        1 => reply,
        _ => serve(&next, "\"2\"", seen),
    });
    case.gives(2, "--read-timeout 2s").ends(0, "starting from zero");
}

/// Kills a split download once its state shows three ranges with a megabyte each.
fn killed() -> Case {
    let is_healthy = Arc::new(Mutex::new(false));
    let healthy = is_healthy.clone();
    let case = Case::new(move |number, _, reply| match number {
        _ if *healthy.lock().unwrap() => reply,
        0 => reply.stall_after(1000),
        _ => reply.stall_after(1 << 20),
    });
    let mut command = case.folder.command(&case.script("-x 4"));
    let running = Running(command.stderr(Stdio::null()).spawn().unwrap());
    wait_until(|| {
        let state = case.folder.text("file.doggedly-state");
        let gaps =
            serde_json::from_str::<Vec<std::ops::Range<usize>>>(state.lines().last().unwrap_or(""));
        gaps.is_ok_and(|it| it.iter().map(|gap| gap.len()).sum::<usize>() <= SIZE - (3 << 20))
    });
    drop(running);
    *is_healthy.lock().unwrap() = true;
    case
}

#[test]
fn a_killed_split_download_fetches_only_its_gaps() {
    killed().gives(1, "").ends(0, "going on from 3.");
}

#[test]
fn the_state_of_a_split_download_is_not_trusted_without_its_part() {
    let case = killed();
    case.folder.sh("rm file.doggedly-part").ends(0, "");
    assert!(!case.gives(1, "").stderr.contains("going on"));
}
