//! Turning rows into records. Each reader checks what the core would otherwise have to trust.

use std::str::FromStr;
use std::time::Duration;

use const_format::concatcp;
use qyard_model::ledger::{Dependency, Ending, Job, Place, Sequel, Span};
use qyard_model::{
    Demand, Exit, GroupId, HostId, JobId, Notify, Outcome, QueueId, Reason, RequeueOn, Run, Settings, ShepherdId,
    StartFailure, Tally, Tasks, Time, UserId, limits,
};
use rusqlite::Row;
use rusqlite::types::{FromSql, ValueRef};

use crate::{Error, Result};

/// The columns of a job that can change, as `Columns::job` reads and `Store::write_job` binds them.
pub(crate) const CHANGING_COLUMNS: &str = "queue, priority, cpus, extras, time_limit_micros, start_at, retries, at_once, \
    notify, requeue_on, state, reason, paused, locked, held, queued, running, suspended, succeeded, failed, cancelled, started_at, \
    ended_at, exit_code, signal, end_reason, host";
pub(crate) const JOB_COLUMNS: &str = concatcp!("id, owner, fingerprint, submitted_at, owner_group, ", CHANGING_COLUMNS);
pub(crate) const SPAN_COLUMNS: &str = "job, last, first, attempt, failures, place, shepherd, since";
pub(crate) const ENDING_COLUMNS: &str = "job, last, first, attempt, superseded, exit_code, signal, reason, ended_from, host, \
    started_at, ended_at, wall_micros, cpu_micros, peak_memory_bytes, stdout_bytes, stderr_bytes, failed_step, errno";
pub(crate) const DEPENDENCY_COLUMNS: &str = "on_job, on_task, condition";

/// Reads a row's columns from left to right.
pub(crate) struct Columns<'a> {
    row: &'a Row<'a>,
    next: usize,
}

fn damaged(what: impl ToString) -> Error {
    Error::Damaged(what.to_string())
}

impl<'a> Columns<'a> {
    pub(crate) fn new(row: &'a Row<'a>) -> Self {
        Self { row, next: 0 }
    }

    fn value(&mut self) -> Result<ValueRef<'a>> {
        self.next += 1;
        Ok(self.row.get_ref(self.next - 1)?)
    }

    pub(crate) fn get<T: FromSql>(&mut self) -> Result<T> {
        T::column_result(self.value()?).map_err(damaged)
    }

    pub(crate) fn bytes(&mut self) -> Result<&'a [u8]> {
        self.value()?.as_bytes().map_err(damaged)
    }

    pub(crate) fn text(&mut self) -> Result<&'a str> {
        self.value()?.as_str().map_err(damaged)
    }

    pub(crate) fn time(&mut self) -> Result<Option<Time>> {
        Ok(self.get::<Option<i64>>()?.map(Time))
    }

    fn optional_word<T: FromStr>(&mut self) -> Result<Option<T>> {
        let text = self.value()?.as_str_or_null().map_err(damaged)?;
        text.map(|text| text.parse().map_err(|_| damaged(format!("unknown word {text:?}")))).transpose()
    }

    pub(crate) fn word<T: FromStr>(&mut self) -> Result<T> {
        self.optional_word()?.ok_or_else(|| damaged("a word is missing"))
    }

    /// From the columns `last, first`.
    fn tasks(&mut self) -> Result<Tasks> {
        let tasks = Tasks { last: self.get()?, first: self.get()? };
        (tasks.first <= tasks.last && tasks.last < limits::ARRAY_TASKS)
            .then_some(tasks)
            .ok_or_else(|| damaged("bad task range"))
    }

    fn demand(&mut self) -> Result<Demand> {
        let (cpus, extras) = (self.get()?, self.value()?.as_str_or_null().map_err(damaged)?);
        Ok(Demand::new(cpus, extras.map(serde_json::from_str).transpose()?.unwrap_or_default()))
    }

    fn outcome(&mut self) -> Result<Outcome> {
        let (code, signal): (Option<u8>, Option<u8>) = (self.get()?, self.get()?);
        Ok(Outcome { exit: code.map(Exit::Code).or(signal.map(Exit::Signal)), reason: self.optional_word()? })
    }

    pub(crate) fn job(&mut self) -> Result<Job> {
        let job = Job {
            id: JobId(self.get()?),
            owner: UserId(self.get()?),
            fingerprint: self.get()?,
            submitted_at: Time(self.get()?),
            group: GroupId(self.get()?),
            queue: QueueId(self.get()?),
            settings: Settings {
                priority: self.get()?,
                demand: self.demand()?,
                time_limit: self.get::<Option<i64>>()?.map(|micros| Duration::from_micros(micros.unsigned_abs())),
                start_at: self.time()?,
                retries: self.get()?,
                at_once: self.get()?,
                notify: Notify(self.get()?),
                requeue_on: self
                    .get()
                    .map(|bits: u16| RequeueOn { loss: bits > 255, exit_code: (bits as u8).try_into().ok() })?,
            },
            state: self.word()?,
            reason: self.optional_word()?,
            paused: self.get()?,
            locked: self.get()?,
            tally: Tally {
                held: self.get()?,
                queued: self.get()?,
                running: self.get()?,
                suspended: self.get()?,
                succeeded: self.get()?,
                failed: self.get()?,
                cancelled: self.get()?,
            },
            started_at: self.time()?,
            ended_at: self.time()?,
            outcome: Some(self.outcome()?).filter(|outcome| outcome.exit.is_some() || outcome.reason.is_some()),
            host: HostId(self.get()?),
        };
        let is_sound = job.settings.demand.cpus > 0
            && job.settings.at_once != Some(0)
            && job.tally.total() <= limits::ARRAY_TASKS.into()
            && job.state.is_final() == job.ended_at.is_some();
        is_sound.then_some(job).ok_or_else(|| damaged("impossible values"))
    }

    /// A row that cannot be read stands for a job that failed as damaged. So it is still listed,
    /// waited for and pruned, and is never taken for a success.
    pub(crate) fn job_or_wreck(&mut self) -> Result<Job> {
        let start = self.next;
        self.job().or_else(|_| {
            self.next = start + JOB_COLUMNS.split(',').count();
            let outcome = Outcome::without_exit(Reason::Damaged);
            Ok(Job {
                id: JobId(self.row.get(start)?),
                owner: UserId(self.row.get(start + 1).unwrap_or(0)),
                fingerprint: 0,
                submitted_at: Time(self.row.get(start + 3).unwrap_or(0)),
                group: GroupId(0),
                queue: QueueId(0),
                settings: Settings::default(),
                state: outcome.state(),
                reason: outcome.reason,
                paused: false,
                locked: false,
                host: HostId::HERE,
                tally: Tally { failed: 1, ..Tally::default() },
                started_at: None,
                ended_at: None,
                outcome: Some(outcome),
            })
        })
    }

    pub(crate) fn span(&mut self) -> Result<Span> {
        let (job, tasks, attempt, failures) = (JobId(self.get()?), self.tasks()?, self.get()?, self.get()?);
        let word = self.text()?;
        let sequel = SEQUELS.iter().find(|(_, known)| *known == word).map(|(sequel, _)| *sequel);
        let place = match if sequel.is_some() { "cancelling" } else { word } {
            "held" => Place::Held,
            "queued" => Place::Queued,
            word => {
                let shepherd = ShepherdId(self.get()?);
                match (word, self.time()?) {
                    ("granted", _) => Place::Granted(shepherd),
                    ("running" | "suspended" | "cancelling", Some(since)) if tasks.count() == 1 => Place::Running {
                        shepherd,
                        since,
                        suspended: word == "suspended",
                        cancelling: word == "cancelling",
                    },
                    _ => return Err(damaged(format!("unknown place {word:?}"))),
                }
            }
        };
        Ok(Span { job, tasks, attempt, failures, place, sequel })
    }

    pub(crate) fn ending(&mut self) -> Result<Ending> {
        Ok(Ending {
            job: JobId(self.get()?),
            tasks: self.tasks()?,
            attempt: self.get()?,
            superseded: self.get()?,
            outcome: self.outcome()?,
            from: self.word()?,
            host: HostId(self.get()?),
            started_at: self.time()?,
            ended_at: Time(self.get()?),
            run: self.run()?,
        })
    }

    fn run(&mut self) -> Result<Option<Run>> {
        let Some(wall_micros) = self.get()? else { return Ok(None) };
        Ok(Some(Run {
            wall_micros,
            cpu_micros: self.get()?,
            peak_memory_bytes: self.get()?,
            stdout_bytes: self.get()?,
            stderr_bytes: self.get()?,
            start_failure: self.optional_word()?.zip(self.get()?).map(|(step, errno)| StartFailure { step, errno }),
        }))
    }

    pub(crate) fn dependency(&mut self) -> Result<Dependency> {
        Ok(Dependency { on: JobId(self.get()?), task: self.get::<i64>()?.try_into().ok(), condition: self.word()? })
    }
}

const SEQUELS: [(Sequel, &str); 2] = [(Sequel::Queue, "requeueing"), (Sequel::Hold, "requeueing_held")];

pub(crate) fn place_word(span: &Span) -> &'static str {
    if let Some((_, word)) = SEQUELS.iter().find(|(sequel, _)| span.sequel == Some(*sequel)) {
        return word;
    }
    match span.place {
        Place::Granted(_) => "granted",
        Place::Running { cancelling: true, .. } => "cancelling",
        place => place.state().into(),
    }
}
