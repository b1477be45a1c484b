//! Commands on existing jobs: cancel, hold, release, suspend, resume and modify.

use std::collections::BTreeMap;

use qyard_model::api::{Amendment, ControlResult, EventKind, JobOptions, Retry};
use qyard_model::ledger::{Change, Dependency, History, Place, Scope};
use qyard_model::{JobId, Reason, Refusal, State, Tasks, Time};

use crate::{Core, Effect, Ticket};

#[derive(Clone, Debug)]
pub enum Command {
    Cancel,
    Hold,
    Release,
    Suspend,
    Resume,
    Retry(Retry),
    Modify(Box<Modification>),
}

#[derive(Clone, Debug, Default)]
pub struct Modification {
    pub options: JobOptions,
    /// Replaces the job's own.
    pub dependencies: Option<Vec<Dependency>>,
    pub amendments: BTreeMap<JobId, Amendment>,
}

/// A command that waits for shepherds to say which of its tasks have started.
pub(crate) struct Parked {
    ticket: Ticket,
    command: Command,
    scopes: Vec<Scope>,
    result: ControlResult,
}

impl Core {
    /// The answer comes as an effect. `scopes` are in order of their jobs, one for each.
    pub fn control(
        &mut self,
        now: Time,
        ticket: Ticket,
        command: Command,
        scopes: Vec<Scope>,
        history: &dyn History,
    ) -> Result<(), Refusal> {
        if let Command::Retry(retry) = &command {
            let result = self.retry(now, retry, &scopes, history);
            self.effects.push(Effect::Answer(ticket, result));
            return Ok(());
        }
        self.carry_out(now, Parked { ticket, command, scopes, result: ControlResult::default() }, history)
    }

    pub(crate) fn resume_parked(&mut self, now: Time, history: &dyn History) -> Result<(), Refusal> {
        for parked in std::mem::take(&mut self.parked) {
            for scope in &parked.scopes {
                if let Some(entry) = self.jobs.get_mut(&scope.job) {
                    entry.parked = entry.parked.saturating_sub(1);
                    self.refresh(scope.job);
                }
            }
            self.carry_out(now, parked, history)?;
        }
        Ok(())
    }

    fn carry_out(&mut self, now: Time, mut work: Parked, history: &dyn History) -> Result<(), Refusal> {
        // Latest first: dependents are cancelled before the end of their job can settle them.
        for scope in std::mem::take(&mut work.scopes).into_iter().rev() {
            if !matches!(work.command, Command::Release) && self.take_back(&scope) {
                work.scopes.push(scope);
                continue;
            }
            match self.apply(now, &work.command, &scope, history) {
                Ok(true) => work.result.changed.push(scope.job),
                Ok(false) if scope.named => {
                    work.result.refused.push(self.inapplicable(&work.command, &scope, history)?)
                }
                Ok(false) => {}
                Err(refusal) => work.result.refused.push(refusal),
            }
        }
        if work.scopes.is_empty() {
            work.result.changed.sort();
            work.result.refused.reverse();
            self.effects.push(Effect::Answer(work.ticket, work.result));
        } else {
            work.scopes.reverse();
            self.parked.push(work);
        }
        Ok(())
    }

    /// Recalls the scope's grants, if it has any, and keeps the job from getting more.
    fn take_back(&mut self, scope: &Scope) -> bool {
        let spans = scope.tasks.iter().flat_map(|tasks| self.spans_within(scope.job, *tasks));
        let holders: Vec<_> = spans
            .filter_map(|(span, _)| if let Place::Granted(shepherd) = span.place { Some(shepherd) } else { None })
            .collect();
        if holders.is_empty() {
            return false;
        }
        holders.into_iter().for_each(|shepherd| self.recall(shepherd));
        self.entry_mut(scope.job).parked += 1;
        self.refresh(scope.job);
        true
    }

    /// Says whether the command found anything to apply to.
    fn apply(&mut self, now: Time, command: &Command, scope: &Scope, history: &dyn History) -> Result<bool, Refusal> {
        let job = scope.job;
        if self.jobs.get(&job).is_none_or(|entry| entry.job.state.is_final()) {
            return Ok(false);
        }
        let kind = match command {
            Command::Cancel => EventKind::CancelRequested,
            Command::Hold => EventKind::Held,
            Command::Release => EventKind::Released,
            Command::Suspend => EventKind::Suspended,
            Command::Resume => EventKind::Resumed,
            Command::Retry(_) => return Ok(false),
            Command::Modify(modification) => return self.modify(now, modification, scope, history),
        };
        let mut applied = false;
        for &tasks in &scope.tasks {
            let paused = scope.is_whole() && self.pause(command, job);
            let ended = matches!(command, Command::Cancel) && self.end_unstarted(now, job, tasks, Reason::Cancelled);
            if self.move_spans(command, job, tasks) | paused | ended {
                self.note(now, job, kind, Some(tasks).filter(|_| !scope.is_whole()));
                applied = true;
            }
        }
        if applied {
            self.touch(now, job);
        }
        Ok(applied)
    }

    /// A suspended array must not simply go on with its next tasks.
    fn pause(&mut self, command: &Command, job: JobId) -> bool {
        let job = &mut self.entry_mut(job).job;
        let paused = match command {
            Command::Suspend if job.started_at.is_some() && job.tally.total() > 1 => true,
            Command::Resume => false,
            _ => return false,
        };
        std::mem::replace(&mut job.paused, paused) != paused
    }

    fn move_spans(&mut self, command: &Command, job: JobId, tasks: Tasks) -> bool {
        let moves: Vec<_> = self
            .spans_within(job, tasks)
            .filter_map(|(span, part)| Some((span.key(), part, moved(command, span.place)?)))
            .collect();
        for &(key, part, place) in &moves {
            let span = self.move_tasks(key, part, place);
            self.steer(span);
        }
        !moves.is_empty()
    }

    fn modify(
        &mut self,
        now: Time,
        change: &Modification,
        scope: &Scope,
        history: &dyn History,
    ) -> Result<bool, Refusal> {
        let id = scope.job;
        let job = &self.jobs[&id].job;
        if !scope.is_whole() {
            return Err(Refusal::invalid(format!("tasks cannot be modified one by one; modify job {id} as a whole")));
        }
        if change.options.affects_launch() && job.tally.queued + job.tally.held == 0 {
            return Err(Refusal::conflict(format!(
                "job {id} has started, so only its name, priority, time limit and retries can change"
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
        let settings = change.options.settings(&job.settings)?;
        if change.options.changes_demand() {
            self.check_fits(&settings)?;
        }
        let verdicts =
            change.dependencies.as_ref().map(|dependencies| self.judge(id, dependencies, history)).transpose()?;

        self.undefer(id);
        self.list(id, false);
        self.entry_mut(id).job.settings = settings;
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
        self.note(now, id, EventKind::Modified, None);
        self.touch(now, id);
        Ok(true)
    }

    pub(crate) fn inapplicable(
        &self,
        command: &Command,
        scope: &Scope,
        history: &dyn History,
    ) -> Result<Refusal, Refusal> {
        let id = scope.job;
        let job = self.jobs.get(&id).map_or_else(|| history.job(id), |entry| Ok(Some(entry.job.clone())))?;
        let Some(job) = job else { return Ok(Refusal::no_such_job(id)) };
        let (state, is_damaged) = (job.state, job.reason == Some(Reason::Damaged));
        let (verb, fitting) = match command {
            Command::Cancel => ("cancel", "unfinished"),
            Command::Hold => ("hold", "waiting to start"),
            Command::Release => ("release", "held"),
            Command::Suspend => ("suspend", "running"),
            Command::Resume => ("resume", "suspended"),
            Command::Retry(_) => ("retry", "finished in the state asked for"),
            Command::Modify(_) => ("modify", "unfinished"),
        };
        if !scope.is_whole() {
            return Ok(Refusal::conflict(format!("cannot {verb} those tasks of job {id}: none is {fitting}")));
        }
        let standing = match state {
            State::Succeeded | State::Failed => format!("it has {state}"),
            _ => format!("it is {state}"),
        };
        let next_step = match (command, state) {
            (Command::Hold, State::Running) => {
                format!("; `qyard suspend {id}` pauses a running job")
            }
            (Command::Suspend, State::Queued | State::Waiting) => {
                format!("; `qyard hold {id}` keeps it from starting")
            }
            (Command::Release, State::Suspended) => format!("; `qyard resume {id}` continues it"),
            (Command::Resume, State::Held) => format!("; `qyard release {id}` lets it start"),
            (Command::Retry(_), State::Succeeded) => {
                format!("; `qyard retry {id} --succeeded` runs it again")
            }
            (Command::Modify(_), State::Failed | State::Cancelled) => {
                format!("; run `qyard retry {id} --hold`, modify it, and release it")
            }
            (Command::Retry(_), State::Failed) if is_damaged => "; its record is damaged, so submit it again".into(),
            (Command::Retry(_), _) if !state.is_final() => {
                format!(", and no task of it is {fitting}")
            }
            _ => String::new(),
        };
        Ok(Refusal::conflict(format!("cannot {verb} job {id}: {standing}{next_step}")))
    }
}

/// Where the command puts a task, if it applies. Asking for what already holds is no error.
fn moved(command: &Command, place: Place) -> Option<Place> {
    match (command, place) {
        (Command::Hold, Place::Queued | Place::Held) => Some(Place::Held),
        (Command::Release, Place::Held) => Some(Place::Queued),
        (_, Place::Running { shepherd, since, suspended, cancelling }) => {
            let (suspended, cancelling) = match command {
                Command::Cancel => (false, true),
                Command::Suspend if !cancelling => (true, false),
                Command::Resume if suspended => (false, cancelling),
                _ => return None,
            };
            Some(Place::Running { shepherd, since, suspended, cancelling })
        }
        _ => None,
    }
}
