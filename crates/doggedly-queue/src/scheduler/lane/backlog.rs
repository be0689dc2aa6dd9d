//! The few jobs of one lane that are in memory, and the order they leave in.

use std::collections::{BTreeMap, VecDeque};

use doggedly_core::Tick;
use doggedly_core::guards::Usage;

use super::groups::Groups;
use crate::scheduler::{Job, Pick};

/// How many jobs are held back as probes.
const RESERVE: usize = 16;
/// A shorter run of failures than this opens no breaker, so a smaller lane needs no reserve.
pub(super) const SMALL_LANE: usize = 32;

/// How many jobs a halted lane's probe is chosen from.
const PROBE_CHOICE: usize = 8;

#[derive(Debug)]
pub(in crate::scheduler) struct Backlog<T> {
    untried: VecDeque<Job<T>>,
    /// Untried jobs from across the input, ordered so that any few in a row lie far apart.
    reserve: VecDeque<Job<T>>,
    /// By due time, then by arrival.
    waiting: BTreeMap<(Tick, u64), Job<T>>,
    arrivals: u64,
    pub groups: Groups<T>,
    buffer: usize,
    /// Waiting jobs that came from the store. They count against the next fetch, so that a store
    /// full of due retries is not pulled into memory.
    fetched_waiting: usize,
    /// When the store next has a due job.
    stored_due: Tick,
    fetching: Option<Pick>,
    hold_back: bool,
    reserve_wanted: bool,
}

impl<T> Backlog<T> {
    pub fn new(hold_back: bool) -> Self {
        Self {
            untried: VecDeque::new(),
            reserve: VecDeque::new(),
            waiting: BTreeMap::new(),
            arrivals: 0,
            groups: Groups::new(),
            buffer: 0,
            fetched_waiting: 0,
            stored_due: Tick::NEVER,
            fetching: None,
            hold_back,
            reserve_wanted: false,
        }
    }

    pub fn store_has_job_at(&mut self, due: Tick) {
        self.stored_due = self.stored_due.min(due);
    }

    /// Starts a fetch if one is called for, to keep about `buffer` jobs at hand.
    pub fn start_fetch(&mut self, buffer: usize, now: Tick) -> Option<(Pick, usize)> {
        self.buffer = buffer;
        if self.fetching.is_some() || self.stored_due > now {
            return None;
        }
        let fetch = if std::mem::take(&mut self.reserve_wanted) {
            (Pick::Spread, RESERVE)
        } else if self.untried.len() + self.fetched_waiting <= buffer / 2 {
            // The answer says what is left. Whatever is shelved meanwhile is added to that.
            self.stored_due = Tick::NEVER;
            (Pick::Next, buffer)
        } else {
            (Pick::After(self.groups.take_bookmark(buffer)?), buffer)
        };
        self.fetching = Some(fetch.0);
        Some(fetch)
    }

    /// Expects jobs for a probe: one from afar, in case those at the front are bad, and the next few.
    pub fn expect_probe(&mut self) {
        (self.stored_due, self.reserve_wanted) = (Tick::ZERO, true);
    }

    pub fn start_probe_fetch(&mut self, now: Tick) -> Option<(Pick, usize)> {
        let (pick, count) = self.start_fetch(PROBE_CHOICE, now)?;
        Some((pick, if pick == Pick::Spread { 1 } else { count }))
    }

    pub fn supply(&mut self, jobs: impl IntoIterator<Item = Job<T>>, next_due: Tick, now: Tick) {
        let pick = self.fetching.take().unwrap_or(Pick::Next);
        let mut sample = Vec::new();
        for job in jobs {
            self.groups.note(&job);
            if job.progress.attempts > 0 || job.due > now {
                self.fetched_waiting += 1;
                self.wait(job);
            } else if pick == Pick::Next {
                self.untried.push_back(job);
            } else {
                sample.push(job);
            }
        }
        match pick {
            Pick::Next => self.store_has_job_at(next_due),
            Pick::Spread => self.groups.bookmark(&sample),
            Pick::After(_) => return self.groups.extend(sample),
        }
        if std::mem::take(&mut self.hold_back) {
            self.reserve_wanted = self.stored_due <= now;
            if self.untried.len() >= SMALL_LANE {
                // Of a lane that goes on in the store, these stand for its start.
                sample = self.take_sample(RESERVE.min(self.untried.len() / 4));
            }
        }
        let mut sample: Vec<_> = sample.into_iter().rev().enumerate().collect();
        sample.sort_by_key(|(place, _)| place.reverse_bits());
        // Every other place goes to those already held back, which stand for another part of the input.
        for (index, (_, job)) in sample.into_iter().enumerate() {
            self.reserve.insert((2 * index).min(self.reserve.len()), job);
        }
    }

    fn take_sample(&mut self, count: usize) -> Vec<Job<T>> {
        let step = self.untried.len() / count;
        (0..count)
            .filter_map(|taken| self.untried.remove(step / 2 + taken * step - taken))
            .collect()
    }

    /// The jobs that could go next, one of each group. None if there is no telling without a look.
    pub fn usages(&self) -> impl Iterator<Item = Usage> {
        self.groups.usages(self.buffer)
    }

    pub fn wait(&mut self, job: Job<T>) {
        self.groups.note(&job);
        self.arrivals += 1;
        self.waiting.insert((job.due, self.arrivals), job);
    }

    /// Puts a job that has no failure behind it first in line, or first among the probes. It is
    /// handed back if `most` are in line already.
    pub fn go_on(&mut self, job: Job<T>, as_probe: bool, most: usize) -> Option<Job<T>> {
        self.groups.note(&job);
        match as_probe {
            true => self.reserve.push_front(job),
            false if self.untried.len() < most => self.untried.push_front(job),
            false => return Some(job),
        }
        None
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn first_waiting(&self) -> Option<&Job<T>> {
        self.waiting.values().next()
    }

    pub fn take_first_waiting(&mut self) -> Option<Job<T>> {
        self.fetched_waiting = self.fetched_waiting.saturating_sub(1);
        self.waiting.pop_first().map(|(_, job)| job)
    }

    /// Of the first due jobs, the one that can best afford to lose an attempt.
    pub fn take_least_tried(&mut self, now: Tick) -> Option<Job<T>> {
        let key = *self
            .waiting
            .range(..=(now, u64::MAX))
            .take(256)
            .min_by_key(|(_, job)| job.progress.attempts)?
            .0;
        self.fetched_waiting = self.fetched_waiting.saturating_sub(1);
        self.waiting.remove(&key)
    }

    pub fn has_next(&self) -> bool {
        !self.untried.is_empty()
    }

    pub fn take_next(&mut self) -> Option<Job<T>> {
        self.untried.pop_front()
    }

    pub fn has_reserve(&self) -> bool {
        !self.reserve.is_empty()
    }

    pub fn has_probe(&self) -> bool {
        self.has_reserve() || self.has_next()
    }

    /// An untried job from as far as possible from those that have been failing.
    pub fn take_probe(&mut self) -> Option<Job<T>> {
        self.reserve_wanted |= self.reserve.len() <= 1;
        self.reserve.pop_front().or_else(|| self.untried.pop_back())
    }

    /// The first probe that is wanted, if there is one, and otherwise any.
    pub fn take_probe_preferring(&mut self, wanted: impl Fn(&Job<T>) -> bool) -> Option<Job<T>> {
        match (self.reserve.iter().position(&wanted), self.untried.iter().rposition(&wanted)) {
            (Some(index), _) => self.reserve.swap(0, index),
            (None, Some(index)) if index + 1 < self.untried.len() || !self.reserve.is_empty() => {
                return self.untried.remove(index);
            }
            (None, _) => {}
        }
        self.take_probe()
    }

    /// Whether the store may be about to supply jobs.
    pub fn expects_more(&self, now: Tick) -> bool {
        self.fetching.is_some() || (self.stored_due <= now && self.fetched_waiting == 0)
    }

    /// Whether a probe should wait for a sample that is on its way.
    pub fn expects_reserve(&self, now: Tick) -> bool {
        self.fetching == Some(Pick::Spread) || (self.reserve_wanted && self.stored_due <= now)
    }

    /// Lets the reserve run as ordinary jobs.
    pub fn release_reserve(&mut self) {
        self.untried.append(&mut self.reserve);
    }

    pub fn stored_due(&self) -> Tick {
        self.stored_due
    }

    pub fn is_fetching(&self) -> bool {
        self.fetching.is_some()
    }

    pub fn is_drained(&self) -> bool {
        !self.has_probe()
            && self.waiting.is_empty()
            && self.groups.is_empty()
            && self.fetching.is_none()
            && self.stored_due == Tick::NEVER
    }

    /// Gives up every job, and expects none from the store.
    pub fn drain(&mut self) -> impl Iterator<Item = Job<T>> {
        (self.stored_due, self.fetched_waiting) = (Tick::NEVER, 0);
        let (untried, reserve) =
            (std::mem::take(&mut self.untried), std::mem::take(&mut self.reserve));
        self.groups
            .drain()
            .chain(untried)
            .chain(reserve)
            .chain(std::mem::take(&mut self.waiting).into_values())
    }
}
