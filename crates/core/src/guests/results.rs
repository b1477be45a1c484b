//! Telling a guest's home how its tasks went, and seeing their files in and out.

use qyard_model::custody::{Cause, CustodyChange, TaskResult, ToHome};
use qyard_model::ledger::{Change, EndedFrom, Ending, History, Place};
use qyard_model::shepherd::AttemptId;
use qyard_model::{JobId, Outcome, Reason, Refusal, State, Tasks, Time};

use super::Stay;
use crate::lanes::SHORT;
use crate::{Core, Effect};

#[derive(Clone, Debug)]
pub enum StageInFailure {
    /// It would be the same on any host, as when a file is missing.
    OfJob(String),
    OfHost(String),
}

impl Core {
    pub(crate) fn guest_started(&mut self, now: Time, id: AttemptId, at: Time) {
        if self.guests.stays.get(&id.job).is_some_and(|stay| stay.guest.is_prompt && !stay.guest.is_closed) {
            self.guests.stalls.insert((now + SHORT, id.job, id.position));
        }
        self.tell_home(id.job, |lane| ToHome::Started { lane, position: id.position, at });
    }

    /// Of every task that ends without having been in another host's custody.
    pub(crate) fn ended_here(&mut self, ending: &Ending) {
        if self.guests.is_in_cluster {
            self.guests.reporter.note_launch(ending);
        }
        let Some(stay) = self.guests.stays.get_mut(&ending.job) else { return };
        self.guests.staging_in.remove(&ending.job);
        let has_run = ending.from == EndedFrom::Shepherd && ending.run.is_none_or(|run| run.start_failure.is_none());
        let has_output = ending.run.is_none_or(|run| run.stdout_bytes + run.stderr_bytes > 0);
        if has_run && (has_output || stay.guest.copies_files) {
            let (job, position) = (ending.job, ending.tasks.first);
            stay.parcels.insert(position);
            self.changes.push(Change::Custody(CustodyChange::Parcel { job, position, since: ending.ended_at }));
        }
        self.tell_of(ending);
    }

    pub(super) fn tell_of(&mut self, ending: &Ending) {
        let Stay { guest, parcels, cause } = &self.guests.stays[&ending.job];
        let (lane, Ending { mut outcome, started_at, ended_at, run, .. }) = (guest.lane, *ending);
        let mut tell = |message| self.effects.push(Effect::ToHome(guest.home, message));
        if outcome.reason == Some(Reason::Returned) {
            return tell(ToHome::Returned { lane, tasks: vec![ending.tasks], cause: cause.clone() });
        }
        if guest.copies_files && !parcels.is_empty() {
            tell(ToHome::Started { lane, position: ending.tasks.first, at: started_at.unwrap_or(ended_at) });
            return tell(ToHome::StagingOut(lane));
        }
        if guest.copies_files && guest.is_undelivered && outcome.state() == State::Succeeded {
            outcome = Outcome { reason: Some(Reason::NotDelivered), ..outcome };
        }
        let remark = guest.remark.clone().filter(|_| guest.copies_files);
        let result = TaskResult { outcome, started_at, ended_at, run, remark };
        ending.tasks.positions().for_each(|position| tell(ToHome::Ended { lane, position, result: result.clone() }));
    }

    /// The answer to `Effect::StageIn`.
    pub fn staged_in(&mut self, now: Time, job: JobId, result: Result<(), StageInFailure>) {
        if !self.guests.staging_in.remove(&job) || self.guests.is_closed(job) {
            return;
        }
        match result {
            Ok(()) => {
                for (span, part) in self.spans_within(job, Tasks::ALL).collect::<Vec<_>>() {
                    self.move_tasks(span.key(), part, Place::Queued);
                }
                self.tell_accepted(job);
            }
            Err(StageInFailure::OfJob(why)) => {
                self.guests.edit(job).guest.remark = Some(why);
                self.end_unstarted(now, job, Tasks::ALL, Reason::StageInFailed);
            }
            Err(StageInFailure::OfHost(why)) => self.close(job, Cause::Refused(why)),
        }
        self.touch(now, job);
    }

    pub(super) fn abandon_parcel(&mut self, job: JobId, position: u32) {
        if self.guests.stays[&job].parcels.contains(&position) {
            self.effects.push(Effect::StopTrying(job));
        }
    }

    /// A parcel is done with. `Ok` may carry a remark on it; `Err` says why it is given up, and where it is kept.
    pub fn delivered(
        &mut self,
        job: JobId,
        position: u32,
        result: Result<Option<String>, String>,
        history: &dyn History,
    ) -> Result<(), Refusal> {
        if !self.guests.stays.get_mut(&job).is_some_and(|stay| stay.parcels.remove(&position)) {
            return Ok(());
        }
        self.changes.push(Change::Custody(CustodyChange::ParcelGone { job, position }));
        self.guests.changed.insert(job);
        if result != Ok(None) {
            let guest = &mut self.guests.edit(job).guest;
            guest.is_undelivered |= result.is_err();
            guest.remark = result.unwrap_or_else(Some);
        }
        if self.guests.stays[&job].guest.copies_files {
            history
                .endings(job, Tasks::one(position), &State::FINAL, 1)?
                .iter()
                .for_each(|ending| self.tell_of(ending));
        }
        Ok(())
    }
}
