//! Pipe queues: passing each job on to the first destination that takes it.

use std::collections::{BTreeMap, BTreeSet};

use qyard_model::api::EventKind;
use qyard_model::config::{Pipe, Queue};
use qyard_model::ledger::{Change, History, Job};
use qyard_model::{JobId, QueueId, Reason, Settings, Tasks, Time, UserId};

use crate::admission::Entrant;
use crate::{Core, Effect};

/// Each attempt reads the store, so the rest wait for the next turn.
const ATTEMPTS_PER_TURN: usize = 1000;
/// When a job leaves a queue, the oldest that were refused are tried until this many are again.
const MOST_REFUSED_AGAIN: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Refused {
    pub(crate) since: Time,
    pub(crate) retry_at: Time,
}

#[derive(Default)]
pub(crate) struct Routes {
    due: BTreeSet<JobId>,
    pub(crate) refused: BTreeMap<JobId, Refused>,
    retries: BTreeSet<(Time, JobId)>,
    /// Access lists decide where these go, and their owners are being looked up.
    awaiting: BTreeMap<UserId, BTreeSet<JobId>>,
    /// A job has ended or moved, which may have made room under a limit on unfinished jobs.
    pub(crate) may_have_room: bool,
}

impl Routes {
    pub(crate) fn try_soon(&mut self, job: JobId) {
        self.due.insert(job);
    }

    pub(crate) fn retry_all(&mut self) {
        self.due.extend(self.refused.keys());
    }

    pub(crate) fn owner_found(&mut self, user: UserId) {
        self.due.extend(self.awaiting.remove(&user).into_iter().flatten());
    }

    pub(crate) fn set_refused(&mut self, job: JobId, refused: Option<Refused>) -> Option<Refused> {
        let old = self.refused.remove(&job).inspect(|old| _ = self.retries.remove(&(old.retry_at, job)));
        self.refused.extend(refused.map(|refused| (job, refused)));
        self.retries.extend(refused.map(|refused| (refused.retry_at, job)));
        old
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        // Any time that has passed.
        self.due.first().map(|_| Time(1)).or(self.retries.first().map(|(at, _)| *at))
    }
}

impl Core {
    pub(crate) fn pipe_of(&self, job: &Job) -> Option<&Pipe> {
        self.config.queues.get(&job.queue)?.pipe.as_ref()
    }

    pub(crate) fn stop_routing(&mut self, job: JobId) {
        self.routes.due.remove(&job);
        self.stop_forwarding(job);
        if self.routes.set_refused(job, None).is_some() {
            self.changes.push(Change::Unrouted(job, None));
        }
    }

    pub(crate) fn route(&mut self, now: Time, history: &dyn History) {
        while let Some(&(_, job)) = self.routes.retries.first().filter(|(at, _)| *at <= now) {
            self.routes.retries.pop_first();
            self.routes.try_soon(job);
        }
        if std::mem::take(&mut self.routes.may_have_room) {
            let (mut last, mut refused_again) = (JobId::MIN, 0);
            while let Some((&job, _)) = self.routes.refused.range(last..).next()
                && refused_again < MOST_REFUSED_AGAIN
            {
                // Room here is no news about a queue on another host.
                let is_forwarded = self.is_forwarded(&self.jobs[&job].job);
                refused_again += usize::from(is_forwarded || !self.try_to_route(now, job, history));
                last = JobId(job.0 + 1);
            }
        }
        for _ in 0..ATTEMPTS_PER_TURN {
            let Some(job) = self.routes.due.pop_first() else { break };
            self.try_to_route(now, job, history);
        }
    }

    /// Where the job would go now, or why nowhere.
    pub(crate) fn destination(
        &self,
        job: &Job,
        pipe: &Pipe,
        history: &dyn History,
    ) -> Result<(QueueId, Settings), String> {
        let entrant = Entrant::of(job, self.users.account(job.owner), history).map_err(|refusal| refusal.message)?;
        self.first_destination(pipe, &entrant, &mut BTreeSet::new())
    }

    /// Says whether the job has moved on.
    fn try_to_route(&mut self, now: Time, id: JobId, history: &dyn History) -> bool {
        if self.jobs.get(&id).is_some_and(|entry| self.is_forwarded(&entry.job)) {
            self.forward_again(id);
            return false;
        }
        let Some(job) = self.jobs.get(&id).map(|entry| &entry.job).filter(|job| self.is_passing_through(job)) else {
            return false;
        };
        let Some(pipe) = self.pipe_of(job).cloned() else { return false };
        if self.config.has_access_lists && !self.users.is_fresh(job.owner, now) {
            let awaiting = self.routes.awaiting.entry(job.owner).or_default();
            self.effects.extend(awaiting.is_empty().then_some(Effect::LookUp(job.owner)));
            awaiting.insert(id);
            return false;
        }
        let why = match self.destination(job, &pipe, history) {
            Ok(found) => {
                self.transfer(now, id, found, EventKind::Routed, None);
                return true;
            }
            Err(why) => why,
        };
        self.not_routed(now, id, &pipe, why);
        false
    }

    /// Has the job tried again later, or gives it up.
    pub(crate) fn not_routed(&mut self, now: Time, id: JobId, pipe: &Pipe, why: String) {
        let earlier = self.routes.refused.get(&id).map(|refused| refused.since);
        let since = earlier.unwrap_or(now);
        let gives_up_at = since + pipe.lifetime;
        if earlier.is_none() || gives_up_at <= now {
            self.note(now, id, EventKind::NotRouted, None, Some(why));
        }
        if gives_up_at <= now {
            self.end_unstarted(now, id, Tasks::ALL, Reason::Unroutable);
            self.touch(now, id);
        } else {
            self.changes.extend(earlier.is_none().then_some(Change::Unrouted(id, Some(since))));
            self.routes.set_refused(id, Some(Refused { since, retry_at: (now + pipe.retry_every).min(gives_up_at) }));
        }
    }

    /// A job's lifetime runs only while this holds.
    pub(crate) fn is_passing_through(&self, job: &Job) -> bool {
        let is_moving = |pipe: &Queue| !pipe.is_paused && pipe.forwarding().is_none();
        job.state == qyard_model::State::Routing && self.queue(job.queue).is_ok_and(is_moving)
    }
}
