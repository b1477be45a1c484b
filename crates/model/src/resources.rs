//! What a host has, what a job asks of it, and what the job is given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Measure, Refusal, limits};

/// Shares of a GPU are counted in thousandths.
pub const WHOLE_GPU: u32 = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub cpus: u32,
    /// The processors that jobs can be pinned to.
    pub cores: Vec<u32>,
    pub memory_bytes: u64,
    pub gpus: Vec<Gpu>,
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
}

impl Capacity {
    /// `None` for what a host has no amount of.
    pub fn amount_of(&self, measure: &Measure) -> Option<u64> {
        match measure {
            Measure::Cpus => Some(self.cpus.into()),
            Measure::Memory => Some(self.memory_bytes),
            Measure::Gpus => Some(self.gpus.len() as u64 * u64::from(WHOLE_GPU)),
            Measure::Resource(name) => Some(self.resources.get(name).map_or(0, |count| (*count).into())),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// What it is booked by. Unlike its index, this survives a card being added or removed.
    pub uuid: String,
    /// In the order of the PCI bus.
    pub index: u32,
    pub model: String,
}

/// The start of the id of a GPU that NVML does not know.
const DECLARED: &str = "declared-";

impl Gpu {
    pub fn declared(index: u32) -> Self {
        Self { uuid: format!("{DECLARED}{index}"), index, model: "GPU".into() }
    }

    pub fn is_declared(&self) -> bool {
        self.uuid.starts_with(DECLARED)
    }

    /// NVML may have answered one daemon and not the next.
    pub fn is(&self, other: &Self) -> bool {
        if self.is_declared() || other.is_declared() { self.index == other.index } else { self.uuid == other.uuid }
    }

    /// `a100` picks an "NVIDIA A100-SXM4-80GB", and `a10` does not.
    pub fn is_model(&self, wanted: &str) -> bool {
        let words = |text: &str| -> Vec<String> {
            let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
            words.map(str::to_lowercase).collect()
        };
        let own = words(&self.model);
        words(wanted).iter().all(|word| own.contains(word))
    }
}

/// What each task of a job books.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Demand {
    pub cpus: u32,
    /// Most jobs ask for nothing else, and then it takes no room.
    extras: Option<Arc<Extras>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Extras {
    /// Booked, and also the limit. 0 for neither.
    pub memory_bytes: u64,
    /// Less than one GPU, or a whole number of them.
    pub gpu_thousandths: u32,
    pub gpu_model: Option<String>,
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
    /// Those that its host must not be of.
    pub not_classes: BTreeSet<String>,
    pub pin: bool,
}

static NO_EXTRAS: Extras = Extras {
    memory_bytes: 0,
    gpu_thousandths: 0,
    gpu_model: None,
    resources: BTreeMap::new(),
    classes: BTreeSet::new(),
    not_classes: BTreeSet::new(),
    pin: false,
};

impl Default for Demand {
    fn default() -> Self {
        Self { cpus: 1, extras: None }
    }
}

impl Demand {
    pub fn new(cpus: u32, extras: Extras) -> Self {
        Self { cpus, extras: (extras != NO_EXTRAS).then(|| Arc::new(extras)) }
    }

    pub fn extras(&self) -> &Extras {
        self.extras.as_deref().unwrap_or(&NO_EXTRAS)
    }

    pub fn has_extras(&self) -> bool {
        self.extras.is_some()
    }
}

impl Extras {
    pub fn gpus(&self) -> f64 {
        f64::from(self.gpu_thousandths) / f64::from(WHOLE_GPU)
    }

    /// How many cards, and how much of each.
    pub fn gpu_split(&self) -> (usize, u32) {
        (self.gpu_thousandths.div_ceil(WHOLE_GPU) as usize, self.gpu_thousandths.min(WHOLE_GPU))
    }
}

/// A demand, with the very GPUs and processors that meet it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub demand: Demand,
    pub gpus: Vec<Gpu>,
    pub cores: Vec<u32>,
}

/// For the names of hosts, resources and classes, which turn up in messages and variables.
pub fn check_label(text: &str) -> Result<String, Refusal> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && (1..=limits::LABEL_BYTES).contains(&text.len()) {
        return Ok(text.into());
    }
    Err(Refusal::invalid(format!(
        "a name has up to {} letters, digits, dots, dashes and underscores",
        limits::LABEL_BYTES
    )))
}
