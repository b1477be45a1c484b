//! From a document to a configuration, with every problem that it has.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::keys::items;
use super::routes::{count, host_list, hosts_or_all};
use super::{
    Cap, Config, Destination, Document, Forwarding, Key, Kind, MapTable, Method, Per, Pipe, Problem, Queue, QueueNames,
    Section, Shell, Spread, Table,
};
use crate::units::{parse_duration, parse_size};
use crate::{
    Bytes, DEFAULT_QUEUE, Measure, People, QueueId, Refusal, WHOLE_GPU, check_address, check_label, limits, printable,
};

const DEFAULT_KEEP: Duration = Duration::from_secs(30 * 24 * 3600);
const DEFAULT_CERTIFICATE_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);
/// Unlike `/tmp`, it is on disk on most systems.
const DEFAULT_SCRATCH: &str = "/var/tmp";
/// So that one user of a shared daemon fills neither its memory nor its disk.
const SHARED_DEFAULTS: [(&str, &str); 2] = [("per-user.jobs", "1000000"), ("keep-per-user", "5G")];

type Result<T = ()> = std::result::Result<T, Refusal>;

impl Config {
    /// Queues keep the ids that they have in `queue_names`.
    pub fn read(
        document: &Document,
        mut queue_names: QueueNames,
        is_shared: bool,
    ) -> std::result::Result<Self, Vec<Problem>> {
        limits::check_count("queues and complexes", document.queues.len() + document.complexes.len(), limits::QUEUES)
            .map_err(|refusal| vec![Problem::new(&Section::Site, None, refusal)])?;
        // The jobs of the first stores are all in the queue with the first id.
        queue_names.ids([DEFAULT_QUEUE].into_iter());
        let by_name = queue_names.ids(document.queues.keys().map(String::as_str));
        let mut reader = Reader { config: Self { by_name, queue_names, ..Self::default() }, problems: Vec::new() };
        reader.names(document);
        document.queues.iter().for_each(|(name, table)| reader.queue(name, table));
        document.complexes.iter().for_each(|(name, table)| reader.complex(name, table));
        let defaults = SHARED_DEFAULTS.iter().filter(|_| is_shared).map(|(key, text)| ((*key).into(), (*text).into()));
        reader.find_ways_out();
        reader.site(&defaults.chain(document.site.clone()).collect());
        reader.find_loops();

        let Reader { mut config, problems } = reader;
        config.queues.values_mut().for_each(|queue| queue.caps.sort_by_key(|cap| config.caps[*cap as usize].per));
        if problems.is_empty() { Ok(config) } else { Err(problems) }
    }
}

struct Reader {
    config: Config,
    problems: Vec<Problem>,
}

impl Reader {
    fn report(&mut self, section: &Section, key: Option<&str>, result: Result) {
        self.problems.extend(result.err().map(|refusal| Problem::new(section, key, refusal)));
    }

    /// Gives the caps among the keys, and has `other` read the rest or say `false` of an unknown one.
    fn table(
        &mut self,
        section: &Section,
        table: &Table,
        mut other: impl FnMut(&mut Config, &str, &str) -> Result<bool>,
    ) -> Vec<u32> {
        let first_cap = self.config.caps.len() as u32;
        for (key, text) in table {
            let cap = key.split_once('.').and_then(|(per, rest)| Some((per.parse::<Per>().ok()?, rest.parse().ok()?)));
            let result = match cap.filter(|(_, measure)| Measure::adds_up(measure)) {
                _ if text.len() > limits::SETTING_BYTES || text.contains(char::is_control) => {
                    Err(Refusal::invalid("the value is too long, or has a control character"))
                }
                Some((per, measure)) => optional(text, |text| measure.parse(text)).map(|most| {
                    self.config.caps.extend(most.map(|most| Cap {
                        over: section.clone(),
                        is_of_cluster: false,
                        per,
                        measure,
                        most,
                    }));
                }),
                None => other(&mut self.config, key, text).and_then(|is_known| {
                    let is_of_queue = || Key::nearest(&Section::Queue(String::new()), key).as_ref() == Some(key);
                    let hint = || match is_of_queue() {
                        true => Some("; it is a setting of a queue".into()),
                        false => Key::nearest(section, key).map(|near| format!("; did you mean {near}?")),
                    };
                    let unknown = || format!("there is no such setting{}", hint().unwrap_or_default());
                    is_known.then_some(()).ok_or_else(|| Refusal::invalid(unknown()))
                }),
            };
            self.report(section, Some(key), result);
        }
        (first_cap..self.config.caps.len() as u32).collect()
    }

    /// First of all, so that anything may refer to a queue by any of its names.
    fn names(&mut self, document: &Document) {
        for (section, table) in document.sections() {
            let (Section::Queue(name) | Section::Complex(name)) = &section else { continue };
            self.report(&section, None, check_name(name));
            let aliases = table.get("aliases").filter(|_| matches!(section, Section::Queue(_)));
            for alias in aliases.into_iter().flat_map(|list| items(list)) {
                let id = self.config.by_name[name];
                let is_taken = *self.config.by_name.entry(alias.into()).or_insert(id) != id;
                let taken = || Refusal::invalid(format!("{alias} is a name of another queue"));
                self.report(
                    &section,
                    Some("aliases"),
                    check_name(alias).and_then(|()| (!is_taken).then_some(()).ok_or_else(taken)),
                );
            }
        }
    }

    fn queue(&mut self, name: &str, table: &Table) {
        let section = Section::Queue(name.into());
        let mut queue = Queue::of_kind(name, table);
        queue.caps = self.table(&section, table, |config, key, text| queue.set(config, key, text));
        if queue.forwarding().is_some_and(|forwarding| forwarding.reserved_transfers >= forwarding.transfers) {
            self.problems.push(Problem::new(&section, Some("reserved-transfers"), "it must be less than transfers"));
        }
        if queue.network.is_some() && !queue.caps.is_empty() {
            self.problems.push(Problem::new(&section, None, "a network queue's run limit is its transfers"));
        }
        for cap in queue.caps.iter().filter(|_| queue.pipe.is_some()) {
            let Cap { per, measure, .. } = &self.config.caps[*cap as usize];
            if *measure != Measure::Jobs {
                self.problems.push(Problem::new(&section, Some(&format!("{per}.{measure}")), RUNS_NOTHING));
            }
        }
        for (measure, &amount) in &queue.default {
            if let Some(&most) = queue.max.get(measure).filter(|most| amount > **most) {
                let message = format!("it is above the maximum of {}", measure.describe(most));
                self.problems.push(Problem::new(&section, Some(&format!("default.{measure}")), message));
            }
        }
        self.config.has_access_lists |= queue.allow.is_some() || queue.deny != People::default();
        self.config.queues.insert(self.config.by_name[name], queue);
    }

    fn complex(&mut self, name: &str, table: &Table) {
        let mut members = BTreeSet::new();
        let caps = self.table(&Section::Complex(name.into()), table, |config, key, text| {
            if key == "queues" {
                members.extend(queues(config, text)?);
            }
            Ok(key == "queues")
        });
        let is_away = |id: &QueueId| matches!(self.config.queues[id].kind(), Kind::Cluster | Kind::Forwarding);
        if members.iter().any(is_away) && !members.iter().all(is_away) {
            let message = "a job from a queue that reaches hosts would count again where it runs, so keep those apart";
            self.problems.push(Problem::new(&Section::Complex(name.into()), Some("queues"), message));
        }
        for member in members {
            self.config.queues.entry(member).and_modify(|queue| queue.caps.extend(&caps));
        }
    }

    fn site(&mut self, table: &Table) {
        self.config.default_queue = self.config.by_name.get(DEFAULT_QUEUE).copied();
        self.config.keep = DEFAULT_KEEP;
        self.config.host.scratch = DEFAULT_SCRATCH.into();
        self.config.cluster.certificate_life = DEFAULT_CERTIFICATE_LIFE;
        let caps = self.table(&Section::Site, table, Config::set);
        self.share_out(&caps);
        let mail = &self.config.mail;
        let unused = match (&mail.smtp, &mail.user, &mail.password_file) {
            (Some(_), ..) if mail.sendmail.is_some() => {
                Some(("mail.sendmail", "it cannot stand beside mail.smtp; `qyard config unset` removes one of them"))
            }
            (_, Some(_), None) | (None, Some(_), _) => Some(("mail.user", "it needs mail.smtp and mail.password-file")),
            (_, None, Some(_)) => Some(("mail.password-file", "it needs mail.user")),
            _ => None,
        };
        self.problems.extend(unused.map(|(key, message)| Problem::new(&Section::Site, Some(key), message)));
    }

    /// The host's limits on what runs bind the tasks that run here, wherever they come from.
    fn share_out(&mut self, of_host: &[u32]) {
        let Config { caps, queues, cluster, .. } = &mut self.config;
        let first_resource = caps.len() as u32;
        caps.extend(cluster.resources.iter().map(|(name, count)| Cap {
            over: Section::Site,
            is_of_cluster: true,
            per: Per::Total,
            measure: Measure::Resource(name.clone()),
            most: (*count).into(),
        }));
        for queue in queues.values_mut() {
            let binds = |cap: &&u32| !queue.leads_away || caps[**cap as usize].measure == Measure::Jobs;
            let own: Vec<u32> = of_host.iter().filter(binds).copied().collect();
            queue
                .caps
                .extend(own.into_iter().chain((first_resource..caps.len() as u32).filter(|_| queue.spread.is_some())));
        }
    }

    fn find_ways_out(&mut self) {
        let queues = &mut self.config.queues;
        for _ in 0..=limits::PIPE_DEPTH {
            let leads_away = |queue: &Queue| {
                let mut next = queue.pipe.iter().flat_map(|pipe| &pipe.destinations);
                matches!(queue.kind(), Kind::Cluster | Kind::Forwarding) || next.any(|next| queues[next].leads_away)
            };
            let found: Vec<_> = queues.values().map(leads_away).collect();
            queues.values_mut().zip(found).for_each(|(queue, leads_away)| queue.leads_away = leads_away);
        }
    }

    /// Peels off, round by round, the pipes that lead only to what is gone. Those left go on too far.
    fn find_loops(&mut self) {
        let pipes = self.config.queues.iter().filter_map(|(id, queue)| Some((*id, &queue.pipe.as_ref()?.destinations)));
        let mut left: BTreeMap<_, _> = pipes.collect();
        for _ in 0..limits::PIPE_DEPTH {
            let before: BTreeSet<_> = left.keys().copied().collect();
            left.retain(|_, destinations| destinations.iter().any(|next| before.contains(next)));
        }
        let message = format!("they lead round in a loop, or through more than {} pipes", limits::PIPE_DEPTH);
        for id in left.keys() {
            let section = Section::Queue(self.config.queues[id].name.clone());
            self.problems.push(Problem::new(&section, Some("destinations"), &message));
        }
    }
}

const RUNS_NOTHING: &str = "a pipe runs no jobs, so set this on its destinations";

impl Config {
    fn set(&mut self, key: &str, text: &str) -> Result<bool> {
        match key {
            "default-queue" => self.default_queue = optional(text, |name| self.find_queue(Some(name)))?,
            "managers" => self.managers = people(text)?,
            "operators" => self.operators = people(text)?,
            "keep" => self.keep = parse_duration(text)?,
            "keep-per-user" => self.keep_per_user = optional(text, at_least_a_mebibyte)?,
            "host.cpus" => self.host.cpus = Some(Measure::Cpus.parse(text)? as u32),
            "host.memory" => self.host.memory_bytes = Some(parse_size(text)?),
            "host.gpus" => self.host.gpus = Some(parse_gpu_list(text)?),
            "host.classes" => self.host.classes = items(text).map(check_label).collect::<Result<_>>()?,
            "host.scratch" => self.host.scratch = path(text)?,
            "host.listen" => {
                let misspelled = |_| Refusal::invalid("it looks like 0.0.0.0:7620 or [::]:7620");
                self.host.listen = Some(text.parse().map_err(misspelled)?);
            }
            "cluster.certificate-life" => {
                let life = Some(parse_duration(text)?).filter(|life| life.as_secs() >= 3);
                self.cluster.certificate_life = life.ok_or_else(|| Refusal::invalid("it is at least 3s"))?;
            }
            "machine-group" => self.cluster.machine_group = host_list(text)?,
            "map.mode" => {
                self.cluster.mapping.mode = text.parse().map_err(|_| Refusal::invalid("it is name, id or table"))?
            }
            "map.users" => self.cluster.mapping.users = MapTable::parse(text)?,
            "map.groups" => self.cluster.mapping.groups = MapTable::parse(text)?,
            "mail.from" => self.mail.from = Some(check_address(text)?),
            "mail.domain" => self.mail.domain = check_address(&format!("name@{text}")).map(|_| Some(text.into()))?,
            "mail.sendmail" => self.mail.sendmail = Some(path(text)?),
            "mail.smtp" if text.contains('@') => {
                return Err(Refusal::invalid("all users can read this, so log in by mail.user and mail.password-file"));
            }
            "mail.smtp" => self.mail.smtp = Some(text.into()),
            "mail.user" => self.mail.user = Some(text.into()),
            "mail.password-file" => self.mail.password_file = Some(path(text)?),
            _ if key.starts_with(super::aliases::PREFIX) => _ = self.aliases.insert(key.into(), text.parse()?),
            _ => {
                let (resources, name) = match key.split_once(".resource.") {
                    Some(("host", name)) => (&mut self.host.resources, name),
                    Some(("cluster", name)) => (&mut self.cluster.resources, name),
                    _ => return Ok(false),
                };
                resources.insert(check_label(name)?, Measure::Resource(name.into()).parse(text)? as u32);
            }
        }
        Ok(true)
    }
}

impl Queue {
    /// The kind comes first, as it decides which other keys make sense.
    fn of_kind(name: &str, table: &Table) -> Self {
        let mut queue = Self { name: name.into(), ..Self::default() };
        if let Some(destinations) = table.get("destinations") {
            let method = table.get("method").and_then(|text| Method::parse(text).ok()).unwrap_or_default();
            let forwards = destinations.contains('@') || method != Method::InOrder;
            queue.pipe = Some(Pipe { forwarding: forwards.then(|| Forwarding::new(method).into()), ..Pipe::default() });
        } else if table.contains_key("hosts") {
            queue.spread = Some(Spread::default());
        } else if table.contains_key("deliver-to") {
            queue.network = Some(Default::default());
        }
        queue
    }

    fn set(&mut self, config: &Config, key: &str, text: &str) -> Result<bool> {
        if let Some(network) = self.network.as_mut().filter(|_| !["description", "paused", "priority"].contains(&key)) {
            return network.set(key, text).map(|()| true);
        }
        match key {
            // The first is only shown, and the second has been read.
            "description" | "aliases" => {}
            "open" => self.is_closed = !flag(text)?,
            "paused" => self.is_paused = flag(text)?,
            "allow" => self.allow = Some(people(text)?),
            "deny" => self.deny = people(text)?,
            "pipe-only" => self.is_pipe_only = flag(text)?,
            "priority" => self.priority = text.parse().map_err(|_| Refusal::invalid("it takes a whole number"))?,
            "pin" => self.runner()?.pin = flag(text)?,
            "nice" => {
                let nice = text.parse().ok().filter(|nice| (-20..=19).contains(nice));
                self.launcher()?.nice = Some(nice.ok_or_else(|| Refusal::invalid("a nice value lies from -20 to 19"))?);
            }
            "shell" => self.launcher()?.shell = shell(text)?,
            "prologue" => self.launcher()?.hooks.prologue = Some(path(text)?),
            "epilogue" => self.launcher()?.hooks.epilogue = Some(path(text)?),
            "hook-time" => self.launcher()?.hooks.time_limit = period(text)?,
            "destinations" if text.is_empty() => return Err(Refusal::invalid("a pipe needs at least one")),
            "destinations" => {
                let local: Vec<_> = items(text).filter(|item| !item.contains('@')).collect();
                let hint = |refusal| Refusal::not_found(format!("{refusal}; one on another host is QUEUE@HOST"));
                self.piping()?.destinations = queues(config, &local.join(",")).map_err(hint)?;
                if let Ok(forwarding) = self.forwarding_mut() {
                    forwarding.destinations = items(text).map(Destination::parse).collect::<Result<_>>()?;
                }
            }
            "method" => self.piping().and(Method::parse(text)).map(drop)?,
            "transfers" | "reserved-transfers" | "most-queued" | "full-wait" | "load-age" | "destination-wait" => {
                self.forwarding_mut()?.set(key, text)?;
            }
            "check" | "transparent" if flag(text)? && self.forwarding().is_some() => {
                return Err(Refusal::invalid(
                    "it is for a pipe that tries this host's queues in order, so leave it out",
                ));
            }
            "check" | "transparent" => self.piping()?.checks_at_entry |= flag(text)?,
            "stay-wait" if !flag(text)? && self.forwarding().is_some() => {
                return Err(Refusal::invalid("a job never leaves its home before it may start"));
            }
            "stay-wait" => self.piping()?.keeps_until_start_time = flag(text)?,
            "hosts" => self.spreading()?.hosts = hosts_or_all(text)?,
            "host-queue" => self.spreading()?.host_queue = check_label(text)?,
            "deliver-to" => return Err(Refusal::invalid("a network queue has neither destinations nor hosts")),
            "keep-limit" => self.launcher()?.intake.keep_limit = count(text, 0)?,
            "deliver-wait" => self.launcher()?.intake.deliver_wait = period(text)?,
            "retry-every" => self.piping()?.retry_every = period(text)?,
            "lifetime" => self.piping()?.lifetime = parse_duration(text)?,
            _ => {
                let (kind, measure) = key.split_once('.').unwrap_or_default();
                let (amounts, measure) = match (kind, measure.parse::<Measure>()) {
                    ("max", Ok(measure)) if measure.is_of_one_job() => (&mut self.max, measure),
                    ("default", Ok(measure)) if measure.is_of_one_job() && measure != Measure::Tasks => {
                        (&mut self.runner()?.default, measure)
                    }
                    _ => return Ok(false),
                };
                amounts.extend(optional(text, |text| amount(&measure, text))?.map(|amount| (measure, amount)));
            }
        }
        Ok(true)
    }

    fn runner(&mut self) -> Result<&mut Self> {
        if self.pipe.is_none() { Ok(self) } else { Err(Refusal::invalid(RUNS_NOTHING)) }
    }

    /// For what only the host that starts a job can decide.
    fn launcher(&mut self) -> Result<&mut Self> {
        match self.spread {
            Some(_) => Err(Refusal::invalid("a cluster queue's jobs run in each host's own queue, so set it there")),
            None => self.runner(),
        }
    }

    fn spreading(&mut self) -> Result<&mut Spread> {
        self.spread
            .as_mut()
            .ok_or_else(|| Refusal::invalid("it is for a cluster queue: one with hosts and no destinations"))
    }

    fn forwarding_mut(&mut self) -> Result<&mut Forwarding> {
        let forwarding = self.piping()?.forwarding.as_mut().map(Arc::make_mut);
        forwarding.ok_or_else(|| Refusal::invalid("it is for a pipe with a method, or with destinations on hosts"))
    }

    fn piping(&mut self) -> Result<&mut Pipe> {
        self.pipe.as_mut().ok_or_else(|| Refusal::invalid("it is only for a pipe, which is a queue with destinations"))
    }
}

/// An amount that one job can have.
fn amount(measure: &Measure, text: &str) -> Result<u64> {
    match (measure, measure.parse(text)?) {
        (Measure::Memory, _) => at_least_a_mebibyte(text),
        (Measure::Cpus | Measure::Time | Measure::Tasks, 0) => Err(Refusal::invalid("nothing can run with 0 of it")),
        (Measure::Gpus, amount) if amount > WHOLE_GPU.into() && amount % u64::from(WHOLE_GPU) != 0 => {
            Err(Refusal::invalid("GPUs are a whole number, or a share of one"))
        }
        (_, amount) => Ok(amount),
    }
}

fn at_least_a_mebibyte(text: &str) -> Result<u64> {
    Some(parse_size(text)?).filter(|bytes| *bytes >= 1 << 20).ok_or_else(|| Refusal::invalid("it is at least 1 MiB"))
}

fn optional<T>(text: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let is_none = ["none", "unlimited"].iter().any(|word| text.eq_ignore_ascii_case(word));
    (!is_none).then(|| parse(text)).transpose()
}

fn flag(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(Refusal::invalid("it is true or false")),
    }
}

pub(super) fn period(text: &str) -> Result<Duration> {
    let period = Some(parse_duration(text)?).filter(|period| *period >= Duration::from_millis(100));
    period.ok_or_else(|| Refusal::invalid("it is at least 100ms"))
}

fn path(text: &str) -> Result<Bytes> {
    text.starts_with('/').then(|| text.into()).ok_or_else(|| Refusal::invalid("it takes a path that starts with /"))
}

fn shell(text: &str) -> Result<Shell> {
    match text.to_ascii_lowercase().as_str() {
        "free" => Ok(Shell::Free),
        "login" => Ok(Shell::Login),
        _ => path(text).map(Shell::Fixed).map_err(|_| Refusal::invalid("it is free, login, or the path of a shell")),
    }
}

fn people(text: &str) -> Result<People> {
    let mut people = People::default();
    for item in items(text) {
        match item.strip_prefix('@') {
            Some("") => return Err(Refusal::invalid("a group looks like @name")),
            Some(group) => people.groups.insert(group.into()),
            None => people.users.insert(item.into()),
        };
    }
    Ok(people)
}

fn queues(config: &Config, text: &str) -> Result<Vec<QueueId>> {
    let missing = |name: &str| {
        Refusal::not_found(format!("it names {}, and there is to be no such queue", printable(name.as_bytes())))
    };
    items(text).map(|name| config.by_name.get(name).copied().ok_or_else(|| missing(name))).collect()
}

/// It must not read as an id, an option or the word for no queue.
fn check_name(name: &str) -> Result {
    check_label(name)?;
    let is_sound = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && (name.contains('.') || name.parse::<crate::Target>().is_err())
        && optional(name, |_| Ok(())) != Ok(None);
    is_sound.then_some(()).ok_or_else(|| Refusal::invalid(format!("{name} could be taken for an id or an option")))
}

/// Reads `0,1`, `0:a100,1:t4` or `none`.
pub fn parse_gpu_list(text: &str) -> Result<Vec<(u32, Option<String>)>> {
    let (mut list, mut seen) = (Vec::new(), BTreeSet::new());
    for item in items(text).filter(|_| !text.eq_ignore_ascii_case("none")) {
        let (index, model) = item.split_once(':').map_or((item, None), |(index, model)| (index, Some(model)));
        let index = index.parse().ok().filter(|index| seen.insert(*index));
        let misspelled = || Refusal::invalid("list each GPU's index once, as in 0,1 or 0:a100,1:t4, or write none");
        list.push((index.ok_or_else(misspelled)?, model.map(check_label).transpose()?));
    }
    Ok(list)
}
