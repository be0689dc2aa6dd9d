//! Resumable downloads and uploads.
