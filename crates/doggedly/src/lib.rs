//! Retries that finish the job and never make the outage worse.

mod classify;
pub mod clock;
mod driver;
mod error;
mod hedge;
#[cfg(feature = "http")]
pub mod http;
pub mod idempotency;
mod origins;
mod policy;
#[cfg(feature = "reqwest")]
pub mod reqwest;
mod retry;
#[cfg(feature = "redis")]
pub mod shared;
pub mod testing;
mod upstream;

pub use classify::{AnyError, classify};
pub use doggedly_core as engine;
pub use doggedly_core::guards::{BreakerSettings, Circuit};
pub use doggedly_core::{
    Allowance, Attempts, Cause, DatabaseCode, Failure, Hints, Jitter, Kind, PolicyError, Rate,
    Reason, Redactor, Sent, Work,
};
pub use driver::scope::remaining;
pub use error::{Again, Error, GaveUp};
pub use hedge::Hedge;
pub use origins::Origins;
pub use policy::{Policy, Schedule};
#[cfg(feature = "tokio")]
pub use retry::RetryFuture;
pub use retry::{Event, Outcome, Retry, Rules, Tries};
pub use upstream::{Upstream, UpstreamBuilder, UpstreamError};
