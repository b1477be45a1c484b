//! Finding a job's processes after its shepherd was killed.
//!
//! They have been handed to `init` by then, and may have left their session and cleared their
//! environment. What they all still have is the shepherd's resource limits. So each shepherd sets
//! `RLIMIT_LOCKS`, which Linux has not enforced since 2.4.25, to a large random number.

use std::io;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::tree;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(pub(crate) u64);

/// With their lines in `/proc/PID/limits`. Where a site caps the first, the second will do: as a
/// limit on real-time CPU, a mark is thousands of years.
const CARRIERS: [(Resource, &str); 2] =
    [(Resource::Locks, "Max file locks"), (Resource::Rttime, "Max realtime timeout")];

const MARK_BIT: u64 = 1 << 60;

impl Mark {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(MARK_BIT | (crate::machine::random()? % MARK_BIT)))
    }

    /// Marks this process and all that it will start.
    pub(crate) fn apply(self) -> io::Result<()> {
        let set = |(resource, _)| setrlimit(resource, Rlimit { current: Some(self.0), ..getrlimit(resource) });
        Ok(set(CARRIERS[0]).or_else(|_| set(CARRIERS[1]))?)
    }

    /// For a daemon that a job's shepherd started, which is no part of that job.
    pub(crate) fn clear() {
        for (resource, _) in CARRIERS {
            let limit = getrlimit(resource);
            if limit.current.is_some_and(|value| value & MARK_BIT != 0) {
                let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
            }
        }
    }

    fn is_on(self, pid: Pid) -> bool {
        let Some(limits) = tree::read_proc(pid, "limits") else { return false };
        let soft =
            |label| limits.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok();
        CARRIERS.iter().any(|(_, label)| soft(*label) == Some(self.0))
    }

    /// Kills the marked processes and their descendants, and says whether there were any. They
    /// are proven gone when it finds none.
    pub fn kill_bearers(self) -> io::Result<bool> {
        let (marked, others) = tree::all_processes()?.into_iter().partition(|stat| self.is_on(stat.process.pid));
        let mut bearers = tree::with_descendants(marked, tree::children_among(others));
        bearers.retain(|stat| !stat.is_dead);
        bearers.iter().for_each(|stat| stat.process.signal(Signal::KILL));
        Ok(!bearers.is_empty())
    }
}
