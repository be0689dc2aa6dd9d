//! From a good response to its job's result.

use std::path::Path;

use bytes::Bytes;
use doggedly_core::{Exchange, Failure, Kind};
use doggedly_queue::{Attempt, Outcome};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};

use super::download::Download;
use super::follow::Sequel;
use super::{DEFAULT_MAX_BODY, Sender, SenderSettings};
use crate::batch::arriving::Arriving;
use crate::batch::history::History;
use crate::batch::judging::Rejection;
use crate::batch::record::Note;
use crate::batch::result::{Content, Draft, Facts, TELLING_BYTES};
use crate::batch::save::Saving;
use crate::batch::saved_echoes::Echoes;
use crate::batch::send_error::{Failed, SendError};
use crate::batch::step::Step;
use crate::batch::{disguised, expect, kept};
use crate::client::Body;
use crate::jq::Rule;

/// Both stores hold at most a gigabyte in a row. A result beyond that would halt every run.
const MAX_RESULT_BYTES: usize = 900_000_000;

/// So much of a stream that ends in an error explains it.
const STREAM_END_BYTES: usize = 250;

/// A saved body is held for the rules up to this size. A larger one is read back, if it is text.
pub(super) const JUDGED_BYTES: u64 = 4 << 20;

impl Sender<'_> {
    /// Whether a body is read into memory even if it is saved.
    pub(super) fn needs_whole_body(&self, step: &Step) -> bool {
        !self.judging(step).expect.is_empty() || self.settings.following.reads_body()
    }

    /// Reads a good response's body, checks it and makes the job's line.
    pub(super) async fn result(
        &self,
        attempt: &Attempt,
        step: &mut Step<'_>,
        response: &mut Response<Body>,
        download: Option<Box<Download<'_>>>,
        note: &mut Note,
    ) -> Result<Outcome, SendError> {
        let SenderSettings { plan, masks, save, max_body, .. } = &self.settings;
        let judging = self.judging(step);
        let (id, expect) = (attempt.job.id(), &judging.expect);
        let mut file = save.as_ref().map(|directory| directory.begin(id));
        let in_memory = file.is_none() || self.needs_whole_body(step);
        let limit = max_body.unwrap_or(if in_memory { DEFAULT_MAX_BODY } else { u64::MAX });
        let announced = response.body().length().unwrap_or(0);
        let deadline = attempt.timeout.and_then(|timeout| note.started.checked_add(timeout));
        let mut body = self.bodies.begin(response.body().length().filter(|_| in_memory), deadline);
        // A failure may hide at the start of a body that is only to be saved.
        let looked_at = if judging.has_expressions() && announced <= JUDGED_BYTES {
            JUDGED_BYTES
        } else {
            Exchange::ERROR_BODY as u64
        };
        let downloaded = download.as_ref().and_then(|download| download.length);
        let mut sieve =
            file.as_ref().map(|_| masks.of(plan, step).into_sieve()).unwrap_or_default();
        let (mut received, mut held) = (downloaded.unwrap_or(0), 0);
        while downloaded.is_none()
            && announced.max(received) <= limit
            && let Some(piece) = response.body_mut().chunk().await?
        {
            if in_memory || received < looked_at {
                body.push(&piece).await;
                held += piece.len() as u64;
            }
            if let Some(file) = &mut file {
                sieve.pass(&piece);
                file.write(&piece).await.map_err(SendError::Disk)?;
            }
            received += piece.len() as u64;
        }
        if announced.max(received) > limit {
            let way_out = if file.is_none() && max_body.is_none() { ", or use --save" } else { "" };
            let why = format!("the body is larger than {limit} bytes; raise --max-body{way_out}");
            return Err(SendError::unusable(Kind::Malformed, why, Vec::new()));
        }
        let content_type = response.headers().get(CONTENT_TYPE);
        if let Some(file) = file.as_mut().filter(|_| held < received && judging.reads_body()) {
            let part = download.as_ref().and_then(|download| download.whole_part());
            body = Box::pin(self.read_back(body, (file, part), received, content_type)).await?;
        }
        let body = body.whole().await.map_err(SendError::Disk)?;
        let (status, headers) = (response.status().as_u16(), response.headers());
        let responded = step.responded(response, &body);
        let is_whole = body.len() as u64 == received;
        let is_read = in_memory || (is_whole && judging.reads_body());
        let content = match is_read.then(|| Content::of(&body, content_type, !expect.is_empty())) {
            Some(Content::Binary(_)) if file.is_some() => Content::Unread(received),
            content => content.unwrap_or(Content::Unread(received)),
        };
        let masking = masks.of(plan, step);
        let facts = self.facts(attempt, step, status, note);
        let draft_of =
            |content: &Content| Draft::new(facts, judging.kept_headers(headers), content, &masking);
        let draft = judging.has_expressions().then(|| draft_of(&content));
        let sequel = self.sequel((id, attempt.job.line()), step, status, headers, &content);
        // Only the last poll has what is expected, and tells the cost.
        let is_last = !matches!(sequel, Ok(Sequel::Poll(_)));
        let (cost, verdict) = match draft.as_ref().map(|it| it.subject(&content, headers)) {
            Some(it) => (if is_last { judging.cost(&it) } else { Ok(None) }, judging.check(&it)),
            None => (Ok(None), Ok(())),
        };
        let verdict = verdict.and_then(|()| match judging.trusts_status {
            true => Ok(()),
            false => disguised::check(step, facts.final_url, if is_whole { &body } else { &[] }),
        });
        note.cost = cost.as_ref().ok().copied().flatten();
        let total = note.cost.map(|cost| History::of(attempt).cost_with(cost));

        let hints = match responded {
            Ok(hints) if is_whole && is_event_stream(headers) => hints.with_events(&body),
            Ok(hints) => hints,
            Err(error) => return Err(self.reclassify(attempt, step, response, note, error)),
        };
        if hints.kind.is_some() {
            let end = body[body.len().saturating_sub(STREAM_END_BYTES)..].to_vec();
            let failure = Failure::status(status).with_hints(hints);
            let failed = Failed::new(failure, "the stream ends in an error", end);
            return Err(SendError::Rejected(failed.into()));
        }
        let saved_body = file.as_ref().map(|_| &body[..]);
        let kept = || {
            let line = draft_of(&content).line(&content, total);
            // Of a file that was not read, or that stays as a part, only the failure is kept.
            (is_whole && downloaded.is_none() && line.len() <= MAX_RESULT_BYTES / 2).then(|| {
                kept::store(&line, headers, self.answered_hop(step, headers), saved_body, &masking)
            })
        };
        // A rule's word on a captcha page goes before the complaint that it is no JSON.
        if is_last && !expect.is_empty() && !matches!(verdict, Err(Rejection { kind: Some(_), .. }))
        {
            match expect::check(expect, &body, content.json()) {
                Ok(count) => note.result_count = count,
                Err(unmet) => {
                    let kept = kept();
                    return Err(
                        SendError::unusable(unmet.kind, unmet.why, body.into_vec()).keeping(kept)
                    );
                }
            }
        }
        let successors = match verdict.and(cost).and(sequel) {
            Ok(Sequel::Jobs(successors)) => successors,
            Ok(Sequel::Repeat(jobs)) => return Ok(self.done(Bytes::new(), hints, jobs, headers)),
            Ok(Sequel::Poll(poll)) => {
                return Ok(self.pending(&attempt.job, step, &poll, status, hints));
            }
            Err(Rejection { kind, why }) => {
                let kept = kept();
                let starts_over = kind == Some(Kind::Auth)
                    && step.poll.is_none()
                    && disguised::is_login(step, facts.final_url, &body);
                let mut failure =
                    step.exchange.rejected(status, hints, kind.unwrap_or(Kind::Other), &body);
                failure.wanted = kind.is_none().then_some(false);
                if starts_over && let Ok(work) = self.steps.first_work(attempt.job.payload()) {
                    // Signing up leads to a login page too, so a write may have taken effect.
                    failure = failure.with_work(work);
                }
                let failed = Failed { starts_over, ..Failed::new(failure, why, body.into_vec()) };
                return Err(SendError::Rejected(failed.into()).keeping(kept));
            }
        };

        let (draft, content) = if let Some(mut file) = file {
            if let Some(name) = &plan.save_as {
                // The row was checked when it was loaded, and else its id names the file.
                let names = name.render(&step.row, id, &step.request.url).unwrap_or_default();
                file.name(names, &self.settings.salt);
            }
            let is_clean =
                sieve.clears(received) || download.as_ref().is_some_and(|it| it.is_clean);
            // A part is searched where it is, so that it is still there after a kill or a timeout.
            let mut echoes = None;
            if !is_clean {
                let part = download.as_ref().and_then(|download| download.whole_part());
                let search = Echoes::find((&mut file, part), received, headers, &masking);
                echoes = Some(Box::pin(search).await.map_err(SendError::Disk)?);
            }
            if let Some(download) = download.filter(|download| download.has_part()) {
                Box::pin(download.finish(&mut file)).await?;
            }
            // What rules saw masked may stay in the file.
            masking.masked.set(match echoes {
                Some(echoes) => Box::pin(echoes.hide(&mut file)).await.map_err(SendError::Disk)?,
                None => false,
            });
            let path = file.keep(step.url(), headers).await.map_err(SendError::Disk)?;
            (None, Content::File(path, received))
        } else {
            (draft, content)
        };
        let make_line = draft.unwrap_or_else(|| draft_of(&content)).into_line(content, total);
        let line = body.into_line(make_line).await;
        if line.len() > MAX_RESULT_BYTES {
            let why = format!("the result is larger than {MAX_RESULT_BYTES} bytes; use --save");
            return Err(SendError::unusable(Kind::Malformed, why, Vec::new()));
        }
        Ok(self.done(line, hints, successors, headers))
    }

    /// The whole of a saved body that is text, in place of its `start`. Rules see no other body,
    /// whatever its size. It is in the job's file, or in a download's part.
    async fn read_back<'s>(
        &'s self,
        start: Arriving<'s>,
        (file, part): (&mut Saving<'_>, Option<&Path>),
        length: u64,
        content_type: Option<&HeaderValue>,
    ) -> Result<Arriving<'s>, SendError> {
        let mut piece = file.read(part, 0, TELLING_BYTES).await.map_err(SendError::Disk)?;
        if Content::starts_as_binary(&piece, content_type) {
            return Ok(start);
        }
        let limit = self.settings.max_body.unwrap_or(DEFAULT_MAX_BODY);
        if length > limit {
            let why = format!(
                "--fail-if or --cost reads the body, which is text of over {limit} bytes; raise --max-body, or test only .status and .headers"
            );
            return Err(SendError::unusable(Kind::Malformed, why, Vec::new()));
        }
        drop(start);
        let (mut body, mut offset) = (self.bodies.begin(Some(length), None), 0);
        while !piece.is_empty() {
            body.push(&piece).await;
            offset += piece.len() as u64;
            piece = file.read(part, offset, TELLING_BYTES).await.map_err(SendError::Disk)?;
        }
        Ok(body)
    }

    /// Lets the rules give another kind to a response that is a failure already.
    pub(super) fn reclassify(
        &self,
        attempt: &Attempt,
        step: &mut Step,
        response: &Response<Body>,
        note: &Note,
        mut error: SendError,
    ) -> SendError {
        let (SenderSettings { plan, masks, .. }, judging) = (&self.settings, self.judging(step));
        let (SendError::Rejected(failed), [_, ..]) = (&mut error, &judging.rules[..]) else {
            return error;
        };
        let (status, headers) = (response.status().as_u16(), response.headers());
        let content = Content::of(&failed.body, headers.get(CONTENT_TYPE), false);
        let masking = masks.of(plan, step);
        let facts = self.facts(attempt, step, status, note);
        let draft = Draft::new(facts, Vec::new(), &content, &masking);
        let rule = Rule::first_for_failure(&judging.rules, &draft.subject(&content, headers));
        if let Some(rule) = rule {
            let hints = failed.failure.hints;
            failed.failure = step.exchange.rejected(status, hints, rule.kind, &failed.body);
            failed.why = Rejection::by(rule).why;
        }
        error
    }

    fn facts<'s>(
        &self,
        attempt: &'s Attempt,
        step: &'s Step,
        status: u16,
        note: &Note,
    ) -> Facts<'s> {
        Facts {
            id: attempt.job.id(),
            line: attempt.job.line(),
            url: step.request.written_url(),
            final_url: step.hop.as_ref().map(|hop| hop.url.as_str()),
            status,
            upload: step.upload.as_deref(),
            attempts: attempt.number,
            elapsed_ms: (attempt.elapsed + note.started.elapsed()).as_millis() as u64,
            write: step.is_write,
        }
    }
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    let name = b"text/event-stream";
    let start = headers.get(CONTENT_TYPE).and_then(|it| it.as_bytes().get(..name.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(name))
}
