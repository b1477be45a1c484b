//! Whether a job may start now, and letting jobs pass one that may not without delaying it for good.
//!
//! A blocked job reserves the moment at which enough running tasks will have ended. Another may
//! start before it if that one ends by then, or fits beside it then. Where time limits do not
//! tell that moment, the tasks that have run longest are taken to end first. Whatever passes is
//! younger than those, so the blocked job never comes to wait for it.
//!
//! A job that a cap blocks reserves only under the caps that have blocked it, so that it keeps no
//! CPU from anyone else. Nothing is reserved on the end of a suspended task, which may never come.

use std::collections::{BTreeSet, VecDeque};

use qyard_model::ledger::{Job, Place};
use qyard_model::{Allocation, Demand, HostId, JobId, ShepherdId, Time};

use crate::Core;
use crate::arena::Arena;
use crate::caps::{Party, Tab};
use crate::lanes::Lane;
use crate::lineup::Rank;
use crate::pool::{Pool, Shortage};
use crate::ready::Gate;

/// With more tasks than this under a cap, none passes a job that waits at it. One of so many will
/// soon end, so little room stands idle, and weighing them all for each job would cost too much.
const MOST_WEIGHED: usize = 500;

pub(crate) struct Reservation {
    pub(crate) rank: Rank,
    demand: Demand,
    /// The latest that it starts, if time limits tell.
    pub(crate) at: Option<Time>,
    /// The running jobs whose end it waits for.
    pub(crate) waits_for: Vec<JobId>,
    /// What is free of the host when they have ended. `None` if it is under caps alone.
    then: Option<Pool>,
    /// The host, for a job of a cluster queue.
    pub(crate) host: Option<HostId>,
    /// What it will leave over under its caps.
    spare: Vec<(Tab, i64)>,
}

/// What a reservation is made on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Caps,
    /// And the caps too. For a job of a cluster queue, whichever host suits best.
    Host,
    Room(HostId),
}

/// What a task is given, and on which host if it is of a cluster queue.
#[derive(Default)]
pub(crate) struct Placement {
    pub(crate) host: Option<HostId>,
    pub(crate) allocation: Allocation,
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

    pub(crate) fn denial(&self, gate: Gate) -> Denial {
        Denial { gate, delays: Some((self.rank.job(), self.at)) }
    }

    fn allows(&self, Placement { host, allocation }: &Placement, charges: &[(Tab, i64)], end: Option<Time>) -> bool {
        let is_spare = |(tab, amount): &(Tab, i64)| self.spare.iter().all(|(own, spare)| own != tab || amount <= spare);
        let fits_beside = |then: &Pool| {
            let mut then = then.clone();
            then.take(allocation);
            then.place(&self.demand).is_ok()
        };
        self.is_over_before(end)
            || (charges.iter().all(is_spare)
                && self.then.as_ref().filter(|_| self.host == *host).is_none_or(fits_beside))
    }

    fn add_spare(&mut self, charges: impl Iterator<Item = (Tab, i64)>) {
        for (tab, amount) in charges {
            self.spare.iter_mut().filter(|(own, _)| *own == tab).for_each(|(_, spare)| *spare += amount);
        }
    }

    pub(crate) fn note_start(
        &mut self,
        Placement { host, allocation }: &Placement,
        charges: &[(Tab, i64)],
        end: Option<Time>,
    ) {
        if !self.is_over_before(end) {
            self.then.iter_mut().filter(|_| self.host == *host).for_each(|then| then.take(allocation));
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
    pub(crate) fn admit_now(&self, now: Time, job: &Job) -> Result<Placement, Denial> {
        let (arena, ready) = (self.arena(job.queue), &self.ready[self.arena(job.queue)]);
        let (party, demand, tabs) = (Party::of(job), &job.settings.demand, &self.lanes.tabs);
        if let Some(gate) = self.bar_to(party).or_else(|| tabs.first_full(party, demand).map(Gate::Cap)) {
            return Err(gate.into());
        }
        let (rank, end, charges) = (self.rank(job), latest_end(job, now), Vec::from_iter(tabs.charges(party, demand)));
        for &(tab, amount) in &charges {
            let waiting = ready.first_at(&Gate::Cap(tab)).map(Rank::job).into_iter().chain(ready.first_back_for(tab));
            let claimants = waiting.map(|id| &self.jobs[&id].job).filter(|other| self.rank(other).is_ahead_of(rank));
            // Only one that waits for the end of a task, so that no two can wait for each other.
            let is_short = |other: &&Job| tabs.first_full(Party::of(other), &other.settings.demand).is_some();
            for other in claimants.filter(is_short) {
                if self.is_crowded(tab) {
                    return Err(Denial { gate: Gate::Cap(tab), delays: Some((other.id, None)) });
                }
                let claim = self.reserve(now, other, None, Scope::Caps);
                if let Some(claim) = claim.filter(|claim| !claim.allows(&Placement::default(), &[(tab, amount)], end)) {
                    return Err(claim.denial(Gate::Cap(tab)));
                }
            }
        }

        let objection = |placement: &Placement| {
            let mut ahead = self.reservations[arena].iter().filter(|ahead| ahead.rank.is_ahead_of(rank));
            ahead.find(|ahead| !ahead.allows(placement, &charges, end))
        };
        if arena == Arena::Cluster {
            return self.place_on_a_host(job, objection);
        }
        let here = |allocation| Placement { host: None, allocation };
        let best = self.lanes.free.place(demand).map(here).map_err(Gate::Short)?;
        let Some(reservation) = objection(&best) else { return Ok(best) };
        // The card that suits it best may be the very one that is waited for.
        let (mut rest, mut tried) = (self.lanes.free.clone(), best);
        while let Some(gpu) = tried.allocation.gpus.first() {
            rest.barred_gpus.insert(gpu.uuid.clone());
            let Ok(other) = rest.place(demand).map(here) else { break };
            if objection(&other).is_none() {
                return Ok(other);
            }
            tried = other;
        }
        Err(reservation.denial(Gate::Reserved))
    }

    fn is_crowded(&self, tab: Tab) -> bool {
        self.lanes.charged_to(tab).len() > MOST_WEIGHED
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
        if scope == Scope::Host && self.arena(job.queue) == Arena::Cluster {
            return self.reserve_a_host(now, job, held_up_until);
        }
        let (tabs, demand) = (&self.lanes.tabs, &job.settings.demand);
        let host = if let Scope::Room(host) = scope { Some(host) } else { None };
        let first_fit = |mut occupants: VecDeque<&Occupant>| {
            let charges = tabs.charges(Party::of(job), demand);
            let mut new = Reservation {
                rank: self.rank(job),
                demand: demand.clone(),
                at: held_up_until,
                waits_for: Vec::new(),
                then: (scope != Scope::Caps).then(|| self.pool_of(host).clone()),
                host,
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
        let mut occupants = self.occupants(now, job, scope);
        occupants.retain(|occupant| !occupant.is_suspended);
        occupants.sort_by_key(|occupant| occupant.until);
        first_fit(occupants.iter().filter(|occupant| occupant.until.is_some()).collect()).or_else(|| {
            occupants.sort_by_key(|occupant| occupant.since);
            occupants.iter_mut().for_each(|occupant| occupant.until = None);
            first_fit(occupants.iter().collect()).map(|reservation| Reservation { at: None, ..reservation })
        })
    }

    /// What is free here, or of a host as its cluster queues see it.
    pub(crate) fn pool_of(&self, host: Option<HostId>) -> &Pool {
        host.and_then(|host| self.lanes.rooms.get(host)).map_or(&self.lanes.free, |room| &room.free)
    }

    pub(crate) fn occupants_of<'a>(
        &self,
        now: Time,
        lanes: impl Iterator<Item = (ShepherdId, &'a Lane)>,
    ) -> Vec<Occupant> {
        let occupant = |(_, lane): (_, &Lane)| {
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
        };
        lanes.filter_map(occupant).collect()
    }

    /// The tasks that may be in the job's way.
    pub(crate) fn occupants(&self, now: Time, job: &Job, scope: Scope) -> Vec<Occupant> {
        match scope {
            Scope::Caps => {
                let tabs = self.lanes.tabs.charges(Party::of(job), &job.settings.demand);
                let lanes = tabs.flat_map(|(tab, _)| self.lanes.charged_to(tab).iter().take(MOST_WEIGHED));
                self.occupants_of(now, BTreeSet::from_iter(lanes).into_iter().map(|id| (*id, &self.lanes[*id])))
            }
            Scope::Host => self.occupants_of(now, self.lanes.local()),
            Scope::Room(host) => self.occupants_of(now, self.lanes.on_host(host)),
        }
    }
}
