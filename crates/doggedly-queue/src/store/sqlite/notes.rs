//! Single facts about a batch.

use rusqlite::types::FromSql;
use rusqlite::{OptionalExtension, ToSql, params};

use super::{Outcome, Tables};

/// The numbers are part of the format.
#[derive(Clone, Copy)]
pub(super) enum Note {
    /// See [`Batch::mark`](crate::Batch::mark).
    Mark = 1,
    /// Some results are in the bulk file.
    HasBulk = 2,
    /// The offset from which the bulk file may not have been synced.
    UnsyncedFrom = 3,
    /// A sync of the bulk file has failed since then.
    SyncFailed = 4,
    /// How the bulk file was when it was last checked, or a run ended.
    BulkStamp = 5,
    /// A reader has met a damaged result in the bulk file.
    Damaged = 6,
}

impl Tables<'_> {
    pub(super) fn note<T: FromSql>(self, note: Note) -> Outcome<Option<T>> {
        let select = format!("SELECT value FROM notes_{} WHERE note = ?", self.n);
        Ok(self.statement(&select)?.query_row([note as i64], |row| row.get(0)).optional()?)
    }

    /// A value that it has already stays.
    pub(super) fn add_note(self, note: Note, value: impl ToSql) -> Outcome<()> {
        let insert = format!("INSERT OR IGNORE INTO notes_{} VALUES (?, ?)", self.n);
        Ok(self.statement(&insert)?.execute(params![note as i64, value]).map(drop)?)
    }

    /// Writes nothing if it has that value already.
    pub(super) fn set_note(self, note: Note, value: &str) -> Outcome<()> {
        let upsert = format!(
            "INSERT INTO notes_{} VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2 WHERE value <> ?2",
            self.n
        );
        Ok(self.statement(&upsert)?.execute(params![note as i64, value]).map(drop)?)
    }

    pub(super) fn remove_note(self, note: Note) -> Outcome<()> {
        let delete = format!("DELETE FROM notes_{} WHERE note = ?", self.n);
        Ok(self.statement(&delete)?.execute([note as i64]).map(drop)?)
    }
}
