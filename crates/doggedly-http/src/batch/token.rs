//! `--token-cmd`: a Bearer token that is fetched anew after a 401, and kept only in memory.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::pin::pin;
use std::process::Output;
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use http::HeaderValue;
use tokio::sync::Mutex;
use tokio::time::timeout;

/// The command may wait for a person to log in.
const COMMAND_TIME: Duration = Duration::from_secs(300);
/// After this long, the user is told what the run waits for.
const TOLD_AFTER: Duration = Duration::from_secs(5);
/// After so many new tokens in a row were refused, for all jobs or for one, the 401 is believed.
const MOST_IN_VAIN: u8 = 2;
/// After this long, a 401 earns another token all the same.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
/// So many of the last tokens are masked. Responses to older ones have long arrived.
const REMEMBERED: usize = 8;

/// Starts the command, which ends when its future is dropped.
type Command = Box<dyn Fn() -> LocalBoxFuture<'static, io::Result<Output>>>;

/// Why the command gave no token. It never quotes the output.
#[derive(Clone, Debug, thiserror::Error)]
#[error("--token-cmd: {0}")]
pub struct TokenError(String);

/// The token that all requests share.
pub struct Token {
    command: Command,
    tell: fn(&str),
    /// Held while the command runs.
    refreshing: Mutex<()>,
    state: RefCell<State>,
}

struct State {
    /// The newest first.
    tokens: VecDeque<String>,
    /// How often the command has been run again.
    generation: u64,
    fetched: Instant,
    is_stale: bool,
    /// Refreshes since a token was last accepted.
    in_vain: u8,
    /// The same of those that each job has caused, by its id.
    in_vain_for: HashMap<String, u8>,
    error: Option<TokenError>,
}

impl Token {
    /// Runs the command for the first time. Whenever it is slow, that is said through `tell`.
    pub async fn fetch(command: Command, tell: fn(&str)) -> Result<Self, TokenError> {
        let state = State {
            tokens: [run(&command, tell).await?].into(),
            generation: 0,
            fetched: Instant::now(),
            is_stale: false,
            in_vain: 0,
            in_vain_for: HashMap::new(),
            error: None,
        };
        Ok(Self { command, tell, refreshing: Mutex::new(()), state: state.into() })
    }

    /// Why the last refresh failed, if it did.
    pub fn error(&self) -> Option<TokenError> {
        self.state.borrow().error.clone()
    }

    pub(super) fn secrets(&self) -> Vec<String> {
        self.state.borrow().tokens.iter().cloned().collect()
    }

    /// The value of `Authorization`, and its generation.
    pub(super) fn header(&self) -> (HeaderValue, u64) {
        let state = self.state.borrow();
        let value = HeaderValue::try_from(format!("Bearer {}", state.tokens[0]));
        (value.expect("a token is visible ASCII"), state.generation)
    }

    pub(super) fn is_stale(&self) -> bool {
        self.state.borrow().is_stale
    }

    /// Runs the command, or waits for the run that is under way. Says whether this call ran it.
    pub(super) async fn refresh(&self) -> bool {
        let _refreshing = self.refreshing.lock().await;
        if !self.is_stale() {
            return false;
        }
        let fetched = run(&self.command, self.tell).await;
        let state = &mut *self.state.borrow_mut();
        state.error = fetched.map(|token| state.tokens.push_front(token)).err();
        state.tokens.truncate(REMEMBERED);
        state.in_vain = state.in_vain.saturating_add(1);
        (state.generation, state.fetched, state.is_stale) =
            (state.generation + 1, Instant::now(), false);
        true
    }

    /// Reports a response other than 401.
    pub(super) fn accepted(&self, job: &str) {
        let state = &mut *self.state.borrow_mut();
        state.in_vain = 0;
        state.in_vain_for.remove(job);
    }

    /// Reports a 401 for the token of this generation. Says whether the job is to get another.
    pub(super) fn refused(&self, job: &str, generation: u64) -> bool {
        let state = &mut *self.state.borrow_mut();
        if state.is_stale || generation != state.generation {
            return true;
        }
        let own = state.in_vain_for.remove(job).unwrap_or(0);
        let has_hope = state.in_vain < MOST_IN_VAIN || state.fetched.elapsed() > FORGOTTEN_AFTER;
        state.is_stale = has_hope && own < MOST_IN_VAIN;
        if state.is_stale {
            state.in_vain_for.insert(job.into(), own + 1);
        }
        state.is_stale
    }
}

async fn run(command: &Command, tell: fn(&str)) -> Result<String, TokenError> {
    let mut output = pin!(timeout(COMMAND_TIME, command()));
    let output = match timeout(TOLD_AFTER, &mut output).await {
        Ok(output) => output,
        Err(_) => {
            tell(&format!("waiting for --token-cmd, for up to {} s", COMMAND_TIME.as_secs()));
            output.await
        }
    };
    let output = output
        .map_err(|_| TokenError(format!("it did not end in {} s", COMMAND_TIME.as_secs())))?
        .map_err(|error| TokenError(error.to_string()))?;
    let token = output.stdout.trim_ascii();
    if !output.status.success() {
        Err(TokenError(format!("it ended with {}", output.status)))
    } else if token.is_empty() || !token.iter().all(u8::is_ascii_graphic) {
        Err(TokenError("it must print the token alone, as one word".into()))
    } else {
        Ok(String::from_utf8_lossy(token).into_owned())
    }
}
