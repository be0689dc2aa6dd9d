//! Progress on stderr: a bar on a terminal, and an occasional plain line elsewhere.

use std::cell::Cell;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const PLAIN_LINE_EVERY: Duration = Duration::from_secs(10);

/// Shows how far a command has got. The bar goes when this is dropped.
///
/// Colours follow `NO_COLOR` and `CLICOLOR`.
pub struct Progress {
    bar: ProgressBar,
    last_plain_line: Cell<Option<Instant>>,
}

impl Progress {
    /// With `quiet`, only notes are shown.
    pub fn new(quiet: bool) -> Self {
        let style = ProgressStyle::with_template("{bar:20.green/dim} {percent:>3}% {msg}");
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        Self {
            bar: bar
                .with_style(style.expect("the template is valid"))
                .with_finish(ProgressFinish::AndClear),
            last_plain_line: Cell::new((!quiet).then(Instant::now)),
        }
    }

    /// Says that `position` of `length` is behind us. `text` may have several lines.
    pub fn show(&self, position: u64, length: u64, text: String) {
        if !self.bar.is_hidden() {
            self.bar.update(|state| {
                state.set_len(length);
                state.set_pos(position);
            });
            self.bar.set_message(text);
        } else if self.last_plain_line.get().is_some_and(|at| at.elapsed() >= PLAIN_LINE_EVERY) {
            self.last_plain_line.set(Some(Instant::now()));
            say(&text.replace('\n', "; "));
        }
    }

    /// Prints a message above the bar.
    pub fn note(&self, message: &str) {
        self.bar.suspend(|| say(message));
    }
}

/// Prints a message on stderr. Unlike `eprintln!`, it does not end the work if nobody is listening.
pub fn say(message: &str) {
    let _ = io::stderr().write_all(format!("doggedly: {message}\n").as_bytes());
}
