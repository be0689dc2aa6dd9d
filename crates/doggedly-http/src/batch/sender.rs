//! Making one try of a job, and reporting what was seen.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use doggedly_core::{Failure, Kind, Policy, Redactor, Sent, Work};
use doggedly_queue::{Attempt, Details, Ended, Handler, Job, Outcome};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderName, HeaderValue, StatusCode};
use reqwest::Response;
use tokio::time::Instant;

use super::clients::Clients;
use super::exchange::{Broken, Patience};
use super::expect::{self, Expect};
use super::record::{self, Note};
use super::result::{self, Content, Facts};
use super::resume::Hops;
use super::save::SaveDir;
use crate::client::redirect::Hop;
use crate::client::{ClientError, ClientOptions, Log, Variables, headers};
use crate::input::{Invalid, Plan, Request, Row};

/// The largest body that is held in memory, unless the user says otherwise.
pub const DEFAULT_MAX_BODY: u64 = 64_000_000;

const EXCERPT_BYTES: usize = 300;
/// The most lanes whose last excerpt is kept.
const LANES_EXPLAINED: usize = 1000;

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
    /// How to connect.
    pub client: ClientOptions,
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
    clients: Clients,
    hops: Hops,
    key_header: Option<HeaderName>,
    /// The excerpt of each lane's last failure, to explain a halt.
    last_excerpts: RefCell<HashMap<String, String>>,
}

/// A job's request, and where its redirects have led.
struct Step<'a> {
    row: Row<'a>,
    request: Request,
    hop: Option<Hop>,
}

/// A try that failed, before anything in it is redacted.
struct Refusal {
    failure: Failure,
    why: String,
    body: Vec<u8>,
}

impl Refusal {
    fn of(kind: Kind, sent: Sent, why: impl ToString) -> Self {
        Self { failure: Failure::of(kind).with_sent(sent), why: why.to_string(), body: Vec::new() }
    }
}

enum Setback {
    Refused(Box<Refusal>),
    Broken(Broken),
}

impl From<Broken> for Setback {
    fn from(broken: Broken) -> Self {
        Self::Broken(broken)
    }
}

impl From<Refusal> for Setback {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(Box::new(refusal))
    }
}

impl<'a> Sender<'a> {
    /// Builds the HTTP clients. Nothing is sent.
    pub fn new(settings: SenderSettings<'a>) -> Result<Self, ClientError> {
        Ok(Self {
            clients: Clients::new(&settings.client)?,
            hops: Hops::new(settings.variables),
            key_header: settings.policy.idempotency_header().and_then(|name| name.parse().ok()),
            last_excerpts: RefCell::default(),
            settings,
        })
    }

    /// What the last failure in this lane said.
    pub fn last_excerpt(&self, lane: &str) -> Option<String> {
        self.last_excerpts.borrow().get(lane).cloned()
    }

    /// What the resend rule knows of a row's request, or of a later hop of it.
    fn work_of(&self, row: &Row, hop: Option<&Hop>) -> Result<Work, Invalid> {
        let plan = self.settings.plan;
        let method = plan.method(row)?;
        let own = Work { marked: plan.idempotent(row)?, ..Work::request(method.as_str()) };
        let mut work = match hop {
            // The GET that fetches a POST's outcome is harmless, whatever was said of the POST.
            Some(hop) if hop.method != method => Work { marked: Some(true), ..Work::default() },
            _ => own,
        };
        work.keyed =
            work.wants_key(self.settings.policy).is_some() && hop.is_none_or(|hop| hop.trusted);
        Ok(work)
    }

    fn step<'j>(&self, job: &'j Job, attempt: u32) -> Result<Step<'j>, Refusal> {
        let unsent = |why: &dyn ToString| Refusal::of(Kind::Other, Sent::No, why.to_string());
        let row = Row::parse(job.payload()).map_err(|cause| unsent(&cause))?;
        let request = self.settings.plan.request(&row).map_err(|cause| unsent(&cause))?;
        let repeatable =
            || self.work_of(&row, None).is_ok_and(|work| work.is_idempotent(self.settings.policy));
        let hop = match job.resume().map(|stored| self.hops.restore(stored)) {
            None => None,
            // Fresh attempts start at the top if they may, since redirects often lead to links that expire.
            Some(Some((_, false))) if attempt == 1 && repeatable() => None,
            Some(Some((hop, _))) => Some(hop),
            Some(None) if repeatable() => None,
            Some(None) => {
                return Err(unsent(&"its redirect used a variable that the flags no longer name"));
            }
        };
        Ok(Step { row, request, hop })
    }

    /// The request for the wire. The step keeps its URL, and gives up its headers and its body.
    fn outgoing(&self, job: &Job, step: &mut Step, work: Work) -> reqwest::Request {
        let mut headers = std::mem::take(&mut step.request.headers);
        let mut body = step.request.body.take();
        let (mut method, mut url) = (step.request.method.clone(), step.request.url.clone());
        if let Some(login) = headers::take_userinfo(&mut url) {
            headers.entry(AUTHORIZATION).or_insert(login);
        }
        if let Some(name) = self.key_header.as_ref().filter(|_| work.keyed)
            && headers.get(name).is_none_or(HeaderValue::is_empty)
        {
            let key = doggedly::idempotency::job_key(&self.settings.salt, job.id());
            headers.insert(name, key.try_into().expect("a key is ASCII"));
        }
        if let Some(hop) = &step.hop {
            (method, url, headers) = (hop.method.clone(), hop.url.clone(), hop.headers(&headers));
            body = body.filter(|_| hop.with_body);
            if let Some(login) = headers::take_userinfo(&mut url) {
                headers.entry(AUTHORIZATION).or_insert(login);
            }
        }
        // Many servers answer 411 to a POST that does not say that its length is zero.
        if body.as_ref().is_none_or(Bytes::is_empty)
            && matches!(method.as_str(), "POST" | "PUT" | "PATCH")
        {
            headers.insert(http::header::CONTENT_LENGTH, HeaderValue::from(0));
        }
        let mut outgoing = reqwest::Request::new(method, url);
        *outgoing.headers_mut() = headers;
        *outgoing.body_mut() = body.map(Into::into);
        outgoing
    }

    async fn exchange(
        &self,
        attempt: &Attempt,
        step: &mut Step<'_>,
        note: &mut Note,
    ) -> Result<Outcome, Setback> {
        let policy = self.settings.policy;
        let work = self.work_of(&step.row, step.hop.as_ref());
        let work = work.map_err(|cause| Refusal::of(Kind::Other, Sent::No, cause))?;
        let patience = Patience {
            silence: policy.read_timeout(work),
            until: attempt.timeout.and_then(|timeout| note.started.checked_add(timeout)),
        };
        let outgoing = self.outgoing(&attempt.job, step, work);
        let client = self.clients.for_url(outgoing.url(), note.started.into_std());
        let mut response = patience.send(client, outgoing).await?;
        let status = response.status();
        note.status = Some(status.as_u16());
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
        Err(Refusal { failure, why: String::new(), body }.into())
    }

    fn follow(&self, step: &Step, response: &Response) -> Result<Option<Outcome>, Refusal> {
        let request = &step.request;
        let here = step
            .hop
            .clone()
            .unwrap_or_else(|| Hop::first(request.method.clone(), response.url().clone()));
        let next = here.follow(response.status(), response.headers());
        let next = next.map_err(|cause| Refusal::of(Kind::Malformed, Sent::Yes, cause))?;
        Ok(next.map(|next| Outcome::Moved {
            lane: self.lane(request, Some(&next)),
            resume: self.hops.store(&next),
            hints: doggedly::reqwest::hints(response.status(), response.headers()),
        }))
    }

    fn lane(&self, request: &Request, hop: Option<&Hop>) -> String {
        match hop.map(|hop| hop.url.origin()).filter(|origin| *origin != request.url.origin()) {
            Some(origin) => {
                self.settings.redactor.known(&origin.ascii_serialization()).into_owned()
            }
            None => request.origin().into_owned(),
        }
    }

    /// Reads a good answer's body, checks it and makes the job's line.
    async fn result(
        &self,
        attempt: &Attempt,
        step: &Step<'_>,
        patience: Patience,
        response: &mut Response,
        note: &mut Note,
    ) -> Result<Bytes, Setback> {
        let SenderSettings { plan, redactor, expect, save, max_body, .. } = &self.settings;
        let id = attempt.job.id();
        let mut file =
            save.as_ref().map(|directory| directory.begin(id)).transpose().map_err(Broken::Disk)?;
        let in_memory = file.is_none() || !expect.is_empty();
        let limit = max_body.unwrap_or(if in_memory { DEFAULT_MAX_BODY } else { u64::MAX });
        let mut body = Vec::new();
        let keep = |piece: Bytes| {
            if in_memory {
                body.extend_from_slice(&piece);
            }
            file.as_mut().map_or(Ok(()), |file| file.write(&piece))
        };
        patience.receive(response, limit, keep).await?;
        let content_type = response.headers().get(CONTENT_TYPE);
        let mut content = Content::of(&body, content_type, !expect.is_empty());
        if !expect.is_empty() {
            match expect::check(expect, &body, content.json()) {
                Ok(count) => note.result_count = count,
                Err(unmet) => {
                    return Err(
                        Refusal { body, ..Refusal::of(unmet.kind, Sent::Yes, unmet.why) }.into()
                    );
                }
            }
        }
        if let Some(file) = file {
            content = Content::File(file.keep(response.url(), content_type).map_err(Broken::Disk)?);
        }
        let url = redactor.url(step.request.written_url());
        let row = plan.shown_row(&step.row).map(|row| match url {
            Cow::Borrowed(_) => Cow::Borrowed(row),
            Cow::Owned(_) => step.row.with_urls(|url| redactor.url(url)).into(),
        });
        let facts = Facts {
            id,
            url: &url,
            final_url: self.hop_url(step),
            status: response.status().as_u16(),
            attempts: attempt.number,
            elapsed_ms: record::millis(attempt.elapsed + note.started.elapsed()),
        };
        Ok(result::line(&facts, row.as_deref(), &content).into())
    }

    /// Where redirects have led, fit to show.
    fn hop_url(&self, step: &Step) -> Option<String> {
        let hop = step.hop.as_ref()?;
        Some(
            self.settings
                .redactor
                .with_url(step.request.url.as_str())
                .url(hop.url.as_str())
                .into_owned(),
        )
    }

    fn request(&self, job: &Job) -> Option<Request> {
        Row::parse(job.payload()).and_then(|row| self.settings.plan.request(&row)).ok()
    }

    fn failed(
        &self,
        job: &Job,
        refusal: Refusal,
        status: Option<u16>,
        step: Option<&Step>,
    ) -> Outcome {
        let mut redactor = self.settings.redactor.clone();
        let mut url = String::new();
        if let Some(request) = self.request(job) {
            url = redactor.url(request.written_url()).into_owned();
            redactor = redactor.with_url(request.url.as_str()).with_headers(&request.headers);
        }
        let parts = [
            step.and_then(|step| self.hop_url(step))
                .map(|url| format!("redirected to {url}"))
                .unwrap_or_default(),
            redactor.excerpt(refusal.why.as_bytes(), EXCERPT_BYTES),
            redactor.excerpt(&refusal.body, EXCERPT_BYTES),
        ];
        let excerpt =
            parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ");
        if let Some(step) = step {
            let (mut last, lane) =
                (self.last_excerpts.borrow_mut(), self.lane(&step.request, step.hop.as_ref()));
            if last.len() < LANES_EXPLAINED || last.contains_key(&lane) {
                last.insert(lane, excerpt.clone());
            }
        }
        Outcome::Failed {
            failure: refusal.failure,
            details: Details { status, url, excerpt },
            resume: None,
        }
    }
}

impl Handler for Sender<'_> {
    type Ready = ();
    type Note = Note;

    fn work(&self, job: &Job) -> Work {
        let hop = job.resume().and_then(|stored| self.hops.restore(stored)).map(|(hop, _)| hop);
        let work = Row::parse(job.payload()).and_then(|row| self.work_of(&row, hop.as_ref()));
        // Such a job fails in `run` before anything is sent.
        work.unwrap_or_default()
    }

    async fn ready(&self, _job: &Job) -> Option<()> {
        Some(())
    }

    async fn run(&self, attempt: Attempt, (): ()) -> (Outcome, Note) {
        let job = &attempt.job;
        let mut note = Note::new(Instant::now());
        let mut step = match self.step(job, attempt.number) {
            Ok(step) => step,
            Err(refusal) => return (self.failed(job, refusal, None, None), note),
        };
        let outcome = match self.exchange(&attempt, &mut step, &mut note).await {
            Ok(outcome) => outcome,
            Err(Setback::Refused(refusal)) => self.failed(job, *refusal, note.status, Some(&step)),
            Err(Setback::Broken(Broken::Disk(error))) => Outcome::Fatal(error),
            Err(Setback::Broken(broken)) => {
                let refusal =
                    Refusal { failure: broken.failure(), why: broken.explain(), body: Vec::new() };
                // A status counts only with its whole answer.
                note.status.take_if(|_| !matches!(broken, Broken::TooLarge(_)));
                self.failed(job, refusal, note.status, Some(&step))
            }
        };
        if self.settings.log.is_some() {
            note.elapsed = note.started.elapsed();
            note.url = self.hop_url(&step).unwrap_or_else(|| step.request.written_url().to_owned());
        }
        (outcome, note)
    }

    fn ended(&self, job: &Job, note: Option<Note>, ended: &Ended) {
        if let Some(log) = &self.settings.log {
            let note = note.unwrap_or_else(|| Note {
                url: self.details(job).url,
                ..Note::new(Instant::now())
            });
            log.hold(&note.record(job.id(), ended, &self.settings.redactor));
        }
    }

    fn details(&self, job: &Job) -> Details {
        let url = self
            .request(job)
            .map(|request| self.settings.redactor.url(request.written_url()).into_owned());
        Details { url: url.unwrap_or_default(), ..Details::default() }
    }
}

/// The time for connecting. It must run out before any other limit on the try does, because only
/// the connector's own error proves that a request never left.
pub fn connect_timeout(policy: &Policy) -> Duration {
    let others =
        [Some(policy.read_timeout(Work::default())), policy.attempt_timeout(), policy.deadline()];
    others
        .into_iter()
        .flatten()
        .map(|limit| limit - limit / 10)
        .fold(policy.connect_timeout(), Duration::min)
}
