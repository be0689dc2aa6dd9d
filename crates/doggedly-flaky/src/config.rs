//! How the server treats all its requests.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Fault, Limit, Reply};

/// The server's character; the default is healthy. In JSON every field is optional.
///
/// A request meets, in this order: outages, the token, the limit, stray 429s, its script, bad
/// jobs, random failures. Times are seconds since the first request under this configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Seeds the random failures and stray 429s.
    pub seed: u64,
    /// Seconds added to every answer.
    pub latency: f64,
    /// The healthy answer.
    pub reply: Reply,
    /// Answers by path, or by path and query, in order; the last one repeats.
    pub scripts: BTreeMap<String, Vec<Reply>>,
    /// The share of requests, 0 to 1, that get one of `failures`.
    pub fail: f64,
    /// Unless set: 500, 502, 503, a dropped connection and a cut body.
    pub failures: Vec<Reply>,
    /// The share of requests that get a 429 without `Retry-After`, for no reason.
    pub stray_429: f64,
    /// A rate limit.
    pub limit: Option<Limit>,
    /// Times when every request fails.
    pub outages: Vec<Outage>,
    /// Requests get a 401 unless they carry `Authorization: Bearer TOKEN` or `?token=TOKEN`.
    pub token: Option<String>,
    /// Jobs `(first, past the last)` that always get a 500; a job is a path ending in `/NUMBER`.
    pub bad_jobs: Option<(u64, u64)>,
    /// Keeps every request, unless turned off for a long run. [`Stats`](crate::Stats) are always kept.
    pub log: bool,
}

impl Default for Config {
    fn default() -> Self {
        let cut = Reply::default().fault(Fault::Cut);
        Self {
            seed: 0,
            latency: 0.0,
            reply: Reply::default(),
            scripts: BTreeMap::new(),
            fail: 0.0,
            failures: vec![500.into(), 502.into(), 503.into(), Reply::hang_up(), cut],
            stray_429: 0.0,
            limit: None,
            outages: Vec::new(),
            token: None,
            bad_jobs: None,
            log: true,
        }
    }
}

/// A time when every request fails.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outage {
    /// When it starts, in seconds.
    pub at: f64,
    /// How long it lasts, in seconds.
    pub lasts: f64,
    /// What requests get meanwhile; a 503 unless set.
    #[serde(default = "unavailable")]
    pub reply: Reply,
}

fn unavailable() -> Reply {
    Reply::status(503)
}

impl Outage {
    /// An outage of 503s.
    pub fn new(at: f64, lasts: f64) -> Self {
        Self { at, lasts, reply: unavailable() }
    }
}
