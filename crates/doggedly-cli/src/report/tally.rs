//! The counts kept for a set of tries.

use std::collections::BTreeMap;

use doggedly_core::{FinalState, Record};
use hdrhistogram::Histogram;
use serde::Serialize;

/// The most names that one breakdown keeps, so that memory does not grow with the log.
const MAX_NAMES: usize = 10_000;

/// The entry for a name, allocated only when it is new.
pub fn entry<'m, T: Default>(map: &'m mut BTreeMap<String, T>, name: &str) -> &'m mut T {
    if map.contains_key(name) {
        return map.get_mut(name).expect("just found");
    }
    let name = if map.len() < MAX_NAMES { name } else { "(others)" };
    map.entry(name.to_owned()).or_default()
}

#[derive(Clone, Default, Serialize)]
pub struct Tally {
    pub requests: u64,
    pub done: u64,
    pub first_try: u64,
    pub recovered: u64,
    pub failed: u64,
    /// Failed tries by kind.
    pub kinds: BTreeMap<String, u64>,
    /// Failed jobs by their reason to stop.
    pub reasons: BTreeMap<String, u64>,
    pub statuses: BTreeMap<u16, u64>,
    pub result_count: u64,
    pub wait_ms: u64,
    #[serde(skip)]
    pub latency: Latency,
}

impl Tally {
    pub fn add(&mut self, record: &Record) {
        self.requests += 1;
        match record.final_state {
            FinalState::Done => {
                self.done += 1;
                self.first_try += u64::from(record.attempt <= 1);
                self.recovered += u64::from(record.attempt > 1);
            }
            FinalState::Retry => self.wait_ms = self.wait_ms.saturating_add(record.wait_ms),
            FinalState::Stopped(reason) => {
                self.failed += 1;
                *entry(&mut self.reasons, reason.as_str()) += 1;
            }
        }
        if let Some(kind) = &record.error_type {
            *entry(&mut self.kinds, kind.as_str()) += 1;
        }
        if let Some(status) = record.status {
            *self.statuses.entry(status).or_default() += 1;
        }
        self.result_count = self.result_count.saturating_add(record.result_count.unwrap_or(0));
        self.latency.add(record.elapsed_ms);
    }

    pub fn merge(&mut self, other: &Self) {
        self.requests += other.requests;
        self.done += other.done;
        self.first_try += other.first_try;
        self.recovered += other.recovered;
        self.failed += other.failed;
        for (ours, theirs) in [(&mut self.kinds, &other.kinds), (&mut self.reasons, &other.reasons)]
        {
            for (name, count) in theirs {
                *entry(ours, name) += count;
            }
        }
        for (status, count) in &other.statuses {
            *self.statuses.entry(*status).or_default() += count;
        }
        self.result_count = self.result_count.saturating_add(other.result_count);
        self.wait_ms = self.wait_ms.saturating_add(other.wait_ms);
        self.latency.0 += &other.latency.0;
    }

    /// A count as a share of the jobs that ended, done or failed.
    pub fn per_finished_job(&self, count: u64) -> Option<f64> {
        let finished = self.done + self.failed;
        (finished > 0).then(|| count as f64 / finished as f64)
    }
}

/// The durations of tries, to three significant digits.
#[derive(Clone)]
pub struct Latency(Histogram<u64>);

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are within the histogram's range"))
    }
}

impl Latency {
    /// A year, beyond which a duration is nonsense and would only cost memory.
    const LONGEST_MS: u64 = 365 * 86_400_000;

    fn add(&mut self, milliseconds: u64) {
        self.0 += milliseconds.min(Self::LONGEST_MS);
    }

    /// Milliseconds within which this percentage of tries ended.
    pub fn percentile(&self, percent: f64) -> u64 {
        self.0.lowest_equivalent(self.0.value_at_percentile(percent))
    }
}
