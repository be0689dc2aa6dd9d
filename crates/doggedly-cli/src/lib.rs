//! The `doggedly` program: arguments, progress and messages.

mod batch;
mod common;
mod demo;
mod export;
mod failed;
mod get;
mod proxies;
mod put;
mod report;
mod run;
mod simulate;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

/// Retries that finish the job and never make the outage worse.
#[derive(Debug, Parser)]
#[command(name = "doggedly", version)]
struct Program {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Batch(batch::Args),
    Failed(failed::Args),
    Export(export::Args),
    Run(run::Args),
    Get(get::Args),
    Put(put::Args),
    Proxies(proxies::Args),
    Simulate(simulate::Args),
    Report(report::Args),
    Demo(demo::Args),
}

/// Runs the program with these arguments, the first being its name, and returns its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Program::parse_from(arguments).command {
        Command::Batch(args) => batch::run(args),
        Command::Failed(args) => failed::run(args),
        Command::Export(args) => export::run(args),
        Command::Run(args) => run::run(args),
        Command::Get(args) => get::run(args),
        Command::Put(args) => put::run(args),
        Command::Proxies(args) => proxies::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Report(args) => report::run(args),
        Command::Demo(args) => demo::run(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("doggedly: {error:#}");
        2
    })
}
