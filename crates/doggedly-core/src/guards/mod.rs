//! The guards of one upstream as a plain state machine: budget, breaker and pacer.
//!
//! [`Upstream`](crate::Upstream) shares one between threads, and a job scheduler keeps one for
//! each host. The order for a try is [`Guards::admit`], then exactly one of [`Guards::report`]
//! and [`Guards::abandon`] with the permit.

mod announced;
mod breaker;
mod budget;
mod pacer;
mod quota;
mod ramp;
mod spacing;
mod usage;

use std::time::Duration;

use announced::{Announced, Response};
use breaker::Breaker;
pub use breaker::{BreakerSettings, Circuit};
use budget::Budget;
pub use pacer::Learned;
use pacer::{Pacer, Receipt, Sort};
use quota::Quota;
use ramp::Ramp;
pub(crate) use spacing::{LATENESS, Spacing};
pub use usage::Usage;

use crate::{Cause, Failure, Hints, Kind, Rate, Sent, Tick};

/// The longest that one answer can pause everyone, so that a garbled `Retry-After` does not shut
/// them out for good.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

/// What the end of a try says about the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// It works.
    Healthy,
    /// It is failing or out of reach.
    Sick,
    /// It wants fewer requests.
    Throttled,
    /// Nothing: the fault was the request's, or someone else's.
    None,
}

impl Evidence {
    /// What is left of it if a limit explains the failure.
    #[must_use]
    pub fn of_refusal(self) -> Self {
        if self == Self::Sick { Self::None } else { self }
    }
}

/// Leave for one try, tied to the state of the guards that gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permit {
    serial: u64,
    /// `None` if a calm upstream let it through without counting it or looking at the clock.
    sent: Option<Tick>,
    probe: bool,
    usage: Usage,
    receipt: Receipt,
}

impl Permit {
    #[inline]
    pub(crate) fn uncounted(serial: u64, usage: Usage) -> Self {
        Self { serial, sent: None, probe: false, usage, receipt: Receipt::default() }
    }

    #[inline]
    pub(crate) fn is_counted(&self) -> bool {
        self.sent.is_some()
    }

    /// Its place in the order of sending.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// Whether this try tests an upstream whose breaker is open.
    pub fn is_probe(&self) -> bool {
        self.probe
    }
}

/// Why a try may not leave yet, and when to ask again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold {
    /// The guard that holds it.
    pub by: Guard,
    /// When it would let the try go, unless an answer changes things sooner.
    pub until: Tick,
}

/// The guards that can hold a try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The breaker is open.
    Breaker,
    /// A `Retry-After` paused everyone.
    Pause,
    /// The announced allowance is used up.
    Allowance,
    /// Enough is in flight for now: the upstream is new, has just recovered, or has announced
    /// little room. Any answer may change that.
    Crowd,
    /// It is too soon after the last send.
    Pace,
    /// A limit is refusing everything, and single requests ask whether it still does.
    Probe,
}

/// The budget, breaker and pacer of one upstream.
#[derive(Debug)]
pub struct Guards {
    budget: Budget,
    breaker: Option<Breaker>,
    /// There is a breaker only while it has been opened by hand.
    makeshift_breaker: bool,
    pacer: Pacer,
    is_for_jobs: bool,
    /// No breaker stops calls at once.
    calls_wait: bool,
    ramp: Option<Ramp>,
    announced: Announced,
    spacing: Spacing,
    fixed_interval: Duration,
    quotas: Vec<Quota>,
    paused_until: Tick,
    /// The serial of the last permit given out.
    latest: u64,
    in_flight: u32,
}

impl Guards {
    /// Guards for calls, which fail when a guard refuses them.
    pub(crate) fn for_calls(rate: Option<Rate>, breaker: Option<BreakerSettings>) -> Self {
        Self {
            budget: Budget::new(100, 200),
            breaker: breaker.map(Breaker::new),
            makeshift_breaker: breaker.is_none(),
            pacer: Pacer::new(breaker.is_none()),
            is_for_jobs: false,
            calls_wait: breaker.is_none_or(|breaker| !breaker.wait_for.is_zero()),
            ramp: None,
            announced: Announced::default(),
            spacing: Spacing::default(),
            fixed_interval: rate.map_or(Duration::ZERO, Rate::interval),
            quotas: Vec::new(),
            paused_until: Tick::ZERO,
            latest: 0,
            in_flight: 0,
        }
    }

    /// Guards for the calls to an origin, which nobody asked for.
    pub(crate) fn for_origin() -> Self {
        Self { ramp: Some(Ramp::first_calls()), ..Self::for_calls(None, None) }
    }

    /// Guards for jobs. These are parked rather than failed, so a mistaken opening costs little
    /// and probes can be frequent; and what a long batch has earned is kept for its tail.
    pub fn for_jobs(rate: Option<Rate>) -> Self {
        let probing = BreakerSettings {
            open_for: Duration::from_millis(100),
            max_open_for: Duration::from_millis(1500),
            ..BreakerSettings::default()
        };
        Self {
            budget: Budget::new(100, 1_000_000),
            ramp: Some(Ramp::first_contact()),
            is_for_jobs: true,
            ..Self::for_calls(rate, Some(probing))
        }
    }

    /// Also keeps to this many requests in any stretch of that length, however they are spaced.
    pub fn add_quota(&mut self, rate: Rate) {
        self.quotas.push(Quota::new(rate));
    }

    /// What keeps such a request from leaving now, if anything.
    pub fn hold(&mut self, usage: Usage, now: Tick) -> Option<Hold> {
        self.hold_before_pacing(usage, now).or_else(|| {
            let until = self.spacing.next().max(self.pacer.next_slot(usage));
            (until > now).then_some(Hold { by: Guard::Pace, until })
        })
    }

    /// What keeps every request from leaving now, of the breaker and a pause.
    pub fn hold_for_all(&mut self, now: Tick) -> Option<Hold> {
        self.ramp.take_if(|ramp| ramp.is_over(now));
        match self.circuit(now) {
            Circuit::Open { until } => Some(Hold { by: Guard::Breaker, until }),
            _ => Some(Hold { by: Guard::Pause, until: self.paused_until })
                .filter(|hold| hold.until > now),
        }
    }

    /// Admits a request that leaves now.
    pub fn admit(&mut self, usage: Usage, now: Tick) -> Result<Permit, Hold> {
        if let Some(hold) = self.hold_before_pacing(usage, now) {
            return Err(hold);
        }
        let too_soon = |until| Hold { by: Guard::Pace, until };
        self.take_slot(usage, now, Duration::ZERO).map_err(too_soon)?;
        Ok(self.issue(usage, now))
    }

    pub(crate) fn hold_before_pacing(&mut self, usage: Usage, now: Tick) -> Option<Hold> {
        if let Some(hold) = self.hold_for_all(now) {
            return Some(hold);
        }
        [
            self.pacer.hold(usage, now).map_or((Guard::Pace, now), |hold| (hold.by, hold.until)),
            (Guard::Pace, self.quotas.iter().map(Quota::ready_at).max().unwrap_or(now)),
            (
                if self.in_flight == 0 { Guard::Allowance } else { Guard::Crowd },
                self.announced.ready_at(usage, now),
            ),
            (
                Guard::Crowd,
                self.ramp.as_mut().map_or(now, |ramp| ramp.ready_at(self.in_flight, now)),
            ),
        ]
        .into_iter()
        .find(|(_, until)| *until > now)
        .map(|(by, until)| Hold { by, until })
    }

    /// Takes the next slot if it comes within `horizon`, and otherwise says when it is.
    pub(crate) fn take_slot(
        &mut self,
        usage: Usage,
        now: Tick,
        horizon: Duration,
    ) -> Result<Tick, Tick> {
        let learned = self.pacer.next_slot(usage).max(now);
        let horizon = horizon.checked_sub(learned - now).ok_or(learned)?;
        let slot = match self.fixed_interval {
            Duration::ZERO if self.spacing.next() <= learned => learned,
            interval => self.spacing.take(learned, interval, horizon)?.max(learned),
        };
        self.pacer.take_slot(usage, slot);
        Ok(slot)
    }

    /// Slots that were taken before this number last changed are void.
    pub(crate) fn slowdowns(&self) -> u32 {
        self.pacer.slowdowns
    }

    pub(crate) fn issue(&mut self, usage: Usage, now: Tick) -> Permit {
        let probe = self.circuit(now) == Circuit::HalfOpen;
        if let Some(breaker) = self.breaker.as_mut().filter(|_| probe) {
            breaker.send_probe(now);
        }
        self.latest += 1;
        self.in_flight += 1;
        self.announced.sent(usage);
        self.quotas.iter_mut().for_each(|quota| quota.sent(now));
        let receipt = self.pacer.sent(usage, now);
        if !self.is_for_jobs {
            self.pacer.reserve(receipt);
        }
        Permit { serial: self.latest, sent: Some(now), probe, usage, receipt }
    }

    /// Whether a limit explains a failure, which then says nothing against the request or the
    /// upstream's health. Ask once, before the [`report`](Self::report).
    pub fn is_refusal(
        &mut self,
        permit: Permit,
        evidence: Evidence,
        failure: &Failure,
        is_retry: bool,
        now: Tick,
    ) -> bool {
        // Whoever gives calls a breaker wants them to fail fast, and not to wait for a slower pace.
        // A plain function's call waits only for whoever has asked it to wait for the breaker.
        let is_request = permit.usage != Usage::default()
            || (failure.http_status().is_some() && !self.makeshift_breaker);
        let is_patient_request = self.calls_wait && is_request;
        // A model's API says when it refuses, and fails like this by chance often enough to mislead.
        let is_models_own = self.announced.counts_tokens()
            && matches!(
                failure.cause,
                Cause::Status(500)
                    | Cause::Unmet
                    | Cause::Kind(Kind::Malformed | Kind::Empty | Kind::Other)
            );
        let may_be_refusal = (self.is_for_jobs || is_patient_request)
            && !is_models_own
            && failure.sent != Sent::No
            && !failure.unprocessed;
        match evidence {
            // A limit lets something through.
            Evidence::Throttled => self.pacer.has_succeeded(),
            Evidence::Sick if may_be_refusal => {
                let pause = failure.hints.retry_after.unwrap_or_default().min(LONGEST_PAUSE);
                self.pacer.failed(permit, Sort::Other(failure.cause), is_retry, pause, now)
                    && !permit.probe
            }
            _ => false,
        }
    }

    /// Takes a permit back with what its try showed. `refund` is how many retries were paid for
    /// on the way to a success.
    pub fn report(
        &mut self,
        permit: Permit,
        evidence: Evidence,
        hints: &Hints,
        refund: u32,
        now: Tick,
    ) {
        let latency = permit.sent.filter(|_| evidence == Evidence::Healthy).map(|sent| now - sent);
        self.take_back(permit, latency, refund > 0);
        let (serial, latest, is_refusal) =
            (permit.serial, self.latest, evidence == Evidence::Throttled);
        let (usage, follows_success) = (permit.usage, self.pacer.has_succeeded());
        let response = Response { usage, hints, is_refusal, follows_success, serial, latest };
        let explained = self.announced.record(&response, now);
        if is_refusal {
            self.throttled(permit, hints, explained, now);
        }
        if evidence == Evidence::Healthy {
            self.budget.earn(refund);
            self.ramp.iter_mut().for_each(Ramp::succeeded);
        }
        let Some(breaker) = &mut self.breaker else { return };
        match evidence {
            Evidence::Healthy if breaker.succeeded(permit.serial, self.latest) => {
                self.ramp = Some(Ramp::recovery())
            }
            Evidence::Healthy => {}
            Evidence::Sick => breaker.failed(permit.serial, self.latest, now),
            Evidence::Throttled | Evidence::None => breaker.abstained(permit.serial),
        }
    }

    /// Takes back the permit of a try that was cancelled, or that never reached the upstream.
    pub fn abandon(&mut self, permit: Permit) {
        self.take_back(permit, None, false);
        if let Some(breaker) = &mut self.breaker {
            breaker.abstained(permit.serial);
        }
    }

    fn take_back(&mut self, permit: Permit, latency: Option<Duration>, was_retry: bool) {
        if permit.is_counted() {
            self.in_flight = self.in_flight.saturating_sub(1);
            self.announced.ended(permit.usage);
            self.pacer.ended(permit.receipt, latency, was_retry);
        }
    }

    fn throttled(&mut self, permit: Permit, hints: &Hints, explained: bool, now: Tick) {
        let pause = hints.retry_after.unwrap_or_default().min(LONGEST_PAUSE);
        // A bucket that is used up holds only its own requests.
        if !(pause.is_zero() || (explained && hints.bucket.is_some())) {
            self.pacer.pause(permit.usage, pause, now);
        }
        // An upstream that says its allowance is spent has told all there is to learn.
        if !explained {
            self.pacer.failed(permit, Sort::Throttled, false, pause, now);
        }
    }

    /// Pays for one retry from the budget, if it can.
    pub fn spend_retry(&mut self, now: Tick) -> bool {
        self.budget.spend(now)
    }

    /// When the budget can next pay for a retry: `now`, or soon after.
    pub fn retry_affordable_at(&mut self, now: Tick) -> Tick {
        self.budget.ready_at(now)
    }

    /// The state of the breaker.
    pub fn circuit(&self, now: Tick) -> Circuit {
        self.breaker.as_ref().map_or(Circuit::Closed, |breaker| breaker.circuit(now))
    }

    /// Opens the breaker as too many failures would.
    pub fn trip(&mut self, now: Tick) {
        self.breaker.iter_mut().for_each(|breaker| breaker.trip(self.latest, now));
    }

    /// Keeps an open breaker from probing before then.
    pub fn postpone_probe(&mut self, until: Tick) {
        self.breaker.iter_mut().for_each(|breaker| breaker.postpone_probe(until));
    }

    /// Whether the breaker has opened so lately that calls wait for it to close.
    pub(crate) fn waits_for_breaker(&self, now: Tick) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| now < breaker.waited_for_until)
    }

    /// The least that a request would wait behind so many others. A learned rate may yet be found
    /// to be higher, so it counts double.
    pub fn least_wait(&mut self, usage: Usage, ahead: usize, now: Tick) -> Duration {
        let learned = self.learned_rate().map_or(0.0, |rate| 0.5 / rate);
        let interval = self.fixed_interval.as_secs_f64().max(learned);
        let held = self
            .hold(usage, now)
            .filter(|hold| matches!(hold.by, Guard::Pause | Guard::Allowance | Guard::Pace));
        let line = Duration::try_from_secs_f64(interval * ahead as f64).unwrap_or(Duration::MAX);
        line.saturating_add(held.map_or(now, |hold| hold.until) - now)
    }

    /// How many probes have failed since the breaker opened.
    pub fn failed_probes(&self) -> u32 {
        self.breaker.as_ref().map_or(0, Breaker::failed_probes)
    }

    /// Opens the breaker until its first probe at `until`.
    pub fn open_until(&mut self, until: Tick) {
        self.breaker
            .get_or_insert_with(|| Breaker::new(BreakerSettings::default()))
            .set(Some(until), self.latest);
    }

    /// Closes the breaker and forgets past failures.
    pub fn close(&mut self) {
        self.breaker.take_if(|_| self.makeshift_breaker);
        if let Some(breaker) = &mut self.breaker {
            breaker.set(None, self.latest);
        }
    }

    /// Holds every try until then. A pause is never shortened.
    pub fn pause_until(&mut self, until: Tick) {
        self.paused_until = self.paused_until.max(until);
    }

    /// Keeps the next try from leaving sooner than this, for a rate that is kept elsewhere.
    pub fn space_until(&mut self, next: Tick) {
        self.spacing.restart_at(self.spacing.next().max(next));
    }

    /// The end of the last pause of the whole upstream.
    pub fn paused_until(&self) -> Tick {
        self.paused_until.max(self.pacer.paused_until())
    }

    /// Replaces the fixed rate.
    pub fn set_rate(&mut self, rate: Option<Rate>) {
        self.fixed_interval = rate.map_or(Duration::ZERO, Rate::interval);
    }

    /// The requests a second that the upstream was found to allow, if it has throttled.
    pub fn learned_rate(&self) -> Option<f64> {
        self.pacer.rate()
    }

    /// Every limit that has been learned.
    pub fn learned(&self) -> impl Iterator<Item = Learned> {
        self.pacer.learned()
    }

    /// Starts from a rate that an earlier run or another worker learned.
    pub fn adopt_rate(&mut self, per_second: f64) {
        self.pacer.adopt(per_second);
    }

    /// Whether a limit is refusing everything, so that the next request is likely to be refused too.
    pub fn is_shut_out(&self) -> bool {
        self.pacer.is_shut_out()
    }

    /// If a try needs nothing but the fixed rate, and its success would change nothing, the serial
    /// that all such tries may share.
    pub(crate) fn calm_serial(&mut self, now: Tick) -> Option<u64> {
        let calm = self.budget.is_full()
            && self.breaker.as_ref().is_none_or(Breaker::is_calm)
            && self.pacer.is_calm(now)
            && self.ramp.is_none()
            && self.quotas.is_empty()
            && self.announced.is_empty()
            && self.paused_until <= now;
        if calm {
            self.latest += 1;
            self.pacer.stop_recording();
        }
        calm.then_some(self.latest)
    }

    pub(crate) fn spacing(&self) -> Spacing {
        self.spacing.clone()
    }

    pub(crate) fn fixed_interval(&self) -> Duration {
        self.fixed_interval
    }

    /// The tries in flight belong to threads that a forked child does not have.
    pub(crate) fn forget_in_flight(&mut self) {
        self.in_flight = 0;
        self.announced.forget_in_flight();
        self.pacer.forget_in_flight();
    }
}
