//! Times calls that take nanoseconds.

use std::hint::black_box;
use std::io;
use std::sync::Barrier;
use std::time::Instant;

const CALLS: u32 = 10_000;
const ROUNDS: u32 = 300;

/// A contender's name, and what makes its calls on one thread.
pub type Contender<'c> = (&'c str, &'c (dyn Fn() + Sync));

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime")
}

/// The work that every contender wraps. The compiler cannot tell that it succeeds.
#[inline]
pub fn work() -> io::Result<u64> {
    if black_box(true) { Ok(1) } else { Err(io::ErrorKind::TimedOut.into()) }
}

pub fn repeat(mut call: impl FnMut() -> Option<u64>) {
    for _ in 0..CALLS {
        black_box(call().expect("the call succeeds"));
    }
}

pub fn repeat_async(mut call: impl AsyncFnMut() -> Option<u64>) {
    runtime().block_on(async {
        for _ in 0..CALLS {
            black_box(call().await.expect("the call succeeds"));
        }
    });
}

/// Prints each contender's median nanoseconds per call. They take turns, so noise falls on all alike.
pub fn compare(threads: usize, contenders: &[Contender<'_>]) {
    let mut rounds = vec![Vec::new(); contenders.len()];
    // Threads only contend if a round is far longer than it takes to wake them.
    let laps = if threads == 1 { 1 } else { 20 };
    for _ in 0..ROUNDS / laps {
        for ((_, calls), times) in contenders.iter().zip(&mut rounds) {
            let together = Barrier::new(threads);
            let timed = || {
                together.wait();
                let start = Instant::now();
                (0..laps).for_each(|_| calls());
                start.elapsed() / laps
            };
            times.push(std::thread::scope(|scope| {
                let running = Vec::from_iter((0..threads).map(|_| scope.spawn(timed)));
                running.into_iter().map(|thread| thread.join().expect("no panic")).max()
            }));
        }
    }
    for ((name, _), mut times) in contenders.iter().zip(rounds) {
        times.sort();
        let median = times[times.len() / 2].expect("at least one thread");
        println!("{name}\t{}", median.as_secs_f64() * 1e9 / f64::from(CALLS));
    }
}
