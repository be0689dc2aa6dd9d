//! Ending the wait for a server that is frozen.
//!
//! Its kernel goes on answering TCP's probes, and no time limit suits every statement: one may wait
//! minutes for another worker's load. So after a long silence, a second connection asks whether the
//! server is there at all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::address::Address;
use crate::store::GiveUp;

/// Also what a server still gets to answer in, once the caller has given up.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOOKS_BEFORE_ASKING: u32 = 5;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Watchdog {
    /// Counts the starts and the ends of waits, so it is odd during one.
    steps: Arc<AtomicU64>,
    give_up: GiveUp,
}

impl Watchdog {
    pub fn new(give_up: GiveUp) -> Self {
        Self { steps: Arc::default(), give_up }
    }

    /// Blocks until the server has answered, or the connection is dropped.
    pub fn wait<T>(&self, answer: impl Future<Output = T>) -> T {
        self.steps.fetch_or(1, Relaxed);
        let answer = pollster::block_on(answer);
        self.steps.fetch_add(1, Relaxed);
        answer
    }

    pub async fn given_up(&self) {
        sleep(LOOK_EVERY).await;
        while !self.give_up.is_set() {
            sleep(LOOK_EVERY).await;
        }
    }

    /// Ends when a wait is in vain.
    pub async fn unanswered(&self, address: &Address) {
        loop {
            let step = self.steps.load(Relaxed);
            let still_waits = || step % 2 == 1 && self.steps.load(Relaxed) == step;
            let is_frozen = async {
                for _ in 0..LOOKS_BEFORE_ASKING {
                    sleep(LOOK_EVERY).await;
                    if !still_waits() {
                        return false;
                    }
                }
                // A refusal is an answer too.
                timeout(ANSWER_WITHIN, address.config.connect(address.tls.clone())).await.is_err()
            };
            let in_vain = tokio::select! {
                is_frozen = is_frozen => is_frozen,
                () = self.given_up() => true,
            };
            if in_vain && still_waits() {
                return;
            }
        }
    }
}
