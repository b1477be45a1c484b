//! A slow check that the indexes agree with the records, for simulations.

use std::collections::BTreeMap;

use qyard_model::ledger::Place;
use qyard_model::{Tally, Tasks};

use crate::Core;

impl Core {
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
            assert!(lane.tasks <= qyard_model::shepherd::WINDOW, "{id:?} holds more than its journal can");
            cpus += lane.booked().map_or(0, |allocation| allocation.demand.cpus);
        }
        assert!(lane_tasks.is_empty(), "tasks are granted to no lane");
        assert_eq!(cpus, self.cpus_in_use());
    }
}
