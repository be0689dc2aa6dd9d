//! A claimed job in the scheduler's care, and the state that is stored for it.

mod layout;

use std::borrow::Cow;

use bytes::Bytes;
use doggedly_core::{Kind, Policy, Progress, Reason, Tick};
use xxhash_rust::xxh3::xxh3_64;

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
    /// The handler's record of the job's writes. Never empty.
    pub writes: Option<Bytes>,
    /// The [digest](key_header) of the header that its idempotency key goes out in.
    pub key_header: u16,
    /// Its last try was taken back for missing its slot.
    pub missed_slot: bool,
}

/// A job's state in a store.
#[derive(Debug, Default, PartialEq)]
struct Saved<'a> {
    progress: Progress,
    /// Twice the job's deaths, and one more if it is [in flight](Self::in_flight).
    flight: u8,
    resume: Option<&'a [u8]>,
    last_failure: Option<(Kind, Cow<'a, Details>)>,
    /// It counts only once a key was sent.
    key_header: u16,
    writes: &'a [u8],
}

impl<'a> Saved<'a> {
    fn of(held: &'a Held) -> Self {
        let Ours { ref job, ref writes, key_header, .. } = held.data;
        let (resume, writes) = (job.resume.as_deref(), writes.as_deref().unwrap_or_default());
        let flight = job.deaths.saturating_mul(2) & !1;
        Self { progress: held.progress, flight, resume, key_header, writes, ..Self::default() }
    }

    /// The last try that `progress` counts has not been heard of since it left.
    fn in_flight(&self) -> bool {
        self.flight & 1 == 1
    }

    fn read(bytes: &'a [u8]) -> Self {
        if bytes.is_empty() {
            return Self::default();
        }
        // A job whose state is damaged may have been anywhere, in flight too.
        layout::decode(bytes).unwrap_or_else(|| Self {
            progress: Progress { attempts: 1, ..Progress::default() },
            flight: 1,
            ..Self::default()
        })
    }

    fn bytes(&self) -> Vec<u8> {
        layout::encode(self)
    }
}

/// Tells the names of headers apart, in any letter case. 0 stands for none that is known.
fn key_header(policy: &Policy) -> u16 {
    let digest = |name: &str| xxh3_64(name.to_ascii_lowercase().as_bytes()) as u16;
    policy.idempotency_header().map_or(0, |name| digest(name).max(1))
}

/// Also says whether the job has a try to be judged, which died with its worker.
pub(super) fn restore(
    claimed: ClaimedJob,
    handler: &impl Handler,
    policy: &Policy,
) -> (Held, bool) {
    let ClaimedJob { key, id, line, payload, saved } = claimed;
    let saved = Saved::read(&saved);
    let (resume, in_flight) = (saved.resume.map(Bytes::copy_from_slice), saved.in_flight());
    let job = Job { id, line, payload, resume, deaths: saved.flight / 2 };
    let mut work = handler.work(&job);
    // A key that this run adds cannot protect a try that an earlier run sent without one.
    work.keyed &= !in_flight || saved.progress.first_sent.is_some();
    // Nor can one in another header, which the server takes for another key or for none.
    let key_header = match (saved.key_header, key_header(policy)) {
        (then @ 1.., now) if in_flight || saved.progress.maybe_applied => {
            work.keyed &= now == then || now == 0;
            then
        }
        (_, now) => now,
    };
    let last_failure =
        saved.last_failure.map(|(kind, details)| Box::new((kind, details.into_owned())));
    let writes = (!saved.writes.is_empty()).then(|| Bytes::copy_from_slice(saved.writes));
    let ours = Ours { key, job, last_failure, writes, key_header, missed_slot: false };
    let mut held = Held::new(key.lane as LaneId, saved.progress, work, Tick::ZERO, ours);
    held.place = key.job;
    (held, in_flight)
}

/// Whether a job in this stored state may have taken effect.
pub(crate) fn may_be_applied(saved: &[u8]) -> bool {
    let saved = Saved::read(saved);
    saved.in_flight() || saved.progress.maybe_applied || saved.resume.is_some()
}

/// The state of a job that starts again, with only this record of its handler's.
pub(crate) fn restarted(writes: &[u8]) -> Vec<u8> {
    Saved { writes, ..Saved::default() }.bytes()
}

/// The state of a job that goes on from here, with fresh attempts.
pub(crate) fn resumed(resume: &[u8]) -> Vec<u8> {
    Saved { resume: Some(resume), ..Saved::default() }.bytes()
}

/// The state of a job of which it is only known that an attempt has left.
pub(crate) fn unheard_of() -> Vec<u8> {
    let progress = Progress { attempts: 1, ..Progress::default() };
    Saved { progress, flight: 1, ..Saved::default() }.bytes()
}

/// The state to write ahead of a try.
pub(super) fn in_flight(held: &Held) -> Vec<u8> {
    let saved = Saved::of(held);
    Saved { flight: saved.flight | 1, ..saved }.bytes()
}

/// The state of a job between tries.
pub(super) fn waiting(held: &Held) -> Vec<u8> {
    let last_failure = held.data.last_failure.as_deref();
    let last_failure = last_failure.map(|(kind, details)| (*kind, Cow::Borrowed(details)));
    Saved { last_failure, ..Saved::of(held) }.bytes()
}

/// The job's entry in the failure queue.
pub(super) fn failed(
    held: Held,
    reason: Reason,
    handler: &impl Handler,
    policy: &Policy,
) -> Change {
    let Held { progress, data: Ours { mut job, last_failure, writes, key_header, .. }, .. } = held;
    let (kind, details) = match last_failure {
        Some(failure) => *failure,
        None if reason == Reason::RetryAfterTooLong => (Kind::Throttled, handler.details(&job)),
        None => (Kind::Other, handler.details(&job)),
    };
    // A retry starts from the beginning, since a redirect may have expired, unless that would
    // repeat a step that is not safe to repeat.
    let resume = job.resume.take().filter(|_| !handler.work(&job).is_idempotent(policy));
    // A key still has to be in time. After `unsafe`, a retry is the user's own decision.
    let mut again = Saved { key_header, ..Saved::default() };
    if reason != Reason::Unsafe {
        again.writes = writes.as_deref().unwrap_or_default();
        if let Progress { first_sent: first_sent @ Some(_), maybe_applied: true, .. } = progress {
            again.progress = Progress { first_sent, maybe_applied: true, ..Progress::default() };
        }
    }
    Change::Fail(Box::new(Failed {
        kind,
        reason,
        attempts: progress.attempts,
        details,
        saved: Saved { resume: resume.as_deref(), ..again }.bytes(),
        stays_in_lane: resume.is_some(),
    }))
}
