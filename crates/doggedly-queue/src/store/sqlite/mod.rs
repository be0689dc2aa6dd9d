//! The store in a SQLite file: one worker, and any number of readers and producers.

mod arrivals;
mod bulk;
mod checkpoint;
mod claim;
mod commit;
mod failures;
mod fault;
mod file;
mod flight;
mod load;
mod lock;
mod log;
mod notes;
mod raw;
mod redo;
mod reports;
mod results;
mod schema;
mod successors;
mod tables;

use std::path::{Path, PathBuf};

use doggedly_core::Tick;
use rusqlite::Connection;
use rusqlite::config::DbConfig;

use self::bulk::Bulk;
use self::checkpoint::Checkpoints;
use self::claim::Cursors;
use self::fault::{Fault, Outcome, damaged};
use self::flight::Flight;
use self::lock::RunLock;
use self::log::Log;
use self::notes::Note;
use self::results::{NewResult, SHORTEST_COPY};
use self::tables::{Tables, insert_rows, snapshot, write};
use super::{
    Accepts, Adoption, Adoptions, Change, Claim, Claimed, Commit, Committed, Damage,
    FailureVisitor, Header, Lane, LaneNumber, News, Order, Purpose, Put, ResultVisitor,
    SettledVisitor, Store,
};
use crate::counts::Tally;
use crate::error::{Result, StoreError};
use crate::job::{Filter, Retried};
use crate::load::{Input, Load, Loaded};
use crate::location::Location;

/// About what a row takes besides its payload or result.
const ROW_BYTES: usize = 64;

/// About what admitting a job rewrites: at most the page that its row is on.
const ADMISSION_BYTES: usize = 512;

pub(super) struct Sqlite {
    // Fields drop in order: the file is closed, and then another run may enter.
    db: Connection,
    checkpoints: Checkpoints,
    /// `None` for the temporary state.
    path: Option<PathBuf>,
    place: String,
    name: String,
    /// The batch's number, once it exists.
    number: Option<i64>,
    bulk: Bulk,
    /// Whether a commit of this run had to outlast a power cut.
    has_synced: bool,
    /// Whether a claimed job was so long that its result may repeat it.
    has_long_jobs: bool,
    cursors: Cursors,
    flight: Flight,
    /// While a file is being worked.
    log: Option<Log>,
    /// Why no more attempts may start, until the next commit has said so.
    refusal: Option<Fault>,
    /// This run made the file, and so removes it again if it loads nothing.
    created: bool,
    working: bool,
    /// A batch holds the whole file for as long as it is open.
    file_lock: Option<RunLock>,
    /// A queue holds only its own name, and only while it is worked.
    queue_lock: Option<RunLock>,
}

impl Sqlite {
    pub fn open(path: Option<&Path>, purpose: Purpose<'_>) -> Result<Self> {
        let place = path.map_or(Location::Temporary, Location::from).to_string();
        Self::open_at(path, &place, purpose).map_err(|fault| fault.at(&place))
    }

    /// The temporary state makes its file only when its cache, or a sort, overflows.
    pub fn never_on_disk(self) -> Result<Self> {
        let set =
            self.db.execute_batch("PRAGMA cache_size = -1000000000; PRAGMA temp_store = MEMORY");
        set.map_err(|error| Fault::from(error).at(&self.place))?;
        Ok(self)
    }

    fn open_at(path: Option<&Path>, place: &str, purpose: Purpose<'_>) -> Outcome<Self> {
        let (mut file_lock, mut created) = (None, false);
        let db = match path {
            None => file::open_temporary()?,
            Some(path) => {
                let may_create = !matches!(purpose, Purpose::Inspect(_));
                file::check(path, place)?;
                // Before anything is opened: SQLite deletes a log that it finds beside an empty file.
                if let Purpose::Batch(_) = purpose {
                    file_lock = Some(RunLock::take(path, "-lock", place)?);
                }
                created = may_create && file::create(path)?;
                file_lock.as_mut().map(|lock| lock.extend_to(path, place)).transpose()?;
                let (db, version) = file::open(path, place, may_create)?;
                if version == 0 {
                    file::initialise(&db, path, matches!(purpose, Purpose::Queue(_)))?;
                }
                file::configure(&db)?;
                if file_lock.is_some() && version > 0 {
                    log::take_over(&db, path);
                }
                // Looking at an old file leaves it to the version that wrote it.
                if may_create && (1..schema::VERSION).contains(&version) {
                    file::bring_up_to_date(&db)?;
                }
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
            bulk: Bulk::of(path, number)?,
            has_synced: false,
            has_long_jobs: false,
            cursors: Cursors::default(),
            flight: Flight::default(),
            log: None,
            refusal: None,
            created,
            working: false,
            file_lock,
            queue_lock: None,
        })
    }

    /// Runs `body` on the batch. One that was never loaded is empty.
    fn read<T: Default>(&self, body: impl FnOnce(Tables<'_>) -> Outcome<T>) -> Result<T> {
        match self.number {
            Some(n) => body(Tables { db: &self.db, n }).map_err(|fault| self.report_fault(fault)),
            None => Ok(T::default()),
        }
    }

    /// Has the next run mend any damage, which may have left the file's length and times as they were.
    fn report_fault(&self, fault: Fault) -> StoreError {
        if let (Fault::Damaged(..), Some(n)) = (&fault, self.number) {
            // A reader may not be allowed to write.
            let _ = Tables { db: &self.db, n }.add_note(Note::Damaged, true);
        }
        fault.at(&self.place)
    }

    fn write<T: Default>(&self, body: impl FnOnce(Tables<'_>) -> Outcome<T>) -> Result<T> {
        self.read(|tables| write(tables.db, || body(tables)))
    }

    /// While this is on, [`Checkpoints`] does what SQLite otherwise does within commits.
    fn own_checkpoints(&self, on: bool) -> Result<()> {
        file::checkpoint_within_commits(&self.db, !on).map_err(|fault| fault.at(&self.place))
    }

    fn commit_to(&mut self, n: i64, commit: &mut Commit) -> Outcome<Committed> {
        let mut results = match self.path {
            Some(_) => Tables { db: &self.db, n }.new_results(commit, self.has_long_jobs)?,
            None => Vec::new(),
        };
        self.bulk.append(commit, &mut results);
        self.has_synced |= commit.sync;
        if let Some(log) = self.log.as_mut().filter(|_| self.has_synced) {
            log.always_allocate();
        }
        // Not afterwards, where a failure would leave attempts written ahead that never left.
        let allowed = self.starts_allowed(commit, &results).unwrap_or_else(|fault| {
            self.refusal = Some(fault);
            0
        });
        commit.truncate_starts(allowed);
        let tables = Tables { db: &self.db, n };
        let moved_to = write(&self.db, || {
            let ended = commit.changes.iter().map(|(key, _)| key.job);
            self.flight.record(tables, ended, &commit.starts)?;
            tables.commit(commit, &results)
        })?;
        self.cursors.forget(commit);
        if let Some(log) = self.log.as_mut().filter(|_| commit.sync && allowed > 0)
            && let Err(fault) = self.bulk.sync(tables).and_then(|()| log.sync(&self.db))
        {
            // If this fails too, the attempts count as having died.
            let _ = write(&self.db, || {
                self.flight.record(tables, commit.starts.iter().map(|(job, _)| *job), &[])?;
                tables.count(&Tally { requests: -(allowed as i64), ..Tally::default() }, false)
            });
            commit.truncate_starts(0);
            self.refusal = Some(fault);
        }
        Ok(Committed { moved_to, refusal: self.refusal.take().map(|fault| fault.at(&self.place)) })
    }

    /// How many of the commit's attempts may start: those whose outcomes there is room for.
    fn starts_allowed(&mut self, commit: &Commit, results: &[NewResult]) -> Outcome<usize> {
        let (mut bytes, mut ended) = (commit.changes.len() * ROW_BYTES, 0);
        for (key, change) in &commit.changes {
            ended += usize::from(self.flight.contains(key.job));
            let result = match change {
                Change::Done(result) => Some(result),
                Change::Fail(failed) => failed.details.response.as_ref(),
                _ => None,
            };
            if let (Some(result), Some(log)) = (result, &mut self.log) {
                // Wherever this one went, the next goes to the log if the bulk file cannot take it.
                log.count_result(result.len());
                bytes += if let Change::Fail(_) = change { result.len() } else { 0 };
            }
        }
        bytes +=
            results.iter().filter(|it| it.place.is_none()).map(|it| it.bytes.len()).sum::<usize>();
        // Each has a row, and an entry in two indexes.
        let successors = commit.successors.iter().map(|(_, job)| job.payload.len() + job.id.len());
        bytes += successors.map(|length| length + ADMISSION_BYTES).sum::<usize>();
        let (running, starts) = (self.flight.count().saturating_sub(ended), commit.starts.len());
        let allowed = match (running, starts) {
            _ if self.refusal.is_some() => 0,
            // With nothing to wait for, a disk that has no room for one attempt ends the run.
            (0, 1..) => 1 + self.make_room(bytes, 1, starts - 1)?,
            // Results may prove larger than was thought. Those in flight then go first.
            (_, 1..) => match self.make_room(bytes, running, starts) {
                Err(Fault::NoRoom(_)) => 0,
                more => more?,
            },
            // These outcomes had their room reserved.
            (_, 0) => self.make_room(bytes, running, 0).unwrap_or(0),
        };
        Ok(allowed)
    }

    /// Readies the log for so many bytes of rows, the outcomes of the attempts that are `running`,
    /// and those of up to so many `more`. Says how many more.
    fn make_room(&mut self, bytes: usize, running: usize, more: usize) -> Outcome<usize> {
        let Some(log) = &mut self.log else { return Ok(more) };
        self.checkpoints.before_write(&self.db, log, bytes)?;
        Ok(log.reserve(&self.db, bytes, (running, running + more))? - running)
    }
}

impl Drop for Sqlite {
    fn drop(&mut self) {
        // The log stays if it could not be moved, so nothing is lost.
        if self.checkpoints.finish(&self.db).is_ok()
            && let (Some(path), Some(_), Some(_)) = (&self.path, self.number, &self.file_lock)
        {
            let _ = self.checkpoints.fill_new_file(&self.db, path);
        }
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
        self.read(|tables| {
            snapshot(tables.db, || {
                let (_, mut tally) = tables.revision_and_tally()?;
                tally += &Tally::added(tables.arrivals()?);
                Ok(tally)
            })
        })
    }

    fn load(&mut self, load: &Load, input: &mut Input) -> Result<Loaded> {
        if self.working || (self.path.is_some() && self.file_lock.is_none()) {
            return Err(StoreError::InUse { place: self.place.clone() });
        }
        self.own_checkpoints(true)?;
        let (number, loaded) =
            write(&self.db, || load::run(&self.db, &self.bulk, &self.name, load, input))
                .map_err(|fault| self.report_fault(fault))?;
        if self.number.replace(number).is_none() || load.fresh {
            let bulk = Bulk::of(self.path.as_deref(), self.number);
            self.bulk = bulk.map_err(|error| Fault::from(error).at(&self.place))?;
            self.bulk.remove();
        }
        if let Some(path) = &self.path {
            self.checkpoints.after_load(&self.db, path).map_err(|fault| fault.at(&self.place))?;
        }
        Ok(loaded)
    }

    fn adopt(
        &mut self,
        results: Adoptions<'_>,
        accepts: Accepts<'_>,
        adoption: Adoption,
    ) -> Result<u64> {
        if self.working || (self.path.is_some() && self.file_lock.is_none()) {
            return Err(StoreError::InUse { place: self.place.clone() });
        }
        self.write(|tables| tables.adopt(results, accepts, adoption))
    }

    fn allow_pages(&mut self, most: u32) -> Result<u64> {
        self.write(|tables| tables.allow_pages(most))
    }

    fn put(&mut self, jobs: &[Put], now: Tick) -> Result<u64> {
        let bytes = jobs.iter().map(|job| ROW_BYTES + job.payload.len()).sum();
        self.make_room(bytes, self.flight.count(), 0).map_err(|fault| fault.at(&self.place))?;
        match jobs {
            [job] if job.delay.is_zero() => self.read(|tables| tables.put(jobs, now)),
            _ => self.write(|tables| tables.put(jobs, now)),
        }
    }

    fn prune(&mut self) -> Result<u64> {
        self.write(|tables| tables.prune())
    }

    fn results(&mut self, order: Order, visit: ResultVisitor<'_>) -> Result<()> {
        self.read(|tables| tables.results(&self.bulk, order, visit))
    }

    fn failures(&mut self, filter: &Filter, visit: FailureVisitor<'_>) -> Result<()> {
        self.read(|tables| tables.failures(filter, visit))
    }

    fn settled(&mut self, visit: SettledVisitor<'_>) -> Result<()> {
        self.read(|tables| snapshot(tables.db, || tables.settled(&self.bulk, visit)))
    }

    fn redo(&mut self, jobs: &[super::JobNumber], saved: &[u8]) -> Result<u64> {
        self.read(|tables| file::bring_up_to_date(tables.db))?;
        self.write(|tables| {
            let led_to = tables.descendants(jobs)?;
            // A run would go on with the jobs that are forgotten.
            let _lock = match (&self.path, &self.file_lock) {
                (Some(path), None) if !led_to.is_empty() => {
                    Some(RunLock::take(path, "-lock", &self.place)?)
                }
                _ => None,
            };
            tables.redo(&self.bulk, jobs, &led_to, saved)
        })
    }

    fn replaced(&mut self) -> Result<Vec<i64>> {
        self.read(|tables| tables.replaced())
    }

    fn mark(&mut self) -> Result<Option<String>> {
        self.read(|tables| tables.note(Note::Mark))
    }

    fn set_mark(&mut self, mark: &str) -> Result<()> {
        self.write(|tables| tables.set_note(Note::Mark, mark))
    }

    fn mend(&mut self, copies: Adoptions<'_>) -> Result<Damage> {
        let Some(n) = self.number else { return Ok(Damage::default()) };
        self.bulk.mend(Tables { db: &self.db, n }, copies).map_err(|fault| fault.at(&self.place))
    }

    fn retry(&mut self, filter: &Filter) -> Result<Retried> {
        self.write(|tables| tables.retry(filter))
    }

    fn resume(&mut self, filter: &Filter, states: Adoptions<'_>) -> Result<Retried> {
        self.write(|tables| tables.resume(filter, states))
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
                let mut lock = RunLock::take(path, &suffix, &self.place)?;
                lock.extend_to(path, &self.place).map(|()| Some(lock))
            })?,
            _ => None,
        };
        if self.path.is_some() {
            // A copy that another tool made of the file may have lost its log.
            self.read(|tables| file::keep_log(tables.db))?;
        }
        if let (Some(path), Some(_)) = (&self.path, &lock) {
            log::take_over(&self.db, path);
        }
        self.write(|tables| tables.recover())?;
        if let (Some(n), Some(_)) = (self.number, &self.file_lock) {
            self.bulk.begin(Tables { db: &self.db, n }).map_err(|fault| fault.at(&self.place))?;
        }
        self.own_checkpoints(true)?;
        self.log = self
            .read(|tables| self.path.as_ref().map(|path| Log::open(tables.db, path)).transpose())?;
        (self.cursors, self.flight, self.refusal, self.has_synced) = Default::default();
        (self.working, self.queue_lock) = (true, lock);
        Ok(true)
    }

    fn lanes(&mut self, after: LaneNumber, count: usize) -> Result<Vec<Lane>> {
        self.read(|tables| tables.lanes(after, count))
    }

    fn claim(&mut self, claims: &[Claim], now: Tick) -> Result<Vec<Claimed>> {
        let mut cursors = std::mem::take(&mut self.cursors);
        let claimed: Result<Vec<_>> = self.write(|tables| {
            claims.iter().map(|&claim| tables.claim(&mut cursors, claim, now)).collect()
        });
        self.cursors = cursors;
        let mut jobs = claimed.iter().flatten().flat_map(|claimed: &Claimed| &claimed.jobs);
        self.has_long_jobs |=
            self.file_lock.is_some() && jobs.any(|job| job.payload.len() >= SHORTEST_COPY);
        claimed
    }

    fn commit(&mut self, commit: &mut Commit) -> Result<Committed> {
        let Some(n) = self.number else { return Ok(Committed::default()) };
        self.commit_to(n, commit).map_err(|fault| fault.at(&self.place))
    }

    fn news(&mut self) -> Result<News> {
        if let Some(log) = &mut self.log
            && let Err(fault) = log
                .refresh(&self.db, &mut self.checkpoints)
                .and_then(|()| if log.is_detached() { Ok(()) } else { self.bulk.keep_name() })
        {
            self.refusal = Some(fault);
        }
        let arrivals =
            self.read(|tables| tables.arrivals())?.min(arrivals::ADMITTED_AT_ONCE as u64);
        if arrivals > 0 {
            // They must not take the room of the outcomes to come.
            let running = self.flight.count();
            if self.make_room(arrivals as usize * ADMISSION_BYTES, running, 0).is_ok()
                || running == 0
            {
                self.write(|tables| tables.admit())?;
            }
        }
        self.read(|tables| {
            let (revision, tally) = tables.revision_and_tally()?;
            Ok(News { revision, tally, workers: 1, lanes: Vec::new() })
        })
    }

    fn report(&mut self, text: &str) -> Result<()> {
        self.write_report(text)
    }

    fn reports(&mut self) -> Result<Vec<super::Reported>> {
        self.read_reports()
    }

    fn disown(&mut self) {
        std::mem::forget(std::mem::take(&mut self.checkpoints));
        (self.log, self.bulk) = Default::default();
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
        let log = self.log.take().inspect(|log| log.release(&self.db)).filter(|_| self.has_synced);
        (self.working, self.queue_lock) = (false, None);
        let Some(n) = self.number else { return self.own_checkpoints(false) };
        // The outcomes of writes cannot be had again.
        let synced = (self.bulk.end(Tables { db: &self.db, n }, self.has_synced))
            .and(log.map_or(Ok(()), |mut log| log.sync(&self.db)));
        self.checkpoints.finish(&self.db).map_err(|fault| fault.at(&self.place))?;
        self.own_checkpoints(false)?;
        synced.map_err(|fault| fault.at(&self.place))
    }
}
