//! The doggedly retry engine: policies, guards and records, without I/O.
//!
//! **This crate is internal to doggedly**, and any release may change it. Use the `doggedly` crate.
//!
//! The engine reads no clock, never sleeps and draws no randomness of its own. A *driver* tells
//! it what happened and when, and is answered with *go*, *wait until* or *stop, because*:
//!
//! ```
//! use doggedly_core::{Call, Failure, Next, Policy, Reason, Rng, Step, Tick, Upstream};
//!
//! let (policy, mut rng, mut now) = (Policy::default(), Rng::with_seed(7), Tick::ZERO);
//! let mut call = Call::new(&policy, None::<&Upstream>);
//! let reason = loop {
//!     match call.begin(|| now) {
//!         Step::Go => match call.failed(now, &Failure::status(503), &mut rng).next {
//!             Next::Retry { wait } => now = now + wait,
//!             Next::Stop(reason) => break reason,
//!         },
//!         Step::WaitUntil(then) => now = then,
//!         Step::WaitForSlot(_) => unreachable!("only an upstream caps concurrency"),
//!         Step::Stop(reason) => break reason,
//!     }
//! };
//! assert_eq!((reason, call.attempts()), (Reason::Attempts, 4));
//! ```

#![cfg_attr(docsrs, feature(doc_cfg))]

mod call;
mod classify;
pub mod credentials;
mod database;
#[cfg(feature = "http")]
mod exchange;
mod failure;
pub mod grpc;
pub mod guards;
mod hints;
mod kind;
mod parse_error;
mod policy;
mod progress;
mod rate;
mod record;
mod redact;
mod resend;
mod scope;
pub mod shared;
mod sync;
mod time;
mod upstream;

pub use call::{Call, SlotFreed, Start, Step};
pub use database::{DatabaseCode, Dialect, InFlight, Statement, StatementEnd, Transaction};
#[cfg(feature = "http")]
pub use exchange::{Exchange, Redirects, Request, origin};
pub use failure::{Cause, Failure, Sent};
pub use fastrand::Rng;
pub use hints::{Allowance, Applied, Bucket, GatewayReport, GatewayStop, Hints};
pub use kind::{Kind, Reason};
pub use parse_error::ParseError;
pub use policy::{Attempts, Jitter, Policy, PolicyError, Schedule, Settings};
pub use progress::{Left, Next, Progress, Verdict};
pub use rate::{Rate, parse_share};
pub use record::{Chain, FinalState, Record, RecordVersion};
pub use redact::Redactor;
pub use resend::Work;
#[cfg(feature = "http")]
pub use scope::CommonLimits;
pub use scope::{HandOff, Scope, Stopped, Unsafe, Write};
pub use time::{Tick, duration_from_secs, format_duration, parse_duration};
pub use upstream::{Upstream, UpstreamSettings};
