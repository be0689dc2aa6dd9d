//! How a call tells of its failures: the log, the hooks, the note and the outcome.

use std::time::{Duration, SystemTime};

use doggedly_core::guards::Circuit;
use doggedly_core::{FinalState, Kind, Reason, Record, Redactor, Tick, format_duration};
use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyTimeoutError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use pyo3::{IntoPyObjectExt, intern};
use serde_json::Value;

use crate::context;
use crate::interpreter::{Imported, invoke_with};
use crate::nesting;
use crate::retrier::Given;
use crate::run::Run;

const DEBUG: u8 = 10;
const WARNING: u8 = 30;
const ERROR: u8 = 40;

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
            let _ = RELEASE.get(py).and_then(|release| invoke_with(release, (error,)));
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
    fn last(&self) -> Option<&Ended> {
        self.trouble.as_ref()?.last.as_ref()
    }

    pub fn announce_retry(&mut self, py: Python<'_>, wait: Duration) -> PyResult<()> {
        self.announce(py, WARNING, FinalState::Retry, wait)
    }

    /// Ends the call: marks what the caller will get, and tells the log and the hook.
    pub fn give_up(&mut self, py: Python<'_>, reason: Reason) -> PyResult<()> {
        static LEAVE_MARK: Imported = Imported::new("doggedly._why", "leave_mark");
        static GAVE_UP: Imported = Imported::new("doggedly._errors", "GaveUp");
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
                let error = GAVE_UP.get(py)?.call1((message, outcome.object()))?;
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
        let mark = (reason.as_str(), kind, attempts, context::now(), note);
        invoke_with(LEAVE_MARK.get(py)?, (outcome.object(), mark))?;

        // A 404 that nobody thought of retrying is an ordinary answer.
        let ordinary =
            matches!(outcome, Outcome::Response(_)) && reason == Reason::Permanent && attempts == 1;
        self.announce(
            py,
            if ordinary { DEBUG } else { ERROR },
            FinalState::Stopped(reason),
            Duration::ZERO,
        )
    }

    /// The error for a call that was stopped before any try.
    fn refusal(&self, py: Python<'_>, reason: Reason) -> PyResult<PyErr> {
        let errors = py.import("doggedly._errors")?;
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
                errors.call_method1("CircuitOpen", (message, wait.as_secs_f64()))
            }
            (Reason::CircuitOpen, _) => {
                errors.call_method1("CircuitOpen", (format!("the breaker of {name} is open"),))
            }
            _ => errors.call_method1("GaveUp", (format!("{name} takes no calls now: {reason}"),)),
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

    fn announce(
        &mut self,
        py: Python<'_>,
        level: u8,
        state: FinalState,
        wait: Duration,
    ) -> PyResult<()> {
        static EVENT: Imported = Imported::new("doggedly._report", "Event");
        static REPORT: Imported = Imported::new("doggedly._report", "report");
        let hook = if state == FinalState::Retry { Given::OnRetry } else { Given::OnGiveUp };
        let hook = self.retrier.get().given(py, hook).cloned();
        if hook.is_none() && !is_logged(py, level)? {
            return Ok(());
        }
        let record = self.record(py, state, wait)?;
        let outcome = &self.last().expect("a try has failed").outcome;
        let cause = match (record.status, outcome) {
            (Some(status), _) => format!("HTTP {status}"),
            // Only the class: a message may quote anything, arguments and secrets included.
            (None, Outcome::Raised(error)) => error.bind(py).get_type().name()?.to_string(),
            (None, _) => "result not as wanted".to_owned(),
        };
        let kind = record.error_type.map(|kind| format!("{kind}, ")).unwrap_or_default();
        let message = match state {
            FinalState::Stopped(reason) => {
                let summary = self.summary(reason, record.attempt);
                format!("{}: {summary} ({kind}{cause})", record.endpoint)
            }
            _ => format!(
                "{}: try {} failed ({kind}{cause}); retrying in {}",
                record.endpoint,
                record.attempt,
                format_duration(wait)
            ),
        };
        let fields = to_python(py, &serde_json::to_value(&record).unwrap_or_default())?;
        let raised = matches!(outcome, Outcome::Raised(_));
        let event =
            invoke_with(EVENT.get(py)?, (fields, wait.as_secs_f64(), outcome.object(), raised))?;
        let rest = invoke_with(REPORT.get(py)?, (event, level, message, hook))?;
        self.trouble().hook = (!rest.is_none()).then(|| rest.unbind());
        Ok(())
    }

    fn record(
        &mut self,
        py: Python<'_>,
        state: FinalState,
        wait: Duration,
    ) -> PyResult<Record<'static>> {
        let id = *self
            .trouble()
            .request_id
            .get_or_insert_with(|| context::with_rng(py, |rng| rng.u64(..)));
        let (ended, attempt) = (self.last().expect("a try has failed"), self.engine.attempts());
        let mut record = Record {
            time: SystemTime::now(),
            request_id: format!("{id:016x}").into(),
            status: ended.status,
            error_type: (attempt > 0).then_some(ended.kind),
            attempt,
            wait_ms: wait.as_millis().try_into().unwrap_or(u64::MAX),
            elapsed_ms: ended.elapsed.as_millis().try_into().unwrap_or(u64::MAX),
            final_state: state,
            ..Record::default()
        };
        let redactor = Redactor::new();
        let url = self.request.as_ref().map(|(url, _)| url.bind(py).to_string());
        let url = url.as_deref();
        record.filters = url.map(|url| redactor.filters(url)).unwrap_or_default();
        record.endpoint = match (self.retrier.get().given(py, Given::Name), url) {
            (Some(name), _) => name.to_string(),
            (None, Some(url)) => redactor.endpoint(url).into_owned(),
            (None, None) => {
                enclosing_function(ended.outcome.object().bind(py)).unwrap_or("block".to_owned())
            }
        }
        .into();
        Ok(record)
    }

    fn summary(&self, reason: Reason, attempts: u32) -> String {
        let tries = if attempts == 1 { "1 try".to_owned() } else { format!("{attempts} tries") };
        let advice = match reason {
            Reason::Unsafe if self.trouble.as_ref().is_some_and(|trouble| trouble.spent_body) => {
                "; its body may be a file or iterator that is already read. \
             Send bytes, or open the file in a `with` inside the retried code"
            }
            Reason::Unsafe => {
                "; it may have taken effect. If it is safe to repeat, pass idempotent=True"
            }
            _ => "",
        };
        format!("gave up after {tries}: {reason}{advice}")
    }
}

/// The function that holds the `with attempt:` block where an error was caught.
fn enclosing_function(error: &Bound<'_, PyAny>) -> PyResult<String> {
    let frame = error.getattr("__traceback__")?.getattr("tb_frame")?;
    let module = frame.getattr("f_globals")?.get_item("__name__")?;
    Ok(format!("{module}.{}", frame.getattr("f_code")?.getattr("co_name")?))
}

fn is_logged(py: Python<'_>, level: u8) -> PyResult<bool> {
    static IS_ENABLED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let is_enabled = IS_ENABLED.get_or_try_init(py, || {
        let logger = py.import("doggedly._report")?.call_method0("logger")?;
        logger.getattr(intern!(py, "isEnabledFor")).map(Bound::unbind)
    });
    // Importing `logging` fails if descriptors have run out, which must not hide that very error.
    is_enabled
        .map_or(Ok(false), |is_enabled| invoke_with(is_enabled.bind(py), (level,))?.is_truthy())
}

/// JSON as Python's own values.
pub fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Number(number) => match number.as_i128() {
            Some(whole) => whole.into_bound_py_any(py),
            None => number.as_f64().into_bound_py_any(py),
        },
        Value::String(text) => text.into_bound_py_any(py),
        Value::Array(items) => {
            let items: PyResult<Vec<_>> = items.iter().map(|item| to_python(py, item)).collect();
            items?.into_bound_py_any(py)
        }
        Value::Object(fields) => {
            let dict = PyDict::new(py);
            for (name, field) in fields {
                dict.set_item(name, to_python(py, field)?)?;
            }
            Ok(dict.into_any())
        }
    }
}
