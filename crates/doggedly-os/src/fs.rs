//! Files: their identity, permissions, locks and names.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::path::Path;

pub use crate::system::fs::*;

const SMALLEST_STEP: u64 = 16 << 10;
/// An append of this size is worth announcing.
const LARGE_APPEND: u64 = 512 << 10;
/// Linux caches a longer write in larger blocks of memory. A virtual machine gives such blocks back
/// to its host while they are free, and getting them again takes ten times as long as the write.
const LONGEST_WRITE: usize = 128 << 10;

/// Whether names that differ only in case usually lead to one file.
pub const FOLDS_CASE: bool = cfg!(any(target_os = "macos", windows));

/// The same for every name of a file, and every handle to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    /// The file system's number.
    pub device: u64,
    /// The file's number within that.
    pub inode: u64,
}

/// Changes whenever a file does. Times are seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// Which file it is.
    pub id: FileId,
    /// In bytes.
    pub length: u64,
    /// When its content was last written.
    pub modified: (i64, i64),
    /// When anything about it changed. Unlike `modified`, no ordinary tool sets this back.
    pub changed: (i64, i64),
}

/// What can be stored to recognise the file later. A device may have another number after a reboot.
impl std::fmt::Display for Stamp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { id, length, changed: (seconds, nanoseconds), .. } = self;
        write!(f, "{} {length} {seconds}.{nanoseconds:09}", id.inode)
    }
}

/// Whether the name still leads to this open file.
pub fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    match Stamp::at(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        named => Ok(named?.id == Stamp::of(file)?.id),
    }
}

/// Writes all of these to a file that was opened for appending, without copying them first.
pub fn append_all(mut file: &File, pieces: &[impl AsRef<[u8]>]) -> io::Result<()> {
    let bytes = pieces.iter().map(|piece| piece.as_ref().len() as u64).sum();
    if bytes >= LARGE_APPEND {
        // It only saves time, and the write reports what is wrong.
        let _ = announce_append(file, bytes);
    }
    let slices = pieces.iter().flat_map(|piece| piece.as_ref().chunks(LONGEST_WRITE));
    let mut slices = Vec::from_iter(slices.map(IoSlice::new));
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let mut length = 0;
        let fitting = rest.iter().take_while(|slice| {
            length += slice.len();
            length <= LONGEST_WRITE
        });
        match file.write_vectored(&rest[..fitting.count()]) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// How much longer the file is known to be able to get, quotas aside.
pub fn free_bytes(file: &File) -> io::Result<u64> {
    match room(file)? {
        (u64::MAX, _) => Ok(0),
        (free, longest) => Ok(free.min(longest.saturating_sub(file.metadata()?.len()))),
    }
}

/// Makes the file longer by up to `bytes` that are its own on the disk. Half of the free space is
/// left for other files. Nobody else may write to it meanwhile.
pub fn preallocate(file: &File, bytes: u64) -> io::Result<()> {
    let length = file.metadata()?.len();
    let (free, longest) = room(file)?;
    let mut step = bytes.min(free / 2).max(SMALLEST_STEP).min(longest.saturating_sub(length));
    if step == 0 {
        return Err(ErrorKind::FileTooLarge.into());
    }
    loop {
        match allocate(file, length, step) {
            // A quota may allow less than the disk has.
            Err(_) if step >= 2 * SMALLEST_STEP => step /= 2,
            Err(error) if !is_lack_of_room(&error) => return Err(ErrorKind::Unsupported.into()),
            outcome => return outcome,
        }
    }
}

fn is_lack_of_room(error: &io::Error) -> bool {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), FileTooLarge | QuotaExceeded | StorageFull)
}

/// A name without separators, changed if this system would refuse it or take it for something else.
pub fn legal_name(name: String) -> String {
    if cfg!(windows) { legal_on_windows(&name) } else { name }
}

fn legal_on_windows(name: &str) -> String {
    // `C:` would lead out of the folder, and `a:b` into a hidden stream of the file `a`.
    let name = name.replace(['<', '>', ':', '"', '|', '?', '*'], "_");
    let stem = name.split('.').next().unwrap_or_default().trim_end().to_ascii_uppercase();
    let port = stem.strip_prefix("COM").or(stem.strip_prefix("LPT"));
    let is_device = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"].contains(&&*stem)
        || port.is_some_and(|it| it.parse().is_ok_and(char::is_numeric));
    let lead = if is_device { "_" } else { "" };
    // Windows drops these from the end, which would make two names one.
    let tail = if name.ends_with(['.', ' ']) { "_" } else { "" };
    format!("{lead}{name}{tail}")
}

#[cfg(test)]
mod tests {
    use super::legal_on_windows;

    #[test]
    fn a_name_on_windows_is_no_drive_stream_or_device() {
        for (name, legal) in [
            ("C:", "C_"),
            ("a.txt:b", "a.txt_b"),
            ("what?.html", "what_.html"),
            ("nul", "_nul"),
            ("Con .tar.gz", "_Con .tar.gz"),
            ("com1.json", "_com1.json"),
            ("LPT²", "_LPT²"),
            ("end.", "end._"),
            ("com10", "com10"),
            ("console.log", "console.log"),
        ] {
            assert_eq!(legal_on_windows(name), legal);
        }
    }
}
