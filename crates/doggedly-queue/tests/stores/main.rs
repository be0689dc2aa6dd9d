//! What both stores and the worker loop promise, and what is particular to each store.

mod failures;
mod loading;
mod support;
mod working;
