//! Limits that a job is held to but that book nothing, and the means of enforcing them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::units::{format_duration, format_size, parse_duration, parse_size};
use crate::{Bytes, Refusal};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString, VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Limit {
    /// Of all the job's processes together, in seconds.
    CpuTime,
    /// Of all its processes, threads included.
    Processes,
    // The rest are of each process.
    ProcessCpuTime,
    FileSize,
    Core,
    Data,
    Stack,
    AddressSpace,
    OpenFiles,
}

pub type Limits = BTreeMap<Limit, u64>;

impl Limit {
    /// Reads `stack=64M`.
    pub fn parse_setting(text: &str) -> Result<(Self, u64), Refusal> {
        let unknown =
            || Refusal::invalid(format!("write NAME=VALUE, where NAME is one of {}", Self::VARIANTS.join(", ")));
        let (name, value) = text.split_once('=').ok_or_else(unknown)?;
        let limit: Self = name.to_ascii_lowercase().parse().map_err(|_| unknown())?;
        Ok((limit, limit.parse(value)?))
    }

    pub fn parse(self, value: &str) -> Result<u64, Refusal> {
        let value = match self {
            Self::CpuTime | Self::ProcessCpuTime => parse_duration(value)?.as_secs_f64().ceil() as u64,
            Self::Processes | Self::OpenFiles => {
                value.parse().map_err(|_| Refusal::invalid(format!("{self} is a count")))?
            }
            _ => parse_size(value)?,
        };
        self.check(value).map(|()| value)
    }

    pub fn check(self, value: u64) -> Result<(), Refusal> {
        match value {
            0 if !matches!(self, Self::Core | Self::FileSize) => {
                Err(Refusal::invalid(format!("nothing can run with {self}=0")))
            }
            _ if value > 1 << 60 || (self == Self::CpuTime && value > u32::MAX.into()) => {
                Err(Refusal::invalid(format!("that {self} is too large")))
            }
            _ => Ok(()),
        }
    }

    pub fn format(self, value: u64) -> String {
        match self {
            Self::CpuTime | Self::ProcessCpuTime => format_duration(Duration::from_secs(value)),
            Self::Processes | Self::OpenFiles => value.to_string(),
            _ => format_size(value),
        }
    }
}

/// A signal for the job's program, sent once when it nears a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Warning {
    pub signal: u8,
    /// How long before the limit on time or on CPU time.
    pub seconds_before: u32,
}

impl Warning {
    /// With a lead longer than the limit, half of that: at once, the program would not be ready for it.
    pub fn lead(self, limit: Duration) -> Duration {
        let lead = Duration::from_secs(self.seconds_before.into());
        if lead < limit { lead } else { limit / 2 }
    }
}

/// The folders in which the daemon may make cgroups. Where one is absent, that limit is sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cgroups {
    pub is_v2: bool,
    pub memory: Option<Bytes>,
    pub pids: Option<Bytes>,
    /// Where this is absent, no job is kept from any device.
    #[serde(default)]
    pub devices: Option<Bytes>,
}
