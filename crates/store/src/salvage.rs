//! Rescuing a store whose file has damaged pages.

use std::path::{Path, PathBuf};

use rusqlite::types::Value;

use crate::open::beside;
use crate::{Result, Store};

/// Replaces the store at `path` with a copy of every row that can still be read, and returns
/// where the damaged file is kept. Rows are lost but never rolled back, so no job can run twice:
/// `Store::load` sets aside the jobs that are left incomplete.
pub fn salvage(path: &Path, damaged: &Store) -> Result<PathBuf> {
    let (fresh_path, kept) = (beside(path, ".new"), beside(path, ".damaged"));
    for stale in [&fresh_path, &beside(&fresh_path, "-wal"), &kept] {
        let _ = std::fs::remove_file(stale);
    }
    let mut fresh = Store::open(&fresh_path)?;
    let mut lost_dependencies = false;
    // What is kept for each user is counted afresh as the rows go in.
    let tables = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN ('kept', 'sqlite_sequence')";
    for table in fresh.all(tables, [], |row| row.get::<String>())? {
        let key = fresh
            .all("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", [&table], |row| row.get::<String>())?;
        // Read from both ends, which gets all but the pages between the first and last bad one.
        for direction in [" ASC", " DESC"] {
            let order: Vec<_> = key.iter().map(|column| format!("{column}{direction}")).collect();
            match copy_rows(damaged, &fresh, &table, &order.join(", ")) {
                Ok(()) => break,
                Err(error) if error.is_corruption() || error.is_damaged_record() => {
                    lost_dependencies |= table == "dependencies"
                }
                Err(error) => return Err(error),
            }
        }
    }
    if lost_dependencies {
        // Without its spans a job is set aside, which is better than its starting too early.
        let waiting = "SELECT id FROM jobs WHERE reason = 'dependency' OR state = 'held'";
        fresh.execute(&format!("DELETE FROM spans WHERE job IN ({waiting})"), [])?;
    }
    fresh.commit()?;

    // Both logs are emptied into their files first, so that a crash leaves one whole store or the other.
    for store in [&fresh, damaged] {
        store.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
    }
    drop(fresh);
    std::fs::hard_link(path, &kept)?;
    std::fs::rename(&fresh_path, path)?;
    std::fs::remove_file(beside(&fresh_path, "-wal"))?;
    Ok(kept)
}

impl Store {
    /// Reads every page. Fails, as corruption, if one is damaged.
    pub fn check(&self) -> Result<()> {
        let verdict: String = self.connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        self.has_met_corruption.set(false);
        let corrupt = rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_CORRUPT);
        if verdict == "ok" { Ok(()) } else { Err(rusqlite::Error::SqliteFailure(corrupt, Some(verdict)).into()) }
    }
}

fn copy_rows(from: &Store, to: &Store, table: &str, order: &str) -> Result<()> {
    let mut select = from.connection.prepare(&format!("SELECT * FROM {table} ORDER BY {order}"))?;
    let columns = select.column_count();
    let insert = format!("INSERT OR IGNORE INTO {table} VALUES ({})", vec!["?"; columns].join(", "));
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let values: Vec<Value> = (0..columns).map(|column| row.get(column)).collect::<rusqlite::Result<_>>()?;
        match to.execute(&insert, rusqlite::params_from_iter(values)) {
            Err(crate::Error::Sqlite(error))
                if error.sqlite_error_code() == Some(rusqlite::ErrorCode::ConstraintViolation) => {}
            result => result?,
        }
    }
    Ok(())
}
