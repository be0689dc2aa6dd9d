//! Tries over time, in slots that widen as the log's span grows.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use doggedly_core::{FinalState, Record};

use crate::figures::chart::{BLUE, GREEN, RED, Series};

const MAX_SLOTS: i64 = 160;

/// Requests, successes and failures.
type Slot = [u64; 3];

pub struct Timeline {
    slot_ms: i64,
    slots: BTreeMap<i64, Slot>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { slot_ms: 25, slots: BTreeMap::new() }
    }
}

impl Timeline {
    pub fn add(&mut self, record: &Record) {
        let millis = record.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
        let slot = self.slots.entry(millis.div_euclid(self.slot_ms)).or_default();
        slot[0] += 1;
        slot[if record.final_state == FinalState::Done { 1 } else { 2 }] += 1;
        while self.span().end - self.span().start > MAX_SLOTS {
            self.slot_ms *= 2;
            for (index, counts) in std::mem::take(&mut self.slots) {
                let wider = self.slots.entry(index.div_euclid(2)).or_default();
                *wider = std::array::from_fn(|which| wider[which] + counts[which]);
            }
        }
    }

    fn span(&self) -> std::ops::Range<i64> {
        match (self.slots.first_key_value(), self.slots.last_key_value()) {
            (Some((first, _)), Some((last, _))) => *first..last + 1,
            _ => 0..0,
        }
    }

    /// The unit of time that suits the span, and each count a second over time in that unit.
    pub fn series(&self) -> (&'static str, [Series; 3]) {
        let (span, slot_seconds) = (self.span(), self.slot_ms as f64 / 1e3);
        let (unit, unit_seconds) = match (span.end - span.start) as f64 * slot_seconds {
            ..600.0 => ("seconds", 1.0),
            ..36_000.0 => ("minutes", 60.0),
            _ => ("hours", 3600.0),
        };
        let series = |which: usize, name: &str, colour| {
            let point = |index: i64| {
                let count = self.slots.get(&index).map_or(0, |slot| slot[which]);
                (
                    (index - span.start) as f64 * slot_seconds / unit_seconds,
                    count as f64 / slot_seconds,
                )
            };
            Series { name: name.to_owned(), colour, points: span.clone().map(point).collect() }
        };
        (unit, [series(0, "sent", BLUE), series(1, "succeeded", GREEN), series(2, "failed", RED)])
    }
}
