//! Opening a store, and bringing its format up to date.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use crate::{Error, Reader, Result, Store};

/// Entry N turns format N into format N + 1. A released entry is never edited.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
    include_str!("migrations/4.sql"),
];

pub const FORMAT_VERSION: u32 = MIGRATIONS.len() as u32;

/// The write-ahead log is rewritten in place once it has this many pages.
const LOG_PAGES: u32 = 250;
/// The size at which the log is kept, with room to spare.
const LOG_BYTES: u64 = 1280 << 10;

/// The same two for the head of a large cluster, and its page cache. Each of its turns changes
/// thousands of pages all over the rows of what runs, and the next turn changes the same ones.
const LARGE_LOG_PAGES: u32 = 24_000;
const LARGE_LOG_BYTES: u64 = 128 << 20;
const LARGE_CACHE_KIB: u32 = 64 << 10;
/// A transaction that changes so many consignments shows a store to be such a head's.
const MANY_CONSIGNMENTS: u32 = 500;

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    // `unix-excl` keeps the log's index in this process's memory, not in a shared file, so it is
    // safe on NFS. It also locks every other process out.
    let connection = Connection::open_with_flags_and_vfs(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX, "unix-excl")?;
    // The log stays, and with it the blocks that `reserve_log` took.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.set_prepared_statement_cache_capacity(64);
    connection.execute_batch("PRAGMA temp_store = MEMORY")?;
    Ok(connection)
}

pub(crate) fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|found| found.ino())
}

pub(crate) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Fills the log up with zeros, which SQLite reads as its end. A commit into blocks that exist
/// syncs no metadata, and succeeds on a full disk, so the job that filled it can be cancelled.
fn reserve_log(path: &Path, bytes: u64) -> io::Result<()> {
    let mut log = File::options().append(true).open(beside(path, "-wal"))?;
    let missing = bytes.saturating_sub(log.metadata()?.len());
    io::copy(&mut io::repeat(0).take(missing), &mut log).map(drop)
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE)?;
        connection.execute_batch(&format!(
            "PRAGMA journal_mode = WAL;
             PRAGMA synchronous = FULL;
             PRAGMA wal_autocheckpoint = {LOG_PAGES};
             PRAGMA journal_size_limit = {LOG_BYTES};"
        ))?;
        migrate(&connection, MIGRATIONS)?;
        // The store works without it, as it must when the disk is full already.
        let _ = reserve_log(path, LOG_BYTES);
        Ok(Self::on(connection, inode(path)))
    }

    /// For simulations.
    pub fn in_memory() -> Result<Self> {
        let connection = Connection::open_in_memory()?;
        connection.set_prepared_statement_cache_capacity(64);
        migrate(&connection, MIGRATIONS)?;
        Ok(Self::on(connection, None))
    }

    fn on(connection: Connection, inode: Option<u64>) -> Self {
        let reader = Reader::on(connection, inode);
        Self { reader, consigned: 0.into(), is_enlarged: false }
    }

    /// After a commit, which stands whether or not this works.
    pub(crate) fn enlarge_if_busy(&mut self) {
        if self.consigned.take() < MANY_CONSIGNMENTS || std::mem::replace(&mut self.is_enlarged, true) {
            return;
        }
        let _ = self.connection.execute_batch(&format!("PRAGMA cache_size = -{LARGE_CACHE_KIB}"));
        // Only a log that has its blocks may be left to grow.
        if self.connection.path().is_some_and(|path| reserve_log(Path::new(path), LARGE_LOG_BYTES).is_ok()) {
            let _ = self.connection.execute_batch(&format!(
                "PRAGMA wal_autocheckpoint = {LARGE_LOG_PAGES}; PRAGMA journal_size_limit = {LARGE_LOG_BYTES};"
            ));
        }
    }
}

impl Reader {
    /// Only in the process that has the store open.
    pub fn open(path: &Path) -> Result<Self> {
        // `unix-excl` treats a read-only connection as another process's, hence the pragma.
        let connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.execute_batch("PRAGMA query_only = ON; PRAGMA cache_size = -256;")?;
        Ok(Self::on(connection, inode(path)))
    }

    fn on(connection: Connection, inode: Option<u64>) -> Self {
        Self { connection, inode, has_met_corruption: false.into(), sound_blobs: Default::default() }
    }
}

/// All steps are one transaction: the store ends up current or stays as it was.
fn migrate(connection: &Connection, migrations: &[&str]) -> Result<()> {
    let found: u32 = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    let known = migrations.len() as u32;
    let pending = migrations.get(found as usize..).ok_or(Error::TooNew { found, known })?;
    if pending.is_empty() {
        return Ok(());
    }
    let transaction = connection.unchecked_transaction()?;
    pending.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
    transaction.pragma_update(None, "user_version", known)?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "CREATE TABLE t (a); INSERT INTO t VALUES (7);";
    const SECOND: &str = "ALTER TABLE t ADD b DEFAULT 8;";

    #[test]
    fn migrations_apply_once_and_keep_data() {
        let connection = Connection::open_in_memory().unwrap();
        for known in [&[FIRST][..], &[FIRST, SECOND], &[FIRST, SECOND]] {
            migrate(&connection, known).unwrap();
        }
        assert_eq!(connection.query_row("SELECT sum(a + b) FROM t", [], |row| row.get::<_, i64>(0)).unwrap(), 15);
        assert!(matches!(migrate(&connection, &[FIRST]), Err(Error::TooNew { found: 2, known: 1 })));
    }

    #[test]
    fn a_failed_migration_changes_nothing() {
        let connection = Connection::open_in_memory().unwrap();
        migrate(&connection, &[FIRST]).unwrap();
        assert!(migrate(&connection, &[FIRST, SECOND, "nonsense"]).is_err());
        assert!(connection.prepare("SELECT b FROM t").is_err());
        migrate(&connection, &[FIRST]).unwrap();
    }
}
