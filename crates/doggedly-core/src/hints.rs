//! What a response means: its kind, the wait that it asks for, and the limits that it announces.
//!
//! What is known of each service is data, in `table`. The other files only read it.

#[cfg(feature = "http")]
mod body;
#[cfg(feature = "http")]
mod envelope;
#[cfg(feature = "http")]
mod events;
mod gateway;
#[cfg(feature = "http")]
mod headers;
mod identity;
#[cfg(feature = "http")]
mod read;
#[cfg(feature = "http")]
mod table;
#[cfg(feature = "http")]
mod values;

use std::num::NonZeroU32;
use std::time::{Duration, SystemTime};

pub use gateway::{Applied, GatewayReport, GatewayStop};
#[cfg(feature = "http")]
pub(crate) use table::Envelope;

pub(crate) use identity::Identity;

use crate::Kind;

/// The statuses that are worth another attempt, unless the policy lists others. 520 to 524 are
/// Cloudflare's for an origin in trouble ("Cloudflare 5xx errors"); 529 is Anthropic's.
pub(crate) const TRANSIENT: [u16; 13] =
    [408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529];

/// What a response says about retrying. The default says nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// The least time to wait, counted from the response's arrival. It is the first that is given
    /// of a header's wait, the body's, and the reset of a limit that is used up.
    pub retry_after: Option<Duration>,
    /// The wait in `Retry-After` or a vendor's header like it. Some limiters put one on every
    /// response, so it becomes `retry_after` only for a failure or a redirect.
    pub header_wait: Option<Duration>,
    /// The server's own word on whether another attempt can help.
    pub should_retry: Option<bool>,
    /// The announced limit on requests that will be reached first.
    pub allowance: Option<Allowance>,
    /// The announced limit on tokens, or another cost that varies, of which least is left.
    pub tokens: Option<Allowance>,
    /// The bucket that those limits belong to, if the upstream has several.
    pub bucket: Option<Bucket>,
    /// The kind that a rule gives the response. With one, even a 200 is a failure.
    pub kind: Option<Kind>,
    /// The response holds part of a result beside its error, so some of the work was done.
    pub partial: bool,
    /// What `doggedly serve` said, if the response is one on which it gave up.
    pub gateway: Option<GatewayReport>,
    /// When a 403 or 429 was sent. It is kept only until the body is read, which may name a moment.
    pub sent_at: Option<SystemTime>,
}

/// An announced limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowance {
    /// What is left.
    pub remaining: u64,
    /// The time from the response's arrival until it is full again. It may be late, never early.
    pub reset: Duration,
    /// What it holds when full, if that was announced.
    pub limit: Option<NonZeroU32>,
    /// It fills evenly until the reset. Otherwise nothing is added before then.
    pub refills: bool,
    /// The reset was a moment in whole seconds, and so may be late by several.
    pub is_rounded: bool,
}

/// One of an upstream's separate limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    /// A hash of its name.
    pub name: u16,
    /// Each [resource](crate::guards::Usage::resource) has an allowance of its own under that name.
    pub per_resource: bool,
}

impl Hints {
    /// Makes the response a failure of this kind, whatever its status, as a rule does.
    #[must_use]
    pub fn with_kind(self, kind: Kind) -> Hints {
        let spent = self.reset_if_spent().filter(|_| kind == Kind::Throttled);
        let retry_after = self.retry_after.or(self.header_wait).or(spent);
        Hints { kind: Some(kind), retry_after, ..self }
    }

    fn reset_if_spent(&self) -> Option<Duration> {
        let limits = self.allowance.iter().chain(&self.tokens);
        limits.filter(|limit| limit.remaining == 0).map(|limit| limit.reset).max()
    }
}
