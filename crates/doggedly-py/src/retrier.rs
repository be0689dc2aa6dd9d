//! A policy with all else that a decorator, a loop or an adapter was given.

use std::sync::OnceLock;
use std::time::Duration;

use doggedly::shared::Shared;
use doggedly::{Hedge, Origins, idempotency};
use doggedly_core as engine;
use doggedly_core::{Tick, Work};
use pyo3::exceptions::{PyBaseException, PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::call::Call;
use crate::context;
use crate::interpreter::{Imported, invoke, invoke_with, wrong_type};
use crate::policy::{self, Policy};
use crate::run::Run;
use crate::upstream::{Lead, Upstream};

/// The options beside a policy's own keys, by their place in [`Retrier::options`].
#[derive(Clone, Copy)]
pub enum Given {
    On,
    Until,
    Fallback,
    OnRetry,
    OnGiveUp,
    Name,
    Hedge,
}

const GIVEN: [&str; 7] = ["on", "until", "fallback", "on_retry", "on_give_up", "name", "hedge"];

/// Starts calls. It never changes, so any number of threads and tasks can share it.
#[pyclass(frozen, module = "doggedly._native")]
pub struct Retrier {
    pub policy: engine::Policy,
    pub upstream: Option<Py<Upstream>>,
    options: [Option<Py<PyAny>>; GIVEN.len()],
    pub hedge: Option<Box<Hedge>>,
    origins: OnceLock<Box<Origins>>,
    origins_lead: Lead,
}

impl Retrier {
    pub fn build(
        policy: Option<&Bound<'_, PyAny>>,
        keywords: Option<&Bound<'_, PyDict>>,
        for_function: bool,
    ) -> PyResult<Self> {
        let (mut options, mut upstream, mut settings) = ([const { None }; GIVEN.len()], None, None);
        for (key, value) in keywords.into_iter().flatten() {
            let word: &str = key.extract()?;
            let place = GIVEN.iter().position(|given| *given == word);
            match (word, place) {
                ("upstream", _) | (_, Some(_)) if value.is_none() => {}
                ("until" | "fallback" | "hedge", _) if !for_function => {
                    return Err(PyTypeError::new_err(format!(
                        "{word} is for @doggedly.retry only"
                    )));
                }
                ("upstream", _) => {
                    let given =
                        value.cast().map_err(|_| wrong_type(word, "an Upstream", &value))?;
                    upstream = Some(given.clone().unbind());
                }
                (_, Some(place)) => options[place] = Some(checked(word, value)?.unbind()),
                _ => settings.get_or_insert_with(|| PyDict::new(key.py())).set_item(&key, value)?,
            }
        }
        let policy = match settings {
            Some(settings) => policy::remembered(policy, &settings)?,
            None => policy::from_arguments(policy, None)?,
        };
        Python::attach(|py| Self::assemble(py, policy, upstream, options))
    }

    fn assemble(
        py: Python<'_>,
        policy: engine::Policy,
        upstream: Option<Py<Upstream>>,
        options: [Option<Py<PyAny>>; GIVEN.len()],
    ) -> PyResult<Self> {
        let hedge = match &options[Given::Hedge as usize] {
            None => None,
            Some(_) if policy.idempotent() == Some(false) => {
                return Err(PyValueError::new_err(
                    "hedge: it does work twice, which idempotent=False forbids",
                ));
            }
            Some(hedge) => Some(Box::new(policy::parsed("hedge", hedge.bind(py), str::parse)?)),
        };
        Ok(Self {
            policy,
            upstream,
            options,
            hedge,
            origins: OnceLock::new(),
            origins_lead: Lead::default(),
        })
    }

    #[inline]
    pub fn given<'a, 'py>(
        &'a self,
        py: Python<'py>,
        option: Given,
    ) -> Option<&'a Bound<'py, PyAny>> {
        self.options[option as usize].as_ref().map(|value| value.bind(py))
    }

    #[inline]
    pub fn lead(&self) -> &Lead {
        self.upstream.as_ref().map_or(&self.origins_lead, |upstream| &upstream.get().lead)
    }

    /// Moves the guards' clock on after a skipped wait, unless it must stay in step with Redis.
    pub fn keep_lead(&self, lead: Duration) {
        if self.upstream.as_ref().is_none_or(|upstream| upstream.get().shared.is_none()) {
            self.lead().reach(lead);
        }
    }

    /// The upstream's tie to other processes. A test that skips waits stays out of it.
    #[inline]
    pub fn shared(&self, py: Python<'_>) -> PyResult<Option<&Shared>> {
        match self.upstream.as_ref().and_then(|upstream| upstream.get().shared.as_ref()) {
            Some(shared) if !context::is_skipping_waits(py)? => Ok(Some(shared)),
            _ => Ok(None),
        }
    }

    /// What `on` says of an error, if it was given.
    pub fn wants(&self, error: &Bound<'_, PyBaseException>) -> PyResult<Option<bool>> {
        let ask = |on: &Bound<'_, PyAny>| {
            if on.is_instance_of::<PyType>() || on.is_instance_of::<PyTuple>() {
                error.is_instance(on)
            } else {
                invoke_with(on, (error,))?.is_truthy()
            }
        };
        self.given(error.py(), Given::On).map(ask).transpose()
    }

    #[inline]
    pub fn has_time_limit(&self) -> bool {
        self.policy.deadline().is_some() || self.policy.attempt_timeout().is_some()
    }

    /// Starts the call of a function or a block.
    #[inline]
    pub fn start_run(this: &Bound<'_, Self>) -> PyResult<Run> {
        let upstream = this.get().upstream.as_ref().map(|given| given.get().guards().clone());
        Run::new(this, upstream, None)
    }
}

#[pymethods]
impl Retrier {
    #[new]
    fn new(policy: Option<&Bound<'_, PyAny>>, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        Self::build(policy, Some(options), false)
    }

    /// One that may also have `until`, `fallback` and `hedge`.
    #[staticmethod]
    fn for_function(
        policy: Option<&Bound<'_, PyAny>>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        Self::build(policy, Some(options), true)
    }

    /// The same with this name, unless it has one.
    fn named(&self, name: Bound<'_, PyString>) -> PyResult<Self> {
        let py = name.py();
        let mut options = self.options.each_ref().map(|value| Some(value.as_ref()?.clone_ref(py)));
        options[Given::Name as usize].get_or_insert(name.into_any().unbind());
        let upstream = self.upstream.as_ref().map(|upstream| upstream.clone_ref(py));
        Self::assemble(py, self.policy.clone(), upstream, options)
    }

    /// Whether a first try that returns needs nothing of the engine.
    #[getter]
    fn is_plain(&self, py: Python<'_>) -> bool {
        self.upstream.is_none() && !self.has_time_limit() && self.given(py, Given::Until).is_none()
    }

    /// The connect and read timeouts that the policy spells out.
    #[getter]
    fn own_timeouts(&self) -> (Option<f64>, Option<f64>) {
        let seconds = |timeout: Option<Duration>| timeout.map(|timeout| timeout.as_secs_f64());
        (
            seconds(self.policy.settings().connect_timeout),
            seconds(self.policy.settings().read_timeout),
        )
    }

    /// Makes all the tries of a blocking function.
    #[pyo3(signature = (function, args, kwargs, /))]
    fn run<'py>(
        this: &Bound<'py, Self>,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static DRIVE_FROM: Imported = Imported::new("doggedly._waiting", "drive_from");
        let py = this.py();
        let mut run = Self::start_run(this)?;
        while run.wait(py)? {
            match invoke(function, args, Some(kwargs)) {
                Ok(first) if is_coroutine(&first)? => {
                    run.postpone();
                    return DRIVE_FROM.get(py)?.call1((
                        Call::from(run),
                        first,
                        function,
                        args,
                        kwargs,
                    ));
                }
                Ok(result) if run.returned(&result)? => return Ok(result),
                Ok(_) => {}
                Err(error) if error.is_instance_of::<PyException>(py) => {
                    run.failed(error.into_value(py).bind(py))?;
                }
                Err(interruption) => return Err(interruption),
            }
        }
        run.outcome(py)
    }

    /// Starts the call of a coroutine function.
    fn start(this: &Bound<'_, Self>) -> PyResult<Call> {
        Self::start_run(this).map(Call::from)
    }

    /// Starts a call whose first try began at `started`, unannounced, and has failed.
    fn start_with_failure(
        this: &Bound<'_, Self>,
        started: u64,
        error: &Bound<'_, PyBaseException>,
    ) -> PyResult<Call> {
        let mut run = Self::start_run(this)?;
        run.step(this.py())?;
        run.started = Tick(started);
        run.failed(error)?;
        Ok(run.into())
    }

    /// Starts the call of an HTTP request, under its origin's guards unless an upstream was given.
    #[pyo3(signature = (method, url, headers, /))]
    fn request(
        this: &Bound<'_, Self>,
        method: &str,
        url: Bound<'_, PyString>,
        headers: &Bound<'_, PyAny>,
    ) -> PyResult<Call> {
        let retrier = this.get();
        let upstream = match &retrier.upstream {
            Some(given) => given.get().guards().clone(),
            None => retrier.origins.get_or_init(Box::default).get(&origin(url.to_str()?)),
        };
        let (mut work, mut new_key) = (Work::request(method), None);
        if let Some(header) = retrier.policy.idempotency_header() {
            work.keyed = headers.call_method1(intern!(this.py(), "get"), (header,))?.is_truthy()?;
            new_key = work.wants_key(&retrier.policy).map(|_| idempotency::fresh_key());
            work.keyed |= new_key.is_some();
        }
        let run = Run::new(this, Some(upstream), Some((url.unbind(), work)))?;
        Ok(Call::from(run).with_new_key(new_key))
    }

    fn __iter__(this: &Bound<'_, Self>) -> PyResult<Call> {
        Self::start(this)
    }

    fn __aiter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static ASYNC_ATTEMPTS: Imported = Imported::new("doggedly._waiting", "AsyncAttempts");
        ASYNC_ATTEMPTS.get(this.py())?.call1((Self::start(this)?,))
    }

    /// A `requests.Session` can be pickled and copied, and so must its adapter.
    fn __getnewargs__<'py>(&self, py: Python<'py>) -> PyResult<(Policy, Bound<'py, PyDict>)> {
        let options = PyDict::new(py);
        options.set_item("upstream", &self.upstream)?;
        for (name, value) in GIVEN.iter().zip(&self.options) {
            options.set_item(name, value)?;
        }
        Ok((Policy(self.policy.clone()), options))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.options.iter().try_for_each(|value| visit.call(value))
    }
}

/// An option's value in the form that it is used in, or why it cannot be.
fn checked<'py>(option: &str, value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static IS_ASYNC: Imported = Imported::new("doggedly._decorator", "is_async");
    let py = value.py();
    let is_retriable_class = |class: &Bound<'_, PyAny>| {
        class.cast::<PyType>().is_ok_and(|class| {
            class.is_subclass_of::<PyException>().unwrap_or(false)
                || class.is(py.get_type::<PyBaseException>())
        })
    };
    match option {
        "hedge" => Ok(value),
        "name" if value.is_instance_of::<PyString>() => Ok(value),
        "name" => Err(wrong_type(option, "text", &value)),
        "on" if is_retriable_class(&value) => Ok(value),
        "on" if value.is_instance_of::<PyType>() || !value.is_callable() => {
            let classes = py.get_type::<PyTuple>().call1((&value,)).ok();
            let all_fit = |classes: &Bound<'_, PyAny>| {
                classes.cast::<PyTuple>().is_ok_and(|classes| {
                    !classes.is_empty() && classes.iter().all(|class| is_retriable_class(&class))
                })
            };
            classes.filter(all_fit).ok_or_else(|| {
                PyTypeError::new_err(
                    "on: expected subclasses of Exception, or a predicate; HTTP statuses go in \
                     statuses=, and interruptions and cancellation are never retried",
                )
            })
        }
        _ if !value.is_callable() => Err(wrong_type(option, "a function of one argument", &value)),
        "on" | "until" if IS_ASYNC.get(py)?.call1((&value,))?.is_truthy()? => {
            Err(PyTypeError::new_err(format!("{option}: a predicate cannot be async")))
        }
        _ => Ok(value),
    }
}

/// Whether a plain function has returned work that is yet to be done, as a lambda or another
/// decorator around a coroutine function does. A future is work under way, and is just a result.
#[inline]
fn is_coroutine(result: &Bound<'_, PyAny>) -> PyResult<bool> {
    static COROUTINE: Imported = Imported::new("types", "CoroutineType");
    Ok(result.get_type_ptr().cast() == COROUTINE.get(result.py())?.as_ptr())
}

/// The scheme, host and port of a URL that a client has already normalised.
fn origin(url: &str) -> std::borrow::Cow<'_, str> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    match authority.rsplit_once('@') {
        Some((_, host)) => format!("{scheme}://{host}").into(),
        None => url[..url.len() - rest.len() + authority.len()].into(),
    }
}
