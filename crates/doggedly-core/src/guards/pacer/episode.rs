//! A run of refusals with nothing accepted between them, and how long to rest during it.

use super::background::Sort;
use super::history::{Entry, History};
use super::meters::LONGEST_WINDOW;

/// Failures that do not say they are refusals are an outage once so many probes have failed, over
/// so many seconds, unless they have been a limit's before.
const OUTAGE_PROBES: u32 = 3;
const OUTAGE_SECONDS: f64 = 0.2;
/// A probe follows the last after this share of the time so far.
const PROBE_SHARE: f64 = 0.53;
const LEAST_PROBE_SECONDS: f64 = 0.15;
/// The most seconds between probes of a limit that says 429, and of one that may be an outage.
const LONGEST_THROTTLED_REST: f64 = 20.0;
const LONGEST_OTHER_REST: f64 = 1.5;
/// The seconds of rest after a first refusal, which give a bucket enough to be measured by.
const FIRST_REST: f64 = 0.34;
/// A later one is followed by the time for this many requests.
const REST_REQUESTS: f64 = 1.6;
/// Chance does not refuse more at once than this many, and so many for each that is accepted.
const CROWD: f64 = 1.9;
const CROWD_PER_ACCEPTED: f64 = 1.1;

/// A request that failed.
#[derive(Clone, Copy)]
pub(super) struct Failed {
    pub number: u64,
    pub size: f64,
    pub sort: Sort,
    /// The seconds that its response asked to wait.
    pub pause: f64,
    pub is_retry: bool,
    /// It left unrecorded, some time before its entry says.
    pub is_late: bool,
    /// The latest success was for another account or route.
    pub others_work: bool,
    /// No breaker would hold the others back in an outage, so they would use up their attempts.
    pub lacks_breaker: bool,
}

/// What an episode is put down to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reading {
    Limit,
    /// Timeouts, after ever slower responses.
    Overload,
    /// Nothing yet shows that such failures are refusals.
    Doubtful,
    Outage,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Episode {
    pub sort: Sort,
    pub reading: Reading,
    pub first: Entry,
    pub last: u64,
    /// The pace that was refused.
    pub pace: f64,
    /// The longest wait that was asked for.
    pub pause: f64,
    refusals: u32,
    /// Those among them that left after a slowdown.
    pub probes: u32,
    /// Requests up to this one had left by the last slowdown.
    slowed_at: u64,
}

impl Episode {
    pub fn new(sort: Sort, reading: Reading, first: Entry, pace: f64, sent: u64) -> Self {
        let last = first.number;
        Self {
            sort,
            reading,
            first,
            last,
            pace,
            pause: 0.0,
            refusals: 0,
            probes: 0,
            slowed_at: sent,
        }
    }

    pub fn includes(&self, failed: Failed, history: &History) -> bool {
        let accepted =
            history.entry(failed.number).before[0] - history.entry(self.slowed_at + 1).before[0];
        // A success or two do not end an outage.
        let is_over = accepted > if self.reading == Reading::Outage { 2.0 } else { 0.0 };
        self.sort == failed.sort && (failed.is_late || failed.number <= self.slowed_at || !is_over)
    }

    /// Adds a refusal. If it is a probe's, returns the seconds for which all has been refused.
    pub fn add(&mut self, failed: Failed, history: &History) -> Option<f64> {
        let entry = history.entry(failed.number);
        let is_probe = self.refusals > 0 && !failed.is_late && failed.number > self.slowed_at;
        self.refusals += 1;
        self.probes += u32::from(is_probe);
        self.last = self.last.max(failed.number);
        self.pause = self.pause.max(failed.pause);
        let shut_out_for = entry.at - self.first.at;
        // No breaker holds back one account or route while the others work.
        let is_alone = is_probe && failed.others_work && entry.before[0] >= 1.0;
        if is_alone && self.reading != Reading::Overload && shut_out_for <= LONGEST_WINDOW {
            self.reading = Reading::Limit;
        }
        if self.reading == Reading::Outage {
            return None;
        } else if is_probe || failed.is_late {
            self.slowed_at = history.sent;
        }
        // Many callers that have used up a first window are best kept waiting for its end.
        let are_many = history.sent as f64 - history.accepted[0] > f64::from(self.probes + 1);
        let is_new = !history.is_partial && self.first.at - history.entry(0).at < LONGEST_WINDOW;
        let is_hasty =
            self.reading == Reading::Doubtful && !(failed.lacks_breaker && are_many && is_new);
        // While earlier requests may still succeed, the breaker would not open.
        if self.sort != Sort::Throttled
            && self.probes >= OUTAGE_PROBES
            && entry.in_flight <= 2
            && shut_out_for > if is_hasty { OUTAGE_SECONDS } else { LONGEST_WINDOW }
        {
            self.reading = Reading::Outage;
        }
        is_probe.then_some(shut_out_for)
    }

    /// Whether more were refused at once than chance would have it.
    pub fn is_crowd(&self, history: &History) -> bool {
        let accepted = history.entry(self.last).before[0] - self.first.before[0];
        f64::from(self.refusals - self.probes) > CROWD + CROWD_PER_ACCEPTED * accepted
    }

    pub fn is_new(&self) -> bool {
        self.refusals == 1
    }

    pub fn is_probing(&self, sent: u64) -> bool {
        self.probes > 0 && self.reading != Reading::Outage && self.slowed_at == sent
    }

    /// How long to send nothing, after a refusal that took `lag` to arrive, at this pace.
    pub fn rest(&self, shut_out_for: Option<f64>, pace: f64, lag: f64, is_first: bool) -> f64 {
        let interval = pace.min(self.pace).recip();
        let rest = match shut_out_for {
            Some(seconds) => {
                (seconds * PROBE_SHARE).max(interval.min(seconds)).max(LEAST_PROBE_SECONDS)
            }
            None if self.refusals > 1 => interval.min(lag / 2.0),
            None if is_first && self.reading == Reading::Limit => FIRST_REST,
            None => REST_REQUESTS * interval,
        };
        rest.min(if self.sort == Sort::Throttled {
            interval.max(LONGEST_THROTTLED_REST)
        } else if self.reading == Reading::Doubtful && self.probes < OUTAGE_PROBES {
            OUTAGE_SECONDS
        } else {
            LONGEST_OTHER_REST
        })
    }
}
