//! The core's picture of each shepherd and each consignment: a lane that runs its tasks one after another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::config::Config;
use qyard_model::ledger::{Span, SpanKey};
use qyard_model::{Allocation, HostId, JobId, ShepherdId, Time};

use crate::by_id::{ById, shrink_if_sparse};
use crate::caps::{Party, Tab, Tabs};
use crate::home::{Custody, Rooms};
use crate::pool::Pool;
use crate::ready::Shape;

/// Work that takes longer is not granted ahead: a commit is a small part of its time.
pub(crate) const SHORT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Lane {
    /// Booked for as long as the lane holds any task.
    pub(crate) booking: Option<Booking>,
    pub(crate) spans: BTreeSet<SpanKey>,
    pub(crate) tasks: u32,
    /// A recall is on its way, so nothing may be granted until it is answered.
    pub(crate) recalling: bool,
    /// Hired by an earlier daemon, perhaps of another version, so it gets no new work.
    pub(crate) adopted: bool,
    pub(crate) pace: Pace,
    /// Set if it is a consignment.
    pub(crate) custody: Option<Custody>,
    stalls_at: Option<Time>,
}

impl Lane {
    pub(crate) fn booked(&self) -> Option<&Booking> {
        self.booking.as_ref().filter(|_| self.tasks > 0)
    }

    pub(crate) fn shape(&self) -> Option<Shape> {
        self.booking.as_ref().map(|booking| Shape {
            party: booking.party,
            demand: booking.allocation.demand.clone(),
            avoided: None,
        })
    }
}

#[derive(Clone)]
pub(crate) struct Booking {
    pub(crate) party: Party,
    pub(crate) allocation: Allocation,
}

/// How quickly the lane has lately been running one kind of work.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace {
    pub(crate) fingerprint: i64,
    /// Short tasks in a row.
    pub(crate) streak: u32,
    pub(crate) mean: Duration,
}

impl Pace {
    pub(crate) fn record(&mut self, took: Duration) {
        self.mean = if self.streak == 0 { took } else { (self.mean * 7 + took) / 8 };
        self.streak = if took < SHORT { self.streak.saturating_add(1) } else { 0 };
    }

    /// How many tasks to hold, for that much work. It grows with the streak, so a guess is never large.
    pub(crate) fn window(self, horizon: Duration, most: u32) -> u32 {
        let within_horizon = horizon.as_micros() / self.mean.max(Duration::from_micros(1)).as_micros();
        (within_horizon.min(most.into()) as u32).max(2).min(self.streak.saturating_mul(4))
    }
}

pub(crate) struct Lanes {
    lanes: ById<ShepherdId, Lane>,
    local: BTreeSet<ShepherdId>,
    last_id: i64,
    pub(crate) free: Pool,
    pub(crate) tabs: Tabs,
    pub(crate) rooms: Rooms,
    /// Consignments that hold no task any more.
    pub(crate) emptied: BTreeSet<ShepherdId>,
    /// What lanes have given up since the last pass.
    released: BTreeMap<ShepherdId, Shape>,
    idle: BTreeSet<ShepherdId>,
    /// Busy lanes that run short work or hold more than one task: all that a pass looks at.
    quick: BTreeSet<ShepherdId>,
    stalls: BTreeSet<(Time, ShepherdId)>,
    /// How many spans of a job each lane holds.
    holders: BTreeMap<(JobId, ShepherdId), u32>,
    /// The lanes that count toward each sum.
    charged: BTreeMap<Tab, BTreeSet<ShepherdId>>,
}

impl std::ops::Index<ShepherdId> for Lanes {
    type Output = Lane;

    fn index(&self, id: ShepherdId) -> &Lane {
        &self.lanes[&id]
    }
}

impl Lanes {
    pub(crate) fn new(free: Pool, config: Arc<Config>) -> Self {
        let (lanes, local, rooms, emptied, released, idle, quick, stalls, holders, charged) = Default::default();
        Self {
            lanes,
            local,
            last_id: 0,
            free,
            tabs: Tabs::new(config),
            rooms,
            emptied,
            released,
            idle,
            quick,
            stalls,
            holders,
            charged,
        }
    }

    /// Books what runs now out of a new capacity and new caps.
    pub(crate) fn reset(&mut self, whole: Pool, config: Arc<Config>) {
        (self.free, self.tabs, self.charged) = (whole, Tabs::new(config), BTreeMap::new());
        for (id, lane) in &self.lanes {
            let Some(Booking { party, allocation }) = lane.booked() else { continue };
            if id.is_local() {
                self.free.take(allocation);
            }
            self.tabs.count_task(*party, &allocation.demand, 1);
            for (tab, _) in self.tabs.charges(*party, &allocation.demand) {
                self.charged.entry(tab).or_default().insert(*id);
            }
        }
    }

    pub(crate) fn charged_to(&self, tab: Tab) -> &BTreeSet<ShepherdId> {
        static NONE: BTreeSet<ShepherdId> = BTreeSet::new();
        self.charged.get(&tab).unwrap_or(&NONE)
    }

    pub(crate) fn take_released(&mut self) -> BTreeMap<ShepherdId, Shape> {
        std::mem::take(&mut self.released)
    }

    pub(crate) fn get(&self, id: ShepherdId) -> Option<&Lane> {
        self.lanes.get(&id)
    }

    pub(crate) fn consignments(&self) -> usize {
        self.lanes.len() - self.local.len()
    }

    /// In no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (ShepherdId, &Lane)> {
        self.lanes.iter().map(|(id, lane)| (*id, lane))
    }

    pub(crate) fn local(&self) -> impl Iterator<Item = (ShepherdId, &Lane)> {
        self.local.iter().map(|id| (*id, &self.lanes[id]))
    }

    pub(crate) fn on_host(&self, host: HostId) -> impl Iterator<Item = (ShepherdId, &Lane)> {
        self.rooms.get(host).into_iter().flat_map(|room| &room.lanes).map(|id| (*id, &self.lanes[id]))
    }

    pub(crate) fn custody(&self, id: ShepherdId) -> Option<&Custody> {
        self.lanes.get(&id)?.custody.as_ref()
    }

    pub(crate) fn custody_mut(&mut self, id: ShepherdId) -> &mut Custody {
        self.lanes.get_mut(&id).and_then(|lane| lane.custody.as_mut()).expect("the consignment exists")
    }

    pub(crate) fn consign(&mut self, id: ShepherdId, custody: Custody, booking: Option<Booking>) {
        self.rooms.update(custody.host, |room| _ = room.lanes.insert(id));
        self.lanes.insert(id, Lane { custody: Some(custody), booking, ..Lane::default() });
    }

    /// Frees what the lane has booked, although it still holds a task.
    pub(crate) fn unbook(&mut self, id: ShepherdId) {
        let tasks = self.lanes[&id].tasks;
        self.update(id, |lane| lane.tasks = 0);
        self.update(id, |lane| (lane.booking, lane.tasks) = (None, tasks));
    }

    pub(crate) fn quick(&self) -> Vec<ShepherdId> {
        self.quick.iter().copied().collect()
    }

    pub(crate) fn idle(&self) -> &BTreeSet<ShepherdId> {
        &self.idle
    }

    pub(crate) fn holding(&self, job: JobId) -> impl Iterator<Item = ShepherdId> {
        self.holders.range((job, ShepherdId(0))..=(job, ShepherdId(i64::MAX))).map(|((_, shepherd), _)| *shepherd)
    }

    pub(crate) fn hire(&mut self) -> ShepherdId {
        self.last_id += 1;
        self.lanes.insert(ShepherdId(self.last_id), Lane::default());
        self.local.insert(ShepherdId(self.last_id));
        ShepherdId(self.last_id)
    }

    /// It counts as recalling: what it holds is unknown until it is heard from.
    pub(crate) fn adopt(&mut self, id: ShepherdId) {
        self.last_id = self.last_id.max(id.0);
        self.local.insert(id);
        self.lanes.entry(id).or_insert_with(|| Lane { recalling: true, adopted: true, ..Lane::default() });
    }

    pub(crate) fn skip_ids_up_to(&mut self, id: ShepherdId) {
        self.last_id = self.last_id.max(id.0);
    }

    /// The lane holds nothing by now.
    pub(crate) fn remove(&mut self, id: ShepherdId) {
        self.set_stall(id, None);
        if let Some(custody) = self.lanes.remove(&id).and_then(|lane| lane.custody) {
            self.rooms.update(custody.host, |room| _ = room.lanes.remove(&id));
        }
        self.idle.remove(&id);
        self.local.remove(&id);
        shrink_if_sparse(&mut self.lanes);
    }

    /// Every change to a lane passes through here, which keeps the totals and indexes true.
    /// A lane's booking changes only while it holds no task.
    pub(crate) fn update(&mut self, id: ShepherdId, change: impl FnOnce(&mut Lane)) {
        let lane = self.lanes.get_mut(&id).expect("the lane exists");
        let was_busy = lane.tasks > 0;
        change(lane);
        match (&lane.booking, was_busy, lane.tasks > 0) {
            (Some(Booking { party, allocation }), false, true) => {
                match &lane.custody {
                    None => self.free.take(allocation),
                    Some(custody) => self.rooms.update(custody.host, |room| room.free.take(allocation)),
                }
                self.tabs.count_task(*party, &allocation.demand, 1);
                for (tab, _) in self.tabs.charges(*party, &allocation.demand) {
                    self.charged.entry(tab).or_default().insert(id);
                }
                self.released.remove(&id);
            }
            (Some(Booking { party, allocation }), true, false) => {
                match &lane.custody {
                    None => self.free.give(allocation),
                    Some(custody) => self.rooms.update(custody.host, |room| room.free.give(allocation)),
                }
                self.tabs.count_task(*party, &allocation.demand, -1);
                for (tab, _) in self.tabs.charges(*party, &allocation.demand) {
                    self.charged.entry(tab).or_default().remove(&id);
                }
                self.released.extend(lane.shape().map(|shape| (id, shape)));
            }
            _ => {}
        }
        if lane.custody.is_some() {
            if lane.tasks == 0 {
                self.emptied.insert(id)
            } else {
                self.emptied.remove(&id)
            };
            return;
        }
        let is_quick = lane.tasks > 1 || (lane.tasks == 1 && lane.pace.streak > 0);
        for (set, belongs) in [(&mut self.idle, lane.tasks == 0 && !lane.recalling), (&mut self.quick, is_quick)] {
            if belongs {
                set.insert(id)
            } else {
                set.remove(&id)
            };
        }
    }

    pub(crate) fn add_span(&mut self, span: &Span, shepherd: ShepherdId) {
        *self.holders.entry((span.job, shepherd)).or_default() += 1;
        self.update(shepherd, |lane| {
            lane.tasks += span.tasks.count();
            lane.spans.insert(span.key());
        });
    }

    pub(crate) fn remove_span(&mut self, span: &Span, shepherd: ShepherdId) {
        let key = (span.job, shepherd);
        let count = self.holders.get_mut(&key).expect("a granted span has its holder");
        *count -= 1;
        if *count == 0 {
            self.holders.remove(&key);
        }
        self.update(shepherd, |lane| {
            lane.tasks -= span.tasks.count();
            lane.spans.remove(&span.key());
        });
    }

    /// A task of a lane that was thought quick has not ended at once: watch how long it takes.
    pub(crate) fn watch(&mut self, id: ShepherdId, now: Time) {
        if self.quick.contains(&id) {
            self.set_stall(id, Some(now + SHORT));
        }
    }

    pub(crate) fn record_task(&mut self, id: ShepherdId, took: Duration) {
        self.set_stall(id, None);
        self.update(id, |lane| lane.pace.record(took));
    }

    pub(crate) fn next_stall(&self) -> Option<Time> {
        self.stalls.first().map(|(at, _)| *at)
    }

    /// Ends the streak of every lane whose task has turned out to be long.
    pub(crate) fn notice_stalls(&mut self, now: Time) {
        while let Some(&(_, id)) = self.stalls.first().filter(|(at, _)| *at <= now) {
            self.set_stall(id, None);
            self.update(id, |lane| lane.pace.streak = 0);
        }
    }

    fn set_stall(&mut self, id: ShepherdId, at: Option<Time>) {
        let lane = self.lanes.get_mut(&id).expect("the lane exists");
        if let Some(old) = std::mem::replace(&mut lane.stalls_at, at) {
            self.stalls.remove(&(old, id));
        }
        self.stalls.extend(at.map(|at| (at, id)));
    }
}
