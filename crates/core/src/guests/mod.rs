//! A host as the custodian of other homes' tasks. Each consignment becomes a *guest*: a job of the
//! host's own, scheduled like any other, whose starts and ends are told to its home.

mod demand;
mod load;
mod offers;
mod results;

use std::collections::{BTreeMap, BTreeSet};

use qyard_model::cluster::KnownHost;
use qyard_model::custody::{Cause, CustodyChange, CustodySnapshot, Guest, ToHome};
use qyard_model::ledger::{Change, Place};
use qyard_model::{HostId, JobId, Reason, ShepherdId, Tasks, Time};

use crate::{Core, Effect};
pub use offers::Visitor;
pub use results::StageInFailure;

struct Stay {
    guest: Guest,
    /// The tasks with something to be taken home.
    parcels: BTreeSet<u32>,
    /// What the home is told of the tasks that are given back.
    cause: Cause,
}

#[derive(Default)]
pub(crate) struct Guests {
    pub(crate) is_in_cluster: bool,
    incarnation: i64,
    stays: BTreeMap<JobId, Stay>,
    by_lane: BTreeMap<(HostId, ShepherdId), JobId>,
    fences: BTreeMap<HostId, ShepherdId>,
    last_id: i64,
    /// The homes that have connected since this core was built.
    heard: BTreeSet<HostId>,
    /// Those that have changed since they were last tended.
    changed: BTreeSet<JobId>,
    staging_in: BTreeSet<JobId>,
    /// When a task that was sent with others turns out to be long.
    stalls: BTreeSet<(Time, JobId, u32)>,
    backlogs: demand::Backlogs,
    reporter: load::Reporter,

    dirty: BTreeSet<JobId>,
    dirty_fences: BTreeSet<HostId>,
}

impl Guests {
    pub(crate) fn attend_to(&mut self, job: JobId) {
        self.changed.extend(job.is_guest().then_some(job));
    }

    /// One whose record is lost counts as closed.
    fn is_closed(&self, job: JobId) -> bool {
        job.is_guest() && self.stays.get(&job).is_none_or(|stay| stay.guest.is_closed)
    }

    /// A host that has just started may have been given up meanwhile, so it waits for word from the home.
    pub(crate) fn may_start(&self, job: JobId) -> bool {
        !job.is_guest()
            || self.stays.get(&job).is_some_and(|stay| !stay.guest.is_closed && self.heard.contains(&stay.guest.home))
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        let stall = self.stalls.first().map(|(at, ..)| *at);
        [stall, self.backlogs.deadline(), self.reporter.deadline()].into_iter().flatten().min()
    }

    pub(crate) fn take_changes(&mut self, changes: &mut Vec<Change>) {
        let guests = std::mem::take(&mut self.dirty).into_iter().filter_map(|job| self.stays.get(&job));
        let guests = guests.map(|stay| CustodyChange::Guest(Box::new(stay.guest.clone())));
        let fences = std::mem::take(&mut self.dirty_fences).into_iter();
        changes.extend(
            guests.chain(fences.map(|home| CustodyChange::Fence(home, self.fences[&home]))).map(Change::Custody),
        );
    }

    fn add(&mut self, guest: Guest) {
        self.by_lane.insert((guest.home, guest.lane), guest.job);
        self.changed.insert(guest.job);
        self.stays.insert(guest.job, Stay { guest, parcels: BTreeSet::new(), cause: Cause::Recalled });
    }

    /// Every change to a guest's record passes through here.
    fn edit(&mut self, job: JobId) -> &mut Stay {
        self.dirty.insert(job);
        self.changed.insert(job);
        self.stays.get_mut(&job).expect("the guest is here")
    }

    /// From now on, no offer with this number or a lower one is taken. Says whether it was new.
    fn fence(&mut self, home: HostId, lane: ShepherdId) -> bool {
        let is_new = self.fences.get(&home).is_none_or(|fence| *fence < lane);
        if is_new {
            self.fences.insert(home, lane);
            self.dirty_fences.insert(home);
        }
        is_new
    }

    fn of_home(&self, home: HostId) -> impl Iterator<Item = (ShepherdId, JobId)> {
        let all = self.by_lane.range((home, ShepherdId(i64::MIN))..=(home, ShepherdId(i64::MAX)));
        all.map(|((_, lane), job)| (*lane, *job))
    }
}

impl Core {
    pub(crate) fn restore_guests(&mut self, stored: CustodySnapshot) {
        let guests = &mut self.guests;
        (guests.last_id, guests.fences) = (stored.last_guest, stored.fences.into_iter().collect());
        stored.guests.into_iter().for_each(|guest| guests.add(guest));
        for (job, position) in stored.parcels {
            guests.stays.entry(job).and_modify(|stay| _ = stay.parcels.insert(position));
        }
        let held = self.spans.range((JobId::FIRST_GUEST, 0)..).filter(|(_, span)| span.place == Place::Held);
        guests.staging_in = held.map(|(_, span)| span.job).collect();
        self.effects.extend(guests.staging_in.iter().copied().map(Effect::StageIn));
    }

    /// What tells this store from any other that the host has had. Homes are greeted with it.
    pub fn set_incarnation(&mut self, incarnation: i64) {
        self.guests.incarnation = incarnation;
    }

    pub(crate) fn know_homes(&mut self, now: Time, hosts: &BTreeMap<HostId, KnownHost>) {
        self.guests.is_in_cluster = hosts.values().any(|host| host.is_head);
        if !self.guests.is_in_cluster || hosts.get(&HostId::HERE).is_some_and(|here| here.drained.is_some()) {
            self.guests.reporter.forget_failures();
        }
        self.guests.reporter.is_drained = hosts.get(&HostId::HERE).is_some_and(|here| here.drained.is_some());
        let homeless = self.guests.stays.values().filter(|stay| !hosts.contains_key(&stay.guest.home));
        homeless.map(|stay| stay.guest.job).collect::<Vec<_>>().into_iter().for_each(|job| self.expel(now, job));
    }

    /// The cluster has given this host up, and may be running its guests' tasks elsewhere by now.
    pub fn expel_guests(&mut self, now: Time) {
        let foreign =
            self.guests.stays.values().filter(|stay| stay.guest.home != HostId::HERE && !stay.guest.is_settled);
        foreign.map(|stay| stay.guest.job).collect::<Vec<_>>().into_iter().for_each(|job| self.expel(now, job));
    }

    fn expel(&mut self, now: Time, job: JobId) {
        for (span, _) in self.spans_within(job, Tasks::ALL).collect::<Vec<_>>() {
            self.steer_guest(now, (job, span.tasks.first), (false, true), None);
        }
        self.settle(now, job);
    }

    /// Whether any other host's task is here, or its output.
    pub fn has_guests(&self) -> bool {
        self.guests.stays.values().any(|stay| stay.guest.home != HostId::HERE)
    }

    /// Its number at home, and what follows that in its id.
    pub(crate) fn known_as(&self, job: JobId) -> (JobId, String) {
        let (origin, home) =
            self.guests.stays.get(&job).map_or((job, HostId::HERE), |stay| (stay.guest.origin, stay.guest.home));
        (origin, self.id_suffix(home))
    }

    pub fn guest_in(&self, home: HostId, lane: ShepherdId) -> Option<JobId> {
        self.guests.by_lane.get(&(home, lane)).copied()
    }

    fn tell_home(&mut self, job: JobId, message: impl FnOnce(ShepherdId) -> ToHome) {
        if let Some(Stay { guest, .. }) = self.guests.stays.get(&job) {
            self.effects.push(Effect::ToHome(guest.home, message(guest.lane)));
        }
    }

    pub(crate) fn close_all_guests(&mut self) {
        self.guests
            .stays
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|job| self.close(job, Cause::Recalled));
    }

    /// What it has not started is given back, once its shepherd has.
    fn close(&mut self, job: JobId, cause: Cause) {
        if self.guests.is_closed(job) {
            return;
        }
        let stay = self.guests.edit(job);
        (stay.guest.is_closed, stay.cause) = (true, cause);
        let granted = self
            .grants_within(&qyard_model::ledger::Scope::whole(job, false))
            .map(|(lane, _)| lane)
            .collect::<Vec<_>>();
        granted.into_iter().for_each(|lane| self.recall(lane));
        if self.jobs.contains_key(&job) {
            self.review(job);
        }
    }

    /// The home wants to hear no more of it. What runs goes on to its end, as nobody is left to resume it.
    fn settle(&mut self, now: Time, job: JobId) {
        self.close(job, Cause::Recalled);
        for (span, _) in self.spans_within(job, Tasks::ALL).collect::<Vec<_>>() {
            if let Place::Running { shepherd, since, suspended: true, cancelling } = span.place {
                let place = Place::Running { shepherd, since, suspended: false, cancelling };
                let span = self.move_tasks(span.key(), span.tasks, place);
                self.steer(span);
                self.touch(now, job);
            }
        }
        self.guests.edit(job).guest.is_settled = true;
    }

    /// After a pass.
    pub(crate) fn tend_guests(&mut self, now: Time) {
        while let Some((_, job, position)) = self.guests.stalls.first().copied().filter(|(at, ..)| *at <= now) {
            self.guests.stalls.pop_first();
            if self.spans_within(job, Tasks::one(position)).next().is_some() {
                self.close(job, Cause::Recalled);
            }
        }
        let mut awaiting_gpus = Vec::new();
        while let Some(id) = self.guests.changed.pop_first() {
            let is_prompt = self.guests.stays.get(&id).is_some_and(|stay| stay.guest.is_prompt);
            if is_prompt && self.first_queued(id).is_some() && self.lanes.holding(id).next().is_none() {
                let job = &self.jobs[&id].job;
                if job.settings.demand.extras().gpu_thousandths > 0 && self.gpu_watch.is_asking {
                    awaiting_gpus.push(id);
                } else {
                    self.close(id, Cause::Busy(self.why_busy(now, job)));
                }
            }
            if self.guests.is_closed(id) && self.end_unstarted(now, id, Tasks::ALL, Reason::Returned) {
                self.touch(now, id);
                // It may have been holding others back.
                self.guests.reporter.wake_at(now);
            }
            self.retire_if_over(now, id);
        }
        self.guests.changed.extend(awaiting_gpus);
        self.demand_from_backlogs(now);
        self.report_load(now);
    }

    fn retire_if_over(&mut self, now: Time, job: JobId) {
        let is_over = |stay: &Stay| stay.guest.is_settled && stay.parcels.is_empty();
        if self.guests.stays.get(&job).is_some_and(is_over) && self.spans_within(job, Tasks::ALL).next().is_none() {
            let guest = self.guests.stays.remove(&job).expect("it was just there").guest;
            self.guests.by_lane.remove(&(guest.home, guest.lane));
            self.changes.push(Change::Custody(CustodyChange::Guest(Box::new(Guest { over_at: Some(now), ..guest }))));
        }
    }
}
