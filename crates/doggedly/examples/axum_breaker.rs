//! A service that depends on another. When that one is down, the breaker stops the calls to it,
//! and visitors get a fallback at once.
//!
//! `cargo run -p doggedly --features reqwest --example axum_breaker -- http://127.0.0.1:9000/picks`

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Router, routing::get};
use doggedly::{Policy, Upstream};

struct Picks {
    url: String,
    client: reqwest::Client,
    policy: Policy,
    upstream: Upstream,
}

async fn picks(State(picks): State<Arc<Picks>>) -> Result<String, StatusCode> {
    let fetch =
        || async { picks.client.get(&picks.url).send().await?.error_for_status()?.text().await };
    (picks.policy.retry(fetch))
        .upstream(&picks.upstream)
        .fallback(|_| "bestsellers".to_owned())
        .await
        // A refused login or a bad request is not hidden behind the fallback.
        .map_err(|_| StatusCode::BAD_GATEWAY)
}

/// The service, which gets its picks from `url`.
pub fn app(client: reqwest::Client, url: String) -> Router {
    let policy =
        Policy::new().attempts(2).wait(Duration::from_millis(20)).deadline(Duration::from_secs(5));
    let state = Picks { url, client, policy, upstream: Upstream::new("picks") };
    Router::new().route("/", get(picks)).with_state(Arc::new(state))
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::args().nth(1).context("give the URL of the service to depend on")?;
    #[allow(deprecated, reason = "any provider will do here")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("serving http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app(reqwest::Client::new(), url)).await?)
}
