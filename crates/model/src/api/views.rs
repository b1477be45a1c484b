use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

use crate::{
    Bytes, Capacity, Cgroups, Condition, Gpu, HostName, Indices, JobId, Limits, MailEvent, Reason, Refusal, Role,
    State, Tally, Target, Time, Warning,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Submitted {
    pub id: Target,
}

/// One row of a list. It borrows its text, as lists can have a million rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRow<'a> {
    pub id: Target,
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub user: Cow<'a, str>,
    #[serde(borrow)]
    pub queue: Cow<'a, str>,
    pub host: Option<Cow<'a, str>>,
    pub state: State,
    pub reason: Option<Reason>,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub priority: i32,
    pub cpus: u32,
    pub submitted_at: Time,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    /// Only of an array.
    pub tasks: Option<Tally>,
    #[serde(borrow)]
    pub summary: Cow<'a, str>,
}

/// Everything about a job, or about some tasks of an array.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobDetail<'a> {
    #[serde(flatten, borrow)]
    pub row: JobRow<'a>,
    /// The reason as a sentence; for a job that could not start, the exact cause.
    pub message: Option<String>,
    pub command: Vec<Bytes>,
    pub command_line: String,
    pub folder: Bytes,
    pub array: Option<Indices>,
    pub at_once: Option<u32>,
    /// What it is held to, or else what it books.
    pub memory_bytes: Option<u64>,
    #[serde(default)]
    pub booked_memory_bytes: u64,
    pub gpus: f64,
    pub gpu_model: Option<String>,
    /// Those that its running tasks have.
    pub assigned_gpus: Vec<Gpu>,
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
    pub pin: bool,
    pub limits: Limits,
    pub warning: Option<Warning>,
    pub scratch: bool,
    #[serde(default)]
    pub mail: Vec<MailEvent>,
    /// On a shared daemon.
    pub group: Option<String>,
    pub mail_to: Option<String>,
    pub on_end: Option<Bytes>,
    #[serde(default)]
    pub stage_in: Vec<Bytes>,
    #[serde(default)]
    pub stage_out: Vec<Bytes>,
    /// It is another user's, so what it runs and where is left out.
    #[serde(default)]
    pub private: bool,
    pub line: Option<Bytes>,
    pub time_limit_seconds: Option<f64>,
    pub start_at: Option<Time>,
    pub retries: u32,
    pub attempt: Option<u32>,
    pub after: Vec<DependencyView>,
    /// The files that `-o` and `-e` name.
    pub output: Option<Bytes>,
    pub error: Option<Bytes>,
    /// Summed over the finished tasks; the peak is the highest.
    pub wall_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub peak_memory_bytes: Option<i64>,
    pub timeline: Vec<Event>,
    #[serde(default)]
    pub not_classes: BTreeSet<String>,
    #[serde(default)]
    pub tags: crate::Tags,
    #[serde(default)]
    pub input: Option<Bytes>,
    #[serde(default)]
    pub requeue_on: crate::RequeueOn,
    /// Of its latest attempt.
    #[serde(default)]
    pub steps: Vec<super::StepRow>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DependencyView {
    pub id: Target,
    pub condition: Condition,
    pub met: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: Time,
    pub event: EventKind,
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EventKind {
    Submitted,
    Held,
    Released,
    Modified,
    Started,
    Suspended,
    Resumed,
    CancelRequested,
    Requeued,
    Signalled,
    Retried,
    Moved,
    Routed,
    NotRouted,
    Ended,
    MailFailed,
    OnEndFailed,
    StageInFailed,
    NotDelivered,
}

/// One task, or neighbouring tasks that stand alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskRow {
    pub id: Target,
    pub count: u32,
    /// Of a single task of an `--each-line` job.
    pub line: Option<Bytes>,
    #[serde(default)]
    pub host: Option<String>,
    pub attempt: u32,
    pub state: State,
    pub reason: Option<Reason>,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub cpu_seconds: Option<f64>,
    pub peak_memory_bytes: Option<i64>,
    /// Sizes of the output that the daemon keeps, once the attempt has ended.
    pub stdout_bytes: Option<i64>,
    pub stderr_bytes: Option<i64>,
}

impl TaskRow {
    /// Where the page after this row starts.
    pub fn next_index(&self) -> Option<u32> {
        self.id.indices?.1.checked_add(1)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControlResult {
    pub changed: Vec<JobId>,
    /// Dependents that a retry brought back.
    pub revived: Vec<JobId>,
    pub refused: Vec<Refusal>,
    /// What follows the numbers in those ids.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostName>,
}

/// One line of the answer to a wait. Counts are of tasks; a plain job is one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub done: bool,
    pub total: u64,
    pub finished: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub held: u64,
    /// Once done, the first few jobs that did not succeed.
    pub unsuccessful: Vec<Target>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pruned {
    pub jobs: u64,
    pub refused: Vec<Refusal>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub host: String,
    pub home: Bytes,
    pub log: Bytes,
    pub started_at: Time,
    pub cpus: u32,
    pub cpus_in_use: u32,
    pub capacity: Capacity,
    pub free: Free,
    pub cgroups: Cgroups,
    /// Whether the GPUs are known to NVML, which tells what else is using them.
    pub has_nvml: bool,
    /// Whether a job cannot open the GPUs that are not its own.
    #[serde(default)]
    pub fences_gpus: bool,
    #[serde(default)]
    pub shared: bool,
    /// The caller's.
    #[serde(default)]
    pub role: Role,
    /// How mail is sent, if it can be.
    pub mail: Option<String>,
    pub unfinished_jobs: u64,
    pub keep_seconds: u64,
    /// Why the daemon takes or starts no jobs just now.
    pub trouble: Option<String>,
    #[serde(default)]
    pub cluster: Option<super::Membership>,
}

/// What is not booked, beside CPUs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Free {
    pub memory_bytes: u64,
    pub gpus: f64,
    pub resources: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Why {
    pub id: Target,
    pub state: State,
    /// `None` if it waits for nothing.
    pub blocker: Option<Blocker>,
    pub message: String,
    /// Among the jobs that wait only for resources, from 1.
    pub position: Option<u64>,
    /// When it starts if nothing more urgent comes and all before it use their whole time limits.
    pub expected_start: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blocker {
    Hold,
    Dependency,
    StartTime,
    TooLarge,
    Host,
    AtOnce,
    Cpus,
    Memory,
    Gpus,
    Resource,
    /// It would delay a job that is ahead of it.
    Reservation,
    Turn,
    /// Its queue is paused or gone.
    Queue,
    /// A queue's, a complex's or the host's limit on a sum over jobs.
    Limit,
    /// Its owner cannot be looked up, or has too much kept.
    User,
    Routing,
}
