//! The results file: a copy of the store's results, in the order in which they were committed.
//!
//! A line is added only after its commit. So whatever is killed, the file is the start of what it
//! should be, and the next run completes it.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use doggedly_os::fs::{Stamp, append_all, set_len, try_lock};
use doggedly_queue::{Batch, Order, StoreError};
use serde::de::IgnoredAny;
use xxhash_rust::xxh3::xxh3_64;

use super::result::LINE_START;
use crate::persist::persist;

const BUFFER_BYTES: usize = 256 << 10;

const TRUST: &str = "add --trust-results to count the jobs in that file as done (any other is then sent, even if it had failed or was in flight, so remove its row if that could do harm)";

/// Why the results cannot go to their file.
#[derive(Debug, thiserror::Error)]
pub enum ResultsError {
    /// The file holds something that this batch did not write.
    #[error(
        "{} already holds something that this batch did not write; move it away, and this batch's results are written anew; or add --fresh to overwrite it and send everything",
        .0.display()
    )]
    Occupied(PathBuf),
    /// The file holds results, and their state is gone.
    #[error(
        "{} holds results that this batch did not write, or whose state is gone; give -o another name, name their --state, add --fresh to send everything again, or {TRUST}",
        .0.display()
    )]
    Orphaned(PathBuf),
    /// The file holds results of writes that the state would send.
    #[error(
        "the state is older than {}, which has the results of {} writes that it would send again; put back the newest state, with its -wal file, or {TRUST}",
        .0.display(), .1
    )]
    StateIsOlder(PathBuf, u64),
    /// A line that was to be trusted is not JSON.
    #[error(
        "{}: line {} is damaged, and its job {:?} was sent; mend the line, or remove it and that job's row (with the row left in, it is sent again); then run again with --trust-results",
        .0.display(), .1, .2
    )]
    DamagedLine(PathBuf, u64, String),
    /// A result in the state's own file is not JSON.
    #[error(
        "the state's result for the job {0:?} is damaged; move the state away, and add --trust-results to go on from a whole results file"
    )]
    DamagedResult(String),
    /// Another run is writing it.
    #[error("{} is in use by another run; wait for it to end, or give -o another name", .0.display())]
    InUse(PathBuf),
    /// It cannot be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The store's results cannot be read.
    #[error(transparent)]
    Store(StoreError),
}

impl From<StoreError> for ResultsError {
    /// A visitor's own error comes back inside the store's.
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Output(error) => error.downcast().unwrap_or_else(Self::Io),
            error => Self::Store(error),
        }
    }
}

/// What it took to make the file whole.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Repair {
    /// Lines that were missing.
    pub restored: u64,
    /// Where the file was moved, because it differed from the store's results.
    pub set_aside: Option<PathBuf>,
}

/// Refuses a file that a batch may not write to. If `must_be_empty`, results are refused too.
pub fn check_results_file(path: &Path, must_be_empty: bool) -> Result<(), ResultsError> {
    let mut start = Vec::new();
    match File::open(path)
        .and_then(|file| file.take(LINE_START.len() as u64).read_to_end(&mut start))
    {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(explain(path, &error).into()),
        _ if !LINE_START.starts_with(&start) => Err(ResultsError::Occupied(path.to_owned())),
        _ if must_be_empty && !start.is_empty() => Err(ResultsError::Orphaned(path.to_owned())),
        _ => Ok(()),
    }
}

/// Looks for results in the file that the batch lacks. With `trust` they become the batch's, and
/// their number is returned. Without it a read is made again, and a write stops the run.
pub fn reconcile(
    path: &Path,
    batch: &Batch,
    is_read: impl Fn(&[u8]) -> bool,
    trust: bool,
) -> Result<u64, ResultsError> {
    // Opened first, since another worker may replace it with a file that is newer than `done`.
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
        file => file.map_err(|error| explain(path, &error))?,
    };
    if file.metadata()?.len() == 0 {
        return Ok(0);
    }
    let mut done = HashSet::new();
    batch.results(Order::Finished { skip: 0 }, |id, _| {
        done.insert(xxh3_64(id.as_bytes()));
        Ok(())
    })?;
    let replaced = batch.replaced()?;
    let unknown = lines(file).filter_map(|line| match line {
        Ok((_, id, line)) if done.contains(&xxh3_64(id.as_bytes())) || replaced.contains(&line) => {
            None
        }
        Ok((number, id, line)) if trust && !is_json(&line) => {
            Some(Err(io::Error::other(ResultsError::DamagedLine(path.to_owned(), number, id))))
        }
        line => Some(line.map(|(_, id, line)| (id, line))),
    });
    let (mut unknown, mut writes) = (unknown.peekable(), 0);
    if unknown.peek().is_none() {
        return Ok(0);
    }
    let adopted = batch.adopt(unknown, |payload| {
        writes += u64::from(!trust && !is_read(payload));
        trust
    })?;
    if writes > 0 { Err(ResultsError::StateIsOlder(path.to_owned(), writes)) } else { Ok(adopted) }
}

/// The file's results, each after its job's id. It is opened when the first is asked for.
pub fn results_in(path: &Path) -> impl Iterator<Item = io::Result<(String, Vec<u8>)>> {
    std::iter::once_with(move || File::open(path)).flat_map(move |file| {
        let (file, error) = match file {
            Ok(file) => (Some(file), None),
            Err(error) => (None, Some(error).filter(|it| it.kind() != io::ErrorKind::NotFound)),
        };
        let results = file.into_iter().flat_map(lines).map(|it| it.map(|(_, id, line)| (id, line)));
        error.map(|error| Err(explain(path, &error))).into_iter().chain(results)
    })
}

/// The lines that name a job, each after its number and that id, and with a line feed.
fn lines(file: File) -> impl Iterator<Item = io::Result<(u64, String, Vec<u8>)>> {
    let lines = BufReader::with_capacity(BUFFER_BYTES, file).split(b'\n').zip(1..);
    lines.filter_map(|(line, number)| {
        let named = line.map(|mut line| {
            line.push(b'\n');
            Some((number, id_of(&line)?, line))
        });
        named.transpose()
    })
}

/// Even a line that is cut shows that its job was sent.
fn id_of(line: &[u8]) -> Option<String> {
    serde_json::Deserializer::from_slice(line.strip_prefix(LINE_START)?).into_iter().next()?.ok()
}

fn is_json(line: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(line).is_ok()
}

/// A results file that one run adds to.
pub struct ResultsFile {
    path: PathBuf,
    file: BufWriter<File>,
    /// How this run left the file, unless something else has changed it since it was last compared.
    left: Option<Stamp>,
}

impl ResultsFile {
    /// Opens and locks the file, and changes nothing in it.
    pub fn open(path: &Path) -> Result<Self, ResultsError> {
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.map_err(|error| explain(path, &error))?;
        // Where a file system has no locks, the state's own lock has to do.
        if let Err(TryLockError::WouldBlock) = try_lock(&file) {
            return Err(ResultsError::InUse(path.to_owned()));
        }
        let file = BufWriter::with_capacity(BUFFER_BYTES, file);
        Ok(Self { path: path.to_owned(), file, left: None })
    }

    /// Empties the file.
    pub fn clear(&mut self) -> io::Result<()> {
        set_len(self.file.get_ref(), 0).map_err(|error| explain(&self.path, &error))
    }

    /// If the file is the start of the batch's results, adds the rest and says how many lines that took.
    pub fn complete(&mut self, batch: &Batch) -> Result<Option<u64>, ResultsError> {
        let was_empty = self.stamp()?.length == 0;
        let restored = self.compare_and_complete(batch)?;
        // What reads back may be only in the system's cache, and only a sync tells that it failed to
        // write it. No later one would, so the file must not be found again.
        if restored.is_some()
            && !was_empty
            && let Err(error) = self.file.get_ref().sync_data()
            && !matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported)
        {
            let aside = set_aside(&self.path)?;
            let cause = format!(
                "{error}; the file is now {}; check the disk, then run the same command again to write it anew",
                aside.display()
            );
            return Err(explain(&self.path, &io::Error::new(error.kind(), cause)).into());
        }
        Ok(restored)
    }

    fn compare_and_complete(&mut self, batch: &Batch) -> Result<Option<u64>, ResultsError> {
        let stamp = self.stamp()?;
        if stamp.length == batch.counts()?.result_bytes && batch.mark()? == Some(stamp.to_string())
        {
            self.left = Some(stamp);
            return Ok(Some(0));
        }
        let mut file = self.file.get_ref().try_clone()?;
        file.rewind()?;
        let length = file.metadata()?.len();
        let mut held = BufReader::with_capacity(BUFFER_BYTES, file).take(length);
        let (mut line, mut agrees, mut restored) = (Vec::new(), true, 0);
        batch.results(Order::Finished { skip: 0 }, |id, stored| {
            line.resize(stored.len().min(held.limit() as usize), 0);
            agrees = agrees && held.read_exact(&mut line).is_ok() && stored.starts_with(&line);
            if agrees && line.len() < stored.len() {
                if !is_json(stored) {
                    return Err(io::Error::other(ResultsError::DamagedResult(id.to_owned())));
                }
                restored += 1;
                let written = self.file.write_all(&stored[line.len()..]);
                written.map_err(|error| explain(&self.path, &error))?;
            }
            Ok(())
        })?;
        self.file.flush().map_err(|error| explain(&self.path, &error))?;
        self.left = (agrees && held.limit() == 0).then_some(self.stamp()?);
        Ok(self.left.map(|_| restored))
    }

    /// Makes the file hold each of the batch's results once. Nothing is overwritten.
    pub fn repair(&mut self, batch: &Batch) -> Result<Repair, ResultsError> {
        let repair = self.make_whole(batch)?;
        // Spares reading the file again at the start and the end of each run.
        if let Some(left) = self.left {
            // Without it, as on a full disk, the next run reads the file.
            let _ = batch.set_mark(&left.to_string());
        }
        Ok(repair)
    }

    fn make_whole(&mut self, batch: &Batch) -> Result<Repair, ResultsError> {
        let named = Stamp::at(&self.path).ok();
        let whole = batch.counts()?.result_bytes;
        if named == self.left && named.is_some_and(|file| file.length == whole) {
            return Ok(Repair::default());
        }
        if named.map(|file| file.id) != Some(self.stamp()?.id) {
            *self = Self::open(&self.path)?;
        }
        if let Some(restored) = self.complete(batch)? {
            return Ok(Repair { restored, set_aside: None });
        }
        if self.remove_replaced(batch)?
            && let Some(restored) = self.complete(batch)?
        {
            return Ok(Repair { restored, set_aside: None });
        }
        let set_aside = Some(set_aside(&self.path)?);
        *self = Self::open(&self.path)?;
        Ok(Repair { restored: self.complete(batch)?.unwrap_or(0), set_aside })
    }

    /// Removes, in one step, the lines that the batch has taken back. Says whether there were any.
    fn remove_replaced(&mut self, batch: &Batch) -> Result<bool, ResultsError> {
        let replaced = batch.replaced()?;
        if replaced.is_empty() {
            return Ok(false);
        }
        let failed = |error| explain(&self.path, &error);
        // A link to the file must still lead to it.
        let path = self.path.canonicalize().map_err(failed)?;
        let mut lines = BufReader::with_capacity(BUFFER_BYTES, File::open(&path)?);
        let rest = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path));
        let mut rest = BufWriter::with_capacity(BUFFER_BYTES, rest.map_err(failed)?);
        let (mut line, mut any) = (Vec::new(), false);
        // A line that is cut cannot be recognised, and the state restores it if it still counts.
        while lines.read_until(b'\n', &mut line)? > 0 {
            match line.ends_with(b"\n") && !replaced.contains(&line) {
                true => rest.write_all(&line).map_err(failed)?,
                false => any = true,
            }
            line.clear();
        }
        if any {
            let rest = rest.into_inner().map_err(|error| failed(error.into_error()))?;
            rest.as_file().set_permissions(path.metadata()?.permissions())?;
            persist(rest, &path).map_err(failed)?;
            *self = Self::open(&self.path)?;
        }
        Ok(any)
    }

    /// Adds results that have just been committed.
    pub fn append(&mut self, lines: &[Bytes]) -> io::Result<()> {
        let untouched = self.left.take() == Some(self.stamp()?);
        let written = if lines.iter().map(Bytes::len).sum::<usize>() <= BUFFER_BYTES / 2 {
            // Windows would make a call for each line.
            lines.iter().try_for_each(|line| self.file.write_all(line))
        } else {
            self.file.flush().and_then(|()| append_all(self.file.get_ref(), lines))
        };
        written.and_then(|()| self.file.flush()).map_err(|error| explain(&self.path, &error))?;
        self.left = untouched.then_some(self.stamp()?);
        Ok(())
    }

    fn stamp(&self) -> io::Result<Stamp> {
        Stamp::of(self.file.get_ref())
    }
}

/// Writes all of a shared batch's results in one step, since its workers may share the file too.
/// A file with any line that is not the batch's is set aside first.
pub fn replace_results_file(path: &Path, batch: &Batch) -> Result<Repair, ResultsError> {
    let failed = |error| explain(path, &error);
    let directory = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
    // With a new file's usual permissions, which a temporary one would not have.
    let whole = tempfile::Builder::new().make_in(directory, |path| File::create_new(path));
    let mut whole = BufWriter::with_capacity(BUFFER_BYTES, whole.map_err(failed)?);
    let (mut foreign, mut cut) = (HashSet::new(), Vec::new());
    // Opened first, since another worker may replace it with a file that is newer than the results.
    if let Some(earlier) =
        File::open(path).ok().filter(|it| it.metadata().is_ok_and(|it| it.len() > 0))
    {
        let (mut earlier, replaced) =
            (BufReader::with_capacity(BUFFER_BYTES, earlier), batch.replaced()?);
        while earlier.read_until(b'\n', &mut cut)? > 0 && cut.ends_with(b"\n") {
            foreign.extend((!replaced.contains(&cut)).then(|| xxh3_64(&cut)));
            cut.clear();
        }
    }
    let mut is_cut_ours = cut.is_empty();
    batch.results(Order::Input, |_, line| {
        is_cut_ours = is_cut_ours || line.starts_with(&cut);
        if !foreign.is_empty() {
            foreign.remove(&xxh3_64(line));
        }
        whole.write_all(line).map_err(failed)
    })?;
    let whole = whole.into_inner().map_err(|error| failed(error.into_error()))?;
    let mut repair = Repair::default();
    if !foreign.is_empty() || !is_cut_ours {
        repair.set_aside = Some(set_aside(path)?);
    }
    persist(whole, path).map_err(failed)?;
    Ok(repair)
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
