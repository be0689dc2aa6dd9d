//! The tower layer with every guard, beside the same from tower-resilience.

use std::time::Duration;

use doggedly::Policy;
use doggedly::tower::RetryLayer;
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_resilience::circuitbreaker::CircuitBreakerLayer;
use tower_resilience::ratelimiter::RateLimiterLayer;
use tower_resilience::retry::{self, RetryBudgetBuilder};
use tower_resilience::timelimiter::TimeLimiterLayer;

use crate::overhead::{DEADLINE, RATE, upstream};
use crate::timing::{self, repeat_async, work};

async fn inner(_: u64) -> Result<u64, std::fmt::Error> {
    work().map_err(|_| std::fmt::Error)
}

fn drive(mut service: impl Service<u64, Response = u64>) {
    repeat_async(async || service.ready().await.ok()?.call(1).await.ok());
}

pub fn compare() {
    let ours = || {
        let layer = RetryLayer::plain(Policy::new().deadline(DEADLINE)).upstream(&upstream());
        drive(ServiceBuilder::new().layer(layer).service_fn(inner));
    };
    let peer = || {
        let budget = RetryBudgetBuilder::new().token_bucket().build().expect("a budget");
        let limiter = RateLimiterLayer::builder()
            .limit_for_period(RATE as usize)
            .refresh_period(Duration::from_secs(1));
        let service = ServiceBuilder::new()
            .layer(TimeLimiterLayer::builder().timeout_duration(DEADLINE).build())
            .layer(retry::RetryLayer::builder().max_attempts(4).budget(budget).build())
            .layer(CircuitBreakerLayer::builder().build().expect("a breaker"))
            .layer(limiter.build().expect("a limiter"))
            .service_fn(inner);
        drive(service);
    };
    timing::compare(1, &[("ours", &ours), ("peer", &peer)]);
}
