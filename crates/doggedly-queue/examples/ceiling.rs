//! Measures what a store and the worker loop cost by themselves, with a handler that does nothing.
//!
//! ```text
//! cargo run --release -p doggedly-queue --example ceiling -- STATE JOBS [CONCURRENCY [LANES [METHOD]]]
//! ```
//!
//! It prints the seconds that each step took as one JSON object.

use std::error::Error;
use std::time::Instant;

use bytes::Bytes;
use doggedly_core::{Hints, Policy, Work};
use doggedly_queue::{
    Attempt, Batch, Control, Handler, Job, Load, Location, NewJob, Options, Order, Outcome,
    StoreError,
};
use xxhash_rust::xxh3::xxh3_64;

/// About the length of the result line of a small answer.
static RESULT: [u8; 360] = [b'x'; 360];

struct Empty(Work);

impl Handler for Empty {
    type Ready = ();
    type Note = ();

    fn work(&self, _: &Job) -> Work {
        self.0
    }

    async fn ready(&self, _: &Job) -> Option<()> {
        Some(())
    }

    async fn run(&self, _: Attempt, (): ()) -> (Outcome, ()) {
        (Outcome::Done { result: Bytes::from_static(&RESULT), hints: Hints::default() }, ())
    }
}

fn load(
    batch: &Batch,
    fresh: bool,
    jobs: impl Iterator<Item = u64>,
    lanes: u64,
) -> Result<(), StoreError> {
    let mut loader = batch.load(Load { fresh, ..Load::default() });
    for (line, job) in (1..).zip(jobs) {
        let lane = format!("https://host{}.example.com", job % lanes);
        let url = format!("{lane}/items/{job}");
        let fingerprint = xxh3_64(url.as_bytes());
        let id = &format!("{fingerprint:016x}");
        loader.add(NewJob {
            id,
            derived: true,
            fingerprint,
            line,
            lane: &lane,
            payload: url.as_bytes(),
        })?;
    }
    loader.commit().map(drop)
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default: &str| std::env::args().nth(index).unwrap_or(default.into());
    let state = std::env::args().nth(1).ok_or("name a state file or a postgres:// URL")?;
    let (jobs, lanes): (u64, u64) = (argument(2, "100000").parse()?, argument(4, "1").parse()?);
    let mut options = Options::new(Policy::default());
    options.limits.concurrency = argument(3, "64").parse()?;
    let handler = Empty(Work::request(&argument(5, "GET")));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;

    let (mut steps, mut since) = (Vec::new(), Instant::now());
    let mut lap = |step: &str| {
        steps.push(format!("{step:?}: {:.4}", since.elapsed().as_secs_f64()));
        since = Instant::now();
    };
    let batch = Batch::open(&Location::parse(&state), "ceiling")?;
    lap("open");
    load(&batch, true, 0..jobs, lanes)?;
    lap("load");
    let report = runtime.block_on(batch.work(&handler, options, &Control::default()))?;
    assert_eq!(report.counts.done, jobs);
    lap("work");
    load(&batch, false, 0..jobs, lanes)?;
    lap("load_again");
    load(&batch, false, (0..jobs).rev(), lanes)?;
    lap("load_reversed");
    batch.results(Order::Input, |_, _| Ok(()))?;
    lap("export");
    drop(batch);
    lap("close");
    println!("{{{}}}", steps.join(", "));
    Ok(())
}
