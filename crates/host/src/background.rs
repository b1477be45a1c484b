//! Starting a daemon that nobody asked for by name, and the locks that keep it single.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use qyard_model::UserId;
use rustix::fs::Mode;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use crate::process::tree;
use crate::{Doing, Home, Mark, machine, shepherd, socket};

/// The arguments with which `qyard` is a self-started daemon.
pub(crate) const ARGUMENTS: [&str; 2] = ["serve", "--background"];

/// How long a daemon that is stopping, or starting, is waited for.
const PATIENCE: Duration = Duration::from_secs(20);
/// A daemon that was just killed still has its lock, and its socket still takes connections.
const DYING_TAKES: Duration = Duration::from_secs(1);
const RESTART_TAKES: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_millis(5);

/// `None` if no daemon runs. Nothing is ever sent to a socket that another user serves, root aside.
pub fn connect(home: &Home) -> io::Result<Option<UnixStream>> {
    match socket::connect(&home.socket()) {
        Ok(stream) if [machine::user(), UserId::ROOT].contains(&socket::peer(&stream)?) => Ok(Some(stream)),
        Ok(_) => {
            let message = format!(
                "the daemon at {} is another user's; set QYARD_HOME to a folder of your own",
                home.root().display()
            );
            Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
        }
        Err(error) if socket::is_absent(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn connect_or_start(home: &Home) -> io::Result<UnixStream> {
    if let Some(stream) = connect(home)? {
        return Ok(stream);
    }
    if home.is_shared() {
        // It may be in the middle of a restart.
        let began = Instant::now();
        let found = patiently(|| {
            connect(home).map(|found| (found.is_some() || began.elapsed() > RESTART_TAKES).then_some(found))
        })?;
        let (root, start) = (home.root().display(), "`systemctl start qyard` or `qyard serve --shared`");
        let message = format!("the shared daemon for {root} is not running; root starts it with {start}");
        return found.flatten().ok_or_else(|| io::Error::other(message));
    }
    home.create()?;
    // Of many first commands, one starts the daemon and the others find it running.
    let turn = open_lock(&home.start_lock())?;
    turn.lock()?;
    if let Some(stream) = connect(home)? {
        return Ok(stream);
    }
    if shepherd::ask_to_start_daemon(home)? {
        return patiently(|| connect(home))?.ok_or_else(|| did_not_start(home, ""));
    }
    let mut daemon = Command::new(own_program()?)
        .arg0("qyard")
        .args(ARGUMENTS)
        .env("QYARD_HOME", home.root())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    // The daemon closes its standard error once it is ready, or writes there why it is not.
    let mut complaint = String::new();
    daemon.stderr.take().map(|mut pipe| pipe.read_to_string(&mut complaint)).transpose()?;
    connect(home)?.ok_or_else(|| did_not_start(home, &complaint))
}

fn did_not_start(home: &Home, complaint: &str) -> io::Error {
    io::Error::other(match complaint.trim().trim_start_matches("qyard: ") {
        "" => format!("the daemon did not start; its log is {}", home.daemon_log().display()),
        complaint => format!("the daemon did not start: {complaint}"),
    })
}

fn patiently<T>(mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<Option<T>> {
    let began = Instant::now();
    loop {
        match attempt()? {
            None if began.elapsed() < PATIENCE => std::thread::sleep(RETRY_EVERY),
            found => return Ok(found),
        }
    }
}

/// The path of this program, which after an upgrade leads to the new build.
pub fn own_program() -> io::Result<PathBuf> {
    let path = std::env::current_exe()?;
    let replaced = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from);
    Ok(replaced.unwrap_or(path))
}

fn open_lock(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).mode(0o600).open(path).doing("open", path)
}

/// The right to be this home's daemon, until it is dropped or the process ends.
pub struct DaemonLock(#[expect(dead_code, reason = "it is held, not read")] File);

/// `None` if another daemon runs. One that is on its way out is waited for.
pub fn lock_daemon(home: &Home) -> io::Result<Option<DaemonLock>> {
    let (file, began) = (open_lock(&home.daemon_lock())?, Instant::now());
    let is_ours = patiently(|| match file.try_lock() {
        Ok(()) => Ok(Some(true)),
        Err(std::fs::TryLockError::WouldBlock) if began.elapsed() < DYING_TAKES => Ok(None),
        Err(std::fs::TryLockError::WouldBlock) => Ok(connect(home)?.map(|_| false)),
        Err(std::fs::TryLockError::Error(error)) => Err(error),
    })?;
    Ok((is_ours == Some(true)).then_some(DaemonLock(file)))
}

/// Cuts a self-started daemon loose from the command that started it. Call it first of all.
pub fn detach() -> io::Result<()> {
    // It fails for one that a shepherd started, which has no terminal to leave.
    let _ = rustix::process::setsid();
    crate::process::close_inherited()
}

/// Tells the command that started this daemon that it is ready.
pub fn announce_ready() -> io::Result<()> {
    Ok(rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/null")?)?)
}

/// Sets up a daemon's process, and returns the limit on open files that its jobs should get.
pub fn prepare_daemon() -> io::Result<Option<u64>> {
    std::env::set_current_dir("/")?;
    rustix::process::umask(Mode::from_raw_mode(0o077));
    Mark::clear();
    // A socket for each running job and each waiting command soon passes the usual 1,024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    crate::process::survive_file_size_limit()?;
    Ok(files.current)
}

pub fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & 1 << (libc::SIGHUP - 1) != 0)
}

/// Says whether the process ended within a stopping daemon's time.
pub fn wait_for_exit(pid: u32) -> io::Result<bool> {
    let find = || {
        Pid::from_raw(i32::try_from(pid).ok()?.max(0))
            .and_then(tree::stat)
            .filter(|stat| !stat.is_dead)
            .map(|stat| stat.process)
    };
    let process = find();
    Ok(patiently(|| Ok((process.is_none() || find() != process).then_some(())))?.is_some())
}
