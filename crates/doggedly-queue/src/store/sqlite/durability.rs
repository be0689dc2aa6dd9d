//! Making commits outlast a power cut.
//!
//! SQLite's own setting for that syncs the log's modification time too, which takes the file system
//! a second write, and it keeps every producer out of the file meanwhile.

use std::fs::File;
use std::path::Path;

use rusqlite::Connection;

use super::{Outcome, checkpoint, file};

#[derive(Default)]
pub(super) struct Durability {
    /// SQLite keeps no lock on this file, so closing a handle of our own drops none.
    log: Option<File>,
}

impl Durability {
    /// Call it ahead of the commit, so that only the sync itself can fail afterwards.
    pub fn log(&mut self, db: &Connection, path: &Path) -> Outcome<&File> {
        let log = match self.log.take() {
            Some(log) => log,
            None => {
                // A new file's header and name were not synced, and the log is void without them.
                let log = file::beside(path, "-wal")?;
                checkpoint::flush(db)?;
                // As in SQLite, a file system that cannot sync a folder is no reason to stop.
                let _ = log.parent().map(|folder| File::open(folder)?.sync_all());
                File::options().write(true).open(log)?
            }
        };
        Ok(self.log.insert(log))
    }
}
