//! Who makes a request, and which jobs they mean by it.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use qyard_core::Actor;
use qyard_host::accounts;
use qyard_model::api::{HOST_HEADER, Selection};
use qyard_model::cluster::HostRole;
use qyard_model::{Account, GroupId, HostId, JobRef, Refusal, Role, UserId, limits, printable};
use qyard_store::Filter;

use super::{Answer, Peer, Rejection};
use crate::cluster::mapping::{PERSON_HEADER, Person};
use crate::engine::Chosen;
use crate::site::{Site, blocking};

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) actor: Actor,
    pub(super) group: GroupId,
    /// The host that they are on.
    pub(super) source: HostId,
    /// They have said that it is for this host, so a plain number is one of its jobs.
    pub(super) names_this_host: bool,
    /// Why they have no account here, and so no jobs.
    unmapped: Option<Refusal>,
}

/// Stands for a user of another host who has no account here, and may see what everybody may.
const NOBODY: UserId = UserId(u32::MAX - 1);

fn only_looks(parts: &Parts) -> bool {
    let path = parts.uri.path();
    (parts.method == axum::http::Method::GET && !path.ends_with("/output"))
        || ["/v1/list", "/v1/records", "/v1/wait"].contains(&path)
}

impl FromRequestParts<Arc<Site>> for Caller {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Answer<Self> {
        let peer: Peer = *parts.extensions.get().expect("every request is given its peer");
        let config = site.setup().config.clone();
        let mut unmapped = None;
        let (source, (account, group)) = match peer {
            // The owner gets on even while the directory does not answer.
            Peer::User(user, group) if user == site.owner && (user == UserId::ROOT || !config.has_access_lists) => {
                (HostId::HERE, (Arc::new(Account::nameless(user, group)), group))
            }
            Peer::User(user, group) => (HostId::HERE, (site.directory.account(user).await?, group)),
            _ => {
                let host = peer.vouched(site, HostRole::Full)?;
                match Box::pin(Person::from_header(parts.headers.get(PERSON_HEADER))?.map(site, host)).await {
                    Err(refusal) if only_looks(parts) => {
                        unmapped = Some(refusal);
                        (host, (Arc::new(Account::nameless(NOBODY, GroupId(NOBODY.0))), GroupId(NOBODY.0)))
                    }
                    mapped => (host, mapped?),
                }
            }
        };
        let role = if account.user == site.owner { Role::Owner } else { config.role(&account) };
        let names_this_host = parts.headers.contains_key(HOST_HEADER);
        Ok(Self { group: account.group_for(group), actor: Actor { account, role }, source, names_this_host, unmapped })
    }
}

impl Caller {
    pub(super) fn user(&self) -> UserId {
        self.actor.account.user
    }

    pub(super) fn require(&self, role: Role, deed: &str) -> Result<(), Refusal> {
        let who = match role {
            _ if self.actor.role >= role => return Ok(()),
            Role::Owner => "root",
            Role::Manager => "a manager",
            _ => "an operator or a manager",
        };
        Err(Refusal::forbidden(format!("only {who} can {deed}")))
    }

    /// A list is of everybody's jobs, unless it is of all one's own.
    pub(super) async fn choose_to_list(&self, site: &Site, jobs: Selection) -> Result<Chosen, Refusal> {
        let user = jobs.user.or((!jobs.all).then(|| Selection::ALL_USERS.into()));
        Ok(*self.choose(site, Selection { all: true, user, ..jobs }, Role::User).await?)
    }

    /// Without a user, it means the caller's jobs and any that are named one by one. Naming another takes `role`.
    pub(super) async fn choose(&self, site: &Site, selection: Selection, role: Role) -> Result<Box<Chosen>, Refusal> {
        if selection.is_empty() {
            return Err(Refusal::invalid("say which jobs: by id, by a filter, or all"));
        }
        limits::check_count("the ids", selection.ids.len(), limits::IDS)?;
        let standing = site.standing();
        selection.ids.iter().try_for_each(|id| standing.check_is_own(*id))?;
        let any_owner_by_id = selection.user.is_none();
        let owner = match selection.user {
            None => Some(self.user()),
            Some(name) if name == Selection::ALL_USERS => None,
            Some(name) => Some(find_user(site, name).await?),
        };
        let is_by_id = !selection.ids.is_empty() && selection.ids.iter().all(|id| matches!(id.jobs, JobRef::One(_)));
        self.unmapped.clone().filter(|_| owner == Some(self.user()) && !is_by_id).map_or(Ok(()), Err)?;
        if owner != Some(self.user()) {
            self.require(role, "do that to other users' jobs")?;
        }
        // The jobs of a deleted queue can still be picked by its name.
        let config = site.setup().config.clone();
        let queue =
            |name: &str| config.find_queue(Some(name)).or_else(|refusal| config.queue_names.id(name).ok_or(refusal));
        let queue = selection.queue.as_deref().map(queue).transpose()?;
        let filter = Filter {
            owner,
            any_owner_by_id,
            queue,
            name: selection.name,
            states: selection.states,
            ..Filter::default()
        };
        Ok(Box::new(Chosen { actor: self.actor.clone(), filter, ids: selection.ids }))
    }
}

/// By name or by number.
async fn find_user(site: &Site, name: String) -> Result<UserId, Refusal> {
    let shown = printable(name.as_bytes()).into_owned();
    match blocking(move || accounts::user_named(&name).or(name.parse().ok().map(UserId))).await {
        Some(user) if site.is_shared || user == site.owner => Ok(user),
        _ if site.is_shared => Err(Refusal::not_found(format!("there is no user \"{shown}\""))),
        _ => Err(Refusal::not_found(format!("this daemon runs only the jobs of its owner, and none of \"{shown}\""))),
    }
}
