//! What goes wrong with hosts and connections.

use std::time::Duration;

use fastrand::Rng;
use qyard_model::HostId;

use super::link::Link;
use super::{Cluster, HEAD, Seat};
use crate::Fault;

#[derive(Clone, Copy)]
enum Blow {
    OnMachine(Fault),
    /// The daemon starts again, and cannot vouch for its store.
    Repair,
    ReinstallUnderNewId,
    ReinstallUnderSameId,
    BrokenConnection,
    Partition,
    ClockStep,
    Drain,
    FailingLaunches,
    Halt,
}

/// The more often one is named, the more often it strikes.
const BLOWS: [&[Blow]; 12] = [
    &[Blow::OnMachine(Fault::DaemonKilled); 6],
    &[Blow::OnMachine(Fault::PowerLoss); 2],
    &[Blow::OnMachine(Fault::ShepherdKilled); 2],
    &[Blow::Repair],
    &[Blow::ReinstallUnderNewId],
    &[Blow::ReinstallUnderSameId],
    &[Blow::BrokenConnection; 8],
    &[Blow::Partition; 3],
    &[Blow::ClockStep],
    &[Blow::Drain; 2],
    &[Blow::FailingLaunches],
    &[Blow::Halt],
];

#[derive(Default)]
pub(super) struct Weather {
    blows: Vec<Blow>,
    /// For every thousand messages.
    pub(super) mishaps: u32,
    pub(super) is_calm: bool,
}

impl Weather {
    pub(super) fn new(rng: &mut Rng) -> Self {
        let blows = BLOWS.into_iter().filter(|_| rng.bool()).flatten().copied().collect();
        Self { blows, mishaps: [0, 10, 40, 150][rng.usize(..4)], is_calm: false }
    }

    /// All that it takes to show a flaw in the hand-over, with nothing that would excuse a lost task.
    pub(super) fn only_kills() -> Self {
        Self { blows: vec![Blow::OnMachine(Fault::DaemonKilled)], ..Self::default() }
    }

    pub(super) fn calm() -> Self {
        Self { is_calm: true, ..Self::default() }
    }
}

impl Cluster {
    pub(super) fn strike(&mut self, seat: Seat) {
        let Some(blow) = self.rng.choice(&self.weather.blows).copied() else { return };
        let (id, is_on) = (self.hosts[seat].id, self.rng.bool());
        let machine = &mut self.hosts[seat].machine;
        match blow {
            Blow::OnMachine(Fault::ShepherdKilled) => machine.strike(Fault::ShepherdKilled, |_| {}),
            Blow::OnMachine(fault) => self.restart(seat, fault, false),
            Blow::Repair => self.restart(seat, Fault::DaemonKilled, true),
            Blow::ReinstallUnderNewId if seat == HEAD => {}
            Blow::ReinstallUnderNewId => self.reinstall(seat, None),
            Blow::ReinstallUnderSameId => self.reinstall(seat, Some(id)),
            Blow::BrokenConnection => {
                let other = self.hosts[self.rng.usize(..self.hosts.len())].id;
                self.cut_links(|ends, _| ends == (id, other));
            }
            Blow::Partition => {
                self.hosts[seat].is_cut_off = is_on;
                let is_apart = |host: &&super::Host| host.is_cut_off != is_on;
                let apart: Vec<_> = self.hosts.iter().filter(is_apart).map(|host| host.id).collect();
                self.cut_links(|ends, _| apart.iter().any(|other| ends == (id, *other) || ends == (*other, id)));
            }
            Blow::ClockStep => {
                let step = Duration::from_millis(self.rng.u64(..5000));
                machine.now = if is_on { machine.now + step } else { machine.now - step };
            }
            Blow::Drain => self.set_drained(id, is_on.then(|| "for repairs".into())),
            Blow::FailingLaunches => machine.fails_every_launch = is_on,
            Blow::Halt => machine.input().halt(is_on.then(|| "its disk is full".into())),
        }
    }

    pub(super) fn cut_links(&mut self, is_hit: impl Fn((HostId, HostId), &Link) -> bool) {
        for (_, link) in self.links.iter_mut().filter(|(ends, link)| link.is_up && is_hit(**ends, link)) {
            link.cut(&mut self.rng, self.weather.mishaps > 0);
        }
    }

    /// Its daemon forgets them all.
    fn drop_links_of(&mut self, id: HostId) {
        self.cut_links(|(home, host), _| home == id || host == id);
        for ((home, host), link) in &mut self.links {
            link.is_wanted &= *home != id || link.is_call_assumed;
            link.seems_up_to_home &= *home != id;
            link.seems_up_to_host &= *host != id;
        }
    }

    fn restart(&mut self, seat: Seat, fault: Fault, is_repaired: bool) {
        self.may_have_lost |= is_repaired || fault == Fault::PowerLoss;
        self.drop_links_of(self.hosts[seat].id);
        self.hosts[seat].restart(fault, is_repaired);
    }

    fn reinstall(&mut self, seat: Seat, id: Option<HostId>) {
        self.may_have_lost = true;
        let new = self.install(seat, id);
        let old = std::mem::replace(&mut self.hosts[seat], new);
        self.reached.add("reinstalled while running", old.machine.running().count());
        self.drop_links_of(old.id);
        for (_, link) in self.links.iter_mut().filter(|((home, host), _)| [*home, *host].contains(&old.id)) {
            (link.to_home, link.to_host) = Default::default();
        }
        self.hosts.iter_mut().for_each(|home| home.machine.truth.lose_host(old.id));
        if id.is_none() {
            self.enrol(seat);
            return self.copy_roster(seat);
        }
        // Only a call from the new home tells a host that the guests of the old one are orphans.
        for host in old.roster.keys() {
            let link = self.link(old.id, *host);
            (link.is_wanted, link.is_call_assumed) = (true, true);
        }
        self.give_roster(seat, old.roster);
    }
}
