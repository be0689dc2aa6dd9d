//! One blocking connection.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::timeout;
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{Client, Row, Statement};

use super::address::Address;
use super::fault::{Fault, Outcome};
use super::watchdog::Watchdog;
use crate::store::GiveUp;

const HANDSHAKE: Duration = Duration::from_secs(20);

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

/// One connection, with its prepared statements.
pub(super) struct Session {
    client: Client,
    statements: RefCell<HashMap<String, Statement>>,
    watchdog: Watchdog,
}

impl Session {
    /// The socket is served by a thread of its own, so callers need no runtime and may be in one.
    pub fn connect(address: Address, give_up: GiveUp) -> Outcome<Self> {
        let (report, connected) = mpsc::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Fault::Other(error.to_string()))?;
        let watchdog = Watchdog::new(give_up);
        let watching = watchdog.clone();
        thread::spawn(move || {
            runtime.block_on(async {
                let connecting = timeout(HANDSHAKE, address.config.connect(address.tls.clone()));
                let connected = tokio::select! {
                    connected = connecting => connected,
                    () = watching.given_up() => return,
                };
                match connected {
                    Ok(Ok((client, connection))) => {
                        let _ = report.send(Ok(client));
                        // Either way, the client hears of it as a closed connection.
                        tokio::select! {
                            _ = connection => {}
                            () = watching.unanswered(&address) => {}
                        }
                    }
                    Ok(Err(error)) => drop(report.send(Err(error))),
                    Err(_) => {}
                }
            });
        });
        let silent =
            |_| Fault::Unreachable("the server does not answer; check it and the URL".into());
        let client = connected.recv().map_err(silent)??;
        let session = Self { client, statements: RefCell::default(), watchdog };
        session.run(SESSION)?;
        Ok(session)
    }

    fn prepared(&self, sql: &str) -> Outcome<Statement> {
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.watchdog.wait(self.client.prepare(sql))?;
        self.statements.borrow_mut().insert(sql.into(), statement.clone());
        Ok(statement)
    }

    /// Runs statements without parameters.
    pub fn run(&self, sql: &str) -> Outcome<()> {
        Ok(self.watchdog.wait(self.client.batch_execute(sql))?)
    }

    pub fn execute(&self, sql: &str, params: Params<'_>) -> Outcome<u64> {
        Ok(self.watchdog.wait(self.client.execute(&self.prepared(sql)?, params))?)
    }

    pub fn rows(&self, sql: &str, params: Params<'_>) -> Outcome<Vec<Row>> {
        Ok(self.watchdog.wait(self.client.query(&self.prepared(sql)?, params))?)
    }

    pub fn row(&self, sql: &str, params: Params<'_>) -> Outcome<Option<Row>> {
        Ok(self.rows(sql, params)?.pop())
    }

    pub fn value<T: FromSqlOwned>(&self, sql: &str, params: Params<'_>) -> Outcome<T> {
        Ok(self.watchdog.wait(self.client.query_one_scalar(&self.prepared(sql)?, params))?)
    }

    /// Visits rows as they arrive, however many they are.
    pub fn stream(&self, sql: &str, mut visit: impl FnMut(Row) -> Outcome<()>) -> Outcome<()> {
        self.bulk(|| {
            self.watchdog.wait(async {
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
