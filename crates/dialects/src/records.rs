//! Asking for jobs as the other systems list them: a line for each task that has started, and one for the rest.

use std::time::Duration;

use anyhow::Result;
use qyard_frontend::Session;
use qyard_frontend::session::by_home;
use qyard_model::api::{Action, Control, ControlResult, Course, Record, RecordQuery, Selection, TaskSet};
use qyard_model::{Bytes, Indices, RefusalKind, State, Stride, Target, Tasks, Time, limits};

/// For `ended_since`.
pub(crate) const EVER: Option<Time> = Some(Time(0));

pub(crate) fn of_ids(ids: Vec<Target>) -> Selection {
    Selection { ids, ..Selection::default() }
}

/// With more than a request can hold, that is refused.
pub(crate) fn ids_of_tasks(job: Target, indices: &Indices) -> Vec<Target> {
    let runs = |stride: Stride| {
        let is_run = stride.step == 1;
        stride
            .indices()
            .take(if is_run { 1 } else { usize::MAX })
            .map(move |index| (index, if is_run { stride.last } else { index }))
    };
    indices
        .strides(Tasks::ALL)
        .flat_map(runs)
        .take(limits::IDS + 1)
        .map(|run| Target { indices: Some(run), ..job })
        .collect()
}

/// Nothing is given unless the whole answer has come, so a daemon that is lost never looks like an empty list.
pub(crate) fn fold<T>(
    session: &mut Session,
    query: RecordQuery,
    start: impl Fn() -> T,
    mut visit: impl FnMut(&mut T, Record),
) -> Result<T> {
    let queries =
        by_home(query.jobs.clone()).into_iter().map(|jobs| RecordQuery { jobs, ..query.clone() }).collect::<Vec<_>>();
    let result = session.ask(|client| {
        let (mut folded, mut unstarted) = (start(), Vec::<Record>::new());
        for query in &queries {
            client.records(query, |record| {
                if unstarted.first().is_some_and(|first| first.id != record.id) {
                    unstarted.drain(..).for_each(|record| visit(&mut folded, record));
                }
                if record.tasks.is_none() || record.started_at().is_some() || record.restarts > 0 {
                    return visit(&mut folded, record);
                }
                match unstarted
                    .iter_mut()
                    .find(|known| known.state == record.state)
                    .and_then(|known| known.tasks.as_mut())
                {
                    Some(known) => record.strides().iter().for_each(|stride| extend(&mut known.strides, *stride)),
                    None => unstarted.push(record),
                }
            })?;
        }
        unstarted.into_iter().for_each(|record| visit(&mut folded, record));
        Ok::<_, qyard_client::Error>(folded)
    });
    match result {
        // A user or a queue that does not exist has no jobs.
        Err(error)
            if query.jobs.has_filters()
                && crate::refusal_in(&error).is_some_and(|it| {
                    it.kind == RefusalKind::NotFound && query.jobs.ids.iter().all(|id| id.host.is_none())
                }) =>
        {
            Ok(start())
        }
        result => result,
    }
}

/// Before records are split into their tasks.
pub(crate) fn check_task_count<'a>(records: impl Iterator<Item = &'a Record>) -> Result<()> {
    let counts = records
        .flat_map(Record::strides)
        .map(|stride| ((stride.last - stride.first) / stride.step.max(1)) as usize + 1);
    Ok(limits::check_count("the tasks to list one by one", counts.sum(), limits::NUMBERED_TASKS as usize)?)
}

pub(crate) fn fetch(session: &mut Session, query: RecordQuery) -> Result<Vec<Record>> {
    fold(session, query, Vec::new, Vec::push)
}

fn extend(strides: &mut Vec<Stride>, next: Stride) {
    match strides.last_mut() {
        Some(last) if last.step == next.step && last.last.checked_add(last.step) == Some(next.first) => {
            last.last = next.last
        }
        _ => strides.push(next),
    }
}

/// The result is of all the homes that the ids name.
pub(crate) fn control(session: &mut Session, ids: Vec<Target>, action: Action) -> Result<ControlResult> {
    let mut total = ControlResult::default();
    for jobs in by_home(of_ids(ids)).into_iter().filter(|jobs| !jobs.ids.is_empty()) {
        let result = session.control(&Control { jobs, action: action.clone() })?;
        total.changed.extend(result.changed);
        total.refused.extend(result.refused);
    }
    Ok(total)
}

/// Returns when the job has ended, with its tasks.
pub(crate) fn await_end(job: Target) -> Result<Vec<Record>> {
    let mut session = Session::patient()?;
    session.ask(|client| client.wait(&Selection::of(job), |_| {}))?;
    fetch(&mut session, RecordQuery { jobs: Selection::of(job), ended_since: EVER, ..RecordQuery::default() })
}

pub(crate) trait RecordExt: Sized {
    fn course(&self) -> &Course;
    fn started_at(&self) -> Option<Time>;
    fn strides(&self) -> &[Stride];
    /// `None` unless it is a single task of an array.
    fn index(&self) -> Option<u32>;
    /// Has yet to start.
    fn is_pending(&self) -> bool;
    fn elapsed(&self) -> Duration;
    fn tag(&self, name: &str) -> Option<&Bytes>;
    /// The ids that name just what it covers.
    fn targets(&self) -> Vec<Target>;
    /// One for each task.
    fn split(self) -> Vec<Self>;
}

impl RecordExt for Record {
    fn course(&self) -> &Course {
        static NONE: std::sync::LazyLock<Course> = std::sync::LazyLock::new(Course::default);
        self.course.as_deref().unwrap_or(&NONE)
    }

    fn started_at(&self) -> Option<Time> {
        self.course.as_ref()?.started_at
    }

    fn strides(&self) -> &[Stride] {
        self.tasks.as_ref().map_or(&[], |tasks| &tasks.strides)
    }

    fn index(&self) -> Option<u32> {
        if let [only] = self.strides() { Some(only.first).filter(|first| *first == only.last) } else { None }
    }

    fn is_pending(&self) -> bool {
        self.started_at().is_none() && !self.state.is_final() && self.state != State::Running
    }

    fn elapsed(&self) -> Duration {
        let Some(started_at) = self.started_at() else { return Duration::ZERO };
        let measured = self.course().wall_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        measured.unwrap_or_else(|| self.course().ended_at.unwrap_or_else(Time::now).since(started_at))
    }

    fn tag(&self, name: &str) -> Option<&Bytes> {
        self.details.as_ref()?.tags.get(name)
    }

    fn targets(&self) -> Vec<Target> {
        let parts =
            self.strides().iter().map(|stride| Target { indices: Some((stride.first, stride.last)), ..self.id });
        if self.tasks.is_some() { parts.collect() } else { vec![self.id] }
    }

    fn split(mut self) -> Vec<Self> {
        if self.index().is_some() {
            return vec![self];
        }
        let Some(tasks) = self.tasks.take() else { return vec![self] };
        let one = |index| {
            let set = TaskSet {
                strides: vec![Stride { first: index, last: index, step: 1 }],
                number: None,
                at_once: tasks.at_once,
            };
            Self { tasks: Some(Box::new(set)), ..self.clone() }
        };
        tasks.strides.iter().flat_map(|stride| stride.indices()).map(one).collect()
    }
}
