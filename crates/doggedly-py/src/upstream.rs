//! `Upstream`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use doggedly::clock;
use doggedly::shared::Shared;
use doggedly_core as engine;
use doggedly_core::guards::{BreakerSettings, Circuit};
use doggedly_core::{CommonLimits, UpstreamSettings, parse_share};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::context;
use crate::interpreter::wrong_type;
use crate::policy::{duration, parsed, refusal};
use crate::report::pass_on_warning;

/// How far some guards' clock is ahead of the real one, because tests have skipped waits. It never
/// goes back, or a pause that one test skipped would hold up the next.
#[derive(Default)]
pub struct ClockOffset(AtomicU64);

impl ClockOffset {
    #[inline]
    pub fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    pub fn reach(&self, offset: Duration) {
        self.0.fetch_max(offset.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }
}

/// What calls to one API, account or task share: a retry budget, a breaker, a pacer and a cap on
/// concurrency. It is safe across threads, tasks and forks.
#[pyclass(frozen, module = "doggedly")]
pub struct Upstream {
    guards: engine::Upstream,
    pub shared: Option<Shared>,
    forks: AtomicU64,
    pub offset: ClockOffset,
    pub limits: CommonLimits,
    options: Option<Py<PyDict>>,
}

impl Upstream {
    #[inline]
    pub fn guards(&self) -> &engine::Upstream {
        if self.forks.load(Acquire) != context::forks() {
            self.after_fork();
        }
        &self.guards
    }

    /// Once, and before any thread of the child takes a slot that this would free.
    #[cold]
    fn after_fork(&self) {
        static RESETTING: Mutex<()> = Mutex::new(());
        let _alone = RESETTING.lock().unwrap_or_else(PoisonError::into_inner);
        if self.forks.load(Relaxed) != context::forks() {
            self.guards.after_fork();
            self.forks.store(context::forks(), Release);
        }
    }
}

#[pymethods]
impl Upstream {
    #[new]
    #[pyo3(signature = (name, **options))]
    fn new(py: Python<'_>, name: String, options: Option<Bound<'_, PyDict>>) -> PyResult<Self> {
        let mut settings = UpstreamSettings::default();
        let (mut breaker, mut has_breaker) = (BreakerSettings::default(), true);
        let mut url = None::<String>;
        for (key, value) in options.iter().flatten().filter(|(_, value)| !value.is_none()) {
            match key.extract()? {
                key @ "rate" => settings.rate = Some(parsed(key, &value, str::parse)?),
                key @ "concurrency" => {
                    let most = |text: &str| text.parse().or(Err("give a whole number from 1 up"));
                    settings.concurrency = Some(parsed(key, &value, most)?);
                }
                key @ "shared" => {
                    url = Some(value.extract().map_err(|_| wrong_type(key, "a URL", &value))?);
                }
                key @ "breaker" => {
                    has_breaker = value.extract().map_err(|_| wrong_type(key, "a bool", &value))?;
                }
                key @ "failure_rate" => breaker.failure_rate = parsed(key, &value, parse_share)?,
                key @ "min_tries" => breaker.min_tries = parsed(key, &value, str::parse)?,
                key @ "open_for" => breaker.open_for = duration(key, &value)?,
                key @ "max_open_for" => breaker.max_open_for = duration(key, &value)?,
                key @ "wait_for" => breaker.wait_for = duration(key, &value)?,
                key => {
                    return Err(PyTypeError::new_err(format!(
                        "{key} is not an option of Upstream, which takes rate, concurrency, shared, \
                         breaker, failure_rate, min_tries, open_for, max_open_for and wait_for"
                    )));
                }
            }
        }
        settings.breaker = has_breaker.then_some(breaker);
        let guards = engine::Upstream::with_settings(name, settings).map_err(refusal)?;
        let shared = url.map(|url| py.detach(|| share(&url, &guards))).transpose();
        let shared = shared.map_err(|error| PyValueError::new_err(error.to_string()))?;
        shared.iter().try_for_each(|shared| pass_on_warning(py, shared))?;
        Ok(Self {
            guards,
            shared,
            forks: AtomicU64::new(context::forks()),
            offset: ClockOffset::default(),
            limits: CommonLimits::default(),
            options: options.map(Bound::unbind),
        })
    }

    /// The name it was given.
    #[getter]
    fn name(&self) -> &str {
        self.guards.name()
    }

    /// The state of the breaker: "closed", "open" or "half_open".
    #[getter]
    fn circuit(&self) -> &'static str {
        match self.guards().circuit(clock::now() + self.offset.get()) {
            Circuit::Closed => "closed",
            Circuit::Open { .. } => "open",
            Circuit::HalfOpen => "half_open",
        }
    }

    /// The requests a second that the upstream was found to allow, once it has throttled.
    #[getter]
    fn learned_rate(&self) -> Option<f64> {
        self.guards().guards(|guards| guards.learned_rate())
    }

    /// Opens the breaker by hand: every call is refused until `close()`.
    fn open(&self) {
        self.guards().open();
        self.shared.iter().for_each(Shared::publish);
    }

    /// Closes the breaker by hand, and forgets past failures.
    fn close(&self) {
        self.guards().close();
        self.shared.iter().for_each(Shared::close);
    }

    fn __repr__(&self) -> String {
        format!("<Upstream {:?}, circuit {}>", self.name(), self.circuit())
    }

    /// Another process gets the settings, with guards of its own unless they are `shared`.
    fn __getnewargs_ex__<'py>(&self, py: Python<'py>) -> ((&str,), Bound<'py, PyDict>) {
        let options = self.options.as_ref().map(|options| options.bind(py).clone());
        ((self.name(),), options.unwrap_or_else(|| PyDict::new(py)))
    }

    /// A copy of a configuration must not double the rate, so copies share the guards.
    fn __copy__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        this
    }
}

fn share(url: &str, upstream: &engine::Upstream) -> Result<Shared, doggedly::UpstreamError> {
    #[cfg(feature = "queue")]
    if let Some(postgres) = doggedly_queue::PostgresLimits::new(url) {
        return Shared::through(std::sync::Arc::new(postgres), upstream);
    }
    Shared::connect(url, upstream)
}
