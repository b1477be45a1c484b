//! A daemon's folder, and the place of everything in it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use qyard_model::ShepherdId;

use crate::{Doing, machine};

/// `statfs` types of file systems that several hosts mount at once: NFS, SMB2, CIFS, Lustre,
/// GPFS, Ceph, BeeGFS, both AFS clients and PanFS.
const SHARED_FILE_SYSTEMS: [u32; 10] = [
    0x6969,
    0xFE53_4D42,
    0xFF53_4D42,
    0x0BD0_0BD0,
    0x4750_4653,
    0x00C3_6400,
    0x1983_0326,
    0x5346_414F,
    0x6B41_4653,
    0xAAD7_AAEA,
];

#[derive(Clone, Debug)]
pub struct Home {
    root: PathBuf,
    /// The root, or this host's part of it.
    state: PathBuf,
    /// Sockets and locks, always on a local file system.
    run: PathBuf,
}

impl Home {
    /// `QYARD_HOME`, or else the personal one.
    pub fn find() -> io::Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let root = variable("QYARD_HOME")
            .or_else(|| Some(variable("XDG_STATE_HOME").filter(|path| path.is_absolute())?.join("qyard")))
            .or_else(|| Some(std::env::home_dir()?.join(".local/state/qyard")))
            .ok_or_else(|| io::Error::other("you have no home folder; set QYARD_HOME to a folder for qyard's state"))?;
        Self::at(&root)
    }

    pub fn at(root: &Path) -> io::Result<Self> {
        let root = std::path::absolute(root).doing("find", root)?;
        let file_system = root.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
        let is_shared = file_system.is_some_and(|found| SHARED_FILE_SYSTEMS.contains(&(found.f_type as u32)));
        if is_shared {
            Self::on_shared_file_system(root)
        } else {
            Ok(Self { state: root.clone(), run: root.join("run"), root })
        }
    }

    fn on_shared_file_system(root: PathBuf) -> io::Result<Self> {
        create_folders(&root)?;
        // Not XDG_RUNTIME_DIR, which goes at logout, nor TMPDIR, which differs between sessions.
        let hash = blake3::hash(root.canonicalize().doing("find", &root)?.as_os_str().as_bytes()).to_hex();
        let run = format!("/tmp/qyard-{}-{}", machine::user().0, &hash[..16]).into();
        Ok(Self { state: root.join("hosts").join(machine::host_name()), run, root })
    }

    /// Makes the folders, each closed to other users.
    pub fn create(&self) -> io::Result<()> {
        create_folders(&self.state)?;
        let inner = ["store", "output", "trash", "shepherds", "log"].map(|name| self.state.join(name));
        inner.iter().chain([&self.run]).try_for_each(|folder| create_private(folder))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn run_folder(&self) -> &Path {
        &self.run
    }

    pub fn socket(&self) -> PathBuf {
        self.run.join("daemon.sock")
    }

    /// Held by the daemon for as long as it lives.
    pub fn daemon_lock(&self) -> PathBuf {
        self.run.join("daemon.lock")
    }

    /// Held by the one command that is starting a daemon.
    pub fn start_lock(&self) -> PathBuf {
        self.run.join("start.lock")
    }

    pub fn database(&self) -> PathBuf {
        self.state.join("store/qyard.db")
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.state.join("log/daemon.log")
    }

    pub fn output_folder(&self) -> PathBuf {
        self.state.join("output")
    }

    pub(crate) fn trash_folder(&self) -> PathBuf {
        self.state.join("trash")
    }

    pub(crate) fn shepherds_folder(&self) -> PathBuf {
        self.state.join("shepherds")
    }

    pub(crate) fn shepherd_file(&self, id: ShepherdId, extension: &str) -> PathBuf {
        self.shepherds_folder().join(format!("{}.{extension}", id.0))
    }

    pub fn shepherd_socket(&self, id: ShepherdId) -> PathBuf {
        self.run.join(format!("shepherd-{}.sock", id.0))
    }
}

pub(crate) fn create_folders(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).doing("create", folder)
}

fn create_private(folder: &Path) -> io::Result<()> {
    create_folders(folder)?;
    let owner = machine::user().0;
    // The link and its target both: another user could have planted either.
    let (entry, target) = (fs::symlink_metadata(folder)?, fs::metadata(folder)?);
    if entry.uid() != owner || target.uid() != owner {
        let message = format!("{} belongs to another user; set QYARD_HOME to a folder of your own", folder.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    if target.mode() & 0o777 != 0o700 {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o700)).doing("protect", folder)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_home_has_state_per_host_and_its_socket_elsewhere() {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(folder.path(), folder.path().join("alias")).unwrap();
        let home = Home::on_shared_file_system(folder.path().into()).unwrap();
        assert!(home.database().starts_with(folder.path().join("hosts").join(machine::host_name())));
        assert!(!home.socket().starts_with(folder.path()));
        assert_eq!(Home::on_shared_file_system(folder.path().join("alias")).unwrap().socket(), home.socket());
    }
}
