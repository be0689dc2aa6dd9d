//! Learning a limit from refusals.

use super::Ticket;
use crate::Tick;

#[derive(Debug, Default)]
pub(super) struct Pacer {
    rate: Option<f64>,
    cut_at: u64,
}

impl Pacer {
    pub fn rate(&self, _now: Tick) -> Option<f64> {
        self.rate
    }
    pub fn learned(&self) -> Option<f64> {
        self.rate
    }
    pub fn adopt(&mut self, rate: f64, _now: Tick) {
        self.rate = Some(rate);
    }
    pub fn is_searching(&self) -> bool {
        false
    }
    pub fn sent(&mut self, _ticket: Ticket) {}
    pub fn accepted(&mut self, _now: Tick) {
        self.rate = self.rate.map(|rate| rate + 0.5).filter(|rate| *rate < 1e4);
    }
    pub fn refused(
        &mut self,
        ticket: Ticket,
        latest: u64,
        _resume: Option<Tick>,
        _now: Tick,
    ) -> bool {
        let fresh = ticket.serial > self.cut_at;
        if fresh {
            self.cut_at = latest;
            self.rate = Some(self.rate.map_or(50.0, |rate| (rate / 2.0).max(1.0)));
        }
        fresh
    }
}
