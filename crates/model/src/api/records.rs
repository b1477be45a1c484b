//! A flat account of jobs, with a line for each task that has a fate of its own.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{DependencyView, Selection};
use crate::{
    Bytes, GroupId, Indices, MailEvent, Outcome, Reason, RequeueOn, State, Stride, Tags, Target, Time, UserId,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RecordQuery {
    /// As for a list, but an id that names nothing is passed over.
    pub jobs: Selection,
    /// Without it, only what is unfinished.
    pub ended_since: Option<Time>,
    pub details: bool,
    pub steps: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A plain job, one task of an array, or neighbouring tasks that have not started. There can be a
/// million, so all that is usually absent is left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Of the job as a whole.
    pub id: Target,
    pub name: String,
    pub user: String,
    pub uid: UserId,
    pub queue: String,
    pub state: State,
    pub cpus: u32,
    pub submitted_at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
    /// Held by an operator.
    #[serde(default, skip_serializing_if = "is_default")]
    pub locked: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory_bytes: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpus: f64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limit_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub start_at: Option<Time>,
    /// How many attempts came before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarts: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tasks: Option<Box<TaskSet>>,
    /// Once it has started or ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub course: Option<Box<Course>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<Box<Details>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskSet {
    pub strides: Vec<Stride>,
    /// The first one's own job number, if the array's tasks are numbered.
    pub number: Option<Target>,
    pub at_once: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Course {
    pub host: Option<String>,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub outcome: Option<Outcome>,
    /// Its processes have been told to end.
    pub is_ending: bool,
    /// If that was not its owner.
    pub cancelled_by: Option<String>,
    pub wall_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub peak_memory_bytes: Option<i64>,
    pub steps: Vec<StepRow>,
}

/// Of another user's job, only what it asks of a host and what it waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Details {
    pub gid: GroupId,
    pub folder: Bytes,
    pub input: Option<Bytes>,
    pub output: Option<Bytes>,
    pub error: Option<Bytes>,
    pub tags: Tags,
    pub array: Option<Indices>,
    /// The first `Details::DEPENDENCIES`.
    pub after: Vec<DependencyView>,
    pub classes: BTreeSet<String>,
    pub not_classes: BTreeSet<String>,
    pub resources: BTreeMap<String, u32>,
    pub gpu_model: Option<String>,
    pub mail: Vec<MailEvent>,
    pub mail_to: Option<String>,
    pub requeue_on: RequeueOn,
}

impl Details {
    pub const DEPENDENCIES: usize = 100;
}

/// Tasks that a job has started side by side within what it has booked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepRow {
    /// Of the job.
    pub attempt: u32,
    /// From 0 in each attempt.
    pub number: u32,
    pub name: String,
    pub tasks: u32,
    pub cpus: u32,
    pub started_at: Time,
    /// Absent while it runs, and if it was killed with its job.
    pub end: Option<StepEnd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepEnd {
    pub at: Time,
    /// The worst of its tasks'.
    pub outcome: Outcome,
    pub cpu_micros: i64,
    pub peak_memory_bytes: i64,
}
