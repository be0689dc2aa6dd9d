//! What a job may spend: attempts, time and the lane's budget.

use std::time::Duration;

use doggedly_core::{Failure, Hints, Kind, Next, Policy, Progress, Reason, Tick, Work};
use doggedly_queue::scheduler::{Action, Job, Limits, Scheduler, Trouble, Try};

use crate::rig::*;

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
        let mut rig = Rig::new("deadline = '1h'", limits(Trouble::Halt), [job]);
        rig.now = Tick::ZERO + 25 * HOUR;
        assert!(matches!(rig.next(), Action::Fail(_, reason) if reason == expected), "{expected}");
    }
}

#[test]
fn a_try_cut_short_by_a_crash_may_have_been_applied() {
    let mut scheduler = Scheduler::new(Policy::default(), Limits::default(), 1);
    let mut next = |method, attempts| {
        let job = Job::new(
            0,
            Progress { attempts, ..Progress::default() },
            Work::request(method),
            Tick::ZERO,
            (),
        );
        scheduler.recover(job, Tick::ZERO).next
    };
    assert!(matches!(next("GET", 1), Next::Retry { .. }));
    assert_eq!(
        [next("GET", 4), next("POST", 1)],
        [Reason::Attempts, Reason::Unsafe].map(Next::Stop)
    );
}

#[test]
fn tries_and_waits_spend_the_deadline_but_hops_and_unsent_tries_spend_no_attempt() {
    let second = Duration::from_secs(1);
    let mut rig = Rig::new(
        "deadline = 10; attempt_timeout = 8; jitter = 'none'",
        limits(Trouble::Halt),
        [job(0)],
    );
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
    let mut rig = Rig::new("wait = 1e18; jitter = 'none'", limits(Trouble::Halt), [job(0)]);
    let attempt = rig.send();
    let judged = rig.scheduler.failed(attempt, &Failure::status(500), Tick(5));
    rig.scheduler.put_back(judged.job, Tick(5));
    assert!(matches!(rig.next(), Action::Shelve(job) if job.due == Tick::NEVER));
}

/// A lane whose budget has just gone on the tries that come with it, and which has more to retry.
fn with_an_empty_budget() -> (Rig, Vec<Try<u32>>) {
    let mut rig = Rig::new("wait = 0", slots(999), (0..200).map(|n| retry(n, 1))).acquainted();
    let paid = rig.burst();
    assert_eq!(paid.len(), 100);
    (rig, paid)
}

#[test]
fn a_success_refunds_its_retry_and_earns_half_of_another() {
    let (mut rig, mut paid) = with_an_empty_budget();
    paid.drain(..4).for_each(|attempt| rig.succeed(attempt));
    assert_eq!(rig.burst().len(), 6);
    assert_eq!((rig.send().job.data, rig.now), (106, at(1.1)));
}

#[test]
fn first_tries_go_on_while_retries_wait_for_the_budget() {
    let (mut rig, _paid) = with_an_empty_budget();
    rig.add((200..203).map(job));
    assert_eq!(numbers(&rig.burst()), [200, 201, 202]);
}

/// How many stored retries the budget pays for, after `before` has had one more and sent it again.
fn retries_affordable_after(before: impl Fn(&mut Rig, Try<u32>)) -> usize {
    let mut rig = Rig::new("wait = 0", slots(999), [retry(0, 1)]).acquainted();
    let paid = rig.send();
    before(&mut rig, paid);
    let _again = rig.send();
    rig.add((1..200).map(|number| retry(number, 1)));
    rig.burst().len()
}

#[test]
fn only_a_retry_that_strains_the_upstream_is_paid_for() {
    let after = |failure| retries_affordable_after(|rig, attempt| rig.fail(attempt, failure));
    assert_eq!([Failure::status(500), Failure::of(Kind::Proxy)].map(after), [98, 99]);
    let unsent = retries_affordable_after(|rig, attempt| {
        let job = rig.scheduler.unsent(attempt);
        rig.scheduler.put_back(job, rig.now);
    });
    let cut_short = retries_affordable_after(|rig, attempt| {
        let job = rig.scheduler.unsent(attempt);
        let job = rig.scheduler.recover(job, rig.now).job;
        rig.scheduler.put_back(job, rig.now);
    });
    assert_eq!([unsent, cut_short], [99, 99]);
}

#[test]
fn a_redirected_retry_is_paid_for_and_refunded_once() {
    assert_eq!(retries_affordable_after(|rig, attempt| rig.redirect(attempt, 0)), 100);
    let twice = retries_affordable_after(|rig, attempt| {
        rig.redirect(attempt, 0);
        let hop = rig.send();
        rig.redirect(hop, 0);
    });
    assert_eq!(twice, 101);
}

#[test]
fn keeping_going_heeds_the_budget_unless_nobody_is_there_to_strain() {
    let ends_at = |failure| {
        let limits = Limits { halt_after: secs(15.0), ..limits(Trouble::KeepGoing) };
        let mut rig = Rig::new("", limits, (0..500).map(job));
        rig.fail_next(9999, failure);
        rig.now
    };
    assert!(ends_at(unreachable()) < at(30.0));
    assert!(ends_at(Failure::status(503)) > at(140.0));
    let mut rig = Rig::new("", slots(999), (0..200).map(|number| retry(number, 1)));
    rig.pass(1.0);
    assert_eq!(std::iter::from_fn(|| rig.await_try()).count(), 200);
    assert_eq!(rig.now, at(11.0), "a host that has not answered yet is not written off");
}
