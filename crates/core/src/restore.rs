//! Building a core from the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use qyard_model::config::Config;
use qyard_model::ledger::{History, Snapshot};
use qyard_model::{Allocation, Capacity, Refusal, ShepherdId, Time};

use crate::caps::Party;
use crate::dependencies::Verdict;
use crate::lanes::{Booking, Lanes};
use crate::pool::Pool;
use crate::routing::Refused;
use crate::{Core, MIN_HORIZON};

impl Core {
    /// Every shepherd that the snapshot or `journals` names is taken as adopted. For each, the
    /// caller then reports its journal, and either `Report::Returned` or that it is gone.
    /// New shepherds get ids above those and above `last_shepherd`. `set_hosts` comes next.
    pub fn restore(
        now: Time,
        (config, capacity): (Arc<Config>, Arc<Capacity>),
        snapshot: Snapshot,
        journals: &[ShepherdId],
        last_shepherd: ShepherdId,
        history: &dyn History,
    ) -> Result<Self, Refusal> {
        let whole = Pool::new(capacity);
        let mut core = Self {
            config: config.clone(),
            users: Default::default(),
            routes: Default::default(),
            depth: crate::schedule::DEFAULT_DEPTH,
            gpu_watch: Default::default(),
            reservations: Default::default(),
            home: Default::default(),
            guests: Default::default(),
            listed: Default::default(),
            halted: false,
            signals_since: None,
            horizon: MIN_HORIZON,
            last_job: snapshot.last_job,
            jobs: Default::default(),
            guest_jobs: 0,
            spans: Default::default(),
            queued: Default::default(),
            ready: Default::default(),
            start_times: Default::default(),
            dependencies: Default::default(),
            lanes: Lanes::new(whole.clone(), config),
            whole,
            retire_at: None,
            parked: Vec::new(),
            changes: Vec::new(),
            dirty_jobs: Default::default(),
            dirty_spans: Default::default(),
            effects: Vec::new(),
        };
        core.lanes.skip_ids_up_to(last_shepherd);
        let holders = snapshot.spans.iter().filter_map(|span| span.place.shepherd());
        holders
            .filter(|lane| lane.is_local())
            .chain(journals.iter().copied())
            .for_each(|shepherd| core.lanes.adopt(shepherd));

        let stored: Vec<_> = snapshot.jobs.iter().map(|job| job.id).collect();
        for mut job in snapshot.jobs {
            // The spans count these in again.
            (job.tally.held, job.tally.queued, job.tally.running, job.tally.suspended) = (0, 0, 0, 0);
            core.admit(now, job);
        }
        core.restore_home(now, &snapshot.custody, &snapshot.spans);
        let mut bookings: BTreeMap<_, _> = snapshot.bookings.into_iter().collect();
        for span in snapshot.spans {
            if let Some(shepherd) = span.place.shepherd().filter(|lane| lane.is_local()) {
                let job = &core.jobs[&span.job].job;
                let asked = || Allocation { demand: job.settings.demand.clone(), ..Allocation::default() };
                let booking =
                    Booking { party: Party::of(job), allocation: bookings.remove(&shepherd).unwrap_or_else(asked) };
                core.lanes.update(shepherd, |lane| _ = lane.booking.get_or_insert(booking));
            }
            core.index_span(span);
        }

        // Normally none is decided, but a job that was set aside as damaged told no dependent.
        let mut decided = Vec::new();
        for (job, dependency) in snapshot.unmet {
            match core.verdict(dependency, history)? {
                Verdict::Pending => core.dependencies.insert(job, dependency),
                verdict => decided.push((job, dependency, verdict)),
            }
        }
        for (job, since) in snapshot.unrouted.into_iter().filter(|(job, _)| stored.binary_search(job).is_ok()) {
            core.routes.set_refused(job, Some(Refused { since, retry_at: now }));
        }
        core.restore_guests(snapshot.custody);
        stored.into_iter().for_each(|id| core.review(id));
        for (job, dependency, verdict) in decided {
            core.depend(now, job, vec![(dependency, verdict)]);
            core.touch(now, job);
        }
        Ok(core)
    }

    /// The shepherds that `restore` adopted.
    pub fn shepherds(&self) -> Vec<ShepherdId> {
        self.lanes.local().map(|(id, _)| id).collect()
    }
}
