//! The processes below a given one.

use std::collections::HashMap;
use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, getpid, kill_process, pidfd_open, pidfd_send_signal};

/// A pid with the start time that tells its holder from a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Process {
    pub(crate) pid: Pid,
    started: u64,
}

pub(crate) struct Stat {
    pub(crate) process: Process,
    pub(crate) parent: Option<Pid>,
    pub(crate) is_dead: bool,
    /// Of a step.
    pub(crate) is_launcher: bool,
    /// Running or sleeping, as a stopped process never is.
    pub(crate) is_going: bool,
    /// With that of the children that it has waited for.
    pub(crate) cpu_micros: i64,
    pub(crate) threads: u64,
    resident_pages: i64,
}

pub(crate) fn numbered_entries(folder: impl AsRef<Path>) -> io::Result<impl Iterator<Item = i32>> {
    Ok(fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

pub(crate) fn read_proc(pid: Pid, file: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

pub(crate) fn stat(pid: Pid) -> Option<Stat> {
    let text = read_proc(pid, "stat")?;
    // The name, in brackets, may hold anything. proc(5) numbers the fields after it from 3.
    let (start, fields) = text.rsplit_once(") ")?;
    let fields: Vec<&str> = fields.split(' ').collect();
    let field = |number: usize| fields.get(number - 3).copied();
    Some(Stat {
        process: Process { pid, started: field(22)?.parse().ok()? },
        parent: Pid::from_raw(field(4)?.parse().ok()?),
        // A process whose main thread has exited shows as a zombie while its other threads run.
        is_dead: matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1"),
        is_launcher: start.split_once('(')?.1.as_bytes() == crate::steps::LAUNCHER.to_bytes(),
        is_going: matches!(field(3)?, "R" | "S"),
        cpu_micros: (14..=17).map(|number| field(number)?.parse::<i64>().ok()).sum::<Option<i64>>()? * 1_000_000
            / rustix::param::clock_ticks_per_second() as i64,
        threads: field(20)?.parse().ok()?,
        resident_pages: field(24)?.parse().ok()?,
    })
}

pub(crate) fn all_processes() -> io::Result<Vec<Stat>> {
    Ok(numbered_entries("/proc")?.filter_map(Pid::from_raw).filter_map(stat).collect())
}

/// `roots` and all below them, parents first.
pub(crate) fn with_descendants(mut roots: Vec<Stat>, mut children: impl FnMut(Pid) -> Vec<Stat>) -> Vec<Stat> {
    let mut visited = 0;
    while let Some(parent) = roots.get(visited).map(|stat| stat.process.pid) {
        roots.extend(children(parent));
        visited += 1;
    }
    roots
}

/// Gives each process's children once.
pub(crate) fn children_among(processes: Vec<Stat>) -> impl FnMut(Pid) -> Vec<Stat> {
    let mut by_parent: HashMap<Option<Pid>, Vec<Stat>> = HashMap::new();
    processes.into_iter().for_each(|stat| by_parent.entry(stat.parent).or_default().push(stat));
    move |parent| by_parent.remove(&Some(parent)).unwrap_or_default()
}

fn listed_children(parent: Pid) -> Vec<Stat> {
    let threads = numbered_entries(format!("/proc/{parent}/task")).into_iter().flatten();
    let lists: String = threads.filter_map(|thread| read_proc(parent, &format!("task/{thread}/children"))).collect();
    let children = lists.split_whitespace().filter_map(|number| stat(Pid::from_raw(number.parse().ok()?)?));
    children.filter(|child| child.parent == Some(parent)).collect()
}

/// Everything below this process. One that forks or exits meanwhile may be missed.
pub(crate) fn descendants() -> Vec<Stat> {
    // Lists of children are an option of the kernel. Without them, every process has to be read.
    if Path::new("/proc/thread-self/children").exists() {
        with_descendants(listed_children(getpid()), listed_children)
    } else {
        let mut children = children_among(all_processes().unwrap_or_default());
        with_descendants(children(getpid()), children)
    }
}

impl Process {
    /// Never reaches a stranger who has since been given the pid.
    pub(crate) fn signal(self, signal: Signal) {
        let handle = pidfd_open(self.pid, PidfdFlags::empty());
        if stat(self.pid).is_some_and(|now| now.process == self) {
            let _ = match handle {
                Ok(handle) => pidfd_send_signal(handle, signal),
                Err(Errno::SRCH) => Ok(()),
                // Before Linux 5.3, the check above has to do.
                Err(_) => kill_process(self.pid, signal),
            };
        }
    }
}

/// As between `vfork` and `execve`, when the kernel shows the parent's memory as the child's too.
fn is_in_parents_memory(child: &Stat) -> bool {
    const KCMP_VM: libc::c_int = 1;
    child.parent.is_some_and(|parent| {
        // SAFETY: kcmp compares two processes and touches no memory of ours.
        match unsafe {
            libc::syscall(libc::SYS_kcmp, child.process.pid.as_raw_pid(), parent.as_raw_pid(), KCMP_VM, 0usize, 0usize)
        } {
            // Containers often forbid the call.
            ..0 => stat(parent).is_some_and(|parent| parent.resident_pages == child.resident_pages),
            order => order == 0,
        }
    })
}

/// The memory that the processes hold together, if that may be more than `known`. Pages of mapped
/// files do not count, as the kernel can take those back.
pub(crate) fn memory_above(processes: &[Stat], known: i64) -> Option<i64> {
    let resident_pages: i64 = processes.iter().map(|stat| stat.resident_pages).sum();
    // A share of each page counts shared ones once, but the kernel has to walk page tables for it.
    let (file, fields) = match processes {
        [_] => ("status", ["RssAnon", "RssShmem"]),
        _ => ("smaps_rollup", ["Pss_Anon", "Pss_Shmem"]),
    };
    let held = |stat: &Stat| {
        let text = read_proc(stat.process.pid, file)?;
        let kib = |field: &str| {
            text.lines()
                .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?
                .trim()
                .strip_suffix(" kB")?
                .parse::<i64>()
                .ok()
        };
        // Before Linux 5.3 the shares are not told apart by kind.
        Some(1024 * fields.map(kib).into_iter().sum::<Option<i64>>().or_else(|| kib("Pss"))?)
    };
    (resident_pages * rustix::param::page_size() as i64 > known)
        .then(|| processes.iter().filter(|stat| !is_in_parents_memory(stat)).filter_map(held).sum())
}
