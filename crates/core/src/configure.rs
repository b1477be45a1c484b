//! Changing the configuration under waiting and running jobs, and telling how its queues stand.

use std::collections::BTreeMap;
use std::sync::Arc;

use qyard_model::api::QueueLoad;
use qyard_model::config::{Config, Per, Problem, Section};
use qyard_model::units::counted;
use qyard_model::{Capacity, GroupId, JobId, QueueId, UserId};

use crate::Core;
use crate::caps::Party;
use crate::pool::Pool;

impl Core {
    /// A queue with unfinished jobs can neither go, nor change between running them and passing them on.
    pub fn objections_to(&self, new: &Config) -> Vec<Problem> {
        let objection = |(id, load): (QueueId, QueueLoad)| {
            let old = self.config.queues.get(&id)?;
            let (key, change) = match new.queues.get(&id) {
                None => (None, "be deleted"),
                Some(new) if new.kind() != old.kind() => {
                    (new.pipe.as_ref().or(old.pipe.as_ref()).map(|_| "destinations"), "change its kind")
                }
                Some(_) => return None,
            };
            let jobs = counted(load.unfinished_jobs, "unfinished job");
            let message = format!("it cannot {change} while it has {jobs}; close it, and move or wait for them");
            Some(Problem::new(&Section::Queue(old.name.clone()), key, message))
        };
        self.queue_loads().into_iter().filter_map(objection).collect()
    }

    /// Running tasks go on even if they are now over a limit, and jobs keep the terms that they were admitted on.
    pub fn configure(&mut self, config: Arc<Config>, capacity: Arc<Capacity>) {
        self.whole = Pool::new(capacity);
        self.lanes.reset(self.whole.clone(), config.clone());
        self.lanes.free.barred_gpus.clone_from(&self.gpu_watch.busy);

        self.config = config;
        (self.ready, self.reservations, self.listed) = Default::default();
        self.configure_home();
        self.jobs.values_mut().for_each(|entry| (entry.is_listed, entry.is_counted) = (false, false));
        let mut ids = Vec::from_iter(self.jobs.keys().copied());
        ids.sort_unstable();
        ids.into_iter().for_each(|id| self.review(id));
        // What was granted ahead would start on the old terms.
        for shepherd in self.lanes.quick() {
            self.recall(shepherd);
        }
    }

    /// Derives a job's standing afresh, and has it written only if that is news.
    pub(crate) fn review(&mut self, id: JobId) {
        let standing = |core: &Self| (core.jobs[&id].job.state, core.jobs[&id].job.reason);
        let before = standing(self);
        self.refresh(id);
        if standing(self) != before {
            self.dirty_jobs.insert(id);
        }
    }

    pub fn queue_loads(&self) -> BTreeMap<QueueId, QueueLoad> {
        let mut loads = BTreeMap::<_, QueueLoad>::new();
        for job in self.jobs.values().map(|entry| &entry.job).filter(|job| !job.state.is_final()) {
            let load = loads.entry(job.queue).or_default();
            load.unfinished_jobs += 1;
            load.running_tasks += u64::from(job.tally.running + job.tally.suspended);
            load.waiting_tasks += u64::from(job.tally.queued + job.tally.held);
        }
        loads
    }

    /// Each limit on a sum that a user's job in the queue would meet, with how much of it is taken.
    pub fn describe_caps(&self, queue: QueueId, owner: UserId, group: GroupId) -> Vec<String> {
        let tabs = &self.lanes.tabs;
        let whose = |per| match per {
            Per::User => " for you",
            Per::Group => " for yours",
            Per::Total => "",
        };
        tabs.of(Party { queue, owner, group, is_guest: false })
            .map(|(tab, cap)| tabs.describe(tab) + whose(cap.per))
            .collect()
    }
}
