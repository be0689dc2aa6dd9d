//! What outlives an attempt: its threads and tasks, a hedge's losing copy, and what it has used up.
//!
//! One of two concurrent reads that fails leaves the other running, and that must not stop a retry.
//! So where the writes of such work are seen, it is allowed to go on, but not to repeat one.

use std::collections::BTreeMap;

use super::write::UnsafeCause;
use super::{Scope, Stopped, Unsafe, forbid};

#[derive(Debug, Default)]
pub(super) struct Leftovers {
    /// The attempts that have failed so far.
    pub failures: u32,
    /// The attempt that was begun last, counted by the failures before it.
    pub latest: u32,
    /// Work that was handed off has been seen to make a request, so its writes will be seen too.
    pub are_watched: bool,
    /// For each target, the attempt that wrote to it last, and whether it had failed by then.
    writers: BTreeMap<String, (u32, bool)>,
    /// For each attempt that was hedged, whether the second copy has won, once one has.
    races: BTreeMap<u32, Option<bool>>,
}

impl Leftovers {
    fn claim(&mut self, attempt: u32, target: impl Fn() -> String) -> bool {
        if self.failures == 0 {
            return true;
        }
        let claim = (attempt, attempt < self.failures);
        let writer = self.writers.entry(target()).or_insert(claim);
        let is_free = writer.0 == attempt || (writer.0 < attempt && !writer.1);
        if is_free {
            *writer = claim;
        }
        is_free
    }
}

impl Scope {
    /// This scope as the attempt in flight hands it down. Once that has failed, what it left
    /// running and the later attempts cannot both write to one endpoint.
    #[must_use]
    pub fn pinned(&self) -> Scope {
        Self { attempt: Some(self.state().leftovers.failures), ..self.clone() }
    }

    /// The scope for a hedge's second copy of the attempt, unless the first has written or has been
    /// asked to wait.
    pub fn copy(&self) -> Option<Scope> {
        let mut state = self.state();
        (!state.has_written && state.inner_waits.is_empty()).then(|| {
            let attempt = self.attempt.unwrap_or(state.leftovers.latest);
            state.leftovers.races.entry(attempt).or_default();
            Self { is_copy: true, ..self.clone() }
        })
    }

    /// Whether the attempt has had a second copy.
    pub fn is_hedged(&self) -> bool {
        self.race(|_| ()).is_some()
    }

    /// Whether a hedge's second copy has won, by the first write or by [`win`](Self::win).
    pub fn copy_won(&self) -> Option<bool> {
        self.race(|winner| *winner).flatten()
    }

    /// Whether the hedge's other copy has won, so that this one is to be cancelled.
    pub fn has_lost(&self) -> bool {
        self.copy_won() == Some(!self.is_copy)
    }

    /// Makes the first or the second copy the winner, unless the other is. A cancel does not end
    /// all that the loser has started, so its writes are refused from now on.
    pub fn win(&self, is_copy: bool) -> bool {
        self.race(|winner| *winner.get_or_insert(is_copy) == is_copy).unwrap_or(true)
    }

    fn race<T>(&self, look: impl FnOnce(&mut Option<bool>) -> T) -> Option<T> {
        let leftovers = &mut self.state().leftovers;
        leftovers.races.get_mut(&self.attempt.unwrap_or(leftovers.latest)).map(look)
    }

    /// Refuses to go on with a stream that `earlier` has read from, if this repeats that attempt.
    pub fn rereads(&self, earlier: &Scope, name: &str) -> Result<(), Stopped> {
        self.refuse_after(earlier, Unsafe { write: name.into(), cause: UnsafeCause::Spent })
    }

    /// Refuses to send a write that `earlier` has queued, if this repeats that attempt.
    pub fn sends_write_of(&self, earlier: &Scope, name: &str) -> Result<(), Stopped> {
        self.refuse_after(earlier, Unsafe { write: name.into(), cause: UnsafeCause::Queued })
    }

    /// Refuses to change an object that `earlier` has left without a session to write it, if this
    /// repeats that attempt.
    pub fn changes_detached(&self, earlier: &Scope) -> Result<(), Stopped> {
        self.refuse_after(earlier, Unsafe { write: Box::default(), cause: UnsafeCause::Detached })
    }

    /// Whether this repeats the attempt `earlier`, or one around it, and is bound by its writes.
    pub fn repeats(&self, earlier: &Scope) -> bool {
        self.follows(earlier, None)
    }

    /// Whether the two lie in one call, at whatever depth.
    pub fn shares_call_with(&self, other: &Scope) -> bool {
        other.chain().last().is_some_and(|outermost| outermost.holds(self))
    }

    fn follows(&self, earlier: &Scope, marked: Option<bool>) -> bool {
        earlier.bound_by(marked).any(|then| {
            then.attempt.is_some_and(|attempt| attempt < then.state().leftovers.failures)
                && then.holds(self)
        })
    }

    fn refuse_after(&self, earlier: &Scope, danger: Unsafe) -> Result<(), Stopped> {
        // A repeat of what is idempotent is harmless. A loss is not.
        let marked = (danger.cause != UnsafeCause::Queued).then_some(false);
        if !self.follows(earlier, marked) {
            return Ok(());
        }
        forbid(&mut self.levels(marked), danger.clone());
        Err(Stopped::Unsafe(danger))
    }

    /// The scopes that a write binds, whether or not their calls have ended.
    fn bound_by(&self, marked: Option<bool>) -> impl Iterator<Item = &Scope> {
        self.chain().take_while(move |it| marked.or(it.policy().idempotent()) != Some(true))
    }

    /// Asks for leave to write, among the copies and the attempts that may be running. `write` is a
    /// method and a URL, for whose path each attempt may make up other ids.
    pub(super) fn claim(&self, write: &str, marked: Option<bool>) -> Result<(), Stopped> {
        let is_no_id =
            |(nth, part): &(usize, &str)| *nth <= 2 || !part.bytes().any(|it| it.is_ascii_digit());
        let target = || {
            String::from_iter(
                write.split_inclusive('/').enumerate().filter(is_no_id).map(|it| it.1),
            )
        };
        for scope in self.bound_by(marked) {
            scope.state().has_written = true;
            if !scope.win(scope.is_copy) {
                return Err(Stopped::Hedged);
            }
            let Some(attempt) = scope.attempt else { continue };
            let leftovers = &mut scope.state().leftovers;
            // A job's next attempt has a scope of its own, perhaps in another process.
            let is_of_failed_job = scope.node.job_key.is_some() && attempt < leftovers.failures;
            if is_of_failed_job || !leftovers.claim(attempt, target) {
                let cause = UnsafeCause::Outlived;
                return Err(Stopped::Unsafe(Unsafe { write: write.into(), cause }));
            }
        }
        Ok(())
    }
}
