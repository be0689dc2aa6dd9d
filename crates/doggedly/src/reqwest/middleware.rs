//! The loop around one request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};
use tokio::time::timeout;

use super::body::{Answer, Broken, STREAM_AFTER};
use super::{failure, hops, status_failure};
use crate::classify::DynError;
use crate::driver::{Detail, Run, async_now};
use crate::{Failure, GaveUp, Kind, Origins, Reason, Sent, Upstream, Work, engine, http::hints};

/// An upload is not silence. It is allowed the time that this many bytes a second would take.
const SLOWEST_UPLOAD: u64 = 16_000;

/// A request extension that hands the response over as soon as its head has come, so that a body
/// which breaks off is the caller's to deal with.
#[derive(Clone, Copy, Debug)]
pub struct Streaming;

/// A request extension that learns why the call was given up, since reqwest's errors have no room
/// to say. Keep a clone, and [`get`](Self::get) it afterwards.
#[derive(Clone, Debug, Default)]
pub struct Why(Arc<OnceLock<GaveUp>>);

impl Why {
    /// Why the call was given up, if it was.
    pub fn get(&self) -> Option<GaveUp> {
        self.0.get().copied()
    }
}

/// The middleware of a client that [`Retry`](super::Retry) has set up.
pub struct RetryMiddleware {
    pub(super) policy: engine::Policy,
    pub(super) upstream: Option<Upstream>,
    pub(super) origins: Origins<Upstream>,
    pub(super) has_own_timeout: bool,
}

/// What a failed try has to show for itself.
enum Left {
    Answer(Box<Answer>),
    Error(Error),
    Nothing,
}

#[async_trait::async_trait]
impl Middleware for RetryMiddleware {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let (method, marked) = (request.method().clone(), extensions.get().copied());
        let mut work = crate::http::prepare(&self.policy, &method, request.headers_mut(), marked);
        let mut stream = request.body_mut().take_if(|body| body.as_bytes().is_none());
        work.replayable = stream.is_none();

        let url = request.url().clone();
        let by_origin =
            self.upstream.is_none().then(|| self.origins.get(&url.origin().ascii_serialization()));
        let mut run =
            Run::new(&self.policy, self.upstream.as_ref().or(by_origin.as_ref()), url.as_str());
        run.set_work(work);
        let mut last = Left::Nothing;
        let gave_up = loop {
            if let Err(gave_up) = run.ready().await {
                break gave_up;
            }
            run.expose(work);
            let mut copy = request.try_clone().expect("a stream has been taken out of it");
            if let Some(stream) = stream.take() {
                *copy.body_mut() = Some(stream);
            }
            let mut hops = Vec::new();
            let sending = hops::watch(&mut hops, self.send(copy, work, extensions, next.clone()));
            let (mut failure, left) = match run.attempt(sending).await.flatten() {
                Some(Ok(mut answer)) => {
                    let (status, headers) = (answer.head.status, &answer.head.headers);
                    // The client's policy declined this redirect.
                    hops.pop_if(|_| status.is_redirection());
                    if self.policy.is_failure(status.as_u16()) {
                        (
                            status_failure(status, headers, &answer.start()),
                            Left::Answer(answer.into()),
                        )
                    } else {
                        let hints = hints(status, headers);
                        match answer.take_broken() {
                            Some(Broken::Cut(error)) => {
                                (failure(&error), Left::Error(error.into()))
                            }
                            Some(Broken::Silent) => (Failure::of(Kind::ReadTimeout), Left::Nothing),
                            None => {
                                run.succeeded(&hints, async_now);
                                return Ok(answer.into_response());
                            }
                        }
                    }
                }
                Some(Err(Error::Reqwest(error))) => (failure(&error), Left::Error(error.into())),
                // Another middleware's own request may be the one that never left.
                Some(Err(error)) => {
                    (crate::classify(&error).with_sent(Sent::Maybe), Left::Error(error))
                }
                None => (Failure::of(Kind::ReadTimeout), Left::Nothing),
            };
            failure.after_delivery = !hops::follow(&mut request, &mut work, hops);
            let error =
                if let Left::Error(error) = &left { Some(error as &DynError) } else { None };
            let detail = Detail { error, headers: Some(request.headers()) };
            let verdict = run.failed(failure.with_work(work), detail, async_now());
            last = match (left, verdict) {
                // An earlier refusal would suggest that nothing was done.
                (Left::Nothing, Err(gave_up)) if gave_up.reason == Reason::Unsafe => Left::Nothing,
                (Left::Nothing, _) => last,
                (Left::Answer(answer), Ok(_)) if !answer.is_whole() => Left::Nothing,
                (left, _) => left,
            };
            if let Err(gave_up) = verdict {
                break gave_up;
            }
        };
        if let Some(Why(why)) = extensions.get() {
            why.get_or_init(|| gave_up);
        }
        match last {
            Left::Answer(mut answer) => {
                answer.head.extensions.insert(gave_up);
                Ok(answer.into_response())
            }
            Left::Error(error) => Err(error),
            Left::Nothing => Err(Error::middleware(gave_up)),
        }
    }
}

impl RetryMiddleware {
    /// One try, body included. `None` says that no answer began in time.
    async fn send(
        &self,
        request: Request,
        work: Work,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Option<Result<Answer>> {
        let is_streaming = extensions.get::<Streaming>().is_some();
        let has_own_timeout = self.has_own_timeout || request.timeout().is_some();
        let silence = (!has_own_timeout).then(|| self.policy.read_timeout(work));
        // Nothing tells when a streamed upload ends, and so when silence would begin.
        let upload =
            request.body().map_or(Some(0), |body| body.as_bytes().map(|it| it.len() as u64));
        let patience = silence.zip(upload).map_or(Duration::MAX, |(silence, bytes)| {
            silence.saturating_add(Duration::from_secs(bytes / SLOWEST_UPLOAD))
        });
        let mut answer = match timeout(patience, next.run(request, extensions)).await.ok()? {
            Ok(response) => Answer::new(response, silence),
            Err(error) => return Some(Err(error)),
        };
        let is_failure = self.policy.is_failure(answer.head.status.as_u16());
        if is_failure || !(is_streaming || answer.is_stream()) {
            let ends = answer.has_known_length() || self.policy.attempt_timeout().is_some();
            // Only the status of a failure matters, so its body is not worth a long wait.
            let patience = if ends && !is_failure { Duration::MAX } else { STREAM_AFTER };
            let _ = timeout(patience, answer.read_ahead()).await;
        }
        Some(Ok(answer))
    }
}
