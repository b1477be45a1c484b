//! How much is taken of each limit on a sum over jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use qyard_model::config::{Cap, Config, Per, Section};
use qyard_model::ledger::Job;
use qyard_model::{Demand, GroupId, Measure, QueueId, UserId};

/// All that decides which caps a job counts toward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Party {
    pub(crate) queue: QueueId,
    pub(crate) owner: UserId,
    pub(crate) group: GroupId,
    pub(crate) is_guest: bool,
}

impl Party {
    pub(crate) fn of(job: &Job) -> Self {
        Self { queue: job.queue, owner: job.owner, group: job.group, is_guest: job.id.is_guest() }
    }
}

/// One sum under a cap: that of a user, of a group, or of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tab {
    cap: u32,
    who: u32,
}

#[derive(Clone)]
pub(crate) struct Tabs {
    config: Arc<Config>,
    taken: BTreeMap<Tab, i64>,
}

fn tabs_of(config: &Config, party: Party) -> impl Iterator<Item = (Tab, &Cap)> {
    config.queues.get(&party.queue).into_iter().flat_map(|queue| &queue.caps).filter_map(move |&number| {
        let cap = &config.caps[number as usize];
        let who = match cap.per {
            Per::User => party.owner.0,
            Per::Group => party.group.0,
            Per::Total => 0,
        };
        // A guest's job counts toward the limit of its home, which may be this very host.
        let is_of_home = party.is_guest && cap.measure == Measure::Jobs && cap.over == Section::Site;
        (!is_of_home).then_some((Tab { cap: number, who }, cap))
    })
}

impl Tabs {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        Self { config, taken: BTreeMap::new() }
    }

    pub(crate) fn of(&self, party: Party) -> impl Iterator<Item = (Tab, &Cap)> {
        tabs_of(&self.config, party)
    }

    /// What a running task adds to each sum.
    pub(crate) fn charges(&self, party: Party, demand: &Demand) -> impl Iterator<Item = (Tab, i64)> {
        self.of(party).map(|(tab, cap)| (tab, cap.measure.booked_by(demand) as i64)).filter(|(_, amount)| *amount > 0)
    }

    pub(crate) fn cap(&self, tab: Tab) -> &Cap {
        &self.config.caps[tab.cap as usize]
    }

    pub(crate) fn taken(&self, tab: Tab) -> i64 {
        self.taken.get(&tab).copied().unwrap_or(0)
    }

    /// Below zero when running jobs outlast a cut in the cap.
    pub(crate) fn room(&self, tab: Tab) -> i64 {
        self.cap(tab).most as i64 - self.taken(tab)
    }

    pub(crate) fn describe(&self, tab: Tab) -> String {
        let cap = self.cap(tab);
        let taken = cap.measure.describe(self.taken(tab).unsigned_abs());
        format!("{cap}, with {taken} {}", if cap.is_of_cluster { "in use" } else { "now" })
    }

    /// The narrowest that has no room for another task.
    pub(crate) fn first_full(&self, party: Party, demand: &Demand) -> Option<Tab> {
        self.charges(party, demand).find(|(tab, amount)| *amount > self.room(*tab)).map(|(tab, _)| tab)
    }

    pub(crate) fn count_task(&mut self, party: Party, demand: &Demand, sign: i64) {
        self.add(party, |measure| sign * measure.booked_by(demand) as i64);
    }

    pub(crate) fn count_job(&mut self, party: Party, sign: i64) {
        self.add(party, |measure| sign * i64::from(*measure == Measure::Jobs));
    }

    fn add(&mut self, party: Party, amount: impl Fn(&Measure) -> i64) {
        for (tab, cap) in tabs_of(&self.config, party) {
            let taken = self.taken.entry(tab).or_default();
            *taken = taken.saturating_add(amount(&cap.measure));
        }
    }
}
