//! The steps that jobs report. They are history, and the core knows nothing of them.

use qyard_model::JobId;
use qyard_model::api::StepRow;

use crate::{Reader, Result, Store};

impl Store {
    pub fn record_step(&mut self, job: JobId, position: u32, step: &StepRow) -> Result<()> {
        let row = (job.0, position, step.attempt, step.number, serde_json::to_string(step)?);
        self.execute("INSERT INTO steps VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET step = excluded.step", row)
    }
}

impl Reader {
    /// A damaged one is left out.
    pub fn steps(&self, job: JobId, position: u32, attempt: u32) -> Result<Vec<StepRow>> {
        let sql = "SELECT step FROM steps WHERE job = ? AND position = ? AND attempt = ? ORDER BY number";
        let steps = self.all(sql, (job.0, position, attempt), |row| Ok(serde_json::from_slice(row.bytes()?).ok()))?;
        Ok(steps.into_iter().flatten().collect())
    }
}
