//! From stored records to what the API shows.

mod detail;
mod explain;
pub(crate) mod records;

use std::sync::Arc;

use qyard_core::Actor;
use qyard_model::api::{JobRow, TaskQuery, TaskRow};
use qyard_model::config::Config;
use qyard_model::custody::Stage;
use qyard_model::ledger::{EndedFrom, Ending, Job, Place, Span};
use qyard_model::{
    Bytes, HostId, Indices, JobId, JobRef, Outcome, Particulars, Reason, Refusal, Role, Spec, State, Stream, Target,
    TaskOf, Tasks, UserId, printable,
};
use qyard_store::{Filter, Listed, Reader};

use crate::cluster::Standing;
use crate::site::Site;

type Result<T> = std::result::Result<T, Refusal>;

/// Somebody who looks at jobs. What a job runs, and where, is for its owner and for managers.
pub(crate) struct Viewer<'a> {
    site: &'a Site,
    config: Arc<Config>,
    standing: Arc<Standing>,
    /// `None` for one who may read all.
    only_of: Option<UserId>,
}

impl<'a> Viewer<'a> {
    pub(crate) fn new(site: &'a Site, actor: &Actor) -> Self {
        Self { only_of: (actor.role < Role::Manager).then_some(actor.account.user), ..Self::daemon(site) }
    }

    pub(crate) fn daemon(site: &'a Site) -> Self {
        Self { site, config: site.setup().config.clone(), standing: site.standing(), only_of: None }
    }

    pub(crate) fn may_read(&self, job: &Job) -> bool {
        self.only_of.is_none_or(|user| user == job.owner)
    }
}

pub(crate) fn row<'a>(viewer: &'a Viewer, Listed { job, is_array, name, summary }: &Listed<'a>) -> JobRow<'a> {
    let outcome = job.outcome.filter(|_| job.state.is_final());
    JobRow {
        id: viewer.standing.id(job.id),
        name: printable(name),
        user: viewer.site.directory.name(job.owner).into(),
        queue: viewer.config.queue_names.name(job.queue).into(),
        host: viewer
            .standing
            .name_of(job.host)
            .filter(|_| job.started_at.is_some() || job.host != HostId::HERE)
            .map(Into::into),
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

/// The rows of other homes' tasks that wait or run here, under their own ids.
pub(crate) fn each_guest(
    viewer: &Viewer,
    reader: &Reader,
    filter: &Filter,
    mut visit: impl FnMut(&JobRow),
) -> Result<()> {
    let all = [(JobId::FIRST_GUEST, JobId(i64::MAX))];
    Ok(reader.scan(&all, &Filter { unfinished: true, ..filter.clone() }, |listed| {
        let id = listed.job.id;
        let known_as = || {
            let home = reader.guest(id).ok()?.map(|guest| guest.home).filter(|home| *home != HostId::HERE)?;
            // Also the head is named, as here a plain number would be one of this host's.
            let host = viewer.standing.name_of(home)?.parse().ok();
            let (spec, span) = (reader.spec(id).ok()?, reader.spans(id, Tasks::ALL, 1, |_| true).ok()?.pop()?);
            Some(Target {
                indices: target(id, spec.array.as_ref(), Tasks::one(span.tasks.first)).indices,
                host,
                ..spec.known_as(id)
            })
        };
        let state = if listed.job.state == State::Held { State::Staging } else { listed.job.state };
        let host = Some(viewer.standing.name.as_str().into());
        known_as()
            .into_iter()
            .for_each(|id| visit(&JobRow { id, state, host: host.clone(), tasks: None, ..row(viewer, &listed) }));
        std::ops::ControlFlow::Continue(())
    })?)
}

fn standing(job: &Job, span: &Span) -> (State, Option<Reason>) {
    match span.place {
        Place::Queued if matches!(job.state, State::Waiting | State::Routing) => (job.state, job.reason),
        place => (place.state(), None),
    }
}

fn seconds(micros: i64) -> f64 {
    micros as f64 / 1e6
}

fn target(job: JobId, indices: Option<&Indices>, tasks: Tasks) -> Target {
    Target {
        jobs: JobRef::One(job),
        indices: indices.map(|indices| (indices.index(tasks.first), indices.index(tasks.last))),
        host: None,
    }
}

/// One job as it is stored.
pub(crate) struct Subject {
    pub(crate) job: Job,
    pub(crate) spec: Spec,
    standing: Arc<Standing>,
}

impl Subject {
    pub(crate) fn read(site: &Site, reader: &Reader, id: JobId) -> Result<Self> {
        let job = reader.find_job(id)?.ok_or_else(|| Refusal::no_such_job(id))?;
        // A damaged job is still shown, with what is left of it.
        let spec = reader.spec(id).or_else(
            |error| {
                if error.is_damaged_record() { Ok(Spec::default()) } else { Err(error) }
            },
        )?;
        Ok(Self { job, spec, standing: site.standing() })
    }

    /// With only what the viewer may see, so that no view can give more away.
    pub(crate) fn read_for(viewer: &Viewer, reader: &Reader, id: JobId) -> Result<Self> {
        let Self { job, spec, standing } = Self::read(viewer.site, reader, id)?;
        let Spec { array, limits, warning, scratch, .. } = spec.clone();
        let Particulars { numbers_tasks, memory_limit, .. } = *spec.particulars();
        let particulars = Some(Box::new(Particulars { numbers_tasks, memory_limit, ..Particulars::default() }));
        Ok(Self {
            spec: if viewer.may_read(&job) {
                spec
            } else {
                Spec { array, limits, warning, scratch, particulars, ..Spec::default() }
            },
            job,
            standing,
        })
    }

    fn target(&self, tasks: Tasks) -> Target {
        self.standing.id(target(self.job.id, self.spec.array.as_ref(), tasks))
    }

    /// The position of the one task that `tasks` are, if they are one.
    pub(crate) fn single(&self, tasks: Tasks) -> Option<u32> {
        (self.spec.array.is_none() || tasks.count() == 1).then_some(tasks.first)
    }

    /// The file that `-o` or `-e` names for a task.
    pub(crate) fn named_file(&self, position: u32, host: Option<&str>, stream: Stream) -> Option<Bytes> {
        self.spec.named_file(TaskOf { job: self.job.id, position, host }, stream)
    }

    pub(crate) fn tasks(&self, reader: &Reader, tasks: Tasks, query: TaskQuery) -> Result<Vec<TaskRow>> {
        let from = match (query.from, &self.spec.array) {
            (Some(from), Some(indices)) => indices.between(from, u32::MAX),
            _ => Some(Tasks::ALL),
        };
        let Some(tasks) = from.and_then(|from| from.overlap(tasks)) else { return Ok(Vec::new()) };
        let limit = query.limit.map_or(TaskQuery::PAGE, |limit| limit.min(TaskQuery::PAGE)) as usize;
        let is_wanted = |state| query.state.is_none_or(|wanted| wanted == state);
        let spans = reader.spans(self.job.id, tasks, limit, |span| is_wanted(standing(&self.job, span).0))?;
        let endings = match query.state {
            Some(state) if !state.is_final() => Vec::new(),
            _ => reader.standing_endings(self.job.id, tasks, limit, |ending| is_wanted(ending.outcome.state()))?,
        };
        let unfinished: Vec<_> =
            spans.iter().map(|span| self.unfinished_row(reader, span, tasks)).collect::<Result<_>>()?;
        let mut rows: Vec<_> =
            unfinished.into_iter().chain(endings.iter().map(|ending| self.finished_row(ending, tasks))).collect();
        rows.sort_by_key(|row| row.id.indices);
        rows.truncate(limit);
        for row in rows.iter_mut().filter(|row| self.spec.has_lines && row.count == 1) {
            // Lines are numbered from 1.
            let position = row.id.indices.map_or(0, |(number, _)| number.saturating_sub(1));
            row.line = reader.lines(self.job.id, Tasks::one(position)).ok().and_then(|mut lines| lines.pop());
        }
        Ok(rows)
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
            id: self.target(tasks),
            count: tasks.count(),
            line: None,
            host: None,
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

    fn unfinished_row(&self, reader: &Reader, span: &Span, wanted: Tasks) -> Result<TaskRow> {
        let started_at = if let Place::Running { since, .. } = span.place { Some(since) } else { None };
        let custody = span
            .place
            .shepherd()
            .filter(|lane| !lane.is_local())
            .map(|lane| reader.custodian(lane))
            .transpose()?
            .flatten();
        let host = custody.map(|(host, _)| host).or(started_at.map(|_| HostId::HERE));
        let standing = match custody {
            Some((_, Stage::StagingIn | Stage::StagingOut)) => (State::Staging, None),
            _ => standing(&self.job, span),
        };
        let host = host.and_then(|host| self.standing.name_of(host)).map(Into::into);
        Ok(TaskRow { started_at, host, ..self.blank_row(span.tasks, wanted, span.attempt, standing) })
    }

    fn finished_row(&self, ending: &Ending, wanted: Tasks) -> TaskRow {
        let Ending { outcome, run, .. } = *ending;
        let usage = run.filter(|run| run.start_failure.is_none());
        TaskRow {
            host: self.standing.name_of(ending.host).filter(|_| ending.from == EndedFrom::Shepherd).map(Into::into),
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
