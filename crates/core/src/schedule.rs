//! A scheduling pass: which job starts next, and on which shepherd.
//!
//! Jobs are tried in the order of `lineup`. One that cannot start is passed only as `backfill` allows.

use std::collections::BTreeMap;
use std::time::Duration;

use qyard_model::ledger::{Change, Job, Place};
use qyard_model::shepherd::{AttemptId, Order};
use qyard_model::{JobId, ShepherdId, Tasks, Time};

use crate::arena::Arena::{self, Cluster, Local};
use crate::backfill::{Denial, Placement, Scope, latest_end};
use crate::caps::Party;
use crate::lanes::{Booking, Pace};
use crate::pool::Shortage;
use crate::ready::{Gate, Shape};
use crate::{Core, Effect};

/// For each thing that the host is short of, this many blocked jobs hold a reservation.
pub(crate) const DEFAULT_DEPTH: usize = 8;
/// For each of those, how many parked groups are tried when there is new room.
const WOKEN_PER_DEPTH: usize = 4;
/// Jobs of one group differ in their time limits, so a later one may pass where the first may
/// not. This many of them are tried in a pass.
const MOST_FOLLOWERS: usize = 100;
/// One idle shepherd stays, so that the next job need not wait for one. Others go after this long.
const SURPLUS_FOR: Duration = Duration::from_secs(1);

/// A job that the host had no room for in this pass, and what it lacked.
pub(crate) type Blocked = (JobId, Gate);

impl Core {
    pub(crate) fn schedule(&mut self, now: Time) {
        self.lanes.notice_stalls(now);
        let blocked = self.begin_pass(now, Local);
        self.watch_gpus(now);
        self.recall_misplaced(now, &blocked);
        self.top_up(now, &blocked);
        self.ready[Local].end_pass();
        self.retire_idle(now);
    }

    /// The same for the jobs of cluster queues.
    pub(crate) fn spread(&mut self, now: Time) {
        let blocked = self.begin_pass(now, Cluster);
        self.top_up_consignments(now, &blocked);
        self.ready[Cluster].end_pass();
    }

    fn begin_pass(&mut self, now: Time, arena: Arena) -> Vec<Blocked> {
        self.open_gates();
        self.ready[arena].begin_pass(self.depth * WOKEN_PER_DEPTH);
        if self.halted { Vec::new() } else { self.start_what_fits(now, arena) }
    }

    /// Opens every gate that the tasks which have ended had kept shut.
    fn open_gates(&mut self) {
        let released = self.lanes.take_released();
        if std::mem::take(&mut self.lanes.rooms.has_changed) {
            self.ready[Cluster].open_to_hosts();
        }
        for (lane, Shape { party, demand, .. }) in released {
            let named = demand.extras().resources.keys().cloned().map(Shortage::Resource);
            let shortages =
                [Shortage::Cpus, Shortage::Cores, Shortage::Memory, Shortage::Gpus].into_iter().chain(named);
            let caps = self.lanes.tabs.charges(party, &demand).map(|(tab, _)| Gate::Cap(tab));
            for gate in shortages.map(Gate::Short).chain(caps).chain([Gate::Reserved]).collect::<Vec<_>>() {
                match gate {
                    Gate::Cap(_) => self.open(&gate),
                    _ if lane.is_local() && self.eases(party, &demand, &gate) => self.ready[Local].open(gate),
                    _ => {}
                }
            }
        }
    }

    /// Goes through the groups that are awake, up to the first that lacks only a CPU when none is free.
    fn start_what_fits(&mut self, now: Time, arena: Arena) -> Vec<Blocked> {
        self.reservations[arena].clear();
        let (mut blocked, mut depths) = (Vec::new(), BTreeMap::<Gate, usize>::new());
        let (quick, mut followers) = (if arena == Local { self.lanes.quick() } else { Vec::new() }, 0);
        // Groups wake one another, so the pass is held to a few looks at each.
        let mut refusals_left = self.ready[arena].group_count() * 4 + MOST_FOLLOWERS;
        while let Some(id) = self.ready[arena].first().filter(|_| refusals_left > 0) {
            let job = &self.jobs[&id].job;
            if quick.iter().any(|shepherd| self.is_overdue(now, *shepherd, Some(job))) {
                break;
            }
            let (shape, mut verdict) = (self.shape(job), self.admit_now(now, job));
            let is_up_to_the_host =
                arena == Local && verdict.as_ref().map_or_else(|denial| denial.gate.is_of_host(), |_| true);
            if is_up_to_the_host && shape.demand.extras().gpu_thousandths > 0 && !self.gpu_watch.want(now) {
                verdict = Err(Gate::Short(Shortage::Gpus).into());
            }
            let Denial { gate, delays } = match verdict {
                Ok(placement) => {
                    self.ready[arena].drop_claims(&shape);
                    self.start(now, id, placement);
                    continue;
                }
                Err(denial) if denial.gate == Gate::Short(Shortage::Cpus) && !self.has_free_cpu(arena) => break,
                Err(denial) => denial,
            };
            refusals_left -= 1;
            let mut stays_awake = false;
            if gate.is_of_host() && !self.ready[arena].is_passed(&shape) {
                let depth = depths.entry(gate.clone()).or_default();
                *depth += 1;
                stays_awake = *depth <= self.depth;
            }
            if stays_awake {
                let reservation = self.reserve(now, job, delays.and_then(|(_, at)| at), Scope::Host);
                self.home.keep_to(reservation.as_ref());
                self.reservations[arena].extend(reservation);
                blocked.push((id, gate.clone()));
            }
            followers += usize::from(delays.is_some());
            self.ready[arena].pass(
                &shape,
                (!stays_awake).then_some(gate),
                delays.is_some() && followers <= MOST_FOLLOWERS,
            );
        }
        blocked
    }

    fn has_free_cpu(&self, arena: Arena) -> bool {
        if arena == Local { self.lanes.free.cpus > 0 } else { self.lanes.rooms.with_free_cpus(1).next().is_some() }
    }

    fn start(&mut self, now: Time, id: JobId, placement: Placement) {
        let (job, arena) = (&self.jobs[&id].job, if placement.host.is_some() { Cluster } else { Local });
        let (party, fingerprint, end) = (Party::of(job), job.fingerprint, latest_end(job, now));
        let charges: Vec<_> = self.lanes.tabs.charges(party, &placement.allocation.demand).collect();
        self.reservations[arena].iter_mut().for_each(|reservation| reservation.note_start(&placement, &charges, end));
        let Placement { host, allocation } = placement;
        if let Some(host) = host {
            return self.start_on(now, id, host, Booking { party, allocation });
        }
        let spare = self.lanes.idle().iter().copied().find(|shepherd| !self.lanes[*shepherd].adopted);
        let shepherd = spare.unwrap_or_else(|| {
            let shepherd = self.lanes.hire();
            self.effects.push(Effect::Hire(shepherd));
            shepherd
        });
        if self.lanes[shepherd].booking.as_ref().is_none_or(|booking| booking.allocation != allocation) {
            self.changes.push(Change::Booking(shepherd, Some(Box::new(allocation.clone()))));
        }
        self.lanes.update(shepherd, |lane| {
            lane.booking = Some(Booking { party, allocation });
            if lane.pace.fingerprint != fingerprint {
                lane.pace = Pace { fingerprint, ..Pace::default() };
            }
        });
        self.grant(now, shepherd, id, 1);
    }

    pub(crate) fn grant(&mut self, now: Time, shepherd: ShepherdId, job: JobId, most: u32) {
        let span = self.first_queued(job).expect("a ready job has a queued task");
        let count = most.min(span.tasks.count());
        let Job { queue, owner, group, ref settings, .. } = self.jobs[&job].job;
        let Booking { allocation, .. } = self.lanes[shepherd].booking.clone().expect("a lane books before any task");
        let tasks = Tasks { first: span.tasks.first, last: span.tasks.first + (count - 1) };
        let (first, time_limit) =
            (AttemptId { job, position: tasks.first, attempt: span.attempt }, settings.time_limit);
        self.move_tasks(span.key(), tasks, Place::Granted(shepherd));
        let award = crate::Award { shepherd, first, count, allocation, time_limit, queue, owner, group };
        self.effects.push(Effect::Grant(award));
        self.touch(now, job);
    }

    fn retire_idle(&mut self, now: Time) {
        let (mut surplus, fresh): (Vec<_>, Vec<_>) = self.lanes.idle().iter().partition(|id| self.lanes[**id].adopted);
        let is_due = self.retire_at.take_if(|at| *at <= now).is_some();
        if is_due {
            surplus.extend(fresh.iter().skip(1));
        } else if fresh.len() > 1 {
            self.retire_at.get_or_insert(now + SURPLUS_FOR);
        }
        for shepherd in surplus {
            self.dismiss(shepherd);
            self.effects.push(Effect::Order(shepherd, Order::Retire));
        }
    }
}
