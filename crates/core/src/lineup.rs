//! The order in which jobs get their turn.
//!
//! Jobs of a higher queue come first. Within one priority of queues, each user's jobs form a line,
//! by their own priority and then by age, and of the jobs that head the lines the oldest goes.
//! So a user's priorities order that user's jobs and pass nobody else's.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use qyard_model::{JobId, UserId};

pub(crate) type Line = (Reverse<i32>, UserId);
/// A place within a line.
pub(crate) type Turn = (Reverse<i32>, Age);

/// The priority of its queue, and its age.
pub(crate) type Seniority = (Reverse<i32>, Age);

/// A job's id, in a form that sorts a guest after the host's own jobs that came before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Age(i64);

impl Age {
    pub(crate) const MIN: Self = Self(0);
    const MAX: Self = Self(i64::MAX);
    /// Room for the guests between two of the host's own jobs.
    const SHIFT: u32 = 28;

    pub(crate) fn of(job: JobId) -> Self {
        Self(if job.is_guest() { job.0 - JobId::FIRST_GUEST.0 } else { job.0 << Self::SHIFT })
    }

    pub(crate) fn job(self) -> JobId {
        let is_own = self.0.trailing_zeros() >= Self::SHIFT;
        JobId(if is_own { self.0 >> Self::SHIFT } else { self.0 + JobId::FIRST_GUEST.0 })
    }

    pub(crate) fn next_guest(last_own: JobId, last_guest: JobId) -> JobId {
        let next = Self::of(last_own).0.max(Self::of(last_guest.max(JobId::FIRST_GUEST)).0) + 1;
        Self(next + i64::from(next.trailing_zeros() >= Self::SHIFT)).job()
    }
}

/// Sorts by line, which is not the order of turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) line: Line,
    pub(crate) turn: Turn,
}

impl Rank {
    pub(crate) fn job(self) -> JobId {
        self.turn.1.job()
    }

    pub(crate) fn all_of(line: Line) -> RangeInclusive<Self> {
        Self { line, turn: (Reverse(i32::MAX), Age::MIN) }..=Self { line, turn: (Reverse(i32::MIN), Age::MAX) }
    }

    /// What it is compared by while it heads its line.
    pub(crate) fn seniority(self) -> Seniority {
        (self.line.0, self.turn.1)
    }

    pub(crate) fn is_ahead_of(self, other: Self) -> bool {
        if self.line == other.line { self.turn < other.turn } else { self.seniority() < other.seniority() }
    }
}

#[derive(Default)]
pub(crate) struct Lineup {
    ranks: BTreeSet<Rank>,
    /// The seniority of the first of each line.
    heads: BTreeSet<Seniority>,
}

impl Lineup {
    pub(crate) fn set(&mut self, rank: Rank, is_in: bool) {
        let head = |ranks: &BTreeSet<Rank>| ranks.range(Rank::all_of(rank.line)).next().map(|head| head.seniority());
        head(&self.ranks).into_iter().for_each(|old| _ = self.heads.remove(&old));
        if is_in {
            self.ranks.insert(rank)
        } else {
            self.ranks.remove(&rank)
        };
        self.heads.extend(head(&self.ranks));
    }

    pub(crate) fn first(&self) -> Option<JobId> {
        self.heads.first().map(|(_, age)| age.job())
    }
}
