//! Opening the state and loading the input into it, or else leaving everything as it was.

use std::{fs, io};

use doggedly_core::Policy;
use doggedly_http::batch::{self, FailedLines, Input, LoadError, Origin, Planner, ResultsError};
use doggedly_http::input::{Identity, InputError, Reader};
use doggedly_queue::{Batch, Damage, Location, StoreError};

use super::JobArgs;
use super::places::{Places, Results, input_name};
use crate::common::files::is_named_file;
use crate::common::progress::say;
use crate::common::words;

/// So many of an input's first rows are searched for a credential.
const ROWS_SEARCHED: usize = 100;
const IDS_SHOWN: usize = 5;

/// Looks at a job as it is loaded: its line, its identity, the job and its row.
pub trait Inspect<P: Planner>: FnMut(u64, &Identity, &P::Job, &[u8]) -> io::Result<()> {}

impl<P: Planner, F: FnMut(u64, &Identity, &P::Job, &[u8]) -> io::Result<()>> Inspect<P> for F {}

pub enum Unloaded {
    Refused(LoadError),
    Occupied(ResultsError),
    WriteFailed(StoreError),
}

impl<E: Into<LoadError>> From<E> for Unloaded {
    fn from(error: E) -> Self {
        match error.into() {
            LoadError::Store(error @ StoreError::Storage { .. }) => Self::WriteFailed(error),
            error => Self::Refused(error),
        }
    }
}

/// The input that `reader` has begun to read.
pub fn input<'a>(
    reader: Reader<'a>,
    args: &JobArgs,
    places: &Places,
    plan: &impl Planner,
    policy: &Policy,
) -> Result<Input<'a>, InputError> {
    // Workers on a shared state must agree on jobs, not on bytes.
    let digested = is_named_file(&args.input) && places.state_file().is_some();
    let digest = digested.then(|| batch::digest(&args.input, args.dialect(), plan)).transpose()?;
    if let Some(line) = reader.header_below_title() {
        let input = input_name(&args.input);
        say(&format!("{input}: line {line} is taken for the header; what is above it is skipped"));
    }
    let guessed = args.name.is_none() && matches!(places.state, Location::Postgres(_));
    Ok(Input {
        reader,
        digest,
        guessed_name: guessed.then(|| places.name.clone()),
        origin: (guessed && is_named_file(&args.input))
            .then(|| Origin::of(&args.input))
            .transpose()?,
        settings: Default::default(),
        policy: policy.clone(),
        following: "",
        on_change: args.on_change,
        repeats_writes: args.repeats_writes,
    })
}

/// `inspector` is told whether the batch owns no files yet, and gives what looks at each job.
pub fn load<P: Planner, I: Inspect<P>>(
    input: Input,
    plan: &P,
    places: &Places,
    inspector: impl FnOnce(bool) -> Result<I, StoreError>,
    args: &JobArgs,
) -> Result<Batch, Unloaded> {
    let created = match &places.state {
        Location::File(path) if !path.exists() => Some(path),
        _ => None,
    };
    let copies = match &places.results {
        Results::File(path) if !args.fresh => Some(batch::results_in(path)),
        _ => None,
    };
    let opened = Batch::open_mending(&places.state, &places.name, copies.into_iter().flatten());
    let (batch, damage) = opened.map_err(|error| match created {
        Some(path) if path.exists() => Unloaded::from(error),
        // A wrong path, URL or login is bad usage, though the store reports it as it does a full disk.
        _ => Unloaded::Refused(error.into()),
    })?;
    if !args.fresh {
        tell_damage(&damage);
    }
    let new = batch.meta()?.is_none();
    let filled = fill(&batch, input, plan, places, inspector, args, new);
    if let (Err(_), Some(path), true) = (&filled, created, new) {
        for suffix in ["", "-wal", "-shm"] {
            let mut name = path.clone().into_os_string();
            name.push(suffix);
            // An empty state that stays behind does no harm.
            let _ = fs::remove_file(name);
        }
    }
    filled.map(|()| batch)
}

fn tell_damage(Damage { file, restored, lost }: &Damage) {
    let file = file.display();
    if *restored > 0 {
        let restored = words::count(*restored, "damaged result");
        say(&format!("{file} had {restored}, now restored from the results file"));
    }
    if !lost.is_empty() {
        say(&format!(
            "{file} had {} that no results file has, such as that of {}; a read is sent again, and a write without an idempotency key fails as `unsafe`",
            words::count(lost.len() as u64, "damaged result"),
            lost[..lost.len().min(IDS_SHOWN)].join(", ")
        ));
    }
}

fn fill<P: Planner, I: Inspect<P>>(
    batch: &Batch,
    input: Input,
    plan: &P,
    places: &Places,
    inspector: impl FnOnce(bool) -> Result<I, StoreError>,
    args: &JobArgs,
    new: bool,
) -> Result<(), Unloaded> {
    let (fresh, owns_nothing) = (args.fresh, new && !args.fresh && !args.trust_results);
    if let (Results::File(path), false) = (&places.results, fresh) {
        batch::check_results_file(path, owns_nothing).map_err(Unloaded::Occupied)?;
    }
    let mut inspect = inspector(owns_nothing)?;
    // A state file lies beside the input, and only its owner can read it. A database has other readers.
    let is_shared = matches!(places.state, Location::Postgres(_));
    let (rows, mut with_credential) = (is_shared.then(FailedLines::default), None);
    let mut searched = 0..ROWS_SEARCHED;
    let loaded = batch::load(batch, input, plan, fresh, |line, identity, job, row| {
        if searched.next().is_some() && rows.as_ref().is_some_and(|it| it.has_credential(row)) {
            (with_credential, searched) = (Some(line), 0..0);
        }
        inspect(line, identity, job, row)
    })?;
    if let Some(line) = with_credential.filter(|_| new || fresh) {
        say(&format!(
            "{}: line {line} holds a credential, and the database stores rows as they are; only what comes from the environment stays out of it",
            input_name(&args.input)
        ));
    }
    if !loaded.changed.is_empty()
        && !args.quiet
        && let done @ 1.. = batch.counts()?.done
    {
        say(&format!(
            "changed since the last run: {}. That does not apply to the {} so far; `doggedly redo` replaces results",
            loaded.changed.join(", "),
            words::count(done, "result")
        ));
    }
    if loaded.removed > 0 {
        let removed = words::count(loaded.removed, "job");
        say(&format!(
            "the input no longer has {removed} of the last run; their results stay in the results file, and those without one are not sent"
        ));
    }
    Ok(())
}
