//! Keeping a caller who follows a response's address on the gateway, as nginx's `proxy_redirect` does.

use http::header::{HOST, LOCATION, REFRESH};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Request};
use url::Url;

use crate::Route;
use crate::headers::{copy_value, text};

/// How the caller knows the gateway. It is spelled out only for a response that has an address.
pub(crate) struct OwnOrigin {
    host: Option<HeaderValue>,
    /// HTTP/2's form of that.
    authority: Option<Authority>,
    is_behind_tls: bool,
}

impl OwnOrigin {
    pub fn of<B>(request: &Request<B>) -> Self {
        let headers = request.headers();
        Self {
            host: headers.get(HOST).cloned(),
            authority: request.uri().authority().cloned(),
            is_behind_tls: headers.get("x-forwarded-proto").is_some_and(|it| it == "https"),
        }
    }

    /// Lets go of the connection's buffer.
    pub fn copy_host(&mut self) {
        self.host.iter_mut().for_each(copy_value);
    }

    /// The scheme and the host, or nothing.
    fn spelled(&self) -> String {
        let host = self.host.as_ref().map(text).or(self.authority.as_ref().map(Authority::as_str));
        let scheme = if self.is_behind_tls { "https://" } else { "http://" };
        host.filter(|host| !host.is_empty()).map(|host| [scheme, host].concat()).unwrap_or_default()
    }
}

/// Gives the addresses that lie within the route's upstream their place on the gateway.
pub(crate) fn rewrite(headers: &mut HeaderMap, route: &Route, own_origin: &OwnOrigin) {
    for name in [LOCATION, REFRESH] {
        let Some(value) = headers.get_mut(&name) else { continue };
        let whole = String::from_utf8_lossy(value.as_bytes());
        // That one reads `5; url=ADDRESS`.
        let start = if name == REFRESH { whole.find('=').map_or(0, |at| at + 1) } else { 0 };
        let (delay, address) = whole.split_at(start);
        // One that is relative to the request's path leads to the same place on both.
        if (address.starts_with('/') || Url::parse(address).is_ok())
            && let Some(target) = route.target(address)
        {
            let is_path = address.starts_with('/') && !address.starts_with("//");
            let origin = if is_path { String::new() } else { own_origin.spelled() };
            if let Ok(rewritten) = [delay, &origin, &target].concat().try_into() {
                *value = rewritten;
            }
        }
    }
}
