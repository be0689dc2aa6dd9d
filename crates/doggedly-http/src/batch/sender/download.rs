//! A large file under `--save`, which goes on after a cut or a kill as it does in `get`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;
use std::{io, mem};

use doggedly_core::{Hints, Kind};
use doggedly_queue::{Attempt, Details, Ended, Fate, Handler, Outcome};
use http::header::RANGE;
use http::{Method, Response, StatusCode};

use super::Sender;
use super::accept::JUDGED_BYTES;
use crate::batch::record::Note;
use crate::batch::save::{SaveDir, Saving};
use crate::batch::send_error::{Failed, SendError};
use crate::batch::sieve::Sieve;
use crate::batch::step::Step;
use crate::client::Body;
use crate::driver::Fault;
use crate::transfer::{Head, HighWaterMark, Resumable};

/// What a run knows of the parts in its folder.
pub(super) struct Parts {
    /// Most batches have none, and need not look for each job's.
    may_exist: Cell<bool>,
    /// How far the attempts of each unfinished one have come, by its job's id.
    marks: RefCell<HashMap<String, HighWaterMark>>,
}

impl Parts {
    pub fn new(directory: Option<&SaveDir>) -> Self {
        let may_exist = directory.is_some_and(SaveDir::has_hidden_files).into();
        Self { may_exist, marks: RefCell::default() }
    }
}

/// An attempt whose body may be saved as a large file.
pub(super) struct Download<'a> {
    directory: &'a SaveDir,
    part: Option<Resumable>,
    /// The file's length, once the part is whole. The response has no more body then.
    pub length: Option<u64>,
    /// The whole part is known to hold no credential.
    pub is_clean: bool,
}

impl Download<'_> {
    pub fn has_part(&self) -> bool {
        self.part.is_some()
    }

    /// Where the body is, if not in the job's file.
    pub fn whole_part(&self) -> Option<&Path> {
        self.length.and(self.part.as_ref()).map(Resumable::path)
    }

    /// Hands a whole part over to the job's file. Any other is outdated by the body in there.
    pub async fn finish(self: Box<Self>, file: &mut Saving<'_>) -> Result<(), SendError> {
        match (self.part, self.length) {
            (Some(mut part), Some(_)) => {
                part.publish().await?;
                file.adopt().map_err(SendError::Disk)
            }
            (Some(mut part), None) => Ok(part.discard()?),
            (None, _) => Ok(()),
        }
    }
}

impl Sender<'_> {
    /// Has the step ask for the rest of its file, if a part is there.
    pub(super) fn begin_download(
        &self,
        attempt: &Attempt,
        step: &mut Step,
    ) -> Result<Option<Box<Download<'_>>>, SendError> {
        let Some(directory) = &self.settings.save else { return Ok(None) };
        let method = step.hop.as_ref().map_or(&step.request.method, |hop| &hop.method);
        if method != Method::GET
            || !step.exchange.work().is_idempotent(self.settings.policy)
            || step.request.headers.contains_key(RANGE)
            || self.needs_whole_body(step)
        {
            return Ok(None);
        }
        let mut download =
            Box::new(Download { directory, part: None, length: None, is_clean: false });
        // After a first attempt, another worker may have left one.
        if (self.parts.may_exist.get() || attempt.number > 1)
            && let path = directory.unfinished(attempt.job.id())
            && Resumable::is_begun(&path)
            && let Ok(mut part) = Resumable::open(&path, &step.request.url)
        {
            part.leave_a_rest()?;
            step.range = part.range(step.url()).map(Box::new);
            download.part = Some(part);
        }
        Ok(Some(download))
    }

    /// Whether the response's body belongs into the download's part. An error page or a captcha
    /// does not, and leaves it as it is.
    pub(super) fn is_large(&self, step: &Step, response: &Response<Body>) -> bool {
        let sizes = JUDGED_BYTES + 1..=self.settings.max_body.unwrap_or(u64::MAX);
        match response.status() {
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => step.range.is_some(),
            StatusCode::OK => {
                response.body().length().is_some_and(|length| sizes.contains(&length))
                    && Resumable::is_versioned(response.headers())
            }
            _ => false,
        }
    }

    /// Reads such a body. If the file grew but is not whole, gives the outcome that asks for the rest.
    pub(super) async fn download(
        &self,
        download: &mut Download<'_>,
        attempt: &Attempt,
        step: &Step<'_>,
        response: &mut Response<Body>,
        note: &mut Note,
    ) -> Result<Option<Outcome>, SendError> {
        let (job, marks) = (&attempt.job, &self.parts.marks);
        let open = || Resumable::open(&download.directory.unfinished(job.id()), &step.request.url);
        download.part = download.part.take().or_else(|| open().ok());
        // A worker that is frozen may hold it. The body is then saved as a small one is.
        let Some(part) = &mut download.part else { return Ok(None) };
        self.parts.may_exist.set(true);
        part.mark = marks.borrow_mut().remove(job.id()).unwrap_or_default();
        let mut sieve = self.settings.masks.of(self.settings.plan, step).into_sieve();
        let error = match receive(part, download.directory, &mut sieve, step, response).await {
            Ok(length) => {
                (download.length, download.is_clean) = (Some(length), sieve.clears(length));
                *response.status_mut() = StatusCode::OK;
                return Ok(None);
            }
            Err(error) => error,
        };
        let made_progress = part.mark.end_attempt(self.settings.policy);
        marks.borrow_mut().insert(job.id().into(), mem::take(&mut part.mark));
        if !made_progress || matches!(error, SendError::Disk(_)) {
            return Err(error);
        }
        let kind = error.into_failed().ok().map(|it| it.failure.kind(self.settings.policy));
        note.uncounted = Some(Ended {
            attempt: attempt.number,
            kind,
            fate: Fate::Retry { wait: Duration::ZERO },
        });
        // Redirects often lead to signed URLs, which expire while a long body arrives.
        let starts_at_top = step.request.method == Method::GET && step.poll.is_none();
        let hop = step.hop.as_ref().filter(|_| !starts_at_top);
        let excerpt = format!("time ran out with {} bytes of the file kept", part.kept());
        // As after a poll, the job waits a little and has all its attempts again.
        Ok(Some(Outcome::Pending {
            resume: hop.map(|it| self.steps.hops.store(it, step.poll.as_ref())).unwrap_or_default(),
            lane: self.lane(&step.request, hop),
            hints: Hints::default(),
            poll: 1,
            details: Details { excerpt, ..self.details(job) },
        }))
    }
}

/// Adds a body to the part, and gives the length of the whole file.
async fn receive(
    part: &mut Resumable,
    directory: &SaveDir,
    sieve: &mut Sieve,
    step: &Step<'_>,
    response: &mut Response<Body>,
) -> Result<u64, SendError> {
    let (status, body_length) = (response.status(), response.body().length());
    let head = Head { url: step.url(), status, headers: response.headers(), body_length };
    if part.is_past_end(&head)? {
        return Ok(part.kept());
    }
    let span = part.fit(&head, &|_| ())?;
    while let Some(chunk) = response.body_mut().chunk().await? {
        part.append(&chunk, span)?;
        sieve.pass(&chunk);
        directory.count(chunk.len());
    }
    let short = || Fault::new(Kind::Connection, "the server sent less than was asked for").into();
    part.end(span)?.ok_or_else(short)
}

impl From<Fault> for SendError {
    fn from(Fault { failure, message, is_local, .. }: Fault) -> Self {
        match is_local {
            true => Self::Disk(io::Error::other(message)),
            false => Self::Rejected(Failed::new(*failure, message, Vec::new()).into()),
        }
    }
}
