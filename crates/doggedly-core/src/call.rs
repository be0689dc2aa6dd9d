//! One call, from its first try to its end.

mod start;

use std::borrow::Borrow;
use std::num::NonZeroU32;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use event_listener::{EventListener, Listener};
pub use start::Start;

use crate::guards::{Circuit, Guard, Guards, Hold, Permit};
use crate::upstream::{Booking, Refusal, Seat};
use crate::{
    Failure, Hints, Next, Policy, Progress, Reason, Rng, Scope, Tick, Upstream, Verdict, Work,
};

/// How often to ask again when another call's answer could make room at any moment.
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// The engine's answer to "may a try leave?".
#[derive(Debug)]
pub enum Step {
    /// Try now, then report with [`Call::succeeded`] or [`Call::failed`].
    Go,
    /// Ask again at this time.
    WaitUntil(Tick),
    /// The upstream's concurrency is used up. Ask again when this fires, or at the deadline.
    WaitForSlot(SlotFreed),
    /// Give up.
    Stop(Reason),
}

/// Fires when a try in flight ends. Await it, or block on it with [`wait`](Self::wait).
#[derive(Debug)]
pub struct SlotFreed(EventListener);

impl SlotFreed {
    /// Blocks the thread until it fires, or for at most `limit`.
    pub fn wait(self, limit: Option<Duration>) {
        match limit {
            Some(limit) => drop(self.0.wait_timeout(limit)),
            None => self.0.wait(),
        }
    }
}

impl Future for SlotFreed {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(context)
    }
}

/// The state of one call. The policy and the upstream may be borrowed or owned.
///
/// Ask [`begin`](Self::begin) until it says go, make the try, and report how it ended; after a
/// failure, sleep the verdict's wait and begin again. Dropping the call returns its permit, so
/// cancellation needs no care.
///
/// On the way to a success the time is passed as a function, which is called only if a deadline,
/// a key or a guard needs it.
#[derive(Debug)]
pub struct Call<P = Policy, U: Borrow<Upstream> = Upstream> {
    policy: P,
    upstream: Option<U>,
    work: Work,
    progress: Progress,
    deadline: Tick,
    /// The limit of the attempt around this call.
    outer: Tick,
    /// The last failure was one that an inner policy had given up on.
    relayed: bool,
    permit: Option<Permit>,
    seat: Option<Arc<Seat>>,
    /// That of the attempt around this call, on the same upstream.
    outer_seat: Option<Weak<Seat>>,
    booked: Option<Booking>,
    /// The end of the wait that a redirect asked for.
    next_hop: Option<Tick>,
    paid_retries: u32,
    waited_for_slot: bool,
}

impl<P: Borrow<Policy>, U: Borrow<Upstream>> Call<P, U> {
    /// A call of a plain function. Its deadline starts with the first [`begin`](Self::begin).
    #[inline]
    pub fn new(policy: P, upstream: Option<U>) -> Self {
        Self {
            policy,
            upstream,
            work: Work::default(),
            progress: Progress::default(),
            deadline: Tick::NEVER,
            outer: Tick::NEVER,
            relayed: false,
            permit: None,
            seat: None,
            outer_seat: None,
            booked: None,
            next_hop: None,
            paid_retries: 0,
            waited_for_slot: false,
        }
    }

    /// Says what the next try will send, for the resend rule.
    #[inline]
    pub fn set_work(&mut self, work: Work) {
        self.work = work;
    }

    /// What the next try will send.
    pub fn work(&self) -> Work {
        self.work
    }

    /// Binds the call to the limit of the attempt around it.
    #[inline]
    pub fn within(&mut self, outer: Tick) {
        self.outer = outer;
        self.limit_to(outer);
    }

    /// Whether the next try may need what an attempt around it holds: a slot, or the breaker's
    /// probe. A driver must then call [`borrow_slot`](Self::borrow_slot).
    #[inline]
    pub fn may_borrow_slot(&self) -> bool {
        self.upstream().is_some_and(|it| {
            it.settings().concurrency.is_some() || (!it.is_calm() && !it.is_implicit())
        })
    }

    /// Whether the try in flight holds either, so that a driver must [lend](Self::lend_slot) it.
    #[inline]
    pub fn has_slot(&self) -> bool {
        self.seat.is_some()
    }

    /// Lets the next try use the slot of an attempt around it that has the same upstream.
    pub fn borrow_slot(&mut self, outer: Option<&Scope>) {
        self.outer_seat = outer.zip(self.upstream()).and_then(|(outer, own)| outer.seat_of(own));
    }

    /// Offers the slot of the try in flight to the calls inside it.
    pub fn lend_slot(&self, own: &Scope) {
        own.set_seat(self.seat.as_ref().map(Arc::downgrade));
    }

    /// Gives the call a further deadline of its own.
    #[inline]
    pub fn limit_to(&mut self, deadline: Tick) {
        self.deadline = self.deadline.min(deadline);
    }

    /// Whether a policy around this one must leave alone what this call stopped on. It may still
    /// retry what this one called permanent, or had no time for only because of an outer
    /// `attempt_timeout`. The next attempt brings more of that, but no more of an outer deadline.
    pub fn binds_outer(&self, reason: Reason, outer: Option<&Scope>) -> bool {
        match reason {
            Reason::Permanent => false,
            Reason::Deadline => {
                self.relayed
                    || self.deadline != self.outer
                    || outer.is_some_and(|outer| !outer.has_attempt_timeout())
            }
            _ => true,
        }
    }

    /// The policy.
    #[inline]
    pub fn policy(&self) -> &Policy {
        self.policy.borrow()
    }

    /// The upstream, if there is one.
    #[inline]
    pub fn upstream(&self) -> Option<&Upstream> {
        self.upstream.as_ref().map(Borrow::borrow)
    }

    /// Tries begun so far.
    #[inline]
    pub fn attempts(&self) -> u32 {
        self.progress.attempts
    }

    /// When the call must end. Known from the first [`begin`](Self::begin).
    #[inline]
    pub fn deadline(&self) -> Option<Tick> {
        (self.deadline != Tick::NEVER).then_some(self.deadline)
    }

    /// When a try that starts now must be cut: at `attempt_timeout` or the deadline.
    #[inline]
    pub fn cut_at(&self, now: impl Fn() -> Tick) -> Option<Tick> {
        match self.policy().attempt_timeout() {
            Some(timeout) => Some(self.deadline.min(now() + timeout)),
            None => self.deadline(),
        }
    }

    /// Starts the count and the backoff afresh, for a try that failed but made real progress.
    /// Call it before [`failed`](Self::failed), and that try is not counted.
    pub fn forgive(&mut self) {
        self.progress = Progress { attempts: 0, last_wait: Duration::ZERO, ..self.progress };
    }

    /// Does not count the attempt that has just failed, for a caller that waits out a limit.
    pub fn excuse(&mut self) {
        self.progress.attempts = self.progress.attempts.saturating_sub(1);
    }

    /// Asks whether a try may leave.
    #[inline]
    pub fn begin(&mut self, now: impl Fn() -> Tick) -> Step {
        let read = std::cell::OnceCell::new();
        let now = || *read.get_or_init(&now);
        if let (0, Some(deadline)) = (self.progress.attempts, self.policy().deadline()) {
            self.limit_to(now() + deadline);
        }
        if self.deadline != Tick::NEVER && now() >= self.deadline {
            return self.give_up(Reason::Deadline);
        }
        if let Err(reason) = self.progress.check_resend(self.policy.borrow(), self.work, now) {
            return self.give_up(reason);
        }
        if let Some(until) = self.next_hop.filter(|until| *until > now()) {
            return match until - now() > self.policy().max_retry_after() {
                true => self.give_up(Reason::RetryAfterTooLong),
                false if until >= self.deadline => self.give_up(Reason::Deadline),
                false => Step::WaitUntil(until),
            };
        }
        if self.permit.is_none()
            && let Err(refusal) = self.admit(now)
        {
            match self.refused(refusal, now()) {
                Step::Go => {}
                step => return step,
            }
        }
        self.progress.start(self.work, now);
        Step::Go
    }

    #[inline]
    fn admit(&mut self, now: impl Fn() -> Tick) -> Result<(), Refusal> {
        let Some(upstream) = self.upstream.as_ref().map(Borrow::borrow) else { return Ok(()) };
        let booked = self.booked.take();
        let take = |most: NonZeroU32| Seat::take(upstream, most.get(), self.outer_seat());
        let mut seat = upstream.settings().concurrency.map(take).transpose()?;
        let permit = match self.outer_seat().and_then(|outer| outer.replace_probe(None)) {
            Some(probe) => probe,
            None => upstream.admit(self.work.usage, now, booked)?,
        };
        if permit.is_probe() {
            seat = seat.or_else(|| take(NonZeroU32::MAX).ok());
            seat.iter().for_each(|seat| _ = seat.replace_probe(Some(permit)));
        }
        (self.permit, self.seat) = (Some(permit), seat.map(Arc::new));
        // The seat that was given back may not be the only one that is free.
        if std::mem::take(&mut self.waited_for_slot) && self.outer_seat.is_some() {
            self.wake_next();
        }
        Ok(())
    }

    #[cold]
    fn give_up(&mut self, reason: Reason) -> Step {
        self.leave_line();
        Step::Stop(reason)
    }

    #[cold]
    fn refused(&mut self, refusal: Refusal, now: Tick) -> Step {
        let until = match refusal {
            Refusal::Full(freed) => {
                self.waited_for_slot = true;
                return Step::WaitForSlot(SlotFreed(freed));
            }
            Refusal::Booked(booking) => self.booked.insert(booking).slot,
            // A call that has its attempts yet to spend gets there first.
            Refusal::Held(Hold { by: Guard::Probe, until }) => {
                until + LOOK_AGAIN * self.progress.attempts.min(4)
            }
            Refusal::Held(Hold { by: Guard::Breaker, .. })
                if !self.upstream().is_some_and(|it| it.guards(|it| it.waits_for_breaker(now))) =>
            {
                return Step::Stop(Reason::CircuitOpen);
            }
            Refusal::Held(Hold { by: Guard::Crowd | Guard::Breaker, until }) => {
                return Step::WaitUntil(until.min(now + LOOK_AGAIN).min(self.deadline));
            }
            Refusal::Held(Hold { by: Guard::Pause | Guard::Allowance, until })
                if until - now > self.policy().max_retry_after() =>
            {
                return self.stop_for_guard(Reason::RetryAfterTooLong);
            }
            Refusal::Held(hold) => hold.until,
        };
        if until < self.deadline {
            Step::WaitUntil(until)
        } else {
            self.stop_for_guard(Reason::Deadline)
        }
    }

    /// Guards that nobody asked for never refuse a first try.
    fn stop_for_guard(&mut self, reason: Reason) -> Step {
        self.booked = None;
        let unasked = self.upstream().is_some_and(Upstream::is_implicit);
        if unasked && self.progress.attempts == 0 { Step::Go } else { Step::Stop(reason) }
    }

    /// Reports that the try succeeded.
    #[inline]
    pub fn succeeded(&mut self, now: impl Fn() -> Tick) {
        self.succeeded_with(&Hints::default(), now);
    }

    /// Reports that the try succeeded, with what its answer said about the upstream's limit.
    #[inline]
    pub fn succeeded_with(&mut self, hints: &Hints, now: impl Fn() -> Tick) {
        if let (Some(permit), Some(upstream)) = (self.take_permit(), &self.upstream) {
            upstream.borrow().succeeded(permit, hints, self.paid_retries, now);
        }
        self.seat = None;
    }

    /// Reports that the try was answered with a redirect, which the next [`begin`](Self::begin)
    /// follows to `upstream` without counting another attempt.
    pub fn redirected(&mut self, hints: &Hints, upstream: Option<U>, now: impl Fn() -> Tick) {
        self.next_hop = hints.retry_after.map(|wait| now() + wait);
        self.succeeded_with(hints, now);
        self.upstream = upstream;
        self.paid_retries = 0;
        self.progress.attempts = self.progress.attempts.saturating_sub(1);
    }

    /// What the policy would make of a failure if no wait were in the way. It changes nothing, and
    /// tells whether the caller need be asked for a [wait of its own](Failure::wait).
    pub fn preview(&self, now: Tick, failure: &Failure) -> Verdict {
        let (mut progress, rng) = (self.progress, &mut Rng::with_seed(0));
        let failure = Failure { wait: Some(Duration::ZERO), ..*failure };
        let remaining = self.deadline().map(|deadline| deadline - now);
        progress.judge(self.policy(), self.work, &failure, now, remaining, rng)
    }

    /// Reports that the try failed, and asks what comes next.
    pub fn failed(&mut self, now: Tick, failure: &Failure, rng: &mut Rng) -> Verdict {
        let remaining = self.deadline().map(|deadline| deadline - now);
        let mut verdict =
            self.progress.judge(self.policy.borrow(), self.work, failure, now, remaining, rng);
        self.work = failure.work.unwrap_or(self.work);
        self.relayed = failure.gave_up.is_some();
        if let (Some(permit), Some(upstream)) = (self.take_permit(), &self.upstream) {
            let paid = upstream.borrow().guards(|guards| {
                if guards.is_refusal(
                    permit,
                    verdict.evidence,
                    failure,
                    self.progress.attempts > 1,
                    now,
                ) {
                    verdict.evidence = verdict.evidence.of_refusal();
                }
                guards.report(permit, verdict.evidence, &failure.hints, 0, now);
                clear_retry(guards, &verdict, now)
            });
            match paid {
                Ok(paid) => self.paid_retries = self.paid_retries.saturating_add(paid),
                Err(reason) => verdict.next = Next::Stop(reason),
            }
        }
        self.seat = None;
        verdict
    }
}

/// Asks the guards before the wait, so that a doomed call fails at once. Returns the retries paid.
fn clear_retry(guards: &mut Guards, verdict: &Verdict, now: Tick) -> Result<u32, Reason> {
    match verdict.next {
        Next::Stop(reason) => Err(reason),
        // The breaker and its ramp keep such retries off the upstream, so they cost nothing.
        Next::Retry { .. } if guards.waits_for_breaker(now) => Ok(0),
        Next::Retry { wait } if matches!(guards.circuit(now + wait), Circuit::Open { .. }) => {
            Err(Reason::CircuitOpen)
        }
        Next::Retry { .. } if !verdict.costs_budget() => Ok(0),
        Next::Retry { .. } => guards.spend_retry(now).then_some(1).ok_or(Reason::Budget),
    }
}

impl<P, U: Borrow<Upstream>> Call<P, U> {
    #[inline]
    fn leave_line(&mut self) {
        if std::mem::take(&mut self.waited_for_slot) {
            self.wake_next(); // This call may have been woken in its place.
        }
    }

    #[cold]
    fn wake_next(&self) {
        if let Some(upstream) = &self.upstream {
            Seat::line(upstream.borrow(), self.outer_seat().as_deref()).notify_additional(1);
        }
    }

    /// The try's permit, unless an inner call has taken it.
    #[inline]
    fn take_permit(&mut self) -> Option<Permit> {
        match (self.permit.take(), &self.seat) {
            (Some(permit), Some(seat)) if permit.is_probe() => seat.replace_probe(None),
            (permit, _) => permit,
        }
    }

    #[inline]
    fn outer_seat(&self) -> Option<Arc<Seat>> {
        self.outer_seat.as_ref()?.upgrade()
    }
}

impl<P, U: Borrow<Upstream>> Drop for Call<P, U> {
    #[inline]
    fn drop(&mut self) {
        self.leave_line();
        if let (Some(permit), Some(upstream)) = (self.take_permit(), &self.upstream) {
            upstream.borrow().guards(|guards| guards.abandon(permit));
        }
    }
}
