//! Steps: tasks that a job starts side by side, within what it has booked.
//!
//! A step's launcher is one of the job's own processes, so the job's limits and its end cover the
//! tasks. Launchers share out the job's CPUs and GPUs by locks on one file, and need no daemon.

use std::ffi::CStr;
use std::fs::{DirBuilder, File};
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal as Named};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use qyard_model::{Exit, Reason};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

use crate::process::{Reaped, reap, tree};
use crate::{Doing, machine};

/// The process name by which a shepherd tells launchers from the rest of a job.
pub(crate) const LAUNCHER: &CStr = c"qyard-step";
/// Only the step whose turn it is looks, and a lock that is let go tells nobody.
const LOOK_EVERY: Duration = Duration::from_millis(5);
const TICK: Duration = Duration::from_millis(200);
/// From TERM to KILL.
const GRACE: Duration = Duration::from_secs(5);

/// Where in the file the locks are: the turn, and then a byte for each CPU and each GPU.
const TURN: i64 = 0;
const CPUS: i64 = 1;
const GPUS: i64 = 1 << 33;

/// A step's part of its job, until this is dropped.
pub struct Share(File);

impl Share {
    /// `folder` is the attempt's `QYARD_STEPS`.
    pub fn new(folder: &Path) -> io::Result<Self> {
        rustix::thread::set_name(LAUNCHER)?;
        let _ = DirBuilder::new().mode(0o700).create(folder);
        let found = folder.symlink_metadata().doing("make", folder)?;
        if !found.is_dir() || found.uid() != machine::user().0 {
            return Err(io::Error::other(format!("{} is not this job's own folder", folder.display())));
        }
        let path = folder.join("steps");
        File::options().create(true).append(true).open(&path).map(Self).doing("open", &path)
    }

    fn lock(&self, command: libc::c_int, kind: libc::c_int, byte: i64) -> io::Result<()> {
        // SAFETY: `flock` is plain integers, for which zero is a value.
        let mut range: libc::flock = unsafe { std::mem::zeroed() };
        (range.l_type, range.l_start, range.l_len) = (kind as _, byte as _, 1);
        // SAFETY: the descriptor is open, and the pointer is to a local of the type that these commands take.
        let result = unsafe { libc::fcntl(self.0.as_raw_fd(), command, &raw const range) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Waits for that many of the job's CPUs and GPUs, each as `(wanted, of)`. Gives which of the GPUs.
    pub fn take(&self, cpus: (u32, u32), gpus: (u32, u32)) -> io::Result<Vec<u32>> {
        if cpus.0 + gpus.0 == 0 {
            return Ok(Vec::new());
        }
        // One at a time, or two steps could each keep half of what both need.
        self.lock(libc::F_OFD_SETLKW, libc::F_WRLCK, TURN)?;
        let gpus = self.gather(CPUS, cpus).and_then(|_| self.gather(GPUS, gpus))?;
        self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, TURN).map(|()| gpus)
    }

    fn gather(&self, first: i64, (wanted, of): (u32, u32)) -> io::Result<Vec<u32>> {
        loop {
            // What it holds already it simply gets again.
            let attempts =
                (0..of).filter_map(|slot| match self.lock(libc::F_OFD_SETLK, libc::F_WRLCK, first + i64::from(slot)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                    result => Some(result.map(|()| slot)),
                });
            let held = attempts.take(wanted as usize).collect::<io::Result<Vec<_>>>()?;
            if held.len() == wanted as usize {
                // An earlier round may have got later slots, which it now does without.
                let mut spare = held.last().map_or(of, |last| last + 1)..of;
                return spare
                    .try_for_each(|slot| self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, first + i64::from(slot)))
                    .map(|()| held);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    /// The file grows by a byte for each step.
    pub fn next_number(&mut self) -> io::Result<u32> {
        self.0.write_all(b".")?;
        Ok(self.0.stream_position()? as u32 - 1)
    }
}

pub struct Launcher {
    signals: SignalFd,
    tasks: Vec<(Pid, Option<Exit>)>,
}

#[derive(Default)]
pub struct Finish {
    /// In the order in which the tasks were started.
    pub exits: Vec<Exit>,
    pub reason: Option<Reason>,
    pub cpu_micros: i64,
    pub peak_memory_bytes: i64,
}

/// If a task could not be started, the others must not go on alone.
impl Drop for Launcher {
    fn drop(&mut self) {
        self.tasks.iter().filter(|(_, exit)| exit.is_none()).for_each(|(pid, _)| _ = kill_process(*pid, Signal::KILL));
    }
}

impl Launcher {
    /// Call it before starting any thread, which would otherwise take the signals.
    pub fn new() -> io::Result<Self> {
        use Named::*;
        let wanted = SigSet::from_iter([SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM]);
        wanted.thread_block()?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let signals = SignalFd::with_flags(&wanted, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { signals, tasks: Vec::new() })
    }

    /// The child is for its pipes, and must not be waited for.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        // SAFETY: setting the signal mask is async-signal-safe, and nothing is allocated.
        let child = unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) }.spawn()?;
        self.tasks.push((Pid::from_child(&child), None));
        Ok(child)
    }

    /// Returns when the tasks have ended, and what they left behind has been killed.
    pub fn wait(mut self, time_limit: Option<Duration>, ends_on_failure: bool) -> io::Result<Finish> {
        let mut finish = Finish::default();
        let mut due = time_limit.and_then(|limit| Some((Instant::now().checked_add(limit)?, Signal::TERM)));
        while self.collect(&mut finish) {
            let has_failed = self.tasks.iter().any(|(_, exit)| exit.is_some_and(|exit| exit != Exit::Code(0)));
            if self.tasks.iter().all(|(_, exit)| exit.is_some()) {
                due = Some((Instant::now(), Signal::KILL));
            } else if has_failed && ends_on_failure && due.is_none_or(|(_, signal)| signal == Signal::TERM) {
                due = Some((Instant::now(), Signal::TERM));
            }
            if let Some((_, signal)) = due.filter(|(at, _)| *at <= Instant::now()) {
                if signal == Signal::TERM && !(has_failed && ends_on_failure) {
                    finish.reason = Some(Reason::TimeLimit);
                }
                tree::descendants().iter().for_each(|stat| stat.process.signal(signal));
                due = Some((Instant::now() + if signal == Signal::TERM { GRACE } else { LOOK_EVERY }, Signal::KILL));
            }
            let (began, pause) =
                (Instant::now(), due.map(|(at, _)| at.saturating_duration_since(Instant::now()).min(TICK)));
            let timeout = pause.and_then(|pause| Timespec::try_from(pause).ok());
            let _ = poll(&mut [PollFd::from_borrowed_fd(self.signals.as_fd(), PollFlags::IN)], timeout.as_ref());
            // So long a wait means that the job was suspended, and that time does not count.
            due.iter_mut().for_each(|(at, _)| *at += began.elapsed().saturating_sub(TICK * 2));
            self.pass_signals_on()?;
        }
        Ok(Finish { exits: self.tasks.iter().filter_map(|(_, exit)| *exit).collect(), ..finish })
    }

    /// Says whether any process is left.
    fn collect(&mut self, finish: &mut Finish) -> bool {
        loop {
            match reap() {
                Reaped::Child { pid, exit, cpu_micros, peak_memory_bytes } => {
                    finish.cpu_micros += cpu_micros;
                    finish.peak_memory_bytes = finish.peak_memory_bytes.max(peak_memory_bytes);
                    self.tasks.iter_mut().filter(|task| **task == (pid, None)).for_each(|task| task.1 = Some(exit));
                }
                Reaped::NoneEnded => return true,
                Reaped::NoChildren => return false,
            }
        }
    }

    /// Those of a terminal or the shepherd have reached the tasks already.
    fn pass_signals_on(&mut self) -> io::Result<()> {
        while let Some(received) = self.signals.read_signal()? {
            let sender =
                Pid::from_raw(received.ssi_pid as i32).filter(|sender| crate::shepherd::home_of(*sender).is_none());
            let signal = Signal::from_named_raw(received.ssi_signo as i32).filter(|signal| *signal != Signal::CHILD);
            if let Some(signal) = sender.and(signal) {
                self.tasks
                    .iter()
                    .filter(|(_, exit)| exit.is_none())
                    .for_each(|(pid, _)| _ = kill_process(*pid, signal));
            }
        }
        Ok(())
    }
}
