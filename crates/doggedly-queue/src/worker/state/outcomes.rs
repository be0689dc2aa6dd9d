//! What the end of a try means for its job.

use bytes::Bytes;
use doggedly_core::{Cause, Failure, Hints, Kind, Next, Reason, Sent, Tick};

use super::{Try, WorkerState};
use crate::job::Job;
use crate::scheduler::Judged;
use crate::store::Change;
use crate::worker::cap::CostCap;
use crate::worker::held::{self, Held, Ours};
use crate::worker::prefetch::Prefetch;
use crate::worker::{Ended, Fate, Handler, Outcome};

impl<H: Handler> WorkerState<'_, H> {
    /// Takes a try that the handler ran.
    pub fn ran(&mut self, attempt: Try, outcome: Outcome, note: H::Note, now: Tick) {
        self.cap.iter_mut().for_each(CostCap::ended);
        if let Some(cost) = self.handler.cost(&note) {
            self.commit.tally.count_cost(cost);
            self.commit.tally.priced += 1;
            self.cap.iter_mut().for_each(|cap| cap.spent(cost, self.rounds + 1));
        }
        if self.count_unpriced(&attempt, -1) && is_lost(&outcome) {
            self.commit.tally.unpriced += 1;
            self.cap.iter_mut().for_each(|cap| cap.lost(self.rounds + 1));
        }
        match outcome {
            Outcome::Done { result, hints } => self.done(attempt, result, &hints, note, now),
            Outcome::Continued { result, hints, successors, max_pages } => {
                let parent = attempt.job.data.key.job;
                self.commit.successors.extend(successors.into_iter().map(|job| (parent, job)));
                (self.commit.max_pages, self.awaiting.adds_jobs) = (max_pages, true);
                self.done(attempt, result, &hints, note, now);
            }
            Outcome::Pending { resume, lane, hints, poll, details } => {
                let (mut job, next) = self.scheduler.pending(*attempt, &hints, poll, now);
                job.data.job.resume = Some(resume).filter(|resume| !resume.is_empty());
                job.data.last_failure = Some(Box::new((Kind::Other, details)));
                match next {
                    Ok(()) => self.go_on(job, lane, now),
                    Err(reason) => {
                        self.count_failed_try(&job, Kind::Other, Next::Stop(reason), Some(note));
                        self.fail(job, reason);
                    }
                }
            }
            Outcome::Failed { failure, details, resume, writes } => {
                self.commit.tally.requests -= i64::from(failure.sent == Sent::No);
                let mut judged = self.scheduler.failed(*attempt, &failure, now);
                let ours = &mut judged.job.data;
                ours.last_failure = Some(Box::new((judged.kind, details)));
                ours.job.resume = resume.or(ours.job.resume.take()).filter(|it| !it.is_empty());
                ours.writes = writes.or(ours.writes.take()).filter(|writes| !writes.is_empty());
                self.settle(judged, Some(note), now);
            }
            Outcome::Moved { resume, lane, hints } => {
                let mut job = self.scheduler.moved(*attempt, &hints, now);
                job.data.job.resume = Some(resume);
                self.go_on(job, lane, now);
            }
            Outcome::Unsent => self.take_back(attempt, now),
            Outcome::Rerouted => {
                self.commit.tally.requests += 1;
                self.take_back(attempt, now);
            }
            Outcome::Fatal(error) => self.stop(Some(error.into())),
            Outcome::Unkept(error) => {
                // The next run would know only that the write was in flight, and not why it was lost.
                if !attempt.job.work.is_idempotent(&self.settings.policy) {
                    let mut failure = Failure::of(Kind::Other);
                    failure.wanted = Some(true);
                    let mut details = self.handler.details(&attempt.job.data.job);
                    details.excerpt = format!("its answer could not be kept: {error}");
                    let mut judged = self.scheduler.failed(*attempt, &failure, now);
                    judged.job.data.last_failure = Some(Box::new((judged.kind, details)));
                    self.settle(judged, Some(note), now);
                }
                self.stop(Some(error.into()));
            }
        }
    }

    /// Counts an attempt as it is written ahead (1) or ends (-1), if it is billed, and says so.
    pub(super) fn count_unpriced(&mut self, attempt: &Try, change: i64) -> bool {
        let is_billed = self.handler.is_billed(&attempt.job.data.job);
        if is_billed {
            self.commit.tally.unpriced += change;
            self.cap.iter_mut().for_each(|cap| cap.count_unpriced(change, self.rounds + 1));
        }
        is_billed
    }

    fn done(&mut self, attempt: Try, result: Bytes, hints: &Hints, note: H::Note, now: Tick) {
        let job = self.scheduler.succeeded(*attempt, hints, now);
        let Held { progress, data, .. } = &job;
        let ended = Ended { attempt: progress.attempts, kind: None, fate: Fate::Done };
        self.tell(&job, Some(note), &ended);
        let tally = &mut self.commit.tally;
        *(if progress.attempts > 1 { &mut tally.recovered } else { &mut tally.first_try }) += 1;
        tally.pending -= 1;
        tally.redirected += i64::from(data.job.resume.is_some());
        tally.result_bytes += result.len() as i64;
        self.commit.changes.push((data.key, Change::Done(result)));
    }

    /// Stores a job whose next request is another than its last, and goes to this lane.
    fn go_on(&mut self, mut job: Held, lane: String, now: Tick) {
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
        let Judged { mut job, kind, next } = judged;
        self.count_failed_try(&job, kind, next, note);
        match next {
            Next::Stop(reason) => self.fail(job, reason),
            Next::Retry { .. } => {
                // Thousands may wait, and the next attempt brings a response of its own.
                job.data.last_failure.iter_mut().for_each(|failure| failure.1.response = None);
                job.work = self.handler.work(&job.data.job);
                self.keep(job, now);
            }
        }
    }

    fn count_failed_try(&mut self, job: &Held, kind: Kind, next: Next, note: Option<H::Note>) {
        let fate = match next {
            Next::Retry { wait } => Fate::Retry { wait },
            Next::Stop(reason) => Fate::Stop(reason),
        };
        self.commit.tally.count_failed_try(kind);
        let ended = Ended { attempt: job.progress.attempts, kind: Some(kind), fate };
        self.tell(job, note, &ended);
    }

    pub(super) fn tell(&self, job: &Held, note: Option<H::Note>, ended: &Ended) {
        self.handler.ended(&job.data.job, note, ended);
        if let Some(observer) = self.control.observer() {
            observer(self.lanes.name(job.lane), ended);
        }
    }

    /// Stores a job that is still pending, and hands it back to the scheduler.
    pub(super) fn keep(&mut self, mut job: Held, now: Tick) {
        let Job { id, payload, .. } = &mut job.data.job;
        if self.limit.is_none() && !Prefetch::has_room(self.scheduler.waiting(), payload.len()) {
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

    pub(super) fn fail(&mut self, job: Held, reason: Reason) {
        self.commit.tally.pending -= 1;
        self.commit.tally.failed += 1;
        let key = job.data.key;
        self.commit
            .changes
            .push((key, held::failed(job, reason, self.handler, &self.settings.policy)));
    }

    /// Undoes a try that was written ahead but did not reach the upstream.
    pub(super) fn take_back(&mut self, attempt: Try, now: Tick) {
        self.commit.tally.requests -= 1;
        let job = self.scheduler.unsent(*attempt);
        self.keep(job, now);
    }

    pub(super) fn recover(&mut self, mut job: Held, now: Tick) {
        if H::RUNS_OWN_CODE {
            // A death that may have been another job's doing does not take this one's last attempt.
            let policy = &self.settings.policy;
            let is_last =
                !policy.attempts_for(Kind::Connection).allows_more_than(job.progress.attempts);
            if is_last && job.work.is_idempotent(policy) && !job.data.job.must_run_alone() {
                job.progress.attempts = job.progress.attempts.saturating_sub(1);
            }
            job.data.job.deaths += 1;
        }
        let mut details = self.handler.details(&job.data.job);
        details.excerpt = "its worker stopped or died during this attempt".into();
        let mut judged = self.scheduler.recover(job, now);
        judged.job.data.last_failure = Some(Box::new((judged.kind, details)));
        self.settle(judged, None, now);
    }

    pub(super) fn shelve(&mut self, mut job: Held) {
        match &mut self.limit {
            Some(limit) => limit.shelve(job),
            None => {
                self.shelved += usize::from(job.progress.attempts > 0);
                self.store_waiting(&mut job, false);
            }
        }
    }
}

/// Whether the request left, and no whole response came.
fn is_lost(outcome: &Outcome) -> bool {
    let Outcome::Failed { failure, .. } = outcome else { return false };
    let is_cut = matches!(failure.cause, Cause::Kind(Kind::Connection | Kind::ReadTimeout));
    is_cut && failure.sent != Sent::No && !failure.unprocessed
}
