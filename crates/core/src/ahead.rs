//! Granting short work ahead. A lane that runs it is given more of the same, and gives that back
//! as soon as it would keep anything else from its turn.

use qyard_model::ledger::Job;
use qyard_model::shepherd::WINDOW;
use qyard_model::{ShepherdId, Time};

use crate::Core;
use crate::arena::Arena::Local;
use crate::lanes::Lane;
use crate::ready::{Gate, Shape};
use crate::schedule::Blocked;

impl Core {
    /// Whether `a` is due before `b`. Jobs of one priority and shape that run the same command are not told apart.
    fn outranks(&self, a: &Job, b: &Job) -> bool {
        let is_same_work = a.fingerprint == b.fingerprint
            && a.settings.priority == b.settings.priority
            && Shape::of(a) == Shape::of(b);
        !is_same_work && self.rank(a).is_ahead_of(self.rank(b))
    }

    fn next_job(&self) -> Option<&Job> {
        self.ready[Local].first().map(|id| &self.jobs[&id].job)
    }

    /// A job of which the lane has tasks yet to start, behind the one that it runs.
    fn backlog(&self, shepherd: ShepherdId) -> Option<&Job> {
        let lane = Some(&self.lanes[shepherd]).filter(|lane| lane.tasks > 1)?;
        lane.spans.last().map(|(job, _)| &self.jobs[job].job)
    }

    /// Whether the lane has a backlog that could start on what is free, and is due before the next job.
    pub(crate) fn is_overdue(&self, now: Time, shepherd: ShepherdId, next: Option<&Job>) -> bool {
        self.backlog(shepherd).is_some_and(|backlog| {
            self.lanes.free.cpus > 0
                && backlog.settings.at_once.is_none()
                && next.is_none_or(|next| self.outranks(backlog, next))
                && self.admit_now(now, backlog).is_ok()
        })
    }

    /// Whether the lane may go on with the job: nothing forbids it, and no job that is due sooner needs its room.
    pub(crate) fn may_go_on(&self, lane: &Lane, job: &Job, blocked: &[Blocked]) -> bool {
        let Some(Shape { party, demand, .. }) = lane.shape() else { return false };
        let ready = &self.ready[self.arena(party.queue)];
        let tabs = || self.lanes.tabs.charges(party, &demand).map(|(tab, _)| tab);
        let at_caps = tabs().filter_map(|tab| ready.first_at(&Gate::Cap(tab))).map(|rank| rank.job());
        let at_host = blocked.iter().filter(|(_, gate)| self.eases(party, &demand, gate)).map(|(job, _)| *job);
        let mut rivals = ready.first().into_iter().chain(at_host).chain(at_caps);
        !self.halted
            && self.bar_to(party).is_none()
            && self.pool_of(lane.custody.as_ref().map(|custody| custody.host)).cpus >= 0
            && tabs().all(|tab| self.lanes.tabs.room(tab) >= 0)
            && !rivals.any(|rival| self.outranks(&self.jobs[&rival].job, job))
    }

    pub(crate) fn recall_misplaced(&mut self, now: Time, blocked: &[Blocked]) {
        for shepherd in self.lanes.quick() {
            let (lane, Some(backlog)) = (&self.lanes[shepherd], self.backlog(shepherd)) else { continue };
            if lane.pace.streak == 0
                || self.is_overdue(now, shepherd, self.next_job())
                || !self.may_go_on(lane, backlog, blocked)
            {
                self.recall(shepherd);
            }
        }
    }

    fn window(&self, lane: &Lane) -> u32 {
        lane.pace.window(self.horizon, WINDOW)
    }

    pub(crate) fn top_up(&mut self, now: Time, blocked: &[Blocked]) {
        let mut lanes = self.lanes.quick();
        lanes.retain(|shepherd| !self.lanes[*shepherd].recalling && !self.lanes[*shepherd].adopted);
        let is_low = |shepherd: &ShepherdId| {
            let lane = &self.lanes[*shepherd];
            lane.tasks * 2 <= self.window(lane) && self.more_of_the_same(lane, blocked).is_some()
        };
        // When one lane needs a commit, the others share it.
        if !lanes.iter().any(is_low) {
            return;
        }
        for (done, &shepherd) in lanes.iter().enumerate() {
            let window = self.window(&self.lanes[shepherd]);
            while let Some(room @ 1..) = window.checked_sub(self.lanes[shepherd].tasks)
                && let Some(job) = self.more_of_the_same(&self.lanes[shepherd], blocked)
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
    fn more_of_the_same(&self, lane: &Lane, blocked: &[Blocked]) -> Option<&Job> {
        let (current, shape) = (&self.jobs[&lane.spans.last()?.0], lane.shape()?);
        let job = match current.job.settings.at_once {
            // At its limit a throttled array is not ready, but the lanes that it has may go on.
            Some(at_once) => {
                let has_more = self.is_eligible(current)
                    && self.first_queued(current.job.id).is_some()
                    && self.lanes.holding(current.job.id).nth(at_once as usize).is_none();
                has_more.then_some(&current.job)?
            }
            None => Some(&self.jobs[&self.ready[Local].first_of(&shape)?].job)
                .filter(|next| next.settings.at_once.is_none())?,
        };
        let is_alike = job.fingerprint == lane.pace.fingerprint
            && Shape::of(job) == shape
            && shape.demand.extras().gpu_thousandths == 0
            && job.settings.priority == current.job.settings.priority;
        (is_alike && self.may_go_on(lane, job, blocked)).then_some(job)
    }
}
