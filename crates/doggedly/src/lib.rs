//! Retries that finish the job and never make the outage worse.

mod classify;
pub mod clock;
mod error;
#[cfg(feature = "http")]
pub mod http;
pub mod idempotency;
mod origins;
#[cfg(feature = "reqwest")]
pub mod reqwest;

pub use classify::{AnyError, classify};
pub use doggedly_core as engine;
pub use doggedly_core::{
    Allowance, Attempts, Cause, DatabaseCode, Failure, Hints, Jitter, Kind, PolicyError, Rate,
    Reason, Redactor, Sent, Work,
};
pub use error::{Again, Error, GaveUp};
pub use origins::Origins;
