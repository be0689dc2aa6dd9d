//! The bulk file, `NAME-results-N`, to which a batch's larger results are appended.
//!
//! In the database each would be written to the log, synced, and written and synced again. Here it
//! is written once, before the commit that gives its row its place and digest. That outlasts a crash
//! of the process.

mod mending;

use std::cell::RefCell;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use doggedly_os::fs::{append_all, set_len};
use rusqlite::types::ValueRef;

use super::lock::is_at;
use super::notes::Note;
use super::results::NewResult;
use super::{Fault, Outcome, Tables, damaged, file};
use crate::job::digest;
use crate::store::Commit;

/// A batch has no bulk file until its results pass this, so that a small state is a single file.
const FIRST_BYTES: u64 = 1 << 20;
/// The smallest result that goes there; and in a commit that is synced, which then takes two syncs.
const SMALLEST_BYTES: usize = 1 << 10;
const SMALLEST_SYNCED_BYTES: usize = 128 << 10;

/// Where a result is. Its row holds this as text, in place of the blob.
#[derive(Clone, Copy)]
pub(super) struct Place {
    offset: u64,
    length: u64,
    digest: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.offset, self.length, self.digest)
    }
}

impl Place {
    fn parse(text: &str) -> Outcome<Self> {
        let mut numbers = text.split(' ').map(str::parse);
        let mut next = || numbers.next().and_then(Result::ok).ok_or_else(|| damaged("a result"));
        Ok(Self { offset: next()?, length: next()?, digest: next()? })
    }
}

#[derive(Default)]
pub(super) struct Bulk {
    /// `None` for a state that has no file, or a batch that does not exist yet.
    path: Option<PathBuf>,
    /// Opened when it is first needed, and then kept, whatever becomes of its name.
    file: RefCell<Option<File>>,
    /// While the batch is being worked: the bytes of all its results.
    result_bytes: Option<u64>,
    is_dirty: bool,
    is_name_synced: bool,
}

impl Bulk {
    pub fn of(database: Option<&Path>, n: Option<i64>) -> io::Result<Self> {
        let path = database.zip(n).map(|(path, n)| file::beside(path, &format!("-results-{n}")));
        Ok(Self { path: path.transpose()?, ..Self::default() })
    }

    /// Removes what an earlier batch of this number left.
    pub fn remove(&self) {
        // If it stays, the new results only come after the old.
        let _ = self.path.as_ref().map(fs::remove_file);
    }

    fn with_file<T>(&self, action: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<T> {
        match &mut *self.file.borrow_mut() {
            Some(file) => action(file),
            none => {
                let path = self.path.as_ref().ok_or(ErrorKind::NotFound)?;
                action(none.insert(File::options().read(true).append(true).open(path)?))
            }
        }
    }

    fn explain(&self, error: &io::Error) -> Fault {
        let path = self.path.as_deref().unwrap_or(Path::new("")).display();
        Fault::Other(match error.kind() {
            ErrorKind::NotFound => format!(
                "{path}, which holds its larger results, is missing; put it back, or move the state away, and add --trust-results to go on from a whole results file"
            ),
            _ => format!("{path}: {error}; check the disk, then run the same command again"),
        })
    }

    /// The result that a row holds or points to.
    pub fn result<'a>(&self, stored: ValueRef<'a>, buffer: &'a mut Vec<u8>) -> Outcome<&'a [u8]> {
        if let ValueRef::Blob(result) = stored {
            return Ok(result);
        }
        match self.read(Place::parse(stored.as_str()?)?, buffer)? {
            true => Ok(buffer),
            false => Err(Fault::Damaged(self.path.clone().unwrap_or_default(), Vec::new())),
        }
    }

    /// Says whether it is as it was written.
    fn read(&self, place: Place, buffer: &mut Vec<u8>) -> Outcome<bool> {
        buffer.clear();
        let read = self.with_file(|file| {
            buffer.try_reserve_exact(place.length as usize)?;
            file.seek(SeekFrom::Start(place.offset))?;
            file.take(place.length).read_to_end(buffer)
        });
        read.map(|_| digest(buffer) == place.digest).map_err(|error| self.explain(&error))
    }

    /// Lets commits append. A batch that lacks some of its results must get no more.
    pub fn begin(&mut self, tables: Tables<'_>) -> Outcome<()> {
        if tables.note::<bool>(Note::SyncFailed)?.is_some() {
            self.mend(tables, &mut std::iter::empty())?;
        }
        if tables.note::<bool>(Note::HasBulk)?.is_some() {
            self.with_file(|_| Ok(())).map_err(|error| self.explain(&error))?;
        }
        self.result_bytes = Some(tables.revision_and_tally()?.1.result_bytes as u64);
        Ok(())
    }

    /// Appends those of a commit's results that belong here, and gives them their places. If they
    /// cannot be written, none gets one: there is room for them in the log.
    pub fn append(&mut self, commit: &Commit, results: &mut [NewResult]) {
        let Some(result_bytes) = &mut self.result_bytes else { return };
        *result_bytes += commit.tally.result_bytes as u64;
        let smallest = if commit.sync { SMALLEST_SYNCED_BYTES } else { SMALLEST_BYTES };
        let large = Vec::from_iter(results.iter_mut().filter(|it| it.bytes.len() >= smallest));
        if *result_bytes <= FIRST_BYTES || large.is_empty() {
            return;
        }
        let pieces = Vec::from_iter(large.iter().map(|result| &result.bytes[..]));
        let Ok(mut offset) = self.write_all(&pieces) else { return };
        self.is_dirty = true;
        for result in large {
            let length = result.bytes.len() as u64;
            result.place = Some(Place { offset, length, digest: digest(&result.bytes) });
            offset += length;
        }
    }

    /// Says where they start.
    fn write_all(&mut self, pieces: &[&[u8]]) -> io::Result<u64> {
        if let (none @ None, Some(path)) = (self.file.get_mut(), &self.path) {
            *none = Some(file::owner_only().read(true).append(true).create(true).open(path)?);
        }
        self.with_file(|file| {
            let start = file.seek(SeekFrom::End(0))?;
            if let Err(error) = append_all(file, pieces) {
                return set_len(file, start).and(Err(error));
            }
            Ok(start)
        })
    }

    /// Makes what was appended outlast a power cut.
    pub fn sync(&mut self, tables: Tables<'_>) -> Outcome<()> {
        if !self.is_dirty {
            return Ok(());
        }
        if let Err(error) = self.with_file(|file| file.sync_data()) {
            // The next sync would succeed without writing what this one has not.
            self.result_bytes = None;
            let _ = tables.add_note(Note::SyncFailed, true);
            return Err(self.explain(&error));
        }
        if !std::mem::replace(&mut self.is_name_synced, true) {
            // As in SQLite, a file system that cannot sync a folder is no reason to stop.
            let folder = self.path.as_deref().and_then(Path::parent);
            let _ = folder.map(|folder| File::open(folder)?.sync_all());
        }
        self.is_dirty = false;
        Ok(())
    }

    /// Takes no more results. Those of a run that made writes cannot be had again, and are synced.
    pub fn end(&mut self, tables: Tables<'_>, has_synced: bool) -> Outcome<()> {
        if self.result_bytes.take().is_none() {
            return Ok(());
        }
        // On a full disk the notes stay as they are, which only costs a check.
        if has_synced {
            self.sync(tables)?;
            let _ = tables.remove_note(Note::UnsyncedFrom);
        }
        let _ = self.note_as_left(tables);
        Ok(())
    }

    /// Puts the file back if it was deleted or replaced while it was open.
    pub fn keep_name(&mut self) -> Outcome<()> {
        let (Some(path), Some(file)) = (&self.path, self.file.get_mut()) else { return Ok(()) };
        let mut restore = || {
            if is_at(file, path)? {
                return Ok(false);
            }
            let partial = path.with_added_extension("part");
            let mut copy = file::owner_only().create(true).truncate(true).open(&partial)?;
            file.rewind()?;
            let copied = io::copy(file, &mut copy).and_then(|_| copy.sync_data());
            copied.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| {
                let _ = fs::remove_file(&partial);
            })?;
            *file = File::options().read(true).append(true).open(path)?;
            Ok(true)
        };
        if restore().map_err(|error| self.explain(&error))? {
            (self.is_dirty, self.is_name_synced) = (true, false);
        }
        Ok(())
    }
}

impl Tables<'_> {
    /// Notes, in the commit that has it, that there is a result at this place.
    pub(super) fn note_bulk(self, first: Place) -> Outcome<()> {
        self.add_note(Note::HasBulk, true)?;
        self.add_note(Note::UnsyncedFrom, first.offset.cast_signed())
    }
}
