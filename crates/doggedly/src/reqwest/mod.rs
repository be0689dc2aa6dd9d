//! Retries for reqwest: what its errors mean, and a middleware.

mod errors;

pub use errors::failure;
pub(crate) use errors::recognise;

pub use crate::http::{Idempotent, hints, status_failure};
