//! Several machines, each the home of its users' jobs and the custodian of others', on a network that cannot be trusted.
//!
//! All is drawn from the seed, down to which kinds of fault a run has: some bugs show only when the others are absent.

mod calm;
mod faults;
mod guests;
mod host;
mod layout;
mod link;
mod network;
mod storm;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use qyard_model::{HostId, Time};

use crate::{Verdict, promise};
use faults::Weather;
use host::Host;
use layout::Layout;
use link::Link;

/// A way to break the hand-over on purpose, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    HostAnswersBeforeCommit,
    HomeTakesSilenceForNo,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub steps: u32,
    pub flaw: Option<Flaw>,
}

/// How often a run took each path, so that tests can tell that it was not idle.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reached(pub BTreeMap<&'static str, usize>);

impl Reached {
    pub fn add(&mut self, path: &'static str, count: usize) {
        *self.0.entry(path).or_default() += count;
    }

    fn note(&mut self, path: &'static str) {
        self.add(path, 1);
    }
}

impl Scenario {
    /// Returns the first promise that was broken, if any was.
    pub fn run(self) -> Result<Reached, String> {
        let run = catch_unwind(AssertUnwindSafe(|| Cluster::new(self).run(self.steps)));
        run.unwrap_or_else(|_| Err("it panicked".into())).map_err(|broken| format!("{broken}, in {self:?}"))
    }
}

/// A host's place in the cluster, which one that is reinstalled keeps.
type Seat = usize;

const HEAD: Seat = 0;
/// It has room for any job and turns none down for good, so every job of the cluster queue can end.
const LARGEST: Seat = 1;

/// Late enough for any clock to be behind it.
const DAWN: Time = Time(1_000_000_000);

struct Cluster {
    rng: Rng,
    flaw: Option<Flaw>,
    layout: Layout,
    weather: Weather,
    hosts: Vec<Host>,
    /// From a home to a host.
    links: BTreeMap<(HostId, HostId), Link>,
    installations: u32,
    /// Whether anything has happened that may end a task as lost with its host.
    may_have_lost: bool,
    reached: Reached,
}

impl Cluster {
    fn new(Scenario { seed, flaw, .. }: Scenario) -> Self {
        let mut rng = Rng::with_seed(seed);
        let layout = Layout::new(&mut rng);
        let weather = if flaw.is_some() { Weather::only_kills() } else { Weather::new(&mut rng) };
        let (hosts, links, installations, may_have_lost, reached) = Default::default();
        let mut cluster = Self { rng, flaw, layout, weather, hosts, links, installations, may_have_lost, reached };
        for seat in 0..cluster.layout.seats {
            let host = cluster.install(seat, None);
            cluster.hosts.push(host);
        }
        (0..cluster.layout.seats).for_each(|seat| cluster.enrol(seat));
        (0..cluster.layout.seats).for_each(|seat| cluster.copy_roster(seat));
        cluster
    }

    fn run(mut self, steps: u32) -> Verdict<Reached> {
        (0..steps).try_for_each(|_| self.step())?;
        self.calm_down()?;
        for Host { machine, .. } in &self.hosts {
            let lost = machine.truth.audit(&machine.store)?;
            promise!(lost == 0 || self.may_have_lost, "{lost} attempts ended as lost, and no host lost anything");
            self.reached.add("lost with a host", lost);
            self.reached.add("routing loop", machine.summary.routing_loops);
            self.reached.add("command out of contact", machine.summary.out_of_contact);
        }
        Ok(self.reached)
    }

    fn seat_of(&self, id: HostId) -> Option<Seat> {
        self.hosts.iter().position(|host| host.id == id)
    }
}
