//! Which task goes to which shepherd.
//!
//! Jobs start strictly by priority and then by age: one that does not fit holds up those behind
//! it, so a wide job is never starved. A lane that runs short work is also granted more of the
//! same ahead, and gives it back as soon as that would keep anything else from its turn.

use std::cmp::Reverse;
use std::time::Duration;

use qyard_model::ledger::{Booking, Job, Place};
use qyard_model::shepherd::{AttemptId, Order, WINDOW};
use qyard_model::{JobId, ShepherdId, Tasks, Time};

use crate::lanes::{Lane, Pace};
use crate::{Core, Effect};

/// One idle shepherd stays, so that the next job need not wait for one. Others go after this long.
const SURPLUS_FOR: Duration = Duration::from_secs(1);

/// Whether `a` is due before `b`. Jobs of one priority that run the same command are not told apart.
fn outranks(a: &Job, b: &Job) -> bool {
    let is_same_work = a.fingerprint == b.fingerprint && a.settings.priority == b.settings.priority;
    !is_same_work && (Reverse(a.settings.priority), a.id) < (Reverse(b.settings.priority), b.id)
}

impl Core {
    pub(crate) fn schedule(&mut self, now: Time) {
        self.lanes.notice_stalls(now);
        if !self.halted {
            self.fill_free_cpus(now);
        }
        self.recall_misplaced();
        if !self.halted {
            self.top_up(now);
        }
        self.retire_idle(now);
    }

    fn free_cpus(&self) -> u32 {
        self.capacity.cpus.saturating_sub(self.lanes.cpus_in_use())
    }

    fn next_job(&self) -> Option<&Job> {
        self.ready.first(self.capacity.cpus).map(|id| &self.jobs[&id].job)
    }

    fn lane(&self, shepherd: ShepherdId) -> &Lane {
        self.lanes.get(shepherd).expect("the lane exists")
    }

    /// A job of which the lane has tasks yet to start, behind the one that it runs.
    fn backlog(&self, shepherd: ShepherdId) -> Option<&Job> {
        let lane = Some(self.lane(shepherd)).filter(|lane| lane.tasks > 1)?;
        lane.spans.last().map(|(job, _)| &self.jobs[job].job)
    }

    /// Whether the backlog could start on free CPUs, and is due before the next job.
    fn is_overdue(&self, backlog: &Job, next: Option<&Job>) -> bool {
        backlog.settings.at_once.is_none()
            && backlog.settings.cpus <= self.free_cpus()
            && next.is_none_or(|next| outranks(backlog, next))
    }

    fn fill_free_cpus(&mut self, now: Time) {
        while let Some(job) = self.next_job().filter(|job| job.settings.cpus <= self.free_cpus()) {
            let mut backlogs = self.lanes.quick().into_iter().filter_map(|shepherd| self.backlog(shepherd));
            if backlogs.any(|backlog| self.is_overdue(backlog, Some(job))) {
                return;
            }
            let (id, fingerprint) = (job.id, job.fingerprint);
            let spare = self.lanes.idle().iter().copied().find(|shepherd| !self.lane(*shepherd).adopted);
            let shepherd = spare.unwrap_or_else(|| {
                let shepherd = self.lanes.hire();
                self.effects.push(Effect::Hire(shepherd));
                shepherd
            });
            if self.lane(shepherd).pace.fingerprint != fingerprint {
                self.lanes.update(shepherd, |lane| lane.pace = Pace { fingerprint, ..Pace::default() });
            }
            self.grant(now, shepherd, id, 1);
        }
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
            && job.settings.cpus == lane.cpus
            && job.settings.priority == current.job.settings.priority;
        is_alike.then_some(job)
    }

    fn grant(&mut self, now: Time, shepherd: ShepherdId, job: JobId, most: u32) {
        let span = self.first_queued(job).expect("a ready job has a queued task");
        let count = most.min(span.tasks.count());
        let Job { settings, queue, .. } = self.jobs[&job].job;
        let tasks = Tasks { first: span.tasks.first, last: span.tasks.first + (count - 1) };
        self.move_tasks(span.key(), tasks, Place::Granted(Booking { shepherd, cpus: settings.cpus }));
        let first = AttemptId { job, position: tasks.first, attempt: span.attempt };
        self.effects.push(Effect::Grant {
            shepherd,
            first,
            count,
            cpus: settings.cpus,
            time_limit: settings.time_limit,
            queue,
        });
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
            self.lanes.remove(shepherd);
            self.effects.push(Effect::Order(shepherd, Order::Retire));
        }
    }
}
