//! What surrounds a call: a test that skips waits, an `idempotent` block, a fork.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use doggedly::clock;
use doggedly_core::Rng;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyList};

use crate::{package, surroundings};

/// Clients read a timeout of zero as "do not block", or refuse it.
pub const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1);

static FORKS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The state of the jitter's generator, and the [`forks`] at which it was seeded.
    static SEED: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
}

/// Whether a test has asked to skip waits. If so, this one is recorded.
pub fn skips_wait(py: Python<'_>, seconds: f64) -> PyResult<bool> {
    let is_skipping = is_skipping_waits(py)?;
    // Another thread may have just switched it off.
    if is_skipping && let Ok(waits) = package::get().get_skipped.call(py, ())?.cast::<PyList>() {
        waits.append(seconds)?;
    }
    Ok(is_skipping)
}

pub fn is_skipping_waits(py: Python<'_>) -> PyResult<bool> {
    Ok(surroundings::are_in_use() && !package::get().get_skipped.call(py, ())?.is_none())
}

/// What an enclosing `with doggedly.idempotent()` says.
pub fn marked(py: Python<'_>) -> PyResult<Option<bool>> {
    package::get().get_marked.call(py, ())?.extract()
}

/// Lends this thread's generator.
pub fn with_rng<T>(draw: impl FnOnce(&mut Rng) -> T) -> T {
    let own = SEED.get().filter(|(_, seeded_at)| *seeded_at == forks());
    let mut rng = own.map_or_else(clock::rng, |(seed, _)| Rng::with_seed(seed));
    let drawn = draw(&mut rng);
    SEED.set(Some((rng.get_seed(), forks())));
    drawn
}

/// How many forks lie between this process and the one that imported the package.
pub fn forks() -> u64 {
    FORKS.load(Relaxed)
}

#[pyfunction]
fn forked() {
    FORKS.fetch_add(1, Relaxed);
}

pub fn watch_for_forks(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    if let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? {
        let hook = [("after_in_child", wrap_pyfunction!(forked, module)?)].into_py_dict(py)?;
        register.call((), Some(&hook))?;
    }
    Ok(())
}
