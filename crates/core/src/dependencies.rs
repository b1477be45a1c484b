//! Jobs that wait for other jobs.

use std::collections::BTreeSet;

use qyard_model::ledger::{Change, Dependency, History};
use qyard_model::{Condition, JobId, Reason, Refusal, State, Tasks, Time, limits};

use crate::Core;

/// So many dependencies a job may always have.
const FEW: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Pending,
    Met,
    Never,
}

/// The dependencies that are still open, indexed from both ends.
#[derive(Default)]
pub(crate) struct Unmet {
    by_dependent: BTreeSet<(JobId, Dependency)>,
    by_target: BTreeSet<(Dependency, JobId)>,
    /// Decided, with whether they are met, and not yet passed on to the dependent.
    decided: Vec<(JobId, Dependency, bool)>,
}

/// The bounds of all dependencies on the given jobs and tasks, in their sort order.
fn bounds(on: (JobId, JobId), task: (Option<u32>, Option<u32>)) -> (Dependency, Dependency) {
    let lowest = Dependency { on: on.0, task: task.0, condition: Condition::Succeeded };
    (lowest, Dependency { on: on.1, task: task.1, condition: Condition::Ended })
}

impl Unmet {
    pub(crate) fn insert(&mut self, job: JobId, dependency: Dependency) {
        self.by_dependent.insert((job, dependency));
        self.by_target.insert((dependency, job));
    }

    fn remove(&mut self, job: JobId, dependency: Dependency) -> bool {
        self.by_target.remove(&(dependency, job));
        self.by_dependent.remove(&(job, dependency))
    }

    pub(crate) fn of(&self, job: JobId) -> impl Iterator<Item = Dependency> {
        let (low, high) = bounds((JobId::MIN, JobId::MAX), (None, None));
        self.by_dependent.range((job, low)..=(job, high)).map(|(_, dependency)| *dependency)
    }

    pub(crate) fn blocks(&self, job: JobId) -> bool {
        self.of(job).next().is_some()
    }

    pub(crate) fn clear(&mut self, job: JobId) {
        for dependency in self.of(job).collect::<Vec<_>>() {
            self.remove(job, dependency);
        }
    }

    pub(crate) fn job_ended(&mut self, job: JobId, succeeded: bool) {
        self.clear(job);
        self.decide(bounds((job, job), (None, None)), succeeded);
    }

    pub(crate) fn job_started(&mut self, job: JobId) {
        let start = Dependency { on: job, task: None, condition: Condition::Started };
        self.decide((start, start), true);
    }

    pub(crate) fn tasks_ended(&mut self, job: JobId, tasks: Tasks, succeeded: bool) {
        self.decide(bounds((job, job), (Some(tasks.first), Some(tasks.last))), succeeded);
    }

    fn decide(&mut self, (low, high): (Dependency, Dependency), succeeded: bool) {
        let waiting = self.by_target.range((low, JobId::MIN)..=(high, JobId::MAX));
        self.decided
            .extend(waiting.map(|(dependency, job)| (*job, *dependency, dependency.condition.is_met_by(succeeded))));
    }
}

impl Core {
    /// Says how each of `job`'s dependencies stands now. Changes nothing, so it may still refuse.
    pub(crate) fn judge(
        &self,
        job: JobId,
        dependencies: &[Dependency],
        history: &dyn History,
    ) -> Result<Vec<(Dependency, Verdict)>, Refusal> {
        limits::check_count("dependencies", dependencies.len(), limits::DEPENDENCIES)?;
        if dependencies.len() > FEW {
            let open = self.dependencies.by_target.len() + dependencies.len();
            limits::check_count("the open dependencies of all jobs", open, limits::OPEN_DEPENDENCIES)?;
        }
        let judge_one = |dependency: &Dependency| {
            if dependency.on >= job {
                return Err(Refusal::invalid(format!(
                    "job {job} can wait only for earlier jobs, not for {}",
                    dependency.on
                )));
            }
            Ok((*dependency, self.verdict(*dependency, history)?))
        };
        dependencies.iter().map(judge_one).collect()
    }

    pub(crate) fn verdict(
        &self,
        Dependency { on, task, condition }: Dependency,
        history: &dyn History,
    ) -> Result<Verdict, Refusal> {
        if condition == Condition::Started && task.is_some() {
            return Err(Refusal::invalid(format!(
                "a job can wait for the start of job {on}, but not of one task of it"
            )));
        }
        let state = match (task.map(Tasks::one), self.jobs.get(&on)) {
            (None, Some(entry)) if condition == Condition::Started && entry.has_begun => return Ok(Verdict::Met),
            (None, Some(entry)) => Some(entry.job.state),
            (None, None) => history.job(on)?.map(|job| job.state),
            (Some(task), _) if self.spans_within(on, task).next().is_some() => {
                return Ok(Verdict::Pending);
            }
            (Some(task), _) => match self.untaken_ending(on, task) {
                Some(state) => Some(state),
                None => history.endings(on, task, &State::FINAL, 1)?.first().map(|ending| ending.outcome.state()),
            },
        };
        Ok(match state {
            Some(state) if !state.is_final() => Verdict::Pending,
            Some(state) if condition.is_met_by(state == State::Succeeded) => Verdict::Met,
            // A job that is gone from the store was finished, in a way that is no longer known.
            None if condition >= Condition::Started => Verdict::Met,
            _ => Verdict::Never,
        })
    }

    /// How a task ended, if that was so recent that `History` cannot know.
    fn untaken_ending(&self, job: JobId, task: Tasks) -> Option<State> {
        self.dirty_jobs.contains(&job).then_some(())?;
        self.changes.iter().rev().find_map(|change| match change {
            Change::Ended(ending) if ending.job == job && ending.tasks.overlap(task).is_some() => {
                Some(ending.outcome.state())
            }
            _ => None,
        })
    }

    /// Makes `job` wait as judged. The caller touches it afterwards.
    pub(crate) fn depend(&mut self, now: Time, job: JobId, verdicts: Vec<(Dependency, Verdict)>) {
        let mut is_hopeless = false;
        for (dependency, verdict) in verdicts {
            self.changes.push(Change::Dependency { job, dependency, met: verdict == Verdict::Met });
            match verdict {
                Verdict::Pending => self.dependencies.insert(job, dependency),
                Verdict::Met => {}
                Verdict::Never => is_hopeless = true,
            }
        }
        if is_hopeless {
            self.give_up(now, job);
        }
    }

    /// Passes one decided dependency on, and returns the dependent that it changed.
    pub(crate) fn settle_next_dependency(&mut self, now: Time) -> Option<JobId> {
        while let Some((job, dependency, met)) = self.dependencies.decided.pop() {
            if self.dependencies.remove(job, dependency) {
                if met {
                    self.changes.push(Change::Dependency { job, dependency, met })
                } else {
                    self.give_up(now, job)
                }
                return Some(job);
            }
        }
        None
    }

    fn give_up(&mut self, now: Time, job: JobId) {
        self.dependencies.clear(job);
        self.end_unstarted(now, job, Tasks::ALL, Reason::DependencyFailed);
    }
}
