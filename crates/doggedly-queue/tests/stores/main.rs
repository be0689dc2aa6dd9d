//! What both stores and the worker loop promise, and what is particular to each store.

mod failures;
mod files;
mod formats;
mod loading;
mod postgres;
mod queue;
mod server;
mod support;
mod working;
