//! The one loop body that every driver shares: ask the engine, wait, try, report.

#[cfg(feature = "tokio")]
mod asynchronous;
mod blocking;
mod first;
#[cfg(feature = "tracing")]
mod log;
#[cfg(feature = "metrics")]
pub(crate) mod meters;
pub(crate) mod scope;

use std::time::Duration;

#[cfg(feature = "tokio")]
pub(crate) use asynchronous::{Timer, now as async_now};
pub(crate) use blocking::now as blocking_now;
pub(crate) use first::First;
use scope::Inner;

use crate::classify::DynError;
use crate::engine::{self, Call, Next, Step, Tick, Verdict};
use crate::{Failure, GaveUp, Hints, Kind, Reason, Upstream, clock};

/// One call, from its first try to its end.
#[cfg_attr(not(feature = "tracing"), allow(dead_code, reason = "records read the most of it"))]
pub(crate) struct Run<'a> {
    pub call: Call<&'a engine::Policy, &'a engine::Upstream>,
    policy: &'a engine::Policy,
    upstream: Option<&'a Upstream>,
    /// What records call the work: a name or a URL.
    pub endpoint: &'a str,
    /// The deadline of the policy around this one, or never.
    inherited: Tick,
    /// The caller has no way to report a call without an error of its own, so the first try is
    /// never refused for an outer deadline, and no try is cut.
    pub must_finish: bool,
    /// A try is in flight that must not be repeated.
    exposed: bool,
    /// It is a hedge, which is no call of its own to anyone who is told of calls.
    is_copy: bool,
    /// When the try in flight must end, or never.
    cut_at: Tick,
    inner: Inner,
    /// Whatever a plain success has no use for.
    slow: Option<Box<Slow>>,
}

#[derive(Default)]
struct Slow {
    /// The kind of the last failure.
    kind: Option<Kind>,
    /// The backoff that must pass before the engine is asked again.
    backoff: Option<Duration>,
    /// When the last try began.
    began: Option<Tick>,
    /// Ties the records of one call together.
    id: Option<u64>,
    #[cfg(feature = "tokio")]
    waiting: Option<asynchronous::Waiting>,
    #[cfg(feature = "redis")]
    turn: crate::shared::Turn,
}

/// What is known of a failed try beyond what the engine needs.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "tracing"), expect(dead_code, reason = "only records read it"))]
pub(crate) struct Detail<'d> {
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

impl<'a> Run<'a> {
    #[inline]
    pub fn new(
        policy: &'a engine::Policy,
        upstream: Option<&'a Upstream>,
        endpoint: &'a str,
    ) -> Self {
        Run {
            call: Call::new(policy, upstream.map(Upstream::engine)),
            policy,
            upstream,
            endpoint,
            inherited: Tick::NEVER,
            must_finish: false,
            exposed: false,
            is_copy: false,
            cut_at: Tick::NEVER,
            inner: Inner::default(),
            slow: None,
        }
    }

    /// Takes over a first try that has already been made.
    pub fn resume(&mut self, first: First) {
        self.call.resume(first.start);
        self.inner = first.inner;
    }

    /// Asks whether a try may leave.
    #[inline]
    fn step(&mut self, now: impl Fn() -> Tick) -> Step {
        if !self.must_finish {
            self.inherit();
        }
        let step = self.ask(&now);
        if let Step::Go = step {
            self.cut_at = self.call.cut_at(&now).unwrap_or(Tick::NEVER);
            self.exposed = self.policy.idempotent() == Some(false);
            if let Some(slow) = &mut self.slow {
                slow.began = Some(now());
            }
        }
        step
    }

    #[inline]
    fn ask(&mut self, now: impl Fn() -> Tick) -> Step {
        #[cfg(feature = "redis")]
        if let Some(shared) = self.upstream.and_then(|upstream| upstream.shared.as_ref())
            && !scope::is_skipping()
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
        self.inherited = scope::deadline();
        self.call.within(self.inherited);
    }

    /// Says what the tries send, and asks for their times to be recorded.
    #[cfg(any(feature = "tower", feature = "reqwest-middleware"))]
    pub fn set_work(&mut self, work: crate::Work) {
        self.call.set_work(work);
        self.slow.get_or_insert_default();
    }

    /// Says that the try in flight must not be repeated by a policy that cuts it from outside.
    #[cfg(any(feature = "tower", feature = "reqwest-middleware"))]
    pub fn expose(&mut self, work: crate::Work) {
        self.exposed = !work.is_idempotent(self.policy);
    }

    /// A run for a copy of the try in flight, if the hedge can be paid for.
    #[cfg(feature = "tokio")]
    pub fn hedged(&self, hedge: &crate::Hedge) -> Option<Run<'a>> {
        hedge.pay(self.policy, self.call.upstream(), async_now()).then(|| {
            #[cfg(feature = "metrics")]
            meters::hedged(self);
            let mut copy = Run::new(self.policy, self.upstream, self.endpoint);
            copy.call.within(self.cut_at);
            copy.is_copy = true;
            copy
        })
    }

    #[inline]
    pub fn succeeded(&mut self, hints: &Hints, now: impl Fn() -> Tick) {
        self.exposed = false;
        self.call.succeeded_with(hints, &now);
        #[cfg(feature = "metrics")]
        meters::succeeded(self.upstream, self.call.attempts());
        #[cfg(feature = "tracing")]
        if self.call.attempts() > 1 {
            log::recovered(self, now());
        }
    }

    /// Reports a failed try. Returns its kind and the wait before the next, or why there is none.
    #[cold]
    pub fn failed(
        &mut self,
        mut failure: Failure,
        detail: Detail<'_>,
        now: Tick,
    ) -> Result<(Kind, Duration), GaveUp> {
        self.exposed = false;
        self.inherit();
        failure.gave_up = std::mem::take(&mut self.inner).blame(self.policy, &failure, now);
        let mut rng = clock::rng();
        let Verdict { kind, next, .. } = self.call.failed(now, &failure, &mut rng);
        #[cfg(feature = "redis")]
        self.upstream.iter().flat_map(|it| &it.shared).for_each(crate::shared::Shared::publish);

        let slow = self.slow.get_or_insert_default();
        slow.kind = Some(kind);
        slow.id.get_or_insert_with(|| rng.u64(..));
        let outcome = match next {
            Next::Retry { wait } => Ok((kind, *slow.backoff.insert(wait))),
            Next::Stop(reason) => Err(self.give_up(reason, failure.gave_up.is_none())),
        };
        #[cfg(feature = "tracing")]
        log::failed(self, failure.http_status(), detail, next, now);
        #[cfg(not(feature = "tracing"))]
        let _ = detail;
        #[cfg(feature = "metrics")]
        meters::failed(self, kind, next);
        outcome
    }

    /// Ends a call whose next try the engine refused.
    #[cold]
    fn refused(&mut self, reason: Reason) -> GaveUp {
        if self.is_copy {
            return GaveUp { reason, kind: None, attempts: 0, binds_outer: false };
        }
        #[cfg(feature = "tracing")]
        log::refused(self, reason);
        #[cfg(feature = "metrics")]
        meters::stopped(self, reason);
        self.give_up(reason, true)
    }

    fn give_up(&mut self, reason: Reason, is_own: bool) -> GaveUp {
        // An outer policy may still retry what this one did not try to, or had no time for only
        // because the outer one's try was ending.
        let out_of_borrowed_time =
            is_own && reason == Reason::Deadline && self.call.deadline() == Some(self.inherited);
        let gave_up = GaveUp {
            reason,
            kind: self.slow.as_ref().and_then(|slow| slow.kind),
            attempts: self.call.attempts(),
            binds_outer: reason != Reason::Permanent && !out_of_borrowed_time,
        };
        if gave_up.binds_outer {
            scope::note(reason, gave_up.kind);
        }
        gave_up
    }

    #[inline]
    fn take_backoff(&mut self) -> Option<Duration> {
        self.slow.as_mut()?.backoff.take()
    }
}

impl Drop for Run<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.exposed {
            scope::note(Reason::Unsafe, None);
        }
    }
}
