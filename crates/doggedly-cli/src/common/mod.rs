//! What the commands share: flags, exit statuses, signals and output.

pub mod config;
pub mod exit;
pub mod files;
pub mod hooks;
mod http;
pub mod metrics;
mod outputs;
mod policy;
pub mod progress;
pub mod shared;
mod signals;
pub mod state;
pub mod words;

pub use http::{AuthHostArgs, HeaderArgs, TlsArgs, rules};
pub use outputs::{LogArgs, SummaryArgs, quiet_if_closed};
pub use policy::{PolicyArgs, read_policy_file};
pub use signals::{Signals, request_stop};

/// The single-threaded runtime on which a command does its I/O.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
