//! The limits that the kernel keeps on each of a job's processes.

use qyard_model::{Limit, Limits, Refusal};
use rustix::process::{Resource, Rlimit, getrlimit};

fn setting(limit: Limit, value: u64) -> Option<(Resource, Rlimit)> {
    let resource = match limit {
        Limit::CpuTime | Limit::Processes => return None,
        Limit::ProcessCpuTime => Resource::Cpu,
        Limit::FileSize => Resource::Fsize,
        Limit::Core => Resource::Core,
        Limit::Data => Resource::Data,
        Limit::Stack => Resource::Stack,
        Limit::AddressSpace => Resource::As,
        Limit::OpenFiles => Resource::Nofile,
    };
    // At the hard limit the kernel sends KILL, which would not tell why.
    let maximum = value.saturating_add((resource == Resource::Cpu).into());
    Some((resource, Rlimit { current: Some(value), maximum: Some(maximum) }))
}

pub(crate) fn of(limits: &Limits) -> Vec<(Resource, Rlimit)> {
    limits.iter().filter_map(|(limit, value)| setting(*limit, *value)).collect()
}

/// Refuses what is above this process's own hard limits.
pub fn check(limits: &Limits) -> Result<(), Refusal> {
    for (&limit, &value) in limits {
        if let Some((resource, wanted)) = setting(limit, value)
            && let Some(most) = getrlimit(resource).maximum.filter(|most| wanted.maximum > Some(*most))
        {
            return Err(Refusal::invalid(format!(
                "the limit {limit} cannot be above the daemon's own, {}",
                limit.format(most)
            )));
        }
    }
    Ok(())
}
