//! What a decorator, a loop, an adapter or a queue was given.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use doggedly::shared::Shared;
use doggedly::{Hedge, Origins};
use doggedly_core as engine;
use pyo3::exceptions::{PyBaseException, PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyString, PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit};

use crate::interpreter::{invoke_with, is_coroutine, wrong_type};
use crate::surroundings::Tally;
use crate::upstream::{ClockOffset, Upstream};
use crate::{context, foreign, package, policy};

/// An option, by its place in [`GIVEN`].
#[derive(Clone, Copy)]
pub enum Given {
    On,
    Also,
    Until,
    Fallback,
    OnRetry,
    OnGiveUp,
    Name,
    Hedge,
    FailIf,
    /// Only a function; any other wait is the policy's.
    Wait,
    OnAttempt,
    OnSuccess,
}

/// What takes the options.
#[derive(Clone, Copy, PartialEq)]
pub enum Taker {
    Function,
    Block,
    Adapter,
    /// `install`, whose requests are other people's.
    Installation,
    #[cfg(feature = "queue")]
    Queue,
}

impl Taker {
    /// Why it cannot take an option, if it cannot.
    fn objection(self, option: &str) -> Option<&'static str> {
        match (option, self) {
            ("until" | "fallback" | "hedge", Self::Function) => None,
            ("until" | "fallback" | "hedge", _) => Some("is for @doggedly.retry only"),
            ("fail_if", Self::Adapter | Self::Installation) => None,
            ("fail_if", _) => {
                Some("is for the HTTP adapters; a function's result is judged by until")
            }
            #[cfg(feature = "queue")]
            ("wait", Self::Queue) => {
                Some("cannot be a function for jobs; give a list, or raise Again(after=…)")
            }
            #[cfg(feature = "queue")]
            ("on_attempt" | "on_success", Self::Queue) => {
                Some("is not for jobs; do it in the handler")
            }
            _ => None,
        }
    }
}

const GIVEN: [&str; 12] = [
    "on",
    "also",
    "until",
    "fallback",
    "on_retry",
    "on_give_up",
    "name",
    "hedge",
    "fail_if",
    "wait",
    "on_attempt",
    "on_success",
];

/// A policy with all else that was given. It never changes, so any number of threads and tasks can share it.
#[pyclass(frozen, module = "doggedly._native")]
pub struct Options {
    pub policy: engine::Policy,
    pub upstream: Option<Py<Upstream>>,
    options: [Option<Py<PyAny>>; GIVEN.len()],
    pub taker: Taker,
    pub hedge: Option<Arc<Hedge>>,
    origins: OnceLock<Arc<(Origins, ClockOffset)>>,
    /// Who counts its calls.
    pub tallies: Vec<Py<Tally>>,
    /// It was made for one call, from the options that a wrapper's frame shows.
    is_adjusted: bool,
}

impl Options {
    pub fn build(
        policy: Option<&Bound<'_, PyAny>>,
        keywords: Option<&Bound<'_, PyDict>>,
        taker: Taker,
    ) -> PyResult<Self> {
        let (mut options, mut upstream, mut settings) =
            ([const { None }; GIVEN.len()], None, Vec::new());
        for (key, value) in keywords.into_iter().flatten() {
            let word: &str = key.extract()?;
            let place = GIVEN.iter().position(|given| *given == word);
            let place = place.filter(|_| word != "wait" || value.is_callable());
            match (word, place) {
                ("upstream", _) | (_, Some(_)) if value.is_none() => {}
                ("upstream", _) => {
                    let given =
                        value.cast().map_err(|_| wrong_type(word, "an Upstream", &value))?;
                    upstream = Some(given.clone().unbind());
                }
                (_, Some(_)) if let Some(objection) = taker.objection(word) => {
                    return Err(PyTypeError::new_err(format!("{word} {objection}")));
                }
                (_, Some(place)) => options[place] = Some(checked(word, value)?.unbind()),
                _ => settings.push((key, value)),
            }
        }
        let policy = policy::remembered(policy, &settings)
            .map_err(|error| foreign::keyword(&settings).unwrap_or(error))?;
        #[cfg(feature = "queue")]
        let policy =
            if taker == Taker::Queue { crate::surroundings::capped(&policy) } else { policy };
        Self::assemble(policy, upstream, options, taker)
    }

    fn assemble(
        policy: engine::Policy,
        upstream: Option<Py<Upstream>>,
        options: [Option<Py<PyAny>>; GIVEN.len()],
        taker: Taker,
    ) -> PyResult<Self> {
        let hedge = match &options[Given::Hedge as usize] {
            None => None,
            Some(_) if policy.idempotent() == Some(false) => {
                return Err(PyValueError::new_err(
                    "hedge: it does work twice, which idempotent=False forbids",
                ));
            }
            Some(hedge) => Some(Arc::new(Python::attach(|py| {
                policy::parsed("hedge", hedge.bind(py), str::parse)
            })?)),
        };
        Ok(Self {
            policy,
            upstream,
            options,
            taker,
            hedge,
            origins: OnceLock::new(),
            tallies: Vec::new(),
            is_adjusted: false,
        })
    }

    /// A copy to change for one call. It shares the guards.
    pub fn adjustable(&self, py: Python<'_>) -> Self {
        Self {
            policy: self.policy.clone(),
            upstream: self.upstream.as_ref().map(|upstream| upstream.clone_ref(py)),
            options: self.options.each_ref().map(|value| Some(value.as_ref()?.clone_ref(py))),
            taker: self.taker,
            hedge: self.hedge.clone(),
            origins: self.origins().clone().into(),
            tallies: Vec::new(),
            is_adjusted: true,
        }
    }

    /// Takes on all that `over` was given.
    pub fn override_with(&mut self, py: Python<'_>, over: &Self) -> PyResult<()> {
        let (settings, over) = (over.policy.settings(), over.adjustable(py));
        let overridden = self.policy.settings().overridden_by(settings);
        self.policy = overridden.build().map_err(policy::refusal)?;
        if settings.schedule.wait.is_some() || settings.schedule.waits.is_some() {
            self.options[Given::Wait as usize] = None;
        }
        for (own, given) in self.options.iter_mut().zip(over.options) {
            *own = given.or(own.take());
        }
        self.upstream = over.upstream.or(self.upstream.take());
        Ok(())
    }

    fn origins(&self) -> &Arc<(Origins, ClockOffset)> {
        self.origins.get_or_init(Arc::default)
    }

    /// Whether attempts that go well are of interest to a hook or a count.
    #[inline]
    pub fn is_observed(&self) -> bool {
        self.is_adjusted
            || self.options[Given::OnAttempt as usize].is_some()
            || self.options[Given::OnSuccess as usize].is_some()
    }

    /// Whether a function of the caller's runs between two attempts.
    pub fn has_hook_between_attempts(&self) -> bool {
        let hooks = [Given::Wait, Given::OnRetry, Given::OnAttempt];
        hooks.iter().any(|hook| self.options[*hook as usize].is_some())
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
    pub fn clock_offset(&self) -> &ClockOffset {
        self.upstream.as_ref().map_or_else(|| &self.origins().1, |upstream| &upstream.get().offset)
    }

    /// Moves the guards' clock on after a skipped wait, unless it must stay in step with Redis.
    pub fn keep_offset(&self, offset: Duration) {
        if self.upstream.as_ref().is_none_or(|upstream| upstream.get().shared.is_none()) {
            self.clock_offset().reach(offset);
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

    /// What `also` and `on` say of an error, unless they leave it to the classifier.
    pub fn wants(&self, error: &Bound<'_, PyBaseException>) -> PyResult<Option<bool>> {
        let wants = |option: Given| {
            let matches = |rule: &Bound<'_, PyAny>| {
                if rule.is_instance_of::<PyType>() || rule.is_instance_of::<PyTuple>() {
                    error.is_instance(rule)
                } else {
                    ask(GIVEN[option as usize], rule, error)
                }
            };
            self.given(error.py(), option).map(matches).transpose()
        };
        if wants(Given::Also)? == Some(true) { Ok(Some(true)) } else { wants(Given::On) }
    }

    #[inline]
    pub fn has_time_limit(&self) -> bool {
        self.policy.deadline().is_some() || self.policy.attempt_timeout().is_some()
    }

    /// Whether an attempt has something to tell its scope from the start.
    #[inline]
    pub fn needs_scope(&self) -> bool {
        self.has_time_limit() || self.policy.idempotent() == Some(false) || self.is_adjusted
    }

    /// The guards of the upstream that was given, or else those of the origin.
    #[inline]
    pub fn guards_for(&self, origin: &str) -> engine::Upstream {
        match &self.upstream {
            Some(given) => given.get().guards().clone(),
            None => self.origins().0.get(origin),
        }
    }

    /// The same with this name, unless it has one.
    pub fn named(&self, name: Bound<'_, PyString>) -> PyResult<Self> {
        let py = name.py();
        let mut options = self.options.each_ref().map(|value| Some(value.as_ref()?.clone_ref(py)));
        options[Given::Name as usize].get_or_insert(name.into_any().unbind());
        let upstream = self.upstream.as_ref().map(|upstream| upstream.clone_ref(py));
        Self::assemble(self.policy.clone(), upstream, options, self.taker)
    }

    /// The keywords, other than the policy's, that would make it again.
    pub fn keywords<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let keywords = GIVEN.iter().zip(&self.options).into_py_dict(py)?;
        keywords.set_item("upstream", &self.upstream)?;
        Ok(keywords)
    }
}

#[pymethods]
impl Options {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.options.iter().try_for_each(|value| visit.call(value))
    }
}

/// A predicate's answer. A coroutine is none, though it would count as true.
#[inline]
pub fn ask(option: &str, predicate: &Bound<'_, PyAny>, about: &Bound<'_, PyAny>) -> PyResult<bool> {
    let answer = invoke_with(predicate, (about,))?;
    if is_coroutine(&answer)? {
        answer.call_method0("close")?;
        return Err(PyTypeError::new_err(format!(
            "{option}: a predicate cannot be async; await the check in the retried function"
        )));
    }
    answer.is_truthy()
}

/// An option's value in the form that it is used in, or why it cannot be.
fn checked<'py>(option: &str, value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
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
        "on" | "also" if is_retriable_class(&value) => Ok(value),
        "on" | "also" if value.is_instance_of::<PyType>() || !value.is_callable() => {
            let classes = py.get_type::<PyTuple>().call1((&value,)).ok();
            let all_fit = |classes: &Bound<'_, PyAny>| {
                classes.cast::<PyTuple>().is_ok_and(|classes| {
                    !classes.is_empty() && classes.iter().all(|class| is_retriable_class(&class))
                })
            };
            classes.filter(all_fit).ok_or_else(|| {
                PyTypeError::new_err(format!(
                    "{option}: expected subclasses of Exception, or a predicate; HTTP statuses go \
                     in statuses=, and interruptions and cancellation are never retried",
                ))
            })
        }
        _ if !value.is_callable() => Err(wrong_type(option, "a function of one argument", &value)),
        _ if let Err(refusal) = foreign::refuse_callable(option, &value) => Err(refusal),
        "wait" if package::get().is_async.call(py, (&value,))?.is_truthy()? => {
            Err(PyTypeError::new_err("wait: the function cannot be async"))
        }
        "on" | "also" | "until" if package::get().is_async.call(py, (&value,))?.is_truthy()? => {
            Err(PyTypeError::new_err(format!("{option}: a predicate cannot be async")))
        }
        _ => Ok(value),
    }
}
