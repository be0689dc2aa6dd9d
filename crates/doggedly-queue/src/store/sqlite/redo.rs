//! Taking results back.

use std::collections::HashSet;

use super::bulk::Bulk;
use super::fault::Skipped;
use super::notes::Note;
use super::results::Reader;
use super::schema::CLAIMABLE;
use super::{Outcome, Tables};
use crate::counts::Tally;
use crate::job::{JobKey, Settled, digest};
use crate::store::{JobNumber, SettledVisitor};

impl Tables<'_> {
    pub(super) fn settled(self, bulk: &Bulk, visit: SettledVisitor<'_>) -> Outcome<()> {
        let Self { db, n } = self;
        // Sorting the numbers alone keeps the results out of the sorter's files.
        let mut select = db.prepare(&format!(
            "SELECT job, number FROM (
                 SELECT job, number FROM results_{n}
                 UNION ALL SELECT job, NULL FROM failed_{n} WHERE NOT set_aside
             ) CROSS JOIN jobs_{n} USING (job) ORDER BY position, job"
        ))?;
        let mut find =
            db.prepare(&format!("SELECT id, line, load > 0, payload FROM jobs_{n} WHERE job = ?"))?;
        let (mut rows, mut reader) = (select.query([])?, Reader::new(self, bulk));
        let mut skipped = Skipped::default();
        while let Some(row) = rows.next()? {
            let (job, number) = <(JobNumber, Option<i64>)>::try_from(row)?;
            let mut found = find.query([job])?;
            let row = found.next()?.ok_or(rusqlite::Error::QueryReturnedNoRows)?;
            let settled = Settled {
                key: JobKey(job),
                id: row.get_ref(0)?.as_str()?,
                line: row.get::<_, i64>(1)?.cast_unsigned(),
                is_in_input: row.get(2)?,
                payload: row.get_ref(3)?.as_bytes()?,
                result: None,
            };
            let id = settled.id;
            let visited = match number {
                Some(number) => {
                    reader.with(number, |result| visit(Settled { result: Some(result), ..settled }))
                }
                None => Ok(visit(settled)),
            };
            skipped.visited(id, visited)?;
        }
        skipped.finish()
    }

    /// Those of the jobs that are done or failed start again from `saved`, and their
    /// [descendants](Self::descendants) are forgotten. Needs a transaction.
    pub(super) fn redo(
        self,
        bulk: &Bulk,
        jobs: &[JobNumber],
        led_to: &HashSet<JobNumber>,
        saved: &[u8],
    ) -> Outcome<u64> {
        let (Self { db, n }, mut tally) = (self, Tally::default());
        let (jobs, mut found): (HashSet<_>, _) = (jobs.iter().copied().collect(), Vec::new());
        // Results have no index by job, which every commit would pay for.
        let mut select = db.prepare(&format!("SELECT job, number FROM results_{n}"))?;
        for row in select.query_map([], |row| <(JobNumber, i64)>::try_from(row))? {
            found.extend(Some(row?).filter(|(job, _)| jobs.contains(job) || led_to.contains(job)));
        }
        let mut delete = db.prepare(&format!("DELETE FROM results_{n} WHERE number = ?"))?;
        let mut note = db.prepare(&format!("INSERT OR IGNORE INTO replaced_{n} VALUES (?)"))?;
        let mut lane = db.prepare(&format!("SELECT lane FROM jobs_{n} WHERE job = ?"))?;
        let mut reader = Reader::new(self, bulk);
        for &(_, number) in &found {
            let digest = reader.with(number, |result| {
                tally.count_replaced(result);
                digest(result)
            })?;
            note.execute([digest.cast_signed()])?;
            delete.execute([number])?;
        }
        let mut again = Vec::from_iter(found.into_iter().map(|(job, _)| job));
        let mut unfail = db.prepare(&format!("DELETE FROM failed_{n} WHERE job = ?"))?;
        for &job in &jobs {
            if unfail.execute([job])? > 0 {
                tally += &Tally::retried(1);
                again.push(job);
            }
        }
        for &job in &again {
            self.wait(job, lane.query_row([job], |row| row.get(0))?, 0, CLAIMABLE, saved)?;
        }
        self.remove_note(Note::Mark)?;
        self.count(&tally, true)?;
        if !led_to.is_empty() {
            self.forget(led_to)?;
        }
        Ok(again.iter().filter(|job| !led_to.contains(job)).count() as u64)
    }

    pub(super) fn replaced(self) -> Outcome<Vec<i64>> {
        let mut select = self.db.prepare(&format!("SELECT digest FROM replaced_{}", self.n))?;
        Ok(select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }
}
