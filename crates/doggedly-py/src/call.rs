//! A call whose loop is written in Python: a coroutine's, an adapter's or the caller's own.

use std::time::Duration;

use doggedly::clock;
use pyo3::exceptions::{PyBaseException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use crate::attempts::{Attempt, HeldBack};
use crate::context::SHORTEST_TIMEOUT;
use crate::run::{Run, Step};

/// One call. Ask `wait` or `step` before each try, and report how the try ended.
#[pyclass(subclass, module = "doggedly._native")]
pub struct Call {
    /// None once the call is over.
    pub run: Option<Run>,
    /// An `Attempt` has been handed out, and has not reported yet.
    pub in_attempt: bool,
    pub held_back: HeldBack,
}

impl From<Run> for Call {
    #[inline]
    fn from(run: Run) -> Self {
        Self { run: Some(run), in_attempt: false, held_back: HeldBack(false) }
    }
}

impl Call {
    #[inline]
    pub fn run(&mut self) -> PyResult<&mut Run> {
        self.run.as_mut().ok_or_else(over)
    }
}

fn over() -> PyErr {
    PyRuntimeError::new_err("the call is over")
}

#[pymethods]
impl Call {
    /// Blocks until a try may leave. False if the call has stopped instead.
    fn wait(&mut self, py: Python<'_>) -> PyResult<bool> {
        self.run()?.wait(py)
    }

    /// True to try, False to stop; or else what to wait for before asking again: seconds, an
    /// awaitable, or None for a slot.
    fn step<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self.run()?.step(py)? {
            Step::Go => true.into_bound_py_any(py),
            Step::Stop => false.into_bound_py_any(py),
            Step::Sleep(seconds) => seconds.into_bound_py_any(py),
            Step::Await(hook) => Ok(hook.into_bound(py)),
            Step::Slot => Ok(py.None().into_bound(py)),
        }
    }

    /// Has `callback` called, on any thread, when a slot may be free. Returns the longest wait.
    #[pyo3(signature = (callback, /))]
    fn on_slot(&mut self, callback: Py<PyAny>) -> PyResult<Option<f64>> {
        Ok(self.run()?.on_slot(callback))
    }

    /// The seconds that the try in flight has left, if it has a limit. Never zero.
    #[getter]
    pub fn time_left(&self) -> Option<f64> {
        Some(self.run.as_ref()?.time_left()?.max(SHORTEST_TIMEOUT).as_secs_f64())
    }

    /// Whether the try in flight is past its limit.
    #[getter]
    fn is_overdue(&self) -> bool {
        self.run.as_ref().and_then(Run::time_left) == Some(Duration::ZERO)
    }

    /// Reports a result. False if `until` refuses it.
    #[pyo3(signature = (result, /))]
    fn returned(&mut self, result: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.run()?.returned(result)
    }

    /// Reports an exception.
    #[pyo3(signature = (error, /))]
    fn failed(&mut self, error: &Bound<'_, PyBaseException>) -> PyResult<()> {
        self.run()?.failed(error)
    }

    /// Ends a call that has stopped: returns the fallback or the response, or raises.
    pub fn outcome<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.run.take().ok_or_else(over)?.outcome(py)
    }

    /// Gives back whatever the call holds.
    pub fn close(&mut self) {
        self.run = None;
    }

    /// The seconds after which the try in flight is to be hedged, if that is known yet.
    #[getter]
    fn hedge_delay(&mut self) -> PyResult<Option<f64>> {
        let hedge = self.run()?.retrier.get().hedge.as_ref();
        Ok(hedge.and_then(|hedge| hedge.delay()).map(|delay| delay.as_secs_f64()))
    }

    /// The call for a second copy of the try in flight, if one can be afforded.
    fn hedged(&mut self, py: Python<'_>) -> PyResult<Option<Self>> {
        Ok(self.run()?.hedged(py)?.map(Self::from))
    }

    /// Reports that one of the copies has returned.
    fn race_won(&mut self) -> PyResult<()> {
        let run = self.run()?;
        run.retrier.get().hedge.iter().for_each(|hedge| hedge.observe(clock::now() - run.started));
        Ok(())
    }

    /// Whether a loop over `attempts()` has another turn.
    fn goes_on(&mut self) -> PyResult<bool> {
        self.held_back.0 = false;
        if self.in_attempt {
            self.close();
            return Err(PyRuntimeError::new_err("put the work inside `with attempt:`"));
        }
        Ok(self.run.is_some())
    }

    /// The `Attempt` for the try that was just begun. `limit` is entered and left with it.
    #[pyo3(signature = (limit, /))]
    fn attempt(this: &Bound<'_, Self>, limit: Option<Py<PyAny>>) -> PyResult<Attempt> {
        let mut call = this.try_borrow_mut()?;
        call.in_attempt = true;
        Ok(Attempt { number: call.run()?.engine.attempts(), call: this.clone().unbind(), limit })
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(this: &Bound<'_, Self>) -> PyResult<Option<Attempt>> {
        let mut call = this.try_borrow_mut()?;
        if !call.goes_on()? {
            return Ok(None);
        }
        if !call.wait(this.py()).inspect_err(|_| call.close())? {
            call.outcome(this.py())?;
        }
        drop(call);
        Self::attempt(this, None).map(Some)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.run.as_ref().map_or(Ok(()), |run| run.traverse(&visit))
    }

    fn __clear__(&mut self) {
        self.close();
    }
}
