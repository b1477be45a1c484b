//! The receiving side of demand delivery: a busy queue notes the jobs that it turns away, and asks
//! for one when it has room.

use std::collections::BTreeMap;

use qyard_model::custody::{Cause, ToHome};
use qyard_model::ledger::Job;
use qyard_model::{HostId, JobId, QueueId, Time};

use crate::{Core, Effect};

/// Of a backlog, this many of the oldest are tried against the room that there is.
const LOOKED_AT: usize = 16;

/// A job, by its home and its number there.
type Wish = (HostId, JobId);

#[derive(Default)]
struct Backlog {
    /// In order of arrival, each as it would be here.
    waiting: BTreeMap<u64, (Wish, Job)>,
    /// Asked for, and until when the queue takes no other.
    awaited: Option<(Wish, Time)>,
}

#[derive(Default)]
pub(super) struct Backlogs {
    by_queue: BTreeMap<QueueId, Backlog>,
    places: BTreeMap<Wish, (QueueId, u64)>,
    last_number: u64,
}

impl Backlogs {
    pub(super) fn deadline(&self) -> Option<Time> {
        self.by_queue.values().filter_map(|backlog| Some(backlog.awaited?.1)).min()
    }

    pub(super) fn withdraw(&mut self, home: HostId, job: JobId) {
        if let Some((queue, number)) = self.places.remove(&(home, job)) {
            let backlog = self.by_queue.entry(queue).or_default();
            backlog.waiting.remove(&number);
            backlog.awaited.take_if(|(wish, _)| *wish == (home, job));
        }
    }

    pub(super) fn forget_home(&mut self, home: HostId) {
        let jobs: Vec<_> =
            self.places.range((home, JobId(i64::MIN))..=(home, JobId(i64::MAX))).map(|(wish, _)| wish.1).collect();
        jobs.into_iter().for_each(|job| self.withdraw(home, job));
    }
}

impl Core {
    /// It can start at once, or the queue has fewer than its keep limit that cannot.
    fn has_room_for(&self, now: Time, job: &Job) -> bool {
        let keep_limit = self.queue(job.queue).map_or(0, |queue| queue.intake.keep_limit);
        let (listed, staging) =
            (self.listed.get(&job.queue).copied().unwrap_or(0), self.guests.staging_in.len() as u32);
        listed + staging < keep_limit || (staging == 0 && self.admit_now(now, job).is_ok())
    }

    pub(super) fn take_on_demand(&mut self, now: Time, wish: Wish, job: &Job) -> Result<(), Cause> {
        // So that those which were taken just before count as running, and those which were turned away come first.
        self.schedule(now);
        self.demand_from_backlogs(now);
        let backlogs = &self.guests.backlogs;
        let awaited = backlogs.by_queue.get(&job.queue).and_then(|backlog| backlog.awaited);
        let is_taken = awaited.is_none_or(|(awaited, _)| awaited == wish) && self.has_room_for(now, job);
        let backlogs = &mut self.guests.backlogs;
        let earlier = backlogs.places.get(&wish).map(|(_, number)| *number);
        backlogs.withdraw(wish.0, wish.1);
        if is_taken {
            return Ok(());
        }
        backlogs.last_number += 1;
        let number = earlier.unwrap_or(backlogs.last_number);
        backlogs.places.insert(wish, (job.queue, number));
        backlogs.by_queue.entry(job.queue).or_default().waiting.insert(number, (wish, job.clone()));
        Err(Cause::Busy(self.why_busy(now, job)))
    }

    pub(super) fn demand_from_backlogs(&mut self, now: Time) {
        for queue in self.guests.backlogs.by_queue.keys().copied().collect::<Vec<_>>() {
            match self.guests.backlogs.by_queue[&queue].awaited {
                Some(((home, job), until)) if until <= now => self.guests.backlogs.withdraw(home, job),
                Some(_) => continue,
                None => {}
            }
            let Ok(wait) = self.queue(queue).map(|queue| queue.intake.deliver_wait) else { continue };
            let mut oldest = self.guests.backlogs.by_queue[&queue].waiting.values().take(LOOKED_AT);
            if let Some(&(wish, _)) =
                oldest.find(|(_, job)| self.why_closed_to_guests().is_none() && self.has_room_for(now, job))
            {
                self.guests.backlogs.by_queue.entry(queue).or_default().awaited = Some((wish, now + wait));
                self.effects.push(Effect::ToHome(wish.0, ToHome::Demand(wish.1)));
            }
        }
    }
}
