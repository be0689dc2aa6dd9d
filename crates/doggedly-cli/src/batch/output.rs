//! Getting the results to where they go: before, during and after a run.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Context;
use bytes::Bytes;
use doggedly_http::batch::{Repair, ResultsError, ResultsFile, replace_results_file};
use doggedly_queue::{Batch, Location, Order};

use super::places::{Places, Results};
use crate::common::progress::say;
use crate::common::words;

/// Takes results as they are committed.
pub type Sink = Box<dyn FnMut(&[Bytes]) -> io::Result<()> + Send>;

/// The results' way out. Each run's output holds every done job, those of earlier runs included.
pub enum Output<'a> {
    File(&'a Path, ResultsFile),
    Stream(BufWriter<File>),
    /// Workers that share a batch write all of it when it ends, since each sees only its own share.
    SharedFile(&'a Path),
    SharedStream(BufWriter<File>),
    /// What is left to do once the sink has been handed over.
    Check(&'a Path),
    Nothing,
}

impl<'a> Output<'a> {
    pub fn open(places: &'a Places) -> anyhow::Result<Self> {
        let shared = matches!(places.state, Location::Postgres(_));
        let stream = match &places.results {
            Results::File(path) if shared => {
                let writable = File::options().append(true).create(true).open(path);
                writable
                    .with_context(|| format!("cannot write the results to {}", path.display()))?;
                return Ok(Self::SharedFile(path));
            }
            Results::File(path) => return Ok(Self::File(path, ResultsFile::open(path)?)),
            Results::Stdout => io::stdout().as_fd().try_clone_to_owned()?.into(),
            Results::Stream(path) => {
                let stream = File::options().append(true).open(path);
                stream.with_context(|| format!("cannot write the results to {}", path.display()))?
            }
        };
        let stream = BufWriter::with_capacity(64 << 10, stream);
        Ok(if shared { Self::SharedStream(stream) } else { Self::Stream(stream) })
    }

    /// Catches up with the results so far, and gives the sink for those to come.
    pub fn begin(&mut self, batch: &Batch, fresh: bool) -> Result<Option<Sink>, ResultsError> {
        match std::mem::replace(self, Self::Nothing) {
            Self::File(path, mut file) => {
                if fresh {
                    file.clear()?;
                }
                tell(path, &file.repair(batch)?);
                *self = Self::Check(path);
                Ok(Some(Box::new(move |lines| file.append(lines))))
            }
            Self::Stream(mut stream) => {
                write_all(batch, &mut stream)?;
                Ok(Some(Box::new(move |lines| {
                    let written = lines.iter().try_for_each(|line| stream.write_all(line));
                    written.and_then(|()| stream.flush()).map_err(explain)
                })))
            }
            shared => {
                if let (Self::SharedFile(path), true) = (&shared, fresh) {
                    File::create(path)?;
                }
                *self = shared;
                Ok(None)
            }
        }
    }

    /// Call it once the sink is dropped.
    pub fn finish(self, batch: &Batch) -> Result<(), ResultsError> {
        match self {
            // The file may have been cut or removed while the run went on.
            Self::Check(path) => tell(path, &ResultsFile::open(path)?.repair(batch)?),
            Self::SharedFile(path) => tell(path, &replace_results_file(path, batch)?),
            Self::SharedStream(mut stream) => write_all(batch, &mut stream)?,
            Self::File(..) | Self::Stream(_) | Self::Nothing => {}
        }
        Ok(())
    }
}

fn write_all(batch: &Batch, stream: &mut BufWriter<File>) -> Result<(), ResultsError> {
    batch
        .results(Order::Finished { skip: 0 }, |_, line| stream.write_all(line).map_err(explain))?;
    Ok(stream.flush().map_err(explain)?)
}

fn explain(error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write the results: {error}"))
}

fn tell(path: &Path, repair: &Repair) {
    let path = path.display();
    if let Some(aside) = &repair.set_aside {
        say(&format!(
            "{path} differed from the batch's results, so it is written anew; the old file is {}",
            aside.display()
        ));
    } else if repair.restored > 0 {
        say(&format!("restored {} to {path}", words::count(repair.restored, "missing line")));
    }
}
