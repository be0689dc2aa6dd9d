//! Telling an upstream in trouble from a run of bad jobs.

use std::time::Duration;

use doggedly_core::{Failure, Kind, Sent, Tick};

use crate::scheduler::{Halt, HaltCause, Limits};

/// This many jobs failing for good in a row put a lane under suspicion.
const STREAK: u32 = 20;
/// This many jobs from elsewhere must then fail too.
const WITNESSES: u32 = 5;
/// This many successes in a row end any doubt.
const ALL_CLEAR: u32 = 20;
/// Fewer failures than this are no failure rate.
const FEWEST_FAILURES: u32 = 5;
/// How long to keep up hope where nothing suggests that waiting will help.
const SHORT_PATIENCE: Duration = Duration::from_secs(15);

/// A failure speaks for the upstream's state for this long.
const STILL_FAILING: Duration = Duration::from_secs(5);

/// A stretch of time over which too many tries have failed.
#[derive(Clone, Copy, Debug)]
struct Spell {
    since: Tick,
    latest: Tick,
    tries: u32,
    failures: u32,
}

#[derive(Debug, Default)]
pub(in crate::scheduler) struct Health {
    pub successes: u64,
    successes_in_a_row: u32,
    /// The first failure since the last success.
    failing_since: Option<Tick>,
    reached: bool,
    last_failure: Option<(Kind, Option<u16>)>,
    /// The last failure says by itself that the whole upstream is down.
    looks_down: bool,
    spell: Option<Spell>,
    streak: u32,
    failed_witnesses: u32,
    /// Each false alarm in one run of bad jobs quadruples what it takes to raise the next, so that a
    /// long run uses up few probes.
    false_alarms: u32,
    /// Failures still to be kept from the breaker after a false alarm.
    excuses: u32,
    /// Failures are taken to be the jobs' own until something succeeds.
    resigned: bool,
}

impl Health {
    pub fn succeeded(&mut self, limits: &Limits) {
        self.successes += 1;
        self.failing_since = None;
        // A limit that lets anything through is only a limit.
        if matches!(self.last_failure, Some((Kind::Throttled, _))) && self.successes_in_a_row == 0 {
            self.spell = None;
        }
        self.successes_in_a_row = self.successes_in_a_row.saturating_add(1);
        (self.reached, self.resigned, self.streak, self.failed_witnesses) = (true, false, 0, 0);
        if self.successes_in_a_row >= ALL_CLEAR {
            (self.false_alarms, self.excuses, self.spell) = (0, 0, None);
        }
        self.was_not_at_fault(limits);
    }

    /// Counts a try that is not held against the upstream toward the failure rate.
    pub fn was_not_at_fault(&mut self, limits: &Limits) {
        let spell = self.spell.map(|spell| Spell { tries: spell.tries.saturating_add(1), ..spell });
        self.spell = spell.filter(|spell| spell.share() > limits.halt_rate);
    }

    /// A probe did well straight after the jobs before it did badly.
    pub fn false_alarm(&mut self) {
        self.excuses = self.streak_limit();
        self.false_alarms = self.false_alarms.saturating_add(1);
        (self.streak, self.failed_witnesses) = (0, 0);
    }

    pub fn redirected(&mut self, limits: &Limits) {
        self.reached = true;
        self.was_not_at_fault(limits);
    }

    /// Whether a try that began then followed a failure, with no success since.
    pub fn has_only_failed_since(&self, started: Tick) -> bool {
        self.failing_since.is_some_and(|since| since <= started)
    }

    pub fn failed(&mut self, failure: &Failure, kind: Kind, now: Tick) {
        self.failing_since.get_or_insert(now);
        self.successes_in_a_row = 0;
        self.reached |= failure.sent != Sent::No;
        self.last_failure = Some((kind, failure.http_status()));
        self.looks_down =
            failure.sent == Sent::No || matches!(failure.http_status(), Some(502..=504 | 529));
    }

    /// Counts a failed try toward the failure rate.
    pub fn was_sick(&mut self, now: Tick) {
        let spell =
            self.spell.get_or_insert(Spell { since: now, latest: now, tries: 0, failures: 0 });
        spell.latest = now;
        (spell.tries, spell.failures) =
            (spell.tries.saturating_add(1), spell.failures.saturating_add(1));
    }

    /// Whether to keep a failure from the breaker. After a false alarm it is probably the job's
    /// own, unless the upstream was `out_of_reach`.
    pub fn excuse(&mut self, out_of_reach: bool) -> bool {
        let excused = self.resigned || (self.excuses > 0 && !out_of_reach);
        self.excuses = self.excuses.saturating_sub(1);
        excused
    }

    pub fn job_failed_for_good(&mut self) {
        self.streak = self.streak.saturating_add(1);
    }

    pub fn witness_failed(&mut self) {
        self.failed_witnesses += 1;
    }

    /// Whether only jobs from elsewhere in the input should be tried for now.
    pub fn is_suspect(&self) -> bool {
        !self.resigned && self.streak >= self.streak_limit()
    }

    /// Whether the latest tries give no cause to keep probes at hand.
    pub fn is_clear(&self) -> bool {
        self.spell.is_none() && self.streak == 0 && self.false_alarms == 0
    }

    pub fn resign(&mut self) {
        (self.resigned, self.spell, self.failed_witnesses) = (true, None, 0);
    }

    /// Whether retries are let go unpaid: they strain nobody, and are only being used up.
    pub fn is_written_off(&self) -> bool {
        self.resigned && !self.reached
    }

    pub fn is_unreachable(&self) -> bool {
        !self.reached && self.spell.is_some()
    }

    /// Whether failures that may well be the jobs' own have gone on long enough to say so.
    pub fn blames_jobs(&self, now: Tick) -> bool {
        !self.looks_down && self.spell.is_some_and(|spell| now - spell.since >= SHORT_PATIENCE)
    }

    /// When the failure rate, if it keeps up, halts the lane.
    pub fn patience_ends(&self, limits: &Limits, nothing_else_left: bool) -> Tick {
        let hopeless = !self.reached && nothing_else_left;
        let patience =
            if hopeless { limits.halt_after.min(SHORT_PATIENCE) } else { limits.halt_after };
        let counts = |spell: &Spell| {
            !self.resigned
                && spell.failures >= FEWEST_FAILURES
                && spell.share() > limits.halt_rate
                // Failures followed by a long wait say nothing of how things stand now.
                && spell.since + patience <= spell.latest + STILL_FAILING
        };
        self.spell.filter(counts).map_or(Tick::NEVER, |spell| spell.since + patience)
    }

    pub fn failing_jobs(&self) -> Option<Halt> {
        (self.failed_witnesses >= WITNESSES)
            .then(|| self.halt(HaltCause::FailingJobs { in_a_row: self.streak }))
    }

    pub fn failing_tries(&self, now: Tick) -> Option<Halt> {
        let spell = self.spell?;
        let lasted = now - spell.since;
        Some(self.halt(if self.reached {
            HaltCause::FailingTries { share: spell.share(), lasted }
        } else {
            HaltCause::NeverReached { lasted }
        }))
    }

    pub fn halt(&self, cause: HaltCause) -> Halt {
        // Without a failure in this run, the cause can only be a remembered pause.
        let (kind, status) = self.last_failure.unwrap_or((Kind::Throttled, None));
        Halt { cause, kind, status }
    }

    fn streak_limit(&self) -> u32 {
        STREAK << (2 * self.false_alarms.min(10))
    }
}

impl Spell {
    fn share(&self) -> f64 {
        f64::from(self.failures) / f64::from(self.tries)
    }
}
