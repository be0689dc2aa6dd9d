//! Telling a limit from stray 429s, which no slowing down would avoid.

/// About this many refusals close together are a limit.
const BELIEF: f64 = 2.5;
/// Refusals that are fewer than this share of the answers never add up to that.
const USUAL_SHARE: f64 = 0.025;

#[derive(Clone, Copy, Debug)]
pub(super) struct Strays {
    suspicion: f64,
    in_a_row: u32,
    tolerated_share: f64,
}

impl Default for Strays {
    fn default() -> Self {
        Self { suspicion: 0.0, in_a_row: 0, tolerated_share: USUAL_SHARE }
    }
}

impl Strays {
    pub fn accepted(&mut self) {
        self.in_a_row = 0;
        self.suspicion = (self.suspicion - self.tolerated_share).max(0.0);
    }

    /// Counts a refusal, and returns whether they are now too many to be strays.
    pub fn refused(&mut self) -> bool {
        self.suspicion += 1.0;
        self.in_a_row = self.in_a_row.saturating_add(1);
        if self.is_shut_out() {
            self.tolerated_share = USUAL_SHARE;
        }
        self.suspicion >= if self.are_common() { 2.0 * BELIEF } else { BELIEF }
    }

    /// Whether everything is being refused, which strays never manage.
    pub fn is_shut_out(&self) -> bool {
        self.in_a_row >= 3
    }

    pub fn slowed_down(&mut self) {
        self.suspicion = 0.0;
    }

    /// Slowing down again and again has left this share of requests refused.
    pub fn persist_at(&mut self, share: f64) {
        self.tolerated_share = (3.0 * share).clamp(2.0 * USUAL_SHARE, 0.4);
    }

    pub fn are_common(&self) -> bool {
        self.tolerated_share > USUAL_SHARE
    }
}
