//! What a home knows of each host, and of the room that its cluster queues have there.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::api::{HostStanding, HostState};
use qyard_model::config::Spread;
use qyard_model::custody::{Busyness, HostRecord, Load};
use qyard_model::{Allocation, HostId, ShepherdId, Time};

use crate::Core;
use crate::pool::Pool;
use crate::ready::Shape;

/// A host that had no room for a job after all is not offered its like for this long, or until a task ends there.
const BUSY_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contact {
    Unwanted,
    /// The first attempt to reach it has yet to succeed or fail.
    Dialling,
    Up,
    Silent,
}

pub(crate) struct Room {
    pub(super) name: String,
    /// As the configuration has it: in lower case.
    pub(super) key: String,
    pub(super) is_head: bool,
    pub(super) drained: Option<String>,
    pub(super) record: HostRecord,
    pub(super) contact: Contact,
    /// `None` until it has been heard on this connection.
    pub(crate) load: Option<Load>,
    pub(super) busyness: Busyness,
    pub(super) group: Vec<(String, Busyness)>,
    /// With its name as a class, and with the cluster's resources.
    pub(super) whole: Pool,
    /// What would be free without this home's consignments.
    pub(super) within_reach: Pool,
    pub(crate) free: Pool,
    pub(crate) lanes: BTreeSet<ShepherdId>,
    pub(super) busy_for: BTreeMap<Shape, String>,
    /// From an offer to its answer.
    pub(super) turnaround: Duration,
}

impl Default for Room {
    fn default() -> Self {
        let (name, key, is_head, drained, record, load, busyness, group) = Default::default();
        let (lanes, busy_for, turnaround) = Default::default();
        let (contact, [whole, within_reach, free]) = (Contact::Unwanted, [(); 3].map(|()| Pool::new(Arc::default())));
        Self {
            name,
            key,
            is_head,
            drained,
            record,
            contact,
            load,
            busyness,
            group,
            whole,
            within_reach,
            free,
            lanes,
            busy_for,
            turnaround,
        }
    }
}

impl Room {
    /// Why it is offered nothing, if that is so.
    pub(super) fn hindrance(&self) -> Option<String> {
        let trouble = self.load.as_ref().and_then(|load| load.failing.as_ref().or(load.trouble.as_ref()));
        match self.drained.as_ref().or(trouble) {
            _ if self.is_open() => None,
            Some(why) if self.contact == Contact::Up => Some(format!("host {} is draining: {why}", self.name)),
            _ => Some(format!("host {} is out of contact", self.name)),
        }
    }

    pub(super) fn is_open(&self) -> bool {
        let is_well = |load: &Load| load.trouble.is_none() && load.failing.is_none();
        self.contact == Contact::Up && self.drained.is_none() && self.load.as_ref().is_some_and(is_well)
    }

    /// It is about to be heard from, or to be found silent.
    pub(super) fn is_awaited(&self) -> bool {
        self.contact == Contact::Dialling || (self.contact == Contact::Up && self.load.is_none())
    }

    pub(super) fn serves(&self, spread: &Spread) -> bool {
        spread.hosts.as_ref().is_none_or(|hosts| hosts.contains(&self.key))
    }

    fn place_in_line(&self, host: HostId) -> Option<(Reverse<i64>, HostId)> {
        self.is_open().then_some((Reverse(self.free.cpus), host))
    }
}

#[derive(Default)]
pub(crate) struct Rooms {
    rooms: BTreeMap<HostId, Room>,
    /// The open ones, from the one with the most free CPUs.
    by_free: BTreeSet<(Reverse<i64>, HostId)>,
    pub(super) by_key: BTreeMap<String, HostId>,
    busy_until: BTreeSet<(Time, HostId)>,
    /// Since the last pass.
    pub(crate) has_changed: bool,
}

impl Rooms {
    pub(crate) fn get(&self, host: HostId) -> Option<&Room> {
        self.rooms.get(&host)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (HostId, &Room)> {
        self.rooms.iter().map(|(host, room)| (*host, room))
    }

    /// The open ones that have at least so many, from the one with the most.
    pub(crate) fn with_free_cpus(&self, cpus: i64) -> impl Iterator<Item = (HostId, &Room)> {
        self.by_free.iter().take_while(move |(free, _)| free.0 >= cpus).map(|(_, host)| (*host, &self.rooms[host]))
    }

    /// Every change to a room passes through here, which makes it if need be.
    pub(crate) fn update(&mut self, host: HostId, change: impl FnOnce(&mut Room)) {
        let room = self.rooms.entry(host).or_default();
        let before = room.place_in_line(host);
        change(room);
        if before != room.place_in_line(host) {
            before.iter().for_each(|old| _ = self.by_free.remove(old));
            self.by_free.extend(room.place_in_line(host));
        }
        self.has_changed = true;
    }

    /// It has no consignments by now.
    pub(super) fn remove(&mut self, host: HostId) {
        self.update(host, |room| room.contact = Contact::Silent);
        self.rooms.remove(&host);
    }

    pub(super) fn note_busy(&mut self, now: Time, host: HostId, shape: Shape, why: String) {
        if self.rooms[&host].busy_for.is_empty() {
            self.busy_until.insert((now + BUSY_FOR, host));
        }
        self.update(host, |room| _ = room.busy_for.insert(shape, why));
    }

    pub(super) fn forget_busy(&mut self, host: HostId) {
        if self.get(host).is_some_and(|room| !room.busy_for.is_empty()) {
            self.update(host, |room| room.busy_for.clear());
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.busy_until.first().map(|(at, _)| *at)
    }

    pub(super) fn keep_time(&mut self, now: Time) {
        while let Some((_, host)) = self.busy_until.first().copied().filter(|(at, _)| *at <= now) {
            self.busy_until.pop_first();
            self.forget_busy(host);
        }
    }
}

impl Core {
    /// Counts the host's room afresh, from its capacity, the consignments and its other work.
    pub(super) fn survey(&mut self, host: HostId) {
        let Some(room) = self.lanes.rooms.get(host) else { return };
        let mut capacity = room.record.capacity.clone().unwrap_or_default();
        capacity.classes.extend([room.name.clone(), room.key.clone()]);
        for (name, count) in &self.config.cluster.resources {
            capacity.resources.entry(name.clone()).or_insert(*count);
        }
        let whole = Pool::new(Arc::new(capacity));
        let (mut free, mut within_reach) = (whole.clone(), whole.clone());
        self.lanes
            .on_host(host)
            .filter_map(|(_, lane)| lane.booked())
            .for_each(|booking| free.take(&booking.allocation));
        // Which cards and processors anything has is the host's business, so here they only have to add up.
        for demand in room.load.iter().flat_map(|load| &load.others) {
            let placed = free.place(demand).unwrap_or(Allocation { demand: demand.clone(), ..Allocation::default() });
            free.take(&placed);
            within_reach.take(&placed);
        }
        self.lanes.rooms.update(host, |room| {
            (room.whole, room.within_reach, room.free, room.busy_for) = (whole, within_reach, free, BTreeMap::new())
        });
    }

    pub fn host_standings(&self) -> BTreeMap<HostId, HostStanding> {
        let standing = |(host, room): (HostId, &Room)| {
            let state = match room.contact {
                _ if room.is_open() => HostState::Up,
                Contact::Up if room.load.is_some() => HostState::Draining,
                _ => HostState::Unreachable,
            };
            let trouble = room.load.as_ref().and_then(|load| load.failing.clone().or(load.trouble.clone()));
            let (capacity, mut free) = (room.record.capacity.clone().unwrap_or_default(), room.free.free());
            free.resources.retain(|name, _| capacity.resources.contains_key(name));
            let standing = HostStanding {
                state,
                reason: room.drained.clone().or(trouble),
                cpus_in_use: (room.whole.cpus - room.free.cpus) as u32,
                tasks: self.lanes.on_host(host).map(|(_, lane)| u64::from(lane.tasks)).sum(),
                capacity,
                free,
            };
            (host, standing)
        };
        self.lanes.rooms.iter().map(standing).collect()
    }
}
