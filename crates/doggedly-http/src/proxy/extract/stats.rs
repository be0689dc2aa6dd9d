//! The extraction chain's own statistics.

use std::collections::BTreeMap;
use std::time::Duration;

use doggedly_core::{Kind, Tick};
use serde::Serialize;

use super::Halt;

/// Fewer tries than this make no rate.
const MIN_TRIES: u32 = 10;

/// What extraction has done in this run. A job is one request to the provider, with its retries.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ExtractionSummary {
    /// Jobs begun.
    pub jobs: u64,
    /// Jobs that brought exits.
    pub done: u64,
    /// Of those, the ones that did so in the first round.
    pub first_try: u64,
    /// And the ones that needed a retry.
    pub recovered: u64,
    /// Jobs given up on.
    pub failed: u64,
    /// Jobs under way, or cut short by a halt or a signal.
    pub pending: u64,
    /// Tries made.
    pub requests: u64,
    /// Failed tries by kind.
    pub kinds: BTreeMap<Kind, u64>,
    /// Exits received, duplicates included: what `max_extracted` limits.
    pub extracted: u64,
    /// Whether extraction halted.
    pub halted: bool,
    /// If so, why.
    pub halt: Option<Halt>,
}

/// The tries since failures last became too frequent.
#[derive(Default)]
pub(super) struct BadStretch {
    since: Tick,
    tries: u32,
    failures: u32,
}

impl BadStretch {
    /// Counts a try. If more than `rate` of them have now failed for `after`, returns their share.
    pub fn count(&mut self, now: Tick, failed: bool, rate: f64, after: Duration) -> Option<f64> {
        if self.tries == 0 {
            self.since = now;
        }
        self.tries += 1;
        self.failures += u32::from(failed);
        let share = f64::from(self.failures) / f64::from(self.tries);
        if share <= rate {
            *self = Self::default();
        }
        (failed && self.tries >= MIN_TRIES && now - self.since >= after).then_some(share)
    }
}
