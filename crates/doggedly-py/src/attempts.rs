//! `for attempt in doggedly.attempts(): with attempt: ...`

use std::ffi::CStr;

use doggedly_core::Failure;
use pyo3::exceptions::{PyBaseException, PyException, PyRuntimeError, PyRuntimeWarning};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::call::Call;
use crate::ending::{Outcome, refused_block};
use crate::interpreter::clean_up;
use crate::package;
use crate::state::CallState;

/// One loop over `attempts()`.
#[pyclass(extends = Call, module = "doggedly._native")]
pub struct Attempts {
    /// An `Attempt` has been handed out, and has not reported yet.
    in_attempt: bool,
    held_back: HeldBack,
}

impl Attempts {
    pub fn start(py: Python<'_>, state: CallState) -> PyResult<Py<Self>> {
        let attempts = Self { in_attempt: false, held_back: HeldBack(None) };
        Py::new(py, PyClassInitializer::from(Call::from(state)).add_subclass(attempts))
    }
}

#[pymethods]
impl Attempts {
    /// Whether the loop has another turn.
    fn goes_on(mut this: PyRefMut<'_, Self>) -> PyResult<bool> {
        this.held_back.0 = None;
        if this.in_attempt {
            this.as_super().close();
            return Err(PyRuntimeError::new_err("put the work inside `with attempt:`"));
        }
        Ok(this.as_super().state.is_some())
    }

    /// The `Attempt` that was just begun. `limit` is entered and left with it.
    #[pyo3(signature = (limit, /))]
    fn attempt(mut this: PyRefMut<'_, Self>, limit: Option<Py<PyAny>>) -> PyResult<Attempt> {
        this.in_attempt = true;
        let number = this.as_super().state()?.engine.attempts();
        Ok(Attempt { number, call: this.into(), limit })
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(this: &Bound<'_, Self>) -> PyResult<Option<Attempt>> {
        if !Self::goes_on(this.try_borrow_mut()?)? {
            return Ok(None);
        }
        let (py, mut attempts) = (this.py(), this.try_borrow_mut()?);
        let call = attempts.as_super();
        if !call.wait(py).inspect_err(|_| call.close())? {
            return call.outcome(py).map(|_| None);
        }
        Self::attempt(attempts, None).map(Some)
    }
}

/// What can become of a loop once the `with` of its attempt has ended.
struct WaysOn {
    may_go_on: bool,
    may_be_left: bool,
}

impl WaysOn {
    fn after(attempt: &Bound<'_, Attempt>) -> PyResult<Self> {
        let ways = package::get().ways_on.call(attempt.py(), (attempt,))?;
        ways.extract().map(|(may_go_on, may_be_left)| Self { may_go_on, may_be_left })
    }
}

/// Ends a block that went past a hidden refusal. It raises unless the loop is sure to go on, since
/// nothing can be raised once that is left.
#[cold]
fn refused(attempt: &Bound<'_, Attempt>, call: &mut Call, mut refusal: Failure) -> PyResult<()> {
    let (py, ways) = (attempt.py(), WaysOn::after(attempt)?);
    let is_last = ways.may_be_left || !ways.may_go_on;
    refusal.wanted = is_last.then_some(false);
    let advice = "; to have it sent again, let the loop end by itself, or use @doggedly.retry";
    let error = refused_block(py, &refusal, if is_last { advice } else { "" });
    let state = call.state()?;
    state.went_past(py, refusal, Outcome::Raised(error.unbind()))?;
    // An async hook is awaited at the top of the loop, which then raises.
    if state.has_stopped() && (is_last || !state.has_hook_to_await()) {
        call.outcome(py)?;
    }
    Ok(())
}

/// The warning for a failure that is held back for the loop's next turn. Python lets nothing raise
/// it on a conditional `break`, so a loop that is dropped with one warns.
struct HeldBack(Option<&'static CStr>);

const ERROR_LOST: &CStr = c"a loop over attempts() was left after a failed attempt, so its error \
    is lost; move `break` or `return` inside `with attempt:`";
const NOT_RESENT: &CStr =
    c"a loop over attempts() was left after a request had failed, so that is \
    not sent again; let the loop end by itself, or use @doggedly.retry";

impl Drop for HeldBack {
    fn drop(&mut self) {
        if let Some(message) = self.0 {
            clean_up(|py| {
                if let Err(raised) = PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), message, 1)
                {
                    raised.write_unraisable(py, None);
                }
            });
        }
    }
}

/// One attempt of a block. As a context manager, it holds back an error that will be retried.
#[pyclass(frozen, module = "doggedly")]
pub struct Attempt {
    /// Its number, from 1.
    #[pyo3(get)]
    number: u32,
    call: Py<Attempts>,
    /// Under `async for`, the context manager that cancels the block in time.
    limit: Option<Py<PyAny>>,
}

#[pymethods]
impl Attempt {
    fn __enter__<'a, 'py>(this: &'a Bound<'py, Self>) -> PyResult<&'a Bound<'py, Self>> {
        let (py, attempt) = (this.py(), this.get());
        if !attempt.call.try_borrow(py)?.in_attempt {
            return Err(PyRuntimeError::new_err("an attempt can be entered only once"));
        }
        if let Some(limit) = &attempt.limit {
            limit.call_method0(py, "__enter__")?;
        }
        Ok(this)
    }

    #[pyo3(signature = (kind, error, traceback, /))]
    fn __exit__<'py>(
        this: &Bound<'py, Self>,
        kind: &Bound<'py, PyAny>,
        error: Option<Bound<'py, PyBaseException>>,
        traceback: &Bound<'py, PyAny>,
    ) -> PyResult<bool> {
        let (py, attempt) = (kind.py(), this.get());
        let mut attempts = attempt.call.try_borrow_mut(py)?;
        attempts.in_attempt = false;
        let call = attempts.as_super();
        let timeout = attempt.limit.as_ref().and_then(|limit| {
            let left = limit.call_method1(py, "__exit__", (kind, &error, traceback));
            Some(left.err()?.into_value(py).into_bound(py))
        });
        let Some(failure) = timeout.as_ref().or(error.as_ref()) else {
            if let Some(refusal) = call.state()?.hidden_refusal() {
                return refused(this, call, refusal).inspect_err(|_| call.close()).map(|()| false);
            }
            let reported = call.state()?.returned(py.None().bind(py), true);
            let state = call.state()?;
            if matches!(reported, Ok(false)) && (!state.has_stopped() || state.has_hook_to_await())
            {
                attempts.held_back.0 = Some(NOT_RESENT);
            } else {
                call.close();
            }
            return reported.map(|_| false);
        };
        if !failure.is_instance_of::<PyException>() {
            call.close();
            return Ok(false);
        }
        call.state()?.failed(failure).inspect_err(|_| call.close())?;
        let state = call.state()?;
        // An async hook is awaited at the top of the loop, which then raises.
        if !state.has_stopped() || state.has_hook_to_await() {
            if !WaysOn::after(this)?.may_go_on {
                call.close();
                let message = c"this loop over attempts() cannot retry; move `break` or `return` \
                    inside `with attempt:`";
                PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), message, 1)?;
                return timeout.map_or(Ok(false), |it| Err(PyErr::from_value(it.into_any())));
            }
            attempts.held_back.0 = Some(ERROR_LOST);
            return Ok(true);
        }
        match call.outcome(py) {
            Err(last) if !error.is_some_and(|error| last.value(py).is(&error)) => Err(last),
            _ => Ok(false),
        }
    }

    fn __repr__(&self) -> String {
        format!("<Attempt {}>", self.number)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.call)?;
        visit.call(&self.limit)
    }
}
