//! Putting a new configuration in force.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use qyard_model::api::QueueLoad;
use qyard_model::config::Problem;
use qyard_model::{GroupId, QueueId, UserId};
use qyard_store::Result;

use super::Engine;
use crate::setup::Setup;

impl Engine {
    pub(super) fn configure(&mut self, setup: Arc<Setup>, is_trial: bool) -> Result<Vec<Problem>> {
        let (core, store) = self.parts()?;
        let problems = core.objections_to(&setup.config);
        if is_trial || !problems.is_empty() {
            return Ok(problems);
        }
        setup.record.save(store)?;
        core.configure(setup.config.clone(), setup.capacity.clone());
        self.setup = setup.clone();
        self.prune_at = Instant::now();
        self.lift_bars()?;
        self.after_commit(|site| drop(site.setup.send_replace(setup)));
        Ok(Vec::new())
    }

    pub(super) fn queues(
        &mut self,
        user: UserId,
        group: GroupId,
    ) -> Result<BTreeMap<QueueId, (QueueLoad, Vec<String>)>> {
        let (config, (core, _)) = (self.setup.config.clone(), self.parts()?);
        let mut loads = core.queue_loads();
        let standing =
            |id: &QueueId| (*id, (loads.remove(id).unwrap_or_default(), core.describe_caps(*id, user, group)));
        Ok(config.queues.keys().map(standing).collect())
    }
}
