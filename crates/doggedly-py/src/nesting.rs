//! What a call tells the policies around it, and the next hop of a redirect.
//!
//! Notes are left only by calls that stop or are redirected, so a plain success pays nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use doggedly::clock;
use doggedly_core::Tick;
use pyo3::prelude::*;

use crate::interpreter::Imported;

/// When a call last stopped as unsafe, in any thread or task; zero if none has.
static LAST_UNSAFE: AtomicU64 = AtomicU64::new(0);
static ANY_REDIRECT: AtomicBool = AtomicBool::new(false);
static SET_HOP: Imported = Imported::new("doggedly._context", "hop.set");

/// Tells whatever policy surrounds this call that its try must not be repeated.
pub fn note_unsafe(py: Python<'_>, spent_body: bool) -> PyResult<()> {
    static NOTE: Imported = Imported::new("doggedly._context", "note_unsafe");
    let now = clock::now().0;
    LAST_UNSAFE.store(now, Relaxed);
    NOTE.call(py, (now, spent_body)).map(drop)
}

/// When calls in this thread or task last stopped as unsafe.
#[derive(Clone, Copy, Default)]
pub struct Noted {
    pub unsafe_at: Option<Tick>,
    /// The last such stop that left a body half read.
    pub spent_at: Option<Tick>,
}

pub fn noted(py: Python<'_>) -> PyResult<Noted> {
    static GET: Imported = Imported::new("doggedly._context", "unsafe_stops.get");
    if LAST_UNSAFE.load(Relaxed) == 0 {
        return Ok(Noted::default());
    }
    let (unsafe_at, spent_at): (Option<u64>, Option<u64>) = GET.get(py)?.call0()?.extract()?;
    Ok(Noted { unsafe_at: unsafe_at.map(Tick), spent_at: spent_at.map(Tick) })
}

/// Whether a result, or the frames of an error, hold what another thread or task gave up on as
/// unsafe since `started`.
pub fn holds_unsafe(outcome: &Bound<'_, PyAny>, started: Tick) -> PyResult<bool> {
    static HOLDS: Imported = Imported::new("doggedly._why", "holds_unsafe");
    Ok(LAST_UNSAFE.load(Relaxed) >= started.0
        && HOLDS.call(outcome.py(), (outcome, started.0))?.is_truthy()?)
}

/// What the hops of a redirect so far pass to the next.
pub struct Hop {
    /// On the real clock.
    pub deadline: Option<Tick>,
    /// One of them was carried out, and is not safe to repeat.
    pub delivered: bool,
}

impl Hop {
    pub fn pass_on(self, py: Python<'_>) -> PyResult<()> {
        if self.deadline.is_some() || self.delivered {
            ANY_REDIRECT.store(true, Relaxed);
            SET_HOP.get(py)?.call1(((self.deadline.map(|end| end.0), self.delivered),))?;
        }
        Ok(())
    }

    /// The hop that led to the request now starting, if one did.
    #[inline]
    pub fn take(py: Python<'_>) -> PyResult<Option<Self>> {
        static GET_HOP: Imported = Imported::new("doggedly._context", "hop.get");
        static IS_FOLLOWING: Imported = Imported::new("doggedly._trace", "is_following_redirect");
        if !ANY_REDIRECT.load(Relaxed) {
            return Ok(None);
        }
        let hop: Option<(Option<u64>, bool)> = GET_HOP.get(py)?.call0()?.extract()?;
        let Some((deadline, delivered)) = hop else {
            return Ok(None);
        };
        SET_HOP.get(py)?.call1((py.None(),))?;
        let follows = IS_FOLLOWING.call(py, ())?.is_truthy()?;
        Ok(follows.then_some(Self { deadline: deadline.map(Tick), delivered }))
    }
}
