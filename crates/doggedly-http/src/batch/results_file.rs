//! The results file: a copy of the store's results, in the order in which they were committed.
//!
//! A line is added only after its commit. So whatever is killed, the file is the start of what it
//! should be, and the next run completes it.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use doggedly_queue::{Batch, Order, StoreError};

use super::result::LINE_START;

const BUFFER_BYTES: usize = 256 << 10;

/// Why the results cannot go to their file.
#[derive(Debug, thiserror::Error)]
pub enum ResultsError {
    /// The file holds something that this batch did not write.
    #[error(
        "{} already holds something that this batch did not write; give -o another name, name that batch's --state, or add --fresh to overwrite it",
        .0.display()
    )]
    Occupied(PathBuf),
    /// Another run is writing it.
    #[error("{} is in use by another run; wait for it to end, or give -o another name", .0.display())]
    InUse(PathBuf),
    /// It cannot be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The store's results cannot be read.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// What it took to make the file whole.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Repair {
    /// Lines that were missing.
    pub restored: u64,
    /// Where the file was moved, because it differed from the store's results.
    pub set_aside: Option<PathBuf>,
}

/// Refuses a file that a batch may not write to. A `new` batch has never had an input.
pub fn check_results_file(path: &Path, new: bool) -> Result<(), ResultsError> {
    let mut start = Vec::new();
    match File::open(path)
        .and_then(|file| file.take(LINE_START.len() as u64).read_to_end(&mut start))
    {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(explain(path, &error).into()),
        _ if start.is_empty() || (!new && LINE_START.starts_with(&start)) => Ok(()),
        _ => Err(ResultsError::Occupied(path.to_owned())),
    }
}

/// A results file that one run adds to.
pub struct ResultsFile {
    path: PathBuf,
    file: BufWriter<File>,
}

impl ResultsFile {
    /// Opens and locks the file, and changes nothing in it.
    pub fn open(path: &Path) -> Result<Self, ResultsError> {
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.map_err(|error| explain(path, &error))?;
        // Where a file system has no locks, the state's own lock has to do.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(ResultsError::InUse(path.to_owned()));
        }
        Ok(Self { path: path.to_owned(), file: BufWriter::with_capacity(BUFFER_BYTES, file) })
    }

    /// Empties the file.
    pub fn clear(&mut self) -> io::Result<()> {
        self.file.get_ref().set_len(0).map_err(|error| explain(&self.path, &error))
    }

    /// Makes the file hold each of the batch's results once. Nothing whole is overwritten.
    pub fn repair(&mut self, batch: &Batch) -> Result<Repair, ResultsError> {
        let counts = batch.counts()?;
        if self.file.get_ref().metadata()?.len() == counts.result_bytes {
            return Ok(Repair::default());
        }
        let mut repair = Repair::default();
        let kept = match whole_lines_of(batch, self.file.get_ref(), counts.result_bytes)? {
            Some(lines) => {
                self.file
                    .get_ref()
                    .set_len(lines.end)
                    .map_err(|error| explain(&self.path, &error))?;
                lines.count
            }
            None => {
                repair.set_aside = Some(set_aside(&self.path)?);
                *self = Self::open(&self.path)?;
                0
            }
        };
        batch.results(Order::Finished { skip: kept }, |_, line| {
            repair.restored += 1;
            self.file.write_all(line).map_err(|error| explain(&self.path, &error))
        })?;
        self.append(&[])?;
        Ok(repair)
    }

    /// Adds results that have just been committed.
    pub fn append(&mut self, lines: &[Bytes]) -> io::Result<()> {
        let written = lines.iter().try_for_each(|line| self.file.write_all(line));
        written.and_then(|()| self.file.flush()).map_err(|error| explain(&self.path, &error))
    }
}

/// Writes all of a shared batch's results in one step, since its workers may share the file too.
/// A file that holds another batch's results is set aside first.
pub fn replace_results_file(path: &Path, batch: &Batch) -> Result<Repair, ResultsError> {
    let failed = |error| explain(path, &error);
    let directory = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
    let whole = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(directory);
    let mut whole = BufWriter::with_capacity(BUFFER_BYTES, whole.map_err(failed)?);
    let mut first_line = Vec::new();
    if let Ok(earlier) = File::open(path) {
        BufReader::new(earlier).read_until(b'\n', &mut first_line)?;
    }
    let mut ours = false;
    batch.results(Order::Input, |_, line| {
        ours |= line.starts_with(&first_line);
        whole.write_all(line).map_err(failed)
    })?;
    let whole = whole.into_inner().map_err(|error| failed(error.into_error()))?;
    let mut repair = Repair::default();
    if !ours && !first_line.is_empty() {
        repair.set_aside = Some(set_aside(path)?);
    }
    whole.persist(path).map_err(|error| failed(error.error))?;
    Ok(repair)
}

#[derive(Default)]
struct WholeLines {
    count: u64,
    last_start: u64,
    end: u64,
}

/// The file's whole lines, if they are the first of the batch's results.
///
/// Only the last is compared: had any line been added, removed or moved, another would stand there.
/// An edit within a line shows in the length, which with the missing lines must make `total_bytes`.
fn whole_lines_of(
    batch: &Batch,
    file: &File,
    total_bytes: u64,
) -> Result<Option<WholeLines>, ResultsError> {
    let mut lines = WholeLines::default();
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut offset = 0;
    while let read @ 1.. = file.read_at(&mut buffer, offset)? {
        for end in memchr::memchr_iter(b'\n', &buffer[..read]) {
            lines = WholeLines {
                count: lines.count + 1,
                last_start: lines.end,
                end: offset + end as u64 + 1,
            };
        }
        offset += read as u64;
    }
    let Some(skip) = lines.count.checked_sub(1) else {
        return Ok(Some(lines));
    };
    let (mut same, mut bytes) = (None, lines.last_start);
    batch.results(Order::Finished { skip }, |_, stored| {
        bytes += stored.len() as u64;
        same.get_or_insert_with(|| {
            buffer.resize(stored.len(), 0);
            let fits = stored.len() as u64 == lines.end - lines.last_start;
            fits && file.read_exact_at(&mut buffer, lines.last_start).is_ok() && buffer == stored
        });
        Ok(())
    })?;
    Ok((same == Some(true) && bytes == total_bytes).then_some(lines))
}

/// Renames the file to the first free one of `NAME.old`, `NAME.old2`…
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let mut aside = path.with_added_extension("old");
    let mut number = 1;
    while aside.try_exists()? {
        number += 1;
        aside = path.with_added_extension(format!("old{number}"));
    }
    fs::rename(path, &aside).map_err(|error| explain(path, &error))?;
    Ok(aside)
}

fn explain(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write the results to {}: {error}", path.display()))
}
