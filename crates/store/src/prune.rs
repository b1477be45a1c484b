//! Forgetting finished jobs.

use qyard_model::{JobId, Time};

use crate::{Result, Store};

impl Store {
    /// Up to `limit` jobs that ended before `cutoff`.
    pub fn ended_before(&self, cutoff: Time, limit: u32) -> Result<Vec<JobId>> {
        let sql = "SELECT id FROM jobs INDEXED BY jobs_by_end WHERE ended_at < ? AND id <= ? LIMIT ?";
        self.all(sql, (cutoff.0, JobId::MAX.0, limit), |row| row.get().map(JobId))
    }

    /// The jobs must be finished. Their ids are never given again.
    pub fn prune(&mut self, jobs: &[JobId]) -> Result<()> {
        if jobs.is_empty() {
            return Ok(());
        }
        self.set_meta("last_job", &self.last_job()?.to_string())?;
        self.set_meta("last_guest", &self.last_guest()?.to_string())?;
        let statements = [
            "DELETE FROM specs WHERE job = ?",
            "DELETE FROM lines WHERE job = ?",
            "DELETE FROM endings WHERE job = ?",
            "DELETE FROM dependencies WHERE job = ?",
            "DELETE FROM events WHERE job = ?",
            "DELETE FROM steps WHERE job = ?",
            "DELETE FROM unrouted WHERE job = ?",
            "DELETE FROM notices WHERE job = ?",
            "DELETE FROM guests WHERE job = ?",
            // Last, as it tells whose room the rest gives back.
            "DELETE FROM jobs WHERE id = ?",
        ];
        statements.iter().try_for_each(|sql| jobs.iter().try_for_each(|job| self.execute(sql, [job.0])))
    }

    /// Drops the environments and scripts that no job uses. It reads every job, so call it once
    /// after a round of pruning.
    pub fn prune_blobs(&mut self) -> Result<()> {
        let in_use = "SELECT environment FROM specs UNION SELECT script FROM specs WHERE script IS NOT NULL";
        self.execute(&format!("DELETE FROM blobs WHERE id NOT IN ({in_use})"), [])
    }
}
