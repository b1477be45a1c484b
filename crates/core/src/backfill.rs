//! Letting jobs pass one that does not fit yet, without ever delaying it for good.
//!
//! A blocked job reserves the moment at which enough running tasks will have ended. Another may
//! start before it if that one ends by then, or fits beside it then. Where time limits do not
//! tell that moment, the tasks that have run longest are taken to end first. Whatever passes is
//! younger than those, so the blocked job never comes to wait for it.

use qyard_model::ledger::{Job, Place};
use qyard_model::{Allocation, Demand, JobId, Time};

use crate::Core;
use crate::jobs::rank;
use crate::pool::{Pool, Shortage};
use crate::ready::Rank;

pub(crate) struct Reservation {
    pub(crate) rank: Rank,
    demand: Demand,
    /// The latest that it starts, if time limits tell.
    pub(crate) at: Option<Time>,
    /// The running jobs whose end it waits for.
    pub(crate) waits_for: Vec<JobId>,
    /// What is free when they have ended.
    then: Pool,
}

pub(crate) enum Denial<'a> {
    Short(Shortage),
    /// It fits, but would delay the job that has this.
    Reserved(&'a Reservation),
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

    fn allows(&self, allocation: &Allocation, end: Option<Time>) -> bool {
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
    /// What the job can have now without delaying those ahead of it.
    pub(crate) fn admit_now(&self, now: Time, job: &Job) -> Result<Allocation, Denial<'_>> {
        let (demand, end) = (&job.settings.demand, latest_end(job, now));
        let objection = |allocation: &Allocation| {
            self.reservations
                .iter()
                .take_while(|ahead| ahead.rank < rank(job))
                .find(|ahead| !ahead.allows(allocation, end))
        };
        let best = self.lanes.free.place(demand).map_err(Denial::Short)?;
        let Some(reservation) = objection(&best) else { return Ok(best) };
        // The card that suits it best may be the very one that is waited for.
        let (mut rest, mut tried) = (self.lanes.free.clone(), best);
        while let Some(gpu) = tried.gpus.first() {
            rest.barred_gpus.insert(gpu.uuid.clone());
            let Ok(other) = rest.place(demand) else { break };
            if objection(&other).is_none() {
                return Ok(other);
            }
            tried = other;
        }
        Err(Denial::Reserved(reservation))
    }

    /// A job that fits already, and is held up by another's reservation, reserves from when that ends.
    /// `None` if no end of a job would let it start, as when work from outside holds its GPUs.
    pub(crate) fn reserve(&self, now: Time, job: &Job, held_up_until: Option<Time>) -> Option<Reservation> {
        let mut occupants = self.occupants(now);
        let first_fit = |occupants: &mut dyn Iterator<Item = &Occupant>| {
            let (mut then, mut waits_for, mut at) = (self.lanes.free.clone(), Vec::new(), held_up_until);
            while then.place(&job.settings.demand).is_err() {
                let occupant = occupants.next()?;
                then.give(occupant.allocation);
                waits_for.push(occupant.job);
                at = occupant.until;
            }
            Some(Reservation { rank: rank(job), demand: job.settings.demand.clone(), at, waits_for, then })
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
