//! A named set of jobs that comes from one input.

use std::collections::HashSet;
use std::io;

use crate::cost::Cost;
use crate::counts::Counts;
use crate::error::Result;
use crate::job::{FailedJob, Filter, JobKey, Replaced, Retried, Settled, digest};
use crate::load::{Load, Loader, OnChange, Review};
use crate::location::Location;
use crate::store::{Adoption, Damage, Order, Purpose, SharedStore};
use crate::worker::held::{restarted, resumed};

/// A named set of durable jobs with their results and their failure queue.
///
/// Every method blocks, except [`work`](Self::work). Clones share one connection, so a visitor
/// must not call back into its batch.
#[derive(Clone)]
pub struct Batch {
    pub(crate) store: SharedStore,
}

impl Batch {
    /// Opens a batch to load and work it, creating the file or the schema if need be.
    ///
    /// A file is locked against other runs until the last clone is dropped.
    pub fn open(location: &Location, name: &str) -> Result<Self> {
        Self::open_mending(location, name, std::iter::empty()).map(|(batch, _)| batch)
    }

    /// The same, with copies of its results, each after its job's id. They are read only if stored
    /// results turn out to be damaged.
    pub fn open_mending(
        location: &Location,
        name: &str,
        mut copies: impl Iterator<Item = io::Result<(String, Vec<u8>)>>,
    ) -> Result<(Self, Damage)> {
        let store = SharedStore::open(location, Purpose::Batch(name))?;
        let damage = store.lock().mend(&mut copies)?;
        Ok((Self { store }, damage))
    }

    /// Opens a batch or a queue that exists, also while it is being worked. Without a name there
    /// must be exactly one.
    pub fn inspect(location: &Location, name: Option<&str>) -> Result<Self> {
        SharedStore::open(location, Purpose::Inspect(name)).map(|store| Self { store })
    }

    /// The [`Load::meta`] of the last load, if there was one.
    pub fn meta(&self) -> Result<Option<String>> {
        Ok(self.store.lock().header()?.map(|header| header.meta))
    }

    /// Random bytes drawn by the first load, and again by a fresh one. With a job's id they make
    /// an idempotency key that no other batch shares.
    pub fn salt(&self) -> Result<[u8; 16]> {
        let header = self.store.lock().header()?;
        Ok(header.ok_or_else(|| io::Error::other("a batch has no salt until it is loaded"))?.salt)
    }

    /// Starts to replace the batch's input. Other methods wait until the loader is gone.
    ///
    /// Jobs are matched with earlier loads by id and keep their state, wherever they now stand.
    pub fn load(&self, load: Load) -> Loader {
        self.load_with(load, OnChange::Refuse, None)
    }

    /// The same, saying what becomes of a known id whose fingerprint has changed. `review` sees
    /// the jobs of each [`Turn`](crate::Turn), in that order, and may refuse the load with a message.
    pub fn load_with(&self, load: Load, on_change: OnChange, review: Option<Review>) -> Loader {
        Loader::start(self.store.clone(), load, on_change, review)
    }

    /// Makes jobs done with results, each after its job's id, that were kept elsewhere, and says how
    /// many. `accepts` sees the payload of each that is pending or failed; the rest are passed over.
    pub fn adopt(
        &self,
        mut results: impl Iterator<Item = io::Result<(String, Vec<u8>)>>,
        mut accepts: impl FnMut(&[u8]) -> bool,
    ) -> Result<u64> {
        self.store.lock().adopt(&mut results, &mut accepts, Adoption::Unknown)
    }

    /// Makes failed jobs done with results made from their [kept responses](crate::Details::response),
    /// and says how many. `uncounted` is what those cost, beyond what was counted when they came.
    pub fn accept(
        &self,
        mut results: impl Iterator<Item = io::Result<(String, Vec<u8>)>>,
        uncounted: Cost,
    ) -> Result<u64> {
        self.store.lock().adopt(&mut results, &mut |_| true, Adoption::Rejected(uncounted))
    }

    /// How the batch stands.
    pub fn counts(&self) -> Result<Counts> {
        Ok(Counts::from(&self.store.lock().tally()?))
    }

    /// Readies the batch for [successors](crate::Successor), and makes pending those that are among
    /// the first `most` jobs of their row. Says how many are still withheld.
    pub fn allow_pages(&self, most: u32) -> Result<u64> {
        self.store.lock().allow_pages(most)
    }

    /// Visits the id and the result of each job that is done.
    pub fn results(
        &self,
        order: Order,
        mut visit: impl FnMut(&str, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        self.store.lock().results(order, &mut visit)
    }

    /// Visits the jobs that are done or failed, in the order of the input.
    pub fn settled(&self, mut visit: impl FnMut(Settled) -> io::Result<()>) -> Result<()> {
        self.store.lock().settled(&mut visit)
    }

    /// Starts done or failed jobs again, with fresh attempts and these
    /// [`writes`](crate::Attempt::writes), and says how many. Their results are taken back, and all
    /// the jobs that they led to are forgotten, which is refused during a run.
    pub fn redo(&self, jobs: &[JobKey], writes: &[u8]) -> Result<u64> {
        match &jobs.iter().map(|job| job.0).collect::<Vec<_>>()[..] {
            [] => Ok(0),
            jobs => self.store.lock().redo(jobs, &restarted(writes)),
        }
    }

    /// The results that were taken back, so that a copy of them can be told from a stranger's.
    pub fn replaced(&self) -> Result<Replaced> {
        let digests = self.store.lock().replaced()?;
        let mut digests: HashSet<_> = digests.into_iter().map(i64::cast_unsigned).collect();
        if !digests.is_empty() {
            // A job may have come to the very same result again.
            self.results(Order::Finished { skip: 0 }, |_, result| {
                digests.remove(&digest(result));
                Ok(())
            })?;
        }
        Ok(Replaced(digests))
    }

    /// What [`set_mark`](Self::set_mark) was last given, unless a result has been taken back since.
    pub fn mark(&self) -> Result<Option<String>> {
        self.store.lock().mark()
    }

    /// Stores a text by which a copy of the results so far can be recognised without reading it.
    pub fn set_mark(&self, mark: &str) -> Result<()> {
        self.store.lock().set_mark(mark)
    }

    /// Visits the failure queue, in the order in which its jobs were first added.
    pub fn failures(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(FailedJob) -> io::Result<()>,
    ) -> Result<()> {
        self.store.lock().failures(filter, &mut visit)
    }

    /// Makes failed jobs pending, with fresh attempts. Those that stopped as `unsafe` must be
    /// named by id or by that reason.
    pub fn retry(&self, filter: &Filter) -> Result<Retried> {
        self.store.lock().retry(filter)
    }

    /// Makes these failed jobs pending, each to go on from its [`resume`](crate::Job::resume), and
    /// says how many.
    pub fn resume(
        &self,
        ids: Vec<String>,
        resumes: impl Iterator<Item = io::Result<Vec<u8>>>,
    ) -> Result<u64> {
        if ids.is_empty() {
            return Ok(0);
        }
        let filter = Filter { ids, ..Filter::default() };
        let mut states =
            filter.ids.iter().zip(resumes).map(|(id, resume)| Ok((id.clone(), resumed(&resume?))));
        Ok(self.store.lock().resume(&filter, &mut states)?.retried)
    }

    /// Takes jobs out of the failure queue for good, and says how many. Their ids stay known, so
    /// the same input does not send them again.
    pub fn drop_failed(&self, filter: &Filter) -> Result<u64> {
        self.store.lock().drop_failed(filter)
    }
}
