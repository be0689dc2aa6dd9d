//! The statements and errors of a database driver, as `doggedly._databases` reports them.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use doggedly_core as engine;
use doggedly_core::{Dialect, Statement, StatementEnd, Transaction};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyType};

use crate::context;
use crate::scope::{self, Between};

/// A database's error code.
#[pyclass(frozen, module = "doggedly._native")]
pub struct DatabaseCode(pub engine::DatabaseCode);

#[pymethods]
impl DatabaseCode {
    #[staticmethod]
    fn postgres(sqlstate: &str) -> Option<Self> {
        engine::DatabaseCode::postgres(sqlstate).map(Self)
    }

    #[staticmethod]
    fn postgres_fatal(sqlstate: Option<&str>, message: &str) -> Option<Self> {
        engine::DatabaseCode::postgres_fatal(sqlstate, message).map(Self)
    }

    #[staticmethod]
    fn mysql(number: u16) -> Self {
        Self(engine::DatabaseCode::Mysql(number))
    }

    #[staticmethod]
    fn sqlite(code: i32) -> Self {
        Self(engine::DatabaseCode::Sqlite(code))
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum State {
    Closed,
    Autocommit,
    /// The next statement begins a transaction.
    Idle,
    InTransaction,
}

/// What is pending on each connection of one driver.
#[pyclass(frozen, module = "doggedly._native")]
pub struct Database {
    dialect: Dialect,
    state_of: Py<PyAny>,
    /// By the connection's address. A reference would keep it open, and some take no weak one.
    transactions: Mutex<HashMap<usize, Transaction>>,
}

impl Database {
    fn transactions(&self) -> MutexGuard<'_, HashMap<usize, Transaction>> {
        self.transactions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update<T>(&self, key: usize, change: impl FnOnce(&mut Transaction) -> T) -> T {
        let mut transactions = self.transactions();
        let mut transaction = transactions.remove(&key).unwrap_or_default();
        let changed = change(&mut transaction);
        if !transaction.is_empty() {
            transactions.insert(key, transaction);
        }
        changed
    }

    fn parse(&self, sql: &Bound<'_, PyAny>, is_batch: bool) -> Statement {
        let parse = |sql: &[u8]| Statement::parse(self.dialect, sql, is_batch);
        match (sql.cast::<PyString>(), sql.cast::<PyBytes>()) {
            (Ok(text), _) => parse(text.to_string_lossy().as_bytes()),
            (_, Ok(bytes)) => parse(bytes.as_bytes()),
            _ => parse(b"statement"),
        }
    }

    fn state(&self, connection: &Bound<'_, PyAny>) -> PyResult<State> {
        Ok(match self.state_of.bind(connection.py()).call1((connection,))?.extract()? {
            0_u8 => State::Closed,
            1 => State::Autocommit,
            2 => State::Idle,
            _ => State::InTransaction,
        })
    }
}

#[pymethods]
impl Database {
    #[new]
    fn new(dialect: &str, state_of: Py<PyAny>) -> PyResult<Self> {
        let dialect = match dialect {
            "postgres" => Dialect::Postgres,
            "mysql" => Dialect::Mysql,
            "sqlite" => Dialect::Sqlite,
            _ => return Err(PyValueError::new_err(format!("no dialect is called {dialect}"))),
        };
        Ok(Self { dialect, state_of, transactions: Mutex::default() })
    }

    /// Whether a transaction is open after a statement, in a session that commits by itself.
    #[pyo3(signature = (sql, was_open, succeeded, /))]
    fn leaves_open(&self, sql: &Bound<'_, PyAny>, was_open: bool, succeeded: bool) -> bool {
        self.parse(sql, false).leaves_open(was_open, succeeded)
    }

    /// Whether a statement need not be reported, by a look at its first word alone. Outside an
    /// attempt, it matters only whether a transaction has written.
    #[pyo3(signature = (connection, sql, /))]
    fn can_skip(&self, connection: &Bound<'_, PyAny>, sql: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(text) = sql.cast::<PyString>().ok().and_then(|it| it.to_str().ok()) else {
            return Ok(false);
        };
        let start = text.as_bytes().trim_ascii_start().get(..6).unwrap_or_default();
        let is = |verb: &&str| start.eq_ignore_ascii_case(verb.as_bytes());
        let has_written = || {
            let key = connection.as_ptr().addr();
            self.transactions().get(&key).is_some_and(Transaction::ends_outside)
        };
        let is_known =
            is(&"select") || (["insert", "update", "delete"].iter().any(is) && has_written());
        Ok(is_known && scope::is_plainly_outside(connection.py())?)
    }

    /// Reports a statement that is about to be sent. None says that its end does not matter.
    #[pyo3(signature = (connection, sql, is_batch, /))]
    fn send(
        this: &Bound<'_, Self>,
        connection: Bound<'_, PyAny>,
        sql: &Bound<'_, PyAny>,
        is_batch: bool,
    ) -> PyResult<Option<InFlight>> {
        let (py, database, key) = (this.py(), this.get(), connection.as_ptr().addr());
        let mut statement = database.parse(sql, is_batch);
        let is_pending = database.transactions().contains_key(&key);
        if statement.is_read() && !is_pending {
            return Ok(None);
        }
        let scope = scope::current(py)?;
        scope.iter().filter(|_| statement.writes()).for_each(|scope| scope.get().note_rows());
        let scope = scope.map(|scope| scope.get().engine.clone());
        let state = database.state(&connection)?;
        if state == State::Closed {
            statement = Statement::parse(database.dialect, b"ROLLBACK", false);
        }
        let is_idempotent = context::marked(py)? == Some(true);
        let sent = database.update(key, |transaction| {
            if state == State::Idle {
                *transaction = Transaction::default();
            }
            transaction.send(statement, state != State::Autocommit, scope, is_idempotent)
        });
        let sent = sent.map_err(|stopped| scope::refusal(py, stopped))?;
        let failed = Between::current(py)?;
        let sent = Some(sent.after(failed.map(|failed| failed.get().engine.clone())));
        Ok(Some(InFlight {
            database: this.clone().unbind(),
            connection: connection.unbind(),
            sent,
        }))
    }
}

/// A statement that has been sent.
#[pyclass(module = "doggedly._native")]
pub struct InFlight {
    database: Py<Database>,
    connection: Py<PyAny>,
    sent: Option<engine::InFlight>,
}

impl InFlight {
    fn end(&mut self, py: Python<'_>, end: StatementEnd, rows: Option<u64>) -> PyResult<()> {
        let (database, key) = (self.database.get(), self.connection.as_ptr().addr());
        let state = database.state(self.connection.bind(py))?;
        let is_lost = state == State::Closed && end != StatementEnd::Done;
        let end = if is_lost { StatementEnd::Lost } else { end };
        if let Some(sent) = self.sent.take() {
            database.update(key, |it| it.ended(sent, end, rows, state > State::Autocommit));
        }
        Ok(())
    }
}

#[pymethods]
impl InFlight {
    /// Reports that it was carried out, and how many rows it changed if that is known.
    #[pyo3(signature = (rows, /))]
    fn done(&mut self, py: Python<'_>, rows: Option<u64>) -> PyResult<()> {
        self.end(py, StatementEnd::Done, rows)
    }

    /// Reports the database's error or, with None, that the outcome is not known.
    #[pyo3(signature = (code, rows=None, /))]
    fn failed(
        &mut self,
        py: Python<'_>,
        code: Option<&DatabaseCode>,
        rows: Option<u64>,
    ) -> PyResult<()> {
        self.end(py, code.map_or(StatementEnd::Unknown, |code| StatementEnd::Error(code.0)), rows)
    }
}

/// Makes the interpreter forget what it has cached of a class whose namespace was changed.
#[pyfunction]
#[pyo3(signature = (cls, /))]
#[expect(unsafe_code, reason = "PyO3 does not wrap it")]
pub fn type_modified(cls: &Bound<'_, PyType>) {
    // SAFETY: the pointer is that of a live type, and this thread is attached.
    unsafe { pyo3::ffi::PyType_Modified(cls.as_type_ptr()) }
}
