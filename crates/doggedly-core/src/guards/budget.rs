//! The retry budget: successes earn retries, so a flaky upstream gets many and a dead one few.

use std::time::Duration;

use crate::Tick;

/// Retries are counted in nanoseconds of trickle, so that refilling is a subtraction of times.
const RETRY: u64 = 100_000_000;
const EARNED_PER_SUCCESS: u64 = RETRY / 2;

#[derive(Debug)]
pub(super) struct Budget {
    balance: u64,
    /// The trickle refills only up to the starting allowance; more has to be earned.
    allowance: u64,
    most: u64,
    trickled_until: Option<Tick>,
}

impl Budget {
    pub fn new(allowance: u32, most: u32) -> Self {
        let allowance = u64::from(allowance) * RETRY;
        Self { balance: allowance, allowance, most: u64::from(most) * RETRY, trickled_until: None }
    }

    /// Credits a success, and refunds the retries that led to it.
    pub fn earn(&mut self, refund: u32) {
        self.balance =
            (self.balance + EARNED_PER_SUCCESS + u64::from(refund) * RETRY).min(self.most);
    }

    /// When a retry can next be paid for: `now`, or soon after.
    pub fn ready_at(&mut self, now: Tick) -> Tick {
        let since = self.trickled_until.unwrap_or(now);
        self.trickled_until = Some(since.max(now));
        let room = self.allowance.saturating_sub(self.balance);
        self.balance += now.0.saturating_sub(since.0).min(room);
        now + Duration::from_nanos(RETRY.saturating_sub(self.balance))
    }

    pub fn spend(&mut self, now: Tick) -> bool {
        let affordable = self.ready_at(now) == now;
        if affordable {
            self.balance -= RETRY;
        }
        affordable
    }

    pub fn is_full(&self) -> bool {
        self.balance == self.most
    }
}
