//! Making one attempt of a job, and reporting what was seen.

mod accept;
mod download;
mod explain;
mod follow;
mod mend;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use doggedly_core::{Failure, Kind, Policy, Redactor, Sent, Work};
use doggedly_queue::scheduler::Limits;
use doggedly_queue::{Attempt, Control, Cost, Details, Ended, Fate, Handler, Job, Outcome};
use http::{Response, StatusCode};
use tokio::time::Instant;
use url::Url;

use self::download::Parts;
use super::accepted::Accepted;
use super::arriving::Room;
use super::credentials::Credentials;
use super::following::Following;
use super::history::History;
use super::hosts::{Host, Hosts};
use super::judging::Judging;
use super::masks::Masks;
use super::record::Note;
use super::result::Altered;
use super::route::{Proxied, Route};
use super::save::SaveDir;
use super::send_error::{Failed, SendError};
use super::step::{Step, Steps};
use crate::client::redirect::Hop;
use crate::client::{Body, Client, ClientError, ClientOptions, Log, Variables};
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
    /// Masks known credentials in results.
    pub masks: Masks,
    /// How to connect.
    pub client: ClientOptions,
    /// The proxies to go through, and the control that stops the run when none is left.
    pub proxies: Option<(Pool, Control)>,
    /// The batch's salt for idempotency keys.
    pub salt: [u8; 16],
    /// What responses are judged by.
    pub judging: &'a Judging,
    /// What is added to requests as they leave.
    pub credentials: &'a Credentials,
    /// The hosts that have settings of their own.
    pub hosts: &'a Hosts,
    /// Where responses lead.
    pub following: &'a Following,
    /// Where bodies go, if not into the results.
    pub save: Option<SaveDir>,
    /// The largest body, if the user gave a limit.
    pub max_body: Option<u64>,
    /// Where each attempt is recorded.
    pub log: Option<Log>,
}

/// Sends a batch's jobs, one hop of one attempt at a time.
pub struct Sender<'a> {
    settings: SenderSettings<'a>,
    steps: Steps<'a>,
    route: Route,
    bodies: Room,
    parts: Parts,
    /// The excerpt of each lane's last failure, to explain a halt.
    last_excerpts: RefCell<HashMap<String, String>>,
    /// How an expression last failed on a response that is kept.
    broken_expression: RefCell<Option<String>>,
    unfollowed_links: Cell<u64>,
    text_leaves: Cell<u64>,
    /// Whether a result of this run has led to another job.
    has_led_on: Cell<bool>,
    altered: Cell<Altered>,
    /// All but the tokens, each after its name.
    fixed_credentials: Vec<(String, String)>,
    /// That of the settings, knowing the credentials too.
    redactor: RefCell<Redactor>,
}

impl<'a> Sender<'a> {
    /// Builds the HTTP client. Nothing is sent.
    pub fn new(mut settings: SenderSettings<'a>) -> Result<Self, ClientError> {
        let sender = Self {
            fixed_credentials: settings.credentials.fixed(settings.plan, settings.hosts),
            redactor: RefCell::default(),
            steps: Steps::new(settings.plan, settings.policy, settings.variables, settings.salt),
            route: match settings.proxies.take() {
                Some((pool, control)) => Route::Proxied(Proxied::new(pool, control)),
                None => Route::Direct(Box::new(settings.client.build()?)),
            },
            bodies: Room::new(),
            parts: Parts::new(settings.save.as_ref()),
            last_excerpts: RefCell::default(),
            broken_expression: RefCell::default(),
            unfollowed_links: Cell::new(0),
            text_leaves: Cell::new(0),
            has_led_on: Cell::new(false),
            altered: Cell::default(),
            settings,
        };
        sender.mask_credentials();
        Ok(sender)
    }

    /// Keeps the credentials of the moment out of results, messages and the state.
    fn mask_credentials(&self) {
        let fixed = self.fixed_credentials.iter().cloned();
        let named = Vec::from_iter(fixed.chain(self.settings.credentials.tokens()));
        let values = Vec::from_iter(named.iter().map(|(_, value)| value.clone()));
        self.settings.masks.know(&values);
        self.redactor.replace(self.settings.redactor.with_secrets(&values));
        self.steps.hops.know(&named);
    }

    fn host(&self, step: &Step) -> Option<&'a Host> {
        let hosts: &'a Hosts = self.settings.hosts;
        hosts.find(|| step.url())
    }

    fn judging(&self, step: &Step) -> &'a Judging {
        self.host(step).map_or(self.settings.judging, |host| &host.judging)
    }

    /// Whether the job with this payload is safe to send twice, even without a key.
    fn is_idempotent(&self, payload: &[u8]) -> bool {
        self.steps.first_work(payload).is_ok_and(|work| work.is_idempotent(self.settings.policy))
    }

    /// Whether its row or the policy says so, whatever its method.
    pub fn is_marked_idempotent(&self, payload: &[u8]) -> bool {
        let marked = self.steps.first_work(payload).map(|work| work.marked);
        marked.is_ok_and(|marked| marked.or(self.settings.policy.idempotent()) == Some(true))
    }

    /// The results of this run that differ from their responses.
    pub fn altered(&self) -> Altered {
        self.altered.get()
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

    async fn attempt(&self, attempt: Attempt, mut lease: Option<Lease>) -> (Outcome, Note) {
        let job = &attempt.job;
        let mut note = Note::new(Instant::now());
        if let Some(accepted) = Accepted::of(job) {
            note.cost = accepted.cost.and_then(Cost::new);
            self.has_led_on.set(true);
            return (accepted.outcome(self.settings.following.max_pages), note);
        }
        let mut step = match self.steps.next(job, attempt.number, History::of(&attempt).redone) {
            Ok(step) => step,
            Err(cause) => {
                let failure = Failure::of(Kind::Other).with_sent(Sent::No);
                let failed = Failed::new(failure, cause, Vec::new());
                return (self.failed(job, failed, None, None), note);
            }
        };
        let client = match (&self.route, &lease) {
            (_, Some(lease)) => lease.own_client(),
            (Route::Direct(client), None) => client,
            (Route::Proxied(_), None) => return (Outcome::Unsent, note),
        };
        let exchanged = self.exchange(client, &attempt, &mut step, &mut note).await;
        if self.settings.log.is_some() {
            note.elapsed = note.started.elapsed();
            note.url = self.hop_url(&step).unwrap_or_else(|| step.request.written_url().to_owned());
            note.proxy = lease.as_ref().map(|lease| lease.label().to_owned());
            note.region = lease.as_ref().and_then(Lease::region).map(String::from);
        }
        if let Err(SendError::Transport(_)) = exchanged {
            // A status counts only with its whole response.
            note.status = None;
        }
        let blame = match (&mut lease, note.status, &exchanged) {
            (Some(lease), _, Err(SendError::Transport(error))) => lease.broke(error),
            (Some(lease), Some(status), Err(SendError::Rejected(failed))) => {
                lease.responded(status, failed.failure.hints.retry_after)
            }
            (Some(lease), Some(status), _) => lease.answered(status),
            _ => Blame::Target,
        };
        let failed = match exchanged.map_err(SendError::into_failed) {
            Ok(Outcome::Rerouted) => {
                let (kind, fate) = (Some(Kind::Auth), Fate::Retry { wait: Duration::ZERO });
                self.log(job, &note, &Ended { attempt: attempt.number, kind, fate });
                return (Outcome::Rerouted, note);
            }
            Ok(outcome) => {
                note.uncounted.inspect(|ended| self.log(job, &note, ended));
                return (outcome, note);
            }
            Err(Err(error)) => return (Outcome::Unkept(error), note),
            Err(Ok(failed)) => failed,
        };
        // The job moves to another exit and spends no attempt, so only the log is told.
        let moves_on = |kind| {
            let fate = Fate::Retry { wait: Duration::ZERO };
            self.log(job, &note, &Ended { attempt: attempt.number, kind: Some(kind), fate });
        };
        let mut outcome = match blame {
            Blame::Target => self.failed(job, failed, note.status, Some(&step)),
            Blame::Proxy(failure) => {
                self.failed(job, Failed { failure, ..failed }, note.status, Some(&step))
            }
            Blame::Login => {
                moves_on(Kind::ProxyAuth);
                Outcome::Unsent
            }
            Blame::Exit(moved) => {
                moves_on(failed.failure.kind(self.settings.policy));
                self.proxied().inspect(|proxied| proxied.moved(job, moved));
                Outcome::Rerouted
            }
        };
        if let (Outcome::Failed { writes, .. }, Some(cost)) = (&mut outcome, note.cost) {
            *writes = Some(History::of(&attempt).after(cost).store());
        }
        (outcome, note)
    }

    async fn exchange(
        &self,
        client: &Client,
        attempt: &Attempt,
        step: &mut Step<'_>,
        note: &mut Note,
    ) -> Result<Outcome, SendError> {
        let deadline = attempt.timeout.and_then(|timeout| note.started.checked_add(timeout));
        let spelling = self.settings.plan.spelling(&step.row);
        let added = (self.settings.credentials, self.host(step));
        let mut download = self.begin_download(attempt, step)?;
        let mut response = step.send(client, &spelling, deadline, added).await?;
        let status = response.status();
        note.status = Some(status);
        if let Some((token, generation)) = added.0.token.as_ref().zip(step.token) {
            if status != StatusCode::UNAUTHORIZED {
                token.accepted(attempt.job.id());
            } else if token.refused(attempt.job.id(), generation) {
                // Read, so that the connection can be used again.
                response.body_mut().prefix().await;
                return Ok(Outcome::Rerouted);
            }
        }
        if let Some(download) = download.as_mut().filter(|_| self.is_large(step, &response))
            && let Some(unfinished) =
                Box::pin(self.download(download, attempt, step, &mut response, note)).await?
        {
            return Ok(unfinished);
        }
        let status = response.status();
        if !self.settings.policy.is_failure(status.as_u16())
            && (status.is_success() || status == StatusCode::NOT_MODIFIED)
        {
            return self.result(attempt, step, &mut response, download, note).await;
        }
        let body = response.body_mut().prefix().await;
        let hints = step.responded(&response, &body);
        let hints =
            hints.map_err(|error| self.reclassify(attempt, step, &response, note, error))?;
        let Some(next) = follow(step, &response)? else {
            return Err(SendError::response(
                Failure::status(status.as_u16()).with_hints(hints),
                body,
            ));
        };
        let lane = self.lane(&step.request, Some(&next));
        Ok(Outcome::Moved { lane, resume: self.steps.hops.store(&next, step.poll.as_ref()), hints })
    }
}

fn follow(step: &Step, response: &Response<Body>) -> Result<Option<Hop>, SendError> {
    let next = step.here().follow(response.status(), response.headers());
    next.map_err(|cause| SendError::unusable(cause.kind(), cause, Vec::new()))
}

impl Handler for Sender<'_> {
    type Ready = Option<Lease>;
    type Note = Note;

    fn work(&self, job: &Job) -> Work {
        // A job that cannot be read fails in `run`, before anything is sent.
        self.steps.work(job).unwrap_or_default()
    }

    fn limits(&self, lane: &str) -> Option<Limits> {
        self.settings.hosts.0.first()?;
        let variables = self.settings.variables.iter();
        let origin = variables.fold(lane.to_owned(), |origin, (name, value)| {
            origin.replace(&format!("${{{name}}}"), value)
        });
        let origin = Url::parse(&origin).ok()?;
        self.settings.hosts.find(|| &origin).map(|host| host.limits)
    }

    async fn ready(&self, job: &Job) -> Option<Option<Lease>> {
        // Before the attempt is written ahead, so that a kill meanwhile leaves no write in doubt.
        if let Some(token) = self.settings.credentials.token.as_ref().filter(|it| it.is_stale())
            && Box::pin(token.refresh()).await
        {
            self.mask_credentials();
        }
        match self.proxied() {
            // Boxed, so that a direct attempt does not carry this future around.
            Some(proxied) => Box::pin(proxied.take(job, &self.steps)).await.map(Some),
            None => Some(None),
        }
    }

    fn run(&self, attempt: Attempt, lease: Option<Lease>) -> impl Future<Output = (Outcome, Note)> {
        // Boxed, since the worker moves this future several times and it is kilobytes large.
        Box::pin(self.attempt(attempt, lease))
    }

    fn is_billed(&self, job: &Job) -> bool {
        // A poll only asks after work that is paid for.
        self.settings.judging.cost.is_some()
            && !Accepted::is_in(job)
            && job.resume().is_none_or(|stored| self.steps.hops.poll(stored).is_none())
    }

    fn cost(&self, note: &Note) -> Option<Cost> {
        note.cost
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
            request.map(|request| self.redactor_for(job).url(request.written_url()).into_owned());
        Details { url: url.unwrap_or_default(), ..Details::default() }
    }
}
