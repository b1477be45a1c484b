//! Everything that a job has an amount of, and that a queue can therefore limit.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use strum::VariantNames;

use crate::units::{counted, format_duration, format_size, parse_duration, parse_size};
use crate::{Demand, Limit, Refusal, WHOLE_GPU, check_label, serde_as_text};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    /// Tasks that have started and not ended.
    Running,
    /// Unfinished jobs. An array is one.
    Jobs,
    /// The size of an array.
    Tasks,
    Cpus,
    Memory,
    /// In thousandths.
    Gpus,
    /// In milliseconds.
    Time,
    Limit(Limit),
    Resource(String),
}

pub type Amounts = BTreeMap<Measure, u64>;

const NAMED: [(&str, Measure); 7] = [
    ("running", Measure::Running),
    ("jobs", Measure::Jobs),
    ("tasks", Measure::Tasks),
    ("cpus", Measure::Cpus),
    ("memory", Measure::Memory),
    ("gpus", Measure::Gpus),
    ("time", Measure::Time),
];

impl Measure {
    /// With `resource.NAME` for all the named resources.
    pub fn all() -> impl Iterator<Item = Self> {
        let limits = Limit::VARIANTS.iter().filter_map(|name| name.parse().ok()).map(Self::Limit);
        NAMED.into_iter().map(|(_, measure)| measure).chain(limits).chain([Self::Resource("NAME".into())])
    }

    pub fn is_of_one_job(&self) -> bool {
        !matches!(self, Self::Running | Self::Jobs)
    }

    /// Whether it makes sense to add it up over jobs.
    pub fn adds_up(&self) -> bool {
        !matches!(self, Self::Tasks | Self::Time | Self::Limit(_))
    }

    /// How much of it a running task takes.
    pub fn booked_by(&self, demand: &Demand) -> u64 {
        let extras = demand.extras();
        match self {
            Self::Running => 1,
            Self::Cpus => demand.cpus.into(),
            Self::Memory => extras.memory_bytes,
            Self::Gpus => extras.gpu_thousandths.into(),
            Self::Resource(name) => extras.resources.get(name).map_or(0, |count| (*count).into()),
            Self::Jobs | Self::Tasks | Self::Time | Self::Limit(_) => 0,
        }
    }

    pub fn parse(&self, text: &str) -> Result<u64, Refusal> {
        match self {
            Self::Memory => parse_size(text),
            Self::Time => Ok(parse_duration(text)?.as_millis() as u64),
            Self::Limit(limit) => limit.parse(text),
            Self::Gpus => {
                let count = text.parse().ok().filter(|count| (0.0..1e6).contains(count));
                count.map(gpu_thousandths).map(u64::from).ok_or_else(|| Refusal::invalid("GPUs look like 2 or 0.5"))
            }
            _ => text.parse::<u32>().map(u64::from).map_err(|_| Refusal::invalid("it takes a whole number, such as 4")),
        }
    }

    /// `4 CPUs`, `2 GiB of memory`.
    pub fn describe(&self, amount: u64) -> String {
        match self {
            Self::Running => counted(amount, "running job"),
            Self::Jobs => counted(amount, "unfinished job"),
            Self::Tasks => counted(amount, "task"),
            Self::Cpus => counted(amount, "CPU"),
            Self::Memory => format!("{} of memory", format_size(amount)),
            Self::Gpus if amount == u64::from(WHOLE_GPU) => "1 GPU".into(),
            Self::Gpus => format!("{} GPUs", amount as f64 / f64::from(WHOLE_GPU)),
            Self::Time => format!("{} of time", format_duration(Duration::from_millis(amount))),
            Self::Limit(limit) => format!("{limit}={}", limit.format(amount)),
            Self::Resource(name) => format!("{amount} of {name}"),
        }
    }

    /// How to ask for no more than that amount.
    pub fn advice(&self, amount: u64) -> String {
        let option = match self {
            _ if amount == 0 && self.adds_up() => return "ask for none, or use another queue".into(),
            Self::Tasks => format!("--array 1-{amount}"),
            Self::Memory => format!("--memory {}M", amount >> 20),
            Self::Gpus => format!("--gpus {}", amount as f64 / f64::from(WHOLE_GPU)),
            Self::Time => format!("--time {}", format_duration(Duration::from_millis(amount))),
            Self::Limit(limit) => format!("--limit {limit}={}", limit.format(amount).replace(' ', "")),
            Self::Resource(name) => format!("--resource {name}={amount}"),
            _ => format!("--{self} {amount}"),
        };
        format!("use {option} or less")
    }
}

/// Rounded down, so that three times 0.3333 fit.
pub(crate) fn gpu_thousandths(gpus: f64) -> u32 {
    (gpus * f64::from(WHOLE_GPU) + 1e-6) as u32
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Limit(limit) => limit.fmt(f),
            Self::Resource(name) => write!(f, "resource.{name}"),
            _ => f.write_str(NAMED.iter().find(|(_, measure)| measure == self).map_or("", |(name, _)| name)),
        }
    }
}

impl FromStr for Measure {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        if let Some(name) = text.strip_prefix("resource.") {
            return check_label(name).map(Self::Resource);
        }
        let named = NAMED.into_iter().find(|(name, _)| *name == text).map(|(_, measure)| measure);
        named.or_else(|| text.parse().ok().map(Self::Limit)).ok_or_else(|| Refusal::invalid("there is no such measure"))
    }
}

serde_as_text!(Measure);
