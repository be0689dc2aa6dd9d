//! Two transfers lock the same two accounts in opposite orders. PostgreSQL ends one of them, and
//! its whole transaction is run again.
//!
//! `DATABASE_URL=postgres://... cargo run -p doggedly --features tokio-postgres --example deadlock`

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use anyhow::{Context, Result};
use tokio::sync::Barrier;
use tokio_postgres::{Client, NoTls};

/// Brings about the deadlock, by holding each first try until the other has its first lock.
struct Rendezvous {
    barrier: Barrier,
    tries: AtomicU32,
}

// A deadlock is a `conflict`, so the first wait is about 10 ms. A connection lost on the way is
// not retried: the COMMIT may have gone through.
#[doggedly::retry(attempts = 10)]
async fn transfer(
    client: &mut Client,
    from: i32,
    to: i32,
    amount: i32,
    both: &Rendezvous,
) -> Result<(), tokio_postgres::Error> {
    const ADD: &str = "UPDATE doggedly_example_accounts SET balance = balance + $1 WHERE id = $2";
    let transaction = client.transaction().await?;
    transaction.execute(ADD, &[&-amount, &from]).await?;
    if both.tries.fetch_add(1, SeqCst) < 2 {
        both.barrier.wait().await;
    }
    transaction.execute(ADD, &[&amount, &to]).await?;
    transaction.commit().await
}

async fn connect(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Returns the balances and the number of tries.
pub async fn run(url: &str) -> Result<(Vec<i32>, u32)> {
    let (mut ada, mut bob) = (connect(url).await?, connect(url).await?);
    ada.batch_execute(
        "CREATE TABLE doggedly_example_accounts (id int PRIMARY KEY, balance int);
         INSERT INTO doggedly_example_accounts VALUES (1, 100), (2, 100)",
    )
    .await?;

    let both = Rendezvous { barrier: Barrier::new(2), tries: AtomicU32::new(0) };
    tokio::try_join!(transfer(&mut ada, 1, 2, 30, &both), transfer(&mut bob, 2, 1, 5, &both))?;

    let rows = ada.query("SELECT balance FROM doggedly_example_accounts ORDER BY id", &[]).await?;
    ada.batch_execute("DROP TABLE doggedly_example_accounts").await?;
    Ok((rows.iter().map(|row| row.get(0)).collect(), both.tries.into_inner()))
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL to a postgres:// URL")?;
    let (balances, tries) = run(&url).await?;
    println!("two transfers took {tries} tries and left {balances:?}");
    Ok(())
}
