//! Users as the system's directory knows them, and what each may do.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Bytes, GroupId, UserId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub user: UserId,
    pub name: String,
    pub primary_group: GroupId,
    /// All of them, with their names.
    pub groups: Vec<(GroupId, String)>,
    pub shell: Bytes,
}

impl Account {
    /// For a daemon's owner, who need not be looked up and may not even have a name.
    pub fn nameless(user: UserId, group: GroupId) -> Self {
        let name = if user == UserId::ROOT { "root".into() } else { user.0.to_string() };
        Self { user, name, primary_group: group, groups: Vec::new(), shell: Bytes::default() }
    }

    /// The group that a job counts for and runs in: the one it was submitted in, while its owner belongs to that.
    pub fn group_for(&self, wanted: GroupId) -> GroupId {
        if self.groups.iter().any(|(group, _)| *group == wanted) { wanted } else { self.primary_group }
    }
}

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    #[default]
    User,
    /// Steers anyone's jobs, and opens, closes, pauses and resumes queues.
    Operator,
    /// Reads anyone's jobs, and configures all that runs no program.
    Manager,
    /// Whom the daemon runs as: root, or the one user of a personal daemon.
    #[strum(serialize = "root")]
    Owner,
}

/// Users by name, and groups as `@name`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct People {
    pub users: BTreeSet<String>,
    pub groups: BTreeSet<String>,
}

impl People {
    pub fn include(&self, account: &Account) -> bool {
        self.users.contains(&account.name) || account.groups.iter().any(|(_, name)| self.groups.contains(name))
    }
}
