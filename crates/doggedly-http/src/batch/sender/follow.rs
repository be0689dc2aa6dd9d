//! Where a good response leads: to further jobs, or to another poll.

use bytes::Bytes;
use doggedly_core::Hints;
use doggedly_queue::{Details, Handler, Job, Outcome, Successor};
use http::{HeaderMap, Method};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::Sender;
use crate::batch::following::Source;
use crate::batch::judging::Rejection;
use crate::batch::link::next_link;
use crate::batch::not_json::NotJson;
use crate::batch::page::{self, Page};
use crate::batch::result::Content;
use crate::batch::resume::Poll;
use crate::batch::step::Step;
use crate::client::redirect::Hop;
use crate::input::{json_parts, quoted};
use crate::jq::{Expression, Subject};

/// Stands between a row's id and the digest of a request that it led to.
const SEPARATOR: char = '_';

/// What follows from a response.
pub(super) enum Sequel {
    /// It is the job's result, and leads to these jobs.
    Jobs(Vec<Successor>),
    /// It only repeats the response before it, so the job has no result of its own.
    Repeat(Vec<Successor>),
    /// The work is not over. With where to ask again.
    Poll(Box<(Hop, Poll)>),
}

impl Sender<'_> {
    /// How many results of this run had a link to a next page, with no `--next` to follow it.
    pub fn unfollowed_links(&self) -> u64 {
        self.unfollowed_links.get()
    }

    /// How many pages of this run were text in which `--next` found no JSON, and were taken for leaves.
    pub fn text_leaves(&self) -> u64 {
        self.text_leaves.get()
    }

    /// Whether `--next` has given any request in this run.
    pub fn has_led_on(&self) -> bool {
        self.has_led_on.get()
    }

    /// What is kept with a rejected response, so that it can lead on later.
    pub(super) fn answered_hop(&self, step: &Step, headers: &HeaderMap) -> Option<Bytes> {
        let following = self.settings.following;
        let hop = match following.poll {
            Some(_) if step.row.page.is_none() => step.here().with_cookies_of(headers),
            _ => step.hop.clone().filter(|_| !following.flags().is_empty())?,
        };
        Some(self.steps.hops.store(&hop, step.poll.as_ref()))
    }

    /// `job` is its id and its line in the input.
    pub(super) fn sequel(
        &self,
        job: (&str, u64),
        step: &Step,
        status: u16,
        headers: &HeaderMap,
        content: &Content,
    ) -> Result<Sequel, Rejection> {
        let following = self.settings.following;
        if following.flags().is_empty() {
            return Ok(Sequel::Jobs(Vec::new()));
        }
        let line = unmasked_line(job, step, status);
        let subject = Subject::new(line.as_bytes(), Some(headers)).with_body(content.readable());
        // Only a row of the input submits work.
        if let Some((source, until)) = following.poll.as_ref().filter(|_| step.row.page.is_none()) {
            let poll = next_poll(source, until, step, &subject, headers)?;
            // Finished work may redirect to what it has made.
            let has_moved = || step.poll.as_ref().is_some_and(|poll| poll.url != *step.url());
            match (NotJson::of([until].into_iter(), status, headers, content), poll) {
                (Some(body @ NotJson::Broken), _) if step.poll.is_some() => {
                    return Err(body.rejection("--until"));
                }
                (_, Some(poll)) => return Ok(Sequel::Poll(Box::new(poll))),
                (None | Some(NotJson::File), None) => {}
                (Some(_), None) if has_moved() => {}
                (Some(body), None) => return Err(body.rejection("--until")),
            }
        }
        if let Some(body) = NotJson::of(following.next_expressions(), status, headers, content) {
            self.take_for_leaf(step, body)?;
        }
        let mut values = Vec::new();
        for source in &following.next {
            values.extend(source.values("--next", &subject, headers)?);
        }
        let sequel = self.successors(job.0, step, &values, content);
        sequel.map_err(|why| Rejection { kind: None, why: format!("--next: {why}") })
    }

    /// Rejects a page without JSON, unless a list may have led to it as to one of its items.
    fn take_for_leaf(&self, step: &Step, body: NotJson) -> Result<(), Rejection> {
        let first = self.settings.plan.request(&step.row);
        let is_elsewhere = first.is_ok_and(|first| first.url.path() != step.request.url.path());
        let is_crawl = self.settings.following.next_expressions().any(|it| it.outline.iterates);
        match body {
            NotJson::File if is_elsewhere => {}
            NotJson::Text if is_elsewhere && is_crawl => self.text_leaves.update(|count| count + 1),
            _ => return Err(body.rejection("--next")),
        }
        Ok(())
    }

    fn successors(
        &self,
        job_id: &str,
        step: &Step,
        values: &[String],
        content: &Content,
    ) -> Result<Sequel, String> {
        let hops = &self.steps.hops;
        let first = self.settings.plan.request(&step.row).map_err(|cause| cause.to_string())?;
        let stored = Page::of(&step.row, hops).map_err(|cause| cause.to_string())?;
        let row_id = job_id.rsplit_once(SEPARATOR).filter(|_| stored.is_some());
        let row_id = row_id.map_or(job_id, |(id, _)| id);
        let mut here = step.here();
        here.redirects.left_origin |= stored.as_ref().is_some_and(Page::has_left_origin);
        let own = match stored {
            Some(page) => page,
            // What was polled for goes on from its own URL, so nothing is submitted again.
            None if step.poll.is_some() => Page::at(&here),
            None => Page::first(&first),
        };
        let own_digest = own.digest(&first, hops)?;
        let first_digest = Page::first(&first).digest(&first, hops)?;
        let (mut successors, mut is_repeat) = (Vec::new(), false);
        let expressions = self.settings.following.next_expressions();
        let is_fixed = |name: &str| expressions.clone().any(|it| it.outline.fixes(name));
        for value in values.iter().flat_map(|value| page::items(value)) {
            let Some(mut next) = own.next(value, &here, &is_fixed)? else { continue };
            next.redone = step.redone;
            // The store adds no id twice, which cuts every loop.
            let id = match next.digest(&first, hops)? {
                digest if digest == own_digest => match content.json().and_then(digest_of_lists) {
                    // A scroll cursor stays the same for as long as its results change.
                    Some(lists) => {
                        let digest = xxh3_64_with_seed(&lists.to_le_bytes(), digest);
                        let id = format!("{row_id}{SEPARATOR}{digest:016x}");
                        is_repeat |= id == job_id;
                        id
                    }
                    None => job_id.to_owned(),
                },
                digest if digest == first_digest => row_id.to_owned(),
                digest => format!("{row_id}{SEPARATOR}{digest:016x}"),
            };
            let url = next.url.parse().map_err(|_| "it gives no valid URL")?;
            let lane = self.lane(&first, Some(&Hop::first(Method::GET, url)));
            successors.push(Successor { id, lane, payload: next.store(&step.row, hops) });
        }
        Ok(if is_repeat { Sequel::Repeat(successors) } else { Sequel::Jobs(successors) })
    }

    /// The outcome of a job that is done.
    pub(super) fn done(
        &self,
        result: Bytes,
        hints: Hints,
        successors: Vec<Successor>,
        headers: &HeaderMap,
    ) -> Outcome {
        let following = self.settings.following;
        if following.next.is_empty() && next_link(headers).is_some() {
            self.unfollowed_links.update(|count| count + 1);
        }
        self.altered.update(|altered| altered.with(&result));
        self.has_led_on.update(|has| has || !successors.is_empty());
        let max_pages = following.max_pages;
        match successors.is_empty() {
            true => Outcome::Done { result, hints },
            false => Outcome::Continued { result, hints, successors, max_pages },
        }
    }

    /// The outcome of a job whose work is not over.
    pub(super) fn pending(
        &self,
        job: &Job,
        step: &Step,
        (hop, poll): &(Hop, Poll),
        status: u16,
        hints: Hints,
    ) -> Outcome {
        let redactor = self.redactor.borrow().with_url(step.request.url.as_str());
        let excerpt = format!("--until did not hold in time at {}", redactor.url(hop.url.as_str()));
        Outcome::Pending {
            resume: self.steps.hops.store(hop, Some(poll)),
            lane: self.lane(&step.request, Some(hop)),
            hints,
            poll: poll.number,
            details: Details { status: Some(status), excerpt, ..self.details(job) },
        }
    }
}

/// The poll that follows this response, unless it is the last.
fn next_poll(
    source: &Source,
    until: &Expression,
    step: &Step,
    subject: &Subject,
    headers: &HeaderMap,
) -> Result<Option<(Hop, Poll)>, Rejection> {
    let is_over =
        || until.holds(subject).map_err(|error| Rejection::broken("--until", until, error));
    let refuse = |why: &str| Rejection { kind: None, why: format!("--poll: {why}") };
    let here = step.here().with_cookies_of(headers);
    if let Some(poll) = &step.poll {
        let mut hop = here.get(poll.url.clone());
        hop.redirects.left_origin = poll.left_origin;
        let poll = Poll { number: poll.number.saturating_add(1), ..poll.clone() };
        return Ok((!is_over()?).then_some((hop, poll)));
    }
    let mut urls = source.values("--poll", subject, headers)?;
    urls.retain(|url| !page::is_blank(url));
    let hop = match &urls[..] {
        [url] => page::resolve(url, &here).map_err(|why| refuse(&why))?,
        [] if is_over()? => return Ok(None),
        // A 303 has led to the page that tells how the work stands.
        [] if here.redirects.became_get => here.get(here.url.clone()),
        [] => return Err(refuse("the response names no URL to poll, and --until does not hold")),
        _ => return Err(refuse("it gives several URLs")),
    };
    let poll = Poll { number: 1, url: hop.url.clone(), left_origin: hop.redirects.left_origin };
    Ok(Some((hop, poll)))
}

/// What the expressions look at, beside the body. A next page's URL often echoes a key, and must keep it.
fn unmasked_line((id, number): (&str, u64), step: &Step, status: u16) -> String {
    let (id, url) = (quoted(id), quoted(step.request.url.as_str()));
    let mut line = format!(r#"{{"id":{id},"line":{number},"url":{url},"status":{status}"#);
    let mut add = |name: &str, json: &str| line.extend([",\"", name, "\":", json]);
    if let Some(hop) = &step.hop {
        add("final_url", &quoted(hop.url.as_str()));
    }
    if let Some(row) = step.row.json() {
        add("row", row);
    }
    line + "}"
}

/// A digest of a response's arrays, if it has any. Its other members may hold a time or a trace id.
fn digest_of_lists(json: &str) -> Option<u64> {
    let (mut hasher, mut has_list, mut unread) = (Xxh3::new(), false, vec![json]);
    while let Some(json) = unread.pop() {
        if json.starts_with('[') {
            hasher.update(json.as_bytes());
            has_list = true;
        } else {
            unread.extend(json_parts::members(json).map(|(_, value)| value));
        }
    }
    has_list.then(|| hasher.digest())
}
