//! Which of a lane's jobs goes next, and when.

use std::time::Duration;

use doggedly_core::guards::Circuit;
use doggedly_core::{Policy, Reason, Tick};

use super::{Lane, too_long};
use crate::scheduler::{Action, Job, Limits, Trouble, Try};

/// A retry that waits to learn whether there is an outage asks again after this long.
const OUTAGE_LOOK: Duration = Duration::from_millis(50);

/// Where the next job comes from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Untried,
    Waiting,
    Probe,
    LeastTried,
    SetAside,
}

impl<T> Lane<T> {
    /// Starts a try or fails a job, or else says when to ask again.
    pub fn next(&mut self, policy: &Policy, limits: &Limits, now: Tick) -> Result<Action<T>, Tick> {
        let hold = self.hold(now);
        if limits.trouble == Trouble::KeepGoing && too_long(hold, policy, now).is_some() {
            let job = self
                .backlog
                .take_next()
                .or_else(|| self.backlog.take_probe())
                .or_else(|| self.backlog.take_first_waiting())
                .or_else(|| self.backlog.groups.take(|_| None).ok());
            return job.map(|job| Action::Fail(job, Reason::RetryAfterTooLong)).ok_or(Tick::NEVER);
        }
        if let Some(hold) = hold {
            return Err(hold.until);
        }
        let can_judge = !self.redirected_to || self.health.successes == 0;
        let witness = self.health.is_suspect() && limits.trouble.halts() && can_judge;
        if self.is_sharing && self.member.as_mut().is_some_and(|member| !member.may_send(now)) {
            // Only a job that could leave is worth a slot.
            if self.backlog.groups.is_empty() {
                self.choose(witness, now)?;
            }
            return Err(self.member.as_mut().map_or(now, |member| member.wait(now)));
        }
        let (mut job, source) = self.take_job(policy, witness, now)?;
        if let Err(reason) = job.may_start(policy, now) {
            return Ok(Action::Fail(job, reason));
        }
        let permit =
            self.guards.admit(job.work.usage, now).expect("nothing held the lane just now");
        if permit.is_probe() {
            // It may hang, and the next must not follow any sooner than if it had failed.
            self.health.probe_sent();
            self.postpone_costly_probe(now);
        } else if job.owes && self.guards.spend_retry(now) {
            job.paid += 1;
        }
        let slot = self.member.as_mut().and_then(|member| {
            member.sent(now);
            member.needs_slots().then(|| member.take_slot(now)).flatten().map(|_| now)
        });
        let before = job.progress;
        job.progress.start(job.work, || now);
        let witness = witness && source == Source::Probe;
        self.share.sent(self.in_flight, now);
        self.in_flight += 1;
        self.first_tries_in_flight += u32::from(before.attempts == 0);
        self.witness_in_flight |= witness;
        let timeout = job.time_left(policy).into_iter().chain(policy.attempt_timeout()).min();
        Ok(Action::Send(Try { job, timeout, slot, before, started: now, permit, witness }))
    }

    /// The next job that no guard holds.
    fn take_job(
        &mut self,
        policy: &Policy,
        wants_witness: bool,
        now: Tick,
    ) -> Result<(Job<T>, Source), Tick> {
        let guards = &mut self.guards;
        let soonest = match self.backlog.groups.take(|usage| Some(guards.hold(usage, now)?.until)) {
            Ok(job) => return Ok((job, Source::SetAside)),
            Err(soonest) => soonest,
        };
        let source = self.choose(wants_witness, now).map_err(|until| until.min(soonest))?;
        let job = match source {
            Source::Untried => self.backlog.take_next(),
            Source::Waiting => self.backlog.take_first_waiting(),
            Source::Probe if self.health.is_outage() => self
                .backlog
                .take_probe_preferring(|it| it.work.keyed || it.work.is_idempotent(policy)),
            Source::Probe => self.backlog.take_probe(),
            Source::LeastTried | Source::SetAside => self.backlog.take_least_tried(now),
        }
        .expect("`choose` saw a job there");
        match self.guards.hold(job.work.usage, now) {
            None => Ok((job, source)),
            Some(hold) => {
                self.backlog.groups.set_aside(job);
                Err(hold.until.min(soonest))
            }
        }
    }

    fn choose(&mut self, wants_witness: bool, now: Tick) -> Result<Source, Tick> {
        if self.halted.is_some() {
            return match self.backlog.first_waiting().map_or(Tick::NEVER, |job| job.due) {
                _ if self.backlog.is_fetching() => Err(Tick::NEVER),
                _ if self.backlog.has_probe() => Ok(Source::Probe),
                due if due <= now => Ok(Source::Waiting),
                due => Err(due),
            };
        }
        let probing = self.guards.circuit(now) == Circuit::HalfOpen;
        if probing || wants_witness {
            if (wants_witness && self.witness_in_flight) || self.backlog.expects_reserve(now) {
                return Err(Tick::NEVER);
            } else if self.backlog.has_probe() {
                return Ok(Source::Probe);
            } else if self.backlog.expects_more(now) {
                return Err(Tick::NEVER);
            }
        }
        if probing {
            if !self.health.blames_jobs(now) {
                let due = self.backlog.first_waiting().map_or(Tick::NEVER, |job| job.due);
                // In an outage a probe spends no attempt, so the jobs take turns.
                let source =
                    if self.health.is_outage() { Source::Waiting } else { Source::LeastTried };
                return if due <= now { Ok(source) } else { Err(due) };
            }
            self.resign();
        }
        self.choose_ordinary(now)
    }

    fn choose_ordinary(&mut self, now: Tick) -> Result<Source, Tick> {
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
        // While a refusal or an outage is likely, jobs with attempts to spare take the risk.
        let may_be_down = self.health.may_be_down();
        let risky = self.guards.is_shut_out() || (may_be_down && self.backlog.has_next());
        if self.backlog.has_next() && (retry_at > now || risky) {
            Ok(Source::Untried)
        } else if may_be_down && self.first_tries_in_flight > 0 && self.backlog.has_reserve() {
            // The reserve is let go once those have ended, and goes first.
            Err(retry_at.max(now + OUTAGE_LOOK))
        } else if retry_at <= now {
            Ok(if risky { Source::LeastTried } else { Source::Waiting })
        } else {
            Err(retry_at)
        }
    }
}
