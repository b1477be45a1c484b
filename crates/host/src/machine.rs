//! Facts about this machine and this process.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use qyard_model::{GroupId, Time, UserId};
use rustix::fs::{Access, Mode};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::Doing;

/// What this process may really use: its affinity and its cgroup's quota count.
pub fn cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

/// The processors that this process may run on.
pub fn cores() -> Vec<u32> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).map(|core| core as u32).collect()
}

/// What this process may really use: its cgroup's limit counts.
pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    #[allow(clippy::useless_conversion, reason = "it is narrower on 32-bit targets")]
    let installed = u64::from(system.totalram) * u64::from(system.mem_unit);
    crate::cgroup::memory_ceiling().map_or(installed, |ceiling| ceiling.min(installed))
}

/// Whether systemd's login manager runs here and has not been told to let this user's processes linger.
pub fn may_end_at_logout() -> bool {
    Path::new("/run/systemd/users").join(user().0.to_string()).exists() && !lingers()
}

pub fn lingers() -> bool {
    crate::accounts::name_of(user()).is_some_and(|name| Path::new("/var/lib/systemd/linger").join(name).exists())
}

/// How busy this machine is just now.
#[derive(Clone, Copy)]
pub struct Vitals {
    /// Over 5 minutes.
    pub load: f64,
    pub memory_used_bytes: u64,
    pub memory_free_bytes: u64,
    pub swap_bytes: u64,
    pub swap_used_bytes: u64,
}

pub fn vitals() -> Option<Vitals> {
    let (load, memory) =
        (std::fs::read_to_string("/proc/loadavg").ok()?, std::fs::read_to_string("/proc/meminfo").ok()?);
    let bytes = |name: &str| {
        let line = memory.lines().find_map(|line| line.strip_prefix(name))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    let (free, swap) = (bytes("MemAvailable:")?, bytes("SwapTotal:")?);
    Some(Vitals {
        load: load.split_whitespace().nth(1)?.parse().ok()?,
        memory_used_bytes: bytes("MemTotal:")?.saturating_sub(free),
        memory_free_bytes: free,
        swap_bytes: swap,
        swap_used_bytes: swap.saturating_sub(bytes("SwapFree:")?),
    })
}

/// Without the domain.
pub fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}

/// Differs after every restart of the machine.
pub fn boot_id() -> io::Result<String> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    Ok(std::fs::read_to_string(path).doing("read", path)?.trim().to_owned())
}

/// What a copy of the file would not have.
pub fn file_identity(path: &Path) -> io::Result<String> {
    let found = path.metadata()?;
    let born = found.created().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok()).unwrap_or_default();
    Ok(format!("{}-{}", std::os::unix::fs::MetadataExt::ino(&found), born.as_nanos()))
}

pub fn user() -> UserId {
    UserId(rustix::process::geteuid().as_raw())
}

pub fn group() -> GroupId {
    GroupId(rustix::process::getegid().as_raw())
}

/// Most people's shell lines and scripts assume bash, which runs plain `sh` ones too.
pub fn default_shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

/// The lowest nice value that this process can give its jobs.
pub fn lowest_nice() -> i32 {
    let by_limit = rustix::process::getrlimit(rustix::process::Resource::Nice).current.map_or(40, |most| most.min(40));
    let own = rustix::process::getpriority_process(None).unwrap_or(0);
    if user() == UserId::ROOT { -20 } else { own.min(20 - by_limit as i32) }
}

/// `None` where the file system does not say.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let found = rustix::fs::statvfs(path).ok().filter(|found| found.f_blocks > 0)?;
    let is_out_of_inodes = found.f_files > 0 && found.f_favail == 0;
    Some(if is_out_of_inodes { 0 } else { found.f_bavail.saturating_mul(found.f_frsize) })
}

/// Only for a process with one thread: reading the mask means changing it for a moment.
pub fn umask() -> u32 {
    let mask = rustix::process::umask(Mode::from_raw_mode(0o077));
    rustix::process::umask(mask);
    mask.as_raw_mode()
}

pub fn may_execute(path: &Path) -> bool {
    rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Hands memory that the allocator no longer uses back to the kernel.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim has no preconditions and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A descriptor that becomes readable at a time of day, also across clock steps and sleep.
pub struct Alarm(OwnedFd);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        Ok(Self(timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?))
    }

    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.0.try_clone()
    }

    /// Replaces the earlier setting, and silences it if it has gone off.
    pub fn set(&self, at: Option<Time>) -> io::Result<()> {
        let it_value = at.and_then(|at| Timespec::try_from(at.since(Time(0))).ok()).unwrap_or_default();
        timerfd_settime(
            &self.0,
            TimerfdTimerFlags::ABSTIME,
            &Itimerspec { it_interval: Timespec::default(), it_value },
        )?;
        Ok(())
    }
}
