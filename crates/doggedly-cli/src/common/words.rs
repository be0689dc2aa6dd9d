//! Numbers and names as messages show them.

use std::time::Duration;

use indicatif::HumanCount;

/// `1 job`, `2,500 jobs`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number), if number == 1 { "" } else { "s" })
}

/// `0.25s`, `12s`, `3m05s`, `2h10m`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{:.2}s", time.as_secs_f64()),
        1..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// `word` as it must be typed in a shell.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}
