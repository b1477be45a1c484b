//! Which task goes to which shepherd.
//!
//! Jobs start by priority and then by age. One that does not fit is passed only as `backfill`
//! allows. A lane that runs short work is also granted more of the same ahead, and gives it back
//! as soon as that would keep anything else from its turn.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Included};
use std::time::Duration;

use qyard_model::ledger::{Change, Job, Place};
use qyard_model::shepherd::{AttemptId, Order, WINDOW};
use qyard_model::{Allocation, JobId, Settings, ShepherdId, Tasks, Time};

use crate::backfill::{Denial, latest_end};
use crate::jobs::rank;
use crate::lanes::{Lane, Pace};
use crate::{Core, Effect};

/// Blocked jobs of different demands that are protected from being passed. Those behind get their turn at it.
const MOST_RESERVATIONS: usize = 16;
/// Jobs that one pass may turn down, which bounds its cost however many demands there are.
const MOST_LOOKS: usize = 2000;
/// Among the first so many of those, the later jobs of a group are tried for a gap too.
const MOST_FOLLOWERS: usize = 100;
/// One idle shepherd stays, so that the next job need not wait for one. Others go after this long.
const SURPLUS_FOR: Duration = Duration::from_secs(1);

/// Whether `a` is due before `b`. Jobs of one priority that run the same command on the same resources are not told apart.
fn outranks(a: &Job, b: &Job) -> bool {
    let is_same_work = a.fingerprint == b.fingerprint
        && a.settings.demand == b.settings.demand
        && a.settings.priority == b.settings.priority;
    !is_same_work && rank(a) < rank(b)
}

impl Core {
    pub(crate) fn schedule(&mut self, now: Time) {
        self.lanes.notice_stalls(now);
        if !self.halted {
            self.start_what_fits(now);
            self.watch_gpus(now);
        }
        self.recall_misplaced();
        if !self.halted {
            self.top_up(now);
        }
        self.retire_idle(now);
    }

    fn next_job(&self) -> Option<&Job> {
        self.ready.head_after(None).map(|(_, id)| &self.jobs[&id].job)
    }

    fn lane(&self, shepherd: ShepherdId) -> &Lane {
        self.lanes.get(shepherd).expect("the lane exists")
    }

    /// A job of which the lane has tasks yet to start, behind the one that it runs.
    fn backlog(&self, shepherd: ShepherdId) -> Option<&Job> {
        let lane = Some(self.lane(shepherd)).filter(|lane| lane.tasks > 1)?;
        lane.spans.last().map(|(job, _)| &self.jobs[job].job)
    }

    /// Whether the backlog could start on what is free, and is due before the next job.
    fn is_overdue(&self, backlog: &Job, next: Option<&Job>) -> bool {
        backlog.settings.at_once.is_none()
            && next.is_none_or(|next| outranks(backlog, next))
            && self.lanes.free.place(&backlog.settings.demand).is_ok()
    }

    /// Goes through the ready jobs in order, for as long as a CPU is free. Of a group that does
    /// not fit it sees only the first.
    fn start_what_fits(&mut self, now: Time) {
        self.reservations.clear();
        let (quick, mut passed, mut reserved) = (self.lanes.quick(), None, 0);
        // Jobs of one group differ in their time limits, so a later one may pass where the first may not.
        let mut followers = BTreeSet::new();
        let mut looks_left = MOST_LOOKS;
        while self.lanes.free.cpus > 0 && looks_left > 0 {
            let head = self.ready.head_after(passed);
            let Some(rank) = head.into_iter().chain(followers.first().copied()).min() else { return };
            followers.remove(&rank);
            let job = &self.jobs[&rank.1].job;
            if quick
                .iter()
                .filter_map(|shepherd| self.backlog(*shepherd))
                .any(|backlog| self.is_overdue(backlog, Some(job)))
            {
                return;
            }
            let demand = job.settings.demand.clone();
            let is_known_free = demand.extras().gpu_thousandths == 0 || self.gpu_watch.is_fresh(now);
            let held_up_until = match is_known_free.then(|| self.admit_now(now, job)) {
                Some(Ok(allocation)) => {
                    self.start(now, rank.1, allocation);
                    followers.extend(self.ready.in_group_from(&demand, Included(rank)));
                    continue;
                }
                Some(Err(Denial::Reserved(reservation))) => {
                    followers.extend(
                        self.ready
                            .in_group_from(&demand, Excluded(rank))
                            .filter(|_| looks_left > MOST_LOOKS - MOST_FOLLOWERS),
                    );
                    reservation.at
                }
                Some(Err(Denial::Short(_))) | None => None,
            };
            looks_left -= 1;
            if head == Some(rank) {
                passed = head;
                reserved += 1;
                let reservation = (reserved <= MOST_RESERVATIONS).then(|| self.reserve(now, job, held_up_until));
                self.reservations.extend(reservation.flatten());
            }
        }
    }

    fn start(&mut self, now: Time, id: JobId, allocation: Allocation) {
        let job = &self.jobs[&id].job;
        let (fingerprint, end) = (job.fingerprint, latest_end(job, now));
        self.reservations.iter_mut().for_each(|reservation| reservation.note_start(&allocation, end));
        let spare = self.lanes.idle().iter().copied().find(|shepherd| !self.lane(*shepherd).adopted);
        let shepherd = spare.unwrap_or_else(|| {
            let shepherd = self.lanes.hire();
            self.effects.push(Effect::Hire(shepherd));
            shepherd
        });
        if self.lane(shepherd).allocation.as_ref() != Some(&allocation) {
            self.changes.push(Change::Booking(shepherd, Some(Box::new(allocation.clone()))));
        }
        self.lanes.update(shepherd, |lane| {
            lane.allocation = Some(allocation);
            if lane.pace.fingerprint != fingerprint {
                lane.pace = Pace { fingerprint, ..Pace::default() };
            }
        });
        self.grant(now, shepherd, id, 1);
    }

    fn recall_misplaced(&mut self) {
        for shepherd in self.lanes.quick() {
            let Some(backlog) = self.backlog(shepherd) else { continue };
            let next = self.next_job();
            if self.halted
                || self.lane(shepherd).pace.streak == 0
                || self.is_overdue(backlog, next)
                || next.is_some_and(|next| outranks(next, backlog))
            {
                self.recall(shepherd);
            }
        }
    }

    /// How many tasks the lane should hold. It grows with the streak, so a guess is never large.
    fn window(&self, lane: &Lane) -> u32 {
        let within_horizon = self.horizon.as_micros() / lane.pace.mean.max(Duration::from_micros(1)).as_micros();
        (within_horizon.min(u128::from(WINDOW)) as u32).max(2).min(lane.pace.streak.saturating_mul(4))
    }

    fn top_up(&mut self, now: Time) {
        let mut lanes = self.lanes.quick();
        lanes.retain(|shepherd| !self.lane(*shepherd).recalling && !self.lane(*shepherd).adopted);
        let is_low = |shepherd: &ShepherdId| {
            let lane = self.lane(*shepherd);
            lane.tasks * 2 <= self.window(lane) && self.more_of_the_same(*shepherd).is_some()
        };
        // When one lane needs a commit, the others share it.
        if !lanes.iter().any(is_low) {
            return;
        }
        for (done, &shepherd) in lanes.iter().enumerate() {
            let window = self.window(self.lane(shepherd));
            while let Some(room @ 1..) = window.checked_sub(self.lane(shepherd).tasks)
                && let Some(job) = self.more_of_the_same(shepherd)
            {
                // The end of an array is dealt out evenly.
                let (id, left) = (job.id, self.first_queued(job.id).map_or(1, |span| span.tasks.count()));
                let share = left.div_ceil((lanes.len() - done) as u32);
                self.grant(now, shepherd, id, room.min(share));
                if share < left {
                    break;
                }
            }
        }
    }

    /// The job whose tasks the lane may be given ahead, if that passes nobody.
    fn more_of_the_same(&self, shepherd: ShepherdId) -> Option<&Job> {
        let lane = self.lane(shepherd);
        let current = &self.jobs[&lane.spans.last()?.0];
        let next = self.next_job();
        let job = match current.job.settings.at_once {
            // At its limit a throttled array is not ready, but the lanes that it has may go on.
            Some(at_once) => {
                let may_go_on = self.is_eligible(current)
                    && self.first_queued(current.job.id).is_some()
                    && self.lanes.holding(current.job.id).nth(at_once as usize).is_none()
                    && next.is_none_or(|next| !outranks(next, &current.job));
                may_go_on.then_some(&current.job)?
            }
            None => next.filter(|next| next.settings.at_once.is_none())?,
        };
        let is_alike = job.fingerprint == lane.pace.fingerprint
            && lane.booked().is_some_and(|booked| booked.demand == job.settings.demand && booked.gpus.is_empty())
            && job.settings.priority == current.job.settings.priority;
        is_alike.then_some(job)
    }

    fn grant(&mut self, now: Time, shepherd: ShepherdId, job: JobId, most: u32) {
        let span = self.first_queued(job).expect("a ready job has a queued task");
        let count = most.min(span.tasks.count());
        let Job { settings: Settings { time_limit, .. }, queue, .. } = self.jobs[&job].job;
        let allocation =
            self.lane(shepherd).allocation.clone().expect("a lane is given its allocation before any task");
        let tasks = Tasks { first: span.tasks.first, last: span.tasks.first + (count - 1) };
        self.move_tasks(span.key(), tasks, Place::Granted(shepherd));
        let first = AttemptId { job, position: tasks.first, attempt: span.attempt };
        self.effects.push(Effect::Grant { shepherd, first, count, allocation, time_limit, queue });
        self.touch(now, job);
    }

    fn retire_idle(&mut self, now: Time) {
        let (mut surplus, fresh): (Vec<_>, Vec<_>) = self.lanes.idle().iter().partition(|id| self.lane(**id).adopted);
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
