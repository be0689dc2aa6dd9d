//! What is said of an attempt, with no secret in it.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use doggedly_core::Redactor;
use doggedly_queue::{Details, Ended, Job, Outcome};
use http::StatusCode;

use super::Sender;
use crate::batch::record::Note;
use crate::batch::send_error::Failed;
use crate::batch::step::Step;
use crate::client::redirect::Hop;
use crate::input::{Request, credentials};

const EXCERPT_BYTES: usize = 300;
/// The most lanes whose last excerpt is kept.
const LANES_EXPLAINED: usize = 1000;

impl Sender<'_> {
    /// What the last failure in this lane said.
    pub fn last_excerpt(&self, lane: &str) -> Option<String> {
        self.last_excerpts.borrow().get(lane).cloned()
    }

    /// How an expression last failed, if the next run can judge that response anew.
    pub fn broken_expression(&self) -> Option<String> {
        self.broken_expression.take()
    }

    /// How many bytes have come in for files of their own, if bodies are saved.
    pub fn saved_bytes(&self) -> Option<u64> {
        Some(self.settings.save.as_ref()?.received.load(Relaxed))
    }

    /// How many files of this run were left with a credential in them.
    pub fn private_files(&self) -> u64 {
        self.settings.save.as_ref().map_or(0, |save| save.private.load(Relaxed))
    }

    pub(super) fn lane(&self, request: &Request, hop: Option<&Hop>) -> String {
        match hop.map(|hop| hop.url.origin()).filter(|origin| *origin != request.url.origin()) {
            Some(origin) => {
                self.redactor.borrow().known(&origin.ascii_serialization()).into_owned()
            }
            None => request.origin().into_owned(),
        }
    }

    /// Where redirects have led, fit to show.
    pub(super) fn hop_url(&self, step: &Step) -> Option<String> {
        let hop = step.hop.as_ref()?;
        Some(
            self.redactor
                .borrow()
                .with_url(step.request.url.as_str())
                .url(hop.url.as_str())
                .into_owned(),
        )
    }

    pub(super) fn redactor_for(&self, job: &Job) -> Redactor {
        self.settings.plan.redactor_for(job.payload(), &self.redactor.borrow())
    }

    pub(super) fn log(&self, job: &Job, note: &Note, ended: &Ended) {
        if let Some(log) = &self.settings.log {
            log.hold(&note.record(job.id(), ended, &self.redactor_for(job)));
        }
    }

    pub(super) fn failed(
        &self,
        job: &Job,
        failed: Failed,
        status: Option<StatusCode>,
        step: Option<&Step>,
    ) -> Outcome {
        let mut redactor = self.redactor_for(job);
        let proxies = self.proxied().map(|proxied| proxied.pool.redactor()).unwrap_or_default();
        let mut url = String::new();
        if let Some(request) = self.steps.request(job) {
            url = redactor.url(request.written_url()).into_owned();
            redactor = redactor.with_url(request.url.as_str()).with_headers(&request.headers);
            redactor = match step {
                Some(step) => redactor.with_secrets(&step.in_body),
                None => redactor.with_secrets(credentials::in_body(&request)),
            };
        }
        let excerpt = |text: &[u8]| {
            redactor
                .excerpt(proxies.known(&String::from_utf8_lossy(text)).as_bytes(), EXCERPT_BYTES)
        };
        let parts = [
            step.and_then(|step| self.hop_url(step))
                .map(|url| format!("redirected to {url}"))
                .unwrap_or_default(),
            excerpt(failed.why.as_bytes()),
            excerpt(&failed.body),
        ];
        // Only an expression that failed rejects a response without wanting another.
        if failed.kept.is_some() && failed.failure.wanted == Some(false) {
            self.broken_expression.replace(Some(parts[1].clone()));
        }
        let excerpt =
            parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ");
        if let Some(step) = step {
            let (mut last, lane) =
                (self.last_excerpts.borrow_mut(), self.lane(&step.request, step.hop.as_ref()));
            if last.len() < LANES_EXPLAINED || last.contains_key(&lane) {
                last.insert(lane, excerpt.clone());
            }
        }
        Outcome::Failed {
            failure: failed.failure,
            details: Details {
                status: status.map(|status| status.as_u16()),
                url,
                excerpt,
                response: failed.kept,
            },
            resume: failed.starts_over.then(Bytes::new),
            writes: None,
        }
    }
}
