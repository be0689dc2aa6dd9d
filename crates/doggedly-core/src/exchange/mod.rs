//! One HTTP request and its responses, the same for every client.

mod effect;
mod graphql;
mod redirect;

use std::borrow::Cow;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, SystemTime};

use effect::Effect;
pub use redirect::{Redirects, origin};

use crate::guards::Usage;
use crate::hints::Envelope;
use crate::resend::is_turned_away;
use crate::scope::{Fingerprint, Intent};
use crate::{Failure, Hints, Kind, Policy, Redactor, Scope, Stopped, Tick, Work, Write};

/// An upload is not silence. It is allowed the time that this many bytes a second would take.
const SLOWEST_UPLOAD: u64 = 16_000;

/// A request as its driver sees it, before it is sent.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// In upper case.
    pub method: &'a str,
    /// Absolute.
    pub url: &'a str,
    /// Looks up a header, in any letter case.
    pub header: &'a dyn Fn(&str) -> Option<Cow<'a, [u8]>>,
    /// `None` if it cannot be read beforehand, as with a file or a stream.
    pub body: Option<&'a [u8]>,
    /// Whether the caller called this very request idempotent.
    pub marked: Option<bool>,
}

/// One request, through all its attempts.
///
/// [`start`](Self::start) it and add its [`new_key`](Self::new_key). For each attempt, say
/// [`sending`](Self::sending), and then [`responded`](Self::responded) or [`failed`](Self::failed),
/// whose failure is for the [`Call`](crate::Call).
#[derive(Debug)]
pub struct Exchange {
    policy: Policy,
    work: Work,
    is_graphql: bool,
    envelope: Option<&'static Envelope>,
    /// The header, and the key for it.
    new_key: Option<(String, String)>,
    write: Option<Write>,
    /// If it is watched: a hash of its origin, and what it is known by if it is a write that a
    /// success may refuse.
    pub(crate) origin: u64,
    pub(crate) mutation: Option<Fingerprint>,
    /// A hash of the whole of it, if it is watched and writes.
    pub(crate) content: Option<u64>,
}

impl Exchange {
    /// How much is read of a body that may explain a failure.
    pub const ERROR_BODY: usize = 16 << 10;
    /// How long that may take. The status says what happened, so its explanation is not worth more.
    pub const ERROR_BODY_TIME: Duration = Duration::from_secs(2);

    /// Describes a request without giving it a key or telling any scope.
    pub fn new(policy: &Policy, request: &Request<'_>) -> Self {
        let mut work = Work { marked: request.marked, ..Work::request(request.method) };
        let (_, authority, path) = redirect::split(request.url);
        let credential = Usage::CREDENTIALS.into_iter().find_map(request.header);
        let size = request.body.map_or(0, |body| body.len() as u64);
        work.usage = Usage::of(request.method, path, credential.as_deref(), size);
        let is_graphql = match request.body.filter(|_| request.method == "POST") {
            Some(body) => {
                let (effect, is_graphql) = effect::of_post(&path.to_ascii_lowercase(), body);
                work.idempotent_method = effect == Effect::Read;
                work.repeatable_if_answered = effect == Effect::UntilAnswered;
                is_graphql
            }
            None => path.trim_end_matches('/').ends_with("graphql"),
        };
        work.idempotent_method &= !(request.method == "PUT" && effect::appends(request.url, path));
        work.keyed = own_key(policy, request).is_some();
        let policy = policy.clone();
        let envelope = Envelope::at(authority, path);
        Self {
            policy,
            work,
            is_graphql,
            envelope,
            new_key: None,
            write: None,
            origin: 0,
            mutation: None,
            content: None,
        }
    }

    /// Describes a request that a driver sends, in the `scope` of the attempt that makes it. If
    /// this policy or one around it names a header, a write gets a key: the one that it had in an
    /// earlier attempt, or else a fresh one.
    pub fn start(
        policy: &Policy,
        request: &Request<'_>,
        scope: Option<&Scope>,
        now: Tick,
        fresh_key: &dyn Fn() -> String,
    ) -> Result<Self, Stopped> {
        Self::new(policy, request).announce(request, scope, now, Some(fresh_key))
    }

    /// Whether a request outside any scope may go without an exchange until it fails: it needs no
    /// key, and no success of its can be a failure by its body.
    pub fn may_start_late(policy: &Policy, url: &str, body: &[u8]) -> bool {
        let (_, authority, path) = redirect::split(url);
        policy.idempotency_header().is_none()
            && !effect::may_be_graphql(url, body)
            && Envelope::at(authority, path).is_none()
    }

    /// Whether the response to [such a request](Self::may_start_late) is a success that tells
    /// nothing more, by its status and the names of its headers.
    #[inline]
    pub fn is_plain_success<N: AsRef<[u8]>>(
        policy: &Policy,
        status: u16,
        names: impl IntoIterator<Item = N>,
    ) -> bool {
        status < 300
            && !policy.is_failure(status)
            && !names.into_iter().any(|name| Hints::may_be_in(name.as_ref()))
    }

    /// Describes a request that someone else's client is about to send, and that cannot be changed.
    /// `policy` is the default, or names the header in which this server takes keys.
    pub fn watch(
        policy: &Policy,
        request: &Request<'_>,
        scope: &Scope,
        now: Tick,
    ) -> Result<Self, Stopped> {
        let mut exchange = Self::new(policy, request);
        let Request { method, url, body, .. } = *request;
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        exchange.origin = hasher.hash_one(origin(url));
        if body.is_some() && exchange.work.has_effect(policy) {
            let content = *exchange.content.insert(hasher.hash_one((method, url, body)));
            // Many clients send a request again by themselves, whatever its method.
            if scope.has_just_failed(content) && !effect::may_be_keyed(request) {
                scope.refuse_repeat()?;
            }
        }
        let mut exchange = exchange.announce(request, Some(scope), now, None)?;
        exchange.mutation = (exchange.may_refuse_in_success() && !exchange.work.idempotent_method)
            .then(|| Fingerprint::new(method, url, body.unwrap_or_default(), b""));
        exchange.sending();
        Ok(exchange)
    }

    fn announce(
        mut self,
        request: &Request<'_>,
        scope: Option<&Scope>,
        now: Tick,
        fresh_key: Option<&dyn Fn() -> String>,
    ) -> Result<Self, Stopped> {
        scope.inspect(|scope| scope.note_request());
        let (method, url) = (request.method, request.url);
        let name = || format!("{method} {}", Redactor::new().endpoint(url));
        let marked = self.work.marked.or(self.policy.idempotent());
        if !self.work.has_effect(&self.policy) {
            // The version that a PUT replaces is its key. With another, an attempt has read what
            // the last one may have written, and would change it once more.
            if let Some(scope) = scope.filter(|_| method == "PUT")
                && let Some(version) = (request.header)("if-match")
            {
                self.write = Some(scope.request(Intent {
                    name: name(),
                    fingerprint: Fingerprint::new(method, url, b"", &version),
                    key_expires: Some(Tick::NEVER),
                    marked,
                    fresh_key: None,
                    now,
                })?);
            }
            return Ok(self);
        }
        let own = Some(&self.policy).filter(|policy| policy.idempotency_header().is_some());
        let keying = own.or_else(|| scope?.keying_policy());
        let own_key = keying.and_then(|policy| own_key(policy, request));
        let fresh_key = fresh_key.filter(|_| keying.is_some() && own_key.is_none());
        self.work.keyed = own_key.is_some() || fresh_key.is_some();
        if let Some(scope) = scope {
            // Nothing would show that another attempt sends the same stream.
            let body = request.body.filter(|_| self.work.keyed);
            // Asking a model something else is no repeat.
            let body = body.filter(|_| !self.work.is_settled_by_response(&self.policy));
            let own_key = own_key.as_deref().unwrap_or_default();
            self.write = Some(scope.request(Intent {
                name: name(),
                fingerprint: Fingerprint::new(method, url, body.unwrap_or_default(), own_key),
                key_expires: body.and(keying).map(|policy| now + policy.idempotency_ttl()),
                marked,
                fresh_key,
                now,
            })?);
        }
        let earlier = self.write.as_ref().and_then(Write::key).map(String::from);
        let header = keying.and_then(Policy::idempotency_header).map(String::from);
        self.new_key = header.zip(fresh_key.map(|fresh| earlier.unwrap_or_else(fresh)));
        Ok(self)
    }

    /// What the resend rule needs to know of it.
    pub fn work(&self) -> Work {
        self.work
    }

    /// The header and the idempotency key to add to the request, if it needs one.
    pub fn new_key(&self) -> Option<(&str, &str)> {
        self.new_key.as_ref().map(|(header, key)| (&**header, &**key))
    }

    /// Says that its body cannot be sent a second time.
    pub fn cannot_replay(&mut self) {
        self.work.replayable = false;
    }

    /// The time for connecting, where the client sets none. It runs out before any other limit
    /// does, because only the connector's own error proves that a request never left.
    pub fn connect_timeout(policy: &Policy) -> Duration {
        let read = Some(policy.read_timeout(Work::default()));
        let others = [read, policy.attempt_timeout(), policy.deadline()].into_iter().flatten();
        others.map(|limit| limit - limit / 10).fold(policy.connect_timeout(), Duration::min)
    }

    /// The longest silence, where the client sets none, after so many bytes were handed over that
    /// may still be on their way.
    pub fn read_timeout(&self, uploading: u64) -> Duration {
        let upload = Duration::from_secs(uploading / SLOWEST_UPLOAD);
        self.policy.read_timeout(self.work).saturating_add(upload)
    }

    /// Whether a body of this media type goes on for as long as there is news.
    pub fn is_stream(content_type: &str) -> bool {
        const STREAMS: [&str; 5] =
            ["event-stream", "ndjson", "json-seq", "grpc", "x-mixed-replace"];
        STREAMS.iter().any(|stream| content_type.contains(stream))
    }

    /// Reports that an attempt is about to leave.
    pub fn sending(&mut self) {
        self.write.iter_mut().for_each(Write::sending);
    }

    /// Whether [`responded`](Self::responded) wants the start of the body after this status.
    pub fn reads_body(&self, status: u16) -> bool {
        self.may_refuse_in_success() || self.policy.is_failure(status)
    }

    /// Whether it is a GraphQL request.
    pub fn is_graphql(&self) -> bool {
        self.is_graphql
    }

    fn may_refuse_in_success(&self) -> bool {
        self.is_graphql || self.envelope.is_some()
    }

    /// Reports a response, and says whether it is a failure. A redirect is none.
    #[expect(clippy::result_large_err, reason = "the hints of a success are nearly as large")]
    pub fn responded<N: AsRef<str>, V: AsRef<[u8]>>(
        &mut self,
        status: u16,
        headers: impl IntoIterator<Item = (N, V)>,
        body: &[u8],
        now: SystemTime,
    ) -> Result<Hints, Failure> {
        let mut hints = Hints::parse(status, headers, now);
        if self.is_graphql || self.policy.is_failure(status) {
            hints = hints.with_body(status, body);
        } else if let Some(envelope) = self.envelope {
            hints = hints.with_envelope(envelope, status, body);
        }
        if self.policy.is_failure(status) || hints.kind.is_some() {
            return Err(self.failed(Failure::status(status).with_hints(hints)));
        }
        let is_settled = self.work.is_settled_by_response(&self.policy);
        if let Some(write) = &mut self.write {
            write.ended(!is_settled && !is_turned_away(status, &hints));
        }
        Ok(hints)
    }

    /// Reports that the user's rule calls a response, which was already reported, a failure of this kind.
    pub fn rejected(&mut self, status: u16, hints: Hints, kind: Kind, body: &[u8]) -> Failure {
        let start = &body[..body.len().min(Self::ERROR_BODY)];
        self.failed(Failure::status(status).with_hints(hints.with_rule(kind, status, start)))
    }

    /// Reports that the attempt ended in an error, be it only in the body of a response that was
    /// already reported. Gives the failure back with this request's work.
    pub fn failed(&mut self, failure: Failure) -> Failure {
        if let Some(write) = &mut self.write {
            // To a conditional PUT, a 409 says that another came first.
            let has_lost =
                failure.http_status() == Some(409) && !self.work.has_effect(&self.policy);
            write.ended(!has_lost && self.work.may_be_applied(&self.policy, &failure));
        }
        failure.with_work(self.work)
    }

    /// Moves on to a hop that the client has followed by itself. The redirect has been reported.
    pub fn follow(&mut self, redirects: Redirects) {
        self.work = redirects.work(self.work);
        if redirects.became_get {
            self.write = None;
        }
        self.sending();
    }
}

fn own_key<'a>(policy: &Policy, request: &Request<'a>) -> Option<Cow<'a, [u8]>> {
    (request.header)(policy.idempotency_header()?).filter(|key| !key.is_empty())
}
