//! What the worker loop asks of the code that does the work.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use doggedly_core::{Failure, FinalState, Hints, Kind, Reason, Work};

use crate::cost::Cost;
use crate::job::{Details, Job, Successor};
use crate::scheduler::Limits;

/// Makes single tries and reports what it saw. It decides nothing about retries.
///
/// A try goes [`ready`](Self::ready), then to the store as in flight, then [`run`](Self::run),
/// then [`ended`](Self::ended). The futures are polled by the worker's own, so they must not block.
pub trait Handler {
    /// What a try needs before it can leave, such as a proxy.
    type Ready;
    /// Anything that `run` wants to tell `ended`.
    type Note;

    /// Whether the work is the user's own code, in this process. A job may then kill its worker, so
    /// the handler must run those that are suspected of it alone; and a halt says nothing of other
    /// workers, whose code may have been mended.
    const RUNS_OWN_CODE: bool = false;

    /// What the resend rule must know of the job's next try.
    fn work(&self, job: &Job) -> Work;

    /// The rate and the concurrency of the lane of this name, if it has its own.
    fn limits(&self, _lane: &str) -> Option<Limits> {
        None
    }

    /// Gets what the try needs. The job is untouched if the process dies meanwhile, if the run
    /// stops, or if this gives `None`.
    fn ready(&self, job: &Job) -> impl Future<Output = Option<Self::Ready>>;

    /// Makes one try.
    fn run(
        &self,
        attempt: Attempt,
        ready: Self::Ready,
    ) -> impl Future<Output = (Outcome, Self::Note)>;

    /// Whether the job's next attempt has a price even if its response is lost, to a timeout, a
    /// cut or a kill. It is then taken to cost the average.
    fn is_billed(&self, _job: &Job) -> bool {
        false
    }

    /// What an attempt cost, if it was told a price.
    fn cost(&self, _note: &Self::Note) -> Option<Cost> {
        None
    }

    /// Hears what the engine made of a try that was done or failed. There is no note for a try
    /// that died with its worker, or for a job that stopped between tries.
    fn ended(&self, _job: &Job, _note: Option<Self::Note>, _ended: &Ended) {}

    /// Describes a job that fails with no try of its own to show.
    fn details(&self, _job: &Job) -> Details {
        Details::default()
    }
}

/// One try of a job.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// The job.
    pub job: Job,
    /// Which try this is, from 1, over all runs and workers.
    pub number: u32,
    /// The time that the job has spent on earlier tries and their waits.
    pub elapsed: Duration,
    /// When the handler must cut this try and report a timeout.
    pub timeout: Option<Duration>,
    /// What [`Outcome::Failed`] last said of the job's writes, in any run or worker.
    pub writes: Option<Bytes>,
}

/// How a try ended.
#[derive(Debug)]
pub enum Outcome {
    /// The job is done.
    Done {
        /// What to keep. An empty result is not kept.
        result: Bytes,
        /// What the answer said about the upstream's limit.
        hints: Hints,
    },
    /// The job is done, and leads to others, which are committed with its result. The batch must
    /// have been [readied](crate::Batch::allow_pages) for them.
    Continued {
        /// What to keep. An empty result is not kept.
        result: Bytes,
        /// What the response said about the upstream's limit.
        hints: Hints,
        /// The further jobs.
        successors: Vec<Successor>,
        /// Those past so many jobs of their row are stored, but withheld.
        max_pages: u32,
    },
    /// The upstream is still at work. The job asks again after a wait, and spends no attempt.
    Pending {
        /// Where to ask; if empty, where the job began.
        resume: Bytes,
        /// The lane that it belongs to.
        lane: String,
        /// What the response said about the wait, and about the upstream's limit.
        hints: Hints,
        /// The number of the next poll, from 1.
        poll: u32,
        /// What the failure queue should say if no time is left for it.
        details: Details,
    },
    /// The try failed.
    Failed {
        /// What the engine needs to know.
        failure: Failure,
        /// What the failure queue should say.
        details: Details,
        /// Where the next attempt should start, if not where this one did. Empty is the beginning.
        resume: Option<Bytes>,
        /// What later attempts must know of the writes made so far. It is stored as given.
        /// `None` keeps the earlier value, and an empty one removes it.
        writes: Option<Bytes>,
    },
    /// The answer points elsewhere. The job goes on there, and spends no attempt.
    Moved {
        /// Where the next try should start.
        resume: Bytes,
        /// The lane that it belongs to.
        lane: String,
        /// What the answer said about the upstream's limit.
        hints: Hints,
    },
    /// Nothing reached the upstream, through no fault of the job. It spends no attempt.
    Unsent,
    /// The upstream refused the proxy or the token, and not the job. It spends no attempt, and its guards learn nothing.
    Rerouted,
    /// The answer could not be kept, so the run ends with this error. A write may have been applied,
    /// and any other try counts as one that died with its worker.
    Unkept(io::Error),
    /// The run ends with this error. The try counts as one that died with its worker.
    Fatal(io::Error),
}

/// The engine's word on a try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ended {
    /// Which try it was, from 1.
    pub attempt: u32,
    /// How it failed, if it did.
    pub kind: Option<Kind>,
    /// What becomes of the job.
    pub fate: Fate,
}

/// What becomes of a job after a try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is done.
    Done,
    /// It stays pending.
    Retry {
        /// The least that it waits.
        wait: Duration,
    },
    /// It goes to the failure queue.
    Stop(Reason),
}

impl Fate {
    /// What a record says came of the try, and the wait before the next.
    pub fn for_record(self) -> (FinalState, Duration) {
        match self {
            Self::Done => (FinalState::Done, Duration::ZERO),
            Self::Retry { wait } => (FinalState::Retry, wait),
            Self::Stop(reason) => (FinalState::Stopped(reason), Duration::ZERO),
        }
    }
}
