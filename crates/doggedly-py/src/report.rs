//! How a call tells the log and the hooks of its failures.

use std::time::{Duration, SystemTime};

use doggedly::shared::Shared;
use doggedly_core::{FinalState, Reason, Record, Redactor, format_duration};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pythonize::pythonize;

use crate::context;
use crate::ending::{Ended, Outcome};
use crate::interpreter::{Imported, invoke_with};
use crate::options::Given;
use crate::run::Run;

static LOGGER: Imported = Imported::new("doggedly._report", "logger");

const DEBUG: u8 = 10;
const WARNING: u8 = 30;
const ERROR: u8 = 40;

impl Run {
    pub fn announce_retry(&mut self, py: Python<'_>, wait: Duration) -> PyResult<()> {
        self.announce(py, WARNING, FinalState::Retry, wait)
    }

    pub fn announce_stop(&mut self, py: Python<'_>, reason: Reason, attempts: u32) -> PyResult<()> {
        // A 404 that nobody thought of retrying is an ordinary answer.
        let is_answer = matches!(self.last(), Some(Ended { outcome: Outcome::Response(_), .. }));
        let is_ordinary = is_answer && reason == Reason::Permanent && attempts == 1;
        let level = if is_ordinary { DEBUG } else { ERROR };
        self.announce(py, level, FinalState::Stopped(reason), Duration::ZERO)
    }

    fn announce(
        &mut self,
        py: Python<'_>,
        level: u8,
        state: FinalState,
        wait: Duration,
    ) -> PyResult<()> {
        static EVENT: Imported = Imported::new("doggedly._report", "Event");
        static REPORT: Imported = Imported::new("doggedly._report", "report");
        let hook = if state == FinalState::Retry { Given::OnRetry } else { Given::OnGiveUp };
        let hook = self.retrier.get().given(py, hook).cloned();
        if hook.is_none() && !is_logged(py, level)? {
            return Ok(());
        }
        let record = self.record(py, state, wait)?;
        let outcome = &self.last().expect("a try has failed").outcome;
        let cause = match (record.status, outcome) {
            (Some(status), _) => format!("HTTP {status}"),
            // Only the class: a message may quote anything, arguments and secrets included.
            (None, Outcome::Raised(error)) => error.bind(py).get_type().name()?.to_string(),
            (None, _) => "result not as wanted".to_owned(),
        };
        let kind = record.error_type.map(|kind| format!("{kind}, ")).unwrap_or_default();
        let message = match state {
            FinalState::Stopped(reason) => {
                let summary = self.summary(reason, record.attempt);
                format!("{}: {summary} ({kind}{cause})", record.endpoint)
            }
            _ => format!(
                "{}: try {} failed ({kind}{cause}); retrying in {}",
                record.endpoint,
                record.attempt,
                format_duration(wait)
            ),
        };
        let fields = pythonize(py, &record)?;
        let raised = matches!(outcome, Outcome::Raised(_));
        let event = EVENT.call(py, (fields, wait.as_secs_f64(), outcome.object(), raised))?;
        let rest = REPORT.call(py, (event, level, message, hook))?;
        self.trouble().hook = (!rest.is_none()).then(|| rest.unbind());
        Ok(())
    }

    fn record(
        &mut self,
        py: Python<'_>,
        state: FinalState,
        wait: Duration,
    ) -> PyResult<Record<'static>> {
        let id = *self
            .trouble()
            .request_id
            .get_or_insert_with(|| context::with_rng(py, |rng| rng.u64(..)));
        let (ended, attempt) = (self.last().expect("a try has failed"), self.engine.attempts());
        let mut record = Record {
            time: SystemTime::now(),
            request_id: format!("{id:016x}").into(),
            status: ended.status,
            error_type: (attempt > 0).then_some(ended.kind),
            attempt,
            wait_ms: wait.as_millis().try_into().unwrap_or(u64::MAX),
            elapsed_ms: ended.elapsed.as_millis().try_into().unwrap_or(u64::MAX),
            final_state: state,
            ..Record::default()
        };
        let redactor = Redactor::new();
        let url = self.request.as_ref().map(|(url, _)| url.bind(py).to_string());
        let url = url.as_deref();
        record.filters = url.map(|url| redactor.filters(url)).unwrap_or_default();
        record.endpoint = match (self.retrier.get().given(py, Given::Name), url) {
            (Some(name), _) => name.to_string(),
            (None, Some(url)) => redactor.endpoint(url).into_owned(),
            (None, None) => {
                enclosing_function(ended.outcome.object().bind(py)).unwrap_or("block".to_owned())
            }
        }
        .into();
        Ok(record)
    }
}

/// The function that holds the `with attempt:` block where an error was caught.
fn enclosing_function(error: &Bound<'_, PyAny>) -> PyResult<String> {
    let frame = error.getattr("__traceback__")?.getattr("tb_frame")?;
    let module = frame.getattr("f_globals")?.get_item("__name__")?;
    Ok(format!("{module}.{}", frame.getattr("f_code")?.getattr("co_name")?))
}

fn is_logged(py: Python<'_>, level: u8) -> PyResult<bool> {
    static IS_ENABLED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let is_enabled = IS_ENABLED.get_or_try_init(py, || {
        LOGGER.call(py, ())?.getattr(intern!(py, "isEnabledFor")).map(Bound::unbind)
    });
    // Importing `logging` fails if descriptors have run out, which must not hide that very error.
    is_enabled
        .map_or(Ok(false), |is_enabled| invoke_with(is_enabled.bind(py), (level,))?.is_truthy())
}

/// Logs that Redis has gone away, if that is news.
pub fn pass_on_warning(py: Python<'_>, shared: &Shared) -> PyResult<()> {
    if let Some(warning) = shared.take_warning() {
        invoke_with(&LOGGER.call(py, ())?.getattr("warning")?, ("%s", warning))?;
    }
    Ok(())
}
