//! Starting a daemon from inside one of its own jobs.
//!
//! A daemon that the job started itself would be one of the job's processes, and would be killed
//! at the job's end with every job that it had started. So the job asks its shepherd.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::signal::Signal;
use qyard_model::Bytes;
use rustix::process::{Pid, getppid};

use super::program::{c_string, variable};
use crate::process::spawn::{Kinship, Plan, Program, spawn};
use crate::process::tree;
use crate::{Home, background};

pub(super) const REQUEST: Signal = Signal::SIGUSR1;

/// `None` if the process is no shepherd.
pub(crate) fn home_of(process: Pid) -> Option<Bytes> {
    let command_line = std::fs::read(format!("/proc/{process}/cmdline")).ok()?;
    let mut words = command_line.split(|byte| *byte == 0).skip(1);
    (words.next()? == super::ARGUMENT.as_bytes()).then(|| words.next().map(Bytes::from))?
}

/// The shepherd of `home` that is the process or one of its ancestors.
pub(crate) fn shepherd_above(process: Option<Pid>, home: &Home) -> Option<Pid> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let is_our_shepherd =
        |pid: &Pid| home_of(*pid).is_some_and(|root| identity(root.as_path()) == identity(home.root()));
    std::iter::successors(process, |pid| tree::stat(*pid)?.parent).find(is_our_shepherd)
}

/// Says whether this process is in a job of `home`, whose shepherd has now been asked.
pub(crate) fn ask_to_start_daemon(home: &Home) -> io::Result<bool> {
    let Some(shepherd) = shepherd_above(getppid(), home) else { return Ok(false) };
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(shepherd.as_raw_pid()), REQUEST)?;
    Ok(true)
}

/// The asker finds out whether it worked by trying to connect.
pub(super) fn start_daemon(home: &Home) {
    let Ok(path) = background::own_program() else { return };
    let inherited = std::env::vars_os().filter(|(name, _)| name != "QYARD_HOME");
    let environment = inherited.map(|(name, value)| variable(name.as_bytes(), value.as_bytes()));
    let environment = environment.chain([variable("QYARD_HOME", home.root().as_os_str().as_bytes())]).collect();
    let arguments = ["qyard"].into_iter().chain(background::ARGUMENTS).map(c_string).collect();
    let program = Program::plain(c_string(path.as_os_str().as_bytes()), arguments, environment, 0o077);
    let _ = spawn(Plan::plain(program, Vec::new()), Kinship::Sibling);
}
