//! Jobs as records, in pages.

use std::ops::ControlFlow;

use qyard_model::api::{Course, Details, EventKind, Record, RecordQuery, TaskSet};
use qyard_model::ledger::{EndedFrom, Ending, Job, Place, Span};
use qyard_model::{HostId, JobId, Reason, State, Stream, TaskOf, Tasks, printable};
use qyard_store::{Filter, Listed, Reader, Selected};

use super::{Result, Subject, Viewer, seconds};
use crate::api::{PAGE_BYTES, push_line};

/// How many of an array's spans and endings are read at a time.
const TASKS_AT_ONCE: usize = 256;

/// What is left to read. Within a job it goes by position, so a task that ends meanwhile is told of once.
pub(crate) struct Cursor {
    selected: Selected,
    /// In the first of those jobs.
    position: u32,
}

enum Part {
    Open(Span),
    Over(Ending),
}

impl Part {
    fn tasks(&self) -> Tasks {
        match self {
            Self::Open(span) => span.tasks,
            Self::Over(ending) => ending.tasks,
        }
    }
}

struct Page<'a> {
    viewer: &'a Viewer<'a>,
    reader: &'a Reader,
    query: &'a RecordQuery,
    lines: Vec<u8>,
}

impl Cursor {
    pub(crate) fn new(reader: &Reader, mut selected: Selected, query: &RecordQuery) -> Result<Self> {
        if selected.named.is_empty() {
            let mut ids = reader.unfinished()?;
            ids.extend(query.ended_since.map(|since| reader.ended_since(since)).transpose()?.unwrap_or_default());
            ids.retain(|job| selected.contains(*job));
            ids.sort();
            selected.ranges = JobId::runs(&ids).collect();
        }
        Ok(Self { selected, position: 0 })
    }

    pub(crate) fn is_at_end(&self) -> bool {
        self.selected.ranges.is_empty()
    }

    pub(crate) fn page(
        &mut self,
        viewer: &Viewer,
        reader: &Reader,
        (filter, query): (&Filter, &RecordQuery),
    ) -> Result<Vec<u8>> {
        let mut page = Page { viewer, reader, query, lines: Vec::with_capacity(PAGE_BYTES) };
        let (first, mut stop) = (self.selected.ranges.first().map(|range| range.0), Ok(None));
        reader.scan(&self.selected.ranges, filter, |listed| {
            let (id, from) = (listed.job.id, if Some(listed.job.id) == first { self.position } else { 0 });
            stop = page.add(&listed, &self.selected, from).map(|next| next.map(|position| (id, position)));
            if matches!(stop, Ok(None)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        let (next, position) = stop?.unwrap_or((JobId(i64::MAX), 0));
        self.selected.ranges.retain(|(_, high)| *high >= next);
        self.selected.ranges.first_mut().into_iter().for_each(|range| range.0 = next);
        self.position = position;
        Ok(page.lines)
    }
}

impl Page<'_> {
    /// Gives the position to go on from, if the page has filled up.
    fn add(&mut self, listed: &Listed, selected: &Selected, mut from: u32) -> Result<Option<u32>> {
        let job = &listed.job;
        if self.lines.len() >= PAGE_BYTES {
            return Ok(Some(from));
        }
        // Most of a long queue: its row says all.
        if from == 0
            && !listed.is_array
            && !self.query.details
            && job.started_at.is_none()
            && !job.state.is_final()
            && job.host == HostId::HERE
        {
            let record = self.of_job(listed);
            push_line(&mut self.lines, &record);
            return Ok(None);
        }
        let subject = (listed.is_array || self.query.details)
            .then(|| Subject::read_for(self.viewer, self.reader, job.id))
            .transpose()?;
        let details =
            subject.as_ref().filter(|_| self.query.details).map(|subject| self.details(subject)).transpose()?;
        let notes = if job.tally.cancelled > 0 { self.reader.notes(job.id)? } else { Vec::new() };
        for scope in selected.scope(job.id).tasks {
            while let Some(wanted) = scope.overlap(Tasks { first: from, last: u32::MAX }) {
                let parts = self.parts(job, wanted)?;
                from = parts.get(TASKS_AT_ONCE - 1).map_or(scope.last, |part| part.tasks().last.min(scope.last)) + 1;
                for part in parts {
                    let tasks = part.tasks().overlap(wanted).unwrap_or(part.tasks());
                    let mut record = self.of_part(listed, &part)?;
                    if let Some(course) = record.course.as_mut().filter(|_| record.state == State::Cancelled) {
                        let mut cancels = notes.iter().filter(|note| note.kind == EventKind::CancelRequested);
                        let note = cancels.rfind(|note| note.tasks.is_none_or(|noted| noted.overlap(tasks).is_some()));
                        course.cancelled_by =
                            note.and_then(|note| note.detail.as_ref()?.strip_prefix("by ")).map(Into::into);
                    }
                    subject.iter().for_each(|subject| subject.complete(&mut record, tasks, details.as_ref()));
                    push_line(&mut self.lines, &record);
                    if self.lines.len() >= PAGE_BYTES {
                        return Ok(Some(tasks.last + 1));
                    }
                }
            }
        }
        Ok(None)
    }

    fn parts(&self, job: &Job, tasks: Tasks) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        if !job.state.is_final() {
            parts.extend(self.reader.spans(job.id, tasks, TASKS_AT_ONCE, |_| true)?.into_iter().map(Part::Open));
        }
        if let Some(since) = self.query.ended_since.filter(|_| job.tally.finished() > 0) {
            let endings =
                self.reader.standing_endings(job.id, tasks, TASKS_AT_ONCE, |ending| ending.ended_at >= since)?;
            parts.extend(endings.into_iter().map(Part::Over));
        }
        parts.sort_by_key(Part::tasks);
        parts.truncate(TASKS_AT_ONCE);
        Ok(parts)
    }

    fn of_job(&self, Listed { job, name, .. }: &Listed) -> Record {
        let settings = &job.settings;
        Record {
            id: self.viewer.standing.id(job.id),
            name: printable(name).into(),
            user: self.viewer.site.directory.name(job.owner),
            uid: job.owner,
            queue: self.viewer.config.queue_names.name(job.queue).into(),
            state: job.state,
            cpus: settings.demand.cpus,
            submitted_at: job.submitted_at,
            priority: settings.priority,
            reason: job.reason,
            locked: job.locked,
            memory_bytes: settings.demand.extras().memory_bytes,
            gpus: settings.demand.extras().gpus(),
            time_limit_seconds: settings.time_limit.map(|limit| limit.as_secs_f64()),
            start_at: settings.start_at,
            restarts: 0,
            tasks: None,
            course: None,
            details: None,
        }
    }

    fn of_part(&self, listed: &Listed, part: &Part) -> Result<Record> {
        let (job, name_of) = (&listed.job, |host| self.viewer.standing.name_of(host).map(String::from));
        let (attempt, (state, reason), mut course) = match part {
            Part::Open(span @ Span { place: Place::Running { shepherd, since, cancelling, .. }, .. }) => {
                let custodian = if shepherd.is_local() { None } else { self.reader.custodian(*shepherd)? };
                let host = name_of(custodian.map_or(HostId::HERE, |(host, _)| host));
                let course = Course { host, started_at: Some(*since), is_ending: *cancelling, ..Course::default() };
                (span.attempt, (span.place.state(), job.reason.filter(|it| *it == Reason::OutOfContact)), Some(course))
            }
            Part::Open(span) => (span.attempt, super::standing(job, span), None),
            Part::Over(ending) => {
                let usage = ending.run.filter(|run| run.start_failure.is_none());
                let course = Course {
                    host: name_of(ending.host).filter(|_| ending.from == EndedFrom::Shepherd),
                    started_at: ending.started_at,
                    ended_at: Some(ending.ended_at),
                    outcome: Some(ending.outcome),
                    wall_seconds: usage.map(|run| seconds(run.wall_micros)),
                    cpu_seconds: usage.map(|run| seconds(run.cpu_micros)),
                    peak_memory_bytes: usage.map(|run| run.peak_memory_bytes),
                    ..Course::default()
                };
                (ending.attempt, (ending.outcome.state(), ending.outcome.reason), Some(course))
            }
        };
        if let Some(course) = course.as_mut().filter(|_| self.query.steps && self.viewer.may_read(job)) {
            course.steps = self.reader.steps(job.id, part.tasks().first, attempt)?;
        }
        Ok(Record {
            state,
            reason,
            restarts: attempt.saturating_sub(1),
            course: course.map(Box::new),
            ..self.of_job(listed)
        })
    }

    fn details(&self, subject: &Subject) -> Result<Details> {
        let (Subject { job, spec, .. }, extras) = (subject, subject.job.settings.demand.extras());
        let mut after = subject.dependencies(self.reader)?;
        after.truncate(Details::DEPENDENCIES);
        Ok(Details {
            gid: job.group,
            folder: spec.folder.clone(),
            input: None,
            output: None,
            error: None,
            tags: spec.particulars().tags.clone(),
            array: spec.array.clone(),
            after,
            classes: extras.classes.clone(),
            not_classes: extras.not_classes.clone(),
            resources: extras.resources.clone(),
            gpu_model: extras.gpu_model.clone(),
            mail: job.settings.notify.mail_events(),
            mail_to: spec.mail_to.clone(),
            requeue_on: job.settings.requeue_on,
        })
    }
}

impl Subject {
    /// Adds what only the stored spec tells.
    fn complete(&self, record: &mut Record, tasks: Tasks, details: Option<&Details>) {
        let (spec, id) = (&self.spec, self.job.id);
        record.tasks = spec.array.as_ref().map(|indices| {
            let number = spec.particulars().numbers_tasks.then(|| self.standing.id(spec.number(id, tasks.first)));
            Box::new(TaskSet { strides: indices.strides(tasks).collect(), number, at_once: self.job.settings.at_once })
        });
        let host = record.course.as_ref().and_then(|course| course.host.as_deref());
        let task = TaskOf { job: id, position: tasks.first, host };
        record.details = details.map(|details| {
            let [output, error] = Stream::BOTH.map(|stream| spec.named_file(task, stream));
            let input = spec.particulars().input_file.as_ref().map(|pattern| spec.expand(pattern, task));
            Box::new(Details { input, output, error, ..details.clone() })
        });
    }
}
