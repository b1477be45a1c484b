//! Running finished tasks again, and bringing back the jobs that ended for want of them.

use std::collections::BTreeSet;

use qyard_model::api::{ControlResult, EventKind, Retry};
use qyard_model::ledger::{Change, Dependency, EndedFrom, Ending, History, Job, Place, Scope, Span};
use qyard_model::{JobId, Outcome, Reason, Refusal, Role, State, Tasks, Time};

use crate::caps::Party;
use crate::dependencies::Verdict;
use crate::{Actor, Command, Core};

/// A standing ending, and the parts of it that are to run again.
type Reopening = (Ending, Vec<Tasks>);

impl Core {
    pub(crate) fn retry(
        &mut self,
        now: Time,
        actor: &Actor,
        retry: &Retry,
        scopes: &[Scope],
        history: &dyn History,
    ) -> ControlResult {
        let mut result = ControlResult::default();
        let mut dependents = BTreeSet::new();
        let mut scopes = scopes.iter().peekable();
        // In order of id, so that every job is judged after all that it depends on.
        loop {
            let scope = scopes.next_if(|scope| dependents.first().is_none_or(|dependent| scope.job <= *dependent));
            let job = match scope {
                Some(scope) => scope.job,
                None => match dependents.first() {
                    Some(dependent) => *dependent,
                    None => return result,
                },
            };
            let is_dependent = dependents.remove(&job);
            match self.retry_job(now, (actor, retry), job, scope, is_dependent, history) {
                Ok(Some((was_asked, more))) => {
                    if was_asked { &mut result.changed } else { &mut result.revived }.push(job);
                    dependents.extend(more);
                }
                Ok(None) => {}
                Err(refusal) => result.refused.push(refusal),
            }
        }
    }

    /// If the job came back, says whether it was asked for itself, and gives its dependents.
    /// All is read before anything is changed, so a refusal leaves the job as it was.
    fn retry_job(
        &mut self,
        now: Time,
        (actor, retry): (&Actor, &Retry),
        id: JobId,
        scope: Option<&Scope>,
        is_dependent: bool,
        history: &dyn History,
    ) -> Result<Option<(bool, Vec<JobId>)>, Refusal> {
        let asked = scope.map(|scope| reopenings(scope, &retry.states, history)).transpose()?.unwrap_or_default();
        let is_asked = !asked.is_empty();
        let reopenings = if is_asked || !is_dependent { asked } else { lost_to_dependencies(id, history)? };
        let stored = history.job(id)?.filter(|job| !reopenings.is_empty() && job.reason != Some(Reason::Damaged));
        let Some(stored) = stored else {
            let named = scope.filter(|scope| scope.named);
            return named
                .map_or(Ok(None), |scope| Err(self.inapplicable(&Command::Retry(retry.clone()), scope, history)?));
        };
        // Held, the job of a deleted queue can come back to be moved.
        if !(is_asked && retry.hold && self.queue(stored.queue).is_err()) {
            let (party, account) =
                (Party::of(&stored), (actor.account.user == stored.owner).then_some(&*actor.account));
            let hint = if self.queue(party.queue).is_err() { "; retry it with --hold, and move it" } else { "" };
            self.check_door(party, account, (!stored.state.is_final()).then_some(party))
                .map_err(|refusal| Refusal { message: format!("cannot retry job {id}: {refusal}{hint}"), ..refusal })?;
        }
        let by = actor.signature(stored.owner).filter(|_| is_asked);
        let ignore_dependencies = is_asked && retry.ignore_dependencies;
        let unmet = if ignore_dependencies { Vec::new() } else { history.unmet(id)? };
        let verdicts = self.judge(id, &unmet, history)?;
        if let Some((dependency, _)) = verdicts.iter().find(|(_, verdict)| *verdict == Verdict::Never) {
            return if is_asked { Err(hopeless(id, *dependency)) } else { Ok(None) };
        }
        let (outcome, dependents) = (outcome_of_rest(&stored, &reopenings, history)?, history.dependents(id)?);

        // Cancelling and retrying is no way out of an operator's hold.
        let stays_locked = stored.locked && (actor.role == Role::User || retry.hold || !stored.state.is_final());
        if !self.jobs.contains_key(&id) {
            self.admit(now, stored);
        }
        reopenings.iter().for_each(|reopening| self.reopen(reopening, (is_asked && retry.hold) || stays_locked));
        let job = &mut self.entry_mut(id).job;
        (job.outcome, job.ended_at, job.locked) = (outcome, None, stays_locked);
        self.forget_start_of_single(id);
        if ignore_dependencies {
            self.dependencies.clear(id);
            self.changes.push(Change::DependenciesCleared(id));
        }
        self.depend(now, id, verdicts);
        let part = scope.filter(|scope| is_asked && !scope.is_whole() && scope.tasks.len() == 1);
        self.note(now, id, EventKind::Retried, part.map(|scope| scope.tasks[0]), by);
        self.touch(now, id);
        Ok(Some((is_asked, dependents)))
    }

    fn reopen(&mut self, (ending, parts): &Reopening, hold: bool) {
        self.changes.push(Change::Reopened(*ending));
        let attempt = ending.attempt.saturating_add(u32::from(ending.from == EndedFrom::Shepherd));
        // A job that was held when its dependency failed comes back held.
        let was_held = ending.from == EndedFrom::Hold && ending.outcome.reason == Some(Reason::DependencyFailed);
        let place = if hold || was_held { Place::Held } else { Place::Queued };
        let mut rests = vec![ending.tasks];
        for &tasks in parts {
            let count = self.entry_mut(ending.job).job.tally.of(ending.outcome.state());
            *count = count.saturating_sub(tasks.count());
            self.put_span(Span { job: ending.job, tasks, attempt, failures: 0, place, sequel: None });
            let rest = rests.pop().expect("parts are ascending and within their ending");
            rests.extend(rest.without(tasks));
        }
        self.changes.extend(rests.into_iter().map(|tasks| Change::Ended(Ending { tasks, ..*ending })));
    }
}

/// The first of the worst outcomes that will still stand.
fn outcome_of_rest(job: &Job, reopenings: &[Reopening], history: &dyn History) -> Result<Option<Outcome>, Refusal> {
    let whole = reopenings.iter().filter(|(ending, parts)| *parts == [ending.tasks]);
    let gone: BTreeSet<Tasks> = whole.map(|(ending, _)| ending.tasks).collect();
    for (count, state) in [(job.tally.failed, State::Failed), (job.tally.cancelled, State::Cancelled)] {
        let endings = history.endings(job.id, Tasks::ALL, &[state], (gone.len() + 1).min(count as usize))?;
        if let Some(ending) = endings.iter().find(|ending| !gone.contains(&ending.tasks)) {
            return Ok(Some(ending.outcome));
        }
    }
    Ok(None)
}

fn reopenings(scope: &Scope, states: &[State], history: &dyn History) -> Result<Vec<Reopening>, Refusal> {
    let mut found: Vec<Reopening> = Vec::new();
    for &tasks in &scope.tasks {
        for ending in history.endings(scope.job, tasks, states, usize::MAX)? {
            let part = ending.tasks.overlap(tasks);
            match found.last_mut() {
                Some((last, parts)) if *last == ending => parts.extend(part),
                _ => found.push((ending, part.into_iter().collect())),
            }
        }
    }
    Ok(found)
}

fn lost_to_dependencies(job: JobId, history: &dyn History) -> Result<Vec<Reopening>, Refusal> {
    let mut found = reopenings(&Scope::whole(job, false), &[State::Cancelled], history)?;
    found.retain(|(ending, _)| ending.outcome.reason == Some(Reason::DependencyFailed));
    Ok(found)
}

fn hopeless(job: JobId, Dependency { on, .. }: Dependency) -> Refusal {
    Refusal::conflict(format!(
        "cannot retry job {job}: job {on} did not end as it requires; retry job {on} if it is kept, or add --ignore-dependencies"
    ))
}
