//! The doggedly retry engine: policies, guards and records, without I/O.
