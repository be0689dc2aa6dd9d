use doggedly_queue::simulator::{Family, Rule, Scenario, Trace};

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

fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// `doggedly simulate limits` has the whole picture. This takes a few runs of middling size.
#[test]
fn limiters_of_every_family_are_used_almost_fully_with_almost_no_waste() {
    let scores = |rule, threads| {
        (1..).zip(Family::ALL).map(move |(nth, family)| {
            let jobs =
                move |seed: &u64| Scenario::from_toml(&family.draw(*seed, threads).0).unwrap().jobs;
            let seeds = (nth * 1_000_000..).filter(|seed| (2500..5000).contains(&jobs(seed)));
            (family.name, family.score(rule, seeds.take(3), threads))
        })
    };
    let aimd = median(scores(Rule::Aimd, None).map(|(_, score)| score.time[0] + score.waste[0]));
    for threads in [None, Some(50)] {
        let ours: Vec<_> = scores(Rule::Guards, threads).collect();
        let time = median(ours.iter().map(|(_, score)| score.time[0]));
        let waste = median(ours.iter().map(|(_, score)| score.waste[0]));
        assert!(time <= 1.10 && waste <= 0.02 && time + waste < aimd, "{ours:?}");
        assert!(threads.is_some() || ours.iter().all(|(_, score)| score.undone == 0), "{ours:?}");
    }
}

/// Every job is done, within 1.6 times the minute that the limit needs. Returns the median times
/// and waste.
fn within_bounds(scenarios: impl Iterator<Item = String>) -> (f64, f64) {
    let traces: Vec<_> = scenarios.flat_map(|scenario| traces(&scenario, 1)).collect();
    assert!(
        traces.iter().all(|trace| all_done(trace) && seconds(trace) <= 1.6 * 60.0),
        "{traces:?}"
    );
    let waste = traces.iter().map(|trace| trace.throttled as f64 / trace.requests as f64);
    (median(traces.iter().map(seconds)) / 60.0, median(waste))
}

#[test]
fn token_buckets_large_and_small_are_followed() {
    let buckets = [(5, 1), (8, 20), (20, 2), (35, 10), (80, 20), (130, 130), (200, 20)];
    let both = |(rate, burst)| WITH_AND_WITHOUT.map(|hint| bucket(rate, burst, 60, hint));
    let (time, waste) = within_bounds(buckets.into_iter().flat_map(both));
    assert!(time <= 1.10 && waste <= 0.02, "{time}, {waste}");
}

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
/// The larger bursts let so many be in flight at the first refusal that only time is promised.
#[test]
fn a_low_limit_costs_few_requests() {
    for (ideal, time) in [(15, 1.32), (60, 1.17)] {
        for (rate, burst) in [(5, 1), (5, 5), (8, 5), (8, 20), (10, 10), (13, 1), (20, 2), (20, 20)]
        {
            for hint in WITH_AND_WITHOUT {
                always(&bucket(rate, burst, ideal, hint), 12, |trace| {
                    all_done(trace)
                        && seconds(trace) <= time * f64::from(ideal)
                        && (burst > 10 || trace.throttled <= u64::from(12.min(5 + rate)))
                });
            }
        }
    }
}

#[test]
fn independent_clients_end_at_about_the_same_time() {
    let cases = [
        (2, "rate = 40, burst = 10"),
        (6, "rate = 120, burst = 24"),
        (4, "rate = 80, window = 2, counting = 'sliding_counter'"),
    ];
    let run = |(batches, limit)| {
        let jobs = batches * 1200;
        traces(&format!("jobs = {jobs}; batches = {batches}; [[host]]; limit = {{ {limit} }}"), 3)
    };
    let runs: Vec<_> = cases.into_iter().flat_map(run).collect();
    let first_end = |trace: &Trace| trace.batch_ends.iter().min().unwrap().as_secs_f64();
    assert!(runs.iter().all(|it| all_done(it) && it.throttled * 100 <= 6 * it.requests));
    assert!(runs.iter().all(|it| seconds(it) <= 1.6 * 60.0));
    assert!(median(runs.iter().map(seconds)) <= 1.10 * 60.0);
    assert!(median(runs.iter().map(first_end)) >= 0.7 * 60.0);
}

#[test]
fn a_rate_without_a_burst_is_not_taken_for_a_cap() {
    let scenario = "jobs = 720; [[host]]; work = '150ms'; limit = { rate = 12, burst = 1 }";
    always(scenario, 5, |trace| all_done(trace) && seconds(trace) <= 1.25 * 60.0);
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
            // Where half are refused and each refusal pauses all, ten in a row look like a window.
            let most = if (share, pause) == ("50%", 1) { 600.0 } else { most };
            always(&scenario, 5, |trace| all_done(trace) && seconds(trace) < most);
        }
    }
}

#[test]
fn chance_that_looks_like_a_limit_never_wears_the_rate_down_for_long() {
    for (share, pause) in [("35%", 0), ("35%", 1), ("50%", 0), ("50%", 1)] {
        let host = format!("stray_429 = '{share}'; stray_retry_after = {pause}");
        let scenario = format!("jobs = 300; [[host]]; {host}; [policy]; attempts = 30");
        let runs = traces(&scenario, 40);
        // One run in forty starts with two thirds refused, which is beyond telling from a limit.
        let slow = runs.iter().filter(|trace| !all_done(trace) || seconds(trace) > 900.0).count();
        assert!(slow <= 1, "{scenario}: {slow}");
    }
}

#[test]
fn threads_wait_for_a_limit_that_fails_them_and_counts_its_refusals() {
    for (rate, window, work) in [(4, 1, 0.46), (8, 9, 1.07), (30, 2, 0.3)] {
        let scenario = format!(
            "jobs = {}; clients = 'adapter'; concurrency = 50; [[host]]; work = {work}; limit = {{ rate = {rate}, window = {window}, counting = 'sliding_log', counts_refusals = true, status = 503 }}",
            rate * 60
        );
        always(&scenario, 10, all_done);
    }
}

#[test]
fn a_ban_is_not_taken_for_the_window() {
    let limits = [
        (20, "rate = 20, window = 1, ban = 10"),
        (30, "rate = 30, window = 1, counting = 'sliding_log', ban = 5"),
        (50, "rate = 50, burst = 10, ban = 10"),
        (20, "in_flight = 4, ban = 2"),
    ];
    for (rate, limit) in limits {
        // Two marks that happen to have as many in flight are read as a cap, which costs more bans.
        let times = [0.02, 0.05, 0.1, 0.15, 0.19].map(|work| {
            let host = format!("work = {work}; limit = {{ {limit}, retry_after = true }}");
            let runs = traces(&format!("jobs = {}; [[host]]; {host}", rate * 120), 1);
            assert!(all_done(&runs[0]), "{host}");
            seconds(&runs[0])
        });
        assert!(median(times.into_iter()) <= 1.6 * 120.0, "{limit}: {times:?}");
    }
}

#[test]
fn a_limit_that_only_its_refusals_announce_is_learned() {
    for clients in ["batch", "adapter"] {
        let limit = "rate = 10, window = 5, announced_late = true, retry_after = true";
        let scenario = format!(
            "jobs = 1200; clients = '{clients}'; concurrency = 50; [[host]]; limit = {{ {limit} }}"
        );
        always(&scenario, 3, |trace| {
            all_done(trace) && seconds(trace) <= 1.25 * 120.0 && trace.throttled <= 60
        });
    }
}

#[test]
fn a_refusal_just_after_a_wait_for_room_in_a_window_stalls_nothing() {
    let changes = "changes = [{ at = 38, rate = 3691.767 }, { at = 81.7, rate = 1323.649 }]";
    let limit = format!("rate = 1323.649, window = 19, counting = 'sliding_log', {changes}");
    let host = format!("latency = 0.0075; work = 0.0075; fail = 0.0076; limit = {{ {limit} }}");
    always(&format!("jobs = 105000; late_timers = 0.002; [[host]]; {host}"), 1, |trace| {
        all_done(trace) && seconds(trace) < 120.0
    });
}

#[test]
fn a_limit_on_bytes_is_followed_as_the_requests_grow() {
    let limit = "limit = { rate = 86000, burst = 20000, by_size = true }";
    for (sorted, most_refused) in [(false, 60), (true, 150)] {
        let scenario =
            format!("jobs = 3000; sizes = [100, 5000]; sorted = {sorted}; [[host]]; {limit}");
        always(&scenario, 3, |trace| {
            all_done(trace) && seconds(trace) < 1.1 * 60.0 && trace.throttled < most_refused
        });
    }
}

#[test]
fn an_overloaded_server_is_kept_busy_and_times_out_only_at_first() {
    for (jobs, host) in [
        (2400, "work = 0.1; workers = 4; gateway_timeout = 1"),
        (1200, "work = 0.5; workers = 10; gateway_timeout = 2.5"),
    ] {
        always(&format!("jobs = {jobs}; [[host]]; {host}"), 4, |trace| {
            all_done(trace) && seconds(trace) < 1.1 * 60.0 && trace.throttled < 100
        });
    }
}

#[test]
fn a_host_has_a_bounded_number_of_limits() {
    let limits = (0..40).map(|route| format!("{{ route = {route}, rate = 3, burst = 3 }}"));
    let (routes, limits) = (["1"; 40].join(", "), Vec::from_iter(limits).join(", "));
    let scenario = format!("jobs = 3000; routes = [{routes}]; [[host]]; limits = [{limits}]");
    always(&scenario, 2, |trace| all_done(trace) && (2..=16).contains(&trace.learned.len()));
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
