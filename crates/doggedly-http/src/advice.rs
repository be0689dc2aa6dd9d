//! What to do about the system's errors, whose own words say only what happened.

use std::io::{self, ErrorKind};

/// The end of a message about a file, from its semicolon on; empty if there is no general advice.
pub fn for_file(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => "; check the path",
        ErrorKind::IsADirectory => "; name a file, not a folder",
        ErrorKind::PermissionDenied => "; change its permissions, or name another",
        ErrorKind::ReadOnlyFilesystem => "; name a place that can be written",
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "; make room on the disk",
        _ => "",
    }
}
