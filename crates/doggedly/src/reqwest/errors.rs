//! What a `reqwest::Error` shows.

use std::io::{self, ErrorKind};

use crate::classify::{DynError, chain, find};
use crate::{Failure, Kind, Sent};

/// Describes an error from sending one request or from reading its answer.
///
/// "Never sent" is said of the hop that failed. If the client follows redirects, an earlier hop
/// may have been delivered all the same.
pub fn failure(error: &reqwest::Error) -> Failure {
    if let Some(status) = error.status() {
        return Failure::status(status.as_u16());
    }
    // The predicates overlap, so their order matters.
    if error.is_connect() || error.is_dns() {
        return Failure::of(connect_kind(error)).with_sent(Sent::No);
    }
    if error.is_builder() {
        return Failure::of(Kind::BadRequest).with_sent(Sent::No);
    }
    let transport = chain(error).find_map(crate::http::recognise);
    if error.is_request() {
        return match transport {
            _ if error.is_timeout() => Failure::of(Kind::ReadTimeout),
            // TLS 1.3 refuses a client's certificate only after the handshake seems done.
            _ if says(error, &["certificate"]) => Failure::of(Kind::Tls).with_sent(Sent::Maybe),
            Some(failure) => failure,
            None => Failure::of(Kind::Connection),
        };
    }
    // A cut body and bad JSON are both decoding errors; only the first has the transport beneath.
    let ended_early =
        find(error).is_some_and(|io: &io::Error| io.kind() == ErrorKind::UnexpectedEof);
    let kind = match () {
        () if error.is_timeout() => Kind::ReadTimeout,
        () if transport.is_some() || ended_early => Kind::Connection,
        () if error.is_decode() || error.is_redirect() => Kind::Malformed,
        () => Kind::Other,
    };
    Failure::of(kind).with_sent(Sent::Yes)
}

fn connect_kind(error: &reqwest::Error) -> Kind {
    // The types of these errors are private to reqwest and hyper-util.
    const LOGIN_REFUSED: &[&str] = &["proxy authorization required", "credentials not accepted"];
    // rustls reports whatever it rejects as invalid data; a cut handshake has another kind.
    let mut io = chain(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    let rejected = io.any(|io| io.kind() == ErrorKind::InvalidData);
    match () {
        () if says(error, LOGIN_REFUSED) => Kind::ProxyAuth,
        () if says(error, &["certificate"]) => Kind::Tls,
        () if rejected && !says(error, &["internalerror"]) => Kind::Tls,
        () if error.proxy_url().is_some() => Kind::Proxy,
        () if error.is_timeout() => Kind::ConnectTimeout,
        () => Kind::Connection,
    }
}

/// Whether the root cause says one of these. The messages above it hold URLs, which may say anything.
fn says(error: &DynError, phrases: &[&str]) -> bool {
    let root = chain(error).skip(1).last().map(|cause| cause.to_string().to_ascii_lowercase());
    root.is_some_and(|message| phrases.iter().any(|phrase| message.contains(phrase)))
}

pub(crate) fn recognise(error: &DynError) -> Option<Failure> {
    #[cfg(feature = "reqwest-middleware")]
    let error: &DynError = match error.downcast_ref() {
        Some(reqwest_middleware::Error::Reqwest(inner)) => inner,
        Some(reqwest_middleware::Error::Middleware(inner)) => {
            return Some(crate::classify(inner.as_ref()));
        }
        None => error,
    };
    let failure = failure(error.downcast_ref()?);
    // Nothing here tells whether a redirect came first.
    Some(if failure.sent == Sent::No { failure.with_sent(Sent::Maybe) } else { failure })
}
