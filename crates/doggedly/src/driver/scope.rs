//! What a policy tells the policies inside it, and what it hears back.
//!
//! It is kept for the thread, and set only while a try runs or is polled, so tasks that share a
//! thread never see each other's.

use std::cell::Cell;
use std::time::Duration;

use crate::engine::{self, Progress, Rng, Tick};
use crate::{Failure, Kind, Reason, Work};

struct Scope {
    deadline: Cell<Tick>,
    /// Whether waits are left out, as in `testing::no_wait`, and how many nanoseconds of them so far.
    is_skipping: Cell<bool>,
    skipped: Cell<u64>,
    /// How many calls have given up. A try that sees this grow had one inside it.
    stops: Cell<u64>,
    last_unsafe: Cell<u64>,
    last_stop: Cell<Option<(Reason, Option<Kind>)>>,
}

thread_local! {
    static SCOPE: Scope = const {
        Scope {
            deadline: Cell::new(Tick::NEVER),
            is_skipping: Cell::new(false),
            skipped: Cell::new(0),
            stops: Cell::new(0),
            last_unsafe: Cell::new(0),
            last_stop: Cell::new(None),
        }
    };
}

/// Unlike `with`, `try_with` is inlined into other crates, where it is then a single instruction.
#[inline(always)]
fn scope<T>(look: impl FnOnce(&Scope) -> T) -> T {
    match SCOPE.try_with(look) {
        Ok(seen) => seen,
        Err(_) => unreachable!("it has no destructor"),
    }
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
    scope(|it| it.deadline.get())
}

/// Tells the policy around this one, if there is any, that a call gave up.
#[cold]
pub(super) fn note(reason: Reason, kind: Option<Kind>) {
    scope(|it| {
        it.stops.update(|stops| stops + 1);
        it.last_stop.set(Some((reason, kind)));
        if reason == Reason::Unsafe {
            it.last_unsafe.set(it.stops.get());
        }
    });
}

/// The call that gave up inside a try, if one did.
#[derive(Clone, Copy, Default)]
pub(super) struct Inner(Option<(Reason, Option<Kind>)>);

impl Inner {
    /// Runs one stretch of a try that must end at `deadline`.
    #[inline(always)]
    pub fn watch<T>(&mut self, deadline: Tick, work: impl FnOnce() -> T) -> T {
        struct Restore(Tick);
        impl Drop for Restore {
            #[inline(always)]
            fn drop(&mut self) {
                scope(|it| it.deadline.set(self.0));
            }
        }
        let _outer = (deadline < self::deadline())
            .then(|| Restore(scope(|it| it.deadline.replace(deadline))));
        let stops = scope(|it| it.stops.get());
        let output = work();
        if scope(|it| it.stops.get()) != stops {
            *self = self.heard_since(stops);
        }
        output
    }

    #[cold]
    fn heard_since(self, stops: u64) -> Inner {
        let (last_unsafe, last_stop) = scope(|it| (it.last_unsafe.get(), it.last_stop.get()));
        let was_unsafe = matches!(self.0, Some((Reason::Unsafe, _))) || last_unsafe > stops;
        Inner(if was_unsafe { Some((Reason::Unsafe, None)) } else { last_stop })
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

/// Runs `work` with waits left out, and their nanoseconds added to `skipped`.
pub(crate) fn skipping<T>(skipped: &mut u64, work: impl FnOnce() -> T) -> T {
    struct Restore<'s>(&'s mut u64, (bool, u64));
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            *self.0 = swap(self.1).1;
        }
    }
    fn swap((is_skipping, skipped): (bool, u64)) -> (bool, u64) {
        scope(|it| (it.is_skipping.replace(is_skipping), it.skipped.replace(skipped)))
    }
    let outer = swap((true, *skipped));
    let _restore = Restore(skipped, outer);
    work()
}

/// How many nanoseconds the drivers' clock is ahead of the real one.
#[inline]
pub(crate) fn skipped() -> u64 {
    scope(|it| it.skipped.get())
}

/// The drivers' time for a real one.
#[inline]
pub(super) fn ahead_of(real: Tick) -> Tick {
    Tick(real.0.saturating_add(skipped()))
}

/// Whether waits are being left out.
#[inline]
pub(super) fn is_skipping() -> bool {
    scope(|it| it.is_skipping.get())
}

/// Moves the clock on instead of waiting, if waits are being left out.
pub(super) fn skip(wait: Duration) -> bool {
    if is_skipping() {
        scope(|it| it.skipped.update(|skipped| (Tick(skipped) + wait).0));
    }
    is_skipping()
}
