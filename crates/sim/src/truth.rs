//! What users were told and what really ran, and the promises that hold between them and the store.

use std::collections::{BTreeMap, BTreeSet};

use qyard_model::ledger::{Dependency, Ending};
use qyard_model::shepherd::AttemptId;
use qyard_model::{
    Allocation, Capacity, Condition, HostId, JobId, Outcome, Reason, Settings, State, Tally, Tasks, Time, UserId,
};
use qyard_store::Reader;

use crate::{Verdict, promise};

#[derive(Clone)]
pub(crate) struct Known {
    pub(crate) owner: UserId,
    pub(crate) tasks: u32,
    pub(crate) settings: Settings,
    pub(crate) dependencies: Vec<Dependency>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Life {
    Running,
    Ended(Outcome),
    /// It ended, but the power failed or the disk was wiped before that was durable at home, or may have been.
    EndedUnsaved(Outcome),
    Killed,
}

#[derive(Default)]
pub(crate) struct Truth {
    /// Every job that reached the core, by its latest use of the id.
    pub(crate) jobs: BTreeMap<JobId, Known>,
    pub(crate) acknowledged: BTreeSet<JobId>,
    pub(crate) attempts: BTreeMap<AttemptId, Life>,
    /// Tasks whose cancel or hold was acknowledged, and not asked to be undone since.
    pub(crate) barred: BTreeSet<(JobId, u32)>,
    pub(crate) retried: BTreeSet<JobId>,
    pub(crate) requeued: BTreeSet<JobId>,
    /// Where the attempts of guests ran, as their home calls it.
    pub(crate) hosts: BTreeMap<AttemptId, HostId>,
    /// Those whose files a host gave up on.
    pub(crate) undelivered: BTreeSet<AttemptId>,
}

impl Truth {
    fn lives(&self, job: JobId, tasks: Tasks) -> impl Iterator<Item = (&AttemptId, &Life)> {
        self.attempts.range(
            AttemptId { job, position: tasks.first, attempt: 0 }..=AttemptId {
                job,
                position: tasks.last,
                attempt: u32::MAX,
            },
        )
    }

    fn has_succeeded(&self, job: JobId, position: u32) -> bool {
        let is_success = |life: &Life| matches!(life, Life::Ended(outcome) | Life::EndedUnsaved(outcome) if outcome.state() == State::Succeeded);
        self.lives(job, Tasks::one(position)).any(|(_, life)| is_success(life))
    }

    pub(crate) fn enter(&mut self, now: Time, id: AttemptId, life: Life) -> Verdict {
        if life == Life::Running {
            self.check_start(now, id)?;
        }
        self.attempts.insert(id, life);
        Ok(())
    }

    /// The host's disk is gone, with every result that it had yet to bring home.
    pub(crate) fn lose_host(&mut self, host: HostId) {
        for (_, life) in self.attempts.iter_mut().filter(|(id, _)| self.hosts.get(id) == Some(&host)) {
            *life = match *life {
                Life::Running => Life::Killed,
                Life::Ended(outcome) => Life::EndedUnsaved(outcome),
                other => other,
            };
        }
    }

    fn check_start(&self, now: Time, id: AttemptId) -> Verdict {
        promise!(self.jobs.contains_key(&id.job), "{id:?} is of no known job");
        let job = &self.jobs[&id.job];
        promise!(!self.attempts.contains_key(&id), "{id:?} started twice");
        promise!(
            !self.barred.contains(&(id.job, id.position)),
            "{id:?} started after its cancel or hold was acknowledged"
        );
        promise!(job.settings.start_at.is_none_or(|at| at <= now), "{id:?} started before its time");
        let earlier: Vec<_> = self.lives(id.job, Tasks::one(id.position)).collect();
        promise!(earlier.iter().all(|(_, life)| **life != Life::Running), "{id:?} started beside another attempt");
        promise!(
            self.retried.contains(&id.job)
                || self.requeued.contains(&id.job)
                || earlier.len() as u32 <= job.settings.retries,
            "{id:?} ran again unasked"
        );
        let running = self.lives(id.job, Tasks::ALL).filter(|(_, life)| **life == Life::Running).count() as u32;
        promise!(job.settings.at_once.is_none_or(|most| running < most), "{id:?} passed its array's limit");
        for dependency in job.dependencies.iter().filter(|dependency| dependency.condition == Condition::Succeeded) {
            let tasks =
                dependency.task.map_or(Tasks { first: 0, last: self.jobs[&dependency.on].tasks - 1 }, Tasks::one);
            promise!(
                tasks.positions().all(|position| self.has_succeeded(dependency.on, position)),
                "{id:?} started before {dependency:?}"
            );
        }
        Ok(())
    }

    /// Returns how many attempts were lost to reboots.
    pub(crate) fn audit(&self, store: &Reader) -> Verdict<usize> {
        let mut lost = 0;
        for (&id, known) in &self.jobs {
            let Some(job) = store.find_job(id).map_err(|error| error.to_string())? else {
                promise!(!self.acknowledged.contains(&id), "job {id} was acknowledged and is lost");
                promise!(self.lives(id, Tasks::ALL).next().is_none(), "job {id} ran and is not in the store");
                continue;
            };
            promise!(job.state.is_final(), "job {id} never ended: {job:?}");
            let (mut tally, mut next) = (Tally::default(), 0);
            let mut endings =
                store.standing_endings(id, Tasks::ALL, usize::MAX, |_| true).map_err(|error| error.to_string())?;
            for ending in &endings {
                promise!(ending.tasks.first == next, "task {next} of job {id} has no result, or two");
                next = ending.tasks.last + 1;
                *tally.of(ending.outcome.state()) += ending.tasks.count();
            }
            promise!(
                next == known.tasks && tally == job.tally,
                "the results of job {id} do not add up to {:?}",
                job.tally
            );
            for position in 0..known.tasks {
                endings.extend(store.earlier_attempts(id, position).map_err(|error| error.to_string())?);
            }
            self.compare(id, &endings)?;
            lost += endings.iter().filter(|ending| ending.outcome.reason == Some(Reason::HostLost)).count();
        }
        Ok(lost)
    }

    fn compare(&self, job: JobId, endings: &[Ending]) -> Verdict {
        let attempt_of = |ending: &Ending| AttemptId { job, position: ending.tasks.last, attempt: ending.attempt };
        let recorded: BTreeMap<_, _> = endings.iter().map(|ending| (attempt_of(ending), ending.outcome)).collect();
        for ending in endings {
            let (id, host) = (attempt_of(ending), ending.host);
            let real = self.hosts.get(&id).copied().unwrap_or(HostId::HERE);
            promise!(!self.attempts.contains_key(&id) || host == real, "{id:?} ran on {real:?}, and not on {host:?}");
        }
        for (id, outcome) in &recorded {
            promise!(
                outcome.exit.is_none() || self.attempts.contains_key(id),
                "{id:?} has an exit status and never ran"
            );
        }
        for (id, life) in self.lives(job, Tasks::ALL) {
            let outcome = recorded.get(id).map(|outcome| match outcome.reason {
                Some(Reason::NotDelivered) if self.undelivered.contains(id) => Outcome { reason: None, ..*outcome },
                // To its shepherd, a requeue is a cancel.
                Some(Reason::Requeued) if self.requeued.contains(&job) => {
                    Outcome { reason: Some(Reason::Cancelled), ..*outcome }
                }
                _ => *outcome,
            });
            let is_lost = outcome.is_some_and(|outcome| {
                outcome.exit.is_none()
                    && matches!(outcome.reason, Some(Reason::HostLost | Reason::ShepherdLost | Reason::Cancelled))
            });
            let agrees = match *life {
                Life::Running => false,
                Life::Ended(real) => outcome == Some(real),
                Life::EndedUnsaved(real) => outcome == Some(real) || is_lost,
                Life::Killed => is_lost,
            };
            promise!(agrees, "{id:?} was {life:?}, and the store has {outcome:?}");
        }
        Ok(())
    }
}

/// What runs together must fit the host, counted here with none of the core's own arithmetic.
pub(crate) fn check_fit(capacity: &Capacity, running: &[&Allocation]) -> Verdict {
    let sum = |amount: &dyn Fn(&Allocation) -> u64| running.iter().map(|allocation| amount(allocation)).sum::<u64>();
    promise!(sum(&|one| one.demand.cpus.into()) <= capacity.cpus.into(), "CPUs are overbooked by {running:?}");
    promise!(
        sum(&|one| one.demand.extras().memory_bytes) <= capacity.memory_bytes,
        "memory is overbooked by {running:?}"
    );
    for (name, count) in &capacity.resources {
        let used = sum(&|one| one.demand.extras().resources.get(name).map_or(0, |count| (*count).into()));
        promise!(used <= (*count).into(), "{name} is overbooked by {running:?}");
    }
    for gpu in &capacity.gpus {
        let used =
            sum(&|one| if one.gpus.contains(gpu) { one.demand.extras().gpu_thousandths.min(1000).into() } else { 0 });
        promise!(used <= 1000, "{gpu:?} is overbooked by {running:?}");
    }
    promise!(
        capacity.cores.iter().all(|core| sum(&|one| one.cores.contains(core).into()) <= 1),
        "a processor is pinned twice"
    );
    Ok(())
}
