//! How a daemon starts a shepherd, and how the shepherd finds its feet.
//!
//! The daemon makes the journal, takes its lock, binds the socket and connects to it before the
//! process exists. So whenever the daemon dies, the next finds either a live shepherd or none.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use qyard_model::ShepherdId;
use rustix::process::{Resource, Rlimit, getpid, getrlimit, setrlimit};

use super::{Link, Shepherd, Spool, take_over_signals};
use crate::{Home, Mark, journal, socket};

/// The first argument with which `qyard` is a shepherd.
pub const ARGUMENT: &str = "__shepherd";

pub struct Hired {
    /// To be spawned, and then dropped: it holds the shepherd's lock and socket.
    pub command: Command,
    pub connection: UnixStream,
    pub mark: Mark,
}

pub fn hire(home: &Home, id: ShepherdId, open_files: Option<u64>) -> io::Result<Hired> {
    let mark = Mark::new()?;
    let journal = journal::create(home, id, mark)?;
    let listener = socket::listen(&home.shepherd_socket(id))?;
    let connection = socket::connect(&home.shepherd_socket(id))?;
    // This very build, even if its file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("qyard")
        .arg(ARGUMENT)
        .arg(home.root())
        .args([id.0.unsigned_abs(), mark.0, open_files.unwrap_or(u64::MAX)].map(|number| number.to_string()))
        .stdin(OwnedFd::from(listener))
        .stdout(journal)
        .stderr(File::options().append(true).open(home.daemon_log()).map_or_else(|_| Stdio::null(), Stdio::from));
    Ok(Hired { command, connection, mark })
}

/// The whole life of a shepherd, given the arguments after [`ARGUMENT`].
pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let misuse = || io::Error::other("only the daemon starts a shepherd");
    let [root, numbers @ ..] = arguments else { return Err(misuse()) };
    let numbers: Option<Vec<u64>> = numbers.iter().map(|number| number.to_str()?.parse().ok()).collect();
    let Some(&[id, mark, open_files]) = numbers.as_deref() else { return Err(misuse()) };
    let (id, home) = (ShepherdId(id as i64), Home::at(Path::new(root))?);

    crate::process::close_inherited()?;
    rustix::process::setsid()?;
    let signals = take_over_signals()?;
    rustix::thread::set_name(c"qyard-shepherd")?;
    rustix::process::set_child_subreaper(Some(getpid()))?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(open_files), ..getrlimit(Resource::Nofile) })?;
    if let Err(error) = Mark(mark).apply() {
        eprintln!("qyard: if shepherd {} is killed, its job's processes cannot be found: {error}", id.0);
    }

    // Jobs inherit the standard streams, and must not get the socket or the lock with them.
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    let journal = io::stdout().as_fd().try_clone_to_owned()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;

    let mut shepherd = Shepherd {
        id,
        mark: Mark(mark),

        journal: journal::Writer::new(journal.into()),
        link: Link::new(listener.into())?,
        spool: Spool::new(home.clone(), id),
        home,
        signals,
        granted: VecDeque::new(),
        attempt: None,
        groups: None,
        nice: 0,
        leaving: false,
    };
    crate::process::shed_start_up();
    let result = shepherd.run();
    shepherd.link.send_if_due(0);
    result
}
