//! One call's tries, with the caller's rules applied to each.

use std::convert::Infallible;
use std::time::Duration;
#[cfg(feature = "tokio")]
use std::{future::poll_fn, pin::Pin, pin::pin, task::Context, task::Poll};

use super::{Event, Plan, Rules};
use crate::driver::{Detail, Inner, Run, blocking_now};
#[cfg(feature = "tokio")]
use crate::driver::Timer;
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
    plan: Plan<'a, E>,
    /// It is made when first needed, which for most calls is never.
    run: Option<Run<'a>>,
    /// What was heard during a first try that had no `run`.
    inner: Inner,
    rules: R,
    /// A rejected value is never kept through a wait: it may hold a connection.
    last_error: Option<E>,
    keep: fn(T) -> Option<K>,
    ended: bool,
}

impl<'a, T, E, R: Rules<T, E>, K> Tries<'a, T, E, R, K> {
    #[inline(always)]
    pub(super) fn new(plan: Plan<'a, E>, rules: R, keep: fn(T) -> Option<K>) -> Self {
        Tries { plan, run: None, inner: Inner::default(), rules, last_error: None, keep, ended: false }
    }

    /// Whether the next try is a first one that can be made without asking the engine.
    #[inline(always)]
    pub(super) fn can_skip_engine(&self) -> bool {
        self.run.is_none() && Run::can_start_later(self.plan.policy, self.plan.upstream)
    }

    #[inline(always)]
    pub(super) fn engine(&mut self) -> &mut Run<'a> {
        let Plan { policy, upstream, name, must_finish, .. } = self.plan;
        if self.run.is_none() {
            self.run.insert(Run::new(policy, upstream, name)).must_finish = must_finish;
        }
        self.run.as_mut().expect("it was just made")
    }

    /// Polls the try in `slot`; see [`Run::poll_try`].
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub(super) fn poll_try<F: Future>(
        &mut self,
        mut slot: Pin<&mut Option<F>>,
        timer: Pin<&mut Timer>,
        context: &mut Context<'_>,
    ) -> Poll<Option<F::Output>> {
        match &mut self.run {
            Some(run) => run.poll_try(slot, timer, context),
            None => self.inner.watch(|| {
                let polled = slot.as_mut().as_pin_mut().expect("a try is in flight").poll(context);
                polled.map(|output| {
                    slot.set(None);
                    Some(output)
                })
            }),
        }
    }

    /// Makes one blocking try.
    ///
    /// # Panics
    ///
    /// If the call has already ended.
    #[inline(always)]
    pub fn call(&mut self, work: impl FnOnce() -> Result<T, E>) -> Option<Result<T, Error<E, K>>> {
        assert!(!self.ended, "this call has ended; start another");
        let result = if self.can_skip_engine() {
            self.inner.watch(work)
        } else {
            let run = self.engine();
            match run.block_until_ready() {
                Ok(()) => run.block_on(work),
                Err(gave_up) => return Some(self.give_up(gave_up, None)),
            }
        };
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
        let (mut slot, mut timer) = (pin!(Some(work)), pin!(Timer::default()));
        if !self.can_skip_engine() {
            let run = self.engine();
            if let Err(gave_up) = poll_fn(|context| run.poll_ready(timer.as_mut(), context)).await {
                return Some(self.give_up(gave_up, None));
            }
        }
        let result = poll_fn(|context| self.poll_try(slot.as_mut(), timer.as_mut(), context)).await;
        self.settle(result, crate::driver::async_now)
    }

    /// Judges a try, which was cut if it has no result. Gives the call's result if it was the last.
    #[inline(always)]
    pub(super) fn settle(
        &mut self,
        result: Option<Result<T, E>>,
        now: impl Fn() -> Tick,
    ) -> Option<Result<T, Error<E, K>>> {
        match result {
            Some(Ok(value)) => match self.rules.judge_value(&value) {
                None => {
                    match &mut self.run {
                        Some(run) => run.succeeded(&Hints::default(), now),
                        #[cfg(feature = "metrics")]
                        None => crate::driver::meters::succeeded(None, 1),
                        #[cfg(not(feature = "metrics"))]
                        None => {}
                    }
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
        crate::classify::overrule((self.plan.as_error)(error), own, wanted)
    }

    #[cold]
    fn failed(
        &mut self,
        failure: Failure,
        left: Last<E, T>,
        now: Tick,
    ) -> Option<Result<T, Error<E, K>>> {
        if self.run.is_none() {
            let inner = self.inner;
            self.engine().catch_up(inner, now);
        }
        let was_cut = matches!(left, Last::Nothing);
        let mut value = None;
        match left {
            Last::Error(error) => self.last_error = Some(error),
            Last::Value(rejected) => (self.last_error, value) = (None, Some(rejected)),
            Last::Nothing => {}
        }
        let error = self.last_error.as_ref().filter(|_| !was_cut);
        let run = self.run.as_mut().expect("it has caught up");
        match run.failed(failure, Detail::of(error.and_then(self.plan.as_error)), now) {
            Ok((kind, wait)) => {
                let attempt = run.call.attempts();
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
        Err(Error { gave_up, last, as_error: self.plan.as_error })
    }
}
