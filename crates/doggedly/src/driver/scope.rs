//! What a policy tells the policies inside it, and what it hears back.
//!
//! It is kept for the thread, and set only while a try runs or is polled, so tasks that share a
//! thread never see each other's.

use std::cell::Cell;
use std::time::Duration;

use crate::engine::{self, Progress, Rng, Tick};
use crate::{Failure, Kind, Reason, Work};

thread_local! {
    static DEADLINE: Cell<Tick> = const { Cell::new(Tick::NEVER) };
    /// The waits left out so far, inside `testing::no_wait`.
    static SKIPPED: Cell<Option<Duration>> = const { Cell::new(None) };
    /// How many calls have given up. A try that sees this grow had one inside it.
    static STOPS: Cell<u64> = const { Cell::new(0) };
    static LAST_UNSAFE: Cell<u64> = const { Cell::new(0) };
    static LAST_STOP: Cell<Option<(Reason, Option<Kind>)>> = const { Cell::new(None) };
}

/// The time left for the try in which this is called, if a deadline or `attempt_timeout` limits it.
///
/// A blocking try cannot be cut from outside, so give this to whatever it waits for.
pub fn remaining() -> Option<Duration> {
    #[cfg(feature = "tokio")]
    use super::async_now as now;
    #[cfg(not(feature = "tokio"))]
    use super::blocking_now as now;
    Some(deadline()).filter(|at| *at != Tick::NEVER).map(|at| at - now())
}

#[inline]
pub(super) fn deadline() -> Tick {
    DEADLINE.get()
}

/// Tells the policy around this one, if there is any, that a call gave up.
#[cold]
pub(super) fn note(reason: Reason, kind: Option<Kind>) {
    STOPS.set(STOPS.get() + 1);
    LAST_STOP.set(Some((reason, kind)));
    if reason == Reason::Unsafe {
        LAST_UNSAFE.set(STOPS.get());
    }
}

/// The call that gave up inside a try, if one did.
#[derive(Clone, Copy, Default)]
pub(super) struct Inner(Option<(Reason, Option<Kind>)>);

impl Inner {
    /// Runs one stretch of a try that must end at `deadline`.
    #[inline]
    pub fn watch<T>(&mut self, deadline: Tick, work: impl FnOnce() -> T) -> T {
        struct Restore(Tick);
        impl Drop for Restore {
            #[inline]
            fn drop(&mut self) {
                DEADLINE.set(self.0);
            }
        }
        let stops = STOPS.get();
        let _outer = (deadline != Tick::NEVER)
            .then(|| Restore(DEADLINE.replace(deadline.min(DEADLINE.get()))));
        let output = work();
        if STOPS.get() != stops {
            *self = self.heard_since(stops);
        }
        output
    }

    #[cold]
    fn heard_since(self, stops: u64) -> Inner {
        let was_unsafe = matches!(self.0, Some((Reason::Unsafe, _))) || LAST_UNSAFE.get() > stops;
        Inner(if was_unsafe { Some((Reason::Unsafe, None)) } else { LAST_STOP.get() })
    }

    /// The reason for which an inner policy gave up on this failure, if it did.
    ///
    /// The inner error may have been unwrapped or mapped on its way out, so a failure of the same
    /// kind is taken to be it. One of another kind came later, and is this policy's to judge.
    pub fn blame(self, policy: &engine::Policy, failure: &Failure, now: Tick) -> Option<Reason> {
        let kind = || {
            let (mut progress, mut rng) = (Progress::default(), Rng::with_seed(0));
            progress.start(Work::default(), || now);
            progress.judge(policy, Work::default(), failure, now, None, &mut rng).kind
        };
        match self.0 {
            Some((Reason::Unsafe, _)) => Some(Reason::Unsafe),
            Some((reason, inner)) if inner == Some(kind()) => failure.gave_up.or(Some(reason)),
            _ => failure.gave_up,
        }
    }
}

/// Runs `work` with waits left out and added to `skipped`.
pub(crate) fn skipping<T>(skipped: &mut Duration, work: impl FnOnce() -> T) -> T {
    struct Restore<'s>(&'s mut Duration, Option<Duration>);
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            *self.0 = SKIPPED.replace(self.1).unwrap_or_default();
        }
    }
    let outer = SKIPPED.replace(Some(*skipped));
    let _restore = Restore(skipped, outer);
    work()
}

/// How far the drivers' clock is ahead of the real one.
#[inline]
pub(crate) fn skipped() -> Duration {
    SKIPPED.get().unwrap_or_default()
}

#[inline]
pub(super) fn is_skipping() -> bool {
    SKIPPED.get().is_some()
}

/// Moves the clock on instead of waiting, if waits are being left out.
pub(super) fn skip(wait: Duration) -> bool {
    SKIPPED.set(SKIPPED.get().map(|skipped| skipped.saturating_add(wait)));
    is_skipping()
}
