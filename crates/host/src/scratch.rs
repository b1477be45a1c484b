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
            remove(&self.0, found.dev());
        } else if machine::user() == UserId::ROOT {
            let _ = accounts::with_rights_of(found.uid(), found.gid(), || remove(&self.0, found.dev()));
        }
    }
}

/// With the caller's own rights.
pub(crate) fn remove_own(folder: &Path) {
    let found = folder.symlink_metadata().ok().filter(|found| found.is_dir() && found.uid() == machine::user().0);
    found.into_iter().for_each(|found| remove(folder, found.dev()));
}

/// For an attempt whose shepherd was lost.
pub fn remove_left(root: &Path, mark: Mark, id: AttemptId) {
    let (entries, prefix) = (fs::read_dir(root).into_iter().flatten().flatten(), prefix(mark, id));
    let own = entries.filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()));
    own.for_each(|entry| drop(Scratch(entry.path())));
}

/// A job can nest folders deeper than any stack or path reaches, so each is first moved up to the top.
fn remove(top: &Path, device: u64) {
    let (mut folders, mut moved) = (vec![top.to_owned()], 0);
    // Some tools, such as Go's, leave folders that are read-only.
    let open_up = |folder: &Path| drop(fs::set_permissions(folder, Permissions::from_mode(0o700)));
    // What has been mounted in it is not scratch.
    let is_own = |entry: &fs::DirEntry| entry.metadata().is_ok_and(|found| found.dev() == device);
    open_up(top);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let path = entry.path();
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let _ = fs::remove_file(path);
            } else if is_own(&entry) {
                open_up(&path);
                moved += 1;
                let up = if folder == top { path.clone() } else { top.join(format!(".qyard-removing-{moved}")) };
                folders.extend(fs::rename(&path, &up).is_ok().then_some(up));
            }
        }
        let _ = fs::remove_dir(folder);
    }
    let _ = fs::remove_dir(top);
}
