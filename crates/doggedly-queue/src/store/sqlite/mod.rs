//! The store in a SQLite file: one worker, and any number of readers and producers.

mod checkpoint;
mod claim;
mod commit;
mod failures;
mod file;
mod flight;
mod load;
mod schema;

use std::io;
use std::path::{Path, PathBuf};

use doggedly_core::Tick;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Statement, params};

use self::checkpoint::Checkpoints;
use self::claim::Cursors;
use self::file::RunLock;
use self::flight::Flight;
use super::{
    Claim, Claimed, Commit, FailureVisitor, Header, Lane, LaneNumber, News, Order, Purpose, Put,
    QUEUE_LANE, ResultVisitor, Store, new_salt, stored_time,
};
use crate::counts::Tally;
use crate::error::{Result, StoreError};
use crate::job::{Filter, Retried};
use crate::load::{Input, Load, Loaded};
use crate::location::Location;

pub(super) struct Sqlite {
    // Fields drop in order: the file is left alone, then closed, and then another run may enter.
    checkpoints: Checkpoints,
    db: Connection,
    /// `None` for the temporary state.
    path: Option<PathBuf>,
    place: String,
    name: String,
    /// The batch's number, once it exists.
    number: Option<i64>,
    cursors: Cursors,
    flight: Flight,
    syncing: bool,
    /// A new file's header is not synced until it matters: without it, the log would be discarded.
    header_synced: bool,
    /// This run made the file, and so removes it again if it loads nothing.
    created: bool,
    working: bool,
    /// A batch holds the whole file for as long as it is open.
    file_lock: Option<RunLock>,
    /// A queue holds only its own name, and only while it is worked.
    queue_lock: Option<RunLock>,
}

/// An error that has yet to be told where it happened.
enum Fault {
    Sqlite(rusqlite::Error),
    Other(String),
    Known(StoreError),
}

type Outcome<T> = Result<T, Fault>;

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<rusqlite::types::FromSqlError> for Fault {
    fn from(error: rusqlite::types::FromSqlError) -> Self {
        damaged(error)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Known(error)
    }
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    Fault::Other(format!("the file is damaged ({error}); restore it, or remove it to start again"))
}

impl Fault {
    fn at(self, place: &str) -> StoreError {
        let cause = match self {
            Self::Known(error) => return error,
            Self::Other(cause) => cause,
            Self::Sqlite(error) => match error.sqlite_error_code() {
                Some(ErrorCode::DatabaseCorrupt) => return damaged(error).at(place),
                Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
                    format!("{error}; make room on the disk, then run the same command again")
                }
                Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly) => {
                    format!("{error}; check that you may write to the file and to its folder")
                }
                _ => error.to_string(),
            },
        };
        StoreError::Storage { place: place.into(), cause }
    }
}

/// Runs `body` as the file's only writer, and keeps all that it wrote or nothing.
fn write<T>(db: &Connection, body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    struct RollBack<'a>(&'a Connection);
    impl Drop for RollBack<'_> {
        fn drop(&mut self) {
            if !self.0.is_autocommit() {
                // If this fails too, SQLite rolls back when the file is next opened.
                let _ = self.0.execute_batch("ROLLBACK");
            }
        }
    }
    // rusqlite's transactions would parse these statements anew for every commit.
    db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
    let _unless_committed = RollBack(db);
    let value = body()?;
    db.prepare_cached("COMMIT")?.execute([])?;
    Ok(value)
}

/// Inserts many rows a statement. `bind` gets the index of a row's first parameter.
fn insert_rows<R>(
    db: &Connection,
    table_and_columns: &str,
    mut rows: &[R],
    mut bind: impl FnMut(&mut Statement<'_>, usize, &R) -> rusqlite::Result<()>,
) -> rusqlite::Result<()> {
    let columns = table_and_columns.split(',').count();
    for size in [64, 8, 1] {
        if rows.len() < size {
            continue;
        }
        let row = format!(",({}?)", "?,".repeat(columns - 1));
        // OR FAIL spares SQLite a journal for undoing the one statement; we undo the transaction.
        let sql =
            format!("INSERT OR FAIL INTO {table_and_columns} VALUES {}", &row.repeat(size)[1..]);
        let mut insert = db.prepare_cached(&sql)?;
        while let Some((group, rest)) = rows.split_at_checked(size) {
            for (index, row) in group.iter().enumerate() {
                bind(&mut insert, index * columns + 1, row)?;
            }
            insert.raw_execute()?;
            rows = rest;
        }
    }
    Ok(())
}

/// One batch's tables.
#[derive(Clone, Copy)]
struct Tables<'a> {
    db: &'a Connection,
    n: i64,
}

impl<'a> Tables<'a> {
    fn find(db: &'a Connection, name: &str) -> Outcome<Option<Self>> {
        let sql = "SELECT number FROM batches WHERE name = ?";
        Ok(db.query_row(sql, [name], |row| Ok(Self { db, n: row.get(0)? })).optional()?)
    }

    fn create(
        db: &'a Connection,
        name: &str,
        is_queue: bool,
        number: Option<i64>,
    ) -> Outcome<Self> {
        db.execute(
            "INSERT INTO batches (number, name, is_queue, salt) VALUES (?, ?, ?, ?)",
            params![number, name, is_queue, new_salt()],
        )?;
        let tables = Self { db, n: db.last_insert_rowid() };
        let tally = serde_json::to_string(&Tally::default()).map_err(damaged)?;
        db.execute("INSERT INTO tallies VALUES (?, 0, ?)", params![tables.n, tally])?;
        schema::create_batch(db, tables.n)?;
        if is_queue {
            schema::index_ids(db, tables.n)?;
            tables.lane_number("")?;
        }
        Ok(tables)
    }

    fn statement(self, sql: &str) -> rusqlite::Result<rusqlite::CachedStatement<'a>> {
        self.db.prepare_cached(sql)
    }

    fn lane_number(self, name: &str) -> Outcome<LaneNumber> {
        let n = self.n;
        let mut find = self.statement(&format!("SELECT lane FROM lanes_{n} WHERE name = ?"))?;
        Ok(match find.query_row([name], |row| row.get(0)).optional()? {
            Some(lane) => lane,
            None => self
                .statement(&format!("INSERT INTO lanes_{n} (name) VALUES (?)"))?
                .insert([name])?,
        })
    }

    fn revision_and_tally(self) -> Outcome<(i64, Tally)> {
        self.statement("SELECT revision, tally FROM tallies WHERE batch = ?")?
            .query_row([self.n], |row| Ok((row.get(0)?, row.get::<_, String>(1)?)))
            .map_err(Fault::from)
            .and_then(|(revision, text)| {
                Ok((revision, serde_json::from_str(&text).map_err(damaged)?))
            })
    }

    /// `announce` tells a running worker to look for jobs.
    fn count(self, change: &Tally, announce: bool) -> Outcome<()> {
        let (revision, mut tally) = self.revision_and_tally()?;
        tally += change;
        let tally = serde_json::to_string(&tally).map_err(damaged)?;
        self.statement("UPDATE tallies SET revision = ?, tally = ? WHERE batch = ?")?
            .execute(params![revision + i64::from(announce), tally, self.n])?;
        Ok(())
    }

    fn put(self, jobs: &[Put], now: Tick) -> Outcome<u64> {
        let n = self.n;
        let last: i64 = self
            .statement("SELECT last_job FROM batches WHERE number = ?")?
            .query_row([n], |row| row.get(0))?;
        let mut insert = self.statement(&format!(
            "INSERT OR IGNORE INTO jobs_{n} (job, id, lane, payload) VALUES (?, ?, {QUEUE_LANE}, ?)"
        ))?;
        let mut fresh =
            self.statement(&format!("INSERT INTO fresh_{n} VALUES ({QUEUE_LANE}, ?)"))?;
        let mut next = last + 1;
        for job in jobs {
            if insert.execute(params![next, job.id, job.payload])? == 0 {
                continue;
            }
            if job.delay.is_zero() {
                fresh.execute([next])?;
            } else {
                self.wait(next, QUEUE_LANE, stored_time(now + job.delay), schema::CLAIMABLE, &[])?;
            }
            next += 1;
        }
        let added = (next - 1 - last) as u64;
        if added > 0 {
            self.statement("UPDATE batches SET last_job = ? WHERE number = ?")?
                .execute([next - 1, n])?;
            self.count(&Tally::added(added), true)?;
        }
        Ok(added)
    }

    fn results(self, order: Order, visit: ResultVisitor<'_>) -> Outcome<()> {
        let n = self.n;
        let mut select = self.db.prepare(&match order {
            Order::Finished { skip } => format!(
                "SELECT id, result FROM results_{n} CROSS JOIN jobs_{n} USING (job)
                 WHERE number > {skip} ORDER BY number"
            ),
            // Sorting the numbers alone keeps the results out of the sorter's files.
            Order::Input => format!(
                "SELECT id, number FROM results_{n} CROSS JOIN jobs_{n} USING (job)
                 ORDER BY position, job"
            ),
        })?;
        let mut find =
            self.statement(&format!("SELECT result FROM results_{n} WHERE number = ?"))?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let id = row.get_ref(0)?.as_str()?;
            match order {
                Order::Finished { .. } => visit(id, row.get_ref(1)?.as_blob()?),
                Order::Input => find.query_row([row.get::<_, i64>(1)?], |found| {
                    Ok(visit(id, found.get_ref(0)?.as_blob()?))
                })?,
            }
            .map_err(StoreError::Output)?;
        }
        Ok(())
    }
}

impl Sqlite {
    pub fn open(path: Option<&Path>, purpose: Purpose<'_>) -> Result<Self> {
        let place = path.map_or(Location::Temporary, Location::from).to_string();
        Self::open_at(path, &place, purpose).map_err(|fault| fault.at(&place))
    }

    fn open_at(path: Option<&Path>, place: &str, purpose: Purpose<'_>) -> Outcome<Self> {
        let mut file_lock = None;
        let created = path.is_some_and(|path| !path.exists());
        let db = match path {
            None => file::open_temporary()?,
            Some(path) => {
                let may_create = !matches!(purpose, Purpose::Inspect(_));
                let (db, is_empty) = file::open(path, place, may_create)?;
                if let Purpose::Batch(_) = purpose {
                    file_lock = Some(RunLock::take(path, "-lock", place)?);
                }
                if is_empty {
                    file::initialise(&db, path)?;
                }
                file::configure(&db)?;
                db
            }
        };
        let existing = db
            .prepare("SELECT name, is_queue FROM batches ORDER BY name")?
            .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
            .collect::<Result<_, _>>()?;
        let name = purpose.choose(place, existing)?;
        let number = match (Tables::find(&db, &name)?, purpose) {
            (None, Purpose::Queue(_)) => Some(write(&db, || match Tables::find(&db, &name)? {
                Some(created_meanwhile) => Ok(created_meanwhile),
                None => Tables::create(&db, &name, true, None),
            })?),
            (found, _) => found,
        }
        .map(|tables| tables.n);
        Ok(Self {
            checkpoints: Checkpoints::default(),
            db,
            path: path.map(std::path::absolute).transpose()?,
            place: place.into(),
            name,
            number,
            cursors: Cursors::default(),
            flight: Flight::default(),
            syncing: false,
            header_synced: false,
            created,
            working: false,
            file_lock,
            queue_lock: None,
        })
    }

    /// Runs `body` on the batch. One that was never loaded is empty.
    fn read<T: Default>(&self, body: impl FnOnce(Tables<'_>) -> Outcome<T>) -> Result<T> {
        match self.number {
            Some(n) => body(Tables { db: &self.db, n }).map_err(|fault| fault.at(&self.place)),
            None => Ok(T::default()),
        }
    }

    fn write<T: Default>(&self, body: impl FnOnce(Tables<'_>) -> Outcome<T>) -> Result<T> {
        self.read(|tables| write(tables.db, || body(tables)))
    }

    /// While this is on, [`Checkpoints`] does what SQLite otherwise does within commits.
    fn own_checkpoints(&self, on: bool) -> Result<()> {
        let pages = if on { 0 } else { 1000 };
        let set = self.db.pragma_update(None, "wal_autocheckpoint", pages);
        set.map_err(|error| Fault::from(error).at(&self.place))
    }

    fn set_syncing(&mut self, sync: bool) -> Result<()> {
        if sync != self.syncing && self.path.is_some() {
            if !self.header_synced {
                self.read(|tables| Ok(checkpoint::flush(tables.db)?))?;
                self.header_synced = true;
            }
            let level = if sync { "FULL" } else { "NORMAL" };
            self.read(|tables| Ok(tables.db.pragma_update(None, "synchronous", level)?))?;
            self.syncing = sync;
        }
        Ok(())
    }
}

impl Drop for Sqlite {
    fn drop(&mut self) {
        let is_empty =
            || self.db.query_row("SELECT count(*) = 0 FROM batches", [], |row| row.get(0));
        if let (true, None, Some(lock)) = (self.created, self.number, &mut self.file_lock)
            && is_empty().unwrap_or(false)
        {
            lock.also_remove = self.path.take();
        }
    }
}

impl Store for Sqlite {
    fn header(&mut self) -> Result<Option<Header>> {
        self.read(|Tables { db, n }| {
            let sql = "SELECT meta, salt FROM batches WHERE number = ?";
            Ok(db.query_row(sql, [n], |row| {
                Ok(Some(Header { meta: row.get(0)?, salt: row.get(1)? }))
            })?)
        })
    }

    fn tally(&mut self) -> Result<Tally> {
        self.read(|tables| Ok(tables.revision_and_tally()?.1))
    }

    fn load(&mut self, load: &Load, input: &mut Input) -> Result<Loaded> {
        if self.working || (self.path.is_some() && self.file_lock.is_none()) {
            return Err(StoreError::InUse { place: self.place.clone() });
        }
        self.own_checkpoints(true)?;
        let (number, loaded) = write(&self.db, || load::run(&self.db, &self.name, load, input))
            .map_err(|fault| fault.at(&self.place))?;
        self.number = Some(number);
        if let Some(path) = &self.path {
            self.checkpoints.after_load(&self.db, path).map_err(|fault| fault.at(&self.place))?;
        }
        Ok(loaded)
    }

    fn put(&mut self, jobs: &[Put], now: Tick) -> Result<u64> {
        self.set_syncing(false)?;
        self.write(|tables| tables.put(jobs, now))
    }

    fn prune(&mut self) -> Result<u64> {
        self.write(|Tables { db, n }| {
            let delete = format!(
                "DELETE FROM jobs_{n} AS j
                 WHERE NOT EXISTS (SELECT 1 FROM fresh_{n} WHERE lane = j.lane AND job = j.job)
                     AND job NOT IN (SELECT job FROM waiting_{n})
                     AND job NOT IN (SELECT job FROM failed_{n})"
            );
            Ok(db.execute(&delete, [])? as u64)
        })
    }

    fn results(&mut self, order: Order, visit: ResultVisitor<'_>) -> Result<()> {
        self.read(|tables| tables.results(order, visit))
    }

    fn failures(&mut self, filter: &Filter, visit: FailureVisitor<'_>) -> Result<()> {
        self.read(|tables| tables.failures(filter, visit))
    }

    fn retry(&mut self, filter: &Filter) -> Result<Retried> {
        self.write(|tables| tables.retry(filter))
    }

    fn drop_failed(&mut self, filter: &Filter) -> Result<u64> {
        self.write(|tables| tables.drop_failed(filter))
    }

    fn join(&mut self) -> Result<bool> {
        if self.working {
            return Err(StoreError::InUse { place: self.place.clone() });
        }
        let lock = match (&self.path, &self.file_lock) {
            (Some(path), None) => self.read(|Tables { db, n }| {
                let sql = "SELECT is_queue FROM batches WHERE number = ?";
                let is_queue = db.query_row(sql, [n], |row| row.get(0))?;
                let suffix = if is_queue { format!("-lock-{n}") } else { "-lock".into() };
                RunLock::take(path, &suffix, &self.place).map(Some)
            })?,
            _ => None,
        };
        self.write(|tables| tables.recover())?;
        self.own_checkpoints(true)?;
        (self.cursors, self.flight) = Default::default();
        (self.working, self.queue_lock) = (true, lock);
        Ok(true)
    }

    fn lanes(&mut self, after: LaneNumber, count: usize) -> Result<Vec<Lane>> {
        self.read(|tables| tables.lanes(after, count))
    }

    fn claim(&mut self, claims: &[Claim], now: Tick) -> Result<Vec<Claimed>> {
        let mut cursors = std::mem::take(&mut self.cursors);
        let claimed = self.write(|tables| {
            claims.iter().map(|&claim| tables.claim(&mut cursors, claim, now)).collect()
        });
        self.cursors = cursors;
        claimed
    }

    fn commit(&mut self, commit: &Commit) -> Result<Vec<Lane>> {
        self.set_syncing(commit.sync)?;
        if let Some(path) = &self.path {
            let moved = self.checkpoints.before_commit(&self.db, path, commit);
            moved.map_err(|fault| fault.at(&self.place))?;
        }
        let (mut flight, keep_results) = (std::mem::take(&mut self.flight), self.path.is_some());
        let committed = self.write(|tables| {
            flight.record(tables, commit)?;
            tables.commit(commit, keep_results)
        });
        self.flight = flight;
        self.cursors.forget(commit);
        committed
    }

    fn news(&mut self) -> Result<News> {
        self.read(|tables| {
            let (revision, tally) = tables.revision_and_tally()?;
            Ok(News { revision, tally, workers: 1, lanes: Vec::new() })
        })
    }

    fn disown(&mut self) {
        std::mem::forget(std::mem::take(&mut self.checkpoints));
        [self.file_lock.take(), self.queue_lock.take()]
            .into_iter()
            .flatten()
            .for_each(RunLock::disown);
        // Closing would otherwise fold the log into the file if the parent has gone meanwhile.
        let _ = self.db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        if let Ok(nothing) = Connection::open_in_memory() {
            self.db = nothing;
        }
    }

    fn leave(&mut self) -> Result<()> {
        // The next worker releases our claims, as it must after a crash anyway.
        (self.working, self.queue_lock) = (false, None);
        self.own_checkpoints(false)
    }
}
