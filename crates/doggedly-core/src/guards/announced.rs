//! Staying within the limits that an upstream announces in its headers.
//!
//! Each limit that has been announced has a meter, which covers the account and the routes that it
//! was announced for. A request leaves when each of its meters has room for it beside those in flight.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{LONGEST_PAUSE, Usage};
use crate::hints::Identity;
use crate::{Allowance, Hints, Tick};

/// After a reset one request goes ahead to ask for the new allowance. If it hangs, another follows.
const SCOUT_EVERY: Duration = Duration::from_secs(1);
/// How late a reset may be, when it and `Date` are both in whole seconds.
const ROUNDING: Duration = Duration::from_secs(3);
/// Up to this many requests of a short window are spread over that time.
const KEPT_BACK: f64 = 8.0;
const SHORT_WINDOW: Duration = Duration::from_secs(30);
/// The cost of a request is a mean over about this many.
const COST_MEMORY: f64 = 32.0;
/// The most meters, and the most routes of each.
const MOST: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Announced {
    /// The one that was announced last comes last.
    meters: Vec<Meter>,
    /// How many requests are in flight for each account, route and resource.
    in_flight: BTreeMap<[u32; 3], u32>,
    total_in_flight: u32,
}

#[derive(Debug)]
struct Meter {
    id: Identity,
    routes: Vec<u32>,
    /// What is left at `at`, with every request counted that has been answered.
    remaining: f64,
    /// When that was announced, or the end of the wait that a refusal asked for.
    at: Tick,
    reset: Tick,
    refills: bool,
    /// Callers have had to wait for a reset that may have been late.
    is_waited_for: bool,
    /// What is added each second until the reset.
    rate: f64,
    /// Requests after this serial left when the announcement was already known, so theirs is newer.
    known_since: u64,
    /// The tokens that recent requests have used, and how many those were.
    used: f64,
    requests: f64,
    /// What is left in a bucket for a request that is larger than most, once one has been refused.
    spare: f64,
}

/// The response to one request.
pub(super) struct Response<'a> {
    pub usage: Usage,
    pub hints: &'a Hints,
    pub is_refusal: bool,
    /// The upstream has answered some request with a success.
    pub follows_success: bool,
    pub serial: u64,
    /// The serial of the last request to have left.
    pub latest: u64,
}

fn key(usage: Usage) -> [u32; 3] {
    [usage.account, usage.route, usage.resource]
}

impl Announced {
    pub fn is_empty(&self) -> bool {
        self.meters.is_empty()
    }

    pub fn counts_tokens(&self) -> bool {
        self.meters.iter().any(|meter| meter.id.tokens)
    }

    pub fn sent(&mut self, usage: Usage) {
        *self.in_flight.entry(key(usage)).or_default() += 1;
        self.total_in_flight += 1;
    }

    pub fn ended(&mut self, usage: Usage) {
        let Some(count) = self.in_flight.get_mut(&key(usage)) else { return };
        (*count, self.total_in_flight) = (*count - 1, self.total_in_flight - 1);
        if *count == 0 {
            self.in_flight.remove(&key(usage));
        }
    }

    pub fn forget_in_flight(&mut self) {
        self.in_flight.clear();
        self.total_in_flight = 0;
    }

    /// Takes in a response. Returns whether it is a refusal that an announced limit explains.
    pub fn record(&mut self, response: &Response<'_>, now: Tick) -> bool {
        let Response { usage, hints, .. } = *response;
        let announced = Identity::announced(hints, usage);
        // A limit that goes unmentioned may still have counted the request, until it runs out.
        let fallback = self.fallback(key(usage)).map(|meter| meter.id);
        self.meters.retain_mut(|meter| {
            let applies = meter.covers(key(usage)) || Some(meter.id) == fallback;
            if !applies || announced.iter().flatten().any(|(id, _)| *id == meter.id) {
                return true;
            }
            meter.remaining = (meter.remaining - meter.cost()).max(0.0);
            now < meter.reset
        });
        let mut explained = false;
        for (id, allowance) in announced.into_iter().flatten() {
            let known = self.meters.iter().position(|meter| meter.id == id);
            let mut meter = match known {
                Some(index) => self.meters.remove(index),
                None => Meter::new(id, allowance),
            };
            explained |= meter.record(allowance, response, now);
            if self.meters.len() == MOST {
                self.meters.remove(0);
            }
            self.meters.push(meter);
        }
        explained
    }

    /// When such a request may join those in flight, unless a response makes room sooner.
    pub fn ready_at(&self, usage: Usage, now: Tick) -> Tick {
        let own = self.meters.iter().filter(|meter| meter.covers(key(usage)));
        let ready_at = own.chain(self.fallback(key(usage))).map(|meter| {
            // Counting is only worth it if all that is in flight would not fit.
            if meter.ready_at(self.total_in_flight) <= now {
                return now;
            }
            let counts = |key: [u32; 3]| {
                meter.covers(key) || self.fallback(key).is_some_and(|it| it.id == meter.id)
            };
            meter.ready_at(self.in_flight.iter().filter(|it| counts(*it.0)).map(|it| it.1).sum())
        });
        ready_at.max().unwrap_or_else(|| self.scout_at(usage, now))
    }

    /// A request that no meter covers is taken to share the latest limit on requests, unless that
    /// has a name: a signature makes each request look like an account, and a name like a route.
    fn fallback(&self, key: [u32; 3]) -> Option<&Meter> {
        let latest = self.meters.iter().rfind(|meter| !meter.id.tokens).or(self.meters.last())?;
        let is_covered = self.meters.iter().any(|meter| meter.covers(key));
        (latest.id.bucket.is_none() && !is_covered).then_some(latest)
    }

    /// On a route where each resource has a limit, one request goes ahead to ask for a new one's.
    fn scout_at(&self, usage: Usage, now: Tick) -> Tick {
        let is_limited = |it: &Meter| it.id.resource.is_some() && it.routes.contains(&usage.route);
        match self.meters.iter().any(is_limited) && self.in_flight.contains_key(&key(usage)) {
            true => now + SCOUT_EVERY,
            false => now,
        }
    }
}

impl Meter {
    /// It is taken to have been full, so that what is missing is the first request's cost. Others
    /// may have used that, so it is believed only as far as it leaves room for another.
    fn new(id: Identity, first: Allowance) -> Self {
        let left = first.remaining as f64;
        let remaining = id.limit.map_or(left, |limit| f64::from(limit.get()).min(2.0 * left));
        Self {
            id,
            routes: Vec::new(),
            remaining,
            at: Tick::ZERO,
            reset: Tick::NEVER,
            refills: first.refills,
            is_waited_for: false,
            rate: 0.0,
            known_since: 0,
            used: 0.0,
            requests: 0.0,
            spare: 0.0,
        }
    }

    fn covers(&self, [account, route, resource]: [u32; 3]) -> bool {
        self.id.account == account
            && self.id.resource.is_none_or(|own| own == resource)
            && self.routes.contains(&route)
    }

    fn capacity(&self) -> f64 {
        self.id.limit.map_or(f64::INFINITY, |limit| limit.get().into())
    }

    fn cost(&self) -> f64 {
        // `max` also stands in for the zero by zero of a meter that has counted nothing.
        if self.id.tokens { (self.used / self.requests).max(1.0) } else { 1.0 }
    }

    /// What must be left for a request to leave alone.
    fn least(&self) -> f64 {
        self.cost() + self.spare
    }

    fn record(&mut self, announced: Allowance, response: &Response<'_>, now: Tick) -> bool {
        if !self.routes.contains(&response.usage.route) && self.routes.len() < MOST {
            self.routes.push(response.usage.route);
        }
        let left = announced.remaining as f64;
        self.is_waited_for |= left < 1.0 && announced.is_rounded;
        let reset = announced.reset.min(LONGEST_PAUSE);
        let expected = match self.id.limit {
            Some(_) if now >= self.reset => self.capacity(),
            None if now >= self.reset => left + self.cost(),
            _ => self.remaining + self.rate * (now - self.at).as_secs_f64(),
        };
        // Responses overtake one another, and a wait that was asked for is not cut short.
        let is_outdated = self.at > now
            || (response.serial <= self.known_since && left > expected && now < self.reset);
        if !response.is_refusal {
            let keep = 1.0 - 1.0 / COST_MEMORY;
            self.used = keep * self.used + if is_outdated { 0.0 } else { expected - left };
            self.requests = keep * self.requests + 1.0;
        }
        if !is_outdated {
            (self.remaining, self.at, self.reset) = (left, now, now + reset);
            self.known_since = response.latest;
        }
        // A refused request may have been several times the usual size.
        let margin =
            if self.id.tokens { self.capacity().min(16.0 * self.cost()) / 4.0 } else { 0.0 };
        let is_spent = response.is_refusal && left < self.least() + margin && !reset.is_zero();
        if is_spent && self.id.tokens && self.refills && self.requests > 0.0 {
            self.spare = margin;
        }
        let wait = response.hints.retry_after.filter(|_| is_spent).map(|it| it.min(LONGEST_PAUSE));
        if let Some(wait) = wait.filter(|_| reset > ROUNDING) {
            // Whatever its headers are called, this shows whether anything comes before the reset.
            self.refills = wait + ROUNDING < reset;
        }
        if !is_outdated || wait.is_some() {
            let can_tell = self.refills && self.id.limit.is_some() && !reset.is_zero();
            self.rate = if can_tell {
                (self.capacity() - left).max(0.0) / reset.as_secs_f64()
            } else {
                0.0
            };
        }
        if let Some(wait) = wait {
            // The wait beats the reset: once it is over, there is room for one.
            self.at = self.at.max(now + wait);
            self.reset = if self.refills { self.reset.max(self.at) } else { self.at };
            self.remaining = if self.refills { self.least() } else { 0.0 };
        }
        // One that only refusals mention gives no warning the next time, so it has to be learned.
        let warns = self.requests > 0.0 || !response.follows_success || self.id.bucket.is_some();
        is_spent && warns && self.is_followed()
    }

    /// A bucket of unknown size fills at an unknown rate, which is left to be learned.
    fn is_followed(&self) -> bool {
        !self.refills || self.id.limit.is_some()
    }

    /// A window often ends before its rounded reset. Its last requests find out when, and unlike
    /// a scout they cannot be refused. This is when one may leave with so many left.
    fn kept_back_until(&self, left: f64) -> Tick {
        let kept = (self.capacity() / 3.0).floor().min(KEPT_BACK);
        let is_short_window = !self.refills && self.reset - self.at <= SHORT_WINDOW;
        match self.is_waited_for && is_short_window && !self.id.tokens && left <= kept {
            true => self.reset - ROUNDING.mul_f64(left / (kept + 1.0)),
            false => Tick::ZERO,
        }
    }

    fn ready_at(&self, in_flight: u32) -> Tick {
        // Those in flight may be large ones. What a bucket keeps back for that is not lost.
        let each = self.cost() * if self.id.tokens && self.refills { 1.5 } else { 1.0 };
        let lacking = f64::from(in_flight) * each + self.least() - self.remaining;
        if lacking <= 0.0 || !self.is_followed() {
            return self.at.max(self.kept_back_until(1.0 - lacking));
        }
        match Duration::try_from_secs_f64(lacking / self.rate) {
            Ok(refill) if self.at + refill < self.reset => self.at + refill,
            // A bucket is full at its reset, and what a full one holds is known.
            _ => {
                let known = if self.rate > 0.0 { self.capacity() - self.remaining } else { 0.0 };
                let scouts = ((lacking - known) / self.cost()).ceil() as u32;
                self.reset + SCOUT_EVERY * scouts.saturating_sub(1).min(in_flight)
            }
        }
    }
}
