//! A first try without a `Call` must be allowed no more than one with it.

use std::num::NonZeroU32;

use doggedly_core::guards::Circuit;
use doggedly_core::{
    Call, Failure, Next, Policy, Reason, Rng, Start, Tick, Upstream, UpstreamSettings,
};

use crate::{Script, at, policy, secs};

/// Gives an upstream a long run of successes, which is over 300 seconds later.
fn thrive(upstream: &Upstream, from: Tick) {
    for second in 0..300 {
        let ending =
            Script::through(&Policy::default(), upstream, from + secs(1.0) * second).run([]);
        assert_eq!(ending.reason, None);
    }
}

fn calm(settings: UpstreamSettings) -> Upstream {
    let upstream = Upstream::with_settings("api", settings).unwrap();
    thrive(&upstream, at(0.0));
    upstream
}

fn start(upstream: &Upstream, now: f64) -> Option<Start> {
    Start::now(&Policy::default(), Some(upstream), Tick::NEVER, || at(now))
}

#[test]
fn a_try_without_limits_leaves_and_ends_without_asking_the_time() {
    for upstream in [None, Some(&calm(UpstreamSettings::default()))] {
        let start = Start::now(&Policy::default(), upstream, Tick::NEVER, || panic!("asked"));
        assert_eq!(start.unwrap().cut_at(), Tick::NEVER);
        assert!(start.unwrap().is_settled(upstream));
    }
}

#[test]
fn it_is_cut_when_a_calls_try_would_be() {
    for toml in ["", "deadline = 3", "attempt_timeout = 2", "deadline = 3; attempt_timeout = 4"] {
        for outer in [Tick::NEVER, at(11.0), at(20.0)] {
            let mut call = Call::new(policy(toml), None::<Upstream>);
            call.within(outer);
            call.begin(|| at(10.0));
            let start = Start::now(call.policy(), None, outer, || at(10.0)).unwrap();
            assert_eq!(start.cut_at(), call.cut_at(|| at(10.0)).unwrap_or(Tick::NEVER), "{toml}");
        }
    }
}

#[test]
fn none_leaves_once_the_outer_deadline_has_come() {
    assert!(Start::now(&Policy::default(), None, at(10.0), || at(10.0)).is_none());
}

#[test]
fn none_slips_past_a_guard() {
    let usual = UpstreamSettings::default();
    assert!(start(&Upstream::new("unproven"), 400.0).is_none());
    let capped = calm(UpstreamSettings { concurrency: NonZeroU32::new(9), ..usual });
    assert!(start(&capped, 400.0).is_none());
    let paced = calm(UpstreamSettings { rate: "2/s".parse().ok(), ..usual });
    assert_eq!([400.0, 400.4, 400.5].map(|now| start(&paced, now).is_some()), [true, false, true]);
    paced.open();
    assert!(start(&paced, 500.0).is_none());
}

#[test]
fn a_call_that_takes_over_counts_the_try_and_keeps_its_deadline() {
    let policy = policy("deadline = 3");
    let mut call = Call::new(&policy, None::<Upstream>);
    call.resume(Start::now(&policy, None, Tick::NEVER, || at(10.0)).unwrap());
    assert_eq!((call.attempts(), call.deadline()), (1, Some(at(13.0))));
}

#[test]
fn its_failures_open_the_breaker_and_calm_returns_after_the_recovery() {
    let upstream = calm(UpstreamSettings::default());
    let starts = [(); 21].map(|()| start(&upstream, 400.0).unwrap());
    let ends = starts[1..].iter().map(|start| {
        let mut call = Call::new(Policy::default(), Some(&upstream));
        call.resume(*start);
        call.failed(at(400.0), &Failure::status(500), &mut Rng::with_seed(1)).next
    });
    assert_eq!(ends.filter(|next| *next == Next::Stop(Reason::CircuitOpen)).count(), 1);
    assert!(!starts[0].is_settled(Some(&upstream)), "a success is news now");
    thrive(&upstream, at(410.0));
    assert!(start(&upstream, 800.0).is_some());
}

#[test]
fn a_try_from_before_the_calm_does_not_close_a_breaker_opened_since() {
    let upstream = calm(UpstreamSettings::default());
    // Looking at the guards makes the next tries go through them.
    assert_eq!(upstream.circuit(at(400.0)), Circuit::Closed);
    let [mut first, mut second] = [(); 2].map(|()| {
        let mut call = Call::new(Policy::default(), Some(&upstream));
        call.begin(|| at(400.0));
        call
    });
    first.succeeded(|| at(400.0));
    upstream.open();
    second.succeeded(|| at(400.0));
    assert_eq!(upstream.circuit(at(400.0)), Circuit::Open { until: Tick::NEVER });
}
