//! For the tests of programs that retry.
//!
//! Inside [`no_wait`], a wait moves the clock on instead of taking time. Counts, deadlines and
//! hooks behave as they would have. It holds for the one closure or future, not for threads or
//! tasks that it starts, so tests that run side by side do not disturb each other.
//!
//! Async code also follows tokio's paused clock (`#[tokio::test(start_paused = true)]`), which
//! covers spawned tasks too.
//!
//! ```
//! use std::time::Duration;
//! use doggedly::{Jitter, Policy, testing};
//!
//! let policy = Policy::new().jitter(Jitter::None);
//! testing::no_wait(|| {
//!     let error = policy.retry(|| Err::<(), _>("busy")).when(|_| true).call().unwrap_err();
//!     assert_eq!(error.attempts(), 4);
//!     assert_eq!(testing::waited(), Duration::from_secs(1 + 2 + 4));
//! });
//! ```

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use crate::driver::scope;

/// Runs `test` without waiting between tries.
pub fn no_wait<T>(test: impl FnOnce() -> T) -> T {
    scope::skipping(&mut scope::skipped(), test)
}

/// Awaits `test` without waiting between tries. Timeouts still run on the real clock.
pub async fn no_wait_async<F: IntoFuture>(test: F) -> F::Output {
    let (mut test, mut skipped) = (pin!(test.into_future()), scope::skipped());
    poll_fn(|context| scope::skipping(&mut skipped, || test.as_mut().poll(context))).await
}

/// The waits left out so far, inside [`no_wait`] or [`no_wait_async`].
pub fn waited() -> Duration {
    Duration::from_nanos(scope::skipped())
}
