//! One request and its answer on the wire, within the try's time.

use std::error::Error;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use doggedly_core::{Failure, Kind, Sent};
use reqwest::{Client, Request, Response};
use tokio::time::{Instant, timeout_at};

/// How much is read of an answer that is no result. If that is all of it, its connection is kept.
const REFUSAL_BYTES: usize = 16 << 10;
/// The status says what happened, so its explanation is not worth a long wait.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// Why an exchange brought no whole answer.
pub(super) enum Broken {
    Transport(reqwest::Error),
    TimedOut,
    TooLarge(u64),
    /// The body could not be saved.
    Disk(io::Error),
}

impl Broken {
    pub fn failure(&self) -> Failure {
        match self {
            Self::Transport(error) => doggedly::reqwest::failure(error),
            Self::TimedOut => Failure::of(Kind::ReadTimeout),
            Self::TooLarge(_) | Self::Disk(_) => Failure::of(Kind::Malformed).with_sent(Sent::Yes),
        }
    }

    /// What happened, in words. They still have to be redacted.
    pub fn explain(&self) -> String {
        match self {
            // The outer errors name the URL and the library's layers; the innermost names the cause.
            Self::Transport(error) => {
                let causes =
                    std::iter::successors(Some(error as &dyn Error), |&error| error.source());
                causes.last().map(ToString::to_string).unwrap_or_default()
            }
            Self::TimedOut => "no whole answer came in time".into(),
            Self::TooLarge(limit) => {
                format!("the body is larger than {limit} bytes; raise --max-body, or use --save")
            }
            Self::Disk(error) => error.to_string(),
        }
    }
}

/// How long a try may take.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub silence: Duration,
    pub until: Option<Instant>,
}

impl Patience {
    async fn wait<T>(self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, Broken> {
        let now = Instant::now();
        match now.checked_add(self.silence).into_iter().chain(self.until).min() {
            // A body that never pauses would otherwise never meet the timer.
            Some(end) if end <= now => return Err(Broken::TimedOut),
            Some(end) => timeout_at(end, step).await.map_err(|_| Broken::TimedOut)?,
            None => step.await,
        }
        .map_err(|error| Broken::Transport(error.without_url()))
    }

    pub async fn send(self, client: &Client, request: Request) -> Result<Response, Broken> {
        self.wait(client.execute(request)).await
    }

    /// Hands `keep` the body piece by piece, unless it is longer than `limit` after unpacking.
    pub async fn receive(
        self,
        response: &mut Response,
        limit: u64,
        mut keep: impl FnMut(Bytes) -> io::Result<()>,
    ) -> Result<(), Broken> {
        let mut received = 0;
        while received + response.content_length().unwrap_or(0).min(u64::MAX - received) <= limit {
            let Some(piece) = self.wait(response.chunk()).await? else {
                return Ok(());
            };
            received += piece.len() as u64;
            keep(piece).map_err(Broken::Disk)?;
        }
        Err(Broken::TooLarge(limit))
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
