//! When to buy more exits, and how many.

use std::time::Duration;

use doggedly_core::Tick;

/// The pause that gathers several lost exits into one request.
const GATHER: Duration = Duration::from_secs(1);

/// After this many bought exits have all failed to work, the fault is not theirs.
const DUDS: usize = 3;

/// After this many answers in a row with nothing new, the provider has no more.
const BARREN_ANSWERS: u32 = 3;

/// How much may be bought.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The exits to keep at hand.
    pub pool_size: usize,
    /// The most exits that one request brings.
    pub per_request: usize,
    /// Whether a request can ask for fewer than that.
    pub counted: bool,
    /// The most exits to buy in all.
    pub max_extracted: usize,
}

impl Limits {
    /// How many to ask for when `wanted` are missing and `bought` have been bought or asked for,
    /// or `None` if the ceiling allows no further request.
    pub(in crate::proxy) fn order(&self, wanted: usize, bought: usize) -> Option<usize> {
        let left = self.max_extracted.saturating_sub(bought);
        let count =
            if self.counted { wanted.min(self.per_request).min(left) } else { self.per_request };
        (1..=left).contains(&count).then_some(count)
    }

    /// Takes note of an answer's size. A provider that once sends more than `per_request` will again.
    pub(in crate::proxy) fn learn(&mut self, paid: usize) {
        if paid > self.per_request {
            (self.per_request, self.counted) = (paid, false);
        }
    }
}

/// Why no more exits will be bought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dry {
    /// `max_extracted` is reached.
    Ceiling,
    /// The provider keeps sending exits that it has sent before.
    NothingNew,
    /// The extraction chain halted.
    Halted,
}

pub(super) struct Supply {
    limits: Limits,
    /// The stock below which to buy. It is less than the pool's size after a short answer, since
    /// asking again at once would pay for the same exits.
    enough: usize,
    bought: usize,
    bought_since_success: usize,
    barren: u32,
    /// The size of the one request under way.
    asked: Option<usize>,
    last_answer: Option<Tick>,
    halted: bool,
}

impl Supply {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            enough: limits.pool_size,
            bought: 0,
            bought_since_success: 0,
            barren: 0,
            asked: None,
            last_answer: None,
            halted: false,
        }
    }

    pub fn dry(&self) -> Option<Dry> {
        if self.halted {
            Some(Dry::Halted)
        } else if self.barren >= BARREN_ANSWERS {
            Some(Dry::NothingNew)
        } else {
            self.limits.order(1, self.bought).is_none().then_some(Dry::Ceiling)
        }
    }

    /// Whether exits are on their way, or will be ordered.
    pub fn coming(&self, stock: usize) -> bool {
        self.asked.is_some() || (stock < self.enough && self.dry().is_none())
    }

    /// Whether new exits might work although none at hand does.
    pub fn worth_another_try(&self) -> bool {
        self.bought_since_success < DUDS
    }

    pub fn an_exit_worked(&mut self) {
        self.bought_since_success = 0;
    }

    pub fn order(&mut self, now: Tick, stock: usize) -> Option<usize> {
        if self.asked.is_some() || !self.coming(stock) {
            return None;
        }
        let count = self.limits.order(self.limits.pool_size - stock, self.bought)?;
        let pause = match self.barren {
            0 if stock == 0 || count == self.limits.per_request => Duration::ZERO,
            barren => GATHER * (1 << (2 * barren)) / 2,
        };
        if self.last_answer.is_some_and(|answered| now < answered + pause) {
            return None;
        }
        self.asked = Some(count);
        self.asked
    }

    pub fn delivered(&mut self, now: Tick, paid: usize, new: usize, stock: usize) {
        let asked = self.asked.take().unwrap_or(paid);
        self.limits.learn(paid);
        let short = new < asked;
        self.enough =
            if short { stock.clamp(1, self.limits.pool_size) } else { self.limits.pool_size };
        self.bought += paid;
        self.bought_since_success += paid;
        // While others are in stock a barren answer only lowers `enough`.
        self.barren = if new == 0 && stock == 0 { self.barren + 1 } else { 0 };
        self.last_answer = Some(now);
    }

    pub fn halt(&mut self) {
        self.asked = None;
        self.halted = true;
    }
}
