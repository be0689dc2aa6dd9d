//! `Retry-After` and rate-limit headers: reading never fails, and a plain number is never shortened.

#![no_main]

use std::time::{Duration, UNIX_EPOCH};

use doggedly_core::Hints;

const NAMES: [&str; 8] = [
    "retry-after",
    "x-ratelimit-reset",
    "x-ratelimit-remaining",
    "ratelimit",
    "date",
    "x-ratelimit-reset-tokens",
    "x-ratelimit-remaining-tokens",
    "retry-after-ms",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let now = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let _ = Hints::parse(429, NAMES.iter().zip(data.split(|byte| *byte == b'\n')), now)
        .with_body(429, data);

    let asked = Hints::parse(503, [("retry-after", data)], now).retry_after;
    if let Some(seconds) = str::from_utf8(data).ok().and_then(|text| text.parse().ok())
        && data[0] != b'+'
        && data.len() < 4000
    {
        assert_eq!(asked, Some(Duration::from_secs(seconds)));
    }
});
