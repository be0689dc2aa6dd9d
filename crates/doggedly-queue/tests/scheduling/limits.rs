use crate::{all_done, always, seconds, traces};

/// A token bucket that takes `ideal` seconds to let every job through.
fn bucket(rate: u32, burst: u32, ideal: u32, more: &str) -> String {
    format!(
        "jobs = {}; [[host]]; latency = '5ms'; limit = {{ rate = {rate}, burst = {burst}, {more} }}",
        rate * ideal + burst
    )
}

fn seeds(jobs: u32) -> u64 {
    (20_000 / jobs).clamp(1, 12).into()
}

const WITH_AND_WITHOUT: [&str; 2] = ["retry_after = true", "retry_after = false"];

#[test]
fn an_unannounced_limit_is_used_almost_fully_with_almost_no_waste() {
    for (ideal, time, waste) in [(15, 1.25, 0.03), (60, 1.11, 0.01)] {
        for (rate, burst) in
            [(35, 10), (80, 20), (130, 130), (200, 20), (700, 70), (2000, 200), (2000, 2000)]
        {
            for hint in WITH_AND_WITHOUT {
                always(&bucket(rate, burst, ideal, hint), seeds(rate * ideal), |trace| {
                    all_done(trace)
                        && seconds(trace) <= time * f64::from(ideal)
                        && trace.throttled as f64 <= waste * trace.requests as f64
                });
            }
        }
    }
}

/// Here a few requests are already several per cent, and whole tokens measure the rate coarsely.
#[test]
fn a_low_limit_costs_few_requests() {
    for (ideal, time) in [(15, 1.32), (60, 1.17)] {
        for (rate, burst) in [(5, 1), (5, 5), (8, 5), (8, 20), (10, 10), (13, 1), (20, 2), (20, 20)]
        {
            for hint in WITH_AND_WITHOUT {
                always(&bucket(rate, burst, ideal, hint), 12, |trace| {
                    all_done(trace)
                        && seconds(trace) <= time * f64::from(ideal)
                        && trace.throttled <= u64::from(12.min(5 + rate))
                });
            }
        }
    }
}

#[test]
fn a_busy_machine_makes_up_for_its_late_timers() {
    for hint in WITH_AND_WITHOUT {
        let scenario = format!("late_timers = '100ms'; {}", bucket(100, 50, 60, hint));
        always(&scenario, 3, |trace| all_done(trace) && seconds(trace) <= 1.11 * 60.0);
    }
}

#[test]
fn fixed_windows_are_followed() {
    for (rate, window) in [(5, 1), (30, 1), (100, 1), (800, 1), (50, 2), (100, 5), (10, 60)] {
        for hint in WITH_AND_WITHOUT {
            let ideal = 15.max(5 * window);
            let scenario = format!(
                "jobs = {}; [[host]]; limit = {{ rate = {rate}, window = {window}, {hint} }}",
                rate * ideal
            );
            always(&scenario, seeds(rate * ideal), |trace| {
                all_done(trace) && seconds(trace) <= 1.35 * f64::from(ideal)
            });
        }
    }
}

#[test]
fn a_limit_that_halves_and_then_doubles_is_followed() {
    for (rate, burst) in [(40, 20), (100, 100), (200, 20), (600, 60)] {
        for (hint, phase) in WITH_AND_WITHOUT.into_iter().flat_map(|hint| [(hint, 10), (hint, 20)])
        {
            let changes = format!(
                "{hint}, changes = [{{ at = {phase}, rate = {} }}, {{ at = {}, rate = {rate} }}]",
                rate / 2,
                2 * phase
            );
            always(
                &bucket(rate, burst, phase * 5 / 2, &changes),
                seeds(rate * phase * 3),
                |trace| all_done(trace) && seconds(trace) <= 1.35 * f64::from(3 * phase),
            );
        }
    }
}

#[test]
fn an_announced_limit_is_never_hit() {
    for limit in [
        "rate = 5, burst = 5",
        "rate = 200, burst = 200",
        "rate = 100, window = 1",
        "rate = 7, window = 10",
    ] {
        always(
            &format!("jobs = 1000; [[host]]; limit = {{ {limit}, announced = true }}"),
            10,
            |trace| all_done(trace) && trace.throttled == 0,
        );
    }
    let scenario = "jobs = 1500; [[host]]; limit = { rate = 100, window = 1, announced = true }";
    always(scenario, 10, |trace| seconds(trace) < 16.5);
}

#[test]
fn a_fixed_rate_is_reached_and_never_passed() {
    for clients in ["batch", "shared"] {
        let scenario = format!(
            "jobs = 2000; clients = '{clients}'; concurrency = 64; rate = 500; [[host]]; limit = {{ rate = 500, burst = 10 }}"
        );
        always(&scenario, 3, |trace| {
            all_done(trace) && trace.throttled == 0 && (3.99..4.5).contains(&seconds(trace))
        });
    }
}

#[test]
fn library_calls_learn_a_limit_too() {
    for (workers, rate) in [(1, 30), (8, 50), (32, 300)] {
        let scenario = format!(
            "clients = 'shared'; concurrency = {workers}; {}",
            bucket(rate, 20, 60, "retry_after = true")
        );
        always(&scenario, 3, |trace| {
            all_done(trace) && seconds(trace) < 1.2 * 60.0 && trace.throttled * 50 < trace.requests
        });
    }
}

#[test]
fn stray_429s_cause_no_collapse() {
    let runs = traces("jobs = 3000; [[host]]; stray_429 = '1%'", 100);
    assert!(runs.iter().all(all_done));
    // Several strays in just the wrong places look exactly like a limit, until the next probe.
    assert!(runs.iter().filter(|trace| seconds(trace) >= 10.0).count() <= 1);
}

#[test]
fn refusals_that_no_slowing_down_avoids_do_not_bring_a_batch_to_a_crawl() {
    for share in ["5%", "20%", "50%"] {
        for (pause, most) in [(0, 180.0), (1, 300.0)] {
            let host = format!("stray_429 = '{share}'; stray_retry_after = {pause}");
            let scenario =
                format!("jobs = 2000; [[host]]; {host}; [policy]; attempts = 30; max_wait = 1");
            always(&scenario, 5, |trace| all_done(trace) && seconds(trace) < most);
        }
    }
}

#[test]
fn a_very_low_limit_is_found_too() {
    for (rate, interval) in [("1/m", 60.0), ("6/m", 10.0), ("2/s", 0.5)] {
        for (hint, burst) in WITH_AND_WITHOUT.into_iter().flat_map(|hint| [(hint, 1), (hint, 5)]) {
            let scenario = format!(
                "jobs = 200; [[host]]; limit = {{ rate = '{rate}', burst = {burst}, {hint} }}"
            );
            always(&scenario, 3, |trace| {
                all_done(trace) && trace.throttled <= 25 && seconds(trace) < 1.45 * 200.0 * interval
            });
        }
    }
}
