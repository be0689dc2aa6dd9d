//! What a call that succeeds at once costs.

use std::io;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder, Retryable};
use doggedly::{Policy, Upstream};
use governor::{Quota, RateLimiter};
use recloser::{AsyncRecloser, Recloser};
use tower::retry::budget::{Budget, TpsBudget};

use crate::timing::{compare, repeat, repeat_async, work};

pub const DEADLINE: Duration = Duration::from_secs(20);
/// A rate that is enforced and never reached.
pub const RATE: u32 = 1_000_000_000;

pub fn upstream() -> Upstream {
    Upstream::builder("bench").rate(RATE).build().expect("a valid rate")
}

pub fn retry_alone() {
    let (policy, backoff) = (Policy::new(), ExponentialBuilder::new());
    let later = || async { work() };
    compare(
        1,
        &[
            ("ours blocking", &|| repeat(|| policy.retry(work).call().ok())),
            ("peer blocking", &|| repeat(|| work.retry(&backoff).call().ok())),
            ("ours async", &|| repeat_async(async || policy.retry(later).await.ok())),
            ("peer async", &|| repeat_async(async || later.retry(&backoff).await.ok())),
        ],
    );
}

pub fn every_guard(threads: usize) {
    let (policy, upstream) = (Policy::new().deadline(DEADLINE), upstream());
    let later = || async { work() };

    let backoff = ExponentialBuilder::new().with_jitter();
    let budget = TpsBudget::default();
    let (breaker, async_breaker) = (Recloser::default(), AsyncRecloser::from(Recloser::default()));
    let limiter = RateLimiter::direct(Quota::per_second(NonZeroU32::new(RATE).expect("not zero")));
    let assembled = || {
        let deadline = Instant::now() + DEADLINE;
        let attempt = || {
            limiter.check().map_err(|_| recloser::Error::<io::Error>::Rejected)?;
            breaker.call(work)
        };
        budget.deposit();
        attempt.retry(&backoff).when(|_| Instant::now() < deadline && budget.withdraw()).call().ok()
    };
    let assembled_async = async || {
        let attempt = || async {
            limiter.until_ready().await;
            async_breaker.call(later()).await
        };
        budget.deposit();
        let tries = attempt.retry(&backoff).when(|_| budget.withdraw());
        tokio::time::timeout(DEADLINE, tries).await.ok()?.ok()
    };
    compare(
        threads,
        &[
            ("ours blocking", &|| repeat(|| policy.retry(work).upstream(&upstream).call().ok())),
            ("peer blocking", &|| repeat(assembled)),
            ("ours async", &|| {
                repeat_async(async || policy.retry(later).upstream(&upstream).await.ok())
            }),
            ("peer async", &|| repeat_async(assembled_async)),
        ],
    );
}
