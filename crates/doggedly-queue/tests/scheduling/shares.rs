//! How lanes share the slots.

use doggedly_core::{Failure, Kind};
use doggedly_queue::scheduler::{LaneId, Try};

use crate::rig::*;

fn lanes(tries: &[Try<u32>]) -> Vec<LaneId> {
    tries.iter().map(|attempt| attempt.job.lane).collect()
}

#[test]
fn lanes_take_turns_and_the_one_with_the_fewest_in_flight_goes_first() {
    let jobs = (0..3).flat_map(|lane| (0..9).map(move |number| job_in(lane, number)));
    let mut rig = Rig::new("", slots(64), jobs).acquainted();
    let first = rig.burst();
    assert_eq!(lanes(&first), [0, 1, 2].repeat(4));
    let (mut of_0, mut of_2) = (Vec::new(), Vec::new());
    for attempt in first {
        match attempt.job.lane {
            0 if of_0.is_empty() => of_0.push(attempt),
            2 => of_2.push(attempt),
            _ => {}
        }
    }
    of_0.into_iter().chain(of_2).for_each(|attempt| rig.succeed(attempt));
    assert_eq!(lanes(&rig.burst()), [2, 2, 2, 0, 2, 0, 2]);
}

#[test]
fn with_one_slot_lanes_go_round_in_order() {
    let jobs = (0..9).map(|number| job_in(2 - number % 3, number));
    assert_eq!(Rig::new("", slots(1), jobs).succeed_next(9), Vec::from_iter(0..9));
}

#[test]
fn a_try_that_was_never_made_frees_its_slot() {
    let mut rig = Rig::new("", slots(2), (0..9).map(job)).acquainted();
    let job = rig.burst().pop().map(|attempt| rig.scheduler.unsent(attempt)).unwrap();
    rig.scheduler.put_back(job, rig.now);
    assert_eq!(numbers(&rig.burst()), [1]);
}

/// A lane with plenty to do and 32 slots, beside another whose job is due in a minute.
fn in_company() -> Rig {
    let mut rig = Rig::new(LATE_RETRIES, slots(32), (0..999).map(job)).acquainted();
    rig.scheduler.open(1, at(60.0));
    rig
}

#[test]
fn in_company_a_lane_gets_a_sixteenth_and_one_more_for_each_answer_up_to_all_but_a_sixteenth() {
    for (answers, share) in [(0, 2), (5, 7), (99, 30)] {
        for failure in [None, Some(Failure::status(404))] {
            let mut rig = in_company();
            rig.work(answers, |_| failure);
            assert_eq!(rig.burst().len(), share);
        }
    }
}

#[test]
fn a_timeout_halves_what_a_lane_has_earned() {
    for kind in [Kind::ConnectTimeout, Kind::ReadTimeout] {
        let mut rig = in_company();
        rig.succeed_next(12);
        rig.fail_next(1, Failure::of(kind));
        assert_eq!(rig.burst().len(), 2 + 6);
    }
}

#[test]
fn a_lane_that_falls_silent_gets_no_more_than_its_sixteenth() {
    let share = |latency, silence| {
        let mut rig = in_company();
        rig.succeed_next(9);
        let (answered, _silent) = (rig.send(), rig.send());
        rig.pass(latency);
        rig.succeed(answered);
        rig.pass(silence);
        1 + rig.burst().len()
    };
    assert_eq!([share(0.01, 0.25), share(0.01, 0.26)], [12, 2]);
    assert_eq!([share(1.0, 4.0), share(1.0, 4.1)], [12, 2]);
}

#[test]
fn a_lane_that_had_nothing_in_flight_was_not_silent() {
    let mut rig = in_company();
    rig.succeed_next(10);
    rig.pass(5.0);
    assert_eq!(rig.burst().len(), 12);
}

#[test]
fn the_last_lane_gets_every_slot_as_soon_as_the_others_are_done() {
    let mut rig = Rig::new("", slots(32), (0..99).map(job).chain([job_in(1, 0)])).acquainted();
    let mut first = rig.burst();
    assert_eq!(lanes(&first), [0, 1, 0]);
    rig.succeed(first.remove(1));
    assert_eq!(rig.burst().len(), 30);
}
