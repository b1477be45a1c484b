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

/// A home with this file in it serves all users, and no command starts its daemon.
const SHARED_SIGN: &str = "shared";

pub(crate) fn is_on_network(path: &Path) -> bool {
    let file_system = path.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
    file_system.is_some_and(|found| SHARED_FILE_SYSTEMS.contains(&(found.f_type as u32)))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

#[derive(Clone, Debug)]
pub struct Home {
    root: PathBuf,
    /// The root, or this host's part of it.
    state: PathBuf,
    /// Sockets and locks, always on a local file system.
    run: PathBuf,
}

impl Home {
    /// That of the shared daemon, unless `QYARD_HOME` names another.
    pub const SHARED_ROOT: &str = "/var/lib/qyard";

    /// `QYARD_HOME`, or else the shared one if it has been set up, or else the personal one.
    pub fn find() -> io::Result<Self> {
        let has_shared = variable("QYARD_HOME").is_none() && Path::new(Self::SHARED_ROOT).join(SHARED_SIGN).exists();
        if has_shared { Self::find_shared() } else { Self::find_personal() }
    }

    pub fn find_shared() -> io::Result<Self> {
        Self::at(&variable("QYARD_HOME").unwrap_or(Self::SHARED_ROOT.into()))
    }

    fn find_personal() -> io::Result<Self> {
        let root = variable("QYARD_HOME")
            .or_else(|| Some(variable("XDG_STATE_HOME").filter(|path| path.is_absolute())?.join("qyard")))
            .or_else(|| Some(std::env::home_dir()?.join(".local/state/qyard")))
            .ok_or_else(|| io::Error::other("you have no home folder; set QYARD_HOME to a folder for qyard's state"))?;
        Self::at(&root)
    }

    pub fn at(root: &Path) -> io::Result<Self> {
        let root = std::path::absolute(root).doing("find", root)?;
        if is_on_network(&root) {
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

    /// Makes the folders, closed to other users.
    pub fn create(&self) -> io::Result<()> {
        create_folders(&self.state)?;
        let inner = ["store", "output", "trash", "shepherds", "log"].map(|name| self.state.join(name));
        inner.iter().try_for_each(|folder| create_own(folder, 0o700))?;
        // Users reach the socket, and the copies of their own scripts.
        let mode = if self.is_shared() { 0o711 } else { 0o700 };
        [&self.run, &self.state.join("scripts")].into_iter().try_for_each(|folder| create_own(folder, mode))
    }

    pub fn is_shared(&self) -> bool {
        self.shared_sign().exists()
    }

    pub fn shared_sign(&self) -> PathBuf {
        self.root.join(SHARED_SIGN)
    }

    /// Makes a root that all users can look into, and that none of them can tamper with.
    pub fn create_for_sharing(&self) -> io::Result<()> {
        let (root, refuse) =
            (&self.root, |why| Err(io::Error::other(format!("cannot share {}: {why}", self.root.display()))));
        if self.state != *root {
            return refuse("it is on a network file system; set QYARD_HOME to a local folder");
        }
        let missing: Vec<_> = root.ancestors().take_while(|folder| !folder.exists()).collect();
        missing.into_iter().rev().try_for_each(|folder| create_own(folder, 0o755))?;
        let found = fs::metadata(root).doing("find", root)?;
        if found.uid() != machine::user().0 {
            return refuse("it belongs to another user, who could take the daemon over");
        }
        // In a folder that others can write to, they must not be able to replace what is the daemon's.
        let sticky = if found.mode() & 0o022 == 0 { 0 } else { 0o1000 };
        fs::set_permissions(root, fs::Permissions::from_mode(found.mode() | 0o055 | sticky)).doing("open up", root)
    }

    /// Has commands use this daemon. Returns a folder on the way to it that keeps users out, if there is one.
    pub fn share(&self) -> io::Result<Option<PathBuf>> {
        let root = &self.root;
        match fs::File::create_new(self.shared_sign()) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error).doing("write in", root)?,
            _ => self.create()?,
        }
        let is_closed = |folder: &&Path| folder.metadata().is_ok_and(|found| found.mode() & 0o011 == 0);
        Ok(root.ancestors().find(is_closed).map(Path::to_owned))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn run_folder(&self) -> &Path {
        &self.run
    }

    /// There while the daemon is in a cluster, so that a command need not ask.
    pub fn cluster_sign(&self) -> PathBuf {
        self.run.join("cluster")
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

    pub(crate) fn script(&self, id: ShepherdId) -> PathBuf {
        self.state.join(format!("scripts/{}.script", id.0))
    }

    pub(crate) fn host_file(&self, id: ShepherdId) -> PathBuf {
        self.script(id).with_extension("hosts")
    }

    pub fn shepherd_socket(&self, id: ShepherdId) -> PathBuf {
        self.run.join(format!("shepherd-{}.sock", id.0))
    }
}

pub(crate) fn create_folders(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).doing("create", folder)
}

fn create_own(folder: &Path, mode: u32) -> io::Result<()> {
    create_folders(folder)?;
    let owner = machine::user().0;
    // The link and its target both: another user could have planted either.
    let (entry, target) = (fs::symlink_metadata(folder)?, fs::metadata(folder)?);
    if entry.uid() != owner || target.uid() != owner {
        let message = format!("{} belongs to another user; set QYARD_HOME to a folder of your own", folder.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    if target.mode() & 0o777 != mode {
        fs::set_permissions(folder, fs::Permissions::from_mode(mode)).doing("protect", folder)?;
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
