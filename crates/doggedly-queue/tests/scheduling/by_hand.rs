//! What the simulator's hosts and store never do.

use std::collections::VecDeque;
use std::time::Duration;

use doggedly_core::guards::Guard;
use doggedly_core::{Failure, Hints, Kind, Policy, Progress, Reason, Settings, Tick, Work};
use doggedly_queue::scheduler::{
    Action, Fate, HaltCause, Job, Limits, Memory, Parked, Pick, Scheduler, Trouble, Try,
};

const HOUR: Duration = Duration::from_secs(3600);

/// One lane, whose store hands out jobs in order.
struct Rig {
    scheduler: Scheduler<u32>,
    store: VecDeque<Job<u32>>,
    now: Tick,
}

fn job(number: u32) -> Job<u32> {
    Job::new(0, Progress::default(), Work::default(), Tick::ZERO, number)
}

fn come_back(status: u16, after: Duration) -> Failure {
    Failure::status(status).with_hints(Hints { retry_after: Some(after), ..Hints::default() })
}

impl Rig {
    fn new(toml: &str, trouble: Trouble, jobs: impl IntoIterator<Item = Job<u32>>) -> Self {
        let policy = Settings::from_toml(&toml.replace("; ", "\n")).unwrap().build().unwrap();
        let mut scheduler =
            Scheduler::new(policy, Limits { trouble, hold_back: false, ..Limits::default() }, 1);
        scheduler.open(0, Tick::ZERO);
        Self { scheduler, store: jobs.into_iter().collect(), now: Tick::ZERO }
    }

    /// The next action that is neither a fetch nor a wait.
    fn next(&mut self) -> Action<u32> {
        loop {
            match self.scheduler.poll(self.now) {
                Action::Fetch { lane: 0, count, pick } => {
                    let count = if pick == Pick::Next { count.min(self.store.len()) } else { 0 };
                    let jobs: Vec<_> = self.store.drain(..count).collect();
                    self.scheduler.supply(
                        0,
                        jobs,
                        self.store.front().map_or(Tick::NEVER, |job| job.due),
                        self.now,
                    );
                }
                Action::Idle(until) if until != Tick::NEVER => self.now = until,
                action => return action,
            }
        }
    }

    #[track_caller]
    fn send(&mut self) -> Try<u32> {
        match self.next() {
            Action::Send(attempt) => attempt,
            other => panic!("{other:?}"),
        }
    }

    /// Fails every try, and returns the tries made and the reason of each job that was given up.
    fn fail_all(&mut self, failure: Failure) -> (u32, Vec<Reason>) {
        let (mut tries, mut reasons) = (0, Vec::new());
        loop {
            match self.next() {
                Action::Send(attempt) => {
                    tries += 1;
                    let judged = self.scheduler.failed(attempt, &failure, self.now);
                    match judged.fate {
                        Fate::Retry { .. } => self.scheduler.put_back(judged.job, self.now),
                        Fate::Stop(reason) => reasons.push(reason),
                    }
                }
                Action::Fail(_, reason) => reasons.push(reason),
                Action::Shelve(job) => self.store.push_back(job),
                Action::Remember(..) => {}
                Action::Finished => return (tries, reasons),
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn keeping_going_fails_jobs_one_by_one() {
    let refused = Failure::of(Kind::ConnectTimeout);
    for (failure, tries, reason) in [
        (Failure::status(401), 500, Reason::Permanent),
        (Failure::status(503), 2000, Reason::Attempts),
        (refused, 2000, Reason::Attempts),
        (come_back(429, HOUR), 1, Reason::RetryAfterTooLong),
    ] {
        let mut rig = Rig::new("", Trouble::KeepGoing, (0..500).map(job));
        assert_eq!(rig.fail_all(failure), (tries, vec![reason; 500]));
        assert!(failure.cause != refused.cause || rig.now < Tick::ZERO + Duration::from_secs(30));
    }
}

/// Redirects every job to lane `to`, which refuses it. Returns how many it refused before it halted.
fn refusals_behind_a_redirect(to: u32) -> u32 {
    let mut rig = Rig::new("", Trouble::Halt, (0..500).map(job));
    let mut refused = 0;
    loop {
        match rig.next() {
            Action::Send(attempt) if attempt.job.data < 1000 => {
                let mut job = rig.scheduler.moved(attempt, &Hints::default(), rig.now);
                (job.lane, job.data) = (to, job.data + 1000);
                rig.scheduler.put_back(job, rig.now);
            }
            Action::Send(attempt) => {
                refused += 1;
                rig.scheduler.failed(attempt, &Failure::status(401), rig.now);
            }
            Action::Halted(lane, _) if lane == to => return refused,
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_bad_token_behind_a_redirect_halts_too() {
    assert_eq!([0, 1].map(refusals_behind_a_redirect), [25, 25]);
}

#[test]
fn what_a_shared_store_already_knows_is_not_told_again() {
    let mut rig = Rig::new("", Trouble::Halt, [job(0)]);
    rig.scheduler.recall(0, Memory { paused_until: Tick(5), learned_rate: Some(9.0) }, rig.now);
    rig.scheduler.recall(0, Memory::default(), rig.now);
    let _sent = rig.send();
}

#[test]
fn a_queue_sits_out_any_pause() {
    let mut rig = Rig::new("", Trouble::Wait, [job(0)]);
    rig.scheduler.recall(
        0,
        Memory { paused_until: Tick::ZERO + HOUR, learned_rate: None },
        rig.now,
    );
    let parked: Vec<_> = rig.scheduler.parked(rig.now).collect();
    assert_eq!(parked, [Parked { lane: 0, by: Guard::Pause, until: Tick::ZERO + HOUR }]);
    let _sent = rig.send();
    assert_eq!(rig.now, Tick::ZERO + HOUR);
}

#[test]
fn a_pause_is_remembered_and_halts_the_next_run_before_it_sends() {
    let mut first = Rig::new("", Trouble::Halt, [job(0)]);
    let attempt = first.send();
    let judged = first.scheduler.failed(attempt, &come_back(503, HOUR), first.now);
    assert_eq!(judged.fate, Fate::Retry { wait: HOUR });
    let Action::Remember(0, memory) = first.next() else { panic!("the pause was not remembered") };

    let mut second = Rig::new("", Trouble::Halt, [job(0)]);
    second.scheduler.recall(0, memory, second.now);
    assert!(
        matches!(second.next(), Action::Halted(0, halt) if halt.cause == HaltCause::RetryAfterTooLong { asked: HOUR })
    );
    assert!(matches!(second.next(), Action::Finished));

    let mut third = Rig::new("", Trouble::KeepGoing, [judged.job]);
    third.scheduler.recall(0, memory, third.now);
    assert_eq!(third.fail_all(Failure::status(500)), (0, vec![Reason::RetryAfterTooLong]));
    assert_eq!(third.now, Tick::ZERO);
}

#[test]
fn a_learned_rate_and_a_shared_one_space_the_tries() {
    let mut rig = Rig::new("", Trouble::Halt, (0..9).map(job));
    rig.scheduler.recall(0, Memory { paused_until: Tick::ZERO, learned_rate: Some(0.5) }, rig.now);
    let mut seconds = Vec::new();
    for not_before in [0, 1, 7, 0] {
        rig.scheduler.space(0, Tick::ZERO + Duration::from_secs(not_before));
        let _sent = rig.send();
        seconds.push((rig.now - Tick::ZERO).as_secs());
    }
    assert_eq!(seconds, [0, 2, 7, 9]);
}

#[test]
fn a_stored_job_is_checked_against_this_runs_policy() {
    let stored = |progress, work| Job::new(0, progress, work, Tick::ZERO, 0);
    let (tried, post) = (Progress { attempts: 1, ..Progress::default() }, Work::request("POST"));
    let applied = Progress { maybe_applied: true, first_sent: Some(Tick::ZERO), ..tried };
    for (job, expected) in [
        (stored(applied, post), Reason::Unsafe),
        (stored(applied, Work { keyed: true, ..post }), Reason::Unsafe),
        (stored(Progress { attempts: 4, ..tried }, post), Reason::Attempts),
        (stored(Progress { spent: HOUR, ..tried }, post), Reason::Deadline),
    ] {
        let mut rig = Rig::new("deadline = '1h'", Trouble::Halt, [job]);
        rig.now = Tick::ZERO + 25 * HOUR;
        assert!(matches!(rig.next(), Action::Fail(_, reason) if reason == expected), "{expected}");
    }
}

#[test]
fn a_try_cut_short_by_a_crash_may_have_been_applied() {
    let mut scheduler = Scheduler::new(Policy::default(), Limits::default(), 1);
    let mut fate = |method, attempts| {
        let job = Job::new(
            0,
            Progress { attempts, ..Progress::default() },
            Work::request(method),
            Tick::ZERO,
            (),
        );
        scheduler.recover(job, Tick::ZERO).fate
    };
    assert!(matches!(fate("GET", 1), Fate::Retry { .. }));
    assert_eq!(
        [fate("GET", 4), fate("POST", 1)],
        [Reason::Attempts, Reason::Unsafe].map(Fate::Stop)
    );
}

#[test]
fn tries_and_waits_spend_the_deadline_but_hops_and_unsent_tries_spend_no_attempt() {
    let second = Duration::from_secs(1);
    let mut rig =
        Rig::new("deadline = 10; attempt_timeout = 8; jitter = 'none'", Trouble::Halt, [job(0)]);
    let mut seen = Vec::new();
    for step in 0..4 {
        let attempt = rig.send();
        seen.push((attempt.job.progress.attempts, attempt.timeout.unwrap().as_secs()));
        rig.now = rig.now + 3 * second;
        let job = match step {
            0 => rig.scheduler.unsent(attempt),
            1 => rig.scheduler.moved(attempt, &Hints::default(), rig.now),
            _ => rig.scheduler.failed(attempt, &Failure::status(500), rig.now).job,
        };
        rig.scheduler.put_back(job, rig.now);
    }
    assert_eq!(seen, [(1, 8), (1, 8), (1, 7), (2, 3)]);
}

#[test]
fn an_enormous_wait_saturates_and_the_job_goes_back_to_the_store() {
    let mut rig = Rig::new("wait = 1e18; jitter = 'none'", Trouble::Halt, [job(0)]);
    let attempt = rig.send();
    let judged = rig.scheduler.failed(attempt, &Failure::status(500), Tick(5));
    rig.scheduler.put_back(judged.job, Tick(5));
    assert!(matches!(rig.next(), Action::Shelve(job) if job.due == Tick::NEVER));
}

#[test]
fn memory_holds_a_bounded_number_of_jobs_and_gives_them_all_back() {
    let mut rig = Rig::new("wait = 9", Trouble::Wait, (0..50_000).map(job));
    let mut shelved = 0;
    for _ in 0..30_000 {
        let attempt = rig.send();
        let judged = rig.scheduler.failed(attempt, &Failure::unmet(), rig.now);
        let full = rig.scheduler.waiting() == 20_000;
        rig.scheduler.put_back(judged.job, rig.now);
        shelved += usize::from(full && matches!(rig.next(), Action::Shelve(_)));
    }
    let held = rig.scheduler.drain().len();
    assert_eq!((shelved, held + shelved + rig.store.len()), (10_000, 50_000));
    assert!(held < 22_000 && matches!(rig.next(), Action::Finished));
}

#[test]
fn many_lanes_are_opened_a_few_at_a_time() {
    let mut scheduler = Scheduler::new(Policy::default(), Limits::default(), 1);
    let (mut opened, mut done, mut flying) = (0, 0, VecDeque::new());
    loop {
        match scheduler.poll(Tick::ZERO) {
            Action::Fetch { lane, .. } => scheduler.supply(
                lane,
                [Job::new(lane, Progress::default(), Work::default(), Tick::ZERO, ())],
                Tick::NEVER,
                Tick::ZERO,
            ),
            Action::Send(attempt) => flying.push_back(attempt),
            _ if opened < 5000 && scheduler.wants_lanes() > 0 => {
                scheduler.open(opened, Tick::ZERO);
                opened += 1;
            }
            Action::Finished => break,
            _ => {
                assert!(opened - done <= 64 + 128 && (flying.len() == 64 || opened == 5000));
                let job =
                    scheduler.succeeded(flying.pop_front().unwrap(), &Hints::default(), Tick::ZERO);
                assert!(scheduler.is_unfinished(job.lane));
                done += 1;
            }
        }
    }
    assert_eq!((done, scheduler.is_unfinished(0)), (5000, false));
}
