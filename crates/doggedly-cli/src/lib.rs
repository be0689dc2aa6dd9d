//! The `doggedly` program: arguments, progress and messages.
//!
//! **This library is internal to doggedly**, and any release may change it.

#![cfg_attr(not(unix), allow(dead_code, unused_imports, reason = "only `run` and `each` use them"))]

mod batch;
mod common;
mod demo;
#[cfg(unix)]
mod each;
mod evaluator;
mod export;
mod failed;
mod figures;
mod get;
mod helper;
mod limits;
mod manual;
mod proxies;
mod put;
mod redo;
mod report;
#[cfg(unix)]
mod run;
mod serve;
mod simulate;
mod status;
mod transfer;
#[cfg(not(unix))]
mod unsupported;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use common::{exit, quiet_if_closed};
#[cfg(not(unix))]
use {unsupported as each, unsupported as run};

const EXAMPLES: &str = "\
Examples:
  doggedly demo                      watch a batch get through a misbehaving server
  doggedly batch urls.txt            fetch every URL once; run it again to resume
  doggedly run -- git fetch          retry a command
  doggedly each files.txt -- gzip    run a command for each line; run it again to resume
  doggedly get URL                   download, resuming where it broke off

Exit status: 0 all done; 1 something failed for good; 2 bad usage or input, nothing sent;
3 halted with work pending; 129, 130 or 143 after a signal. `run` exits as its command did.";

const COMPLETION_EXAMPLES: &str = "\
Examples:
  doggedly completions bash > ~/.local/share/bash-completion/completions/doggedly
  doggedly completions fish > ~/.config/fish/completions/doggedly.fish";

/// Retries that finish the job and never make the outage worse
#[derive(Debug, Parser)]
#[command(name = "doggedly", bin_name = "doggedly", version, after_help = EXAMPLES)]
struct Program {
    #[command(subcommand)]
    command: Command,
}

// Only the chosen command's flags are built, since `run` must start quickly. The list of commands
// therefore needs their first lines here.
#[derive(Debug, Subcommand)]
#[command(defer = true)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum Command {
    /// Send a file of requests, and store one response for each
    Batch(batch::Args),
    /// Show how a batch or a queue is getting on, also while it runs
    Status(status::Args),
    /// List, retry or drop the jobs that failed for good: the dead-letter queue
    Failed(failed::Args),
    /// Make done jobs pending, so that the next run replaces their results
    Redo(redo::Args),
    /// Print a batch's results in the order of its input
    Export(export::Args),
    /// Run a command until it succeeds
    Run(run::Args),
    /// Run a command for each line of a file, and resume where it left off
    Each(each::Args),
    /// Download a file, resuming across failures and restarts
    Get(get::Args),
    /// Upload a file to S3, a presigned URL or a tus server, resuming where it can
    Put(put::Args),
    /// Give any HTTP client retries and the guards, by changing its base URL
    Serve(serve::Args),
    /// Buy proxies from a provider's extraction API
    Proxies(proxies::Args),
    /// Compare policies with a naive loop, on the real engine in virtual time
    Simulate(simulate::Args),
    /// Sum up a log: what was recovered, what failed and why, and how long attempts took
    Report(report::Args),
    /// Watch a real batch get through a bad day, all on this machine
    Demo(demo::Args),
    /// Print a script that teaches your shell these commands and flags
    #[command(after_help = COMPLETION_EXAMPLES)]
    Completions {
        /// The shell to write it for
        shell: Shell,
    },
    /// Write a man page for each command
    Man(manual::Args),
}

/// Runs the program with these arguments, and returns its exit status. The first is its name, or
/// under an interpreter the path of that.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments: Vec<_> = arguments.into_iter().collect();
    helper::remember(&arguments);
    if let Some(status) = run::hook::serve(&arguments) {
        return status;
    }
    if evaluator::serve_or_offer(&arguments) {
        return exit::DONE;
    }
    // Under `run`, 2 would be mistaken for the command's own status.
    let own_error =
        if arguments.get(1).is_some_and(|name| name == "run") { run::OWN_ERROR } else { 2 };
    let command = match Program::try_parse_from(&arguments) {
        Ok(program) => program.command,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { own_error } else { exit::DONE };
        }
    };
    let outcome = match command {
        Command::Batch(args) => batch::run(args, &arguments[2..]),
        Command::Status(args) => status::run(args),
        Command::Failed(args) => failed::run(args),
        Command::Redo(args) => redo::run(args),
        Command::Export(args) => export::run(args),
        Command::Run(args) => run::run(args),
        Command::Each(args) => each::run(args),
        Command::Get(args) => get::run(args),
        Command::Put(args) => put::run(args),
        Command::Serve(args) => serve::run(args, &arguments[2..]),
        Command::Proxies(args) => proxies::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Report(args) => report::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Completions { shell } => completions(shell),
        Command::Man(args) => manual::run(args, Program::command()),
    };
    outcome.unwrap_or_else(|error| {
        complain(&error);
        own_error
    })
}

fn complain(error: &anyhow::Error) {
    let advice = error.root_cause().downcast_ref().map_or("", doggedly_http::advice::for_file);
    common::progress::say(&format!("{error:#}{advice}"));
}

fn completions(shell: Shell) -> anyhow::Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Program::command(), "doggedly", &mut script);
    quiet_if_closed(io::stdout().write_all(&script))?;
    Ok(exit::DONE)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses the examples of a command and of those under it, up to any pipe or redirection.
    fn check_examples(command: &clap::Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let help = help.replace("\\\n", "").replace("$(cat big.iso.sha256)", &"0".repeat(64));
        let calls = help.lines().filter_map(|line| line.strip_prefix("  "));
        let calls: Vec<_> = calls.flat_map(|line| line.split("doggedly ").skip(1)).collect();
        assert!(!calls.is_empty(), "{} has no examples", command.get_name());
        for call in calls {
            let words = shlex::split(call.split("   ").next().unwrap()).expect(call);
            let own = words.iter().take_while(|word| !word.starts_with(['|', '>', '<', '&']));
            let parsed = Program::try_parse_from(["doggedly"].into_iter().chain(own.map(|w| &**w)));
            assert!(parsed.is_ok(), "{call}: {parsed:?}");
        }
        command.get_subcommands().filter(|it| it.get_name() != "help").for_each(check_examples);
    }

    #[test]
    fn every_command_has_examples_and_takes_them() {
        let mut program = Program::command();
        program.build();
        check_examples(&program);
    }
}
