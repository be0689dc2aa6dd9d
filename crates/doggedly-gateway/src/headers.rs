//! The headers that the gateway reads, and those that go no further.

use std::time::Duration;

use doggedly_core::parse_duration;
use http::header::{CONNECTION, CONTENT_TYPE, COOKIE, TE, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use crate::grpc_timeout::grpc_timeout;
use crate::reply::Refusal;

/// What a caller asks of the gateway.
#[derive(Default)]
pub(crate) struct Wishes {
    pub idempotent: Option<bool>,
    pub deadline: Option<Duration>,
    pub is_grpc: bool,
}

/// Reads a request's wishes, and leaves only the headers that are for the upstream.
pub(crate) fn take_wishes(headers: &mut HeaderMap) -> Result<Wishes, Refusal> {
    let mut wishes = Wishes { is_grpc: is_grpc(headers), ..Wishes::default() };
    if wishes.is_grpc {
        wishes.deadline = headers.get("grpc-timeout").and_then(|it| grpc_timeout(text(it)));
    }
    let refuse = |why| Refusal::of_request(StatusCode::BAD_REQUEST, why);
    let (mut takes_trailers, mut is_websocket) = (false, false);
    for (name, value) in
        take_own(headers, |name| matches!(name, "host" | "expect") || name.starts_with("doggedly-"))
    {
        let value = text(&value);
        match name.as_str() {
            "doggedly-idempotent" => {
                let marked = value.to_ascii_lowercase().parse();
                wishes.idempotent =
                    Some(marked.map_err(|_| refuse("Doggedly-Idempotent is true or false"))?);
            }
            "doggedly-deadline" => {
                let deadline = parse_duration(value);
                wishes.deadline = Some(
                    deadline
                        .map_err(|_| refuse("Doggedly-Deadline is a time such as 250ms or 2s"))?,
                );
            }
            // No other upgrade is passed on: after `h2c`, a caller could ask for any path unseen.
            "upgrade" => is_websocket = value.eq_ignore_ascii_case("websocket"),
            "te" => takes_trailers |= value.contains("trailers"),
            _ => {}
        }
    }
    // HTTP/2 may split them, and an HTTP/1.1 server reads one line (RFC 9113, section 8.2.3).
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies = Vec::from_iter(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes));
        let joined =
            HeaderValue::from_bytes(&cookies.join(&b"; "[..])).expect("its parts were values");
        headers.insert(COOKIE, joined);
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if is_websocket {
        upgrade_to_websocket(headers);
    }
    Ok(wishes)
}

/// Leaves only a response's headers that are for the caller.
pub(crate) fn drop_hop_by_hop(headers: &mut HeaderMap) {
    take_own(headers, |_| false);
}

pub(crate) fn upgrade_to_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Takes out the headers that are about one connection (RFC 9110, section 7.6.1), and any others
/// that are `ours`.
fn take_own(headers: &mut HeaderMap, ours: fn(&str) -> bool) -> Vec<(HeaderName, HeaderValue)> {
    let options = headers.get_all(CONNECTION).iter().flat_map(|it| text(it).split(','));
    let is_usual = |option: &&str| option.eq_ignore_ascii_case("keep-alive");
    let options = Vec::from_iter(options.map(str::trim).filter(|option| !is_usual(option)));
    let listed = |name: &str| options.iter().any(|option| option.eq_ignore_ascii_case(name));
    let is_own = |name: &str| {
        matches!(name, "connection" | "keep-alive" | "te" | "transfer-encoding" | "upgrade")
            || name.starts_with("proxy-")
            || ours(name)
            || listed(name)
    };
    let names = Vec::from_iter(headers.keys().filter(|name| is_own(name.as_str())).cloned());
    names.into_iter().filter_map(|name| headers.remove(&name).map(|value| (name, value))).collect()
}

/// gRPC-Web, which any HTTP version carries, is not meant.
pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    let rest = content_type(headers).strip_prefix("application/grpc");
    rest.is_some_and(|rest| !rest.starts_with('-'))
}

fn content_type(headers: &HeaderMap) -> &str {
    headers.get(CONTENT_TYPE).map_or("", text)
}

pub(crate) fn text(value: &HeaderValue) -> &str {
    value.to_str().unwrap_or_default()
}

/// Gives a value memory of its own.
pub(crate) fn copy_value(value: &mut HeaderValue) {
    if let Ok(mut copy) = HeaderValue::from_bytes(value.as_bytes()) {
        copy.set_sensitive(value.is_sensitive());
        *value = copy;
    }
}
