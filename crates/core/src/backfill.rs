//! Letting jobs pass one that does not fit yet, without ever delaying it for good.
//!
//! A blocked job reserves the moment at which enough running tasks will have ended. Another may
//! start before it if that one ends by then, or fits beside it then. Where time limits do not
//! tell that moment, the tasks that have run longest are taken to end first. Whatever passes is
//! younger than those, so the blocked job never comes to wait for it.

use qyard_model::ledger::{Job, Place};
use qyard_model::{Allocation, Demand, JobId, Time};

use crate::Core;
use crate::pool::Pool;

pub(crate) struct Reservation {
    pub(crate) job: JobId,
    demand: Demand,
    /// The latest that it starts, if time limits tell.
    pub(crate) at: Option<Time>,
    /// The running jobs whose end it waits for.
    pub(crate) waits_for: Vec<JobId>,
    /// What is free when they have ended.
    then: Pool,
}

struct Occupant<'a> {
    job: JobId,
    since: Time,
    until: Option<Time>,
    allocation: &'a Allocation,
}

impl Reservation {
    fn is_over_before(&self, end: Option<Time>) -> bool {
        self.at.zip(end).is_some_and(|(at, end)| end <= at)
    }

    pub(crate) fn allows(&self, allocation: &Allocation, end: Option<Time>) -> bool {
        self.is_over_before(end) || {
            let mut then = self.then.clone();
            then.take(allocation);
            then.place(&self.demand).is_ok()
        }
    }

    pub(crate) fn note_start(&mut self, allocation: &Allocation, end: Option<Time>) {
        if !self.is_over_before(end) {
            self.then.take(allocation);
        }
    }
}

pub(crate) fn latest_end(job: &Job, start: Time) -> Option<Time> {
    job.settings.time_limit.map(|limit| start + limit)
}

impl Core {
    /// `None` if no end of a job would let it start, as when work from outside holds its GPUs.
    pub(crate) fn reserve(&self, now: Time, job: &Job) -> Option<Reservation> {
        let mut occupants = self.occupants(now);
        let first_fit = |occupants: &mut dyn Iterator<Item = &Occupant>| {
            let (mut then, mut waits_for, mut at) = (self.lanes.free.clone(), Vec::new(), None);
            while then.place(&job.settings.demand).is_err() {
                let occupant = occupants.next()?;
                then.give(occupant.allocation);
                waits_for.push(occupant.job);
                at = occupant.until;
            }
            Some(Reservation { job: job.id, demand: job.settings.demand.clone(), at, waits_for, then })
        };
        occupants.sort_by_key(|occupant| occupant.until);
        first_fit(&mut occupants.iter().filter(|occupant| occupant.until.is_some())).or_else(|| {
            occupants.sort_by_key(|occupant| occupant.since);
            first_fit(&mut occupants.iter()).map(|reservation| Reservation { at: None, ..reservation })
        })
    }

    fn occupants(&self, now: Time) -> Vec<Occupant<'_>> {
        let occupants = self.lanes.iter().filter_map(|(_, lane)| {
            let span = &self.spans[lane.spans.first()?];
            let (since, is_counting) = match span.place {
                Place::Running { since, suspended, .. } => (since, !suspended),
                _ => (now, true),
            };
            let until = latest_end(&self.jobs[&span.job].job, since).filter(|_| is_counting);
            Some(Occupant {
                job: span.job,
                since,
                until: until.map(|until| until.max(now)),
                allocation: lane.allocation.as_ref()?,
            })
        });
        occupants.collect()
    }
}
