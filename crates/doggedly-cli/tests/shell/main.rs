//! `run`, `get`, `put`, `report` and `demo`, through the built program.

mod demo;
mod get;
mod put;
mod real_servers;
mod report;
mod run;
mod run_signals;
mod support;
