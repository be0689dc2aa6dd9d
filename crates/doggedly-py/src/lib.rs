//! The Python bindings of doggedly.
