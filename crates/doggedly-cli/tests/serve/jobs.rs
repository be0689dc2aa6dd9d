//! A batch behind the gateway waits out what the gateway gives up on. A call does not.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use doggedly_flaky::{Reply, Server};
use serde_json::{Value, json};

use crate::support::{Gateway, wait_until};

/// Runs the program in the gateway's folder.
fn doggedly(gateway: &Gateway, arguments: &str) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_doggedly"));
    command.args(arguments.split_whitespace()).current_dir(&gateway.folder).env("NO_PROXY", "*");
    command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
}

/// Starts a batch of these jobs, each for the path that is its number.
fn batch(gateway: &Gateway, jobs: impl IntoIterator<Item = Value>, flags: &str) -> Child {
    let lines = jobs.into_iter().enumerate().map(|(number, mut job)| {
        job["url"] = format!("http://{}/{number}", gateway.address).into();
        format!("{job}\n")
    });
    std::fs::write(gateway.folder.path().join("in.jsonl"), String::from_iter(lines)).unwrap();
    doggedly(gateway, &format!("batch in.jsonl --state s.db --wait 1ms {flags}"))
}

/// Why the jobs of a batch failed, once it has ended.
fn reasons(gateway: &Gateway, mut batch: Child) -> Vec<String> {
    let status = batch.wait().unwrap();
    let list = doggedly(gateway, "failed list --json --state s.db").wait_with_output().unwrap();
    let failures = serde_json::Deserializer::from_slice(&list.stdout).into_iter::<Value>();
    let reasons = Vec::from_iter(failures.map(|it| it.unwrap()["reason"].as_str().unwrap().into()));
    assert_eq!(status.code(), Some((!reasons.is_empty()).into()));
    reasons
}

/// Why one job failed, if it did, and how many requests reached the upstream.
fn fate(flags: [&str; 2], job: Value, replies: Vec<Reply>) -> (String, usize) {
    let server = Server::start();
    server.script("/0", replies);
    let gateway = Gateway::to(&server.url(""), flags[0]);
    (reasons(&gateway, batch(&gateway, [job], flags[1])).concat(), server.log().len())
}

fn get() -> Value {
    json!({})
}

fn post() -> Value {
    json!({"json": 1})
}

#[test]
fn reads_and_writes_outlast_an_outage_that_opens_the_gateways_breaker() {
    // Another address than the other tests use, so that nobody takes the port meanwhile.
    let address = TcpListener::bind("127.0.0.9:0").unwrap().local_addr().unwrap();
    let gateway = Gateway::to(&format!("http://{address}"), "--outage-wait 1ms --log log");
    let jobs = (0..100).flat_map(|_| [get(), post()]);
    let running = batch(&gateway, jobs, "--attempts 100");
    let log = || std::fs::read_to_string(gateway.folder.path().join("log")).unwrap();
    wait_until(|| log().contains("circuit_open"));
    let server = Server::start();
    let _restarted = Gateway::to(&server.url(""), &format!("--listen {address}"));
    assert_eq!(reasons(&gateway, running), [""; 0]);
    assert!((0..200).all(|number| server.requests(&format!("/{number}")).len() == 1));
}

#[test]
fn a_job_goes_on_where_the_gateway_stops_for_now() {
    let told = |status| Reply::status(status).retry_after(0.2);
    for (flags, job, first) in [
        ("--attempts 1", get(), 500.into()),
        ("--attempts 1", post(), told(503)),
        ("--max-retry-after 10ms", post(), told(429)),
        ("--queue-timeout 100ms", post(), told(429)),
        (r#"--attempts 1 --fail-if server '.text == "busy"'"#, get(), Reply::ok("busy")),
    ] {
        assert_eq!(fate([flags, ""], job, vec![first, 200.into()]), (String::new(), 2), "{flags}");
    }
}

#[test]
fn a_full_queue_slows_a_batch_down() {
    let server = Server::start();
    server.handle(|_| Some(Reply::ok("").delay(std::time::Duration::from_millis(100))));
    let gateway = Gateway::to(&server.url(""), "-c 1 --queue 1");
    let running = batch(&gateway, vec![post(); 6], "--attempts 100 --summary summary");
    assert_eq!((reasons(&gateway, running), server.log().len()), (vec![], 6));
    let summary = std::fs::read(gateway.folder.path().join("summary")).unwrap();
    let summary: Value = serde_json::from_slice(&summary).unwrap();
    assert!(summary["kinds"].as_object().unwrap().keys().eq(["throttled"]), "{summary}");
}

#[test]
fn a_write_that_may_have_been_applied_is_sent_again_only_if_it_is_idempotent() {
    let lost = || vec![Reply::hang_up(), 200.into()];
    let disguised = json!({"headers": {"Doggedly-Idempotent": "false"}});
    assert_eq!(fate(["", ""], post(), lost()), ("unsafe".into(), 1));
    assert_eq!(fate(["", ""], disguised, lost()), ("unsafe".into(), 1));
    assert_eq!(fate(["", "--idempotent"], post(), lost()), (String::new(), 2));

    // The last response turns it away, but a repeat would get another key than the lost attempt.
    let keyed = "--attempts 2 --idempotency-header Idempotency-Key";
    let replies = vec![Reply::hang_up(), Reply::status(503).retry_after(0.01), 200.into()];
    assert_eq!(fate([keyed, ""], post(), replies), ("unsafe".into(), 2));
}

#[test]
fn what_the_upstream_forbids_stays_forbidden() {
    let replies = vec![Reply::status(500).header("x-should-retry", "false"), 200.into()];
    assert_eq!(fate(["", ""], get(), replies), ("permanent".into(), 1));
}

#[test]
fn a_second_gateway_adds_no_attempts_and_passes_on_why_the_first_gave_up() {
    let server = Server::start();
    server.script("/", [500]);
    for (upstream, method, status, applied) in
        [(server.url(""), "GET", 500, "maybe"), (server.closed_url(""), "POST", 502, "unsent")]
    {
        let inner = Gateway::to(&upstream, "");
        let outer = Gateway::to(&format!("http://{}", inner.address), "");
        let response = outer.send(&format!("{method} /"), &[], "");
        assert_eq!(response.ending(), (status, 1, "attempts"));
        assert_eq!(response.header("doggedly-applied"), Some(applied));
    }
    assert_eq!(server.log().len(), 4);
}

#[test]
fn a_repeat_of_what_was_given_up_is_told_when_it_will_be_sent() {
    let server = Server::start();
    server.script("/", [Reply::status(503).retry_after(0.01)]);
    for (upstream, applied) in [(server.url(""), "no"), (server.closed_url(""), "unsent")] {
        let gateway = Gateway::to(&upstream, "");
        let [_, repeat] = [(); 2].map(|()| gateway.send("POST /", &["Idempotency-Key: a"], "5"));
        assert_eq!((repeat.ending().1, repeat.header("doggedly-applied")), (0, Some(applied)));
        assert!((1..=30).contains(&repeat.header("retry-after").unwrap().parse::<u32>().unwrap()));
    }
}
