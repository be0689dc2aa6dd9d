//! What the gateway itself tells a caller.

use std::time::Duration;

use doggedly::GaveUp;
use doggedly_core::{Applied, Kind, Reason};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use crate::body::Held;

const ATTEMPTS: HeaderName = HeaderName::from_static("doggedly-attempts");
const REASON: HeaderName = HeaderName::from_static("doggedly-reason");

/// Why a request was given up, and what a caller needs to know to send it again later.
#[derive(Clone, Copy)]
pub(crate) struct Stop {
    pub reason: &'static str,
    pub applied: Applied,
    /// The kind of the failure, where the status does not show it.
    pub kind: Option<Kind>,
}

/// Says in a response how many requests were sent for it, and why no more were.
pub(crate) fn explain(headers: &mut HeaderMap, attempts: u32, stop: Option<Stop>, is_grpc: bool) {
    const ONE: HeaderValue = HeaderValue::from_static("1");
    headers.insert(ATTEMPTS, if attempts == 1 { ONE } else { attempts.into() });
    let Some(Stop { reason, applied, kind }) = stop else { return };
    // A gateway further on has forbidden a retry, and knows why.
    if reason != Reason::Permanent.as_str() || !headers.contains_key(REASON) {
        headers.insert(REASON, HeaderValue::from_static(reason));
    }
    headers.insert("doggedly-applied", HeaderValue::from_static(applied.as_str()));
    if let Some(kind) = kind {
        headers.insert("doggedly-kind", HeaderValue::from_static(kind.as_str()));
    }
    // The SDKs of OpenAI, Anthropic and Stripe obey these, and so does gRPC's own retrying.
    headers.insert("x-should-retry", HeaderValue::from_static("false"));
    headers.insert("stripe-should-retry", HeaderValue::from_static("false"));
    if is_grpc {
        headers.insert("grpc-retry-pushback-ms", HeaderValue::from_static("-1"));
    }
}

/// A wait as the value of `Retry-After`.
pub(crate) fn retry_after(wait: Duration) -> HeaderValue {
    (wait.as_secs_f64().ceil() as u64).max(1).into()
}

/// The end of a request that has no response of the upstream's.
pub(crate) struct Refusal {
    pub status: StatusCode,
    pub stop: Stop,
    pub message: String,
    pub attempts: u32,
    pub retry_after: Option<Duration>,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: &'static str, message: impl Into<String>) -> Self {
        let stop = Stop { reason, applied: Applied::Unsent, kind: None };
        Self { status, stop, message: message.into(), attempts: 0, retry_after: None }
    }

    /// Says what came of the requests that were sent for it.
    pub fn with_applied(self, applied: Applied) -> Self {
        Self { stop: Stop { applied, ..self.stop }, ..self }
    }

    /// For a request that is at fault itself.
    pub fn of_request(status: StatusCode, message: &str) -> Self {
        Self::new(status, Reason::Permanent.as_str(), message)
    }

    /// For a request that would have to wait too long.
    pub fn busy(reason: &'static str, message: impl Into<String>, wait: Duration) -> Self {
        let mut refusal = Self::new(StatusCode::SERVICE_UNAVAILABLE, reason, message);
        // Only an open breaker speaks of an outage. Otherwise there are too many callers.
        refusal.stop.kind = (reason != Reason::CircuitOpen.as_str()).then_some(Kind::Throttled);
        Self { retry_after: Some(wait), ..refusal }
    }

    /// For a request whose last attempt ended in this error.
    pub fn after(gave_up: GaveUp, error: &str) -> Self {
        let status = match gave_up.kind() {
            Some(Kind::ConnectTimeout | Kind::ReadTimeout) => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self::new(status, gave_up.reason().as_str(), format!("{error}; {gave_up}"))
    }

    pub fn into_response(self, is_grpc: bool) -> Response<Held> {
        let message = format!("doggedly: {}", self.message);
        let mut headers = HeaderMap::new();
        explain(&mut headers, self.attempts, Some(self.stop), is_grpc);
        if let Some(wait) = self.retry_after {
            headers.insert(RETRY_AFTER, retry_after(wait));
        }
        let mut response = if is_grpc {
            let code = doggedly_core::grpc::code_for(self.status.as_u16());
            let encoded =
                percent_encoding::utf8_percent_encode(&message, percent_encoding::NON_ALPHANUMERIC);
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert("grpc-status", code.into());
            headers.insert("grpc-message", encoded.to_string().try_into().expect("it is ASCII"));
            Response::new(Held::default())
        } else {
            // The shape that most SDKs know how to show.
            let body = serde_json::json!({"error": {"type": self.stop.reason, "message": message}});
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            let mut response = Response::new(Held::whole(format!("{body}\n").into()));
            *response.status_mut() = self.status;
            response
        };
        *response.headers_mut() = headers;
        response
    }
}
