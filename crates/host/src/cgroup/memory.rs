//! A group's limit on memory, and what the kernel tells of it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::event::{EventfdFlags, eventfd};

use super::gauge::Gauge;
use super::set;

/// What earlier tasks left charged, such as files in a tmpfs, may take this part of a task's limit.
const LEFTOVERS_ONE_IN: i64 = 16;

pub(super) struct Memory {
    /// As the kernel rounded it. `None` if it is so high that the kernel takes it for no limit.
    bytes: Option<i64>,
    limit: Gauge,
    usage: Gauge,
    /// v2 has a peak only since Linux 5.19.
    peak: Option<Gauge>,
    events: Gauge,
    /// v1 kills one process of a group that is out of memory. This tells of it in time to kill the rest.
    alarm: Option<OwnedFd>,
}

impl Memory {
    pub(super) fn limit(group: &Path, is_v2: bool, bytes: u64) -> io::Result<Self> {
        let [limit, usage, peak, events] = match is_v2 {
            true => ["memory.max", "memory.current", "memory.peak", "memory.events"],
            false => {
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control"]
            }
        };
        set(group, limit, bytes)?;
        // These depend on the kernel's options: no swapping past the limit, and no survivors.
        let _ = match is_v2 {
            true => (set(group, "memory.swap.max", 0), set(group, "memory.oom.group", 1)),
            false => (set(group, "memory.memsw.limit_in_bytes", bytes), set(group, "memory.swappiness", 0)),
        };
        let limit = Gauge::open(group, limit)?;
        Ok(Self {
            bytes: limit.value(),
            limit,
            usage: Gauge::open(group, usage)?,
            peak: Gauge::open(group, peak).ok(),
            events: Gauge::open(group, events)?,
            alarm: if is_v2 { None } else { oom_alarm(group).ok() },
        })
    }

    pub(super) fn is_in_force(&self) -> bool {
        self.bytes.is_some() && self.limit.value() == self.bytes
    }

    pub(super) fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.alarm.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn peak_at_limit(&self) -> Option<i64> {
        let limit = self.bytes?;
        self.peak.as_ref().map_or(Some(limit), Gauge::value).filter(|peak| *peak >= limit / 10 * 9)
    }

    pub(super) fn has_killed(&self) -> bool {
        self.events.after("oom_kill ").is_some_and(|count| count > 0)
    }

    /// Whether another task would have nearly all of the limit, and be blamed for nothing of the last.
    pub(super) fn is_as_good_as_new(&self) -> bool {
        self.is_in_force()
            && self.usage.value().zip(self.bytes).is_some_and(|(used, limit)| used <= limit / LEFTOVERS_ONE_IN)
            && !self.has_killed()
            && (self.peak.is_none() || self.peak_at_limit().is_none())
    }
}

fn oom_alarm(group: &Path) -> io::Result<OwnedFd> {
    let (alarm, control) =
        (eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?, File::open(group.join("memory.oom_control"))?);
    set(group, "cgroup.event_control", format_args!("{} {}", alarm.as_raw_fd(), control.as_raw_fd()))?;
    Ok(alarm)
}
