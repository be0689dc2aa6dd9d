//! How many jobs one worker of many claims ahead.

use std::time::Duration;

use doggedly_core::Tick;

const WINDOW: Duration = Duration::from_millis(50);
/// A worker holds about this many windows' worth of jobs.
const WINDOWS_AHEAD: usize = 4;
const MOST: usize = 2048;

/// Enough that a fast worker claims in large groups, and so few that a slow one leaves the rest
/// to the others.
pub(super) struct Appetite {
    concurrency: usize,
    since: Tick,
    started: usize,
}

impl Appetite {
    pub fn new(concurrency: usize) -> Self {
        Self { concurrency, since: Tick::ZERO, started: 0 }
    }

    pub fn count_start(&mut self) {
        self.started += 1;
    }

    /// The new size of the buffer, once a window has passed.
    pub fn review(&mut self, now: Tick) -> Option<usize> {
        let windows = (now - self.since).div_duration_f64(WINDOW);
        (windows >= 1.0).then(|| {
            let per_window = (std::mem::take(&mut self.started) as f64 / windows) as usize;
            self.since = now;
            (per_window * WINDOWS_AHEAD).min(MOST).max(self.concurrency)
        })
    }
}
