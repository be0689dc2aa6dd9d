//! Staying within a limit that the upstream announces in its headers.

use std::time::Duration;

use super::LONGEST_PAUSE;
use crate::{Allowance, Tick};

/// After a reset one try goes ahead to ask for the new allowance. If it hangs, another follows.
const SCOUT_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Announced {
    /// What was left once every answered try had been counted. Those in flight come out of it.
    remaining: u64,
    reset: Tick,
    /// Tries after this serial left when the announcement was already known, so theirs is newer.
    heard_at: u64,
}

impl Announced {
    /// Takes in the answer to try `serial`, with `latest` the last try to have left.
    pub fn hear(
        known: &mut Option<Self>,
        allowance: Option<Allowance>,
        serial: u64,
        latest: u64,
        now: Tick,
    ) {
        let is_older = |known: &Self, heard: &Allowance| {
            serial <= known.heard_at && heard.remaining > known.remaining
        };
        match (known.as_mut(), allowance) {
            (Some(known), Some(heard)) if is_older(known, &heard) && now < known.reset => {}
            (_, Some(heard)) => {
                *known = Some(Self {
                    remaining: heard.remaining,
                    reset: now + heard.reset.min(LONGEST_PAUSE),
                    heard_at: latest,
                })
            }
            (Some(current), None) if now < current.reset => {
                current.remaining = current.remaining.saturating_sub(1)
            }
            (_, None) => *known = None,
        }
    }

    /// When one more try may join those in flight, unless an answer makes room sooner.
    pub fn ready_at(&self, in_flight: u32, now: Tick) -> Tick {
        let beyond =
            u32::try_from(self.remaining).ok().and_then(|left| in_flight.checked_sub(left));
        beyond.map_or(now, |scouts| self.reset + SCOUT_EVERY * scouts)
    }
}
