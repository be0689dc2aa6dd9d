//! Stands in for `run` and `each`, which rest on Unix's process groups and signals.

use std::ffi::OsString;

pub const OWN_ERROR: u8 = 125;

const WHY: &str = "`run` and `each` are not available on Windows; use them under WSL, or call the command from doggedly.retry or doggedly.map in Python";

#[derive(Debug, clap::Args)]
#[command(after_help = WHY)]
pub struct Args {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _all: Vec<OsString>,
}

pub fn run(_: Args) -> anyhow::Result<u8> {
    anyhow::bail!(WHY)
}

/// Hooks run without a supervisor.
pub mod hook {
    pub fn supervisor(_: &str) -> Option<std::process::Command> {
        None
    }

    pub fn serve(_: &[std::ffi::OsString]) -> Option<u8> {
        None
    }
}
