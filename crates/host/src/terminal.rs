//! What joins a job in the foreground to the command that waits for it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Termios};

pub fn make_fifo(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::mkfifoat(rustix::fs::CWD, path, Mode::from_raw_mode(0o600))?)
}

/// `None` if the stream is no terminal.
pub fn columns(stream: impl std::os::fd::AsFd) -> Option<usize> {
    termios::tcgetwinsize(stream).ok().map(|size| usize::from(size.ws_col)).filter(|columns| *columns > 0)
}

pub struct PseudoTerminal {
    pub master: File,
    /// While nobody has this end open, reading the master fails.
    pub slave: File,
    pub path: PathBuf,
}

impl PseudoTerminal {
    pub fn open() -> io::Result<Self> {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        pty::grantpt(&master)?;
        pty::unlockpt(&master)?;
        let path = PathBuf::from(OsString::from_vec(pty::ptsname(&master, Vec::new())?.into_bytes()));
        let slave = rustix::fs::open(&path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
        let (master, slave) = (File::from(master), File::from(slave));
        copy_size_to(&master);
        Ok(Self { master, slave, path })
    }
}

pub fn copy_size_to(master: &File) {
    let _ = termios::tcgetwinsize(io::stdin()).and_then(|size| termios::tcsetwinsize(master, size));
}

/// Standard input passes every key on as it is, until this is dropped.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
