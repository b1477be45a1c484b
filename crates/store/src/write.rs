//! Applying the core's changes. They gather in one transaction until `commit`.

use std::sync::LazyLock;

use qyard_model::ledger::{Change, EndedFrom, Ending, Job, Payload, Place, Span};
use qyard_model::{JobId, Outcome, UserId};
use rusqlite::{Params, ToSql, params};

use crate::rows::{CHANGING_COLUMNS, place_word};
use crate::{Result, Store};

/// Lines are stored in rows of about this size, so a grant reads little more than it needs.
const LINES_PER_ROW_BYTES: usize = 3500;

/// A sparse file can be so large that a sum of sizes would overflow.
const LARGEST_OUTPUT: i64 = 1 << 48;

static UPDATE_JOB: LazyLock<String> =
    LazyLock::new(|| format!("UPDATE jobs SET ({CHANGING_COLUMNS}) = ({}) WHERE id = ?", marks(CHANGING_COLUMNS)));
static INSERT_JOB: LazyLock<String> = LazyLock::new(|| {
    let columns =
        format!("{CHANGING_COLUMNS}, id, owner, owner_group, fingerprint, submitted_at, is_array, name, summary");
    format!("INSERT INTO jobs ({columns}) VALUES ({})", marks(&columns))
});

fn marks(columns: &str) -> String {
    vec!["?"; columns.split(',').count()].join(", ")
}

fn word(value: impl Into<&'static str>) -> &'static str {
    value.into()
}

impl Store {
    pub fn apply(&mut self, changes: &[Change]) -> Result<()> {
        changes.iter().try_for_each(|change| self.apply_one(change))
    }

    pub fn has_uncommitted(&self) -> bool {
        !self.connection.is_autocommit()
    }

    /// Returns once everything applied is on disk.
    pub fn commit(&mut self) -> Result<()> {
        if self.has_uncommitted() {
            self.connection.prepare_cached("COMMIT")?.execute([])?;
            self.enlarge_if_busy();
        }
        Ok(())
    }

    pub fn roll_back(&mut self) -> Result<()> {
        if self.has_uncommitted() {
            self.connection.execute_batch("ROLLBACK")?;
        }
        Ok(())
    }

    pub fn set_meta(&mut self, key: &str, value: &str) -> Result<()> {
        self.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))
    }

    pub(crate) fn execute(&self, sql: &str, parameters: impl Params) -> Result<()> {
        if !self.has_uncommitted() {
            self.connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        }
        self.connection.prepare_cached(sql)?.execute(parameters)?;
        Ok(())
    }

    fn apply_one(&self, change: &Change) -> Result<()> {
        match change {
            Change::Submitted(job, payload) => self.insert_job(job, payload),
            Change::Job(job) => self.write_job(&UPDATE_JOB, job, &[]),
            Change::Amended(job, amendment) => {
                self.execute("UPDATE jobs SET name = ? WHERE id = ?", (&amendment.name.0, job.0))?;
                let owner =
                    UserId(
                        self.connection.query_row("SELECT owner FROM jobs WHERE id = ?", [job.0], |row| row.get(0))?,
                    );
                let environment =
                    amendment.environment.as_ref().map(|block| self.intern(owner, &block.0)).transpose()?;
                self.execute(
                    "UPDATE specs SET spec = ?, environment = coalesce(?, environment) WHERE job = ?",
                    (serde_json::to_string(&amendment.spec)?, environment, job.0),
                )
            }
            Change::Span(span) => self.write_span(span),
            Change::SpanGone((job, last)) => {
                self.execute("DELETE FROM spans WHERE job = ? AND last = ?", (job.0, last))
            }
            Change::Booking(shepherd, Some(allocation)) => {
                self.execute("REPLACE INTO bookings VALUES (?, ?)", (shepherd.0, serde_json::to_string(allocation)?))
            }
            Change::Booking(shepherd, None) => self.execute("DELETE FROM bookings WHERE shepherd = ?", [shepherd.0]),
            Change::Ended(ending) => self.insert_ending(ending),
            Change::Reopened(ending) => {
                let sql = match ending.from {
                    EndedFrom::Shepherd => {
                        "UPDATE endings SET superseded = 1 WHERE job = ? AND last = ? AND attempt = ?"
                    }
                    _ => "DELETE FROM endings WHERE job = ? AND last = ? AND attempt = ?",
                };
                self.execute(sql, (ending.job.0, ending.tasks.last, ending.attempt))
            }
            Change::Dependency { job, dependency, met } => self.execute(
                "REPLACE INTO dependencies VALUES (?, ?, ?, ?, ?)",
                (job.0, dependency.on.0, dependency.task.map_or(-1, i64::from), word(dependency.condition), met),
            ),
            Change::DependenciesCleared(job) => self.execute("DELETE FROM dependencies WHERE job = ?", [job.0]),
            Change::Event { job, at, kind, tasks, detail } => self.execute(
                "INSERT INTO events
                 VALUES (?1, (SELECT coalesce(max(number), 0) + 1 FROM events WHERE job = ?1), ?2, ?3, ?4, ?5, ?6)",
                (job.0, at.0, word(kind), tasks.map(|tasks| tasks.first), tasks.map(|tasks| tasks.last), detail),
            ),
            Change::Unrouted(job, Some(since)) => self.execute("REPLACE INTO unrouted VALUES (?, ?)", (job.0, since.0)),
            Change::Unrouted(job, None) => self.execute("DELETE FROM unrouted WHERE job = ?", [job.0]),
            Change::Custody(change) => self.apply_custody(change),
            Change::Notice(notice) => self.execute(
                "INSERT INTO notices VALUES (NULL, ?, ?, ?)",
                (notice.job.0, word(notice.channel), word(notice.state)),
            ),
        }
    }

    fn insert_job(&self, job: &Job, payload: &Payload) -> Result<()> {
        let spec = &payload.spec;
        self.write_job(
            &INSERT_JOB,
            job,
            params![
                job.owner.0,
                job.group.0,
                job.fingerprint,
                job.submitted_at.0,
                spec.array.is_some(),
                spec.name.0,
                payload.summary
            ],
        )?;
        if spec.further_numbers() > 0 && !job.id.is_guest() {
            self.execute("REPLACE INTO meta VALUES ('last_job', ?)", [job.id.0 + i64::from(spec.further_numbers())])?;
        }
        let environment = self.intern(job.owner, &payload.environment.0)?;
        let script = payload.script.as_ref().map(|script| self.intern(job.owner, script)).transpose()?;
        let key = payload.key.as_ref().map(|key| owned_key(job.owner, key));
        self.execute(
            "INSERT INTO specs VALUES (?, ?, ?, ?, ?)",
            (job.id.0, key, serde_json::to_string(spec)?, environment, script),
        )?;
        payload.lines.iter().try_for_each(|lines| self.insert_lines(job.id, 0, lines))
    }

    /// Binds the columns that can change, then the id, then `more`.
    fn write_job(&self, sql: &str, job: &Job, more: &[&dyn ToSql]) -> Result<()> {
        let Job { settings, tally, outcome, .. } = job;
        let changing = params![
            job.queue.0,
            settings.priority,
            settings.demand.cpus,
            settings.demand.has_extras().then(|| serde_json::to_string(settings.demand.extras())).transpose()?,
            settings.time_limit.map(|limit| limit.as_micros() as i64),
            settings.start_at.map(|at| at.0),
            settings.retries,
            settings.at_once,
            settings.notify.0,
            u16::from(settings.requeue_on.loss) << 8
                | settings.requeue_on.exit_code.map_or(0, |code| u16::from(code.get())),
            word(job.state),
            job.reason.map(word),
            job.paused,
            job.locked,
            tally.held,
            tally.queued,
            tally.running,
            tally.suspended,
            tally.succeeded,
            tally.failed,
            tally.cancelled,
            job.started_at.map(|at| at.0),
            job.ended_at.map(|at| at.0),
            outcome.and_then(Outcome::exit_code),
            outcome.and_then(Outcome::signal),
            outcome.and_then(|outcome| outcome.reason).map(word),
            job.host.0,
            job.id.0,
        ];
        self.execute(sql, rusqlite::params_from_iter(changing.iter().chain(more)))
    }

    fn write_span(&self, span: &Span) -> Result<()> {
        self.execute(
            "REPLACE INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (
                span.job.0,
                span.tasks.last,
                span.tasks.first,
                span.attempt,
                span.failures,
                place_word(span),
                span.place.shepherd().map(|shepherd| shepherd.0),
                if let Place::Running { since, .. } = span.place { Some(since.0) } else { None },
            ),
        )
    }

    fn insert_ending(&self, ending: &Ending) -> Result<()> {
        let Ending { outcome, run, .. } = ending;
        let failure = run.and_then(|run| run.start_failure);
        self.execute(
            "REPLACE INTO endings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                ending.job.0,
                ending.tasks.last,
                ending.attempt,
                ending.tasks.first,
                ending.superseded,
                word(outcome.state()),
                outcome.exit_code(),
                outcome.signal(),
                outcome.reason.map(word),
                word(ending.from),
                ending.started_at.map(|at| at.0),
                ending.ended_at.0,
                run.map(|run| run.wall_micros),
                run.map(|run| run.cpu_micros),
                run.map(|run| run.peak_memory_bytes),
                run.map(|run| run.stdout_bytes.min(LARGEST_OUTPUT)),
                run.map(|run| run.stderr_bytes.min(LARGEST_OUTPUT)),
                failure.map(|failure| word(failure.step)),
                failure.map(|failure| failure.errno),
                ending.host.0,
            ],
        )
    }

    pub(crate) fn insert_lines(&self, job: JobId, first: u32, mut lines: &[u8]) -> Result<()> {
        let mut first = i64::from(first);
        while !lines.is_empty() {
            let start = LINES_PER_ROW_BYTES.min(lines.len() - 1);
            let end = lines[start..].iter().position(|byte| *byte == b'\n').map_or(lines.len(), |at| start + at + 1);
            let (row, rest) = lines.split_at(end);
            let count = row.iter().filter(|byte| **byte == b'\n').count() as i64;
            self.execute("INSERT INTO lines VALUES (?, ?, ?, ?)", (job.0, first + count - 1, first, row))?;
            (first, lines) = (first + count, rest);
        }
        Ok(())
    }

    fn intern(&self, owner: UserId, content: &[u8]) -> Result<i64> {
        let hash = blake3::hash(content);
        let key = (owner.0, hash.as_slice());
        if let Some(id) = self.one("SELECT id FROM blobs WHERE owner = ? AND hash = ?", key, |row| row.get())? {
            return Ok(id);
        }
        self.execute("INSERT INTO blobs VALUES (NULL, ?, ?, ?)", (key.0, key.1, content))?;
        Ok(self.connection.last_insert_rowid())
    }
}

/// One user's key never finds another's job.
pub(crate) fn owned_key(owner: UserId, key: &str) -> String {
    format!("{}:{key}", owner.0)
}
