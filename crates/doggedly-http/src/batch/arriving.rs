//! Bodies on their way in. Whether one is too large shows only at the limit, so without a common
//! allowance each slot could take that much memory before its job fails.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::mem;

/// So much of a body stays in memory in any case.
const OWN_BYTES: usize = 256 << 10;
/// The most memory that a body is given on its server's word.
const RESERVED_BYTES: u64 = 4 << 20;

/// The memory that all unfinished bodies share. Beyond it they wait in temporary files.
pub(super) struct Allowance {
    bytes: u64,
    used: Cell<u64>,
}

impl Allowance {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, used: Cell::new(0) }
    }

    /// Starts a body that is said to be this long.
    pub fn begin(&self, announced: u64) -> Arriving<'_> {
        let latest = Vec::with_capacity(announced.min(self.bytes).min(RESERVED_BYTES) as usize);
        Arriving { allowance: self, earlier: None, latest }
    }
}

/// A body so far.
pub(super) struct Arriving<'a> {
    allowance: &'a Allowance,
    earlier: Option<File>,
    latest: Vec<u8>,
}

impl Arriving<'_> {
    pub fn push(&mut self, piece: &[u8]) -> io::Result<()> {
        let Allowance { bytes, used } = self.allowance;
        self.latest.extend_from_slice(piece);
        used.update(|used| used + piece.len() as u64);
        if used.get() > *bytes && self.latest.len() > OWN_BYTES {
            let mut file =
                self.earlier.take().map_or_else(tempfile::tempfile, Ok).map_err(explain)?;
            file.write_all(&self.take_latest()).map_err(explain)?;
            self.earlier = Some(file);
        }
        Ok(())
    }

    pub fn whole(mut self) -> io::Result<Vec<u8>> {
        let latest = self.take_latest();
        let Some(file) = &mut self.earlier else {
            return Ok(latest);
        };
        let mut whole = Vec::new();
        let read = file.write_all(&latest).and_then(|()| file.rewind());
        read.and_then(|()| file.read_to_end(&mut whole)).map_err(explain)?;
        Ok(whole)
    }

    fn take_latest(&mut self) -> Vec<u8> {
        self.allowance.used.update(|used| used - self.latest.len() as u64);
        mem::take(&mut self.latest)
    }
}

impl Drop for Arriving<'_> {
    fn drop(&mut self) {
        self.take_latest();
    }
}

fn explain(error: io::Error) -> io::Error {
    let place = std::env::temp_dir().display().to_string();
    let advice = "make room there, set TMPDIR, lower -c or use --save";
    io::Error::new(error.kind(), format!("cannot hold a large body in {place}: {error}; {advice}"))
}
