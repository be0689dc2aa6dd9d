//! The runs that have ended in a refusal, and the limit that they point to.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::RATES;
use super::fit::{self, Bucket};
use super::run::Run;

/// How many runs a fit looks back over, the one just ended included.
const RUNS_FOR_A_BUCKET: usize = 4;
const RUNS_FOR_WINDOWS: usize = 3;

/// What one more refusal has shown.
#[derive(Clone, Copy, Debug)]
pub(super) struct Measurement {
    pub bucket: Bucket,
    /// The rate of fixed windows, if they explain the refusals better.
    pub window: Option<f64>,
    /// The upstream accepted again so soon that its limit is no slower than this.
    pub floor: f64,
    /// The seconds that the refusal asked for, or zero.
    pub pause: f64,
}

#[derive(Debug)]
pub(super) struct Survey {
    /// The run that met the limit first, and the rates that it may have met.
    wave: Run,
    wave_rate: RangeInclusive<f64>,
    runs: VecDeque<Run>,
}

impl Survey {
    pub fn new(wave: Run) -> Self {
        Self { wave, wave_rate: RATES, runs: VecDeque::new() }
    }

    /// Takes in a run that was refused at the rate `fastest`.
    pub fn measure(&mut self, run: Run, fastest: f64) -> Measurement {
        let (first, pause) = (self.runs.is_empty(), run.pause);
        let silence = run.start().at - self.runs.back().unwrap_or(&self.wave).end.at;
        let floor = silence.max(pause).max(1.0).recip();
        if self.runs.len() == RUNS_FOR_A_BUCKET {
            self.runs.pop_front();
        }
        self.runs.push_back(run);
        let runs: Vec<_> = [&self.wave].into_iter().chain(&self.runs).collect();
        let latest = |count: usize| &runs[runs.len().saturating_sub(count)..];
        let bucket = fit::bucket(&self.wave, &self.wave_rate, latest(RUNS_FOR_A_BUCKET), fastest);
        // Fixed windows let more through than any bucket that fits the same refusals. Two refusals
        // can fit some window by chance, so at first the difference must be clear.
        let to_beat = bucket.most_rate * if first { 1.1 } else { 1.0 };
        let window = fit::window(latest(RUNS_FOR_WINDOWS)).filter(|rate| *rate > to_beat);
        if first {
            self.wave_rate = bucket.least_rate..=bucket.most_rate;
        }
        Measurement { bucket, window, floor, pause }
    }

    pub fn into_last_run(mut self) -> Run {
        self.runs.pop_back().unwrap_or(self.wave)
    }
}
