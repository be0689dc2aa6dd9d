//! Drives the scheduler, with a store that lives in memory.

use std::collections::{BTreeMap, VecDeque};

use doggedly_core::{Next, Policy, Progress, Tick, Work};

use super::scenario::Scenario;
use super::trace::Trace;
use super::world::{News, World};
use crate::scheduler::{Action, Job, LaneId, Limits, Pick, Scheduler, Try};

struct StoredLane {
    untried: VecDeque<u32>,
    shelved: BTreeMap<(Tick, u32), Progress>,
}

impl StoredLane {
    fn fetch(
        &mut self,
        lane: LaneId,
        count: usize,
        pick: Pick,
        now: Tick,
    ) -> (Vec<Job<u32>>, Tick) {
        let job = |number, progress, due| Job::new(lane, progress, Work::default(), due, number);
        let mut jobs = Vec::new();
        while pick == Pick::Next
            && jobs.len() < count
            && let Some(due) = self.shelved.first_entry().filter(|entry| entry.key().0 <= now)
        {
            let ((due, number), progress) = due.remove_entry();
            jobs.push(job(number, progress, due));
        }
        let (left, wanted) = (self.untried.len(), (count - jobs.len()).min(self.untried.len()));
        for taken in 0..wanted {
            let place =
                if pick == Pick::Spread { (taken + 1) * left / wanted - 1 - taken } else { 0 };
            jobs.extend(
                self.untried
                    .remove(place)
                    .map(|number| job(number, Progress::default(), Tick::ZERO)),
            );
        }
        let next_shelved = self.shelved.keys().next().map_or(Tick::NEVER, |(due, _)| *due);
        (jobs, if self.untried.is_empty() { next_shelved } else { Tick::ZERO })
    }
}

pub(super) fn run(scenario: &Scenario, policy: &Policy, seed: u64) -> Trace {
    let mut world = World::<Try<u32>>::new(scenario, seed);
    let defaults = Limits::default();
    let limits = Limits {
        concurrency: scenario.concurrency.unwrap_or(defaults.concurrency),
        rate: scenario.rate,
        ..defaults
    };
    let mut scheduler = Scheduler::new(policy.clone(), limits, world.rng.u64(..));
    let hosts = scenario.hosts.len();
    let mut store: Vec<_> = (0..hosts as u32)
        .map(|lane| StoredLane {
            untried: (lane..scenario.jobs).step_by(hosts).collect(),
            shelved: BTreeMap::new(),
        })
        .collect();
    (0..hosts as u32).for_each(|lane| scheduler.open(lane, Tick::ZERO));
    let mut timer = Tick::NEVER;
    loop {
        let now = world.now;
        match scheduler.poll(now) {
            Action::Send(attempt) => {
                let timeout = policy
                    .read_timeout(attempt.job.work)
                    .min(attempt.timeout.unwrap_or(std::time::Duration::MAX));
                world.send(attempt.job.data, attempt, now + timeout);
            }
            Action::Fetch { lane, count, pick } => {
                let (jobs, next_due) = store[lane as usize].fetch(lane, count, pick, now);
                scheduler.supply(lane, jobs, next_due, now);
            }
            Action::Fail(..) => world.trace.job_failed(now),
            Action::Shelve(job) => {
                store[job.lane as usize].shelved.insert((job.due, job.data), job.progress);
            }
            Action::Remember(..) => {}
            Action::Halted(_, halt) => world.trace.halted(halt, now),
            Action::Finished => return world.trace,
            Action::Idle(until) => {
                if until < timer || timer <= now {
                    timer = until;
                    world.set_timer(until, 0);
                }
                match world.advance() {
                    None => return world.trace,
                    Some(News::Timer(_)) => {}
                    Some(News::Answered(attempt, Ok(hints))) => {
                        let job = scheduler.succeeded(attempt, &hints, world.now);
                        world.trace.job_done(job.lane as usize, world.now);
                    }
                    Some(News::Answered(attempt, Err(failure))) => {
                        let judged = scheduler.failed(attempt, &failure, world.now);
                        match judged.next {
                            Next::Retry { .. } => scheduler.put_back(judged.job, world.now),
                            Next::Stop(_) => world.trace.job_failed(world.now),
                        }
                    }
                }
            }
        }
    }
}
