//! A claimed job in the scheduler's care, and the state that is stored for it.

use std::borrow::Cow;

use bytes::Bytes;
use doggedly_core::{Kind, Policy, Progress, Reason, Tick};
use serde::{Deserialize, Serialize};

use super::Handler;
use crate::job::{Details, Job};
use crate::scheduler::{self, LaneId};
use crate::store::{Change, ClaimedJob, Failed, Key};

pub(super) type Held = scheduler::Job<Ours>;

/// What the worker keeps with each job.
#[derive(Debug)]
pub(super) struct Ours {
    pub key: Key,
    pub job: Job,
    pub last_failure: Option<Box<(Kind, Details)>>,
    /// The time that the store booked for its next try.
    pub slot: Option<Tick>,
    /// Its last try was taken back for missing that time.
    pub missed_slot: bool,
}

/// A job's state in a store. Its layout is part of both stores' formats.
#[derive(Default, Serialize, Deserialize)]
struct Saved<'a> {
    progress: Progress,
    /// The last try that `progress` counts has not been heard of since it left.
    in_flight: bool,
    #[serde(borrow)]
    resume: Option<&'a [u8]>,
    last_failure: Option<(Kind, Cow<'a, Details>)>,
}

impl Saved<'_> {
    fn bytes(&self) -> Vec<u8> {
        postcard::to_extend(self, Vec::with_capacity(24)).expect("a vector takes any length")
    }
}

/// Also says whether the job has a try to be judged, which died with its worker.
pub(super) fn restore(claimed: ClaimedJob, handler: &impl Handler) -> (Held, bool) {
    let ClaimedJob { key, id, payload, saved } = claimed;
    let saved = match &saved[..] {
        [] => Saved::default(),
        // If the state is unreadable, the job may have been anywhere, in flight too.
        bytes => postcard::from_bytes(bytes).unwrap_or_else(|_| Saved {
            progress: Progress { attempts: 1, ..Progress::default() },
            in_flight: true,
            ..Saved::default()
        }),
    };
    let job = Job { id, payload, resume: saved.resume.map(Bytes::copy_from_slice) };
    let mut work = handler.work(&job);
    // A key that this run adds cannot protect a try that an earlier run sent without one.
    work.keyed &= !saved.in_flight || saved.progress.first_sent.is_some();
    let last_failure =
        saved.last_failure.map(|(kind, details)| Box::new((kind, details.into_owned())));
    let ours = Ours { key, job, last_failure, slot: None, missed_slot: false };
    (Held::new(key.lane as LaneId, saved.progress, work, Tick::ZERO, ours), saved.in_flight)
}

/// The state to write ahead of a try.
pub(super) fn in_flight(held: &Held) -> Vec<u8> {
    let resume = held.data.job.resume.as_deref();
    Saved { progress: held.progress, in_flight: true, resume, last_failure: None }.bytes()
}

/// The state of a job between tries.
pub(super) fn waiting(held: &Held) -> Vec<u8> {
    let Ours { job, last_failure, .. } = &held.data;
    let last_failure =
        last_failure.as_deref().map(|(kind, details)| (*kind, Cow::Borrowed(details)));
    Saved { progress: held.progress, in_flight: false, resume: job.resume.as_deref(), last_failure }
        .bytes()
}

/// The job's entry in the failure queue.
pub(super) fn failed(
    held: Held,
    reason: Reason,
    handler: &impl Handler,
    policy: &Policy,
) -> Change {
    let Held { progress, data: Ours { mut job, last_failure, .. }, .. } = held;
    let (kind, details) = match last_failure {
        Some(failure) => *failure,
        None if reason == Reason::RetryAfterTooLong => (Kind::Throttled, handler.details(&job)),
        None => (Kind::Other, handler.details(&job)),
    };
    // A retry starts from the beginning, since a redirect may have expired, unless that would
    // repeat a step that is not safe to repeat.
    let resume = job.resume.take().filter(|_| !handler.work(&job).is_idempotent(policy));
    // A key still has to be in time. After `unsafe`, a retry is the user's own decision.
    let again = match progress {
        Progress { first_sent: first_sent @ Some(_), maybe_applied: true, .. }
            if reason != Reason::Unsafe =>
        {
            Progress { first_sent, maybe_applied: true, ..Progress::default() }
        }
        _ => Progress::default(),
    };
    Change::Fail(Box::new(Failed {
        kind,
        reason,
        attempts: progress.attempts,
        details,
        saved: Saved { progress: again, resume: resume.as_deref(), ..Saved::default() }.bytes(),
        stays_in_lane: resume.is_some(),
    }))
}
