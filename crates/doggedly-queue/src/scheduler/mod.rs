//! Decides which job goes next. It does no I/O, reads no clock and is given its seed.
//!
//! Jobs are in *lanes*, one for each upstream. The scheduler keeps a few jobs of each open lane in
//! memory and the rest stay in the store. A driver works it like this:
//!
//! 1. [`open`](Scheduler::open) lanes while [`wants_lanes`](Scheduler::wants_lanes) is above zero.
//! 2. Carry out what [`poll`](Scheduler::poll) says, until it says idle or finished.
//! 3. Sleep until the idle time, the end of a try or the end of a fetch. Report it, and repeat.
//!
//! A try comes back through [`succeeded`](Scheduler::succeeded), [`failed`](Scheduler::failed),
//! [`moved`](Scheduler::moved) or [`unsent`](Scheduler::unsent). Each returns the job, so that the
//! driver can store its new state. If the job is still pending, the driver then
//! [puts it back](Scheduler::put_back), before it next polls.

mod job;
mod lane;
mod probes;
mod protocol;
mod sharing;
mod turns;

use std::collections::VecDeque;
use std::time::Duration;

use doggedly_core::guards::{Guard, LONGEST_PAUSE, Learned};
use doggedly_core::{Failure, Hints, Kind, Policy, Reason, Rng, Tick};
pub use job::Job;
use lane::{Halted, Lane};
use probes::Probes;
pub use protocol::{
    Action, Halt, HaltCause, Judged, LaneId, Limits, Memory, Parked, Pick, Place, Trouble, Try,
};
use rustc_hash::FxHashMap;
use sharing::Exchanges;
pub use sharing::Sharing;
use turns::Turns;

/// A job that is due later than this waits in the store, where another worker may take it.
const LONGEST_KEPT_WAIT: Duration = Duration::from_secs(10);
/// So does any beyond this many.
const MOST_WAITING: usize = 20_000;
/// About how many untried jobs are in memory, over all lanes, unless concurrency calls for more.
const BUFFER: usize = 1024;
/// The most lanes with work that are open at once, parked ones included.
const MOST_LANES: usize = 32_768;
/// Drained lanes keep their guards, in case they get more jobs, until there are this many.
const MOST_DRAINED: usize = 1024;
/// A probe that must wait longer than this is put off, so that it keeps no run from ending.
const LONGEST_PROBE_HOLD: Duration = Duration::from_secs(2);

/// Shares slots between lanes, and parks jobs that a guard holds. See the [module](self).
#[derive(Debug)]
pub struct Scheduler<T> {
    policy: Policy,
    limits: Limits,
    /// Those of the lanes that have their own.
    own_limits: FxHashMap<LaneId, Limits>,
    rng: Rng,
    lanes: FxHashMap<LaneId, Box<Lane<T>>>,
    turns: Turns,
    probes: Probes,
    exchanges: Exchanges,
    drained: VecDeque<LaneId>,
    outbox: VecDeque<Action<T>>,
    in_flight: u32,
    waiting: usize,
    buffer: usize,
}

impl<T> Scheduler<T> {
    /// A scheduler with no lanes.
    pub fn new(policy: Policy, limits: Limits, seed: u64) -> Self {
        Self {
            policy,
            limits,
            own_limits: FxHashMap::default(),
            rng: Rng::with_seed(seed),
            lanes: FxHashMap::default(),
            turns: Turns::default(),
            probes: Probes::default(),
            exchanges: Exchanges::default(),
            drained: VecDeque::new(),
            outbox: VecDeque::new(),
            in_flight: 0,
            waiting: 0,
            buffer: BUFFER.max(4 * limits.concurrency.get() as usize),
        }
    }

    /// How many more lanes it could use now. Ask after polling, and before believing `Finished`.
    pub fn wants_lanes(&self) -> usize {
        let enough = 2 * (self.limits.concurrency.get() as usize).max(32);
        enough
            .saturating_sub(self.turns.lively())
            .min(MOST_LANES.saturating_sub(self.turns.unfinished()))
    }

    /// Says that the store has a job for this lane at `due`, and opens the lane if it is new.
    /// Call it again whenever jobs are added.
    pub fn open(&mut self, lane: LaneId, due: Tick) {
        self.lane(lane).backlog.store_has_job_at(due);
    }

    /// Takes in what an earlier run or another worker learned about a lane.
    pub fn recall(&mut self, lane: LaneId, memory: Memory) {
        self.lane(lane).recall(memory);
    }

    /// Gives a lane its own rate, and its own bound on attempts in flight. Call it before the lane
    /// is opened.
    pub fn set_limits(&mut self, lane: LaneId, own: Limits) {
        self.own_limits.insert(lane, Limits { hold_back: self.limits.hold_back, ..own });
    }

    /// The limits that hold for a lane.
    pub fn limits(&self, lane: LaneId) -> &Limits {
        self.own_limits.get(&lane).unwrap_or(&self.limits)
    }

    /// Sets about how many untried jobs are kept in memory, over all lanes. A worker among many
    /// lowers it, so as not to hoard jobs that others could be doing.
    pub fn set_buffer(&mut self, jobs: usize) {
        self.buffer = jobs.max(1);
    }

    /// Whether a lane has jobs here or, as far as is known, in the store.
    pub fn is_unfinished(&self, lane: LaneId) -> bool {
        self.turns.is_unfinished(lane)
    }

    /// Halts a lane that another worker has halted.
    pub fn halt(&mut self, lane: LaneId, halt: Halt) {
        self.lane(lane).halted.get_or_insert_with(|| Halted::new(halt).into());
    }

    /// Resumes a lane that another worker has found to be back.
    pub fn resume(&mut self, lane: LaneId) {
        self.lane(lane).resume();
        self.probes.cancel(lane);
    }

    /// Whether a lane has halted and is not being probed, so that no attempt of its may leave.
    pub fn is_shut(&self, lane: LaneId) -> bool {
        self.lanes.get(&lane).is_some_and(|lane| lane.is_shut())
    }

    /// The lanes that have work, each with its attempts in flight.
    pub fn unfinished(&self) -> impl Iterator<Item = (LaneId, u32)> {
        self.turns.lanes().filter_map(|id| Some((id, self.lanes.get(&id)?.in_flight)))
    }

    /// Answers a fetch. After [`Pick::Next`], `next_due` says when the store has more for the
    /// lane: [`Tick::ZERO`] for now, and [`Tick::NEVER`] if it has none.
    pub fn supply(
        &mut self,
        lane: LaneId,
        jobs: impl IntoIterator<Item = Job<T>>,
        next_due: Tick,
        now: Tick,
    ) {
        let backlog = &mut self.lane(lane).backlog;
        let before = backlog.waiting();
        backlog.supply(jobs, next_due, now);
        self.waiting += backlog.waiting() - before;
    }

    /// What to do next.
    pub fn poll(&mut self, now: Tick) -> Action<T> {
        loop {
            if let Some(action) = self.outbox.pop_front() {
                return action;
            } else if let Some(id) = self.turns.next_changed(now) {
                self.prepare(id, now);
            } else if self.next_probe() <= now {
                self.start_probe();
            } else if self.in_flight >= self.limits.concurrency.get() {
                return Action::Idle(self.turns.next_alarm());
            } else if let Some(id) = self.turns.next_in_line() {
                if let Some(action) = self.take_turn(id, now) {
                    return action;
                }
            } else if self.turns.unfinished() == 0 && self.next_probe() == Tick::NEVER {
                return Action::Finished;
            } else {
                return Action::Idle(self.turns.next_alarm().min(self.next_probe()));
            }
        }
    }

    /// When a halted lane is next probed, as things stand. Probes are no work that keeps a run going.
    fn next_probe(&self) -> Tick {
        let under_way = self.probes.under_way();
        let goes_on = self.limits.trouble == Trouble::Probe || self.turns.unfinished() > under_way;
        let has_room = under_way < (self.limits.concurrency.get() as usize / 16).max(1);
        if goes_on && has_room { self.probes.next() } else { Tick::NEVER }
    }

    fn start_probe(&mut self) {
        let Some(id) = self.probes.start_next() else { return };
        let lane = self.lane(id);
        lane.halted.iter_mut().for_each(|halted| halted.is_probing = true);
        lane.backlog.expect_probe();
    }

    /// Does all that a lane needs apart from a slot, and puts it in line for one.
    fn prepare(&mut self, id: LaneId, now: Tick) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        self.exchanges.plan(id, lane.update_member(now));
        self.outbox.extend(lane.news().map(|memory| Action::Remember(id, memory)));
        let nothing_else_left = self.turns.all_unreachable();
        let is_drained = lane.in_flight == 0 && lane.backlog.is_drained();
        if lane.halted.as_ref().is_some_and(|halted| halted.is_over(is_drained)) {
            lane.resume();
            self.probes.cancel(id);
            self.outbox.push_back(Action::Resumed(id));
        }
        if lane.halted.is_none()
            && let Some(halt) = lane.trouble(&self.policy, &self.limits, nothing_else_left, now)
        {
            lane.halted = Some(Halted::new(halt).into());
            self.outbox.push_back(Action::Halted(id, halt));
        }
        if lane.is_shut() {
            self.waiting -= lane.backlog.waiting();
            self.outbox.extend(lane.backlog.drain().map(Action::Shelve));
        }
        let buffer = (self.buffer / self.turns.unfinished().max(1)).max(self.buffer.min(8));
        let fetch = match lane.halted {
            None => lane.backlog.start_fetch(buffer, now),
            Some(_) if lane.in_flight == 0 => lane.backlog.start_probe_fetch(now),
            Some(_) => None,
        };
        if let Some((pick, count)) = fetch {
            self.outbox.push_back(Action::Fetch { lane: id, count, pick });
        }
        if lane.in_flight == 0 && lane.backlog.is_drained() {
            self.turns.finish(id);
            let Some(halted) = &mut lane.halted else { return self.retire(id) };
            halted.is_probing = false;
            let Limits { trouble, concurrency, .. } = self.limits;
            return self.probes.plan(id, halted.next_probe(trouble, concurrency.get(), now));
        }
        let alarms =
            [lane.backlog.stored_due(), lane.health.patience_ends(&self.limits, nothing_else_left)];
        let alarm = alarms.into_iter().filter(|at| *at > now).min().unwrap_or(Tick::NEVER);
        let is_hopeless = lane.halted.is_some() || lane.health.is_unreachable();
        self.turns.line_up(id, lane.in_flight, is_hopeless, alarm);
    }

    fn retire(&mut self, id: LaneId) {
        if self.lanes.get_mut(&id).is_some_and(|lane| !std::mem::replace(&mut lane.retired, true)) {
            self.drained.push_back(id);
        }
        if self.drained.len() > MOST_DRAINED
            && let Some(oldest) = self.drained.pop_front()
            && let Some(lane) = self.lanes.get_mut(&oldest)
        {
            lane.retired = false;
            if lane.halted.is_none() && !self.turns.is_unfinished(oldest) {
                self.lanes.remove(&oldest);
            }
        }
    }

    fn take_turn(&mut self, id: LaneId, now: Tick) -> Option<Action<T>> {
        let lane = self.lanes.get_mut(&id)?;
        if self.own_limits.get(&id).is_some_and(|own| lane.in_flight >= own.concurrency.get())
            || (lane.halted.is_some() && lane.in_flight > 0)
            || (self.turns.unfinished() > 1
                && lane.in_flight >= lane.share.slots(self.limits.concurrency.get(), now))
        {
            self.turns.rest(id, false, Tick::NEVER);
            return None;
        }
        let before = lane.backlog.waiting();
        match lane.next(&self.policy, &self.limits, now) {
            Ok(action) => {
                self.waiting -= before - lane.backlog.waiting();
                self.in_flight += u32::from(matches!(action, Action::Send(_)));
                self.turns.changed(id);
                Some(action)
            }
            Err(until) => {
                self.waiting -= before - lane.backlog.waiting();
                let request = lane.next_request(now);
                self.exchanges.plan(id, request);
                let is_lively = lane.backlog.is_fetching() || request.is_some_and(|at| at <= now);
                self.turns.rest(id, is_lively, until);
                if let Some(halted) = lane.halted.as_mut().filter(|it| it.is_probing)
                    && !lane.backlog.is_fetching()
                    && until - now > LONGEST_PROBE_HOLD
                {
                    halted.hold_until(if until == Tick::NEVER { now } else { until });
                    self.turns.changed(id);
                }
                if lane.backlog.groups.has_grown() {
                    self.turns.changed(id);
                }
                None
            }
        }
    }

    /// Reports a try that succeeded.
    pub fn succeeded(&mut self, attempt: Try<T>, hints: &Hints, now: Tick) -> Job<T> {
        self.answered(&attempt, hints, true, now);
        attempt.job
    }

    /// Reports a try that was redirected, which costs no attempt. Set the job's `lane` and `work`
    /// for the next hop before putting it back.
    pub fn moved(&mut self, attempt: Try<T>, hints: &Hints, now: Tick) -> Job<T> {
        self.answered(&attempt, hints, false, now);
        let mut job = attempt.job;
        job.progress.attempts = attempt.before.attempts;
        job.spend(now - attempt.started);
        if let Some(wait) = hints.retry_after {
            job.due = now + wait.min(LONGEST_PAUSE);
            if wait > self.policy.max_retry_after() {
                self.lane(job.lane).guards.pause_until(job.due);
            }
        }
        Job { owes: false, paid: 0, redirected_by: Some((job.lane, attempt.witness)), ..job }
    }

    /// Reports a response that says the work is not over, as [`moved`](Self::moved) does a redirect.
    /// Also says why there is to be no poll of this number, if so.
    pub fn pending(
        &mut self,
        attempt: Try<T>,
        hints: &Hints,
        poll: u32,
        now: Tick,
    ) -> (Job<T>, Result<(), Reason>) {
        let attempts = attempt.job.progress.attempts;
        // The wait is this job's alone, however long it is.
        let mut job = self.moved(attempt, &Hints { retry_after: None, ..*hints }, now);
        job.progress.attempts = attempts;
        let asked = hints.retry_after.or(hints.header_wait);
        let wait = job.progress.plan_poll(&self.policy, poll, asked, &mut self.rng);
        if let Ok(wait) = wait {
            job.spend(wait);
            job.due = now + wait;
        }
        (job, wait.map(drop))
    }

    fn answered(&mut self, attempt: &Try<T>, hints: &Hints, done: bool, now: Tick) {
        let limits = self.limits;
        self.in_flight -= 1;
        self.lane(attempt.job.lane).answered(attempt, hints, done, &limits, now);
    }

    /// Takes back a try that was never made. The job is as it was before.
    pub fn unsent(&mut self, attempt: Try<T>) -> Job<T> {
        self.in_flight -= 1;
        self.lane(attempt.job.lane).unsent(&attempt);
        Job { progress: attempt.before, owes: false, ..attempt.job }
    }

    /// Reports a try that failed.
    pub fn failed(&mut self, attempt: Try<T>, failure: &Failure, now: Tick) -> Judged<T> {
        let id = attempt.job.lane;
        self.in_flight -= 1;
        self.turns.changed(id);
        let lane = self.lanes.get_mut(&id).expect("a lane with a try in flight stays open");
        lane.failed(attempt, &failure.for_job(), &self.policy, &self.limits, &mut self.rng, now)
    }

    /// Judges a job whose stored progress shows a try that a crash or a lost lease cut short.
    pub fn recover(&mut self, mut job: Job<T>, now: Tick) -> Judged<T> {
        let verdict = job.judge(&Failure::of(Kind::Connection), &self.policy, &mut self.rng, now);
        Judged { job: Job { owes: false, ..job }, kind: verdict.kind, next: verdict.next }
    }

    /// Takes back a job that is still pending. It holds no slot while it waits.
    pub fn put_back(&mut self, mut job: Job<T>, now: Tick) {
        if let Some((from, witness)) = job.redirected_by.take()
            && job.progress.attempts == 0
            && job.due <= now
        {
            let at_home = from == job.lane;
            let most =
                if at_home { usize::MAX } else { 2 * self.limits.concurrency.get() as usize };
            let lane = self.lane(job.lane);
            lane.redirected_to |= !at_home;
            let Some(surplus) = lane.backlog.go_on(job, witness && at_home, most) else { return };
            job = surplus;
        }
        if job.due - now > LONGEST_KEPT_WAIT || self.waiting >= MOST_WAITING {
            self.open(job.lane, job.due);
            self.outbox.push_back(Action::Shelve(job));
        } else {
            self.waiting += 1;
            self.lane(job.lane).backlog.wait(job);
        }
    }

    /// Gives up every job that is not in flight, to stop or because the claim on them is lost.
    /// Lanes fetch again once they are [opened](Self::open) again.
    pub fn drain(&mut self) -> Vec<Job<T>> {
        self.waiting = 0;
        let mut jobs = Vec::new();
        for action in std::mem::take(&mut self.outbox) {
            match action {
                Action::Shelve(job) => jobs.push(job),
                other => self.outbox.push_back(other),
            }
        }
        for (id, lane) in &mut self.lanes {
            jobs.extend(lane.backlog.drain());
            self.turns.changed(*id);
        }
        jobs
    }

    /// Jobs in memory that are waiting for another try.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// The lanes with work that a breaker, a pause or a spent allowance is holding.
    pub fn parked(&mut self, now: Tick) -> impl Iterator<Item = Parked> {
        let lanes = self.lanes.iter_mut();
        let lanes = lanes.filter(|(_, lane)| lane.halted.is_none() && !lane.backlog.is_drained());
        lanes.filter_map(move |(id, lane)| {
            let is_brief = |by| matches!(by, Guard::Crowd | Guard::Pace);
            let hold = lane.hold(now).filter(|hold| !is_brief(hold.by))?;
            Some(Parked { lane: *id, by: hold.by, until: hold.until })
        })
    }

    /// The limits that have been learned.
    pub fn learned(&self) -> impl Iterator<Item = (LaneId, Learned)> {
        self.lanes.iter().flat_map(|(id, lane)| lane.learned().map(|limit| (*id, limit)))
    }

    /// The lane, opened if need be, and marked to be looked at in the next poll.
    fn lane(&mut self, id: LaneId) -> &mut Lane<T> {
        self.turns.changed(id);
        let limits = || self.own_limits.get(&id).unwrap_or(&self.limits);
        self.lanes
            .entry(id)
            .or_insert_with(|| Box::new(Lane::new(limits(), self.exchanges.sharing)))
    }
}
