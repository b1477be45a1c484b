//! Reading everything unfinished at start-up, and setting aside what is damaged.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use qyard_model::ledger::Snapshot;
use qyard_model::{JobId, Time};

use crate::rows::{Columns, DEPENDENCY_COLUMNS, JOB_COLUMNS, SPAN_COLUMNS};
use crate::{Result, Store};

impl Store {
    /// Also returns the jobs whose records make no sense. They have been marked as failed.
    pub fn load(&mut self, now: Time) -> Result<(Snapshot, BTreeSet<JobId>)> {
        let mut damaged = BTreeSet::new();
        let jobs_sql =
            format!("SELECT id, {JOB_COLUMNS} FROM jobs INDEXED BY jobs_by_end WHERE ended_at IS NULL ORDER BY id");
        let mut jobs = self.sound(&jobs_sql, &mut damaged, |_, row| row.job())?;
        let spans_sql = format!("SELECT job, {SPAN_COLUMNS} FROM spans ORDER BY job, last");
        let mut spans = self.sound(&spans_sql, &mut damaged, |_, row| row.span())?;
        let unmet_sql =
            format!("SELECT job, {DEPENDENCY_COLUMNS} FROM dependencies INDEXED BY unmet_dependencies WHERE NOT met");
        let mut unmet = self.sound(&unmet_sql, &mut damaged, |job, row| Ok((job, row.dependency()?)))?;

        let mut groups = spans.chunk_by(|a, b| a.job == b.job).peekable();
        for job in &jobs {
            while let Some(orphans) = groups.next_if(|group| group[0].job < job.id) {
                damaged.insert(orphans[0].job);
            }
            let agrees = groups.next_if(|group| group[0].job == job.id).is_some_and(|group| {
                group.iter().map(|span| u64::from(span.tasks.count())).sum::<u64>() == job.tally.unfinished()
                    && group.windows(2).all(|pair| pair[0].tasks.last < pair[1].tasks.first)
                    // A guest has only some of its array's tasks.
&& (job.id.is_guest() || u64::from(group[group.len() - 1].tasks.last) < job.tally.total())
            });
            if !agrees {
                damaged.insert(job.id);
            }
        }
        damaged.extend(groups.map(|orphans| orphans[0].job));

        damaged.iter().try_for_each(|job| self.set_aside(*job, now))?;
        jobs.retain(|job| !damaged.contains(&job.id));
        spans.retain(|span| !damaged.contains(&span.job));
        unmet.retain(|(job, _)| jobs.binary_search_by_key(job, |job| job.id).is_ok());
        let unrouted =
            self.all("SELECT job, since FROM unrouted", [], |row| Ok((JobId(row.get()?), Time(row.get()?))))?;
        let (bookings, custody) = (self.bookings()?, self.custody()?);
        Ok((Snapshot { last_job: self.last_job()?, jobs, spans, bookings, unmet, unrouted, custody }, damaged))
    }

    /// The rows that can be read. The query's first column is the job to blame for the others.
    fn sound<T>(
        &self,
        sql: &str,
        damaged: &mut BTreeSet<JobId>,
        read: impl Fn(JobId, &mut Columns) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        self.each(sql, [], |row| {
            let job = JobId(row.get()?);
            match read(job, row) {
                Ok(value) => found.push(value),
                Err(error) if error.is_damaged_record() => drop(damaged.insert(job)),
                Err(error) => return Err(error),
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(found)
    }

    /// Nothing of the job runs again, since what did run is no longer known.
    fn set_aside(&self, job: JobId, now: Time) -> Result<()> {
        self.execute("DELETE FROM spans WHERE job = ?", [job.0])?;
        self.execute("DELETE FROM dependencies WHERE job = ?", [job.0])?;
        self.execute("UPDATE endings SET superseded = 1 WHERE job = ?", [job.0])?;
        self.execute(
            "UPDATE jobs SET state = 'failed', reason = 'damaged', end_reason = 'damaged', ended_at = ?2,
                 held = 0, queued = 0, running = 0, suspended = 0, succeeded = 0, failed = 1, cancelled = 0,
                 exit_code = NULL, signal = NULL,
                 owner = coalesce((SELECT owner FROM blobs JOIN specs ON id = environment WHERE job = ?1), owner)
             WHERE id = ?1",
            (job.0, now.0),
        )
    }

    pub(crate) fn last_job(&self) -> Result<i64> {
        self.highest_id("last_job", JobId::MAX)
    }

    pub(crate) fn last_guest(&self) -> Result<i64> {
        self.highest_id("last_guest", JobId(i64::MAX))
    }

    /// The highest up to `most` that was ever given, even if that job is pruned or one of its rows is lost.
    fn highest_id(&self, key: &str, most: JobId) -> Result<i64> {
        let sql = "SELECT max((SELECT coalesce(max(id), 0) FROM jobs WHERE id <= ?2),
            (SELECT coalesce(max(job), 0) FROM specs WHERE job <= ?2),
            coalesce((SELECT CAST(value AS INTEGER) FROM meta WHERE key = ?1), 0))";
        Ok(self.one(sql, (key, most.0), |row| row.get())?.unwrap_or(0))
    }
}
