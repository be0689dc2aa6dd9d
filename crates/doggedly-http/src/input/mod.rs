//! Job readers.
