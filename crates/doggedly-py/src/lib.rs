//! The Python bindings of doggedly: the extension `doggedly._native`.

mod attempts;
mod blocking;
mod call;
mod call_scopes;
mod context;
mod database;
mod ending;
mod first_attempt;
mod foreign;
mod headers;
mod interpreter;
mod observation;
mod options;
mod package;
mod policy;
#[cfg(feature = "proxies")]
mod proxies;
#[cfg(feature = "queue")]
mod queue;
mod recent;
mod report;
mod request;
mod retrier;
mod scope;
mod slots;
mod state;
mod surroundings;
mod upstream;
mod verdict;
mod watch;
mod write;

use pyo3::prelude::*;

/// Runs the `doggedly` program, and returns its exit status.
#[cfg(feature = "program")]
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    use std::io::Write;

    py.detach(|| {
        let status = doggedly_cli::main(arguments);
        // Rust flushes when its own `main` returns. A closed pipe is no news by now.
        let _ = std::io::stdout().flush();
        status
    })
}

#[pymodule(gil_used = false)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<attempts::Attempt>()?;
    module.add_class::<attempts::Attempts>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<database::Database>()?;
    module.add_class::<database::DatabaseCode>()?;
    module.add_class::<database::InFlight>()?;
    module.add_class::<first_attempt::FirstAttempt>()?;
    module.add_class::<observation::Observation>()?;
    module.add_class::<policy::Policy>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<retrier::Retrier>()?;
    module.add_class::<scope::HandOff>()?;
    module.add_class::<scope::Scope>()?;
    module.add_class::<surroundings::Tally>()?;
    module.add_class::<upstream::Upstream>()?;
    module.add_class::<verdict::Verdict>()?;
    module.add_class::<verdict::Watched>()?;
    module.add_class::<watch::Watch>()?;
    module.add_class::<write::Write>()?;
    module.add_function(wrap_pyfunction!(database::type_modified, module)?)?;
    module.add_function(wrap_pyfunction!(observation::is_transient, module)?)?;
    module.add_function(wrap_pyfunction!(package::set_up, module)?)?;
    module.add_function(wrap_pyfunction!(retrier::attempts, module)?)?;
    module.add_function(wrap_pyfunction!(scope::current, module)?)?;
    module.add_function(wrap_pyfunction!(scope::leave, module)?)?;
    module.add_function(wrap_pyfunction!(scope::remaining, module)?)?;
    module.add_function(wrap_pyfunction!(scope::watched_scope, module)?)?;
    module.add_function(wrap_pyfunction!(surroundings::cap_attempts, module)?)?;
    module.add_function(wrap_pyfunction!(surroundings::expect_surroundings, module)?)?;
    context::watch_for_forks(module)?;
    #[cfg(feature = "program")]
    module.add_function(wrap_pyfunction!(main, module)?)?;
    #[cfg(feature = "proxies")]
    proxies::register(module)?;
    #[cfg(feature = "queue")]
    queue::register(module)?;
    Ok(())
}
