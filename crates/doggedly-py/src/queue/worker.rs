//! The worker loop on a thread of its own, which never takes the GIL. Python's threads or tasks
//! fetch tries from an inbox, call the handler themselves, and report back.

use std::io;
use std::num::NonZeroU32;
use std::os::fd::RawFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use doggedly_core::{Policy, Record};
use doggedly_queue::{Control, Ended, Job, Options, Queue, StoreError};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::attempt::Try;
use super::inbox::{Failed, Inbox, Message, Taken};
use super::{Connection, OfThisProcess, counts_as_dict, raise};
use crate::policy::{parsed, refusal};
use crate::retrier::Retrier;

/// One call of `Queue.work`.
#[pyclass(frozen, module = "doggedly._native.queue")]
pub struct Worker {
    running: OfThisProcess<(Arc<Inbox>, Control)>,
    retrier: Py<Retrier>,
}

impl Worker {
    fn running(&self) -> PyResult<&(Arc<Inbox>, Control)> {
        self.running.get().ok_or_else(|| {
            PyValueError::new_err("a forked child cannot go on with its parent's work")
        })
    }
}

#[pymethods]
impl Worker {
    /// `options` are a policy's keys and `on`.
    #[new]
    fn new(
        connection: &Connection,
        policy: Option<&Bound<'_, PyAny>>,
        options: &Bound<'_, PyDict>,
        concurrency: NonZeroU32,
        rate: Option<&Bound<'_, PyAny>>,
        forever: bool,
        skip_waits: bool,
    ) -> PyResult<Self> {
        let py = options.py();
        let retrier = Retrier::build(policy, Some(options), false)?;
        let policy =
            if skip_waits { without_waits(&retrier.policy)? } else { retrier.policy.clone() };
        let mut options = Options { forever, may_block: true, ..Options::for_queue(policy) };
        options.limits.concurrency = concurrency;
        options.limits.rate = rate.map(|rate| parsed("rate", rate, str::parse)).transpose()?;

        let batch = connection.with(py, Queue::for_worker)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let (inbox, control) = (Arc::new(Inbox::default()), Control::default());
        let running = OfThisProcess::new((inbox.clone(), control.clone()));
        std::thread::Builder::new().name("doggedly".into()).spawn(move || {
            let work = || runtime.block_on(batch.work(&*inbox, options, &control));
            let ending = panic::catch_unwind(AssertUnwindSafe(work));
            drop(batch);
            let ending =
                ending.unwrap_or_else(|_| Err(io::Error::other("the worker panicked").into()));
            inbox.end(ending.map(|report| report.counts));
        })?;
        Ok(Self { running, retrier: Py::new(py, retrier)? })
    }

    /// The next `Try` or `Judged`. None if there is none for now, and False if none will come.
    fn take<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (inbox, control) = self.running()?;
        loop {
            return match inbox.take() {
                Taken::NothingYet => py.None().into_bound_py_any(py),
                Taken::NoMore => false.into_bound_py_any(py),
                // The loop has given this try up, and would not hear how it went.
                Taken::Message(Message::Try(_, report)) if report.is_closed() => continue,
                Taken::Message(Message::Try(attempt, report)) => {
                    Try::new(attempt, self.retrier.clone_ref(py), control.clone(), report)
                        .into_bound_py_any(py)
                }
                Taken::Message(Message::Judged(job, failed, ended)) => {
                    judged(py, &job, failed, ended)?.into_bound_py_any(py)
                }
            };
        }
    }

    /// For a thread: waits a moment for something to take.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.running()?.0.wait(py)
    }

    /// For an event loop: a descriptor from which to read a byte, and then take all there is.
    fn bell(&self) -> PyResult<RawFd> {
        Ok(self.running()?.0.bell()?)
    }

    /// Whether the loop has ended and let go of the queue.
    #[getter]
    fn is_over(&self) -> bool {
        self.running.get().is_none_or(|(inbox, _)| inbox.lock().ending.is_some())
    }

    /// The counts at the end, or the error.
    fn ending<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let ending = match &self.running()?.0.lock().ending {
            Some(Ok(counts)) => Ok(counts.clone()),
            Some(Err(error)) => Err(StoreError::Output(io::Error::other(error.to_string()))),
            None => return Err(PyValueError::new_err("the work has not ended")),
        };
        counts_as_dict(py, &ending.map_err(|error| raise(py, &error))?)
    }

    fn stop(&self) {
        self.running.get().inspect(|(_, control)| control.stop());
    }

    fn abort(&self) {
        self.running.get().inspect(|(_, control)| control.abort());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.abort();
    }
}

/// For `doggedly.testing.no_wait`.
fn without_waits(policy: &Policy) -> PyResult<Policy> {
    let mut settings = policy.settings().clone();
    let given = settings.entries().into_iter().map(|(key, _)| key);
    for key in given.chain(["wait".into(), "jitter".into()]) {
        match key.rsplit('.').next() {
            Some("wait") => settings.set(&key, "0").map_err(refusal)?,
            Some("jitter") => settings.set(&key, "none").map_err(refusal)?,
            _ => {}
        }
    }
    settings.build().map_err(refusal)
}

/// The log record of a failed try, its message, its wait in seconds and its exception.
type Judged<'py> = (Bound<'py, PyAny>, String, f64, Option<Py<PyBaseException>>);

fn judged<'py>(
    py: Python<'py>,
    job: &Job,
    failed: Option<Failed>,
    ended: Ended,
) -> PyResult<Judged<'py>> {
    let (final_state, wait) = ended.fate.for_record();
    let millis = |span: Duration| span.as_millis().try_into().unwrap_or(u64::MAX);
    let record = Record {
        time: SystemTime::now(),
        request_id: job.id().into(),
        status: failed.as_ref().and_then(|failed| failed.status),
        error_type: ended.kind,
        attempt: ended.attempt,
        wait_ms: millis(wait),
        elapsed_ms: failed.as_ref().map_or(0, |failed| millis(failed.elapsed)),
        final_state,
        ..Record::default()
    };
    let record = pythonize::pythonize(py, &record)?;
    let (message, error) = failed.map(|failed| (failed.message, failed.error)).unzip();
    Ok((record, message.unwrap_or_default(), wait.as_secs_f64(), error))
}
