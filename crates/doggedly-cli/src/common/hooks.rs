//! Running the user's shell commands: `--token-cmd` and `--on-halt`.
//!
//! Where it can be, each runs under a [supervisor](crate::run::hook), which ends its processes when
//! the pipe to its stdin is closed.

use std::io::{self, Write};
use std::process::{ExitStatus, Output, Stdio};

use doggedly_os::process::shell;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::quiet_if_closed;
use crate::run::hook::supervisor;

/// Runs a command on this text. Stdout is for data, so whatever it prints goes to stderr.
pub fn feed(line: &str, input: &[u8]) -> io::Result<ExitStatus> {
    let supervisor = supervisor(line);
    let is_supervised = supervisor.is_some();
    let mut command = supervisor.unwrap_or_else(|| shell(line));
    let mut child = command.stdin(Stdio::piped()).stdout(io::stderr()).spawn()?;
    let mut stdin = child.stdin.take().expect("it is piped");
    quiet_if_closed(stdin.write_all(input))?;
    if is_supervised {
        quiet_if_closed(stdin.write_all(&[0]))?;
    } else {
        drop(stdin);
    }
    child.wait()
}

/// Runs a command for its stdout. Dropping the future ends it.
pub async fn output(line: String) -> io::Result<Output> {
    let mut child = match supervisor(&line) {
        Some(it) => Command::from(it).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?,
        None => {
            let mut shell = Command::from(shell(&line));
            shell.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?
        }
    };
    let mut stdin = child.stdin.take();
    if let Some(stdin) = &mut stdin {
        quiet_if_closed(stdin.write_all(&[0]).await)?;
    }
    child.wait_with_output().await
}
