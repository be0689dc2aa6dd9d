//! What happens inside an attempt: its time limit, its writes, and the calls that gave up in it.

#[cfg(feature = "http")]
mod keys;
mod leftovers;
#[cfg(feature = "http")]
mod limits;
#[cfg(feature = "http")]
mod requests;
#[cfg(feature = "http")]
mod responses;
mod write;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

#[cfg(feature = "http")]
pub(crate) use keys::Fingerprint;
use leftovers::Leftovers;
#[cfg(feature = "http")]
pub use limits::CommonLimits;
#[cfg(feature = "http")]
pub(crate) use requests::Intent;
use write::{Entry, UnsafeCause};
pub use write::{Stopped, Unsafe, Write};

use crate::upstream::Seat;
use crate::{Failure, Hints, Kind, Policy, Reason, Tick, Upstream, Work};

/// The attempts of one call, as the code inside them sees them. Clones share it, across threads.
///
/// A driver makes it known to all that an attempt runs, calls [`begin`](Self::begin) before each
/// attempt and [`conclude`](Self::conclude) after one that failed, and [`close`](Self::close)s it
/// at the end. A first attempt needs none until something inside it asks for one.
///
/// A write binds every scope around it, up to the first whose policy says `idempotent`. One that is
/// marked as not idempotent, by itself or by its own policy, binds them all.
#[derive(Clone, Debug)]
pub struct Scope {
    node: Arc<Node>,
    /// It stands for a hedge's second copy.
    is_copy: bool,
    /// The attempt that it stands for, counted by the failures before it, if it is tied to one.
    attempt: Option<u32>,
    /// It stands for work in another thread or task.
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only requests ask"))]
    is_handed_off: bool,
}

#[derive(Debug)]
struct Node {
    policy: Policy,
    parent: Option<Scope>,
    /// For a job, what its keys are made from.
    job_key: Option<String>,
    handed_off: AtomicU32,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    is_closed: bool,
    cut_at: Option<Tick>,
    unkeyed: Vec<Arc<Entry>>,
    #[cfg(feature = "http")]
    keyed: keys::Keyed,
    has_written: bool,
    seat: Option<Weak<Seat>>,
    /// Something inside has stopped as `unsafe`, whatever error was made of that.
    is_forbidden: bool,
    /// Why inner calls gave up, for each kind of failure.
    gave_up: [Option<Reason>; Kind::ALL.len()],
    /// The status on which an inner call last stopped, and what that response said.
    response: Option<(u16, Hints)>,
    /// What upstreams have asked of the inner calls that are waiting for their next attempt.
    inner_waits: Vec<Duration>,
    /// For a job, the limits that a model last announced to it.
    limits: Option<Box<Hints>>,
    #[cfg(feature = "http")]
    heard: Vec<limits::Heard>,
    #[cfg(feature = "http")]
    responses: responses::Responses,
    /// The attempt itself as a write, if its policy says that it is not idempotent.
    itself: Option<Write>,
    leftovers: Leftovers,
}

/// An open scope around a write, and whether the write binds it.
type Level<'s> = (&'s Scope, MutexGuard<'s, State>, bool);

impl Scope {
    /// The scope of a call, inside that of the attempt which makes the call.
    pub fn new(policy: &Policy, parent: Option<Scope>) -> Self {
        Self::assemble(policy, parent, None)
    }

    fn assemble(policy: &Policy, parent: Option<Scope>, job_key: Option<String>) -> Self {
        let (policy, state) = (policy.clone(), Mutex::default());
        let node = Arc::new(Node { policy, parent, job_key, handed_off: 0.into(), state });
        Self { node, is_copy: false, attempt: None, is_handed_off: false }
    }

    /// The policy that it was made with.
    pub fn policy(&self) -> &Policy {
        &self.node.policy
    }

    /// The scope around this one.
    pub fn parent(&self) -> Option<&Scope> {
        self.node.parent.as_ref()
    }

    /// Starts an attempt that must end at `cut_at`.
    pub fn begin(&self, cut_at: Option<Tick>) {
        let is_write = self.node.policy.idempotent() == Some(false);
        let outer = self.parent().filter(|_| is_write);
        let announce = |outer: &Scope| {
            outer.announce(Unsafe::applied("work that is not idempotent"), Some(false)).ok()
        };
        let itself = outer.and_then(announce);
        #[cfg(feature = "http")]
        self.forget_responses();
        let mut state = self.state();
        #[cfg(feature = "http")]
        {
            state.keyed.begin_attempt();
            state.heard.clear();
        }
        (state.cut_at, state.itself) = (cut_at.filter(|at| *at != Tick::NEVER), itself);
        (state.has_written, state.gave_up, state.response) = Default::default();
        state.inner_waits.clear();
        state.leftovers.latest = state.leftovers.failures;
    }

    /// Ends the call. Work that outlives it belongs to the scopes around it alone.
    pub fn close(&self) {
        if !self.is_copy {
            let mut state = self.state();
            let leftovers = std::mem::take(&mut state.leftovers);
            *state = State { is_closed: true, leftovers, ..State::default() };
        }
    }

    /// When the attempt must end, by its own limit or that of one around it.
    pub fn cut_at(&self) -> Option<Tick> {
        self.chain().filter_map(|scope| scope.state().cut_at).min()
    }

    pub(crate) fn has_attempt_timeout(&self) -> bool {
        self.chain().any(|scope| scope.policy().attempt_timeout().is_some())
    }

    /// Announces a write without a key, such as a commit, that is about to be sent.
    pub fn write(&self, name: &str) -> Result<Write, Stopped> {
        self.announce(Unsafe::applied(name), None)
    }

    pub(crate) fn announce(&self, write: Unsafe, marked: Option<bool>) -> Result<Write, Stopped> {
        self.claim(&write.write, marked)?;
        Ok(add_applied(&mut self.levels(marked), write))
    }

    /// Whether `inner` is this scope, or lies inside it.
    pub(crate) fn holds(&self, inner: &Scope) -> bool {
        inner.chain().any(|scope| self.is_same_call(scope))
    }

    fn is_same_call(&self, other: &Scope) -> bool {
        let (own, other) = (&self.node, &other.node);
        Arc::ptr_eq(own, other) || (own.job_key.is_some() && own.job_key == other.job_key)
    }

    /// Notes that a write which `owner` made, or code outside any attempt, is undone or lost.
    /// Attempts that did not make it are not repeated even if idempotent: they would go without it.
    pub fn loses_write_of(&self, owner: Option<&Scope>) {
        let mut levels = self.levels(None);
        for (scope, _, binds) in &mut levels {
            *binds = !owner.is_some_and(|owner| scope.holds(owner));
        }
        forbid(&mut levels, Unsafe::part_of_transaction());
    }

    pub(crate) fn set_seat(&self, seat: Option<Weak<Seat>>) {
        self.state().seat = seat;
    }

    /// The seat of the nearest attempt that has one of this upstream's.
    pub(crate) fn seat_of(&self, upstream: &Upstream) -> Option<Weak<Seat>> {
        let mut seats = self.chain().filter_map(|scope| scope.state().seat.clone());
        seats.find(|seat| seat.upgrade().is_some_and(|seat| seat.is_of(upstream)))
    }

    /// Keeps the attempt from being repeated, because something may have taken effect unseen.
    pub fn forbid(&self, danger: Unsafe) {
        forbid(&mut self.levels(None), danger);
    }

    /// Whether something has ruled out another attempt, whatever error the last one ended in.
    pub fn is_forbidden(&self) -> bool {
        self.state().is_forbidden
    }

    /// Announces work that goes on in another thread or task, until the guard is dropped. If it is
    /// still running when the attempt ends, nothing shows that it will not write.
    pub fn hand_off(&self) -> HandOff {
        self.bound().for_each(|node| _ = node.handed_off.fetch_add(1, SeqCst));
        HandOff(Self { is_handed_off: true, ..self.clone() })
    }

    /// Notes that a call inside the attempt gave up, so that its attempts are not multiplied. See
    /// [`Call::binds_outer`](crate::Call::binds_outer).
    pub fn gave_up(&self, reason: Reason, kind: Option<Kind>) {
        if reason == Reason::Unsafe {
            self.forbid(Unsafe::applied("work that an inner policy gave up on"));
        } else if let Some(kind) = kind {
            self.state().gave_up[kind as usize] = Some(reason);
        }
    }

    /// Notes the response on which a call inside the attempt stopped. An error that is made from it
    /// may keep no more than its status.
    pub fn stopped_on(&self, status: u16, hints: Hints) {
        self.state().response = Some((status, hints));
    }

    /// Notes that a call inside the attempt waits for as long as its upstream has asked. If the
    /// attempt is cut meanwhile, that wait passes to it; and it gets no hedge.
    pub fn begin_wait(&self, asked: Duration) {
        self.chain().for_each(|scope| scope.state().inner_waits.push(asked));
    }

    /// Notes that such a wait is over.
    pub fn end_wait(&self, asked: Duration) {
        for scope in self.chain() {
            let waits = &mut scope.state().inner_waits;
            waits.iter().position(|it| *it == asked).map(|index| waits.swap_remove(index));
        }
    }

    /// For a job, the limits that came with a model's last reply, if there was one.
    pub fn limits(&self) -> Option<Hints> {
        self.state().limits.as_deref().copied()
    }

    /// Why the attempt must not be repeated, if it must not.
    pub fn danger(&self) -> Option<Unsafe> {
        let state = self.state();
        let applied = state.unkeyed.iter().find(|entry| entry.may_be_applied());
        applied.map(|entry| entry.danger.clone()).or_else(|| {
            let write = "work left running in another thread or task".into();
            let is_running = self.node.handed_off.load(SeqCst) > 0 && !state.leftovers.are_watched;
            is_running.then_some(Unsafe { write, cause: UnsafeCause::LeftRunning })
        })
    }

    /// Adds what happened inside the attempt to the failure that it ended in.
    ///
    /// An inner call's error may have been unwrapped or mapped on its way out, so a failure of the
    /// same kind is taken to be it. One of another kind came later, and is this policy's to judge.
    pub fn conclude(&self, policy: &Policy, mut failure: Failure) -> Failure {
        if self.danger().is_some() {
            let replayable = failure.work.is_none_or(|work| work.replayable);
            failure = failure
                .with_work(Work { replayable, marked: Some(false), ..Work::write() })
                .with_earlier_delivery();
        }
        let mut state = self.state();
        state.leftovers.failures += 1;
        if let Some((status, hints)) = state.response
            && (failure.http_status(), failure.hints) == (Some(status), Hints::default())
        {
            failure.hints = hints;
        }
        if let Some(itself) = &mut state.itself {
            itself.ended(Work::write().may_be_applied(policy, &failure));
        }
        let asked = state.inner_waits.iter().max().copied();
        #[cfg(feature = "http")]
        let asked = asked.max(state.responses.asked);
        if failure.hints.retry_after.is_none() && asked.is_some() {
            // A wait that may be another response's does not show that this one turned work away.
            failure.after_delivery |= failure.http_status() == Some(503);
            failure.hints.retry_after = asked;
        }
        let gave_up = failure.gave_up.or(state.gave_up[failure.kind(policy) as usize]);
        Failure { gave_up: state.is_forbidden.then_some(Reason::Unsafe).or(gave_up), ..failure }
    }

    fn chain(&self) -> impl Iterator<Item = &Scope> {
        std::iter::successors(Some(self), |scope| scope.parent())
    }

    fn bound(&self) -> impl Iterator<Item = &Node> {
        let nodes = self.chain().map(|scope| &*scope.node);
        nodes.take_while(|node| node.policy.idempotent() != Some(true))
    }

    /// Locks go from the inside out, so no two threads can wait for each other.
    fn levels(&self, marked: Option<bool>) -> Vec<Level<'_>> {
        let mut is_idempotent = false;
        let level = |scope| {
            let state = Self::state(scope);
            is_idempotent |= scope.node.policy.idempotent() == Some(true);
            (!state.is_closed).then_some((scope, state, !marked.unwrap_or(is_idempotent)))
        };
        self.chain().filter_map(level).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.node.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn forbid(levels: &mut [Level<'_>], danger: Unsafe) {
    add_applied(levels, danger);
    levels.iter_mut().for_each(|(_, state, binds)| state.is_forbidden |= *binds);
}

fn add_applied(levels: &mut [Level<'_>], danger: Unsafe) -> Write {
    let mut write = Write::new(Entry::new(danger, None, Tick::ZERO));
    write.sending();
    add_unkeyed(levels, &write.entry);
    write
}

fn add_unkeyed(levels: &mut [Level<'_>], entry: &Arc<Entry>) {
    for (_, state, _) in levels.iter_mut().filter(|(.., binds)| *binds) {
        let list = &mut state.unkeyed;
        // An attempt may write for days, and one applied write says all there is to say.
        if list.len() == list.capacity() {
            let mut is_first = true;
            list.retain(|it| {
                it.is_open() || (it.may_be_applied() && std::mem::take(&mut is_first))
            });
            list.reserve(list.len());
        }
        list.push(entry.clone());
    }
}

/// Work that an attempt has handed to another thread or task, and that has not ended yet.
#[derive(Debug)]
pub struct HandOff(Scope);

impl HandOff {
    /// The scope for that work to run in.
    pub fn scope(&self) -> &Scope {
        &self.0
    }
}

impl Drop for HandOff {
    fn drop(&mut self) {
        self.0.bound().for_each(|node| _ = node.handed_off.fetch_sub(1, SeqCst));
    }
}
