//! A site's configuration. It is stored, edited and shown as a [`Document`] of text, from which
//! [`Config::read`] makes the typed form that everything else uses.

mod aliases;
mod document;
mod keys;
mod mapping;
mod queue;
mod read;
mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

pub use document::{Difference, Document, Edit, Problem, Section, Table};
pub use keys::{Key, is_list, items, role_to_set};
pub use mapping::{MapMode, MapTable, Mapping, is_system_id};
pub use queue::{Hooks, Kind, Pipe, Queue, Shell};
pub use read::parse_gpu_list;
pub use routes::{Destination, Forwarding, Intake, Method, Network, Spread};

use crate::{Account, Bytes, Measure, People, QueueId, Refusal, Role, printable};

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub default_queue: Option<QueueId>,
    pub queues: BTreeMap<QueueId, Queue>,
    /// Aliases too.
    by_name: BTreeMap<String, QueueId>,
    pub queue_names: QueueNames,
    /// Of resources and classes, by their keys.
    aliases: BTreeMap<String, aliases::Alias>,
    pub caps: Vec<Cap>,
    pub has_access_lists: bool,
    pub managers: People,
    pub operators: People,
    pub host: Host,
    pub mail: Mail,
    pub cluster: Cluster,
    /// How long finished jobs are kept.
    pub keep: Duration,
    /// Bytes of output, scripts and environments that the daemon keeps for one user.
    pub keep_per_user: Option<u64>,
}

/// Of every queue that there has ever been, so that history can name a deleted one. The first has the id 1.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct QueueNames(Vec<String>);

impl QueueNames {
    pub fn name(&self, queue: QueueId) -> &str {
        self.0.get((queue.0 as usize).wrapping_sub(1)).map_or("unknown", String::as_str)
    }

    pub fn id(&self, name: &str) -> Option<QueueId> {
        self.0.iter().position(|known| known == name).map(|at| QueueId(at as u32 + 1))
    }

    /// The ids of these queues, with new ones for those that have none.
    fn ids<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> BTreeMap<String, QueueId> {
        let known: BTreeMap<_, _> = self.0.iter().cloned().zip(1..).collect();
        let mut id = |name: &str| {
            known.get(name).copied().unwrap_or_else(|| {
                self.0.push(name.into());
                self.0.len() as u32
            })
        };
        names.map(|name| (name.into(), QueueId(id(name)))).collect()
    }
}

/// What is absent is found out from the machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// By index, each with a model if it is given one.
    pub gpus: Option<Vec<(u32, Option<String>)>>,
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
    pub scratch: Bytes,
    /// Where it listens for other hosts, once it is in a cluster.
    pub listen: Option<std::net::SocketAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// What jobs in cluster queues can book on any host.
    pub resources: BTreeMap<String, u32>,
    pub certificate_life: Duration,
    /// In lower case. The first is the scheduler host.
    pub machine_group: Vec<String>,
    pub mapping: Mapping,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mail {
    pub from: Option<String>,
    /// Added to an address that has none.
    pub domain: Option<String>,
    pub sendmail: Option<Bytes>,
    /// A URL. With it, sendmail is not used.
    pub smtp: Option<String>,
    pub user: Option<String>,
    pub password_file: Option<Bytes>,
}

/// A limit on a sum over jobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cap {
    /// The host, a queue or a complex.
    pub over: Section,
    /// It is a resource of the whole cluster.
    pub is_of_cluster: bool,
    pub per: Per,
    pub measure: Measure,
    pub most: u64,
}

/// From the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum Per {
    #[strum(serialize = "per-user")]
    User,
    #[strum(serialize = "per-group")]
    Group,
    #[strum(serialize = "total")]
    Total,
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let whose = match self.per {
            Per::User => "for each user",
            Per::Group => "for each group",
            Per::Total => "in all",
        };
        match self.is_of_cluster {
            true => write!(f, "the cluster has {}", self.measure.describe(self.most)),
            false => write!(f, "{} allows {} {whose}", self.over, self.measure.describe(self.most)),
        }
    }
}

impl Config {
    /// By name or alias, or else the default.
    pub fn find_queue(&self, name: Option<&str>) -> Result<QueueId, Refusal> {
        name.map_or(self.default_queue, |name| self.by_name.get(name).copied()).ok_or_else(|| {
            let mut known: Vec<&str> = self.queues.values().take(21).map(|queue| queue.name.as_str()).collect();
            known.get_mut(20).into_iter().for_each(|last| *last = "and more");
            let known = match known[..] {
                [] => "`qyard queue create NAME` makes one".into(),
                [only] => format!("the only one is {only}"),
                _ => format!("the queues are {}", known.join(", ")),
            };
            Refusal::not_found(match name {
                Some(name) => format!("there is no queue \"{}\"; {known}", printable(name.as_bytes())),
                None => format!("there is no default queue, so name one with --queue; {known}"),
            })
        })
    }

    /// The network queue with the highest priority that leads to the host, if there is one.
    pub fn network_queue(&self, host: &str) -> Option<(&Queue, &Network)> {
        let all = self.queues.values().filter_map(|queue| Some((queue, queue.network.as_ref()?)));
        let host = host.to_ascii_lowercase();
        all.filter(|(_, network)| network.to.as_ref().is_none_or(|to| to.contains(&host)))
            .max_by_key(|(queue, network)| (queue.priority, network.to.is_some()))
    }

    /// For a user who is over `keep_per_user`.
    pub fn no_more_kept(&self) -> String {
        let most = crate::units::format_size(self.keep_per_user.unwrap_or(0));
        format!("the daemon keeps no more than {most} of output and scripts; `qyard prune` makes room, and -o saves it")
    }

    /// Of anyone but the daemon's owner.
    pub fn role(&self, account: &Account) -> Role {
        match (self.managers.include(account), self.operators.include(account)) {
            (true, _) => Role::Manager,
            (_, true) => Role::Operator,
            _ => Role::User,
        }
    }
}
