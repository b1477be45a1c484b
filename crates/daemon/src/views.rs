//! From stored records to what the API shows.

use std::ops::ControlFlow;

use qyard_model::api::{DependencyView, Event, EventKind, JobDetail, JobRow, TaskQuery, TaskRow};
use qyard_model::ledger::{Ending, Job, Place, Span};
use qyard_model::units::{format_duration, format_size};
use qyard_model::{
    Bytes, Exit, Gpu, Indices, Input, JobId, JobRef, Limit, Outcome, Reason, Refusal, Spec, StartFailure, StartStep,
    State, Stream, Target, Tasks, printable,
};
use qyard_store::{Filter, Listed, Reader};

use crate::site::Site;

type Result<T> = std::result::Result<T, Refusal>;

pub(crate) fn row<'a>(site: &'a Site, Listed { job, is_array, name, summary }: &Listed<'a>) -> JobRow<'a> {
    let outcome = job.outcome.filter(|_| job.state.is_final());
    JobRow {
        id: job.id.into(),
        name: printable(name),
        user: site.user_name(job.owner),
        queue: site.queue_name(job.queue).into(),
        host: job.started_at.map(|_| site.host.as_str().into()),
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
        summary: (*summary).into(),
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
            Place::Queued if self.job.state == State::Waiting => (State::Waiting, self.job.reason),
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

    /// As JSON: the detail borrows from a row that lives only while it is read.
    pub(crate) fn detail(&self, site: &Site, reader: &Reader, tasks: Tasks) -> Result<Vec<u8>> {
        let (id, settings, extras) = (self.job.id, &self.job.settings, self.job.settings.demand.extras());
        let position = self.single(tasks);
        if position.is_none() && tasks != Tasks::ALL {
            let several = target(id, self.spec.array.as_ref(), tasks);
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

        let timeline = self.timeline(reader, tasks, &attempts, task.as_ref())?;
        let file = |stream| match position {
            Some(position) => self.named_file(position, stream),
            None => self.spec.pattern(stream).map(|pattern| pattern.0.clone()),
        };

        let mut json = None;
        reader.scan(&[(id, id)], &Filter::default(), |listed| {
            let mut row = row(site, &listed);
            if let Some(task) = task.as_ref().filter(|_| listed.is_array) {
                let host = task.started_at.map(|_| site.host.as_str().into());
                let TaskRow { id, state, reason, exit_code, signal, started_at, ended_at, .. } = *task;
                row = JobRow { id, host, state, reason, exit_code, signal, started_at, ended_at, tasks: None, ..row };
            }
            let detail = JobDetail {
                message: row.reason.and_then(|reason| self.explain(reason, ending.as_ref(), &after)),
                row,
                command: self.spec.command.clone(),
                command_line: self.spec.command_line(),
                folder: self.spec.folder.clone(),
                array: self.spec.array.clone(),
                at_once: settings.at_once,
                memory_bytes: Some(extras.memory_bytes).filter(|bytes| *bytes > 0),
                gpus: extras.gpus(),
                gpu_model: extras.gpu_model.clone(),
                assigned_gpus: assigned_gpus.clone(),
                resources: extras.resources.clone(),
                classes: extras.classes.clone(),
                pin: extras.pin,
                limits: self.spec.limits.clone(),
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

    fn dependencies(&self, reader: &Reader) -> Result<Vec<DependencyView>> {
        let views = reader.dependencies(self.job.id)?.into_iter().map(|(dependency, met)| {
            let indices = dependency.task.and_then(|_| reader.spec(dependency.on).ok()?.array);
            let id = target(dependency.on, indices.as_ref(), Tasks::one(dependency.task.unwrap_or(0)));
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
                let noted = note.tasks.map(|noted| target(self.job.id, self.spec.array.as_ref(), noted).to_string());
                add(Some(note.at), note.kind, noted);
            }
        }
        let numbered = |attempt: u32| (attempt > 1).then(|| format!("attempt {attempt}"));
        for ending in attempts {
            add(ending.started_at, EventKind::Started, numbered(ending.attempt));
            add(Some(ending.ended_at), EventKind::Ended, Some(describe(ending.outcome)));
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

    fn explain(&self, reason: Reason, ending: Option<&Ending>, after: &[DependencyView]) -> Option<String> {
        let unmet = || {
            let mut ids: Vec<_> =
                after.iter().filter(|after| !after.met).take(6).map(|after| after.id.to_string()).collect();
            ids.get_mut(5).into_iter().for_each(|sixth| *sixth = "and more".into());
            ids.join(", ")
        };
        let run = ending.and_then(|ending| ending.run).unwrap_or_default();
        let limit =
            |limit: Limit| self.spec.limits.get(&limit).map(|value| format!("{limit}={}", limit.format(*value)));
        Some(match reason {
            Reason::Dependency => format!("waits for job {}", unmet()),
            Reason::StartTime => "waits for its start time".into(),
            Reason::TooLarge => format!("asks for more than this host now has; `qyard why {}` says what", self.job.id),
            Reason::MemoryLimit => {
                let most = format_size(self.job.settings.demand.extras().memory_bytes);
                format!(
                    "needed more than its {most} of memory; it had reached {}",
                    format_size(run.peak_memory_bytes.unsigned_abs())
                )
            }
            Reason::CpuLimit => {
                let limits: Vec<_> = [Limit::CpuTime, Limit::ProcessCpuTime].into_iter().filter_map(limit).collect();
                let used = format_duration(std::time::Duration::from_micros(run.cpu_micros.unsigned_abs()));
                format!("ran past its limit {}, having used {used}", limits.join(" or "))
            }
            Reason::ProcessLimit => {
                format!("wanted more processes and threads than its limit {}", limit(Limit::Processes)?)
            }
            Reason::FileSizeLimit => format!("wrote a file past its limit {}", limit(Limit::FileSize)?),
            Reason::TimeLimit => {
                format!("ran past its time limit of {}", format_duration(self.job.settings.time_limit?))
            }
            Reason::Cancelled => return None,
            Reason::DependencyFailed => {
                format!("never ran, as job {} did not end as it requires", unmet())
            }
            Reason::StartFailed => {
                ending.and_then(|ending| Some(self.cause(ending.tasks.first, ending.run?.start_failure?)))?
            }
            Reason::HostLost => "the machine restarted while it was running or about to start".into(),
            Reason::ShepherdLost => {
                "the process that supervised it was killed, and its own processes were then ended".into()
            }
            Reason::Damaged => "its record in the store is damaged; submit it again".into(),
        })
    }

    fn cause(&self, position: u32, StartFailure { step, errno }: StartFailure) -> String {
        let program = self.spec.command.first().cloned().unwrap_or_default();
        let file = |stream| self.named_file(position, stream).unwrap_or_else(|| "its output".into());
        let what = match (step, &self.spec.input) {
            (StartStep::Process, _) => "cannot set up its process".into(),
            (StartStep::Limits, _) => "cannot set its limits, which cannot be above the daemon's own".into(),
            (StartStep::Scratch, _) => "cannot make its scratch folder".into(),
            (StartStep::Folder, _) => format!("cannot enter the folder {}", self.spec.folder),
            (StartStep::Input, Some(Input::Terminal(_))) => {
                "cannot open the terminal of the `qyard run` that submitted it".into()
            }
            (StartStep::Input, _) => "cannot read the input of the `qyard run` that submitted it".into(),
            (StartStep::Output, _) => format!("cannot write {}", file(Stream::Stdout)),
            (StartStep::Error, _) => format!("cannot write {}", file(Stream::Stderr)),
            (StartStep::Program, _) => format!("cannot run {program}"),
            (StartStep::Interpreter, _) => {
                format!("cannot run the interpreter or loader that {program} names")
            }
        };
        format!("{what}: {}", std::io::Error::from_raw_os_error(errno))
    }
}

fn describe(outcome: Outcome) -> String {
    let exit = outcome.exit.map(|exit| match exit {
        Exit::Code(code) => format!("exit code {code}"),
        Exit::Signal(number) => qyard_host::signal_name(number),
    });
    outcome.reason.map(|reason| reason.to_string()).into_iter().chain(exit).collect::<Vec<_>>().join(", ")
}
