//! Handing jobs to one worker of many.

use std::collections::HashMap;

use bytes::Bytes;
use tokio_postgres::Row;

use super::Tables;
use super::fault::{Outcome, damaged};
use super::groups::{GROUP_JOBS, ranges};
use super::lease::{LANE_COLUMNS, Lease};
use super::schema::{FRESH, UNCLAIMED};
use super::writes::{FENCE, Unsynced};
use crate::scheduler::Pick;
use crate::store::{
    CLAIM_BYTES, Claim, Claimed, ClaimedJob, JobNumber, Key, Lane, LaneNumber, sample_points,
};

/// The jobs that a claim took, in the order in which they are to be worked.
#[derive(Default)]
pub(super) struct Taken {
    /// Each with its lane, which need not be the one that it was loaded into.
    due: Vec<(JobNumber, LaneNumber)>,
    fresh: Vec<JobNumber>,
}

impl Lease {
    pub fn lanes(&self, tables: Tables<'_>, after: LaneNumber, count: usize) -> Outcome<Vec<Lane>> {
        let Tables { db, n } = tables;
        let select = format!(
            "SELECT {LANE_COLUMNS} FROM doggedly.lanes_{n} l
             WHERE lane > $1 AND (SELECT true FROM doggedly.pending_{n}
                 WHERE lane = l.lane AND worker = {UNCLAIMED} ORDER BY due DESC, job DESC LIMIT 1)
             ORDER BY lane LIMIT $2"
        );
        db.rows(&select, &[&after, &(count as i64)])?.iter().map(|row| self.lane(row)).collect()
    }

    /// Marks jobs as ours, for all the claims in one write. Its answer is small, because a server
    /// that is stuck sending to a frozen worker would keep that worker's lease locked.
    pub fn take(&mut self, tables: Tables<'_>, claims: &[Claim]) -> Outcome<Taken> {
        let Tables { db, n } = tables;
        // Each stretch asks for up to `count` fresh jobs after `after`. Unless it is one job of a
        // sample, due ones come first.
        let mut stretches = Vec::new();
        for claim in claims {
            match claim.pick {
                Pick::Next => {
                    let after = self.cursors.get(&claim.lane).copied().unwrap_or(0);
                    stretches.push((claim.lane, claim.count, after, false));
                }
                Pick::After(job) => stretches.push((claim.lane, claim.count, job, false)),
                Pick::Spread => stretches
                    .extend(tables.sample(claim)?.iter().map(|job| (claim.lane, 1, job - 1, true))),
            }
        }
        let mut s = self.next_write();
        let stretches = [
            s.column(&stretches, "bigint", |s| s.0),
            s.column(&stretches, "bigint", |s| s.1 as i64),
            s.column(&stretches, "bigint", |s| s.2),
            s.column(&stretches, "bool", |s| s.3),
        ]
        .join(", ");
        let pending = format!("doggedly.pending_{n}");
        let unclaimed = format!("FROM {pending} WHERE worker = {UNCLAIMED} AND lane = s.lane");
        let fresh =
            format!("{unclaimed} AND due = {FRESH} AND job > s.after ORDER BY lane, due, job");
        let columns =
            "ctid AS place, job, members, size::bigint, coalesce(cardinality(members), 1) AS jobs";
        s.part("me", &format!("SELECT FROM doggedly.workers WHERE {FENCE} FOR UPDATE"));
        // Every row that is looked at is locked, so the limit goes by whether groups come next.
        let picked = format!(
            "SELECT place, job, members, is_sample, width_bucket(s.after, members) + 1 AS point,
                 least(s.count - jobs_before, ({CLAIM_BYTES} - bytes_before) / (size + 1) + 1)::int AS share
             FROM me, unnest({stretches}) AS s (lane, count, after, is_sample), LATERAL (
                 SELECT *, sum(jobs) OVER so_far - jobs AS jobs_before,
                     (sum(size * jobs) OVER so_far)::bigint - size * jobs AS bytes_before
                 FROM (
                     SELECT * FROM (
                         SELECT {columns} {unclaimed} AND NOT is_sample
                             AND due BETWEEN 0 AND (SELECT doggedly.clock())
                         ORDER BY due, job LIMIT s.count FOR UPDATE SKIP LOCKED) due
                     UNION ALL
                     SELECT * FROM (
                         SELECT {columns} {fresh}
                         LIMIT (SELECT CASE WHEN members IS NOT NULL THEN s.count / {GROUP_JOBS} + 2 END
                                {fresh} LIMIT 1)
                         FOR UPDATE SKIP LOCKED) fresh
                     LIMIT s.count
                 ) either WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
             ) sized WHERE jobs_before < s.count AND bytes_before < {CLAIM_BYTES}"
        );
        s.part("picked", &picked);
        let singles = format!(
            "UPDATE {pending} SET worker = $1, write = $2
             WHERE ctid = ANY (array(SELECT place FROM picked WHERE members IS NULL))
             RETURNING job, lane, due"
        );
        s.part("singles", &singles);
        s.part(
            "cut",
            "SELECT job, members[:share] AS taken, members[share + 1:] AS rest
             FROM picked WHERE members IS NOT NULL AND NOT is_sample
             UNION ALL
             SELECT job, taken, array(SELECT m FROM unnest(members) m WHERE m <> ALL (taken))
             FROM (SELECT job, members, array_agg(DISTINCT members[point]) AS taken
                   FROM picked WHERE members IS NOT NULL AND is_sample GROUP BY job, members) sampled",
        );
        let emptied = format!(
            "DELETE FROM {pending} p USING cut WHERE p.job = cut.job AND rest = '{{}}' RETURNING taken"
        );
        s.part("emptied", &emptied);
        let shortened = format!(
            "UPDATE {pending} p SET job = rest[cardinality(rest)], members = rest
             FROM cut WHERE p.job = cut.job AND rest <> '{{}}' RETURNING taken"
        );
        s.part("shortened", &shortened);
        // Only what was changed is ours: a row that another claim has just changed may be missed.
        let claimed =
            "array(SELECT unnest(taken) FROM (TABLE emptied UNION ALL TABLE shortened) groups)";
        let renewal = self.renewal(&mut s, claimed);
        s.part("renewed", &renewal);
        s.sql += " SELECT NULL, job, lane, due FROM singles
                   UNION ALL SELECT claimed, NULL, NULL, NULL FROM renewed";
        let rows = match self.apply(tables, &s)? {
            Some(rows) => rows,
            None => {
                let again = format!(
                    "SELECT NULL, job, lane, due FROM {pending}
                     WHERE worker = $1 AND worker > {UNCLAIMED} AND write = $2
                     UNION ALL SELECT claimed, NULL, NULL, NULL FROM doggedly.workers WHERE id = $1"
                );
                db.rows(&again, &[&self.worker, &(self.writes + 1)])?
            }
        };
        (self.writes, self.unsynced) = (self.writes + 1, Unsynced::default());
        let (mut due, mut fresh) = (Vec::new(), Vec::new());
        for row in rows {
            if let Some(members) = row.try_get::<_, Option<Vec<JobNumber>>>(0)? {
                self.holdings.unlisted.extend(&members);
                fresh.extend(members);
                continue;
            }
            match (row.try_get(3)?, row.try_get(1)?) {
                (FRESH, job) => fresh.push(job),
                (time, job) => due.push((time, job, row.try_get(2)?)),
            }
        }
        due.sort_unstable();
        fresh.sort_unstable();
        Ok(Taken { due: due.into_iter().map(|(_, job, lane)| (job, lane)).collect(), fresh })
    }

    /// Reads the jobs that [`Self::take`] took, and what is left in their lanes.
    pub fn read(
        &mut self,
        tables: Tables<'_>,
        claims: &[Claim],
        taken: &Taken,
    ) -> Outcome<Vec<Claimed>> {
        let Tables { db, n } = tables;
        let mut jobs = Vec::with_capacity(taken.due.len() + taken.fresh.len());
        if !taken.due.is_empty() {
            let select = format!(
                "SELECT job, t.lane, id, payload, line,
                     (SELECT saved FROM doggedly.pending_{n} WHERE job = t.job)
                 FROM unnest($1::bigint[], $2::bigint[]) WITH ORDINALITY AS t (job, lane, row)
                 JOIN doggedly.jobs_{n} USING (job) ORDER BY row"
            );
            let (numbers, lanes): (Vec<_>, Vec<_>) = taken.due.iter().copied().unzip();
            for row in db.rows(&select, &[&numbers, &lanes])? {
                let saved: Option<_> = row.try_get(5)?;
                jobs.push(claimed_job(&row, Some(saved.unwrap_or_default()))?);
            }
        }
        if !taken.fresh.is_empty() {
            let select = format!(
                "SELECT j.* FROM unnest($1::bigint[], $2::bigint[]) AS r (first, last), LATERAL (
                     SELECT job, lane, id, payload, line FROM doggedly.jobs_{n}
                     WHERE job BETWEEN first AND last OFFSET 0) j"
            );
            let (firsts, lasts): (Vec<_>, Vec<_>) =
                ranges(taken.fresh.iter().copied()).into_iter().unzip();
            let due = jobs.len();
            for row in db.rows(&select, &[&firsts, &lasts])? {
                jobs.push(claimed_job(&row, None)?);
            }
            jobs[due..].sort_by_key(|job| job.key.job);
        }
        if jobs.len() != taken.due.len() + taken.fresh.len() {
            return Err(damaged("a pending job is missing"));
        }
        let mut by_lane: HashMap<LaneNumber, Vec<ClaimedJob>> = HashMap::new();
        for job in jobs {
            by_lane.entry(job.key.lane).or_default().push(job);
        }
        let left = format!(
            "SELECT (SELECT job FROM doggedly.pending_{n} WHERE worker = {UNCLAIMED} AND lane = l.lane
                     AND due = {FRESH} ORDER BY due DESC, job DESC LIMIT 1),
                    (SELECT min(due) FROM doggedly.pending_{n} WHERE worker = {UNCLAIMED} AND lane = l.lane
                     AND due >= 0)
             FROM unnest($1::bigint[]) WITH ORDINALITY AS l (lane, row) ORDER BY row"
        );
        let lanes: Vec<_> = claims.iter().map(|claim| claim.lane).collect();
        let mut answers = Vec::with_capacity(claims.len());
        for (claim, left) in claims.iter().zip(db.rows(&left, &[&lanes])?) {
            let jobs = by_lane.remove(&claim.lane).unwrap_or_default();
            let more_fresh = left.try_get::<_, Option<JobNumber>>(0)?.is_some();
            match jobs.last() {
                _ if claim.pick != Pick::Next => None,
                Some(last) if last.key.fresh && more_fresh => {
                    self.cursors.insert(claim.lane, last.key.job)
                }
                _ if jobs.len() == claim.count => None,
                _ => self.cursors.remove(&claim.lane),
            };
            let next_due = left.try_get::<_, Option<i64>>(1)?.map(|due| self.skew.here(due));
            answers.push(Claimed { jobs, more_fresh, next_due });
        }
        Ok(answers)
    }
}

/// Of a row that begins `job, lane, id, payload, line`, with `saved` unless the job is fresh.
fn claimed_job(row: &Row, saved: Option<Vec<u8>>) -> Outcome<ClaimedJob> {
    Ok(ClaimedJob {
        key: Key { job: row.try_get(0)?, lane: row.try_get(1)?, fresh: saved.is_none() },
        id: row.try_get::<_, String>(2)?.into(),
        payload: Bytes::copy_from_slice(row.try_get(3)?),
        line: row.try_get::<_, i64>(4)?.cast_unsigned(),
        saved: saved.unwrap_or_default(),
    })
}

impl Tables<'_> {
    /// Numbers that are spread over the lane's fresh jobs.
    fn sample(self, claim: &Claim) -> Outcome<Vec<JobNumber>> {
        let Self { db, n } = self;
        let end = |job, order| {
            format!(
                "(SELECT {job} FROM doggedly.pending_{n} WHERE worker = {UNCLAIMED} AND lane = $1
                  AND due = {FRESH} ORDER BY due {order}, job {order} LIMIT 1)"
            )
        };
        let (first, last) = (end("coalesce(members[1], job)", "ASC"), end("job", "DESC"));
        let ends = &db.rows(&format!("SELECT {first}, {last}"), &[&claim.lane])?[0];
        Ok(match (ends.try_get(0)?, ends.try_get(1)?) {
            (Some(first), Some(last)) => sample_points(first, last, claim.count).collect(),
            _ => Vec::new(),
        })
    }
}
