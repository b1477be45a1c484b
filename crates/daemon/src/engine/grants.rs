//! From the core's award to a shepherd's grant, unless the job's owner is in no state to run it.

use std::sync::Arc;
use std::time::Duration;

use qyard_core::{Award, Bar};
use qyard_model::shepherd::Order;
use qyard_model::{Tasks, Time, UserId};
use qyard_store::Result;

use super::{Engine, Input};
use crate::site::Site;

const LOOK_UP_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

impl Engine {
    /// As `stage`.
    pub(super) fn stage_grant(&mut self, now: Time, award: Award) -> Result<bool> {
        let keeps_too_much = self.keeps_too_much(award.owner)?;
        let Some(core) = &mut self.core else { return Ok(true) };
        let Award { shepherd, first, count, owner, .. } = award;
        if keeps_too_much {
            core.withhold(shepherd, owner, Bar::KeepsTooMuch);
            return Ok(false);
        }
        let tasks = Tasks { first: first.position, last: first.position + (count - 1) };
        match self.store.launch(first.job, tasks) {
            Ok(launch) => {
                self.orders.push((shepherd, Order::Grant(Box::new(self.setup.grant(&self.site, award, launch)))));
                Ok(true)
            }
            Err(error) if error.is_damaged_record() => {
                tracing::error!("job {} is set aside: {error}", first.job);
                core.fail_damaged(now, first.job, tasks);
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn keeps_too_much(&self, user: UserId) -> Result<bool> {
        self.setup.config.keep_per_user.map_or(Ok(false), |most| Ok(self.store.kept_bytes(user)? > most))
    }

    /// After a pruning, or a change of the limit.
    pub(super) fn lift_bars(&mut self) -> Result<()> {
        for user in self.core.as_ref().map(|core| core.barred(Bar::KeepsTooMuch)).unwrap_or_default() {
            if !self.keeps_too_much(user)? {
                self.core.iter_mut().for_each(|core| core.lift(user, Bar::KeepsTooMuch));
            }
        }
        Ok(())
    }
}

/// Goes on until the user is found.
pub(super) fn look_up(site: Arc<Site>, user: UserId) {
    tokio::spawn(async move {
        let mut pause = LOOK_UP_EVERY.0;
        loop {
            match site.directory.account(user).await {
                Ok(account) => return site.tell(Input::LookedUp(account)),
                Err(_) => tokio::time::sleep(pause).await,
            }
            pause = (pause * 2).min(LOOK_UP_EVERY.1);
        }
    });
}
