//! The groups that a shepherd's tasks run in.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::{Path, PathBuf};

use qyard_model::{Bytes, Cgroups, Reason};

use super::gauge::Gauge;
use super::memory::Memory;
use super::{create, fence, group_of, groups_of, remove_tree, set};
use crate::{Doing, Mark};

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Bounds {
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) processes: Option<u64>,
    /// Character devices, by major and minor number. All others stay allowed.
    pub(crate) denied_devices: Vec<(u32, u32)>,
}

/// The groups of one attempt, or of several alike in turn. They are named after the shepherd and
/// removed when this is dropped, so drop it before making the next.
#[derive(Default)]
pub(crate) struct Confinement {
    bounds: Bounds,
    groups: Vec<PathBuf>,
    entrances: Vec<File>,
    memory: Option<Memory>,
    /// Counts the forks that were refused.
    pids_events: Option<Gauge>,
    fenced_group: Option<PathBuf>,
    /// A controller was off that may be on again for the next task.
    is_partial: bool,
}

impl Confinement {
    /// A bound for which `cgroups` has no folder is left out.
    pub(crate) fn new(cgroups: &Cgroups, mark: Mark, bounds: Bounds) -> io::Result<Self> {
        let is_v2 = cgroups.is_v2;
        let used = Cgroups {
            is_v2,
            memory: bounds.memory_bytes.and(cgroups.memory.as_ref()).cloned(),
            pids: bounds.processes.and(cgroups.pids.as_ref()).cloned(),
            devices: bounds.denied_devices.first().and(cgroups.devices.as_ref()).cloned(),
        };
        let mut new = Self::default();
        (new.bounds, new.groups) = (bounds, groups_of(&used, mark));
        for group in &new.groups {
            create(group)?;
            // Moving one thread spares the lock on all processes that `cgroup.procs` takes.
            let entrance = group.join(if is_v2 { "cgroup.procs" } else { "tasks" });
            new.entrances.push(File::options().write(true).open(&entrance).doing("open", &entrance)?);
        }
        let group_in = |parent: &Option<Bytes>| parent.as_ref().map(|parent| group_of(parent, mark));
        if let Some((group, bytes)) = group_in(&used.memory).zip(new.bounds.memory_bytes) {
            new.memory = new.unless_turned_off(Memory::limit(&group, is_v2, bytes))?;
        }
        if let Some((group, count)) = group_in(&used.pids).zip(new.bounds.processes) {
            new.pids_events = new.unless_turned_off(limit_processes(&group, count))?;
        }
        new.fenced_group = group_in(&used.devices);
        new.fenced_group.iter().try_for_each(|group| fence::raise(group, is_v2, &new.bounds.denied_devices))?;
        Ok(new)
    }

    /// Between two daemons a v2 group may have no controllers. That must not cost a task its fence.
    fn unless_turned_off<T>(&mut self, limited: io::Result<T>) -> io::Result<Option<T>> {
        match limited {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.is_partial = true;
                Ok(None)
            }
            limited => limited.map(Some),
        }
    }

    /// Whether the next task can run here, now that the last has no processes left.
    pub(crate) fn can_serve_again(&self, bounds: &Bounds) -> bool {
        self.bounds == *bounds
            && !self.is_partial
            && self.memory.as_ref().is_none_or(Memory::is_as_good_as_new)
            && self.pids_events.as_ref().is_none_or(|events| events.after("max ") == Some(0))
            // systemd removes the empty groups of a unit that stops.
            && self.fenced_group.as_ref().is_none_or(|group| group.exists())
    }

    /// Where it does not, memory has to be sampled. That can change while a task runs.
    pub(crate) fn enforces_memory(&self) -> bool {
        self.memory.as_ref().is_some_and(Memory::is_in_force)
    }

    pub(crate) fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.memory.as_ref()?.alarm()
    }

    /// Silences the alarm, and says whether it rang for this group's own limit and not one above it.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        let has_rung = self.alarm().is_some_and(|alarm| rustix::io::read(alarm, &mut [0; 8]).is_ok());
        has_rung && self.peak_at_limit().is_some()
    }

    /// The group's peak memory, if it has come up to its limit. Kills and alarms also come of a
    /// want of memory further up, which is not the job's doing.
    pub(crate) fn peak_at_limit(&self) -> Option<i64> {
        self.memory.as_ref().and_then(|memory| memory.peak_at_limit().filter(|_| memory.is_in_force()))
    }

    /// A process with one thread joins by writing 0 to each.
    pub(crate) fn entrances(&self) -> Vec<RawFd> {
        self.entrances.iter().map(File::as_raw_fd).collect()
    }

    /// The limit that the kernel has had to enforce.
    pub(crate) fn breach(&self) -> Option<Reason> {
        if self.memory.as_ref().is_some_and(Memory::has_killed) && self.peak_at_limit().is_some() {
            return Some(Reason::MemoryLimit);
        }
        (self.pids_events.as_ref()?.after("max ")? > 0).then_some(Reason::ProcessLimit)
    }
}

fn limit_processes(group: &Path, count: u64) -> io::Result<Gauge> {
    // The kernel takes no more than it has pids.
    set(group, "pids.max", count.min(1 << 22))?;
    Gauge::open(group, "pids.events")
}

impl Drop for Confinement {
    fn drop(&mut self) {
        self.groups.iter().for_each(|group| remove_tree(group));
    }
}
