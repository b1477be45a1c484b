//! A scheduling pass: which job starts next, and on which shepherd.
//!
//! Jobs are tried in the order of `lineup`. One that cannot start is passed only as `backfill` allows.

use std::collections::BTreeMap;
use std::time::Duration;

use qyard_model::ledger::{Change, Job, Place};
use qyard_model::shepherd::{AttemptId, Order};
use qyard_model::{Allocation, JobId, ShepherdId, Tasks, Time};

use crate::backfill::{Denial, Scope, latest_end};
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
        self.open_gates();
        self.ready.begin_pass(self.depth * WOKEN_PER_DEPTH);
        let blocked = if self.halted { Vec::new() } else { self.start_what_fits(now) };
        self.watch_gpus(now);
        self.recall_misplaced(now, &blocked);
        self.top_up(now, &blocked);
        self.ready.end_pass();
        self.retire_idle(now);
    }

    /// Opens every gate that the tasks which have ended had kept shut.
    fn open_gates(&mut self) {
        for Shape { party, demand } in self.lanes.take_released() {
            let named = demand.extras().resources.keys().cloned().map(Shortage::Resource);
            let shortages =
                [Shortage::Cpus, Shortage::Cores, Shortage::Memory, Shortage::Gpus].into_iter().chain(named);
            let caps = self.lanes.tabs.charges(party, &demand).map(|(tab, _)| Gate::Cap(tab));
            for gate in shortages.map(Gate::Short).chain(caps).chain([Gate::Reserved]).collect::<Vec<_>>() {
                if self.eases(party, &demand, &gate) {
                    self.ready.open(gate);
                }
            }
        }
    }

    /// Goes through the groups that are awake, up to the first that lacks only a CPU when none is free.
    fn start_what_fits(&mut self, now: Time) -> Vec<Blocked> {
        self.reservations.clear();
        let (mut blocked, mut depths) = (Vec::new(), BTreeMap::<Gate, usize>::new());
        let (quick, mut followers) = (self.lanes.quick(), 0);
        // Groups wake one another, so the pass is held to a few looks at each.
        let mut refusals_left = self.ready.group_count() * 4 + MOST_FOLLOWERS;
        while let Some(id) = self.ready.first().filter(|_| refusals_left > 0) {
            let job = &self.jobs[&id].job;
            if quick.iter().any(|shepherd| self.is_overdue(now, *shepherd, Some(job))) {
                break;
            }
            let (shape, mut verdict) = (Shape::of(job), self.admit_now(now, job));
            let is_up_to_the_host = verdict.as_ref().map_or_else(|denial| denial.gate.is_of_host(), |_| true);
            if is_up_to_the_host && shape.demand.extras().gpu_thousandths > 0 && !self.gpu_watch.want(now) {
                verdict = Err(Gate::Short(Shortage::Gpus).into());
            }
            let Denial { gate, delays } = match verdict {
                Ok(allocation) => {
                    self.ready.drop_claims(&shape);
                    self.start(now, id, allocation);
                    continue;
                }
                Err(denial) if denial.gate == Gate::Short(Shortage::Cpus) && self.lanes.free.cpus <= 0 => break,
                Err(denial) => denial,
            };
            refusals_left -= 1;
            let mut stays_awake = false;
            if gate.is_of_host() && !self.ready.is_passed(&shape) {
                let depth = depths.entry(gate.clone()).or_default();
                *depth += 1;
                stays_awake = *depth <= self.depth;
            }
            if stays_awake {
                let reservation = self.reserve(now, job, delays.and_then(|(_, at)| at), Scope::Host);
                self.reservations.extend(reservation);
                blocked.push((id, gate.clone()));
            }
            followers += usize::from(delays.is_some());
            self.ready.pass(&shape, (!stays_awake).then_some(gate), delays.is_some() && followers <= MOST_FOLLOWERS);
        }
        blocked
    }

    fn start(&mut self, now: Time, id: JobId, allocation: Allocation) {
        let job = &self.jobs[&id].job;
        let (party, fingerprint, end) = (Party::of(job), job.fingerprint, latest_end(job, now));
        let charges: Vec<_> = self.lanes.tabs.charges(party, &allocation.demand).collect();
        self.reservations.iter_mut().for_each(|reservation| reservation.note_start(&allocation, &charges, end));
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
