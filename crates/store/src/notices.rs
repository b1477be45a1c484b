//! The notices that have yet to be delivered.

use qyard_model::{Channel, JobId, Notice};

use crate::{Reader, Result, Store};

impl Reader {
    pub fn has_notices(&self) -> Result<bool> {
        Ok(self.one("SELECT 1 FROM notices", [], |_| Ok(()))?.is_some())
    }

    /// Up to `limit` that are later than the one numbered `after`, with their numbers.
    pub fn notices(&self, channel: Channel, after: i64, limit: u32) -> Result<Vec<(i64, Notice)>> {
        let sql = "SELECT id, job, state FROM notices WHERE id > ? AND channel = ? ORDER BY id LIMIT ?";
        self.all(sql, (after, <&str>::from(channel), limit), |row| {
            Ok((row.get()?, Notice { job: JobId(row.get()?), channel, state: row.word()? }))
        })
    }
}

impl Store {
    pub fn forget_notice(&mut self, number: i64) -> Result<()> {
        self.execute("DELETE FROM notices WHERE id = ?", [number])
    }
}
