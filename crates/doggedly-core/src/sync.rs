//! The primitives behind an upstream's shared state. In unit tests they are shuttle's, which runs
//! threads in many interleavings.

#[cfg(test)]
pub(crate) use shuttle::sync::{Mutex, atomic::AtomicU32, atomic::AtomicU64};
#[cfg(not(test))]
pub(crate) use std::sync::{Mutex, atomic::AtomicU32, atomic::AtomicU64};

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;
    use std::sync::Arc;
    use std::sync::atomic::Ordering::SeqCst;
    use std::time::Duration;

    use shuttle::{future::block_on, thread};

    use super::AtomicU32;
    use crate::{
        Call, Failure, Hints, Policy, Reason, Rng, Step, Tick, Upstream, UpstreamSettings,
    };

    const NOW: Tick = Tick(1_000_000_000_000);

    fn explore(test: impl Fn() + Send + Sync + 'static) {
        let scheduler = shuttle::scheduler::RandomScheduler::new_from_seed(7, 150);
        shuttle::Runner::new(scheduler, shuttle::Config::default()).run(test);
    }

    fn on_threads<T: Send + 'static>(
        count: u32,
        upstream: &Upstream,
        work: impl Fn(u32, Call) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let work = Arc::new(work);
        let start = |index| {
            let (work, call) = (work.clone(), Call::new(Policy::default(), Some(upstream.clone())));
            thread::spawn(move || work(index, call))
        };
        let threads: Vec<_> = (0..count).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    /// An upstream that has seen enough successes to take the path without a lock.
    fn calm(settings: UpstreamSettings) -> Upstream {
        let upstream = Upstream::with_settings("api", settings).unwrap();
        for second in 0..210 {
            let (mut call, now) = (
                Call::new(Policy::default(), Some(&upstream)),
                Tick::ZERO + Duration::from_secs(second),
            );
            assert!(matches!(call.begin(|| now), Step::Go));
            call.succeeded(|| now);
        }
        upstream
    }

    #[test]
    fn the_cap_on_concurrency_holds_and_every_waiter_is_woken() {
        explore(|| {
            let settings =
                UpstreamSettings { concurrency: NonZeroU32::new(2), ..UpstreamSettings::default() };
            let inside = AtomicU32::new(0);
            on_threads(
                5,
                &Upstream::with_settings("api", settings).unwrap(),
                move |index, mut call| {
                    while let Step::WaitForSlot(freed) = call.begin(|| NOW) {
                        block_on(freed);
                    }
                    assert!(inside.fetch_add(1, SeqCst) < 2);
                    inside.fetch_sub(1, SeqCst);
                    match index % 3 {
                        0 => call.succeeded(|| NOW),
                        1 => _ = call.failed(NOW, &Failure::status(500), &mut Rng::with_seed(1)),
                        _ => drop(call),
                    }
                },
            );
        });
    }

    #[test]
    fn one_caller_gets_the_probe() {
        explore(|| {
            let upstream = calm(UpstreamSettings::default());
            upstream.guards(|guards| guards.open_until(NOW));
            let steps = on_threads(4, &upstream, |_, mut call| (call.begin(|| NOW), call));
            let refused =
                steps.iter().filter(|(step, _)| matches!(step, Step::Stop(Reason::CircuitOpen)));
            assert_eq!(refused.count(), 3);
        });
    }

    #[test]
    fn a_pause_is_not_lost_to_successes_that_race_with_it() {
        explore(|| {
            let upstream = calm(UpstreamSettings::default());
            on_threads(3, &upstream, |index, mut call| match (call.begin(|| NOW), index) {
                (Step::Go, 0) => {
                    let hints =
                        Hints { retry_after: Some(Duration::from_secs(5)), ..Hints::default() };
                    call.failed(
                        NOW,
                        &Failure::status(429).with_hints(hints),
                        &mut Rng::with_seed(1),
                    );
                }
                _ => call.succeeded(|| NOW),
            });
            let step = Call::new(Policy::default(), Some(&upstream)).begin(|| NOW);
            assert!(matches!(step, Step::WaitUntil(then) if then == NOW + Duration::from_secs(5)));
        });
    }

    #[test]
    fn no_slot_is_given_twice_whether_or_not_the_lock_is_taken() {
        explore(|| {
            let upstream = calm(UpstreamSettings {
                rate: "100/s".parse().ok(),
                ..UpstreamSettings::default()
            });
            let mut slots = on_threads(4, &upstream, |index, mut call| {
                if index == 0 {
                    call.upstream().unwrap().close();
                }
                match call.begin(|| NOW) {
                    Step::WaitUntil(slot) => (slot - NOW).as_millis(),
                    _ => 0,
                }
            });
            slots.sort_unstable();
            assert_eq!(slots, [0, 10, 20, 30]);
        });
    }
}
