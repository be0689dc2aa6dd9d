//! The #[retry] attribute of doggedly.
