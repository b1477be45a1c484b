//! Pipes that reach hosts: each task is offered to one destination after another, in the order of
//! the pipe's method, and never to the next before the last has said no.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use qyard_model::config::{Destination, Forwarding, Method};
use qyard_model::custody::{Busyness, Cause, Manner, ToHost};
use qyard_model::ledger::Job;
use qyard_model::{HostId, JobId, QueueId, ShepherdId, Time, UserId, limits};

use super::consignments::tame;
use crate::lineup::{Lineup, Rank};
use crate::{Core, Effect};

/// Of an array, no more tasks than this are with hosts at a time.
const MOST_LANES: usize = 1000;
/// Of a task's destinations, this many have their reason told.
const REFUSALS_TOLD: usize = 5;
/// Routes begun in one turn, which may all end without an offer.
const ROUTES_PER_TURN: usize = 1000;

#[derive(Default)]
pub(super) struct Line {
    waiting: Lineup,
    /// Jobs that a host has asked for, with that host.
    demanded: VecDeque<(JobId, HostId)>,
    /// Routes that are under way.
    open: u32,
    turns: usize,
    /// Least load found every host full.
    pub(super) paused_until: Option<Time>,
    loads: BTreeMap<HostId, Busyness>,
    loads_at: Option<Time>,
}

#[derive(Clone)]
struct Stop {
    to: Destination,
    /// The pipes that led here.
    via: Vec<String>,
}

/// The way of one task through its destinations.
pub(super) struct Route {
    pipe: QueueId,
    left: VecDeque<Stop>,
    asked: BTreeSet<String>,
    offer: Option<(ShepherdId, Stop)>,
    refusals: Vec<String>,
    /// The hosts that will ask for the job when they have room.
    busy: BTreeMap<HostId, Stop>,
}

pub(super) struct Backlogged {
    pub(super) until: Time,
    at: BTreeMap<HostId, Stop>,
}

impl Backlogged {
    pub(super) fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.at.keys().copied()
    }
}

#[derive(Default)]
pub(super) struct Forwarder {
    pub(super) lines: BTreeMap<QueueId, Line>,
    in_line: BTreeMap<JobId, (QueueId, Rank)>,
    routes: BTreeMap<JobId, Route>,
    pub(super) backlogged: BTreeMap<JobId, Backlogged>,
    backlog_ends: BTreeSet<(Time, JobId)>,
    /// Why no destination took the job.
    pub(super) reasons: BTreeMap<JobId, String>,
    /// A host has come, or the configuration has changed, so all that wait are offered again.
    pub(super) has_news: bool,
    is_unfinished: bool,
}

impl Forwarder {
    pub(super) fn deadline(&self) -> Option<Time> {
        let pauses = self.lines.values().filter_map(|line| line.paused_until);
        // Any time that has passed.
        pauses.chain(self.backlog_ends.first().map(|(at, _)| *at)).chain(self.is_unfinished.then_some(Time(1))).min()
    }

    /// For a new configuration, after which every job is reviewed.
    pub(super) fn reset_lines(&mut self) {
        self.lines.values_mut().for_each(|line| (line.paused_until, line.loads_at) = (None, None));
        self.has_news = true;
    }

    fn set_in_line(&mut self, job: JobId, place: Option<(QueueId, Rank)>) {
        if let Some((pipe, rank)) = self.in_line.remove(&job) {
            self.lines.entry(pipe).or_default().waiting.set(rank, false);
        }
        if let Some((pipe, rank)) = place {
            self.lines.entry(pipe).or_default().waiting.set(rank, true);
            self.in_line.insert(job, (pipe, rank));
        }
    }

    fn end_route(&mut self, job: JobId) -> Option<Route> {
        self.routes.remove(&job).inspect(|route| self.lines.entry(route.pipe).or_default().open -= 1)
    }

    fn end_backlog(&mut self, job: JobId) -> BTreeMap<HostId, Stop> {
        let ended = self.backlogged.remove(&job).inspect(|it| _ = self.backlog_ends.remove(&(it.until, job)));
        ended.map(|it| it.at).unwrap_or_default()
    }
}

impl Core {
    pub(crate) fn is_forwarded(&self, job: &Job) -> bool {
        self.pipe_of(job).is_some_and(|pipe| pipe.forwarding.is_some())
    }

    fn wants_forwarding(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|entry| {
            self.wants_a_lane(entry)
                && self.is_forwarded(&entry.job)
                && self.bar_to(crate::caps::Party::of(&entry.job)).is_none()
                && self.lanes.holding(id).nth(MOST_LANES - 1).is_none()
        })
    }

    /// Keeps the job in its pipe's line for as long as it has a task to offer and no reason to wait.
    pub(crate) fn review_forwarding(&mut self, id: JobId) {
        let forwarder = &self.home.forwarder;
        if forwarder.routes.get(&id).is_some_and(|route| route.offer.is_some()) {
            return;
        }
        let is_resting = forwarder.backlogged.contains_key(&id) || self.routes.refused.contains_key(&id);
        if !self.wants_forwarding(id) {
            self.stop_routing(id);
        } else if !is_resting {
            self.forward_again(id);
        }
    }

    pub(crate) fn forward_again(&mut self, id: JobId) {
        if self.wants_forwarding(id) && !self.home.forwarder.routes.contains_key(&id) {
            let job = &self.jobs[&id].job;
            self.home.forwarder.set_in_line(id, Some((job.queue, self.rank(job))));
        }
    }

    /// They left their lines while the user was barred.
    pub(crate) fn forward_all_of(&mut self, user: UserId) {
        if self.config.queues.values().any(|queue| queue.forwarding().is_some()) {
            let own = self.jobs.values().filter(|entry| entry.job.owner == user && !entry.is_listed);
            own.map(|entry| entry.job.id).collect::<Vec<_>>().into_iter().for_each(|job| self.forward_again(job));
        }
    }

    pub(crate) fn stop_forwarding(&mut self, id: JobId) {
        let forwarder = &mut self.home.forwarder;
        if forwarder.lines.is_empty() {
            return;
        }
        forwarder.set_in_line(id, None);
        forwarder.reasons.remove(&id);
        let busy = forwarder.end_route(id).into_iter().flat_map(|route| route.busy).chain(forwarder.end_backlog(id));
        self.effects.extend(busy.map(|(host, _)| Effect::ToHost(host, ToHost::Withdraw(id))));
    }

    pub(crate) fn forward(&mut self, now: Time) {
        let forwarder = &mut self.home.forwarder;
        let has_news = std::mem::take(&mut forwarder.has_news);
        let ended = forwarder.backlog_ends.iter().take_while(|(at, _)| has_news || *at <= now).map(|(_, job)| *job);
        for job in ended.collect::<Vec<_>>() {
            self.home.forwarder.backlog_ends.remove(&(self.home.forwarder.backlogged[&job].until, job));
            self.forward_again(job);
        }
        if has_news {
            self.routes.retry_all();
        }
        let stalled = self.home.forwarder.routes.iter().filter(|(_, route)| route.offer.is_none()).map(|(job, _)| *job);
        stalled.collect::<Vec<_>>().into_iter().for_each(|job| self.offer_next(now, job));
        let mut left = if self.halted { 0 } else { ROUTES_PER_TURN };
        for pipe in self.home.forwarder.lines.keys().copied().collect::<Vec<_>>() {
            self.line(pipe).paused_until.take_if(|until| *until <= now);
            let Some(settings) = self.queue(pipe).ok().and_then(|queue| queue.forwarding()).cloned() else { continue };
            while left > 0 && self.begin_route(now, pipe, &settings) {
                left -= 1;
            }
        }
        self.home.forwarder.is_unfinished = left == 0 && !self.halted;
    }

    fn line(&mut self, pipe: QueueId) -> &mut Line {
        self.home.forwarder.lines.entry(pipe).or_default()
    }

    /// Says whether there may be another to begin.
    fn begin_route(&mut self, now: Time, pipe: QueueId, settings: &Forwarding) -> bool {
        let line = self.line(pipe);
        if line.open >= settings.transfers {
            return false;
        }
        let (job, left) = if let Some((job, host)) = line.demanded.pop_front() {
            let Some(stop) = self.home.forwarder.backlogged.get(&job).and_then(|it| it.at.get(&host)).cloned() else {
                self.demanded(host, job);
                return true;
            };
            (job, [stop].into())
        } else {
            let has_room = line.open < settings.transfers - settings.reserved_transfers && line.paused_until.is_none();
            let Some(job) = line.waiting.first().filter(|_| has_room) else { return false };
            let Some(order) = self.order(now, pipe, settings) else { return false };
            let via = vec![self.label(&Destination { queue: self.config.queue_names.name(pipe).into(), host: None })];
            (job, order.into_iter().map(|to| Stop { to, via: via.clone() }).collect())
        };
        self.line(pipe).open += 1;
        let forwarder = &mut self.home.forwarder;
        forwarder.set_in_line(job, None);
        let route = Route {
            pipe,
            left,
            asked: BTreeSet::new(),
            offer: None,
            refusals: Vec::new(),
            busy: forwarder.end_backlog(job),
        };
        forwarder.routes.insert(job, route);
        self.offer_next(now, job);
        true
    }

    /// The pipe's destinations in the order of its method. `None` if it has to wait.
    pub(crate) fn order(&mut self, now: Time, pipe: QueueId, settings: &Forwarding) -> Option<Vec<Destination>> {
        let mut order: Vec<_> =
            settings.destinations.iter().map(|to| (self.host_of(to.host.as_deref()), to.clone())).collect();
        let turns = self.line(pipe).turns;
        if settings.method != Method::InOrder {
            // This also shares out the hosts whose loads are equal.
            order.rotate_left(turns % settings.destinations.len().max(1));
        }
        match settings.method {
            Method::InOrder | Method::RoundRobin => {}
            Method::LeastLoad => {
                let hosts = order.iter().filter_map(|(host, _)| Some((*host)?).zip(self.lanes.rooms.get((*host)?)));
                let (is_awaited, fresh) =
                    (hosts.clone().any(|(_, room)| room.is_awaited()), hosts.filter(|(_, room)| room.is_open()));
                let fresh: BTreeMap<_, _> = fresh.map(|(host, room)| (host, room.busyness)).collect();
                let line = self.line(pipe);
                if is_awaited || line.loads_at.is_none_or(|at| !(at..at + settings.load_age).contains(&now)) {
                    (line.loads, line.loads_at) = (fresh, Some(now));
                }
                let is_full = |it: &Busyness| match settings.most_queued {
                    0 => it.cpus_in_use > 0 || it.waiting > 0,
                    most => it.waiting >= most,
                };
                if !line.loads.is_empty() && line.loads.values().all(is_full) {
                    line.paused_until = Some(now + settings.full_wait);
                    return None;
                }
                let load = |host: &Option<HostId>| line.loads.get(&(*host)?).copied();
                order.retain(|(host, _)| !load(host).as_ref().is_some_and(is_full));
                order.sort_by_key(|(host, _)| load(host).map_or(u64::MAX, Busyness::load));
                // Until the loads are read again, the pipe counts what it has sent itself.
                if let Some(chosen) = order.first().and_then(|(host, _)| line.loads.get_mut(&(*host)?)) {
                    let count =
                        if chosen.cpus_in_use < chosen.cpus { &mut chosen.cpus_in_use } else { &mut chosen.waiting };
                    *count = count.saturating_add(1);
                }
            }
            Method::Demand => {
                order.sort_by_key(|(host, _)| host.and_then(|host| self.load_for_demand(host)).unwrap_or(u64::MAX))
            }
        }
        self.line(pipe).turns = turns.wrapping_add(1);
        Some(order.into_iter().map(|(_, to)| to).collect())
    }

    /// As the scheduler host of the machine group has it. Without one, or while it is down, as the host itself says.
    fn load_for_demand(&self, host: HostId) -> Option<u64> {
        let rooms = &self.lanes.rooms;
        let scheduler = self.config.cluster.machine_group.first().and_then(|name| rooms.get(self.host_of(Some(name))?));
        let room = rooms.get(host)?;
        match scheduler.filter(|scheduler| scheduler.load.is_some() && !scheduler.group.is_empty()) {
            Some(scheduler) => scheduler.group.iter().find(|(name, _)| *name == room.key).map(|(_, it)| it.load()),
            None => Some(room.busyness.load()),
        }
    }

    /// `queue@host`, by which a loop is known.
    fn label(&self, to: &Destination) -> String {
        let here = || self.host_name(HostId::HERE).to_ascii_lowercase();
        format!("{}@{}", to.queue, to.host.clone().unwrap_or_else(here))
    }

    /// Where a pipe sends the home of a task that it has been offered.
    pub(crate) fn redirect(&mut self, now: Time, pipe: QueueId, settings: &Forwarding) -> Cause {
        let here = self.host_name(HostId::HERE).to_ascii_lowercase();
        match self.order(now, pipe, settings) {
            Some(order) => {
                Cause::Redirected(order.into_iter().map(|to| (to.queue, to.host.unwrap_or(here.clone()))).collect())
            }
            None => Cause::Refused("all the hosts that its pipe leads to are full".into()),
        }
    }

    fn route_mut(&mut self, job: JobId) -> &mut Route {
        self.home.forwarder.routes.get_mut(&job).expect("the route is under way")
    }

    fn note_refusal(&mut self, job: JobId, why: String) {
        let refusals = &mut self.route_mut(job).refusals;
        refusals.extend((refusals.len() < REFUSALS_TOLD).then(|| format!("({why})")));
    }

    fn offer_next(&mut self, now: Time, id: JobId) {
        if !self.wants_forwarding(id) {
            return self.stop_routing(id);
        }
        while let Some(stop) = self.route_mut(id).left.pop_front() {
            let (label, host) = (self.label(&stop.to), self.host_of(stop.to.host.as_deref()));
            host.into_iter().for_each(|host| self.dial(host));
            let room = host.and_then(|host| self.lanes.rooms.get(host));
            let hindrance = match room {
                _ if stop.via.contains(&label) || stop.via.len() > limits::PIPE_DEPTH => {
                    Some(format!("a routing loop: {} leads to {label}", stop.via.join(" leads to ")))
                }
                Some(room) if room.is_awaited() => return self.route_mut(id).left.push_front(stop),
                Some(room) => room.hindrance(),
                None => Some(format!("{label}: there is no such host")),
            };
            match (hindrance, host) {
                (Some(why), _) => self.note_refusal(id, why),
                (None, Some(host)) if self.route_mut(id).asked.insert(label) => {
                    let job = self.jobs[&id].job.clone();
                    let method = self.pipe_of(&job).and_then(|pipe| pipe.forwarding.as_ref()).map(|it| it.method);
                    let manner = if method == Some(Method::Demand) { Manner::OnDemand } else { Manner::Queued };
                    let lane = self.consign(now, (host, stop.to.queue.clone()), job, manner, None);
                    let route = self.route_mut(id);
                    route.busy.remove(&host);
                    route.offer = Some((lane, stop));
                    return self.touch(now, id);
                }
                _ => {}
            }
        }
        let route = self.home.forwarder.end_route(id).expect("the route is under way");
        let pipe = self.pipe_of(&self.jobs[&id].job).cloned().expect("the job is in a pipe");
        if route.busy.is_empty() {
            let why = route.refusals.join(" ");
            self.home.forwarder.reasons.insert(id, why.clone());
            return self.not_routed(now, id, &pipe, why);
        }
        // It has somewhere to go, so its lifetime does not run.
        self.stop_routing(id);
        let until = now + pipe.forwarding.map_or(pipe.retry_every, |it| it.destination_wait);
        self.home.forwarder.backlog_ends.insert((until, id));
        self.home.forwarder.backlogged.insert(id, Backlogged { until, at: route.busy });
    }

    fn take_offer(&mut self, job: JobId, lane: ShepherdId) -> Option<Stop> {
        let offer = self.home.forwarder.routes.get_mut(&job)?.offer.take_if(|(own, _)| *own == lane);
        offer.map(|(_, stop)| stop)
    }

    /// The task is with the host, for better or worse. The caller touches the job afterwards.
    pub(super) fn route_taken(&mut self, job: JobId, lane: ShepherdId) {
        if self.take_offer(job, lane).is_some() {
            self.stop_routing(job);
        }
    }

    /// The next destination is tried in the coming pass.
    pub(super) fn route_refused(&mut self, now: Time, job: JobId, (lane, host): (ShepherdId, HostId), cause: Cause) {
        let Some(stop) = self.take_offer(job, lane) else {
            // It had been taken, and then its files could not be fetched.
            let pipe = self.pipe_of(&self.jobs[&job].job).cloned().filter(|_| self.wants_forwarding(job));
            if let (Cause::Refused(why), Some(pipe), false) =
                (cause, pipe, self.home.forwarder.routes.contains_key(&job))
            {
                self.stop_forwarding(job);
                self.home.forwarder.reasons.insert(job, format!("({})", tame(&why)));
                self.not_routed(now, job, &pipe, tame(&why));
            }
            return;
        };
        let label = self.label(&stop.to);
        match cause {
            Cause::Busy(_) => drop(self.route_mut(job).busy.insert(host, stop)),
            Cause::Refused(why) => self.note_refusal(job, format!("{label}: {}", tame(&why))),
            Cause::Redirected(onward) => {
                let via = [stop.via, vec![label]].concat();
                for (queue, host) in onward.into_iter().take(limits::HOSTS).rev() {
                    let to = Destination { queue: tame(&queue), host: Some(tame(&host)) };
                    self.route_mut(job).left.push_front(Stop { to, via: via.clone() });
                }
            }
            // It was no refusal, so the task starts afresh.
            Cause::Recalled | Cause::NeverHad | Cause::Lost => self.stop_routing(job),
        }
    }

    pub(super) fn demanded(&mut self, host: HostId, job: JobId) {
        let forwarder = &mut self.home.forwarder;
        let stop = forwarder.routes.get(&job).and_then(|route| route.busy.get(&host)).cloned();
        if let Some(stop) = stop {
            let label = self.label(&stop.to);
            let route = self.route_mut(job);
            route.asked.remove(&label);
            route.left.push_front(stop);
        } else if forwarder.backlogged.get(&job).is_some_and(|it| it.at.contains_key(&host)) {
            self.line(self.jobs[&job].job.queue).demanded.push_back((job, host));
        } else {
            self.effects.push(Effect::ToHost(host, ToHost::Withdraw(job)));
        }
    }
}
