//! The core's picture of each shepherd: a lane that runs its tasks one after another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::config::Config;
use qyard_model::ledger::{Span, SpanKey};
use qyard_model::{Allocation, JobId, ShepherdId, Time};

use crate::caps::{Party, Tabs};
use crate::pool::Pool;
use crate::ready::Shape;

/// Work that takes longer is not granted ahead: a commit is a small part of its time.
const SHORT: Duration = Duration::from_millis(100);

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
    stalls_at: Option<Time>,
}

impl Lane {
    pub(crate) fn booked(&self) -> Option<&Booking> {
        self.booking.as_ref().filter(|_| self.tasks > 0)
    }

    pub(crate) fn shape(&self) -> Option<Shape> {
        self.booking.as_ref().map(|booking| Shape { party: booking.party, demand: booking.allocation.demand.clone() })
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

pub(crate) struct Lanes {
    lanes: BTreeMap<ShepherdId, Lane>,
    last_id: i64,
    pub(crate) free: Pool,
    pub(crate) tabs: Tabs,
    /// What lanes have given up since the last pass.
    released: BTreeMap<ShepherdId, Shape>,
    idle: BTreeSet<ShepherdId>,
    /// Busy lanes that run short work or hold more than one task: all that a pass looks at.
    quick: BTreeSet<ShepherdId>,
    stalls: BTreeSet<(Time, ShepherdId)>,
    /// How many spans of a job each lane holds.
    holders: BTreeMap<(JobId, ShepherdId), u32>,
}

impl std::ops::Index<ShepherdId> for Lanes {
    type Output = Lane;

    fn index(&self, id: ShepherdId) -> &Lane {
        &self.lanes[&id]
    }
}

impl Lanes {
    pub(crate) fn new(free: Pool, config: Arc<Config>) -> Self {
        let (lanes, released, idle, quick, stalls, holders) = Default::default();
        Self { lanes, last_id: 0, free, tabs: Tabs::new(config), released, idle, quick, stalls, holders }
    }

    /// Books what runs now out of a new capacity and new caps.
    pub(crate) fn reset(&mut self, whole: Pool, config: Arc<Config>) {
        (self.free, self.tabs) = (whole, Tabs::new(config));
        for Booking { party, allocation } in self.lanes.values().filter_map(Lane::booked) {
            self.free.take(allocation);
            self.tabs.count_task(*party, &allocation.demand, 1);
        }
    }

    pub(crate) fn take_released(&mut self) -> impl Iterator<Item = Shape> + use<> {
        std::mem::take(&mut self.released).into_values()
    }

    pub(crate) fn get(&self, id: ShepherdId) -> Option<&Lane> {
        self.lanes.get(&id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ShepherdId, &Lane)> {
        self.lanes.iter().map(|(id, lane)| (*id, lane))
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
        ShepherdId(self.last_id)
    }

    /// It counts as recalling: what it holds is unknown until it is heard from.
    pub(crate) fn adopt(&mut self, id: ShepherdId) {
        self.last_id = self.last_id.max(id.0);
        self.lanes.entry(id).or_insert_with(|| Lane { recalling: true, adopted: true, ..Lane::default() });
    }

    pub(crate) fn skip_ids_up_to(&mut self, id: ShepherdId) {
        self.last_id = self.last_id.max(id.0);
    }

    /// The lane holds nothing by now.
    pub(crate) fn remove(&mut self, id: ShepherdId) {
        self.set_stall(id, None);
        self.lanes.remove(&id);
        self.idle.remove(&id);
    }

    /// Every change to a lane passes through here, which keeps the totals and indexes true.
    /// A lane's booking changes only while it holds no task.
    pub(crate) fn update(&mut self, id: ShepherdId, change: impl FnOnce(&mut Lane)) {
        let lane = self.lanes.get_mut(&id).expect("the lane exists");
        let was_busy = lane.tasks > 0;
        change(lane);
        match (&lane.booking, was_busy, lane.tasks > 0) {
            (Some(Booking { party, allocation }), false, true) => {
                self.free.take(allocation);
                self.tabs.count_task(*party, &allocation.demand, 1);
                self.released.remove(&id);
            }
            (Some(Booking { party, allocation }), true, false) => {
                self.free.give(allocation);
                self.tabs.count_task(*party, &allocation.demand, -1);
                self.released.extend(lane.shape().map(|shape| (id, shape)));
            }
            _ => {}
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
        self.update(id, |Lane { pace, .. }| {
            pace.mean = if pace.streak == 0 { took } else { (pace.mean * 7 + took) / 8 };
            pace.streak = if took < SHORT { pace.streak.saturating_add(1) } else { 0 };
        });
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
