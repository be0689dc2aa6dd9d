//! The one loop body that every driver shares: ask the engine, wait, attempt, report.

#[cfg(feature = "tokio")]
mod asynchronous;
mod blocking;
mod first;
#[cfg(feature = "tracing")]
mod log;
#[cfg(feature = "metrics")]
pub(crate) mod meters;

use std::time::Duration;

#[cfg(feature = "tokio")]
pub(crate) use asynchronous::Timer;
#[cfg(feature = "tokio")]
pub use asynchronous::now as async_now;
pub(crate) use blocking::now as blocking_now;
pub(crate) use first::First;

use crate::classify::DynError;
use crate::engine::{self, Call, Chain, Next, Scope, Step, Tick, Unsafe, Verdict};
use crate::scope::{self, LazyScope};
use crate::{Failure, GaveUp, Hints, Kind, Reason, Upstream, clock};

/// One call, from its first attempt to its end.
#[cfg_attr(not(feature = "tracing"), allow(dead_code, reason = "records read the most of it"))]
#[doc(hidden)]
pub struct Driver<'a> {
    pub call: Call<&'a engine::Policy, &'a engine::Upstream>,
    policy: &'a engine::Policy,
    upstream: Option<&'a Upstream>,
    /// What records call the work: a name or a URL.
    pub endpoint: &'a str,
    pub chain: Chain,
    /// The caller has no way to report a call without an error of its own, so the first attempt is
    /// never refused for an outer deadline, and no attempt is cut.
    pub must_finish: bool,
    /// It is no request, and its policy says that it is not idempotent.
    is_write: bool,
    /// It is a hedge, which is no call of its own to anyone who is told of calls.
    is_copy: bool,
    /// When the attempt in flight must end, or never.
    cut_at: Tick,
    scope: LazyScope,
    /// Whatever a plain success has no use for.
    slow: Option<Box<Slow>>,
}

#[derive(Default)]
struct Slow {
    /// The kind of the last failure.
    kind: Option<Kind>,
    /// The backoff that must pass before the engine is asked again.
    backoff: Option<Duration>,
    /// The part of that which the upstream has asked for, and the attempt around it that was told.
    asked: Option<(Duration, Scope)>,
    /// When the last attempt began.
    began: Option<Tick>,
    /// Ties the records of one call together.
    id: Option<u64>,
    #[cfg(feature = "tokio")]
    waiting: Option<asynchronous::Waiting>,
    #[cfg(feature = "redis")]
    turn: crate::shared::Turn,
}

/// What is known of a failed attempt beyond what the engine needs.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "tracing"), allow(dead_code, reason = "only records read it"))]
#[doc(hidden)]
pub struct Detail<'d> {
    pub error: Option<&'d DynError>,
    /// The request's headers, whose secrets an error may echo.
    #[cfg(feature = "http")]
    pub headers: Option<&'d http::HeaderMap>,
}

impl<'d> Detail<'d> {
    pub fn of(error: Option<&'d DynError>) -> Self {
        Detail {
            error,
            #[cfg(feature = "http")]
            headers: None,
        }
    }
}

impl<'a> Driver<'a> {
    #[inline]
    pub fn new(
        policy: &'a engine::Policy,
        upstream: Option<&'a Upstream>,
        endpoint: &'a str,
    ) -> Self {
        Driver {
            call: Call::new(policy, upstream.map(Upstream::engine)),
            policy,
            upstream,
            endpoint,
            chain: Chain::Target,
            must_finish: false,
            is_write: policy.idempotent() == Some(false),
            is_copy: false,
            cut_at: Tick::NEVER,
            scope: LazyScope::new(policy),
            slow: None,
        }
    }

    /// Takes over a first attempt that has already been made.
    pub(crate) fn resume(&mut self, first: First) {
        self.call.resume(first.start);
        self.scope = first.scope;
    }

    /// Asks whether an attempt may leave.
    #[inline]
    fn step(&mut self, now: impl Fn() -> Tick) -> Step {
        if !self.must_finish {
            self.inherit();
        }
        if self.call.may_borrow_slot() {
            self.call.borrow_slot(scope::current().as_ref());
        }
        let step = self.ask(&now);
        if let Step::Go = step {
            self.cut_at = self.call.cut_at(&now).unwrap_or(Tick::NEVER);
            if self.is_write
                && self.scope.get().is_none()
                && let Some(outer) = scope::current()
            {
                self.scope.set(Scope::new(self.policy, Some(outer)));
            }
            self.scope.get().filter(|_| !self.is_copy).inspect(|it| it.begin(Some(self.cut_at)));
            if self.call.has_slot() && !self.is_copy {
                self.call.lend_slot(self.scope.make(self.cut_at));
            }
            if let Some(slow) = &mut self.slow {
                slow.began = Some(now());
                slow.asked.take().inspect(|(asked, outer)| outer.end_wait(*asked));
            }
        }
        step
    }

    #[inline]
    fn ask(&mut self, now: impl Fn() -> Tick) -> Step {
        #[cfg(feature = "redis")]
        if let Some(shared) = self.upstream.and_then(|upstream| upstream.shared.as_ref())
            && !crate::testing::skip(Duration::ZERO)
        {
            return self.ask_shared(shared, now());
        }
        self.call.begin(now)
    }

    #[cfg(feature = "redis")]
    fn ask_shared(&mut self, shared: &crate::shared::Shared, now: Tick) -> Step {
        let step = shared.begin(&mut self.slow.get_or_insert_default().turn, &mut self.call, now);
        #[cfg(feature = "tracing")]
        if let Some(warning) = shared.take_warning() {
            tracing::warn!(target: "doggedly", "{warning}");
        }
        step
    }

    #[inline]
    fn inherit(&mut self) {
        self.call.within(scope::deadline());
    }

    /// Says that the attempts send this request, which reports its own writes, and asks for their
    /// times to be recorded.
    #[cfg(feature = "tokio")]
    pub fn set_request(&mut self, work: engine::Work) {
        self.call.set_work(work);
        self.is_write = false;
        self.slow.get_or_insert_default();
    }

    /// A driver for a copy of the attempt in flight, if that has not written and the hedge can be
    /// paid for.
    #[cfg(feature = "tokio")]
    pub fn hedged(&mut self, hedge: &crate::Hedge) -> Option<Driver<'a>> {
        let scope = self.scope.make(self.cut_at).copy()?;
        hedge.pay(self.policy, self.call.upstream(), async_now()).then(|| {
            #[cfg(feature = "metrics")]
            meters::hedged(self);
            let mut copy = Driver::new(self.policy, self.upstream, self.endpoint);
            copy.call.within(self.cut_at);
            copy.scope.set(scope);
            copy.is_copy = true;
            copy
        })
    }

    /// Whether the hedge's other copy has written first.
    #[cfg(feature = "tokio")]
    pub fn has_lost(&self) -> bool {
        self.scope.get().is_some_and(Scope::has_lost)
    }

    /// Ends a hedged attempt with this copy's success, unless the other has written.
    #[cfg(feature = "tokio")]
    pub fn wins(&self) -> bool {
        self.scope.get().is_none_or(|scope| scope.win(self.is_copy))
    }

    /// The write that made the call stop as `unsafe`, if it was seen.
    pub fn danger(&self, reason: Reason) -> Option<Unsafe> {
        self.scope.get().filter(|_| reason == Reason::Unsafe)?.danger()
    }

    #[inline]
    pub fn succeeded(&mut self, hints: &Hints, now: impl Fn() -> Tick) {
        self.call.succeeded_with(hints, &now);
        #[cfg(feature = "metrics")]
        meters::succeeded(self.upstream, self.call.attempts());
        #[cfg(feature = "tracing")]
        if self.call.attempts() > 1 {
            log::emit(self, None, None, Detail::default(), Some(now()));
        }
    }

    /// Reports a response after which the same attempt goes on with another request.
    #[cfg(feature = "tokio")]
    pub fn redirected(&mut self, hints: &Hints) {
        self.call.redirected(hints, self.upstream.map(Upstream::engine), async_now);
    }

    /// Reports a failed attempt, and asks what comes next. After a stop, [`give_up`](Self::give_up).
    #[cold]
    pub fn failed(&mut self, failure: Failure, detail: Detail<'_>, now: Tick) -> Verdict {
        self.inherit();
        let failure = self.scope.get().map_or(failure, |it| it.conclude(self.policy, failure));
        let mut rng = clock::rng();
        let verdict = self.call.failed(now, &failure, &mut rng);
        #[cfg(feature = "redis")]
        self.upstream.iter().flat_map(|it| &it.shared).for_each(crate::shared::Shared::publish);

        let slow = self.slow.get_or_insert_default();
        slow.kind = Some(verdict.kind);
        slow.id.get_or_insert_with(|| rng.u64(..));
        match (verdict.next, failure.http_status()) {
            (Next::Retry { wait }, _) => {
                slow.backoff = Some(wait);
                slow.asked = failure.hints.retry_after.and_then(|it| Some((it, scope::current()?)));
                slow.asked.iter().for_each(|(asked, outer)| outer.begin_wait(*asked));
            }
            (_, Some(status)) => {
                _ = scope::current().inspect(|it| it.stopped_on(status, failure.hints))
            }
            _ => {}
        }
        #[cfg(feature = "tracing")]
        log::emit(self, Some(verdict.next), failure.http_status(), detail, Some(now));
        #[cfg(not(feature = "tracing"))]
        let _ = detail;
        #[cfg(feature = "metrics")]
        meters::failed(self, verdict.kind, verdict.next);
        verdict
    }

    /// Ends a call whose next attempt the engine refused.
    #[cold]
    pub fn refused(&mut self, reason: Reason) -> GaveUp {
        if self.is_copy {
            return GaveUp::unstarted(reason);
        }
        #[cfg(feature = "tracing")]
        log::emit(self, Some(Next::Stop(reason)), None, Detail::default(), None);
        #[cfg(feature = "metrics")]
        meters::stopped(self, reason);
        self.give_up(reason)
    }

    /// Ends the call, and tells the attempt around it.
    pub fn give_up(&self, reason: Reason) -> GaveUp {
        let kind = self.slow.as_ref().and_then(|slow| slow.kind);
        let outer = scope::current();
        // A body is moved into its request, so the attempt around it makes a new one. Whether that
        // may be sent is for the record of its writes to say.
        let lacks_body = reason == Reason::Unsafe && !self.call.work().replayable;
        let binds_outer = !lacks_body && self.call.binds_outer(reason, outer.as_ref());
        if binds_outer && let Some(outer) = outer {
            outer.gave_up(reason, kind);
        }
        GaveUp { reason, kind, attempts: self.call.attempts(), binds_outer }
    }

    /// Leaves the wait before the next attempt to the caller.
    #[inline]
    pub fn take_backoff(&mut self) -> Option<Duration> {
        self.slow.as_mut()?.backoff.take()
    }
}
