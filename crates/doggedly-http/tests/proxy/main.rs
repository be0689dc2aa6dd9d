//! Proxy lists, sources and the pool.

mod answers;
mod lists;
mod pool;
mod roster;
mod sources;
