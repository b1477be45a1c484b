//! Whether this host is in a cluster, as what, and with whom.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use qyard_model::cluster::{HostRole, KnownHost, Member, Roster, no_such_host};
use qyard_model::{Bytes, HostId, HostName, Refusal, Target, Time};
use qyard_store::{Reader, Store};
use serde::{Deserialize, Serialize};

use super::trust::{Certificate, Tls};

const KEY: &str = "cluster";

/// As it is stored. It holds private keys.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(super) joined: Option<Joined>,
    /// Of every host that there has ever been, so that history can name one that is gone.
    pub(super) names: BTreeMap<HostId, HostName>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Joined {
    pub(super) me: HostId,
    pub(super) key: Bytes,
    pub(super) certificate: Certificate,
    /// The public key that signs the cluster's certificates.
    pub(super) authority: Bytes,
    pub(super) roster: Roster,
    /// Unless `host.listen` says otherwise.
    pub(super) listen: SocketAddr,
    /// The ways to the head, from the one that worked.
    pub(super) head_addresses: Vec<String>,
    /// On the head.
    pub(super) office: Option<Office>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Office {
    pub(super) authority_key: Bytes,
    /// By the hash of its secret: what each open invitation is for, and until when.
    pub(super) invitations: BTreeMap<String, (HostRole, Time)>,
}

impl Record {
    pub(crate) fn load(store: &Reader) -> Self {
        let text = store.meta(KEY).map_err(|error| error.to_string());
        let record = text.and_then(|text| {
            text.map(|text| serde_json::from_str(&text).map_err(|error| error.to_string())).transpose()
        });
        let record = record.inspect_err(|error| {
            tracing::error!("the record of its cluster is damaged, so this host must join again: {error}")
        });
        record.ok().flatten().unwrap_or_default()
    }

    pub(crate) fn save(&self, store: &mut Store) -> qyard_store::Result<()> {
        // A host that has never been in a cluster writes nothing.
        let text = serde_json::to_string(self)?;
        if self.names.is_empty() || store.meta(KEY)?.as_ref() == Some(&text) {
            Ok(())
        } else {
            store.set_meta(KEY, &text)
        }
    }

    pub(super) fn of_head(&mut self) -> Result<(&mut Roster, &mut Office), Refusal> {
        match &mut self.joined {
            Some(Joined { roster, office: Some(office), .. }) => Ok((roster, office)),
            Some(_) => Err(Refusal::conflict("only the head of the cluster can do that")),
            None => Err(Refusal::conflict("this host is in no cluster; `qyard cluster init` starts one")),
        }
    }
}

/// It never changes: a new record makes a new one. Outside the record, this host is `HostId::HERE`.
pub(crate) struct Standing {
    pub(crate) record: Record,
    pub(crate) name: String,
    /// What follows the number in the ids of this host's own jobs.
    pub(crate) suffix: Option<HostName>,
    pub(super) tls: Option<Tls>,
}

impl Standing {
    /// `name` is its own for as long as it is in no cluster.
    pub(crate) fn new(mut record: Record, name: String) -> Result<Self, Refusal> {
        let Some(joined) = &record.joined else { return Ok(Self { record, name, suffix: None, tls: None }) };
        let own =
            joined.roster.members.get(&joined.me).ok_or_else(|| super::failed("the roster lacks this host"))?.name;
        let (suffix, tls) = (joined.office.is_none().then_some(own), Some(Tls::of(joined)?));
        record.names.extend(joined.roster.members.iter().map(|(id, member)| (*id, member.name)));
        Ok(Self { record, name: own.to_string(), suffix, tls })
    }

    pub(super) fn with(&self, record: Record) -> Result<Self, Refusal> {
        Self::new(record, self.name.clone())
    }

    pub(crate) fn is_in_cluster(&self) -> bool {
        self.record.joined.is_some()
    }

    pub(crate) fn is_head(&self) -> bool {
        self.head() == Some(HostId::HERE)
    }

    pub(crate) fn head(&self) -> Option<HostId> {
        self.record.joined.as_ref().map(|joined| self.local_id(joined.roster.head))
    }

    pub(super) fn local_id(&self, id: HostId) -> HostId {
        if self.record.joined.as_ref().is_some_and(|joined| joined.me == id) { HostId::HERE } else { id }
    }

    pub(super) fn real_id(&self, host: HostId) -> HostId {
        self.record.joined.as_ref().filter(|_| host == HostId::HERE).map_or(host, |joined| joined.me)
    }

    pub(crate) fn member(&self, host: HostId) -> Option<&Member> {
        self.record.joined.as_ref()?.roster.members.get(&self.real_id(host))
    }

    pub(crate) fn find(&self, name: &str) -> Result<HostId, Refusal> {
        match &self.record.joined {
            _ if self.name.eq_ignore_ascii_case(name) => Ok(HostId::HERE),
            Some(joined) => joined.roster.find(name),
            None => Err(no_such_host(name)),
        }
    }

    /// Also of one that is gone. `None` for several.
    pub(crate) fn name_of(&self, host: HostId) -> Option<&str> {
        if host == HostId::HERE { Some(&self.name) } else { self.record.names.get(&host).map(|name| &**name) }
    }

    /// `host b`.
    pub(crate) fn describe(&self, host: HostId) -> String {
        format!("host {}", self.name_of(host).unwrap_or("unknown"))
    }

    pub(crate) fn known_hosts(&self) -> BTreeMap<HostId, KnownHost> {
        let Some(Joined { roster, .. }) = &self.record.joined else {
            return [(HostId::HERE, KnownHost { name: self.name.clone(), is_head: false, drained: None })].into();
        };
        let known = |(id, member): (&HostId, &Member)| {
            let (name, drained) = (member.name.to_string(), member.drained.clone());
            (self.local_id(*id), KnownHost { name, is_head: *id == roster.head, drained })
        };
        roster.members.iter().map(known).collect()
    }

    /// The id of one of this host's own jobs.
    pub(crate) fn id(&self, target: impl Into<Target>) -> Target {
        Target { host: self.suffix, ..target.into() }
    }

    pub(crate) fn check_is_own(&self, target: Target) -> Result<(), Refusal> {
        match target.host.map(|host| self.find(&host)).transpose()? {
            None | Some(HostId::HERE) => Ok(()),
            Some(_) => Err(Refusal::invalid(format!(
                "job {target} has another home than {}; jobs of two homes cannot be named together",
                self.name
            ))),
        }
    }

    /// Makes the commands that a message suggests go to this host, and not to the head.
    pub(crate) fn localize(&self, message: &mut String) {
        if let Some(host) = self.suffix {
            let (any, own) = (format!("`qyard --host {host} "), format!("`qyard --host {host} host"));
            *message = message.replace("`qyard ", &any).replace(&own, "`qyard host");
        }
    }
}
