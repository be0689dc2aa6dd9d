//! What surrounds a call: the clock, an outer time limit, a test that skips waits, a fork.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use doggedly::clock;
use doggedly_core::{Rng, Tick};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyList};

use crate::interpreter::{Imported, clean_up};

static SET_SCOPE: Imported = Imported::new("doggedly._context", "scope.set");
static RESET_SCOPE: Imported = Imported::new("doggedly._context", "scope.reset");
static GET_SCOPE: Imported = Imported::new("doggedly._context", "scope.get");
static GET_SKIPPED: Imported = Imported::new("doggedly._context", "skipped.get");
static GET_MARKED: Imported = Imported::new("doggedly._context", "marked.get");

/// Clients read a timeout of zero as "do not block", or refuse it.
pub const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1);

/// Many programs set no time limit, and need never look for one.
static ANY_SCOPE: AtomicBool = AtomicBool::new(false);
static FORKS: AtomicU64 = AtomicU64::new(0);
/// The state of the jitter's generator, or zero before it is seeded.
static SEED: AtomicU64 = AtomicU64::new(0);

/// The time limit of a try. Tasks started in the try inherit it, and some outlive the try.
#[pyclass(frozen, module = "doggedly._native")]
struct Scope {
    cut: Tick,
    open: AtomicBool,
}

/// Makes a time limit known to all that is called until this is dropped.
pub struct Entered {
    scope: Py<Scope>,
    token: Py<PyAny>,
}

impl Entered {
    pub fn new(py: Python<'_>, cut: Tick) -> PyResult<Self> {
        ANY_SCOPE.store(true, Relaxed);
        let scope = Py::new(py, Scope { cut, open: AtomicBool::new(true) })?;
        let token = SET_SCOPE.get(py)?.call1((&scope,))?.unbind();
        Ok(Self { scope, token })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.scope.get().open.store(false, Relaxed);
        clean_up(|py| {
            // This fails for a coroutine that is collected elsewhere; a closed scope does no harm.
            let _ = RESET_SCOPE.get(py).and_then(|reset| reset.call1((&self.token,)));
        });
    }
}

/// When the enclosing try must end.
pub fn outer_limit(py: Python<'_>) -> PyResult<Option<Tick>> {
    if !ANY_SCOPE.load(Relaxed) {
        return Ok(None);
    }
    let scope = GET_SCOPE.get(py)?.call0()?;
    if scope.is_none() {
        return Ok(None);
    }
    let scope = scope.cast::<Scope>()?.get();
    Ok(scope.open.load(Relaxed).then_some(scope.cut))
}

/// The seconds that the current try has left before its `attempt_timeout` or a `deadline`, an outer
/// policy's included; None if it has no limit. It is 0.0 once the time is up.
#[pyfunction]
pub fn remaining(py: Python<'_>) -> PyResult<Option<f64>> {
    Ok(outer_limit(py)?.map(|cut| clock::until(cut).as_secs_f64()))
}

/// The engine's clock, in nanoseconds.
#[pyfunction]
pub fn now() -> u64 {
    clock::now().0
}

/// Whether a test has asked to skip waits. If so, this one is recorded.
pub fn skips_wait(py: Python<'_>, seconds: f64) -> PyResult<bool> {
    let skipped = GET_SKIPPED.get(py)?.call0()?;
    if skipped.is_none() {
        return Ok(false);
    }
    skipped.cast::<PyList>()?.append(seconds)?;
    Ok(true)
}

pub fn is_skipping_waits(py: Python<'_>) -> PyResult<bool> {
    Ok(!GET_SKIPPED.get(py)?.call0()?.is_none())
}

/// What an enclosing `with doggedly.idempotent()` says.
pub fn marked(py: Python<'_>) -> PyResult<Option<bool>> {
    GET_MARKED.get(py)?.call0()?.extract()
}

/// Lends the process's generator. The GIL keeps two threads from drawing the same numbers.
pub fn with_rng<T>(_py: Python<'_>, draw: impl FnOnce(&mut Rng) -> T) -> T {
    let mut rng = match SEED.load(Relaxed) {
        0 => clock::rng(),
        seed => Rng::with_seed(seed),
    };
    let drawn = draw(&mut rng);
    SEED.store(rng.get_seed(), Relaxed);
    drawn
}

/// How many forks lie between this process and the one that imported the package.
pub fn forks() -> u64 {
    FORKS.load(Relaxed)
}

#[pyfunction]
fn forked() {
    FORKS.fetch_add(1, Relaxed);
    SEED.store(0, Relaxed);
}

pub fn watch_for_forks(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    if let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? {
        let hook = [("after_in_child", wrap_pyfunction!(forked, module)?)].into_py_dict(py)?;
        register.call((), Some(&hook))?;
    }
    Ok(())
}
