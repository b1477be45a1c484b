//! What the core has been told about the owners of jobs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use qyard_model::{Account, Role, ShepherdId, Time, UserId};

use crate::Core;
use crate::ready::Gate;

/// A pipe goes by an account for this long, and then has it looked up again.
const FRESH_FOR: Duration = Duration::from_secs(60);

/// Who gives a command.
#[derive(Clone, Debug)]
pub struct Actor {
    pub account: Arc<Account>,
    pub role: Role,
}

impl Actor {
    /// Whether it is that user, or has that role.
    pub fn may(&self, role: Role, owner: UserId) -> bool {
        self.account.user == owner || self.role >= role
    }

    /// A manager may give another's job more than its queue allows, but not one of their own.
    pub(crate) fn manages(&self, owner: UserId) -> bool {
        self.role >= Role::Manager && self.account.user != owner
    }

    /// For the timeline of a job that is somebody else's.
    pub(crate) fn signature(&self, owner: UserId) -> Option<String> {
        (self.account.user != owner).then(|| format!("by {}", self.account.name))
    }
}

/// Why none of a user's jobs may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bar {
    Unknown,
    KeepsTooMuch,
}

#[derive(Default)]
pub(crate) struct Users {
    accounts: BTreeMap<UserId, (Arc<Account>, Time)>,
    barred: BTreeMap<UserId, Bar>,
}

impl Users {
    pub(crate) fn account(&self, user: UserId) -> Option<&Account> {
        self.accounts.get(&user).map(|(account, _)| &**account)
    }

    pub(crate) fn is_fresh(&self, user: UserId, now: Time) -> bool {
        self.accounts.get(&user).is_some_and(|(_, at)| (*at..*at + FRESH_FOR).contains(&now))
    }

    pub(crate) fn bar_to(&self, user: UserId) -> Option<Bar> {
        self.barred.get(&user).copied()
    }
}

impl Core {
    /// The answer to `Effect::LookUp`.
    pub fn introduce(&mut self, now: Time, account: Arc<Account>) {
        let user = account.user;
        self.users.accounts.insert(user, (account, now));
        self.routes.owner_found(user);
        self.lift(user, Bar::Unknown);
    }

    /// In place of sending a grant to the shepherd. The user's jobs then wait until the bar is lifted.
    pub fn withhold(&mut self, shepherd: ShepherdId, user: UserId, bar: Bar) {
        if self.users.barred.insert(user, bar) != Some(bar) && bar == Bar::Unknown {
            self.effects.push(crate::Effect::LookUp(user));
        }
        self.recall(shepherd);
    }

    pub fn lift(&mut self, user: UserId, bar: Bar) {
        if self.users.bar_to(user) == Some(bar) {
            self.users.barred.remove(&user);
            self.open(&Gate::User(user));
            self.forward_all_of(user);
        }
    }

    pub fn barred(&self, bar: Bar) -> Vec<UserId> {
        self.users.barred.iter().filter(|(_, own)| **own == bar).map(|(user, _)| *user).collect()
    }
}
