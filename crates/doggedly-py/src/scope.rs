//! The attempt that the running code is part of.
//!
//! An attempt makes itself known in a context variable. But setting one costs as much as all the
//! rest of a call that succeeds, so a plain first attempt sets nothing. Code that writes or hands
//! work off finds the decorator's own frame on its stack, and the scope is made then. Such frames
//! are counted, so that the stack is searched only while there may be one.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use doggedly::clock;
use doggedly_core as engine;
use doggedly_core::{Cause, Failure, Kind, Reason, Sent, Stopped, Tick, Unsafe};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use crate::interpreter::{clean_up, invoke_with};
use crate::package;
use crate::policy::Policy;

/// An attempt may run for days, so it remembers only so many checks.
const MOST_CHECKS: usize = 256;
/// After so many keys, it is taken to have read them all.
const MOST_READS: usize = 1 << 16;

thread_local! {
    /// The blocking wrappers that are running on this thread, in any of its greenlets.
    static BLOCKING_WRAPPERS: Cell<usize> = const { Cell::new(0) };
}
/// The coroutines' wrappers that have begun and not ended. Any thread may resume one.
static ASYNC_WRAPPERS: AtomicIsize = AtomicIsize::new(0);

/// The engine's scope. That of an outermost first attempt is not made until it is used.
pub struct EngineScope {
    made: OnceLock<engine::Scope>,
    /// The policy and the cut to make it with.
    first_attempt: Option<(engine::Policy, Option<Tick>)>,
}

impl Deref for EngineScope {
    type Target = engine::Scope;

    fn deref(&self) -> &engine::Scope {
        self.made.get_or_init(|| {
            let (policy, cut) = self.first_attempt.as_ref().expect("it has one or the other");
            let call = engine::Scope::new(policy, None);
            call.begin(*cut);
            call.pinned()
        })
    }
}

impl From<engine::Scope> for EngineScope {
    fn from(made: engine::Scope) -> Self {
        Self { made: made.into(), first_attempt: None }
    }
}

/// One attempt, as the code inside it sees it.
#[pyclass(frozen, module = "doggedly._native")]
pub struct Scope {
    pub engine: EngineScope,
    parent: Option<Py<Scope>>,
    /// Of two scopes that are both in reach, the one made later is the inner.
    serial: u64,
    /// An adapter is sending, and reports that itself.
    is_request: bool,
    is_over: AtomicBool,
    seen: Mutex<Seen>,
}

/// What is known of an attempt beside its writes.
#[derive(Default)]
struct Seen {
    has_ended: bool,
    sent_request: bool,
    sent_body: bool,
    spent_body: bool,
    checks: VecDeque<Py<PyAny>>,
    /// The hashes of the keys that it has read from a store.
    reads: BTreeSet<i64>,
}

impl Scope {
    #[inline]
    fn new(engine: EngineScope, parent: Option<&Bound<'_, Self>>, is_request: bool) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self {
            engine,
            parent: parent.map(|parent| parent.clone().unbind()),
            serial: SERIAL.fetch_add(1, Relaxed),
            is_request,
            is_over: AtomicBool::new(false),
            seen: Mutex::default(),
        }
    }

    /// For the attempt that `call` has just begun.
    pub fn of_attempt<'py>(
        py: Python<'py>,
        call: &engine::Scope,
        parent: Option<&Bound<'_, Self>>,
    ) -> PyResult<Bound<'py, Self>> {
        Bound::new(py, Self::new(call.pinned().into(), parent, false))
    }

    /// For the first attempt of a call that has none around it.
    #[inline]
    pub fn of_first_attempt<'py>(
        py: Python<'py>,
        policy: &engine::Policy,
        cut: Option<Tick>,
    ) -> PyResult<Bound<'py, Self>> {
        let engine =
            EngineScope { made: OnceLock::new(), first_attempt: Some((policy.clone(), cut)) };
        Bound::new(py, Self::new(engine, None, false))
    }

    /// For a part of this attempt that runs as `engine`, or is an adapter's request.
    pub fn part<'py>(
        this: &Bound<'py, Self>,
        engine: engine::Scope,
        is_request: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let part = Self::new(engine.into(), Some(this), is_request);
        // What is seen of it is kept by the attempt.
        part.end();
        Bound::new(this.py(), part)
    }

    pub fn parent<'py>(&self, py: Python<'py>) -> Option<&Bound<'py, Self>> {
        self.parent.as_ref().map(|parent| parent.bind(py))
    }

    /// The engine's scope, unless nothing has needed it.
    #[inline]
    pub fn used(&self) -> Option<&engine::Scope> {
        self.engine.made.get()
    }

    /// Ends the call with this attempt. If none of its attempts failed, work that outlives it
    /// has nothing more to do with it, unless that may be a hedge's loser.
    pub fn close(&self, is_over: bool) {
        let made = self.used().inspect(|made| made.close());
        self.is_over.store(is_over && !made.is_some_and(engine::Scope::is_hedged), Relaxed);
        self.end();
    }

    fn end(&self) -> Seen {
        std::mem::replace(&mut self.seen(), Seen { has_ended: true, ..Seen::default() })
    }

    /// Ends a failed attempt, and adds to the failure what only Python knows of it. `arguments` are
    /// the call's own.
    pub fn review(
        &self,
        py: Python<'_>,
        failure: &mut Failure,
        arguments: Option<&Py<PyAny>>,
    ) -> PyResult<()> {
        let seen = self.end();
        self.used().inspect(|engine| engine.explain(failure));
        let is_cut = matches!(failure.cause, Cause::Kind(Kind::Connection | Kind::ReadTimeout))
            && failure.sent != Sent::No;
        let mut is_spent = seen.spent_body;
        for check in &seen.checks {
            is_spent |= invoke_with(check.bind(py), (is_cut,))?.is_truthy()?;
        }
        if let Some(arguments) = arguments.filter(|_| seen.sent_body) {
            is_spent |= package::get().any_spent.call(py, (arguments,))?.is_truthy()?;
        }
        // The error's own word on its request counts only if no watcher knows better.
        let mut work = failure.work.filter(|_| !seen.sent_request).unwrap_or_default();
        work.replayable = !is_spent;
        failure.work = Some(work);
        if any_unreadable(py) {
            // Not by an iterator, since another thread may be adding to it.
            let client = package::get().unreadable.bind(py).keys().get_item(0)?;
            let write =
                format!("a write through this version of {client}, which cannot be watched,");
            self.engine.forbid(Unsafe::applied(&write));
        }
        Ok(())
    }

    /// Notes a request, for this attempt and those around it.
    pub fn note_request(&self, method: &str) {
        self.update(|seen| {
            seen.sent_request = true;
            seen.sent_body |= matches!(method, "POST" | "PUT" | "PATCH");
        });
    }

    /// Notes a database's write, whose rows may come from the call's arguments as a body does.
    pub fn note_rows(&self) {
        self.update(|seen| seen.sent_body = true);
    }

    /// Notes that a call inside has stopped with its body half read.
    pub fn note_spent_body(&self) {
        self.update(|seen| seen.spent_body = true);
    }

    fn update(&self, mut change: impl FnMut(&mut Seen)) {
        let chain = std::iter::successors(Some(self), |scope| Some(scope.parent.as_ref()?.get()));
        chain.map(Self::seen).filter(|seen| !seen.has_ended).for_each(|mut seen| change(&mut seen));
    }

    /// No Python code may run while this is held, not even a destructor.
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Scope {
    /// Whether its policy makes more than one attempt.
    #[getter]
    fn may_repeat(&self) -> bool {
        self.engine.policy().attempts_for(Kind::Server).allows_more_than(1)
    }

    /// Whether it has done something that the resend rule forbids to repeat.
    #[getter]
    fn is_unsafe(&self) -> bool {
        self.engine.danger().is_some()
    }

    /// Notes the hashes of keys that are read, for this attempt and those around it.
    #[pyo3(signature = (keys, /))]
    fn note_reads(&self, keys: Vec<i64>) {
        self.update(|seen| {
            let room = MOST_READS - seen.reads.len();
            let new =
                Vec::from_iter(keys.iter().filter(|key| !seen.reads.contains(key)).take(room));
            seen.reads.extend(new);
        });
    }

    /// Whether this attempt or one around it may have read one of these keys.
    #[pyo3(signature = (keys, /))]
    fn has_read(&self, keys: Vec<i64>) -> bool {
        let mut has_read = false;
        self.update(|Seen { reads, .. }| {
            has_read |= reads.len() == MOST_READS || keys.iter().any(|key| reads.contains(key));
        });
        has_read
    }

    /// Keeps the attempt from being repeated, because work of this name may have taken effect.
    #[pyo3(signature = (write, /))]
    fn forbid(&self, write: &str) {
        self.engine.forbid(Unsafe::applied(write));
    }

    /// Notes that a write which `owner` queued, or code outside any attempt, is dropped.
    #[pyo3(signature = (owner, /))]
    fn loses_write_of(&self, owner: Option<&Self>) {
        self.engine.loses_write_of(owner.map(|owner| &*owner.engine));
    }

    /// Raises if this repeats the attempt `owner`, whose write still waits in `queue`.
    #[pyo3(signature = (owner, queue, /))]
    fn sends_write_of(&self, py: Python<'_>, owner: &Self, queue: &str) -> PyResult<()> {
        self.engine.sends_write_of(&owner.engine, queue).map_err(|stopped| refusal(py, stopped))
    }

    /// Raises if this repeats the attempt `reader`, which has read from the stream of `data`.
    #[pyo3(signature = (reader, data, /))]
    fn rereads(&self, py: Python<'_>, reader: &Self, data: &str) -> PyResult<()> {
        self.engine.rereads(&reader.engine, data).map_err(|stopped| refusal(py, stopped))
    }

    /// Whether this repeats the attempt `earlier`, and is bound by its writes.
    #[pyo3(signature = (earlier, /))]
    fn repeats(&self, earlier: &Self) -> bool {
        self.engine.repeats(&earlier.engine)
    }

    /// Whether the two lie in one call, at whatever depth.
    #[pyo3(signature = (other, /))]
    fn shares_call_with(&self, other: &Self) -> bool {
        self.engine.shares_call_with(&other.engine)
    }

    /// Raises if this repeats the attempt `earlier`, which has left the object without a session.
    #[pyo3(signature = (earlier, /))]
    fn changes_detached(&self, py: Python<'_>, earlier: &Self) -> PyResult<()> {
        self.engine.changes_detached(&earlier.engine).map_err(|stopped| refusal(py, stopped))
    }

    /// Has `check(is_cut)` called if this attempt or one around it fails. It is told whether that
    /// was for a broken connection, and says whether a body is left half read.
    #[pyo3(signature = (check, /))]
    fn at_end(&self, check: &Bound<'_, PyAny>) {
        let mut oldest = Vec::new();
        self.update(|seen| {
            seen.checks.push_back(check.clone().unbind());
            if seen.checks.len() > MOST_CHECKS {
                oldest.push(seen.checks.pop_front());
            }
        });
    }

    /// Announces work for another thread. With `is_awaited`, it counts as applied while it runs.
    #[pyo3(signature = (is_awaited, /))]
    fn hand_off(this: &Bound<'_, Self>, is_awaited: bool) -> PyResult<HandOff> {
        let guard = this.get().engine.hand_off();
        let scope = Self::part(this, guard.scope().clone(), false)?.unbind();
        Ok(HandOff { scope, guard: Mutex::new(is_awaited.then_some(guard)) })
    }
}

/// Work that an attempt has handed to another thread.
#[pyclass(frozen, module = "doggedly._native")]
pub struct HandOff {
    #[pyo3(get)]
    scope: Py<Scope>,
    guard: Mutex<Option<engine::HandOff>>,
}

#[pymethods]
impl HandOff {
    fn end(&self) {
        self.guard.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

/// Makes a scope known to all that is called until this is dropped.
pub struct Entered {
    scope: Py<Scope>,
    token: Py<PyAny>,
}

impl Entered {
    pub fn new(scope: Bound<'_, Scope>) -> PyResult<Self> {
        let token = package::get().set_scope.call(scope.py(), (&scope,))?.unbind();
        Ok(Self { scope: scope.unbind(), token })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.scope.get().is_request {
            self.scope.get().is_over.store(true, Relaxed);
        }
        // This fails for a coroutine that is collected elsewhere; a closed scope does no harm.
        clean_up(|py| drop(package::get().reset_scope.call(py, (&self.token,))));
    }
}

/// Makes a failed attempt known to all that is called until this is dropped. That is no part of the
/// attempt, but what it rolls back is just as lost to the next.
pub struct Between(Py<PyAny>);

impl Between {
    pub fn new(failed: &Bound<'_, Scope>) -> PyResult<Self> {
        Ok(Self(package::get().set_failed.call(failed.py(), (failed,))?.unbind()))
    }

    /// The attempt after which the running code comes, if it runs between two.
    pub fn current(py: Python<'_>) -> PyResult<Option<Bound<'_, Scope>>> {
        let failed = package::get().get_failed.call(py, ())?;
        Ok(if failed.is_none() { None } else { Some(failed.cast_into()?) })
    }
}

impl Drop for Between {
    fn drop(&mut self) {
        clean_up(|py| drop(package::get().reset_failed.call(py, (&self.0,))));
    }
}

/// The scope of the attempt that the running code is part of, if any.
#[pyfunction]
#[pyo3(name = "current_scope")]
pub fn current(py: Python<'_>) -> PyResult<Option<Bound<'_, Scope>>> {
    let frames = package::get().frames.bind(py);
    let mut scope = in_context(py)?;
    let may_be_on_stack = running_wrappers() > 0 || !frames.is_empty();
    let (mut unmade, mut next) = (Vec::new(), may_be_on_stack.then(|| top_frame(py)).flatten());
    while let Some(frame) = next_wrapper(next)? {
        next = Some(frame.getattr(intern!(py, "f_back"))?);
        match frames.get_item(key(&frame))?.map(Bound::cast_into::<Scope>) {
            None => unmade.push(frame),
            Some(Err(_stands_aside)) => {}
            Some(Ok(found)) => {
                scope = scope.filter(|it| it.get().serial > found.get().serial).or(Some(found));
                break;
            }
        }
    }
    let mut scope = skip_ended(scope);
    for frame in unmade.iter().rev() {
        let retrier = frame.getattr(intern!(py, "f_locals"))?.get_item(intern!(py, "retrier"))?;
        let policy = retrier.getattr(intern!(py, "policy"))?.cast_into::<Policy>()?;
        let outer = scope.as_ref().map(|outer| outer.get().engine.clone());
        let call = engine::Scope::new(&policy.get().0, outer);
        let made = Scope::of_attempt(py, &call, scope.as_ref())?;
        frames.set_item(key(frame), &made)?;
        scope = Some(made);
    }
    Ok(scope)
}

#[inline]
fn in_context(py: Python<'_>) -> PyResult<Option<Bound<'_, Scope>>> {
    let scope = package::get().get_scope.call(py, ())?;
    Ok(if scope.is_none() { None } else { Some(scope.cast_into()?) })
}

#[inline]
fn skip_ended(mut scope: Option<Bound<'_, Scope>>) -> Option<Bound<'_, Scope>> {
    while let Some(over) = scope.take_if(|scope| scope.get().is_over.load(Relaxed)) {
        scope = over.get().parent(over.py()).cloned();
    }
    scope
}

/// Whether the running code is known to be part of no attempt, without a look at the stack.
#[inline]
pub fn is_plainly_outside(py: Python<'_>) -> PyResult<bool> {
    Ok(running_wrappers() == 0 && !any_on_frames(py) && in_context(py)?.is_none())
}

/// For a call under a wrapper: the scope around it, if that is known without a look at the stack.
#[inline]
pub fn around_lone_wrapper(py: Python<'_>) -> PyResult<Option<Option<Bound<'_, Scope>>>> {
    let is_alone = running_wrappers() == 1 && !any_on_frames(py);
    is_alone.then(|| in_context(py).map(skip_ended)).transpose()
}

/// Whether any frame of any thread has a scope tied to it, or stands aside.
#[inline]
pub fn any_on_frames(py: Python<'_>) -> bool {
    !package::get().frames.bind(py).is_empty()
}

#[inline]
fn running_wrappers() -> usize {
    BLOCKING_WRAPPERS.get() + ASYNC_WRAPPERS.load(Relaxed).cast_unsigned()
}

/// Runs the call of the blocking wrapper that is on top of the stack.
#[inline]
pub fn in_blocking_wrapper<T>(py: Python<'_>, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let result = BLOCKING_WRAPPERS.with(|running| {
        running.set(running.get() + 1);
        let result = call();
        running.set(running.get() - 1);
        result
    });
    close_own(py)?;
    result
}

/// For a coroutine's wrapper, which must [`leave`] in the end.
#[inline]
pub fn enter_async_wrapper(py: Python<'_>) {
    count_async_wrappers(py, 1);
}

#[inline]
fn count_async_wrappers(_py: Python<'_>, change: isize) {
    if cfg!(Py_GIL_DISABLED) {
        ASYNC_WRAPPERS.fetch_add(change, Relaxed);
    } else {
        // The GIL makes this one step, at less cost than an atomic addition.
        ASYNC_WRAPPERS.store(ASYNC_WRAPPERS.load(Relaxed) + change, Relaxed);
    }
}

/// For a coroutine's wrapper that is returning.
#[pyfunction]
pub fn leave(py: Python<'_>) -> PyResult<()> {
    count_async_wrappers(py, -1);
    close_own(py)
}

/// The scope that an HTTP watcher reports to: none while an adapter sends.
#[pyfunction]
pub fn watched_scope(py: Python<'_>) -> PyResult<Option<Bound<'_, Scope>>> {
    Ok(current(py)?.filter(|scope| !scope.get().is_request))
}

/// The frame of the nearest decorator's wrapper, where a first attempt's scope is found.
pub struct Wrapper<'py> {
    frames: &'py Bound<'py, PyDict>,
    key: usize,
}

impl<'py> Wrapper<'py> {
    pub fn nearest(py: Python<'py>) -> PyResult<Option<Self>> {
        let frames = package::get().frames.bind(py);
        Ok(next_wrapper(top_frame(py))?.map(|frame| Self { frames, key: key(&frame) }))
    }

    /// Takes the scope, if one was made. From now on, whatever runs is no part of this call.
    pub fn stand_aside(&self) -> PyResult<Option<Bound<'py, Scope>>> {
        let made = self.frames.get_item(self.key)?;
        self.frames.set_item(self.key, self.frames.py().None())?;
        Ok(made.and_then(|made| made.cast_into().ok()))
    }

    /// Starts another attempt whose scope is made on demand.
    pub fn rejoin(&self) -> PyResult<()> {
        if self.frames.contains(self.key)? { self.frames.del_item(self.key) } else { Ok(()) }
    }
}

/// Whether a scope has been made for the wrapper on top of the stack.
#[inline]
pub fn has_own(py: Python<'_>) -> PyResult<bool> {
    let frames = package::get().frames.bind(py);
    Ok(!frames.is_empty() && frames.contains(top_frame(py).as_ref().map(key))?)
}

/// Closes the scope that was made for the wrapper on top of the stack, if one was.
#[inline]
fn close_own(py: Python<'_>) -> PyResult<()> {
    let frames = package::get().frames.bind(py);
    if frames.is_empty() {
        return Ok(());
    }
    let key = top_frame(py).as_ref().map(key);
    if let Some(made) = frames.get_item(key)? {
        frames.del_item(key)?;
        if let Ok(made) = made.cast::<Scope>() {
            made.get().close(true);
        }
    }
    Ok(())
}

/// A frame's `id`. A reference would keep an abandoned coroutine from being collected.
fn key(frame: &Bound<'_, PyAny>) -> usize {
    frame.as_ptr().addr()
}

#[expect(unsafe_code, reason = "PyO3 has no safe way to the current frame under the stable ABI")]
pub fn top_frame(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    // SAFETY: this thread is attached, and the result is a borrowed reference or null.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }
}

fn next_wrapper(mut next: Option<Bound<'_, PyAny>>) -> PyResult<Option<Bound<'_, PyAny>>> {
    while let Some(frame) = next.filter(|frame| !frame.is_none()) {
        let code = frame.getattr(intern!(frame.py(), "f_code"))?;
        if package::get().wrappers.iter().any(|wrapper| code.is(wrapper)) {
            return Ok(Some(frame));
        }
        next = Some(frame.getattr(intern!(frame.py(), "f_back"))?);
    }
    Ok(None)
}

/// Whether a known client has been imported whose writes cannot be watched.
pub fn any_unreadable(py: Python<'_>) -> bool {
    !package::get().unreadable.bind(py).is_empty()
}

/// The error for a write that must not be sent.
pub fn refusal(py: Python<'_>, stopped: Stopped) -> PyErr {
    let error = package::get().gave_up.error(py, (format!("not sent: {stopped}"),));
    let note = format!("doggedly gave up: {}", Reason::Unsafe);
    let mark = (Reason::Unsafe.as_str(), None::<&str>, 0, clock::now().0, note);
    package::get().leave_mark.call(py, (error.value(py), mark)).err().unwrap_or(error)
}

/// The seconds that the current attempt has left before its `attempt_timeout` or a `deadline`, an
/// outer policy's included; None if it has no limit. It is 0.0 once the time is up.
#[pyfunction]
pub fn remaining(py: Python<'_>) -> PyResult<Option<f64>> {
    let cut = current(py)?.and_then(|scope| scope.get().engine.cut_at());
    Ok(cut.map(|cut| clock::until(cut).as_secs_f64()))
}
