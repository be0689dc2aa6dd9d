//! What the end of a try means for its job, and says about its upstream.

use std::time::Duration;

use doggedly_core::guards::{Circuit, Evidence, LONGEST_PAUSE};
use doggedly_core::{Failure, Hints, Kind, Next, Policy, Reason, Rng, Sent, Tick, Verdict};

use super::backlog::SMALL_LANE;
use super::{Lane, halted};
use crate::scheduler::{Job, Judged, Limits, Try};

/// A job that is refused more often than this is more likely at fault than unlucky.
const FREE_REFUSALS: u32 = 10;

impl<T> Lane<T> {
    pub fn unsent(&mut self, attempt: &Try<T>) {
        self.release(attempt);
        self.guards.abandon(attempt.permit);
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
        self.release(attempt);
        self.share.answered(attempt.started, now);
        self.halted.iter_mut().for_each(|halted| halted.succeeded());
        self.backlog.groups.by_resource |= hints.bucket.is_some();
        let quick_recovery = attempt.permit.is_probe() && self.guards.failed_probes() < 2;
        self.guards.report(attempt.permit, Evidence::Healthy, hints, attempt.job.paid, now);
        if !self.has_untried(now) && self.guards.circuit(now) != Circuit::Closed {
            // No untried job is left to ask, so any success has to do as a probe.
            self.guards.close();
        }
        if (attempt.witness && done) || quick_recovery {
            self.health.false_alarm();
        }
        if done {
            self.health.succeeded(attempt.permit.serial(), limits);
        } else {
            self.health.redirected(limits);
        }
    }

    pub fn failed(
        &mut self,
        mut attempt: Try<T>,
        failure: &Failure,
        policy: &Policy,
        limits: &Limits,
        rng: &mut Rng,
        now: Tick,
    ) -> Judged<T> {
        self.release(&attempt);
        let looks_down = self.health.looks_down(failure, failure.kind(policy));
        // Only a job's first attempt says anything of the job. After that it probes for all.
        let halt_goes_on =
            self.halted.as_ref().is_some_and(|it| it.is_probing && it.goes_on(failure, policy));
        let is_free = halt_goes_on
            || (looks_down
                && attempt.before.attempts > 0
                && (attempt.permit.is_probe() || self.is_down(limits)));
        let (evidence, is_retry) = (failure.evidence(policy), attempt.before.attempts > 0);
        let is_refusal = self.guards.is_refusal(attempt.permit, evidence, failure, is_retry, now);
        if is_refusal {
            self.member.iter_mut().for_each(|member| member.refused());
        }
        let is_spared = is_refusal && attempt.job.refusals < FREE_REFUSALS;
        let attempts = attempt.job.progress.attempts;
        if is_free || is_spared {
            attempt.job.progress.attempts = attempt.before.attempts;
        }
        if !is_free {
            attempt.job.spend(now - attempt.started);
        }
        let verdict = attempt.job.judge(failure, policy, rng, now);
        if is_spared {
            (attempt.job.refusals, attempt.job.owes) = (attempt.job.refusals + 1, false);
            // All else about it stands, such as that a write may have been applied.
            if matches!(verdict.next, Next::Stop(_)) {
                attempt.job.progress.attempts = attempts;
            }
        }
        if is_free {
            attempt.job.progress.spent = attempt.before.spent;
        }
        match verdict.kind {
            Kind::ConnectTimeout | Kind::ReadTimeout => self.share.timed_out(),
            _ => self.share.answered(attempt.started, now),
        }
        let seen =
            if is_refusal { Verdict { evidence: Evidence::Throttled, ..verdict } } else { verdict };
        let evidence = self.blame(&mut attempt, failure, seen, limits, now);
        let evidence = if is_refusal { verdict.evidence.of_refusal() } else { evidence };
        self.guards.report(attempt.permit, evidence, &failure.hints, 0, now);
        if evidence == Evidence::Sick || (is_free && looks_down && !is_refusal) {
            self.spare_jobs(&attempt, verdict.next, is_free, limits, now);
        }

        // A page that is missing shows that the upstream works, and that it takes our credentials.
        let missing = matches!(failure.http_status(), Some(404 | 410));
        match (attempt.witness, seen.evidence) {
            (false, _) | (true, Evidence::Throttled) => {}
            // An outage is waited out, however many jobs it took when it began.
            (true, _) if looks_down => {}
            (true, _) if missing => self.health.false_alarm(),
            (true, _) => self.health.witness_failed(),
        }
        let mut job = attempt.job;
        let next = match (verdict.next, failure.hints.retry_after) {
            (Next::Stop(Reason::RetryAfterTooLong), Some(asked)) if limits.trouble.halts() => {
                self.keep_for_a_later_run(&mut job, asked, now)
            }
            (Next::Stop(reason), _) if halt_goes_on && halted::spares_job(reason, verdict.kind) => {
                (job.due, job.progress.attempts) = (now, attempt.before.attempts);
                Next::Retry { wait: Duration::ZERO }
            }
            (next, _) => next,
        };
        match &mut self.halted {
            Some(it) if halt_goes_on => {
                it.failed(matches!(next, Next::Stop(_)), now - attempt.started);
            }
            Some(it) => it.succeeded(),
            None => {}
        }
        if matches!(next, Next::Stop(_)) && !missing && !looks_down {
            self.health.job_failed_for_good();
        }
        Judged { job, kind: verdict.kind, next }
    }

    /// Opens the breaker early, and probes it less often, where failures would use jobs up.
    fn spare_jobs(
        &mut self,
        attempt: &Try<T>,
        next: Next,
        is_free: bool,
        limits: &Limits,
        now: Tick,
    ) {
        let first = (attempt.before.attempts == 0).then(|| attempt.permit.serial());
        self.health.was_judged(first, matches!(next, Next::Stop(_)));
        // The last jobs may be too few for the breaker's own count.
        let takes_the_last = self.is_down(limits) && !self.has_untried(now);
        if self.guards.circuit(now) == Circuit::Closed {
            if is_free || takes_the_last || self.health.is_losing_jobs() {
                self.guards.trip(now);
            }
        } else if attempt.permit.is_probe() {
            self.postpone_costly_probe(now);
        }
    }

    /// Whether an outage can be told from a few failures. That takes a batch that has held a sample
    /// of its jobs back: the last jobs of any other lane may simply be bad.
    fn is_down(&self, limits: &Limits) -> bool {
        let is_large = self.health.successes >= SMALL_LANE as u64
            || (self.health.out_of_reach && self.backlog.has_reserve());
        limits.hold_back && is_large && self.health.is_outage()
    }

    /// Lays a failure to the upstream or to the job, and returns what the guards should make of it.
    fn blame(
        &mut self,
        attempt: &mut Try<T>,
        failure: &Failure,
        Verdict { kind, evidence, .. }: Verdict,
        limits: &Limits,
        now: Tick,
    ) -> Evidence {
        let nothing_got_through = self.health.has_only_failed_since(attempt.started);
        if !matches!(kind, Kind::Proxy | Kind::ProxyAuth) {
            self.health.failed(failure, kind, now);
        }
        // Being out of reach is never a job's own fault. Otherwise, a job that fails again may
        // simply be bad, and is known to be if others have succeeded since it first failed.
        let (out_of_reach, probe) = (failure.sent == Sent::No, attempt.permit.is_probe());
        let successes = self.health.successes;
        let known_bad = *attempt.job.failed_at.get_or_insert(successes) < successes;
        match evidence {
            Evidence::Sick if out_of_reach || probe || !known_bad => self.health.was_sick(now),
            // Throttling is the pacer's business, unless slowing down gets nothing through either.
            Evidence::Throttled if nothing_got_through => self.health.was_sick(now),
            _ => self.health.was_not_at_fault(limits),
        }
        let failed_again = attempt.before.attempts > 0 && !out_of_reach;
        let excused = evidence == Evidence::Sick
            && !probe
            && (failed_again || self.health.excuse(out_of_reach));
        if excused { Evidence::None } else { evidence }
    }

    /// The lane's pause holds the job, so that a later run judges both by its own limit.
    fn keep_for_a_later_run(&mut self, job: &mut Job<T>, asked: Duration, now: Tick) -> Next {
        let wait = asked.min(LONGEST_PAUSE);
        self.guards.pause_until(now + wait);
        self.asked_too_long = self.asked_too_long.max(Some(asked));
        job.due = now;
        Next::Retry { wait }
    }

    fn release(&mut self, attempt: &Try<T>) {
        self.in_flight -= 1;
        self.first_tries_in_flight -= u32::from(attempt.before.attempts == 0);
        self.witness_in_flight &= !attempt.witness;
    }
}
