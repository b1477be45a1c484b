//! From stored records to what the API shows.

mod detail;
mod explain;

use std::sync::Arc;

use qyard_core::Actor;
use qyard_model::api::{JobRow, TaskQuery, TaskRow};
use qyard_model::config::Config;
use qyard_model::ledger::{Ending, Job, Place, Span};
use qyard_model::{
    Bytes, Indices, JobId, JobRef, Outcome, Reason, Refusal, Role, Spec, State, Stream, Target, Tasks, UserId,
    printable,
};
use qyard_store::{Listed, Reader};

use crate::site::Site;

type Result<T> = std::result::Result<T, Refusal>;

/// Somebody who looks at jobs. What a job runs, and where, is for its owner and for managers.
pub(crate) struct Viewer<'a> {
    site: &'a Site,
    config: Arc<Config>,
    /// `None` for one who may read all.
    only_of: Option<UserId>,
}

impl<'a> Viewer<'a> {
    pub(crate) fn new(site: &'a Site, actor: &Actor) -> Self {
        Self { only_of: (actor.role < Role::Manager).then_some(actor.account.user), ..Self::daemon(site) }
    }

    pub(crate) fn daemon(site: &'a Site) -> Self {
        Self { site, config: site.setup().config.clone(), only_of: None }
    }

    pub(crate) fn may_read(&self, job: &Job) -> bool {
        self.only_of.is_none_or(|user| user == job.owner)
    }
}

pub(crate) fn row<'a>(viewer: &'a Viewer, Listed { job, is_array, name, summary }: &Listed<'a>) -> JobRow<'a> {
    let outcome = job.outcome.filter(|_| job.state.is_final());
    JobRow {
        id: job.id.into(),
        name: printable(name),
        user: viewer.site.directory.name(job.owner).into(),
        queue: viewer.config.queue_names.name(job.queue).into(),
        host: job.started_at.map(|_| viewer.site.host.as_str().into()),
        state: job.state,
        reason: job.reason,
        exit_code: outcome.and_then(Outcome::exit_code),
        signal: outcome.and_then(Outcome::signal),
        priority: job.settings.priority,
        cpus: job.settings.demand.cpus,
        submitted_at: job.submitted_at,
        started_at: job.started_at,
        ended_at: job.ended_at,
        tasks: is_array.then_some(job.tally),
        summary: if viewer.may_read(job) { *summary } else { "" }.into(),
    }
}

fn seconds(micros: i64) -> f64 {
    micros as f64 / 1e6
}

fn target(job: JobId, indices: Option<&Indices>, tasks: Tasks) -> Target {
    Target {
        jobs: JobRef::One(job),
        indices: indices.map(|indices| (indices.index(tasks.first), indices.index(tasks.last))),
    }
}

/// One job as it is stored.
pub(crate) struct Subject {
    pub(crate) job: Job,
    pub(crate) spec: Spec,
}

impl Subject {
    pub(crate) fn read(reader: &Reader, id: JobId) -> Result<Self> {
        let job = reader.find_job(id)?.ok_or_else(|| Refusal::no_such_job(id))?;
        // A damaged job is still shown, with what is left of it.
        let spec = reader.spec(id).or_else(
            |error| {
                if error.is_damaged_record() { Ok(Spec::default()) } else { Err(error) }
            },
        )?;
        Ok(Self { job, spec })
    }

    /// With only what the viewer may see, so that no view can give more away.
    pub(crate) fn read_for(viewer: &Viewer, reader: &Reader, id: JobId) -> Result<Self> {
        let Self { job, spec } = Self::read(reader, id)?;
        let Spec { array, limits, warning, scratch, .. } = spec.clone();
        Ok(Self {
            spec: if viewer.may_read(&job) {
                spec
            } else {
                Spec { array, limits, warning, scratch, ..Spec::default() }
            },
            job,
        })
    }

    fn index(&self, position: u32) -> Option<u32> {
        self.spec.array.as_ref().map(|indices| indices.index(position))
    }

    /// The position of the one task that `tasks` are, if they are one.
    pub(crate) fn single(&self, tasks: Tasks) -> Option<u32> {
        (self.spec.array.is_none() || tasks.count() == 1).then_some(tasks.first)
    }

    /// The file that `-o` or `-e` names for a task.
    pub(crate) fn named_file(&self, position: u32, stream: Stream) -> Option<Bytes> {
        let path = self.spec.pattern(stream)?.expand(self.job.id, self.index(position), &self.spec.name);
        Some(self.spec.folder.as_path().join(path.as_path()).into())
    }

    pub(crate) fn tasks(&self, reader: &Reader, tasks: Tasks, query: TaskQuery) -> Result<Vec<TaskRow>> {
        let from = match (query.from, &self.spec.array) {
            (Some(from), Some(indices)) => indices.between(from, u32::MAX),
            _ => Some(Tasks::ALL),
        };
        let Some(tasks) = from.and_then(|from| from.overlap(tasks)) else { return Ok(Vec::new()) };
        let limit = query.limit.map_or(TaskQuery::PAGE, |limit| limit.min(TaskQuery::PAGE)) as usize;
        let is_wanted = |state| query.state.is_none_or(|wanted| wanted == state);
        let spans = reader.spans(self.job.id, tasks, limit, |span| is_wanted(self.standing(span).0))?;
        let endings = match query.state {
            Some(state) if !state.is_final() => Vec::new(),
            _ => reader.standing_endings(self.job.id, tasks, limit, |ending| is_wanted(ending.outcome.state()))?,
        };
        let unfinished = spans.iter().map(|span| self.unfinished_row(span, tasks));
        let mut rows: Vec<_> =
            unfinished.chain(endings.iter().map(|ending| self.finished_row(ending, tasks))).collect();
        rows.sort_by_key(|row| row.id.indices);
        rows.truncate(limit);
        for row in rows.iter_mut().filter(|row| self.spec.has_lines && row.count == 1) {
            // Lines are numbered from 1.
            let position = row.id.indices.map_or(0, |(number, _)| number.saturating_sub(1));
            row.line = reader.lines(self.job.id, Tasks::one(position)).ok().and_then(|mut lines| lines.pop());
        }
        Ok(rows)
    }

    fn standing(&self, span: &Span) -> (State, Option<Reason>) {
        match span.place {
            Place::Queued if matches!(self.job.state, State::Waiting | State::Routing) => {
                (self.job.state, self.job.reason)
            }
            place => (place.state(), None),
        }
    }

    fn blank_row(
        &self,
        covers: Tasks,
        wanted: Tasks,
        attempt: u32,
        (state, reason): (State, Option<Reason>),
    ) -> TaskRow {
        let tasks = covers.overlap(wanted).unwrap_or(covers);
        TaskRow {
            id: target(self.job.id, self.spec.array.as_ref(), tasks),
            count: tasks.count(),
            line: None,
            attempt,
            state,
            reason,
            exit_code: None,
            signal: None,
            started_at: None,
            ended_at: None,
            cpu_seconds: None,
            peak_memory_bytes: None,
            stdout_bytes: None,
            stderr_bytes: None,
        }
    }

    fn unfinished_row(&self, span: &Span, wanted: Tasks) -> TaskRow {
        let started_at = if let Place::Running { since, .. } = span.place { Some(since) } else { None };
        TaskRow { started_at, ..self.blank_row(span.tasks, wanted, span.attempt, self.standing(span)) }
    }

    fn finished_row(&self, ending: &Ending, wanted: Tasks) -> TaskRow {
        let Ending { outcome, run, .. } = *ending;
        let usage = run.filter(|run| run.start_failure.is_none());
        TaskRow {
            exit_code: outcome.exit_code(),
            signal: outcome.signal(),
            started_at: ending.started_at,
            ended_at: Some(ending.ended_at),
            cpu_seconds: usage.map(|run| seconds(run.cpu_micros)),
            peak_memory_bytes: usage.map(|run| run.peak_memory_bytes),
            stdout_bytes: run.map(|run| run.stdout_bytes),
            stderr_bytes: run.map(|run| run.stderr_bytes),
            ..self.blank_row(ending.tasks, wanted, ending.attempt, (outcome.state(), outcome.reason))
        }
    }
}
