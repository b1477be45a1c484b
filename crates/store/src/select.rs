//! Finding the jobs that a command means.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use qyard_model::ledger::Scope;
use qyard_model::{Bytes, JobId, JobRef, QueueId, Refusal, State, Target, Tasks, Time, UserId};

use crate::rows::JOB_COLUMNS;
use crate::{Listed, Reader, Result};

/// A job must pass every part that is set.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub owner: Option<UserId>,
    /// A job that is named by its own id passes whoever owns it.
    pub any_owner_by_id: bool,
    pub queue: Option<QueueId>,
    /// The name itself, or a pattern with `*`, `?` and `[...]`.
    pub name: Option<Bytes>,
    pub states: Vec<State>,
    pub unfinished: bool,
    pub ended_before: Option<Time>,
}

/// Ids, resolved against the store.
#[derive(Clone, Debug, Default)]
pub struct Selected {
    /// Ascending and apart.
    pub ranges: Vec<(JobId, JobId)>,
    /// The jobs that were named one by one.
    pub named: BTreeMap<JobId, Scope>,
    /// Ids that name nothing.
    pub refused: Vec<Refusal>,
}

impl Selected {
    pub fn scope(&self, job: JobId) -> Scope {
        self.named.get(&job).cloned().unwrap_or_else(|| Scope::whole(job, false))
    }

    pub fn contains(&self, job: JobId) -> bool {
        self.ranges.get(self.ranges.partition_point(|(_, high)| *high < job)).is_some_and(|(low, _)| *low <= job)
    }
}

/// Joins ranges that overlap.
fn merged<T: Ord + Copy>(mut ranges: Vec<(T, T)>) -> Vec<(T, T)> {
    ranges.sort();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        kept.1 = if overlaps { kept.1.max(next.1) } else { kept.1 };
        overlaps
    });
    ranges
}

impl Reader {
    /// The one job, and its tasks, that `target` names.
    pub fn resolve(&self, caller: UserId, target: Target) -> Result<(JobId, Tasks)> {
        let job = match target.jobs {
            JobRef::One(job) => {
                let sql = "SELECT id FROM jobs WHERE id <= ? ORDER BY id DESC";
                let nearest = self.one(sql, [job.min(JobId::MAX).0], |row| row.get().map(JobId))?;
                let array = nearest.filter(|nearest| *nearest < job && target.indices.is_none());
                // The numbers after an array's own may be those of its tasks.
                if let Some((array, spec)) = array.and_then(|array| Some((array, self.spec(array).ok()?)))
                    && job.0 - array.0 <= spec.further_numbers().into()
                {
                    return Ok((array, Tasks::one((job.0 - array.0 - 1) as u32)));
                }
                nearest.filter(|nearest| *nearest == job).ok_or_else(|| Refusal::no_such_job(job))?
            }
            JobRef::Last => self
                .one(
                    "SELECT id FROM jobs WHERE owner = ? AND id <= ? ORDER BY id DESC",
                    (caller.0, JobId::MAX.0),
                    |row| row.get().map(JobId),
                )?
                .ok_or_else(|| {
                    Refusal::not_found("there is no last job: you have none; `qyard submit COMMAND` queues one")
                })?,
            JobRef::Range(..) => {
                return Err(Refusal::invalid(format!("{target} is several jobs; name one")).into());
            }
        };
        let Some((low, high)) = target.indices else { return Ok((job, Tasks::ALL)) };
        let indices = self.spec(job)?.array.ok_or_else(|| Refusal::not_found(format!("job {job} is not an array")))?;
        let no_such_task =
            || Refusal::not_found(format!("there is no task {target}; job {job} has the tasks {indices}"));
        Ok((job, indices.between(low, high).ok_or_else(no_such_task)?))
    }

    /// No targets at all mean every job.
    pub fn select(&self, caller: UserId, targets: &[Target]) -> Result<Selected> {
        let mut ranges = if targets.is_empty() { vec![(JobId::MIN, JobId::MAX)] } else { Vec::new() };
        let (mut named, mut refused) = (BTreeMap::<JobId, Vec<(u32, u32)>>::new(), Vec::new());
        for &target in targets {
            let found = match target.jobs {
                JobRef::Range(low, high) => self
                    .one("SELECT 1 FROM jobs WHERE id BETWEEN ? AND ?", (low.0, high.min(JobId::MAX).0), |_| {
                        Ok((low, high.min(JobId::MAX)))
                    })?
                    .ok_or_else(|| Refusal::not_found(format!("there is no job from {low} to {high}")).into()),
                _ => self.resolve(caller, target).map(|(job, tasks)| {
                    named.entry(job).or_default().push((tasks.first, tasks.last));
                    (job, job)
                }),
            };
            match found {
                Ok(range) => ranges.push(range),
                Err(crate::Error::Refused(refusal)) => refused.push(refusal),
                Err(error) => return Err(error),
            }
        }
        let scope = |(job, parts)| {
            let tasks = merged(parts).into_iter().map(|(first, last)| Tasks { first, last }).collect();
            (job, Scope { job, tasks, named: true })
        };
        Ok(Selected { ranges: merged(ranges), named: named.into_iter().map(scope).collect(), refused })
    }

    pub fn unfinished(&self) -> Result<Vec<JobId>> {
        self.all("SELECT id FROM jobs INDEXED BY jobs_by_end WHERE ended_at IS NULL", [], |row| row.get().map(JobId))
    }

    pub fn ended_since(&self, since: Time) -> Result<Vec<JobId>> {
        self.all("SELECT id FROM jobs INDEXED BY jobs_by_end WHERE ended_at >= ?", [since.0], |row| {
            row.get().map(JobId)
        })
    }

    /// As `select`, for a request that is refused whole if one of its ids names nothing.
    pub fn select_all(&self, caller: UserId, targets: &[Target]) -> Result<Selected> {
        let selected = self.select(caller, targets)?;
        selected.refused.first().cloned().map_or(Ok(selected), |refusal| Err(refusal.into()))
    }

    /// Visits the matching jobs in order of id until `visit` breaks.
    pub fn scan(
        &self,
        ranges: &[(JobId, JobId)],
        filter: &Filter,
        mut visit: impl FnMut(Listed) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut flow = ControlFlow::Continue(());
        let rest = if filter.unfinished { "AND ended_at IS NULL ORDER BY id" } else { "ORDER BY id" };
        for &range in ranges {
            self.matching(range, filter, rest, |listed| {
                flow = visit(listed);
                flow
            })?;
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Visits the matching finished jobs, from the latest to end, until `visit` breaks.
    pub fn scan_latest_finished(&self, filter: &Filter, visit: impl FnMut(Listed) -> ControlFlow<()>) -> Result<()> {
        self.matching((JobId::MIN, JobId::MAX), filter, "AND ended_at IS NOT NULL ORDER BY ended_at DESC", visit)
    }

    fn matching(
        &self,
        (low, high): (JobId, JobId),
        filter: &Filter,
        rest: &str,
        mut visit: impl FnMut(Listed) -> ControlFlow<()>,
    ) -> Result<()> {
        // Left to itself the planner goes by the range of ids, which reads all of history.
        let index = if rest.contains("ended_at") { "INDEXED BY jobs_by_end" } else { "NOT INDEXED" };
        let sql = format!(
            "SELECT {JOB_COLUMNS}, is_array, name, summary FROM jobs {index}
             WHERE id BETWEEN ?1 AND ?2 AND (?3 IS NULL OR owner = ?3) AND (?4 IS NULL OR queue = ?4)
               AND (?5 IS NULL OR name = ?5 OR CAST(name AS TEXT) GLOB CAST(?5 AS TEXT))
               AND (?6 = '' OR instr(?6, state)) AND (?7 IS NULL OR ended_at < ?7) {rest}"
        );
        let states: Vec<&str> = filter.states.iter().map(Into::into).collect();
        let parameters = (
            low.0,
            high.0,
            filter.owner.filter(|_| !filter.any_owner_by_id || low < high).map(|owner| owner.0),
            filter.queue.map(|queue| queue.0),
            filter.name.as_deref(),
            states.join(" "),
            filter.ended_before.map(|at| at.0),
        );
        self.each(&sql, parameters, |row| {
            let (job, is_array, name) = (row.job_or_wreck()?, row.get()?, row.bytes()?);
            Ok(visit(Listed { job, is_array, name, summary: row.text().unwrap_or_default() }))
        })
    }
}
