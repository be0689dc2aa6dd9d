//! What the Python package hands down to the extension when it is imported.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::interpreter::invoke_with;

/// A function or a class of the package.
#[derive(FromPyObject)]
pub struct Callable(Py<PyAny>);

impl Callable {
    #[inline]
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        args: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        invoke_with(self.0.bind(py), args)
    }

    /// Makes an exception of this class.
    pub fn error<'py>(
        &self,
        py: Python<'py>,
        args: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
    ) -> PyErr {
        self.call(py, args).map_or_else(|fault| fault, PyErr::from_value)
    }
}

/// `doggedly._setup` says what each of these is.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Package {
    pub get_scope: Callable,
    pub set_scope: Callable,
    pub reset_scope: Callable,
    pub get_failed: Callable,
    pub set_failed: Callable,
    pub reset_failed: Callable,
    pub get_marked: Callable,
    pub get_skipped: Callable,
    pub get_blocks: Callable,
    pub frames: Py<PyDict>,
    pub wrappers: Vec<Py<PyAny>>,
    pub unreadable: Py<PyDict>,
    pub installed: Py<PyList>,
    pub any_spent: Callable,

    pub observe: Callable,
    pub observe_unmet: Callable,
    pub leave_mark: Callable,
    pub release_locals: Callable,
    pub gave_up: Callable,
    pub circuit_open: Callable,
    #[cfg(feature = "queue")]
    pub queue_error: Callable,

    pub logger: Callable,
    pub event: Callable,
    pub report: Callable,
    pub hook_failed: Callable,

    pub is_async: Callable,
    pub slot_signal: Callable,
    pub drive_from: Callable,
    pub ways_on: Callable,
    pub async_attempts: Callable,
}

static PACKAGE: OnceLock<Package> = OnceLock::new();

#[inline]
pub fn get() -> &'static Package {
    PACKAGE.get().expect("importing the extension imports the package, which sets it up")
}

#[pyfunction]
#[pyo3(signature = (**parts))]
pub fn set_up(parts: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
    if let Some(parts) = parts {
        // A package that is imported a second time keeps the first one's parts.
        let _ = PACKAGE.set(parts.extract()?);
    }
    Ok(())
}
