//! What `get` and `put` share.
