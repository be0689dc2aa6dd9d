//! Checking the whole input and making it the batch's jobs.

use doggedly_queue::{Batch, Load, Loaded, NewJob, StoreError};
use serde::{Deserialize, Serialize};

use crate::input::{Identity, InputError, Plan, Reader, Request, Row};

/// The version of what a batch stores with its jobs: rows, hops and results.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Meta {
    format: u32,
    template: String,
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

/// Makes the input the batch's jobs: all of them, or none if one is wrong. `inspect` sees each.
pub fn load(
    batch: &Batch,
    mut reader: Reader,
    plan: &Plan,
    fresh: bool,
    mut inspect: impl FnMut(u64, &Identity, &Request) -> std::io::Result<()>,
) -> Result<Loaded, LoadError> {
    let meta = Meta { format: FORMAT, template: format!("{:016x}", plan.digest()) };
    if !fresh && let Some(earlier) = batch.meta()? {
        let earlier =
            serde_json::from_str::<Meta>(&earlier).ok().filter(|earlier| earlier.format == FORMAT);
        if earlier.ok_or(LoadError::Newer)?.template != meta.template {
            return Err(LoadError::TemplateChanged);
        }
    }
    let meta = serde_json::to_string(&meta).expect("strings and numbers are always JSON");
    let mut loader = batch.load(Load { meta, fresh });
    let mut empty = true;
    while let Some((line, payload)) = reader.next_job()? {
        let checked = Row::parse(payload).and_then(|row| plan.check(&row));
        let (request, identity) = checked.map_err(|cause| cause.at(line))?;
        inspect(line, &identity, &request).map_err(StoreError::from)?;
        loader.add(NewJob {
            id: &identity.id,
            derived: identity.derived,
            fingerprint: identity.fingerprint,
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
