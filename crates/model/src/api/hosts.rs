//! What the API carries about the cluster and its hosts.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Free;
use crate::cluster::HostRole;
use crate::{Capacity, HostName, Time};

/// Names the host that a request is for. Without it, a host passes requests about jobs on to its head.
pub const HOST_HEADER: &str = "qyard-host";
/// Names the queue that a request is about. A host that has such a queue answers for itself.
pub const QUEUE_HEADER: &str = "qyard-queue";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub head: HostName,
    pub is_head: bool,
    pub role: HostRole,
    /// Where it listens for other hosts.
    pub listen: SocketAddr,
    pub certificate_ends_at: Time,
    /// Why it is not in touch with the others.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ClusterChange {
    Init { name: Option<HostName>, listen: Option<SocketAddr> },
    Join { token: String, name: Option<HostName>, listen: Option<SocketAddr>, force: bool },
    Leave { force: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Invite {
    pub role: HostRole,
    pub valid_seconds: u64,
    /// `HOST:PORT` by which the new host reaches the head, in place of the head's own guesses.
    pub address: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    pub token: String,
    pub expires_at: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostChange {
    pub hosts: Vec<HostName>,
    pub action: HostAction,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum HostAction {
    Drain { reason: Option<String> },
    Resume,
    Forget { force: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HostState {
    Up,
    /// It finishes what it has, and is sent nothing new.
    Draining,
    Unreachable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostRow {
    pub name: String,
    pub role: HostRole,
    pub is_head: bool,
    pub address: Option<String>,
    #[serde(flatten)]
    pub standing: HostStanding,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStanding {
    pub state: HostState,
    /// Why it is not up.
    pub reason: Option<String>,
    /// As it was last heard of.
    pub capacity: Capacity,
    pub cpus_in_use: u32,
    pub free: Free,
    /// Of the answering host's jobs: those that it has, running or not.
    pub tasks: u64,
}
