//! A host as the home of jobs that run elsewhere. It is one of its own hosts too, as `HostId::HERE`,
//! so a job takes the same way whichever host runs it. The protocol is in `qyard_model::custody`.

mod consignments;
mod contact;
mod forwarding;
mod placement;
mod rooms;
mod why;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use qyard_model::custody::{Consignment, CustodyChange, CustodySnapshot, Stage};
use qyard_model::ledger::{Change, Span};
use qyard_model::{HostId, JobId, ShepherdId, Time};

use crate::Core;
use crate::caps::Party;
use crate::lanes::{Booking, Pace};
pub(crate) use consignments::Custody;
pub(crate) use rooms::Rooms;

#[derive(Default)]
pub(crate) struct Home {
    last_lane: i64,
    /// The consignments of hosts that are out of contact.
    silent: BTreeSet<(JobId, ShepherdId)>,
    /// How quickly the tasks of each array have lately been ending.
    paces: BTreeMap<JobId, Pace>,
    /// Consignments that may want more tasks.
    low: BTreeSet<ShepherdId>,
    passed_over: placement::PassedOver,
    /// The host that each blocked job last reserved.
    reserved_on: BTreeMap<JobId, HostId>,
    forwarder: forwarding::Forwarder,

    dirty_lanes: BTreeSet<ShepherdId>,
    /// Closed, and still in the store. One that is read from there is only closed again.
    closed: Vec<ShepherdId>,
    written_last_lane: i64,
}

impl Home {
    pub(crate) fn silent_lane(&self, job: JobId) -> Option<ShepherdId> {
        self.silent.range((job, ShepherdId(0))..).next().filter(|(own, _)| *own == job).map(|(_, lane)| *lane)
    }
}

/// Clocks that differ by less are taken to agree, so that times keep their order.
const SKEW_IGNORED: Duration = Duration::from_secs(2);

impl Core {
    /// Before the spans are indexed.
    pub(crate) fn restore_home(&mut self, now: Time, stored: &CustodySnapshot, spans: &[Span]) {
        for (host, record) in &stored.hosts {
            self.lanes.rooms.update(*host, |room| room.record = record.clone());
        }
        let mut jobs: BTreeMap<_, _> =
            spans.iter().filter_map(|span| Some((span.place.shepherd()?, span.job))).collect();
        jobs.retain(|lane, _| !lane.is_local());
        let recorded: BTreeSet<_> = stored.consignments.iter().map(|consignment| consignment.lane).collect();
        // With its record lost, it is taken to be with a host that `set_hosts` will not know.
        let unrecorded = jobs.keys().filter(|lane| !recorded.contains(lane)).map(|&lane| Consignment {
            lane,
            host: HostId::SEVERAL,
            allocation: None,
            stage: Stage::Accepted,
            is_doubted: true,
            is_unwanted: false,
        });
        self.home.last_lane = stored.last_lane.max(ShepherdId::LAST_LOCAL.0);
        self.home.written_last_lane = self.home.last_lane;
        for consignment in stored.consignments.iter().cloned().chain(unrecorded) {
            let Consignment { lane, host, allocation, stage, is_doubted, is_unwanted } = consignment;
            let job = jobs.get(&lane).map(|job| &self.jobs[job].job);
            let booking = job.zip(allocation).map(|(job, allocation)| Booking { party: Party::of(job), allocation });
            let job = job.map_or(JobId::MIN, |job| job.id);
            let custody = Custody { host, job, stage, is_doubted, is_unwanted, next: None, offered_at: now };
            self.lanes.consign(lane, custody, booking);
            self.lanes.update(lane, |lane| lane.recalling = is_unwanted);
            self.home.last_lane = self.home.last_lane.max(lane.0);
        }
    }

    /// This store is a copy, or was repaired: what it has no word of may have happened all the same.
    pub fn doubt_the_past(&mut self) {
        let consignments = self.lanes.iter().map(|(id, _)| id).filter(|id| !id.is_local());
        consignments.collect::<Vec<_>>().into_iter().for_each(|lane| self.doubt(lane));
        self.close_all_guests();
    }

    pub(crate) fn take_home_changes(&mut self, changes: &mut Vec<Change>) {
        let last_lane = self.home.last_lane;
        if std::mem::replace(&mut self.home.written_last_lane, last_lane) != last_lane {
            changes.push(Change::Custody(CustodyChange::LastLane(ShepherdId(last_lane))));
        }
        for id in std::mem::take(&mut self.home.dirty_lanes) {
            let record = self.lanes.custody(id).map(|&Custody { host, stage, is_doubted, is_unwanted, .. }| {
                let allocation = self.lanes[id].booking.as_ref().map(|booking| booking.allocation.clone());
                Box::new(Consignment { lane: id, host, allocation, stage, is_doubted, is_unwanted })
            });
            changes.extend(record.map(|record| Change::Custody(CustodyChange::Consignment(record))));
        }
        // Among many, each would cost a page of its own if it were deleted at once.
        if self.home.closed.len() >= self.lanes.consignments() / 4 {
            self.home.closed.sort_unstable();
            changes.extend(self.home.closed.drain(..).map(|id| Change::Custody(CustodyChange::ConsignmentGone(id))));
        }
    }

    pub(crate) fn home_deadline(&self) -> Option<Time> {
        let Home { passed_over, forwarder, .. } = &self.home;
        [passed_over.deadline(), forwarder.deadline(), self.lanes.rooms.deadline()].into_iter().flatten().min()
    }

    /// Whether any task of this home's is with a host, or has been offered to one.
    pub fn has_consignments(&self, host: Option<HostId>) -> bool {
        let mut rooms =
            self.lanes.rooms.iter().filter(|(own, _)| host.map_or(*own != HostId::HERE, |host| host == *own));
        rooms.any(|(_, room)| !room.lanes.is_empty())
    }
}
