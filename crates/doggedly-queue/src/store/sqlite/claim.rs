//! Handing jobs to the worker.

use std::collections::hash_map::Entry;

use bytes::Bytes;
use doggedly_core::Tick;
use rusqlite::{OptionalExtension, Row};
use rustc_hash::{FxHashMap, FxHashSet};

use super::schema::{CLAIMABLE, CLAIMED};
use super::{Outcome, Tables};
use crate::scheduler::Pick;
use crate::store::{
    CLAIM_BYTES, Claim, Claimed, ClaimedJob, Commit, JobNumber, Key, Lane, LaneMemory, LaneNumber,
    read_time, stored_time,
};

/// Which fresh jobs are claimed. With one worker to a file, that need not be written down.
#[derive(Default)]
pub(super) struct Cursors(FxHashMap<LaneNumber, Cursor>);

#[derive(Default)]
struct Cursor {
    /// Every fresh job up to this one is claimed.
    last: JobNumber,
    /// So are these later ones.
    ahead: FxHashSet<JobNumber>,
    /// How many that makes. At none, the cursor can go.
    claimed: usize,
}

impl Cursors {
    /// Forgets the jobs that `commit` took out of the `fresh` table.
    pub fn forget(&mut self, commit: &Commit) {
        for (key, _) in commit.changes.iter().filter(|(key, _)| key.fresh) {
            if let Entry::Occupied(mut entry) = self.0.entry(key.lane) {
                let cursor = entry.get_mut();
                cursor.claimed -= 1;
                cursor.ahead.remove(&key.job);
                if cursor.claimed == 0 {
                    entry.remove();
                }
            }
        }
    }
}

/// The jobs of one claim. Their ids and payloads share an allocation.
struct Gathered {
    claim: Claim,
    bytes: Vec<u8>,
    jobs: Vec<(Key, usize, u64, usize, Vec<u8>)>,
}

impl Gathered {
    fn is_full(&self) -> bool {
        self.jobs.len() >= self.claim.count || self.bytes.len() >= CLAIM_BYTES
    }

    /// Takes a row that begins `job, id, payload, line`, with `saved` unless the job is fresh.
    fn push(&mut self, row: &Row<'_>, saved: Option<Vec<u8>>) -> Outcome<()> {
        let (id, payload) = (row.get_ref(1)?.as_bytes()?, row.get_ref(2)?.as_bytes()?);
        self.bytes.extend_from_slice(id);
        self.bytes.extend_from_slice(payload);
        let key = Key { lane: self.claim.lane, job: row.get(0)?, fresh: saved.is_none() };
        let line = row.get::<_, i64>(3)?.cast_unsigned();
        self.jobs.push((key, id.len(), line, payload.len(), saved.unwrap_or_default()));
        Ok(())
    }

    fn finish(self) -> Vec<ClaimedJob> {
        let mut bytes = Bytes::from(self.bytes);
        let job = |(key, id, line, payload, saved)| ClaimedJob {
            key,
            id: bytes.split_to(id),
            line,
            payload: bytes.split_to(payload),
            saved,
        };
        self.jobs.into_iter().map(job).collect()
    }
}

fn read_lane(row: &Row<'_>) -> rusqlite::Result<Lane> {
    let paused_until = row.get::<_, Option<i64>>(2)?.map(read_time);
    let memory = LaneMemory { paused_until, rate: row.get(3)?, halt: None };
    Ok(Lane { number: row.get(0)?, name: row.get(1)?, memory })
}

impl<'a> Tables<'a> {
    pub(super) fn lanes(self, after: LaneNumber, count: usize) -> Outcome<Vec<Lane>> {
        let n = self.n;
        let mut select = self.statement(&format!(
            "SELECT lane, name, paused_until, rate FROM lanes_{n} l
             WHERE lane > ? AND (
                 EXISTS (SELECT 1 FROM fresh_{n} WHERE lane = l.lane)
                 OR EXISTS (SELECT 1 FROM waiting_{n} WHERE lane = l.lane AND state = {CLAIMABLE}))
             ORDER BY lane LIMIT ?"
        ))?;
        Ok(select.query_map([after, count as i64], read_lane)?.collect::<Result<_, _>>()?)
    }

    pub(super) fn lane(self, lane: LaneNumber) -> Outcome<Lane> {
        let select =
            format!("SELECT lane, name, paused_until, rate FROM lanes_{} WHERE lane = ?", self.n);
        Ok(self.statement(&select)?.query_row([lane], read_lane)?)
    }

    pub(super) fn claim(self, cursors: &mut Cursors, claim: Claim, now: Tick) -> Outcome<Claimed> {
        let n = self.n;
        let mut cursor = cursors.0.remove(&claim.lane).unwrap_or_default();
        let mut gathered = Gathered { claim, bytes: Vec::new(), jobs: Vec::new() };
        match claim.pick {
            Pick::Next => self.claim_due(&mut gathered, now)?,
            Pick::Spread => self.claim_sample(&mut gathered, &mut cursor)?,
            Pick::After(job) => {
                self.claim_ahead(&mut gathered, &mut cursor, job, claim.count)?;
                // None from the front may join these.
                gathered.claim.count = 0;
            }
        }
        // This also fills a sample whose picks fell on the same jobs.
        let more_fresh = self.claim_fresh(&mut gathered, &mut cursor)?;
        if cursor.claimed > 0 {
            cursors.0.insert(claim.lane, cursor);
        }
        let next_due: Option<i64> = self
            .statement(&format!(
                "SELECT min(due) FROM waiting_{n} WHERE lane = ? AND state = {CLAIMABLE}"
            ))?
            .query_row([claim.lane], |row| row.get(0))?;
        Ok(Claimed { jobs: gathered.finish(), more_fresh, next_due: next_due.map(read_time) })
    }

    fn claim_due(self, gathered: &mut Gathered, now: Tick) -> Outcome<()> {
        let n = self.n;
        let mut select = self.statement(&format!(
            "SELECT job, id, payload, line, saved FROM waiting_{n} w CROSS JOIN jobs_{n} USING (job)
             WHERE w.lane = ? AND state = {CLAIMABLE} AND due <= ? ORDER BY due"
        ))?;
        let mut rows = select.query([gathered.claim.lane, stored_time(now)])?;
        while !gathered.is_full()
            && let Some(row) = rows.next()?
        {
            gathered.push(row, Some(row.get(4)?))?;
        }
        drop(rows);
        let mut mark =
            self.statement(&format!("UPDATE waiting_{n} SET state = {CLAIMED} WHERE job = ?"))?;
        for (key, ..) in &gathered.jobs {
            mark.execute([key.job])?;
        }
        Ok(())
    }

    fn fresh_after(self) -> rusqlite::Result<rusqlite::CachedStatement<'a>> {
        let n = self.n;
        self.statement(&format!(
            "SELECT f.job, id, payload, line FROM fresh_{n} f CROSS JOIN jobs_{n} j ON j.job = f.job
             WHERE f.lane = ? AND f.job > ? ORDER BY f.job"
        ))
    }

    /// Says whether any are left.
    fn claim_fresh(self, gathered: &mut Gathered, cursor: &mut Cursor) -> Outcome<bool> {
        let mut select = self.fresh_after()?;
        let mut rows = select.query([gathered.claim.lane, cursor.last])?;
        while let Some(row) = rows.next()? {
            let job = row.get(0)?;
            if !cursor.ahead.contains(&job) {
                if gathered.is_full() {
                    return Ok(true);
                }
                gathered.push(row, None)?;
                cursor.claimed += 1;
            }
            cursor.last = job;
        }
        Ok(false)
    }

    fn claim_sample(self, gathered: &mut Gathered, cursor: &mut Cursor) -> Outcome<()> {
        let (n, Claim { lane, count, .. }) = (self.n, gathered.claim);
        let end = |order: &str| {
            self.statement(&format!(
                "SELECT job FROM fresh_{n} WHERE lane = ? AND job > ? ORDER BY job {order} LIMIT 1"
            ))?
            .query_row([lane, cursor.last], |row| row.get::<_, JobNumber>(0))
            .optional()
        };
        let (Some(first), Some(last)) = (end("ASC")?, end("DESC")?) else {
            return Ok(());
        };
        crate::store::sample_points(first, last, count)
            .try_for_each(|point| self.claim_ahead(gathered, cursor, point - 1, 1))
    }

    /// Claims up to `count` fresh jobs after this one, out of turn.
    fn claim_ahead(
        self,
        gathered: &mut Gathered,
        cursor: &mut Cursor,
        after: JobNumber,
        count: usize,
    ) -> Outcome<()> {
        let enough = gathered.jobs.len() + count;
        let mut select = self.fresh_after()?;
        let mut rows = select.query([gathered.claim.lane, after.max(cursor.last)])?;
        while gathered.jobs.len() < enough
            && !gathered.is_full()
            && let Some(row) = rows.next()?
        {
            if cursor.ahead.insert(row.get(0)?) {
                gathered.push(row, None)?;
                cursor.claimed += 1;
            }
        }
        Ok(())
    }
}
