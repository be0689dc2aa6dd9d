//! Decides which job goes next.
