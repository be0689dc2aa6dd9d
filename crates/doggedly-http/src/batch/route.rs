//! The way out of this machine: directly, or through a pool of proxies and never directly.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;

use doggedly_queue::{Control, Ended, Fate, Job};
use xxhash_rust::xxh3::xxh3_64;

use super::clients::Clients;
use super::step::Steps;
use crate::proxy::{Lease, Need, NoExit, Pool};

pub(super) enum Route {
    Direct(Box<Clients>),
    Proxied(Proxied),
}

pub(super) struct Proxied {
    pub pool: Pool,
    /// Stops the run when the pool has nothing left.
    control: Control,
    pub no_exit: OnceCell<NoExit>,
    /// The jobs whose last try failed, by the hash of their id.
    retrying: RefCell<HashSet<u64>>,
}

impl Proxied {
    pub fn new(pool: Pool, control: Control) -> Self {
        Self { pool, control, no_exit: OnceCell::new(), retrying: RefCell::default() }
    }

    /// Waits for an exit for the job's next try. If there will be none, the run is stopped.
    pub async fn take(&self, job: &Job, steps: &Steps<'_>) -> Option<Lease> {
        let retry = self.retrying.borrow().contains(&xxh3_64(job.id().as_bytes()));
        let step = steps.next(job, 1 + u32::from(retry));
        let need = step.as_ref().map_or_else(
            |_| Need::default(),
            |step| {
                Need::to(step.url())
                    .careful(!step.work.keyed && !step.work.is_idempotent(steps.policy))
            },
        );
        let taken = self.pool.take(need.retry(retry)).await.map_err(|no_exit| {
            self.no_exit.get_or_init(|| no_exit);
            self.control.stop();
        });
        taken.ok()
    }

    pub fn ended(&self, job: &Job, ended: &Ended) {
        let (mut retrying, job) = (self.retrying.borrow_mut(), xxh3_64(job.id().as_bytes()));
        match ended.fate {
            Fate::Retry { .. } => retrying.insert(job),
            Fate::Done | Fate::Stop(_) => retrying.remove(&job),
        };
    }
}
