//! A policy with all else that a decorator, a loop or an adapter was given.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use doggedly::shared::Shared;
use doggedly::{Hedge, Origins, clock};
use doggedly_core as engine;
use doggedly_core::Tick;
use pyo3::exceptions::{PyBaseException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit};

use crate::blocking::is_coroutine;
use crate::call::Call;
use crate::context;
use crate::headers::Text;
use crate::interpreter::{Imported, invoke, wrong_type};
use crate::options::{GIVEN, Given, ask, checked};
use crate::policy::{self, Policy};
use crate::request::Request;
use crate::run::Run;
use crate::upstream::{Lead, Upstream};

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
        let (mut options, mut upstream, mut settings) =
            ([const { None }; GIVEN.len()], None, Vec::new());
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
                _ => settings.push((key, value)),
            }
        }
        Self::assemble(policy::remembered(policy, &settings)?, upstream, options)
    }

    fn assemble(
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
            Some(hedge) => Some(Box::new(Python::attach(|py| {
                policy::parsed("hedge", hedge.bind(py), str::parse)
            })?)),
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
        let wants = |on: &Bound<'_, PyAny>| {
            if on.is_instance_of::<PyType>() || on.is_instance_of::<PyTuple>() {
                error.is_instance(on)
            } else {
                ask("on", on, error)
            }
        };
        self.given(error.py(), Given::On).map(wants).transpose()
    }

    #[inline]
    pub fn has_time_limit(&self) -> bool {
        self.policy.deadline().is_some() || self.policy.attempt_timeout().is_some()
    }

    /// The guards of the upstream that was given, or else those of the origin.
    #[inline]
    pub fn guards_for(&self, origin: &str) -> engine::Upstream {
        match &self.upstream {
            Some(given) => given.get().guards().clone(),
            None => self.origins.get_or_init(Box::default).get(origin),
        }
    }

    /// Starts the call of a function or a block.
    #[inline]
    pub fn start_run(this: &Bound<'_, Self>) -> PyResult<Run> {
        let upstream = this.get().upstream.as_ref().map(|given| given.get().guards().clone());
        Run::new(this, upstream, None)
    }

    /// Starts a plain call whose first try was made without asking.
    fn start_late(this: &Bound<'_, Self>, started: Tick) -> PyResult<Run> {
        let mut run = Self::start_run(this)?;
        run.engine.begin(|| started);
        run.started = started;
        Ok(run)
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
        Self::assemble(self.policy.clone(), upstream, options)
    }

    /// Whether a first try that returns needs nothing of the engine.
    #[getter]
    #[inline]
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
        let py = this.py();
        if !this.get().is_plain(py) {
            return Self::start_run(this)?.make_tries(function, args, kwargs, None);
        }
        let started = Instant::now();
        match invoke(function, args, Some(kwargs)) {
            Ok(result) if !is_coroutine(&result)? => Ok(result),
            first => Self::start_late(this, clock::tick(started))?.make_tries(
                function,
                args,
                kwargs,
                Some(first),
            ),
        }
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
        let mut run = Self::start_late(this, Tick(started))?;
        run.failed(error)?;
        Ok(run.into())
    }

    /// Starts the call of an HTTP request, under its origin's guards unless an upstream was given.
    /// `host` tells origins apart, and may be the whole URL; `url` is read only for a record.
    #[pyo3(signature = (method, url, host, headers, /))]
    fn request(
        this: &Bound<'_, Self>,
        method: &str,
        url: Py<PyAny>,
        host: Bound<'_, PyAny>,
        headers: &Bound<'_, PyAny>,
    ) -> PyResult<Py<Request>> {
        Request::start(this, method, url, Text(host).as_ref(), headers)
    }

    fn __iter__(this: &Bound<'_, Self>) -> PyResult<Call> {
        Self::start(this)
    }

    fn __aiter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static ASYNC_ATTEMPTS: Imported = Imported::new("doggedly._driver", "AsyncAttempts");
        ASYNC_ATTEMPTS.call(this.py(), (Self::start(this)?,))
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
