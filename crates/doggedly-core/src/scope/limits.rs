//! The limits that are announced inside attempts, and which of them their guards are to follow.
//!
//! One function's attempts may go to any number of hosts, and one host's limit must not hold them
//! all. So a limit is followed only for as long as attempt after attempt draws on it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::Scope;
use crate::hints::Identity;
use crate::{Allowance, Exchange, Hints, Tick};

/// How many limits an attempt remembers.
const MOST: usize = 16;
/// The attempts in a row that it takes are two at first, and double after each mistake.
const MOST_DOUBLINGS: u32 = 5;

/// A limit of any origin.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Key {
    origin: u64,
    limit: Identity,
}

/// The last that an attempt has heard of a limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heard {
    id: Key,
    allowance: Allowance,
    at: Tick,
    requests: u64,
}

impl Heard {
    /// As the guards count: in attempts, and from the end of this one.
    fn for_attempts(&self, now: Tick) -> Allowance {
        let Allowance { remaining, reset, refills, .. } = self.allowance;
        if refills || self.id.limit.tokens {
            return self.allowance;
        }
        let (remaining, reset) = (remaining / self.requests, reset.saturating_sub(now - self.at));
        Allowance { remaining, reset, ..self.allowance }
    }
}

impl Scope {
    /// Notes the limits that the success of a [watched](Exchange::watch) request announces.
    pub fn note_limits(&self, request: &Exchange, hints: &Hints, at: Tick) {
        let Hints { allowance, tokens, .. } = *hints;
        let job = self.chain().find(|scope| scope.node.job_key.is_some());
        if let Some(job) = job.filter(|_| request.work().repeatable_if_answered) {
            job.state().limits = Some(Box::new(Hints { allowance, tokens, ..Hints::default() }));
        }
        let announced = Identity::announced(hints, request.work().usage);
        for (limit, allowance) in announced.into_iter().flatten() {
            let id = Key { origin: request.origin, limit };
            for mut state in self.in_flight() {
                let heard = Heard { id, allowance, at, requests: 1 };
                let has_room = state.heard.len() < MOST;
                match state.heard.iter_mut().find(|it| it.id == id) {
                    Some(known) => *known = Heard { requests: known.requests + 1, ..heard },
                    None => state.heard.extend(has_room.then_some(heard)),
                }
            }
        }
    }
}

/// The limits that the latest attempts under one set of guards have all drawn on.
#[derive(Debug, Default)]
pub struct CommonLimits {
    /// Work that hears of no limit takes no lock.
    knows_any: AtomicBool,
    streaks: Mutex<Streaks>,
}

#[derive(Debug, Default)]
struct Streaks {
    /// For each limit of the last attempt, how many in a row have drawn on it.
    lengths: Vec<(Key, u32)>,
    /// What the guards have been told of.
    followed: Vec<(Key, Allowance)>,
    mistakes: u32,
}

impl CommonLimits {
    /// What to tell the guards with the success of an attempt, which may have had no scope.
    #[inline]
    pub fn after(&self, attempt: Option<&Scope>, now: impl FnOnce() -> Tick) -> Hints {
        let heard = attempt.map(|it| std::mem::take(&mut it.state().heard)).unwrap_or_default();
        let of_model = attempt.and_then(Scope::limits).unwrap_or_default();
        if heard.is_empty() && !self.knows_any.load(Relaxed) {
            return of_model;
        }
        let now = now();
        let mut streaks = self.streaks.lock().unwrap_or_else(PoisonError::into_inner);
        streaks.count(&heard);
        let allowance = streaks.tell(&heard, false, of_model.allowance, now);
        let tokens = streaks.tell(&heard, true, of_model.tokens, now);
        self.knows_any.store(!(heard.is_empty() && streaks.followed.is_empty()), Relaxed);
        Hints { allowance, tokens, ..Hints::default() }
    }
}

impl Streaks {
    fn length(&self, id: Key) -> u32 {
        self.lengths.iter().find(|it| it.0 == id).map_or(0, |it| it.1)
    }

    fn count(&mut self, heard: &[Heard]) {
        self.lengths =
            heard.iter().map(|it| (it.id, self.length(it.id).saturating_add(1))).collect();
    }

    /// The tightest limit of one sort. A model's is followed from its first reply, and for good.
    fn tell(
        &mut self,
        heard: &[Heard],
        tokens: bool,
        of_model: Option<Allowance>,
        now: Tick,
    ) -> Option<Allowance> {
        let is_left = |(id, _): &(Key, _)| id.limit.tokens == tokens && self.length(*id) == 0;
        if let Some(left) = self.followed.iter().position(is_left) {
            self.mistakes = MOST_DOUBLINGS.min(self.mistakes + 1);
            // The guards forget a limit that goes unmentioned after its reset.
            let (_, allowance) = self.followed.swap_remove(left);
            return Some(Allowance { remaining: 0, reset: Duration::ZERO, ..allowance });
        }
        let common = heard.iter().filter(|it| {
            it.id.limit.tokens == tokens
                && self.length(it.id) >= 2 << self.mistakes
                && Some(it.allowance) != of_model
        });
        let tightest =
            common.map(|it| (it.id, it.for_attempts(now))).min_by_key(|it| it.1.remaining);
        let is_tighter =
            |it: &(_, Allowance)| of_model.is_none_or(|own| it.1.remaining < own.remaining);
        let Some((id, allowance)) = tightest.filter(is_tighter) else { return of_model };
        self.followed.retain(|it| it.0 != id);
        self.followed.push((id, allowance));
        Some(allowance)
    }
}
