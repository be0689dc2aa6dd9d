//! What a decorator, a loop or an adapter takes beside a policy's own keys.

use pyo3::exceptions::{PyBaseException, PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple, PyType};

use crate::blocking::is_coroutine;
use crate::interpreter::{Imported, invoke_with, wrong_type};

/// An option, by its place in [`GIVEN`].
#[derive(Clone, Copy)]
pub enum Given {
    On,
    Until,
    Fallback,
    OnRetry,
    OnGiveUp,
    Name,
    Hedge,
}

pub const GIVEN: [&str; 7] = ["on", "until", "fallback", "on_retry", "on_give_up", "name", "hedge"];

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
pub fn checked<'py>(option: &str, value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static IS_ASYNC: Imported = Imported::new("doggedly._callables", "is_async");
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
        "on" if is_retriable_class(&value) => Ok(value),
        "on" if value.is_instance_of::<PyType>() || !value.is_callable() => {
            let classes = py.get_type::<PyTuple>().call1((&value,)).ok();
            let all_fit = |classes: &Bound<'_, PyAny>| {
                classes.cast::<PyTuple>().is_ok_and(|classes| {
                    !classes.is_empty() && classes.iter().all(|class| is_retriable_class(&class))
                })
            };
            classes.filter(all_fit).ok_or_else(|| {
                PyTypeError::new_err(
                    "on: expected subclasses of Exception, or a predicate; HTTP statuses go in \
                     statuses=, and interruptions and cancellation are never retried",
                )
            })
        }
        _ if !value.is_callable() => Err(wrong_type(option, "a function of one argument", &value)),
        "on" | "until" if IS_ASYNC.call(py, (&value,))?.is_truthy()? => {
            Err(PyTypeError::new_err(format!("{option}: a predicate cannot be async")))
        }
        _ => Ok(value),
    }
}
