//! How close the learned rate comes to the limit.

use std::ops::RangeInclusive;

use super::client::*;

/// The rate learned from the search, and from each of the next slowdowns.
fn rates<const N: usize>(mut host: impl Host) -> [f64; N] {
    let mut client = Client::having_measured(&mut host);
    [(); N].map(|()| {
        let rate = client.learned(&mut host);
        client.until_slowed(&mut host);
        rate
    })
}

#[track_caller]
fn assert_all_within(rates: &[f64], limit: f64, shares: RangeInclusive<f64>) {
    assert!(rates.iter().all(|rate| shares.contains(&(rate / limit))), "{rates:?} for {limit}");
}

#[test]
fn two_refusals_measure_a_deep_bucket_and_more_keep_the_rate_just_under_it() {
    for (rate, burst) in [(20.0, 20.0), (50.0, 10.0), (100.0, 50.0), (100.0, 300.0), (300.0, 40.0)]
    {
        let rates: [_; 6] = rates(bucket(rate, burst, 1.0));
        assert_all_within(&rates[..1], rate, 0.98..=1.01);
        assert_all_within(&rates[1..], rate, 0.985..=0.995);
    }
}

#[test]
fn refusals_that_name_no_time_measure_as_well() {
    for (rate, burst) in [(50.0, 10.0), (100.0, 50.0), (100.0, 300.0), (500.0, 50.0)] {
        assert_all_within(&rates::<5>(bucket(rate, burst, 0.0)), rate, 0.975..=1.0);
    }
}

#[test]
fn a_shallow_bucket_is_never_overestimated_and_its_rate_does_not_wear_down() {
    for (rate, burst) in [(2.0, 1.0), (5.0, 1.0), (5.0, 2.0), (20.0, 1.0), (20.0, 2.0)] {
        for pause in [0.0, 1.0] {
            let rates: [_; 7] = rates(bucket(rate, burst, pause));
            assert_all_within(&rates[1..], rate, 0.92..=0.985);
        }
    }
}

#[test]
fn a_guess_that_was_too_bold_is_put_right_by_the_refusal_that_it_brings() {
    for (rate, burst) in [(5.0, 3.0), (10.0, 10.0)] {
        let [bold, corrected] = rates(bucket(rate, burst, 1.0));
        assert_all_within(&[bold], rate, 1.01..=1.06);
        assert_all_within(&[corrected], rate, 0.98..=0.99);
    }
}

#[test]
fn fixed_windows_are_measured_and_their_rate_does_not_wear_down() {
    for (quota, length, offset) in [(30, 1.0, 0.3), (30, 1.0, 0.8), (100, 2.0, 1.6), (50, 5.0, 4.0)]
    {
        let rates: [_; 5] = rates(windows(quota, length, offset, true));
        assert_all_within(&rates, f64::from(quota) / length, 0.96..=1.0);
    }
}

#[test]
fn a_long_window_is_known_by_the_third_refusal() {
    for (quota, length) in [(50, 5.0), (300, 10.0), (100, 60.0)] {
        for phase in [0.3, 0.8] {
            let [_, second] = rates(windows(quota, length, phase * length, true));
            assert_all_within(&[second], f64::from(quota) / length, 0.95..=0.995);
        }
    }
}

#[test]
fn a_limit_that_has_changed_is_measured_afresh() {
    for (factor, burst) in [(0.5, 10.0), (0.5, 50.0), (0.2, 50.0), (2.0, 10.0), (2.0, 50.0)] {
        let rate_at = move |now| if now < 6.0 { 50.0 } else { 50.0 * factor };
        let rates: [_; 6] = rates(changing_bucket(rate_at, burst, 1.0));
        assert_all_within(&rates[2..3], 50.0 * factor, 0.98..=1.03);
        assert_all_within(&rates[3..], 50.0 * factor, 0.98..=1.0);
    }
}

#[test]
fn a_probe_that_ends_far_below_the_cruise_starts_a_new_search() {
    let searches_again = |factor: f64| {
        // These refusals name no time, so the probe follows at once.
        let changed = std::cell::Cell::new(1.0);
        let mut host = changing_bucket(|_| 100.0 * changed.get(), 50.0, 0.0);
        let mut client = Client::having_measured(&mut host);
        let before = client.learned(&mut host);
        changed.set(factor);
        client.until_slowed(&mut host);
        client.learned(&mut |_| Ok(())) == before
    };
    assert_eq!([1.0, 0.9, 0.5].map(searches_again), [false, false, true]);
}

#[test]
fn the_rate_stays_near_one_for_each_pause_that_was_enough() {
    let mut client = Client::new();
    client.get(1, Ok(())).get(1, Err(2.0)).get(1, Ok(()));
    let rates = [(); 4].map(|()| client.get(1, Err(2.0)).learned(&mut |_| Ok(())));
    assert_all_within(&rates, 1.0 / 2.0, 0.88..=1.0);
    assert!(rates[3] < 0.95 * rates[1], "yet it does come down: {rates:?}");
}

#[test]
fn a_bucket_that_another_client_has_just_emptied_is_measured_too() {
    let mut host = bucket(20.0, 1.0, 1.0);
    _ = host(0.0);
    assert_all_within(&rates::<2>(host), 20.0, 0.85..=0.99);
}

#[test]
fn windows_are_recognised_without_a_retry_after() {
    for (quota, length, tries) in [(30, 1.0, 1500), (90, 3.0, 700), (100, 5.0, 700)] {
        let (mut client, mut host) = (Client::new(), windows(quota, length, 0.3 * length, false));
        (0..tries).for_each(|_| _ = client.ask(&mut host));
        assert_all_within(&[client.learned(&mut host)], f64::from(quota) / length, 0.97..=1.0);
    }
}

#[test]
fn the_burst_is_measured_from_where_sending_picked_up() {
    let (mut client, mut host) = (Client::new(), bucket(50.0, 40.0, 1.0));
    for _ in 0..20 {
        _ = client.ask(&mut host);
        client.idle(0.3);
    }
    (0..2).for_each(|_| _ = client.until_slowed(&mut host));
    assert_near(client.learned(&mut host), 50.0, 0.03);
}
