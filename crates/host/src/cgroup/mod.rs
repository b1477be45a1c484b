//! Having the kernel enforce a job's limits, in a cgroup beneath the daemon's own.
//!
//! Only an attempt with a limit on memory or processes, or with devices to be kept from, gets one,
//! so other jobs pay nothing.

mod bpf;
mod confinement;
mod discovery;
mod fence;
mod gauge;
mod memory;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use qyard_model::{Bytes, Cgroups};

use crate::{Doing, Mark};

pub(crate) use confinement::{Bounds, Confinement};
pub(crate) use discovery::memory_ceiling;
pub use discovery::{DAEMON_LEAF, discover, make_way};

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn set(group: &Path, file: &str, value: impl Display) -> io::Result<()> {
    let path = group.join(file);
    // Asked to create a file that is absent, the kernel would say only that this is not allowed.
    let file = fs::File::options().write(true).open(&path);
    file.and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes())).doing("set", &path)
}

/// Readable whatever the umask: runtimes such as Java's size themselves by their group's limits.
fn create(group: &Path) -> io::Result<()> {
    fs::create_dir(group)
        .and_then(|()| fs::set_permissions(group, Permissions::from_mode(0o755)))
        .doing("create", group)
}

fn group_of(parent: &Bytes, mark: Mark) -> PathBuf {
    parent.as_path().join(format!("qyard-{:x}", mark.0))
}

/// Each once: in v2 they are all the same, and v1 can mount controllers together.
fn groups_of(cgroups: &Cgroups, mark: Mark) -> Vec<PathBuf> {
    let parents = [&cgroups.memory, &cgroups.pids, &cgroups.devices];
    let mut groups: Vec<_> = parents.into_iter().flatten().map(|parent| group_of(parent, mark)).collect();
    groups.sort();
    groups.dedup();
    groups
}

/// Removes a shepherd's groups, which have no processes by now.
pub fn remove(cgroups: &Cgroups, mark: Mark) {
    groups_of(cgroups, mark).iter().for_each(|group| remove_tree(group));
}

/// A job may have made groups of its own, to a depth that a path can still name.
fn remove_tree(group: &Path) {
    if fs::remove_dir(group).is_err() {
        let entries = fs::read_dir(group).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .for_each(|entry| remove_tree(&entry.path()));
        let _ = fs::remove_dir(group);
    }
}
