//! What a failed attempt leaves behind, and what the caller gets of a call that stops.

use std::time::Duration;

use doggedly_core::guards::Circuit;
use doggedly_core::{Failure, Kind, Reason, Tick, Upstream, format_duration};
use pyo3::exceptions::{PyBaseException, PyTimeoutError};
use pyo3::prelude::*;

use crate::interpreter::invoke_with;
use crate::package;

/// What a failed attempt left for the caller.
pub enum Outcome {
    Raised(Py<PyBaseException>),
    /// A response with a failing status.
    Response(Py<PyAny>),
    /// A result that `until` refused.
    Unmet(Py<PyAny>),
    /// The result of code that went past a failing response.
    Unheeding(Py<PyAny>),
}

impl Outcome {
    pub fn object(&self) -> &Py<PyAny> {
        match self {
            Self::Raised(error) => error.as_any(),
            Self::Response(object) | Self::Unmet(object) | Self::Unheeding(object) => object,
        }
    }

    /// Whether `why` may leave its mark on it. A result is the user's data, unless it is a response.
    pub fn takes_mark(&self, py: Python<'_>) -> bool {
        let Self::Unheeding(result) = self else { return true };
        result.bind(py).get_type().hasattr("raise_for_status").unwrap_or(false)
    }

    /// The error or the result, as an `Event` has them.
    pub fn error_and_result(&self) -> (Option<&Py<PyAny>>, Option<&Py<PyAny>>) {
        match self {
            Self::Raised(error) => (Some(error.as_any()), None),
            Self::Response(object) | Self::Unmet(object) | Self::Unheeding(object) => {
                (None, Some(object))
            }
        }
    }

    /// The error for a call that was stopped before an attempt, and has none of its own.
    pub fn refusal(py: Python<'_>, reason: Reason, upstream: Option<&Upstream>, now: Tick) -> Self {
        let package = package::get();
        let name = upstream.map_or("the upstream", |upstream| upstream.name());
        let error = match (reason, upstream.map(|upstream| upstream.circuit(now))) {
            (Reason::Deadline, _) => {
                PyTimeoutError::new_err("the deadline left no time for an attempt")
            }
            (Reason::CircuitOpen, Some(Circuit::Open { until })) if until != Tick::NEVER => {
                let wait = until - now;
                let message =
                    format!("the breaker of {name} is open for {} more", format_duration(wait));
                package.circuit_open.error(py, (message, wait.as_secs_f64()))
            }
            (Reason::CircuitOpen, _) => {
                package.circuit_open.error(py, (format!("the breaker of {name} is open"),))
            }
            (Reason::Unsafe, _) => package.gave_up.error(py, ("the work is not repeated",)),
            _ => package.gave_up.error(py, (format!("{name} takes no calls now: {reason}"),)),
        };
        Self::Raised(error.into_value(py))
    }

    /// Returns a response, and raises an error unless there is a fallback for it.
    pub fn hand_over<'py>(
        self,
        py: Python<'py>,
        fallback: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let error = match self {
            Self::Raised(error) => error.into_bound(py).into_any(),
            Self::Response(object) | Self::Unmet(object) | Self::Unheeding(object) => {
                return Ok(object.into_bound(py));
            }
        };
        let Some(fallback) = fallback else {
            return Err(PyErr::from_value(error));
        };
        invoke_with(fallback, (&error,)).inspect_err(|fault| {
            if !fault.value(py).is(&error) && fault.context(py).is_none() {
                fault.set_context(py, Some(PyErr::from_value(error.clone())));
            }
        })
    }
}

/// An attempt that failed.
pub struct Ended {
    pub outcome: Outcome,
    /// None if the call was refused before its first attempt.
    pub kind: Option<Kind>,
    pub status: Option<u16>,
    pub elapsed: Duration,
}

/// The error for a block that has ended well after a [hidden](doggedly_core::Scope::hidden_refusal)
/// refusal, since it has no result to show that in.
pub fn refused_block<'py>(
    py: Python<'py>,
    refusal: &Failure,
    advice: &str,
) -> Bound<'py, PyBaseException> {
    let status = refusal.http_status().unwrap_or_default();
    let message = format!("the block ended after a refusal with status {status}{advice}");
    package::get().gave_up.error(py, (message,)).into_value(py).into_bound(py)
}

/// Why a call stopped, in words. `advice` is for `unsafe`.
pub fn summary(reason: Reason, attempts: u32, advice: Option<String>) -> String {
    let plural = if attempts == 1 { "" } else { "s" };
    let advice = match (reason, advice) {
        (Reason::Unsafe, Some(advice)) => format!("; {advice}"),
        (Reason::Unsafe, None) => {
            "; it may have taken effect. If it is safe to repeat, pass idempotent=True".into()
        }
        _ => String::new(),
    };
    format!("gave up after {attempts} attempt{plural}: {reason}{advice}")
}

/// The advice for an attempt that left its body half read.
pub const SPENT_BODY: &str = "its body may be a file or iterator that is already read. Send bytes, \
    open the file in a `with` inside the retried code, or rewind it in a `finally` there";
