//! The redirect rule, one hop at a time, so that each hop is judged and retried on its own.

use http::header::{self, HeaderName};
use http::{HeaderMap, Method, StatusCode};
use url::Url;

/// The most redirects that one request may follow.
pub const MAX_REDIRECTS: u8 = 20;

/// Headers that describe a body, and go when it does.
const ABOUT_THE_BODY: [HeaderName; 4] = [
    header::CONTENT_ENCODING,
    header::CONTENT_LANGUAGE,
    header::CONTENT_LENGTH,
    header::CONTENT_TYPE,
];

/// The only other headers that another origin may see. Any custom header may hold a key.
const HARMLESS: [HeaderName; 6] = [
    header::ACCEPT,
    header::ACCEPT_ENCODING,
    header::ACCEPT_LANGUAGE,
    header::IF_RANGE,
    header::RANGE,
    header::USER_AGENT,
];

/// Why a redirect cannot be followed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RedirectError {
    /// The chain is longer than [`MAX_REDIRECTS`], and probably a loop.
    #[error("more than {MAX_REDIRECTS} redirects")]
    TooMany,
    /// `Location` is not an HTTP or HTTPS URL.
    #[error("redirected to something that is not an http or https URL")]
    BadLocation,
}

/// Where a request has got to, and what of the original may still go with it.
#[derive(Clone, PartialEq, Eq)]
pub struct Hop {
    /// The method to send.
    pub method: Method,
    /// Where to send it.
    pub url: Url,
    /// Whether the original body goes too.
    pub with_body: bool,
    /// Whether every hop so far stayed at the first origin, so that credentials may go too.
    pub trusted: bool,
    /// The redirects followed to get here.
    pub redirects: u8,
}

impl Hop {
    /// The request as the user gave it.
    pub fn first(method: Method, url: Url) -> Self {
        Self { method, url, with_body: true, trusted: true, redirects: 0 }
    }

    /// The next hop, if this answer is a redirect.
    pub fn follow(
        &self,
        status: StatusCode,
        response: &HeaderMap,
    ) -> Result<Option<Self>, RedirectError> {
        let becomes_get = match status.as_u16() {
            301 | 302 => self.method == Method::POST,
            303 => self.method != Method::HEAD,
            307 | 308 => false,
            _ => return Ok(None),
        };
        let Some(location) = response.get(header::LOCATION) else {
            return Ok(None);
        };
        if self.redirects >= MAX_REDIRECTS {
            return Err(RedirectError::TooMany);
        }
        let url = str::from_utf8(location.as_bytes())
            .ok()
            .and_then(|location| self.url.join(location).ok())
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or(RedirectError::BadLocation)?;
        Ok(Some(Self {
            method: if becomes_get { Method::GET } else { self.method.clone() },
            with_body: self.with_body && !becomes_get,
            trusted: self.trusted && same_party(&self.url, &url),
            redirects: self.redirects + 1,
            url,
        }))
    }

    /// Whether a header of the original request goes with this hop.
    pub fn carries(&self, name: &HeaderName) -> bool {
        if ABOUT_THE_BODY.contains(name) {
            self.with_body
        } else {
            self.trusted || HARMLESS.contains(name)
        }
    }

    /// Those of the original request's headers that go with this hop.
    pub fn headers(&self, original: &HeaderMap) -> HeaderMap {
        original
            .iter()
            .filter(|(name, _)| self.carries(name))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }
}

/// The same origin, or the same host's move from HTTP to HTTPS on the standard ports.
fn same_party(from: &Url, to: &Url) -> bool {
    let upgrade = to.scheme() == "https" && from.port().is_none() && to.port().is_none();
    from.origin() == to.origin() || (upgrade && from.host() == to.host())
}
