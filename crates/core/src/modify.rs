//! Changing a job in place.

use std::collections::BTreeMap;

use qyard_model::api::{Amendment, EventKind, JobOptions};

use qyard_model::ledger::{Change, Dependency, History, Job};
use qyard_model::{JobId, Refusal, Role, Settings, Tasks, Time};

use crate::backfill::Scope;
use crate::caps::Party;
use crate::lineup::Rank;
use crate::ready::Gate;
use crate::{Actor, Core};

#[derive(Clone, Debug, Default)]
pub struct Modification {
    pub options: JobOptions,
    /// Replaces the job's own.
    pub dependencies: Option<Vec<Dependency>>,
    pub amendments: BTreeMap<JobId, Amendment>,
}

impl Core {
    pub(crate) fn modify(
        &mut self,
        now: Time,
        actor: &Actor,
        change: &Modification,
        id: JobId,
        history: &dyn History,
    ) -> Result<(), Refusal> {
        let job = &self.jobs[&id].job;
        if change.options.affects_launch() && job.tally.queued + job.tally.held == 0 {
            return Err(Refusal::conflict(format!(
                "job {id} has started, so only its name, tags, priority, time limit, retries and notices can change"
            )));
        }
        if change.options.moves_files() && job.started_at.is_some() {
            return Err(Refusal::conflict(format!(
                "tasks of job {id} have started, so its folder and files cannot change"
            )));
        }
        if change.options.at_once.is_some() && job.tally.total() == 1 {
            return Err(Refusal::invalid(format!("job {id} has one task, so there is no limit on tasks at once")));
        }
        let (settings, by) = (self.new_settings(now, actor, change, job)?, actor.signature(job.owner));
        let verdicts =
            change.dependencies.as_ref().map(|dependencies| self.judge(id, dependencies, history)).transpose()?;

        self.undefer(id);
        self.list(id, false);
        self.entry_mut(id).job.settings = settings;
        self.renew_offers(id);
        self.defer(now, id);
        if let Some(amendment) = change.amendments.get(&id) {
            self.changes.push(Change::Amended(id, Box::new(amendment.clone())));
        }
        if let Some(verdicts) = verdicts {
            self.dependencies.clear(id);
            self.changes.push(Change::DependenciesCleared(id));
            self.depend(now, id, verdicts);
        }
        for (span, _) in self.spans_within(id, Tasks::ALL).collect::<Vec<_>>() {
            self.steer(span);
        }
        self.open(&Gate::Reserved);
        if self.routes.refused.contains_key(&id) {
            self.routes.try_soon(id);
        }
        self.note(now, id, EventKind::Modified, None, by);
        self.touch(now, id);
        Ok(())
    }

    fn new_settings(&self, now: Time, actor: &Actor, change: &Modification, job: &Job) -> Result<Settings, Refusal> {
        let (options, id) = (&change.options, job.id);
        let mut settings = options.settings(&job.settings)?;
        let changes_time = options.time_limit_seconds.is_some();
        let is_resized = options.changes_demand() || changes_time || !options.limits.is_empty();
        if let Some(amendment) = change.amendments.get(&id).filter(|_| is_resized) {
            let (queue, amounts) = (self.queue(job.queue)?, amendment.spec.amounts(&settings));
            if !actor.manages(job.owner) {
                queue.check_maximums(&amounts)?;
            }
            let fitted = queue.terms(&settings, &amounts);
            if options.changes_demand() {
                self.check_fits(Party::of(job), &fitted.demand)?;
                settings.demand = fitted.demand;
            }
        }

        // Or a job could get in by backfill, and then stay.
        let is_longer = job.settings.time_limit.is_some_and(|old| settings.time_limit.is_none_or(|new| new > old));
        if !is_longer || actor.role > Role::User {
            return Ok(settings);
        }
        // With no CPU free, the next job has had no need to reserve.
        let arena = self.arena(job.queue);
        let next =
            self.ready[arena].first().and_then(|next| self.reserve(now, &self.jobs[&next].job, None, Scope::Host));
        let is_passed = |rank: Rank| rank.line.1 != job.owner && rank.is_ahead_of(self.rank(job));
        match self.reservations[arena].iter().chain(&next).find(|it| is_passed(it.rank) && it.waits_for.contains(&id)) {
            Some(waiting) => Err(Refusal::forbidden(format!(
                "job {} waits for the end of job {id}, so only an operator can give it more time",
                waiting.rank.job()
            ))),
            None => Ok(settings),
        }
    }
}
