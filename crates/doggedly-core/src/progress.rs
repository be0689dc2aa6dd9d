//! One call's or job's history, and the rules that decide whether it gets another try.

use std::time::Duration;

use crate::classify::{self, Reading};
use crate::guards::Evidence;
use crate::{Cause, Failure, FinalState, GatewayStop, Kind, Policy, Reason, Rng, Tick, Work};

/// How often a request may go unprocessed before that spends attempts, so that every call ends.
const MOST_UNPROCESSED: u8 = 30;
/// The wait after it grows from a millisecond to this.
const UNPROCESSED_WAIT: Duration = Duration::from_millis(100);

/// How long work is polled for, unless there is a deadline.
const LONGEST_POLLING: Duration = Duration::from_secs(24 * 60 * 60);

/// What comes after a failed try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Try again after this long.
    Retry {
        /// The backoff, or the upstream's `Retry-After` if that is longer.
        wait: Duration,
    },
    /// Give up.
    Stop(Reason),
}

impl Next {
    /// What a record says came of the try.
    pub fn final_state(self) -> FinalState {
        match self {
            Self::Retry { .. } => FinalState::Retry,
            Self::Stop(reason) => FinalState::Stopped(reason),
        }
    }

    /// The wait before the next try; zero if there is none.
    pub fn wait(self) -> Duration {
        match self {
            Self::Retry { wait } => wait,
            Self::Stop(_) => Duration::ZERO,
        }
    }
}

/// The engine's answer to a failed try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// The kind of the failure.
    pub kind: Kind,
    /// What to do now.
    pub next: Next,
    /// What the failure says about the upstream's health.
    pub evidence: Evidence,
}

/// What a failed attempt has to show for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Left {
    /// An error, a response or a value of its own.
    Outcome,
    /// Only the error that its time limit raised.
    Timeout,
    /// Nothing, because it was cut.
    Nothing,
}

impl Left {
    /// Whether the caller is to get this in place of what an earlier attempt left. What went wrong
    /// before says more than that time ran out, unless it suggests that nothing was done.
    pub fn replaces_earlier(self, next: Next) -> bool {
        match self {
            Self::Outcome => true,
            Self::Timeout => next != Next::Stop(Reason::Deadline),
            Self::Nothing => next == Next::Stop(Reason::Unsafe),
        }
    }
}

impl Verdict {
    /// Whether the retry is paid from the budget. The pacer governs those after throttling, and
    /// polling or a change of proxy puts no strain on a sick upstream.
    pub fn costs_budget(&self) -> bool {
        self.evidence == Evidence::Sick || self.kind == Kind::Conflict
    }
}

/// All that must be remembered of a call or job between its tries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Tries begun so far.
    pub attempts: u32,
    /// The last backoff, from which decorrelated jitter goes on.
    pub last_wait: Duration,
    /// Time that a job has spent trying and backing off. Time parked or stopped is left out.
    pub spent: Duration,
    /// When its idempotency key was first sent.
    pub first_sent: Option<Tick>,
    /// Work that is not idempotent by its nature may have taken effect.
    pub maybe_applied: bool,
    /// How often its request went [unprocessed](Failure::unprocessed) at no cost. It is not stored.
    pub unprocessed: u8,
    /// The last attempt is to be made again under its own number. It is not stored.
    pub repeats_attempt: bool,
}

impl Progress {
    /// Checks that one more try is safe. A key can expire while a job waits, and a later run may
    /// have other settings.
    #[inline]
    pub fn check_resend(
        &self,
        policy: &Policy,
        work: Work,
        at: impl Fn() -> Tick,
    ) -> Result<(), Reason> {
        let key_holds = || {
            work.keyed
                && self.first_sent.is_none_or(|first| at() - first < policy.idempotency_ttl())
        };
        if !self.maybe_applied || work.is_idempotent(policy) || key_holds() {
            Ok(())
        } else {
            Err(Reason::Unsafe)
        }
    }

    /// Counts a try that is about to leave.
    #[inline]
    pub fn start(&mut self, work: Work, now: impl Fn() -> Tick) {
        let is_new = !std::mem::take(&mut self.repeats_attempt);
        self.attempts = self.attempts.saturating_add(is_new.into());
        if work.keyed && self.first_sent.is_none() {
            self.first_sent = Some(now());
        }
    }

    /// Judges the try that was last started. `remaining` is the time left before the deadline.
    pub fn judge(
        &mut self,
        policy: &Policy,
        work: Work,
        failure: &Failure,
        now: Tick,
        remaining: Option<Duration>,
        rng: &mut Rng,
    ) -> Verdict {
        // An `Again` that an inner policy gave up on was addressed to that policy.
        let is_asked = failure.asked && failure.gave_up.is_none();
        let failure = &if is_asked { failure.with_wanted(true) } else { *failure };
        let mut work = failure.work.unwrap_or(work);
        work.idempotent_method &= !failure.cause.may_hide_write();
        let reading = classify::read(policy, work, failure);
        self.maybe_applied |= work.has_effect(policy) && work.may_be_applied(policy, failure);
        if work.keyed {
            self.first_sent.get_or_insert(now);
        }
        self.repeats_attempt = failure.unprocessed && self.unprocessed < MOST_UNPROCESSED;
        self.unprocessed += u8::from(self.repeats_attempt);
        let next = self
            .plan_retry(policy, work, failure, &reading, now, remaining, rng)
            .map_or_else(Next::Stop, |wait| Next::Retry { wait });
        let evidence = if self.repeats_attempt { Evidence::None } else { reading.evidence };
        Verdict { kind: reading.kind, next, evidence }
    }

    /// The wait before poll number `poll`, after a response that says the work is not over. Polls
    /// back off as retries do, and each good one restores the attempts.
    pub fn plan_poll(
        &mut self,
        policy: &Policy,
        poll: u32,
        retry_after: Option<Duration>,
        rng: &mut Rng,
    ) -> Result<Duration, Reason> {
        let (backoff, floor) = (policy.backoff(Kind::Server), retry_after.unwrap_or_default());
        let remaining = policy.deadline().unwrap_or(LONGEST_POLLING).saturating_sub(self.spent);
        self.last_wait = backoff.wait_after(poll, self.last_wait, rng);
        let wait = self.last_wait.max(backoff.spread_above(floor, rng));
        require(wait < remaining, Reason::Deadline)?;
        self.attempts = 0;
        Ok(wait)
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "the second half of `judge`, apart so that it can use `?`"
    )]
    fn plan_retry(
        &mut self,
        policy: &Policy,
        work: Work,
        failure: &Failure,
        reading: &Reading,
        now: Tick,
        remaining: Option<Duration>,
        rng: &mut Rng,
    ) -> Result<Duration, Reason> {
        if reading.worth_retrying || reading.probably_done || failure.gave_up.is_some() {
            self.check_resend(policy, work, || now)?;
        }
        // A gateway may know of an effect that the request's method does not show.
        if failure.hints.gateway.is_some_and(|it| it.stop == GatewayStop::Unsafe) {
            require(work.marked.or(policy.idempotent()) == Some(true), Reason::Unsafe)?;
        }
        match failure.gave_up {
            Some(Reason::Unsafe) if policy.idempotent() == Some(true) => {}
            Some(reason) if reason == Reason::Unsafe || failure.wanted != Some(true) => {
                return Err(reason);
            }
            _ => {}
        }
        require(reading.worth_retrying, Reason::Permanent)?;
        require(work.replayable, Reason::Unsafe)?;
        require(remaining != Some(Duration::ZERO), Reason::Deadline)?;
        if self.repeats_attempt {
            return Ok(UNPROCESSED_WAIT.min(Duration::from_millis(1 << (self.unprocessed - 1))));
        }
        require(
            policy.attempts_for(reading.kind).allows_more_than(self.attempts),
            Reason::Attempts,
        )?;
        let floor = failure.hints.retry_after.unwrap_or_default();
        require(floor <= policy.max_retry_after(), Reason::RetryAfterTooLong)?;

        // A keyed 409 means that the first try is still running, which takes longer than a lock.
        let still_running = work.keyed && failure.cause == Cause::Status(409);
        let backoff = policy.backoff(if still_running { Kind::Server } else { reading.kind });
        self.last_wait = match failure.wait {
            Some(own) => own.min(policy.settings().schedule.max_wait.unwrap_or(own)),
            None => backoff.wait_after(self.attempts, self.last_wait, rng),
        };
        let least = self.last_wait.max(floor);
        let fits = |wait: &Duration| remaining.is_none_or(|remaining| *wait < remaining);
        let wait = [least.max(backoff.spread_above(floor, rng)), least]
            .into_iter()
            .find(fits)
            .ok_or(Reason::Deadline)?;
        self.check_resend(policy, work, || now + wait)?;
        Ok(wait)
    }
}

fn require(condition: bool, otherwise: Reason) -> Result<(), Reason> {
    if condition { Ok(()) } else { Err(otherwise) }
}
