//! Queries about one job.

use std::ops::ControlFlow;

use qyard_model::api::EventKind;
use qyard_model::ledger::{Dependency, Ending, History, Job, Scope, Span};
use qyard_model::shepherd::Launch;
use qyard_model::{
    Allocation, Bytes, Environment, JobId, Refusal, ShepherdId, Spec, State, Tally, Tasks, Time, UserId,
};
use rusqlite::Params;

use crate::rows::{Columns, DEPENDENCY_COLUMNS, ENDING_COLUMNS, JOB_COLUMNS, SPAN_COLUMNS};
use crate::write::owned_key;
use crate::{Error, Reader, Result};

/// How many blobs are kept in memory to spare hashing them again, and the largest that is.
const SOUND_BLOBS: usize = 16;
const SOUND_BLOB_BYTES: usize = 16 << 10;

/// A job with what a list shows beside it.
pub struct Listed<'a> {
    pub job: Job,
    pub is_array: bool,
    pub name: &'a [u8],
    pub summary: &'a str,
}

pub struct Note {
    pub at: Time,
    pub kind: EventKind,
    pub tasks: Option<Tasks>,
    pub detail: Option<String>,
}

pub struct Usage {
    pub wall_micros: Option<i64>,
    pub cpu_micros: Option<i64>,
    pub peak_memory_bytes: Option<i64>,
}

impl Reader {
    /// Calls `visit` on each row until it breaks.
    pub(crate) fn each(
        &self,
        sql: &str,
        parameters: impl Params,
        mut visit: impl FnMut(&mut Columns) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let run = || {
            let mut statement = self.connection.prepare_cached(sql)?;
            let mut rows = statement.query(parameters)?;
            while let Some(row) = rows.next()?
                && visit(&mut Columns::new(row))?.is_continue()
            {}
            Ok(())
        };
        run().inspect_err(|error: &Error| self.has_met_corruption.update(|has| has || error.is_corruption()))
    }

    /// Whether a query has run into a damaged page, however that error was then passed on.
    pub fn has_met_corruption(&self) -> bool {
        self.has_met_corruption.get()
    }

    pub(crate) fn all<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl Fn(&mut Columns) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        self.each(sql, parameters, |row| {
            read(row).map(|value| {
                found.push(value);
                ControlFlow::Continue(())
            })
        })?;
        Ok(found)
    }

    pub(crate) fn one<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl Fn(&mut Columns) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut found = None;
        self.each(sql, parameters, |row| {
            read(row).map(|value| {
                found = Some(value);
                ControlFlow::Break(())
            })
        })?;
        Ok(found)
    }

    /// Runs several queries on one state of the store.
    pub fn consistently<T, E: From<Error>>(
        &self,
        read: impl FnOnce(&Self) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let _transaction = self.connection.unchecked_transaction().map_err(Error::from)?;
        read(self)
    }

    /// `false` once `salvage` has put another file in the place of the one that this reads.
    pub fn is_current(&self, path: &std::path::Path) -> bool {
        crate::open::inode(path) == self.inode
    }

    pub fn meta(&self, key: &str) -> Result<Option<String>> {
        self.one("SELECT CAST(value AS TEXT) FROM meta WHERE key = ?", [key], |row| row.get())
    }

    /// The bytes of output, scripts, environments and lines that are kept for the user.
    pub fn kept_bytes(&self, owner: UserId) -> Result<u64> {
        let bytes = self.one("SELECT max(bytes, 0) FROM kept WHERE owner = ?", [owner.0], |row| row.get::<i64>())?;
        Ok(bytes.unwrap_or(0).unsigned_abs())
    }

    pub fn job_with_key(&self, owner: UserId, key: &str) -> Result<Option<JobId>> {
        self.one("SELECT job FROM specs WHERE submission_key = ?", [owned_key(owner, key)], |row| row.get().map(JobId))
    }

    pub fn find_job(&self, job: JobId) -> Result<Option<Job>> {
        self.one(&format!("SELECT {JOB_COLUMNS} FROM jobs WHERE id = ?"), [job.0], |row| row.job_or_wreck())
    }

    pub fn name(&self, job: JobId) -> Result<Bytes> {
        self.one("SELECT name FROM jobs WHERE id = ?", [job.0], |row| row.get().map(Bytes))?
            .ok_or_else(|| missing("name"))
    }

    pub fn spec(&self, job: JobId) -> Result<Spec> {
        let read = |row: &mut Columns| Ok(serde_json::from_slice(row.bytes()?)?);
        self.one("SELECT spec FROM specs WHERE job = ?", [job.0], read)?.ok_or_else(|| missing("command"))
    }

    pub fn environment(&self, job: JobId) -> Result<Environment> {
        let id = self.one("SELECT environment FROM specs WHERE job = ?", [job.0], |row| row.get())?;
        self.blob(id.ok_or_else(|| missing("environment"))?).map(Environment)
    }

    pub fn script(&self, job: JobId) -> Result<Option<Bytes>> {
        let id = self.one("SELECT script FROM specs WHERE job = ?", [job.0], |row| row.get::<Option<i64>>())?;
        id.flatten().map(|id| self.blob(id)).transpose()
    }

    fn blob(&self, id: i64) -> Result<Bytes> {
        let read = |row: &mut Columns| {
            let (hash, content) = (row.bytes()?, row.bytes()?);
            Ok(self.matches(hash, content).then(|| content.into()))
        };
        self.one("SELECT hash, content FROM blobs WHERE id = ?", [id], read)?
            .flatten()
            .ok_or_else(|| missing("script or environment"))
    }

    fn matches(&self, hash: &[u8], content: &[u8]) -> bool {
        let mut sound = self.sound_blobs.borrow_mut();
        if let Some((_, known)) = sound.iter().find(|(known, _)| known.as_slice() == hash) {
            return known == content;
        }
        let real = blake3::hash(content);
        if content.len() <= SOUND_BLOB_BYTES {
            sound.truncate(SOUND_BLOBS - 1);
            sound.push_front((real, content.into()));
        }
        real.as_slice() == hash
    }

    /// All that a shepherd needs to start `tasks`.
    pub fn launch(&self, job: JobId, tasks: Tasks) -> Result<Launch> {
        let read = |row: &mut Columns| {
            Ok((serde_json::from_slice::<Spec>(row.bytes()?)?, row.get()?, row.get::<Option<i64>>()?))
        };
        let (spec, environment, script) = self
            .one("SELECT spec, environment, script FROM specs WHERE job = ?", [job.0], read)?
            .ok_or_else(|| missing("command"))?;
        spec.check().map_err(|refusal| Error::Damaged(refusal.message))?;
        Ok(Launch {
            environment: Environment(self.blob(environment)?),
            script: script.map(|id| self.blob(id)).transpose()?,
            lines: if spec.has_lines { self.lines(job, tasks)? } else { Vec::new() },
            spec,
        })
    }

    pub fn lines(&self, job: JobId, tasks: Tasks) -> Result<Vec<Bytes>> {
        let (mut lines, wanted) = (Vec::new(), tasks.count() as usize);
        self.each(
            "SELECT first, content FROM lines WHERE job = ? AND last >= ? ORDER BY last",
            (job.0, tasks.first),
            |row| {
                let next = tasks.first + lines.len() as u32;
                let skipped = next.checked_sub(row.get()?).ok_or_else(|| missing("line"))?;
                let in_row =
                    row.bytes()?.strip_suffix(b"\n").ok_or_else(|| missing("line"))?.split(|byte| *byte == b'\n');
                lines.extend(in_row.skip(skipped as usize).take(wanted - lines.len()).map(Bytes::from));
                Ok(if lines.len() < wanted { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            },
        )?;
        if lines.len() == wanted { Ok(lines) } else { Err(missing("line")) }
    }

    /// Up to `limit` unfinished spans that touch `tasks` and pass `keep`, in order.
    pub fn spans(&self, job: JobId, tasks: Tasks, limit: usize, keep: impl Fn(&Span) -> bool) -> Result<Vec<Span>> {
        let sql = format!("SELECT {SPAN_COLUMNS} FROM spans WHERE job = ? AND last >= ? ORDER BY last");
        self.touching(&sql, (job, tasks), limit, |row| row.span().map(|span| (span.tasks, keep(&span).then_some(span))))
    }

    /// As `spans`, for the endings that no later attempt has replaced.
    pub fn standing_endings(
        &self,
        job: JobId,
        tasks: Tasks,
        limit: usize,
        keep: impl Fn(&Ending) -> bool,
    ) -> Result<Vec<Ending>> {
        let sql = format!(
            "SELECT {ENDING_COLUMNS} FROM endings WHERE job = ? AND last >= ? AND NOT superseded ORDER BY last"
        );
        self.touching(&sql, (job, tasks), limit, |row| {
            row.ending().map(|ending| (ending.tasks, keep(&ending).then_some(ending)))
        })
    }

    fn touching<T>(
        &self,
        sql: &str,
        (job, tasks): (JobId, Tasks),
        limit: usize,
        read: impl Fn(&mut Columns) -> Result<(Tasks, Option<T>)>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        self.each(sql, (job.0, tasks.first), |row| {
            let (covers, value) = match read(row) {
                // One task's damaged record must not hide the others'.
                Err(error) if error.is_damaged_record() => return Ok(ControlFlow::Continue(())),
                found => found?,
            };
            if covers.first > tasks.last || found.len() == limit {
                return Ok(ControlFlow::Break(()));
            }
            found.extend(value);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(found)
    }

    /// The states of some of a job's tasks; a whole job's are in its record. While any is
    /// unfinished, the finished ones are not read, which would be slow, and count as succeeded.
    pub fn tally(&self, scope: &Scope) -> Result<Tally> {
        let mut tally = Tally::default();
        let within = |covers: Tasks, tasks| covers.overlap(tasks).map_or(0, Tasks::count);
        for &tasks in &scope.tasks {
            for span in self.spans(scope.job, tasks, usize::MAX, |_| true)? {
                *tally.of(span.place.state()) += within(span.tasks, tasks);
            }
        }
        let finished = scope.tasks.iter().map(|tasks| tasks.count()).sum::<u32>().saturating_sub(tally.total() as u32);
        if tally.unfinished() > 0 {
            return Ok(Tally { succeeded: finished, ..tally });
        }
        for &tasks in &scope.tasks {
            for ending in self.standing_endings(scope.job, tasks, usize::MAX, |_| true)? {
                *tally.of(ending.outcome.state()) += within(ending.tasks, tasks);
            }
        }
        // Those with no record were set aside as damaged.
        tally.failed += finished.saturating_sub(tally.finished() as u32);
        Ok(tally)
    }

    /// The attempts of one task that were replaced by later ones, oldest first.
    pub fn earlier_attempts(&self, job: JobId, position: u32) -> Result<Vec<Ending>> {
        let sql =
            format!("SELECT {ENDING_COLUMNS} FROM endings WHERE job = ? AND last = ? AND superseded ORDER BY attempt");
        self.all(&sql, (job.0, position), |row| row.ending())
    }

    pub fn usage(&self, job: JobId, tasks: Tasks) -> Result<Usage> {
        let sql = "SELECT sum(wall_micros), sum(cpu_micros), max(peak_memory_bytes) FROM endings
                   WHERE job = ? AND last BETWEEN ? AND ? AND NOT superseded AND failed_step IS NULL";
        let read = |row: &mut Columns| {
            Ok(Usage { wall_micros: row.get()?, cpu_micros: row.get()?, peak_memory_bytes: row.get()? })
        };
        self.one(sql, (job.0, tasks.first, tasks.last), read)?.ok_or_else(|| missing("usage"))
    }

    /// A damaged one is left out, and the core then books what its job asks for.
    pub fn bookings(&self) -> Result<Vec<(ShepherdId, Allocation)>> {
        let read = |row: &mut Columns| Ok(Some(ShepherdId(row.get()?)).zip(serde_json::from_slice(row.bytes()?).ok()));
        Ok(self.all("SELECT shepherd, allocation FROM bookings", [], read)?.into_iter().flatten().collect())
    }

    pub fn notes(&self, job: JobId) -> Result<Vec<Note>> {
        self.all("SELECT at, kind, first, last, detail FROM events WHERE job = ? ORDER BY number", [job.0], |row| {
            let (at, kind) = (Time(row.get()?), row.word()?);
            let tasks = row.get::<Option<u32>>()?.zip(row.get()?).map(|(first, last)| Tasks { first, last });
            Ok(Note { at, kind, tasks, detail: row.get()? })
        })
    }

    /// With whether each is met.
    pub fn dependencies(&self, job: JobId) -> Result<Vec<(Dependency, bool)>> {
        let sql = format!("SELECT {DEPENDENCY_COLUMNS}, met FROM dependencies WHERE job = ?");
        self.all(&sql, [job.0], |row| Ok((row.dependency()?, row.get()?)))
    }
}

fn missing(what: &str) -> Error {
    Error::Damaged(format!("its {what} cannot be read"))
}

impl History for Reader {
    fn job(&self, job: JobId) -> std::result::Result<Option<Job>, Refusal> {
        Ok(self.find_job(job)?)
    }

    fn spec(&self, job: JobId) -> std::result::Result<Spec, Refusal> {
        Ok(Reader::spec(self, job)?)
    }

    fn endings(
        &self,
        job: JobId,
        tasks: Tasks,
        states: &[State],
        limit: usize,
    ) -> std::result::Result<Vec<Ending>, Refusal> {
        Ok(self.standing_endings(job, tasks, limit, |ending| states.contains(&ending.outcome.state()))?)
    }

    fn unmet(&self, job: JobId) -> std::result::Result<Vec<Dependency>, Refusal> {
        Ok(self.dependencies(job)?.into_iter().filter(|(_, met)| !met).map(|(dependency, _)| dependency).collect())
    }

    fn dependents(&self, job: JobId) -> std::result::Result<Vec<JobId>, Refusal> {
        Ok(self.all("SELECT job FROM dependencies WHERE on_job = ? AND NOT met", [job.0], |row| row.get().map(JobId))?)
    }
}
