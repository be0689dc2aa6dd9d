//! One upstream's jobs and guards. [`start`] says which job may go, and [`end`] what its try showed.

mod backlog;
mod end;
mod groups;
mod halted;
mod health;
mod share;
mod start;

use std::time::Duration;

use backlog::Backlog;
use doggedly_core::guards::{Guard, Guards, Hold, Learned};
use doggedly_core::shared::Member;
use doggedly_core::{Policy, Tick};
pub(super) use halted::Halted;
use health::Health;
use share::Share;

use super::{Halt, HaltCause, Limits, Memory, Sharing, Trouble};

#[derive(Debug)]
pub(super) struct Lane<T> {
    pub guards: Guards,
    /// Its part in a limit that other processes may share, and whether it has begun to take it.
    pub member: Option<Box<Member>>,
    is_sharing: bool,
    pub backlog: Backlog<T>,
    pub health: Health,
    pub halted: Option<Box<Halted>>,
    pub in_flight: u32,
    first_tries_in_flight: u32,
    witness_in_flight: bool,
    pub share: Share,
    /// It is among the drained lanes that may be evicted.
    pub retired: bool,
    /// Its untried jobs come from redirects, and so are no sample of the input.
    pub redirected_to: bool,
    /// A `Retry-After` above `max_retry_after`, as it was given.
    asked_too_long: Option<Duration>,
    /// What the store has been told, or has told us.
    remembered: Memory,
}

impl<T> Lane<T> {
    pub fn new(limits: &Limits, sharing: Sharing) -> Self {
        let mut guards = Guards::for_jobs(limits.rate);
        limits.quotas.into_iter().flatten().for_each(|rate| guards.add_quota(rate));
        Self {
            guards,
            member: (sharing != Sharing::Never).then(|| Member::new(limits.rate, 1).into()),
            is_sharing: sharing == Sharing::Always || limits.rate.is_some(),
            backlog: Backlog::new(limits.hold_back),
            health: Health::default(),
            halted: None,
            in_flight: 0,
            first_tries_in_flight: 0,
            witness_in_flight: false,
            share: Share::default(),
            retired: false,
            redirected_to: false,
            asked_too_long: None,
            remembered: Memory::default(),
        }
    }

    pub fn recall(&mut self, memory: Memory) {
        self.guards.pause_until(memory.paused_until);
        self.is_sharing |= memory.learned_rate.is_some();
        match (memory.learned_rate, &mut self.member) {
            (Some(rate), Some(member)) => member.recall_rate(rate),
            // Our own last word comes back from the store, and may be out of date by now.
            (Some(rate), None) if Some(rate) != self.remembered.learned_rate => {
                self.guards.adopt_rate(rate);
            }
            _ => {}
        }
        self.remembered = Memory {
            paused_until: memory.paused_until.max(self.remembered.paused_until),
            learned_rate: memory.learned_rate.or(self.remembered.learned_rate),
        };
    }

    /// Brings the guards in line with what is shared, and says when the next request is due.
    pub fn update_member(&mut self, now: Tick) -> Option<Tick> {
        let member = self.member.as_mut()?;
        self.is_sharing |= self.guards.learned_rate().is_some();
        if self.is_sharing {
            member.update(&mut self.guards, now);
        }
        self.next_request(now)
    }

    pub fn next_request(&self, now: Tick) -> Option<Tick> {
        self.member.as_ref().filter(|_| self.is_sharing).map(|member| member.next_request(now))
    }

    /// The limits that have been learned. A shared rate is that of all together.
    pub fn learned(&self) -> impl Iterator<Item = Learned> {
        let total = self.guards.learned_rate().and(self.learned_rate());
        self.guards.learned().map(move |it| Learned { rate: it.rate.and(total).or(it.rate), ..it })
    }

    fn learned_rate(&self) -> Option<f64> {
        self.member.as_ref().and_then(|it| it.learned_rate()).or(self.guards.learned_rate())
    }

    /// What has been learned since the store was last told.
    pub fn news(&mut self) -> Option<Memory> {
        let memory =
            Memory { paused_until: self.guards.paused_until(), learned_rate: self.learned_rate() };
        (std::mem::replace(&mut self.remembered, memory) != memory).then_some(memory)
    }

    /// Whether the lane has met a rule for halting.
    pub fn trouble(
        &mut self,
        policy: &Policy,
        limits: &Limits,
        nothing_else_left: bool,
        now: Tick,
    ) -> Option<Halt> {
        if limits.trouble == Trouble::Wait || self.backlog.is_drained() {
            return None;
        }
        let out_of_patience = self.health.patience_ends(limits, nothing_else_left) <= now;
        if limits.trouble == Trouble::KeepGoing {
            if out_of_patience {
                self.resign();
            }
            return None;
        }
        let asked = self.asked_too_long.or_else(|| too_long(self.hold(now), policy, now));
        (asked.map(|asked| self.health.halt(HaltCause::RetryAfterTooLong { asked })))
            .or_else(|| self.health.failing_jobs())
            .or_else(|| self.health.failing_tries(now).filter(|_| out_of_patience))
    }

    /// Whether it has halted, and is not being probed.
    pub fn is_shut(&self) -> bool {
        self.halted.as_ref().is_some_and(|halted| !halted.is_probing)
    }

    /// Ends a halt, and says whether there was one.
    pub fn resume(&mut self) -> bool {
        let was_halted = self.halted.take().is_some();
        if was_halted {
            self.asked_too_long = None;
            self.health.start_afresh();
            self.backlog.store_has_job_at(Tick::ZERO);
        }
        was_halted
    }

    fn has_untried(&self, now: Tick) -> bool {
        self.backlog.has_probe()
            || !self.backlog.groups.is_empty()
            || self.backlog.expects_more(now)
    }

    fn postpone_costly_probe(&mut self, now: Tick) {
        if let Some(until) = self.health.next_costly_probe(now) {
            self.guards.postpone_probe(until);
        }
    }

    /// What holds every job at hand, and until when at the least.
    pub fn hold(&mut self, now: Tick) -> Option<Hold> {
        let holds = self.backlog.usages().map(|usage| self.guards.hold(usage, now));
        holds
            .min_by_key(|hold| hold.map(|hold| hold.until))
            .unwrap_or_else(|| self.guards.hold_for_all(now))
    }

    fn resign(&mut self) {
        self.health.resign();
        self.guards.close();
    }
}

/// The wait that the upstream has asked of everyone, if it is more than the policy accepts.
fn too_long(hold: Option<Hold>, policy: &Policy, now: Tick) -> Option<Duration> {
    let asked = hold.filter(|hold| matches!(hold.by, Guard::Pause | Guard::Allowance))?.until - now;
    (asked > policy.max_retry_after()).then_some(asked)
}
