//! What a job's home and its custodian say to each other, and what each of them keeps.
//!
//! The home gives tasks of one job to a host in a *consignment*, whose number never repeats. The
//! host runs them one after another as a *guest*. No task is in one consignment twice, and none is
//! put into another until the host has said that it never started. Every message states a fact
//! that stays true, so any may be lost, repeated or late; a new connection asks about all that is open.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::{Allocation, Bytes, Capacity, Demand, HostId, JobId, Outcome, Run, ShepherdId, Signalling, Tasks, Time};

/// The most tasks that one consignment holds at a time.
pub const WINDOW: u32 = 2048;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub lane: ShepherdId,
    pub job: JobId,
    pub position: u32,
    pub attempt: u32,
    /// The host's.
    pub queue: String,
    pub manner: Manner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Manner {
    /// From a cluster queue: start it now, or give it back.
    Prompt,
    /// Let it wait in the queue.
    Queued,
    /// The same up to the queue's keep limit. Past that, ask for it when there is room.
    OnDemand,
}

/// Further tasks for a consignment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct More {
    pub lane: ShepherdId,
    pub job: JobId,
    /// The position after the last task that was sent before, which shows a gap or a repeat.
    pub follows: u32,
    pub tasks: Tasks,
    pub attempt: u32,
    /// Each ended by a newline, if the job has lines.
    pub lines: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    More(Box<More>),
    /// Tell how these tasks stand. With `recall`, start no more, and give the rest back.
    Inquire {
        lane: ShepherdId,
        tasks: Vec<Tasks>,
        recall: bool,
    },
    Steer {
        lane: ShepherdId,
        position: u32,
        suspended: bool,
        cancelled: bool,
        time_limit: Option<Duration>,
    },
    /// All that it has told of the consignment is durable at home.
    Done(ShepherdId),
    /// The same for every consignment up to `last`, but those that are `open`.
    DoneUpTo {
        last: ShepherdId,
        open: Vec<ShepherdId>,
    },
    /// The job no longer waits to be asked for.
    Withdraw(JobId),
    /// Unlike the others it is a deed, so it is sent once, and only to a host that `takes_signals`.
    Signal {
        lane: ShepherdId,
        position: u32,
        signalling: Signalling,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHome {
    /// The first on each connection.
    Hello {
        incarnation: i64,
        last_lane: ShepherdId,
    },
    Load(Box<Load>),
    /// The scheduler host of a machine group adds that of each of the group's hosts, by name.
    Busyness {
        own: Busyness,
        group: Vec<(String, Busyness)>,
    },
    Accepted {
        lane: ShepherdId,
        queue: String,
        stages_in: bool,
        copies_files: bool,
    },
    Started {
        lane: ShepherdId,
        position: u32,
        at: Time,
    },
    /// Its task has ended, and the result follows once its files have been delivered.
    StagingOut(ShepherdId),
    Ended {
        lane: ShepherdId,
        position: u32,
        result: TaskResult,
    },
    /// These will never start here.
    Returned {
        lane: ShepherdId,
        tasks: Vec<Tasks>,
        cause: Cause,
    },
    /// There is room now for a job that the host was too busy for.
    Demand(JobId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskResult {
    pub outcome: Outcome,
    pub started_at: Option<Time>,
    pub ended_at: Time,
    pub run: Option<Run>,
    /// What went wrong with its files.
    pub remark: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// The home asked for them, or they were sent ahead and would have had to wait.
    Recalled,
    /// The host has no record of the consignment, and will not take it now.
    NeverHad,
    /// It took them, and no longer knows whether they ran.
    Lost,
    Busy(String),
    Refused(String),
    /// The queue is a pipe that leads to these, each a queue and a host.
    Redirected(Vec<(String, String)>),
}

/// Soft state, sent when it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub capacity: Capacity,
    /// What runs there, less what the receiver's cluster queues have placed.
    pub others: Vec<Demand>,
    #[serde(default)]
    pub takes_signals: bool,
    /// Why it starts nothing just now.
    pub trouble: Option<String>,
    /// Why it wants to be drained.
    pub failing: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Busyness {
    pub cpus: u32,
    pub cpus_in_use: u32,
    /// Jobs that wait for nothing but room.
    pub waiting: u32,
}

impl Busyness {
    /// Work for each CPU, in thousandths.
    pub fn load(self) -> u64 {
        ((u64::from(self.cpus_in_use) + u64::from(self.waiting)) * 1000)
            .checked_div(self.cpus.into())
            .unwrap_or(u64::MAX)
    }
}

/// The home's record. Which tasks it holds is in their spans.
#[derive(Clone, Debug, PartialEq)]
pub struct Consignment {
    pub lane: ShepherdId,
    pub host: HostId,
    /// What it books, if it is from a cluster queue.
    pub allocation: Option<Allocation>,
    pub stage: Stage,
    /// One of the two stores was replaced since, so "never started" proves nothing.
    pub is_doubted: bool,
    /// Its tasks were cancelled while the host was silent.
    pub is_unwanted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Offered,
    StagingIn,
    Accepted,
    StagingOut,
}

/// The host's record. The tasks are those of a job of its own, with a number that no user sees.
#[derive(Clone, Debug, PartialEq)]
pub struct Guest {
    pub job: JobId,
    pub home: HostId,
    pub lane: ShepherdId,
    /// The job's number at home.
    pub origin: JobId,
    /// The position after the last task that it was sent.
    pub next: u32,
    pub is_prompt: bool,
    /// It has one task, whose result is told only when its files are back.
    pub copies_files: bool,
    /// It starts no further task, ever.
    pub is_closed: bool,
    /// The home has all its results.
    pub is_settled: bool,
    /// What went wrong with its files. Those that were not delivered are then kept.
    pub remark: Option<String>,
    pub is_undelivered: bool,
    /// Since when nothing is left to do for it.
    pub over_at: Option<Time>,
}

/// What a home remembers of a host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostRecord {
    pub incarnation: Option<i64>,
    pub capacity: Option<Capacity>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CustodyChange {
    Consignment(Box<Consignment>),
    ConsignmentGone(ShepherdId),
    /// The highest number that this home has given a consignment.
    LastLane(ShepherdId),
    Host(HostId, Box<HostRecord>),
    Guest(Box<Guest>),
    /// No consignment of that home's with this number or a lower one is taken any more.
    Fence(HostId, ShepherdId),
    /// Of a guest's tasks from this position on.
    Lines(JobId, u32, Bytes),
    /// The task of a guest has output or files to be taken home.
    Parcel {
        job: JobId,
        position: u32,
        since: Time,
    },
    ParcelGone {
        job: JobId,
        position: u32,
    },
}

#[derive(Debug, Default)]
pub struct CustodySnapshot {
    pub last_lane: i64,
    pub last_guest: i64,
    pub consignments: Vec<Consignment>,
    pub hosts: Vec<(HostId, HostRecord)>,
    /// Those that are not over.
    pub guests: Vec<Guest>,
    pub fences: Vec<(HostId, ShepherdId)>,
    pub parcels: Vec<(JobId, u32)>,
}
