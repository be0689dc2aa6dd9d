//! The tail of a service that is now and then very slow, with and without hedging, in real time.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use doggedly::{Hedge, Policy, Upstream};

use crate::timing::runtime;

const CALLERS: usize = 50;
const CALLS_EACH: usize = 400;

pub fn compare() {
    for (name, hedge) in [("plain", None), ("hedged", Some(Hedge::percentile(97.0)))] {
        let (policy, upstream) = (Policy::new(), Upstream::new("bench"));
        let (rng, sent) = (RefCell::new(fastrand::Rng::with_seed(1)), Cell::new(0));
        // 8 to 12 ms, and 50 times that for one request in a hundred.
        let service = || {
            sent.set(sent.get() + 1);
            let mut rng = rng.borrow_mut();
            let slowdown = if rng.u32(..100) == 0 { 50 } else { 1 };
            let latency = Duration::from_micros(rng.u64(8_000..12_000)) * slowdown;
            async move {
                tokio::time::sleep(latency).await;
                Ok::<_, ()>(())
            }
        };
        let caller = async || {
            let mut times = Vec::new();
            for _ in 0..CALLS_EACH {
                let (call, start) = (policy.retry(service).upstream(&upstream), Instant::now());
                let call = if let Some(hedge) = &hedge { call.hedge(hedge) } else { call };
                call.await.expect("the call succeeds");
                times.push(start.elapsed());
            }
            times
        };
        let mut times = runtime()
            .block_on(futures_util::future::join_all((0..CALLERS).map(|_| caller())))
            .concat();
        times.sort();
        println!("{name} p99.9\t{}", times[times.len() * 999 / 1000].as_secs_f64() * 1e3);
        println!("{name} requests\t{}", sent.get());
    }
}
