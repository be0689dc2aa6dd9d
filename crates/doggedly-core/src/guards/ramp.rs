//! A cap on tries in flight that opens up gradually.

use std::time::Duration;

use crate::Tick;

/// After this many doublings the ramp is over.
const DOUBLINGS: f64 = 16.0;

/// Widens with successes, and also with time, so that slow answers cannot hold it shut.
#[derive(Debug)]
pub(super) struct Ramp {
    /// A time, and the ramp's age by then in units of `first_doubling`.
    anchor: Option<(Tick, f64)>,
    /// The time to its first doubling. Further ones come faster: the n-th after √n times this.
    first_doubling: Duration,
    /// While successes are fewer than this, they widen it only slowly.
    wary_until: u32,
    successes: u32,
}

impl Ramp {
    /// For first contact. Whatever is in flight when an unknown limit is hit is wasted, so the
    /// burst is felt out rather than jumped into.
    pub fn first_contact() -> Self {
        Self {
            anchor: None,
            first_doubling: Duration::from_millis(50),
            wary_until: 48,
            successes: 0,
        }
    }

    /// For an upstream that has only just recovered.
    pub fn recovery() -> Self {
        Self { anchor: None, first_doubling: Self::WITH_ANSWERS, wary_until: 0, successes: 0 }
    }

    /// The pace once answers are coming, and can be waited for.
    const WITH_ANSWERS: Duration = Duration::from_millis(400);

    pub fn succeeded(&mut self, now: Tick) {
        if self.first_doubling < Self::WITH_ANSWERS {
            self.anchor = Some((now, self.age(now)));
            self.first_doubling = Self::WITH_ANSWERS;
        }
        self.successes = self.successes.saturating_add(1);
    }

    /// When one more try may join those in flight, unless an answer makes room sooner.
    pub fn ready_at(&mut self, in_flight: u32, now: Tick) -> Tick {
        let (since, age) = *self.anchor.get_or_insert((now, 0.0));
        let wary = self.successes.min(self.wary_until);
        let earned = wary / 12 + (self.successes - wary) / 3;
        match in_flight.checked_sub(earned) {
            None | Some(0) => now,
            Some(beyond) => {
                since
                    + self
                        .first_doubling
                        .mul_f64((f64::from(beyond + 1).log2().sqrt() - age).max(0.0))
            }
        }
    }

    pub fn is_over(&self, now: Tick) -> bool {
        self.age(now).powi(2) > DOUBLINGS
    }

    fn age(&self, now: Tick) -> f64 {
        self.anchor
            .map_or(0.0, |(since, age)| age + (now - since).div_duration_f64(self.first_doubling))
    }
}
