//! A hook's supervisor: a process that ends all of the hook's once nobody waits for it.
//!
//! Its stdin brings the hook's input and a NUL, and then stays open for as long as the hook is
//! wanted. That covers a timeout and every way for the program to end, `kill -9` too.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::process::Command;
use std::thread;
use std::time::Duration;

use super::processes::Supervisor;
use crate::helper;

const ARGUMENT: &str = "--supervise-hook";
const LOOK_EVERY: Duration = Duration::from_millis(50);
const KILL_AFTER: Duration = Duration::from_secs(1);

/// The supervisor for this command line, if one can be started.
pub fn supervisor(line: &str) -> Option<Command> {
    let mut command = helper::command(ARGUMENT).ok()?;
    command.arg(line);
    Some(command)
}

/// Serves as a supervisor if this process is one, and gives the hook's exit status.
pub fn serve(arguments: &[OsString]) -> Option<u8> {
    let [_, argument, line] = arguments else { return None };
    let line = line.to_str().filter(|_| argument == ARGUMENT)?;
    Some(supervise(line).unwrap_or_else(|error| {
        crate::complain(&anyhow::Error::new(error).context("cannot run sh"));
        super::OWN_ERROR
    }))
}

fn supervise(line: &str) -> io::Result<u8> {
    let mut input = Vec::new();
    io::stdin().lock().read_until(0, &mut input)?;
    if input.pop() != Some(0) {
        return Ok(super::TIMED_OUT);
    }
    let (mut shell, (reader, mut writer)) = (doggedly_os::process::shell(line), io::pipe()?);
    shell.stdin(reader);
    let mut supervisor = Supervisor::within_our_group(KILL_AFTER)?;
    let mut processes = supervisor.start(shell)?;
    // A hook need not read its input.
    thread::spawn(move || writer.write_all(&input));
    let wanted = thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    let left = || if wanted.is_finished() { Duration::ZERO } else { LOOK_EVERY };
    let ending = supervisor.wait_while(&mut processes, left);
    // What a hook leaves running when it ends by itself, such as a browser or an agent, is meant to.
    if supervisor.stopped_by.is_some() {
        supervisor.clear(&mut processes);
    }
    Ok(ending.status())
}
