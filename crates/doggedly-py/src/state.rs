//! One call from Python, whichever loop makes its attempts: what it tells the engine, and what it
//! keeps for the caller.

mod events;

use std::borrow::Borrow;
use std::time::Duration;

use doggedly::shared::Turn;
use doggedly::{Hedge, clock};
use doggedly_core as engine;
use doggedly_core::{Failure, Hints, Kind, Left, Next, Reason, Tick, format_duration};
use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use crate::call_scopes::Scopes;
use crate::ending::{Ended, Outcome, SPENT_BODY, summary};
use crate::interpreter::{invoke_with, sleep};
use crate::observation::Observation;
use crate::options::{Given, Options, ask};
use crate::report::pass_on_warning;
use crate::scope::Scope;
use crate::slots::{self, SlotWaiter, WakeOnDrop};
use crate::surroundings::Tally;
use crate::{context, package};

/// Timers may fire this much before their time.
const EARLY: Duration = Duration::from_millis(2);
/// `time.sleep` refuses more than some centuries.
const LONGEST_SLEEP: f64 = 1e9;

/// Lends the engine the policy of some options.
pub struct PolicyOf(pub Py<Options>);

impl Borrow<engine::Policy> for PolicyOf {
    #[inline]
    fn borrow(&self) -> &engine::Policy {
        &self.0.get().policy
    }
}

/// What the loop must do next.
pub enum Step {
    Go,
    Sleep(f64),
    /// Wait for [`CallState::on_slot`].
    Slot,
    /// Await the rest of an async hook.
    Await(Py<PyAny>),
    /// Ask for the [`CallState::outcome`].
    Stop,
}

/// What is being attempted.
enum Subject {
    /// A function with its arguments, or a block.
    Code(Option<(Py<PyTuple>, Py<PyDict>)>),
    /// An adapter's request to this URL.
    Request(Py<PyAny>),
    /// A hedge's second copy, of which the caller never hears.
    Copy,
}

/// What only a call that has failed or waited needs.
#[derive(Default)]
struct History {
    /// The last attempt that failed, while it may yet be what the caller gets.
    last: Option<Ended>,
    /// The attempts of an inner policy that gave up on it.
    inner_attempts: Option<u32>,
    /// It left its body half read.
    spent_body: bool,
    stopped: Option<Reason>,
    request_id: Option<u64>,
    hook: Option<Py<PyAny>>,
    backoff: Option<Duration>,
    /// The part of that which the upstream has asked for, and the attempt around it that was told.
    asked: Option<(Duration, engine::Scope)>,
    /// All its waits so far.
    waited: Duration,
    /// An attempt has its permit, and leaves once `on_attempt` has been awaited.
    is_admitted: bool,
    waiter: Option<SlotWaiter>,
    turn: Turn,
}

pub struct CallState {
    pub options: Py<Options>,
    pub engine: engine::Call<PolicyOf>,
    subject: Subject,
    scopes: Scopes,
    history: Option<Box<History>>,
    /// When the call began, on the engine's clock; zero until then.
    pub began: Tick,
    /// When the attempt began, and when it must be cut, on the real clock.
    pub started: Tick,
    cut: Option<Tick>,
    /// How far the engine's clock is ahead, because a test has skipped waits.
    pub offset: Duration,
    knows_outer_limit: bool,
    postponed: bool,
    _wake: WakeOnDrop,
}

impl CallState {
    #[inline]
    fn new(
        options: &Bound<'_, Options>,
        upstream: Option<engine::Upstream>,
        subject: Subject,
        scopes: Scopes,
    ) -> Self {
        Self {
            options: options.clone().unbind(),
            offset: upstream
                .as_ref()
                .map_or(Duration::ZERO, |_| options.get().clock_offset().get()),
            engine: engine::Call::new(PolicyOf(options.clone().unbind()), upstream),
            subject,
            scopes,
            history: None,
            began: Tick::ZERO,
            started: Tick::ZERO,
            cut: None,
            knows_outer_limit: false,
            postponed: false,
            _wake: WakeOnDrop,
        }
    }

    /// The call of a function or a block. `in_wrapper` says that it runs under a wrapper's frame.
    #[inline]
    pub fn for_function(
        options: &Bound<'_, Options>,
        arguments: Option<(Py<PyTuple>, Py<PyDict>)>,
        in_wrapper: bool,
    ) -> Self {
        let upstream = options.get().upstream.as_ref().map(|given| given.get().guards().clone());
        Self::new(options, upstream, Subject::Code(arguments), Scopes::new(in_wrapper))
    }

    /// The call of an adapter's request, in the attempt `outer`.
    pub fn for_request(
        options: &Bound<'_, Options>,
        upstream: engine::Upstream,
        url: Py<PyAny>,
        outer: Option<Bound<'_, Scope>>,
    ) -> Self {
        Self::new(options, Some(upstream), Subject::Request(url), Scopes::inside(outer))
    }

    /// For a plain call whose first attempt was made without asking.
    pub fn begun_at(mut self, started: Tick) -> Self {
        self.engine.begin(|| started);
        (self.began, self.started) = (started, started);
        self
    }

    /// Takes over a first attempt that has left. Until it is reported, [`step`](Self::step) says go.
    pub fn resume(&mut self, started: Tick) {
        (self.began, self.started, self.postponed) = (started + self.offset, started, true);
    }

    fn obey_outer_limit(&mut self, py: Python<'_>) -> PyResult<()> {
        if !std::mem::replace(&mut self.knows_outer_limit, true)
            && let Some(limit) = self.scopes.outer(py)?.and_then(|it| it.get().engine.cut_at())
        {
            self.engine.within(limit + self.offset);
        }
        Ok(())
    }

    /// The time on the engine's clock.
    #[inline]
    pub fn now(&self) -> Tick {
        clock::now() + self.offset
    }

    fn history(&mut self) -> &mut History {
        self.history.get_or_insert_default()
    }

    pub fn has_stopped(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.stopped.is_some())
    }

    /// Whether an async hook is yet to be awaited.
    pub fn has_hook_to_await(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.hook.is_some())
    }

    /// The time that the attempt in flight has left.
    pub fn time_left(&self) -> Option<Duration> {
        self.cut.map(clock::until)
    }

    /// Blocks until an attempt may leave. False if the call has stopped instead.
    #[inline]
    pub fn wait(&mut self, py: Python<'_>) -> PyResult<bool> {
        loop {
            match self.step(py)? {
                Step::Go => return Ok(true),
                Step::Stop => return Ok(false),
                Step::Sleep(seconds) => sleep(py, seconds)?,
                Step::Slot => {
                    let (wake, block) = package::get().slot_signal.call(py, ())?.extract()?;
                    invoke_with(&block, (true, self.on_slot(wake).unwrap_or(-1.0)))?;
                }
                Step::Await(_) => {
                    return Err(PyTypeError::new_err(
                        "a hook is async, which only asynchronous work can await",
                    ));
                }
            }
        }
    }

    /// Asks whether an attempt may leave.
    #[inline]
    pub fn step(&mut self, py: Python<'_>) -> PyResult<Step> {
        if self.history.is_some()
            && let Some(step) = self.finish_pending(py)?
        {
            return Ok(step);
        }
        if std::mem::take(&mut self.postponed) {
            return self.scopes.enter(py).map(|()| Step::Go);
        }
        let is_request = matches!(self.subject, Subject::Request(_));
        // Other calls have no use for an outer limit until they must wait.
        if is_request || self.options.get().has_time_limit() {
            self.obey_outer_limit(py)?;
        }
        if self.engine.may_borrow_slot() && !matches!(self.subject, Subject::Copy) {
            self.engine.borrow_slot(self.scopes.outer(py)?.map(|outer| &*outer.get().engine));
        }
        self.started = clock::now();
        let now = self.started + self.offset;
        if self.began == Tick::ZERO {
            self.began = now;
            self.count(Tally::note_call);
        }
        match self.begin(py, now)? {
            engine::Step::Go => {}
            refusal => return self.refused(py, refusal, now),
        }
        if self.options.get().is_observed() {
            self.announce_attempt(py)?;
            self.history().is_admitted = true;
            return self.step_after_hook(py);
        }
        self.go(py)
    }

    #[cold]
    fn step_after_hook(&mut self, py: Python<'_>) -> PyResult<Step> {
        if let Some(hook) = self.history().hook.take() {
            return Ok(Step::Await(hook));
        }
        self.history().is_admitted = false;
        self.started = clock::now();
        self.go(py)
    }

    /// Starts an attempt that has its permit.
    #[inline]
    fn go(&mut self, py: Python<'_>) -> PyResult<Step> {
        if self.scopes.is_forbidden() {
            return self.stop(py, Reason::Unsafe);
        }
        if let Some((asked, outer)) = self.history.as_mut().and_then(|it| it.asked.take()) {
            outer.end_wait(asked);
        }
        let now = self.started + self.offset;
        self.cut = self.engine.cut_at(|| now).map(|cut| cut - self.offset);
        if let Subject::Code(_) = self.subject {
            let options = self.options.get();
            let has_slot = self.engine.has_slot();
            self.scopes.begin(py, &options.policy, self.cut, has_slot || options.needs_scope())?;
            if let Some(attempt) = self.scopes.attempt().filter(|_| has_slot) {
                self.engine.lend_slot(&attempt.get().engine);
            }
        } else {
            self.scopes.begin_part(py, matches!(self.subject, Subject::Request(_)))?;
        }
        Ok(Step::Go)
    }

    #[inline]
    fn begin(&mut self, py: Python<'_>, now: Tick) -> PyResult<engine::Step> {
        let Some(shared) = self.options.get().shared(py)? else {
            return Ok(self.engine.begin(|| now));
        };
        let turn = &mut self.history.get_or_insert_default().turn;
        let step = shared.begin(turn, &mut self.engine, now);
        pass_on_warning(py, shared)?;
        Ok(step)
    }

    fn finish_pending(&mut self, py: Python<'_>) -> PyResult<Option<Step>> {
        let history = self.history();
        if history.is_admitted {
            return self.step_after_hook(py).map(Some);
        }
        if let Some(waiter) = history.waiter.take() {
            waiter.leave();
        }
        match (history.hook.take(), history.stopped) {
            (Some(hook), _) => Ok(Some(Step::Await(hook))),
            (None, Some(_)) => Ok(Some(Step::Stop)),
            (None, None) if self.scopes.is_forbidden() => self.stop(py, Reason::Unsafe).map(Some),
            (None, None) => self.history().backoff.take().map(|it| self.pause(py, it)).transpose(),
        }
    }

    #[cold]
    fn refused(&mut self, py: Python<'_>, refusal: engine::Step, now: Tick) -> PyResult<Step> {
        // An attempt that was refused gives back the slot that it held for a moment.
        slots::wake_waiters();
        self.obey_outer_limit(py)?;
        match refusal {
            engine::Step::WaitUntil(then)
                if self.engine.deadline().is_none_or(|end| then <= end) =>
            {
                self.pause(py, then - now)
            }
            engine::Step::WaitForSlot(freed) => {
                self.history().waiter = Some(SlotWaiter(freed));
                Ok(Step::Slot)
            }
            engine::Step::Stop(reason) => self.stop(py, reason),
            engine::Step::WaitUntil(_) | engine::Step::Go => self.stop(py, Reason::Deadline),
        }
    }

    /// Gives up in place of an attempt.
    #[cold]
    fn stop(&mut self, py: Python<'_>, reason: Reason) -> PyResult<Step> {
        self.give_up(py, reason)?;
        Ok(self.history().hook.take().map_or(Step::Stop, Step::Await))
    }

    fn pause(&mut self, py: Python<'_>, wait: Duration) -> PyResult<Step> {
        let seconds = wait.as_secs_f64();
        self.history().waited = self.history().waited.saturating_add(wait);
        self.count(|tally| tally.note_wait(wait));
        if !context::skips_wait(py, seconds)? {
            return Ok(Step::Sleep(seconds.min(LONGEST_SLEEP)));
        }
        self.offset = self.offset.saturating_add(wait);
        self.options.get().keep_offset(self.offset);
        Ok(Step::Sleep(0.0))
    }

    /// Has `callback` called when a slot may be free. Returns the seconds to wait for it at most.
    pub fn on_slot(&mut self, callback: Py<PyAny>) -> Option<f64> {
        let waiter = &mut self.history().waiter;
        if !waiter.as_mut().is_some_and(|waiter| waiter.call_back(callback)) {
            *waiter = None;
            return Some(0.0);
        }
        self.engine.deadline().map(|end| (end - self.now()).as_secs_f64().min(LONGEST_SLEEP))
    }

    /// Lets the next [`step`](Self::step) take up the attempt that was begun, in another context.
    pub fn postpone(&mut self, py: Python<'_>) -> PyResult<()> {
        self.postponed = true;
        self.scopes.detach(py)
    }

    /// Whether a result meets `until`.
    #[inline]
    pub fn accepts(&self, result: &Bound<'_, PyAny>) -> PyResult<bool> {
        let until = self.options.get().given(result.py(), Given::Until);
        until.map_or(Ok(true), |until| ask("until", until, result))
    }

    /// Reports a result, and whether it meets `until`. Gives back whether the call has succeeded.
    #[inline]
    pub fn returned(&mut self, result: &Bound<'_, PyAny>, is_accepted: bool) -> PyResult<bool> {
        let (py, held) = (result.py(), || result.clone().unbind());
        let attempt = self.scopes.returned(py)?;
        match (attempt.and_then(|attempt| attempt.unheeded(0)), is_accepted) {
            (None, true) => {
                let upstream = self.options.get().upstream.as_ref();
                let limits = upstream.map(|it| it.get().limits.after(attempt, clock::now));
                return self.succeeded(result, None, &limits.unwrap_or_default()).map(|()| true);
            }
            (Some(refusal), true) => self.went_past(py, refusal, Outcome::Unheeding(held()))?,
            (refusal, false) => {
                let unmet = self.read(Observation::of_unmet(result)?);
                self.judge(py, refusal.unwrap_or(unmet), Outcome::Unmet(held()))?;
            }
        }
        Ok(false)
    }

    /// The refusal that fails the block in flight although it ends well, if there is one.
    #[inline]
    pub fn hidden_refusal(&self) -> Option<Failure> {
        self.scopes.attempt()?.get().used()?.hidden_refusal()
    }

    /// Reports a response that the attempt went past.
    pub fn went_past(&mut self, py: Python<'_>, refusal: Failure, left: Outcome) -> PyResult<()> {
        self.history().inner_attempts = None;
        self.judge(py, refusal, left)
    }

    /// Reports a success. An async `on_success` is left for [`take_hook`](Self::take_hook).
    #[inline]
    pub fn succeeded(
        &mut self,
        result: &Bound<'_, PyAny>,
        status: Option<u16>,
        hints: &Hints,
    ) -> PyResult<()> {
        let offset = self.offset;
        self.engine.succeeded_with(hints, || clock::now() + offset);
        slots::wake_waiters();
        if self.options.get().given(result.py(), Given::OnSuccess).is_some() {
            return self.announce_success(result, status);
        }
        self.scopes.close();
        self.history = None;
        Ok(())
    }

    /// What remains to be awaited of an async hook.
    #[inline]
    pub fn take_hook(&mut self) -> Option<Py<PyAny>> {
        self.history.as_mut()?.hook.take()
    }

    /// Reports an exception, which must be an `Exception`.
    pub fn failed(&mut self, error: &Bound<'_, PyBaseException>) -> PyResult<()> {
        let failure = self.observe(error)?;
        self.judge(error.py(), failure, Outcome::Raised(error.clone().unbind()))
    }

    /// What an exception means, by the classifier and by `on`.
    pub fn observe(&mut self, error: &Bound<'_, PyBaseException>) -> PyResult<Failure> {
        let py = error.py();
        let read = || Ok((Observation::of(error)?, self.options.get().wants(error)?));
        let (seen, wanted) = read().inspect_err(|fault: &PyErr| {
            if !fault.value(py).is(error) {
                fault.set_context(py, Some(PyErr::from_value(error.clone().into_any())));
            }
        })?;
        let mut failure = self.read(seen);
        failure.wanted = wanted;
        Ok(failure)
    }

    fn read(&mut self, seen: Observation) -> Failure {
        let (failure, inner_attempts) = seen.since(self.started);
        self.history().inner_attempts = inner_attempts;
        failure
    }

    /// Asks the engine about an attempt that failed, and tells the hooks and the log.
    pub fn judge(&mut self, py: Python<'_>, failure: Failure, outcome: Outcome) -> PyResult<()> {
        self.postponed = false;
        self.scopes.end(py)?;
        self.obey_outer_limit(py)?;
        let is_block = matches!(self.subject, Subject::Code(None));
        let mut failure = match &self.subject {
            Subject::Code(arguments) => {
                let arguments = || arguments.as_ref().map(|it| it.into_py_any(py)).transpose();
                let runs_between = is_block || self.options.get().has_hook_between_attempts();
                self.scopes.conclude(py, self.engine.policy(), failure, runs_between, arguments)?
            }
            Subject::Request(_) => failure,
            Subject::Copy => Hedge::lost(failure),
        };
        let work = failure.work.unwrap_or_default();
        self.history().spent_body = !work.replayable;
        let real = clock::now();
        let was_cut = self.cut.filter(|cut| *cut - real <= EARLY);
        let now = was_cut.map_or(real, |cut| cut.max(real)) + self.offset;
        let (status, elapsed) = (failure.http_status(), real - self.started);
        let mut ended = Ended { outcome, kind: None, status, elapsed };
        if self.options.get().given(py, Given::Wait).is_some()
            && let engine::Verdict { kind, next: Next::Retry { .. }, .. } =
                self.engine.preview(now, &failure)
        {
            ended.kind = Some(kind);
            failure.wait = self.ask_for_wait(py, &ended)?;
        }
        let verdict = context::with_rng(|rng| self.engine.failed(now, &failure, rng));
        slots::wake_waiters();
        self.options.get().shared(py)?.inspect(|shared| shared.publish());

        let is_timeout = matches!(verdict.kind, Kind::ReadTimeout | Kind::ConnectTimeout);
        let left = if was_cut.is_some() && is_timeout { Left::Timeout } else { Left::Outcome };
        // The error that made this attempt necessary says more than that its write was refused.
        let was_refused =
            failure.gave_up == Some(Reason::Unsafe) && self.history().inner_attempts == Some(0);
        let last = &mut self.history().last;
        if last.is_none() || (!was_refused && left.replaces_earlier(verdict.next)) {
            *last = Some(Ended { kind: Some(verdict.kind), ..ended });
        }
        let wait = match verdict.next {
            Next::Stop(reason) => {
                if let (Some(status), Some(outer)) = (status, self.scopes.outer(py)?) {
                    outer.get().engine.stopped_on(status, failure.hints);
                }
                return self.give_up(py, reason);
            }
            Next::Retry { wait } => *self.history().backoff.insert(wait),
        };
        if let (Some(asked), Some(outer)) = (failure.hints.retry_after, self.scopes.outer(py)?) {
            let outer = outer.get().engine.clone();
            outer.begin_wait(asked);
            self.history().asked = Some((asked, outer));
        }
        self.announce(py, verdict.next, None, |report| {
            let (attempt, wait) = (report.record.attempt, format_duration(wait));
            Ok(format!("attempt {attempt} failed {}; retrying in {wait}", report.cause(py)?))
        })?;
        if self.scopes.is_forbidden() && !self.has_hook_to_await() {
            return self.give_up(py, Reason::Unsafe);
        }
        // A block's error holds the frame that holds its loop, which then cannot notice a `break`.
        let may_be_refused = self.engine.upstream().is_some()
            || self.has_hook_to_await()
            || self.engine.deadline().is_some()
            || work.keyed
            || if is_block { self.scopes.has_keyed_writes() } else { self.scopes.is_made() };
        let last = &mut self.history().last;
        match last.as_ref().filter(|_| may_be_refused).map(|ended| &ended.outcome) {
            // Its frames may hold a connection with a lock, which must not last through the wait.
            Some(Outcome::Raised(error)) => drop(package::get().release_locals.call(py, (error,))),
            Some(_) => {}
            None => *last = None,
        }
        Ok(())
    }

    /// Ends the call: marks what the caller will get, and tells the outer attempt, the log and
    /// the hook.
    fn give_up(&mut self, py: Python<'_>, reason: Reason) -> PyResult<()> {
        self.history().stopped = Some(reason);
        if let Subject::Copy = self.subject {
            return Ok(());
        }
        self.count(Tally::note_giving_up);
        self.scopes.stand_aside(py)?;
        let outer = self.scopes.outer(py)?.cloned();
        let binds_outer =
            self.engine.binds_outer(reason, outer.as_ref().map(|it| &*it.get().engine));
        let attempts = self.engine.attempts();
        let danger = self.scopes.danger().map(|danger| danger.to_string());
        let (now, upstream) = (self.now(), self.engine.upstream());
        let history = self.history.get_or_insert_default();
        let attempts =
            history.inner_attempts.filter(|n| attempts == 1 && *n > 1).unwrap_or(attempts);
        let advice = danger.or(history.spent_body.then(|| SPENT_BODY.to_owned()));
        let summary = summary(reason, attempts, advice);
        let last = history.last.get_or_insert_with(|| {
            let outcome = Outcome::refusal(py, reason, upstream, now);
            Ended { outcome, kind: None, status: None, elapsed: Duration::ZERO }
        });
        let mut unmet = None;
        if let Outcome::Unmet(result) = &last.outcome {
            let message = format!("the result did not meet `until`; {summary}");
            let error = package::get().gave_up.error(py, (message, result)).into_value(py);
            unmet = Some(std::mem::replace(&mut last.outcome, Outcome::Raised(error)));
        }
        let kind = last.kind.map(|kind| format!(" (kind: {kind})")).unwrap_or_default();
        let (at, note) =
            (if binds_outer { clock::now().0 } else { 0 }, format!("doggedly {summary}{kind}"));
        let mark = (reason.as_str(), last.kind.map(Kind::as_str), attempts, at, note);
        if last.outcome.takes_mark(py) {
            package::get().leave_mark.call(py, (last.outcome.object(), mark))?;
        }
        if let Some(outer) = outer.filter(|_| binds_outer) {
            outer.get().engine.gave_up(reason, last.kind);
            if history.spent_body {
                outer.get().note_spent_body();
            }
        }
        self.scopes.close();
        self.announce(py, Next::Stop(reason), unmet.as_ref().map(Outcome::object), |report| {
            Ok(format!("{summary} {}", report.cause(py)?))
        })
    }

    /// What the caller gets of a call that has stopped: a fallback, a response or an exception.
    pub fn outcome<'py>(mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let history = self.history();
        let (Some(reason), Some(ended)) = (history.stopped, history.last.take()) else {
            return Err(PyRuntimeError::new_err("the call has not stopped"));
        };
        let fallback = self.options.get().given(py, Given::Fallback);
        ended.outcome.hand_over(py, fallback.filter(|_| reason.allows_fallback()))
    }

    /// The call for a second copy of the attempt in flight, if one is safe and can be afforded.
    pub fn hedged(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        let pay =
            |hedge: &Hedge| hedge.pay(self.engine.policy(), self.engine.upstream(), self.now());
        let Some((first, copy)) =
            self.scopes.attempt().and_then(|it| Some((it, it.get().engine.copy()?)))
        else {
            return Ok(None);
        };
        if !self.options.get().hedge.as_deref().is_some_and(pay) {
            return Ok(None);
        }
        let scopes = Scopes::inside(Some(Scope::part(first.bind(py), copy, false)?));
        let upstream = self.engine.upstream().cloned();
        Ok(Some(Self::new(self.options.bind(py), upstream, Subject::Copy, scopes)))
    }

    /// Whether a hedge's second copy has won; None until one has. `claimant` is a copy that has
    /// a good result, by whether it is the second.
    pub fn copy_won(&self, claimant: Option<bool>) -> Option<bool> {
        let first = &self.scopes.attempt()?.get().engine;
        claimant.map(|is_copy| first.win(is_copy) == is_copy).or_else(|| first.copy_won())
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        // Once for the field and once for the engine's handle.
        visit.call(&self.options)?;
        visit.call(&self.options)?;
        if let Subject::Code(Some((args, kwargs))) = &self.subject {
            visit.call(args)?;
            visit.call(kwargs)?;
        }
        let Some(history) = &self.history else {
            return Ok(());
        };
        visit.call(&history.hook)?;
        visit.call(history.last.as_ref().map(|ended| ended.outcome.object()))
    }
}
