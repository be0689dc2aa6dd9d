//! A quick look at a body as it arrives, which spares most saved files being read back.

use doggedly_core::Redactor;
use memchr::memmem;

/// Looks for the traces of credentials. The default knows none, and does nothing.
#[derive(Default)]
pub(super) struct Sieve {
    /// It knows those that all jobs share.
    shared: Redactor,
    /// The traces of the job's own.
    traces: Vec<Vec<u8>>,
    /// No trace is longer. 0 if there is no credential.
    reach: usize,
    /// So many of the last bytes, in which one may have begun.
    tail: Vec<u8>,
    /// The bytes that have passed, unless they held a trace.
    clean: Option<u64>,
}

impl Sieve {
    pub fn new(shared: Redactor, traces: Vec<Vec<u8>>) -> Self {
        let reach = traces.iter().map(|it| it.len() + 1).fold(shared.reach(), usize::max);
        Self { shared, traces, reach, tail: Vec::new(), clean: Some(0) }
    }

    /// Takes the body's next piece.
    pub fn pass(&mut self, piece: &[u8]) {
        let Some(clean) = self.clean.filter(|_| self.reach > 0) else { return };
        let (start, rest) = piece.split_at(piece.len().min(self.reach));
        self.tail.extend_from_slice(start);
        let hides_traces = clean < 2 && is_utf16(&self.tail);
        let is_clean = !hides_traces && !self.has_trace(&self.tail) && !self.has_trace(piece);
        self.clean = is_clean.then_some(clean + piece.len() as u64);
        self.tail.extend_from_slice(&rest[rest.len().saturating_sub(self.reach)..]);
        self.tail.drain(..self.tail.len().saturating_sub(self.reach));
    }

    /// Whether a file of this length is known to hold none. A resumed one has not all passed here.
    pub fn clears(&self, length: u64) -> bool {
        self.reach == 0 || self.clean == Some(length)
    }

    fn has_trace(&self, bytes: &[u8]) -> bool {
        self.shared.may_hold_known(bytes)
            || self.traces.iter().any(|trace| memmem::find(bytes, trace).is_some())
    }
}

/// Whether a body starts with that byte order mark.
pub(super) fn is_utf16(start: &[u8]) -> bool {
    matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}
