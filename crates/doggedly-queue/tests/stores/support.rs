//! A store for each test, and a handler that follows a script.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::Bytes;
use doggedly_core::guards::Usage;
use doggedly_core::{Failure, Hints, Policy, Settings, Work};
use doggedly_queue::{
    Attempt, Batch, Control, Details, FailedJob, Filter, Handler, Job, Load, Loaded, Location,
    NewJob, Options, Order, Outcome, Queue, Report, StoreError,
};
use tempfile::TempDir;

/// Runs each named `fn(TestStore)` against both stores.
macro_rules! on_both_stores {
    ($($test:ident),+ $(,)?) => {
        mod sqlite {
            $(#[test] fn $test() { super::$test(crate::support::TestStore::file()) })+
        }
        mod postgres {
            $(#[test] fn $test() { super::$test(crate::support::TestStore::postgres()) })+
        }
    };
}
pub(crate) use on_both_stores;

pub struct TestStore {
    pub location: Location,
    pub name: String,
    pub folder: TempDir,
}

pub fn postgres_url() -> String {
    std::env::var("DOGGEDLY_TEST_POSTGRES")
        .expect("DOGGEDLY_TEST_POSTGRES is not set; run the tests under scripts/services")
}

impl TestStore {
    pub fn file() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { location: folder.path().join("jobs.state").into(), name: "default".into(), folder }
    }

    pub fn postgres() -> Self {
        Self::at(&postgres_url())
    }

    pub fn at(url: &str) -> Self {
        Self { location: url.into(), name: uuid::Uuid::new_v4().to_string(), ..Self::file() }
    }

    pub fn open(&self) -> Batch {
        Batch::open(&self.location, &self.name).unwrap()
    }

    pub fn inspect(&self) -> Batch {
        Batch::inspect(&self.location, Some(&self.name)).unwrap()
    }

    pub fn queue<T>(&self) -> Queue<T> {
        Queue::open_named(self.location.clone(), &self.name).unwrap()
    }

    pub fn loaded(&self, rows: impl IntoIterator<Item = impl AsRef<str>>) -> Batch {
        let batch = self.open();
        load(&batch, rows).unwrap();
        batch
    }
}

pub fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}{n}")).collect()
}

pub fn load(
    batch: &Batch,
    rows: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Loaded, StoreError> {
    load_as(batch, Load::default(), rows)
}

/// A row is `[LANE/]ID[=REQUEST][;NOTE]`. An id that starts with `#` is derived, and one that
/// holds `post` is not safe to repeat. One that starts with `other` is another account's.
pub fn load_as(
    batch: &Batch,
    load: Load,
    rows: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Loaded, StoreError> {
    let mut loader = batch.load(load);
    for (line, row) in (1..).zip(rows) {
        let row = row.as_ref();
        let request = row.split(';').next().unwrap();
        let id = request.split('=').next().unwrap();
        let mut fingerprint = DefaultHasher::new();
        request.hash(&mut fingerprint);
        loader.add(NewJob {
            id,
            derived: id.starts_with('#'),
            fingerprint: fingerprint.finish(),
            line,
            lane: id.split_once('/').map_or("main", |(lane, _)| lane),
            payload: row.as_bytes(),
        })?;
    }
    loader.commit()
}

/// Waits of a millisecond, and these settings on top.
pub fn policy(settings: &[(&str, &str)]) -> Policy {
    let mut all = Settings::default();
    for (key, value) in [("wait", "1ms"), ("jitter", "none")].iter().chain(settings) {
        all.set(key, value).unwrap();
    }
    all.build().unwrap()
}

pub fn options(concurrency: u32, settings: &[(&str, &str)]) -> Options {
    let mut options = Options::new(policy(settings));
    options.limits.concurrency = NonZeroU32::new(concurrency).unwrap();
    options
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let patient = async { tokio::time::timeout(Duration::from_secs(120), future).await };
    runtime.block_on(patient).expect("the worker is stuck")
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Answers each try as its function says, and never if that says `None`.
pub struct Script<F> {
    answer: F,
    tries: Mutex<Vec<(String, Instant)>>,
}

pub fn script<F: Fn(&Attempt) -> Option<Outcome>>(answer: F) -> Script<F> {
    Script { answer, tries: Mutex::default() }
}

pub fn always_done() -> Script<impl Fn(&Attempt) -> Option<Outcome>> {
    script(done)
}

/// The result is the payload.
pub fn done(attempt: &Attempt) -> Option<Outcome> {
    Some(Outcome::Done { result: attempt.job.payload().clone(), hints: Hints::default() })
}

pub fn status(status: u16) -> Option<Outcome> {
    failure(Failure::status(status))
}

pub fn retry_after(status: u16, wait: Duration) -> Option<Outcome> {
    failure(
        Failure::status(status).with_hints(Hints { retry_after: Some(wait), ..Hints::default() }),
    )
}

pub fn failure(failure: Failure) -> Option<Outcome> {
    let details = Details {
        status: failure.http_status(),
        url: "url".into(),
        excerpt: "no".into(),
        response: None,
    };
    Some(Outcome::Failed { failure, details, resume: None, writes: None })
}

pub fn moved(lane: &str) -> Option<Outcome> {
    let resume = Bytes::from_static(b"hop");
    Some(Outcome::Moved { resume, lane: lane.into(), hints: Hints::default() })
}

impl<F: Fn(&Attempt) -> Option<Outcome>> Script<F> {
    pub fn tried(&self) -> Vec<String> {
        self.tries.lock().unwrap().iter().map(|(id, _)| id.clone()).collect()
    }

    pub fn times(&self) -> Vec<Instant> {
        self.tries.lock().unwrap().iter().map(|(_, at)| *at).collect()
    }

    pub fn tries_by_id(&self) -> HashMap<String, usize> {
        self.tried().into_iter().fold(HashMap::new(), |mut tries, id| {
            *tries.entry(id).or_default() += 1;
            tries
        })
    }

    pub fn finish(&self, batch: &Batch, options: Options) -> Report {
        block_on(batch.work(self, options, &Control::default())).unwrap()
    }

    /// Aborts the worker once it has made so many tries.
    pub fn die_after(&self, tries: usize, batch: &Batch, options: Options) -> Report {
        let control = Control::default();
        let kill = async {
            until(|| self.tried().len() >= tries).await;
            control.abort();
        };
        block_on(async { tokio::join!(batch.work(self, options, &control), kill) }).0.unwrap()
    }
}

impl<F: Fn(&Attempt) -> Option<Outcome>> Handler for Script<F> {
    type Ready = ();
    type Note = ();

    fn work(&self, job: &Job) -> Work {
        let post = job.id().contains("post") && job.resume().is_none();
        Work {
            keyed: job.payload().ends_with(b";keyed"),
            usage: Usage { account: job.id().starts_with("other").into(), ..Usage::default() },
            ..Work::request(if post { "POST" } else { "GET" })
        }
    }

    async fn ready(&self, _: &Job) -> Option<()> {
        Some(())
    }

    async fn run(&self, attempt: Attempt, (): ()) -> (Outcome, ()) {
        self.tries.lock().unwrap().push((attempt.job.id().into(), Instant::now()));
        match (self.answer)(&attempt) {
            Some(outcome) => (outcome, ()),
            None => std::future::pending().await,
        }
    }
}

pub fn results(batch: &Batch, order: Order) -> Vec<(String, String)> {
    let mut results = Vec::new();
    let keep = |id: &str, result: &[u8]| {
        results.push((id.to_owned(), String::from_utf8(result.into()).unwrap()));
        Ok(())
    };
    batch.results(order, keep).unwrap();
    results
}

/// The ids that are done, in input order.
pub fn done_ids(batch: &Batch) -> Vec<String> {
    results(batch, Order::Input).into_iter().map(|(id, _)| id).collect()
}

pub fn failures(batch: &Batch, filter: &Filter) -> Vec<FailedJob> {
    let mut failures = Vec::new();
    let keep = |job| {
        failures.push(job);
        Ok(())
    };
    batch.failures(filter, keep).unwrap();
    failures
}

/// `id reason attempts` for each entry of the failure queue.
pub fn failed(batch: &Batch) -> Vec<String> {
    let describe = |job: FailedJob| format!("{} {} {}", job.id, job.reason, job.attempts);
    failures(batch, &Filter::default()).into_iter().map(describe).collect()
}

pub fn by_id(id: &str) -> Filter {
    Filter::new().ids([id])
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}
