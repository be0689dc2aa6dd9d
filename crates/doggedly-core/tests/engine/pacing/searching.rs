//! From the first refusal to the second.

use doggedly_core::{Policy, Upstream};

use super::client::*;
use super::sent_at;
use crate::{Script, at, come_back};

fn refused_after(accepted: usize) -> Client {
    let mut client = Client::new();
    client.get(accepted, Ok(())).get(1, Err(1.0));
    client
}

/// One whose search has just reached this rate.
fn searching_at(rate: f64) -> (Client, f64) {
    let mut client = refused_after(1);
    let reached = (0..9999).map(|_| client.pace()).find(|pace| *pace >= rate).unwrap();
    (client, reached)
}

#[test]
fn a_search_starts_well_under_what_got_through_and_at_four_a_second_or_more() {
    for (accepted, latency, pause, first) in [
        (3, 0.001, 1.0, 4.0),
        (100, 0.01, 3.0, 0.7 * 100.0 / 4.0),
        (100, 0.01, 0.1, 0.7 * 100.0 / 2.0),
        (200_000, 0.0, 1.0, 100_000.0),
    ] {
        let mut client = Client { latency, ..Client::new() };
        client.get(accepted, Ok(())).get(1, Err(pause));
        assert_near(client.pace(), first, 0.001);
    }
}

#[test]
fn a_rate_from_an_earlier_run_that_is_refused_leads_to_a_search() {
    let mut client = Client::told(100.0);
    client.idle(50.0);
    client.get(100, Ok(())).get(1, Err(1.0));
    assert_near(client.pace(), 0.7 * 100.0 / 2.0, 0.01);
    assert!(client.guards.is_searching());
}

#[test]
fn a_slow_search_takes_smaller_steps_where_there_is_little_burst() {
    for (burst, growth) in [(1, 1.09), (4, 1.16), (9, 1.25)] {
        let mut client = refused_after(burst);
        let paces = [(); 4].map(|()| client.pace());
        assert_near(paces[3] / paces[2], growth, 0.001);
    }
}

#[test]
fn from_twenty_a_second_a_search_doubles_five_times_a_second() {
    let (mut client, from) = searching_at(22.0);
    let since = client.seconds();
    assert!(client.pace() > 1.12 * from);
    let to = (0..999).map(|_| client.pace()).find(|pace| *pace >= 16.0 * from);
    assert!(to.is_some());
    assert_near(client.seconds() - since, 0.75, 0.1);
}

#[test]
fn time_with_nothing_to_send_hardly_speeds_a_search_up() {
    let (mut client, _) = searching_at(400.0);
    client.idle(60.0);
    let (before, after) = (client.pace(), client.pace());
    assert_near(after / before, 1.11, 0.01);
}

#[test]
fn after_a_calm_time_a_search_starts_low_and_takes_full_steps() {
    let upstream = Upstream::new("api");
    (0..300).for_each(|_| _ = sent_at(&upstream, at(0.0)));
    Script::through(&Policy::default(), &upstream, at(0.0)).run([come_back(429, 1.0)]);
    let times = [(); 4].map(|()| sent_at(&upstream, at(0.0)));
    let gap = |index: usize| (times[index + 1] - times[index]).as_secs_f64();
    assert_near(gap(1) / gap(2), 1.25, 0.001);
    assert!(gap(0) >= 0.2);
}

#[test]
fn a_refusal_that_names_no_time_brings_a_rest_for_tokens_and_answers_to_come_in() {
    for (latency, rest) in [(0.01, 0.5), (0.6, 0.9), (5.0, 1.5)] {
        assert_near(Client { latency, ..Client::new() }.get(1, STRAY).wait(), rest, 0.001);
    }
    for (rate, rest) in [(10.0, 0.4), (5.0, 0.5)] {
        assert_near(Client::told(rate).get(1, STRAY).wait(), rest, 0.001);
    }
}

#[test]
fn while_everything_is_refused_tries_grow_apart_up_to_ten_seconds() {
    let mut client = Client::new();
    let gaps = [(); 14].map(|()| client.get(1, STRAY).wait());
    for pair in gaps[2..10].windows(2) {
        assert_near(pair[1] / pair[0], 1.5, 0.001);
    }
    assert_near(gaps[13], 10.0, 0.001);
    client.get(1, Ok(()));
    assert_near(client.pace(), 4.0, 0.001);
}

#[test]
fn a_late_answer_from_before_a_slowdown_does_not_end_a_dry_spell() {
    let mut client = Client::told(5.0);
    client.get(3, STRAY);
    let (refused, late) = (client.leave(), client.leave());
    client.hear(refused, STRAY);
    let next = client.leave();
    client.hear(late, Ok(()));
    client.hear(next, STRAY);
    assert!(client.wait() > 0.6);
}

#[test]
fn a_refusal_is_expected_while_resting_searching_probing_or_shut_out() {
    let mut client = Client::told(5.0);
    assert!(!client.get(1, Ok(())).guards.is_searching());
    assert!(client.get(1, STRAY).guards.is_searching());

    let mut client = Client::told(5.0);
    client.get(1, STRAY).leave();
    assert!(client.guards.is_searching());
}

#[test]
fn no_rate_is_adopted_during_a_rest_or_if_it_is_no_number() {
    let mut resting = refused_after(1);
    resting.guards.adopt_rate(9.0, resting.now);
    assert_eq!([resting, Client::told(f64::NAN)].map(|c| c.guards.learned_rate()), [None; 2]);
    assert_near(Client::told(0.0).pace(), 1.0 / 3600.0, 0.001);
}

#[test]
fn a_refusal_just_as_pacing_ends_says_nothing_of_the_burst() {
    let mut client = Client { latency: 0.0, ..Client::told(200_000.0) };
    client.get(300, Ok(())).idle(10.0);
    client.get(1, Ok(())).idle(1.0);
    client.get(1, Err(1.0));
    let paces = [(); 4].map(|()| client.pace());
    assert_near(paces[3] / paces[2], 1.25, 0.001);
}
