//! Keeps a command from writing one of its outputs over a file that it was given.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::ensure;

/// Refuses a flag's file if it is the `kept` one, under whatever name.
pub fn refuse(flag: &str, written: Option<&Path>, kept: &Path) -> anyhow::Result<()> {
    let Some(written) = written.filter(|path| *path != "-") else {
        return Ok(());
    };
    let same = match (written.metadata(), kept.metadata()) {
        (Ok(a), Ok(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
        _ => std::path::absolute(written)? == std::path::absolute(kept)?,
    };
    ensure!(!same, "{flag} would overwrite {}; name another file", kept.display());
    Ok(())
}
