//! A lane's jobs by account and route, so that a limit on one group does not hold up the others.

use std::collections::VecDeque;

use doggedly_core::Tick;
use doggedly_core::guards::Usage;

use crate::scheduler::{Job, Place};

/// Past the jobs that a limit holds, it looks this many fetches ahead for others...
const LOOK_AHEAD: usize = 16;
/// ...unless they are of more accounts and routes than this.
const MOST_GROUPS: usize = 16;
const MOST_BOOKMARKS: usize = 16;

/// A place further on in the input, and the group that is expected there.
#[derive(Clone, Copy, Debug)]
struct Bookmark {
    place: Place,
    usage: Usage,
}

#[derive(Debug)]
pub(in crate::scheduler) struct Groups<T> {
    /// For each group that has any, the jobs whose turn came while it was held.
    lines: VecDeque<VecDeque<Job<T>>>,
    has_grown: bool,
    /// The account and route of the first job, and whether any other has had different ones.
    first_usage: Option<Usage>,
    is_mixed: bool,
    /// The upstream names buckets, which may be as narrow as one resource.
    pub by_resource: bool,
    /// In a sorted input, the other groups may begin further on than it can look ahead.
    bookmarks: Vec<Bookmark>,
}

impl<T> Groups<T> {
    pub fn new() -> Self {
        let (lines, bookmarks) = Default::default();
        let (has_grown, first_usage, is_mixed, by_resource) = Default::default();
        Self { lines, has_grown, first_usage, is_mixed, by_resource, bookmarks }
    }

    pub fn note(&mut self, job: &Job<T>) {
        let first = *self.first_usage.get_or_insert(job.work.usage);
        self.is_mixed |= self.group(first) != self.group(job.work.usage);
    }

    fn group(&self, usage: Usage) -> (u32, u32, u32) {
        (usage.account, usage.route, if self.by_resource { usage.resource } else { 0 })
    }

    fn line_of(&self, usage: Usage) -> Option<usize> {
        self.lines.iter().position(|line| self.group(line[0].work.usage) == self.group(usage))
    }

    fn length(&self, usage: Usage) -> usize {
        self.line_of(usage).map_or(0, |line| self.lines[line].len())
    }

    /// The jobs that could go next, one of each group. None if there is no telling without a look.
    /// `buffer` is how many jobs a fetch brings.
    pub fn usages(&self, buffer: usize) -> impl Iterator<Item = Usage> {
        let is_mixed = self.is_mixed || self.by_resource;
        let is_full = self.lines.len() > MOST_GROUPS || self.is_long(buffer);
        let only = self.first_usage.filter(|_| !is_mixed && self.is_empty());
        let lines = self.lines.iter().filter(move |_| is_full || !is_mixed);
        lines.map(|line| line[0].work.usage).chain(only)
    }

    fn is_long(&self, buffer: usize) -> bool {
        self.lines.iter().map(VecDeque::len).sum::<usize>() > LOOK_AHEAD * buffer
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn set_aside(&mut self, job: Job<T>) {
        self.has_grown = true;
        match self.line_of(job.work.usage) {
            // A job that has had its turn does not wait behind all that were looked past, but
            // neither does it take every risk.
            Some(index) if job.progress.attempts + job.refusals > 0 => {
                let line = &mut self.lines[index];
                line.insert(
                    line.len().min(16 * (job.progress.attempts + job.refusals) as usize),
                    job,
                )
            }
            Some(index) => self.lines[index].push_back(job),
            None => self.lines.push_front([job].into()),
        }
    }

    /// Whether a job was set aside since this was last asked, so that the next is worth a look.
    pub fn has_grown(&mut self) -> bool {
        std::mem::take(&mut self.has_grown)
    }

    /// A job that was set aside and may go now, from each group in turn, or else when to ask again.
    pub fn take(
        &mut self,
        mut held_until: impl FnMut(Usage) -> Option<Tick>,
    ) -> Result<Job<T>, Tick> {
        let mut soonest = Tick::NEVER;
        let is_free = |line: &VecDeque<Job<T>>| {
            held_until(line[0].work.usage).map(|until| soonest = soonest.min(until)).is_none()
        };
        let free = self.lines.iter().position(is_free);
        let mut line = free.and_then(|index| self.lines.remove(index)).ok_or(soonest)?;
        let job = line.pop_front().expect("no line is empty");
        self.lines.extend((!line.is_empty()).then_some(line));
        Ok(job)
    }

    /// Remembers where the jobs of a sample were, unless earlier ones are still of use.
    pub fn bookmark(&mut self, sample: &[Job<T>]) {
        let marks = sample.iter().map(|job| Bookmark { place: job.place, usage: job.work.usage });
        self.bookmarks.extend(marks.take(MOST_BOOKMARKS.saturating_sub(self.bookmarks.len())));
    }

    /// If it can look no further ahead, where to find jobs for a group that is running out. The
    /// furthest place comes first, since what follows it is the start of the next group.
    pub fn take_bookmark(&mut self, buffer: usize) -> Option<Place> {
        if !self.is_mixed || self.lines.len() > MOST_GROUPS || !self.is_long(buffer) {
            return None;
        }
        let marks = self.bookmarks.iter().enumerate();
        let wanted = marks.filter(|(_, mark)| self.length(mark.usage) <= buffer / 2);
        let (index, _) = wanted.max_by_key(|(_, mark)| mark.place)?;
        Some(self.bookmarks.swap_remove(index).place)
    }

    /// Takes in the jobs that followed a bookmark. The next from there wait for the longest line
    /// that these have joined, so no line grows without bound.
    pub fn extend(&mut self, jobs: Vec<Job<T>>) {
        let place = jobs.iter().map(|job| job.place).max();
        let usages: Vec<_> = jobs.iter().map(|job| job.work.usage).collect();
        jobs.into_iter().for_each(|job| self.set_aside(job));
        let usage = usages.into_iter().max_by_key(|usage| self.length(*usage));
        self.bookmarks.extend(place.zip(usage).map(|(place, usage)| Bookmark { place, usage }));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Job<T>> + use<T> {
        std::mem::take(&mut self.lines).into_iter().flatten()
    }
}
