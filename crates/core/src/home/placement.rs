//! Cluster queues: which host a task starts on, and keeping short tasks flowing to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::config::Spread;
use qyard_model::custody::{Manner, More, ToHost, WINDOW};
use qyard_model::ledger::{Job, Place};
use qyard_model::{Demand, HostId, JobId, QueueId, ShepherdId, Tasks, Time};

use super::Home;
use super::rooms::Room;
use crate::Core;
use crate::backfill::{Denial, Placement, Reservation, Scope};
use crate::lanes::Booking;
use crate::pool::Shortage;
use crate::ready::{Gate, Shape};
use crate::schedule::Blocked;

/// A blocked job reserves on the best of this many hosts.
const HOSTS_WEIGHED: usize = 8;
/// A host that has turned a job down is asked again after as long as that has lasted, within these bounds.
const ASK_AGAIN: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
const LONGEST_HORIZON: Duration = Duration::from_secs(2);

pub(super) struct Refusals {
    pub(super) reasons: BTreeMap<HostId, String>,
    avoided: Option<Arc<[HostId]>>,
    since: Time,
    pub(super) until: Time,
}

#[derive(Default)]
pub(super) struct PassedOver {
    pub(super) by_job: BTreeMap<JobId, Refusals>,
    ends: BTreeSet<(Time, JobId)>,
}

impl PassedOver {
    pub(super) fn deadline(&self) -> Option<Time> {
        self.ends.first().map(|(at, _)| *at)
    }
}

impl Home {
    /// A job stays with the host that it has begun to wait for, or it might wait on each in turn for ever.
    pub(crate) fn keep_to(&mut self, reservation: Option<&Reservation>) {
        self.reserved_on.extend(reservation.and_then(|it| Some((it.rank.job(), it.host?))));
    }
}

impl Core {
    pub(crate) fn shape(&self, job: &Job) -> Shape {
        let avoided = self.home.passed_over.by_job.get(&job.id).and_then(|refusals| refusals.avoided.clone());
        Shape { avoided, ..Shape::of(job) }
    }

    pub(super) fn spread_of(&self, queue: QueueId) -> Option<&Spread> {
        self.config.queues.get(&queue)?.spread.as_ref()
    }

    /// Of `rooms`, those that the job may go to when they have room.
    pub(super) fn candidates<'a>(
        &'a self,
        job: &Job,
        rooms: impl Iterator<Item = (HostId, &'a Room)>,
    ) -> impl Iterator<Item = (HostId, &'a Room)> {
        let (spread, Shape { avoided, .. }, shape) = (self.spread_of(job.queue), self.shape(job), Shape::of(job));
        rooms.filter(move |(host, room)| {
            spread.is_some_and(|spread| room.serves(spread))
                && avoided.as_ref().is_none_or(|avoided| avoided.binary_search(host).is_err())
                && !room.busy_for.contains_key(&shape)
        })
    }

    /// The host with the most free CPUs on which the job fits and delays nobody.
    pub(crate) fn place_on_a_host<'a>(
        &self,
        job: &Job,
        objection: impl Fn(&Placement) -> Option<&'a Reservation>,
    ) -> Result<Placement, Denial> {
        let (demand, mut shortage, mut denial) = (&job.settings.demand, None, None);
        for (host, room) in self.candidates(job, self.lanes.rooms.with_free_cpus(demand.cpus.into())) {
            match room.free.place(demand).map(|allocation| Placement { host: Some(host), allocation }) {
                Ok(placement) => match objection(&placement) {
                    None => return Ok(placement),
                    Some(ahead) => denial = denial.or(Some(ahead.denial(Gate::Reserved))),
                },
                Err(lack) => shortage = shortage.max(Some(lack)),
            }
        }
        Err(denial.unwrap_or(Gate::Short(shortage.unwrap_or(Shortage::Cpus)).into()))
    }

    pub(crate) fn reserve_a_host(&self, now: Time, job: &Job, held_up_until: Option<Time>) -> Option<Reservation> {
        let rooms = &self.lanes.rooms;
        let before = self.home.reserved_on.get(&job.id).and_then(|host| Some((*host, rooms.get(*host)?)));
        let open = before.into_iter().filter(|(_, room)| room.is_open()).chain(rooms.with_free_cpus(i64::MIN));
        let large_enough =
            self.candidates(job, open).filter(|(_, room)| room.within_reach.place(&job.settings.demand).is_ok());
        let reservations =
            large_enough.filter_map(|(host, _)| self.reserve(now, job, held_up_until, Scope::Room(host)));
        reservations.take(HOSTS_WEIGHED).min_by_key(|reservation| (reservation.at.is_none(), reservation.at))
    }

    /// Why no host of a cluster queue could ever meet the demand. One that is not known yet might.
    pub(crate) fn fits_no_host(&self, queue: QueueId, demand: &Demand) -> Option<String> {
        let spread = self.spread_of(queue)?;
        let mut nearest = None;
        for (_, room) in self.lanes.rooms.iter().filter(|(_, room)| room.serves(spread)) {
            if room.record.capacity.as_ref()?.cpus > 0 {
                let lack = room.whole.place(demand).err()?;
                let size = (lack, room.whole.gpus.len(), room.whole.cpus, room.whole.memory_bytes);
                nearest = nearest.filter(|(best, _)| *best >= size).or(Some((size, room)));
            }
        }
        let (_, room) = nearest?;
        let misfit = room.whole.misfit(demand, &format!("the nearest, {},", room.name))?;
        Some(format!("fits no host: it {}", misfit.replace("set host.resource", "set cluster.resource")))
    }

    pub(crate) fn start_on(&mut self, now: Time, id: JobId, host: HostId, booking: Booking) {
        let mut job = self.jobs[&id].job.clone();
        let queue = self.spread_of(job.queue).expect("the job is in a cluster queue").host_queue.clone();
        let own = self.lanes.rooms.get(host).and_then(|room| room.record.capacity.as_ref());
        if let Some(own) = own.filter(|_| job.settings.demand.has_extras()) {
            // Its name and the cluster's resources are nothing that the host knows itself to have.
            let mut extras = job.settings.demand.extras().clone();
            extras.classes.retain(|class| own.classes.contains(class));
            extras.not_classes.clear();
            extras.resources.retain(|name, _| own.resources.contains_key(name));
            job.settings.demand = Demand::new(job.settings.demand.cpus, extras);
        }
        let lane = self.consign(now, (host, queue), job, Manner::Prompt, Some(booking));
        self.home.reserved_on.remove(&id);
        self.home.low.extend(self.home.paces.contains_key(&id).then_some(lane));
        // An offered task still counts as queued, so the job's record seldom needs writing.
        self.review(id);
    }

    /// The caller touches the job afterwards.
    pub(super) fn pass_over(&mut self, now: Time, id: JobId, host: HostId, why: String) {
        if self.jobs[&id].job.state.is_final() {
            return;
        }
        self.list(id, false);
        let PassedOver { by_job, ends } = &mut self.home.passed_over;
        let refusals =
            by_job.entry(id).or_insert(Refusals { reasons: BTreeMap::new(), avoided: None, since: now, until: now });
        if refusals.avoided.is_none() {
            refusals.until = now + now.since(refusals.since).clamp(ASK_AGAIN.0, ASK_AGAIN.1);
            refusals.reasons.clear();
            ends.insert((refusals.until, id));
        }
        refusals.reasons.insert(host, why);
        refusals.avoided = Some(refusals.reasons.keys().copied().collect());
    }

    pub(super) fn end_passing_over(&mut self, now: Time) {
        while let Some((_, id)) = self.home.passed_over.ends.first().copied().filter(|(at, _)| *at <= now) {
            self.home.passed_over.ends.pop_first();
            self.list(id, false);
            self.home.passed_over.by_job.entry(id).and_modify(|refusals| refusals.avoided = None);
            self.review(id);
        }
    }

    /// The job, which is not listed, has changed or ended: what hosts were sent or said of it holds no more.
    pub(crate) fn renew_offers(&mut self, id: JobId) {
        if let Some(refusals) = self.home.passed_over.by_job.remove(&id) {
            self.home.passed_over.ends.remove(&(refusals.until, id));
        }
        self.home.reserved_on.remove(&id);
        self.home.paces.remove(&id);
        for lane in self.lanes.holding(id).filter(|lane| !lane.is_local()).collect::<Vec<_>>() {
            self.lanes.custody_mut(lane).next = None;
        }
    }

    pub(crate) fn top_up_consignments(&mut self, now: Time, blocked: &[Blocked]) {
        let mut lane_counts = BTreeMap::new();
        for lane in std::mem::take(&mut self.home.low) {
            let Some((job, follows, room)) = self.wants_more(lane, blocked) else { continue };
            let Some(span) = self.first_queued(job).filter(|span| span.tasks.first >= follows) else { continue };
            // The end of an array is dealt out evenly.
            let lanes = *lane_counts.entry(job).or_insert_with(|| self.lanes.holding(job).count() as u32);
            let count = room.min(self.jobs[&job].job.tally.queued.div_ceil(lanes * 2)).min(span.tasks.count());
            let tasks = Tasks { first: span.tasks.first, last: span.tasks.first + (count - 1) };
            self.move_tasks(span.key(), tasks, Place::Granted(lane));
            self.lanes.custody_mut(lane).next = Some(tasks.last + 1);
            let more = More { lane, job, follows, tasks, attempt: span.attempt, lines: None };
            self.tell_custodian(lane, ToHost::More(Box::new(more)));
            self.touch(now, job);
        }
    }

    /// Its job, the position that it has got to, and how many more tasks it has room for.
    fn wants_more(&self, id: ShepherdId, blocked: &[Blocked]) -> Option<(JobId, u32, u32)> {
        let lane = self.lanes.get(id).filter(|lane| lane.tasks > 0 && !lane.recalling)?;
        let custody = lane.custody.as_ref()?;
        let (entry, room) =
            (&self.jobs[&custody.job], self.lanes.rooms.get(custody.host).filter(|room| room.is_open())?);
        // The host grants ahead out of what it has, and its results take a while to come back.
        let horizon = (self.horizon * 4).max(room.turnaround * 10).min(LONGEST_HORIZON);
        let window = self.home.paces.get(&custody.job)?.window(horizon, WINDOW);
        let at_once = entry.job.settings.at_once;
        let is_wanted = lane.tasks * 2 <= window
            && self.is_eligible(entry)
            && at_once.is_none_or(|at_once| self.lanes.holding(custody.job).nth(at_once as usize).is_none())
            && self.may_go_on(lane, &entry.job, blocked);
        is_wanted.then_some((custody.job, custody.next?, window.saturating_sub(lane.tasks)))
    }
}
