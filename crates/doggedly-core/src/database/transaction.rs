//! The writes on one connection that a rollback could still undo.
//!
//! A write counts as applied from the moment that it is sent until it is seen to be undone. So an
//! attempt that leaves its transaction open is not repeated any more than one that commits.

use super::statement::Step;
use super::{DatabaseCode, Dialect, Leaves, Statement};
use crate::{Scope, Stopped, Unsafe, Write};

/// What is pending on a connection. A driver that sees its statements reports each of them, with
/// a call to `commit`, `rollback` or `close` as the statement that it amounts to.
#[derive(Debug, Default)]
pub struct Transaction {
    pending: Vec<Pending>,
    /// It began between two attempts, so the call relies on none of it.
    is_of_hook: bool,
}

#[derive(Debug)]
enum Pending {
    Savepoint(Box<[u8]>),
    /// The attempt that made it, if any, and the write as that knows it, unless it is idempotent.
    Write(Option<Scope>, Option<Write>),
}

/// A statement that has been sent.
#[derive(Debug)]
pub struct InFlight {
    statement: Statement,
    scope: Option<Scope>,
    failed: Option<Scope>,
    write: Option<Write>,
    was_in_transaction: bool,
}

/// How a statement ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatementEnd {
    /// It was carried out.
    Done,
    /// The database gave an error.
    Error(DatabaseCode),
    /// The connection was lost.
    Lost,
    /// The driver stopped waiting, or failed by itself, and the connection goes on.
    Unknown,
}

impl Transaction {
    /// Whether nothing is pending, so that a driver need not keep it.
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether one more write outside any attempt would tell nothing new.
    pub fn ends_outside(&self) -> bool {
        matches!(self.pending.last(), Some(Pending::Write(None, _)))
    }

    /// Reports a statement that is about to be sent. It is `in_transaction` unless it would commit
    /// by itself, and `is_idempotent` if the caller has marked it so.
    pub fn send(
        &mut self,
        statement: Statement,
        in_transaction: bool,
        scope: Option<Scope>,
        is_idempotent: bool,
    ) -> Result<InFlight, Stopped> {
        if !in_transaction {
            self.pending.clear(); // They ended unseen, so they stand.
        }
        let name = |scope| match statement.steps.contains(&Step::Commit) {
            _ if statement.writes() => Some(&*statement.verb),
            commits => (commits && self.reaches_outside(scope)).then_some("COMMIT"),
        };
        let write = (scope.as_ref().filter(|_| !is_idempotent))
            .and_then(|scope| Some(scope.announce(Unsafe::statement(name(scope)?), None)))
            .transpose()?;
        if let [Step::Commit, _, ..] = *statement.steps {
            self.pending.clear(); // That commit holds even if the rest fails.
        }
        Ok(InFlight { statement, scope, failed: None, write, was_in_transaction: in_transaction })
    }

    /// Reports how a statement ended, how many `rows` it changed if that is known, and whether the
    /// next one would be `in_transaction`.
    pub fn ended(
        &mut self,
        mut sent: InFlight,
        end: StatementEnd,
        rows: Option<u64>,
        in_transaction: bool,
    ) {
        if self.pending.is_empty() {
            self.is_of_hook = sent.failed.is_some();
        }
        let is_harmless = if sent.statement.writes() {
            sent.statement.counts_rows && rows == Some(0)
        } else {
            end == StatementEnd::Done // No repeat makes the writes again that it has committed.
        };
        if is_harmless {
            sent.undo();
            sent.statement.steps.retain(|step| *step != Step::Write);
        }
        match end {
            StatementEnd::Done => self.apply(sent),
            StatementEnd::Error(code) if code.meaning().1 != Leaves::SessionLost => {
                self.refused(sent, code, rows, in_transaction);
            }
            _ if sent.may_commit(sent.statement.steps.len()) => self.pending.clear(),
            StatementEnd::Unknown => self.keep(&mut sent),
            StatementEnd::Error(_) | StatementEnd::Lost => self.abort(0, sent),
        }
        if !in_transaction {
            self.pending.clear();
        }
    }

    fn apply(&mut self, mut sent: InFlight) {
        let steps = std::mem::take(&mut sent.statement.steps);
        // A script has one write for all of its own, which no single rollback takes back.
        let is_undoable = steps.iter().filter(|step| **step == Step::Write).count() == 1;
        // A driver may begin a transaction for one write. If it has not, that shows afterwards.
        let mut is_open = sent.was_in_transaction || steps == [Step::Write];
        for step in steps {
            match step {
                Step::Write if is_open && is_undoable => self.push(&mut sent),
                Step::Write => {}
                Step::Begin => is_open = true,
                Step::Commit => {
                    self.pending.clear();
                    is_open = false;
                }
                Step::Rollback => self.undo_from(0, &sent),
                Step::Savepoint(name) => self.pending.push(Pending::Savepoint(name)),
                Step::RollbackTo(name) => self.undo_from(self.after_savepoint(Some(&name)), &sent),
                Step::Release(name) => {
                    let released = self.after_savepoint(Some(&name)).saturating_sub(1);
                    let is_savepoint = |it: &mut Pending| matches!(it, Pending::Savepoint(_));
                    self.pending.extract_if(released.., is_savepoint).for_each(drop);
                }
            }
        }
    }

    fn refused(&mut self, mut sent: InFlight, code: DatabaseCode, rows: Option<u64>, open: bool) {
        let Statement { dialect, steps, is_atomic, .. } = &sent.statement;
        let (dialect, is_atomic) = (*dialect, *is_atomic);
        let is_commit = steps.last() == Some(&Step::Commit);
        let before_last = steps.len().saturating_sub(is_commit.into());
        if !is_atomic && rows != Some(0) && (!open || sent.may_commit(before_last)) {
            return self.pending.clear();
        }
        if dialect == Dialect::Postgres && open && !is_commit {
            self.abort(self.after_savepoint(None), sent);
        } else if !open
            || dialect == Dialect::Postgres
            || code.meaning().1 != Leaves::StatementUndone
        {
            self.abort(0, sent);
        } else if is_atomic || rows == Some(0) {
            sent.undo();
        } else {
            self.keep(&mut sent);
        }
    }

    fn keep(&mut self, sent: &mut InFlight) {
        if sent.statement.writes() {
            self.push(sent);
        }
    }

    fn push(&mut self, sent: &mut InFlight) {
        let is_covered = match (self.pending.last(), &sent.scope) {
            (Some(Pending::Write(None, _)), None) => true,
            (Some(Pending::Write(Some(last), write)), Some(scope)) => {
                write.is_some() >= sent.write.is_some() && last.holds(scope) && scope.holds(last)
            }
            _ => false,
        };
        if is_covered {
            sent.undo(); // The one before shares its fate, and stands for both.
        } else {
            self.pending.push(Pending::Write(sent.scope.clone(), sent.write.take()));
        }
    }

    /// The database has undone the statement and what was pending from `start` on.
    fn abort(&mut self, start: usize, mut sent: InFlight) {
        sent.undo();
        self.undo_from(start, &sent);
    }

    fn undo_from(&mut self, start: usize, by: &InFlight) {
        for pending in self.pending.drain(start..) {
            if let Pending::Write(owner, write) = pending {
                write.into_iter().for_each(|mut write| write.ended(false));
                let losers = by.scope.iter().chain(by.failed.iter().filter(|_| !self.is_of_hook));
                losers.for_each(|scope| scope.loses_write_of(owner.as_ref()));
            }
        }
    }

    /// Where the writes after the last savepoint, of this name or any, start. One that is not
    /// known was made before all of them.
    fn after_savepoint(&self, name: Option<&[u8]>) -> usize {
        let is_it = |it: &Pending| match it {
            Pending::Savepoint(own) => name.is_none_or(|name| **own == *name),
            Pending::Write(..) => false,
        };
        self.pending.iter().rposition(is_it).map_or(0, |found| found + 1)
    }

    /// Whether a pending write was made outside this attempt.
    fn reaches_outside(&self, scope: &Scope) -> bool {
        self.pending.iter().any(|pending| match pending {
            Pending::Write(owner, _) => !owner.as_ref().is_some_and(|owner| scope.holds(owner)),
            Pending::Savepoint(_) => false,
        })
    }
}

impl InFlight {
    /// Says that it is sent between a failed attempt and the next, which needs what it may undo.
    #[must_use]
    pub fn after(self, failed: Option<Scope>) -> Self {
        Self { failed, ..self }
    }

    fn undo(&mut self) {
        if let Some(mut write) = self.write.take() {
            write.ended(false);
        }
    }

    /// Whether its first so many steps may have committed something.
    fn may_commit(&self, steps: usize) -> bool {
        let mut is_open = self.was_in_transaction;
        self.statement.steps[..steps].iter().any(|step| {
            is_open = (is_open || *step == Step::Begin) && *step != Step::Rollback;
            *step == Step::Commit || (*step == Step::Write && !is_open)
        })
    }
}
