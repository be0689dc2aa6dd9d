use std::io::{self, Read, Seek};

use doggedly::Upstream;
use doggedly::reqwest::Retry;
use doggedly::testing::no_wait;
use doggedly_flaky::{Reply, Server};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};

use crate::support::{Counter, brisk, builder, exact};

/// The lines that doggedly logs on this thread while `work` runs.
pub fn logged(work: impl FnOnce()) -> Vec<String> {
    // With only one subscriber alive, tracing lets a thread that has none switch an event off for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let mut file = tempfile::tempfile().unwrap();
    let subscriber =
        tracing_subscriber::fmt().without_time().with_writer(file.try_clone().unwrap());
    tracing::subscriber::with_default(subscriber.finish(), work);
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    text.lines()
        .filter(|line| line.contains(" doggedly: "))
        .map(|line| line.trim().to_owned())
        .collect()
}

#[test]
fn each_retry_is_a_warning_and_giving_up_an_error() {
    let fail =
        || Err::<(), _>(io::Error::new(io::ErrorKind::TimedOut, "login with password=CANARY"));
    let lines = logged(|| _ = no_wait(|| exact().attempts(2).retry(fail).name("login").call()));
    let [retry, end] = &lines[..] else { panic!("{lines:?}") };
    for (line, parts) in [
        (retry, ["WARN", "attempt=1", "wait_ms=1000", r#"final_state="retry""#]),
        (end, ["ERROR", "attempt=2", "wait_ms=0", r#"final_state="attempts""#]),
    ] {
        let shared = [r#"endpoint="login""#, r#"error_type="read_timeout""#, "password=***"];
        assert!(parts.iter().chain(&shared).all(|part| line.contains(part)), "{line}");
    }
    let id = |line: &str| {
        line.split(' ').find(|field| field.starts_with("request_id")).unwrap().to_owned()
    };
    assert_eq!(id(retry), id(end));
}

#[test]
fn a_requests_secrets_stay_out_of_the_log() {
    let server = Server::start();
    let url = server.script("/a", [Reply::hang_up(), Reply::status(503), Reply::ok("hi")]);
    let url = url.replace("://", "://user:CANARY@") + "?token=CANARY&page=2";
    let client = Retry::new(brisk()).client(builder()).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let lines = logged(|| _ = runtime.block_on(client.get(url).send()).unwrap());
    assert!(lines.len() == 3 && !lines.concat().contains("CANARY"), "{lines:?}");
    for part in ["status=503", r#"filters={"page": "2"}"#, "elapsed_ms=", &server.url("/a\"")] {
        assert!(lines[1].contains(part), "{part} in {}", lines[1]);
    }
}

#[test]
fn calls_retries_and_waits_are_counted() {
    let recorder = DebuggingRecorder::new();
    let (policy, api, work) = (exact().attempts(3), Upstream::new("api"), Counter::default());
    metrics::with_local_recorder(&recorder, || {
        no_wait(|| (0..2).for_each(|_| _ = policy.retry(|| work.after(4)).upstream(&api).call()));
    });
    let describe = |(key, _, _, value): (metrics_util::CompositeKey, _, _, _)| {
        let labels = Vec::from_iter(key.key().labels().map(metrics::Label::value)).join(",");
        match value {
            DebugValue::Histogram(samples) => format!("{} {labels} {samples:?}", key.key().name()),
            other => format!("{} {labels} {other:?}", key.key().name()),
        }
    };
    let mut seen =
        Vec::from_iter(recorder.snapshotter().snapshot().into_vec().into_iter().map(describe));
    seen.sort();
    assert_eq!(
        seen,
        [
            "doggedly_attempts_to_recover api [2.0]",
            "doggedly_calls_total api,attempts Counter(1)",
            "doggedly_calls_total api,done Counter(1)",
            "doggedly_failed_tries_total api,connection Counter(4)",
            "doggedly_retries_total api,connection Counter(3)",
            "doggedly_wait_seconds api,connection [1.0, 2.0, 1.0]",
        ]
    );
}
