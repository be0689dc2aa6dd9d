//! One of several processes that share a rate through Redis.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use doggedly::{Policy, Upstream};

/// Calls as fast as the upstream allows, and then prints when each call left.
pub fn send(url: &str, rate: &str, seconds: u64) {
    let upstream = Upstream::builder(rate).rate(rate).shared(url).build().expect("an upstream");
    let (policy, start, mut sent) = (Policy::new(), Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_secs(seconds) {
        let call = policy.retry(|| SystemTime::now().duration_since(UNIX_EPOCH));
        sent.push(call.upstream(&upstream).call().expect("the call succeeds"));
    }
    for (number, time) in sent.iter().enumerate() {
        println!("{number}\t{}", time.as_secs_f64());
    }
}
