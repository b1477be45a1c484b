//! The configuration in force, with what follows from it on this machine.

mod checks;
mod gpus;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use qyard_core::Award;
use qyard_host::{Home, gpu, machine};
use qyard_model::config::{Config, Problem};
use qyard_model::shepherd::{Grant, Launch, Terms};
use qyard_model::units::format_size;
use qyard_model::{Capacity, Gpu, Measure, People};

pub(crate) use checks::check;
pub(crate) use gpus::probe_gpus;
pub(crate) use record::Record;
pub use record::ServeOptions;

use crate::site::Site;

/// It never changes: a new configuration makes a new one.
pub(crate) struct Setup {
    pub(crate) record: Record,
    pub(crate) config: Arc<Config>,
    pub(crate) capacity: Arc<Capacity>,
    survey: gpu::Survey,
    /// The device of each of the machine's cards, by index. Empty unless all are known.
    devices: BTreeMap<u32, (u32, u32)>,
}

impl Setup {
    /// The GPUs are looked for only if `earlier` does not tell.
    pub(crate) async fn new(mut record: Record, home: &Home, earlier: Option<&Self>) -> Result<Self, Vec<Problem>> {
        let config = Config::read(&record.document(), record.queue_names.clone(), record.is_shared)?;
        record.queue_names = config.queue_names.clone();
        let host = &config.host;
        let survey = match earlier.filter(|earlier| earlier.config.host.gpus == host.gpus) {
            Some(earlier) => earlier.survey.clone(),
            None if host.gpus.as_ref().is_some_and(Vec::is_empty) => gpu::Survey::default(),
            None => gpus::survey(home).await,
        };
        let declare = |(index, model): &(u32, Option<String>)| {
            let known = survey.gpus.iter().find(|gpu| gpu.index == *index).cloned();
            let gpu = known.unwrap_or_else(|| Gpu::declared(*index));
            Gpu { model: model.clone().unwrap_or(gpu.model), ..gpu }
        };
        let capacity = Capacity {
            cpus: host.cpus.unwrap_or_else(machine::cpus),
            cores: machine::cores(),
            memory_bytes: host.memory_bytes.unwrap_or_else(machine::memory_bytes),
            gpus: host.gpus.as_ref().map_or_else(|| survey.gpus.clone(), |list| list.iter().map(declare).collect()),
            resources: host.resources.clone(),
            classes: host.classes.clone(),
        };
        let devices: Option<_> = survey.gpus.iter().map(|gpu| Some((gpu.index, survey.device(gpu)?))).collect();
        let devices = devices.filter(|_| !capacity.gpus.iter().any(Gpu::is_declared)).unwrap_or_default();
        Ok(Self { record, config: Arc::new(config), capacity: Arc::new(capacity), survey, devices })
    }

    /// What is taken as given, although it may not be what was meant.
    pub(crate) fn doubts(&self) -> Vec<String> {
        let (cpus, memory, given) = (machine::cpus(), machine::memory_bytes(), &self.capacity);
        let more = |given, real| format!("{given} is more than the {real} that this machine has");
        let cpus = (given.cpus > cpus).then(|| more(format!("{} CPUs", given.cpus), cpus.to_string()));
        let memory = (given.memory_bytes > memory).then(|| more(format_size(given.memory_bytes), format_size(memory)));
        let config = &self.config;
        let no_default = config
            .default_queue
            .is_none()
            .then(|| "there is no default-queue, so every job must name its queue".into());
        let mut doubts: Vec<_> = [cpus, memory, no_default].into_iter().flatten().collect();
        let limited = config.queues.values().flat_map(|queue| queue.max.keys());
        for measure in BTreeSet::from_iter(limited.chain(config.caps.iter().map(|cap| &cap.measure))) {
            let is_known = |name| given.resources.contains_key(name) || config.cluster.resources.contains_key(name);
            if matches!(measure, Measure::Resource(name) if !is_known(name)) {
                doubts.push(format!("there is a limit on {measure}, but no host.{measure}"));
            }
        }
        for queue in config.queues.values() {
            let name = &queue.name;
            doubts.extend(
                (queue.allow == Some(People::default())).then(|| format!("queue {name} allows nobody but root")),
            );
            let too_much = queue.default.iter().filter(|(measure, amount)| {
                !queue.leads_away && given.amount_of(measure).is_some_and(|has| **amount > has)
            });
            doubts.extend(
                too_much.map(|(measure, _)| format!("default.{measure} of queue {name} is more than this host has")),
            );
        }
        doubts
    }

    /// Whether NVML knows any of the GPUs.
    pub(crate) fn has_nvml(&self) -> bool {
        !self.capacity.gpus.iter().all(Gpu::is_declared)
    }

    pub(crate) fn fences_gpus(&self, site: &Site) -> bool {
        site.cgroups.devices.is_some() && !self.devices.is_empty() && self.has_nvml()
    }

    /// Adds what the site and the queue have to say. The owner's account is added on the way out.
    pub(crate) fn grant(&self, site: &Site, award: Award, mut launch: Launch) -> Grant {
        let Award { first, count, allocation, time_limit, owner, group, .. } = award;
        let (queue, gpus) = (&self.config.queues[&award.queue], &allocation.gpus);
        launch.spec.limits = queue.limits(&launch.spec.limits);
        for (limit, most) in launch.spec.visit().map(|visit| visit.ceilings.clone()).unwrap_or_default() {
            launch.spec.limits.entry(limit).and_modify(|own| *own = most.min(*own)).or_insert(most);
        }
        let is_restricted = !gpus.is_empty() || (site.is_shared && !self.capacity.gpus.is_empty());
        let is_fenced = is_restricted && self.fences_gpus(site);
        let others = self.devices.iter().filter(|(index, _)| is_fenced && gpus.iter().all(|own| own.index != **index));
        // CUDA counts only the cards that it can open.
        let indices = (0..).zip(gpus).map(|(number, gpu)| if is_fenced { number } else { gpu.index });
        let visit = launch.spec.visit();
        let terms = Terms {
            host: site.standing().name.clone(),
            queue: visit.and_then(|visit| visit.queue.clone()).unwrap_or_else(|| queue.name.clone()),
            owner,
            group,
            account: None,
            is_shared: site.is_shared,
            cgroups: site.cgroups.clone(),
            scratch_root: self.config.host.scratch.clone(),
            memory_limit: queue
                .memory_limit(&allocation.demand, &launch.spec)
                .into_iter()
                .chain(visit.and_then(|visit| visit.memory_limit))
                .min(),
            output_limit: self.config.keep_per_user,
            denied_devices: others.map(|(_, device)| *device).collect(),
            visible_gpus: is_restricted.then(|| indices.collect()),
            nice: queue.nice,
            shell: queue.shell.clone(),
            hooks: queue.hooks.clone(),
        };
        Grant { first, count, allocation, time_limit, launch, terms }
    }
}
