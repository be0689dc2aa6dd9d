//! One request and its answer on the wire, within the try's time.

use std::time::Duration;

use bytes::Bytes;
use doggedly_core::{Kind, Policy, Work};
use futures_util::FutureExt;
use http_body_util::{BodyExt, Full};
use hyper::body::Body;
use tokio::time::{Instant, timeout_at};

use super::setback::Setback;
use crate::client::direct::{Answer, AnyError, DirectClient};

/// How much is read of an answer that is no result. If that is all of it, its connection is kept.
const REFUSAL_BYTES: usize = 16 << 10;
/// The status says what happened, so its explanation is not worth a long wait.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// The client that carries a request.
#[derive(Clone, Copy)]
pub(super) enum Carrier<'a> {
    Direct(&'a DirectClient),
    Proxied(&'a reqwest::Client),
}

async fn send_proxied(
    client: &reqwest::Client,
    request: http::Request<Bytes>,
) -> Result<Answer, AnyError> {
    let answer = client.execute(request.try_into()?).await.map_err(reqwest::Error::without_url)?;
    Ok(http::Response::from(answer).map(|body| body.map_err(AnyError::from).boxed_unsync()))
}

/// How long a try may take.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub silence: Duration,
    pub until: Option<Instant>,
}

impl Patience {
    /// When the wait that starts now is over.
    fn end(self) -> Result<Instant, Setback> {
        let now = Instant::now();
        let silence_ends = now + self.silence.min(Duration::from_secs(u32::MAX.into()));
        match self.until {
            Some(until) if until <= now => Err(Setback::TimedOut),
            until => Ok(until.map_or(silence_ends, |until| until.min(silence_ends))),
        }
    }

    pub async fn send(
        self,
        carrier: Carrier<'_>,
        request: http::Request<Bytes>,
    ) -> Result<Answer, Setback> {
        let answer = match carrier {
            Carrier::Direct(client) => {
                timeout_at(self.end()?, client.send(request.map(Full::new))).await
            }
            Carrier::Proxied(client) => {
                timeout_at(self.end()?, Box::pin(send_proxied(client, request))).await
            }
        };
        answer.map_err(|_| Setback::TimedOut)?.map_err(Setback::Transport)
    }

    async fn piece(self, answer: &mut Answer) -> Result<Option<Bytes>, Setback> {
        // A body that never pauses would otherwise never meet the timer.
        if self.until.is_some_and(|until| until <= Instant::now()) {
            return Err(Setback::TimedOut);
        }
        // Most bodies arrive with their head, and need no timer.
        let frame = match answer.frame().now_or_never() {
            Some(frame) => frame,
            None => timeout_at(self.end()?, answer.frame()).await.map_err(|_| Setback::TimedOut)?,
        };
        let frame = frame.transpose().map_err(Setback::Transport)?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// The body's next piece, unless the whole is longer than `limit` after unpacking.
    pub async fn receive(
        self,
        answer: &mut Answer,
        received: &mut u64,
        limit: u64,
    ) -> Result<Option<Bytes>, Setback> {
        if received.saturating_add(answer.size_hint().lower()) > limit {
            let why =
                format!("the body is larger than {limit} bytes; raise --max-body, or use --save");
            return Err(Setback::answer(Kind::Malformed, why, Vec::new()));
        }
        let piece = self.piece(answer).await?;
        *received += piece.as_ref().map_or(0, Bytes::len) as u64;
        Ok(piece)
    }

    /// As much of the start of the body as comes quickly.
    pub async fn skim(self, answer: &mut Answer) -> Vec<u8> {
        let soon = Instant::now() + REFUSAL_TIME;
        let brief = Self { until: Some(self.until.map_or(soon, |until| until.min(soon))), ..self };
        let mut start = Vec::new();
        while start.len() < REFUSAL_BYTES
            && let Ok(Some(piece)) = brief.piece(answer).await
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
