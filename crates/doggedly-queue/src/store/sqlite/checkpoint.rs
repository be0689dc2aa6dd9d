//! Moving the write-ahead log into the file while the worker goes on committing.
//!
//! Left to itself, SQLite does that inside a commit, and no try could start until all of it had
//! reached the disk. Here another thread does the bulk. The log starts over only if it has been
//! moved to its very end, so the worker's connection finishes the little that is left.

use std::ffi::c_void;
use std::path::Path;
use std::thread::{self, JoinHandle};

use rusqlite::{Connection, ffi};

use super::{Outcome, file};
use crate::store::fork;

/// About how much the log grows before it is moved.
const EVERY_BYTES: usize = 12 << 20;
/// Beyond this the disk is not keeping up, and the worker waits for it.
const MOST_BYTES: usize = 48 << 20;
/// The pages that every commit writes, whatever it holds.
const COMMIT_BYTES: usize = 16 << 10;

/// The thread is done once a pass finds so few new pages, or after so many passes.
const FEW_PAGES: i64 = 128;
const MOST_PASSES: usize = 6;

#[derive(Default)]
pub(super) struct Checkpoints {
    grown: usize,
    thread: Option<JoinHandle<Outcome<()>>>,
}

impl Checkpoints {
    pub fn before_write(&mut self, db: &Connection, path: &Path, bytes: usize) -> Outcome<()> {
        self.grown += COMMIT_BYTES + bytes;
        if self
            .thread
            .as_ref()
            .is_some_and(|thread| thread.is_finished() || self.grown >= MOST_BYTES)
        {
            self.wait()?;
            self.grown = 0;
            pass(db)?;
        } else if self.grown >= EVERY_BYTES {
            self.start(path);
        }
        Ok(())
    }

    pub fn after_load(&mut self, db: &Connection, path: &Path) -> Outcome<()> {
        let pages: i64 = db.query_row("PRAGMA wal_checkpoint(NOOP)", [], |row| row.get(1))?;
        if pages > 4 * FEW_PAGES {
            self.start(path);
        }
        Ok(())
    }

    fn start(&mut self, path: &Path) {
        let path = path.to_owned();
        self.thread.get_or_insert_with(|| thread::spawn(move || catch_up(&path)));
    }

    fn wait(&mut self) -> Outcome<()> {
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or(Ok(()))
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        // The log stays if it could not be moved, so nothing is lost.
        let _ = self.wait();
    }
}

fn catch_up(path: &Path) -> Outcome<()> {
    let Some(_no_fork) = fork::not_now_unless_waiting() else { return Ok(()) };
    let db = file::connect(path)?;
    file::configure(&db)?;
    let mut moved = 0;
    for _ in 0..MOST_PASSES {
        let pages = pass(&db)?;
        flush(&db)?;
        if pages - std::mem::replace(&mut moved, pages) < FEW_PAGES {
            break;
        }
    }
    Ok(())
}

/// Moves what it can without waiting for anyone, and says how many pages the log had.
fn pass(db: &Connection) -> rusqlite::Result<i64> {
    db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.get(1))
}

/// Syncs the file, which SQLite would leave to the last pass. A handle of our own will not do:
/// closing it would drop SQLite's locks.
#[expect(unsafe_code, reason = "rusqlite has no call for it")]
pub(super) fn flush(db: &Connection) -> rusqlite::Result<()> {
    let mut file: *mut ffi::sqlite3_file = std::ptr::null_mut();
    // SAFETY: the connection is open and used by this thread alone. FILE_POINTER stores a pointer
    // to its file, which lives as long as it does, and whose methods are null or valid.
    let code = unsafe {
        let slot = (&raw mut file).cast::<c_void>();
        ffi::sqlite3_file_control(
            db.handle(),
            c"main".as_ptr(),
            ffi::SQLITE_FCNTL_FILE_POINTER,
            slot,
        );
        let sync = file.as_ref().and_then(|file| file.pMethods.as_ref()?.xSync);
        sync.map_or(ffi::SQLITE_OK, |sync| sync(file, ffi::SQLITE_SYNC_NORMAL))
    };
    match code {
        ffi::SQLITE_OK => Ok(()),
        code => Err(rusqlite::Error::SqliteFailure(ffi::Error::new(code), None)),
    }
}
