//! What the API carries about the configuration and the queues.

use serde::{Deserialize, Serialize};

use crate::config::{Difference, Document, Edit, Problem, Section, Table};

/// Carried out whole or not at all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reconfiguration {
    /// Takes the place of all that there is, before the edits.
    pub replace: Option<Document>,
    pub edits: Vec<(Section, Edit)>,
    pub dry_run: bool,
}

/// If there are problems, nothing has changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reconfigured {
    pub differences: Vec<Difference>,
    pub problems: Vec<Problem>,
    /// What has been accepted, but may not be what was meant.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueRow {
    pub name: String,
    pub aliases: Vec<String>,
    pub is_default: bool,
    pub is_pipe: bool,
    /// The head, for one of its queues that is listed on another host.
    #[serde(default)]
    pub host: Option<String>,
    pub open: bool,
    pub paused: bool,
    pub priority: i32,
    /// Whether its access lists admit the caller.
    pub allowed: bool,
    #[serde(flatten)]
    pub load: QueueLoad,
    pub settings: Table,
    /// Every limit on a sum that applies, with how much of it the caller's next job would find taken.
    pub limits: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct QueueLoad {
    pub unfinished_jobs: u64,
    pub running_tasks: u64,
    /// Held ones too.
    pub waiting_tasks: u64,
}
