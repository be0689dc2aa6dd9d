//! Checking the whole input and making it the batch's jobs.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use doggedly_queue::{Batch, Load, Loaded, NewJob, StoreError};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::twins::TwinLoader;
use crate::client::text::Encoding;
use crate::input::{Identity, InputError, Plan, Reader, Request, Row};

/// The version of what a batch stores with its jobs: rows, hops and results.
const FORMAT: u32 = 1;

/// How many of an input's first rows it is recognised by.
const OPENING_ROWS: usize = 16;

#[derive(Serialize, Deserialize)]
struct Meta {
    format: u32,
    template: String,
    input: Option<String>,
    /// The fingerprints of the first rows.
    opening: Vec<u64>,
}

/// Why the input was not loaded. The batch is as it was.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The input is wrong.
    #[error(transparent)]
    Input(#[from] InputError),
    /// The input has no job in it.
    #[error("there are no jobs in it; put a URL, a JSON object or a row on each line")]
    Empty,
    /// The batch was begun with another template.
    #[error(
        "--url, -X, --body or --id differ from the run that began this batch; put them back to resume it, give -o another name for a new batch, or add --fresh to discard its results"
    )]
    TemplateChanged,
    /// Rows that only their order tells apart are not as they were.
    #[error(
        "line {line}: rows without ids that differ only in their headers were added, removed, moved or changed, so there is no telling which were sent; put them back as they were and send new ones as a batch of their own, or give every row an id (`id` or --id) and start again with --fresh"
    )]
    TwinsChanged {
        /// The first such row.
        line: u64,
    },
    /// A batch that nobody named seems to come from another input.
    #[error(
        "the state already has a batch called {0:?}, with other jobs; give this one its own --name, or add --name {0:?} if it is a new version of that input"
    )]
    OtherInput(String),
    /// The batch was stored by another version.
    #[error("this batch was begun by a newer doggedly; upgrade, or add --fresh to discard it")]
    Newer,
    /// The store refused.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// An input, ready to be read.
pub struct Input<'a> {
    /// Its jobs.
    pub reader: Reader<'a>,
    /// From [`digest`], if it can be read twice. An input that has not changed is then not read again.
    pub digest: Option<u128>,
    /// The batch's name, if the user gave none and another input may have taken it.
    pub guessed_name: Option<String>,
}

/// Changes with the file, and with anything that could make its bytes mean other jobs.
pub fn digest(path: &Path, encoding: Option<&'static Encoding>, plan: &Plan) -> io::Result<u128> {
    let reading =
        (env!("CARGO_PKG_VERSION"), path.extension(), encoding, plan.columns().collect::<Vec<_>>());
    let mut hasher = Xxh3::with_seed(xxh3_64(format!("{reading:?}").as_bytes()));
    let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
    while let piece @ [_, ..] = file.fill_buf()? {
        hasher.update(piece);
        let read = piece.len();
        file.consume(read);
    }
    Ok(hasher.digest128())
}

/// Makes the input the batch's jobs: all of them, or none if one is wrong. `inspect` sees each that is read.
pub fn load(
    batch: &Batch,
    input: Input,
    plan: &Plan,
    fresh: bool,
    mut inspect: impl FnMut(u64, &Identity, &Request) -> io::Result<()>,
) -> Result<Loaded, LoadError> {
    let Input { mut reader, digest, guessed_name } = input;
    let mut meta = Meta {
        format: FORMAT,
        template: format!("{:016x}", plan.digest()),
        input: digest.map(|digest| format!("{digest:032x}")),
        opening: Vec::new(),
    };
    let mut unchanged = false;
    let mut sought = HashSet::new();
    if !fresh && let Some(earlier) = batch.meta()? {
        let earlier =
            serde_json::from_str::<Meta>(&earlier).ok().filter(|earlier| earlier.format == FORMAT);
        let earlier = earlier.ok_or(LoadError::Newer)?;
        if earlier.template != meta.template {
            return Err(LoadError::TemplateChanged);
        }
        unchanged = earlier.input.is_some() && earlier.input == meta.input;
        sought.extend(earlier.opening.into_iter().filter(|_| guessed_name.is_some()));
    }
    // These are checked even in an unchanged input, since a variable may have changed.
    let mut opening = Vec::new();
    while opening.len() < OPENING_ROWS
        && let Some((line, payload)) = reader.next_job()?
    {
        meta.opening.push(check(plan, line, payload)?.1.fingerprint);
        opening.push((line, payload.to_vec()));
    }
    if opening.is_empty() {
        return Err(LoadError::Empty);
    }
    if unchanged {
        return Ok(Loaded { jobs: batch.counts()?.jobs, added: 0, removed: 0 });
    }
    let remembered = sought.len();
    let meta = serde_json::to_string(&meta).expect("strings and numbers are always JSON");
    let mut loader = TwinLoader::new(batch.load(Load { meta, fresh }));
    let mut add = |line, payload: &[u8]| -> Result<(), LoadError> {
        let (request, identity) = check(plan, line, payload)?;
        inspect(line, &identity, &request).map_err(StoreError::from)?;
        let Identity { ref id, derived, fingerprint, own_headers } = identity;
        if !sought.is_empty() {
            sought.remove(&fingerprint);
        }
        let job = NewJob { id, derived, fingerprint, line, lane: &request.origin(), payload };
        Ok(loader.add(job, own_headers)?)
    };
    // Only a full opening has rows after it, and a terminal must not be read past its end.
    let more = opening.len() == OPENING_ROWS;
    opening.into_iter().try_for_each(|(line, payload)| add(line, &payload))?;
    while more && let Some((line, payload)) = reader.next_job()? {
        add(line, payload)?;
    }
    match guessed_name {
        Some(name) if remembered > 0 && 2 * sought.len() >= remembered => {
            Err(LoadError::OtherInput(name))
        }
        _ => loader.commit(),
    }
}

fn check<'a>(
    plan: &Plan,
    line: u64,
    payload: &'a [u8],
) -> Result<(Request, Identity<'a>), InputError> {
    Row::parse(payload).and_then(|row| plan.check(&row)).map_err(|cause| cause.at(line))
}
