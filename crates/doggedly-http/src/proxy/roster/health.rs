//! One exit's health: whether it may be used, and how sure it is that its failures are its own.

use std::time::Duration;

use doggedly_core::Tick;

use super::{Stake, Trouble};

/// How long an exit that has just passed its test takes on load only as fast as it succeeds.
const RAMP: Duration = Duration::from_secs(1);
/// After this, an exit in doubt may be tried with a request that cannot be sent twice.
const REST: Duration = Duration::from_secs(5);

const FIRST_BENCH: Duration = Duration::from_millis(500);
const LONGEST_BENCH: Duration = Duration::from_secs(30);
/// Providers lock accounts that keep presenting a wrong password.
const REFUSED_BENCH: Duration = Duration::from_secs(60);

// Suspicion is minus the logarithm of the chance that a sound exit would have failed this often in
// a row, given how often sound exits fail.
/// One chance in a thousand: being wrong costs a handshake.
const SUSPECT: f32 = 7.0;
/// Two in a billion: being wrong costs money.
const GUILTY: f32 = 20.0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// To be tested at this time.
    Benched(Tick),
    Testing,
    /// In use since this time.
    InUse(Tick),
}

/// How well an exit suits a request. The least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fit {
    tier: Tier,
    /// It has all the load that it has earned so far.
    pub ramping: bool,
    load: u32,
}

impl Fit {
    pub const PERFECT: Self = Self { tier: Tier::Sound, ramping: false, load: 0 };

    pub fn last_resort(self) -> bool {
        self.tier == Tier::Benched
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Sound,
    Unproven,
    Doubted,
    Benched,
}

pub(super) struct Health {
    standing: Standing,
    /// Though benched it may be used when nothing else is left: the target may be the one at fault.
    last_resort: bool,
    /// Changes with every benching, so that the requests then in flight count as one failure.
    pub term: u32,
    pub in_flight: u32,
    /// Successes since it was last put to use.
    successes: u32,
    /// Failures since its last success that may have been the target's.
    doubts: u32,
    last_failure: Tick,
    suspicion: f32,
    /// The whole pool's successes when this exit last succeeded or was held to account.
    witnessed: u64,
    benchings: u32,
    pub failed_tests: u32,
    /// What is wrong with it, until it works again.
    pub trouble: Option<Trouble>,
    /// When it stopped working, if it ever worked.
    pub broke: Option<Tick>,
    pub ever_worked: bool,
    /// It counts as refused only because other exits refused its login.
    presumed: bool,
}

/// What the rest of the pool has shown.
#[derive(Clone, Copy)]
pub(super) struct Witness {
    pub successes: u64,
    /// A moving mean of the failures that came before each success. An exit that succeeds in the
    /// end was sound, so those were the target's.
    failures_per_success: f32,
}

impl Witness {
    pub fn new() -> Self {
        Self { successes: 0, failures_per_success: 0.5 }
    }

    /// The suspicion that one more failure earns.
    fn surprise(self) -> f32 {
        let rate = self.failures_per_success / (1.0 + self.failures_per_success);
        -rate.max(0.05).ln()
    }
}

impl Health {
    pub fn untested(now: Tick, witness: Witness) -> Self {
        Self {
            standing: Standing::Benched(now),
            last_resort: false,
            term: 0,
            in_flight: 0,
            successes: 0,
            doubts: 0,
            last_failure: now,
            suspicion: 0.0,
            witnessed: witness.successes,
            benchings: 0,
            failed_tests: 0,
            trouble: None,
            broke: None,
            ever_worked: false,
            presumed: false,
        }
    }

    pub fn in_use(&self) -> bool {
        matches!(self.standing, Standing::InUse(_))
    }

    pub fn usable(&self) -> bool {
        self.in_use() || self.last_resort
    }

    pub fn testing(&self) -> bool {
        self.standing == Standing::Testing
    }

    pub fn due(&self, now: Tick) -> bool {
        matches!(self.standing, Standing::Benched(until) if until <= now)
    }

    pub fn refused(&self) -> bool {
        self.trouble == Some(Trouble::Login)
    }

    pub fn presumed_refused(&self) -> bool {
        self.presumed
    }

    pub fn guilty(&self) -> bool {
        self.suspicion >= GUILTY && !self.refused()
    }

    pub fn others_worked(&self, witness: Witness) -> bool {
        witness.successes > self.witnessed
    }

    /// `tunnelled` says that the request will not leave before the proxy has reached the target.
    pub fn fit(&self, now: Tick, stake: Stake, tunnelled: bool) -> Option<Fit> {
        let load = self.in_flight;
        let Standing::InUse(since) = self.standing else {
            let tier = Tier::Benched;
            // A proxy's own 502 or silence cannot be told from the target's, and would leave a careful
            // request's outcome unknown.
            let affordable =
                !stake.careful || (tunnelled && self.trouble == Some(Trouble::NoRoute));
            return (self.last_resort && affordable).then_some(Fit { tier, ramping: false, load });
        };
        // An exit earns trust by carrying one request that can afford to fail.
        let rested = self.doubts == 0 || now >= self.last_failure + REST;
        let on_trial = load == 0 && !stake.retry && (rested || !stake.careful);
        let tier = match (self.doubts, self.successes) {
            _ if on_trial => Tier::Sound,
            (0, 0) => Tier::Unproven,
            (0, _) => Tier::Sound,
            _ => Tier::Doubted,
        };
        let ramping = load > self.successes && now < since + RAMP;
        Some(Fit { tier, ramping, load })
    }

    pub fn succeeded(&mut self, now: Tick, witness: &mut Witness) {
        witness.successes += 1;
        witness.failures_per_success += (self.doubts as f32 - witness.failures_per_success) / 16.0;
        *self = Self {
            standing: if self.in_use() { self.standing } else { Standing::InUse(now) },
            term: self.term,
            in_flight: self.in_flight,
            successes: self.successes.saturating_add(1),
            ever_worked: true,
            ..Self::untested(now, *witness)
        };
    }

    /// A request through it failed.
    pub fn failed(&mut self, now: Tick, trouble: Trouble, witness: Witness) {
        let alone = self.others_worked(witness);
        self.charge(now, trouble, witness);
        match trouble {
            Trouble::Login | Trouble::Unreachable => self.bench(now, false),
            _ if !self.in_use() => {}
            // Finding out by handshake is quicker than letting another request hang.
            Trouble::Silent => self.bench(now, true),
            // When nothing works anywhere, only a handshake can tell whose fault it is.
            _ if self.suspicion >= SUSPECT || (self.doubts >= 3 && !alone) => self.bench(now, true),
            _ => {}
        }
    }

    pub fn begin_test(&mut self) {
        self.standing = Standing::Testing;
        self.presumed = false;
    }

    pub fn presume_refused(&mut self, now: Tick) {
        self.trouble = Some(Trouble::Login);
        self.presumed = true;
        self.bench(now, false);
    }

    pub fn passed_test(&mut self, now: Tick) {
        self.standing = Standing::InUse(now);
        self.last_resort = false;
        self.successes = 0;
        self.failed_tests = 0;
        self.trouble = None;
    }

    pub fn failed_test(&mut self, now: Tick, trouble: Trouble, witness: Witness) {
        self.failed_tests += 1;
        self.charge(now, trouble, witness);
        self.bench(now, trouble == Trouble::NoRoute);
    }

    /// Takes it out of use until it passes a test, without holding anything against it.
    pub fn recall(&mut self, now: Tick) {
        self.standing = Standing::Benched(now);
        self.last_resort = false;
        self.trouble = None;
        self.presumed = false;
        self.term += 1;
    }

    fn charge(&mut self, now: Tick, trouble: Trouble, witness: Witness) {
        let certain = matches!(trouble, Trouble::Login | Trouble::Unreachable);
        // Failing proves nothing against an exit unless another one works meanwhile.
        if self.others_worked(witness) && trouble != Trouble::Login {
            self.suspicion += if certain { SUSPECT } else { witness.surprise() };
            self.witnessed = witness.successes;
        }
        self.doubts = self.doubts.saturating_add(u32::from(!certain));
        self.last_failure = now;
        self.trouble = Some(trouble);
        if self.ever_worked {
            self.broke.get_or_insert(now);
        }
    }

    fn bench(&mut self, now: Tick, last_resort: bool) {
        let time = match self.trouble {
            Some(Trouble::Login) => REFUSED_BENCH * (1 << self.benchings.min(4)),
            _ => LONGEST_BENCH.min(FIRST_BENCH * (1 << self.benchings.min(8))),
        };
        self.standing = Standing::Benched(now + time);
        self.last_resort = last_resort;
        self.benchings += 1;
        self.term += 1;
    }
}
