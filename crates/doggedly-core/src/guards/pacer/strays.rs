//! Telling a limit from stray 429s, which no slowing down would avoid.

/// About this many refusals close together are a limit.
const BELIEF: f64 = 2.5;
/// Refusals that are fewer than this share of the answers never add up to that.
const USUAL_SHARE: f64 = 0.025;
/// So many slowdowns in vain in a row suggest that the refusals have nothing to do with speed.
const IN_VAIN: u32 = 4;
/// This many refusals in a row are no strays.
const SHUT_OUT: u32 = 6;
/// The number of answers over which the share of strays is followed.
const MEMORY: f64 = 200.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Strays {
    suspicion: f64,
    in_a_row: u32,
    /// The share that is refused at any speed, once slowing down has proved useless.
    share: Option<f64>,
    in_vain: u32,
    /// The requests refused and sent over those slowdowns.
    tally: (f64, f64),
    /// How often a real limit was taken for strays. Each time doubles the evidence needed.
    mistakes: u32,
}

impl Strays {
    pub fn accepted(&mut self) {
        let tolerated = self.share.map_or(0.0, |share| 3.0 * share / (1.0 - share));
        self.suspicion = (self.suspicion - tolerated.max(USUAL_SHARE)).max(0.0);
        self.in_a_row = 0;
        // Once they have all but stopped, a refusal is taken seriously again.
        self.share = self.share.map(|share| share - share / MEMORY).filter(|share| *share > 1e-4);
    }

    /// Counts a refusal, and returns whether they are now too many to be strays.
    pub fn refused(&mut self) -> bool {
        self.suspicion += 1.0;
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.share = self.share.map(|share| (share + (1.0 - share) / MEMORY).min(0.5));
        self.suspicion >= self.share.map_or(BELIEF, |share| 3.0 * BELIEF + 20.0 * share)
    }

    /// Takes in the run that a slowdown ends, and returns whether slowing down has proved useless.
    /// `in_vain` says that the slowdown before should have prevented this one.
    pub fn slowed_down(&mut self, refused: f64, accepted: f64, in_vain: bool) -> bool {
        self.suspicion = 0.0;
        let shut_out = self.in_a_row >= SHUT_OUT;
        if self.share.take().is_some() && shut_out {
            self.mistakes = (self.mistakes + 1).min(3);
        }
        (self.in_vain, self.tally) = if in_vain && !shut_out {
            (
                self.in_vain + u32::from(accepted >= 1.0),
                (self.tally.0 + refused, self.tally.1 + refused + accepted),
            )
        } else {
            Default::default()
        };
        if self.in_vain >= IN_VAIN << self.mistakes {
            self.share = Some((self.tally.0 / self.tally.1).min(0.5));
            (self.in_vain, self.tally) = Default::default();
        }
        self.are_common()
    }

    pub fn are_common(&self) -> bool {
        self.share.is_some()
    }
}
