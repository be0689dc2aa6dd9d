//! `run`, `get`, `put`, `report`, `simulate` and `demo`, through the built program.

mod demo;
mod each;
mod each_processes;
mod get;
mod get_names;
mod get_ranges;
mod help;
#[cfg(target_os = "linux")]
mod hooks;
mod put;
mod put_s3;
mod real_servers;
mod report;
mod run;
mod run_signals;
mod scenarios;
mod simulate;
mod support;
