//! A call's ties to the attempt around it and to the code inside its own.

use doggedly_core as engine;
use doggedly_core::{Failure, Policy, Tick};
use pyo3::prelude::*;

use crate::scope::{self, Between, Entered, Scope, Wrapper};

/// The scopes of one call. None is made until something needs it.
#[derive(Default)]
pub struct Scopes {
    /// The call runs under the frame of one of the package's wrappers.
    in_wrapper: bool,
    /// What runs now is no part of the call, although that frame is on its stack.
    stands_aside: bool,
    /// None until it has been looked up.
    outer: Option<Option<Py<Scope>>>,
    /// The call's own, which lasts through all its attempts.
    own: Option<engine::Scope>,
    attempt: Option<Py<Scope>>,
    entered: Option<Entered>,
    between: Option<Between>,
    has_failed: bool,
}

impl Scopes {
    #[inline]
    pub fn new(in_wrapper: bool) -> Self {
        let mut scopes = Self::default();
        scopes.in_wrapper = in_wrapper;
        scopes
    }

    /// For an adapter's request or a hedge's copy, which is a part of the attempt `outer`.
    pub fn inside(outer: Option<Bound<'_, Scope>>) -> Self {
        let mut scopes = Self::default();
        scopes.outer = Some(outer.map(Bound::unbind));
        scopes
    }

    /// The attempt around the call. It cannot be looked up during one of the call's own.
    pub fn outer<'py>(&mut self, py: Python<'py>) -> PyResult<Option<&Bound<'py, Scope>>> {
        if self.outer.is_none() {
            let known = if self.in_wrapper { scope::around_lone_wrapper(py)? } else { None };
            let outer = match known {
                Some(outer) => outer,
                None => self.stand_aside(py).and_then(|()| scope::current(py))?,
            };
            self.outer = Some(outer.map(Bound::unbind));
        }
        Ok(self.outer.iter().flatten().next().map(|outer| outer.bind(py)))
    }

    /// The attempt in flight, if its scope has been made.
    pub fn attempt(&self) -> Option<&Py<Scope>> {
        self.attempt.as_ref()
    }

    /// The engine's scope of an attempt that has returned, if anything inside it has needed one.
    #[inline]
    pub fn returned(&mut self, py: Python<'_>) -> PyResult<Option<&engine::Scope>> {
        if self.attempt.is_none() && scope::any_on_frames(py) {
            self.stand_aside(py)?;
        }
        Ok(self.attempt.as_ref().and_then(|attempt| attempt.get().used()))
    }

    /// Starts an attempt of a function or a block.
    #[inline]
    pub fn begin(
        &mut self,
        py: Python<'_>,
        policy: &Policy,
        cut: Option<Tick>,
        needs_scope: bool,
    ) -> PyResult<()> {
        if self.in_wrapper && !needs_scope && self.own.is_none() {
            let stood_aside = std::mem::take(&mut self.stands_aside);
            let wrapper = if stood_aside { Wrapper::nearest(py)? } else { None };
            return wrapper.map_or(Ok(()), |wrapper| wrapper.rejoin());
        }
        self.between = None;
        self.stand_aside(py)?;
        let outer = self.outer(py)?.cloned();
        let attempt = if outer.is_none() && self.own.is_none() {
            Scope::of_first_attempt(py, policy, cut)?
        } else {
            let within = || outer.as_ref().map(|outer| outer.get().engine.clone());
            let own = self.own.get_or_insert_with(|| engine::Scope::new(policy, within()));
            own.begin(cut);
            Scope::of_attempt(py, own, outer.as_ref())?
        };
        self.attempt = Some(attempt.unbind());
        self.enter(py)
    }

    /// Starts an attempt that is only a part of the one around it.
    pub fn begin_part(&mut self, py: Python<'_>, is_request: bool) -> PyResult<()> {
        if let Some(outer) = self.outer(py)? {
            let part = Scope::part(outer, outer.get().engine.clone(), is_request)?;
            self.entered = Some(Entered::new(part)?);
        }
        Ok(())
    }

    /// Makes the attempt in flight known in this context.
    pub fn enter(&mut self, py: Python<'_>) -> PyResult<()> {
        let attempt = self.attempt.as_ref().map(|attempt| attempt.bind(py).clone());
        self.entered = attempt.map(Entered::new).transpose()?;
        Ok(())
    }

    /// Takes the attempt in flight away from the wrapper, for a coroutine to [`enter`](Self::enter).
    pub fn detach(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.attempt.is_none() {
            scope::current(py)?;
        }
        self.stand_aside(py)?;
        (self.in_wrapper, self.entered) = (false, None);
        Ok(())
    }

    /// Keeps what runs from now until the next attempt, such as a hook, from being a part of the call.
    #[inline]
    pub fn stand_aside(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.in_wrapper
            && !std::mem::replace(&mut self.stands_aside, true)
            && let Some(wrapper) = Wrapper::nearest(py)?
            && let Some(made) = wrapper.stand_aside()?
        {
            self.outer = Some(made.get().parent(py).map(|outer| outer.clone().unbind()));
            self.own = Some(made.get().engine.clone());
            self.attempt = Some(made.unbind());
        }
        Ok(())
    }

    /// Ends the attempt in flight, and takes over the scope that was made for it, if one was.
    pub fn end(&mut self, py: Python<'_>) -> PyResult<()> {
        self.entered = None;
        if scope::any_on_frames(py) {
            self.stand_aside(py)?;
        }
        self.outer(py).map(drop)
    }

    /// Adds what happened inside the attempt that has [ended](Self::end) to its failure.
    /// `runs_between` says that the caller's code may run before the next.
    pub fn conclude(
        &mut self,
        py: Python<'_>,
        policy: &Policy,
        mut failure: Failure,
        runs_between: bool,
        arguments: impl FnOnce() -> PyResult<Option<Py<PyAny>>>,
    ) -> PyResult<Failure> {
        if self.attempt.is_none() && (runs_between || scope::any_unreadable(py)) {
            let outer = self.outer(py)?.cloned();
            let within = outer.as_ref().map(|outer| outer.get().engine.clone());
            let own = self.own.insert(engine::Scope::new(policy, within));
            self.attempt = Some(Scope::of_attempt(py, own, outer.as_ref())?.unbind());
        }
        let Some(attempt) = self.attempt.take() else {
            return Ok(failure);
        };
        self.has_failed = true;
        self.own.get_or_insert_with(|| attempt.get().engine.clone());
        attempt.get().review(py, &mut failure, arguments()?.as_ref())?;
        self.between = runs_between.then(|| Between::new(attempt.bind(py))).transpose()?;
        Ok(attempt.get().engine.conclude(policy, failure))
    }

    /// Whether the caller's code has, since the last attempt, lost a write that the next relies on.
    #[inline]
    pub fn is_forbidden(&self) -> bool {
        self.between.is_some() && self.own.as_ref().is_some_and(engine::Scope::is_forbidden)
    }

    /// Whether the call has a scope, which may refuse a later attempt's write.
    pub fn is_made(&self) -> bool {
        self.own.is_some()
    }

    /// Whether it has made keyed writes, which a later attempt must repeat or be refused.
    pub fn has_keyed_writes(&self) -> bool {
        self.own.as_ref().is_some_and(|own| own.store().is_some())
    }

    /// Why the call's work must not be repeated, if a write shows it.
    pub fn danger(&self) -> Option<engine::Unsafe> {
        self.own.as_ref()?.danger()
    }

    /// Ends the call.
    #[inline]
    pub fn close(&mut self) {
        (self.entered, self.between) = (None, None);
        if let Some(attempt) = self.attempt.take() {
            attempt.get().close(!self.has_failed);
        } else if let Some(own) = &self.own {
            own.close();
        }
        self.own = None;
    }
}

impl Drop for Scopes {
    #[inline]
    fn drop(&mut self) {
        self.close();
    }
}
