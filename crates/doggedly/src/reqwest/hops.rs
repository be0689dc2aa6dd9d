//! Sees the redirects that the client follows, so that a retry repeats only the hop that failed.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;

use reqwest::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use reqwest::{Method, Request, StatusCode, Url, redirect};

use crate::Work;

pub(super) struct Hop {
    from: Option<Url>,
    status: StatusCode,
    to: Url,
}

thread_local! {
    /// The hops of the request that is being polled. reqwest asks its policy from inside that poll.
    static HOPS: RefCell<Option<Vec<Hop>>> = const { RefCell::new(None) };
}

/// A policy that decides as `policy` does, and takes note.
pub(super) fn recording(policy: redirect::Policy) -> redirect::Policy {
    redirect::Policy::custom(move |attempt| {
        HOPS.with_borrow_mut(|hops| {
            let (from, to) = (attempt.previous().last().cloned(), attempt.url().clone());
            hops.as_mut().map(|hops| hops.push(Hop { from, status: attempt.status(), to }))
        });
        policy.redirect(attempt)
    })
}

/// Awaits `sending`, and adds its redirects to `hops` as they happen.
pub(super) async fn watch<F: Future>(hops: &mut Vec<Hop>, sending: F) -> F::Output {
    let mut sending = pin!(sending);
    poll_fn(|context| {
        let outer = HOPS.replace(Some(std::mem::take(hops)));
        let polled = sending.as_mut().poll(context);
        *hops = HOPS.replace(outer).unwrap_or_default();
        polled
    })
    .await
}

/// Moves `request` along `hops`, as the client did. Returns whether it got to the last one.
///
/// It stops where they leave the origin: a request made straight to the other one would carry the
/// client's default headers, which may hold credentials.
pub(super) fn follow(request: &mut Request, work: &mut Work, hops: Vec<Hop>) -> bool {
    for Hop { from, status, to } in hops {
        let is_ours = from.is_some_and(|from| from.path() == request.url().path());
        if !is_ours || to.origin() != request.url().origin() {
            return false;
        }
        let becomes_get = match status {
            StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND => request.method() == Method::POST,
            StatusCode::SEE_OTHER => request.method() != Method::HEAD,
            _ => false,
        };
        if becomes_get {
            *work = Work { marked: Some(true), ..Work::default() };
            *request.method_mut() = Method::GET;
            *request.body_mut() = None;
            for name in [CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING] {
                request.headers_mut().remove(name);
            }
        }
        *request.url_mut() = to;
    }
    true
}
