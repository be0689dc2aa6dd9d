//! Twins: rows without ids that differ only in their own headers.
//!
//! Nothing but their order tells them apart, so a change to it would swap a job that is done for
//! one that is not. Their headers therefore count in their fingerprints, and the store refuses such
//! a change. A row without a twin may change its headers freely. Since a twin may come at the very
//! end of the input, rows that could have one wait in a temporary file until then.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use doggedly_queue::{Loaded, Loader, NewJob, StoreError};

use super::LoadError;

/// A loader that tells twins apart.
pub(super) struct TwinLoader {
    loader: Loader,
    waiting: Option<BufWriter<File>>,
    /// The headers of the first row that waits. Until another's differ, there can be no twins.
    first_headers: Option<u64>,
    headers_differ: bool,
}

impl TwinLoader {
    pub fn new(loader: Loader) -> Self {
        Self { loader, waiting: None, first_headers: None, headers_differ: false }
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
        self.headers_differ |= job.derived && *self.first_headers.get_or_insert(headers) != headers;
        write(waiting, job, headers).map_err(explain)
    }

    pub fn commit(self) -> Result<Loaded, LoadError> {
        let Self { mut loader, waiting, headers_differ, .. } = self;
        let Some(waiting) = waiting else {
            return Ok(loader.commit()?);
        };
        let file = waiting.into_inner().map_err(|error| explain(error.into_error()))?;
        let twins = if headers_differ { twins(&file)? } else { HashSet::new() };
        let added = replay(&file, |mut job, own| {
            if job.derived && twins.contains(&job.fingerprint) {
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

/// The fingerprints that rows with different headers share.
fn twins(file: &File) -> Result<HashSet<u64>, StoreError> {
    let mut rows = Vec::new();
    replay(file, |job, headers| {
        rows.extend(job.derived.then_some((job.fingerprint, headers)));
        Ok(())
    })?;
    rows.sort_unstable();
    rows.dedup();
    Ok(rows.chunk_by(|a, b| a.0 == b.0).filter(|alike| alike.len() > 1).map(|it| it[0].0).collect())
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
