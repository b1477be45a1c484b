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
pub(crate) type Turn = (Reverse<i32>, JobId);

/// The priority of its queue, and its age.
pub(crate) type Seniority = (Reverse<i32>, JobId);

/// Sorts by line, which is not the order of turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) line: Line,
    pub(crate) turn: Turn,
}

impl Rank {
    pub(crate) fn job(self) -> JobId {
        self.turn.1
    }

    pub(crate) fn all_of(line: Line) -> RangeInclusive<Self> {
        Self { line, turn: (Reverse(i32::MAX), JobId::MIN) }..=Self { line, turn: (Reverse(i32::MIN), JobId::MAX) }
    }

    /// What it is compared by while it heads its line.
    pub(crate) fn seniority(self) -> Seniority {
        (self.line.0, self.job())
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
        self.heads.first().map(|(_, job)| *job)
    }
}
