//! The request that a job's next try sends: its own, or the hop that its redirects have led to.

use std::borrow::Cow;

use bytes::Bytes;
use doggedly_core::{Policy, Work};
use doggedly_queue::Job;
use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::resume::Hops;
use crate::client::redirect::Hop;
use crate::client::{Variables, headers};
use crate::input::{Invalid, Plan, Request, Row};

/// Turns stored jobs into steps.
pub(super) struct Steps<'a> {
    pub plan: &'a Plan,
    pub policy: &'a Policy,
    pub hops: Hops,
    key_header: Option<HeaderName>,
    salt: [u8; 16],
}

/// A job's request, and where its redirects have led.
pub(super) struct Step<'a> {
    pub row: Row<'a>,
    pub request: Request,
    pub hop: Option<Hop>,
    pub work: Work,
}

impl Step<'_> {
    /// Where the try goes.
    pub fn url(&self) -> &Url {
        self.hop.as_ref().map_or_else(|| &*self.request.url, |hop| &hop.url)
    }
}

impl<'a> Steps<'a> {
    pub fn new(plan: &'a Plan, policy: &'a Policy, variables: &Variables, salt: [u8; 16]) -> Self {
        let key_header = policy.idempotency_header().and_then(|name| name.parse().ok());
        Self { plan, policy, hops: Hops::new(variables), key_header, salt }
    }

    /// What the resend rule must know of the job's next try.
    pub fn work(&self, job: &Job) -> Result<Work, Invalid> {
        let hop = job.resume().and_then(|stored| self.hops.restore(stored)).map(|(hop, _)| hop);
        self.work_of(&Row::parse(job.payload())?, hop.as_ref())
    }

    fn work_of(&self, row: &Row, hop: Option<&Hop>) -> Result<Work, Invalid> {
        let method = self.plan.method(row)?;
        if hop.is_some_and(|hop| hop.method != method) {
            // The GET that fetches a POST's outcome is harmless, whatever was said of the POST.
            return Ok(Work { marked: Some(true), ..Work::default() });
        }
        let work = Work { marked: self.plan.idempotent(row)?, ..Work::request(method.as_str()) };
        let keyed = work.wants_key(self.policy).is_some() && hop.is_none_or(|hop| hop.trusted);
        Ok(Work { keyed, ..work })
    }

    /// The step for a job's try of this number.
    pub fn next<'j>(&self, job: &'j Job, attempt: u32) -> Result<Step<'j>, Invalid> {
        let row = Row::parse(job.payload())?;
        let repeatable =
            || self.work_of(&row, None).is_ok_and(|work| work.is_idempotent(self.policy));
        let hop = match job.resume().map(|stored| self.hops.restore(stored)) {
            None => None,
            // Fresh attempts start at the top if they may, since redirects often lead to links that expire.
            Some(Some((_, false))) if attempt == 1 && repeatable() => None,
            Some(Some((hop, _))) => Some(hop),
            Some(None) if repeatable() => None,
            Some(None) => {
                return Err(Invalid::new(
                    "its redirect used a variable that the flags no longer name",
                ));
            }
        };
        Ok(Step {
            request: self.plan.request(&row)?,
            work: self.work_of(&row, hop.as_ref())?,
            row,
            hop,
        })
    }

    /// The job's own request, before any redirect.
    pub fn request(&self, job: &Job) -> Option<Request> {
        Row::parse(job.payload()).and_then(|row| self.plan.request(&row)).ok()
    }

    /// The request for the wire. The step keeps its URL, and gives up its headers and its body.
    pub fn outgoing(&self, job: &Job, step: &mut Step) -> Result<http::Request<Bytes>, Invalid> {
        let mut headers = std::mem::take(&mut step.request.headers);
        let mut body = step.request.body.take();
        let (mut method, own) = (step.request.method.clone(), &step.request.url);
        let mut url =
            own.with_login().map_or(own.as_str().into(), |url| move_login(url, &mut headers));
        if let Some(name) = self.key_header.as_ref().filter(|_| step.work.keyed)
            && headers.get(name).is_none_or(HeaderValue::is_empty)
        {
            let key = doggedly::idempotency::job_key(&self.salt, job.id());
            headers.insert(name, key.try_into().expect("a key is ASCII"));
        }
        if let Some(hop) = &step.hop {
            (method, headers) = (hop.method.clone(), hop.headers(&headers));
            body = body.filter(|_| hop.with_body);
            url = move_login(&hop.url, &mut headers);
        }
        // Many servers answer 411 to a POST that does not say that its length is zero.
        if body.as_ref().is_none_or(Bytes::is_empty)
            && matches!(method.as_str(), "POST" | "PUT" | "PATCH")
        {
            headers.insert(CONTENT_LENGTH, HeaderValue::from(0));
        }
        let mut outgoing = http::Request::new(body.unwrap_or_default());
        *outgoing.uri_mut() = url.parse().map_err(Invalid::new)?;
        (*outgoing.method_mut(), *outgoing.headers_mut()) = (method, headers);
        Ok(outgoing)
    }
}

/// The URL without `user:password@`, which go as the header that they stand for unless one is given.
fn move_login(url: &Url, headers: &mut HeaderMap) -> Cow<'static, str> {
    let mut url = url.clone();
    if let Some(login) = headers::take_userinfo(&mut url) {
        headers.entry(AUTHORIZATION).or_insert(login);
    }
    String::from(url).into()
}
