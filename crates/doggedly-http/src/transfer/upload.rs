//! An upload by the tus 1.0 protocol, in which the server's offset is the truth.

use std::fs::DirBuilder;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use doggedly::idempotency;
use doggedly_core::{Failure, Kind, Work};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use reqwest::{RequestBuilder, Response};

use super::driver::{Fault, Link, Mover, drive};
use super::range::text;
use super::remembered::Remembered;
use super::source::Source;
use super::state::StateFile;
use super::{Event, Finished, Transfer, TransferError};
use crate::client::redirect::Hop;
use crate::fingerprint::fingerprint;

const TUS_RESUMABLE: HeaderName = HeaderName::from_static("tus-resumable");
const UPLOAD_LENGTH: HeaderName = HeaderName::from_static("upload-length");
const UPLOAD_METADATA: HeaderName = HeaderName::from_static("upload-metadata");
const UPLOAD_OFFSET: HeaderName = HeaderName::from_static("upload-offset");

const NOT_TUS: &str = "check that the URL is a tus 1.0 endpoint";

/// How often a request in flight is looked at, for progress and for silence.
const GLANCE: Duration = Duration::from_millis(100);

/// Chunks that are refused as too large shrink by themselves down to this size.
const SMALL_CHUNK: u64 = 256 << 10;

/// What to upload.
pub struct Upload<'a> {
    /// The file.
    pub file: &'a Path,
    /// The folder in which unfinished uploads are remembered.
    pub state_folder: &'a Path,
    /// The most bytes in one request.
    pub chunk_size: NonZeroU64,
    /// Keys, free of spaces and commas, and values for the server. `filename` is added if missing.
    pub metadata: &'a [(String, String)],
}

/// Uploads a file, and gives the URL that the server chose for it.
pub async fn upload(
    transfer: &Transfer<'_>,
    upload: &Upload<'_>,
) -> Result<(String, Finished), TransferError> {
    let source = Source::open(upload.file)?;
    let metadata = metadata(upload);
    let folder = upload.state_folder;
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| {
        TransferError::Refused(format!(
            "{}; name another folder with --state",
            TransferError::cannot("create", folder, &error)
        ))
    })?;
    let file = upload.file.canonicalize().unwrap_or_else(|_| upload.file.to_owned());
    let name = fingerprint(&[
        file.as_os_str().as_bytes(),
        transfer.url.as_str().as_bytes(),
        metadata.as_bytes(),
    ]);
    let (state, remembered) =
        StateFile::open::<Remembered>(&folder.join(name).with_extension("json"))?;

    // Silence is timed here: the client's own read timeout would count the time spent sending.
    let mut link = Link::new(transfer, Method::POST, None)?;
    let key_name =
        transfer.policy.idempotency_header().and_then(|name| HeaderName::try_from(name).ok());
    let key =
        key_name.map(|name| (name.clone(), link.headers.remove(name).unwrap_or_else(fresh_key)));
    let creation = Work { keyed: key.is_some(), ..creation_work(source.stamp.length) };
    if remembered.as_ref().is_some_and(|remembered| remembered.file != source.stamp) {
        link.tell(Event::Restarted { why: "the file has changed since the upload began" });
    }
    let location = remembered
        .filter(|remembered| remembered.file == source.stamp)
        .and_then(|remembered| remembered.location(&link));
    let mut sender = Sender {
        source,
        state,
        metadata,
        chunk_size: upload.chunk_size.get(),
        creation,
        key,
        location,
        offset: 0,
    };

    let outcome = drive(&mut link, &mut sender).await;
    if outcome.is_ok() || sender.source.has_changed() {
        // Left behind, it would only cost the next run one request.
        let _ = sender.state.clear();
    }
    let finished = Finished { length: sender.source.stamp.length, tries: outcome? };
    let location = sender.location.expect("a finished upload has a location");
    Ok((link.redactor.known(location.url.as_str()).into_owned(), finished))
}

fn metadata(upload: &Upload) -> String {
    let given = upload.metadata.iter().map(|(key, value)| (key.as_str(), value.as_bytes()));
    let name = upload.file.file_name().filter(|_| given.clone().all(|(key, _)| key != "filename"));
    let pairs = name.map(|name| ("filename", name.as_bytes())).into_iter().chain(given);
    let pairs = pairs.map(|(key, value)| {
        format!("{key} {}", BASE64_STANDARD.encode(value)).trim_end().to_owned()
    });
    pairs.collect::<Vec<_>>().join(",")
}

/// A repeated creation leaves an empty upload that is never finished, and so never used. Only an
/// empty file's is finished at once, and falls under the resend rule like any POST.
fn creation_work(length: u64) -> Work {
    Work { idempotent_method: length > 0, ..Work::default() }
}

struct Sender {
    source: Arc<Source>,
    state: StateFile,
    metadata: String,
    chunk_size: u64,
    creation: Work,
    /// The idempotency key of the creation.
    key: Option<(HeaderName, HeaderValue)>,
    location: Option<Hop>,
    /// What the server last said it has.
    offset: u64,
}

impl Mover for Sender {
    async fn try_once(&mut self, link: &mut Link<'_>) -> Result<(), Fault> {
        let outcome = self.send(link).await;
        outcome.map_err(|fault| {
            self.source.fault().unwrap_or(fault).map(|failure| failure.with_work(self.work()))
        })
    }

    fn kept(&self) -> u64 {
        if self.source.has_changed() { 0 } else { self.offset }
    }

    fn cut(&self) -> Failure {
        Failure::of(Kind::ReadTimeout).with_work(self.work())
    }
}

impl Sender {
    fn work(&self) -> Work {
        match self.location {
            // A PATCH names its offset, so the server refuses a repeat.
            Some(_) => Work { marked: Some(true), ..Work::default() },
            None => self.creation,
        }
    }

    async fn send(&mut self, link: &mut Link<'_>) -> Result<(), Fault> {
        let location = match self.location.clone() {
            Some(location) if self.ask_offset(link, &location).await? => location,
            _ => self.create(link).await?,
        };
        while self.offset < self.source.stamp.length {
            self.patch(link, &location).await?;
        }
        Ok(())
    }

    /// Learns how much the server has. False if the upload is gone.
    async fn ask_offset(&mut self, link: &mut Link<'_>, location: &Hop) -> Result<bool, Fault> {
        let (response, _) =
            self.exchange(link, Method::HEAD, location, HeaderMap::new(), None).await?;
        let length = number(&response, &UPLOAD_LENGTH);
        let gone = matches!(response.status().as_u16(), 403 | 404 | 410);
        if gone
            || (response.status().is_success()
                && length.is_some_and(|length| length != self.source.stamp.length))
        {
            // The state file stays until a new upload replaces it: a 403 may only mean a bad token.
            (self.location, self.offset) = (None, 0);
            self.key = self.key.take().map(|(name, _)| (name, fresh_key()));
            link.headway.restart(true);
            link.tell(Event::Restarted { why: "the server no longer has the upload" });
            return Ok(false);
        }
        self.confirm(link, response).await?;
        link.tell(Event::Resumed { offset: self.offset });
        Ok(true)
    }

    async fn create(&mut self, link: &mut Link<'_>) -> Result<Hop, Fault> {
        let metadata = HeaderValue::try_from(&self.metadata)
            .map_err(|_| Fault::new(Kind::BadRequest, "a metadata key is not plain text"))?;
        let mut headers = HeaderMap::from_iter([
            (UPLOAD_LENGTH, self.source.stamp.length.into()),
            (CONTENT_LENGTH, 0.into()),
        ]);
        if !link.headers.contains_key(UPLOAD_METADATA) {
            headers.insert(UPLOAD_METADATA, metadata);
        }
        headers.extend(self.key.clone());
        let (response, hop) =
            self.exchange(link, Method::POST, &link.first.clone(), headers, None).await?;
        let speaks_tus = response.headers().contains_key(TUS_RESUMABLE);
        if !link.is_success(&response) {
            return Err(match response.status().as_u16() {
                412 => refusal(link, response).await.advise(NOT_TUS),
                300..=400 | 404 | 405 | 411 | 415 | 501 if !speaks_tus => {
                    refusal(link, response).await.advise(NOT_TUS)
                }
                _ => refusal(link, response).await,
            });
        }
        // The redirect rule decides whether credentials may go where `Location` points.
        let location =
            hop.follow(StatusCode::TEMPORARY_REDIRECT, response.headers()).ok().flatten();
        let Some(location) = location.filter(|_| speaks_tus) else {
            return Err(Fault::new(Kind::Other, "the server answered without creating an upload")
                .advise(NOT_TUS));
        };
        let saved = self.state.save(&Remembered::new(self.source.stamp, &location, link));
        saved.map_err(|error| {
            Fault::Disk(TransferError::cannot("write", self.state.path(), &error))
        })?;
        Ok(self.location.insert(location).clone())
    }

    async fn patch(&mut self, link: &mut Link<'_>, location: &Hop) -> Result<(), Fault> {
        let bytes =
            self.offset..self.source.stamp.length.min(self.offset.saturating_add(self.chunk_size));
        let headers = HeaderMap::from_iter([
            (UPLOAD_OFFSET, bytes.start.into()),
            (CONTENT_LENGTH, (bytes.end - bytes.start).into()),
            (CONTENT_TYPE, HeaderValue::from_static("application/offset+octet-stream")),
        ]);
        let (response, _) =
            self.exchange(link, Method::PATCH, location, headers, Some(bytes.clone())).await?;
        match response.status().as_u16() {
            // The next try begins by asking where the upload stands, and whether it still exists.
            404 | 409 | 410 => return Err(transient(link.refusal(response).await)),
            // A proxy's limit, such as nginx's default of 1 MiB.
            413 if bytes.end - bytes.start > SMALL_CHUNK
                && !response.headers().contains_key(RETRY_AFTER) =>
            {
                self.chunk_size = SMALL_CHUNK.max((bytes.end - bytes.start) / 4);
                return Ok(());
            }
            413 => return Err(link.refusal(response).await.advise("try a smaller --chunk-size")),
            _ => self.confirm(link, response).await?,
        }
        if self.offset <= bytes.start {
            return Err(Fault::new(Kind::Server, "the server kept none of what was sent"));
        }
        Ok(())
    }

    /// Takes the offset from an answer.
    async fn confirm(&mut self, link: &mut Link<'_>, response: Response) -> Result<(), Fault> {
        if !link.is_success(&response) {
            return Err(refusal(link, response).await);
        }
        let length = self.source.stamp.length;
        let offset = number(&response, &UPLOAD_OFFSET).filter(|offset| *offset <= length);
        self.offset = offset.ok_or_else(|| {
            Fault::new(Kind::Malformed, "the server's answer has no valid Upload-Offset")
                .advise(NOT_TUS)
        })?;
        link.headway.reach(self.offset);
        link.tell(Event::Moved { position: self.offset, length: Some(length) });
        Ok(())
    }

    /// Sends a request, through any redirects that keep its method. Gives the hop that answered too.
    async fn exchange(
        &self,
        link: &mut Link<'_>,
        method: Method,
        to: &Hop,
        headers: HeaderMap,
        bytes: Option<Range<u64>>,
    ) -> Result<(Response, Hop), Fault> {
        let mut hop = Hop { method, ..to.clone() };
        loop {
            let mut all = hop.headers(&link.headers);
            all.insert(TUS_RESUMABLE, HeaderValue::from_static("1.0.0"));
            let mut request = link
                .client
                .request(hop.method.clone(), hop.url.clone())
                .headers(all)
                .headers(headers.clone());
            if let Some(bytes) = &bytes {
                request = request.body(self.source.body(bytes.clone()));
            }
            let response = self.watch(link, request).await?;
            match link.answered(&hop, &response)? {
                Some(next) if next.method == hop.method => hop = next,
                _ => return Ok((response, hop)),
            }
        }
    }

    /// Awaits an answer for as long as bytes keep leaving.
    async fn watch(&self, link: &Link<'_>, request: RequestBuilder) -> Result<Response, Fault> {
        let patience = link.transfer.policy.read_timeout(Work::default());
        let mut answer = std::pin::pin!(request.send());
        let (mut position, mut moved_at) = (self.source.position(), Instant::now());
        while moved_at.elapsed() < patience {
            if let Ok(answer) = tokio::time::timeout(GLANCE.min(patience), &mut answer).await {
                return Ok(answer?);
            }
            if self.source.position() != position {
                (position, moved_at) = (self.source.position(), Instant::now());
                link.tell(Event::Moved { position, length: Some(self.source.stamp.length) });
            }
        }
        Err(Fault::new(Kind::ReadTimeout, "the server fell silent"))
    }
}

fn fresh_key() -> HeaderValue {
    HeaderValue::try_from(idempotency::fresh_key()).expect("a key is plain text")
}

fn number(response: &Response, name: &HeaderName) -> Option<u64> {
    text(response.headers(), name)?.parse().ok()
}

/// In tus, 423 means that an earlier request, which may be our own broken one, still holds the upload.
async fn refusal(link: &Link<'_>, response: Response) -> Fault {
    let locked = response.status() == StatusCode::LOCKED;
    let fault = link.refusal(response).await;
    if locked { transient(fault) } else { fault }
}

/// Marks a status that the protocol, though not HTTP, says is worth another try.
fn transient(fault: Fault) -> Fault {
    fault.map(|mut failure| {
        failure.hints.should_retry.get_or_insert(true);
        failure
    })
}
