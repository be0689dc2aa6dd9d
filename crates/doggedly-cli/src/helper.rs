//! Starting this program again, to do one job for the process that started it.

use std::env;
use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

use doggedly_os::process;

/// This process's own, from its name on.
static ARGUMENTS: OnceLock<Vec<OsString>> = OnceLock::new();

pub fn remember(arguments: &[OsString]) {
    ARGUMENTS.get_or_init(|| arguments.to_vec());
}

/// The program with this one argument. In the wheel, an interpreter and a script stand before it.
pub fn command(argument: &str) -> io::Result<Command> {
    let unknown = || io::Error::other("the program cannot tell how it was started");
    let (name, own) = ARGUMENTS.get().and_then(|it| it.split_first()).ok_or_else(unknown)?;
    let all = Vec::from_iter(env::args_os());
    let Some([_, before @ ..]) = all.strip_suffix(own) else { return Err(unknown()) };
    // On macOS and Windows, the file that runs is not the interpreter of the virtual environment.
    let mut command =
        if before.is_empty() { process::this_program(name)? } else { Command::new(name) };
    command.args(before).arg(argument);
    Ok(command)
}
