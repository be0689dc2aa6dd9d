//! The memory that large responses take.

use std::fs;

use doggedly_flaky::{Reply, Server};

use crate::workspace::{RESULTS, Workspace, wait_until};

const BODY_BYTES: usize = 12 << 20;

/// The peak of a process and of its children, in bytes.
fn peak_of(process: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let own = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let children = threads.flat_map(|it| fs::read_to_string(it.path().join("children")));
    let children = children.map(|all| all.split_whitespace().map(peak_of).sum::<usize>());
    (own.parse::<usize>().unwrap() << 10) + children.sum::<usize>()
}

/// That of a batch that has stored this body, and waits for a second response.
fn peak(body: &str, flags: &str) -> usize {
    let server = Server::start();
    server.script("/job/0", [Reply::ok(body.to_owned())]);
    server.script("/job/1", [Reply::silence()]);
    let workspace = Workspace::with_jobs(&server, 2);
    let mut run = workspace.spawn(&format!("batch in.txt {flags}"));
    wait_until(|| {
        fs::metadata(workspace.path(RESULTS)).is_ok_and(|it| it.len() > body.len() as u64)
    });
    let peak = peak_of(&run.id().to_string());
    run.kill().and_then(|()| run.wait()).unwrap();
    peak
}

#[test]
fn an_expression_takes_no_memory_for_what_it_does_not_read() {
    let item = format!(r#"{{"id":1,"vector":[{}1]}},"#, "0.125,".repeat(2000));
    let items = item.repeat(BODY_BYTES / item.len());
    let body = format!(r#"{{"data":[{items}{{"id":2}}],"usage":{{"tokens":3}},"done":true}}"#);
    let plain = peak(&body, "");
    for flags in [
        "--cost .json.usage.tokens --fail-if server 'any(.json.data[]; .id == null)'",
        "--next 'select(.json.data[-1].id > 2) | .url'",
        "--poll .json.url --until .json.done",
    ] {
        let peak = peak(&body, flags);
        assert!(peak < plain + BODY_BYTES * 3 / 4, "{peak} against {plain} with {flags}");
    }
}
