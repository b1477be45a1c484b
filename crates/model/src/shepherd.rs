//! What the daemon and a shepherd say to each other.
//!
//! A new daemon meets the shepherds of an old one, and sends them everything but `Order::Grant`.
//! So apart from `Grant`, a change to the encoding of these types needs a new `VERSION`, and the
//! old one must stay readable.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Hooks, Shell};
use crate::{
    Account, Allocation, Bytes, Cgroups, Environment, GroupId, JobId, Outcome, Run, Signalling, Spec, Time, UserId,
};

pub const VERSION: u32 = 1;

/// The most tasks that a shepherd holds whose results are not yet durable.
pub const WINDOW: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobId,
    pub position: u32,
    pub attempt: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Give back what has not started, and say so with `Report::Returned`.
    Recall,
    Steer(Steering),
    /// Nothing of yours is wanted any more: end it and exit.
    Retire,
    Grant(Box<Grant>),
    /// Never sent to a shepherd of qyard 0.3 or earlier, which cannot read it.
    Signal(AttemptId, Signalling),
}

/// How a running attempt should be. It names a state and not a step, so it is safe to repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steering {
    pub id: AttemptId,
    pub suspended: bool,
    pub cancelled: bool,
    pub time_limit: Option<Duration>,
}

/// Leave to run some tasks of one job, one after another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub first: AttemptId,
    pub count: u32,
    pub allocation: Allocation,
    pub time_limit: Option<Duration>,
    pub launch: Launch,
    pub terms: Terms,
}

/// What the site and the queue add to a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub host: String,
    pub queue: String,
    pub owner: UserId,
    pub group: GroupId,
    /// The owner's, on a shared daemon and for a login shell.
    pub account: Option<Account>,
    pub is_shared: bool,
    pub cgroups: Cgroups,
    /// Where scratch folders are made.
    pub scratch_root: Bytes,
    pub memory_limit: Option<u64>,
    /// On the output that the daemon keeps.
    pub output_limit: Option<u64>,
    /// The major and minor numbers of the GPUs that are not the job's.
    pub denied_devices: Vec<(u32, u32)>,
    /// The job's GPUs as CUDA will count them. `None` leaves its environment alone.
    pub visible_gpus: Option<Vec<u32>>,
    pub nice: Option<i8>,
    pub shell: Shell,
    pub hooks: Hooks,
}

impl Terms {
    pub fn needs_account(&self) -> bool {
        self.is_shared || self.shell == Shell::Login
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub spec: Spec,
    pub environment: Environment,
    pub script: Option<Bytes>,
    /// One for each granted task, if the job has lines.
    pub lines: Vec<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// Every attempt that was started has been reported, and no other will start.
    Returned,
    /// Not sent for an attempt that ends within a few milliseconds.
    Started {
        id: AttemptId,
        at: Time,
    },
    Ended {
        id: AttemptId,
        started_at: Time,
        ended_at: Time,
        outcome: Outcome,
        run: Run,
    },
}
