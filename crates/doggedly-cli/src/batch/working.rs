//! Working a loaded batch, whether its jobs are requests or commands.

use std::io::{self, IsTerminal};
use std::num::NonZeroU32;

use anyhow::Context;
use doggedly_core::{Kind, Policy, Reason};
use doggedly_http::batch::{Altered, ResultsError};
use doggedly_http::client::Log;
use doggedly_queue::scheduler::{Halt, Limits, Trouble};
use doggedly_queue::{Batch, Control, Counts, Filter, Handler, Options, StoreError};
use tokio::runtime::Runtime;

use super::JobArgs;
use super::ending::Ending;
use super::halts::Halted;
use super::output::Output;
use super::places::{Places, Results};
use super::watch::watch;
use crate::common::Signals;

/// What a run must know of its jobs, beside how to make an attempt.
pub trait Driver {
    /// What messages call one attempt.
    const UNIT: &str;

    /// Kinds of failure whose names alone would mislead here, each with what it stands for.
    const KINDS: &[(Kind, &str)] = &[];

    fn handler(&self) -> &impl Handler;

    /// Whether the flags or its row call the job with this payload idempotent.
    fn is_marked_idempotent(&self, payload: &[u8]) -> bool;

    /// Whether it may be done again unasked, when only the results file knows that it is done.
    fn is_harmless(&self, payload: &[u8]) -> bool;

    fn halted(&self, lane: &str, halt: &Halt) -> Halted;

    /// The results of this run that differ from what came.
    fn altered(&self) -> Altered;

    /// How many bytes this run has received for files of their own, if it saves any.
    fn saved_bytes(&self) -> Option<u64> {
        None
    }

    /// What the last failed attempt said, if only this can tell the user why jobs wait.
    fn last_failure(&self) -> Option<String> {
        None
    }

    /// The halts that stopped every lane.
    fn other_halts(&self, _counts: &Counts, _reached_max_cost: bool) -> Vec<Halted> {
        Vec::new()
    }

    /// Says what was not followed. Returns how many jobs are withheld, and whether that leaves the
    /// batch unfinished. `is_whole`: this run made all of the batch's results, and there are some.
    fn tell_unfollowed(&self, _batch: &Batch, _repeats: u64, _is_whole: bool) -> (u64, bool) {
        (0, false)
    }
}

pub struct Working<'a> {
    pub args: &'a JobArgs,
    pub places: &'a Places,
    pub batch: &'a Batch,
    pub control: &'a Control,
    pub log: Option<&'a Log>,
}

impl Working<'_> {
    /// Works until no job is left or the run must end, and tells `ending` how it went. Says whether
    /// the work could begin.
    pub fn run(
        &self,
        driver: &impl Driver,
        options: Options,
        mut output: Output,
        runtime: &Runtime,
        ending: &mut Ending,
    ) -> anyhow::Result<bool> {
        let Self { args, places, batch, control, log } = *self;
        let sink = match output.begin(batch, driver, args, ending.accepted) {
            Ok(sink) => sink,
            // The same command would meet these again.
            Err(
                error @ (ResultsError::StateIsOlder(..)
                | ResultsError::DamagedLine(..)
                | ResultsError::DamagedResult(_)),
            ) => return Err(error.into()),
            Err(error) => {
                ending.note(Err(error));
                return Ok(false);
            }
        };
        if args.trust_results
            && let Ok(counts) = batch.counts()
        {
            // What was taken from the results is no work of this run's.
            ending.before = counts;
        }
        ending.note(requeue_idempotent(batch, driver));
        // A bar would be torn by results on the same terminal.
        let quiet =
            args.quiet || (matches!(places.results, Results::Stdout) && io::stdout().is_terminal());
        runtime.block_on(async {
            let signals = Signals::listen()?;
            let work = batch.work(driver.handler(), Options { sink, ..options }, control);
            watch(work, self, driver, signals, quiet, ending).await;
            anyhow::Ok(())
        })?;
        ending.note(output.finish(batch));
        ending.note(log.map_or(Ok(()), Log::flush));
        Ok(true)
    }
}

pub fn options(args: &JobArgs, concurrency: u32, policy: &Policy) -> anyhow::Result<Options> {
    let limits = Limits {
        concurrency: NonZeroU32::new(concurrency).expect("the flag's range starts at 1"),
        halt_rate: args.halts.halt_rate,
        halt_after: args.halts.halt_after,
        trouble: if args.halts.keep_going { Trouble::KeepGoing } else { Trouble::Halt },
        ..Limits::default()
    };
    let limits = limits.with_rates(&args.rate).context("--rate may be given at most four times")?;
    Ok(Options { limits, limit: args.limit, ..Options::new(policy.clone()) })
}

/// Opens all that the flags name beside the state, so that a fault shows before any job is stored.
pub fn prepare(args: &JobArgs, options: Options) -> anyhow::Result<(Options, Option<Log>)> {
    args.halts.summary.check()?;
    let shared = args.shared.connect()?;
    args.halts.metrics.serve()?;
    Ok((Options { shared, ..options }, args.halts.log.open()?))
}

/// Lifts `unsafe` from the jobs that the flags or their rows now call idempotent.
fn requeue_idempotent(batch: &Batch, driver: &impl Driver) -> Result<(), StoreError> {
    let mut ids = Vec::new();
    batch.failures(&Filter::new().reasons([Reason::Unsafe]), |job| {
        ids.extend(driver.is_marked_idempotent(&job.payload).then_some(job.id));
        Ok(())
    })?;
    if ids.is_empty() {
        return Ok(());
    }
    match batch.retry(&Filter::new().ids(ids)) {
        // Another worker with the same command was first.
        Ok(_) | Err(StoreError::NotFailed { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}
