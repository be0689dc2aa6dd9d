use std::time::{Duration, SystemTime, UNIX_EPOCH};

use doggedly_core::{Allowance, Hints};
use proptest::prelude::*;

/// Saturday, 2 January 2027, 08:00:00 UTC.
const NOW: u64 = 1_798_876_800;

fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(NOW)
}

fn read(status: u16, headers: &[(&str, &str)]) -> Hints {
    Hints::parse(status, headers.iter().copied(), now())
}

fn ms(millis: u64) -> Option<Duration> {
    Some(Duration::from_millis(millis))
}

fn allowance(remaining: u64, millis: u64) -> Option<Allowance> {
    let reset = Duration::from_millis(millis);
    Some(Allowance { remaining, reset })
}

#[test]
fn retry_after_is_read_in_every_form() {
    for (value, expected) in [
        ("2", ms(2000)),
        (" 0 ", ms(0)),
        ("0.503", ms(503)),
        ("1.000000000000", ms(1000)),
        ("0.9999999991", ms(1000)),
        ("5, 7", ms(7000)),
        ("Sat, 02 Jan 2027 08:00:30 GMT", ms(30_000)),
        ("Saturday, 02-Jan-27 08:00:30 GMT", ms(30_000)),
        ("Sat Jan  2 08:00:30 2027", ms(30_000)),
        ("2027-01-02T08:00:30Z", ms(30_000)),
        ("99999999999999999999999", Some(Duration::from_secs(u64::MAX))),
        ("Sat, 02 Jan 2027 07:00:00 GMT", None),
        ("-3", None),
        ("soon", None),
        ("²", None),
        ("1e3", None),
        ("", None),
    ] {
        let hints = read(503, &[("Retry-After", value)]);
        assert_eq!(hints.retry_after, expected, "{value:?}");
    }
}

#[test]
fn dates_are_measured_on_the_servers_clock() {
    let headers = [
        ("retry-after", "Sat, 02 Jan 2027 07:00:10 GMT"),
        ("date", "Sat, 02 Jan 2027 07:00:00 GMT"),
    ];
    assert_eq!(read(429, &headers).retry_after, ms(10_000));
}

#[test]
fn milliseconds_go_before_seconds_and_both_before_a_reset() {
    let spent = ("ratelimit", r#""m";r=0;t=12"#);
    let (coarse, fine) = (("retry-after", "2"), ("retry-after-ms", "1500"));
    assert_eq!(read(429, &[spent, coarse, fine]).retry_after, ms(1500));
    assert_eq!(read(429, &[spent, coarse]).retry_after, ms(2000));
    assert_eq!(read(429, &[spent]).retry_after, ms(12_000));
}

#[test]
fn only_a_refusal_is_told_to_wait_for_the_reset() {
    let at = (NOW + 30).to_string();
    let spent = [("X-RateLimit-Remaining", "0"), ("X-RateLimit-Reset", &at)];
    let left = [("X-RateLimit-Remaining", "7"), ("X-RateLimit-Reset", &at)];
    assert_eq!(read(403, &spent).retry_after, ms(31_000));
    assert_eq!(read(403, &left).retry_after, None);
    assert_eq!(read(200, &spent).retry_after, None);
    assert_eq!(read(200, &spent).allowance, allowance(0, 31_000));
    assert_eq!(read(200, &[("retry-after", "5")]), Hints::default());
}

#[test]
fn resets_are_read_in_every_form() {
    for (value, millis) in [
        ("12", 12_000),
        ("0", 1000),
        ("0.25", 250),
        ("6m0s", 360_000),
        ("1m1.5s", 61_500),
        ("20ms", 20),
        ("1798876802.5", 2500),
        ("1798876802500", 2500),
        ("2027-01-02T08:00:05Z", 6000),
        ("Sat, 02 Jan 2027 08:00:05 GMT", 6000),
    ] {
        let headers = [("x-rate-limit-reset", value), ("x-rate-limit-remaining", "3.0")];
        assert_eq!(read(200, &headers).allowance, allowance(3, millis), "{value}");
    }
}

#[test]
fn a_reset_that_has_passed_is_not_taken_for_a_span_of_decades() {
    for value in ["1000000000", "1000000000000"] {
        let headers = [("x-ratelimit-reset", value), ("x-ratelimit-remaining", "0")];
        assert_eq!(read(429, &headers), Hints::default(), "{value}");
    }
}

#[test]
fn a_value_of_more_than_four_kilobytes_is_ignored() {
    let asked = |width| read(503, &[("retry-after", &format!("{:0width$}", 2))]).retry_after;
    assert_eq!([4096, 4097].map(asked), [ms(2000), None]);
}

#[test]
fn the_limit_that_runs_out_first_is_kept() {
    let listed = r#""day";r=900;t=80000, "min";r=4;t=20, "bad";r=-1;t=1, "burst";r=4;t=1"#;
    assert_eq!(read(200, &[("RateLimit", listed)]).allowance, allowance(4, 20_000));
    let earlier_draft = [("RateLimit", "limit=10, remaining=2, reset=5")];
    assert_eq!(read(200, &earlier_draft).allowance, allowance(2, 5000));

    let with_tokens = |tokens| {
        let headers = [
            ("x-ratelimit-remaining-requests", "59"),
            ("x-ratelimit-reset-requests", "1s"),
            ("x-ratelimit-remaining-tokens", tokens),
            ("x-ratelimit-reset-tokens", "6m0s"),
        ];
        read(200, &headers).allowance
    };
    assert_eq!(with_tokens("12"), allowance(59, 1000));
    assert_eq!(with_tokens("0"), allowance(0, 360_000));
}

#[test]
fn the_server_may_say_whether_to_retry() {
    assert_eq!(read(500, &[("x-should-retry", "false")]).should_retry, Some(false));
    assert_eq!(read(400, &[("Stripe-Should-Retry", "True")]).should_retry, Some(true));
    assert_eq!(read(500, &[("x-should-retry", "perhaps")]).should_retry, None);
}

#[test]
fn a_spent_quota_is_told_from_throttling() {
    let spent =
        |status, body: &str| read(status, &[]).with_body(status, body.as_bytes()).quota_spent;
    assert!(spent(429, r#"{"error":{"type":"insufficient_quota"}}"#));
    assert!(spent(403, r#"{"reason":"dailyLimitExceeded"}"#));
    assert!(spent(402, ""));
    assert!(!spent(429, "Too many requests"));
    assert!(!spent(429, "quota_exceeded: 60 requests per minute"));
    assert!(!spent(200, "a page about insufficient_quota"));
    let told_to_return = read(429, &[("retry-after", "1")]).with_body(429, b"quota_exceeded");
    assert!(!told_to_return.quota_spent);
}

#[test]
fn a_secondary_rate_limit_that_names_no_time_asks_for_a_minute() {
    let asked =
        |headers, body: &str| read(403, headers).with_body(403, body.as_bytes()).retry_after;
    let limited = "You have exceeded a secondary rate limit.";
    assert_eq!(asked(&[], limited), ms(60_000));
    assert_eq!(asked(&[("retry-after", "90")], limited), ms(90_000));
    assert_eq!(asked(&[], "Forbidden"), None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_epoch_reset_is_never_early(
        sent_ms in 0..5_000_u64,
        left_ms in 0..100_000_u64,
        skew in 0..7_200_u64,
        rounds_up: bool,
    ) {
        let reset_ms = NOW * 1000 + sent_ms + left_ms;
        let reset = if rounds_up { reset_ms.div_ceil(1000) } else { reset_ms / 1000 };
        let headers = [
            ("date", httpdate::fmt_http_date(now() + Duration::from_millis(sent_ms))),
            ("x-ratelimit-remaining", "0".to_owned()),
            ("x-ratelimit-reset", reset.to_string()),
        ];
        let local = UNIX_EPOCH + Duration::from_secs(NOW - 3600 + skew);
        let read = Hints::parse(200, headers, local).allowance.unwrap().reset;
        prop_assert!((left_ms..left_ms + 3000).contains(&(read.as_millis() as u64)));
    }
}
