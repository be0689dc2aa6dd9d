use doggedly_core::Kind;
use doggedly_queue::scheduler::{Halt, HaltCause};

use crate::{always, seconds};

#[test]
fn a_run_of_bad_jobs_is_no_outage() {
    for (status, tries) in [(500, 4), (503, 4), (400, 1), (404, 1)] {
        for (jobs, from, count) in [
            (2500, 0, 150),
            (2500, 1100, 150),
            (2500, 2350, 150),
            (2500, 1500, 1000),
            (2500, 2470, 30),
            (120, 80, 40),
        ] {
            let scenario = format!(
                "jobs = {jobs}; [[host]]; bad_jobs = [{{ from = {from}, count = {count}, status = {status} }}]"
            );
            always(&scenario, 4, |trace| {
                let promptly = count > 150 || seconds(trace) < 11.0;
                (trace.failed, trace.pending, trace.requests)
                    == (count, 0, jobs + count * (tries - 1))
                    && promptly
            });
        }
    }
}

#[test]
fn a_tail_that_fails_for_good_quickly_is_no_outage_either() {
    for jobs in [300, 1100, 1200, 1400] {
        for status in [400, 500] {
            let bad =
                format!("bad_jobs = [{{ from = {}, count = 150, status = {status} }}]", jobs - 150);
            let scenario =
                format!("jobs = {jobs}; [[host]]; {bad}; [policy]; attempts = 2; wait = 0.005");
            always(&scenario, 4, |trace| (trace.failed, trace.pending) == (150, 0));
        }
    }
}

#[test]
fn nothing_but_bad_jobs_ends_in_the_failure_queue_too() {
    always("jobs = 30; [[host]]; fail = 1", 5, |trace| {
        (trace.failed, trace.requests) == (30, 120) && seconds(trace) < 30.0
    });
    always("jobs = 2000; [[host]]; bad_jobs = [{ count = 2000, status = 404 }]", 1, |trace| {
        trace.failed == 2000
    });
}

#[test]
fn a_bad_token_halts_within_a_hundred_requests() {
    for latency in ["1ms", "20ms", "1s"] {
        always(
            &format!(
                "jobs = 2000; [[host]]; latency = '{latency}'; bad_jobs = [{{ count = 2000, status = 401 }}]"
            ),
            5,
            |trace| {
                let halted = matches!(
                    trace.halts[..],
                    [Halt {
                        cause: HaltCause::FailingJobs { in_a_row: 25.. },
                        kind: Kind::Auth,
                        status: Some(401)
                    }]
                );
                halted && trace.requests <= 100 && trace.pending == 2000 - trace.requests
            },
        );
    }
}

#[test]
fn an_outage_that_does_not_end_halts_after_five_minutes() {
    for jobs in [100, 2000] {
        always(&format!("jobs = {jobs}; [[host]]; outages = [{{ from = 0.05 }}]"), 3, |trace| {
            let halted = matches!(
                trace.halts[..],
                [Halt {
                    cause: HaltCause::FailingTries { share: 0.99.., .. },
                    status: Some(503),
                    ..
                }]
            );
            halted && trace.failed == 0 && (300.0..301.0).contains(&seconds(trace))
        });
    }
}

#[test]
fn a_host_that_only_ever_throttles_halts_too() {
    for pause in [0, 1, 20] {
        always(
            &format!("jobs = 2000; [[host]]; stray_429 = 1; stray_retry_after = {pause}"),
            2,
            |trace| {
                matches!(trace.halts[..], [Halt { kind: Kind::Throttled, .. }])
                    && seconds(trace) < 350.0
                    && trace.pending > 1900
            },
        );
    }
}

#[test]
fn old_failures_halt_nothing() {
    let blip = "[[host]]; outages = [{ from = 1, to = 3 }]";
    always(
        &format!("jobs = 2000; rate = 5; {blip}; bad_jobs = [{{ count = 2000, status = 404 }}]"),
        2,
        |trace| trace.pending == 0,
    );
    always("jobs = 10; [[host]]; outages = [{ to = 3 }]; [policy]; wait = '20m'", 2, |trace| {
        trace.done == 10
    });
    always(
        "jobs = 40; [[host]]; latency = 1; limit = { rate = '1/10m', retry_after = true }; [policy]; max_retry_after = '1h'",
        2,
        |trace| trace.done == 40,
    );
}

#[test]
fn a_host_that_was_never_reached_halts_once_nothing_else_is_left() {
    let dead = "[[host]]; outages = [{ as = 'refusal' }]";
    for (scenario, halts, from) in [
        (format!("jobs = 500; {dead}"), 1, 15.0),
        (format!("jobs = 500; {dead}; {dead}"), 2, 15.0),
        (format!("jobs = 500; rate = 5; {dead}; [[host]]"), 1, 49.5),
    ] {
        always(&scenario, 3, |trace| {
            let never_reached = trace
                .halts
                .iter()
                .filter(|halt| matches!(halt.cause, HaltCause::NeverReached { .. }));
            never_reached.count() == halts
                && trace.failed == 0
                && (from..from + 1.0).contains(&seconds(trace))
        });
    }
}

#[test]
fn a_retry_after_that_is_too_long_halts_and_fails_no_job() {
    always(
        "jobs = 500; [[host]]; limit = { rate = '1/h', burst = 10, retry_after = true }",
        3,
        |trace| {
            let halted = matches!(trace.halts[..], [Halt { cause: HaltCause::RetryAfterTooLong { asked }, .. }] if asked.as_secs() == 3600);
            halted && (trace.done, trace.pending) == (10, 490) && seconds(trace) < 1.0
        },
    );
}
