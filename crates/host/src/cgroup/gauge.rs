//! A group's file that is kept open, since it is read for every task, however short.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::Doing;

/// It reads as `None` for good once its group is removed or its controller turned off, even if
/// a file of that name comes back.
pub(super) struct Gauge(File);

impl Gauge {
    pub(super) fn open(group: &Path, file: &str) -> io::Result<Self> {
        let path = group.join(file);
        File::open(&path).map(Self).doing("open", &path)
    }

    pub(super) fn value(&self) -> Option<i64> {
        self.after("")
    }

    /// The number on the line that starts with `key`.
    pub(super) fn after(&self, key: &str) -> Option<i64> {
        let mut buffer = [0; 512];
        let length = self.0.read_at(&mut buffer, 0).ok()?;
        str::from_utf8(&buffer[..length]).ok()?.lines().find_map(|line| line.strip_prefix(key))?.parse().ok()
    }
}
