//! Twins: rows without ids that differ only in their own headers.
//!
//! Nothing but their order tells them apart, so a change to it would swap a job that is done for
//! one that is not. Their headers therefore count in their fingerprints, and the store refuses such
//! a change. A row without a twin may change its headers freely. Since a twin may come at the very
//! end of the input, rows that could have one wait in a temporary file until then.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use doggedly_queue::{Loaded, Loader, NewJob, StoreError};

use super::LoadError;

/// A loader that tells twins apart.
pub(super) struct TwinLoader {
    loader: Loader,
    waiting: Option<BufWriter<File>>,
    /// For each request that a row without an id adds headers to: those headers, or None if rows differ.
    headers: HashMap<u64, Option<u64>>,
}

impl TwinLoader {
    pub fn new(loader: Loader) -> Self {
        Self { loader, waiting: None, headers: HashMap::new() }
    }

    /// `headers` is the digest of the row's own, if rows of its sort can have any.
    pub fn add(&mut self, job: NewJob, headers: Option<u64>) -> Result<(), StoreError> {
        let headers = headers.filter(|_| job.derived);
        let waiting = match (&mut self.waiting, headers) {
            (None, None) => return self.loader.add(job),
            (Some(waiting), _) => waiting,
            (none, _) => none.insert(BufWriter::new(tempfile::tempfile().map_err(explain)?)),
        };
        let headers = headers.unwrap_or(0);
        if headers != 0 {
            let shared = self.headers.entry(job.fingerprint).or_insert(Some(headers));
            shared.take_if(|shared| *shared != headers);
        }
        write(waiting, job, headers).map_err(explain)
    }

    pub fn commit(self) -> Result<Loaded, LoadError> {
        let Self { mut loader, waiting, mut headers } = self;
        let Some(waiting) = waiting else {
            return Ok(loader.commit()?);
        };
        let file = waiting.into_inner().map_err(|error| explain(error.into_error()))?;
        // A row with no headers at all is a twin too. It is left out above to save memory.
        if !headers.is_empty() {
            replay(&file, |job, own| {
                if job.derived && own == 0 {
                    headers.entry(job.fingerprint).and_modify(|shared| *shared = None);
                }
                Ok(())
            })?;
        }
        let added = replay(&file, |mut job, own| {
            if job.derived && headers.get(&job.fingerprint) == Some(&None) {
                job.fingerprint ^= !own;
            }
            loader.add(job)
        });
        let loaded = added.and_then(|()| loader.commit());
        if let Err(StoreError::Conflict { line, .. }) = loaded {
            let mut derived = false;
            replay(&file, |job, _| {
                derived |= job.derived && job.line == line;
                Ok(())
            })?;
            if derived {
                return Err(LoadError::TwinsChanged { line });
            }
        }
        Ok(loaded?)
    }
}

fn write(file: &mut impl Write, job: NewJob, headers: u64) -> io::Result<()> {
    let parts = [job.id.as_bytes(), job.lane.as_bytes(), job.payload];
    let [id, lane, payload] = parts.map(|part| part.len() as u64);
    let numbers = [job.derived.into(), job.fingerprint, job.line, headers, id, lane, payload];
    file.write_all(numbers.map(u64::to_le_bytes).as_flattened())?;
    parts.into_iter().try_for_each(|part| file.write_all(part))
}

/// Visits each job that [`write`] wrote, with its headers' digest.
fn replay(
    mut file: &File,
    mut visit: impl FnMut(NewJob, u64) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    file.rewind()?;
    let mut file = BufReader::new(file);
    let (mut numbers, mut parts) = ([[0; 8]; 7], Vec::new());
    while !file.fill_buf()?.is_empty() {
        file.read_exact(numbers.as_flattened_mut())?;
        let [derived, fingerprint, line, headers, id, lane, payload] =
            numbers.map(u64::from_le_bytes);
        parts.resize((id + lane + payload) as usize, 0);
        file.read_exact(&mut parts)?;
        let (names, payload) = parts.split_at((id + lane) as usize);
        let (id, lane) = str::from_utf8(names).map_err(io::Error::other)?.split_at(id as usize);
        visit(NewJob { id, derived: derived == 1, fingerprint, line, lane, payload }, headers)?;
    }
    Ok(())
}

fn explain(error: io::Error) -> StoreError {
    let place = std::env::temp_dir().display().to_string();
    StoreError::Storage { place, cause: format!("{error}; make room there, or set TMPDIR") }
}
