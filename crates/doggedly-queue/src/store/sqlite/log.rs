//! The write-ahead log while a worker runs: room in it for the outcomes to come, syncing it, and
//! getting it back if it is deleted.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use doggedly_os::fs::{FileId, Stamp, free_bytes, preallocate, set_len};
use rusqlite::Connection;

use super::checkpoint::{self, Checkpoints};
use super::{Fault, Outcome, file, raw, write};

/// At most what a commit adds to the log besides its rows.
const COMMIT_BYTES: u64 = 32 << 10;
/// What a result is taken to need until one has been seen, and the most for all of them.
const UNSEEN_RESULT_BYTES: u64 = 256 << 10;
const UNSEEN_RESULTS_BYTES: u64 = 32 << 20;
/// The log grows by this much more than it must, so that it seldom has to.
const SLACK_BYTES: u64 = 1 << 20;
/// Room is given back once so much of it is no longer needed.
const SURPLUS_BYTES: u64 = 8 << 20;
/// With so much to spare, no other program fills the disk before the next look at it.
const AMPLE_BYTES: u64 = 4 << 30;
/// What SQLite puts at the start of the log, and before each page.
const HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: u64 = 24;

/// The identity of the state, its `-wal` and its `-shm`, where they exist.
type Identities = [Option<FileId>; 3];

pub(super) struct Log {
    /// SQLite keeps no lock on this file, so closing a handle of our own drops none.
    file: File,
    database: PathBuf,
    identities: Identities,
    /// The state is no longer at its path. The run goes on with the file that it has open.
    detached: bool,
    is_header_synced: bool,
    frame_bytes: u64,
    /// Room is allocated even on a disk that has plenty. That holds against a quota too, but some
    /// file systems take long to free it.
    always_allocates: bool,
    /// At least this much can be written, unless others have written since.
    room: u64,
    /// The most room that was wanted since any was last given back.
    most_wanted: u64,
    /// A moving mean of the results' sizes, and the largest.
    results: Option<(u64, u64)>,
}

impl Log {
    pub fn open(db: &Connection, database: &Path) -> Outcome<Self> {
        let database = fs::canonicalize(database)?;
        // Reading creates the log if there is none.
        let sql = "SELECT page_size FROM pragma_page_size, (SELECT count(*) FROM batches)";
        let page: u32 = db.query_row(sql, [], |row| row.get(0))?;
        Ok(Self {
            file: File::options().write(true).open(file::beside(&database, "-wal")?)?,
            identities: identities(&database),
            database,
            detached: false,
            is_header_synced: false,
            frame_bytes: u64::from(page) + FRAME_HEADER_BYTES,
            always_allocates: false,
            room: 0,
            most_wanted: 0,
            results: None,
        })
    }

    /// The path by which another connection would reach the same three files, if there is one.
    pub fn path(&self) -> Option<&Path> {
        (!self.detached && identities(&self.database) == self.identities).then_some(&self.database)
    }

    pub fn is_detached(&self) -> bool {
        self.detached
    }

    /// Takes in what others may have done: writing to the log, or deleting or replacing files.
    pub fn refresh(&mut self, db: &Connection, checkpoints: &mut Checkpoints) -> Outcome<()> {
        self.room = 0;
        let now = identities(&self.database);
        if self.detached || now == self.identities {
            return Ok(());
        }
        let (state_stays, log_stays) = (now[0] == self.identities[0], now[1] == self.identities[1]);
        // A log without its name is lost in a crash, and one that is left beside another file
        // would damage that. Leaving the mode moves it into the file and removes it.
        if state_stays || log_stays {
            checkpoints.finish(db)?;
            checkpoint::pass(db)?;
            if !state_stays {
                // Each time that SQLite locks a file anew, it takes up whatever log has its old name.
                db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
            }
            db.execute_batch("PRAGMA journal_mode = MEMORY").map_err(|_| {
                let cause = "it or its -wal or -shm file was removed while others had it open";
                Fault::Other(format!("{cause}; stop them, then run the same command again"))
            })?;
        }
        if state_stays {
            file::keep_log(db)?;
            *self = Self { results: self.results, ..Self::open(db, &self.database)? };
        }
        self.detached = !state_stays;
        Ok(())
    }

    /// For a run whose outcomes cannot be had again.
    pub fn always_allocate(&mut self) {
        if !std::mem::replace(&mut self.always_allocates, true) {
            self.room = 0;
        }
    }

    pub fn count_result(&mut self, bytes: usize) {
        let (bytes, (mean, largest)) = (bytes as u64, self.results.unwrap_or((bytes as u64, 0)));
        self.results = Some((mean - mean / 16 + bytes / 16, largest.max(bytes)));
    }

    /// Room for a write of so many bytes of rows, and then for the outcomes of so many attempts,
    /// each in a commit of its own.
    fn needed(&self, bytes: u64, attempts: u64) -> u64 {
        let results = match self.results {
            Some((mean, largest)) => largest + 2 * mean * attempts,
            // One attempt may always go, or a small disk would never learn the size.
            None => (attempts.saturating_sub(1) * UNSEEN_RESULT_BYTES).min(UNSEEN_RESULTS_BYTES),
        };
        bytes + bytes / 16 + results + (attempts + 2) * COMMIT_BYTES
    }

    /// Allocates room for a write, and for the outcomes of `least..=most` attempts after it. Says
    /// for how many there is room.
    pub fn reserve(
        &mut self,
        db: &Connection,
        bytes: usize,
        (least, most): (usize, usize),
    ) -> Outcome<usize> {
        let wanted = self.needed(bytes as u64, most as u64);
        self.most_wanted = self.most_wanted.max(wanted);
        // Results go to the bulk file and the results file, which need the room that was theirs.
        if self.most_wanted > wanted + SURPLUS_BYTES {
            (self.most_wanted, self.room) = (wanted, 0);
            self.shrink(db, wanted + SLACK_BYTES);
        }
        let grown = if self.room < wanted { self.grow(db, wanted) } else { Ok(()) };
        let fits = (least..=most).rfind(|&n| self.needed(bytes as u64, n as u64) <= self.room);
        self.room = self.room.saturating_sub(COMMIT_BYTES + 2 * bytes as u64);
        fits.ok_or_else(|| match grown {
            Err(fault) => fault,
            Ok(()) => Fault::NoRoom(ErrorKind::StorageFull.into()),
        })
    }

    fn grow(&mut self, db: &Connection, wanted: u64) -> Outcome<()> {
        if self.detached {
            self.room = u64::MAX;
            return Ok(());
        }
        if !self.always_allocates
            && free_bytes(&self.file).is_ok_and(|free| free > wanted + AMPLE_BYTES)
        {
            self.room = wanted + AMPLE_BYTES / 64;
            return Ok(());
        }
        let used = checkpoint::frames(db)?.max(0).cast_unsigned() * self.frame_bytes;
        self.room = self.file.metadata()?.len().saturating_sub(used);
        if self.room >= wanted {
            return Ok(());
        }
        let length = used + wanted + SLACK_BYTES;
        let allocated = write(db, || {
            raw::extend_index(db, length / self.frame_bytes)?;
            Ok(preallocate(&self.file, wanted + SLACK_BYTES - self.room))
        })?;
        self.room = match allocated {
            Ok(()) => self.file.metadata()?.len().saturating_sub(used),
            Err(error) if error.kind() == ErrorKind::Unsupported => u64::MAX,
            Err(error) => return Err(Fault::NoRoom(error)),
        };
        Ok(())
    }

    /// Gives back the room for outcomes, which moving the log into the file may need.
    pub fn release(&self, db: &Connection) {
        self.shrink(db, SLACK_BYTES);
    }

    /// Cuts off all but so much room after the last commit. If that fails, the log only stays longer.
    fn shrink(&self, db: &Connection, room: u64) {
        let version = || db.pragma_query_value(None, "data_version", |row| row.get::<_, i64>(0));
        let shrink = || {
            let before = version()?;
            let Ok(frames) = u64::try_from(checkpoint::frames(db)?) else { return Ok(()) };
            let length = HEADER_BYTES + frames * self.frame_bytes + room;
            if self.file.metadata()?.len() <= length + SURPLUS_BYTES / 2 {
                return Ok(());
            }
            // The frames cannot be counted under the lock, so nobody may have committed since.
            write(db, || match version()? == before {
                true => Ok(set_len(&self.file, length)?),
                false => Ok(()),
            })
        };
        if !self.detached {
            let _: Outcome<()> = shrink();
        }
    }

    /// Makes the commits so far outlast a power cut. SQLite's own setting for that syncs the log's
    /// modification time too, which takes a second write, and keeps producers out meanwhile.
    pub fn sync(&mut self, db: &Connection) -> Outcome<()> {
        if !self.is_header_synced {
            // A new file's header and name were not synced, and the log is void without them.
            raw::sync(db)?;
            // As in SQLite, a file system that cannot sync a folder is no reason to stop.
            let _ = self.database.parent().map(|folder| File::open(folder)?.sync_all());
            self.is_header_synced = true;
        }
        self.file.sync_data().map_err(Fault::failed_sync)
    }
}

/// Moves the log that an earlier run has left. After a failed sync it may be whole only in memory,
/// and all that follows a gap in it is void.
pub(super) fn take_over(db: &Connection, database: &Path) {
    // On a full disk it has to stay as it is.
    let _ = Log::open(db, database).map(|log| log.release(db));
    let _ = checkpoint::pass(db);
}

fn identities(database: &Path) -> Identities {
    ["", "-wal", "-shm"].map(|suffix| {
        let mut path = database.as_os_str().to_owned();
        path.push(suffix);
        Stamp::at(path.as_ref()).ok().map(|file| file.id)
    })
}
