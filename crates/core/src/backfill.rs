//! Whether a job may start now, and letting jobs pass one that may not without delaying it for good.
//!
//! A blocked job reserves the moment at which enough running tasks will have ended. Another may
//! start before it if that one ends by then, or fits beside it then. Where time limits do not
//! tell that moment, the tasks that have run longest are taken to end first. Whatever passes is
//! younger than those, so the blocked job never comes to wait for it.
//!
//! A job that a cap blocks reserves only under the caps that have blocked it, so that it keeps no
//! CPU from anyone else. Nothing is reserved on the end of a suspended task, which may never come.

use std::collections::VecDeque;

use qyard_model::ledger::{Job, Place};
use qyard_model::{Allocation, Demand, JobId, Time};

use crate::Core;
use crate::caps::{Party, Tab};
use crate::lineup::Rank;
use crate::pool::{Pool, Shortage};
use crate::ready::Gate;

pub(crate) struct Reservation {
    pub(crate) rank: Rank,
    demand: Demand,
    /// The latest that it starts, if time limits tell.
    pub(crate) at: Option<Time>,
    /// The running jobs whose end it waits for.
    pub(crate) waits_for: Vec<JobId>,
    /// What is free of the host when they have ended. `None` if it is under caps alone.
    then: Option<Pool>,
    /// What it will leave over under its caps.
    spare: Vec<(Tab, i64)>,
}

/// What a reservation is made on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Caps,
    /// And the caps too.
    Host,
}

pub(crate) struct Denial {
    pub(crate) gate: Gate,
    /// If it fits: the job that it would delay, and the latest that this one starts.
    pub(crate) delays: Option<(JobId, Option<Time>)>,
}

impl From<Gate> for Denial {
    fn from(gate: Gate) -> Self {
        Self { gate, delays: None }
    }
}

#[derive(Clone)]
pub(crate) struct Occupant {
    pub(crate) job: JobId,
    pub(crate) party: Party,
    pub(crate) since: Time,
    pub(crate) until: Option<Time>,
    pub(crate) is_suspended: bool,
    pub(crate) allocation: Allocation,
}

impl Reservation {
    fn is_over_before(&self, end: Option<Time>) -> bool {
        self.at.zip(end).is_some_and(|(at, end)| end <= at)
    }

    fn denial(&self, gate: Gate) -> Denial {
        Denial { gate, delays: Some((self.rank.job(), self.at)) }
    }

    fn allows(&self, allocation: &Allocation, charges: &[(Tab, i64)], end: Option<Time>) -> bool {
        let is_spare = |(tab, amount): &(Tab, i64)| self.spare.iter().all(|(own, spare)| own != tab || amount <= spare);
        let fits_beside = |then: &Pool| {
            let mut then = then.clone();
            then.take(allocation);
            then.place(&self.demand).is_ok()
        };
        self.is_over_before(end) || (charges.iter().all(is_spare) && self.then.as_ref().is_none_or(fits_beside))
    }

    fn add_spare(&mut self, charges: impl Iterator<Item = (Tab, i64)>) {
        for (tab, amount) in charges {
            self.spare.iter_mut().filter(|(own, _)| *own == tab).for_each(|(_, spare)| *spare += amount);
        }
    }

    pub(crate) fn note_start(&mut self, allocation: &Allocation, charges: &[(Tab, i64)], end: Option<Time>) {
        if !self.is_over_before(end) {
            self.then.iter_mut().for_each(|then| then.take(allocation));
            self.add_spare(charges.iter().map(|(tab, amount)| (*tab, -amount)));
        }
    }

    /// What it would still be blocked by.
    fn lack(&self) -> Option<Gate> {
        let cap = self.spare.iter().find(|(_, spare)| *spare < 0).map(|(tab, _)| Gate::Cap(*tab));
        cap.or_else(|| self.then.as_ref()?.place(&self.demand).err().map(Gate::Short))
    }
}

pub(crate) fn latest_end(job: &Job, start: Time) -> Option<Time> {
    job.settings.time_limit.map(|limit| start + limit)
}

impl Core {
    /// The gate that no end of a task would open.
    pub(crate) fn bar_to(&self, party: Party) -> Option<Gate> {
        if self.config.queues.get(&party.queue).is_none_or(|queue| queue.is_paused) {
            return Some(Gate::Queue(party.queue));
        }
        self.users.bar_to(party.owner).map(|_| Gate::User(party.owner))
    }

    /// What the job can have now without delaying those ahead of it.
    pub(crate) fn admit_now(&self, now: Time, job: &Job) -> Result<Allocation, Denial> {
        let (party, demand, tabs) = (Party::of(job), &job.settings.demand, &self.lanes.tabs);
        if let Some(gate) = self.bar_to(party).or_else(|| tabs.first_full(party, demand).map(Gate::Cap)) {
            return Err(gate.into());
        }
        let (rank, end, charges) = (self.rank(job), latest_end(job, now), Vec::from_iter(tabs.charges(party, demand)));
        for &(tab, amount) in &charges {
            let waiting =
                self.ready.first_at(&Gate::Cap(tab)).map(Rank::job).into_iter().chain(self.ready.first_back_for(tab));
            let claimants = waiting.map(|id| &self.jobs[&id].job).filter(|other| self.rank(other).is_ahead_of(rank));
            // Only one that waits for the end of a task, so that no two can wait for each other.
            let is_short = |other: &&Job| tabs.first_full(Party::of(other), &other.settings.demand).is_some();
            let mut claims = claimants.filter(is_short).filter_map(|other| self.reserve(now, other, None, Scope::Caps));
            if let Some(claim) = claims.find(|claim| !claim.allows(&Allocation::default(), &[(tab, amount)], end)) {
                return Err(claim.denial(Gate::Cap(tab)));
            }
        }

        let objection = |allocation: &Allocation| {
            let mut ahead = self.reservations.iter().filter(|ahead| ahead.rank.is_ahead_of(rank));
            ahead.find(|ahead| !ahead.allows(allocation, &charges, end))
        };
        let best = self.lanes.free.place(demand).map_err(Gate::Short)?;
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
        Err(reservation.denial(Gate::Reserved))
    }

    /// Whether the end of such a task makes room for those that wait at the gate.
    pub(crate) fn eases(&self, party: Party, demand: &Demand, gate: &Gate) -> bool {
        let extras = demand.extras();
        match gate {
            Gate::Queue(_) | Gate::User(_) | Gate::Short(Shortage::Class(_)) => false,
            Gate::Cap(tab) => self.lanes.tabs.charges(party, demand).any(|(own, _)| own == *tab),
            Gate::Short(Shortage::Resource(name)) => extras.resources.contains_key(name),
            Gate::Short(Shortage::Gpus) => extras.gpu_thousandths > 0,
            Gate::Short(Shortage::Memory) => extras.memory_bytes > 0,
            Gate::Short(Shortage::Cores) => extras.pin,
            Gate::Short(Shortage::Cpus) | Gate::Reserved => true,
        }
    }

    /// A job that fits already, and is held up by another's reservation, reserves from when that ends.
    /// `None` if no end of a job would let it start, as when work from outside holds its GPUs.
    pub(crate) fn reserve(
        &self,
        now: Time,
        job: &Job,
        held_up_until: Option<Time>,
        scope: Scope,
    ) -> Option<Reservation> {
        let (tabs, demand) = (&self.lanes.tabs, &job.settings.demand);
        let first_fit = |mut occupants: VecDeque<&Occupant>| {
            let charges = tabs.charges(Party::of(job), demand);
            let mut new = Reservation {
                rank: self.rank(job),
                demand: demand.clone(),
                at: held_up_until,
                waits_for: Vec::new(),
                then: (scope == Scope::Host).then(|| self.lanes.free.clone()),
                spare: charges.map(|(tab, amount)| (tab, tabs.room(tab) - amount)).collect(),
            };
            let count_out = |new: &mut Reservation, gone: &Occupant| {
                new.then.iter_mut().for_each(|then| then.give(&gone.allocation));
                new.add_spare(tabs.charges(gone.party, &gone.allocation.demand));
            };
            while let Some(gate) = new.lack() {
                let next = occupants.iter().position(|next| self.eases(next.party, &next.allocation.demand, &gate));
                let occupant = occupants.remove(next?)?;
                count_out(&mut new, occupant);
                new.waits_for.push(occupant.job);
                new.at = new.at.max(occupant.until);
            }
            for other in occupants {
                if new.is_over_before(other.until) {
                    count_out(&mut new, other);
                }
            }
            Some(new)
        };
        let mut occupants = self.occupants(now);
        occupants.retain(|occupant| !occupant.is_suspended);
        occupants.sort_by_key(|occupant| occupant.until);
        first_fit(occupants.iter().filter(|occupant| occupant.until.is_some()).collect()).or_else(|| {
            occupants.sort_by_key(|occupant| occupant.since);
            occupants.iter_mut().for_each(|occupant| occupant.until = None);
            first_fit(occupants.iter().collect()).map(|reservation| Reservation { at: None, ..reservation })
        })
    }

    pub(crate) fn occupants(&self, now: Time) -> Vec<Occupant> {
        let occupants = self.lanes.iter().filter_map(|(_, lane)| {
            let (span, booking) = (&self.spans[lane.spans.first()?], lane.booked()?);
            let (since, is_suspended) = match span.place {
                Place::Running { since, suspended, .. } => (since, suspended),
                _ => (now, false),
            };
            let until =
                latest_end(&self.jobs[&span.job].job, since).filter(|_| !is_suspended).map(|until| until.max(now));
            Some(Occupant {
                job: span.job,
                party: booking.party,
                since,
                until,
                is_suspended,
                allocation: booking.allocation.clone(),
            })
        });
        occupants.collect()
    }
}
