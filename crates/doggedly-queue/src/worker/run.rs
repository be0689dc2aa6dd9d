//! The worker's books: what the scheduler's actions and the handler's outcomes mean for the store.
//!
//! Nothing here waits. A try passes through these stages, and holds its slot in all of them:
//!
//! 1. with many workers and a fixed rate, the store gives it a time to leave;
//! 2. the handler gets ready for it;
//! 3. a commit writes it ahead, together with the outcomes of earlier tries;
//! 4. the handler runs it.
//!
//! So at any moment at most `concurrency` tries have left without their outcome being stored.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use doggedly::clock;
use doggedly_core::{Hints, Kind, Policy, Rate, Reason, Sent, Tick};

use super::appetite::Appetite;
use super::held::{self, Held, Ours};
use super::lanes::Lanes;
use super::linger::Linger;
use super::quota::Quota;
use super::writer::Round;
use super::{Ended, Fate, Handler, Outcome, Status};
use crate::counts::Counts;
use crate::error::StoreError;
use crate::job::Job;
use crate::scheduler::{self, Action, Halt, Judged, LaneId, Limits, Scheduler};
use crate::store::{Change, Claim, Claimed, Commit, LEASE, Lane, News, Pick, Slots};

pub(super) type Try = scheduler::Try<Ours>;

/// How long before its last reserved slot a worker asks for more, to hide the round trip.
const RESERVE_AHEAD: Duration = Duration::from_millis(10);

/// How much later than usual a try may be for its reserved slot.
const SLOT_HOLDS: Duration = Duration::from_millis(40);

/// What does not change during a run.
#[derive(Clone)]
pub(super) struct Terms {
    pub policy: Policy,
    pub limits: Limits,
    /// Whether other workers may share the store.
    pub shared: bool,
    pub forever: bool,
}

/// Jobs that go on once a commit is stored.
struct Awaiting<R> {
    starts: Vec<(Try, R)>,
    moves: Vec<(Held, String)>,
}

impl<R> Default for Awaiting<R> {
    fn default() -> Self {
        Self { starts: Vec::new(), moves: Vec::new() }
    }
}

pub(super) struct Run<'a, H: Handler> {
    handler: &'a H,
    terms: Terms,
    scheduler: Scheduler<Ours>,
    lanes: Lanes,
    quota: Option<Quota>,
    appetite: Appetite,
    pub linger: Linger,

    /// The next round's commit, claims and reservations.
    commit: Commit,
    awaiting: Awaiting<H::Ready>,
    claims: VecDeque<Claim>,
    unslotted: BTreeMap<LaneId, Vec<Try>>,
    /// The round with the store, and when it went there.
    submitted: Option<(Awaiting<H::Ready>, Tick)>,
    reserving: VecDeque<Vec<Try>>,
    rounds: u64,
    /// The store's last news, and the rounds before it.
    news: Option<(News, u64)>,
    asked_for_news: u64,

    /// Tries for the handler to get ready for, each not before its time.
    pub to_ready: Vec<(Try, Tick)>,
    /// Tries for the handler to run.
    pub to_run: Vec<(Try, H::Ready)>,
    /// When the scheduler wants to be polled.
    pub wake_at: Tick,
    drained: bool,
    stopping: bool,
    /// Why the run is stopping, unless it was asked to.
    pub error: Option<StoreError>,
    shelved: usize,
}

impl<'a, H: Handler> Run<'a, H> {
    pub fn new(handler: &'a H, terms: Terms, limit: Option<u64>) -> Self {
        // A limited run should take the first jobs, not a spread.
        let limits =
            Limits { hold_back: terms.limits.hold_back && limit.is_none(), ..terms.limits };
        Self {
            handler,
            scheduler: Scheduler::new(terms.policy.clone(), limits, clock::rng().u64(..)),
            appetite: Appetite::new(limits.concurrency.get() as usize, terms.shared),
            linger: Linger::default(),
            terms,
            lanes: Lanes::default(),
            quota: limit.map(Quota::new),
            commit: Commit::default(),
            awaiting: Awaiting::default(),
            claims: VecDeque::new(),
            unslotted: BTreeMap::new(),
            submitted: None,
            reserving: VecDeque::new(),
            rounds: 0,
            news: None,
            asked_for_news: 0,
            to_ready: Vec::new(),
            to_run: Vec::new(),
            wake_at: Tick::NEVER,
            drained: false,
            stopping: false,
            error: None,
            shelved: 0,
        }
    }

    /// Carries out all that the scheduler has to say.
    pub fn act(&mut self, now: Tick) {
        if let Some(jobs) = self.appetite.review(now) {
            self.scheduler.set_buffer(jobs);
        }
        self.wake_at = loop {
            match self.scheduler.poll(now) {
                // The slot stays taken, so that the scheduler soon has nothing more to send.
                Action::Send(_) if self.stopping => {}
                Action::Send(attempt) if self.shared_rate().is_some() => {
                    self.unslotted.entry(attempt.job.lane).or_default().push(attempt);
                }
                Action::Send(attempt) => self.to_ready.push((attempt, Tick::ZERO)),
                Action::Fetch { lane, count, pick } => self.fetch(lane, count, pick, now),
                Action::Fail(job, reason) => {
                    let kind = job.data.last_failure.as_ref().map(|failure| failure.0);
                    let ended =
                        Ended { attempt: job.progress.attempts, kind, fate: Fate::Stop(reason) };
                    self.handler.ended(&job.data.job, None, &ended);
                    self.fail(job, reason);
                }
                Action::Shelve(job) => self.shelve(job),
                Action::Remember(lane, memory) => {
                    self.commit.lanes.insert(lane.into(), self.lanes.remember(lane, memory));
                }
                Action::Halted(lane, halt) => {
                    self.commit.lanes.insert(lane.into(), self.lanes.halt(lane, halt));
                }
                Action::Idle(until) => {
                    self.drained = false;
                    break until;
                }
                Action::Finished => {
                    self.drained = true;
                    break Tick::NEVER;
                }
            }
        };
        self.lanes.sweep(&self.scheduler);
    }

    fn shared_rate(&self) -> Option<Rate> {
        self.terms.limits.rate.filter(|_| self.terms.shared)
    }

    fn fetch(&mut self, lane: LaneId, count: usize, pick: scheduler::Pick, now: Tick) {
        let pick = match pick {
            scheduler::Pick::Next => Pick::Next,
            scheduler::Pick::Spread => Pick::Sample,
        };
        let claim = Claim { lane: lane.into(), count, pick };
        if self.quota_is_spent() {
            self.claimed(claim, Claimed::default(), now);
        } else if !self.stopping {
            self.claims.push_back(claim);
        }
    }

    fn quota_is_spent(&self) -> bool {
        self.quota.as_ref().is_some_and(|quota| quota.left == 0)
    }

    pub fn claimed(&mut self, claim: Claim, claimed: Claimed, now: Tick) {
        let (lane, count) = (claim.lane as LaneId, claimed.jobs.len());
        self.appetite.count_claim(count, claimed.jobs.iter().map(|job| job.payload.len()).sum());
        let mut next_due = match claimed.more_fresh {
            true => Tick::ZERO,
            false => claimed.next_due.unwrap_or(Tick::NEVER),
        };
        let mut jobs = Vec::with_capacity(count);
        for job in claimed.jobs {
            match held::restore(job, self.handler) {
                (job, true) => self.recover(job, now),
                (job, false) => {
                    self.shelved = self.shelved.saturating_sub((job.progress.attempts > 0).into());
                    jobs.push(job);
                }
            }
        }
        if let Some(quota) = &mut self.quota {
            (quota.left, quota.claiming) = (quota.left.saturating_sub(count as u64), false);
            let on_shelf = quota.unshelve(lane, now, &mut jobs);
            next_due = if quota.left == 0 { on_shelf } else { on_shelf.min(next_due) };
        }
        self.scheduler.supply(lane, jobs, next_due, now);
        if self.quota_is_spent() {
            for claim in mem::take(&mut self.claims) {
                self.claimed(claim, Claimed::default(), now);
            }
        }
    }

    fn recover(&mut self, job: Held, now: Tick) {
        let mut details = self.handler.details(&job.data.job);
        details.excerpt = "its worker stopped or died during this try".into();
        let mut judged = self.scheduler.recover(job, now);
        judged.job.data.last_failure = Some(Box::new((judged.kind, details)));
        self.settle(judged, None, now);
    }

    fn shelve(&mut self, mut job: Held) {
        match &mut self.quota {
            // Its state is stored already, and the claim ends with the run.
            _ if self.lanes.is_halted(job.lane) => {}
            Some(quota) => quota.shelve(job),
            None => {
                self.shelved += usize::from(job.progress.attempts > 0);
                self.store_waiting(&mut job, false);
            }
        }
    }

    pub fn reserved(&mut self, slots: Slots, first: Tick) {
        let mut slot = first;
        for mut attempt in self.reserving.pop_front().unwrap_or_default() {
            attempt.job.data.slot = Some(slot);
            self.scheduler.space(attempt.job.lane, slot - RESERVE_AHEAD);
            self.to_ready.push((attempt, slot));
            slot = slot + slots.interval;
        }
    }

    /// Takes a try that the handler got ready for, or declined. Says whether it goes ahead.
    pub fn readied(&mut self, attempt: Try, ready: Option<H::Ready>, now: Tick) -> bool {
        match ready {
            Some(ready) if !self.stopping && !self.lanes.is_shut(attempt.job.lane, now) => {
                let job = &attempt.job;
                self.commit.starts.push((job.data.key.job, held::in_flight(job)));
                self.commit.sync |= !job.work.is_idempotent(&self.terms.policy);
                self.commit.tally.requests += 1;
                self.appetite.count_start();
                self.awaiting.starts.push((attempt, ready));
                true
            }
            _ => {
                let job = self.scheduler.unsent(attempt);
                self.scheduler.put_back(job, now);
                false
            }
        }
    }

    pub fn committed(&mut self, moved_to: Vec<Lane>, now: Tick) {
        let Some((Awaiting { mut starts, moves }, since)) = self.submitted.take() else { return };
        if self.stopping {
            starts.into_iter().for_each(|(attempt, _)| self.take_back(attempt, now));
        } else if self.terms.shared && now - since > LEASE / 2 {
            // We may have been frozen since the lease was checked. The next commit checks it again.
            self.awaiting.starts.append(&mut starts);
        } else if !starts.is_empty() {
            self.linger.launched(now - since, now);
            for (mut attempt, ready) in starts {
                // After a stall, late tries would leave in a burst on top of the punctual ones.
                // Each is sent back only once, so that a slow worker still gets on.
                let (ours, allowed) =
                    (&mut attempt.job.data, SLOT_HOLDS + self.linger.commit_takes());
                ours.missed_slot =
                    !ours.missed_slot && ours.slot.is_some_and(|slot| now - slot > allowed);
                if ours.missed_slot {
                    self.take_back(attempt, now);
                } else {
                    self.to_run.push((attempt, ready));
                }
            }
        }
        for (mut job, name) in moves {
            let lane = moved_to.iter().find(|lane| lane.name == name);
            let lane = lane.expect("a commit returns every lane that it moved a job to");
            (job.lane, job.data.key.lane) = (lane.number as LaneId, lane.number);
            self.scheduler.put_back(job, now);
        }
        moved_to.into_iter().for_each(|lane| self.lanes.learn(lane, &mut self.scheduler, now));
    }

    /// Undoes a try that was written ahead but did not reach the upstream.
    fn take_back(&mut self, attempt: Try, now: Tick) {
        self.commit.tally.requests -= 1;
        let job = self.scheduler.unsent(attempt);
        self.keep(job, now);
    }

    /// Takes a try that the handler ran.
    pub fn ran(&mut self, attempt: Try, outcome: Outcome, note: H::Note, now: Tick) {
        match outcome {
            Outcome::Done { result, hints } => {
                let Held { progress, data, .. } = self.scheduler.succeeded(attempt, &hints, now);
                let ended = Ended { attempt: progress.attempts, kind: None, fate: Fate::Done };
                self.handler.ended(&data.job, Some(note), &ended);
                let tally = &mut self.commit.tally;
                *(if progress.attempts > 1 {
                    &mut tally.recovered
                } else {
                    &mut tally.first_try
                }) += 1;
                tally.pending -= 1;
                tally.result_bytes += result.len() as i64;
                self.commit.changes.push((data.key, Change::Done(result)));
            }
            Outcome::Failed { failure, details, resume } => {
                self.commit.tally.requests -= i64::from(failure.sent == Sent::No);
                let mut judged = self.scheduler.failed(attempt, &failure, now);
                let ours = &mut judged.job.data;
                ours.last_failure = Some(Box::new((judged.kind, details)));
                ours.job.resume = resume.or(ours.job.resume.take());
                self.settle(judged, Some(note), now);
            }
            Outcome::Moved { resume, lane, hints } => {
                self.moved(attempt, resume, lane, &hints, now)
            }
            Outcome::Unsent => self.take_back(attempt, now),
            Outcome::Fatal(error) => self.stop(Some(error.into())),
        }
    }

    fn moved(&mut self, attempt: Try, resume: Bytes, lane: String, hints: &Hints, now: Tick) {
        let mut job = self.scheduler.moved(attempt, hints, now);
        job.data.job.resume = Some(resume);
        job.work = self.handler.work(&job.data.job);
        if lane == self.lanes.name(job.lane) {
            return self.keep(job, now);
        }
        let change = Change::Move { lane: lane.clone(), saved: held::waiting(&job) };
        self.commit.changes.push((job.data.key, change));
        job.data.key.fresh = false;
        self.awaiting.moves.push((job, lane));
    }

    fn settle(&mut self, judged: Judged<Ours>, note: Option<H::Note>, now: Tick) {
        let Judged { mut job, kind, fate } = judged;
        self.count_failed_try(&job, kind, fate, note);
        match fate {
            scheduler::Fate::Stop(reason) => self.fail(job, reason),
            scheduler::Fate::Retry { .. } => {
                job.work = self.handler.work(&job.data.job);
                self.keep(job, now);
            }
        }
    }

    fn count_failed_try(
        &mut self,
        job: &Held,
        kind: Kind,
        fate: scheduler::Fate,
        note: Option<H::Note>,
    ) {
        let fate = match fate {
            scheduler::Fate::Retry { wait } => Fate::Retry { wait },
            scheduler::Fate::Stop(reason) => Fate::Stop(reason),
        };
        self.commit.tally.count_failed_try(kind);
        let ended = Ended { attempt: job.progress.attempts, kind: Some(kind), fate };
        self.handler.ended(&job.data.job, note, &ended);
    }

    /// Stores a job that is still pending, and hands it back to the scheduler.
    fn keep(&mut self, mut job: Held, now: Tick) {
        let Job { id, payload, .. } = &mut job.data.job;
        if self.quota.is_none() && !Appetite::has_room(self.scheduler.waiting(), payload.len()) {
            self.scheduler.open(job.lane, job.due);
            self.shelved += 1;
            return self.store_waiting(&mut job, false);
        }
        // The jobs of one claim share an allocation, which this one must not keep alive.
        (*id, *payload) = (Bytes::copy_from_slice(id), Bytes::copy_from_slice(payload));
        self.store_waiting(&mut job, true);
        self.scheduler.put_back(job, now);
    }

    fn store_waiting(&mut self, job: &mut Held, held: bool) {
        let change = Change::Wait { due: job.due, saved: held::waiting(job), held };
        self.commit.changes.push((job.data.key, change));
        job.data.key.fresh = false;
    }

    fn fail(&mut self, job: Held, reason: Reason) {
        self.commit.tally.pending -= 1;
        self.commit.tally.failed += 1;
        let key = job.data.key;
        self.commit
            .changes
            .push((key, held::failed(job, reason, self.handler, &self.terms.policy)));
    }

    pub fn listed(&mut self, page: Vec<Lane>, more: bool, now: Tick) {
        self.lanes.listed(page, more, &mut self.scheduler, now);
    }

    pub fn hear(&mut self, mut news: News, rounds: u64, now: Tick) {
        if self.news.as_ref().is_none_or(|(last, _)| last.revision != news.revision) {
            self.lanes.look_again();
        }
        self.lanes.set_workers(news.workers);
        for lane in mem::take(&mut news.lanes) {
            self.lanes.learn(lane, &mut self.scheduler, now);
        }
        self.news = Some((news, rounds));
    }

    /// What to ask of the store next, unless it is still busy with the last commit.
    pub fn next_round(&mut self, tries_running: bool, now: Tick) -> Option<Round> {
        if self.submitted.is_some() {
            return None;
        }
        let is_costly = self.commit.sync || (self.terms.shared && self.has_commit());
        if let Some(until) = self.linger.until(now).filter(|_| tries_running && is_costly) {
            self.wake_at = self.wake_at.min(until);
            return None;
        }
        let mut round = Round { commit: self.take_commit(), ..Round::default() };
        if !self.stopping {
            round.slots = self.take_reservations();
            round.claims = self.take_claims();
            if !self.quota_is_spent() {
                round.list = self.lanes.next_page(self.scheduler.wants_lanes());
            }
        }
        let asks_nothing =
            round.slots.is_empty() && round.claims.is_empty() && round.list.is_none();
        if round.commit.is_none() && asks_nothing {
            // Only news that is later than our last round can show that the run is over.
            if !self.drained || self.stopping || self.asked_for_news == self.rounds {
                return None;
            }
            (round.news, self.asked_for_news) = (true, self.rounds + 1);
        }
        self.rounds += 1;
        self.submitted = Some((mem::take(&mut self.awaiting), now));
        Some(round)
    }

    fn take_commit(&mut self) -> Option<Commit> {
        self.has_commit().then(|| {
            let next = Commit {
                changes: Vec::with_capacity(self.commit.changes.len()),
                starts: Vec::with_capacity(self.commit.starts.len()),
                ..Commit::default()
            };
            mem::replace(&mut self.commit, next)
        })
    }

    fn has_commit(&self) -> bool {
        !(self.commit.changes.is_empty()
            && self.commit.lanes.is_empty()
            && self.awaiting.starts.is_empty())
    }

    fn take_reservations(&mut self) -> Vec<Slots> {
        let Some(interval) = self.shared_rate().map(Rate::interval) else { return Vec::new() };
        let reserve = |(lane, tries): (LaneId, Vec<Try>)| {
            let slots = Slots { lane: lane.into(), count: tries.len() as u32, interval };
            self.reserving.push_back(tries);
            slots
        };
        mem::take(&mut self.unslotted).into_iter().map(reserve).collect()
    }

    fn take_claims(&mut self) -> Vec<Claim> {
        match &mut self.quota {
            None => self.claims.drain(..).collect(),
            Some(quota) if quota.claiming => Vec::new(),
            Some(quota) => {
                let left = usize::try_from(quota.left).unwrap_or(usize::MAX);
                let claim = self.claims.pop_front();
                quota.claiming = claim.is_some();
                claim
                    .map(|claim| Claim { count: claim.count.min(left), ..claim })
                    .into_iter()
                    .collect()
            }
        }
    }

    /// Starts no further try.
    pub fn stop(&mut self, error: Option<StoreError>) {
        self.stopping = true;
        self.error = self.error.take().or(error);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    /// Whether the run may end, given that the handler has no try running.
    pub fn is_over(&self) -> bool {
        if self.submitted.is_some() || self.has_commit() {
            return false;
        } else if self.stopping || (self.drained && self.quota_is_spent()) {
            return true;
        }
        let Some((news, _)) = self.news.as_ref().filter(|(_, rounds)| *rounds == self.rounds)
        else {
            return false;
        };
        // What another worker holds may yet come back to us.
        let nothing_to_inherit =
            news.workers <= 1 || news.tally.pending <= 0 || self.lanes.any_halted();
        self.drained && self.lanes.all_listed() && nothing_to_inherit && !self.terms.forever
    }

    pub fn status(&mut self, in_flight: usize, now: Tick) -> Status {
        Status {
            counts: self
                .news
                .as_ref()
                .map(|(news, _)| Counts::from(&news.tally))
                .unwrap_or_default(),
            waiting: self.scheduler.waiting() + self.shelved,
            in_flight,
            paused: self.lanes.paused(&mut self.scheduler, now),
        }
    }

    /// The halts, and what is left of the limit.
    pub fn end(self) -> (Vec<(String, Halt)>, Option<u64>) {
        (self.lanes.into_halts(), self.quota.map(|quota| quota.left))
    }
}
