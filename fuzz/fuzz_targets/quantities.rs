//! Durations, rates, shares and jitter: what is read makes sense, and is read again as written.

#![no_main]

use std::time::Duration;

use doggedly_core::{Jitter, Rate, format_duration, parse_duration, parse_share};

const WRITTEN: &str = "what we write is read";

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(duration) = parse_duration(text) {
        let shown = parse_duration(&format_duration(duration)).expect(WRITTEN);
        assert!(shown <= duration && duration - shown < Duration::from_secs(1));
        assert_eq!(parse_duration(&format!(" {} ", text.to_ascii_uppercase())), Ok(duration));
    }
    if let Ok(seconds) = text.parse::<u32>() {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds.into())));
    }
    if let Ok(rate) = text.parse::<Rate>() {
        rate.to_string().parse::<Rate>().expect(WRITTEN);
        // Evenly spaced requests never go faster than was asked, up to the clock's 584 years.
        let interval = rate.interval().as_secs_f64();
        assert!(interval * rate.per_second() > 0.999_999 || interval > 1e10, "{rate}");
    }
    if let Ok(share) = parse_share(text) {
        assert!((0.0..=1.0).contains(&share));
    }
    if let Ok(jitter) = text.parse::<Jitter>() {
        let again = jitter.to_string().parse::<Jitter>().expect(WRITTEN);
        assert_eq!(std::mem::discriminant(&again), std::mem::discriminant(&jitter));
    }
});
