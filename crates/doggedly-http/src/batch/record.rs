//! A try's line in the log.

use std::time::{Duration, SystemTime};

use doggedly_core::{Record, Redactor};
use doggedly_queue::Ended;
use http::StatusCode;
use tokio::time::Instant;

/// What a try saw, kept until the engine has judged it.
pub struct Note {
    pub(super) started: Instant,
    pub(super) elapsed: Duration,
    pub(super) url: String,
    pub(super) status: Option<StatusCode>,
    pub(super) result_count: Option<u64>,
    pub(super) proxy: Option<String>,
    pub(super) region: Option<String>,
}

impl Note {
    pub(super) fn new(started: Instant) -> Self {
        Self {
            started,
            elapsed: Duration::ZERO,
            url: String::new(),
            status: None,
            result_count: None,
            proxy: None,
            region: None,
        }
    }

    pub(super) fn record<'a>(
        &'a self,
        id: &'a str,
        ended: &Ended,
        redactor: &Redactor,
    ) -> Record<'a> {
        let (final_state, wait) = ended.fate.for_record();
        Record {
            time: SystemTime::now(),
            request_id: if id.contains("://") { redactor.url(id) } else { id.into() },
            endpoint: redactor.endpoint(&self.url),
            filters: redactor.filters(&self.url),
            status: self.status.map(|status| status.as_u16()),
            error_type: ended.kind,
            attempt: ended.attempt,
            wait_ms: millis(wait),
            result_count: self.result_count,
            elapsed_ms: millis(self.elapsed),
            final_state,
            proxy: self.proxy.as_deref().map(Into::into),
            region: self.region.as_deref().map(Into::into),
            ..Record::default()
        }
    }
}

pub(super) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
