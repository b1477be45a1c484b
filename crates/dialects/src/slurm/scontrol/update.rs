//! `scontrol update`.

use std::collections::HashSet;

use anyhow::{Result, anyhow, bail};
use bstr::ByteSlice;
use qyard_frontend::Session;
use qyard_model::Bytes;
use qyard_model::api::{Action, HostAction, HostChange, JobOptions};

use super::{carry_out, find, keyword};
use crate::ExitStatus;
use crate::options::{Given, Unsupported};
use crate::records::RecordExt;
use crate::site::set_queue;
use crate::slurm::standing::Job;
use crate::slurm::{hostlist, job, values};
use crate::values::{number, split_list};

/// The keys of a job that mean what an option of `sbatch` does.
const AS_OPTIONS: [(&str, &str); 25] = [
    ("jobname", "job-name"),
    ("name", "job-name"),
    ("timelimit", "time"),
    ("starttime", "begin"),
    ("eligibletime", "begin"),
    ("dependency", "dependency"),
    ("nice", "nice"),
    ("priority", "priority"),
    ("numcpus", "mincpus"),
    ("mincpusnode", "mincpus"),
    ("numtasks", "ntasks"),
    ("cpuspertask", "cpus-per-task"),
    ("numnodes", "nodes"),
    ("minmemorynode", "mem"),
    ("gres", "gres"),
    ("licenses", "licenses"),
    ("features", "constraint"),
    ("reqnodelist", "nodelist"),
    ("excnodelist", "exclude"),
    ("workdir", "chdir"),
    ("stdout", "output"),
    ("stderr", "error"),
    ("stdin", "input"),
    ("mailtype", "mail-type"),
    ("mailuser", "mail-user"),
];

pub(super) fn main(session: &mut Session, words: &[Bytes]) -> Result<ExitStatus> {
    let mut words = words.iter();
    let mut pairs = Vec::new();
    while let Some(word) = words.next() {
        // `job 12` is as good as `JobId=12`.
        let (key, value) = word
            .split_once_str("=")
            .or_else(|| Some((word, words.next()?)))
            .ok_or_else(|| anyhow!("Invalid input: {word}"))?;
        pairs.push((Bytes::from(key).to_string().to_ascii_lowercase(), Bytes::from(value)));
    }
    let kind = |(key, _): &(String, Bytes)| {
        keyword(key, "jobid nodename partitionname")
            .filter(|_| key != "partition" || !pairs.iter().any(|it| it.0.starts_with("job")))
    };
    let (at, kind) = pairs
        .iter()
        .enumerate()
        .find_map(|(at, pair)| Some((at, kind(pair)?)))
        .ok_or_else(|| anyhow!("update needs JobId, NodeName or PartitionName"))?;
    let subject = pairs.remove(at).1.to_string();
    let get = |wanted: &str| pairs.iter().find(|(key, _)| key == wanted).map(|(_, value)| value.to_string());
    if let Some((key, _)) =
        pairs.iter().find(|(key, _)| kind != "jobid" && key != "state" && (key != "reason" || kind != "nodename"))
    {
        bail!(Unsupported(format!("updating {key}"), "use `qyard queue set` or `qyard config set`"));
    }
    let state = get("state").unwrap_or_default().to_ascii_lowercase();
    match (kind, state.as_str()) {
        ("jobid", _) => return update_jobs(session, subject, pairs),
        ("nodename", "drain" | "down" | "resume" | "idle" | "undrain") => {
            let names = hostlist::expand(&subject).ok_or_else(|| anyhow!("Invalid hostlist: {subject}"))?;
            let action =
                if state.starts_with('d') { HostAction::Drain { reason: get("reason") } } else { HostAction::Resume };
            let change = HostChange { hosts: names.iter().map(|name| name.parse()).collect::<Result<_, _>>()?, action };
            session.ask(|client| client.change_hosts(&change))?;
        }
        ("partitionname", "up" | "down" | "drain" | "inactive") => {
            let (is_open, is_paused) =
                (["up", "down"].contains(&state.as_str()), ["down", "inactive"].contains(&state.as_str()));
            set_queue(session, &subject, &[("open", is_open), ("paused", is_paused)])?;
        }
        _ => bail!("State is UP, DOWN, DRAIN or INACTIVE for a partition, and DRAIN or RESUME for a node"),
    }
    Ok(0)
}

fn update_jobs(session: &mut Session, ids: String, pairs: Vec<(String, Bytes)>) -> Result<ExitStatus> {
    let whole: HashSet<String> = split_list(&ids).map(Into::into).collect();
    let (jobs, mut status) = find(session, &[ids], false)?;
    for tasks in jobs.chunk_by(|a, b| a.id == b.id) {
        // Naming tasks, which the daemon refuses, is better than changing more than was meant.
        let ids = if !whole.contains(&tasks[0].id.to_string()) {
            tasks.iter().flat_map(|job| job.targets()).collect()
        } else {
            vec![tasks[0].id]
        };
        for action in actions(session, &tasks[0], &pairs)? {
            status = status.max(carry_out(session, ids.clone(), action)?);
        }
    }
    Ok(status)
}

fn actions(session: &mut Session, job: &Job, pairs: &[(String, Bytes)]) -> Result<Vec<Action>> {
    let (mut given, mut more, mut actions) = (Given::default(), JobOptions::default(), Vec::new());
    // Either factor of its CPUs leaves the other as it is.
    if pairs.iter().any(|(key, _)| key == "numtasks" || key == "cpuspertask") {
        ["ntasks", "cpus-per-task"].into_iter().for_each(|key| given.set(key, job.tag_or(key, "1").as_str()));
    }
    for (key, value) in pairs {
        let text = value.to_string();
        let invalid = || anyhow!("Invalid value for {key}: {text}");
        let change = key
            .strip_prefix("timelimit")
            .map(|sign| format!("{sign}{text}"))
            .filter(|text| text.starts_with(['+', '-']) && text != "-1");
        match (key.as_str(), AS_OPTIONS.iter().find(|(known, _)| known == key)) {
            _ if let Some(change) = change => {
                let seconds = values::time_limit(&change[1..]).ok_or_else(invalid)?
                    * if change.starts_with('-') { -1.0 } else { 1.0 };
                more.time_limit_seconds = Some(
                    job.time_limit_seconds
                        .map(|limit| limit + seconds)
                        .filter(|limit| *limit > 0.0)
                        .ok_or_else(invalid)?,
                );
            }
            ("priority", _) if text == "0" => actions.push(Action::Hold),
            ("features" | "excnodelist" | "reqnodelist" | "licenses" | "gres", _) if text.is_empty() => {
                bail!(Unsupported(format!("clearing {key}"), "submit the job again"))
            }
            (_, Some((_, option))) => {
                given.set(option, value.clone());
                actions.extend(
                    (key == "priority" && job.record.state == qyard_model::State::Held).then_some(Action::Release),
                );
            }
            ("partition", _) => actions.push(Action::Move(text)),
            ("arraytaskthrottle", _) => more.at_once = Some(number(&text).ok_or_else(invalid)?),
            ("minmemorycpu", _) => {
                more.memory_bytes = Some(values::memory(&text).ok_or_else(invalid)?.saturating_mul(job.cpus.into()))
            }
            ("requeue", _) => {
                more.tags.insert(key.clone(), if text == "0" { "no" } else { "" }.into());
                more.requeue_on = job
                    .details
                    .as_ref()
                    .map(|details| qyard_model::RequeueOn { loss: text != "0", ..details.requeue_on });
            }
            ("account" | "comment" | "qos" | "wckey", _) => _ = more.tags.insert(key.clone(), value.clone()),
            _ => bail!(Unsupported(format!("updating {key}"), "a job here has no such setting")),
        }
    }
    let options = more.over(job::wishes(&given, session, job.tasks.is_some())?.options);
    // A count of 1 has no tag, so the old one has to go.
    let stale =
        ["ntasks", "cpus-per-task"].into_iter().filter(|key| given.has(key)).map(|key| (key.into(), Bytes::default()));
    let options = options.over(JobOptions { tags: stale.collect(), ..JobOptions::default() });
    // A new file for the output leaves the errors where they go.
    let merges = options.error.is_some().then_some(false);
    let options = JobOptions { merges, ..options };
    actions.splice(..0, (options != JobOptions::default()).then(|| Action::Modify(Box::new(options))));
    Ok(actions)
}
