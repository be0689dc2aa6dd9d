//! What a response's headers prove about how its bytes fit a file (RFC 9110, sections 13 to 15).

use std::time::{SystemTime, UNIX_EPOCH};

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_RANGE, DATE, ETAG, HeaderName, LAST_MODIFIED};
use serde::{Deserialize, Serialize};

pub(super) fn text<'h>(headers: &'h HeaderMap, name: &HeaderName) -> Option<&'h str> {
    headers.get(name)?.to_str().ok()
}

/// What tells one version of a file from every other.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Version {
    validator: Validator,
    /// Some servers give a compressed and a plain body the same tag.
    encoding: String,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Validator {
    Etag(String),
    LastModified(String),
}

fn encoding(headers: &HeaderMap) -> &str {
    text(headers, &CONTENT_ENCODING).unwrap_or("identity")
}

fn time(headers: &HeaderMap, name: &HeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(text(headers, name)?).ok()
}

/// Whether the second of the file's last change was over when it was served. If not, it may change
/// again under the same date (section 8.8.2.2).
fn is_settled(headers: &HeaderMap) -> bool {
    let times = time(headers, &LAST_MODIFIED).zip(time(headers, &DATE));
    times.is_some_and(|(modified, served)| modified < served)
}

/// The `ETag`, weak or strong, unless the file may change again under it.
///
/// nginx's is only the date and the size, and so no better than the date. It is known by spelling
/// the date out, since a response that is made anew each time is never settled, whatever its tag.
pub(super) fn tag(headers: &HeaderMap) -> Option<&str> {
    let tag = text(headers, &ETAG).filter(|tag| !tag.is_empty())?;
    let modified = time(headers, &LAST_MODIFIED).or_else(|| time(headers, &DATE));
    let second = modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    (is_settled(headers) || !second.is_some_and(|it| spells(tag, it.as_secs()))).then_some(tag)
}

/// Whether a tag holds this number: in hexadecimal as nginx's, in base 36 as older Caddy's, or in
/// decimal.
fn spells(tag: &str, number: u64) -> bool {
    [16, 36, 10].into_iter().any(|radix| {
        let digits = number.max(1).ilog(radix.into()) as usize + 1;
        let pieces = (0..tag.len()).filter_map(|at| tag.get(at..at + digits));
        pieces.map(|piece| u64::from_str_radix(piece, radix)).any(|it| it == Ok(number))
    })
}

impl Version {
    /// The version of this response, if it has a strong validator.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let validator = if headers.contains_key(ETAG) {
            Validator::Etag(tag(headers).filter(|tag| !tag.starts_with("W/"))?.to_owned())
        } else {
            let modified = text(headers, &LAST_MODIFIED).filter(|_| is_settled(headers))?;
            Validator::LastModified(modified.to_owned())
        };
        Some(Self { validator, encoding: encoding(headers).to_owned() })
    }

    /// The value for `If-Range`.
    pub fn if_range(&self) -> &str {
        let (Validator::Etag(value) | Validator::LastModified(value)) = &self.validator;
        value
    }

    /// Whether a response names another version.
    pub fn is_contradicted_by(&self, headers: &HeaderMap) -> bool {
        let name = match self.validator {
            Validator::Etag(_) => ETAG,
            Validator::LastModified(_) => LAST_MODIFIED,
        };
        headers.get(name).is_some_and(|value| value != self.if_range())
    }

    /// Whether a 206 is a part of this version. It must repeat a tag, but need not repeat a date.
    pub fn is_continued_by(&self, headers: &HeaderMap) -> bool {
        let untagged = matches!(self.validator, Validator::Etag(_)) && !headers.contains_key(ETAG);
        !untagged && !self.is_contradicted_by(headers) && encoding(headers) == self.encoding
    }
}

/// A `Content-Range`.
pub(super) struct ContentRange {
    /// The bytes in the response; none in a 416.
    pub bytes: Option<std::ops::Range<u64>>,
    pub length: Option<u64>,
}

impl ContentRange {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let (unit, rest) = text(headers, &CONTENT_RANGE)?.split_once(' ')?;
        let (bytes, length) =
            rest.split_once('/').filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
        let length = if length == "*" { None } else { Some(length.parse().ok()?) };
        let bytes = match bytes.split_once('-') {
            Some((first, last)) => {
                Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
            }
            None => None,
        };
        let senseless = |bytes: &std::ops::Range<u64>| {
            bytes.is_empty() || length.is_some_and(|all| bytes.end > all)
        };
        (!bytes.as_ref().is_some_and(senseless)).then_some(Self { bytes, length })
    }
}
