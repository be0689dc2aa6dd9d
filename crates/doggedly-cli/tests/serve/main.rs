//! `doggedly serve`, as its callers and its upstreams see it.

mod access;
mod jobs;
mod passing;
mod repeats;
mod scenarios;
mod support;
mod waiting;
