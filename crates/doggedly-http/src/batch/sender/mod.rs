//! Making one try of a job, and reporting what was seen.

mod accept;
mod explain;

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use doggedly_core::{Failure, Kind, Policy, Redactor, Sent, Work};
use doggedly_queue::{Attempt, Control, Details, Ended, Fate, Handler, Job, Outcome};
use http::StatusCode;
use tokio::time::Instant;
use url::Url;

use super::arriving::Allowance;
use super::clients::Clients;
use super::echoes::Echoes;
use super::exchange::{Carrier, Patience};
use super::expect::Expect;
use super::record::Note;
use super::route::{Proxied, Route};
use super::save::SaveDir;
use super::setback::{Refusal, Setback};
use super::step::{Step, Steps};
use crate::client::direct::Answer;
use crate::client::redirect::Hop;
use crate::client::{ClientError, ClientOptions, Log, Variables, headers};
use crate::input::Plan;
use crate::proxy::{Blame, Lease, NoExit, Pool};

/// The largest body that is held in memory, unless the user says otherwise.
pub const DEFAULT_MAX_BODY: u64 = 64_000_000;

/// Everything that a [`Sender`] goes by.
pub struct SenderSettings<'a> {
    /// How rows become requests.
    pub plan: &'a Plan,
    /// Gives the timeouts, the statuses and the idempotency header.
    pub policy: &'a Policy,
    /// The variables that the plan read.
    pub variables: &'a Variables,
    /// Knows every secret of the flags.
    pub redactor: Redactor,
    /// Masks the flags' credentials in bodies.
    pub echoes: Echoes,
    /// How to connect.
    pub client: ClientOptions,
    /// The proxies to go through, and the control that stops the run when none is left.
    pub proxies: Option<(Pool, Control)>,
    /// The batch's salt for idempotency keys.
    pub salt: [u8; 16],
    /// What a body must hold.
    pub expect: &'a [Expect],
    /// Where bodies go, if not into the results.
    pub save: Option<SaveDir>,
    /// The largest body, if the user gave a limit.
    pub max_body: Option<u64>,
    /// Where each try is recorded.
    pub log: Option<Log>,
}

/// Sends a batch's jobs, one hop of one try at a time.
pub struct Sender<'a> {
    settings: SenderSettings<'a>,
    steps: Steps<'a>,
    route: Route,
    bodies: Allowance,
    /// The excerpt of each lane's last failure, to explain a halt.
    last_excerpts: RefCell<HashMap<String, String>>,
}

impl<'a> Sender<'a> {
    /// Builds the HTTP clients. Nothing is sent.
    pub fn new(mut settings: SenderSettings<'a>) -> Result<Self, ClientError> {
        Ok(Self {
            steps: Steps::new(settings.plan, settings.policy, settings.variables, settings.salt),
            route: match settings.proxies.take() {
                Some((pool, control)) => Route::Proxied(Proxied::new(pool, control)),
                None => Route::Direct(Box::new(Clients::new(&settings.client)?)),
            },
            bodies: Allowance::new(settings.max_body.unwrap_or(DEFAULT_MAX_BODY)),
            last_excerpts: RefCell::default(),
            settings,
        })
    }

    /// Why the run was stopped for want of a proxy, if it was.
    pub fn no_exit(&self) -> Option<&NoExit> {
        self.proxied()?.no_exit.get()
    }

    fn proxied(&self) -> Option<&Proxied> {
        match &self.route {
            Route::Proxied(proxied) => Some(proxied),
            Route::Direct(_) => None,
        }
    }

    async fn make_try(&self, attempt: Attempt, mut lease: Option<Lease>) -> (Outcome, Note) {
        let job = &attempt.job;
        let mut note = Note::new(Instant::now());
        let prepared = self
            .steps
            .next(job, attempt.number)
            .and_then(|mut step| Ok((self.steps.outgoing(job, &mut step)?, step)));
        let (request, step) = match prepared {
            Ok(prepared) => prepared,
            Err(cause) => {
                let failure = Failure::of(Kind::Other).with_sent(Sent::No);
                let refusal = Refusal { failure, why: cause.to_string(), body: Vec::new() };
                return (self.failed(job, refusal, None, None), note);
            }
        };
        let carrier = match (&self.route, &lease) {
            (_, Some(lease)) => Carrier::Proxied(lease.client()),
            (Route::Direct(clients), None) => {
                clients.for_uri(request.uri(), note.started.into_std())
            }
            (Route::Proxied(_), None) => return (Outcome::Unsent, note),
        };
        let exchanged = self.exchange(carrier, request, &attempt, &step, &mut note).await;
        if matches!(exchanged, Err(Setback::Transport(_) | Setback::TimedOut)) {
            // A status counts only with its whole answer.
            note.status = None;
        }
        if self.settings.log.is_some() {
            note.elapsed = note.started.elapsed();
            note.url = self.hop_url(&step).unwrap_or_else(|| step.request.written_url().to_owned());
            note.proxy = lease.as_ref().map(|lease| lease.label().to_owned());
            note.region = lease.as_ref().and_then(Lease::region).map(String::from);
        }
        let blame = match (&mut lease, note.status, &exchanged) {
            (None, ..) => Blame::Target,
            (Some(lease), Some(status), _) => lease.answered(status),
            (Some(lease), None, Err(Setback::Transport(error))) => {
                error.downcast_ref().map_or(Blame::Target, |error| lease.failed(error))
            }
            (Some(lease), None, _) => lease.timed_out(),
        };
        let outcome = match (exchanged.map_err(Setback::into_refusal), blame) {
            (Ok(outcome), _) => outcome,
            (Err(Err(error)), _) => Outcome::Fatal(error),
            (Err(Ok(refusal)), Blame::Target) => {
                self.failed(job, refusal, note.status, Some(&step))
            }
            (Err(Ok(refusal)), Blame::Proxy(failure)) => {
                self.failed(job, Refusal { failure, ..refusal }, note.status, Some(&step))
            }
            (Err(Ok(_)), Blame::Login) => {
                // The job moves to another login and spends no attempt, so only the log hears of it.
                let fate = Fate::Retry { wait: Duration::ZERO };
                self.log(
                    job,
                    &note,
                    &Ended { attempt: attempt.number, kind: Some(Kind::ProxyAuth), fate },
                );
                Outcome::Unsent
            }
        };
        (outcome, note)
    }

    async fn exchange(
        &self,
        carrier: Carrier<'_>,
        request: http::Request<Bytes>,
        attempt: &Attempt,
        step: &Step<'_>,
        note: &mut Note,
    ) -> Result<Outcome, Setback> {
        let policy = self.settings.policy;
        let patience = Patience {
            silence: policy.read_timeout(step.work),
            until: attempt.timeout.and_then(|timeout| note.started.checked_add(timeout)),
        };
        let mut response = patience.send(carrier, request).await?;
        let status = response.status();
        note.status = Some(status);
        let accepted = !policy.is_failure(status.as_u16());
        if accepted && (status.is_success() || status == StatusCode::NOT_MODIFIED) {
            let result = self.result(attempt, step, patience, &mut response, note).await?;
            return Ok(Outcome::Done {
                result,
                hints: doggedly::reqwest::hints(status, response.headers()),
            });
        }
        let body = patience.skim(&mut response).await;
        if accepted && let Some(moved) = self.follow(step, &response)? {
            return Ok(moved);
        }
        let failure = doggedly::reqwest::status_failure(status, response.headers(), &body);
        Err(Setback::Refused(Box::new(Refusal { failure, why: String::new(), body })))
    }

    fn follow(&self, step: &Step, response: &Answer) -> Result<Option<Outcome>, Setback> {
        let request = &step.request;
        let here = step.hop.clone().unwrap_or_else(|| {
            let mut url = Url::clone(&request.url);
            headers::take_userinfo(&mut url);
            Hop::first(request.method.clone(), url)
        });
        let next = here.follow(response.status(), response.headers());
        let next = next.map_err(|cause| Setback::answer(Kind::Malformed, cause, Vec::new()))?;
        Ok(next.map(|next| Outcome::Moved {
            lane: self.lane(request, Some(&next)),
            resume: self.steps.hops.store(&next),
            hints: doggedly::reqwest::hints(response.status(), response.headers()),
        }))
    }
}

impl Handler for Sender<'_> {
    type Ready = Option<Lease>;
    type Note = Note;

    fn work(&self, job: &Job) -> Work {
        // A job that cannot be read fails in `run`, before anything is sent.
        self.steps.work(job).unwrap_or_default()
    }

    async fn ready(&self, job: &Job) -> Option<Option<Lease>> {
        match self.proxied() {
            // Boxed, so that a direct try does not carry this future around.
            Some(proxied) => Box::pin(proxied.take(job, &self.steps)).await.map(Some),
            None => Some(None),
        }
    }

    fn run(&self, attempt: Attempt, lease: Option<Lease>) -> impl Future<Output = (Outcome, Note)> {
        // Boxed, since the worker moves this future several times and it is kilobytes large.
        Box::pin(self.make_try(attempt, lease))
    }

    fn ended(&self, job: &Job, note: Option<Note>, ended: &Ended) {
        if let Some(proxied) = self.proxied() {
            proxied.ended(job, ended);
        }
        let note = note
            .unwrap_or_else(|| Note { url: self.details(job).url, ..Note::new(Instant::now()) });
        self.log(job, &note, ended);
    }

    fn details(&self, job: &Job) -> Details {
        let request = self.steps.request(job);
        let url =
            request.map(|request| self.settings.redactor.url(request.written_url()).into_owned());
        Details { url: url.unwrap_or_default(), ..Details::default() }
    }
}
