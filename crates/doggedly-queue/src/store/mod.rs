//! The contract between the rest of this crate and a database.
//!
//! A store keeps one batch. Each of its jobs is in exactly one of five places: *fresh* (never
//! tried), *waiting* (tried or delayed, with a due time), *done*, *failed* or *dropped*. A worker
//! *claims* fresh and waiting jobs, which hides them from every other claim, and *commits* what
//! happens to them. Before a try leaves, a commit lists it as *in flight* together with the state
//! that the job is to have should the worker never be heard of again.
//!
//! Stores decide nothing, and do not look inside a job's saved state.

mod fork;
#[cfg(feature = "postgres")]
mod postgres;
mod shared;
mod sqlite;

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::time::Duration;

use bytes::Bytes;
use doggedly_core::shared::{Message, Response};
use doggedly_core::{Kind, Reason, Tick};

pub use self::fork::Forking;
#[cfg(feature = "postgres")]
pub use self::postgres::PostgresLimits;
#[cfg(feature = "postgres")]
use self::shared::SharedPatience;
pub(crate) use self::shared::{Patience, SharedStore};
use crate::cost::Cost;
use crate::counts::Tally;
use crate::error::{Result, StoreError};
use crate::job::{Details, FailedJob, Filter, Retried, Settled, Successor};
use crate::load::{Input, Load, Loaded};
use crate::scheduler::Pick;

/// PostgreSQL cannot index much more than this.
const MAX_ID_BYTES: usize = 1024;
/// Well inside both databases' gigabyte a value.
const MAX_PAYLOAD_BYTES: usize = 256 << 20;

/// How long a worker that shares a store may be silent before others take over its jobs.
pub(crate) const LEASE: Duration = Duration::from_secs(10);

/// A job's number within its batch, from 1, in order of arrival. Never used twice.
pub(crate) type JobNumber = i64;
/// A lane's number within its batch, from 1.
pub(crate) type LaneNumber = i64;
/// The only lane of a queue.
pub(crate) const QUEUE_LANE: LaneNumber = 1;

pub(crate) type ResultVisitor<'a> = &'a mut dyn FnMut(&str, &[u8]) -> io::Result<()>;
pub(crate) type Adoptions<'a> = &'a mut dyn Iterator<Item = io::Result<(String, Vec<u8>)>>;
pub(crate) type Accepts<'a> = &'a mut dyn FnMut(&[u8]) -> bool;
pub(crate) type SettledVisitor<'a> = &'a mut dyn FnMut(Settled) -> io::Result<()>;
pub(crate) type FailureVisitor<'a> = &'a mut dyn FnMut(FailedJob) -> io::Result<()>;

/// One batch in one database. Every method is a transaction.
pub(crate) trait Store: Send {
    /// `None` until the first load.
    fn header(&mut self) -> Result<Option<Header>>;
    fn tally(&mut self) -> Result<Tally>;

    /// Makes `input` the batch's input.
    fn load(&mut self, load: &Load, input: &mut Input) -> Result<Loaded>;
    /// See [`Batch::adopt`](crate::Batch::adopt).
    fn adopt(
        &mut self,
        results: Adoptions<'_>,
        accepts: Accepts<'_>,
        adoption: Adoption,
    ) -> Result<u64>;
    /// See [`Batch::allow_pages`](crate::Batch::allow_pages).
    fn allow_pages(&mut self, most: u32) -> Result<u64>;
    /// Adds to a queue the jobs whose ids are new, and says how many those were.
    fn put(&mut self, jobs: &[Put], now: Tick) -> Result<u64>;
    /// Deletes a queue's jobs that are done or dropped, and says how many.
    fn prune(&mut self) -> Result<u64>;

    fn results(&mut self, order: Order, visit: ResultVisitor<'_>) -> Result<()>;
    fn failures(&mut self, filter: &Filter, visit: FailureVisitor<'_>) -> Result<()>;
    fn settled(&mut self, visit: SettledVisitor<'_>) -> Result<()>;
    /// Makes those of the jobs that are done pending in this state, and says how many.
    fn redo(&mut self, jobs: &[JobNumber], saved: &[u8]) -> Result<u64>;
    /// The digests of the results that were taken back.
    fn replaced(&mut self) -> Result<Vec<i64>>;
    /// See [`Batch::mark`](crate::Batch::mark). A store may keep none.
    fn mark(&mut self) -> Result<Option<String>> {
        Ok(None)
    }
    fn set_mark(&mut self, _mark: &str) -> Result<()> {
        Ok(())
    }
    /// Checks the results that may be damaged, if the database does not see to that itself.
    fn mend(&mut self, _copies: Adoptions<'_>) -> Result<Damage> {
        Ok(Damage::default())
    }
    fn retry(&mut self, filter: &Filter) -> Result<Retried>;
    /// Retries these jobs, each in the state after its id.
    fn resume(&mut self, filter: &Filter, states: Adoptions<'_>) -> Result<Retried>;
    fn drop_failed(&mut self, filter: &Filter) -> Result<u64>;

    /// Becomes a worker, which the methods below need, and says whether it is the only one.
    fn join(&mut self) -> Result<bool>;
    /// Lanes that have pending jobs, in order of number.
    fn lanes(&mut self, after: LaneNumber, count: usize) -> Result<Vec<Lane>>;
    fn claim(&mut self, claims: &[Claim], now: Tick) -> Result<Vec<Claimed>>;
    /// Removes from the commit the starts whose outcomes it could not be sure to store.
    fn commit(&mut self, commit: &mut Commit) -> Result<Committed>;
    /// Shares limits with the batch's other workers. A store with room for only one has none.
    fn exchange(&mut self, _messages: &[Message]) -> Result<Vec<Response>> {
        Ok(Vec::new())
    }
    /// Shows that the worker is alive, and reports what others have done.
    fn news(&mut self) -> Result<News>;
    /// Replaces what this worker says of its run.
    fn report(&mut self, text: &str) -> Result<()>;
    /// What the workers of the latest run last said. Anyone may ask.
    fn reports(&mut self) -> Result<Vec<Reported>>;
    /// Gives up every claim. Tries still in flight stay so, as after a crash.
    fn leave(&mut self) -> Result<()>;

    /// In a forked child, closes the parent's files without touching them.
    fn disown(&mut self) {}
}

/// Where adopted results come from.
#[derive(Clone, Copy)]
pub(crate) enum Adoption {
    /// Requests that the store knows nothing of.
    Unknown,
    /// Responses that were rejected, and counted but for this much of their cost.
    Rejected(Cost),
}

/// What a store is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose<'a> {
    /// To load and work the batch of this name.
    Batch(&'a str),
    /// To add to and work the queue of this name, which is created at once.
    Queue(&'a str),
    /// To look at what exists under this name, or at all there is.
    Inspect(Option<&'a str>),
}

impl Purpose<'_> {
    /// Picks from the names in a database, each with whether it is a queue's.
    fn choose(self, place: &str, existing: Vec<(String, bool)>) -> Result<String> {
        let wanted = match self {
            Self::Batch(name) | Self::Queue(name) => Some(name),
            Self::Inspect(name) => name,
        };
        let found = match wanted {
            Some(wanted) => existing.iter().find(|(name, _)| name == wanted),
            None => existing.first().filter(|_| existing.len() == 1),
        };
        let wrong_sort = |name: &str, found| StoreError::WrongSort {
            place: place.into(),
            name: name.into(),
            found,
        };
        match (self, found) {
            (Self::Batch(name), Some((_, true))) => Err(wrong_sort(name, "queue")),
            (Self::Queue(name), Some((_, false))) => Err(wrong_sort(name, "batch")),
            (Self::Batch(name) | Self::Queue(name), _) => Ok(name.into()),
            (Self::Inspect(_), Some((name, _))) => Ok(name.clone()),
            (Self::Inspect(name), None) => Err(StoreError::NoBatch {
                place: place.into(),
                name: name.map(Into::into),
                names: existing.into_iter().map(|(name, _)| name).collect(),
            }),
        }
    }
}

/// Refuses what one of the stores could not keep, so that both take the same jobs.
pub(crate) fn check_job(id: &str, payload: &[u8]) -> Result<(), String> {
    if id.is_empty() || id.len() > MAX_ID_BYTES || id.contains('\0') {
        Err(format!("an id needs 1 to {MAX_ID_BYTES} bytes, none of them NUL; choose another"))
    } else if payload.len() > MAX_PAYLOAD_BYTES {
        let limit = MAX_PAYLOAD_BYTES >> 20;
        Err(format!("a job may hold {limit} MiB; keep the data elsewhere and refer to it"))
    } else {
        Ok(())
    }
}

fn new_salt() -> [u8; 16] {
    uuid::Uuid::new_v4().into_bytes()
}

/// A time as both databases keep it. The far future saturates, and is still in the future.
fn stored_time(time: Tick) -> i64 {
    i64::try_from(time.0).unwrap_or(i64::MAX)
}

fn read_time(stored: i64) -> Tick {
    Tick(stored.max(0) as u64)
}

pub(crate) struct Header {
    pub meta: String,
    pub salt: [u8; 16],
}

/// The order in which results are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// As they were committed, and so as a worker's sink received them.
    Finished {
        /// How many to leave out at the start.
        skip: u64,
    },
    /// As their jobs stand in the input.
    Input,
}

/// The damaged results that were found when a batch was opened.
#[derive(Debug, Default)]
pub struct Damage {
    /// Where they were.
    pub file: std::path::PathBuf,
    /// How many were restored from their copies.
    pub restored: u64,
    /// The ids of the other jobs, whose attempts now count as never heard of.
    pub lost: Vec<String>,
}

/// A job for a queue.
pub(crate) struct Put {
    pub id: String,
    /// The caller gave none, and it is random.
    pub id_is_drawn: bool,
    pub payload: Vec<u8>,
    pub delay: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lane {
    pub number: LaneNumber,
    pub name: String,
    pub memory: LaneMemory,
}

/// What a lane's guards have learned, for the next run and for other workers.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LaneMemory {
    pub paused_until: Option<Tick>,
    /// Tries a second, of all workers together.
    pub rate: Option<f64>,
    /// Why the lane halted. It is forgotten once no worker is left, or an empty one is committed.
    pub halt: Option<String>,
}

/// What a worker last said of its run.
pub(crate) struct Reported {
    pub text: String,
    pub age: Duration,
    pub is_alive: bool,
}

/// A request for jobs of one lane.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub lane: LaneNumber,
    pub count: usize,
    pub pick: Pick,
}

/// A claim stops short once it holds this much, so that large jobs do not fill the memory.
const CLAIM_BYTES: usize = 4 << 20;

/// The answer to a [`Claim`].
#[derive(Debug, Default)]
pub(crate) struct Claimed {
    pub jobs: Vec<ClaimedJob>,
    /// Whether the lane has fresh jobs that nobody has claimed.
    pub more_fresh: bool,
    /// When the first of its unclaimed waiting jobs is due.
    pub next_due: Option<Tick>,
}

#[derive(Debug)]
pub(crate) struct ClaimedJob {
    pub key: Key,
    pub id: Bytes,
    pub line: u64,
    pub payload: Bytes,
    /// Empty for a job that was never tried.
    pub saved: Vec<u8>,
}

/// Finds a claimed job again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub lane: LaneNumber,
    pub job: JobNumber,
    /// True until a commit has made the job wait.
    pub fresh: bool,
}

/// Everything that happened since the last commit. Changes apply in order, and before the starts.
#[derive(Debug, Default)]
pub(crate) struct Commit {
    /// A change also ends its job's try in flight, if there is one.
    pub changes: Vec<(Key, Change)>,
    /// The jobs that done ones lead to, each after the number of that one.
    pub successors: Vec<(JobNumber, Successor)>,
    /// Those past so many jobs of their row are withheld.
    pub max_pages: u32,
    /// Tries about to leave, each with the state that its job has if no change follows.
    pub starts: Vec<(JobNumber, Vec<u8>)>,
    /// Whether the commit must outlast a power cut, because a start is not safe to repeat.
    pub sync: bool,
    pub lanes: BTreeMap<LaneNumber, LaneMemory>,
    pub tally: Tally,
}

impl Commit {
    fn truncate_starts(&mut self, count: usize) {
        self.tally.requests -= self.starts.drain(count..).len() as i64;
    }
}

#[derive(Debug, Default)]
pub(crate) struct Committed {
    /// The lanes that jobs moved to, or that successors were added to.
    pub moved_to: Vec<Lane>,
    /// Why the run must halt. The outcomes of the attempts in flight can still be committed.
    pub refusal: Option<StoreError>,
}

#[derive(Debug)]
pub(crate) enum Change {
    /// With a result to keep, unless it is empty.
    Done(Bytes),
    /// The job waits, and stays claimed if it is `held`.
    Wait {
        due: Tick,
        saved: Vec<u8>,
        held: bool,
    },
    /// The job is due at once in the lane of this name, and stays claimed.
    Move {
        lane: String,
        saved: Vec<u8>,
    },
    Fail(Box<Failed>),
}

#[derive(Debug)]
pub(crate) struct Failed {
    pub kind: Kind,
    pub reason: Reason,
    pub attempts: u32,
    pub details: Details,
    /// The state that the job starts from if it is retried.
    pub saved: Vec<u8>,
    /// Whether it then starts in the lane where it failed, not the one it was loaded into.
    pub stays_in_lane: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct News {
    /// Changes when anyone else may have made jobs claimable.
    pub revision: i64,
    pub tally: Tally,
    /// Workers that hold a lease, this one included.
    pub workers: usize,
    /// Lanes whose memory has changed lately. A rate that this worker wrote itself is left out.
    pub lanes: Vec<Lane>,
}

/// The middles of `count` equal stretches of the jobs `first..=last`.
fn sample_points(
    first: JobNumber,
    last: JobNumber,
    count: usize,
) -> impl Iterator<Item = JobNumber> {
    let count = count as i64;
    (0..count).map(move |stretch| first + (last - first + 1) * (2 * stretch + 1) / (2 * count))
}

/// `filter` as SQL on a `failed` table, given the numbers of the jobs it names. Nothing in it is
/// the user's text.
fn failure_condition(filter: &Filter, jobs: &[JobNumber]) -> String {
    fn one_of<T>(column: &str, values: &[T], literal: impl Fn(&T) -> String) -> String {
        match values.iter().map(literal).collect::<Vec<_>>().join(", ") {
            list if list.is_empty() => list,
            list => format!(" AND {column} IN ({list})"),
        }
    }
    format!(
        "NOT set_aside{}{}{}",
        one_of("job", jobs, ToString::to_string),
        one_of("kind", &filter.kinds, |kind| format!("'{kind}'")),
        one_of("reason", &filter.reasons, |reason| format!("'{reason}'")),
    )
}

/// Narrows a [`failure_condition`] to the jobs that `filter` may retry.
fn retry_condition(filter: &Filter, matching: &str) -> String {
    match filter.names_unsafe() {
        true => matching.into(),
        false => format!("{matching} AND reason <> '{}'", Reason::Unsafe),
    }
}

/// The jobs that these have led to, directly or not. `links` gives each successor with its parent,
/// and no job before its parent.
fn descendants<E>(
    jobs: &[JobNumber],
    links: impl IntoIterator<Item = std::result::Result<(JobNumber, JobNumber), E>>,
) -> std::result::Result<HashSet<JobNumber>, E> {
    let (jobs, mut found) = (HashSet::<_>::from_iter(jobs), HashSet::new());
    for link in links {
        let (job, parent) = link?;
        if jobs.contains(&parent) || found.contains(&parent) {
            found.insert(job);
        }
    }
    Ok(found)
}
