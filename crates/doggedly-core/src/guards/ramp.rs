//! A cap on tries in flight that opens up gradually.

use std::time::Duration;

use crate::Tick;

/// Past this many in flight, the ramp is over.
const TOP: u32 = 4096;

/// Widens with successes, and also with time, so that slow answers cannot hold it shut.
#[derive(Debug)]
pub(super) struct Ramp {
    since: Option<Tick>,
    doubles_every: Duration,
    successes_per_step: u32,
    successes: u32,
}

impl Ramp {
    /// For first contact. Whatever is in flight when an unknown limit is hit is wasted, so the
    /// burst is felt out rather than jumped into.
    pub fn first_contact() -> Self {
        Self {
            since: None,
            doubles_every: Duration::from_millis(25),
            successes_per_step: 8,
            successes: 0,
        }
    }

    /// For an upstream that has only just recovered.
    pub fn recovery() -> Self {
        Self {
            since: None,
            doubles_every: Duration::from_millis(200),
            successes_per_step: 1,
            successes: 0,
        }
    }

    pub fn succeeded(&mut self) {
        self.successes = self.successes.saturating_add(1);
    }

    /// When one more try may join those in flight, unless an answer makes room sooner.
    pub fn ready_at(&mut self, in_flight: u32, now: Tick) -> Tick {
        let since = *self.since.get_or_insert(now);
        if in_flight <= self.successes / self.successes_per_step {
            return now;
        }
        since + self.doubles_every.mul_f64(f64::from(in_flight + 1).log2())
    }

    pub fn is_over(&self, now: Tick) -> bool {
        self.since.is_some_and(|since| now - since > self.doubles_every * TOP.ilog2())
    }
}
