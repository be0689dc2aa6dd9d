//! The engine and the scheduler in virtual time.
