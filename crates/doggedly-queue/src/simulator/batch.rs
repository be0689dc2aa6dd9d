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
        scenario: &Scenario,
        lane: LaneId,
        count: usize,
        pick: Pick,
        now: Tick,
    ) -> (Vec<Job<u32>>, Tick) {
        let job = |number, progress, due| {
            let work = Work { usage: scenario.usage(number), ..Work::default() };
            let mut job = Job::new(lane, progress, work, due, number);
            job.place = number.into();
            job
        };
        let mut jobs = Vec::new();
        while pick == Pick::Next
            && jobs.len() < count
            && let Some(due) = self.shelved.first_entry().filter(|entry| entry.key().0 <= now)
        {
            let ((due, number), progress) = due.remove_entry();
            jobs.push(job(number, progress, due));
        }
        let from = match pick {
            Pick::After(place) => self.untried.partition_point(|it| i64::from(*it) <= place),
            _ => 0,
        };
        let left = self.untried.len() - from;
        let wanted = (count - jobs.len()).min(left);
        let untried = |number| job(number, Progress::default(), Tick::ZERO);
        if pick == Pick::Spread {
            let places = (0..wanted).map(|taken| (taken + 1) * left / wanted - 1 - taken);
            jobs.extend(places.filter_map(|place| self.untried.remove(place)).map(untried));
        } else {
            jobs.extend(self.untried.drain(from..from + wanted).map(untried));
        }
        let next_shelved = self.shelved.keys().next().map_or(Tick::NEVER, |(due, _)| *due);
        (jobs, if self.untried.is_empty() { next_shelved } else { Tick::ZERO })
    }
}

/// One run of the program, which knows nothing of the others.
struct Batch {
    scheduler: Scheduler<u32>,
    store: Vec<StoredLane>,
    timer: Tick,
    finished: bool,
}

impl Batch {
    /// Does all that can be done now.
    fn work(
        &mut self,
        number: usize,
        scenario: &Scenario,
        policy: &Policy,
        world: &mut World<Try<u32>>,
    ) {
        let now = world.now;
        while !self.finished {
            match self.scheduler.poll(now) {
                Action::Send(attempt) => {
                    let timeout = policy
                        .read_timeout(attempt.job.work)
                        .min(attempt.timeout.unwrap_or(std::time::Duration::MAX));
                    world.send(attempt.job.data, attempt, now + timeout);
                }
                Action::Fetch { lane, count, pick } => {
                    let (jobs, next_due) =
                        self.store[lane as usize].fetch(scenario, lane, count, pick, now);
                    self.scheduler.supply(lane, jobs, next_due, now);
                }
                Action::Fail(..) => world.trace.job_failed(now),
                Action::Shelve(job) => {
                    self.store[job.lane as usize].shelved.insert((job.due, job.data), job.progress);
                }
                Action::Remember(..) | Action::Resumed(_) => {}
                Action::Halted(_, halt) => world.trace.halted(halt, now),
                Action::Finished => self.finished = true,
                Action::Idle(until) => {
                    if until < self.timer || self.timer <= now {
                        self.timer = until;
                        world.set_timer(until, number as u32);
                    }
                    return;
                }
            }
        }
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
    let (hosts, count) = (scenario.hosts.len() as u32, scenario.batches.get());
    let mut batches = Vec::new();
    for number in 0..count {
        let mut scheduler = Scheduler::new(policy.clone(), limits, world.rng.u64(..));
        (0..hosts).for_each(|lane| scheduler.open(lane, Tick::ZERO));
        let stored = |lane| StoredLane {
            untried: (number * hosts + lane..scenario.jobs)
                .step_by((count * hosts) as usize)
                .collect(),
            shelved: BTreeMap::new(),
        };
        let store = (0..hosts).map(stored).collect();
        batches.push(Batch { scheduler, store, timer: Tick::ZERO, finished: false });
        world.set_timer(Tick::ZERO, number);
    }
    while !batches.iter().all(|batch| batch.finished)
        && let Some(news) = world.advance()
    {
        let number = match &news {
            News::Timer(number) => *number as usize,
            News::Response(attempt, _) => world.batch_of(attempt.job.data),
        };
        let scheduler = &mut batches[number].scheduler;
        match news {
            News::Timer(_) => {}
            News::Response(attempt, Ok(hints)) => {
                let job = scheduler.succeeded(attempt, &hints, world.now);
                world.job_done(job.data);
            }
            News::Response(attempt, Err(failure)) => {
                let judged = scheduler.failed(attempt, &failure, world.now);
                match judged.next {
                    Next::Retry { .. } => scheduler.put_back(judged.job, world.now),
                    Next::Stop(_) => world.trace.job_failed(world.now),
                }
            }
        }
        batches[number].work(number, scenario, policy, &mut world);
    }
    world.trace.learned = batches[0].scheduler.learned().map(|(_, limit)| limit).collect();
    world.trace
}
