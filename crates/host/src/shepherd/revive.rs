//! Starting a daemon from inside one of its own jobs.
//!
//! A daemon that the job started itself would be one of the job's processes, and would be killed
//! at the job's end with every job that it had started. So the job asks its shepherd.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use nix::sys::signal::Signal;
use rustix::process::{Pid, getppid};

use super::plan::{c_string, variable};
use crate::process::spawn::{Kinship, Plan, Program, Sink, Source, spawn};
use crate::process::tree;
use crate::{Home, background};

pub(super) const REQUEST: Signal = Signal::SIGUSR1;

/// The shepherd of `home` that is the process or one of its ancestors.
pub(crate) fn shepherd_above(process: Option<Pid>, home: &Home) -> Option<Pid> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let is_our_shepherd = |pid: &Pid| {
        let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let words: Vec<&[u8]> = command_line.split(|byte| *byte == 0).skip(1).take(2).collect();
        let [argument, root] = words[..] else { return false };
        argument == super::ARGUMENT.as_bytes()
            && identity(Path::new(std::ffi::OsStr::from_bytes(root))) == identity(home.root())
    };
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
    let program = Program {
        candidates: vec![c_string(path.as_os_str().as_bytes())],
        arguments: ["qyard"].into_iter().chain(background::ARGUMENTS).map(c_string).collect(),
        environment: inherited.map(|(name, value)| variable(name.as_bytes(), value.as_bytes())).collect(),
        folder: c"/".into(),
        umask: 0o077,
        source: Source::Inherited,
        limits: Vec::new(),
        cores: None,
    };
    let more_environment = vec![variable("QYARD_HOME", home.root().as_os_str().as_bytes())];
    let plan = Plan {
        not_for_child: Vec::new(),
        cgroups: Vec::new(),
        scratch: None,
        program: Rc::new(program),
        more_environment,
        stdout: Sink::Inherited,
        stderr: Sink::Inherited,
    };
    let _ = spawn(plan, Kinship::Sibling);
}
