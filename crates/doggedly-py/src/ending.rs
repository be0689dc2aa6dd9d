//! What the caller gets of a call that stops: the outcome, with its mark and its note.

use std::time::Duration;

use doggedly_core::guards::Circuit;
use doggedly_core::{Kind, Reason, Tick, format_duration};
use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyTimeoutError};
use pyo3::prelude::*;

use crate::interpreter::{Imported, invoke_with};
use crate::options::Given;
use crate::run::Run;
use crate::{context, nesting};

static GAVE_UP: Imported = Imported::new("doggedly._errors", "GaveUp");

/// What a failed try left for the caller.
pub enum Outcome {
    Raised(Py<PyBaseException>),
    /// A response with a failing status.
    Response(Py<PyAny>),
    /// A result that `until` refused.
    Unmet(Py<PyAny>),
}

impl Outcome {
    pub fn object(&self) -> &Py<PyAny> {
        match self {
            Self::Raised(error) => error.as_any(),
            Self::Response(object) | Self::Unmet(object) => object,
        }
    }

    /// Frees what the frames of an error hold, such as a connection with a lock, during the wait.
    pub fn release_locals(&self, py: Python<'_>) {
        static RELEASE: Imported = Imported::new("doggedly._trace", "release_locals");
        if let Self::Raised(error) = self {
            let _ = RELEASE.call(py, (error,));
        }
    }
}

/// A try that failed.
pub struct Ended {
    pub outcome: Outcome,
    pub kind: Kind,
    pub status: Option<u16>,
    pub elapsed: Duration,
    /// The tries of an inner policy that gave up on it.
    pub inner_attempts: Option<u32>,
}

impl Run {
    pub fn last(&self) -> Option<&Ended> {
        self.trouble.as_ref()?.last.as_ref()
    }

    /// Ends the call: marks what the caller will get, and tells the log and the hook.
    pub fn give_up(&mut self, py: Python<'_>, reason: Reason) -> PyResult<()> {
        static LEAVE_MARK: Imported = Imported::new("doggedly._why", "leave_mark");
        self.trouble().stopped = Some(reason);
        if self.trouble().is_copy {
            return Ok(());
        }
        let spent_body = self.trouble().spent_body;
        if reason == Reason::Unsafe || (self.follows_delivery && reason != Reason::Permanent) {
            nesting::note_unsafe(py, spent_body)?;
        }
        let own_attempts = self.engine.attempts();
        let inner_attempts = self.last().and_then(|ended| ended.inner_attempts);
        let attempts = inner_attempts.filter(|_| own_attempts == 1).unwrap_or(own_attempts);
        let (kind, summary) = (self.last().map(|ended| ended.kind), self.summary(reason, attempts));

        match &mut self.trouble().last {
            Some(Ended { outcome: outcome @ Outcome::Unmet(_), .. }) => {
                let message = format!("the result did not meet `until`; {summary}");
                let error = GAVE_UP.call(py, (message, outcome.object()))?;
                *outcome = Outcome::Raised(error.cast_into()?.unbind());
            }
            Some(_) => {}
            None => {
                let outcome = Outcome::Raised(self.refusal(py, reason)?.into_value(py));
                let (status, elapsed) = (None, Duration::ZERO);
                self.trouble().last =
                    Some(Ended { outcome, kind: Kind::Other, status, elapsed, inner_attempts });
            }
        }
        let outcome = &self.last().expect("set above").outcome;
        let kind = kind.map(Kind::as_str);
        let note = format!("doggedly {summary}")
            + &kind.map(|kind| format!(" (kind: {kind})")).unwrap_or_default();
        let mark = (reason.as_str(), kind, attempts, context::now(), note).into_pyobject(py)?;
        LEAVE_MARK.call(py, (outcome.object(), &mark))?;
        self.announce_stop(py, reason, attempts)
    }

    /// The error for a call that was stopped before any try.
    fn refusal(&self, py: Python<'_>, reason: Reason) -> PyResult<PyErr> {
        static CIRCUIT_OPEN: Imported = Imported::new("doggedly._errors", "CircuitOpen");
        let upstream = self.engine.upstream();
        let name = upstream.map_or("the upstream", |upstream| upstream.name());
        let error = match (reason, upstream.map(|upstream| upstream.circuit(self.now()))) {
            (Reason::Deadline, _) => {
                return Ok(PyTimeoutError::new_err("the deadline left no time for a try"));
            }
            (Reason::CircuitOpen, Some(Circuit::Open { until })) if until != Tick::NEVER => {
                let wait = until - self.now();
                let message =
                    format!("the breaker of {name} is open for {} more", format_duration(wait));
                CIRCUIT_OPEN.call(py, (message, wait.as_secs_f64()))
            }
            (Reason::CircuitOpen, _) => {
                CIRCUIT_OPEN.call(py, (format!("the breaker of {name} is open"),))
            }
            _ => GAVE_UP.call(py, (format!("{name} takes no calls now: {reason}"),)),
        };
        error.map(PyErr::from_value)
    }

    /// What the caller gets of a call that has stopped: a fallback, a response or an exception.
    pub fn outcome<'py>(mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let trouble = self.trouble();
        let (Some(reason), Some(ended)) = (trouble.stopped, trouble.last.take()) else {
            return Err(PyRuntimeError::new_err("the call has not stopped"));
        };
        let error = match ended.outcome {
            Outcome::Raised(error) => error.into_bound(py).into_any(),
            Outcome::Response(object) | Outcome::Unmet(object) => return Ok(object.into_bound(py)),
        };
        match self.retrier.get().given(py, Given::Fallback).filter(|_| reason.allows_fallback()) {
            Some(fallback) => invoke_with(fallback, (&error,)).inspect_err(|fault| {
                if !fault.value(py).is(&error) && fault.context(py).is_none() {
                    fault.set_context(py, Some(PyErr::from_value(error.clone())));
                }
            }),
            None => Err(PyErr::from_value(error)),
        }
    }

    pub fn summary(&self, reason: Reason, attempts: u32) -> String {
        let tries = if attempts == 1 { "1 try".to_owned() } else { format!("{attempts} tries") };
        let advice = match reason {
            Reason::Unsafe if self.trouble.as_ref().is_some_and(|trouble| trouble.spent_body) => {
                "; its body may be a file or iterator that is already read. Send bytes, open \
                 the file in a `with` inside the retried code, or rewind it in a `finally` there"
            }
            Reason::Unsafe => {
                "; it may have taken effect. If it is safe to repeat, pass idempotent=True"
            }
            _ => "",
        };
        format!("gave up after {tries}: {reason}{advice}")
    }
}
