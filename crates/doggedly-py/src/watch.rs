//! A request that someone else's HTTP client sends during an attempt.

use std::borrow::Cow;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use doggedly::clock;
use doggedly_core::{Exchange, Failure, Hints, Kind, Policy, Request, Settings};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::headers::{Text, pairs};
use crate::observation::Observation;
use crate::scope::{Scope, refusal};
use crate::{context, package, policy};

/// A request that is about to be sent. A write counts as applied until a report says otherwise.
#[pyclass(frozen, module = "doggedly._native")]
pub struct Watch {
    scope: Py<Scope>,
    /// The thread that reads the response and the one that ends the attempt may both report on it.
    state: Mutex<State>,
}

struct State {
    exchange: Exchange,
    failure: Option<Failure>,
}

#[pymethods]
impl Watch {
    /// Raises if it must not be sent. `body` is None if it cannot be read beforehand.
    /// `key_header` holds a key of the caller's that this server is known to honour.
    #[new]
    #[pyo3(signature = (attempt, method, url, headers, body, key_header=None, /))]
    fn new(
        attempt: Bound<'_, Scope>,
        method: &str,
        url: &str,
        headers: &Bound<'_, PyAny>,
        body: Option<&[u8]>,
        key_header: Option<&str>,
    ) -> PyResult<Self> {
        let (py, scope) = (headers.py(), attempt.get());
        let header = |wanted: &str| {
            let is_wanted = |name: &Text<'_>| wanted.as_bytes().eq_ignore_ascii_case(name.as_ref());
            let (_, value) = pairs(headers).ok()?.find(|(name, _)| is_wanted(name))?;
            Some(Cow::Owned(AsRef::<[u8]>::as_ref(&value).to_vec()))
        };
        let method = &method.to_ascii_uppercase();
        let request = Request { method, url, header: &header, body, marked: context::marked(py)? };
        scope.note_request(method);
        let keying = |header| {
            let mut settings = Settings::default();
            settings.set("idempotency_header", header)?;
            settings.build()
        };
        let policy = key_header.map(keying).transpose().map_err(policy::refusal)?;
        let exchange =
            Exchange::watch(&policy.unwrap_or_default(), &request, &scope.engine, clock::now());
        let exchange = exchange.map_err(|stopped| refusal(py, stopped))?;
        Ok(Self { scope: attempt.unbind(), state: Mutex::new(State { exchange, failure: None }) })
    }

    /// Whether it would repeat an effect if its client sent it again as it is.
    fn must_not_be_resent(&self, py: Python<'_>) -> bool {
        let state = self.state(py);
        let (work, policy) = (state.exchange.work(), Policy::default());
        !work.keyed
            && !work.is_idempotent(&policy)
            && state.failure.is_none_or(|failure| work.may_be_applied(&policy, &failure))
    }

    /// Reports the head of its response. True if it matters whether the body arrives whole.
    #[pyo3(signature = (status, headers, /))]
    fn responded(&self, status: u16, headers: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(hints) = self.read(status, headers, b"")? else { return Ok(false) };
        let exchange = &self.state(headers.py()).exchange;
        self.scope.get().engine.note_limits(exchange, &hints, clock::now());
        Ok(exchange.work().repeatable_if_answered)
    }

    /// Whether it matters what the body says after this status. An error carries its own, mostly.
    #[pyo3(signature = (status, /))]
    fn reads_body(&self, py: Python<'_>, status: u16) -> bool {
        self.state(py).exchange.reads_body(status) && (status < 300 || is_installed(py))
    }

    /// Reports its response once more, with as much of the body's start as has come.
    #[pyo3(signature = (status, headers, body, /))]
    fn received(&self, status: u16, headers: &Bound<'_, PyAny>, body: &[u8]) -> PyResult<()> {
        self.read(status, headers, body).map(drop)
    }

    /// Reports the error that it ended in, or with None that its response was cut.
    #[pyo3(signature = (error, /))]
    fn failed(&self, py: Python<'_>, error: Option<&Bound<'_, PyBaseException>>) -> PyResult<()> {
        let cut = Failure::of(Kind::Connection);
        let seen = error.map(Observation::of).transpose()?.map_or(cut, |it| it.failure);
        let State { exchange, failure } = &mut *self.state(py);
        *failure = Some(exchange.failed(cut.with_sent(seen.sent)));
        self.scope.get().engine.note_outcome(exchange, Some(&seen), is_installed(py));
        Ok(())
    }
}

impl Watch {
    fn state(&self, py: Python<'_>) -> MutexGuard<'_, State> {
        self.state.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports a response, and gives its hints if it is a success.
    fn read(
        &self,
        status: u16,
        headers: &Bound<'_, PyAny>,
        body: &[u8],
    ) -> PyResult<Option<Hints>> {
        // Iterating over them may run Python code, which must not happen under the lock.
        let fields = Vec::from_iter(pairs(headers)?);
        let State { exchange, failure } = &mut *self.state(headers.py());
        let fields = fields.iter().map(|(name, value)| (name, value));
        let hints = exchange.responded(status, fields, body, SystemTime::now());
        *failure = hints.err();
        let (scope, is_left_to_it) = (&self.scope.get().engine, is_installed(headers.py()));
        scope.note_outcome(exchange, failure.as_ref(), is_left_to_it);
        Ok(hints.ok())
    }
}

/// `install` leaves the requests inside an attempt to that attempt.
fn is_installed(py: Python<'_>) -> bool {
    !package::get().installed.bind(py).is_empty()
}
