//! The call of an adapter's HTTP request.

use std::borrow::Cow;
use std::time::Duration;

use doggedly::idempotency;
use doggedly_core::{Tick, Work};
use pyo3::exceptions::PyBaseException;
use pyo3::intern;
use pyo3::prelude::*;

use crate::call::Call;
use crate::ending::Outcome;
use crate::interpreter::invoke_with;
use crate::nesting::Hop;
use crate::retrier::Retrier;
use crate::run::Run;
use crate::{context, headers};

/// A `Call` that sends one request, and is told of its responses.
#[pyclass(extends = Call, module = "doggedly._native")]
pub struct Request {
    /// The header and the idempotency key to add to the request, if it needs one.
    #[pyo3(get)]
    new_key: Option<(String, String)>,
    /// On the engine's clock.
    began: Tick,
}

type This<'py> = PyRefMut<'py, Request>;

impl Request {
    #[inline]
    pub fn start(
        retrier: &Bound<'_, Retrier>,
        method: &str,
        url: Py<PyAny>,
        host: &str,
        headers: &Bound<'_, PyAny>,
    ) -> PyResult<Py<Self>> {
        let (py, policy) = (retrier.py(), &retrier.get().policy);
        let (mut work, mut new_key) = (Work::request(method), None);
        if let Some(header) = policy.idempotency_header() {
            let get = headers.getattr(intern!(py, "get"))?;
            work.keyed = invoke_with(&get, (header,))?.is_truthy()?;
            new_key = work.wants_key(policy).map(|name| (name.into(), idempotency::fresh_key()));
            work.keyed |= new_key.is_some();
        }
        let upstream = retrier.get().guards_for(&origin(host));
        let run = Run::new(retrier, Some(upstream), Some((url, work)))?;
        let request = Self { new_key, began: run.now() };
        Py::new(py, PyClassInitializer::from(Call::from(run)).add_subclass(request))
    }
}

#[pymethods]
impl Request {
    /// Says that the request's body cannot be sent a second time.
    fn cannot_replay(mut this: This<'_>) -> PyResult<()> {
        if let Some((_, work)) = &mut this.as_super().run()?.request {
            work.replayable = false;
        }
        Ok(())
    }

    /// Gives the call a deadline of the client's own, in seconds from its start.
    #[pyo3(signature = (seconds, /))]
    fn limit_to(mut this: This<'_>, seconds: f64) -> PyResult<()> {
        let end = this.began + Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        this.as_super().run()?.engine.within(end);
        Ok(())
    }

    /// The policy's connect and read timeouts for this request.
    #[getter]
    fn default_timeouts(mut this: This<'_>) -> PyResult<(f64, f64)> {
        Ok(this.as_super().run()?.default_timeouts())
    }

    /// The client's connect and read timeouts, with the policy's for those that it leaves open,
    /// and neither beyond the try's limit.
    #[pyo3(signature = (connect, read, /))]
    fn timeouts(
        mut this: This<'_>,
        connect: Option<f64>,
        read: Option<f64>,
    ) -> PyResult<(f64, f64)> {
        let call = this.as_super();
        let (defaults, left) =
            (call.run()?.default_timeouts(), call.time_left().unwrap_or(f64::INFINITY));
        Ok((connect.unwrap_or(defaults.0).min(left), read.unwrap_or(defaults.1).min(left)))
    }

    /// Whether a response with this status is a failure.
    #[pyo3(signature = (status, /))]
    fn is_failure(mut this: This<'_>, status: u16) -> bool {
        this.as_super().run.as_ref().is_none_or(|run| run.engine.policy().is_failure(status))
    }

    /// Reports a response if it is no failure, and says whether it was none.
    #[pyo3(signature = (status, headers, /))]
    fn accepts(mut this: This<'_>, status: u16, headers: &Bound<'_, PyAny>) -> PyResult<bool> {
        let has_own_key = this.new_key.is_none();
        let run = this.as_super().run()?;
        if run.engine.policy().is_failure(status) {
            return Ok(false);
        }
        if matches!(status, 301..=303 | 307 | 308) {
            run.redirected(headers.py(), status, has_own_key)?;
        }
        run.succeeded(&headers::hints(status, headers)?);
        Ok(true)
    }

    /// Reports a failing response, or the error that its body ended in. True if a retry follows.
    #[pyo3(signature = (outcome, status, headers, body, /))]
    fn refused(
        mut this: This<'_>,
        outcome: Bound<'_, PyAny>,
        status: u16,
        headers: &Bound<'_, PyAny>,
        body: &[u8],
    ) -> PyResult<bool> {
        let outcome = match outcome.cast_into::<PyBaseException>() {
            Ok(error) => Outcome::Raised(error.unbind()),
            Err(other) => Outcome::Response(other.into_inner().unbind()),
        };
        let run = this.as_super().run()?;
        run.judge(headers.py(), headers::refusal(status, headers, body)?, outcome, None)?;
        Ok(!run.has_stopped())
    }
}

impl Run {
    fn work(&self) -> Work {
        self.request.as_ref().map_or_else(Work::default, |(_, work)| *work)
    }

    fn default_timeouts(&self) -> (f64, f64) {
        let policy = self.engine.policy();
        (policy.connect_timeout().as_secs_f64(), policy.read_timeout(self.work()).as_secs_f64())
    }

    /// Reports that the answer is a redirect, which the client may follow with another call.
    #[cold]
    fn redirected(&self, py: Python<'_>, status: u16, has_own_key: bool) -> PyResult<()> {
        let work = Work { marked: context::marked(py)?, ..self.work() };
        // Only the caller's key would be the same if a policy around this one tried again.
        let repeatable = work.is_idempotent(self.engine.policy()) || (work.keyed && has_own_key);
        let delivered = self.follows_delivery || (matches!(status, 301..=303) && !repeatable);
        Hop { deadline: self.engine.deadline().map(|end| end - self.lead), delivered }.pass_on(py)
    }
}

/// The scheme, host and port of a URL that a client has already normalised.
fn origin(url: &str) -> Cow<'_, str> {
    let Some(slash) = url.bytes().position(|byte| byte == b'/') else {
        return url.into();
    };
    let (scheme, rest) = (&url[..slash], url[slash..].trim_start_matches('/'));
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    match authority.rsplit_once('@') {
        Some((_, host)) => format!("{scheme}//{host}").into(),
        None => url[..url.len() - rest.len() + authority.len()].into(),
    }
}
