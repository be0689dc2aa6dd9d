//! What can go wrong with stored jobs.

use std::{fmt, io};

use doggedly_core::Kind;

use crate::scheduler;

/// Why a queue could not be opened, read or written.
///
/// No message holds a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its fields")]
pub enum StoreError {
    /// Another process is working on the same file.
    #[error(
        "{place} is in use by another run; wait for it to end, or use a postgres:// URL to run several workers"
    )]
    InUse { place: String },
    /// The file or schema belongs to something else.
    #[error("{place} does not hold doggedly's state, and was left untouched; name another place")]
    Foreign { place: String },
    /// The state was written by a later version.
    #[error(
        "{place} was written by a newer doggedly (format {found}, this one reads {supported}); upgrade doggedly"
    )]
    Newer { place: String, found: i64, supported: i64 },
    /// There is no state to inspect.
    #[error("there is no state at {place}; check its name")]
    Missing { place: String },
    /// No batch has that name, or there are several and none was named.
    #[error("{place} {}", no_batch(.name.as_deref(), .names))]
    #[doc(hidden)]
    NoBatch { place: String, name: Option<String>, names: Vec<String> },
    /// A batch was opened as a queue, or the reverse.
    #[error("{name:?} in {place} is a {found}; choose another name")]
    WrongSort { place: String, name: String, found: &'static str },
    /// Two rows of one input have the same id.
    #[error("line {line}: the id {id:?} is already used on line {first}; give each job its own id")]
    #[doc(hidden)]
    Duplicate { id: String, first: u64, line: u64 },
    /// A known id came back with another request.
    #[error(
        "line {line}: the id {id:?} belonged to another request in an earlier run; give this one a new id, add --on-change keep or redo, or start again with --fresh"
    )]
    #[doc(hidden)]
    Conflict { id: String, line: u64 },
    /// Other workers are running a different input under the same name.
    #[error(
        "other workers are running {name:?} in {place}; give every worker the same input, without --fresh, or stop them first"
    )]
    #[doc(hidden)]
    Running { place: String, name: String },
    /// Other workers took over this one's jobs, so its write was refused. The worker loop meets
    /// this by starting afresh.
    #[error("this worker's lease ran out, and its jobs were given to others")]
    #[doc(hidden)]
    LeaseLost,
    /// A filter named a job that is not in the failure queue.
    #[error("no job with the id {id:?} is in the dead-letter queue; list it to see the ids")]
    NotFailed { id: String },
    /// A queue's worker saw no point in going on. The remaining jobs are pending.
    #[error("halted: {halt}, the last as {}; the remaining jobs are pending", .halt.kind())]
    Halted { halt: Halt },
    /// A job cannot be stored as given.
    #[error("{0}")]
    BadJob(String),
    /// The disk or the database refused.
    #[error("{place}: {cause}")]
    Storage { place: String, cause: String },
    /// These jobs' stored results are not as they were written. Any others were visited.
    #[error(
        "{} is damaged{}; run the batch again, which restores what its results file still has",
        .file.display(), where_damaged(.ids)
    )]
    #[doc(hidden)]
    Damaged { file: std::path::PathBuf, ids: Vec<String> },
    /// The caller's own output failed.
    #[error(transparent)]
    Output(#[from] io::Error),
}

/// Why a worker halted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Halt(pub(crate) scheduler::Halt);

impl Halt {
    /// The rule that was met, by its name in a batch's summary, such as `failing_jobs`.
    pub fn cause(&self) -> &'static str {
        self.0.name()
    }

    /// The kind of the last failure.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The HTTP status of the last failure, if it had one.
    pub fn status(&self) -> Option<u16> {
        self.0.status
    }
}

impl fmt::Display for Halt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn where_damaged(ids: &[String]) -> String {
    match ids {
        [] => String::new(),
        [id] => format!(", so the result of the job {id:?} is left out"),
        [id, ..] => format!(", so {} results are left out, such as that of {id:?}", ids.len()),
    }
}

fn no_batch(wanted: Option<&str>, names: &[String]) -> String {
    let names = names.join(", ");
    match wanted {
        _ if names.is_empty() => {
            "holds no jobs yet; run a batch first, or wait until it has loaded its input".into()
        }
        Some(wanted) => format!("has nothing named {wanted:?}; it holds {names}"),
        None => format!("holds several batches; choose one with --name: {names}"),
    }
}

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;
