//! The jobs that wait for nothing but resources, grouped by what they ask for.
//!
//! If one job of a group does not fit then none does, so a pass looks at groups and not at jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Excluded, Unbounded};

use qyard_model::{Demand, JobId};

/// The lower rank starts first.
pub(crate) type Rank = (Reverse<i32>, JobId);

#[derive(Default)]
pub(crate) struct Ready {
    groups: BTreeMap<Demand, BTreeSet<Rank>>,
    /// The first of each group.
    heads: BTreeSet<Rank>,
}

impl Ready {
    pub(crate) fn set(&mut self, demand: &Demand, rank: Rank, is_ready: bool) {
        let group = self.groups.entry(demand.clone()).or_default();
        let old_head = group.first().copied();
        if is_ready {
            group.insert(rank)
        } else {
            group.remove(&rank)
        };
        let head = group.first().copied();
        if head != old_head {
            old_head.iter().for_each(|old| _ = self.heads.remove(old));
            self.heads.extend(head);
        }
        if head.is_none() {
            self.groups.remove(demand);
        }
    }

    pub(crate) fn head_after(&self, rank: Option<Rank>) -> Option<Rank> {
        self.heads.range((rank.map_or(Unbounded, Excluded), Unbounded)).next().copied()
    }

    pub(crate) fn in_group_from(&self, demand: &Demand, from: Bound<Rank>) -> Option<Rank> {
        self.groups.get(demand)?.range((from, Unbounded)).next().copied()
    }

    pub(crate) fn demands(&self) -> impl Iterator<Item = &Demand> {
        self.groups.keys()
    }

    /// This walks them, so it is for a person's question and not for a pass.
    pub(crate) fn count_before(&self, rank: Rank) -> usize {
        self.groups.values().map(|group| group.range(..rank).count()).sum()
    }
}
