//! From a Python exception to what the engine is told.

use doggedly_core::{
    Cause, DatabaseCode, Failure, Kind, Next, Policy, Progress, Reason, Rng, Sent, Tick, Work,
};
use pyo3::exceptions::{PyBaseException, PyException, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::headers::refusal;
use crate::interpreter::Imported;
use crate::nesting::{self, Noted};
use crate::policy::duration;

/// What `doggedly._observe` found out about an exception.
#[pyclass(frozen, module = "doggedly._native")]
#[derive(Clone)]
pub struct Observation {
    /// Its `work` is set if the error shows a request or a commit.
    pub failure: Failure,
    /// The idempotency key that the request carried.
    pub key: Option<String>,
    /// The request's body was a stream that another call would find half read.
    pub spent_body: bool,
    /// An open stream was in reach, though nothing shows that the request used it up.
    near_stream: bool,
    noted: Noted,
    /// An inner policy's reason to stop, its attempts, and the time it stopped.
    pub gave_up: Option<(Reason, u32, Tick)>,
}

#[pymethods]
impl Observation {
    #[new]
    #[pyo3(signature = (
        *, kind=None, status=None, headers=None, body=None, postgres=None, mysql=None, sqlite=None,
        sent=None, after=None, asked=false, hidden=false, method=None, key=None, spent_body=false,
        near_stream=false, delivered=false, gave_up=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python keywords")]
    fn new(
        kind: Option<&str>,
        status: Option<u16>,
        headers: Option<&Bound<'_, PyAny>>,
        body: Option<&[u8]>,
        postgres: Option<&str>,
        mysql: Option<u16>,
        sqlite: Option<i32>,
        sent: Option<bool>,
        after: Option<&Bound<'_, PyAny>>,
        asked: bool,
        hidden: bool,
        method: Option<&str>,
        key: Option<String>,
        spent_body: bool,
        near_stream: bool,
        delivered: bool,
        gave_up: Option<(String, u32, u64)>,
    ) -> PyResult<Self> {
        let code = (postgres.and_then(DatabaseCode::postgres))
            .or(mysql.map(DatabaseCode::Mysql))
            .or(sqlite.map(DatabaseCode::Sqlite));
        let mut failure = match (kind, status.zip(headers), code) {
            (Some(kind), ..) => {
                let kind =
                    kind.parse().map_err(|why| PyValueError::new_err(format!("kind: {why}")))?;
                Failure::new(Cause::Kind(kind), Sent::Maybe)
            }
            (_, Some((status, headers)), _) => refusal(status, headers, body.unwrap_or_default())?,
            (.., Some(code)) => Failure::database(code),
            _ if asked => Failure::unmet(),
            _ => Failure::of(Kind::Other),
        };
        if sent == Some(false) {
            failure.sent = Sent::No;
        }
        if let Some(after) = after {
            failure.hints.retry_after = Some(duration("after", after)?);
        }
        failure.wanted = (asked || hidden).then_some(asked);
        failure.work = method.map(Work::request);
        failure.after_delivery = delivered;
        let gave_up = gave_up
            .and_then(|(reason, attempts, at)| Some((reason.parse().ok()?, attempts, Tick(at))));
        Ok(Self { failure, key, spent_body, near_stream, noted: Noted::default(), gave_up })
    }
}

impl Observation {
    /// Observes an exception. `key_header` is the header to look for an idempotency key in.
    pub fn of(error: &Bound<'_, PyBaseException>, key_header: Option<&str>) -> PyResult<Self> {
        static BY_CLASS: Imported = Imported::new("doggedly._observe", "by_class_alone");
        static OBSERVE: Imported = Imported::new("doggedly._observe", "observe");
        let py = error.py();
        let mut found = BY_CLASS.call(py, (error.get_type(),))?;
        if found.is_none() || has_more_to_tell(error)? {
            found = OBSERVE.call(py, (error, key_header))?;
        }
        Self::with_notes(&found)
    }

    /// Observes a result that `until` refused.
    pub fn of_unmet(result: &Bound<'_, PyAny>) -> PyResult<Self> {
        static OBSERVE: Imported = Imported::new("doggedly._observe", "observe_unmet");
        let seen = Self::with_notes(&OBSERVE.call(result.py(), (result,))?)?;
        Ok(Self { failure: Failure::unmet(), ..seen })
    }

    fn with_notes(found: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { noted: nesting::noted(found.py())?, ..found.cast::<Self>()?.get().clone() })
    }

    /// The failure for the engine, in a try that began at `started` on the real clock.
    ///
    /// `wanted` is the answer of the caller's own rule, which `doggedly.Again` overrides.
    pub fn into_failure(self, policy: &Policy, started: Tick, wanted: Option<bool>) -> Failure {
        let mut failure = self.failure;
        // An older mark is from another call that raised the same object. A policy that called the
        // error permanent has spent nothing on it.
        failure.gave_up = (self.gave_up)
            .filter(|(reason, _, at)| *at >= started && *reason != Reason::Permanent)
            .map(|(reason, ..)| reason);
        let in_this_try = |at: Option<Tick>| at.is_some_and(|at| at >= started);
        if in_this_try(self.noted.unsafe_at) && policy.idempotent() != Some(true) {
            failure.gave_up = Some(Reason::Unsafe);
        }
        failure.wanted = match failure.wanted {
            Some(true) if failure.gave_up.is_none() => Some(true),
            Some(false) => wanted.or(Some(false)),
            _ => wanted,
        };
        let mut work = failure.work.unwrap_or_default();
        work.keyed = self.key.is_some();
        let spent = self.spent_body || (self.near_stream && policy.idempotent() != Some(true));
        work.replayable = (!spent || failure.sent == Sent::No) && !in_this_try(self.noted.spent_at);
        failure.with_work(work)
    }
}

/// Whether an exception has a cause, a context, attributes, or a frame that may be a client's.
fn has_more_to_tell(error: &Bound<'_, PyBaseException>) -> PyResult<bool> {
    static WATCHED: Imported = Imported::new("doggedly._operation", "WATCHED");
    let py = error.py();
    if !error.getattr(intern!(py, "__cause__"))?.is_none()
        || !error.getattr(intern!(py, "__context__"))?.is_none()
        || !error.getattr(intern!(py, "__dict__"))?.cast::<PyDict>()?.is_empty()
    {
        return Ok(true);
    }
    let watched = WATCHED.get(py)?;
    let mut traceback = error.getattr(intern!(py, "__traceback__"))?;
    while !traceback.is_none() {
        let code = traceback.getattr(intern!(py, "tb_frame"))?.getattr(intern!(py, "f_code"))?;
        if watched.contains(code.getattr(intern!(py, "co_name"))?)? {
            return Ok(true);
        }
        traceback = traceback.getattr(intern!(py, "tb_next"))?;
    }
    Ok(false)
}

/// Whether the built-in classifier would retry this error, if the work were safe to repeat.
///
/// Use it to widen the default: `on=lambda e: is_transient(e) or isinstance(e, Busy)`.
#[pyfunction]
#[pyo3(signature = (error, /))]
pub fn is_transient(error: &Bound<'_, PyBaseException>) -> PyResult<bool> {
    if !error.is_instance_of::<PyException>() {
        return Ok(false);
    }
    let (policy, safe) = (Policy::default(), Work { marked: Some(true), ..Work::default() });
    let seen = Observation { noted: Noted::default(), ..Observation::of(error, None)? };
    let failure = seen.into_failure(&policy, Tick::ZERO, None);
    let verdict = Progress { attempts: 1, ..Progress::default() }.judge(
        &policy,
        safe,
        &failure.with_work(safe),
        Tick::ZERO,
        None,
        &mut Rng::with_seed(0),
    );
    Ok(matches!(verdict.next, Next::Retry { .. } | Next::Stop(Reason::RetryAfterTooLong))
        && failure.gave_up.is_none())
}

/// Whether an operation by this name, such as POST or COMMIT, is unsafe to repeat by default.
#[pyfunction]
#[pyo3(signature = (method, /))]
pub fn has_effect(method: Option<&str>) -> bool {
    method.is_some_and(|method| !Work::request(method).idempotent_method)
}
