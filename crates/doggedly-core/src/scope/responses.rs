//! How the requests of someone else's client ended, which the code around it may never look at.

use std::collections::BTreeMap;
use std::sync::MutexGuard;
use std::time::Duration;

use super::{Fingerprint, Scope, State, Stopped};
use crate::{Cause, Exchange, Failure, Kind, Policy, classify};

/// An attempt may run for days, and one refused write is enough to fail it.
const MOST_REFUSED: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Responses {
    /// How the last request failed, if that is the attempt's to judge.
    last: Option<Box<Failure>>,
    /// The wait that its response named, which an SDK's error may leave out.
    pub asked: Option<Duration>,
    /// Its content, if it is a write that failed and may have been applied.
    in_doubt: Option<u64>,
    /// The writes that were refused inside a success, and not sent again since.
    refused: BTreeMap<Fingerprint, Failure>,
}

impl Responses {
    fn failure(&self) -> Option<Failure> {
        self.refused.values().next().or(self.last.as_deref()).copied()
    }
}

/// No `raise_for_status` shows such a failure.
fn is_hidden(failure: &Failure) -> bool {
    matches!(failure.cause, Cause::Status(..300))
        && failure.hints.kind.is_some_and(Kind::is_transient)
}

impl Scope {
    /// Notes how a [watched](Exchange::watch) request has ended. A later report replaces this one.
    /// `is_left_to_it` says that the request would have had retries of its own outside the attempt.
    pub fn note_outcome(&self, request: &Exchange, failure: Option<&Failure>, is_left_to_it: bool) {
        let wait = failure.and_then(|it| it.hints.retry_after);
        let may_be_applied = |it: &Failure| request.work().may_be_applied(&Policy::default(), it);
        let content = request.content.filter(|_| failure.is_some_and(may_be_applied));
        let failure = failure.filter(|it| is_left_to_it || is_hidden(it));
        for mut state in self.in_flight() {
            let Responses { last, asked, in_doubt, refused } = &mut state.responses;
            (*last, *asked, *in_doubt) = (failure.copied().map(Box::new), wait, content);
            let Some(write) = request.mutation else { continue };
            refused.remove(&write);
            if let Some(refusal) =
                failure.filter(|it| is_hidden(it) && refused.len() < MOST_REFUSED)
            {
                refused.insert(write, *refusal);
            }
        }
    }

    /// Whether the last request was a write with this content, which may have been applied.
    pub(crate) fn has_just_failed(&self, content: u64) -> bool {
        self.in_flight().next().is_some_and(|state| state.responses.in_doubt == Some(content))
    }

    /// Refuses to send such a write again, unless the attempt is not bound by it.
    pub(crate) fn refuse_repeat(&self) -> Result<(), Stopped> {
        self.danger().map_or(Ok(()), |danger| {
            self.forbid(danger.clone());
            Err(Stopped::Unsafe(danger))
        })
    }

    /// The failure of an attempt that has returned, if it went past a refusal that the code could
    /// not see. Such an attempt is no success, even where it cannot be repeated.
    pub fn hidden_refusal(&self) -> Option<Failure> {
        self.passed_over().filter(is_hidden)
    }

    /// The failure of an attempt that has returned, if it went past a response that another attempt
    /// can mend. One that the code could see counts only while there is such an attempt to be had
    /// after the `made` ones, since the result may be what it means to say of that response.
    pub fn unheeded(&self, made: u32) -> Option<Failure> {
        let failure = self.passed_over()?;
        let failure = if self.node.job_key.is_some() { failure.for_job() } else { failure };
        let policy = self.policy();
        let reading = classify::read(policy, Default::default(), &failure);
        let can_be_repeated = || {
            reading.worth_retrying
                && policy.attempts_for(reading.kind).allows_more_than(made)
                && policy.idempotent() != Some(false)
                && self.danger().is_none()
                && self.state().gave_up[reading.kind as usize].is_none()
        };
        (is_hidden(&failure) || can_be_repeated()).then_some(failure)
    }

    fn passed_over(&self) -> Option<Failure> {
        let failure = self.state().responses.failure().filter(|it| it.http_status().is_some())?;
        // The rest of the work has run to its end.
        Some(Failure { work: None, ..failure }.with_earlier_delivery())
    }

    /// Judges an error that says too little by the request that failed before it. A library may
    /// have made any error of that, which must not cost the retry.
    pub fn explain(&self, failure: &mut Failure) {
        let Some(request) = self.state().responses.failure() else { return };
        let says_less = match failure.cause {
            Cause::Kind(Kind::Other | Kind::Malformed | Kind::Empty) => !failure.asked,
            cause => cause == request.cause && request.hints.kind.is_some(),
        };
        if says_less && request.kind(self.policy()).is_transient() {
            (failure.cause, failure.sent, failure.hints) =
                (request.cause, request.sent, request.hints);
        }
    }

    /// Takes back from the scopes around it what an attempt that is being repeated had noted.
    pub(super) fn forget_responses(&self) {
        let Responses { last, refused, .. } = std::mem::take(&mut self.state().responses);
        if last.is_some() || !refused.is_empty() {
            self.in_flight().for_each(|mut state| {
                state.responses.last = None;
                state.responses.refused.retain(|write, _| !refused.contains_key(write));
            });
        }
    }

    /// Whatever the code sends next may be its answer to the last failure.
    pub(super) fn forget_last_response(&self) {
        for mut state in self.in_flight() {
            let Responses { last, asked, in_doubt, .. } = &mut state.responses;
            (*last, *asked, *in_doubt) = (None, None, None);
        }
    }

    /// This attempt and those around it, but for any that the running code has outlived.
    pub(super) fn in_flight(&self) -> impl Iterator<Item = MutexGuard<'_, State>> {
        self.chain().filter_map(|scope| {
            let state = scope.state();
            let has_failed = scope.attempt.is_some_and(|it| it < state.leftovers.failures);
            (!state.is_closed && !has_failed).then_some(state)
        })
    }
}
