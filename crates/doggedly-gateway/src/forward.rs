//! One caller's request, through all its attempts.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use doggedly::__private::{Detail, Driver, async_now as now};
use doggedly::http::Idempotent;
use doggedly::{Circuit, GaveUp, clock};
use doggedly_core::guards::{Evidence, Usage};
use doggedly_core::{Applied, Exchange, Failure, Kind, Left, Next, Reason, Record, Sent, Tick};
use futures_util::FutureExt;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{Request, Response, StatusCode, Uri};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep};

use crate::attempt::{self, Lost};
use crate::body::{Held, Replay};
use crate::headers::{self, Wishes};
use crate::location::OwnOrigin;
use crate::queue::{Caller, Line};
use crate::repeats::{self, Claim, Seen};
use crate::reply::{self, Refusal, Stop};
use crate::{Gateway, Route};

/// How long a gRPC request may take to end before it is taken for a stream.
const UNARY: Duration = Duration::from_millis(100);
/// A request that a limit has refused this often is at fault itself, and spends its attempts.
const MOST_REFUSALS: u32 = 16;

impl Gateway {
    pub(crate) async fn forward(
        &self,
        route: &Route,
        url: String,
        request: Request<Incoming>,
        own_origin: &mut OwnOrigin,
    ) -> Result<Response<Held>, Refusal> {
        let (mut head, body) = request.into_parts();
        let wishes = headers::take_wishes(&mut head.headers)?;
        let bad_target = |_| Refusal::of_request(StatusCode::BAD_REQUEST, "the path is not valid");
        head.uri = Uri::try_from(&url).map_err(bad_target)?;
        let caller = self.queue.arrive().ok_or_else(|| queue_full(Duration::ZERO))?;
        let limit = wishes.deadline.into_iter().chain(route.policy.deadline()).min();
        let deadline = limit.map_or(Tick::NEVER, |limit| now() + limit);
        let mut body = self.read_request(body, wishes.is_grpc).await?;
        if self.queue.len() > 0 {
            // They are slices of the connection's buffer, and would keep all of it through a wait.
            head.headers.values_mut().for_each(headers::copy_value);
            own_origin.copy_host();
            body.copy_if_small();
        }

        let key = repeats::key(&route.policy, &head.headers).cloned();
        let own_headers = key.as_ref().map(|_| head.headers.clone());
        if !route.headers.is_empty() {
            head.headers.extend(route.headers.clone());
        }
        let (target, marked) = ((&head.method, &*url), wishes.idempotent.map(Idempotent));
        let exchange =
            doggedly::http::start(&route.policy, target, &mut head.headers, body.bytes(), marked)
                .expect("only an attempt around it can stop a request");
        let (work, mut claim) = (exchange.work(), None);
        if let (Some(key), Some(headers)) = (key, own_headers) {
            let is_protected = work.keyed || work.is_idempotent(&route.policy);
            let ttl = if is_protected { Duration::ZERO } else { route.policy.idempotency_ttl() };
            let request = (&head.method, &*url, &headers, body.bytes().unwrap_or_default());
            match Box::pin(self.repeats.check(
                [route.prefix.as_bytes(), key.as_bytes()],
                request,
                ttl,
            ))
            .await
            {
                Seen::New(new) => claim = Some(new),
                Seen::Before(ended) => return ended,
            }
        }

        let mut driver = Driver::new(&route.policy, Some(&route.upstream), &url);
        driver.call.limit_to(deadline);
        driver.call.set_work(work);
        let Usage { account, route: path, .. } = work.usage;
        let line = (std::ptr::from_ref(route).addr(), account, path);
        let patience = self.limits.queue_timeout;
        let mut call = Call {
            gateway: self,
            route,
            driver,
            exchange,
            claim,
            caller,
            line,
            patience,
            sent: 0,
            applied: Applied::Unsent,
            ruled: None,
        };
        let (ended, gave_up) = call.make_attempts(&head, &body, &wishes).await;

        let (reason, applied) = (gave_up.map(|it| it.reason()), call.applied);
        let stop = reason.map(|it| Stop { reason: it.as_str(), applied, kind: call.ruled });
        let ended = ended
            .map_err(|it| Refusal { attempts: call.sent, ..it.with_applied(applied) })
            .map(|mut response| {
                let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
                let headers = response.headers_mut();
                headers::drop_hop_by_hop(headers);
                if is_upgrade {
                    headers::upgrade_to_websocket(headers);
                }
                reply::explain(headers, call.sent, stop, wishes.is_grpc);
                response
            });
        if let Some(claim) = call.claim {
            self.repeats.ended(claim, reason, ended.as_ref().ok());
        }
        ended
    }

    async fn read_request(&self, body: Incoming, is_grpc: bool) -> Result<Replay, Refusal> {
        let idle = self.limits.idle_timeout;
        // A gRPC stream may be silent for as long as it likes.
        let mut body = Held::new(body.into(), if is_grpc { Duration::MAX } else { idle });
        if !body.is_whole() {
            let began = Instant::now();
            // Each kilobyte buys a second, so that a slow line gets through and a trickle does not.
            let until = |size| {
                began + if is_grpc { UNARY } else { idle + Duration::from_millis(size as u64) }
            };
            let is_in_time = body.read_ahead(self.limits.replay, &self.room, until).await;
            if body.error.is_some() {
                return Err(Refusal::of_request(
                    StatusCode::BAD_REQUEST,
                    "the request's body is cut",
                ));
            } else if !is_in_time && !is_grpc {
                return Err(Refusal::of_request(
                    StatusCode::REQUEST_TIMEOUT,
                    "the request's body came too slowly",
                ));
            }
        }
        Ok(Replay::new(body))
    }
}

fn queue_full(wait: Duration) -> Refusal {
    Refusal::busy("queue_full", "too many callers are waiting", wait)
}

struct Call<'g> {
    gateway: &'g Gateway,
    route: &'g Route,
    driver: Driver<'g>,
    exchange: Exchange,
    claim: Option<Claim>,
    caller: Caller<'g>,
    line: Line,
    /// How much longer it may wait.
    patience: Duration,
    /// Requests so far, with those that a limit refused.
    sent: u32,
    /// The most that any of them did.
    applied: Applied,
    /// The kind that a rule gave the last response.
    ruled: Option<Kind>,
}

impl<'g> Call<'g> {
    async fn make_attempts(
        &mut self,
        head: &Parts,
        body: &Replay,
        wishes: &Wishes,
    ) -> (Result<Response<Held>, Refusal>, Option<GaveUp>) {
        let (route, room) = (self.route, &self.gateway.room);
        let client = if wishes.is_grpc { &route.grpc_client } else { &route.client };
        let declared = || head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        let size =
            body.bytes().map(|it| it.len() as u64).or_else(declared).unwrap_or(u32::MAX.into());
        let mut last: Option<Result<_, String>> = None;
        let gave_up = loop {
            match (self.wait_turn().await, &last) {
                (Ok(()), _) => {}
                (Err((gave_up, _)), Some(_)) => break gave_up,
                (Err((gave_up, refusal)), None) => return (Err(refusal), Some(gave_up)),
            }
            let mut request = Request::new(body.payload());
            *request.method_mut() = head.method.clone();
            *request.uri_mut() = head.uri.clone();
            *request.headers_mut() = head.headers.clone();
            self.sent += 1;
            self.claim.iter_mut().for_each(|claim| claim.set_applied(Applied::Maybe));
            let began = self.gateway.log.as_ref().map(|_| now());
            // Boxed, since the driver would keep two copies of it, and a waiting caller both.
            let sending = Box::pin(attempt::send(client, request, size, &self.exchange, room));
            let (outcome, left) = match self.driver.attempt(sending).await {
                Some(outcome) => (outcome, Left::Outcome),
                None => (Err(Lost::timed_out()), Left::Timeout),
            };
            if body.is_spent() {
                self.exchange.cannot_replay();
            }
            let status = outcome.as_ref().ok().map(|response| response.status().as_u16());
            let judged = match &outcome {
                Ok(response) => {
                    attempt::judge(
                        &mut self.exchange,
                        (&route.rules, self.driver.endpoint),
                        response,
                        wishes.is_grpc,
                    )
                    .await
                }
                Err(lost) => Err(self.exchange.failed(lost.failure)),
            };
            let (failure, outcome) = match (judged, outcome) {
                (Ok(hints), Ok(response)) => {
                    self.driver.succeeded(&hints, now);
                    route.has_worked.store(true, Relaxed);
                    self.record(began, status, None);
                    return (Ok(response), None);
                }
                (judged, outcome) => (judged.expect_err("a lost attempt has failed"), outcome),
            };
            self.applied = self.applied.max(self.applied_by(&failure));
            self.claim.iter_mut().for_each(|claim| claim.set_applied(self.applied));
            let verdict = self.driver.failed(failure, Detail::default(), now());
            self.record(began, status, Some((verdict.kind, verdict.next)));
            if failure.hints.retry_after.is_some() {
                self.gateway.queue.paused.notify_waiters();
            }
            if left.replaces_earlier(verdict.next) || last.is_none() {
                last = Some(outcome.map_err(|lost| lost.message));
                self.ruled = failure.hints.kind;
            }
            match verdict.next {
                Next::Stop(reason) => break self.driver.give_up(reason),
                Next::Retry { wait } if wait > self.patience => {
                    break self.driver.refused(Reason::Deadline);
                }
                Next::Retry { .. }
                    if verdict.evidence == Evidence::Throttled && self.sent <= MOST_REFUSALS =>
                {
                    self.driver.call.excuse();
                }
                Next::Retry { .. } if failure.sent == Sent::No && self.awaits_restart() => {
                    self.driver.call.excuse()
                }
                Next::Retry { .. } => {}
            }
            // No connection is held through a wait.
            if let Some(Ok(response)) = &last
                && !response.body().is_whole()
            {
                last = Some(Err(format!("the last response had status {}", response.status())));
            }
        };
        let last = last.expect("an attempt has failed");
        (last.map_err(|message| Refusal::after(gave_up, &message)), Some(gave_up))
    }

    fn applied_by(&self, failure: &Failure) -> Applied {
        match failure.hints.gateway {
            Some(further_on) => further_on.applied,
            None if failure.sent == Sent::No => Applied::Unsent,
            None if self.exchange.work().may_be_applied(&self.route.policy, failure) => {
                Applied::Maybe
            }
            None => Applied::No,
        }
    }

    /// Too few callers never open the breaker, and must outlast a restart all the same.
    fn awaits_restart(&self) -> bool {
        let breaker = self.route.upstream.engine().settings().breaker;
        let waited = self.gateway.limits.queue_timeout - self.patience;
        self.route.has_worked.load(Relaxed) && breaker.is_some_and(|it| waited < it.wait_for)
    }

    /// Waits out the backoff, the callers that came earlier, and the guards.
    async fn wait_turn(&mut self) -> Result<(), (GaveUp, Refusal)> {
        let is_alone = self.sent == 0 && self.gateway.queue.ahead(self.line) == 0;
        let turn = match is_alone.then(|| self.driver.ready().now_or_never()).flatten() {
            Some(turn) => turn,
            None => Box::pin(self.wait_in_line()).await?,
        };
        turn.map_err(|gave_up| {
            self.record(None, None, Some((Kind::Other, Next::Stop(gave_up.reason()))));
            let wait = match self.route.upstream.circuit() {
                Circuit::Open { until } => until - now(),
                _ => self.least_wait()(self.gateway.queue.ahead(self.line)),
            };
            (gave_up, Refusal::busy(gave_up.reason().as_str(), gave_up.to_string(), wait))
        })
    }

    async fn wait_in_line(&mut self) -> Result<Result<(), GaveUp>, (GaveUp, Refusal)> {
        let (queue, least_wait, began) = (&self.gateway.queue, self.least_wait(), now());
        let limit = (began + self.patience).min(self.driver.call.deadline().unwrap_or(Tick::NEVER));
        if let Some(wait) = self.driver.take_backoff() {
            sleep(wait).await;
        }
        // One that has been served before goes ahead of those who came after it.
        let ahead = if self.sent == 0 { queue.ahead(self.line) } else { 0 };
        let turn = if now() + least_wait(ahead) >= limit {
            None
        } else if let Some(waiter) = queue.join(self.line, &self.caller, self.sent == 0) {
            let mut turn = pin!(waiter.is_first().then(|()| self.driver.ready()));
            loop {
                tokio::select! {
                    biased;
                    turn = &mut turn => break Some(turn),
                    () = sleep(limit - now()) => break None,
                    () = queue.paused.notified() => if now() + least_wait(0) >= limit { break None },
                }
            }
        } else {
            return Err((self.driver.refused(Reason::Deadline), queue_full(least_wait(ahead))));
        };
        self.patience = self.patience.saturating_sub(now() - began);
        Ok(turn.unwrap_or_else(|| Err(self.driver.refused(Reason::Deadline))))
    }

    /// The least that it would wait behind so many others.
    fn least_wait(&self) -> impl Fn(usize) -> Duration + use<'g> {
        let (upstream, usage) = (self.route.upstream.engine(), self.exchange.work().usage);
        move |ahead| upstream.guards(|guards| guards.least_wait(usage, ahead, now()))
    }

    /// `began` is `None` for an attempt that never left, which has no kind of failure.
    fn record(&self, began: Option<Tick>, status: Option<u16>, failed: Option<(Kind, Next)>) {
        let Some((log, redactor)) = &self.gateway.log else { return };
        let ((kind, next), now) = (failed.unzip(), now());
        let id = format!("{:016x}", self.caller.id());
        let record = Record::new(
            clock::wall(now),
            id,
            self.sent,
            now - began.unwrap_or(now),
            began.and(kind),
            next,
        );
        log.hold(&record.with_target(self.driver.endpoint, status, redactor));
    }
}
