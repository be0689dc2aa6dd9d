//! Adding jobs to a queue.
//!
//! A put pays for each page that it touches, so it only appends to `jobs`. The jobs past the
//! batch's `last_job` are *arrivals*: pending, but not yet listed as fresh or added to the tally.
//! The worker admits them in bulk. An id that we drew is indexed only then, as nobody can know it,
//! and so repeat it, before.

use doggedly_core::Tick;
use rusqlite::params;

use super::schema::CLAIMABLE;
use super::{Outcome, Tables};
use crate::counts::Tally;
use crate::store::{JobNumber, Put, QUEUE_LANE, stored_time};

impl Tables<'_> {
    /// Needs a transaction, unless it is for one job without a delay.
    pub(super) fn put(self, jobs: &[Put], now: Tick) -> Outcome<u64> {
        let n = self.n;
        let mut insert = self.statement(&format!(
            "INSERT OR IGNORE INTO jobs_{n} (job, id, unindexed, lane, payload) VALUES (
                 (SELECT {} + 1 FROM batches WHERE number = {n}), ?, ?, {QUEUE_LANE}, ?)",
            self.newest()
        ))?;
        let (mut added, mut any_delayed) = (0, false);
        for job in jobs {
            if insert.execute(params![job.id, job.id_is_drawn, job.payload])? == 0 {
                continue;
            }
            added += 1;
            if !job.delay.is_zero() {
                let (number, due) = (self.db.last_insert_rowid(), stored_time(now + job.delay));
                self.wait(number, QUEUE_LANE, due, CLAIMABLE, &[])?;
                any_delayed = true;
            }
        }
        // A job that can be claimed must be no arrival, or it would be admitted after its end.
        if any_delayed {
            self.admit()?;
        }
        Ok(added)
    }

    pub(super) fn arrivals(self) -> Outcome<u64> {
        self.admitted_and_newest().map(|(admitted, newest)| (newest - admitted) as u64)
    }

    pub(super) fn admit(self) -> Outcome<()> {
        let (n, (admitted, newest)) = (self.n, self.admitted_and_newest()?);
        self.statement(&format!(
            "INSERT INTO fresh_{n} SELECT {QUEUE_LANE}, job FROM jobs_{n}
             WHERE job > ? AND job NOT IN (SELECT job FROM waiting_{n})"
        ))?
        .execute([admitted])?;
        self.statement(&format!("UPDATE jobs_{n} SET unindexed = 0 WHERE job > ? AND unindexed"))?
            .execute([admitted])?;
        self.statement("UPDATE batches SET last_job = ? WHERE number = ?")?.execute([newest, n])?;
        self.count(&Tally::added((newest - admitted) as u64), true)
    }

    fn admitted_and_newest(self) -> Outcome<(JobNumber, JobNumber)> {
        let select = format!("SELECT last_job, {} FROM batches WHERE number = ?", self.newest());
        Ok(self.statement(&select)?.query_row([self.n], |row| Ok((row.get(0)?, row.get(1)?)))?)
    }

    /// SQL for the highest number given so far, whose job may have been pruned.
    fn newest(self) -> String {
        format!("max(last_job, coalesce((SELECT max(job) FROM jobs_{}), 0))", self.n)
    }

    /// Deletes the jobs that are done or dropped, and says how many.
    pub(super) fn prune(self) -> Outcome<u64> {
        self.admit()?;
        let n = self.n;
        let delete = format!(
            "DELETE FROM jobs_{n} AS j
             WHERE NOT EXISTS (SELECT 1 FROM fresh_{n} WHERE lane = j.lane AND job = j.job)
                 AND job NOT IN (SELECT job FROM waiting_{n})
                 AND job NOT IN (SELECT job FROM failed_{n})"
        );
        Ok(self.db.execute(&delete, [])? as u64)
    }
}
