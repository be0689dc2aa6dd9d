//! Which failures are a limit's refusals, and what pace or cap they call for.

use super::{Cap, Learner, SLOWEST_SEARCH};
use crate::guards::pacer::background::{Prior, Relapse, Sort};
use crate::guards::pacer::episode::{Episode, Failed, Reading};
use crate::guards::pacer::history::Entry;
use crate::guards::pacer::meters::{self, Estimate, LONGEST_WINDOW};
use crate::guards::pacer::planner::hold;
use crate::{Cause, Kind};

/// Below this pace it wastes too large a share to try at once whether refusals come by chance.
const SLOW_PACE: f64 = 56.0;
/// A first refusal shows a window if nothing was accepted for this many seconds.
const BLACKOUT: f64 = 0.53;
const DOUBTFUL_BLACKOUT: f64 = 1.7;
/// A cap is held for these shares of a rate's time: when two marks agree, which may be chance, and later.
const FIRST_CAP_HOLD: f64 = 1.2;
const CAP_HOLD: f64 = 2.2;
/// A window that rests on one named wait is held for this share of itself.
const FIRST_HOLD: f64 = 0.45;
/// If timeouts come again under a cap, it falls to no less than this share.
const OVERLOAD_FALL: f64 = 0.7;
/// After a first refusal, a search starts at this many times the pace of what was accepted.
const SEARCH_FACTOR: f64 = 1.3;
/// That pace is measured as if it had taken this many seconds more.
const SEARCH_IDLE: f64 = 0.3;
/// In an outage the pace starts again from at least this.
const OUTAGE_PACE: f64 = 20.0;
/// How far the time that a refusal takes, a pause of a second, and a rest count as lost.
const LAG_LOST: f64 = 1.2;
const PAUSE_LOST: f64 = 0.5;
const REST_LOST: f64 = 0.4;
/// Failures other than 429s are a limit's only once more first attempts than this have met it.
const FIRST_REFUSALS: u32 = 6;
/// Among so many first requests, one 429 is believed.
const FEW: u64 = 32;

impl Learner {
    /// Returns whether a limit explains the failure.
    pub fn failed(&mut self, failed: Failed, now: f64) -> bool {
        let (sort, is_throttled) = (failed.sort, failed.sort == Sort::Throttled);
        let is_familiar = self.is_familiar(sort);
        self.history.take_back(failed.number, failed.size, is_familiar);
        let entry = Entry { number: failed.number, ..self.history.entry(failed.number) };
        // A limit lets something through.
        if entry.before[0] < 1.0 && !is_familiar {
            return false;
        }
        // It refuses no request for good either, so until a retry succeeds, the fault may be theirs.
        let may_be_own_fault = !is_throttled && !self.retry_succeeded;
        let is_expected = is_familiar && !self.background(sort).is_raised(now);
        let episode = match self.episode.filter(|it| it.includes(failed, &self.history)) {
            // The retries of bad jobs come together too.
            None if failed.is_retry && (may_be_own_fault || !is_familiar) => None,
            None => self.begin_episode(failed, entry, is_expected, now),
            ongoing => ongoing,
        };
        // A failure that has been shown to be a limit's is that even while it is on trial.
        let is_proved = is_familiar && !may_be_own_fault && self.background(sort).proofs > 0;
        let is_explained = match episode {
            Some(mut episode) => {
                self.lag = now - entry.at;
                self.refused(&mut episode, failed, now);
                self.episode = Some(episode);
                self.first_refusals = self.first_refusals.saturating_add((!failed.is_retry).into());
                match episode.reading {
                    Reading::Limit | Reading::Overload => true,
                    Reading::Doubtful => is_proved,
                    Reading::Outage => false,
                }
            }
            None => {
                let is_raised = self.background(sort).is_raised(now);
                is_proved || (is_expected && !may_be_own_fault && !is_raised)
            }
        };
        is_explained && (is_throttled || self.first_refusals > FIRST_REFUSALS)
    }

    /// Returns an episode if the failure calls for a slowdown.
    fn begin_episode(
        &mut self,
        failed: Failed,
        entry: Entry,
        is_expected: bool,
        now: f64,
    ) -> Option<Episode> {
        let (sort, is_free, pace) = (failed.sort, self.is_free(), self.pace.now());
        let (is_throttled, is_believed) =
            (sort == Sort::Throttled, self.background(sort).is_believed());
        let prior = match is_expected {
            _ if failed.pause > 1.0 && self.is_familiar(sort) => Prior::Certain,
            true if failed.pause > 0.0 || (is_free && entry.number <= FEW) => Prior::Plain,
            // Each stray that was taken for a refusal would wear the estimate down.
            true if self.background(sort).has_strays() => Prior::Likely,
            // Under the estimate a lone 429 is likely another client's doing, and a lone 503 a stray.
            true if is_believed && (is_throttled || !self.pace.is_safe()) => Prior::Plain,
            true => Prior::Likely,
            false => Prior::Unlikely,
        };
        let sent = self.history.sent;
        let requests = (sent, sent.saturating_sub(self.in_flight.into()));
        let prior = (prior, !is_throttled && self.pace.is_safe());
        let first = self.background(sort).record(entry, requests, prior, now)?;

        // What came of the last slowdown.
        let is_surprise = self.pace.is_safe();
        let accepted = first.before[0] - self.history.marks.last().map_or(0.0, |it| it.before[0]);
        let gap = match self.cause == Some(sort) && !is_free && failed.pause <= 1.0 {
            true => accepted,
            false => f64::INFINITY,
        };
        // The search after a first refusal is meant to meet a second.
        let ends_search = is_throttled && !is_free && self.history.marks.len() == 1;
        let is_cheap = failed.pause == 0.0 && !ends_search && !(is_believed && pace < SLOW_PACE);
        let goodput = self.history.pace(first, SEARCH_IDLE);
        let relapse =
            Relapse { gap, rate: self.pace.rate().filter(|_| gap.is_finite()), goodput, is_cheap };
        if self.background(sort).is_chance(sort, relapse, now) {
            self.search_from(pace.max(SLOWEST_SEARCH));
            return None;
        }
        self.background(sort).have_recurred |= ends_search;
        self.planner.begin_episode(is_surprise);
        self.cause = Some(sort);
        if is_surprise {
            self.changed_at = now;
        }

        let is_timeout = matches!(
            sort,
            Sort::Other(Cause::Status(408 | 504 | 524) | Cause::Kind(Kind::ReadTimeout))
        );
        let reading =
            if is_timeout && (3.0 * self.fastest..3.0 * self.slowest).contains(&(now - first.at)) {
                Reading::Overload
            } else if is_throttled || (is_expected && self.retry_succeeded) {
                Reading::Limit
            } else {
                Reading::Doubtful
            };
        // The callers may have had less to send than the pace allowed.
        let offered = self.history.pace(first, 1e-6).max(self.interval.recip());
        Some(Episode::new(sort, reading, first, pace.min(1.5 * offered), sent))
    }

    /// Adds a refusal to its episode, and sets the pace and the rest by all of them.
    fn refused(&mut self, episode: &mut Episode, failed: Failed, now: f64) {
        let was_outage = episode.reading == Reading::Outage;
        let shut_out_for = episode.add(failed, &self.history);
        let is_crowd = episode.is_crowd(&self.history);
        let probes = if shut_out_for.is_some() && !was_outage { episode.probes } else { 0 };
        self.background(episode.sort).weigh_episode(is_crowd, probes);
        let last = self.history.entry(episode.last);
        // A `Retry-After` is rounded up to a second.
        let full_until = last.at + (failed.pause - 1.0).max(0.0);
        if !self.history.has_bans && meters::is_ban(&self.history, episode.first, full_until) {
            self.history.has_bans = true;
            (self.windows, self.planner) = Default::default();
        }
        let at = if self.history.has_bans { episode.first.at } else { full_until };
        self.history.mark(episode.first.number, Entry { at, ..last });
        if episode.reading == Reading::Outage {
            if !was_outage {
                // From here on the breaker says when to ask again.
                self.search_from(self.pace.now().min(episode.pace).max(OUTAGE_PACE));
            }
            return;
        }

        let cap = match episode.reading {
            Reading::Overload => {
                // Work that has timed out goes on for a while, so it says little of a cap set since.
                let kept = if episode.is_new() { OVERLOAD_FALL } else { 1.0 };
                let least = self.cap.map_or(0, |cap| (f64::from(cap.most) * kept) as u32);
                let most = meters::overload(&self.history, episode.first, last, self.lag);
                Some(if episode.probes > 0 { least.max(1) } else { most.max(least) })
            }
            _ => meters::cap(&self.history, episode.first.number)
                .filter(|most| shut_out_for.is_none() || last.in_flight > *most),
        };
        let rest = match (cap, shut_out_for) {
            (Some(_), None) => 0.0,
            _ => {
                episode.rest(shut_out_for, self.pace.now(), self.lag, self.history.marks.len() == 1)
            }
        };
        self.resting_until = self.resting_until.max(now + rest.max(failed.pause));
        match cap {
            Some(most) => self.keep_to_cap(most, episode, now),
            None => self.keep_to_rate(episode, last, now),
        }
        // The next request keeps the new distance from the last.
        let spaced = self.last_slot + self.pace.now().recip().min(0.3);
        self.next_slot = self.resting_until.max(spaced);
    }

    /// How long to keep to a limit of this rate, by what meeting it has just cost.
    fn hold(&self, rate: f64, episode: &Episode, now: f64) -> f64 {
        let idle = (self.resting_until - episode.first.at).clamp(0.0, 21.0);
        let lost = LAG_LOST * self.lag + PAUSE_LOST * episode.pause.min(1.0) + REST_LOST * idle;
        hold(rate, lost, (now - self.history.marks[0].at.max(self.changed_at)).max(0.0))
    }

    fn keep_to_cap(&mut self, most: u32, episode: &Episode, now: f64) {
        let rate = f64::from(most) / self.latency.unwrap_or(self.lag).max(1e-5);
        let hold = match (episode.reading, self.history.marks.len()) {
            (Reading::Overload, _) => LONGEST_WINDOW * self.lag.max(1.0),
            (_, 2) => FIRST_CAP_HOLD * self.hold(rate, episode, now),
            _ => CAP_HOLD * self.hold(rate, episode, now),
        };
        self.cap = Some(Cap { most, until: Some(now + hold) });
        // Were it a rate after all, a jump would hide it. So the pace rises, until the cap binds.
        self.window = None;
        self.pace.search_from(self.pace.now());
    }

    fn keep_to_rate(&mut self, episode: &Episode, last: Entry, now: f64) {
        self.cap.take_if(|cap| episode.first.in_flight > cap.most);
        let sizes = [1.0, self.pace.mean_size];
        let estimates = [0, 1].map(|unit| self.measure(episode, unit, sizes[unit]));
        if estimates[0].is_none() {
            // What may be a passing fault must not cost a busy upstream much of its speed.
            let is_doubtful = episode.reading == Reading::Doubtful;
            let least = if is_doubtful { self.unrecorded.unwrap_or(0.0).max(4.8) } else { 0.0 };
            let accepted = self.history.pace(last, SEARCH_IDLE).max(least);
            self.window = None;
            return self.pace.search_from(
                (SEARCH_FACTOR * accepted).max(SLOWEST_SEARCH.min(episode.pace / 2.0)),
            );
        }
        self.planner.estimates = estimates.map(Option::unwrap_or_default);
        let unit = self.planner.unit();
        let Estimate { rate, window, .. } = self.planner.estimates[unit];
        let rate = rate / sizes[unit];
        self.window = window;
        self.burst = self.history.backlog(&last, 0, rate);
        // An estimate from a handful of requests is soon put to the test.
        let is_proved = self.background(episode.sort).proofs > 0 || episode.pause > 1.0;
        let measured = last.before[0]
            - if window.is_some() && is_proved { 0.0 } else { self.history.marks[0].before[0] };
        let hold = self.hold(rate, episode, now) * (measured + 1.0) / (measured + 1.0 + 1.9);
        // A first wait may be a ban. If it is a window's, using the next quota early loses no time.
        let is_untested = self.history.marks.len() == 1 && episode.pause > 1.0;
        let hold = window.filter(|_| is_untested).map_or(hold, |it| hold.min(FIRST_HOLD * it));
        self.pace.follow(self.planner.plan(rate, episode.pace, hold));
    }

    /// The rate in a unit of which a request has `size`, by whichever of a bucket and a window
    /// allows more. There is none after a first refusal that passed.
    fn measure(&mut self, episode: &Episode, unit: usize, size: f64) -> Option<Estimate> {
        let (history, is_doubtful) = (&self.history, episode.reading == Reading::Doubtful);
        let bucket = meters::bucket(history, unit);
        let is_first = history.marks.len() == 1;
        if is_first {
            let blackout = history.blackout(&history.marks[0]);
            let has_lasted = episode.probes > 0 || episode.pause > 1.0;
            if !has_lasted || blackout < if is_doubtful { DOUBTFUL_BLACKOUT } else { BLACKOUT } {
                return None;
            }
        }
        let next_probe = (episode.probes > 0 && episode.pause == 0.0 && !self.history.has_bans)
            .then_some(self.resting_until);
        let window = self.windows[unit].measure(history, unit, next_probe);
        let found =
            [bucket, window].into_iter().flatten().max_by(|a, b| a.rate.total_cmp(&b.rate))?;
        // It is no more than what was refused, and no crawl while jobs may be failing by themselves.
        let most = if is_first { f64::INFINITY } else { episode.pace };
        let least = if is_doubtful && !self.retry_succeeded { SLOWEST_SEARCH } else { 0.0 };
        let rate = found.rate.min(most * size).max(least * size);
        // A slower pace needs no longer window, and one that rests on a guess could stall for minutes.
        let window = found.window.map(|window| window * (found.rate / rate).min(1.0));
        (rate > 0.0).then_some(Estimate { rate, window, ..found })
    }
}
