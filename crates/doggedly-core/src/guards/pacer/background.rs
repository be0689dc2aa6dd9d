//! Telling refusals from the failures that come at any speed.

use super::history::Entry;
use crate::Cause;

/// The share of requests that may always fail by chance.
const USUAL_SHARE: f64 = 0.01;
/// Strays are remembered over this many requests.
const STRAYS_MEMORY: f64 = 670.0;
/// Each raises the usual share by one in this many, up to the share below.
const REQUESTS_PER_STRAY: f64 = 240.0;
const MOST_STRAY_SHARE: f64 = 0.047;
/// The same for failures at a pace that should have been safe, which may raise it further.
const UNPROVOKED_MEMORY: f64 = 300.0;
const REQUESTS_PER_UNPROVOKED: f64 = 70.0;
/// At first there is no telling what is usual, so this share is allowed of a failure that has never
/// been a refusal.
const EARLY_SHARE: f64 = 0.28;
/// That fades out over this many requests.
const EARLY_REQUESTS: f64 = 300.0;
/// The test asks whether the odds of failing have grown by this factor from the usual share.
const ODDS: f64 = 6.2;
/// The same from a raised share.
const RAISED_ODDS: f64 = 2.7;
/// The log of the odds against chance that it takes to slow down for a failure out of the blue.
const EVIDENCE: f64 = 2.2;
/// It takes one more for each e-fold of this many requests sent, which can pay for waiting.
const EVIDENCE_REQUESTS: f64 = 10.0;
/// The evidence that it takes in a trial, and after one that has been passed.
const TRIAL_EVIDENCE: f64 = 6.5;
const EVIDENCE_AFTER_TRIAL: f64 = 14.0;
/// How long a trial lasts.
const TRIAL_REQUESTS: f64 = 75.0;
/// A few times the share that is on trial may fail in it, up to this.
const TRIAL_SHARE: f64 = 0.12;
/// A trial has failed if, after this many requests, less than this share of the earlier rate gets through.
const FUTILE_AFTER: f64 = 60.0;
const FUTILE_GOODPUT: f64 = 0.8;
/// So it has if more fail than this many times its share, by so many standard deviations.
const REFUTING_SHARES: f64 = 2.0;
const REFUTING_DEVIATIONS: f64 = 2.0;
/// Chance is taken to let no more requests pass in a row than this many over its share.
const LONGEST_LUCK: f64 = 4.0;
/// The share that fails is followed over about this many requests, and given this much leeway.
const MEMORY: f64 = 110.0;
const LEEWAY: f64 = 1.5;
/// A raised share has to show itself again once both of these have passed.
const TRUSTED_SECONDS: f64 = 60.0;
const TRUSTED_REQUESTS: f64 = 2500.0;
/// The most that is put down to chance, of 429s and of other failures.
const MOST_THROTTLED_SHARE: f64 = 0.6;
const MOST_OTHER_SHARE: f64 = 0.35;
/// The log of the odds against chance at which a streak of refused probes proves a limit.
const STREAK_EVIDENCE: f64 = 4.0;
/// Until about this many requests have been sent, half are taken to fail by chance.
const STREAK_PRIOR_REQUESTS: f64 = 10.0;
/// A limit that has been learned refuses less than one request in this many.
const LEAST_GAP: f64 = 20.0;
/// This many slowdowns in vain call for a trial.
const PATIENCE: f64 = 7.0;
/// It takes more for a larger share of failures that the trial would pass over.
const PATIENCE_PER_SHARE: f64 = 8.0;
/// An estimate that has fallen by this factor calls for one too.
const WORN_DOWN_BY: f64 = 3.0;
/// Each proof of a limit multiplies those by this.
const PROOF_WEIGHT: f64 = 1.4;
/// Frequent failures fake proofs, so after this many those count for nothing against such a fall.
const WORN_DOWN_PATIENCE: f64 = 2.2;
/// Nor do they against this many slowdowns in vain that each lower the estimate by this
/// factor, once it is under this rate. At such a crawl, more would take minutes.
const CRAWL_FALLS: u8 = 4;
const CRAWL_FACTOR: f64 = 0.95;
const CRAWL_RATE: f64 = 2.0;
/// The patience before a cheap trial, and what each proof multiplies it by.
const CHEAP_PATIENCE: f64 = 0.17;
const CHEAP_PROOF_WEIGHT: f64 = 20.0;
/// The most that a cheap trial passes over, of 429s and of other failures.
const CHEAP_THROTTLED_SHARE: f64 = 0.06;
const CHEAP_OTHER_SHARE: f64 = 0.38;

/// Failures are judged apart by sort, so that stray 500s do not hide a limit that says 503.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::guards) enum Sort {
    Throttled,
    Other(Cause),
}

/// How likely a failure is to be a refusal, before those around it are looked at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Prior {
    /// It names a wait of seconds, which chance does not.
    Certain,
    /// One is enough, unless they are being put down to chance.
    Plain,
    /// It is a 429, or has been a refusal before.
    Likely,
    Unlikely,
}

/// What came of the last slowdown, now that there are failures again.
#[derive(Clone, Copy)]
pub(super) struct Relapse {
    /// The requests accepted since, and the rate that was being kept to.
    pub gap: f64,
    pub rate: Option<f64>,
    /// What has lately been accepted each second.
    pub goodput: f64,
    /// A few more failures would cost little.
    pub is_cheap: bool,
}

/// A share of failures above the usual one that has been put down to chance.
#[derive(Clone, Copy, Debug)]
struct Raised {
    share: f64,
    /// When, and after how many requests.
    at: f64,
    requests: u64,
    /// What had been accepted by then, and at what rate.
    accepted: f64,
    rate: f64,
    /// How many have been sent since, up to the last that failed, and how many of them did.
    sent: f64,
    failed: f64,
}

impl Raised {
    fn is_refuted(&self, accepted: f64, now: f64) -> bool {
        let share = (REFUTING_SHARES * self.share).clamp(TRIAL_SHARE, MOST_THROTTLED_SHARE + 0.05);
        let deviation = (self.sent * share * (1.0 - share)).sqrt();
        let goodput = (accepted - self.accepted) / (now - self.at);
        self.failed - 1.0 > self.sent * share + REFUTING_DEVIATIONS * deviation
            || (self.sent > FUTILE_AFTER && goodput < FUTILE_GOODPUT * self.rate)
    }
}

/// How often failures of one sort come by chance.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Background {
    raised: Option<Raised>,
    /// Recent failures, and the requests that they were among.
    failures: f64,
    requests: f64,
    /// How many requests had been sent, and had ended, by the last failure.
    sent: u64,
    ended: u64,
    /// The most requests between two failures. Chance may have begun since, so slowdowns halve it.
    quiet: f64,
    suspicion: f64,
    /// The failures behind it, and recent ones behind suspicions that came to nothing.
    suspects: f64,
    strays: f64,
    /// Recent failures at a pace that should have been safe.
    unprovoked: f64,
    /// The strays since the last slowdown.
    passed: f64,
    /// The failure with which the suspicion began.
    first: Entry,
    /// Recent slowdowns that the one before should have prevented.
    in_vain: f64,
    /// The highest rate that was kept to since the last proof, and that got through since the last trial.
    peak: f64,
    best: f64,
    /// The last rate that was kept to, and how often it has fallen since a slowdown last helped.
    last_rate: f64,
    falls: u8,
    /// How often they have come in a way that chance would not bring.
    pub proofs: u8,
    /// They have come back after a slowdown, so they may well be a limit's.
    pub have_recurred: bool,
}

impl Background {
    fn raised(&self, now: f64) -> Option<Raised> {
        self.raised.filter(|it| {
            now - it.at < TRUSTED_SECONDS || ((self.sent - it.requests) as f64) < TRUSTED_REQUESTS
        })
    }

    pub fn is_raised(&self, now: f64) -> bool {
        self.raised(now).is_some()
    }

    /// Whether any have lately come by chance.
    pub fn has_strays(&self) -> bool {
        self.strays > 0.6
    }

    pub fn is_believed(&self) -> bool {
        self.proofs > 0 || self.have_recurred
    }

    /// Takes in that more were refused at once than chance would have it, or so many probes in a row.
    pub fn weigh_episode(&mut self, is_crowd: bool, probes: u32) {
        let share = ((self.failures + STREAK_PRIOR_REQUESTS / 2.0)
            / (self.requests + STREAK_PRIOR_REQUESTS))
            .min(0.5);
        self.failures += f64::from(probes == 0) / 2.0;
        let streak = (STREAK_EVIDENCE / -share.ln()).ceil();
        let is_streak = f64::from(probes) == streak;
        if is_crowd || f64::from(probes) >= streak {
            self.peak = 0.0;
        }
        self.proofs = (self.proofs + u8::from(is_streak)).clamp(is_crowd.into(), 3);
    }

    /// Takes in a failure, when so many requests have been sent and have ended. If chance no longer
    /// explains it, returns the failure that this began with. It is Page's CUSUM test.
    pub fn record(
        &mut self,
        failed: Entry,
        (sent, ended): (u64, u64),
        (prior, is_unprovoked): (Prior, bool),
        now: f64,
    ) -> Option<Entry> {
        if let Some(raised) = self.raised.as_mut().filter(|it| failed.number > it.requests) {
            raised.sent = raised.sent.max((failed.number - raised.requests) as f64);
            raised.failed += 1.0;
        }
        let raised = self.raised(now);
        let is_trial =
            raised.is_some_and(|raised| ((sent - raised.requests) as f64) < TRIAL_REQUESTS);
        // Failures seem to come together if either count stands still, as it does during a pause.
        let gap = (sent - self.sent).max(ended.saturating_sub(self.ended)) as f64;
        (self.sent, self.ended) = (sent, ended);
        let kept = (-gap / MEMORY).exp();
        self.failures = self.failures * kept + 1.0;
        self.requests = self.requests * kept + MEMORY * (1.0 - kept);

        let sent = sent as f64;
        let evidence = EVIDENCE + (sent.min(2000.0) / EVIDENCE_REQUESTS).ln_1p();
        let (share, needed) = match (raised.map(|it| it.share), prior) {
            (_, Prior::Certain) => (0.0, 0.0),
            (Some(share), _) if is_trial => {
                ((5.0 * share).min(TRIAL_SHARE).max(share), TRIAL_EVIDENCE)
            }
            (Some(share), _) => (share, EVIDENCE_AFTER_TRIAL),
            (None, Prior::Plain) => (0.0, 0.0),
            (None, Prior::Likely) => (0.0, evidence),
            (None, Prior::Unlikely) => (EARLY_SHARE * (1.0 - sent / EARLY_REQUESTS), evidence),
        };
        self.unprovoked =
            self.unprovoked * (-gap / UNPROVOKED_MEMORY).exp() + f64::from(is_unprovoked);
        let usual = (self.strays / REQUESTS_PER_STRAY).clamp(USUAL_SHARE, MOST_STRAY_SHARE);
        let usual = usual.max((self.unprovoked / REQUESTS_PER_UNPROVOKED).min(MOST_OTHER_SHARE));
        // Refusals at a pace that only seems safe would otherwise come to pass for the usual.
        self.quiet = self.quiet.max(gap);
        let most = if is_unprovoked && self.proofs > 0 { LONGEST_LUCK / self.quiet } else { 1.0 };
        let usual = usual.min(most.max(USUAL_SHARE));
        let odds = if raised.is_some() { RAISED_ODDS } else { ODDS };
        let per_request = (share.max(usual) * (odds - 1.0)).ln_1p();
        self.suspicion = (self.suspicion - per_request * (gap - 1.0).max(0.0)).max(0.0);
        self.strays *= (-gap / STRAYS_MEMORY).exp();
        if self.suspicion == 0.0 {
            self.passed += self.suspects;
            self.strays += std::mem::take(&mut self.suspects);
        }
        self.suspects += 1.0;
        if self.suspicion == 0.0 || failed.number < self.first.number {
            self.first = failed;
        }
        self.suspicion += odds.ln() - per_request;
        let is_refuted = raised.is_some_and(|it| it.is_refuted(failed.before[0], now));
        if self.suspicion < needed && !is_refuted {
            return None;
        }
        self.proofs = (self.proofs + u8::from(is_trial || is_refuted)).min(3);
        (self.raised, self.suspicion, self.suspects) = (None, 0.0, 0.0);
        Some(self.first)
    }

    /// Returns whether the failures are now put down to chance, on trial.
    pub fn is_chance(&mut self, sort: Sort, relapse: Relapse, now: f64) -> bool {
        let Relapse { gap, rate, is_cheap, .. } = relapse;
        let gap = gap / (1.0 + std::mem::take(&mut self.passed));
        // A slowdown that lasts speaks for a limit only once there has been a proof of one.
        let in_vain = (1.0 - gap / LEAST_GAP).max(-f64::from(self.proofs));
        self.in_vain = (self.in_vain + in_vain).max(0.0);
        self.quiet /= if gap.is_finite() { 2.0 } else { 1.0 };
        if let Some(rate) = rate {
            let falls = self.falls.saturating_add((rate < CRAWL_FACTOR * self.last_rate).into());
            (self.last_rate, self.falls) = (rate, if gap < LEAST_GAP { falls } else { 0 });
        }

        let (share, proofs) = (LEEWAY * self.failures / self.requests.max(1.0), self.proofs.into());
        let sure = PROOF_WEIGHT.powi(proofs);
        let mut patience = (PATIENCE + PATIENCE_PER_SHARE * share) * sure;
        if is_cheap
            && share
                < if sort == Sort::Throttled { CHEAP_THROTTLED_SHARE } else { CHEAP_OTHER_SHARE }
        {
            patience = patience.min(CHEAP_PATIENCE * CHEAP_PROOF_WEIGHT.powi(proofs));
        }
        // Strays wear an estimate down without ever proving a limit.
        self.peak = rate.unwrap_or(0.0).max(self.peak * 0.995);
        self.best = self.best.max(self.peak).max(relapse.goodput);
        // 429s that go on at a slower pace are more likely other clients' doing.
        let is_persistent = sort != Sort::Throttled && self.in_vain > WORN_DOWN_PATIENCE;
        let is_worn_down = rate.is_some_and(|rate| {
            rate * WORN_DOWN_BY * sure <= self.peak
                || (is_persistent && rate * WORN_DOWN_BY <= self.best)
                || (self.falls >= CRAWL_FALLS && rate < CRAWL_RATE)
        });
        if self.in_vain < patience && !is_worn_down {
            return false;
        }
        let most = if sort == Sort::Throttled { MOST_THROTTLED_SHARE } else { MOST_OTHER_SHARE };
        let share = share.clamp(2.0 * USUAL_SHARE, most);
        let (accepted, rate) = (self.first.before[0], rate.unwrap_or(relapse.goodput));
        self.raised = Some(Raised {
            share,
            at: now,
            requests: self.sent,
            accepted,
            rate,
            sent: 0.0,
            failed: 0.0,
        });
        (self.in_vain, self.peak, self.best, self.falls, self.have_recurred) = Default::default();
        true
    }
}
