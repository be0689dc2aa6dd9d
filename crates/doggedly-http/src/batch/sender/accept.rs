//! From a good answer to its job's result.

use std::borrow::Cow;

use bytes::Bytes;
use doggedly_core::Kind;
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

/// Both stores hold at most a gigabyte in a row. A result beyond that would halt every run.
const MAX_RESULT_BYTES: usize = 900_000_000;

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
        let mut body = self.bodies.begin(if in_memory { response.size_hint().lower() } else { 0 });
        let mut received = 0;
        while let Some(piece) = patience.receive(response, &mut received, limit).await? {
            if in_memory {
                body.push(&piece);
            }
            if let Some(file) = &mut file {
                file.write(&piece).await.map_err(Setback::Disk)?;
            }
        }
        let body = body.whole().map_err(Setback::Disk)?;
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
        let line = result::line(&facts, row.as_deref(), &content.without(echoes));
        if line.len() > MAX_RESULT_BYTES {
            let why = format!("the result is larger than {MAX_RESULT_BYTES} bytes; use --save");
            return Err(Setback::answer(Kind::Malformed, why, Vec::new()));
        }
        Ok(line.into())
    }
}
