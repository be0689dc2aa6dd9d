//! `--log`, `--summary` and `--on-halt`.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::Context;
use doggedly_http::client::Log;
use serde::Serialize;

use super::hooks;
use super::progress::say;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct LogArgs {
    /// Add one JSON line per attempt to this file, for `doggedly report`; - for stdout
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
}

impl LogArgs {
    /// The log, if one was asked for.
    pub fn open(&self) -> io::Result<Option<Log>> {
        let path = self
            .log
            .as_deref()
            .map(|path| if path == "-" { Path::new("/dev/stdout") } else { path });
        path.map(Log::open).transpose()
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct SummaryArgs {
    /// Write the closing summary to this file as JSON; - for stdout
    #[arg(long, value_name = "FILE")]
    pub summary: Option<PathBuf>,

    /// Run this shell command as soon as something halts, with the JSON summary on its stdin
    #[arg(long, value_name = "COMMAND")]
    on_halt: Option<String>,
}

impl SummaryArgs {
    /// Fails now, before anything is sent, if the summary could not be written at the end.
    pub fn check(&self) -> anyhow::Result<()> {
        let Some(path) = self.summary.as_deref().filter(|&path| path != "-") else {
            return Ok(());
        };
        match OpenOptions::new().write(true).create_new(true).open(path) {
            Ok(_) => fs::remove_file(path),
            // Opening a pipe only to close it would end its reader.
            Err(_) if path.exists() && !path.is_file() && !path.is_dir() => Ok(()),
            Err(_) => OpenOptions::new().append(true).create(true).open(path).map(drop),
        }
        .with_context(|| cannot_write(path))
    }

    /// Writes the summary and, after a halt, runs the hook. Says whether the summary was written.
    pub fn deliver(&self, summary: &impl Serialize, halted: bool) -> bool {
        let json = json_line(summary);
        let mut written = true;
        if let Some(path) = &self.summary {
            let outcome =
                if path == "-" { io::stdout().write_all(&json) } else { fs::write(path, &json) };
            if let Err(error) = outcome {
                say(&format!("{}: {error}", cannot_write(path)));
                written = false;
            }
        }
        if let Some(command) = self.on_halt.as_deref().filter(|_| halted) {
            run_hook(command, &json);
        }
        written
    }

    /// Runs the hook, if there is one, beside the work.
    pub fn start_hook(&self, summary: &impl Serialize) -> Option<JoinHandle<()>> {
        let (command, json) = (self.on_halt.clone()?, json_line(summary));
        Some(thread::spawn(move || run_hook(&command, &json)))
    }
}

fn json_line(summary: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_vec(summary).expect("a summary is always JSON");
    json.push(b'\n');
    json
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the summary to {}", path.display())
}

fn run_hook(command: &str, summary: &[u8]) {
    let why = match hooks::feed(command, summary) {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    say(&format!("the --on-halt command failed: {why}"));
}

/// A reader that has seen enough, as `head` does, is no error.
pub fn quiet_if_closed(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )
}
