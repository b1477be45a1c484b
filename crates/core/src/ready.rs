//! The jobs that wait for nothing but CPUs, in the order in which they are to start.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use qyard_model::JobId;

/// The lower rank starts first.
pub(crate) type Rank = (Reverse<i32>, JobId);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listing {
    pub(crate) cpus: u32,
    pub(crate) priority: i32,
}

#[derive(Default)]
pub(crate) struct Ready {
    by_cpus: BTreeMap<u32, BTreeSet<Rank>>,
}

impl Ready {
    pub(crate) fn insert(&mut self, job: JobId, listing: Listing) {
        self.by_cpus.entry(listing.cpus).or_default().insert((Reverse(listing.priority), job));
    }

    pub(crate) fn remove(&mut self, job: JobId, listing: Listing) {
        let ranks = self.by_cpus.get_mut(&listing.cpus).expect("a listed job has its shape");
        ranks.remove(&(Reverse(listing.priority), job));
        if ranks.is_empty() {
            self.by_cpus.remove(&listing.cpus);
        }
    }

    /// The next job among those that `capacity` could ever hold.
    pub(crate) fn first(&self, capacity: u32) -> Option<JobId> {
        self.by_cpus.range(..=capacity).filter_map(|(_, ranks)| ranks.first()).min().map(|(_, job)| *job)
    }
}
