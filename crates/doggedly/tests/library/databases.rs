use doggedly::{Kind, Reason};
use sqlx::Connection as _;
use tokio_postgres::NoTls;

use crate::support::{brisk, free_port, postgres_url};

#[allow(dead_code, reason = "its `main` is not run")]
#[path = "../../examples/deadlock.rs"]
mod deadlock;
#[allow(dead_code, reason = "its `main` is not run")]
#[path = "../../examples/optimistic_lock.rs"]
mod optimistic_lock;

const HANG_UP: &str = "SELECT pg_terminate_backend(pg_backend_pid())";
const SERIALIZATION: &str = "DO $$ BEGIN RAISE serialization_failure; END $$";

fn ending<T: std::fmt::Debug, E>(end: Result<T, doggedly::Error<E>>) -> (Reason, Kind) {
    let error = end.unwrap_err();
    (error.reason(), error.kind().unwrap())
}

#[tokio::test]
async fn the_deadlock_example_moves_each_amount_once() {
    let (balances, tries) = deadlock::run(&postgres_url()).await.unwrap();
    assert_eq!(balances, [75, 125]);
    assert!(tries >= 3);
}

#[tokio::test]
async fn the_optimistic_lock_example_loses_no_increment() {
    assert_eq!(optimistic_lock::run(&postgres_url()).await.unwrap(), 20);
}

fn closed_url() -> String {
    format!("postgres://nobody@127.0.0.1:{}/none", free_port())
}

#[tokio::test]
async fn tokio_postgres_errors_are_told_apart() {
    let (client, connection) = tokio_postgres::connect(&postgres_url(), NoTls).await.unwrap();
    let connection = tokio::spawn(connection);
    let run = async |sql| ending(brisk().retry(|| client.batch_execute(sql)).await);
    assert_eq!(run(SERIALIZATION).await, (Reason::Attempts, Kind::Conflict));
    assert_eq!(run("SELEKT").await, (Reason::Permanent, Kind::Other));

    client.batch_execute(HANG_UP).await.unwrap_err();
    let _ = connection.await;
    assert_eq!(run("COMMIT").await, (Reason::Unsafe, Kind::Connection));
    let reading = brisk().idempotent(true);
    assert_eq!(
        ending(reading.retry(|| client.batch_execute("SELECT 1")).await).0,
        Reason::Attempts
    );

    let url = closed_url();
    let connect = || async { tokio_postgres::connect(&url, NoTls).await.map(drop) };
    assert_eq!(
        ending(brisk().idempotent(false).retry(connect).await),
        (Reason::Attempts, Kind::Connection)
    );
}

#[tokio::test]
async fn sqlx_errors_are_told_apart() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct Wrapped(sqlx::Error);

    let pool = sqlx::PgPool::connect(&postgres_url()).await.unwrap();
    let conflict = || async { sqlx::query(SERIALIZATION).execute(&pool).await.map_err(Wrapped) };
    assert_eq!(ending(brisk().retry(conflict).await), (Reason::Attempts, Kind::Conflict));
    let no_row = || sqlx::query("SELECT 1 WHERE false").fetch_one(&pool);
    assert_eq!(ending(brisk().retry(no_row).await), (Reason::Permanent, Kind::Other));

    let commit_on_a_dead_link = || async {
        let mut connection = sqlx::PgConnection::connect(&postgres_url()).await?;
        let _ = sqlx::query(HANG_UP).execute(&mut connection).await;
        sqlx::query("COMMIT").execute(&mut connection).await
    };
    assert_eq!(
        ending(brisk().retry(commit_on_a_dead_link).await),
        (Reason::Unsafe, Kind::Connection)
    );
    let url = closed_url();
    assert_eq!(
        ending(brisk().retry(|| sqlx::PgConnection::connect(&url)).await),
        (Reason::Attempts, Kind::Connection)
    );
}

#[test]
fn a_busy_sqlite_database_is_retried_until_it_is_free() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let [holder, writer] = [(); 2].map(|()| rusqlite::Connection::open(&file).unwrap());
    writer.busy_timeout(std::time::Duration::ZERO).unwrap();
    holder.execute_batch("CREATE TABLE t (n UNIQUE); BEGIN EXCLUSIVE").unwrap();
    let insert = || writer.execute("INSERT INTO t VALUES (1)", []);
    let release = |event: &doggedly::Event<'_, _>| {
        assert_eq!(event.kind, Some(Kind::Conflict));
        holder.execute_batch("COMMIT").unwrap();
    };
    assert_eq!(brisk().retry(insert).on_retry(release).call().unwrap(), 1);
    assert_eq!(ending(brisk().retry(insert).call()), (Reason::Permanent, Kind::Other));
}
