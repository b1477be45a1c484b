//! Having the kernel enforce a job's limits, in a cgroup beneath the daemon's own.
//!
//! Only an attempt with a limit on memory or processes gets one, so other jobs pay nothing.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use qyard_model::{Bytes, Cgroups, Reason};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::Access;

use crate::{Doing, Mark};

/// In v2 a group with controllers for its children can have no processes, so they move here.
const DAEMON_LEAF: &str = "qyard-daemon";

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn has_word(list: &str, word: &str) -> bool {
    list.split([',', ' ', '\n']).any(|listed| listed == word)
}

/// This process's group in the v1 hierarchy of a controller, or with `None` in v2.
fn own_group(controller: Option<&str>) -> Option<PathBuf> {
    let groups = read("/proc/self/cgroup");
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controller.map_or(controllers.is_empty(), |wanted| has_word(controllers, wanted)).then_some(path)
    })?;
    read("/proc/self/mountinfo").lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let (mount, source): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), source.split(' ').collect());
        let is_it = match (controller, &source[..]) {
            (None, ["cgroup2", ..]) => true,
            (Some(wanted), ["cgroup", _, options]) => has_word(options, wanted),
            _ => false,
        };
        is_it.then_some(Path::new(mount.get(4)?).join(Path::new(group).strip_prefix(mount.get(3)?).ok()?))
    })
}

fn is_writable(path: &Path) -> bool {
    rustix::fs::access(path, Access::WRITE_OK).is_ok()
}

/// The lowest limit on memory of this process's groups and those above them.
pub(crate) fn memory_ceiling() -> Option<u64> {
    let files = [(Some("memory"), "memory.limit_in_bytes"), (None, "memory.max")];
    let lowest = |(controller, file)| {
        own_group(controller)?.ancestors().filter_map(|group| read(group.join::<&str>(file)).trim().parse().ok()).min()
    };
    files.into_iter().filter_map(lowest).min()
}

/// Finds where the daemon may make groups. In a v2 group that it has to itself, it makes room.
pub fn discover() -> Cgroups {
    let v1 = |controller| own_group(Some(controller)).filter(|group| is_writable(group)).map(Bytes::from);
    if own_group(Some("memory")).is_some() {
        return Cgroups { is_v2: false, memory: v1("memory"), pids: v1("pids") };
    }
    let Some(mut group) = own_group(None) else { return Cgroups::default() };
    if group.ends_with(DAEMON_LEAF) {
        group.pop();
    }
    if !is_writable(&group) || !is_writable(&group.join("cgroup.procs")) {
        return Cgroups::default();
    }
    let offered = read(group.join("cgroup.controllers"));
    let wanted: Vec<_> =
        ["memory", "pids"].into_iter().filter(|name| has_word(&offered, name)).map(|name| format!("+{name}")).collect();
    if !wanted.is_empty() && read(group.join("cgroup.procs")).trim() == std::process::id().to_string() {
        let leaf = group.join(DAEMON_LEAF);
        let moved = fs::create_dir_all(&leaf).and_then(|()| fs::write(leaf.join("cgroup.procs"), "0"));
        let _ = moved.and_then(|()| fs::write(group.join("cgroup.subtree_control"), wanted.join(" ")));
    }
    let enabled = read(group.join("cgroup.subtree_control"));
    let v2 = |controller| has_word(&enabled, controller).then(|| group.clone().into());
    Cgroups { is_v2: true, memory: v2("memory"), pids: v2("pids") }
}

fn group_of(parent: &Bytes, mark: Mark) -> PathBuf {
    parent.as_path().join(format!("qyard-{:x}", mark.0))
}

/// Removes a shepherd's groups, which have no processes by now.
pub fn remove(cgroups: &Cgroups, mark: Mark) {
    cgroups.memory.iter().chain(&cgroups.pids).for_each(|parent| remove_tree(&group_of(parent, mark)));
}

/// A job may have made groups of its own, to a depth that a path can still name.
fn remove_tree(group: &Path) {
    if fs::remove_dir(group).is_err() {
        let entries = fs::read_dir(group).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .for_each(|entry| remove_tree(&entry.path()));
        let _ = fs::remove_dir(group);
    }
}

fn oom_alarm(group: &Path) -> io::Result<OwnedFd> {
    let (alarm, control) =
        (eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?, File::open(group.join("memory.oom_control"))?);
    fs::write(group.join("cgroup.event_control"), format!("{} {}", alarm.as_raw_fd(), control.as_raw_fd()))?;
    Ok(alarm)
}

/// The groups of one attempt. They are removed when this is dropped.
pub(crate) struct Confinement {
    /// Only the controllers that are in use.
    cgroups: Cgroups,
    mark: Mark,
    entrances: Vec<File>,
    /// v1 kills one process of a group that is out of memory. This tells of it in time to kill the rest.
    alarm: Option<OwnedFd>,
}

impl Confinement {
    pub(crate) fn new(cgroups: &Cgroups, mark: Mark, memory: Option<u64>, processes: Option<u64>) -> io::Result<Self> {
        let cgroups = Cgroups {
            is_v2: cgroups.is_v2,
            memory: memory.and(cgroups.memory.as_ref()).cloned(),
            pids: processes.and(cgroups.pids.as_ref()).cloned(),
        };
        let mut new = Self { cgroups, mark, entrances: Vec::new(), alarm: None };
        let mut groups: Vec<_> = new.memory_group().into_iter().chain(new.pids_group()).collect();
        groups.dedup();
        for group in groups {
            fs::create_dir(&group).doing("create", &group)?;
            new.entrances.push(File::options().write(true).open(group.join("cgroup.procs"))?);
        }
        let set = |group: &Path, file: &str, value: u64| {
            fs::write(group.join(file), value.to_string()).doing("set", &group.join(file))
        };
        // What follows each limit depends on the kernel's options: no swapping past it, and no survivors.
        match new.memory_group().zip(memory) {
            Some((group, bytes)) if new.cgroups.is_v2 => {
                set(&group, "memory.max", bytes)?;
                let _ = (set(&group, "memory.swap.max", 0), set(&group, "memory.oom.group", 1));
            }
            Some((group, bytes)) => {
                set(&group, "memory.limit_in_bytes", bytes)?;
                let _ = (set(&group, "memory.memsw.limit_in_bytes", bytes), set(&group, "memory.swappiness", 0));
                new.alarm = oom_alarm(&group).ok();
            }
            None => {}
        }
        // The kernel takes no more than it has pids.
        new.pids_group().zip(processes).map_or(Ok(()), |(group, count)| set(&group, "pids.max", count.min(1 << 22)))?;
        Ok(new)
    }

    pub(crate) fn none(mark: Mark) -> Self {
        Self { cgroups: Cgroups::default(), mark, entrances: Vec::new(), alarm: None }
    }

    pub(crate) fn memory_group(&self) -> Option<PathBuf> {
        self.cgroups.memory.as_ref().map(|parent| group_of(parent, self.mark))
    }

    pub(crate) fn pids_group(&self) -> Option<PathBuf> {
        self.cgroups.pids.as_ref().map(|parent| group_of(parent, self.mark))
    }

    pub(crate) fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.alarm.as_ref().map(AsFd::as_fd)
    }

    /// Silences the alarm, and says whether it rang for this group's own limit and not one above it.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        let has_rung = self.alarm.as_ref().is_some_and(|alarm| rustix::io::read(alarm, &mut [0; 8]).is_ok());
        has_rung && self.peak_at_limit().is_some()
    }

    /// The group's peak memory, if it has come up to its limit. Kills and alarms also come of a
    /// want of memory further up, which is not the job's doing.
    pub(crate) fn peak_at_limit(&self) -> Option<i64> {
        let files = if self.cgroups.is_v2 {
            ["memory.peak", "memory.max"]
        } else {
            ["memory.max_usage_in_bytes", "memory.limit_in_bytes"]
        };
        let group = self.memory_group()?;
        let [peak, limit] = files.map(|file| read(group.join(file)).trim().parse::<i64>().ok());
        // v2 has a peak only since Linux 5.19.
        peak.or(limit).filter(|peak| Some(*peak) >= limit.map(|limit| limit / 10 * 9))
    }

    /// A process joins by writing 0 to each.
    pub(crate) fn entrances(&self) -> Vec<RawFd> {
        self.entrances.iter().map(File::as_raw_fd).collect()
    }

    /// The limit that the kernel has had to enforce.
    pub(crate) fn breach(&self) -> Option<Reason> {
        let has_counted = |file: PathBuf, key| {
            read(file).lines().any(|line| line.strip_prefix(key).is_some_and(|count: &str| count != "0"))
        };
        let events = if self.cgroups.is_v2 { "memory.events" } else { "memory.oom_control" };
        if self.memory_group().is_some_and(|group| has_counted(group.join(events), "oom_kill "))
            && self.peak_at_limit().is_some()
        {
            return Some(Reason::MemoryLimit);
        }
        self.pids_group().filter(|group| has_counted(group.join("pids.events"), "max ")).map(|_| Reason::ProcessLimit)
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        remove(&self.cgroups, self.mark);
    }
}
