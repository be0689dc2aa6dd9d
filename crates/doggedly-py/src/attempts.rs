//! `for attempt in doggedly.attempts(): with attempt: ...`

use doggedly_core::Hints;
use pyo3::exceptions::{PyBaseException, PyException, PyRuntimeError, PyRuntimeWarning};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use crate::call::Call;
use crate::interpreter::clean_up;
use crate::retrier::Retrier;

/// The tries of a block of code, for `for` or `async for`. Put the work inside `with attempt:`.
///
/// It takes what `retry` takes, but for `until`, `fallback` and `hedge`.
#[pyfunction]
#[pyo3(signature = (policy=None, /, **options))]
pub fn attempts(
    policy: Option<&Bound<'_, PyAny>>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Retrier> {
    Retrier::build(policy, options, false)
}

/// Whether an error is held back for the loop's next turn. Python lets nothing raise it on a
/// `break`, so a loop that is dropped with one warns.
pub struct HeldBack(pub bool);

impl Drop for HeldBack {
    fn drop(&mut self) {
        if self.0 {
            clean_up(|py| {
                let message =
                    c"a loop over attempts() was left after a failed try, so its error is \
                    lost; move `break` or `return` inside `with attempt:`";
                if let Err(raised) = PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), message, 1)
                {
                    raised.write_unraisable(py, None);
                }
            });
        }
    }
}

/// One try of a block. As a context manager, it holds back an error that will be retried.
#[pyclass(frozen, module = "doggedly")]
pub struct Attempt {
    /// The try's number, from 1.
    #[pyo3(get)]
    pub number: u32,
    pub call: Py<Call>,
    /// Under `async for`, the context manager that cancels the block in time.
    pub limit: Option<Py<PyAny>>,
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
        &self,
        kind: &Bound<'py, PyAny>,
        error: Option<Bound<'py, PyBaseException>>,
        traceback: &Bound<'py, PyAny>,
    ) -> PyResult<bool> {
        let py = kind.py();
        let mut call = self.call.try_borrow_mut(py)?;
        call.in_attempt = false;
        let timeout = self.limit.as_ref().and_then(|limit| {
            let left = limit.call_method1(py, "__exit__", (kind, &error, traceback));
            Some(left.err()?.into_value(py).into_bound(py))
        });
        let Some(failure) = timeout.as_ref().or(error.as_ref()) else {
            call.run()?.succeeded(&Hints::default());
            call.close();
            return Ok(false);
        };
        if !failure.is_instance_of::<PyException>() {
            call.close();
            return Ok(false);
        }
        call.run()?.failed(failure).inspect_err(|_| call.close())?;
        let run = call.run()?;
        // An async hook is awaited at the top of the loop, which then raises.
        if !run.has_stopped() || run.trouble().hook.is_some() {
            call.held_back.0 = true;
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
