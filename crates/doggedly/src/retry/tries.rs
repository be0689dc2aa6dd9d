//! One call's tries, with the caller's rules applied to each.

use std::convert::Infallible;
use std::time::Duration;
#[cfg(feature = "tokio")]
use std::{future::poll_fn, pin::Pin, pin::pin, task::Context, task::Poll};

use super::{Event, Plan, Rules};
#[cfg(feature = "tokio")]
use crate::driver::Timer;
use crate::driver::{Detail, First, Run, blocking_now};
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
    stage: Stage<'a>,
    rules: R,
    /// A rejected value is never kept through a wait: it may hold a connection.
    last_error: Option<E>,
    keep: fn(T) -> Option<K>,
}

enum Stage<'a> {
    New,
    /// The first try went the short way.
    First(First),
    Running(Run<'a>),
    Ended,
}

impl<'a, T, E, R: Rules<T, E>, K> Tries<'a, T, E, R, K> {
    #[inline(always)]
    pub(super) fn new(plan: Plan<'a, E>, rules: R, keep: fn(T) -> Option<K>) -> Self {
        Tries { plan, stage: Stage::New, rules, last_error: None, keep }
    }

    pub(super) fn after(self, first: Option<First>) -> Self {
        Tries { stage: first.map_or(Stage::New, Stage::First), ..self }
    }

    /// Starts the next try the short way, if it is the first and that way is open.
    #[inline(always)]
    pub(super) fn start_first(&mut self, now: impl FnOnce() -> Tick) -> Option<&mut First> {
        if let Stage::New = self.stage
            && let Some(first) = First::start(self.plan.policy, self.plan.upstream, now)
        {
            self.leave_early_stage(Stage::First(first));
        }
        if let Stage::First(first) = &mut self.stage { Some(first) } else { None }
    }

    /// The call's run, which is made when it is first needed.
    #[inline(never)]
    pub(super) fn engine(&mut self) -> &mut Run<'a> {
        if let Stage::New | Stage::First(_) = self.stage {
            let mut run = Run::new(self.plan.policy, self.plan.upstream, self.plan.name);
            run.must_finish = self.plan.must_finish;
            if let Stage::First(first) = self.stage {
                run.resume(first);
            }
            self.stage = Stage::Running(run);
        }
        match &mut self.stage {
            Stage::Running(run) => run,
            _ => panic!("this call has ended; start another"),
        }
    }

    /// Polls the try in `slot`; see [`Run::poll_try`].
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub(super) fn poll_try<F: Future>(
        &mut self,
        slot: Pin<&mut Option<F>>,
        timer: Pin<&mut Timer>,
        context: &mut Context<'_>,
    ) -> Poll<Option<F::Output>> {
        match &mut self.stage {
            Stage::First(first) => first.poll_try(slot, self.plan.must_finish, timer, context),
            _ => self.engine().poll_try(slot, timer, context),
        }
    }

    /// Makes one blocking try.
    ///
    /// # Panics
    ///
    /// If the call has already ended.
    #[inline(always)]
    pub fn call(&mut self, work: impl FnOnce() -> Result<T, E>) -> Option<Result<T, Error<E, K>>> {
        let result = if let Some(first) = self.start_first(blocking_now) {
            first.block_on(work)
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
        let (mut slot, mut timer) = (pin!(Some(work)), pin!(Timer::default()));
        if self.start_first(crate::driver::async_now).is_none() {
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
            Some(Ok(value)) => {
                let judged = self.rules.judge_value(&value);
                self.settle_value(value, judged, now)
            }
            Some(Err(error)) => {
                let failure = self.read(&error);
                self.failed(failure, Last::Error(error), now())
            }
            None => self.failed(Failure::of(Kind::ReadTimeout), Last::Nothing, now()),
        }
    }

    #[inline(always)]
    pub(super) fn settle_value(
        &mut self,
        value: T,
        judged: Option<Failure>,
        now: impl Fn() -> Tick,
    ) -> Option<Result<T, Error<E, K>>> {
        match (judged, &self.stage) {
            (Some(failure), _) => return self.failed(failure, Last::Value(value), now()),
            (None, Stage::First(first)) if first.succeeded(self.plan.upstream) => {
                self.leave_early_stage(Stage::Ended)
            }
            (None, _) => self.succeeded(now),
        }
        Some(Ok(value))
    }

    /// Assigning would first look for a run to drop, which is a good part of a quick call's cost.
    #[inline(always)]
    fn leave_early_stage(&mut self, next: Stage<'a>) {
        std::mem::forget(std::mem::replace(&mut self.stage, next));
    }

    #[inline(never)]
    fn succeeded(&mut self, now: impl Fn() -> Tick) {
        self.engine().succeeded(&Hints::default(), now);
        self.stage = Stage::Ended;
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
        let was_cut = matches!(left, Last::Nothing);
        let mut value = None;
        match left {
            Last::Error(error) => self.last_error = Some(error),
            Last::Value(rejected) => (self.last_error, value) = (None, Some(rejected)),
            Last::Nothing => {}
        }
        let (last_error, as_error) = (self.last_error.take(), self.plan.as_error);
        let run = self.engine();
        let detail = Detail::of(last_error.as_ref().filter(|_| !was_cut).and_then(as_error));
        let (verdict, attempt) = (run.failed(failure, detail, now), run.call.attempts());
        self.last_error = last_error;
        match verdict {
            Ok((kind, wait)) => {
                let error = self.last_error.as_ref().filter(|_| !was_cut);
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
        self.stage = Stage::Ended;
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
