//! From a good answer to its job's result.

use std::borrow::Cow;

use bytes::Bytes;
use doggedly_queue::Attempt;
use http::header::CONTENT_TYPE;
use hyper::body::Body;

use super::{DEFAULT_MAX_BODY, Sender, SenderSettings};
use crate::batch::exchange::Patience;
use crate::batch::expect;
use crate::batch::record::{self, Note};
use crate::batch::result::{self, Content, Facts};
use crate::batch::setback::Setback;
use crate::batch::step::Step;
use crate::client::direct::Answer;

/// The most memory that a body is given on its server's word.
const RESERVED_BYTES: u64 = 4 << 20;

impl Sender<'_> {
    /// Reads a good answer's body, checks it and makes the job's line.
    pub(super) async fn result(
        &self,
        attempt: &Attempt,
        step: &Step<'_>,
        patience: Patience,
        response: &mut Answer,
        note: &mut Note,
    ) -> Result<Bytes, Setback> {
        let SenderSettings { plan, redactor, echoes, expect, save, max_body, .. } = &self.settings;
        let id = attempt.job.id();
        let mut file = save.as_ref().map(|directory| directory.begin(id));
        let in_memory = file.is_none() || !expect.is_empty();
        let limit = max_body.unwrap_or(if in_memory { DEFAULT_MAX_BODY } else { u64::MAX });
        let announced =
            if in_memory { response.size_hint().lower().min(limit).min(RESERVED_BYTES) } else { 0 };
        let mut body = Vec::with_capacity(announced as usize);
        let mut received = 0;
        while let Some(piece) = patience.receive(response, &mut received, limit).await? {
            if in_memory {
                body.extend_from_slice(&piece);
            }
            if let Some(file) = &mut file {
                file.write(&piece).await.map_err(Setback::Disk)?;
            }
        }
        let content_type = response.headers().get(CONTENT_TYPE);
        let mut content = Content::of(&body, content_type, !expect.is_empty());
        if !expect.is_empty() {
            match expect::check(expect, &body, content.json()) {
                Ok(count) => note.result_count = count,
                Err(unmet) => return Err(Setback::answer(unmet.kind, unmet.why, body)),
            }
        }
        if let Some(file) = file {
            let path = file.keep(step.url(), content_type).await;
            content = Content::File(path.map_err(Setback::Disk)?);
        }
        let url = redactor.url(step.request.written_url());
        let row = plan.shown_row(&step.row, matches!(url, Cow::Owned(_)).then_some(redactor));
        let facts = Facts {
            id,
            url: &url,
            final_url: self.hop_url(step),
            status: response.status().as_u16(),
            attempts: attempt.number,
            elapsed_ms: record::millis(attempt.elapsed + note.started.elapsed()),
        };
        Ok(result::line(&facts, row.as_deref(), &content.without(echoes)).into())
    }
}
