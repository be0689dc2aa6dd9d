//! What passes between the scheduler and its driver.

use std::cmp::Reverse;
use std::num::NonZeroU32;
use std::time::Duration;

use doggedly_core::guards::{Guard, Permit};
use doggedly_core::{Kind, Next, Progress, Rate, Reason, Tick};
use serde::{Deserialize, Serialize};

use super::Job;

/// The driver's number for a lane: the jobs that share one upstream.
pub type LaneId = u32;

/// The driver's number for a job, which rises along the input.
pub type Place = i64;

/// How a scheduler shares out its slots and treats an upstream in trouble.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// The most tries in flight, over all lanes.
    pub concurrency: NonZeroU32,
    /// The most requests for each lane, evenly spaced.
    pub rate: Option<Rate>,
    /// Further rates for each lane, over longer stretches, within which `rate` does the spacing.
    pub quotas: [Option<Rate>; 3],
    /// The share of a lane's tries that may fail for long.
    pub halt_rate: f64,
    /// For how long more than that may fail.
    pub halt_after: Duration,
    /// What happens then.
    pub trouble: Trouble,
    /// Whether a few jobs from across each lane are kept for last. Only they can tell a tail of
    /// bad jobs from an outage, but they run out of order.
    pub hold_back: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            concurrency: NonZeroU32::new(64).expect("not zero"),
            rate: None,
            quotas: [None; 3],
            halt_rate: 0.5,
            halt_after: Duration::from_secs(300),
            trouble: Trouble::Halt,
            hold_back: true,
        }
    }
}

impl Limits {
    /// Keeps to all these rates, of which there may be four. The one over the shortest stretch
    /// spaces the requests, and the others count them.
    pub fn with_rates(self, rates: &[Rate]) -> Option<Self> {
        let mut rates = rates.to_vec();
        rates.sort_by_key(|rate| (rate.per(), Reverse(rate.interval())));
        let mut rates = rates.into_iter();
        let limits = Self { rate: rates.next(), quotas: self.quotas.map(|_| rates.next()), ..self };
        rates.next().is_none().then_some(limits)
    }

    /// Spaces the requests at the slowest of the rates, which needs no count to be shared.
    #[must_use]
    pub fn evenly_spaced(self) -> Self {
        let rates = self.quotas.into_iter().chain([self.rate]).flatten();
        Self { rate: rates.max_by_key(|rate| rate.interval()), quotas: [None; 3], ..self }
    }
}

/// What to do with a lane that is getting nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Stop sending to it, and leave its jobs pending. While other lanes have work, probe it if
    /// the halt [may pass](Halt::may_pass), and resume it once it answers.
    Halt,
    /// Halt it by the same rules, but probe it whatever the cause, for as long as it takes.
    Probe,
    /// Let its jobs fail one by one.
    KeepGoing,
    /// Keep its jobs parked for as long as it takes.
    Wait,
}

impl Trouble {
    pub(super) fn halts(self) -> bool {
        matches!(self, Self::Halt | Self::Probe)
    }
}

/// A try that holds a slot. It must be handed back, however it ends.
#[derive(Debug)]
#[must_use = "hand it back with `succeeded`, `failed`, `moved` or `unsent`"]
pub struct Try<T> {
    /// The job, with this try already counted in its progress.
    pub job: Job<T>,
    /// When to cut the try, counted from its start.
    pub timeout: Option<Duration>,
    /// When it was given a slot that no other process has, if it needed one.
    pub slot: Option<Tick>,
    pub(super) before: Progress,
    pub(super) started: Tick,
    pub(super) permit: Permit,
    /// It tests whether a run of failed jobs says anything about the others.
    pub(super) witness: bool,
}

/// A failed try, judged.
#[derive(Debug)]
pub struct Judged<T> {
    /// The job, with its new progress and due time.
    pub job: Job<T>,
    /// The kind of the failure.
    pub kind: Kind,
    /// For a retry, store the job and [put it back](super::Scheduler::put_back). For a stop, move
    /// it to the failure queue.
    pub next: Next,
}

/// Which of a lane's stored jobs to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    /// The next ones that are due.
    Next,
    /// Untried ones, evenly spread over all that are left, in input order.
    Spread,
    /// The untried ones that follow this place.
    After(Place),
}

/// What the driver must do next.
#[derive(Debug)]
pub enum Action<T> {
    /// Store the job's progress, and then make this try.
    Send(Try<T>),
    /// Claim up to `count` jobs, and answer with [`supply`](super::Scheduler::supply).
    Fetch {
        /// The lane they are in.
        lane: LaneId,
        /// The most that are wanted.
        count: usize,
        /// Which ones.
        pick: Pick,
    },
    /// Move this job to the failure queue, without a try.
    Fail(Job<T>, Reason),
    /// Give this job back to the store, pending. A later fetch must find it once it is due.
    Shelve(Job<T>),
    /// Store what was learned about a lane.
    Remember(LaneId, Memory),
    /// Nothing but probes is sent to this lane from now on. Its jobs are shelved.
    Halted(LaneId, Halt),
    /// A lane that had halted is at work again.
    Resumed(LaneId),
    /// Nothing, until this time or the next report. [`Tick::NEVER`] if only a report can help.
    Idle(Tick),
    /// Every open lane is drained or halted.
    Finished,
}

/// What outlives a run, and is shared between workers, of a lane's guards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// Nothing is sent before this.
    pub paused_until: Tick,
    /// The requests a second that the upstream was found to allow, to all who share its limit.
    pub learned_rate: Option<f64>,
}

/// Why a lane halted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halt {
    /// The rule that was met.
    pub cause: HaltCause,
    /// The kind of the last failure.
    pub kind: Kind,
    /// The HTTP status of the last failure, if it had one.
    pub status: Option<u16>,
}

impl Halt {
    /// Whether waiting may end it, as it does an outage or a pause, but not a bad token.
    pub fn may_pass(&self) -> bool {
        self.kind.is_transient() || !matches!(self.cause, HaltCause::FailingJobs { .. })
    }
}

/// The rules by which a lane halts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HaltCause {
    /// Jobs failed for good one after another, and some from elsewhere in the input did no better.
    FailingJobs {
        /// How many.
        in_a_row: u32,
    },
    /// Too many tries have failed for too long.
    FailingTries {
        /// The share that failed.
        share: f64,
        /// For how long.
        lasted: Duration,
    },
    /// No connection was ever made.
    NeverReached {
        /// For how long it was tried.
        lasted: Duration,
    },
    /// It asked for a longer wait than `max_retry_after`.
    RetryAfterTooLong {
        /// The wait that it asked for.
        asked: Duration,
    },
}

/// A lane whose jobs are parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parked {
    /// The lane.
    pub lane: LaneId,
    /// The breaker, a pause or a spent allowance.
    pub by: Guard,
    /// When the next try may leave.
    pub until: Tick,
}
