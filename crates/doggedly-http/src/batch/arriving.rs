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
        Arriving { allowance: self, earlier: None, latest, may_spill: true }
    }
}

/// A body so far.
pub(super) struct Arriving<'a> {
    allowance: &'a Allowance,
    /// A file, and how many bytes of it are the start of the body.
    earlier: Option<(File, u64)>,
    latest: Vec<u8>,
    may_spill: bool,
}

impl Arriving<'_> {
    pub fn push(&mut self, piece: &[u8]) {
        let Allowance { bytes, used } = self.allowance;
        self.latest.extend_from_slice(piece);
        used.update(|used| used + piece.len() as u64);
        if self.may_spill && used.get() > *bytes && self.latest.len() > OWN_BYTES {
            // An answer must not be lost for want of a temporary file. Its own limit still holds.
            self.may_spill = self.spill().is_ok();
        }
    }

    fn spill(&mut self) -> io::Result<()> {
        let (file, length) = match &mut self.earlier {
            Some(earlier) => earlier,
            none => none.insert((tempfile::tempfile()?, 0)),
        };
        file.write_all(&self.latest)?;
        *length += self.latest.len() as u64;
        self.take_latest();
        Ok(())
    }

    pub fn whole(mut self) -> io::Result<Vec<u8>> {
        let latest = self.take_latest();
        let Some((file, length)) = &mut self.earlier else {
            return Ok(latest);
        };
        let mut whole = Vec::with_capacity(*length as usize + latest.len());
        file.rewind().and_then(|()| file.take(*length).read_to_end(&mut whole)).map_err(explain)?;
        whole.extend(latest);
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
    let advice = "set TMPDIR, lower -c or use --save";
    io::Error::new(
        error.kind(),
        format!("cannot read a large body back from {place}: {error}; {advice}"),
    )
}
