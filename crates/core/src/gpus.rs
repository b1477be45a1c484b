//! Keeping off GPUs that work from outside the queue is using.
//!
//! The host is asked only while a job waits for a GPU, and none is handed out on an old answer.

use std::collections::BTreeSet;
use std::time::Duration;

use qyard_model::Time;

use crate::pool::Shortage;
use crate::ready::Gate;
use crate::{Core, Effect};

const FRESH_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct GpuWatch {
    pub(crate) busy: BTreeSet<String>,
    heard_at: Option<Time>,
    pub(crate) is_asking: bool,
    /// By a job that the pass under way has looked at.
    is_wanted: bool,
    pub(crate) ask_at: Option<Time>,
}

impl GpuWatch {
    /// Says whether GPUs can be handed out on what is known.
    pub(crate) fn want(&mut self, now: Time) -> bool {
        self.is_wanted = true;
        self.is_fresh(now)
    }

    fn is_fresh(&self, now: Time) -> bool {
        self.heard_at.is_some_and(|at| at <= now && now < at + FRESH_FOR)
    }
}

impl Core {
    /// The answer to `Effect::ProbeGpus`, by UUID.
    pub fn gpus_probed(&mut self, now: Time, busy: BTreeSet<String>) {
        self.gpu_watch = GpuWatch { busy, heard_at: Some(now), ..GpuWatch::default() };
        self.lanes.free.barred_gpus.clone_from(&self.gpu_watch.busy);
        [Gate::Short(Shortage::Gpus), Gate::Reserved].into_iter().for_each(|gate| self.open(&gate));
    }

    pub(crate) fn watch_gpus(&mut self, now: Time) {
        let watch = &mut self.gpu_watch;
        let is_wanted = std::mem::take(&mut watch.is_wanted) && !self.whole.capacity.gpus.is_empty();
        watch.ask_at = watch.heard_at.filter(|_| is_wanted && watch.is_fresh(now)).map(|at| at + FRESH_FOR);
        if is_wanted && !watch.is_fresh(now) && !std::mem::replace(&mut watch.is_asking, true) {
            self.effects.push(Effect::ProbeGpus);
        }
    }
}
