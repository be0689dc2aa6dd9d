//! A compact record of the sends between two refusals.

use std::collections::VecDeque;

/// The oldest points are forgotten past this many.
const MOST_POINTS: usize = 512;

/// A moment in seconds, and how many requests had been accepted before it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Point {
    pub at: f64,
    pub accepted: f64,
}

/// The sends since the last slowdown: closely spaced at first, where detail matters most.
#[derive(Debug, Default)]
pub(super) struct Trail {
    points: VecDeque<Point>,
    last_send: f64,
    last_gap: f64,
}

impl Trail {
    /// Notes a send, and returns the time since the one before.
    pub fn push(&mut self, point: Point) -> f64 {
        self.last_gap =
            if self.points.is_empty() { 0.0 } else { (point.at - self.last_send).max(0.0) };
        self.last_send = self.last_send.max(point.at);
        let due = |(first, last): (&Point, &Point)| {
            point.at - last.at >= ((last.at - first.at) / 32.0).clamp(0.001, 0.25)
        };
        if self.points.front().zip(self.points.back()).is_none_or(due) {
            if self.points.len() == MOST_POINTS {
                self.points.pop_front();
            }
            self.points.push_back(point);
        }
        self.last_gap
    }

    pub fn is_empty(&self) -> bool {
        self.points.is_empty()
    }

    /// Ends the trail at its last send, with `accepted` requests in all.
    pub fn end(self, accepted: f64, pause: f64) -> Run {
        Run {
            points: self.points.into(),
            end: Point { at: self.last_send, accepted },
            last_gap: self.last_gap,
            pause,
        }
    }
}

/// Sends that ended with the upstream refusing more.
#[derive(Debug)]
pub(super) struct Run {
    points: Vec<Point>,
    pub end: Point,
    /// The time between its last two sends, and so about how long ago one was last accepted.
    pub last_gap: f64,
    /// The seconds that the refusal asked for, or zero.
    pub pause: f64,
}

impl Run {
    pub fn start(&self) -> Point {
        self.points.first().copied().unwrap_or(self.end)
    }

    pub fn accepted(&self) -> f64 {
        self.end.accepted - self.start().accepted
    }

    /// The tokens missing, `ago` seconds before the end, from a bucket that was full at the start
    /// and refills at `rate`. That is the most by which sends outran the rate over any stretch.
    pub fn backlog(&self, rate: f64, ago: f64) -> f64 {
        let excess = |from: &Point| {
            self.end.accepted - from.accepted - rate * (self.end.at - ago - from.at).max(0.0)
        };
        self.points.iter().map(excess).fold(0.0, f64::max)
    }

    /// How many requests had been accepted before this time, within the run.
    pub fn accepted_before(&self, at: f64) -> f64 {
        let next = self.points.partition_point(|point| point.at < at);
        let Some(before) = next.checked_sub(1).map(|index| self.points[index]) else {
            return self.start().accepted;
        };
        let after = self.points.get(next).copied().unwrap_or(self.end);
        let share = ((at - before.at) / (after.at - before.at)).min(1.0);
        before.accepted + (after.accepted - before.accepted) * share
    }
}
