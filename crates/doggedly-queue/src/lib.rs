//! Durable jobs for doggedly: the scheduler, and the SQLite and PostgreSQL stores.

mod batch;
mod counts;
mod error;
mod job;
mod load;
mod location;
mod queue;
pub mod scheduler;
pub mod simulator;
mod store;
mod worker;

pub use batch::Batch;
pub use counts::Counts;
pub use error::StoreError;
pub use job::{Details, FailedJob, Filter, Job, Retried};
pub use load::{Load, Loaded, Loader, NewJob};
pub use location::Location;
pub use queue::*;
pub use store::{Forking, Order};
pub use worker::*;
