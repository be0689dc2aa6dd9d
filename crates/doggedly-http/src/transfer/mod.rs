//! Downloads and uploads that resume across tries and restarts.
//!
//! Dropping a transfer's future stops it, and keeps whatever progress is still valid.

mod download;
mod driver;
mod flusher;
mod headway;
mod partial;
mod range;
mod remembered;
mod source;
mod state;
mod upload;

use std::io;
use std::path::Path;
use std::time::Duration;

use doggedly_core::{Kind, Policy, Reason, Redactor};
use http::HeaderMap;
use url::Url;

use crate::advice;
use crate::client::{ClientError, Log, Tls};

pub use download::download;
pub use upload::{Upload, upload};

/// What downloads and uploads have in common.
pub struct Transfer<'a> {
    /// The file to fetch, or the tus endpoint to send to.
    pub url: Url,
    /// Headers for every request that stays at that URL's origin.
    pub headers: HeaderMap,
    /// Values that must not be shown or stored.
    pub secrets: Vec<String>,
    /// When to try again.
    pub policy: Policy,
    /// Whom to trust.
    pub tls: Tls,
    /// Where each try goes on record.
    pub log: Option<Log>,
    /// Is told how it is going.
    pub observer: &'a dyn Fn(Event),
}

impl Transfer<'_> {
    fn redactor(&self) -> Redactor {
        Redactor::new()
            .with_secrets(&self.secrets)
            .with_url(self.url.as_str())
            .with_headers(&self.headers)
    }
}

/// News of a transfer. No text in it holds a secret.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// The server and we agree on where to go on from.
    Resumed {
        /// Bytes that need not move again.
        offset: u64,
    },
    /// Earlier progress had to be given up.
    Restarted {
        /// Why it could not be kept.
        why: &'a str,
    },
    /// Bytes moved.
    Moved {
        /// How far into the file the transfer is.
        position: u64,
        /// The file's size, if known.
        length: Option<u64>,
    },
    /// A try failed, and another follows.
    Retrying {
        /// What went wrong.
        cause: &'a str,
        /// The kind of the failure.
        kind: Kind,
        /// The time until the next try.
        wait: Duration,
    },
}

/// A finished transfer.
#[derive(Debug)]
pub struct Finished {
    /// The size of the file.
    pub length: u64,
    /// Tries made, counted or not; none if the right file was already there.
    pub tries: u32,
}

/// Why a transfer did not finish. No message holds a secret.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    /// It cannot start as asked. Nothing was sent.
    #[error("{0}")]
    Refused(String),
    /// The policy gave up.
    #[error("{cause}")]
    GaveUp {
        /// What went wrong on the last try.
        cause: String,
        /// The kind of that failure.
        kind: Kind,
        /// Why there was no further try.
        reason: Reason,
        /// Tries made, counted or not.
        tries: u32,
        /// Bytes that the next run need not move again.
        kept: u64,
    },
    /// A local file could not be read or written along the way. Progress is kept.
    #[error("{0}")]
    Disk(String),
}

impl TransferError {
    fn cannot(action: &str, path: &Path, error: &io::Error) -> String {
        format!("cannot {action} {}: {error}", path.display())
    }

    fn unusable(action: &str, path: &Path, error: &io::Error) -> Self {
        Self::Refused(Self::cannot(action, path, error) + advice::for_file(error))
    }
}

impl From<ClientError> for TransferError {
    fn from(error: ClientError) -> Self {
        Self::Refused(error.to_string())
    }
}
