//! One request and its answer on the wire, within the try's time.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use doggedly_core::{Kind, Policy, Work};
use reqwest::{Client, Request, Response};
use tokio::time::{Instant, timeout_at};

use super::setback::Setback;

/// How much is read of an answer that is no result. If that is all of it, its connection is kept.
const REFUSAL_BYTES: usize = 16 << 10;
/// The status says what happened, so its explanation is not worth a long wait.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// How long a try may take.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub silence: Duration,
    pub until: Option<Instant>,
}

impl Patience {
    async fn wait<T>(self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, Setback> {
        let now = Instant::now();
        match now.checked_add(self.silence).into_iter().chain(self.until).min() {
            // A body that never pauses would otherwise never meet the timer.
            Some(end) if end <= now => return Err(Setback::TimedOut),
            Some(end) => timeout_at(end, step).await.map_err(|_| Setback::TimedOut)?,
            None => step.await,
        }
        .map_err(|error| Setback::Transport(error.without_url()))
    }

    pub async fn send(self, client: &Client, request: Request) -> Result<Response, Setback> {
        self.wait(client.execute(request)).await
    }

    /// Hands `keep` the body piece by piece, unless it is longer than `limit` after unpacking.
    pub async fn receive(
        self,
        response: &mut Response,
        limit: u64,
        mut keep: impl FnMut(Bytes) -> io::Result<()>,
    ) -> Result<(), Setback> {
        let mut received = 0;
        while received + response.content_length().unwrap_or(0).min(u64::MAX - received) <= limit {
            let Some(piece) = self.wait(response.chunk()).await? else {
                return Ok(());
            };
            received += piece.len() as u64;
            keep(piece).map_err(Setback::Disk)?;
        }
        let why = format!("the body is larger than {limit} bytes; raise --max-body, or use --save");
        Err(Setback::answer(Kind::Malformed, why, Vec::new()))
    }

    /// As much of the start of the body as comes quickly.
    pub async fn skim(self, response: &mut Response) -> Vec<u8> {
        let soon = Instant::now() + REFUSAL_TIME;
        let brief = Self { until: Some(self.until.map_or(soon, |until| until.min(soon))), ..self };
        let mut start = Vec::new();
        while start.len() < REFUSAL_BYTES
            && let Ok(Some(piece)) = brief.wait(response.chunk()).await
        {
            start.extend_from_slice(&piece);
        }
        start
    }
}

/// The time for connecting. It must run out before any other limit on the try does, because only
/// the connector's own error proves that a request never left.
pub fn connect_timeout(policy: &Policy) -> Duration {
    let others =
        [Some(policy.read_timeout(Work::default())), policy.attempt_timeout(), policy.deadline()];
    others
        .into_iter()
        .flatten()
        .map(|limit| limit - limit / 10)
        .fold(policy.connect_timeout(), Duration::min)
}
