//! The queues and hosts, as the other systems think of them: each queue has its hosts.

use anyhow::Result;
use qyard_frontend::Session;
use qyard_host::machine::{self, Vitals};
use qyard_model::api::{HostRow, JobOptions, QueueRow, Reconfiguration};
use qyard_model::config::{Edit, Section, items};
use qyard_model::{Measure, Refusal};

pub(crate) struct Site {
    /// The host that this command runs on.
    here: String,
    pub(crate) head: String,
    pub(crate) hosts: Vec<HostRow>,
    pub(crate) queues: Vec<QueueRow>,
}

impl Site {
    pub(crate) fn read(session: &mut Session) -> Result<Self> {
        let (status, hosts, mut queues) =
            session.ask(|client| anyhow::Ok((client.status()?, client.hosts()?, client.queues()?)))?;
        let head = status.cluster.filter(|cluster| !cluster.is_head).map(|cluster| cluster.head);
        if let Some(head) = head {
            // A name means this host's queue if it has one, and no name means the head's default.
            queues.iter_mut().for_each(|queue| queue.is_default = false);
            let mut of_head = Session::brief()?.at(head).ask(|client| client.queues())?;
            of_head.retain(|queue| queues.iter().all(|own| own.name != queue.name));
            queues.splice(..0, of_head.into_iter().map(|queue| QueueRow { host: Some(head.to_string()), ..queue }));
        }
        queues.retain(|queue| !queue.settings.contains_key("deliver-to"));
        Ok(Self { head: head.map_or(status.host.clone(), |head| head.to_string()), here: status.host, hosts, queues })
    }

    /// By name or alias, or else the default.
    pub(crate) fn queue(&self, name: Option<&str>) -> Option<&QueueRow> {
        let is_meant = |queue: &&QueueRow| {
            name.map_or(queue.is_default, |name| queue.name == name || queue.aliases.iter().any(|it| it == name))
        };
        self.queues.iter().find(is_meant)
    }

    /// By name, alias or pattern, of those that have a host like what follows an `@`.
    pub(crate) fn queues_like(&self, word: &str) -> Vec<&QueueRow> {
        let (name, host) = word.split_once('@').unwrap_or((word, "*"));
        let [pattern, hosts] = [name, host].map(wildmatch::WildMatch::new);
        let has_host = |queue: &&QueueRow| host == "*" || self.hosts_of(queue).any(|host| hosts.matches(&host.name));
        self.queues
            .iter()
            .filter(|queue| queue.aliases.iter().chain([&queue.name]).any(|name| pattern.matches(name)))
            .filter(has_host)
            .collect()
    }

    pub(crate) fn serves(&self, queue: &QueueRow, host: &HostRow) -> bool {
        let is_host = |name: &str| name.eq_ignore_ascii_case(&host.name);
        let own = queue.host.as_ref().unwrap_or(&self.here);
        match (queue.settings.get("hosts"), queue.settings.get("destinations")) {
            (Some(hosts), _) => items(hosts).any(|name| name.eq_ignore_ascii_case("all") || is_host(name)),
            (_, Some(queues)) => {
                items(queues).any(|queue| is_host(queue.split_once('@').map_or(own, |(_, host)| host)))
            }
            _ => is_host(own),
        }
    }

    pub(crate) fn hosts_of<'a>(&'a self, queue: &'a QueueRow) -> impl Iterator<Item = &'a HostRow> {
        self.hosts.iter().filter(|host| self.serves(queue, host))
    }

    /// Only this host's are known.
    pub(crate) fn vitals(&self, host: &HostRow) -> Option<Vitals> {
        (host.name == self.here).then(machine::vitals)?
    }

    /// The CPUs of the largest host that the job could go to, with which it is alone there.
    pub(crate) fn whole_host(&self, queue: Option<&str>, job: &JobOptions) -> Option<u32> {
        let suits = |host: &&HostRow| {
            let capacity = &host.standing.capacity;
            let is_of = |class: &String| *class == host.name || capacity.classes.contains(class);
            let is_known = |class: &&String| self.has_class(class);
            job.classes.iter().filter(is_known).all(is_of)
                && !job.not_classes.iter().any(is_of)
                && capacity.gpus.len() as f64 >= job.gpus.unwrap_or(0.0)
        };
        self.hosts_of(self.queue(queue)?)
            .filter(suits)
            .map(|host| host.standing.capacity.cpus)
            .max()
            .max(job.cpus)
            .filter(|cpus| *cpus > 0)
    }

    pub(crate) fn has_class(&self, name: &str) -> bool {
        self.hosts.iter().any(|host| host.name == name || host.standing.capacity.classes.contains(name))
    }
}

/// Of queues that would all do, the first that exists. If none does, the daemon will say so of the first.
pub(crate) fn first_known_queue(session: &mut Session, names: Vec<String>) -> Result<Option<String>> {
    if names.len() < 2 && !names.iter().any(|name| name.contains(['*', '?'])) {
        return Ok(names.into_iter().next());
    }
    let site = Site::read(session)?;
    let found = names.iter().find_map(|name| site.queues_like(name).into_iter().next());
    Ok(found.map(|queue| queue.name.clone()).or(names.into_iter().next()))
}

/// `max.time`, in milliseconds, or `default.memory`, in bytes.
pub(crate) fn amount(queue: &QueueRow, kind: &str, measure: Measure) -> Option<u64> {
    measure.parse(queue.settings.get(&format!("{kind}.{measure}"))?).ok().filter(|amount| *amount > 0)
}

pub(crate) fn set_queue(session: &mut Session, queue: &str, settings: &[(&str, bool)]) -> Result<()> {
    let edit =
        |(key, value): &(&str, bool)| (Section::Queue(queue.into()), Edit::Set((*key).into(), value.to_string()));
    let change = Reconfiguration { edits: settings.iter().map(edit).collect(), ..Reconfiguration::default() };
    let problems = session.ask(|client| client.reconfigure(&change))?.problems;
    problems.first().map_or(Ok(()), |problem| Err(Refusal::invalid(problem.to_string()).into()))
}
