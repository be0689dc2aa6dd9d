//! Finding the results in the bulk file that are not as they were written, and getting them back.
//!
//! After a power cut a row may have outlasted its bytes, so all that was not synced is checked. All
//! the rest is checked too if the file is not as the last run left it, or a reader has met damage.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::ops::Range;

use doggedly_os::fs::Stamp;

use super::super::notes::Note;
use super::super::schema::CLAIMABLE;
use super::super::{Outcome, Tables, write};
use super::{Bulk, Place};
use crate::counts::Tally;
use crate::job::digest;
use crate::store::{Adoptions, Damage, JobNumber};
use crate::worker::held;

/// A result that does not match its digest.
struct Damaged {
    number: i64,
    job: JobNumber,
    place: Place,
    /// The part of it that is in its job's payload instead.
    copy: Range<usize>,
}

impl Damaged {
    /// What the file should have, if this is the result.
    fn stored_part_of(&self, mut result: Vec<u8>) -> Option<Vec<u8>> {
        result.get(self.copy.clone())?;
        result.drain(self.copy.clone());
        (digest(&result) == self.place.digest).then_some(result)
    }
}

impl Bulk {
    /// Restores damaged results from `copies`, and takes back the others. Their jobs are as if the
    /// attempts were still in flight: a read is made again, and a write is not.
    pub fn mend(&mut self, tables: Tables<'_>, copies: Adoptions<'_>) -> Outcome<Damage> {
        let Some(from) = self.in_doubt_from(tables)? else { return Ok(Damage::default()) };
        let (mut damaged, mut restored) = (self.damaged(tables, from)?, 0);
        while !damaged.is_empty()
            && let Some((id, copy)) = copies.next().transpose()?
        {
            if let Some(found) = damaged.get(&id)
                && let Some(stored) = found.stored_part_of(copy)
            {
                self.write_again(found.place, &stored)?;
                damaged.remove(&id);
                restored += 1;
            }
        }
        self.is_dirty = true;
        self.sync(tables)?;
        let mut lost = Vec::from_iter(damaged);
        lost.sort_unstable_by_key(|(_, result)| result.job);
        write(tables.db, || {
            tables.take_back(lost.iter().map(|(_, result)| result))?;
            let settled = [Note::SyncFailed, Note::UnsyncedFrom, Note::Damaged];
            settled.into_iter().try_for_each(|note| tables.remove_note(note))?;
            self.note_as_left(tables)
        })?;
        let lost = lost.into_iter().map(|(id, _)| id).collect();
        Ok(Damage { file: self.path.clone().unwrap_or_default(), restored, lost })
    }

    /// Spares the next run from reading all of the file, unless it changes.
    pub(super) fn note_as_left(&self, tables: Tables<'_>) -> Outcome<()> {
        match self.file.borrow().as_ref().map(Stamp::of).transpose()?.map(|it| it.to_string()) {
            Some(stamp) => tables.set_note(Note::BulkStamp, &stamp),
            None => Ok(()),
        }
    }

    /// The offset from which results must be checked, if any.
    fn in_doubt_from(&self, tables: Tables<'_>) -> Outcome<Option<u64>> {
        if tables.note::<bool>(Note::HasBulk)?.is_none() {
            return Ok(None);
        }
        let stamp = match self.with_file(|file| Stamp::of(file)) {
            // Somebody has moved it, and is told so unless the batch begins anew.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            stamp => stamp.map_err(|error| self.explain(&error))?,
        };
        let is_as_left = tables.note(Note::BulkStamp)? == Some(stamp.to_string());
        if !is_as_left || tables.note::<bool>(Note::Damaged)?.is_some() {
            return Ok(Some(0));
        }
        Ok(tables.note(Note::UnsyncedFrom)?.map(i64::cast_unsigned))
    }

    /// By their jobs' ids. Those that are whole but whose sync has failed are written again.
    fn damaged(&self, tables: Tables<'_>, from: u64) -> Outcome<HashMap<String, Damaged>> {
        let Tables { db, n } = tables;
        let unsynced = tables.note(Note::UnsyncedFrom)?.map(i64::cast_unsigned);
        let unwritten = tables.note::<bool>(Note::SyncFailed)?.and(unsynced).unwrap_or(u64::MAX);
        let mut select = db.prepare(&format!(
            "SELECT number, job, result, coalesce(copy_at, 0), coalesce(copy_bytes, 0)
             FROM results_{n} WHERE typeof(result) = 'text' ORDER BY number DESC"
        ))?;
        let mut id = db.prepare(&format!("SELECT id FROM jobs_{n} WHERE job = ?"))?;
        let (mut rows, mut buffer, mut damaged) = (select.query([])?, Vec::new(), HashMap::new());
        while let Some(row) = rows.next()? {
            let place = Place::parse(row.get_ref(2)?.as_str()?)?;
            if place.offset < from {
                break;
            }
            if !self.read(place, &mut buffer)? {
                let (number, job) = (row.get(0)?, row.get(1)?);
                let (at, length) = (row.get::<_, u32>(3)? as usize, row.get::<_, u32>(4)? as usize);
                let result = Damaged { number, job, place, copy: at..at + length };
                damaged.insert(id.query_row([job], |row| row.get(0))?, result);
            } else if place.offset >= unwritten {
                // It may be only in the system's cache, which takes it to be on the disk.
                self.write_again(place, &buffer)?;
            }
        }
        Ok(damaged)
    }

    fn write_again(&self, place: Place, stored: &[u8]) -> Outcome<()> {
        let write = || -> io::Result<()> {
            let path = self.path.as_ref().ok_or(ErrorKind::NotFound)?;
            let mut file = File::options().write(true).open(path)?;
            file.seek(SeekFrom::Start(place.offset))?;
            file.write_all(stored)
        };
        write().map_err(|error| self.explain(&error))
    }
}

impl Tables<'_> {
    fn take_back<'d>(self, lost: impl Iterator<Item = &'d Damaged>) -> Outcome<()> {
        let (n, mut tally, saved) = (self.n, Tally::default(), held::unheard_of());
        let mut lane = self.db.prepare(&format!("SELECT lane FROM jobs_{n} WHERE job = ?"))?;
        for &Damaged { number, job, place, ref copy } in lost {
            self.statement(&format!("DELETE FROM results_{n} WHERE number = ?"))?
                .execute([number])?;
            self.wait(job, lane.query_row([job], |row| row.get(0))?, 0, CLAIMABLE, &saved)?;
            tally += &Tally::lost(place.length + copy.len() as u64);
            self.remove_note(Note::Mark)?;
        }
        self.count(&tally, true)
    }
}
