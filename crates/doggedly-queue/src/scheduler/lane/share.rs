//! How many slots a lane may hold while others have work. A slot cannot be taken back from a
//! stalled upstream, so a lane earns its share by answering.

use std::time::Duration;

use doggedly_core::Tick;

/// A lane is stalled after a silence of this many times its last answer's time, and this long.
const STALL: (u32, Duration) = (4, Duration::from_millis(250));

#[derive(Debug, Default)]
pub(in crate::scheduler) struct Share {
    answers: u32,
    latency: Duration,
    /// The last answer, or the first send after it had nothing in flight.
    heard: Tick,
}

impl Share {
    pub fn sent(&mut self, in_flight: u32, now: Tick) {
        if in_flight == 0 {
            self.heard = now;
        }
    }

    pub fn answered(&mut self, started: Tick, now: Tick) {
        *self =
            Self { answers: self.answers.saturating_add(1), latency: now - started, heard: now };
    }

    pub fn timed_out(&mut self) {
        self.answers /= 2;
    }

    pub fn slots(&self, concurrency: u32, now: Tick) -> u32 {
        let few = (concurrency / 16).max(1);
        if now - self.heard > self.latency.saturating_mul(STALL.0).max(STALL.1) {
            return few;
        }
        // The others always keep a few, in case it stalls with all that it has.
        few.saturating_add(self.answers).min(concurrency - few).max(1)
    }
}
