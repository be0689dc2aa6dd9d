//! One job, and what its policy allows it.

use std::time::Duration;

use doggedly_core::{Failure, Kind, Next, Policy, Progress, Reason, Rng, Tick, Verdict, Work};

use super::{LaneId, Place};

/// A job in the scheduler's care. `T` is the driver's own.
#[derive(Debug)]
pub struct Job<T> {
    /// Its lane.
    pub lane: LaneId,
    /// Where it is in the input, if the driver can fetch what follows it.
    pub place: Place,
    /// Its history, which the driver stores after every change.
    pub progress: Progress,
    /// What its next try will send.
    pub work: Work,
    /// The earliest time for its next try.
    pub due: Tick,
    /// The driver's own data.
    pub data: T,
    /// Its next try is paid from the budget.
    pub(super) owes: bool,
    /// The retries paid for so far, which a success refunds.
    pub(super) paid: u32,
    /// How often a limit has refused it at no cost in attempts.
    pub(super) refusals: u32,
    /// The lane that has just redirected it, and whether it was a witness there.
    pub(super) redirected_by: Option<(LaneId, bool)>,
    /// How many successes its lane had had when this job first failed.
    pub(super) failed_at: Option<u64>,
}

impl<T> Job<T> {
    /// A job as the store has it.
    pub fn new(lane: LaneId, progress: Progress, work: Work, due: Tick, data: T) -> Self {
        let tried = progress.attempts > 0;
        Self {
            lane,
            place: 0,
            progress,
            work,
            due,
            data,
            owes: tried,
            paid: 0,
            refusals: 0,
            redirected_by: None,
            failed_at: tried.then_some(0),
        }
    }

    /// It may have been stored by a run with a more generous policy, and its key may have expired.
    pub(super) fn may_start(&self, policy: &Policy, now: Tick) -> Result<(), Reason> {
        self.progress.check_resend(policy, self.work, || now)?;
        let allows_more =
            |kind: &Kind| policy.attempts_for(*kind).allows_more_than(self.progress.attempts);
        if self.time_left(policy) == Some(Duration::ZERO) {
            Err(Reason::Deadline)
        } else if self.progress.repeats_attempt || Kind::ALL.iter().any(allows_more) {
            Ok(())
        } else {
            Err(Reason::Attempts)
        }
    }

    /// Judges its last try, and sets it up for the next one if there is to be one.
    pub(super) fn judge(
        &mut self,
        failure: &Failure,
        policy: &Policy,
        rng: &mut Rng,
        now: Tick,
    ) -> Verdict {
        let time_left = self.time_left(policy);
        let mut verdict = self.progress.judge(policy, self.work, failure, now, time_left, rng);
        self.work = failure.work.unwrap_or(self.work);
        // People, and later runs, requeue plain failures in bulk.
        if let (Next::Stop(_), Err(reason)) =
            (verdict.next, self.progress.check_resend(policy, self.work, || now))
        {
            verdict.next = Next::Stop(reason);
        }
        self.owes = verdict.costs_budget();
        if let Next::Retry { wait } = verdict.next {
            self.spend(wait);
            self.due = now + wait;
        }
        verdict
    }

    pub(super) fn spend(&mut self, time: Duration) {
        self.progress.spent = self.progress.spent.saturating_add(time);
    }

    pub(super) fn time_left(&self, policy: &Policy) -> Option<Duration> {
        policy.deadline().map(|deadline| deadline.saturating_sub(self.progress.spent))
    }
}
