//! One write, as every scope around it knows it.

#![cfg_attr(not(feature = "http"), allow(dead_code, reason = "only requests have keys"))]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::Tick;

/// Why work must not be repeated. Its text names the write and the way out, and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "http", derive(serde::Serialize, serde::Deserialize))]
pub struct Unsafe {
    pub(super) write: Box<str>,
    pub(super) cause: UnsafeCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "http", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "http", serde(rename_all = "snake_case"))]
pub(super) enum UnsafeCause {
    Applied,
    Changed,
    Detached,
    KeyExpired,
    LeftRunning,
    Outlived,
    NotRolledBack,
    PartOfTransaction,
    Queued,
    Spent,
}

impl Unsafe {
    /// For work of this name, such as `COMMIT`, that may have taken effect.
    pub fn applied(write: &str) -> Self {
        Self { write: write.into(), cause: UnsafeCause::Applied }
    }

    /// For a database's statement that starts with this word.
    pub(crate) fn statement(verb: &str) -> Self {
        Self { write: format!("a database's {verb}").into(), cause: UnsafeCause::NotRolledBack }
    }

    pub(crate) fn part_of_transaction() -> Self {
        Self { write: Box::default(), cause: UnsafeCause::PartOfTransaction }
    }
}

impl fmt::Display for Unsafe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = match self.cause {
            UnsafeCause::Applied => {
                ". Retry the steps apart; or, for an HTTP server that takes keys, set \
                 idempotency_header and send the request through doggedly's client or with a key \
                 of your own; or mark the work idempotent if it is safe to repeat"
            }
            UnsafeCause::Changed => {
                ", and this attempt would send another URL, body or key in its place. Make those \
                 once, outside the code that is retried; a multipart body's boundary too"
            }
            UnsafeCause::KeyExpired => {
                ", and its key is older than idempotency_ttl. Raise that if the server keeps keys \
                 for longer"
            }
            UnsafeCause::NotRolledBack => {
                ": it was committed, or not rolled back. Make it part of one transaction that \
                 commits last and rolls back on an error, or mark the work idempotent if it is \
                 safe to repeat"
            }
            UnsafeCause::PartOfTransaction => {
                return f.write_str(
                    "writes from before this attempt were undone or dropped with it, and a retry \
                     would not make them again. Retry the whole transaction",
                );
            }
            UnsafeCause::Detached => {
                return f.write_str(
                    "this object's session was closed with a failed attempt, so a change to it \
                     would not be written. Load it, or add it to the session, inside the retried code",
                );
            }
            UnsafeCause::Queued => {
                return write!(
                    f,
                    "{} still holds what a failed attempt put there, which would be written twice. \
                     Make it inside the retried code, or empty it on an error",
                    self.write
                );
            }
            UnsafeCause::Spent => {
                return write!(
                    f,
                    "{} come from a file or iterator that a failed attempt has already read. Pass \
                     a list, or open or rewind it inside the retried code",
                    self.write
                );
            }
            UnsafeCause::Outlived => {
                ": a failed attempt left a thread or task running, and only one attempt may write \
                 there. Wait for that work before the attempt ends"
            }
            UnsafeCause::LeftRunning => {
                ". Wait for it to end, or mark the work idempotent if it is safe to repeat"
            }
        };
        write!(f, "{} may have taken effect{advice}", self.write)
    }
}

/// Why a write must not be sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stopped {
    /// It could repeat an earlier attempt's write without that one's key.
    Unsafe(Unsafe),
    /// The hedge's other copy has written or ended first.
    Hedged,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsafe(danger) => danger.fmt(f),
            Self::Hedged => f.write_str("the hedge's other copy has written or ended first"),
        }
    }
}

impl std::error::Error for Stopped {}

#[derive(Debug)]
#[cfg_attr(feature = "http", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Entry {
    pub danger: Unsafe,
    /// The key that was made for it, unless the caller gave one or it has none.
    pub key: Option<Box<str>>,
    pub key_expires: Tick,
    /// How often it was sent without being shown to be harmless.
    sends: AtomicU32,
    /// It may yet be sent, or shown to be harmless.
    #[cfg_attr(feature = "http", serde(skip))]
    is_open: AtomicBool,
}

impl Entry {
    pub fn new(danger: Unsafe, key: Option<Box<str>>, key_expires: Tick) -> Arc<Self> {
        Arc::new(Self { danger, key, key_expires, sends: 0.into(), is_open: true.into() })
    }

    pub fn may_be_applied(&self) -> bool {
        self.sends.load(SeqCst) > 0
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }
}

/// A write that the scopes around it know of. A send counts as applied until it is reported to be
/// harmless, so one that is cancelled or forgotten is never repeated.
#[derive(Debug)]
pub struct Write {
    pub(super) entry: Arc<Entry>,
    is_counted: bool,
}

impl Write {
    pub(super) fn new(entry: Arc<Entry>) -> Self {
        Self { entry, is_counted: false }
    }

    /// Reports that it is about to be sent, for the first time or once more.
    pub fn sending(&mut self) {
        self.is_counted = false;
        self.ended(true);
    }

    /// Reports whether its last send may have taken effect. A later report replaces this one.
    pub fn ended(&mut self, may_be_applied: bool) {
        match (std::mem::replace(&mut self.is_counted, may_be_applied), may_be_applied) {
            (false, true) => _ = self.entry.sends.fetch_add(1, SeqCst),
            (true, false) => _ = self.entry.sends.fetch_sub(1, SeqCst),
            _ => {}
        }
    }

    pub(crate) fn key(&self) -> Option<&str> {
        self.entry.key.as_deref()
    }
}

impl Drop for Write {
    fn drop(&mut self) {
        self.entry.is_open.store(false, SeqCst);
    }
}
