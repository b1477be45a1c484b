//! From a user of another host to one of this.

use std::sync::Arc;

use axum::http::HeaderValue;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use qyard_host::{accounts, machine};
use qyard_model::config::{MapMode, is_system_id};
use qyard_model::{Account, GroupId, HostId, Refusal, UserId, printable};
use serde::{Deserialize, Serialize};

use crate::site::{Site, blocking};

/// On a request that one host passes on to another: whose it is.
pub(crate) const PERSON_HEADER: &str = "qyard-person";

/// A user as their own host knows them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Person {
    user: UserId,
    name: String,
    group: GroupId,
    group_name: String,
}

impl Person {
    /// Without names if the user cannot be looked up, or if it is a personal daemon's owner.
    pub(crate) async fn of(site: &Site, user: UserId, group: GroupId) -> Self {
        let account = if site.is_shared { site.directory.account(user).await.ok() } else { None };
        let Some(account) = account else {
            return Self { user, name: String::new(), group, group_name: String::new() };
        };
        let group = account.group_for(group);
        let group_name = account.groups.iter().find(|(own, _)| *own == group).map(|(_, name)| name.clone());
        Self { user, name: account.name.clone(), group, group_name: group_name.unwrap_or_default() }
    }

    pub(crate) fn to_header(&self) -> HeaderValue {
        let json = serde_json::to_vec(self).expect("it can be written as JSON");
        STANDARD.encode(json).try_into().expect("base64 is plain text")
    }

    pub(crate) fn from_header(header: Option<&HeaderValue>) -> Result<Self, Refusal> {
        let person = header.and_then(|header| serde_json::from_slice(&STANDARD.decode(header).ok()?).ok());
        person.ok_or_else(|| Refusal::invalid("the request does not say whose it is"))
    }

    /// The local account and group that stand for this user of the host `from`.
    pub(crate) async fn map(&self, site: &Site, from: HostId) -> Result<(Arc<Account>, GroupId), Refusal> {
        let config = site.setup().config.clone();
        if !site.is_shared {
            let nameless = Arc::new(Account::nameless(site.owner, machine::group()));
            let account = if config.has_access_lists { site.directory.account(site.owner).await? } else { nameless };
            return Ok((account, machine::group()));
        }
        if from == HostId::HERE {
            return Ok((site.directory.account(self.user).await?, self.group));
        }
        let (standing, mapping) = (site.standing(), &config.cluster.mapping);
        let (there, here, name) =
            (standing.name_of(from).unwrap_or_default(), &standing.name, printable(self.name.as_bytes()));
        let refuse = |why: String| {
            Refusal::forbidden(format!(
                "user {name} of {there} has no account on {here}: {why}; map.users on {here} can give one"
            ))
        };
        let named = |name: &str| {
            let name = name.to_owned();
            blocking(move || accounts::user_named(&name))
        };
        let user = match (mapping.users.local_name(there, &self.name, self.user.0), mapping.mode) {
            (Some(local), _) => named(local).await.ok_or_else(|| refuse(format!("there is no user {local}")))?,
            (None, MapMode::Table) => return Err(refuse("its table has no entry for them".into())),
            _ if is_system_id(self.user.0) => {
                return Err(refuse("root and system users are never taken on trust".into()));
            }
            (None, MapMode::Id) => self.user,
            // The account with the id tells it in the usual case, and is known even while the directory is down.
            _ if site.directory.account(self.user).await.is_ok_and(|account| account.name == self.name) => self.user,
            (None, MapMode::Name) => {
                return Err(refuse(match named(&self.name).await {
                    Some(UserId(id)) => format!("that name has the id {id} here, and {} there", self.user.0),
                    None => "there is no user of that name".into(),
                }));
            }
        };
        let account = site.directory.account(user).await.map_err(|refusal| refuse(refusal.message))?;
        let wanted = mapping.groups.local_name(there, &self.group_name, self.group.0);
        // Only ever a group that the user has here anyway.
        let group = account.groups.iter().find(|(id, name)| match (wanted, mapping.mode) {
            (Some(wanted), _) => name == wanted,
            (None, MapMode::Name) => *name == self.group_name,
            (None, MapMode::Id) => *id == self.group,
            (None, MapMode::Table) => false,
        });
        let group = group.map_or(account.primary_group, |(id, _)| *id);
        Ok((account, group))
    }
}
