//! Checking the whole input and making it the batch's jobs.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use doggedly_queue::{Batch, Load, Loaded, NewJob, StoreError};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::client::text::Encoding;
use crate::input::{Identity, InputError, Plan, Reader, Request, Row};

/// The version of what a batch stores with its jobs: rows, hops and results.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Meta {
    format: u32,
    template: String,
    input: Option<String>,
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
    let Input { mut reader, digest } = input;
    let meta = Meta {
        format: FORMAT,
        template: format!("{:016x}", plan.digest()),
        input: digest.map(|digest| format!("{digest:032x}")),
    };
    if !fresh && let Some(earlier) = batch.meta()? {
        let earlier =
            serde_json::from_str::<Meta>(&earlier).ok().filter(|earlier| earlier.format == FORMAT);
        let earlier = earlier.ok_or(LoadError::Newer)?;
        if earlier.template != meta.template {
            return Err(LoadError::TemplateChanged);
        }
        if earlier.input.is_some() && earlier.input == meta.input {
            // A variable may have changed, and what is wrong with one shows in any row.
            let (line, payload) = reader.next_job()?.ok_or(LoadError::Empty)?;
            Row::parse(payload).and_then(|row| plan.check(&row)).map_err(|cause| cause.at(line))?;
            return Ok(Loaded { jobs: batch.counts()?.jobs, added: 0, removed: 0 });
        }
    }
    let meta = serde_json::to_string(&meta).expect("strings and numbers are always JSON");
    let mut loader = batch.load(Load { meta, fresh });
    let mut twins = Twins::default();
    let mut empty = true;
    while let Some((line, payload)) = reader.next_job()? {
        let checked = Row::parse(payload).and_then(|row| plan.check(&row));
        let (request, identity) = checked.map_err(|cause| cause.at(line))?;
        inspect(line, &identity, &request).map_err(StoreError::from)?;
        loader.add(NewJob {
            id: &identity.id,
            derived: identity.derived,
            fingerprint: twins.fingerprint(&identity),
            line,
            lane: &request.origin(),
            payload,
        })?;
        empty = false;
    }
    if empty {
        return Err(LoadError::Empty);
    }
    Ok(loader.commit()?)
}

/// Rows without ids that differ only in their own headers. Nothing but their order tells them apart,
/// so a change to it must be refused: it would swap a job that is done for one that is not.
#[derive(Default)]
struct Twins {
    /// The fingerprints of the rows so far that have headers of their own and no id.
    seen: HashSet<u64>,
}

impl Twins {
    fn fingerprint(&mut self, identity: &Identity) -> u64 {
        match identity.own_headers.filter(|_| identity.derived) {
            Some(headers) if !self.seen.insert(identity.fingerprint) => {
                identity.fingerprint ^ headers
            }
            _ => identity.fingerprint,
        }
    }
}
