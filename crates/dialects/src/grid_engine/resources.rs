//! What `-l` and `-pe` ask for.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use qyard_model::api::JobOptions;
use qyard_model::{Limit, Reach, Warning};

use crate::options::{Given, Unsupported};
use crate::values::{binary_unit, clock_seconds, number, scaled, signal, split_list};

/// From a soft limit on time to the end, where there is no hard one.
const NOTIFY_SECONDS: f64 = 60.0;

/// The values of an option that come after `-hard`, or else those after `-soft`.
pub(super) fn listed(given: &Given, option: &str, is_hard: bool) -> Vec<String> {
    let (mut items, mut mode) = (Vec::new(), "hard");
    for (key, value) in given.items() {
        mode = if ["hard", "soft"].contains(&key) { key } else { mode };
        if key == option && is_hard == (mode == "hard") {
            items.extend(split_list(&value.to_string()).flat_map(str::split_whitespace).map(String::from));
        }
    }
    items
}

/// A small letter counts in thousands.
fn size(text: &str) -> Option<u64> {
    scaled(text, |unit| match unit.strip_suffix(['b', 'B']).unwrap_or(unit) {
        "" => Some(1),
        unit if unit.starts_with(char::is_lowercase) => binary_unit(unit).map(|size| 1000u64.pow(size.ilog2() / 10)),
        unit => binary_unit(unit),
    })
}

/// The name, and the least of its range.
pub(super) fn parallel_environment(given: &Given) -> Result<Option<(String, u32)>> {
    let Some(text) = given.text("pe") else { return Ok(None) };
    let (name, range) = text.rsplit_once(' ').unwrap_or_default();
    let least = range
        .split(['-', ','])
        .next()
        .and_then(|least| if least.is_empty() && range.len() > 1 { Some(1) } else { number(least) });
    Ok(Some((
        name.into(),
        least.filter(|slots| *slots > 0).ok_or_else(|| anyhow!("\"{range}\" is no range of slots"))?,
    )))
}

/// `slots` are those that the job has if the options name none. Gives whether it wants a host to itself.
pub(super) fn apply(job: &mut JobOptions, given: &Given, slots: u32) -> Result<bool> {
    let [hard, soft] = [true, false].map(|is_hard| listed(given, "l", is_hard));
    let asked: BTreeMap<&str, &str> = hard.iter().map(|item| item.split_once('=').unwrap_or((item, "true"))).collect();
    let (mut limit, mut booking, mut soft_time, mut is_exclusive) = (None::<u64>, None, None, false);
    for (name, value) in asked {
        let is_endless = value.eq_ignore_ascii_case("infinity");
        let misread = |kind| anyhow!("attribute \"{name}\" is not {kind} value");
        let seconds = || if is_endless { Ok(0.0) } else { clock_seconds(value).ok_or_else(|| misread("a time")) };
        let bytes = || if is_endless { Ok(0) } else { size(value).ok_or_else(|| misread("a memory")) };
        let count = || {
            if value.eq_ignore_ascii_case("true") {
                Ok(1)
            } else {
                number::<u32>(value).ok_or_else(|| misread("an integer"))
            }
        };
        let mut set = |limit, amount: u64| job.limits.extend((!is_endless).then_some((limit, amount)));
        match name {
            "h_cpu" | "s_cpu" => set(Limit::ProcessCpuTime, seconds()?.ceil() as u64),
            "h_fsize" | "s_fsize" => set(Limit::FileSize, bytes()?),
            "h_stack" | "s_stack" => set(Limit::Stack, bytes()?),
            "h_core" | "s_core" => set(Limit::Core, bytes()?),
            "h_rt" => job.time_limit_seconds = Some(seconds()?),
            "s_rt" => soft_time = Some(seconds()?).filter(|seconds| *seconds > 0.0),
            "h_vmem" | "s_vmem" | "h_rss" | "s_rss" | "h_data" | "s_data" | "m_mem_free" | "mem" => {
                limit = limit.max(Some(bytes()?))
            }
            "mem_free" | "mf" | "virtual_free" | "vf" => booking = booking.max(Some(bytes()?)),
            "slots" | "s" => job.cpus = Some(count()?),
            "gpu" | "gpus" | "ngpus" => job.gpus = Some(count()?.into()),
            "exclusive" | "excl" => is_exclusive = !["false", "0"].contains(&value.to_ascii_lowercase().as_str()),
            "qname" | "q" => {}
            "hostname" | "h" => set_hosts(job, value)?,
            "arch" | "a" if wildmatch::WildMatch::new(value).matches(&super::architecture()) => {}
            _ => job.requests.push((name.into(), value.into())),
        }
    }
    if let Some((name, slots)) = parallel_environment(given)? {
        job.cpus = Some(slots);
        job.tags.insert("pe".into(), name.as_str().into());
    }
    // A limit is for each slot. What must be free is for the job, and is no limit.
    let limit = limit.map(|each| each.saturating_mul(job.cpus.unwrap_or(slots).into()));
    (job.memory_bytes, job.memory_limit) = (booking.or(limit), booking.map(|_| limit.unwrap_or(0)));
    if let Some(soft) = soft_time {
        let hard = *job
            .time_limit_seconds
            .insert(job.time_limit_seconds.filter(|hard| *hard > 0.0).unwrap_or(soft + NOTIFY_SECONDS));
        job.warning = Some(Warning { signal: signal("USR1")?, seconds_before: (hard - soft).max(0.0) as u32 });
        (job.warned, job.warns_of_time_only) = (Some(Reach::All), Some(true));
    }
    // Of two values for one name the later stands, and each keeps the place that it had first.
    let name = |item: &String| item.split('=').next().unwrap_or_default().to_owned();
    let latest: BTreeMap<_, _> = hard.iter().map(|item| (name(item), item.clone())).collect();
    let hard = hard.iter().scan(latest, |latest, item| Some(latest.remove(&name(item)))).flatten().collect();
    let tags = [("resources", hard), ("soft-resources", soft), ("soft-queues", listed(given, "q", false))];
    job.tags.extend(
        tags.into_iter()
            .filter(|(_, items)| !items.is_empty())
            .map(|(name, items)| (name.into(), items.join(",").as_str().into())),
    );
    Ok(is_exclusive)
}

/// One host, or `!a&!b` or `!(a|b)` for any but those.
pub(super) fn set_hosts(job: &mut JobOptions, text: &str) -> Result<()> {
    let names = text
        .split(['!', '&', '|', '(', ')'])
        .filter(|name| !name.is_empty())
        .map(|name| name.trim_start_matches('@').to_owned());
    let is_negation = if text.starts_with("!(") {
        !text.contains('&')
    } else {
        text.split('&').all(|name| name.starts_with('!')) && !text.contains('|')
    };
    ensure!(
        text == "*" || !text.contains(['*', '?']) && (is_negation || !text.contains(['!', '&', '|'])),
        Unsupported(format!("the hosts {text}"), "name one host or a class, or hosts to avoid")
    );
    if is_negation { &mut job.not_classes } else { &mut job.classes }.extend(names.filter(|_| text != "*"));
    Ok(())
}
