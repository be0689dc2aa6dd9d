//! A write that is neither an HTTP request nor SQL: a command, or a remote procedure call.

use std::sync::{Mutex, MutexGuard, PoisonError};

use doggedly_core as engine;
use doggedly_core::{Policy, Work};
use pyo3::prelude::*;

use crate::observation::Observation;
use crate::scope::{Scope, refusal};

/// A write that is about to be sent. It counts as applied until a report says otherwise.
///
/// The thread that sends it and the one that ends the attempt may both report on it.
#[pyclass(frozen, module = "doggedly._native")]
pub struct Write(Mutex<(engine::Write, bool)>);

impl Write {
    /// The write, and whether it may be applied.
    fn state(&self) -> MutexGuard<'_, (engine::Write, bool)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ended(&self, may_be_applied: bool) {
        let (write, known) = &mut *self.state();
        *known = may_be_applied;
        write.ended(may_be_applied);
    }
}

#[pymethods]
impl Write {
    /// Raises if it must not be sent.
    #[new]
    #[pyo3(signature = (scope, name, /))]
    fn new(py: Python<'_>, scope: &Scope, name: &str) -> PyResult<Self> {
        let write = scope.engine.write(name).map_err(|stopped| refusal(py, stopped))?;
        Ok(Self(Mutex::new((write, true))))
    }

    #[getter]
    fn may_be_applied(&self) -> bool {
        self.state().1
    }

    /// Reports that it has changed nothing.
    fn undone(&self) {
        self.ended(false);
    }

    /// Reports the failure that it ended in, which may show that it was turned away.
    #[pyo3(signature = (seen, /))]
    fn failed(&self, seen: &Observation) {
        self.ended(Work::write().may_be_applied(&Policy::default(), &seen.failure));
    }
}
