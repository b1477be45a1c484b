//! Who belongs to a cluster. The head keeps the roster, and every other host a copy.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{HostId, HostName, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HostRole {
    /// It runs jobs, and its users can submit and give commands.
    Full,
    /// It only runs jobs, and is never taken at its word about a user.
    Execute,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: HostName,
    pub role: HostRole,
    /// `HOST:PORT`.
    pub address: String,
    /// Why it is sent no jobs.
    pub drained: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// Goes up with every change.
    pub version: u64,
    pub head: HostId,
    pub members: BTreeMap<HostId, Member>,
}

impl Roster {
    pub fn find(&self, name: &str) -> Result<HostId, Refusal> {
        let found = self.members.iter().find(|(_, member)| member.name.eq_ignore_ascii_case(name));
        found.map(|(id, _)| *id).ok_or_else(|| no_such_host(name))
    }
}

pub fn no_such_host(name: &str) -> Refusal {
    Refusal::not_found(format!("there is no host {}; `qyard hosts` shows them all", crate::printable(name.as_bytes())))
}

/// A host as a core knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownHost {
    pub name: String,
    pub is_head: bool,
    pub drained: Option<String>,
}
