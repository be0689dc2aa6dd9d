//! One call's tries, with the caller's rules applied to each.

use std::convert::Infallible;
use std::time::Duration;

use super::{Event, Plan, Rules};
use crate::classify::DynError;
use crate::driver::{Detail, Run, blocking_now};
use crate::engine::Tick;
use crate::error::Last;
use crate::{Error, Failure, GaveUp, Hints, Kind, Reason};

/// A retry loop that you drive. Each step waits its turn, makes one try, and gives the call's
/// result if that was the last.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> anyhow::Result<()> {
/// # async fn transfer(_: &mut String) -> std::io::Result<u32> { Ok(7) }
/// # let (policy, mut connection) = (doggedly::Policy::new(), String::new());
/// let mut tries = policy.tries().start();
/// let receipt = loop {
///     if let Some(end) = tries.run(transfer(&mut connection)).await {
///         break end?;
///     }
/// };
/// # Ok(()) }
/// ```
pub struct Tries<'a, T, E, R = (), K = Infallible> {
    pub(super) run: Run<'a>,
    rules: R,
    /// A rejected value is never kept through a wait: it may hold a connection.
    last_error: Option<E>,
    as_error: fn(&E) -> Option<&DynError>,
    keep: fn(T) -> Option<K>,
    ended: bool,
}

impl<'a, T, E, R: Rules<T, E>, K> Tries<'a, T, E, R, K> {
    #[inline]
    pub(super) fn new(plan: Plan<'a, E>, rules: R, keep: fn(T) -> Option<K>) -> Self {
        let mut run = Run::new(plan.policy, plan.upstream, plan.name);
        run.must_finish = plan.must_finish;
        Tries { run, rules, last_error: None, as_error: plan.as_error, keep, ended: false }
    }

    /// Makes one blocking try.
    ///
    /// # Panics
    ///
    /// If the call has already ended.
    #[inline]
    pub fn call(&mut self, work: impl FnOnce() -> Result<T, E>) -> Option<Result<T, Error<E, K>>> {
        assert!(!self.ended, "this call has ended; start another");
        if let Err(gave_up) = self.run.block_until_ready() {
            return Some(self.give_up(gave_up, None));
        }
        let result = self.run.block_on(work);
        self.settle(Some(result), blocking_now)
    }

    /// Makes one async try. `work` is not polled until its turn has come.
    ///
    /// # Panics
    ///
    /// If the call has already ended.
    #[cfg(feature = "tokio")]
    pub async fn run(
        &mut self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Option<Result<T, Error<E, K>>> {
        assert!(!self.ended, "this call has ended; start another");
        if let Err(gave_up) = self.run.ready().await {
            return Some(self.give_up(gave_up, None));
        }
        let result = self.run.attempt(work).await;
        self.settle(result, crate::driver::async_now)
    }

    /// Judges a try, which was cut if it has no result. Gives the call's result if it was the last.
    #[inline]
    pub(super) fn settle(
        &mut self,
        result: Option<Result<T, E>>,
        now: impl Fn() -> Tick,
    ) -> Option<Result<T, Error<E, K>>> {
        match result {
            Some(Ok(value)) => match self.rules.judge_value(&value) {
                None => {
                    self.run.succeeded(&Hints::default(), now);
                    self.ended = true;
                    Some(Ok(value))
                }
                Some(failure) => self.failed(failure, Last::Value(value), now()),
            },
            Some(Err(error)) => {
                let failure = self.read(&error);
                self.failed(failure, Last::Error(error), now())
            }
            None => self.failed(Failure::of(Kind::ReadTimeout), Last::Nothing, now()),
        }
    }

    #[cold]
    pub(super) fn read(&mut self, error: &E) -> Failure {
        let (own, wanted) = (self.rules.judge_error(error), self.rules.wants(error));
        crate::classify::overrule((self.as_error)(error), own, wanted)
    }

    #[cold]
    fn failed(
        &mut self,
        failure: Failure,
        left: Last<E, T>,
        now: Tick,
    ) -> Option<Result<T, Error<E, K>>> {
        let was_cut = matches!(left, Last::Nothing);
        let mut value = None;
        match left {
            Last::Error(error) => self.last_error = Some(error),
            Last::Value(rejected) => (self.last_error, value) = (None, Some(rejected)),
            Last::Nothing => {}
        }
        let error = self.last_error.as_ref().filter(|_| !was_cut);
        match self.run.failed(failure, Detail::of(error.and_then(self.as_error)), now) {
            Ok((kind, wait)) => {
                let attempt = self.run.call.attempts();
                self.rules.hear(&Event { attempt, kind: Some(kind), error, wait, reason: None });
                None
            }
            Err(gave_up) => {
                // An earlier refusal would suggest that nothing was done.
                self.last_error.take_if(|_| was_cut && gave_up.reason == Reason::Unsafe);
                Some(self.give_up(gave_up, value))
            }
        }
    }

    #[cold]
    pub(super) fn give_up(&mut self, gave_up: GaveUp, value: Option<T>) -> Result<T, Error<E, K>> {
        self.ended = true;
        let event = Event {
            attempt: gave_up.attempts,
            kind: gave_up.kind,
            error: self.last_error.as_ref(),
            wait: Duration::ZERO,
            reason: Some(gave_up.reason),
        };
        self.rules.hear(&event);
        if gave_up.reason.allows_fallback()
            && let Some(stand_in) = self.rules.fall_back(&event)
        {
            return Ok(stand_in);
        }
        let last = match self.last_error.take() {
            Some(error) => Last::Error(error),
            None => value.and_then(self.keep).map_or(Last::Nothing, Last::Value),
        };
        Err(Error { gave_up, last, as_error: self.as_error })
    }
}
