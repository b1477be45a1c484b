//! Hosts coming and going: the roster, connections, and what silence means for their tasks.

use std::collections::{BTreeMap, BTreeSet};

use qyard_model::cluster::KnownHost;
use qyard_model::custody::{Busyness, Cause, CustodyChange, Load, ToHost};
use qyard_model::ledger::{Change, Scope};
use qyard_model::{HostId, Refusal, ShepherdId, Tasks, Time, api::EventKind};

use super::rooms::Contact;
use crate::{Command, Core, Effect};

impl Core {
    /// All the hosts that there are, with this one as `HostId::HERE`. The tasks of any other are lost.
    pub fn set_hosts(&mut self, now: Time, hosts: &BTreeMap<HostId, KnownHost>) {
        let gone: Vec<_> =
            self.lanes.rooms.iter().map(|(host, _)| host).filter(|host| !hosts.contains_key(host)).collect();
        for &host in &gone {
            self.host_lost_contact(host);
            for lane in self.lanes_on(host) {
                self.returned(now, lane, &[Tasks::ALL], Cause::Lost);
            }
        }
        self.tend_consignments(now);
        gone.into_iter().for_each(|host| self.lanes.rooms.remove(host));
        for (&host, known) in hosts {
            let is_new = self.lanes.rooms.get(host).is_none_or(|room| room.name != known.name);
            self.lanes.rooms.update(host, |room| {
                (room.name, room.key) = (known.name.clone(), known.name.to_ascii_lowercase());
                (room.is_head, room.drained) = (known.is_head, known.drained.clone());
            });
            if is_new {
                self.survey(host);
            }
        }
        self.lanes.rooms.by_key = self.lanes.rooms.iter().map(|(host, room)| (room.key.clone(), host)).collect();
        self.know_homes(now, hosts);
        self.dial_all_needed();
        self.home.forwarder.has_news = true;
    }

    pub(crate) fn configure_home(&mut self) {
        for host in Vec::from_iter(self.lanes.rooms.iter().map(|(host, _)| host)) {
            self.survey(host);
            // What was sent ahead would start on the old terms.
            for lane in self.lanes_on(host) {
                self.lanes.custody_mut(lane).next = None;
                if self.lanes[lane].tasks > 1 {
                    self.recall(lane);
                }
            }
        }
        self.dial_all_needed();
        self.home.forwarder.reset_lines();
    }

    fn dial_all_needed(&mut self) {
        let (config, rooms) = (self.config.clone(), &self.lanes.rooms);
        let destinations =
            config.queues.values().filter_map(|queue| queue.forwarding()).flat_map(|it| &it.destinations);
        let mut named: BTreeSet<_> = destinations.filter_map(|to| self.host_of(to.host.as_deref())).collect();
        let group = &config.cluster.machine_group;
        let asked = if self.is_scheduler_host() { group.len() } else { 1 };
        named.extend(group.iter().take(asked).filter_map(|name| self.host_of(Some(name))));
        let spreads: Vec<_> = config.queues.values().filter_map(|queue| queue.spread.as_ref()).collect();
        let is_head = rooms.get(HostId::HERE).is_some_and(|here| here.is_head);
        let needed = rooms.iter().filter(|(host, room)| {
            is_head
                || named.contains(host)
                || !room.lanes.is_empty()
                || spreads.iter().any(|spread| room.serves(spread))
        });
        needed.map(|(host, _)| host).collect::<Vec<_>>().into_iter().for_each(|host| self.dial(host));
    }

    pub(super) fn dial(&mut self, host: HostId) {
        if self.lanes.rooms.get(host).is_some_and(|room| room.contact == Contact::Unwanted) {
            self.lanes.rooms.update(host, |room| room.contact = Contact::Dialling);
            self.effects.push(Effect::Dial(host));
        }
    }

    /// By its name in lower case, or this one.
    pub(super) fn host_of(&self, key: Option<&str>) -> Option<HostId> {
        key.map_or(Some(HostId::HERE), |key| self.lanes.rooms.by_key.get(key).copied())
    }

    pub(crate) fn host_name(&self, host: HostId) -> &str {
        self.lanes.rooms.get(host).map_or("unknown", |room| &room.name)
    }

    /// What follows the number in the ids of that home's jobs.
    pub(crate) fn id_suffix(&self, home: HostId) -> String {
        let in_cluster = self.guests.is_in_cluster;
        let room = self.lanes.rooms.get(home).filter(|room| in_cluster && !room.is_head);
        room.map(|room| format!(".{}", room.name)).unwrap_or_default()
    }

    fn is_scheduler_host(&self) -> bool {
        self.config.cluster.machine_group.first().is_some_and(|name| self.host_of(Some(name)) == Some(HostId::HERE))
    }

    /// What the scheduler host of a machine group passes on.
    pub(crate) fn group_loads(&self) -> Vec<(String, Busyness)> {
        let group = self.config.cluster.machine_group.iter().filter(|_| self.is_scheduler_host());
        let rooms = group.filter_map(|name| self.lanes.rooms.get(self.host_of(Some(name))?));
        rooms.filter(|room| room.is_open()).map(|room| (room.key.clone(), room.busyness)).collect()
    }

    fn lanes_on(&self, host: HostId) -> Vec<ShepherdId> {
        self.lanes.on_host(host).map(|(lane, _)| lane).collect()
    }

    /// The connection has ended, or could not be made.
    pub fn host_lost_contact(&mut self, host: HostId) {
        if self.lanes.rooms.get(host).is_none_or(|room| room.contact == Contact::Silent) {
            return;
        }
        self.lanes.rooms.update(host, |room| (room.contact, room.load) = (Contact::Silent, None));
        for lane in self.lanes_on(host) {
            let job = self.lanes.custody_mut(lane).job;
            self.home.silent.insert((job, lane));
            self.route_taken(job, lane);
            self.review_if_kept(job);
        }
    }

    pub(super) fn greeted(&mut self, host: HostId, incarnation: i64, last_lane: ShepherdId) {
        let Some(known) = self.lanes.rooms.get(host).map(|room| room.record.incarnation) else { return };
        // It can have heard of a number that is yet to be given only if this store was put back.
        let is_behind = last_lane.0 > self.home.last_lane;
        self.home.last_lane = self.home.last_lane.max(last_lane.0.min(i64::MAX / 2));
        self.lanes
            .rooms
            .update(host, |room| (room.contact, room.record.incarnation) = (Contact::Up, Some(incarnation)));
        if known != Some(incarnation) {
            self.record_host(host);
        }
        let open = self.lanes_on(host);
        for &lane in &open {
            if is_behind || known != Some(incarnation) {
                self.doubt(lane);
            }
            self.inquire(lane);
            // A command may have been committed and never sent.
            self.spans_held_by(lane).into_iter().for_each(|span| self.steer(span));
            let job = self.lanes.custody_mut(lane).job;
            self.home.silent.remove(&(job, lane));
            self.review_if_kept(job);
        }
        self.effects.push(Effect::ToHost(host, ToHost::DoneUpTo { last: ShepherdId(self.home.last_lane), open }));
    }

    pub(super) fn take_load(&mut self, host: HostId, load: Load) {
        let Some(room) = self.lanes.rooms.get(host) else { return };
        let (was_open, is_resized) = (room.is_open(), room.record.capacity.as_ref() != Some(&load.capacity));
        self.effects
            .extend(load.failing.clone().filter(|_| room.drained.is_none()).map(|why| Effect::Drain(host, why)));
        self.lanes
            .rooms
            .update(host, |room| (room.record.capacity, room.load) = (Some(load.capacity.clone()), Some(load)));
        if is_resized {
            self.record_host(host);
        }
        self.survey(host);
        self.home.forwarder.has_news |= is_resized || !was_open;
    }

    fn record_host(&mut self, host: HostId) {
        let record = self.lanes.rooms.get(host).map(|room| Box::new(room.record.clone()));
        self.changes.extend(record.map(|record| Change::Custody(CustodyChange::Host(host, record))));
    }

    pub(super) fn review_if_kept(&mut self, job: qyard_model::JobId) {
        if self.jobs.contains_key(&job) {
            self.review(job);
        }
    }

    pub(super) fn doubt(&mut self, lane: ShepherdId) {
        self.lanes.custody_mut(lane).is_doubted = true;
        self.home.dirty_lanes.insert(lane);
    }

    pub(crate) fn is_silent(&self, lane: ShepherdId) -> bool {
        self.lanes.custody(lane).is_some_and(|custody| self.home.silent.contains(&(custody.job, lane)))
    }

    /// For a command whose unstarted tasks are with silent hosts. A cancel is kept for when they answer.
    /// Says whether one was, and what the command could not reach.
    pub(crate) fn leave_word(&mut self, now: Time, command: &Command, scope: &Scope) -> (bool, Option<Refusal>) {
        if self.home.silent_lane(scope.job).is_none() || matches!(command, Command::Release | Command::Resume) {
            return (false, None);
        }
        let mut counts = BTreeMap::<ShepherdId, u32>::new();
        self.grants_within(scope).for_each(|(lane, tasks)| *counts.entry(lane).or_default() += tasks.count());
        let (mut is_marked, mut refusal) = (false, None);
        for (lane, count) in counts {
            let is_whole = count == self.lanes[lane].tasks || scope.is_whole();
            let custody = self.lanes.custody_mut(lane);
            let (job, host) = (scope.job, custody.host);
            if is_whole && matches!(command, Command::Cancel) {
                (custody.is_unwanted, is_marked) = (true, true);
                self.home.dirty_lanes.insert(lane);
            } else {
                let host = self.host_name(host);
                refusal = Some(Refusal::conflict(format!(
                    "tasks of job {job} are with host {host}, which is out of contact, and may start there as they were"
                )));
            }
        }
        if is_marked {
            self.note(
                now,
                scope.job,
                EventKind::CancelRequested,
                None,
                Some("for a host that is out of contact".into()),
            );
        }
        (is_marked, refusal)
    }
}
