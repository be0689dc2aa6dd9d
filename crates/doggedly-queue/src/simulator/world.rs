//! Virtual time, the network and the hosts.

use std::collections::BTreeMap;
use std::time::Duration;

use doggedly_core::{Failure, Hints, Kind, Rng, Sent, Tick};

use super::limiter::Limiter;
use super::scenario::{Host, Scenario, Symptom};
use super::trace::Trace;

/// Timers fire on whole milliseconds, as tokio's do.
const TIMER_TICK: u64 = 1_000_000;
/// A host with a `capacity` turns requests away once it has this much work queued.
const LONGEST_QUEUE: Duration = Duration::from_secs(5);
/// A simulation that would never end is cut off at these.
const MOST_REQUESTS: u64 = 50_000_000;
const LONGEST_RUN: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) type Answer = Result<Hints, Failure>;

/// What a client is told. `T` is whatever it gave along with the request or the timer.
pub(super) enum News<T> {
    Answered(T, Answer),
    Timer(u32),
}

struct Request<T> {
    token: T,
    job: u32,
    /// When the client stops waiting.
    cut_at: Tick,
    /// The version of the row that it has read.
    version: Option<u64>,
}

enum Event<T> {
    Arrival(Request<T>),
    News(News<T>),
}

struct HostState<'s> {
    host: &'s Host,
    limiter: Option<Limiter<'s>>,
    busy_until: Tick,
    version: u64,
}

pub(super) struct World<'s, T> {
    pub now: Tick,
    pub rng: Rng,
    pub trace: Trace,
    hosts: Vec<HostState<'s>>,
    events: BTreeMap<(Tick, u64), Event<T>>,
    scheduled: u64,
    late_timers: Duration,
}

impl<'s, T> World<'s, T> {
    pub fn new(scenario: &'s Scenario, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let hosts = scenario.hosts.iter().map(|host| {
            let limiter = host.limit.as_ref().map(|limit| Limiter::new(limit, rng.f64()));
            HostState { host, limiter, busy_until: Tick::ZERO, version: 0 }
        });
        let hosts: Vec<_> = hosts.collect();
        Self {
            now: Tick::ZERO,
            rng,
            trace: Trace::new(scenario.jobs, hosts.len()),
            hosts,
            events: BTreeMap::new(),
            scheduled: 0,
            late_timers: scenario.late_timers.min(LONGEST_RUN),
        }
    }

    pub fn host_of(&self, job: u32) -> usize {
        job as usize % self.hosts.len()
    }

    pub fn send(&mut self, job: u32, token: T, cut_at: Tick) {
        let arrival = self.now + self.hop(job);
        self.schedule(arrival, Event::Arrival(Request { token, job, cut_at, version: None }));
    }

    pub fn set_timer(&mut self, mut at: Tick, name: u32) {
        if !self.late_timers.is_zero() && self.rng.u8(..20) == 0 {
            at = at + self.late_timers.mul_f64(self.rng.f64());
        }
        let at = if at > self.now {
            Tick(at.0.div_ceil(TIMER_TICK).saturating_mul(TIMER_TICK))
        } else {
            self.now
        };
        self.schedule(at, Event::News(News::Timer(name)));
    }

    /// Jumps to the next thing that a client hears of.
    pub fn advance(&mut self) -> Option<News<T>> {
        loop {
            let ((at, _), event) = self.events.pop_first()?;
            if at > Tick::ZERO + LONGEST_RUN || self.trace.requests >= MOST_REQUESTS {
                return None;
            }
            self.now = at;
            match event {
                Event::News(news) => return Some(news),
                Event::Arrival(request) => self.arrive(request),
            }
        }
    }

    fn schedule(&mut self, at: Tick, event: Event<T>) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    /// Half the host's latency, normally distributed with a deviation of a fifth.
    fn hop(&mut self, job: u32) -> Duration {
        let normal = (-2.0 * (1.0 - self.rng.f64()).ln()).sqrt()
            * (std::f64::consts::TAU * self.rng.f64()).cos();
        let mean = self.hosts[self.host_of(job)].host.latency.min(LONGEST_RUN) / 2;
        mean.mul_f64((1.0 + normal / 5.0).abs())
    }

    fn arrive(&mut self, request: Request<T>) {
        let state = &self.hosts[self.host_of(request.job)];
        if state.host.versioned && request.version.is_none() {
            let version = Some(state.version);
            let write = self.now + self.hop(request.job) + self.hop(request.job);
            return self.schedule(write, Event::Arrival(Request { version, ..request }));
        }
        let (ready, answer) = self.serve(&request);
        self.trace.request(self.now, &answer);
        let heard = ready + self.hop(request.job);
        let answer =
            if heard <= request.cut_at { answer } else { Err(Failure::of(Kind::ReadTimeout)) };
        self.schedule(
            heard.min(request.cut_at).max(self.now),
            Event::News(News::Answered(request.token, answer)),
        );
    }

    /// The answer, and when it leaves the host.
    fn serve(&mut self, request: &Request<T>) -> (Tick, Answer) {
        let (now, index) = (self.now, self.host_of(request.job));
        let state = &mut self.hosts[index];
        let host = state.host;
        let refuse = |status| (now, Err(Failure::status(status)));
        let outage = host
            .outages
            .iter()
            .find(|outage| (Tick::ZERO + outage.from..Tick::ZERO + outage.to).contains(&now));
        self.trace.into_outage += u64::from(outage.is_some());
        let awake = match outage {
            None => now,
            Some(outage) => match outage.symptom {
                Symptom::Errors => return refuse(503),
                Symptom::Refusal => {
                    return (now, Err(Failure::of(Kind::Connection).with_sent(Sent::No)));
                }
                Symptom::Silence => Tick::ZERO + outage.to,
            },
        };
        let (admitted, hints) =
            state.limiter.as_mut().map_or((true, Hints::default()), |limiter| limiter.admit(now));
        if !admitted || self.rng.f64() < host.stray_429 {
            let retry_after =
                if admitted { Some(host.stray_retry_after) } else { hints.retry_after };
            return (now, Err(Failure::status(429).with_hints(Hints { retry_after, ..hints })));
        }
        let mut ready = awake;
        if let Some(capacity) = host.capacity {
            // It works through its queue whether or not anyone still waits for the answers.
            if state.busy_until - awake > LONGEST_QUEUE {
                return (awake, Err(Failure::status(503)));
            }
            state.busy_until = state.busy_until.max(awake) + capacity.interval();
            ready = state.busy_until;
        }
        let bad = host
            .bad_jobs
            .iter()
            .find(|bad| request.job.checked_sub(bad.from).is_some_and(|offset| offset < bad.count));
        let answer = if let Some(bad) = bad {
            Err(Failure::status(bad.status).with_hints(hints))
        } else if self.rng.f64() < host.fail {
            Err(Failure::status(500).with_hints(hints))
        } else if request.version.is_some_and(|read| read != state.version) {
            Err(Failure::of(Kind::Conflict))
        } else {
            state.version += 1;
            Ok(hints)
        };
        (ready, answer)
    }
}
