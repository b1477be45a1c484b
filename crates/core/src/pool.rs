//! What is free of a host's capacity, now or at some later moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use qyard_model::api::Free;
use qyard_model::units::{counted, format_size};
use qyard_model::{Allocation, Capacity, Demand, Extras, WHOLE_GPU};

/// Counts go below zero when running jobs outlast a cut in capacity.
#[derive(Clone)]
pub(crate) struct Pool {
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) cpus: i64,
    pub(crate) memory_bytes: i64,
    /// Thousandths, for each of the capacity's GPUs.
    pub(crate) gpus: Vec<i64>,
    /// The GPUs that work from outside the queue is using, or that may not be handed out just now.
    pub(crate) barred_gpus: BTreeSet<String>,
    pinned: BTreeSet<u32>,
    pub(crate) resources: BTreeMap<String, i64>,
}

/// The first thing that a demand lacks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Shortage {
    Class(String),
    Resource(String),
    Gpus,
    Memory,
    Cpus,
    Cores,
}

impl Pool {
    pub(crate) fn new(capacity: Arc<Capacity>) -> Self {
        Self {
            cpus: capacity.cpus.into(),
            memory_bytes: capacity.memory_bytes.min(i64::MAX as u64 / 2) as i64,
            gpus: vec![WHOLE_GPU.into(); capacity.gpus.len()],
            barred_gpus: BTreeSet::new(),
            pinned: BTreeSet::new(),
            resources: capacity.resources.iter().map(|(name, count)| (name.clone(), i64::from(*count))).collect(),
            capacity,
        }
    }

    pub(crate) fn take(&mut self, allocation: &Allocation) {
        self.add(allocation, -1);
        self.pinned.extend(&allocation.cores);
    }

    pub(crate) fn give(&mut self, allocation: &Allocation) {
        self.add(allocation, 1);
        allocation.cores.iter().for_each(|core| _ = self.pinned.remove(core));
    }

    fn add(&mut self, Allocation { demand, gpus, .. }: &Allocation, sign: i64) {
        let extras = demand.extras();
        self.cpus += sign * i64::from(demand.cpus);
        self.memory_bytes = self.memory_bytes.saturating_add(sign * (extras.memory_bytes.min(1 << 60) as i64));
        // A job whose record of its cards is lost may be on any of them.
        for (own, free) in self.capacity.gpus.iter().zip(&mut self.gpus) {
            *free += sign
                * i64::from(extras.gpu_split().1)
                * i64::from(gpus.is_empty() || gpus.iter().any(|gpu| gpu.is(own)));
        }
        for (name, count) in &extras.resources {
            self.resources.get_mut(name).into_iter().for_each(|free| *free += sign * i64::from(*count));
        }
    }

    /// The GPUs that could each give the demand its share, fullest first, so that whole ones stay whole.
    fn gpus_for(&self, demand: &Demand) -> Vec<usize> {
        let extras = demand.extras();
        let suits = |number: &usize| {
            let gpu = &self.capacity.gpus[*number];
            self.gpus[*number] >= extras.gpu_split().1.into()
                && !self.barred_gpus.contains(&gpu.uuid)
                && extras.gpu_model.as_ref().is_none_or(|model| gpu.is_model(model))
        };
        let mut found: Vec<_> = (0..self.gpus.len()).filter(|_| extras.gpu_thousandths > 0).filter(suits).collect();
        found.sort_by_key(|number| self.gpus[*number]);
        found
    }

    pub(crate) fn place(&self, demand: &Demand) -> Result<Allocation, Shortage> {
        let extras = demand.extras();
        let unwanted = extras.not_classes.intersection(&self.capacity.classes);
        if let Some(class) = extras.classes.difference(&self.capacity.classes).chain(unwanted).next() {
            return Err(Shortage::Class(class.clone()));
        }
        let is_short =
            |(name, count): &(&String, &u32)| self.resources.get(*name).is_none_or(|free| *free < i64::from(**count));
        if let Some((name, _)) = extras.resources.iter().find(is_short) {
            return Err(Shortage::Resource(name.clone()));
        }
        let gpus = self.gpus_for(demand);
        let gpus = gpus.get(..extras.gpu_split().0).ok_or(Shortage::Gpus)?;
        if extras.memory_bytes > self.memory_bytes.max(0).unsigned_abs() {
            return Err(Shortage::Memory);
        }
        if i64::from(demand.cpus) > self.cpus {
            return Err(Shortage::Cpus);
        }
        let wanted = if extras.pin { demand.cpus as usize } else { 0 };
        let cores: Vec<_> =
            self.capacity.cores.iter().copied().filter(|core| !self.pinned.contains(core)).take(wanted).collect();
        if cores.len() < wanted {
            return Err(Shortage::Cores);
        }
        let gpus = gpus.iter().map(|number| self.capacity.gpus[*number].clone()).collect();
        Ok(Allocation { demand: demand.clone(), gpus, cores })
    }

    pub(crate) fn free(&self) -> Free {
        let gpus = self.capacity.gpus.iter().zip(&self.gpus).filter(|(gpu, _)| !self.barred_gpus.contains(&gpu.uuid));
        Free {
            memory_bytes: self.memory_bytes.max(0).unsigned_abs(),
            gpus: gpus.map(|(_, share)| (*share).max(0) as f64).sum::<f64>().abs() / f64::from(WHOLE_GPU),
            resources: self.resources.iter().map(|(name, count)| (name.clone(), (*count).max(0) as u32)).collect(),
        }
    }

    /// Whole cards, or for a share the largest that is left of one.
    fn gpus_on_offer(&self, demand: &Demand) -> f64 {
        let (extras, whole) = (demand.extras(), f64::from(WHOLE_GPU));
        if extras.gpu_thousandths >= WHOLE_GPU {
            return self.gpus_for(demand).len() as f64;
        }
        let any_share = Demand::new(1, Extras { gpu_thousandths: 1, ..extras.clone() });
        self.gpus_for(&any_share).last().map_or(0.0, |number| self.gpus[*number] as f64 / whole)
    }

    /// How much of what is short the demand wants, and how much this pool has.
    pub(crate) fn compare(&self, demand: &Demand, shortage: &Shortage) -> (String, String) {
        let (extras, has) = (demand.extras(), |count: i64| count.max(0).to_string());
        match shortage {
            Shortage::Class(name) if extras.not_classes.contains(name) => {
                (format!("a host other than {name}"), "none".into())
            }
            Shortage::Class(name) => (format!("the class {name}"), "none".into()),
            Shortage::Resource(name) => {
                (format!("{} of {name}", extras.resources[name]), has(self.resources.get(name).copied().unwrap_or(0)))
            }
            Shortage::Gpus => {
                let model = extras.gpu_model.as_ref().map(|model| format!(" of the model {model}")).unwrap_or_default();
                let plural = if extras.gpu_thousandths == WHOLE_GPU { "" } else { "s" };
                (format!("{} GPU{plural}{model}", extras.gpus()), self.gpus_on_offer(demand).to_string())
            }
            Shortage::Memory => (
                format!("{} of memory", format_size(extras.memory_bytes)),
                format_size(self.memory_bytes.max(0).unsigned_abs()),
            ),
            Shortage::Cpus => (counted(demand.cpus, "CPU"), has(self.cpus)),
            Shortage::Cores => (
                format!("{} to pin to", counted(demand.cpus, "processor")),
                self.capacity.cores.len().saturating_sub(self.pinned.len()).to_string(),
            ),
        }
    }

    /// Of a pool with nothing taken: why the demand can never be met, and the nearest thing that can.
    pub(crate) fn misfit(&self, demand: &Demand, host: &str) -> Option<String> {
        let shortage = self.place(demand).err()?;
        let (wanted, has) = self.compare(demand, &shortage);
        let among = |what: &str, names: Vec<&str>, option: &str| match names[..] {
            [] => format!("`qyard config set host.{option}` declares {what}"),
            _ => format!("its {what} are: {}", names.join(", ")),
        };
        let alias = |name: &str, kind: &str| {
            format!(
                "; `qyard config set alias.{name}={kind}.NAME` makes it another name for one, and `=none` has it only recorded"
            )
        };
        let capacity = &self.capacity;
        let nearest = match &shortage {
            Shortage::Class(name) if demand.extras().not_classes.contains(name) => {
                return Some(format!("asks for {wanted}"));
            }
            Shortage::Class(name) => {
                among("classes", capacity.classes.iter().map(String::as_str).collect(), "classes=NAME")
                    + &alias(name, "class")
            }
            Shortage::Resource(name) if self.resources.contains_key(name) => {
                format!("use --resource {name}={has} or less")
            }
            Shortage::Resource(name) => {
                among("resources", self.resources.keys().map(String::as_str).collect(), "resource.NAME=N")
                    + &alias(name, "resource")
            }
            Shortage::Gpus if has == "0" => {
                among("GPUs", capacity.gpus.iter().map(|gpu| gpu.model.as_str()).collect(), "gpus=0,1")
            }
            Shortage::Gpus => {
                let model = demand.extras().gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
                format!("use --gpus {model}{has} or fewer")
            }
            Shortage::Memory => format!("use --memory {}M or less", self.memory_bytes >> 20),
            Shortage::Cpus | Shortage::Cores => format!("use --cpus {has} or fewer"),
        };
        let has =
            if has == "0" || has == "none" { format!("which {host} lacks") } else { format!("and {host} has {has}") };
        Some(format!("asks for {wanted}, {has}; {nearest}"))
    }
}
