//! An attempt's private folder for temporary files. Its own process makes it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use qyard_model::shepherd::AttemptId;

use crate::{Mark, machine};

pub fn path(root: &Path, mark: Mark, id: AttemptId) -> PathBuf {
    root.join(format!("qyard-{}-{}-{}-{:x}", id.job, id.position, id.attempt, mark.0))
}

pub fn remove(path: &Path) {
    let is_own = path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == machine::user().0);
    if is_own && fs::remove_dir_all(path).is_err() {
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
