//! One call from Python, whichever loop makes its tries: what it tells the engine, and what it
//! keeps for the caller.

use std::borrow::Borrow;
use std::time::Duration;

use doggedly::shared::Turn;
use doggedly::{Hedge, clock};
use doggedly_core as engine;
use doggedly_core::{Failure, Hints, Kind, Next, Reason, Sent, Tick, Work};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::context::{self, Entered};
use crate::ending::{Ended, Outcome};
use crate::nesting::{self, Hop};
use crate::observation::Observation;
use crate::options::{Given, ask};
use crate::report::pass_on_warning;
use crate::retrier::Retrier;
use crate::slots::{self, Place, WakeOnDrop};

/// Timers may fire this much before their time.
const EARLY: Duration = Duration::from_millis(2);
/// `time.sleep` refuses more than some centuries.
const LONGEST_SLEEP: f64 = 1e9;

/// Lends the engine a retrier's policy.
pub struct Held(Py<Retrier>);

impl Borrow<engine::Policy> for Held {
    #[inline]
    fn borrow(&self) -> &engine::Policy {
        &self.0.get().policy
    }
}

/// What the loop must do next.
pub enum Step {
    Go,
    Sleep(f64),
    /// Wait for [`Run::on_slot`].
    Slot,
    /// Await the rest of an async hook.
    Await(Py<PyAny>),
    /// Ask for the [`Run::outcome`].
    Stop,
}

/// What only a call that has failed or waited needs.
#[derive(Default)]
pub struct Trouble {
    /// The last try that failed, while it may yet be what the caller gets.
    pub last: Option<Ended>,
    pub stopped: Option<Reason>,
    pub request_id: Option<u64>,
    pub hook: Option<Py<PyAny>>,
    backoff: Option<Duration>,
    place: Option<Place>,
    turn: Turn,
    key: Option<String>,
    /// This is a hedge, of which the caller never hears.
    pub is_copy: bool,
    /// The last try left its body half read.
    pub spent_body: bool,
}

pub struct Run {
    pub retrier: Py<Retrier>,
    pub engine: engine::Call<Held>,
    /// The URL, and what is sent to it, if this is an adapter's request.
    pub request: Option<(Py<PyAny>, Work)>,
    pub trouble: Option<Box<Trouble>>,
    /// When the try began, and when it must be cut, on the real clock.
    pub started: Tick,
    cut: Option<Tick>,
    /// How far the engine's clock is ahead, because a test has skipped waits.
    pub lead: Duration,
    postponed: bool,
    /// A redirect led here from a request that was carried out, and is not safe to repeat.
    pub follows_delivery: bool,
    scope: Option<Entered>,
    _wake: WakeOnDrop,
}

impl Run {
    #[inline]
    pub fn new(
        retrier: &Bound<'_, Retrier>,
        upstream: Option<engine::Upstream>,
        request: Option<(Py<PyAny>, Work)>,
    ) -> PyResult<Self> {
        let mut run = Self {
            retrier: retrier.clone().unbind(),
            lead: upstream.as_ref().map_or(Duration::ZERO, |_| retrier.get().lead().get()),
            engine: engine::Call::new(Held(retrier.clone().unbind()), upstream),
            request,
            trouble: None,
            started: Tick::ZERO,
            cut: None,
            postponed: false,
            follows_delivery: false,
            scope: None,
            _wake: WakeOnDrop,
        };
        if let Some((_, work)) = run.request {
            run.engine.set_work(work);
            if let Some(hop) = Hop::take(retrier.py())? {
                run.engine.within(hop.deadline.map_or(Tick::NEVER, |end| end + run.lead));
                run.follows_delivery = hop.delivered;
            }
        }
        // Other calls have no use for an outer limit until they must wait.
        if run.request.is_some() || retrier.get().has_time_limit() {
            run.obey_outer_limit(retrier.py())?;
        }
        Ok(run)
    }

    fn obey_outer_limit(&mut self, py: Python<'_>) -> PyResult<()> {
        if let Some(limit) = context::outer_limit(py)? {
            self.engine.within(limit + self.lead);
        }
        Ok(())
    }

    /// The time on the engine's clock.
    #[inline]
    pub fn now(&self) -> Tick {
        clock::now() + self.lead
    }

    pub fn trouble(&mut self) -> &mut Trouble {
        self.trouble.get_or_insert_default()
    }

    pub fn has_stopped(&self) -> bool {
        self.trouble.as_ref().is_some_and(|trouble| trouble.stopped.is_some())
    }

    /// The time that the try in flight has left.
    pub fn time_left(&self) -> Option<Duration> {
        self.cut.map(clock::until)
    }

    /// Asks whether a try may leave.
    #[inline]
    pub fn step(&mut self, py: Python<'_>) -> PyResult<Step> {
        if self.trouble.is_some()
            && let Some(step) = self.finish_pending(py)?
        {
            return Ok(step);
        }
        self.started = clock::now();
        let now = self.started + self.lead;
        if !std::mem::take(&mut self.postponed) {
            match self.begin(py, now)? {
                engine::Step::Go => {}
                refusal => return self.refused(py, refusal, now),
            }
        }
        self.cut = self.engine.cut_at(|| now).map(|cut| cut - self.lead);
        if let (Some(cut), None) = (self.cut, &self.request) {
            self.scope = Some(Entered::new(py, cut)?);
        }
        Ok(Step::Go)
    }

    #[inline]
    fn begin(&mut self, py: Python<'_>, now: Tick) -> PyResult<engine::Step> {
        let Some(shared) = self.retrier.get().shared(py)? else {
            return Ok(self.engine.begin(|| now));
        };
        let turn = &mut self.trouble.get_or_insert_default().turn;
        let step = shared.begin(turn, &mut self.engine, now);
        pass_on_warning(py, shared)?;
        Ok(step)
    }

    fn finish_pending(&mut self, py: Python<'_>) -> PyResult<Option<Step>> {
        let trouble = self.trouble();
        if let Some(place) = trouble.place.take() {
            place.leave();
        }
        Ok(match (trouble.hook.take(), trouble.stopped) {
            (Some(hook), _) => Some(Step::Await(hook)),
            (None, Some(_)) => Some(Step::Stop),
            (None, None) => trouble.backoff.take().map(|wait| self.pause(py, wait)).transpose()?,
        })
    }

    #[cold]
    fn refused(&mut self, py: Python<'_>, refusal: engine::Step, now: Tick) -> PyResult<Step> {
        // A try that was refused gives back the slot that it held for a moment.
        slots::wake_waiters();
        self.obey_outer_limit(py)?;
        match refusal {
            engine::Step::WaitUntil(then)
                if self.engine.deadline().is_none_or(|end| then <= end) =>
            {
                return self.pause(py, then - now);
            }
            engine::Step::WaitForSlot(freed) => {
                self.trouble().place = Some(Place(freed));
                return Ok(Step::Slot);
            }
            engine::Step::Stop(reason) => self.give_up(py, reason)?,
            engine::Step::WaitUntil(_) | engine::Step::Go => self.give_up(py, Reason::Deadline)?,
        }
        Ok(self.trouble().hook.take().map_or(Step::Stop, Step::Await))
    }

    fn pause(&mut self, py: Python<'_>, wait: Duration) -> PyResult<Step> {
        let seconds = wait.as_secs_f64();
        if !context::skips_wait(py, seconds)? {
            return Ok(Step::Sleep(seconds.min(LONGEST_SLEEP)));
        }
        self.lead = self.lead.saturating_add(wait);
        self.retrier.get().keep_lead(self.lead);
        Ok(Step::Sleep(0.0))
    }

    /// Has `callback` called when a slot may be free. Returns the seconds to wait for it at most.
    pub fn on_slot(&mut self, callback: Py<PyAny>) -> Option<f64> {
        let place = &mut self.trouble().place;
        if !place.as_mut().is_some_and(|place| place.call_back(callback)) {
            *place = None;
            return Some(0.0);
        }
        self.engine.deadline().map(|end| (end - self.now()).as_secs_f64().min(LONGEST_SLEEP))
    }

    /// Lets the next [`step`](Self::step) take up the try that was begun, in another context.
    pub fn postpone(&mut self) {
        self.scope = None;
        self.postponed = true;
    }

    /// Reports a result. False if `until` refuses it.
    #[inline]
    pub fn returned(&mut self, result: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.scope = None;
        if let Some(until) = self.retrier.get().given(result.py(), Given::Until)
            && !ask("until", until, result)?
        {
            let seen = Observation::of_unmet(result)?;
            self.judge_seen(seen, None, Outcome::Unmet(result.clone().unbind()), result.py())?;
            return Ok(false);
        }
        self.succeeded(&Hints::default());
        Ok(true)
    }

    #[inline]
    pub fn succeeded(&mut self, hints: &Hints) {
        let lead = self.lead;
        self.engine.succeeded_with(hints, || clock::now() + lead);
        (self.scope, self.trouble) = (None, None);
        slots::wake_waiters();
    }

    /// Reports an exception, which must be an `Exception`.
    pub fn failed(&mut self, error: &Bound<'_, PyBaseException>) -> PyResult<()> {
        let py = error.py();
        self.scope = None;
        let retrier = self.retrier.get();
        let read = || {
            Ok((
                Observation::of(error, retrier.policy.idempotency_header())?,
                retrier.wants(error)?,
            ))
        };
        let (seen, wanted): (Observation, _) = read().inspect_err(|fault: &PyErr| {
            if !fault.value(py).is(error) {
                fault.set_context(py, Some(PyErr::from_value(error.clone().into_any())));
            }
        })?;
        self.judge_seen(seen, wanted, Outcome::Raised(error.clone().unbind()), py)
    }

    /// Adds to an observation what this call and those inside it know, and has it judged.
    fn judge_seen(
        &mut self,
        seen: Observation,
        wanted: Option<bool>,
        outcome: Outcome,
        py: Python<'_>,
    ) -> PyResult<()> {
        let (key, inner) = (seen.key.clone(), seen.gave_up);
        let is_request = seen.failure.work.is_some();
        let mut failure = seen.into_failure(self.engine.policy(), self.started, wanted);
        if let (true, Some(work)) = (is_request, &mut failure.work) {
            work.marked = context::marked(py)?;
        }
        if let (Some(key), Some(work)) = (key, &mut failure.work) {
            // A function that makes a new key for each try has no protection from any of them.
            work.keyed = *self.trouble().key.get_or_insert_with(|| key.clone()) == key;
        }
        // An inner policy that ran into this try's own limit has not spent this call.
        if failure.gave_up == Some(Reason::Deadline)
            && self.time_left().is_some_and(|left| left <= EARLY)
        {
            failure.gave_up = None;
        }
        if self.request.is_none() && nesting::holds_unsafe(outcome.object().bind(py), self.started)?
        {
            failure.gave_up = Some(Reason::Unsafe);
        }
        // That an inner policy is spent must not hide the POST that a redirect answered.
        let has_effect = |work: Work| !work.keyed && !work.is_idempotent(self.engine.policy());
        if failure.after_delivery && failure.work.is_some_and(has_effect) {
            failure.gave_up = failure.gave_up.and(Some(Reason::Unsafe));
        }
        let inner_attempts = failure.gave_up.and(inner).map(|(_, attempts, _)| attempts);
        self.judge(py, failure, outcome, inner_attempts)
    }

    /// Asks the engine about a try that failed, and tells the hooks and the log.
    pub fn judge(
        &mut self,
        py: Python<'_>,
        mut failure: Failure,
        outcome: Outcome,
        inner_attempts: Option<u32>,
    ) -> PyResult<()> {
        if self.engine.attempts() == 1 {
            self.obey_outer_limit(py)?;
        }
        if self.trouble().is_copy {
            failure = Hedge::lost(failure);
        }
        let mut work = failure.work.unwrap_or_default();
        if let Some((_, own)) = self.request {
            work = Work { replayable: own.replayable || failure.sent == Sent::No, ..own };
            work.marked = context::marked(py)?;
            failure.after_delivery = false;
        }
        self.trouble().spent_body = !work.replayable;
        let real = clock::now();
        let was_cut = self.cut.filter(|cut| *cut - real <= EARLY);
        let now = was_cut.map_or(real, |cut| cut.max(real)) + self.lead;
        let verdict =
            context::with_rng(py, |rng| self.engine.failed(now, &failure.with_work(work), rng));
        slots::wake_waiters();
        self.retrier.get().shared(py)?.inspect(|shared| shared.publish());

        let ended = Ended {
            outcome,
            kind: verdict.kind,
            status: failure.http_status(),
            elapsed: real - self.started,
            inner_attempts,
        };
        let timed_out =
            was_cut.is_some() && matches!(ended.kind, Kind::ReadTimeout | Kind::ConnectTimeout);
        let last = &mut self.trouble().last;
        // What went wrong before says more than that the deadline cut the last try.
        if !(timed_out && last.is_some() && verdict.next == Next::Stop(Reason::Deadline)) {
            *last = Some(ended);
        }
        match verdict.next {
            Next::Stop(reason) => self.give_up(py, reason),
            Next::Retry { wait } => {
                self.trouble().backoff = Some(wait);
                self.announce_retry(py, wait)?;
                let may_be_refused = self.engine.upstream().is_some()
                    || self.engine.deadline().is_some()
                    || work.keyed;
                let last = &mut self.trouble().last;
                match last {
                    Some(ended) if may_be_refused => ended.outcome.release_locals(py),
                    _ => *last = None,
                }
                Ok(())
            }
        }
    }

    /// The call for a second copy of the try in flight, if one can be afforded.
    pub fn hedged(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        let pay =
            |hedge: &Hedge| hedge.pay(self.engine.policy(), self.engine.upstream(), self.now());
        if !self.retrier.get().hedge.as_deref().is_some_and(pay) {
            return Ok(None);
        }
        let mut copy = Retrier::start_run(self.retrier.bind(py))?;
        copy.trouble().is_copy = true;
        Ok(Some(copy))
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        // Once for the field and once for the engine's handle.
        visit.call(&self.retrier)?;
        visit.call(&self.retrier)?;
        let Some(trouble) = &self.trouble else {
            return Ok(());
        };
        visit.call(&trouble.hook)?;
        visit.call(trouble.last.as_ref().map(|ended| ended.outcome.object()))
    }
}
