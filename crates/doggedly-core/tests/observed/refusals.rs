//! The rows of the table, each with a body in the shape that its service sends.

use std::time::{Duration, SystemTime};

use doggedly_core::Kind::{self, BadRequest, Quota, ReadTimeout, Throttled};
use doggedly_core::{Exchange, Hints, Policy, Request};

fn read(status: u16, headers: &[(&str, &str)], body: &str) -> Hints {
    Hints::parse(status, headers.iter().copied(), SystemTime::now())
        .with_body(status, body.as_bytes())
}

#[track_caller]
fn all_are(kind: Option<Kind>, responses: &[(u16, &str)]) {
    for (status, body) in responses {
        assert_eq!(read(*status, &[], body).kind, kind, "{status} {body}");
    }
}

fn gemini(quota_id: &str) -> String {
    format!(
        r#"[{{"error": {{"code": 429, "message": "You exceeded your current quota. Please retry in 7.5s.",
        "status": "RESOURCE_EXHAUSTED", "details": [
        {{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{{"quotaId": "{quota_id}"}}]}},
        {{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7s"}}]}}}}]"#
    )
}

#[test]
fn throttling_is_known_under_any_status() {
    all_are(
        Some(Throttled),
        &[
            (
                403,
                r#"{"error": {"errors": [{"domain": "usageLimits", "reason": "userRateLimitExceeded"}], "code": 403}}"#,
            ),
            (
                400,
                r#"{"__type": "com.amazonaws.dynamodb.v20120810#ProvisionedThroughputExceededException"}"#,
            ),
            (400, r#"{"__type": "ThrottlingException", "message": "Rate exceeded"}"#),
            (
                400,
                "<ErrorResponse><Error><Type>Sender</Type><Code>Throttling</Code></Error></ErrorResponse>",
            ),
            (503, r#"<?xml version="1.0"?><Error><Code>SlowDown</Code></Error>"#),
            (503, "\u{feff}<Error><Code>ServerBusy</Code></Error>"),
            (400, r#"{"Code": "Throttling.User"}"#),
            (400, r#"{"code": 99991400, "msg": "request trigger frequency limit"}"#),
            (403, r#"{"code": "Forbidden.AccessDenied.QpsLimitForAppkeyAndApi"}"#),
            (429, r#"{"code": "insufficient_quota", "message": "Too many tokens per minute"}"#),
            (200, r#"{"errors": [{"message": "Throttled", "extensions": {"code": "THROTTLED"}}]}"#),
            (200, r#"{"data": null, "errors": [{"type": "RATE_LIMITED"}]}"#),
            (400, r#"{"errors": [{"extensions": {"code": "RATELIMITED"}}]}"#),
            (400, r#"{"error": {"code": "rate_limit", "type": "invalid_request_error"}}"#),
            (400, r#"{"error": {"type": "OAuthException", "code": 17, "fbtrace_id": "A"}}"#),
            (
                403,
                r#"[{"message": "ConcurrentPerOrgLongTxn Limit exceeded", "errorCode": "REQUEST_LIMIT_EXCEEDED"}]"#,
            ),
            (
                429,
                r#"{"error": {"code": "insufficient_quota", "message": "Allocated quota exceeded, please increase your quota limit."}}"#,
            ),
            (
                429,
                r#"{"error": {"type": "insufficient_quota", "message": "See https:\/\/help.aliyun.com\/zh\/model-studio\/error-code#token-limit"}}"#,
            ),
        ],
    );
    let in_a_header =
        [("x-amzn-ErrorType", "ThrottlingException:http://internal.amazon.com/coral/")];
    assert_eq!(read(400, &in_a_header, r#"{"message": "Rate exceeded"}"#).kind, Some(Throttled));
    assert_eq!(read(400, &in_a_header, "").kind, Some(Throttled));
    all_are(Some(ReadTimeout), &[(400, "<Error><Code>RequestTimeout</Code></Error>")]);
}

#[test]
fn a_spent_quota_is_told_from_throttling() {
    all_are(
        Some(Quota),
        &[
            (429, r#"{"error": {"type": "insufficient_quota"}}"#),
            (429, &gemini("GenerateRequestsPerDayPerProjectPerModel-FreeTier")),
            (
                400,
                r#"{"type": "error", "error": {"type": "invalid_request_error", "message": "Your credit balance is too low to access the Anthropic API."}}"#,
            ),
            (
                429,
                r#"{"error": {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}}"#,
            ),
            (
                403,
                r#"[{"message": "TotalRequests Limit exceeded.", "errorCode": "REQUEST_LIMIT_EXCEEDED"}]"#,
            ),
            (403, r#"{"error": {"errors": [{"reason": "dailyLimitExceeded"}]}}"#),
            (
                403,
                r#"{"error": {"errors": [{"domain": "youtube.quota", "reason": "quotaExceeded"}]}}"#,
            ),
            (429, r#"{"errorType": "RATE_LIMIT", "policyName": "DAILY"}"#),
            (429, r#"{"title": "UsageCapExceeded"}"#),
            (403, r#"{"statusCode": 403, "message": "Out of call volume quota."}"#),
            (
                429,
                r#"{"error": {"code": "insufficient_quota", "message": "Free allocated quota exceeded."}}"#,
            ),
            (402, r#"{"error": {"message": "Insufficient Balance"}}"#),
            (402, r#"{"error": {"code": 402, "message": "This request requires more credits."}}"#),
            (403, "Monthly quota used up"),
            (429, r#"{"errors": [{"error": "PUBLIC_API_BILLING_LIMIT_EXCEEDED"}]}"#),
        ],
    );
    all_are(
        None,
        &[
            (429, "Too many requests"),
            (429, "quota_exceeded: 60 requests per minute"),
            (429, "quota_exceeded; try again in 5s"),
            (429, &gemini("GenerateRequestsPerMinutePerProjectPerModel")),
        ],
    );
    assert_eq!(read(429, &[("retry-after", "1")], "quota_exceeded").kind, None);
}

#[test]
fn a_402_is_a_quota_only_if_its_body_says_so() {
    all_are(
        None,
        &[
            (402, ""),
            (402, "Payment Required"),
            (402, r#"{"error": "The credit card has expired"}"#),
        ],
    );
    all_are(
        Some(BadRequest),
        &[
            (402, r#"{"error": {"type": "card_error", "decline_code": "insufficient_funds"}}"#),
            (402, r#"{"message": "Declined: insufficient balance"}"#),
        ],
    );
}

#[test]
fn a_request_that_no_limit_could_hold_is_the_requests_fault() {
    let too_large = r#"{"error": {"message": "Request too large for m on tokens per min (TPM): Limit 30000, Requested 30601.", "code": "rate_limit_exceeded"}}"#;
    let too_costly = r#"{"errors": [{"extensions": {"code": "MAX_COST_EXCEEDED"}}]}"#;
    all_are(Some(BadRequest), &[(429, too_large), (413, too_large), (200, too_costly)]);
}

#[test]
fn data_that_mentions_a_refusal_is_none() {
    all_are(
        None,
        &[
            (200, "a page about insufficient_quota and \"errors\""),
            (200, r#"{"code": "THROTTLED", "errors": []}"#),
            (200, r#"{"data": {"job": {"errors": [{"code": "THROTTLED"}]}}}"#),
            (
                200,
                r#"{"data": {"title": "secondary rate limit", "type": "RATE_LIMITED"}, "errors": [{"type": "NOT_FOUND"}]}"#,
            ),
            (200, r#"{"errors": [{"message": "Unknown value THROTTLED"}]}"#),
            (
                200,
                r#"{"errors": [{"type": "NOT_FOUND"}], "extensions": {"trace": {"code": "THROTTLED"}}}"#,
            ),
            (
                400,
                r#"{"__type": "ValidationException", "message": "ThrottlingException is no table"}"#,
            ),
            (400, r#"{"detail": [{"type": "missing", "input": {"code": "Throttling"}}]}"#),
            (400, r#"{"error": {"code": 17}}"#),
            (400, r#"{"error": {"code": 80004}}"#),
            (404, "<p>How to handle <code>Throttling</code></p>"),
            (500, r#"{"code": "ThrottlingException"}"#),
        ],
    );
}

#[test]
fn a_result_beside_an_error_is_partial() {
    let error = r#""errors": [{"type": "RATE_LIMITED"}]"#;
    for (body, partial) in [
        (format!("{{{error}}}"), false),
        (format!(r#"{{"data": null, {error}}}"#), false),
        (format!(r#"{{{error}, "data": {{"pay": null}}}}"#), false),
        (format!(r#"{{"data": {{"pay": {{"id": 1}}, "mail": null}}, {error}}}"#), true),
        (format!(r#"{{{error}, "data": {{"pay": {{"id"#), true),
        (format!(r#"[{{"data": {{"pay": true}}}}, {{{error}}}]"#), true),
        (
            r#"{"data": null, "errors": [{"type": "RATE_LIMITED", "path": ["pay", "receipt"]}]}"#
                .into(),
            true,
        ),
    ] {
        let hints = read(200, &[], &body);
        assert_eq!((hints.kind, hints.partial), (Some(Throttled), partial), "{body}");
    }
}

#[test]
fn a_wait_is_read_from_the_body() {
    let shopify = r#"{"errors": [{"extensions": {"code": "THROTTLED"}}], "extensions": {"cost":
        {"requestedQueryCost": 752, "throttleStatus": {"currentlyAvailable": 652, "restoreRate": 50.0}}}}"#;
    for (status, body, millis) in [
        (429, &*gemini("PerMinute"), Some(7500)),
        (503, r#"{"error": {"details": [{"retryDelay": "1.5s"}]}}"#, Some(1500)),
        (429, r#"{"message": "You are being rate limited.", "retry_after": 0.35}"#, Some(350)),
        (429, r#"{"ok": false, "parameters": {"retry_after": 5}}"#, Some(5000)),
        (429, r#"{"errcode": "M_LIMIT_EXCEEDED", "retry_after_ms": 2000}"#, Some(2000)),
        (429, r#"{"error": {"message": "Please try again in 1m2.5s. Visit us."}}"#, Some(62_500)),
        (429, r#"{"error": {"message": "Please try again in 20ms."}}"#, Some(20)),
        (429, "Please retry after 8 seconds. Or pay.", Some(8000)),
        (200, shopify, Some(2000)),
        (
            400,
            r#"{"error_name": "throttle_violation", "error_message": "more requests available in 9 seconds"}"#,
            Some(9000),
        ),
        (
            429,
            r#"{"error": {"type": "RATE_LIMIT_REACHED", "message": "Rate limit exceeded. Please try again later"}}"#,
            Some(30_000),
        ),
        (429, "Retry after 2020-01-01T00:00:00.000Z", None),
        (403, "You have exceeded a secondary rate limit.", Some(60_000)),
        (429, "Try again in a while.", None),
        (503, "<p>Please try again in 30 seconds.</p>", None),
        (200, r#"{"errors": [{"retry_after": 5}]}"#, None),
    ] {
        assert_eq!(
            read(status, &[], body).retry_after,
            millis.map(Duration::from_millis),
            "{body}"
        );
    }
}

#[test]
fn a_header_goes_before_the_body_and_both_before_a_reset_on_a_200_too() {
    let spent = [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "50")];
    let told = [spent[0], spent[1], ("retry-after", "3")];
    let silent = r#"{"errors": [{"type": "RATE_LIMITED"}]}"#;
    let naming = r#"{"errors": [{"type": "RATE_LIMITED", "retry_in_seconds": 7}]}"#;
    for status in [200, 429] {
        let waits = [(&told[..], naming), (&spent, naming), (&spent, silent)]
            .map(|(headers, body)| read(status, headers, body).retry_after.unwrap().as_secs());
        assert_eq!(waits, [3, 7, 50]);
    }
}

#[test]
fn a_body_that_is_cut_or_endless_is_read_as_far_as_it_goes() {
    let cut = r#"{"__type": "ThrottlingException", "message": "Rate exc"#;
    all_are(Some(Throttled), &[(400, cut)]);
    all_are(
        None,
        &[(400, &"[".repeat(100_000)), (429, &format!("[{}", "{\"a\":1},".repeat(100_000)))],
    );
}

#[test]
fn metas_and_feishus_headers_name_a_wait_only_for_a_refusal() {
    let wait = |status, header| read(status, &[header], "").retry_after.map(|it| it.as_secs());
    let usage = |minutes| {
        format!(
            r#"{{"1": [{{"estimated_time_to_regain_access": 0, "type": "pages"}},
            {{"estimated_time_to_regain_access":{minutes}}}]}}"#
        )
    };
    let (spent, free) = (usage(19), usage(0));
    assert_eq!(wait(400, ("X-Business-Use-Case-Usage", &spent)), Some(19 * 60));
    assert_eq!(wait(400, ("X-Business-Use-Case-Usage", &free)), None);
    assert_eq!(
        [429, 400].map(|status| wait(status, ("x-ogw-ratelimit-reset", "7"))),
        [Some(7), None]
    );
}

#[test]
fn a_code_in_a_success_counts_only_at_its_service_and_in_its_place() {
    let (maps, wechat) = ("maps.googleapis.com/maps/api/geocode/json", "api.weixin.qq.com:443/a");
    let daily = r#"{"error_message": "You have exceeded your daily request quota", "status": "OVER_QUERY_LIMIT"}"#;
    let tencent = r#"{"Response": {"Error": {"Code": "RequestLimitExceeded"}}}"#;
    for (place, body, kind) in [
        (maps, daily, Some(Quota)),
        (maps, r#"{"status": "OVER_DAILY_LIMIT"}"#, Some(Quota)),
        (maps, r#"{"results": [{"status": "OVER_QUERY_LIMIT"}], "status": "OK"}"#, None),
        ("cvm.tencentcloudapi.com", tencent, Some(Throttled)),
        ("nottencentcloudapi.com", tencent, None),
        (wechat, r#"{"errcode": 45011}"#, Some(Throttled)),
        (wechat, r#"{"errcode": 45009, "errmsg": "reach max api daily quota limit"}"#, Some(Quota)),
        (wechat, r#"{"errcode": 0, "code": 45011}"#, None),
        (
            "qyapi.weixin.qq.com/a",
            r#"{"errcode": 45009, "errmsg": "api freq out of limit"}"#,
            Some(Throttled),
        ),
        ("oapi.dingtalk.com/a", r#"{"errcode": 90002}"#, Some(Throttled)),
        ("aip.baidubce.com/a", r#"{"error_code": 18}"#, Some(Throttled)),
        ("aip.baidubce.com/a", r#"{"error_code": 17}"#, Some(Quota)),
        ("example.com/aip.baidubce.com", r#"{"error_code": 17}"#, None),
    ] {
        let (url, policy) = (&format!("https://{place}"), Policy::default());
        let request = Request { method: "GET", url, header: &|_| None, body: None, marked: None };
        let mut exchange = Exchange::new(&policy, &request);
        let ended = exchange.responded(200, [("a", "b")], body.as_bytes(), SystemTime::now());
        assert_eq!(ended.err().and_then(|it| it.hints.kind), kind, "{place} {body}");
        assert_eq!(Exchange::may_start_late(&policy, url, b""), !exchange.reads_body(200));
    }
}
