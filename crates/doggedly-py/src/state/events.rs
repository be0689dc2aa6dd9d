//! What a call tells its hooks, its function for waits, the log and those who count.

use std::time::{Duration, SystemTime};

use doggedly::clock;
use doggedly_core::{Next, Record, Redactor};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;

use super::{CallState, Subject};
use crate::ending::{Ended, Outcome};
use crate::interpreter::invoke_with;
use crate::options::Given;
use crate::policy::duration;
use crate::report::{self, Report};
use crate::surroundings::Tally;
use crate::{context, package};

impl CallState {
    #[inline]
    pub(super) fn count(&self, note: impl Fn(&Tally)) {
        if !matches!(self.subject, Subject::Copy) {
            self.options.get().tallies.iter().for_each(|tally| note(tally.get()));
        }
    }

    fn hook<'py>(&self, py: Python<'py>, which: Given) -> Option<Bound<'py, PyAny>> {
        let hook = self.options.get().given(py, which);
        hook.filter(|_| !matches!(self.subject, Subject::Copy)).cloned()
    }

    /// Tells of the attempt that is about to leave.
    pub(super) fn announce_attempt(&mut self, py: Python<'_>) -> PyResult<()> {
        self.count(|tally| tally.note_attempt(self.engine.attempts() > 1));
        let Some(hook) = self.hook(py, Given::OnAttempt) else { return Ok(()) };
        self.prepare_event(py)?;
        let event = self.event(py, &self.report(py, None, Duration::ZERO, None)?)?;
        event.getattr(intern!(py, "record"))?.set_item("final_state", py.None())?;
        self.history().hook = report::deliver(event, None, Some(&hook))?;
        Ok(())
    }

    /// Ends the call, and then tells `on_success`.
    #[cold]
    pub(super) fn announce_success(
        &mut self,
        result: &Bound<'_, PyAny>,
        status: Option<u16>,
    ) -> PyResult<()> {
        let py = result.py();
        self.prepare_event(py)?;
        self.scopes.close();
        self.history().last = None;
        let report = self.report(py, None, clock::now() - self.started, status)?;
        let event = self.event(py, &Report { result: Some(result.as_unbound()), ..report })?;
        self.history().hook =
            report::deliver(event, None, self.hook(py, Given::OnSuccess).as_ref())?;
        Ok(())
    }

    /// What the caller's function says to wait after this attempt. None leaves it to the policy.
    #[cold]
    pub(super) fn ask_for_wait(
        &mut self,
        py: Python<'_>,
        ended: &Ended,
    ) -> PyResult<Option<Duration>> {
        let Some(function) = self.hook(py, Given::Wait) else { return Ok(None) };
        self.prepare_event(py)?;
        let report = self.report_of(py, ended, Next::Retry { wait: Duration::ZERO })?;
        let wait = invoke_with(&function, (self.event(py, &report)?,)).and_then(|wait| {
            (!wait.is_none()).then(|| duration("wait: the function's result", &wait)).transpose()
        });
        match wait {
            // As with a hook, it must not cost the caller the result or the original error.
            Err(fault) if fault.is_instance_of::<PyException>(py) => {
                package::get().hook_failed.call(py, (fault.into_value(py),)).map(|_| None)
            }
            wait => wait,
        }
    }

    /// Tells of a retry or of giving up.
    pub(super) fn announce(
        &mut self,
        py: Python<'_>,
        next: Next,
        unmet: Option<&Py<PyAny>>,
        message: impl FnOnce(&Report<'_>) -> PyResult<String>,
    ) -> PyResult<()> {
        let (hook, level) = match next {
            Next::Retry { .. } => (self.hook(py, Given::OnRetry), report::WARNING),
            Next::Stop(_) => (self.hook(py, Given::OnGiveUp), report::ERROR),
        };
        if hook.is_none() && !report::is_logged(py, level)? {
            return Ok(());
        }
        self.prepare_event(py)?;
        let ended = self.history.as_ref().and_then(|it| it.last.as_ref()).expect("it has failed");
        let mut report = self.report_of(py, ended, next)?;
        report.result = unmet.or(report.result);
        let is_routine =
            report.record.is_routine() && matches!(ended.outcome, Outcome::Response(_));
        let message = format!("{}: {}", report.record.endpoint, message(&report)?);
        let line = (if is_routine { report::DEBUG } else { level }, &*message);
        self.history().hook = report::deliver(self.event(py, &report)?, Some(line), hook.as_ref())?;
        Ok(())
    }

    /// Gives the call its id, and keeps the writes of the code that is about to run out of it.
    fn prepare_event(&mut self, py: Python<'_>) -> PyResult<()> {
        self.history().request_id.get_or_insert_with(|| context::with_rng(|rng| rng.u64(..)));
        self.scopes.stand_aside(py)
    }

    fn report_of<'a>(&self, py: Python<'_>, ended: &'a Ended, next: Next) -> PyResult<Report<'a>> {
        let mut report = self.report(py, Some(next), ended.elapsed, ended.status)?;
        report.record.error_type = ended.kind;
        (report.error, report.result) = ended.outcome.error_and_result();
        Ok(report)
    }

    fn report<'a>(
        &self,
        py: Python<'_>,
        next: Option<Next>,
        elapsed: Duration,
        status: Option<u16>,
    ) -> PyResult<Report<'a>> {
        let id = self.history.as_ref().and_then(|it| it.request_id).unwrap_or_default();
        let (id, attempt) = (format!("{id:016x}"), self.engine.attempts());
        let url =
            if let Subject::Request(url) = &self.subject { url.to_string() } else { "".into() };
        let redactor = Redactor::new();
        let endpoint = match self.options.get().given(py, Given::Name) {
            Some(name) => name.to_string(),
            None if url.is_empty() => report::calling_function(py).unwrap_or("block".to_owned()),
            None => redactor.endpoint(&url).into_owned(),
        };
        let record = Record {
            endpoint: endpoint.into(),
            filters: redactor.filters(&url),
            status,
            ..Record::new(SystemTime::now(), id, attempt, elapsed, None, next)
        };
        Ok(Report {
            record,
            wait: next.map_or(Duration::ZERO, Next::wait),
            error: None,
            result: None,
        })
    }

    /// The report's `Event`, with what is known of the whole call.
    fn event<'py>(&self, py: Python<'py>, report: &Report<'_>) -> PyResult<Bound<'py, PyAny>> {
        let event = report.event(py)?;
        let waited = self.history.as_ref().map_or(Duration::ZERO, |it| it.waited);
        event.setattr(intern!(py, "elapsed"), (self.now() - self.began).as_secs_f64())?;
        event.setattr(intern!(py, "waited"), waited.as_secs_f64())?;
        if let Subject::Code(Some((args, kwargs))) = &self.subject {
            event.setattr(intern!(py, "args"), args)?;
            event.setattr(intern!(py, "kwargs"), kwargs)?;
        }
        Ok(event)
    }
}
