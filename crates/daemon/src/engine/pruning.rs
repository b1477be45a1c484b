//! Forgetting finished jobs and their output, by age and on request.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use qyard_host::output;
use qyard_model::api::Pruned;
use qyard_model::{JobId, Refusal, Role, Time};
use qyard_store::Result;

use super::requests::not_yours;
use super::{Chosen, Engine};

/// Jobs pruned in one turn, so that the queue keeps moving.
const BATCH: usize = 2000;
/// Age is checked on a turn that something else caused: an idle daemon does not wake for it.
const CHECK_EVERY: Duration = Duration::from_secs(3600);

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
        let home = self.site.home.clone();
        tokio::task::spawn_blocking(move || output::empty_trash(&home).inspect_err(|error| tracing::warn!("{error}")));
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
