//! Asking the machine about its GPUs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use qyard_host::{Home, gpu};
use qyard_model::Gpu;

use crate::engine::Input;
use crate::site::Site;

/// A card that is asleep takes seconds to wake, and one that is broken never does.
const PROBE_WITHIN: Duration = Duration::from_secs(15);

pub(super) async fn survey(home: &Home) -> gpu::Survey {
    let output = tokio::process::Command::from(gpu::command(home)).kill_on_drop(true).output();
    let survey = async { gpu::parse(tokio::time::timeout(PROBE_WITHIN, output).await??) };
    survey.await.inspect_err(|error| tracing::warn!("cannot look at the GPUs: {error}")).unwrap_or_default()
}

/// Tells the engine which GPUs are in use from outside, or are not there any more.
pub(crate) fn probe_gpus(site: Arc<Site>) {
    tokio::spawn(async move {
        let (setup, mut barred) = (site.setup(), BTreeSet::new());
        if setup.has_nvml() {
            let survey = survey(&site.home).await;
            // One that has another index now is not the card that a job would be told to use.
            let is_there = |own: &Gpu| survey.gpus.iter().any(|gpu| (&gpu.uuid, gpu.index) == (&own.uuid, own.index));
            let missing = setup.capacity.gpus.iter().filter(|gpu| !gpu.is_declared() && !is_there(gpu));
            barred = missing.map(|gpu| gpu.uuid.clone()).chain(survey.busy.iter().cloned()).collect();
        }
        site.tell(Input::GpusProbed(barred));
    });
}
