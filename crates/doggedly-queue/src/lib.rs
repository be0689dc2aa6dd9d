//! Durable jobs for doggedly: the scheduler, and the SQLite and PostgreSQL stores.

pub mod scheduler;
pub mod simulator;
