//! The ways in which a try falls short.

use std::io;

use doggedly_core::{Failure, Kind, Sent};

use crate::client::direct::{self, AnyError};
use crate::client::root_cause;

/// Why a try brought no result.
pub(super) enum Setback {
    Transport(AnyError),
    TimedOut,
    /// An answer came, and it will not do.
    Refused(Box<Refusal>),
    /// The body could not be saved.
    Disk(io::Error),
}

/// A failed try, before anything in it is redacted.
pub(super) struct Refusal {
    pub failure: Failure,
    pub why: String,
    pub body: Vec<u8>,
}

impl Setback {
    /// An answer of this kind, and what is wrong with it.
    pub fn answer(kind: Kind, why: impl ToString, body: Vec<u8>) -> Self {
        let failure = Failure::of(kind).with_sent(Sent::Yes);
        Self::Refused(Box::new(Refusal { failure, why: why.to_string(), body }))
    }

    /// The failure of the try, or else the error that ends the run.
    pub fn into_refusal(self) -> io::Result<Refusal> {
        let (failure, why) = match self {
            Self::Refused(refusal) => return Ok(*refusal),
            Self::Disk(error) => return Err(error),
            Self::TimedOut => {
                (Failure::of(Kind::ReadTimeout), "no whole answer came in time".into())
            }
            Self::Transport(error) => (direct::failure(&error), root_cause(&*error)),
        };
        Ok(Refusal { failure, why, body: Vec::new() })
    }
}
