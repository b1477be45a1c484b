//! An attempt's private folder for temporary files. Its own process makes it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use qyard_model::UserId;
use qyard_model::shepherd::AttemptId;

use crate::{Mark, accounts, machine};

/// The folder is removed when this is dropped.
pub(crate) struct Scratch(pub(crate) PathBuf);

fn prefix(mark: Mark, id: AttemptId) -> String {
    format!("qyard-{}-{}-{}-{:x}", id.job, id.position, id.attempt, mark.0)
}

impl Scratch {
    /// Its name cannot be guessed, or another user could take it first.
    pub(crate) fn new(root: &Path, mark: Mark, id: AttemptId) -> io::Result<Self> {
        Ok(Self(root.join(format!("{}-{:x}", prefix(mark, id), machine::random()? >> 16))))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let Some(found) = self.0.symlink_metadata().ok().filter(|found| found.is_dir()) else { return };
        if found.uid() == machine::user().0 {
            remove(&self.0);
        } else if machine::user() == UserId::ROOT {
            let _ = accounts::with_rights_of(found.uid(), found.gid(), || remove(&self.0));
        }
    }
}

/// For an attempt whose shepherd was lost.
pub fn remove_left(root: &Path, mark: Mark, id: AttemptId) {
    let (entries, prefix) = (fs::read_dir(root).into_iter().flatten().flatten(), prefix(mark, id));
    let own = entries.filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()));
    own.for_each(|entry| drop(Scratch(entry.path())));
}

fn remove(path: &Path) {
    if fs::remove_dir_all(path).is_err() {
        // Some tools, such as Go's, leave folders that are read-only.
        let mut folders = vec![path.to_owned()];
        while let Some(folder) = folders.pop() {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            folders.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
            );
        }
        let _ = fs::remove_dir_all(path);
    }
}
