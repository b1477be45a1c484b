//! A random configuration, and a count of what runs against its limits that owes nothing to the core's own.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use qyard_model::config::{Config, Document, Edit, Section};
use qyard_model::{Account, Allocation, GroupId, QueueId, UserId};

use crate::{Verdict, promise};

const BATCH_QUEUES: [&str; 3] = ["batch", "other", "third"];
const COMPLEX: [&str; 2] = ["other", "third"];

/// Where and for whom a task was granted.
pub(crate) type Party = (QueueId, UserId, GroupId);

#[derive(Clone, Debug)]
struct Limit {
    over: Section,
    per: &'static str,
    measure: &'static str,
    most: u64,
}

pub(crate) struct Site {
    limits: Vec<Limit>,
    document: Document,
    /// The queues that users name, some of them more than once.
    pub(crate) entrances: Vec<&'static str>,
    pub(crate) config: Arc<Config>,
}

pub(crate) fn account(user: u32) -> Arc<Account> {
    let group = GroupId(user / 2);
    Arc::new(Account { name: format!("user{user}"), ..Account::nameless(UserId(user), group) })
}

impl Site {
    pub(crate) fn new(rng: &mut Rng, has_limits: bool) -> Self {
        let mut document = Document::default();
        let queue = |name: &str| Section::Queue(name.into());
        let sections = BATCH_QUEUES.map(queue).into_iter().chain([Section::Complex("both".into()), Section::Site]);
        let sections: Vec<_> = sections.collect();
        let mut edit = |section: &Section, edit| drop(document.edit(section, &edit).expect("a sound edit"));
        sections[..4].iter().chain([&queue("pipe")]).for_each(|section| edit(section, Edit::Create));
        let mut set = |section: &Section, key: &str, text: String| edit(section, Edit::Set(key.into(), text));
        set(&sections[3], "queues", COMPLEX.join(","));
        set(&queue("other"), "priority", rng.i32(-1..=1).to_string());
        set(&queue("other"), "max.cpus", "2".into());
        set(&queue("other"), "total.jobs", rng.u32(1..6).to_string());
        set(&queue("third"), "deny", "user3".into());
        set(&queue("pipe"), "destinations", "other,third".into());
        set(&queue("pipe"), "retry-every", "300ms".into());
        set(&queue("pipe"), "lifetime", "2s".into());

        let mut limits = BTreeMap::new();
        for _ in 0..if has_limits { rng.u8(..7) } else { 0 } {
            let (over, per) = (sections[rng.usize(..5)].clone(), ["total", "per-user", "per-group"][rng.usize(..3)]);
            let (measure, most) = (["running", "cpus", "resource.licence"][rng.usize(..3)], rng.u64(1..=4));
            set(&over, &format!("{per}.{measure}"), most.to_string());
            limits.insert((over.clone(), per, measure), Limit { over, per, measure, most });
        }
        let config = Config::read(&document, Default::default(), false).expect("a sound configuration");
        let entrances = vec!["batch", "batch", "batch", "other", "third", "pipe"];
        Self { limits: limits.into_values().collect(), document, entrances, config: Arc::new(config) }
    }

    /// Makes the queue if need be, and without one sets a key of the site. It counts from the next `read`.
    pub(crate) fn set(&mut self, queue: Option<&str>, key: &str, text: impl ToString) {
        let table = match queue {
            Some(name) => self.document.queues.entry(name.into()).or_default(),
            None => &mut self.document.site,
        };
        table.insert(key.into(), text.to_string());
    }

    pub(crate) fn read(&mut self) {
        let config = Config::read(&self.document, self.config.queue_names.clone(), false);
        self.config = Arc::new(config.expect("a sound configuration"));
    }

    pub(crate) fn some_queue(&self, rng: &mut Rng) -> QueueId {
        self.config.find_queue(rng.choice(&self.entrances).copied()).expect("the queue exists")
    }

    /// Pauses one queue or none, and resumes the rest.
    pub(crate) fn pause(&mut self, paused: Option<QueueId>) {
        let paused = paused.map(|queue| self.config.queue_names.name(queue));
        for (name, table) in &mut self.document.queues {
            table.insert("paused".into(), (paused == Some(name)).to_string());
        }
        self.read();
    }

    pub(crate) fn check_limits(&self, running: &[(Party, &Allocation)]) -> Verdict {
        for limit in &self.limits {
            let mut sums = BTreeMap::<u32, u64>::new();
            for ((queue, user, group), Allocation { demand, .. }) in running {
                let name = self.config.queue_names.name(*queue);
                promise!(BATCH_QUEUES.contains(&name), "a task runs in the queue {name}");
                promise!(name != "third" || user.0 != 3, "a task runs in a queue that denies its owner");
                let is_covered = match &limit.over {
                    Section::Queue(own) => own == name,
                    Section::Complex(_) => COMPLEX.contains(&name),
                    Section::Site => true,
                };
                let who = [("per-user", user.0), ("per-group", group.0)]
                    .iter()
                    .find(|(per, _)| *per == limit.per)
                    .map_or(0, |it| it.1);
                let amount = match limit.measure {
                    "running" => 1,
                    "cpus" => demand.cpus,
                    _ => demand.extras().resources.get("licence").copied().unwrap_or(0),
                };
                *sums.entry(who).or_default() += u64::from(amount) * u64::from(is_covered);
            }
            promise!(sums.values().all(|sum| *sum <= limit.most), "{limit:?} is passed by {running:?}");
        }
        Ok(())
    }
}
