//! Commands on existing jobs. Who may give them has been checked, but for what depends on the job's state.

use qyard_model::api::{ControlResult, EventKind, Retry};
use qyard_model::ledger::{History, Place, Scope, Sequel, Span};
use qyard_model::{JobId, QueueId, Reason, Refusal, Role, ShepherdId, Signalling, State, Tasks, Time};

use crate::{Actor, Core, Effect, Modification, Ticket};

#[derive(Clone, Debug)]
pub enum Command {
    Cancel,
    Hold,
    Release,
    Suspend,
    Resume,
    Retry(Retry),
    Modify(Box<Modification>),
    Move(QueueId),
    Requeue(Sequel),
    Signal(Signalling),
}

/// A command that waits for shepherds to say which of its tasks have started.
pub(crate) struct Parked {
    ticket: Ticket,
    actor: Actor,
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
        actor: Actor,
        command: Command,
        scopes: Vec<Scope>,
        history: &dyn History,
    ) -> Result<(), Refusal> {
        if let Command::Retry(retry) = &command {
            let result = self.retry(now, &actor, retry, &scopes, history);
            self.effects.push(Effect::Answer(ticket, result));
            return Ok(());
        }
        self.carry_out(now, Parked { ticket, actor, command, scopes, result: ControlResult::default() }, history)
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
            let (is_marked, out_of_reach) = self.leave_word(now, &work.command, &scope);
            let is_excused = out_of_reach.is_some();
            work.result.refused.extend(out_of_reach);
            match self.apply(now, &work.actor, &work.command, &scope, history) {
                Ok(is_applied) if is_applied || is_marked => work.result.changed.push(scope.job),
                Ok(_) if is_excused => {}
                Ok(_) if scope.named => work.result.refused.push(self.inapplicable(&work.command, &scope, history)?),
                Ok(_) => {}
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

    pub(crate) fn grants_within(&self, scope: &Scope) -> impl Iterator<Item = (ShepherdId, Tasks)> {
        let spans = scope.tasks.iter().flat_map(|tasks| self.spans_within(scope.job, *tasks));
        spans.filter_map(|(span, part)| if let Place::Granted(lane) = span.place { Some((lane, part)) } else { None })
    }

    /// Recalls the scope's grants, if it has any, and keeps the job from getting more.
    fn take_back(&mut self, scope: &Scope) -> bool {
        let holders: Vec<_> = self.grants_within(scope).map(|(lane, _)| lane).collect();
        holders.iter().for_each(|lane| self.recall(*lane));
        if holders.iter().all(|lane| self.is_silent(*lane)) {
            return false;
        }
        self.entry_mut(scope.job).parked += 1;
        self.refresh(scope.job);
        true
    }

    /// Says whether the command found anything to apply to.
    fn apply(
        &mut self,
        now: Time,
        actor: &Actor,
        command: &Command,
        scope: &Scope,
        history: &dyn History,
    ) -> Result<bool, Refusal> {
        let job = scope.job;
        if self.jobs.get(&job).is_none_or(|entry| entry.job.state.is_final()) {
            return Ok(false);
        }
        let qyard_model::ledger::Job { owner, locked, .. } = self.jobs[&job].job;
        let is_undoing = matches!(command, Command::Release | Command::Resume);
        if (is_undoing || matches!(command, Command::Requeue(_))) && locked && actor.role == Role::User {
            return Err(Refusal::forbidden(format!(
                "an operator has stopped job {job}, and only one can let it go on"
            )));
        }
        let kind = match command {
            Command::Cancel => EventKind::CancelRequested,
            Command::Hold => EventKind::Held,
            Command::Release => EventKind::Released,
            Command::Suspend => EventKind::Suspended,
            Command::Resume => EventKind::Resumed,
            Command::Signal(_) => EventKind::Signalled,
            Command::Requeue(_) if history.spec(job)?.input.is_some() => {
                return Err(Refusal::conflict(format!(
                    "cannot requeue job {job}: its input comes from a command, and only once"
                )));
            }
            Command::Requeue(_) => EventKind::Requeued,
            Command::Retry(_) => return Ok(false),
            Command::Modify(_) | Command::Move(_) if !scope.is_whole() => {
                return Err(Refusal::invalid(format!("tasks cannot be changed one by one; name job {job} as a whole")));
            }
            Command::Modify(change) => return self.modify(now, actor, change, job, history).map(|()| true),
            Command::Move(queue) => return self.move_job(now, actor, (job, *queue), history).map(|()| true),
        };
        let mut applied = false;
        for &tasks in &scope.tasks {
            let paused = scope.is_whole() && self.pause(command, job);
            let ended = matches!(command, Command::Cancel) && self.end_unstarted(now, job, tasks, Reason::Cancelled);
            let signalled =
                if let Command::Signal(signalling) = command { self.signal(job, tasks, *signalling)? } else { false };
            if self.move_spans(command, job, tasks) | paused | ended | signalled {
                self.note(now, job, kind, Some(tasks).filter(|_| !scope.is_whole()), actor.signature(owner));
                applied = true;
            }
        }
        if applied {
            let stored = &mut self.entry_mut(job).job;
            let is_stopped = stored.paused || stored.tally.held + stored.tally.suspended > 0;
            let is_imposed = matches!(command, Command::Hold | Command::Suspend | Command::Requeue(Sequel::Hold))
                && actor.account.user != owner;
            stored.locked = (locked || is_imposed) && (is_stopped || !is_undoing);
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
        let moves: Vec<_> =
            self.spans_within(job, tasks).filter_map(|(span, part)| Some((part, moved(command, span)?))).collect();
        for &(tasks, span) in &moves {
            self.take_tasks(span.key(), tasks);
            self.put_span(Span { tasks, ..span });
            self.steer(Span { tasks, ..span });
        }
        !moves.is_empty()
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
            Command::Requeue(_) => ("requeue", "running"),
            Command::Signal(_) => ("signal", "running"),
            Command::Resume => ("resume", "suspended"),
            Command::Retry(_) => ("retry", "finished in the state asked for"),
            Command::Modify(_) => ("modify", "unfinished"),
            Command::Move(_) => ("move", "unfinished"),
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
            (Command::Requeue(_), State::Failed | State::Cancelled) => format!("; `qyard retry {id}` runs it again"),
            (Command::Retry(_) | Command::Requeue(_), State::Succeeded) => {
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
fn moved(command: &Command, span: Span) -> Option<Span> {
    let (place, sequel) = match (command, span.place, span.sequel) {
        (Command::Hold, Place::Queued | Place::Held, _) => (Place::Held, None),
        (Command::Release, Place::Held, _) => (Place::Queued, None),
        (Command::Hold, place, Some(_)) => (place, Some(Sequel::Hold)),
        (Command::Release, place, Some(Sequel::Hold)) => (place, Some(Sequel::Queue)),
        (_, Place::Running { shepherd, since, suspended, cancelling }, sequel) => {
            let (suspended, cancelling, sequel) = match command {
                Command::Cancel => (false, true, None),
                Command::Requeue(wanted) if !cancelling || sequel.is_some() => (false, true, Some(*wanted)),
                Command::Suspend if !cancelling => (true, false, None),
                Command::Resume if suspended => (false, cancelling, sequel),
                _ => return None,
            };
            (Place::Running { shepherd, since, suspended, cancelling }, sequel)
        }
        _ => return None,
    };
    Some(Span { place, sequel, ..span })
}
