//! A slow check that the indexes agree with the records, for simulations.

use std::collections::{BTreeMap, BTreeSet};

use qyard_model::ledger::Place;
use qyard_model::{Tally, Tasks, Time};

use crate::Core;
use crate::arena::Arena;
use crate::caps::{Party, Tabs};
use crate::ready::Gate;

impl Core {
    /// After a pass, no job may be left parked at a gate that has room for it.
    ///
    /// # Panics
    /// If the core has a bug.
    pub fn check_none_is_overlooked(&self, now: Time) {
        // One that is awake may be the one that is to wake the next.
        let asleep = Arena::BOTH.into_iter().map(|arena| &self.ready[arena]).filter(|ready| ready.first().is_none());
        for (gate, first) in asleep.flat_map(|ready| ready.kept_out()).filter(|(gate, _)| **gate != Gate::Reserved) {
            assert!(self.admit_now(now, &self.jobs[&first.job()].job).is_err(), "{first:?} is overlooked at {gate:?}");
        }
    }

    /// # Panics
    /// If the core has a bug.
    pub fn check_invariants(&self) {
        let mut lane_tasks = BTreeMap::new();
        for (id, entry) in &self.jobs {
            let Tally { succeeded, failed, cancelled, .. } = entry.job.tally;
            let mut tally = Tally { succeeded, failed, cancelled, ..Tally::default() };
            let mut next_free = 0;
            for (span, _) in self.spans_within(*id, Tasks::ALL) {
                assert!(span.tasks.first >= next_free, "spans of job {id} overlap");
                next_free = span.tasks.last + 1;
                *tally.of(span.place.state()) += span.tasks.count();
                assert_eq!(self.queued.contains(&span.key()), span.place == Place::Queued);
                if let Some(shepherd) = span.place.shepherd() {
                    *lane_tasks.entry(shepherd).or_insert(0) += span.tasks.count();
                }
            }
            assert_eq!(tally, entry.job.tally, "tally of job {id}");
            assert_eq!(entry.job.state.is_final(), tally.unfinished() == 0, "state of job {id}");
        }
        let mut cpus = 0;
        for (id, lane) in self.lanes.iter() {
            assert_eq!(lane.tasks, lane_tasks.remove(&id).unwrap_or(0), "tasks of {id:?}");
            if id.is_local() {
                assert!(lane.tasks <= qyard_model::shepherd::WINDOW, "{id:?} holds more than its journal can");
                cpus += lane.booked().map_or(0, |booking| booking.allocation.demand.cpus);
            }
        }
        assert!(lane_tasks.is_empty(), "tasks are granted to no lane");
        assert_eq!(cpus, self.cpus_in_use());

        let listed = self.jobs.iter().filter(|(_, entry)| entry.is_listed).map(|(id, _)| *id);
        let ready = Arena::BOTH.into_iter().flat_map(|arena| self.ready[arena].all());
        assert_eq!(BTreeSet::from_iter(ready.map(|(rank, _)| rank.job())), listed.collect());
        let mut tabs = Tabs::new(self.config.clone());
        let unfinished = || self.jobs.values().map(|entry| &entry.job).filter(|job| !job.state.is_final());
        unfinished().for_each(|job| tabs.count_job(Party::of(job), 1));
        for booking in self.lanes.iter().filter_map(|(_, lane)| lane.booked()) {
            tabs.count_task(booking.party, &booking.allocation.demand, 1);
        }
        for (tab, cap) in unfinished().flat_map(|job| tabs.of(Party::of(job))) {
            assert_eq!(tabs.taken(tab), self.lanes.tabs.taken(tab), "the sum under {cap:?}");
        }
    }
}
