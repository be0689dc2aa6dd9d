//! Services that refuse with something other than a 429 and its `Retry-After`.

use std::time::{Duration, Instant};

use doggedly_flaky::{Reply, Server};
use serde_json::json;

use crate::workspace::Workspace;

/// A batch of one POST, which gets this reply and then a success.
fn post(path: &str, first: Reply) -> Workspace {
    let (server, workspace) = (Server::start(), Workspace::new());
    let url = server.script(path, [first, Reply::ok("done")]);
    workspace.write_lines("in.jsonl", [json!({"url": url, "json": 1})]);
    workspace.batch("in.jsonl --wait 1ms");
    workspace
}

#[test]
fn a_write_that_a_limit_turned_away_is_sent_again() {
    let refusal = |status, body: serde_json::Value| Reply::status(status).body(body.to_string());
    let meta = |code| refusal(400, json!({"error": {"code": code, "fbtrace_id": "A"}}));
    let lagging = refusal(200, json!({"error": {"code": "maxlag"}})).retry_after(0.01);
    let lost = [
        ("/w/api.php", lagging.header("MediaWiki-API-Error", "maxlag")),
        ("/maps/api/geocode/json", refusal(200, json!({"status": "OVER_QUERY_LIMIT"}))),
        ("/meta", meta(80004)),
        ("/whatsapp", meta(130429)),
        ("/stackexchange", refusal(400, json!({"error_name": "throttle_violation"}))),
        ("/netsuite", refusal(400, json!({"error": {"code": "SSS_REQUEST_LIMIT_EXCEEDED"}}))),
        ("/zoho", refusal(400, json!({"error": "You have made too many requests continuously."}))),
        ("/binance", Reply::status(418).retry_after(0.01)),
    ]
    .into_iter()
    .filter(|(path, first)| {
        let summary = post(path, first.clone()).summary();
        summary["done"] != 1 || summary["kinds"] != json!({"throttled": 1})
    });
    assert_eq!(Vec::from_iter(lost.map(|(path, _)| path)), [""; 0]);
}

#[test]
fn what_only_looks_like_a_refusal_is_not_sent_again() {
    let limited = |reply: Reply| {
        reply.header("X-RateLimit-Remaining", 9).header("X-RateLimit-Reset", 1).retry_after(1)
    };
    for (path, first) in [
        ("/export", Reply::status(202).retry_after(1)),
        ("/log", Reply::ok(r#"{"status": "OVER_QUERY_LIMIT"}"#)),
        ("/w/api.php", Reply::ok("{}").header("MediaWiki-API-Error", "missingtitle")),
        ("/varnish", Reply::status(404).retry_after(5)),
        ("/limiter", limited(Reply::status(400))),
    ] {
        assert_eq!(post(path, first).summary()["requests"], 1, "{path}");
    }
}

#[test]
fn a_services_own_way_to_name_a_wait_is_obeyed() {
    let gmail = "User-rate limit exceeded.  Retry after 2020-01-01T00:00:02.000Z";
    let gmail = Reply::status(429).body(json!({"error": {"message": gmail}}).to_string());
    let bigcommerce = Reply::status(429).header("X-Rate-Limit-Requests-Left", 0);
    for first in [
        gmail.header("Date", "Wed, 01 Jan 2020 00:00:00 GMT"),
        bigcommerce.header("X-Rate-Limit-Time-Reset-Ms", 2000),
    ] {
        let began = Instant::now();
        assert_eq!(post("/", first).summary()["done"], 1);
        assert!(began.elapsed() >= Duration::from_secs(2));
    }
}
