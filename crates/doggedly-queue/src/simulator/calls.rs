//! Drives library calls: each one sleeps through its own waits, and holds its worker meanwhile.

use doggedly_core::{Call, Failure, Hints, Next, Step, Tick, Upstream, UpstreamSettings, Work};
use rustc_hash::FxHashMap;

use super::Contender;
use super::scenario::{Clients, Scenario};
use super::trace::Trace;
use super::world::{News, World};
use crate::scheduler::Limits;

pub(super) fn run(scenario: &Scenario, contender: &Contender, seed: u64) -> Trace {
    let mut world = World::<u32>::new(scenario, seed);
    let policy = &contender.policy;
    let settings = UpstreamSettings { rate: scenario.rate, ..UpstreamSettings::default() };
    let upstream =
        |_| Upstream::with_settings("host", settings).expect("the default breaker is valid");
    let upstreams: Vec<_> = scenario.hosts.iter().map(upstream).collect();
    let guarded = scenario.clients == Clients::Shared && !contender.naive;
    let batch_workers = (scenario.clients == Clients::Batch).then(|| Limits::default().concurrency);
    let workers =
        scenario.concurrency.or(batch_workers).map_or(usize::MAX, |workers| workers.get() as usize);

    let mut calls = FxHashMap::default();
    let (mut next_job, mut next_arrival) = (0, Tick::ZERO);
    loop {
        // One call is set up ahead of its arrival, so that there is always something to wait for.
        while next_job < scenario.jobs && calls.len() < workers && next_arrival <= world.now {
            if let Some(rate) = scenario.arrivals {
                next_arrival = next_arrival + rate.interval();
            }
            calls.insert(
                next_job,
                Call::new(policy, guarded.then(|| &upstreams[world.host_of(next_job)])),
            );
            world.set_timer(next_arrival, next_job);
            next_job += 1;
        }
        let Some(news) = world.advance() else { return world.trace };
        let (News::Timer(job) | News::Answered(job, _)) = news;
        let (now, call) =
            (world.now, calls.get_mut(&job).expect("a call waits for one thing at a time"));
        let wake = match news {
            News::Timer(_) => match call.begin(|| now) {
                Step::Go => {
                    let silence = now + policy.read_timeout(Work::default());
                    world.send(
                        job,
                        job,
                        call.cut_at(|| now).map_or(silence, |cut| cut.min(silence)),
                    );
                    continue;
                }
                Step::WaitUntil(then) => Some(then),
                Step::WaitForSlot(_) => unreachable!("these upstreams have no cap on concurrency"),
                Step::Stop(_) => None,
            },
            News::Answered(_, Ok(hints)) => {
                call.succeeded_with(&hints, || now);
                calls.remove(&job);
                world.trace.job_done(world.host_of(job), now);
                continue;
            }
            News::Answered(_, Err(failure)) => {
                // A naive loop reads no headers, and retries whatever went wrong.
                let seen = if contender.naive {
                    Failure::with_hints(failure, Hints::default()).with_wanted(true)
                } else {
                    failure
                };
                match call.failed(now, &seen, &mut world.rng).next {
                    Next::Retry { wait } => Some(now + wait),
                    Next::Stop(_) => None,
                }
            }
        };
        if let Some(then) = wake {
            world.set_timer(then, job);
        } else {
            calls.remove(&job);
            world.trace.job_failed(now);
        }
    }
}
