//! Rate limits: token buckets and fixed windows.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::Deserialize;

/// The headers in which a limit is announced on every answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Announce {
    /// `RateLimit` and `RateLimit-Policy`.
    Ietf,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`, the last in seconds from now.
    Seconds,
    /// The same, with `-Reset` in seconds since 1970.
    Epoch,
}

/// A rate limit; requests beyond it get a 429.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limit {
    /// Requests a second.
    pub rate: f64,
    /// The size of the token bucket; at least 1.
    pub burst: u32,
    /// Counts `rate × window` requests in fixed windows of this many seconds, instead of a bucket.
    pub window: Option<f64>,
    /// Whether a 429 says when to return, in whole seconds rounded up.
    pub retry_after: bool,
    /// How the limit is announced, if it is.
    pub announce: Option<Announce>,
    /// `(seconds, new rate)`, in order of time.
    pub changes: Vec<(f64, f64)>,
}

impl Limit {
    /// A token bucket that starts full.
    pub fn bucket(rate: f64, burst: u32) -> Self {
        Self { rate, burst, ..Self::default() }
    }

    /// So many requests in each window of so many seconds.
    pub fn window(requests: u32, seconds: f64) -> Self {
        Self { rate: f64::from(requests) / seconds, window: Some(seconds), ..Self::default() }
    }

    /// Makes each 429 say when to return.
    pub fn retry_after(self) -> Self {
        Self { retry_after: true, ..self }
    }

    /// Announces the limit on every answer.
    pub fn announce(self, how: Announce) -> Self {
        Self { announce: Some(how), ..self }
    }

    fn rate_at(&self, now: f64) -> f64 {
        let latest = self.changes.iter().rev().find(|(at, _)| *at <= now);
        latest.map_or(self.rate, |(_, rate)| *rate)
    }
}

/// How much of a limit is used.
#[derive(Debug, Default)]
pub(crate) struct Meter {
    used: f64,
    updated: f64,
}

impl Meter {
    /// Says whether a request is admitted, and which headers its answer carries.
    pub(crate) fn admit(&mut self, limit: &Limit, now: f64) -> (bool, Vec<(&'static str, String)>) {
        let rate = limit.rate_at(now);
        let quota = match limit.window {
            Some(window) => {
                if (now / window).floor() > (self.updated / window).floor() {
                    self.used = 0.0;
                }
                (rate * window).round()
            }
            None => {
                self.used = (self.used - (now - self.updated) * rate).max(0.0);
                f64::from(limit.burst.max(1))
            }
        };
        self.updated = now;
        let admitted = self.used + 1.0 <= quota;
        if admitted {
            self.used += 1.0;
        }

        let (until_next, until_full) = match limit.window {
            Some(window) => (window - now % window, window - now % window),
            None => ((self.used + 1.0 - quota) / rate, self.used / rate),
        };
        let mut headers = Vec::new();
        if !admitted && limit.retry_after {
            headers.push(("retry-after", until_next.ceil().to_string()));
        }
        let remaining = (quota - self.used).max(0.0).floor();
        match limit.announce {
            None => {}
            Some(Announce::Ietf) => {
                let window = limit.window.unwrap_or(1.0).ceil();
                let policy = format!("\"default\";q={};w={window}", (rate * window).round());
                headers.push(("ratelimit-policy", policy));
                let state = format!("\"default\";r={remaining};t={}", until_full.ceil());
                headers.push(("ratelimit", state));
            }
            Some(how) => {
                let origin = match SystemTime::now().duration_since(UNIX_EPOCH) {
                    Ok(epoch) if how == Announce::Epoch => epoch.as_secs_f64(),
                    _ => 0.0,
                };
                headers.push(("x-ratelimit-limit", quota.to_string()));
                headers.push(("x-ratelimit-remaining", remaining.to_string()));
                headers.push(("x-ratelimit-reset", (origin + until_full).ceil().to_string()));
            }
        }
        (admitted, headers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted_in_ten_seconds(limit: &Limit) -> usize {
        let mut meter = Meter::default();
        (0..10_000).filter(|&ms| meter.admit(limit, f64::from(ms) / 1e3).0).count()
    }

    #[test]
    fn a_bucket_admits_its_burst_and_its_rate() {
        assert_eq!(admitted_in_ten_seconds(&Limit::bucket(50.0, 20)), 519);
    }

    #[test]
    fn windows_follow_a_changing_rate() {
        let limit = Limit { changes: vec![(4.0, 10.0)], ..Limit::window(100, 2.0) };
        assert_eq!(admitted_in_ten_seconds(&limit), 2 * 100 + 3 * 20);
    }
}
