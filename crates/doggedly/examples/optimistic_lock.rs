//! Twenty tasks each add one to a counter, by reading it and writing it back only if its version
//! is unchanged. Whoever loses asks for another try.
//!
//! `DATABASE_URL=postgres://... cargo run -p doggedly --features sqlx --example optimistic_lock`

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use doggedly::{Again, Jitter, Kind, Policy};
use sqlx::PgPool;

async fn increment(pool: &PgPool) -> Result<()> {
    let (value, version): (i32, i32) =
        sqlx::query_as("SELECT value, version FROM doggedly_example_counter")
            .fetch_one(pool)
            .await?;
    let written = sqlx::query(
        "UPDATE doggedly_example_counter SET value = $1, version = version + 1 WHERE version = $2",
    )
    .bind(value + 1)
    .bind(version)
    .execute(pool)
    .await?;
    ensure!(written.rows_affected() == 1, Again::new(Kind::Conflict));
    Ok(())
}

/// Returns the counter's last value.
pub async fn run(url: &str) -> Result<i32> {
    let pool = PgPool::connect(url).await?;
    sqlx::query("CREATE TABLE doggedly_example_counter AS SELECT 0 AS value, 0 AS version")
        .execute(&pool)
        .await?;

    // Full jitter parts rivals soonest.
    let policy =
        Policy::new().unlimited_attempts().jitter(Jitter::Full).deadline(Duration::from_secs(60));
    let tasks = (0..20).map(|_| policy.retry(|| increment(&pool)).into_future());
    futures_util::future::try_join_all(tasks).await?;

    let value =
        sqlx::query_scalar("SELECT value FROM doggedly_example_counter").fetch_one(&pool).await?;
    sqlx::query("DROP TABLE doggedly_example_counter").execute(&pool).await?;
    Ok(value)
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL to a postgres:// URL")?;
    println!("twenty increments made {}", run(&url).await?);
    Ok(())
}
