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
    Some(Allowance { remaining, reset, ..Allowance::default() })
}

fn rounded(remaining: u64, millis: u64) -> Option<Allowance> {
    allowance(remaining, millis).map(|it| Allowance { is_rounded: true, ..it })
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
        ("Mon, 2 Jan 2027 08:00:30 UTC", ms(30_000)),
        ("sat, 02 jan 2027 08:00:30 gmt", ms(30_000)),
        ("02 Jan 2027 09:00:30 +0100", ms(30_000)),
        ("Sat, 02 Jan 2027 08:00:30 -0000", ms(30_000)),
        ("Sat, 02 Jan 2027 08:00:30", ms(30_000)),
        ("Sat, 02-Jan-2027 08:00:30 GMT", ms(30_000)),
        ("Sat Jan 02 2027 03:00:30 GMT-0500 (Eastern Standard Time)", ms(30_000)),
        ("2027-01-02T16:00:30.5+08:00", ms(30_500)),
        ("2027-01-02 08:00:30", ms(30_000)),
        ("2027-01-02 08:00:30 UTC", ms(30_000)),
        ("Sat, 02 Jan 2027 08:00:30 GMT, Sat, 02 Jan 2027 08:00:40 GMT", ms(40_000)),
        ("1798876830", ms(30_000)),
        ("1798876830.25", ms(30_250)),
        ("1798876830250", ms(30_250)),
        ("30s", ms(30_000)),
        ("2 minutes", ms(120_000)),
        ("1798876000", None),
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
fn an_enormous_wait_stays_enormous() {
    for value in ["999999999", "9999999999", "99999999999999999999999"] {
        let asked = read(503, &[("Retry-After", value)]).retry_after;
        assert!(asked > Some(Duration::from_secs(365 * 86_400)), "{value}");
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
fn a_reset_is_measured_on_our_own_clock_if_the_servers_agrees() {
    let at = (NOW + 30).to_string();
    let date = ("date", "Sat, 02 Jan 2027 08:00:00 GMT");
    let headers = [date, ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", &at)];
    let reset = |now| Hints::parse(200, headers, now).allowance.unwrap().reset;
    let (on_time, lead) = (reset(now()), Duration::from_millis(700));
    assert_eq!(reset(now() + lead), on_time - lead);
    assert_eq!([reset(now() + 2 * lead), reset(now() - lead)], [on_time; 2]);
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
    assert_eq!(read(200, &spent).allowance, rounded(0, 31_000));
    assert_eq!(read(200, &[("retry-after", "5")]).retry_after, None);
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
        let expected = if value.contains(':') { rounded } else { allowance };
        assert_eq!(read(200, &headers).allowance, expected(3, millis), "{value}");
    }
}

#[test]
fn a_reset_that_has_passed_is_not_taken_for_a_span_of_decades() {
    for value in ["1000000000", "1000000000000"] {
        let headers = [("x-ratelimit-reset", value), ("x-ratelimit-remaining", "0")];
        assert_eq!(read(429, &headers).with_body(429, b""), Hints::default(), "{value}");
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
}

#[test]
fn tokens_are_read_beside_requests_and_the_smallest_share_is_kept() {
    let hints = read(
        200,
        &[
            ("anthropic-ratelimit-requests-limit", "50"),
            ("anthropic-ratelimit-requests-remaining", "49"),
            ("anthropic-ratelimit-requests-reset", "2027-01-02T08:00:01Z"),
            ("anthropic-ratelimit-input-tokens-limit", "40000"),
            ("anthropic-ratelimit-input-tokens-remaining", "10000"),
            ("anthropic-ratelimit-input-tokens-reset", "2027-01-02T08:00:45Z"),
            ("anthropic-ratelimit-output-tokens-limit", "8000"),
            ("anthropic-ratelimit-output-tokens-remaining", "7000"),
            ("anthropic-ratelimit-output-tokens-reset", "2027-01-02T08:00:08Z"),
        ],
    );
    let seen =
        |it: Allowance| (it.remaining, it.limit.unwrap().get(), it.reset.as_secs(), it.refills);
    assert_eq!(hints.allowance.map(seen), Some((49, 50, 2, true)));
    assert_eq!(hints.tokens.map(seen), Some((10_000, 40_000, 46, true)));
}

#[test]
fn vendors_headers_name_a_wait_too() {
    for (name, value) in [
        ("x-amz-retry-after", "1500"),
        ("x-acs-retry-after", "1500"),
        ("X-MS-Retry-After-Ms", "1500"),
        ("X-Retry-After", "1.5"),
        ("Acme-Retry-After", "1.5"),
        ("x-ratelimit-retry-after", "1.5"),
        ("X-Contentful-RateLimit-Reset", "1.5"),
    ] {
        assert_eq!(read(503, &[(name, value)]).retry_after, ms(1500), "{name}");
    }
}

#[test]
fn the_server_may_say_whether_to_retry() {
    assert_eq!(read(500, &[("x-should-retry", "false")]).should_retry, Some(false));
    assert_eq!(read(400, &[("Stripe-Should-Retry", "True")]).should_retry, Some(true));
    assert_eq!(read(500, &[("x-should-retry", "perhaps")]).should_retry, None);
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
