//! The loop for blocking functions.

use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::call::Call;
use crate::interpreter::{Imported, invoke, invoke_with, sleep};
use crate::run::{Run, Step};

impl Run {
    /// Blocks until a try may leave. False if the call has stopped instead.
    #[inline]
    pub fn wait(&mut self, py: Python<'_>) -> PyResult<bool> {
        static SLOT_SIGNAL: Imported = Imported::new("doggedly._waiting", "slot_signal");
        loop {
            match self.step(py)? {
                Step::Go => return Ok(true),
                Step::Stop => return Ok(false),
                Step::Sleep(seconds) => sleep(py, seconds)?,
                Step::Slot => {
                    let (wake, block) = SLOT_SIGNAL.call(py, ())?.extract()?;
                    invoke_with(&block, (true, self.on_slot(wake).unwrap_or(-1.0)))?;
                }
                Step::Await(_) => {
                    return Err(PyTypeError::new_err(
                        "a hook is async, which only asynchronous work can await",
                    ));
                }
            }
        }
    }

    /// Calls `function` until the call ends. `first` is how a try that was already made ended.
    #[inline]
    pub fn make_tries<'py>(
        mut self,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
        mut first: Option<PyResult<Bound<'py, PyAny>>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static DRIVE_FROM: Imported = Imported::new("doggedly._driver", "drive_from");
        let py = function.py();
        while first.is_some() || self.wait(py)? {
            match first.take().unwrap_or_else(|| invoke(function, args, Some(kwargs))) {
                Ok(work) if is_coroutine(&work)? => {
                    self.postpone();
                    return DRIVE_FROM.call(py, (Call::from(self), work, function, args, kwargs));
                }
                Ok(result) if self.returned(&result)? => return Ok(result),
                Ok(_) => {}
                Err(error) if error.is_instance_of::<PyException>(py) => {
                    self.failed(error.into_value(py).bind(py))?;
                }
                Err(interruption) => return Err(interruption),
            }
        }
        self.outcome(py)
    }
}

/// Whether a plain function has returned work that is yet to be done, as a lambda or another
/// decorator around a coroutine function does. A future is work under way, and is just a result.
#[inline]
pub fn is_coroutine(result: &Bound<'_, PyAny>) -> PyResult<bool> {
    static COROUTINE: Imported = Imported::new("types", "CoroutineType");
    Ok(result.get_type_ptr().cast() == COROUTINE.get(result.py())?.as_ptr())
}
