//! Keeping a download's old bytes only when the server proves that the new ones fit them.
//!
//! `get` and `batch --save` both send their own requests, and bring the responses here.

use std::io;
use std::ops::Range;
use std::path::Path;

use doggedly_core::Kind;
use http::header::{IF_RANGE, RANGE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use url::Url;

use super::high_water::HighWaterMark;
use super::partial::{Partial, Provenance};
use super::range::{ContentRange, Version};
use super::receipt::Origin;
use super::{Event, TransferError};
use crate::driver::Fault;
use crate::fingerprint::fingerprint;

/// The headers that ask for the rest.
pub(crate) type RangeHeaders = [(HeaderName, HeaderValue); 2];

/// A response, but for its body.
pub(crate) struct Head<'a> {
    /// The URL that served it.
    pub url: &'a Url,
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    pub body_length: Option<u64>,
}

/// Where a response's body belongs in the file.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    /// The offset at which it must stop, if that is known.
    pub end: Option<u64>,
    /// The file's length, if that is known.
    pub length: Option<u64>,
    /// It may be less than the rest of the file.
    pub is_range: bool,
}

pub(crate) struct Resumable {
    pub(super) partial: Partial,
    /// The fingerprint of the user's URL.
    pub(super) url: String,
    pub mark: HighWaterMark,
    /// Where the part's bytes come from, if this run began it.
    origin: Origin,
}

impl Resumable {
    /// Takes up what has arrived of `url`, which is to become `destination`.
    pub fn open(destination: &Path, url: &Url) -> Result<Self, TransferError> {
        let (partial, url) = (Partial::open(destination)?, fingerprint(&[url.as_str()]));
        Ok(Self { partial, url, mark: HighWaterMark::default(), origin: Origin::default() })
    }

    /// Whether [`open`](Self::open) would find anything.
    pub fn is_begun(destination: &Path) -> bool {
        Partial::state_path(destination).exists()
    }

    /// Whether a response with these headers could be continued.
    pub fn is_versioned(headers: &HeaderMap) -> bool {
        Version::of(headers).is_some()
    }

    /// Where its bytes are.
    pub fn path(&self) -> &Path {
        self.partial.path()
    }

    /// Bytes that a later run need not move again.
    pub fn kept(&self) -> u64 {
        let from = self.partial.provenance().filter(|from| from.url == self.url);
        from.map_or(0, |from| match from.length.zip(self.partial.lacks()) {
            Some((length, lacks)) => length.saturating_sub(lacks),
            None => self.partial.written(),
        })
    }

    /// Gives up the last byte of a part that is whole, so that a request for the rest is no error.
    pub fn leave_a_rest(&mut self) -> Result<(), Fault> {
        match self.partial.provenance().and_then(|from| from.length) {
            Some(length @ 1..) if length == self.partial.written() => {
                self.partial.rewind(length - 1).map_err(|error| self.disk(&error))
            }
            _ => Ok(()),
        }
    }

    /// Where the part came from, if this URL can continue it.
    fn continued_by(&self, url: &Url) -> Option<&Provenance> {
        self.partial.provenance().filter(|from| self.kept() > 0 && from.served_by == served_by(url))
    }

    /// What a request for this URL needs, if it can continue the part.
    pub fn range(&self, url: &Url) -> Option<RangeHeaders> {
        // Without its condition, a range could be of any version.
        let version = self.continued_by(url)?.version.if_range().parse().ok()?;
        let range = format!("bytes={}-", self.partial.written());
        Some([(RANGE, range.parse().expect("it is ASCII")), (IF_RANGE, version)])
    }

    /// Whether the response is a 416 because the part is whole. Any other 416 to a range discards it.
    pub fn is_past_end(&mut self, head: &Head) -> Result<bool, Fault> {
        let (StatusCode::RANGE_NOT_SATISFIABLE, Some(from)) =
            (head.status, self.continued_by(head.url))
        else {
            return Ok(false);
        };
        let (range, written) = (ContentRange::of(head.headers), Some(self.partial.written()));
        let whole = range.and_then(|range| range.length).or(from.length) == written
            && from.length.or(written) == written
            && !from.version.is_contradicted_by(head.headers);
        if whole { Ok(true) } else { Err(self.misfit()) }
    }

    /// Readies the part for the body of a success.
    pub fn fit(&mut self, head: &Head, tell: &dyn Fn(Event)) -> Result<Span, Fault> {
        if head.status != StatusCode::PARTIAL_CONTENT {
            let length = self.start(head, head.body_length, tell)?;
            return Ok(Span { end: length, length, is_range: false });
        }
        let Some(ContentRange { bytes: Some(bytes), length }) = ContentRange::of(head.headers)
        else {
            return Err(self.misfit());
        };
        let length = match self.continued_by(head.url).cloned() {
            Some(from) if self.continues(&from, head.headers, &bytes, length) => {
                self.mark.skip_to(self.partial.written());
                tell(Event::Resumed { offset: bytes.start });
                self.partial.rewind(bytes.start).map_err(|error| self.disk(&error))?;
                length.or(from.length)
            }
            None if bytes.start == 0 && (length == Some(bytes.end) || self.can_build_on(head)) => {
                self.start(head, length, tell)?;
                length
            }
            _ => return Err(self.misfit()),
        };
        Ok(Span { end: Some(bytes.end), length, is_range: true })
    }

    /// Whether a 206 joins what we have without a gap, adds to it, and is of the same file.
    fn continues(
        &self,
        from: &Provenance,
        headers: &HeaderMap,
        bytes: &Range<u64>,
        length: Option<u64>,
    ) -> bool {
        let written = self.partial.written();
        from.version.is_continued_by(headers)
            && from.length.zip(length).is_none_or(|(old, new)| old == new)
            && bytes.start <= written
            && (bytes.end > written || Some(bytes.end) == length)
    }

    /// Whether a first piece, sent unasked, is of use. Not as a restart: those could follow one
    /// another within an attempt, where nothing counts them.
    fn can_build_on(&self, head: &Head) -> bool {
        self.partial.written() == 0 && Self::is_versioned(head.headers)
    }

    /// Starts from zero with this response, and gives the file's length if it is known.
    fn start(
        &mut self,
        head: &Head,
        length: Option<u64>,
        tell: &dyn Fn(Event),
    ) -> Result<Option<u64>, Fault> {
        let (version, served_by) = (Version::of(head.headers), served_by(head.url));
        let before = self.partial.provenance();
        let same = before.filter(|old| {
            old.url == self.url
                && old.served_by == served_by
                && Some(&old.version) == version.as_ref()
        });
        let length = length.or(same.and_then(|old| old.length));
        if self.partial.written() > 0 {
            self.mark.restart(same.is_some());
            let why = match (before, same) {
                (None, _) => {
                    "the server gave no proof of the file's version, so parts cannot be joined"
                }
                (_, Some(_)) => "the server does not send ranges",
                (_, None) => "the file is no longer the same",
            };
            tell(Event::Restarted { why });
        }
        let validator = Origin::validator(head.headers);
        self.origin = Origin { url: self.url.clone(), served_by: served_by.clone(), validator };
        let provenance =
            version.map(|version| Provenance { url: self.url.clone(), served_by, version, length });
        self.partial.restart(provenance).map_err(|error| self.disk(&error))?;
        Ok(length)
    }

    /// Adds the next piece of a body.
    pub fn append(&mut self, chunk: &[u8], span: Span) -> Result<(), Fault> {
        if span.end.is_some_and(|end| self.partial.written() + chunk.len() as u64 > end) {
            return Err(self.misfit());
        }
        self.partial.append(chunk).map_err(|error| self.disk(&error))?;
        self.mark.reach(self.kept());
        Ok(())
    }

    /// Takes the end of a body, and gives the file's length if it is now whole. A server may send
    /// less than was asked for.
    pub fn end(&self, span: Span) -> Result<Option<u64>, Fault> {
        let written = self.partial.written();
        if span.end.is_some_and(|end| written < end) {
            return Err(Fault::new(Kind::Connection, "the body ended early"));
        }
        Ok((!span.is_range || span.length == Some(written)).then_some(written))
    }

    pub(super) fn origin(&self) -> Origin {
        self.partial.provenance().map_or(self.origin.clone(), |from| Origin {
            url: from.url.clone(),
            served_by: from.served_by.clone(),
            validator: Some(from.version.if_range().to_owned()),
        })
    }

    /// Gives the whole part its name.
    pub async fn publish(&mut self) -> Result<(), Fault> {
        self.partial.publish().await.map_err(|error| self.disk(&error))
    }

    /// Gives up what has arrived.
    pub fn discard(&mut self) -> Result<(), Fault> {
        self.partial.restart(None).map_err(|error| self.disk(&error))
    }

    /// Discards the part, so that the next attempt asks for the whole file.
    fn misfit(&mut self) -> Fault {
        self.mark.restart(false);
        let why = "the server's range does not fit what has arrived, so that was discarded";
        self.discard().err().unwrap_or_else(|| Fault::new(Kind::Server, why))
    }

    pub(super) fn disk(&self, error: &io::Error) -> Fault {
        Fault::local(TransferError::cannot("write", self.partial.path(), error))
    }
}

pub(super) fn served_by(url: &Url) -> String {
    fingerprint(&[url.path()])
}
