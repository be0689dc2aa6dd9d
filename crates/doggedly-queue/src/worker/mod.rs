//! The worker loop.

mod handler;

pub use handler::{Attempt, Ended, Fate, Handler, Outcome};
