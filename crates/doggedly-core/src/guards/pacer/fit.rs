//! The limits that would explain where runs were refused.

use std::ops::RangeInclusive;

use super::run::Run;

/// The lengths, in seconds, that fixed windows are usually given.
const WINDOWS: [f64; 12] =
    [1.0, 2.0, 3.0, 5.0, 10.0, 15.0, 30.0, 60.0, 300.0, 600.0, 900.0, 3600.0];
const PHASES: u32 = 400;

/// A token bucket. Counting whole requests leaves its rate a little uncertain.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket {
    pub least_rate: f64,
    pub most_rate: f64,
    pub burst: f64,
}

impl Bucket {
    /// Rates further apart than this say little.
    pub const VAGUE: f64 = 1.2;

    pub fn spread(&self) -> f64 {
        self.most_rate / self.least_rate
    }

    /// Whether it has too little burst to soak up a rate that is slightly too high.
    pub fn is_shallow(&self) -> bool {
        self.burst < 3.0
    }

    /// The rate to go on at. With nothing else to go by it errs low; a later refusal is likelier
    /// to be a near miss of the known rate than a collapse.
    pub fn best_guess(&self, first: bool) -> f64 {
        let least =
            if first { self.least_rate } else { self.least_rate.max(self.most_rate / Self::VAGUE) };
        let spread = (self.most_rate / least).min(Self::VAGUE);
        // A burst soaks up a small overestimate for a long time, and then shows its size exactly.
        let boldness = if self.is_shallow() { 0.0 } else { 0.5 };
        least * spread.powf(boldness) * (1.0 - 0.02 / self.burst)
    }
}

/// The bucket that accepted all of the last run and was then empty, as it was after `wave`.
///
/// `wave` began with a full bucket, so it fixes the burst once the rate is known. The limit may
/// have changed since, which is why the rate at that time is kept within `wave_rate`. `runs`
/// follow each other; the first gives only its end.
pub(super) fn bucket(
    wave: &Run,
    wave_rate: &RangeInclusive<f64>,
    runs: &[&Run],
    fastest: f64,
) -> Bucket {
    let [.., before, last] = runs else { unreachable!("a rate is measured between two refusals") };
    // By how much the last run overdrew the bucket, and how many tokens were left at its end.
    let replay = |rate: f64| {
        let level = wave.backlog(rate.clamp(*wave_rate.start(), *wave_rate.end()), 0.0);
        let burst = (level - 0.01).ceil().max(1.0);
        let mut missing = level;
        let mut peak = missing;
        for pair in runs.windows(2) {
            let (from, run) = (pair[0].end, pair[1]);
            // Whatever this rate makes of an earlier run, that run did end with the bucket empty.
            let carried = missing.clamp(burst - 1.0, burst) + run.end.accepted - from.accepted;
            let backlog = |ago: f64| {
                run.backlog(rate, ago).max(carried - rate * (run.end.at - ago - from.at))
            };
            (peak, missing) = (backlog(run.last_gap), backlog(0.0));
        }
        (peak - burst, burst - missing, burst)
    };
    let slowest = ((last.end.accepted - before.end.accepted - 1.0).max(0.25)
        / (last.end.at - before.end.at).max(1e-6))
    .min(fastest);
    let mut rates = std::iter::successors(Some(slowest), |rate| Some(rate * 1.004))
        .take_while(|rate| *rate < fastest);
    let least_rate = rates.find(|rate| replay(*rate).0 <= 1e-6).unwrap_or(fastest);
    let most_rate = rates
        .filter(|rate| matches!(replay(*rate), (..=1e-6, ..1.0, _)))
        .last()
        .unwrap_or(least_rate);
    Bucket { least_rate, most_rate, burst: replay(least_rate).2 }
}

/// The lowest rate of the shortest fixed windows that were full just when each run was refused.
pub(super) fn window(runs: &[&Run]) -> Option<f64> {
    let accepted_before = |at: f64| {
        let run = runs.iter().find(|run| at <= run.end.at).or(runs.last());
        run.map_or(0.0, |run| run.accepted_before(at))
    };
    let quota_at = |length: f64, offset: f64| {
        let (mut fewest, mut most) = (f64::INFINITY, 0.0f64);
        for run in runs {
            let into = (run.end.at - offset).rem_euclid(length);
            // `Retry-After` is the rest of the window, rounded one way or the other.
            if run.pause > 0.0 && (length - into - run.pause).abs() > 1.0 {
                return None;
            }
            let opened = accepted_before(run.end.at - into);
            let (count, previous) =
                (run.end.accepted - opened, opened - accepted_before(run.end.at - into - length));
            (fewest, most) = (fewest.min(count), most.max(count).max(previous));
        }
        (fewest >= 1.0 && most - fewest <= 0.5 + most / 100.0).then_some(fewest)
    };
    WINDOWS.into_iter().find_map(|length| {
        let quotas = (0..PHASES)
            .filter_map(|phase| quota_at(length, length * f64::from(phase) / f64::from(PHASES)));
        Some(quotas.min_by(f64::total_cmp)? / length)
    })
}
