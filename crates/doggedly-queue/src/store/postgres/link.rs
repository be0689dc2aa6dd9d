//! A blocking connection that comes back when it is lost.

use std::cell::RefCell;
use std::collections::HashMap;
use std::error::Error as _;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use pollster::block_on;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{Client, Row, Statement};

use super::address::Address;
use crate::error::StoreError;
use crate::store::GiveUp;

const HANDSHAKE: Duration = Duration::from_secs(20);
const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// Every statement has one good plan, by index. Left to its statistics, the planner would keep the
/// plan for an empty table while a million jobs arrive. Statements that read whole tables lift this.
const SESSION: &str = "
    SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '5s';
    SET client_min_messages = warning";
const WHOLE_TABLES: &str = "
    SET LOCAL enable_seqscan = on; SET LOCAL enable_hashjoin = on; SET LOCAL enable_mergejoin = on;
    SET LOCAL work_mem = '64MB'; SET LOCAL idle_in_transaction_session_timeout = 0";

pub(super) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// An error that has yet to be told where it happened.
pub(super) enum Fault {
    Postgres(tokio_postgres::Error),
    Unreachable(String),
    Other(String),
    Known(StoreError),
}

pub(super) type Outcome<T> = Result<T, Fault>;

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Postgres(error)
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Known(error)
    }
}

pub(super) fn damaged(error: impl std::fmt::Display) -> Fault {
    Fault::Other(format!("the doggedly schema holds something unreadable ({error})"))
}

impl Fault {
    /// Whether the same request may work on a new connection.
    fn is_passing(&self) -> bool {
        let Self::Postgres(error) = self else { return matches!(self, Self::Unreachable(_)) };
        match error.code().map(SqlState::code) {
            // Connection failures, conflicts, a server going down or coming up, too many
            // connections, and an idle transaction that was cut.
            Some(code) => ["08", "40", "57P", "53300", "25P03"].iter().any(|c| code.starts_with(c)),
            None => error.is_closed() || error.source().is_some_and(|e| e.is::<std::io::Error>()),
        }
    }

    pub fn at(self, place: &str) -> StoreError {
        let cause = match self {
            Self::Known(error) => return error,
            Self::Other(cause) | Self::Unreachable(cause) => cause,
            Self::Postgres(error) => match (error.as_db_error(), error.source()) {
                (Some(refusal), _) => format!("{}{}", refusal.message(), advice(refusal.code())),
                (None, Some(cause)) => format!("{error}: {cause}; check the URL and the server"),
                (None, None) => format!("{error}; check that the server is running"),
            },
        };
        StoreError::Storage { place: place.into(), cause }
    }
}

fn advice(code: &SqlState) -> &'static str {
    match code.code() {
        "28000" | "28P01" => "; check the user and the password",
        "3D000" => "; create it, or name another",
        "42501" => "; the user must be allowed to create the doggedly schema, or own it",
        "53100" => "; make room on the server, then run the same command again",
        _ => "",
    }
}

/// One connection, with its prepared statements.
pub(super) struct Session {
    client: Client,
    statements: RefCell<HashMap<String, Statement>>,
}

impl Session {
    /// The socket is served by a thread of its own, so callers need no runtime and may be in one.
    fn connect(address: Address) -> Outcome<Self> {
        let (report, connected) = mpsc::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Fault::Other(error.to_string()))?;
        thread::spawn(move || {
            runtime.block_on(async {
                match tokio::time::timeout(HANDSHAKE, address.config.connect(address.tls)).await {
                    Ok(Ok((client, connection))) => {
                        let _ = report.send(Ok(client));
                        // The client hears of an error too, as a closed connection.
                        let _ = connection.await;
                    }
                    Ok(Err(error)) => drop(report.send(Err(error))),
                    Err(_) => {}
                }
            });
        });
        let silent = |_| Fault::Unreachable("the server does not answer; check the URL".into());
        let client = connected.recv().map_err(silent)??;
        let session = Self { client, statements: RefCell::default() };
        session.run(SESSION)?;
        Ok(session)
    }

    fn prepared(&self, sql: &str) -> Outcome<Statement> {
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok(statement.clone());
        }
        let statement = block_on(self.client.prepare(sql))?;
        self.statements.borrow_mut().insert(sql.into(), statement.clone());
        Ok(statement)
    }

    /// Runs statements without parameters.
    pub fn run(&self, sql: &str) -> Outcome<()> {
        Ok(block_on(self.client.batch_execute(sql))?)
    }

    pub fn execute(&self, sql: &str, params: Params<'_>) -> Outcome<u64> {
        Ok(block_on(self.client.execute(&self.prepared(sql)?, params))?)
    }

    pub fn rows(&self, sql: &str, params: Params<'_>) -> Outcome<Vec<Row>> {
        Ok(block_on(self.client.query(&self.prepared(sql)?, params))?)
    }

    pub fn row(&self, sql: &str, params: Params<'_>) -> Outcome<Option<Row>> {
        Ok(self.rows(sql, params)?.pop())
    }

    pub fn value<T: FromSqlOwned>(&self, sql: &str, params: Params<'_>) -> Outcome<T> {
        Ok(block_on(self.client.query_one_scalar(&self.prepared(sql)?, params))?)
    }

    /// Visits rows as they arrive, however many they are.
    pub fn stream(&self, sql: &str, mut visit: impl FnMut(Row) -> Outcome<()>) -> Outcome<()> {
        self.bulk(|| {
            block_on(async {
                let mut rows = std::pin::pin!(self.client.query_raw(sql, [0_i32; 0]).await?);
                while let Some(row) = rows.try_next().await? {
                    visit(row)?;
                }
                Ok(())
            })
        })
    }

    pub fn transaction<T>(&self, body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        struct RollBack<'a>(Option<&'a Session>);
        impl Drop for RollBack<'_> {
            fn drop(&mut self) {
                // If this fails the connection is gone, and the transaction with it.
                let _ = self.0.map(|session| session.run("ROLLBACK"));
            }
        }
        self.run("BEGIN")?;
        let mut unless_committed = RollBack(Some(self));
        let value = body()?;
        unless_committed.0 = None;
        self.run("COMMIT")?;
        Ok(value)
    }

    /// A transaction that may read whole tables, and wait for its caller as long as it takes.
    pub fn bulk<T>(&self, body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        self.transaction(|| self.run(WHOLE_TABLES).and_then(|()| body()))
    }
}

pub(super) struct Link {
    address: Address,
    session: Option<Session>,
    reconnected: Option<Instant>,
    give_up: GiveUp,
}

impl Link {
    /// Tries once, so that a wrong URL is reported at once.
    pub fn open(url: &str, give_up: GiveUp) -> Outcome<Self> {
        let address = Address::parse(url).map_err(Fault::Other)?;
        let session = Some(Session::connect(address.clone())?);
        Ok(Self { address, session, reconnected: None, give_up })
    }

    /// Runs `body`, and again on a new connection while the server is away, for up to `patience`.
    /// An earlier run may have taken effect.
    pub fn retrying<T>(
        &mut self,
        patience: Duration,
        mut body: impl FnMut(&Session) -> Outcome<T>,
    ) -> Outcome<T> {
        let (mut first_failure, mut wait) = (None, Duration::ZERO);
        loop {
            let fault = match self.session().and_then(&mut body) {
                Err(fault) if fault.is_passing() => fault,
                outcome => return outcome,
            };
            self.session = None;
            let away = first_failure.get_or_insert_with(Instant::now).elapsed();
            if away >= patience || self.give_up.is_set() {
                return Err(fault);
            }
            thread::sleep(wait);
            wait = (wait * 2).clamp(FIRST_WAIT, LONGEST_WAIT);
        }
    }

    /// A connection that has just answered, for work that cannot be repeated.
    pub fn checked(&mut self, patience: Duration) -> Outcome<&Session> {
        self.retrying(patience, |session| session.run("SELECT"))?;
        self.session()
    }

    fn session(&mut self) -> Outcome<&Session> {
        let session = match self.session.take() {
            Some(session) => session,
            None => {
                let session = Session::connect(self.address.clone())?;
                self.reconnected = Some(Instant::now());
                session
            }
        };
        Ok(self.session.insert(session))
    }

    pub fn reconnected_within(&self, span: Duration) -> bool {
        self.session.is_none() || self.reconnected.is_some_and(|at| at.elapsed() < span)
    }
}
