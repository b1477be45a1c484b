//! A machine as a member of the cluster, and the roster that makes it one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use qyard_core::{Core, Effect};
use qyard_model::cluster::KnownHost;
use qyard_model::{HostId, JobId, Time};

use super::guests::Origin;
use super::{Cluster, DAWN, Flaw, HEAD, Seat, layout};
use crate::Fault;
use crate::machine::Machine;

pub(super) struct Host {
    pub(super) id: HostId,
    pub(super) incarnation: i64,
    pub(super) machine: Machine,
    /// The latest that its clock has shown, as it may be set back.
    pub(super) latest: Time,
    /// Its own copy, which may be behind the head's.
    pub(super) roster: BTreeMap<HostId, KnownHost>,
    /// Only hosts on the same side reach each other.
    pub(super) is_cut_off: bool,
    pub(super) origins: BTreeMap<JobId, Origin>,
    /// Guests whose files are being fetched, and those that must not start as theirs have not come.
    pub(super) fetching: BTreeSet<JobId>,
    pub(super) lacking_files: BTreeSet<JobId>,
}

impl Host {
    /// Turns a real id into the one that this host's core uses, and back.
    pub(super) fn translate(&self, id: HostId) -> HostId {
        match id {
            HostId::HERE => self.id,
            id if id == self.id => HostId::HERE,
            id => id,
        }
    }

    fn known_hosts(&self) -> BTreeMap<HostId, KnownHost> {
        self.roster.iter().map(|(id, known)| (self.translate(*id), known.clone())).collect()
    }

    pub(super) fn restart(&mut self, fault: Fault, is_repaired: bool) {
        let (now, hosts) = (self.machine.now, self.known_hosts());
        self.fetching.clear();
        self.machine.strike(fault, |core: &mut Core| {
            core.set_incarnation(self.incarnation);
            if is_repaired {
                core.doubt_the_past();
            }
            core.set_hosts(now, &hosts);
        });
    }

    fn take_roster(&mut self, roster: BTreeMap<HostId, KnownHost>) {
        if self.roster != roster {
            self.roster = roster;
            let (now, hosts) = (self.machine.now, self.known_hosts());
            self.machine.input().set_hosts(now, &hosts);
        }
    }
}

impl Cluster {
    /// With an empty store, and a new id unless it is given one.
    pub(super) fn install(&mut self, seat: Seat, id: Option<HostId>) -> Host {
        self.installations += 1;
        let (id, incarnation) = (id.unwrap_or(HostId(self.installations)), self.installations.into());
        let (capacity, site) = self.layout.furnish(&mut self.rng, seat);
        let skew = Duration::from_millis(self.rng.choice([0, 0, 20, 1500, 600_000]).unwrap_or(0));
        let now = self.hosts.get(HEAD).map_or(DAWN, |head| head.machine.now);
        let mut machine =
            Machine::new(self.rng.fork(), if self.rng.bool() { now + skew } else { now - skew }, capacity, site);
        machine.input().set_incarnation(incarnation);
        if self.flaw == Some(Flaw::HostAnswersBeforeCommit) {
            machine.is_hasty_with = |effect| matches!(effect, Effect::ToHome(..));
        }
        let (roster, is_cut_off, origins, fetching, lacking_files) = Default::default();
        Host { id, incarnation, latest: machine.now, machine, roster, is_cut_off, origins, fetching, lacking_files }
    }

    pub(super) fn edit_roster(&mut self, edit: impl FnOnce(&mut BTreeMap<HostId, KnownHost>)) {
        let mut roster = self.hosts[HEAD].roster.clone();
        edit(&mut roster);
        self.give_roster(HEAD, roster);
    }

    /// In place of any host that had its name.
    pub(super) fn enrol(&mut self, seat: Seat) {
        let (id, name) = (self.hosts[seat].id, layout::name(seat));
        self.edit_roster(|roster| {
            roster.retain(|_, known| known.name != name);
            roster.insert(id, KnownHost { name, is_head: seat == HEAD, drained: None });
        });
    }

    pub(super) fn set_drained(&mut self, host: HostId, why: Option<String>) {
        self.edit_roster(|roster| _ = roster.entry(host).and_modify(|known| known.drained = why));
    }

    pub(super) fn copy_roster(&mut self, seat: Seat) {
        if self.hosts[seat].roster != self.hosts[HEAD].roster {
            self.give_roster(seat, self.hosts[HEAD].roster.clone());
        }
    }

    pub(super) fn give_roster(&mut self, seat: Seat, roster: BTreeMap<HostId, KnownHost>) {
        let host = &mut self.hosts[seat];
        host.take_roster(roster);
        self.links.retain(|(from, to), _| *from != host.id || host.roster.contains_key(to));
    }

    pub(super) fn pass_time(&mut self, time: Duration) {
        for host in &mut self.hosts {
            host.machine.now = host.machine.now + time;
            host.latest = host.latest.max(host.machine.now);
        }
    }
}
