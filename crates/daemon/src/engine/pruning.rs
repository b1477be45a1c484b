//! Forgetting finished jobs and their output, by age and on request.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use qyard_host::output;
use qyard_model::api::Pruned;
use qyard_model::{JobId, Refusal, Role, Time};
use qyard_store::Result;

use super::requests::not_yours;
use super::{Chosen, Engine};
use crate::cluster::transfer;

/// Jobs pruned in one turn, so that the queue keeps moving.
const BATCH: usize = 2000;
/// Age is checked on a turn that something else caused: an idle daemon does not wake for it.
const CHECK_EVERY: Duration = Duration::from_secs(3600);

/// Somebody may still be reading its output.
const GUESTS_LINGER: Duration = Duration::from_secs(2);

impl Engine {
    pub(super) fn prune(&mut self, chosen: &Chosen) -> Result<(Pruned, bool)> {
        self.flush()?;
        let selected = self.store.select(chosen.actor.account.user, &chosen.ids)?;
        let (mut jobs, mut refused) = (Vec::new(), selected.refused.clone());
        self.store.scan(&selected.ranges, &chosen.filter, |listed| {
            let (id, state) = (listed.job.id, listed.job.state);
            match selected.named.get(&id) {
                _ if !chosen.actor.may(Role::Manager, listed.job.owner) => refused.push(not_yours("prune", id)),
                Some(scope) if !scope.is_whole() => {
                    refused.push(Refusal::invalid(format!("job {id} can only be pruned whole")))
                }
                _ if state.is_final() => jobs.push(id),
                Some(_) => {
                    refused.push(Refusal::conflict(format!("cannot prune job {id}: it is {state}; cancel it first")))
                }
                None => {}
            }
            // Named jobs must all go in one batch, or the next would not find them.
            if jobs.len() < BATCH || !chosen.ids.is_empty() {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        let is_more = chosen.ids.is_empty() && jobs.len() == BATCH;
        self.forget_jobs(&jobs, is_more)?;
        Ok((Pruned { jobs: jobs.len() as u64, refused }, is_more))
    }

    pub(super) fn prune_by_age(&mut self, now: Time) -> Result<()> {
        if self.core.is_none() || Instant::now() < self.prune_at {
            return Ok(());
        }
        self.flush()?;
        self.prune_at = Instant::now() + CHECK_EVERY.min(self.setup.config.keep / 10);
        if std::mem::take(&mut self.has_pruned_guests) {
            self.store.prune_blobs()?;
            self.lift_bars()?;
        }
        if self.standing.is_in_cluster() {
            self.prune_guests_soon();
        }
        let jobs = self.store.ended_before(now - self.setup.config.keep, BATCH as u32)?;
        if jobs.is_empty() {
            return Ok(());
        }
        tracing::info!("pruning {} old jobs", jobs.len());
        self.forget_jobs(&jobs, jobs.len() == BATCH)?;
        if jobs.len() == BATCH {
            // The timer of the commit that is now due brings the next turn.
            self.prune_at = Instant::now();
        }
        self.empty_trash();
        Ok(())
    }

    fn empty_trash(&self) {
        let home = self.site.home.clone();
        tokio::task::spawn_blocking(move || output::empty_trash(&home).inspect_err(|error| tracing::warn!("{error}")));
    }

    pub(super) fn prune_guests_soon(&mut self) {
        self.prune_guests_at.get_or_insert_with(|| Instant::now() + GUESTS_LINGER);
    }

    /// Once its home has everything, nothing of a guest is kept.
    pub(super) fn prune_guests(&mut self, now: Time) -> Result<()> {
        if self.prune_guests_at.take_if(|at| *at <= Instant::now()).is_none() || self.core.is_none() {
            return Ok(());
        }
        self.flush()?;
        let jobs = self.store.guests_over(now - GUESTS_LINGER, now - self.setup.config.keep, BATCH as u32)?;
        for &job in &jobs {
            if self.store.guest(job)?.is_some_and(|guest| guest.copies_files)
                && let (Ok(spec), Some(stored)) = (self.store.spec(job), self.store.find_job(job)?)
                && spec.visit().is_some_and(|visit| visit.is_staged)
            {
                transfer::remove_work_folder(self.site.clone(), (stored.owner, stored.group), spec.folder);
            }
        }
        if !jobs.is_empty() {
            self.forget_jobs(&jobs, true)?;
            self.has_pruned_guests = true;
            self.empty_trash();
        }
        if jobs.len() == BATCH {
            self.prune_guests_at = Some(Instant::now());
        } else if self.store.has_guests_to_prune()? {
            self.prune_guests_soon();
        }
        Ok(())
    }

    /// Output goes first: a crash in between leaves a job to prune again, and no file without a job.
    fn forget_jobs(&mut self, jobs: &[JobId], is_more: bool) -> Result<()> {
        if let Err(error) = output::discard(&self.site.home, jobs) {
            tracing::warn!("{error}");
        }
        self.store.prune(jobs)?;
        self.may_have_unused_blobs |= !jobs.is_empty();
        if !is_more && std::mem::take(&mut self.may_have_unused_blobs) {
            self.store.prune_blobs()?;
        }
        self.lift_bars()
    }
}
