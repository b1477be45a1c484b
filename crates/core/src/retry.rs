//! Running finished tasks again, and bringing back the jobs that ended for want of them.

use std::collections::BTreeSet;

use qyard_model::api::{ControlResult, EventKind, Retry};
use qyard_model::ledger::{Change, Dependency, EndedFrom, Ending, History, Place, Scope, Span};
use qyard_model::{JobId, Reason, Refusal, State, Tasks, Time};

use crate::dependencies::Verdict;
use crate::jobs::severity;
use crate::{Command, Core};

/// A standing ending, and the parts of it that are to run again.
type Reopening = (Ending, Vec<Tasks>);

impl Core {
    pub(crate) fn retry(
        &mut self,
        now: Time,
        retry: &Retry,
        scopes: &[Scope],
        history: &dyn History,
    ) -> Result<ControlResult, Refusal> {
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
                    None => return Ok(result),
                },
            };
            let is_dependent = dependents.remove(&job);
            let asked = scope.map(|scope| reopenings(scope, &retry.states, history)).transpose()?.unwrap_or_default();
            let is_asked = !asked.is_empty();
            let reopenings = if is_asked || !is_dependent { asked } else { lost_to_dependencies(job, history)? };
            if reopenings.is_empty() {
                if let Some(scope) = scope.filter(|scope| scope.named) {
                    result.refused.push(self.inapplicable(&Command::Retry(retry.clone()), scope, history)?);
                }
                continue;
            }

            let ignore_dependencies = is_asked && retry.ignore_dependencies;
            let unmet = if ignore_dependencies { Vec::new() } else { history.unmet(job)? };
            let verdicts = self.judge(job, &unmet, history)?;
            if let Some((dependency, _)) = verdicts.iter().find(|(_, verdict)| *verdict == Verdict::Never) {
                result.refused.extend(is_asked.then(|| hopeless(job, *dependency)));
                continue;
            }
            self.reopen(now, job, &reopenings, history)?;
            if ignore_dependencies {
                self.dependencies.clear(job);
                self.changes.push(Change::DependenciesCleared(job));
            }
            self.depend(now, job, verdicts);
            let tasks = scope
                .filter(|scope| is_asked && !scope.is_whole() && scope.tasks.len() == 1)
                .map(|scope| scope.tasks[0]);
            self.note(now, job, EventKind::Retried, tasks);
            self.touch(now, job);
            if is_asked { &mut result.changed } else { &mut result.revived }.push(job);
            dependents.extend(history.dependents(job)?);
        }
    }

    fn reopen(&mut self, now: Time, id: JobId, reopenings: &[Reopening], history: &dyn History) -> Result<(), Refusal> {
        if !self.jobs.contains_key(&id) {
            self.admit(now, history.job(id)?.ok_or_else(|| Refusal::no_such_job(id))?);
        }
        let mut reopened_whole = BTreeSet::new();
        for (ending, parts) in reopenings {
            self.changes.push(Change::Reopened(*ending));
            let attempt = ending.attempt + u32::from(ending.from == EndedFrom::Shepherd);
            // A job that was held when its dependency failed comes back held.
            let is_held = ending.from == EndedFrom::Hold && ending.outcome.reason == Some(Reason::DependencyFailed);
            let place = if is_held { Place::Held } else { Place::Queued };
            let mut rests = vec![ending.tasks];
            for &tasks in parts {
                *self.entry_mut(id).job.tally.of(ending.outcome.state()) -= tasks.count();
                self.put_span(Span { job: id, tasks, attempt, failures: 0, place });
                let rest = rests.pop().expect("parts are ascending and within their ending");
                rests.extend(rest.without(tasks));
            }
            if rests.is_empty() {
                reopened_whole.insert(ending.tasks);
            }
            self.changes.extend(rests.into_iter().map(|tasks| Change::Ended(Ending { tasks, ..*ending })));
        }

        let tally = self.jobs[&id].job.tally;
        let mut standing = Vec::new();
        if tally.failed + tally.cancelled > 0 {
            standing = history.endings(id, Tasks::ALL, &[State::Failed, State::Cancelled])?;
            standing.retain(|ending| !reopened_whole.contains(&ending.tasks));
        }
        let job = &mut self.entry_mut(id).job;
        job.outcome = standing.iter().rev().map(|ending| ending.outcome).max_by_key(|outcome| severity(*outcome));
        job.ended_at = None;
        self.forget_start_of_single(id);
        Ok(())
    }
}

fn reopenings(scope: &Scope, states: &[State], history: &dyn History) -> Result<Vec<Reopening>, Refusal> {
    let mut found: Vec<Reopening> = Vec::new();
    for &tasks in &scope.tasks {
        for ending in history.endings(scope.job, tasks, states)? {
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
        "cannot retry job {job}: job {on} did not end as it requires; retry job {on}, or add --ignore-dependencies"
    ))
}
