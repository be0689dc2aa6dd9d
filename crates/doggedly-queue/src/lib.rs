//! A durable job queue with doggedly's retries, in a SQLite file or in PostgreSQL.
//!
//! Put payloads into a [`Queue`], and give its [`Worker`] your function. Each attempt is written
//! down before it starts, so a job is done, pending or in the failure queue, whatever is killed.
//!
//! ```
//! use doggedly_queue::{Entry, Queue};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("jobs.db");
//! let queue = Queue::<u32>::open(path)?;
//! queue.put(Entry::new(7).id("seven"))?;
//!
//! let worker = queue.worker().policy(doggedly::Policy::new().attempts(5)).concurrency(8);
//! worker.run_blocking(|task| Ok::<_, std::io::Error>(task.payload * 6))?;
//! assert_eq!(queue.results::<u32>(&[])?, [("seven".into(), 42)]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A `postgres://` URL needs the feature `postgres`, which is off by default.
//!
//! What this documentation does not show is internal, and any release may change it.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    not(feature = "__internals"),
    allow(dead_code, unused_imports, reason = "batches share the stores and the worker")
)]

mod batch;
#[cfg(any(feature = "postgres", feature = "__internals"))]
#[doc(hidden)]
pub mod certificates;
mod cost;
mod counts;
mod error;
mod job;
mod load;
mod location;
mod overview;
mod queue;
#[cfg(feature = "__internals")]
#[doc(hidden)]
pub mod scheduler;
#[cfg(not(feature = "__internals"))]
mod scheduler;
#[cfg(feature = "__internals")]
#[doc(hidden)]
pub mod simulator;
mod store;
mod worker;

pub use cost::Cost;
pub use counts::Counts;
pub use error::{Halt, StoreError};
pub use job::{FailedJob, Filter, Retried};
pub use location::Location;
pub use queue::{Entry, Queue, Task, Worker};
#[cfg(feature = "postgres")]
pub use store::PostgresLimits;
pub use worker::{Control, Status};

/// For the program and the Python package.
#[cfg(feature = "__internals")]
#[doc(hidden)]
pub use self::{
    batch::Batch,
    job::{Details, Job, JobKey, Replaced, Settled, Successor},
    load::{Load, Loaded, Loader, NewJob, OnChange, Review, Turn, Turnover},
    overview::{Overview, PauseCause, Run, UpstreamState, upstream_name},
    queue::{Admitted, Isolation, handler_failed, handler_scope, handler_work},
    store::{Damage, Forking, Order},
    worker::{
        Attempt, Ended, Fate, Handler, Options, Outcome, Report, SharedLimits, Sink, WorkingLane,
    },
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/queues.md")]
mod manual {}
