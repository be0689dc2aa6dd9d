//! `Policy.judge` and `Policy.watch`, for attempts that a broker makes.

use doggedly_core as engine;
use doggedly_core::{Failure, Kind, Next, Progress, Reason, Tick, Unsafe, Work, format_duration};
use pyo3::exceptions::{PyBaseException, PyException, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};

use crate::ending::{refused_block, summary};
use crate::interpreter::wrong_type;
use crate::observation::Observation;
use crate::options::{Options, Taker};
use crate::policy::duration;
use crate::scope::{self, Entered, Scope};
use crate::{context, package};

/// Decorrelated jitter goes on from the last wait. After so many, the first no longer matter.
const REPLAYED_WAITS: u32 = 32;

/// What a policy makes of one failed attempt. It is true if the work is to be tried again.
#[pyclass(frozen, module = "doggedly")]
pub struct Verdict {
    kind: Kind,
    next: Next,
    message: String,
}

impl Verdict {
    pub fn of(
        policy: &engine::Policy,
        error: &Bound<'_, PyAny>,
        attempt: &Bound<'_, PyAny>,
        elapsed: Option<&Bound<'_, PyAny>>,
        rules: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let py = error.py();
        let error = (error.cast::<PyBaseException>())
            .map_err(|_| wrong_type("error", "an exception", error))?;
        let attempt = attempt_number(attempt)?;
        let elapsed = elapsed.map(|elapsed| duration("elapsed", elapsed)).transpose()?;
        for key in rules.into_iter().flat_map(|rules| rules.keys()) {
            if !matches!(key.extract()?, "on" | "also") {
                return Err(PyTypeError::new_err(format!(
                    "{key}: judge takes elapsed, on and also; other settings go in the Policy"
                )));
            }
        }
        let rules = Options::build(None, rules, Taker::Block)?;
        if !error.is_instance_of::<PyException>() {
            let message = summary(Reason::Cancelled, attempt, None);
            return Ok(Self { kind: Kind::Other, next: Next::Stop(Reason::Cancelled), message });
        }

        let (seen, written): (Bound<'_, Observation>, Option<String>) =
            package::get().observe.call(py, (error, true))?.extract()?;
        let around = scope::current(py)?.and_then(|scope| danger(&scope.get().engine));
        let written = written.or(around);
        let mut failure = seen.get().failure.for_job();
        failure.wanted = rules.wants(error)?;
        if written.is_some() {
            failure = failure.with_work(Work::write()).with_earlier_delivery();
        }
        let remaining = policy.deadline().map(|it| it.saturating_sub(elapsed.unwrap_or_default()));
        let mut progress = Progress::default();
        let mut judge = |attempts| {
            progress.attempts = attempts;
            context::with_rng(|rng| {
                progress.judge(policy, Work::default(), &failure, Tick::ZERO, remaining, rng)
            })
        };
        (attempt.saturating_sub(REPLAYED_WAITS).max(1)..attempt).for_each(|past| _ = judge(past));
        let engine::Verdict { kind, next, .. } = judge(attempt);
        let message = match next {
            Next::Retry { wait } => {
                format!("attempt {attempt} failed; retrying in {}", format_duration(wait))
            }
            Next::Stop(reason) => summary(reason, attempt, written.or(Some(UNSEEN.to_owned()))),
        };
        Ok(Self { kind, next, message })
    }
}

const UNSEEN: &str = "it may have taken effect. Run it in `with policy.watch():` to tell reads \
    from writes, or give the policy idempotent=True if it is safe to repeat";

fn attempt_number(attempt: &Bound<'_, PyAny>) -> PyResult<u32> {
    let number = attempt.extract::<i128>().ok().filter(|_| !attempt.is_instance_of::<PyBool>());
    match number.ok_or_else(|| wrong_type("attempt", "a whole number", attempt))? {
        number @ ..1 => Err(PyValueError::new_err(format!(
            "attempt: {number} is no attempt's number; the first is 1"
        ))),
        number => Ok(u32::try_from(number).unwrap_or(u32::MAX)),
    }
}

/// Why an attempt must not be made again by a process that remembers nothing of it.
fn danger(scope: &engine::Scope) -> Option<String> {
    let keyed = || Some(Unsafe::applied("a write whose key another delivery may not have"));
    scope.danger().or_else(|| scope.store().and_then(|_| keyed())).map(|it| it.to_string())
}

#[pymethods]
impl Verdict {
    /// Whether to make another attempt.
    #[getter]
    fn retry(&self) -> bool {
        matches!(self.next, Next::Retry { .. })
    }

    /// The seconds before it, or 0.0 if there is none.
    #[getter]
    fn wait(&self) -> f64 {
        self.next.wait().as_secs_f64()
    }

    /// The kind of the failure.
    #[getter]
    fn kind(&self) -> &'static str {
        self.kind.as_str()
    }

    /// Why to stop, or None.
    #[getter]
    fn reason(&self) -> Option<&'static str> {
        match self.next {
            Next::Retry { .. } => None,
            Next::Stop(reason) => Some(reason.as_str()),
        }
    }

    fn __bool__(&self) -> bool {
        self.retry()
    }

    fn __str__(&self) -> String {
        format!("{} (kind: {})", self.message, self.kind)
    }

    fn __repr__(&self) -> String {
        let (kind, wait) = (self.kind, self.wait());
        match self.reason() {
            None => format!("Verdict(retry=True, wait={wait:?}, kind='{kind}', reason=None)"),
            Some(why) => format!("Verdict(retry=False, wait=0.0, kind='{kind}', reason='{why}')"),
        }
    }
}

/// A block whose writes and responses are seen. The error that leaves it carries them to `judge`.
#[pyclass(module = "doggedly._native")]
pub struct Watched {
    policy: engine::Policy,
    inside: Option<(Py<Scope>, Entered)>,
}

impl Watched {
    pub fn new(policy: engine::Policy) -> Self {
        Self { policy, inside: None }
    }

    /// Leaves on the block's error what `doggedly._observe` could not tell from it, as plain values.
    /// `is_stand_in` says that the block ran to its end, and the error only stands for the failure.
    fn mark(
        &self,
        scope: &Scope,
        error: &Bound<'_, PyBaseException>,
        mut failure: Failure,
        is_stand_in: bool,
    ) -> PyResult<()> {
        let shown = (failure.cause, failure.hints);
        scope.review(error.py(), &mut failure, None)?;
        scope.engine.conclude(&self.policy, failure);
        let says_less = is_stand_in || shown != (failure.cause, failure.hints);
        let after = failure.hints.retry_after.map(|wait| wait.as_secs_f64());
        let meaning = says_less.then(|| (failure.kind(&self.policy).as_str(), after));
        let is_applied = is_stand_in && self.policy.idempotent() == Some(false);
        let itself = || Unsafe::applied("work that is not idempotent").to_string();
        let written = danger(&scope.engine).or_else(|| is_applied.then(itself));
        error.getattr("__dict__")?.set_item("_doggedly_watched", (written, meaning))
    }
}

#[pymethods]
impl Watched {
    fn __enter__(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.inside.is_some() {
            return Err(PyRuntimeError::new_err("call policy.watch() anew for each block"));
        }
        let outer = scope::current(py)?;
        let own =
            engine::Scope::new(&self.policy, outer.as_ref().map(|it| it.get().engine.clone()));
        own.begin(None);
        let scope = Scope::of_attempt(py, &own, outer.as_ref())?;
        self.inside = Some((scope.clone().unbind(), Entered::new(scope)?));
        Ok(())
    }

    #[pyo3(signature = (kind, error, _traceback, /))]
    fn __exit__(
        &mut self,
        kind: &Bound<'_, PyAny>,
        error: Option<&Bound<'_, PyBaseException>>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let Some((scope, entered)) = self.inside.take() else { return Ok(()) };
        drop(entered);
        let scope = scope.get();
        let ended = match (error, scope.engine.hidden_refusal()) {
            (Some(error), _) => {
                Observation::of(error).and_then(|seen| self.mark(scope, error, seen.failure, false))
            }
            (None, Some(refusal)) => {
                let error = refused_block(kind.py(), &refusal, "");
                self.mark(scope, &error, refusal, true)
                    .and(Err(PyErr::from_value(error.into_any())))
            }
            (None, None) => Ok(()),
        };
        scope.close(error.is_none() && ended.is_ok());
        ended
    }
}
