//! What the daemon shares out: the machine's own figures, unless `serve` was given others.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use qyard_host::{Home, gpu, machine};
use qyard_model::units::format_size;
use qyard_model::{Capacity, Gpu};

use crate::engine::Input;
use crate::site::{ServeOptions, Site};

/// A card that is asleep takes seconds to wake, and one that is broken never does.
const PROBE_WITHIN: Duration = Duration::from_secs(15);

async fn survey_gpus(home: &Home) -> std::io::Result<gpu::Survey> {
    let output = tokio::process::Command::from(gpu::command(home)).kill_on_drop(true).output();
    gpu::parse(tokio::time::timeout(PROBE_WITHIN, output).await??)
}

/// Also says whether NVML knows any of the GPUs.
pub(crate) async fn find(home: &Home, options: &ServeOptions) -> (Capacity, bool) {
    let (cpus, memory_bytes) = (machine::cpus(), machine::memory_bytes());
    if let Some(given) = options.cpus.filter(|given| *given > cpus) {
        tracing::warn!("--cpus {given} is more than the {cpus} that this machine has");
    }
    if let Some(given) = options.memory_bytes.filter(|given| *given > memory_bytes) {
        tracing::warn!(
            "--memory {} is more than the {} that this machine has",
            format_size(given),
            format_size(memory_bytes)
        );
    }
    let found = match &options.gpus {
        Some(declared) if declared.is_empty() => Vec::new(),
        _ => {
            survey_gpus(home)
                .await
                .inspect_err(|error| tracing::warn!("cannot look for GPUs: {error}"))
                .unwrap_or_default()
                .gpus
        }
    };
    let declare = |(index, model): &(u32, Option<String>)| {
        let known = found.iter().find(|gpu| gpu.index == *index).cloned();
        let gpu = known.unwrap_or_else(|| Gpu::declared(*index));
        Gpu { model: model.clone().unwrap_or(gpu.model), ..gpu }
    };
    let gpus: Vec<_> =
        options.gpus.as_ref().map_or_else(|| found.clone(), |declared| declared.iter().map(declare).collect());
    let has_nvml = gpus.iter().any(|gpu| found.iter().any(|known| known.uuid == gpu.uuid));
    let capacity = Capacity {
        cpus: options.cpus.unwrap_or(cpus),
        cores: machine::cores(),
        memory_bytes: options.memory_bytes.unwrap_or(memory_bytes),
        gpus,
        resources: options.resources.clone(),
        classes: options.classes.clone(),
    };
    (capacity, has_nvml)
}

/// Tells the engine which GPUs are in use from outside, or are not there any more.
pub(crate) fn probe_gpus(site: Arc<Site>) {
    tokio::spawn(async move {
        let mut barred = BTreeSet::new();
        if site.has_nvml {
            let survey = survey_gpus(&site.home)
                .await
                .inspect_err(|error| tracing::warn!("cannot look at the GPUs: {error}"))
                .unwrap_or_default();
            // One that has another index now is not the card that a job would be told to use.
            let is_there = |own: &Gpu| survey.gpus.iter().any(|gpu| (&gpu.uuid, gpu.index) == (&own.uuid, own.index));
            let missing = site.capacity.gpus.iter().filter(|gpu| !gpu.is_declared() && !is_there(gpu));
            barred = missing.map(|gpu| gpu.uuid.clone()).chain(survey.busy.iter().cloned()).collect();
        }
        site.tell(Input::GpusProbed(barred));
    });
}
