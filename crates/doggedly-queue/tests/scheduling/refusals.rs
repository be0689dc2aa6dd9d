//! What a refusal costs a job, and what is learned from it.

use doggedly_core::guards::Learned;
use doggedly_core::{Failure, Next, Reason, Work};
use doggedly_queue::scheduler::{HaltCause, Job, Trouble};

use crate::rig::{Rig, at, job, limits, secs};
use crate::{all_done, always, seconds, traces};

#[test]
fn a_refusal_spends_no_attempt() {
    for limit in ["rate = 20, burst = 5", "rate = 20, window = 10", "in_flight = 3"] {
        let host = format!("work = '100ms'; limit = {{ {limit} }}");
        always(&format!("jobs = 600; [[host]]; {host}; [policy]; attempts = 2"), 5, all_done);
    }
}

#[test]
fn nor_does_a_bare_503_once_a_limit_explains_it() {
    let mut rig = Rig::new("attempts = 2", limits(Trouble::Halt), (0..3000).map(job));
    let (mut free_at, mut spared) = (at(0.0), 0);
    while let Some(attempt) = rig.await_try() {
        if free_at <= rig.now + secs(0.2) {
            free_at = free_at.max(rig.now) + secs(0.05);
            rig.succeed(attempt);
        } else {
            let judged = rig.scheduler.failed(attempt, &Failure::status(503), rig.now);
            let is_spared = judged.job.progress.attempts == 0;
            assert!(!is_spared || rig.now > at(0.0), "the first failures prove nothing");
            spared += usize::from(is_spared);
            if let Next::Retry { .. } = judged.next {
                rig.scheduler.put_back(judged.job, rig.now);
            }
        }
    }
    assert!(spared > 3, "{spared}");
}

#[test]
fn a_learned_rate_is_rounded_down_to_two_digits_of_a_whole_number() {
    let texts = [(59.7, "59/s"), (1987.0, "1900/s"), (5.0, "5/s"), (2.54, "150/m"), (0.02, "72/h")];
    for (rate, text) in texts {
        let (burst, concurrency, account, is_for_route) = Default::default();
        let learned = Learned { rate: Some(rate), burst, concurrency, account, is_for_route };
        assert_eq!(learned.to_string(), format!("about {text}"));
    }
}

#[test]
fn a_job_that_is_always_refused_still_ends() {
    let scenario = "jobs = 100; [[host]]; bad_jobs = [{ from = 50, count = 1, status = 429 }]";
    always(scenario, 5, |trace| (trace.done, trace.failed) == (99, 1) && trace.requests < 120);
}

#[test]
fn a_limit_that_never_opens_again_halts_the_batch_and_loses_no_job() {
    let mut rig = Rig::new("", limits(Trouble::Halt), (0..500).map(job));
    rig.succeed_next(50);
    let refused = rig.fail_next(1000, Failure::status(429));
    assert!(matches!(rig.halt.unwrap().cause, HaltCause::FailingTries { .. }));
    assert!(refused.len() < 50 && rig.given_up.is_empty() && rig.now < at(1200.0));
}

#[test]
fn a_bare_503_proves_nothing_about_a_write_even_when_a_limit_explains_it() {
    let is_write = |number| number % 4 == 0;
    let job = |number| {
        let work = Work::request(if is_write(number) { "POST" } else { "GET" });
        let mut job: Job<u32> = job(number);
        job.work = work;
        job
    };
    let mut rig = Rig::new("", limits(Trouble::Halt), (0..2000).map(job));
    let (mut free_at, mut refused_writes, mut writes) = (at(0.0), 0, 0);
    // A bucket of five that refills at 20 a second.
    while let Some(attempt) = rig.await_try() {
        let is_write = usize::from(is_write(attempt.job.data));
        writes += is_write;
        if free_at <= rig.now + secs(0.2) {
            free_at = free_at.max(rig.now) + secs(0.05);
            rig.succeed(attempt);
        } else {
            refused_writes += is_write;
            rig.fail(attempt, Failure::status(503));
        }
        rig.pass(0.001);
    }
    assert!(rig.scheduler.learned().count() == 1 && (1..25).contains(&refused_writes));
    assert_eq!((writes, rig.given_up), (500, vec![Reason::Unsafe; refused_writes]));
}

#[test]
fn what_was_learned_is_named() {
    let named = |scenario: &str| {
        let mut names: Vec<_> =
            traces(scenario, 1)[0].learned.iter().map(|it| it.to_string()).collect();
        names.sort();
        names.join("; ")
    };
    assert_eq!(named("jobs = 2000; [[host]]; work = 0.2; limit = { in_flight = 8 }"), "8 at once");
    assert_eq!(named("jobs = 2000; [[host]]; fail = '1%'"), "");
    for (jobs, only, ending) in [
        ("", "", ""),
        ("routes = [1, 3]; ", "route = 0,", " on one route"),
        ("accounts = [1, 1]; sorted = true; ", "account = 1,", " for account 2"),
    ] {
        let limit = format!("limit = {{ {only} rate = 60, burst = 12 }}");
        let scenario = format!("jobs = 6000; {jobs}[[host]]; {limit}");
        let [learned] = traces(&scenario, 1)[0].learned[..] else { panic!("{scenario}") };
        assert!((57.0..63.0).contains(&learned.rate.unwrap()), "{learned}");
        assert!((6..=18).contains(&learned.burst.unwrap()), "{learned}");
        let (rate, burst) = (learned.rounded_rate().unwrap(), learned.burst.unwrap());
        assert_eq!(learned.to_string(), format!("about {rate}, burst {burst}{ending}"));
    }
}

#[test]
fn accounts_whose_jobs_come_one_after_another_are_worked_side_by_side() {
    let limit =
        |account| format!("{{ account = {account}, rate = 30, burst = 30, retry_after = true }}");
    let limits = [0, 1, 2, 3].map(limit).join(", ");
    let scenario = format!(
        "jobs = 7200; accounts = [1, 1, 1, 1]; sorted = true; [[host]]; limits = [{limits}]"
    );
    always(&scenario, 2, |trace| all_done(trace) && seconds(trace) < 1.1 * 60.0);
}

#[test]
fn so_are_those_that_lie_further_apart_than_a_batch_holds_in_memory() {
    let limit = |account| format!("{{ account = {account}, rate = 600, burst = 300 }}");
    let limits = [0, 1, 2, 3].map(limit).join(", ");
    let scenario = format!(
        "jobs = 144000; accounts = [1, 1, 1, 1]; sorted = true; [[host]]; limits = [{limits}]"
    );
    always(&scenario, 1, |trace| all_done(trace) && seconds(trace) < 1.25 * 60.0);
}

#[test]
fn frequent_failures_that_look_like_a_limit_by_chance_do_not_wear_the_pace_down() {
    let host = "work = '200ms'; fail = 0.2; fail_status = 500";
    let scenario = format!("jobs = 1500; [[host]]; {host}; [policy]; attempts = 20; wait = 0");
    let unhindered = 1500.0 / 0.8 * 0.21 / 64.0;
    always(&scenario, 100, |trace| all_done(trace) && seconds(trace) < 4.0 * unhindered);
}

#[test]
fn a_route_that_is_shut_is_not_sent_to_at_the_pace_of_those_that_work() {
    let limit = |(route, quota)| {
        format!("{{ route = {route}, rate = '{quota}/30s', window = 30, status = 503 }}")
    };
    let limits = [(0, 600), (1, 900), (2, 300)].map(limit).join(", ");
    let scenario = format!("jobs = 3600; routes = [3, 3, 2]; [[host]]; limits = [{limits}]");
    always(&scenario, 20, |trace| all_done(trace) && trace.throttled < 360);
}

#[test]
fn failures_that_do_not_depend_on_speed_slow_nothing_down() {
    for (share, status) in [(0.01, 500), (0.03, 503), (0.1, 503), (0.2, 500)] {
        let host = format!("work = '200ms'; fail = {share}; fail_status = {status}");
        let scenario = format!("jobs = 6000; [[host]]; {host}; [policy]; attempts = 20; wait = 0");
        let unhindered = 6000.0 / (1.0 - share) * 0.21 / 64.0;
        let seeds = if share < 0.2 { 12 } else { 4 };
        always(&scenario, seeds, |trace| all_done(trace) && seconds(trace) < 1.25 * unhindered);
    }
}

#[test]
fn a_limit_that_refuses_with_a_bare_503_is_not_put_down_to_chance() {
    for (rate, burst, work) in [(59, 9, 0.19), (30, 1, 0.01), (120, 40, 0.05)] {
        let host =
            format!("work = {work}; limit = {{ rate = {rate}, burst = {burst}, status = 503 }}");
        always(&format!("jobs = {}; [[host]]; {host}", rate * 60), 10, |trace| {
            all_done(trace) && seconds(trace) < 1.25 * 60.0 && trace.throttled * 20 < trace.requests
        });
    }
}

#[test]
fn many_threads_wait_out_a_first_window_that_refuses_with_a_bare_503() {
    for (rate, window) in [(20, 5), (50, 10)] {
        let host =
            format!("work = '20ms'; limit = {{ rate = {rate}, window = {window}, status = 503 }}");
        let scenario = format!("jobs = {}; clients = 'adapter'; concurrency = 50", rate * 60);
        always(&format!("{scenario}; [[host]]; {host}"), 5, all_done);
    }
}

#[test]
fn threads_that_start_together_are_not_all_refused() {
    let host = "latency = '2ms'; limit = { rate = 20, burst = 5 }";
    let scenario = format!("jobs = 200; clients = 'adapter'; concurrency = 50; [[host]]; {host}");
    always(&scenario, 5, |trace| all_done(trace) && trace.throttled < 20);
}

#[test]
fn stray_failures_with_a_limits_own_status_do_not_wear_its_rate_down() {
    let run = |(rate, share): (u32, f64)| {
        let limit = format!("limit = {{ rate = {rate}, burst = {}, status = 503 }}", rate / 4);
        let host = format!("fail = {share}; fail_status = 503; {limit}");
        traces(&format!("jobs = {}; [[host]]; {host}; [policy]; attempts = 8", rate * 60), 4)
    };
    let runs: Vec<_> =
        [(50, 0.005), (50, 0.02), (200, 0.01), (50, 0.05)].into_iter().flat_map(run).collect();
    assert!(runs.iter().all(all_done));
    assert!(runs.iter().all(|trace| seconds(trace) < 1.25 * 60.0), "{runs:?}");
    assert!(runs.iter().filter(|trace| seconds(trace) < 1.1 * 60.0).count() > runs.len() / 2);
}
