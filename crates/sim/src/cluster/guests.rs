//! What a daemon does for other homes' tasks, and entering what they really do in the truth of their homes.

use qyard_core::{StageInFailure, Visitor};
use qyard_model::custody::Manner;
use qyard_model::ledger::Payload;
use qyard_model::shepherd::AttemptId;
use qyard_model::{HostId, JobId, Tasks};

use super::host::Host;
use super::link::Proposal;
use super::{Cluster, LARGEST, Seat};
use crate::truth::Life;
use crate::{Verdict, promise, site, sound};

/// The job that a guest is of.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub(super) seat: Seat,
    pub(super) incarnation: i64,
    pub(super) job: JobId,
    /// By the cluster queue.
    pub(super) is_placed: bool,
}

impl Cluster {
    pub(super) fn receive_visitor(
        &mut self,
        seat: Seat,
        home: HostId,
        Proposal { offer, job, spec, origin }: Proposal,
    ) {
        let lacks_folder = seat != LARGEST && (job.id.0 + seat as i64) % 5 == 0;
        let is_refused = lacks_folder || (!self.weather.is_calm && self.rng.u8(..40) == 0);
        let stages_in = job.id.0 % 7 == 3;
        let visitor = Visitor {
            owner: site::account(job.owner.0),
            group: job.group,
            settings: job.settings,
            fingerprint: job.fingerprint,
            payload: Payload { spec, ..Payload::default() },
            stages_in,
            copies_files: stages_in || job.id.0 % 7 == 5,
        };
        let Host { machine, origins, lacking_files, .. } = &mut self.hosts[seat];
        let (now, earlier) = (machine.now, machine.core().guest_in(home, offer.lane));
        machine.input().offered(
            now,
            home,
            &offer,
            if is_refused { Err("it has no such folder".into()) } else { Ok(visitor) },
        );
        if let Some(guest) = machine.core().guest_in(home, offer.lane).filter(|_| earlier.is_none()) {
            origins.insert(guest, origin);
            // The id may have been given before, by a daemon that died before its commit.
            lacking_files.remove(&guest);
            lacking_files.extend(stages_in.then_some(guest));
            self.reached.note(match offer.manner {
                Manner::Prompt => "placed",
                Manner::Queued => "forwarded",
                Manner::OnDemand => "taken on demand",
            });
        }
    }

    /// Ends the transfers of files that are under way, in and out. Says whether there were any.
    pub(super) fn move_files(&mut self, seat: Seat) -> Verdict<bool> {
        let odds = if self.weather.is_calm { 1..=1 } else { 0..=7 };
        let Host { machine, fetching, lacking_files, .. } = &mut self.hosts[seat];
        let (now, parcels) = (machine.now, sound(machine.store.parcels(0, 64)));
        let has_moved = !(fetching.is_empty() && parcels.is_empty());
        for guest in std::mem::take(fetching) {
            let result = match self.rng.u8(odds.clone()) {
                0 => Err(StageInFailure::OfJob("a file is missing".into())),
                7 => Err(StageInFailure::OfHost("the disk is full".into())),
                _ => Ok(()),
            };
            lacking_files.retain(|lacking| *lacking != guest || result.is_err());
            machine.input().staged_in(now, guest, result);
        }
        for parcel in parcels {
            let is_given_up = self.rng.u8(odds.clone()) == 0;
            let (core, store) = self.hosts[seat].machine.input_with_history();
            let result = if is_given_up { Err("it is kept here".into()) } else { Ok(None) };
            core.delivered(parcel.job, parcel.position, result, &**store).map_err(|refusal| refusal.message)?;
            self.reached.note(if is_given_up { "parcel given up" } else { "parcel delivered" });
            if let Some((home, job)) = self.home_of(seat, parcel.job).filter(|_| is_given_up) {
                let store = &self.hosts[seat].machine.store;
                let endings = sound(store.standing_endings(parcel.job, Tasks::one(parcel.position), 1, |_| true));
                let ids = endings.iter().map(|it| AttemptId { job, position: parcel.position, attempt: it.attempt });
                self.hosts[home].machine.truth.undelivered.extend(ids);
            }
        }
        Ok(has_moved)
    }

    /// Where a job of the host's was submitted, and its id there. `None` if that home has been wiped since.
    fn home_of(&self, seat: Seat, job: JobId) -> Option<(Seat, JobId)> {
        let Some(origin) = self.hosts[seat].origins.get(&job) else { return Some((seat, job)) };
        (self.hosts[origin.seat].incarnation == origin.incarnation).then_some((origin.seat, origin.job))
    }

    pub(super) fn enter_lives(&mut self, seat: Seat) -> Verdict {
        for (own_id, life) in std::mem::take(&mut self.hosts[seat].machine.lives) {
            let Host { id: host, lacking_files, .. } = &self.hosts[seat];
            promise!(!lacking_files.contains(&own_id.job), "{own_id:?} ran without its files");
            let Some((home, job)) = self.home_of(seat, own_id.job) else { continue };
            let (id, host, now) =
                (AttemptId { job, ..own_id }, self.hosts[home].translate(*host), self.hosts[home].latest);
            let truth = &mut self.hosts[home].machine.truth;
            truth.enter(now, id, life).map_err(|broken| format!("{broken}, of home {home} on host {seat}"))?;
            truth.hosts.insert(id, host);
            if life == Life::Running && own_id.job.is_guest() {
                self.reached.note(if id.attempt > 1 { "ran again as a guest" } else { "ran as a guest" });
                self.check_cluster_limits()?;
            }
        }
        Ok(())
    }

    fn check_cluster_limits(&self) -> Verdict {
        let origins =
            self.hosts.iter().flat_map(|host| host.machine.running().filter_map(|task| host.origins.get(&task.id.job)));
        let placed =
            origins.filter(|origin| origin.is_placed && self.hosts[origin.seat].incarnation == origin.incarnation);
        let jobs = placed.map(|origin| &self.hosts[origin.seat].machine.truth.jobs[&origin.job]);
        self.layout.check_limits(&jobs.collect::<Vec<_>>())
    }
}
