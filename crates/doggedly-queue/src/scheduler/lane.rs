//! One upstream's jobs and guards: which job may go, and what each try's end means.

use std::time::Duration;

use doggedly_core::guards::{Circuit, Evidence, Guard, Guards, Hold, LONGEST_PAUSE};
use doggedly_core::{Failure, Hints, Kind, Next, Policy, Reason, Rng, Sent, Tick, Verdict};

use super::backlog::Backlog;
use super::health::Health;
use super::share::Share;
use super::{Action, Fate, Halt, HaltCause, Job, Judged, Limits, Memory, Trouble, Try};

/// For so long after a 429, another is likely.
const UNSETTLED: Duration = Duration::from_secs(3);
/// A due job lets untried ones take that risk for at most this long.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Lane<T> {
    pub guards: Guards,
    pub backlog: Backlog<T>,
    pub health: Health,
    pub halted: bool,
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
    unsettled_until: Tick,
    /// What the store has been told, or has told us.
    remembered: Memory,
}

/// Where the next job comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Untried,
    Waiting,
    Probe,
    LeastTried,
}

impl<T> Lane<T> {
    pub fn new(limits: &Limits) -> Self {
        Self {
            guards: Guards::for_jobs(limits.rate),
            backlog: Backlog::new(limits.hold_back),
            health: Health::default(),
            halted: false,
            in_flight: 0,
            first_tries_in_flight: 0,
            witness_in_flight: false,
            share: Share::default(),
            retired: false,
            redirected_to: false,
            asked_too_long: None,
            unsettled_until: Tick::ZERO,
            remembered: Memory::default(),
        }
    }

    pub fn recall(&mut self, memory: Memory, now: Tick) {
        self.guards.pause_until(memory.paused_until);
        // Our own last word comes back from a shared store, and may be out of date by now.
        if let Some(rate) =
            memory.learned_rate.filter(|rate| Some(*rate) != self.remembered.learned_rate)
        {
            self.guards.adopt_rate(rate, now);
        }
        self.remembered = Memory {
            paused_until: memory.paused_until.max(self.remembered.paused_until),
            learned_rate: memory.learned_rate.or(self.remembered.learned_rate),
        };
    }

    /// What has been learned since the store was last told.
    pub fn news(&mut self) -> Option<Memory> {
        let memory = Memory {
            paused_until: self.guards.paused_until(),
            learned_rate: self.guards.learned_rate(),
        };
        (std::mem::replace(&mut self.remembered, memory) != memory).then_some(memory)
    }

    /// Starts a try or fails a job, or else says when to ask again.
    pub fn next(&mut self, policy: &Policy, limits: &Limits, now: Tick) -> Result<Action<T>, Tick> {
        let hold = self.guards.hold(now);
        if limits.trouble == Trouble::KeepGoing && too_long(hold, policy, now).is_some() {
            let job = self
                .backlog
                .take_next()
                .or_else(|| self.backlog.take_probe())
                .or_else(|| self.backlog.take_first_waiting());
            return job.map(|job| Action::Fail(job, Reason::RetryAfterTooLong)).ok_or(Tick::NEVER);
        }
        if let Some(hold) = hold {
            return Err(hold.until);
        }
        let can_judge = !self.redirected_to || self.health.successes == 0;
        let witness = self.health.is_suspect() && limits.trouble == Trouble::Halt && can_judge;
        let source = self.choose(witness, now)?;
        let mut job = match source {
            Source::Untried => self.backlog.take_next(),
            Source::Waiting => self.backlog.take_first_waiting(),
            Source::Probe => self.backlog.take_probe(),
            Source::LeastTried => self.backlog.take_least_tried(now),
        }
        .expect("`choose` saw a job there");
        let remaining = remaining(policy, &job);
        if let Err(reason) = may_start(policy, &job, remaining, now) {
            return Ok(Action::Fail(job, reason));
        }
        let ticket = self.guards.admit(now).expect("nothing held the lane just now");
        if !ticket.is_probe() && job.owes && self.guards.spend_retry(now) {
            job.paid += 1;
        }
        let before = job.progress;
        job.progress.start(job.work, || now);
        let witness = witness && source == Source::Probe;
        self.share.sent(self.in_flight, now);
        self.in_flight += 1;
        self.first_tries_in_flight += u32::from(before.attempts == 0);
        self.witness_in_flight |= witness;
        let timeout = remaining.into_iter().chain(policy.attempt_timeout()).min();
        Ok(Action::Send(Try { job, timeout, before, started: now, ticket, witness }))
    }

    fn choose(&mut self, wants_witness: bool, now: Tick) -> Result<Source, Tick> {
        let probing = self.guards.circuit(now) == Circuit::HalfOpen;
        if probing || wants_witness {
            if (wants_witness && self.witness_in_flight) || self.backlog.expects_reserve(now) {
                return Err(Tick::NEVER);
            } else if self.backlog.has_probe() {
                return Ok(Source::Probe);
            } else if self.backlog.expects_more(now) {
                return Err(Tick::NEVER);
            } else if probing && self.health.blames_jobs(now) {
                self.resign();
            } else if probing {
                let due = self.backlog.first_waiting().map_or(Tick::NEVER, |job| job.due);
                return if due <= now { Ok(Source::LeastTried) } else { Err(due) };
            }
        }
        // Kept any longer, the reserve's own retries would add to the end of the run.
        if !self.backlog.has_next()
            && !self.backlog.expects_more(now)
            && (self.first_tries_in_flight == 0 || self.health.is_clear())
        {
            self.backlog.release_reserve();
        }
        let retry_at = match self.backlog.first_waiting() {
            Some(job) if job.owes && !self.health.is_written_off() => {
                job.due.max(self.guards.retry_affordable_at(now))
            }
            Some(job) => job.due,
            None => Tick::NEVER,
        };
        // While a refusal is likely, jobs with attempts to spare take the risk.
        let risky = self.guards.is_searching() || now < self.unsettled_until;
        let can_ill_afford_it =
            |job: &Job<T>| job.progress.attempts > 1 && now < job.due + LONGEST_DEFERRAL;
        let at_risk = risky && self.backlog.first_waiting().is_some_and(can_ill_afford_it);
        if self.backlog.has_next() && (retry_at > now || at_risk) {
            Ok(Source::Untried)
        } else if retry_at <= now {
            Ok(if risky { Source::LeastTried } else { Source::Waiting })
        } else {
            Err(retry_at)
        }
    }

    pub fn land(&mut self, attempt: &Try<T>) {
        self.in_flight -= 1;
        self.first_tries_in_flight -= u32::from(attempt.before.attempts == 0);
        self.witness_in_flight &= !attempt.witness;
    }

    /// Takes in a good answer. `done` is false for a redirect, which says nothing yet of the job.
    pub fn answered(
        &mut self,
        attempt: &Try<T>,
        hints: &Hints,
        done: bool,
        limits: &Limits,
        now: Tick,
    ) {
        self.land(attempt);
        self.share.answered(attempt.started, now);
        let quick_recovery = attempt.ticket.is_probe() && self.guards.failed_probes() < 2;
        self.guards.report(attempt.ticket, Evidence::Healthy, hints, attempt.job.paid, now);
        if !self.backlog.has_probe()
            && !self.backlog.expects_more(now)
            && self.guards.circuit(now) != Circuit::Closed
        {
            // No untried job is left to ask, so any success has to do as a probe.
            self.guards.close();
        }
        if (attempt.witness && done) || quick_recovery {
            self.health.false_alarm();
        }
        if done {
            self.health.succeeded(limits);
        } else {
            self.health.redirected(limits);
        }
    }

    pub fn failed(
        &mut self,
        attempt: Try<T>,
        failure: &Failure,
        policy: &Policy,
        limits: &Limits,
        rng: &mut Rng,
        now: Tick,
    ) -> Judged<T> {
        self.land(&attempt);
        let Try { mut job, before, started, ticket, witness, .. } = attempt;
        job.progress.spent = job.progress.spent.saturating_add(now - started);
        let verdict = judge(&mut job, failure, policy, rng, now);
        let Verdict { kind, evidence, .. } = verdict;
        match kind {
            Kind::ConnectTimeout | Kind::ReadTimeout => self.share.timed_out(),
            _ => self.share.answered(started, now),
        }

        if evidence == Evidence::Throttled {
            self.unsettled_until = now + UNSETTLED;
        }

        let nothing_got_through = self.health.has_only_failed_since(started);
        if !matches!(kind, Kind::Proxy | Kind::ProxyAuth) {
            self.health.failed(failure, kind, now);
        }
        // Being out of reach is never a job's own fault. Otherwise, a job that fails again may
        // simply be bad, and is known to be if others have succeeded since it first failed.
        let certain = failure.sent == Sent::No || ticket.is_probe();
        let known_bad = *job.failed_at.get_or_insert(self.health.successes) < self.health.successes;
        match evidence {
            Evidence::Sick if certain || !known_bad => self.health.was_sick(now),
            // Throttling is the pacer's business, unless slowing down gets nothing through either.
            Evidence::Throttled if nothing_got_through => self.health.was_sick(now),
            _ => self.health.was_not_at_fault(limits),
        }
        let excused = evidence == Evidence::Sick
            && (!(certain || before.attempts == 0)
                || (!ticket.is_probe() && self.health.excuse(certain)));
        let for_breaker = if excused { Evidence::None } else { evidence };
        self.guards.report(ticket, for_breaker, &failure.hints, 0, now);

        let missing = matches!(failure.http_status(), Some(404 | 410));
        match (witness, evidence) {
            (false, _) | (true, Evidence::Throttled) => {}
            (true, _) if missing => self.health.false_alarm(),
            (true, _) => self.health.witness_failed(),
        }
        let fate = match (verdict.next, failure.hints.retry_after) {
            (Next::Stop(Reason::RetryAfterTooLong), Some(asked))
                if limits.trouble == Trouble::Halt =>
            {
                let wait = asked.min(LONGEST_PAUSE);
                self.guards.pause_until(now + wait);
                self.asked_too_long = self.asked_too_long.max(Some(asked));
                // The lane's pause holds it, so that a later run judges both by its own limit.
                job.due = now;
                Fate::Retry { wait }
            }
            (Next::Stop(reason), _) => {
                if !missing {
                    self.health.job_failed_for_good();
                }
                Fate::Stop(reason)
            }
            (Next::Retry { wait }, _) => Fate::Retry { wait },
        };
        Judged { job, kind, fate }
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
        let asked = self.asked_too_long.or_else(|| too_long(self.guards.hold(now), policy, now));
        (asked.map(|asked| self.health.halt(HaltCause::RetryAfterTooLong { asked })))
            .or_else(|| self.health.failing_jobs())
            .or_else(|| self.health.failing_tries(now).filter(|_| out_of_patience))
    }

    fn resign(&mut self) {
        self.health.resign();
        self.guards.close();
    }
}

/// Judges a job's last try, and sets it up for the next one if there is to be one.
pub(super) fn judge<T>(
    job: &mut Job<T>,
    failure: &Failure,
    policy: &Policy,
    rng: &mut Rng,
    now: Tick,
) -> Verdict {
    let remaining = remaining(policy, job);
    let verdict = job.progress.judge(policy, job.work, failure, now, remaining, rng);
    job.work = failure.work.unwrap_or(job.work);
    job.owes = verdict.costs_budget();
    if let Next::Retry { wait } = verdict.next {
        job.progress.spent = job.progress.spent.saturating_add(wait);
        job.due = now + wait;
    }
    verdict
}

/// A job may have been stored by a run with a more generous policy, and its key may have expired.
fn may_start<T>(
    policy: &Policy,
    job: &Job<T>,
    remaining: Option<Duration>,
    now: Tick,
) -> Result<(), Reason> {
    job.progress.check_resend(policy, job.work, || now)?;
    let used = job.progress.attempts;
    if remaining == Some(Duration::ZERO) {
        Err(Reason::Deadline)
    } else if used > 0
        && !Kind::ALL.iter().any(|kind| policy.attempts_for(*kind).allows_more_than(used))
    {
        Err(Reason::Attempts)
    } else {
        Ok(())
    }
}

fn remaining<T>(policy: &Policy, job: &Job<T>) -> Option<Duration> {
    policy.deadline().map(|deadline| deadline.saturating_sub(job.progress.spent))
}

/// The wait that the upstream has asked of everyone, if it is more than the policy accepts.
fn too_long(hold: Option<Hold>, policy: &Policy, now: Tick) -> Option<Duration> {
    let asked = hold.filter(|hold| matches!(hold.by, Guard::Pause | Guard::Allowance))?.until - now;
    (asked > policy.max_retry_after()).then_some(asked)
}
