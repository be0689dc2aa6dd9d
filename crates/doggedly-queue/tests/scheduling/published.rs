use doggedly_queue::simulator::{BUILT_IN, Contender, Scenario, Trace};

use crate::seconds;

fn built_in(name: &str) -> (Scenario, Vec<Contender>) {
    let (_, text) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name).unwrap();
    let scenario = Scenario::from_toml(text).unwrap();
    let contenders = scenario.contenders(Vec::new()).unwrap();
    (scenario, contenders)
}

/// The figures come from running the simulator of Brooker's "Exponential Backoff and Jitter".
#[test]
fn contention_agrees_with_the_published_model() {
    let (scenario, contenders) = built_in("contention");
    for (name, requests, time) in [
        ("naive", 2422.0, 2.0),
        ("no-jitter", 1863.0, 63.8),
        ("equal", 811.0, 6.7),
        ("full", 795.0, 4.9),
        ("decorrelated", 999.0, 4.5),
    ] {
        let contender = contenders.iter().find(|contender| contender.name == name).unwrap();
        let runs: Vec<_> =
            (1..=scenario.runs.get()).map(|seed| scenario.run(contender, seed.into())).collect();
        let mean = |of: fn(&Trace) -> f64| runs.iter().map(of).sum::<f64>() / runs.len() as f64;
        for ratio in [mean(|trace| trace.requests as f64) / requests, mean(seconds) / time] {
            assert!((0.95..=1.05).contains(&ratio), "{name}: {ratio}");
        }
    }
}

#[test]
fn a_naive_loop_never_recovers_from_a_stall_and_the_guards_do() {
    let (scenario, contenders) = built_in("metastable");
    let late_successes_a_second = |contender, seed| {
        let trace: Trace = scenario.run(contender, seed);
        let index = |second: f64| (second / trace.step.as_secs_f64()) as usize;
        trace.timeline[index(45.0)..index(85.0)].iter().map(|point| point.successes).sum::<u64>()
            / 40
    };
    for seed in 0..3 {
        assert!((275..=285).contains(&late_successes_a_second(&contenders[0], seed)));
        assert_eq!(late_successes_a_second(&contenders[1], seed), 0);
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let (scenario, contenders) = built_in("flaky");
    assert_eq!(scenario.run(&contenders[0], 5), scenario.run(&contenders[0], 5));
    assert_ne!(scenario.run(&contenders[0], 5), scenario.run(&contenders[0], 6));
}

#[test]
fn a_senseless_scenario_is_refused_with_its_cause() {
    for (text, cause) in [
        ("jobs = 1\n[[host]]\nlatancy = 1", "line 3"),
        ("jobs = 1\n[[host]]\nfail = '120%'", "is not a share"),
        ("jobs = 0\n[[host]]", "jobs must be from 1"),
        ("jobs = 1\nhost = []", "at least one [[host]]"),
        ("jobs = 1\narrivals = 5\n[[host]]", "set clients"),
        ("jobs = 1\n[[host]]\noutages = [{ from = 2, to = 1 }]", "later than"),
    ] {
        let error = Scenario::from_toml(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
