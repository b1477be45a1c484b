//! Everything about one job or task, with its timeline.

use std::ops::ControlFlow;

use qyard_model::api::{DependencyView, Event, EventKind, JobDetail, JobRow, TaskQuery, TaskRow};
use qyard_model::ledger::Ending;
use qyard_model::{Gpu, OutputPattern, Refusal, Stream, Tasks, Travel};
use qyard_store::{Filter, Reader};

use super::explain::Facts;
use super::{Result, Subject, Viewer, row, seconds, target};

impl Subject {
    /// As JSON: the detail borrows from a row that lives only while it is read.
    pub(crate) fn detail(&self, viewer: &Viewer, reader: &Reader, tasks: Tasks) -> Result<Vec<u8>> {
        let (id, settings, extras) = (self.job.id, &self.job.settings, self.job.settings.demand.extras());
        let position = self.single(tasks);
        if position.is_none() && tasks != Tasks::ALL {
            let several = self.target(tasks);
            return Err(Refusal::invalid(format!("{several} is several tasks; `qyard list {several}` lists them")));
        }
        let one = position.map(Tasks::one);
        let task =
            one.map(|one| self.tasks(reader, one, TaskQuery::default())).transpose()?.and_then(|mut rows| rows.pop());
        let mut attempts =
            position.map(|position| reader.earlier_attempts(id, position)).transpose()?.unwrap_or_default();
        // Of a whole array, the first task that ended as the array did stands for it.
        let is_telling = |ending: &Ending| one.is_some() || Some(ending.outcome) == self.job.outcome;
        let ending = reader
            .standing_endings(id, tasks, 1, is_telling)?
            .pop()
            .filter(|_| one.is_some() || self.job.state.is_final());
        attempts.extend(ending.filter(|_| one.is_some()));
        let after = self.dependencies(reader)?;
        let usage = reader.usage(id, tasks)?;
        let assigned_gpus = self.assigned_gpus(reader, tasks)?;

        let mut timeline = self.timeline(reader, tasks, &attempts, task.as_ref())?;
        let private = !viewer.may_read(&self.job);
        timeline.retain(|event| {
            !(private
                && matches!(
                    event.event,
                    EventKind::MailFailed | EventKind::OnEndFailed | EventKind::StageInFailed | EventKind::NotDelivered
                ))
        });
        let queue = viewer.config.queues.get(&self.job.queue).cloned().unwrap_or_default();
        let facts = Facts {
            ending: ending.as_ref(),
            after: &after,
            timeline: &timeline,
            limits: queue.limits(&self.spec.limits),
            memory_limit: queue.memory_limit(&settings.demand, &self.spec),
        };
        let file = |stream| match position {
            Some(position) => self.named_file(position, task.as_ref().and_then(|task| task.host.as_deref()), stream),
            None => self.spec.pattern(stream).map(|pattern| pattern.0.clone()),
        };

        let staged = |paths: fn(&Travel) -> &Vec<OutputPattern>| {
            self.spec.travel.iter().flat_map(|travel| paths(travel)).map(|path| path.0.clone()).collect()
        };
        let attempt = position.zip(task.as_ref()).filter(|_| !private);
        let steps =
            attempt.map(|(position, task)| reader.steps(id, position, task.attempt)).transpose()?.unwrap_or_default();
        let mut json = None;
        reader.scan(&[(id, id)], &Filter::default(), |listed| {
            let mut row = row(viewer, &listed);
            if let Some(task) = task.as_ref().filter(|_| listed.is_array) {
                let host = task.host.as_deref().map(Into::into);
                let TaskRow { id, state, reason, exit_code, signal, started_at, ended_at, .. } = *task;
                row = JobRow { id, host, state, reason, exit_code, signal, started_at, ended_at, tasks: None, ..row };
            }
            let detail = JobDetail {
                message: row.reason.and_then(|reason| self.explain(reason, &facts)),
                row,
                command: self.spec.command.clone(),
                command_line: self.spec.command_line(),
                folder: self.spec.folder.clone(),
                array: self.spec.array.clone(),
                at_once: settings.at_once,
                memory_bytes: facts.memory_limit.or(Some(extras.memory_bytes).filter(|bytes| *bytes > 0)),
                booked_memory_bytes: extras.memory_bytes,
                gpus: extras.gpus(),
                gpu_model: extras.gpu_model.clone(),
                assigned_gpus: assigned_gpus.clone(),
                resources: extras.resources.clone(),
                classes: extras.classes.clone(),
                pin: extras.pin,
                warning: self.spec.warning,
                scratch: self.spec.scratch,
                limits: facts.limits.clone(),
                mail: settings.notify.mail_events(),
                mail_to: self.spec.mail_to.clone(),
                on_end: self.spec.on_end.clone(),
                stage_in: staged(|travel| &travel.stage_in),
                stage_out: staged(|travel| &travel.stage_out),
                private,
                group: viewer.site.is_shared.then(|| qyard_host::accounts::group_name(self.job.group)),
                line: task.as_ref().and_then(|task| task.line.clone()),
                time_limit_seconds: settings.time_limit.map(|limit| limit.as_secs_f64()),
                start_at: settings.start_at,
                retries: settings.retries,
                attempt: task.as_ref().map(|task| task.attempt),
                after: after.clone(),
                output: file(Stream::Stdout),
                error: file(Stream::Stderr),
                wall_seconds: usage.wall_micros.map(seconds),
                cpu_seconds: usage.cpu_micros.map(seconds),
                peak_memory_bytes: usage.peak_memory_bytes,
                timeline: timeline.clone(),
                not_classes: extras.not_classes.clone(),
                tags: self.spec.particulars().tags.clone(),
                input: self.spec.particulars().input_file.as_ref().map(|pattern| pattern.0.clone()),
                requeue_on: settings.requeue_on,
                steps: steps.clone(),
            };
            json = serde_json::to_vec(&detail).ok();
            ControlFlow::Break(())
        })?;
        json.ok_or_else(|| Refusal::no_such_job(id))
    }

    fn assigned_gpus(&self, reader: &Reader, tasks: Tasks) -> Result<Vec<Gpu>> {
        if self.job.settings.demand.extras().gpu_thousandths == 0 {
            return Ok(Vec::new());
        }
        let running = reader.spans(self.job.id, tasks, usize::MAX, |span| span.place.shepherd().is_some())?;
        let own = reader
            .bookings()?
            .into_iter()
            .filter(|(shepherd, _)| running.iter().any(|span| span.place.shepherd() == Some(*shepherd)));
        let mut gpus: Vec<_> = own.flat_map(|(_, allocation)| allocation.gpus).collect();
        gpus.sort_by_key(|gpu| gpu.index);
        gpus.dedup();
        Ok(gpus)
    }

    pub(super) fn dependencies(&self, reader: &Reader) -> Result<Vec<DependencyView>> {
        let views = reader.dependencies(self.job.id)?.into_iter().map(|(dependency, met)| {
            let indices = dependency.task.and_then(|_| reader.spec(dependency.on).ok()?.array);
            let id =
                self.standing.id(target(dependency.on, indices.as_ref(), Tasks::one(dependency.task.unwrap_or(0))));
            DependencyView { id, condition: dependency.condition, met }
        });
        Ok(views.collect())
    }

    fn timeline(
        &self,
        reader: &Reader,
        tasks: Tasks,
        attempts: &[Ending],
        task: Option<&TaskRow>,
    ) -> Result<Vec<Event>> {
        let mut events = vec![Event { at: self.job.submitted_at, event: EventKind::Submitted, detail: None }];
        let mut add = |at: Option<_>, event, detail| events.extend(at.map(|at| Event { at, event, detail }));
        for note in reader.notes(self.job.id)? {
            if note.tasks.is_none_or(|noted| noted.overlap(tasks).is_some()) {
                let noted = note.tasks.map(|noted| self.target(noted).to_string());
                add(
                    Some(note.at),
                    note.kind,
                    noted.into_iter().chain(note.detail).reduce(|tasks, rest| format!("{tasks}, {rest}")),
                );
            }
        }
        let numbered = |attempt: u32| (attempt > 1).then(|| format!("attempt {attempt}"));
        for ending in attempts {
            add(ending.started_at, EventKind::Started, numbered(ending.attempt));
            add(Some(ending.ended_at), EventKind::Ended, Some(qyard_host::describe_outcome(ending.outcome)));
        }
        match task {
            Some(task) if task.state.is_final() => {}
            Some(task) => add(task.started_at, EventKind::Started, numbered(task.attempt)),
            None => {
                add(self.job.started_at, EventKind::Started, None);
                add(self.job.ended_at, EventKind::Ended, Some(self.job.state.to_string()));
            }
        }
        events.sort_by_key(|event| event.at);
        Ok(events)
    }
}
