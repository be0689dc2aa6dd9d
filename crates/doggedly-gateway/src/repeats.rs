//! Requests that a caller sends again under the same idempotency key and credential.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use doggedly::clock;
use doggedly_core::{Applied, Hints, Policy, Reason, Tick};
use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};
use ring::digest::{Context, SHA256};
use tokio::sync::OwnedMutexGuard;

use crate::body::Held;
use crate::identity::Identity;
use crate::reply::{self, Refusal};

/// The most keys that are remembered. The oldest go first.
const MOST_KEYS: usize = 100_000;
/// The largest response that is kept for a repeat, and what all of them may hold.
const LARGEST_RESPONSE: usize = 64 << 10;
const ALL_RESPONSES: usize = 32 << 20;
/// SDKs retry within seconds. After this long, a repeat of what we gave up on is a new call.
const GAVE_UP_FOR: Duration = Duration::from_secs(30);

type Digest = [u8; 32];
/// A response, until its room is needed.
type Kept = Arc<Mutex<Option<Response<Bytes>>>>;

/// What came of the last request under a key. It is locked while one is under way.
#[derive(Default)]
struct Memory {
    content: Digest,
    /// Of the headers that [may](Identity::possible) tell its caller from another.
    sender: Digest,
    /// Until then, a repeat is not sent.
    binds_until: Tick,
    /// It may have taken effect, and would do so again.
    may_be_applied: bool,
    applied: Applied,
    reason: Option<&'static str>,
    response: Kept,
}

#[derive(Default)]
pub(crate) struct Repeats(Mutex<State>);

#[derive(Default)]
struct State {
    keys: HashMap<Digest, Arc<tokio::sync::Mutex<Memory>>>,
    order: VecDeque<Digest>,
    responses: VecDeque<(usize, Kept)>,
    response_bytes: usize,
}

pub(crate) enum Seen {
    New(Claim),
    Before(Result<Response<Held>, Refusal>),
}

/// The right to send a request under its key.
pub(crate) struct Claim {
    memory: OwnedMutexGuard<Memory>,
    /// For how long a write that may have been applied must not be repeated. Zero if the upstream
    /// takes keys itself.
    ttl: Duration,
}

/// The caller's own idempotency key, if it gave one.
pub(crate) fn key<'h>(policy: &Policy, headers: &'h HeaderMap) -> Option<&'h HeaderValue> {
    static USUAL: [HeaderName; 2] =
        [HeaderName::from_static("idempotency-key"), HeaderName::from_static("x-idempotency-key")];
    let named = policy.idempotency_header().and_then(|name| headers.get(name));
    let usual = USUAL.iter().filter_map(|name| headers.get(name));
    named.into_iter().chain(usual).find(|key| !key.is_empty())
}

impl Repeats {
    /// Waits for any request that is under way with this key. `own` tells the upstream and the key.
    pub async fn check(
        &self,
        own: [&[u8]; 2],
        (method, url, headers, body): (&Method, &str, &HeaderMap, &[u8]),
        ttl: Duration,
    ) -> Seen {
        let Identity { certain, possible } = Identity::of(headers);
        let (key, sender) = (digest(own.into_iter().chain(certain)), digest(possible));
        let content = digest([method.as_str().as_bytes(), url.as_bytes(), body]);
        let entry = self.state().entry(key);
        let mut memory = entry.lock_owned().await;
        // Where a repeat does no harm, what may be another caller's request is simply sent.
        if memory.binds_until <= clock::now() || (memory.sender != sender && !memory.may_be_applied)
        {
            *memory = Memory { content, sender, ..Memory::default() };
            return Seen::New(Claim { memory, ttl });
        }
        let response = locked(&memory.response).clone();
        // A job would spend its attempts on this memory, unless it knows when that ends.
        let wait = (!memory.may_be_applied && memory.reason.is_some())
            .then(|| memory.binds_until - clock::now());
        let refusal = |status, reason, message| {
            Refusal::new(status, reason, message).with_applied(memory.applied)
        };
        Seen::Before(match (response, memory.reason) {
            _ if memory.content != content => Err(Refusal::of_request(
                StatusCode::UNPROCESSABLE_ENTITY,
                "this idempotency key was used for another request",
            )),
            _ if memory.sender != sender => Err(refusal(
                StatusCode::CONFLICT,
                Reason::Unsafe.as_str(),
                "a request with this idempotency key may have taken effect, but it had other \
                 headers, so its response may be another caller's; give a new request a new key",
            )),
            (Some(response), _) => Ok(with_least_wait(response, wait).map(Held::whole)),
            (None, Some(reason)) if reason != Reason::Unsafe.as_str() => Err(Refusal {
                retry_after: wait,
                ..refusal(
                    StatusCode::BAD_GATEWAY,
                    reason,
                    "a request with this idempotency key has just been given up",
                )
            }),
            (None, _) => Err(refusal(
                StatusCode::BAD_GATEWAY,
                Reason::Unsafe.as_str(),
                "a request with this idempotency key may have taken effect; if the upstream takes \
                 keys, start the gateway with --idempotency-header",
            )),
        })
    }

    /// Remembers how a request ended. `response` is `None` if the upstream gave none.
    pub fn ended(
        &self,
        mut claim: Claim,
        reason: Option<Reason>,
        response: Option<&Response<Held>>,
    ) {
        let memory = &mut *claim.memory;
        memory.reason = reason.map(Reason::as_str);
        if matches!(reason, Some(Reason::Attempts | Reason::Budget | Reason::Unsafe)) {
            memory.binds_until = memory.binds_until.max(clock::now() + GAVE_UP_FOR);
        }
        let is_small = |it: &&Response<Held>| {
            it.body().is_whole() && it.body().start().len() <= LARGEST_RESPONSE
        };
        let Some(response) =
            response.filter(is_small).filter(|_| memory.binds_until > clock::now())
        else {
            return;
        };
        // Copies, because the originals keep their connection's buffers alive.
        let mut kept = Response::new(Bytes::copy_from_slice(response.body().start()));
        *kept.status_mut() = response.status();
        let mut size = kept.body().len();
        for (name, value) in response.headers() {
            size += size_of::<(HeaderName, HeaderValue)>() + value.len();
            kept.headers_mut()
                .append(name, HeaderValue::from_bytes(value.as_bytes()).expect("it was one"));
        }
        kept.headers_mut().insert("doggedly-attempts", 0.into());
        *locked(&memory.response) = Some(kept);
        let mut state = self.state();
        state.responses.push_back((size, memory.response.clone()));
        state.response_bytes += size;
        while state.response_bytes > ALL_RESPONSES
            && let Some((size, oldest)) = state.responses.pop_front()
        {
            state.response_bytes -= size;
            *locked(&oldest) = None;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.0)
    }
}

impl State {
    fn entry(&mut self, key: Digest) -> Arc<tokio::sync::Mutex<Memory>> {
        if self.order.len() > MOST_KEYS {
            self.order.pop_front().and_then(|oldest| self.keys.remove(&oldest));
        }
        let new = || {
            self.order.push_back(key);
            Arc::default()
        };
        self.keys.entry(key).or_insert_with(new).clone()
    }
}

impl Claim {
    /// Says whether the request may have been applied. That holds if the caller hangs up.
    pub fn set_applied(&mut self, applied: Applied) {
        let may_be_applied = applied == Applied::Maybe;
        self.memory.applied = applied;
        self.memory.may_be_applied = may_be_applied && !self.ttl.is_zero();
        self.memory.binds_until = if may_be_applied { clock::now() + self.ttl } else { Tick::ZERO };
    }
}

fn with_least_wait(mut response: Response<Bytes>, wait: Option<Duration>) -> Response<Bytes> {
    let Some(wait) = wait else { return response };
    let named = Hints::parse(response.status().as_u16(), response.headers(), SystemTime::now());
    let wait = wait.max(named.retry_after.unwrap_or_default());
    response.headers_mut().insert(RETRY_AFTER, reply::retry_after(wait));
    response
}

fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&part.len().to_le_bytes());
        context.update(part);
    }
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
