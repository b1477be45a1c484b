//! The settings of queues that reach other hosts: cluster queues, pipes that forward, and network queues.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use super::keys::items;
use super::read::period;
use crate::units::parse_duration;
use crate::{DEFAULT_QUEUE, HostName, Refusal, check_label};

type Result<T> = std::result::Result<T, Refusal>;

/// A cluster queue: its jobs wait in it until one of its hosts has room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spread {
    /// In lower case. `None` for all.
    pub hosts: Option<BTreeSet<String>>,
    /// The queue of each host in which they run.
    pub host_queue: String,
}

impl Default for Spread {
    fn default() -> Self {
        Self { hosts: None, host_queue: DEFAULT_QUEUE.into() }
    }
}

pub(super) fn host_list(text: &str) -> Result<Vec<String>> {
    let names = items(text).map(|name| name.parse::<HostName>().map(|name| name.to_ascii_lowercase()));
    Some(names.collect::<Result<Vec<_>>>()?)
        .filter(|names| !names.is_empty())
        .ok_or_else(|| Refusal::invalid("it needs at least one host"))
}

pub(super) fn hosts_or_all(text: &str) -> Result<Option<BTreeSet<String>>> {
    let is_all = text == "*" || text.eq_ignore_ascii_case("all");
    (!is_all).then(|| host_list(text).map(BTreeSet::from_iter)).transpose()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub queue: String,
    /// In lower case. `None` for this one.
    pub host: Option<String>,
}

impl Destination {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (queue, host) = text.split_once('@').map_or((text, None), |(queue, host)| (queue, Some(host)));
        let host = host.map(|host| host.parse::<HostName>().map(|host| host.to_ascii_lowercase()));
        Ok(Self { queue: check_label(queue)?, host: host.transpose()? })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.queue)?;
        self.host.iter().try_for_each(|host| write!(f, "@{host}"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Method {
    #[default]
    InOrder,
    RoundRobin,
    LeastLoad,
    Demand,
}

impl Method {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let method = text.replace('_', "-").parse();
        method.map_err(|_| Refusal::invalid("it is in-order, round-robin, least-load or demand"))
    }
}

/// Of a pipe that offers each task to hosts, and stays its job's queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forwarding {
    pub destinations: Vec<Destination>,
    pub method: Method,
    /// Offers that may be open at once, and how many of those only for jobs that a host has asked for.
    pub transfers: u32,
    pub reserved_transfers: u32,
    pub most_queued: u32,
    pub full_wait: Duration,
    pub load_age: Duration,
    pub destination_wait: Duration,
}

impl Forwarding {
    pub(super) fn new(method: Method) -> Self {
        Self {
            destinations: Vec::new(),
            method,
            transfers: 16,
            reserved_transfers: 0,
            most_queued: 2,
            full_wait: Duration::from_secs(1),
            load_age: Duration::from_secs(1),
            destination_wait: Duration::from_secs(3600),
        }
    }

    pub(super) fn set(&mut self, key: &str, text: &str) -> Result<()> {
        let of = |method: Method| match self.method == method {
            true => Ok(text),
            false => Err(Refusal::invalid(format!("it is only for a pipe with method={method}"))),
        };
        match key {
            "transfers" => self.transfers = count(text, 1)?,
            "most-queued" => self.most_queued = count(of(Method::LeastLoad)?, 0)?,
            "full-wait" => self.full_wait = short_period(of(Method::LeastLoad)?)?,
            "load-age" => self.load_age = short_period(of(Method::LeastLoad)?)?,
            "reserved-transfers" => self.reserved_transfers = count(of(Method::Demand)?, 0)?,
            _ => self.destination_wait = period(of(Method::Demand)?)?,
        }
        Ok(())
    }
}

/// How a queue takes jobs from pipes with demand delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Intake {
    pub keep_limit: u32,
    pub deliver_wait: Duration,
}

impl Default for Intake {
    fn default() -> Self {
        Self { keep_limit: 0, deliver_wait: Duration::from_secs(30) }
    }
}

/// A network queue: how output and files are taken to the homes of the jobs that have run here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network {
    /// In lower case. `None` for all.
    pub to: Option<BTreeSet<String>>,
    pub transfers: u32,
    pub retry_every: Duration,
    pub lifetime: Duration,
}

impl Default for Network {
    fn default() -> Self {
        Self { to: None, transfers: 4, retry_every: Duration::from_secs(10), lifetime: Duration::from_secs(3 * 86_400) }
    }
}

impl Network {
    pub(super) fn set(&mut self, key: &str, text: &str) -> Result<()> {
        match key {
            "deliver-to" => self.to = hosts_or_all(text)?,
            "transfers" => self.transfers = count(text, 1)?,
            "retry-every" => self.retry_every = period(text)?,
            "lifetime" => self.lifetime = parse_duration(text)?,
            _ => {
                let keys = "deliver-to, transfers, retry-every, lifetime, priority and paused";
                return Err(Refusal::invalid(format!("a network queue has only {keys}")));
            }
        }
        Ok(())
    }
}

pub(super) fn count(text: &str, least: u32) -> Result<u32> {
    let count = text.parse().ok().filter(|count| (least..=1_000_000).contains(count));
    count.ok_or_else(|| Refusal::invalid(format!("it takes a whole number from {least} to 1000000")))
}

fn short_period(text: &str) -> Result<Duration> {
    let period = Some(parse_duration(text)?).filter(|period| *period >= Duration::from_millis(10));
    period.ok_or_else(|| Refusal::invalid("it is at least 10ms"))
}
