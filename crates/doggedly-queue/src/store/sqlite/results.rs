//! How a result is stored: without its copy of the job's payload, and in its row or the bulk file.

use std::collections::HashMap;

use bytes::Bytes;
use rusqlite::{OptionalExtension, Row, params};

use super::bulk::{Bulk, Place};
use super::fault::Skipped;
use super::{Outcome, Tables, damaged, insert_rows};
use crate::store::{Change, Commit, JobNumber, Order, ResultVisitor};

/// A shorter copy is not worth looking for.
pub(super) const SHORTEST_COPY: usize = 200;
/// How much of a result may come before its copy of the payload.
const BEFORE_COPY: usize = 8 << 10;
/// A copy is looked for by so many last bytes, in so many places. A search for more is far slower.
const SOUGHT_BYTES: usize = 32;
const MOST_CANDIDATES: usize = 8;

/// A result on its way into the store.
pub(super) struct NewResult {
    job: JobNumber,
    pub bytes: Bytes,
    /// Where it had a copy of the payload's end, which `bytes` lacks, and how long that was.
    copy: Option<(i64, i64)>,
    /// Where `bytes` are, if not in its row.
    pub place: Option<Place>,
}

/// Where the result has an end of the payload that is at least half of it, and how long that is.
fn find_copy(result: &[u8], payload: &[u8]) -> Option<(usize, usize)> {
    let (half, last) = (payload.len() / 2, &payload[payload.len() - SOUGHT_BYTES..]);
    let window = result[..result.len().min(BEFORE_COPY + payload.len())].get(half..)?;
    memchr::memmem::find_iter(window, last).take(MOST_CANDIDATES).find_map(|found| {
        let end = half + found + SOUGHT_BYTES;
        let length = common_end(&result[..end], payload);
        (length >= half).then_some((end - length, length))
    })
}

/// How many last bytes are the same in both.
fn common_end(one: &[u8], other: &[u8]) -> usize {
    let chunks = one.rchunks_exact(SOUGHT_BYTES).zip(other.rchunks_exact(SOUGHT_BYTES));
    let known = SOUGHT_BYTES * chunks.take_while(|(one, other)| one == other).count();
    let rest = one.iter().rev().skip(known).zip(other.iter().rev().skip(known));
    known + rest.take_while(|(one, other)| one == other).count()
}

impl Tables<'_> {
    /// The commit's results. `may_copy` says that a payload may be long enough to look for.
    pub(super) fn new_results(self, commit: &Commit, may_copy: bool) -> Outcome<Vec<NewResult>> {
        let mut results = Vec::with_capacity(commit.changes.len());
        for (key, change) in &commit.changes {
            let Change::Done(whole) = change else { continue };
            let mut result =
                NewResult { job: key.job, bytes: whole.clone(), copy: None, place: None };
            if may_copy
                && whole.len() >= SHORTEST_COPY
                && let Some((at, length)) = self.with_payload(key.job, |payload| {
                    (payload.len() >= SHORTEST_COPY).then(|| find_copy(whole, payload))?
                })?
            {
                result.bytes = [&whole[..at], &whole[at + length..]].concat().into();
                result.copy = Some((at as i64, length as i64));
            }
            results.extend((!whole.is_empty()).then_some(result));
        }
        Ok(results)
    }

    fn with_payload<T>(self, job: JobNumber, read: impl FnOnce(&[u8]) -> T) -> Outcome<T> {
        let select = format!("SELECT payload FROM jobs_{} WHERE job = ?", self.n);
        Ok(self
            .statement(&select)?
            .query_row([job], |row| Ok(read(row.get_ref(0)?.as_bytes()?)))?)
    }

    pub(super) fn insert_results(self, results: &[NewResult]) -> Outcome<()> {
        let table = format!("results_{} (job, result, copy_at, copy_bytes)", self.n);
        insert_rows(self.db, &table, results, |insert, at, result| {
            insert.raw_bind_parameter(at, result.job)?;
            match result.place {
                Some(place) => insert.raw_bind_parameter(at + 1, place.to_string()),
                None => insert.raw_bind_parameter(at + 1, &*result.bytes),
            }?;
            insert.raw_bind_parameter(at + 2, result.copy.map(|copy| copy.0))?;
            insert.raw_bind_parameter(at + 3, result.copy.map(|copy| copy.1))
        })?;
        results.iter().find_map(|it| it.place).map_or(Ok(()), |first| self.note_bulk(first))
    }

    pub(super) fn results(
        self,
        bulk: &Bulk,
        order: Order,
        visit: ResultVisitor<'_>,
    ) -> Outcome<()> {
        let (n, mut reader) = (self.n, Reader::new(self, bulk));
        let mut select = self.db.prepare(&match order {
            Order::Finished { skip } => format!(
                "SELECT r.*, id FROM results_{n} r CROSS JOIN jobs_{n} USING (job)
                 WHERE number > {skip} ORDER BY number"
            ),
            // Sorting the numbers alone keeps the results out of the sorter's files.
            Order::Input => format!(
                "SELECT number, id FROM results_{n} CROSS JOIN jobs_{n} USING (job)
                 ORDER BY position, job"
            ),
        })?;
        let (id_column, mut rows) = (select.column_count() - 1, select.query([])?);
        let mut skipped = Skipped::default();
        while let Some(row) = rows.next()? {
            let id = row.get_ref(id_column)?.as_str()?;
            let visited = match order {
                Order::Finished { .. } => reader.of_row(row).map(|result| visit(id, result)),
                Order::Input => reader.with(row.get(0)?, |result| visit(id, result)),
            };
            skipped.visited(id, visited)?;
        }
        skipped.finish()
    }

    /// The number of each job's result that lacks a copy of the payload.
    pub(super) fn results_with_copies(self) -> Outcome<HashMap<JobNumber, i64>> {
        let select =
            format!("SELECT job, number FROM results_{} WHERE copy_at IS NOT NULL", self.n);
        let mut select = self.db.prepare(&select)?;
        Ok(select.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
    }

    /// Stores such a result whole, if its job is about to get a payload other than its own.
    pub(super) fn restore_copy(
        self,
        bulk: &Bulk,
        (job, number): (JobNumber, i64),
        payload: &[u8],
    ) -> Outcome<()> {
        if self.with_payload(job, |old| old != payload)? {
            let whole = Reader::new(self, bulk).with(number, <[u8]>::to_vec)?;
            self.statement(&format!(
                "UPDATE results_{} SET result = ?, copy_at = NULL, copy_bytes = NULL WHERE number = ?",
                self.n
            ))?
            .execute(params![whole, number])?;
        }
        Ok(())
    }
}

/// Gives results as they were committed.
pub(super) struct Reader<'a> {
    tables: Tables<'a>,
    bulk: &'a Bulk,
    select: String,
    stored: Vec<u8>,
    whole: Vec<u8>,
}

impl<'a> Reader<'a> {
    pub fn new(tables: Tables<'a>, bulk: &'a Bulk) -> Self {
        let select = format!("SELECT * FROM results_{} WHERE number = ?", tables.n);
        Self { tables, bulk, select, stored: Vec::new(), whole: Vec::new() }
    }

    pub fn with<T>(&mut self, number: i64, read: impl FnOnce(&[u8]) -> T) -> Outcome<T> {
        let mut select = self.tables.statement(&self.select)?;
        let found = select.query_row([number], |row| Ok(self.of_row(row).map(read))).optional()?;
        found.ok_or_else(|| damaged("a result is missing"))?
    }

    /// Of a row that begins with all of the table's columns, which in version 1 are three.
    fn of_row<'r>(&'r mut self, row: &'r Row<'_>) -> Outcome<&'r [u8]> {
        let stored = self.bulk.result(row.get_ref(2)?, &mut self.stored)?;
        let at = if row.as_ref().column_count() > 4 { row.get::<_, Option<i64>>(3)? } else { None };
        let Some(at) = at else { return Ok(stored) };
        let (length, whole) = (row.get::<_, i64>(4)? as usize, &mut self.whole);
        whole.clear();
        let joined = self.tables.with_payload(row.get(1)?, |payload| {
            let (before, after) = stored.split_at_checked(at as usize)?;
            let copy = &payload[payload.len().checked_sub(length)?..];
            [before, copy, after].iter().for_each(|part| whole.extend_from_slice(part));
            Some(())
        })?;
        joined.map(|()| &whole[..]).ok_or_else(|| damaged("a result does not fit its job"))
    }
}
