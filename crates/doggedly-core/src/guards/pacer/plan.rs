//! How fast to cruise after a measurement, and for how long.

use std::time::Duration;

use super::fit::Bucket;
use super::survey::Measurement;
use super::{FRUGAL_RATE, Phase};

/// A cruise stays this far under the measured limit, for timers and the network are not exact.
const MARGIN: f64 = 0.99;
/// The most seconds of lateness that a cruise makes up for.
const MOST_SLACK: f64 = 0.25;
/// A cruise lasts this many sends for each refusal that led to it, and for the one to come...
pub(super) const SENDS_PER_REFUSAL: f64 = 300.0;
const MOST_REFUSALS_PAID_FOR: f64 = 8.0;
/// ...and this many times as long as their pause left the limit unused.
const TIME_PER_IDLE: f64 = 30.0;
const IMPATIENCE_AFTER_DROP: f64 = 8.0;

/// A cruise. It lasts until both its sends and its seconds are used up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub rate: f64,
    pub slack: Duration,
    pub sends: f64,
    pub seconds: f64,
}

/// How the pacer stood when it was refused.
#[derive(Clone, Copy, Debug)]
pub(super) struct Refusal {
    pub phase: Phase,
    pub rate: f64,
    /// The rate of the last cruise.
    pub learned: Option<f64>,
    /// How many tries were refused.
    pub count: f64,
    pub surely_limited: bool,
}

/// What past cruises have taught.
#[derive(Debug, Default)]
pub(super) struct Planner {
    /// Cruises in a row that ended in a refusal.
    setbacks: u32,
    /// Probes that ended at the rate already learned, since it last moved.
    agreements: u32,
    /// By how much cruises are shortened, because a limit that has dropped tends to come back.
    impatience: f64,
    last_bucket: Option<Bucket>,
}

impl Planner {
    pub fn has_had_a_setback(&self) -> bool {
        self.setbacks > 0
    }

    /// Whether a probe should stop at its first refusal: the limit has been met before, or has so
    /// little burst that going on would lose tokens unseen and spoil the count.
    pub fn expects_a_limit(&self) -> bool {
        self.agreements > 0 || self.last_bucket.is_some_and(|bucket| bucket.is_shallow())
    }

    pub fn plan(&mut self, measured: Measurement, refusal: Refusal) -> Plan {
        let Measurement { bucket, window, floor, pause } = measured;
        let searched = matches!(refusal.phase, Phase::Search { .. });
        let cruised = matches!(refusal.phase, Phase::Cruise { .. });
        self.setbacks = if cruised { self.setbacks.saturating_add(1) } else { 0 };
        // Whatever the fit says, a rate that is refused time after time must come down.
        let ceiling = refusal.rate * (1.0 - 0.01 * 2f64.powi(self.setbacks.min(5) as i32));
        let fitted = (window.unwrap_or_else(|| bucket.best_guess(searched)) * MARGIN)
            .min(ceiling)
            .max(floor.min(refusal.rate) * 0.97);
        // Only a deep bucket can bear a cruise that is too fast. Elsewhere, a probe that ends just
        // under the cruise has counted coarsely, and would wear the rate down a little each time.
        let no_savings = window.is_some() || bucket.is_shallow();
        let rate = match refusal.phase {
            Phase::Probe { from, .. } if no_savings && (0.9 * from..from).contains(&fitted) => from,
            _ => fitted,
        };
        self.compare(refusal.learned.map(|before| rate / before), bucket);

        // A few 429s that name no time may have been strays, until a probe ends at the same rate.
        let confirmed = refusal.surely_limited || self.agreements > self.setbacks;
        let tolerable = if rate < FRUGAL_RATE { 1.5 } else { Bucket::VAGUE };
        let vague = searched && window.is_none() && bucket.spread() > tolerable;
        let patience = if confirmed && !vague { self.impatience.recip() } else { 0.0 };
        let saved_up = if window.is_some() { 0.0 } else { bucket.burst / rate };
        Plan {
            rate,
            slack: Duration::from_secs_f64((saved_up / 2.0 - rate.recip()).clamp(0.0, MOST_SLACK)),
            sends: SENDS_PER_REFUSAL * (refusal.count + 1.0).min(MOST_REFUSALS_PAID_FOR) * patience,
            seconds: TIME_PER_IDLE * (pause - saved_up).max(0.0) * patience,
        }
    }

    /// Takes in by what factor the learned rate has changed.
    fn compare(&mut self, change: Option<f64>, bucket: Bucket) {
        // A rate that falls only because windows no longer fit is a correction, and no drop.
        let slower = |last: Bucket| bucket.least_rate < 0.8 * last.least_rate;
        let dropped = self.last_bucket.replace(bucket).is_some_and(slower);
        self.impatience = match change {
            Some(..0.8) if dropped => IMPATIENCE_AFTER_DROP,
            Some(1.25..) => 1.0,
            _ => (self.impatience / 1.3).max(1.0),
        };
        self.agreements = match change {
            Some(0.85..1.15) => self.agreements.saturating_add(u32::from(self.setbacks == 0)),
            _ => 0,
        };
    }
}
