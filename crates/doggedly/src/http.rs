//! What every HTTP driver shares, in the types of the `http` crate.

use std::time::SystemTime;

use http::header::{HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode};

use crate::classify::{DynError, find};
pub use crate::transport::{Stage, transport_failure};
use crate::{Failure, Hints, Kind, Sent, Work, engine};

/// A request extension that says whether this very request is safe to send twice, whatever its
/// method and the policy say.
#[derive(Clone, Copy, Debug)]
pub struct Idempotent(pub bool);

/// What an answer's headers say about the upstream's limit and about coming back.
#[inline]
pub fn hints(status: StatusCode, headers: &HeaderMap) -> Hints {
    Hints::parse(status.as_u16(), headers, SystemTime::now())
}

/// An answer that is a failure. `body` is as much of its start as was read, and may be empty.
pub fn status_failure(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Failure {
    let hints = hints(status, headers).with_body(status.as_u16(), body);
    Failure::status(status.as_u16()).with_hints(hints)
}

/// Describes a request for the resend rule, and gives it an idempotency key if it should have one.
pub fn prepare(
    policy: &engine::Policy,
    method: &Method,
    headers: &mut HeaderMap,
    marked: Option<Idempotent>,
) -> Work {
    let own_key = policy.idempotency_header().and_then(|name| headers.get(name));
    let mut work = Work {
        marked: marked.map(|Idempotent(safe)| safe),
        keyed: own_key.is_some_and(|key| !key.is_empty()),
        ..Work::request(method.as_str())
    };
    if let Some(name) = work.wants_key(policy) {
        let name = HeaderName::try_from(name).expect("a policy's header name is a token");
        let key = HeaderValue::try_from(crate::idempotency::fresh_key()).expect("a key is ASCII");
        headers.insert(name, key);
        work.keyed = true;
    }
    work
}

pub(crate) fn recognise(error: &DynError) -> Option<Failure> {
    let hyper = error.downcast_ref::<hyper::Error>()?;
    let io = find::<std::io::Error>(error).map(std::io::Error::kind);
    Some(if find(error).is_some_and(is_unprocessed) {
        Failure::of(Kind::Connection).with_sent(Sent::No)
    } else if hyper.is_timeout() || io == Some(std::io::ErrorKind::TimedOut) {
        Failure::of(Kind::ReadTimeout)
    } else if hyper.is_parse() {
        Failure::of(Kind::Malformed)
    } else if hyper.is_user() {
        Failure::of(Kind::Other)
    } else {
        Failure::of(Kind::Connection)
    })
}

/// RFC 9113, section 8.7. A stream gets a graceful GOAWAY's error only if it is past the last one
/// that the server took.
fn is_unprocessed(error: &h2::Error) -> bool {
    error.is_remote()
        && match error.reason() {
            Some(h2::Reason::REFUSED_STREAM) => error.is_reset(),
            Some(h2::Reason::NO_ERROR) => error.is_go_away(),
            _ => false,
        }
}
