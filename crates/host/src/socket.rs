//! Unix sockets at paths of any length.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use qyard_model::{GroupId, UserId};
use rustix::fs::{Mode, OFlags, inotify};

use crate::Doing;

/// The room in `sockaddr_un`, less the final NUL.
const LONGEST_ADDRESS: usize = 107;

fn with_short_path<T>(path: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > LONGEST_ADDRESS => {
            let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            act(Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
        }
        _ => act(path.into()),
    }
}

/// Replaces whatever is at `path`, so the caller must hold the lock that goes with it.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(path);
    with_short_path(path, UnixListener::bind).doing("listen on", path)
}

pub fn open_to_all(path: &Path) -> io::Result<()> {
    rustix::fs::chmod(path, Mode::from_raw_mode(0o666)).doing("open up", path)
}

pub fn connect(path: &Path) -> io::Result<UnixStream> {
    with_short_path(path, UnixStream::connect).doing("connect to", path)
}

/// Whether a failure to connect means only that nothing listens there.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

pub fn peer(socket: impl AsFd) -> io::Result<UserId> {
    Ok(peer_and_group(socket)?.0)
}

pub fn peer_and_group(socket: impl AsFd) -> io::Result<(UserId, GroupId)> {
    let credentials = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok((UserId(credentials.uid()), GroupId(credentials.gid())))
}

/// A descriptor that has something to read whenever an entry leaves `folder`.
pub fn watch_removals(folder: &Path) -> io::Result<OwnedFd> {
    let watcher = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(&watcher, folder, inotify::WatchFlags::DELETE | inotify::WatchFlags::MOVED_FROM)?;
    Ok(watcher)
}
