//! The worker loop on a thread of its own, which never takes the GIL. Python's threads or tasks
//! fetch tries from an inbox, call the handler themselves, and report back.

use std::collections::VecDeque;
use std::io;
use std::num::NonZeroU32;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use doggedly::clock;
use doggedly_core::{Failure, FinalState, Hints, Policy, Record, Tick, Work};
use doggedly_queue::{
    Attempt, Control, Counts, Ended, Fate, Handler, Job, Options, Outcome, Queue, StoreError,
    handler_failed, handler_work,
};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::sync::oneshot;

use super::{Connection, OfThisProcess, counts_as_dict, raise};
use crate::context::Entered;
use crate::observation::Observation;
use crate::policy::{parsed, refusal};
use crate::retrier::Retrier;

/// A thread that waits looks at Python's signals this often.
const SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// What Python said of a failed try.
struct Failed {
    error: Py<PyBaseException>,
    message: String,
    status: Option<u16>,
    elapsed: Duration,
}

type Report = (Outcome, Option<Failed>);

enum Message {
    Try(Attempt, oneshot::Sender<Report>),
    Judged(Job, Option<Failed>, Ended),
}

#[derive(Default)]
struct Inbox {
    contents: Mutex<Contents>,
    changed: Condvar,
}

#[derive(Default)]
struct Contents {
    messages: VecDeque<Message>,
    ending: Option<Result<Counts, StoreError>>,
}

impl Inbox {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, message: Message) {
        self.lock().messages.push_back(message);
        self.changed.notify_one();
    }

    /// Waits a short while at most for `ready`, and says whether it came.
    fn wait(&self, py: Python<'_>, ready: fn(&Contents) -> bool) -> PyResult<bool> {
        let came = py.detach(|| {
            let waited =
                self.changed.wait_timeout_while(self.lock(), SIGNAL_CHECKS, |now| !ready(now));
            ready(&waited.unwrap_or_else(PoisonError::into_inner).0)
        });
        py.check_signals().map(|()| came)
    }
}

impl Handler for Inbox {
    type Ready = ();
    type Note = Option<Failed>;

    fn work(&self, _: &Job) -> Work {
        handler_work()
    }

    async fn ready(&self, _: &Job) -> Option<()> {
        Some(())
    }

    async fn run(&self, attempt: Attempt, (): ()) -> Report {
        let (report, reported) = oneshot::channel();
        self.post(Message::Try(attempt, report));
        let abandoned = |_| (Outcome::Fatal(io::Error::other("a handler was interrupted")), None);
        reported.await.unwrap_or_else(abandoned)
    }

    fn ended(&self, job: &Job, failed: Option<Option<Failed>>, ended: &Ended) {
        if ended.fate != Fate::Done {
            self.post(Message::Judged(job.clone(), failed.flatten(), *ended));
        }
    }
}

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
        let mut options = Options { forever, ..Options::for_queue(policy) };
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
            inbox.lock().ending = Some(ending.map(|report| report.counts));
            inbox.changed.notify_all();
        })?;
        Ok(Self { running, retrier: Py::new(py, retrier)? })
    }

    /// The next `Try` or `Judged`. None if there is none for now, and False if none will come.
    fn take<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        loop {
            let mut contents = self.running()?.0.lock();
            let (message, is_over) = (contents.messages.pop_front(), contents.ending.is_some());
            drop(contents);
            return match message {
                None => is_over.then_some(false).into_bound_py_any(py),
                // The loop has given this try up, and would not hear how it went.
                Some(Message::Try(_, report)) if report.is_closed() => continue,
                Some(Message::Try(attempt, report)) => {
                    let (retrier, report) = (self.retrier.clone_ref(py), Some(report));
                    Try { attempt, retrier, report, started: clock::now(), limit: None }
                        .into_bound_py_any(py)
                }
                Some(Message::Judged(job, failed, ended)) => {
                    judged(py, &job, failed, ended)?.into_bound_py_any(py)
                }
            };
        }
    }

    /// Waits a moment for something to take, and says whether it came.
    fn wait(&self, py: Python<'_>) -> PyResult<bool> {
        self.running()?
            .0
            .wait(py, |contents| !contents.messages.is_empty() || contents.ending.is_some())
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
    let (final_state, wait) = match ended.fate {
        Fate::Done => (FinalState::Done, Duration::ZERO),
        Fate::Retry { wait } => (FinalState::Retry, wait),
        Fate::Stop(reason) => (FinalState::Stopped(reason), Duration::ZERO),
    };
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

/// A try for the handler to make. Report it exactly once.
#[pyclass(module = "doggedly._native.queue")]
struct Try {
    attempt: Attempt,
    retrier: Py<Retrier>,
    report: Option<oneshot::Sender<Report>>,
    started: Tick,
    limit: Option<Entered>,
}

impl Try {
    fn report(&mut self, outcome: Outcome, failed: Option<Failed>) {
        self.limit = None;
        // After an abort nobody listens.
        if let Some(report) = self.report.take() {
            let _ = report.send((outcome, failed));
        }
    }

    fn observe(&self, error: &Bound<'_, PyBaseException>) -> PyResult<Failure> {
        let retrier = self.retrier.get();
        // Nothing shows that a handler would send the same key again, so none is looked for.
        let seen = Observation::of(error, None)?;
        Ok(seen.into_failure(&retrier.policy, self.started, retrier.wants(error)?))
    }
}

#[pymethods]
impl Try {
    #[getter]
    fn id(&self) -> &str {
        self.attempt.job.id()
    }

    #[getter]
    fn attempt(&self) -> u32 {
        self.attempt.number
    }

    /// The seconds after which to cut the try, if any.
    #[getter]
    fn timeout(&self) -> Option<f64> {
        self.attempt.timeout.map(|timeout| timeout.as_secs_f64())
    }

    /// Makes the try's time limit known in this context, and returns the payload's JSON.
    fn begin(&mut self, py: Python<'_>) -> PyResult<std::borrow::Cow<'_, str>> {
        self.limit = self
            .attempt
            .timeout
            .map(|timeout| Entered::new(py, self.started + timeout))
            .transpose()?;
        Ok(String::from_utf8_lossy(self.attempt.job.payload()))
    }

    fn done(&mut self) {
        self.report(Outcome::Done { result: Default::default(), hints: Hints::default() }, None);
    }

    /// If the user's own `on` raises, the job fails as `other`, and that error is raised after.
    fn failed(
        &mut self,
        error: &Bound<'_, PyBaseException>,
        class: &str,
        message: &[u8],
    ) -> PyResult<()> {
        let observed = self.observe(error);
        let failure = *observed.as_ref().unwrap_or(&Failure::of(doggedly_core::Kind::Other));
        let mut outcome = handler_failed(failure, &String::from_utf8_lossy(message));
        let Outcome::Failed { details, .. } = &mut outcome else { unreachable!("it is a failure") };
        // Added after redaction, which would take `KeyError:` for the name of a secret.
        let colon = if details.excerpt.is_empty() { "" } else { ": " };
        details.excerpt = format!("{class}{colon}{}", details.excerpt);
        let (message, status) = (details.excerpt.clone(), details.status);
        let elapsed = clock::now() - self.started;
        self.report(
            outcome,
            Some(Failed { error: error.clone().unbind(), message, status, elapsed }),
        );
        observed.map(drop)
    }

    /// The handler's work never began.
    fn unsent(&mut self) {
        self.report(Outcome::Unsent, None);
    }

    /// Counts the try as one that died with its worker, and stops the worker.
    fn abandon(&mut self) {
        (self.limit, self.report) = (None, None);
    }
}
