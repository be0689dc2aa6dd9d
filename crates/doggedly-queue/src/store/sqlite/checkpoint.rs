//! Moving the write-ahead log into the file while the worker goes on committing.
//!
//! Left to itself, SQLite does that inside a commit, and no try could start until all of it had
//! reached the disk. Here another thread does the bulk. The log starts over only if it has been
//! moved to its very end, so the worker's connection finishes the little that is left.

use std::path::Path;
use std::thread::{self, JoinHandle};

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::log::Log;
use super::{Fault, Outcome, file, raw};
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
    /// A sync has failed. The pages that it was for count as moved, and the system would report the
    /// next sync as a success without writing them. So the log stays, for the next run to move it all.
    has_failed: bool,
}

impl Checkpoints {
    pub fn before_write(&mut self, db: &Connection, log: &Log, bytes: usize) -> Outcome<()> {
        if self.has_failed {
            return Err(Fault::failed_sync("disk I/O error"));
        }
        self.advance(db, log, bytes).inspect_err(|fault| self.note(db, fault))
    }

    /// Waits for the thread, and says whether every sync has succeeded.
    pub fn finish(&mut self, db: &Connection) -> Outcome<()> {
        // Any other failure only leaves the log longer.
        let _ = self.wait().inspect_err(|fault| self.note(db, fault));
        if self.has_failed { Err(Fault::failed_sync("disk I/O error")) } else { Ok(()) }
    }

    /// Before closing, moves the log with one sync in place of three if the file has nothing yet.
    /// The others guard what a file holds already: any part of such a log is a whole state by itself.
    pub fn fill_new_file(&mut self, db: &Connection, path: &Path) -> Outcome<()> {
        let page: u32 = db.pragma_query_value(None, "page_size", |row| row.get(0))?;
        if path.metadata()?.len() > page.into() {
            return Ok(());
        }
        db.execute_batch("PRAGMA synchronous = OFF")?;
        let moved = pass(db).and_then(|_| raw::sync(db)).map_err(Fault::from);
        db.execute_batch("PRAGMA synchronous = NORMAL")?;
        moved.inspect_err(|fault| self.note(db, fault))
    }

    fn note(&mut self, db: &Connection, fault: &Fault) {
        if fault.is_failed_sync() {
            self.has_failed = true;
            let _ = db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        }
    }

    fn advance(&mut self, db: &Connection, log: &Log, bytes: usize) -> Outcome<()> {
        self.grown += COMMIT_BYTES + bytes;
        if self
            .thread
            .as_ref()
            .is_some_and(|thread| thread.is_finished() || self.grown >= MOST_BYTES)
        {
            self.wait()?;
            self.grown = 0;
            pass(db)?;
        } else if self.grown >= EVERY_BYTES && self.thread.is_none() {
            match log.path() {
                Some(path) => self.start(path),
                None => self.grown = pass(db).map(|_| 0)?,
            }
        }
        Ok(())
    }

    pub fn after_load(&mut self, db: &Connection, path: &Path) -> Outcome<()> {
        if frames(db)? > 4 * FEW_PAGES {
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

fn catch_up(path: &Path) -> Outcome<()> {
    let Some(_no_fork) = fork::not_now_unless_waiting() else { return Ok(()) };
    let db = file::connect(path)?;
    file::configure(&db)?;
    let mut moved = 0;
    for _ in 0..MOST_PASSES {
        let pages = pass(&db)?;
        raw::sync(&db)?;
        if pages - std::mem::replace(&mut moved, pages) < FEW_PAGES {
            break;
        }
    }
    Ok(())
}

/// Moves what it can without waiting for anyone, and says how many pages the log had.
pub(super) fn pass(db: &Connection) -> rusqlite::Result<i64> {
    db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.get(1))
}

/// How many pages the log has.
pub(super) fn frames(db: &Connection) -> rusqlite::Result<i64> {
    db.query_row("PRAGMA wal_checkpoint(NOOP)", [], |row| row.get(1))
}
