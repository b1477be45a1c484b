//! `scancel`.

use anyhow::{Result, anyhow, bail, ensure};
use qyard_frontend::Session;
use qyard_model::api::{Action, RecordQuery};
use qyard_model::{Bytes, Reach, RefusalKind, Signalling};

use super::COMMON;
use super::filter::Filter;
use super::standing::{self, Job};
use super::values::{self, StepId};
use crate::options::{Syntax, Table, Unsupported, acts, refused};
use crate::records::{self, RecordExt};
use crate::values::split_list;
use crate::{ExitStatus, Failure, warn};

const OPTIONS: Table = Table(
    Syntax::Mixed,
    &[
        &[
            acts("-s --signal SIGNAL", "send this to their steps, and do not cancel them"),
            acts("-b --batch", "send it to the script alone"),
            acts("-f --full", "send it to all their processes"),
            acts("-u --user NAME", "only this user's jobs"),
            acts("--me", "only yours"),
            acts("-n --name --jobname NAME", "only those of this name"),
            acts("-p --partition NAME", "only those in this queue"),
            acts("-t --state STATE", "only those that are PENDING, RUNNING or SUSPENDED"),
            acts("-w --nodelist HOSTS", "only those on these hosts"),
            acts("-A --account NAME", "only those with this account"),
            acts("-q --qos NAME", "only those with this quality of service"),
            acts("--wckey KEY", "only those with this key"),
            acts("-Q --quiet", "say nothing of jobs that have ended"),
            acts("--ctld -H --hurry", "as it always is"),
            refused("-i --interactive", "list the jobs with squeue first"),
            refused("-R --reservation NAME", "jobs cannot be picked by that"),
        ],
        COMMON,
    ],
);

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given =
        OPTIONS.environment("SCANCEL_", &[])?.beneath(super::parse(OPTIONS, "scancel [OPTION...] [ID...]", &words)?);
    given.refuse_empty(&["user", "name", "partition", "state", "nodelist", "account", "qos", "wckey"])?;
    ensure!(!(given.has("me") && given.has("user")), "give --me or --user, not both");
    let signal = given
        .text("signal")
        .map(|name| crate::values::signal(&name).map_err(|_| Failure(1, format!("Unknown job signal: {name}"))))
        .transpose()?;
    let mut reach = match () {
        () if given.has("full") => Reach::All,
        () if given.has("batch") => Reach::Program,
        () => Reach::Steps,
    };
    let mut ids = Vec::new();
    for word in given
        .operands
        .iter()
        .map(Bytes::to_string)
        .flat_map(|list| split_list(&list).flat_map(str::split_whitespace).map(String::from).collect::<Vec<_>>())
    {
        let (named, step) = values::ids(&word).ok_or_else(|| anyhow!("Invalid job id {word}"))?;
        match step {
            Some(StepId::Number(_)) => {
                bail!(Unsupported(format!("naming the step {word}"), "signal its srun, or all steps with --signal"))
            }
            Some(StepId::Batch) => {
                ensure!(
                    given.operands.iter().all(|word| word.ends_with(b".batch")),
                    "name either jobs or their batch steps, not both"
                );
                reach = Reach::Program;
            }
            None => {}
        }
        ids.extend(named);
    }
    let (mut session, mut filter) = (Session::new()?, Filter::of_single_values(&given));
    let states = given.text("state").map(|list| standing::states("scancel", &list)).transpose()?;
    if !filter.is_empty() || states.is_some() {
        let mut jobs = filter.narrow(ids);
        // Without a user, even a manager means only their own jobs.
        jobs.all = jobs.ids.is_empty() && !given.has("user");
        let query = RecordQuery { jobs, details: filter.needs_details(), ..RecordQuery::default() };
        let is_whole = states.is_none() && !given.has("nodelist") && given.operands.is_empty();
        ids = records::fold(&mut session, query, Vec::new, |ids, record| {
            let job = Job::from(record);
            if filter.passes(&job) && states.as_ref().is_none_or(|states| states.contains(&job.state)) {
                ids.extend(if is_whole { vec![job.id] } else { job.targets() });
            }
        })?;
        ids.dedup();
    } else {
        ensure!(!ids.is_empty(), "No job identification provided");
    }
    let kill = qyard_host::signal_number("KILL");
    let signal = signal.filter(|signal| Some(*signal) != kill || reach != Reach::Steps);
    if given.has("verbose") {
        let deed = signal.map_or("Terminating".into(), |signal| format!("Signal {signal} to"));
        ids.iter().for_each(|id| warn(format_args!("scancel: {deed} job {id}")));
    }
    let action = signal.map_or(Action::Cancel, |signal| Action::Signal(Signalling { signal, reach }));
    let mut status = 0;
    for refusal in records::control(&mut session, ids, action)?.refused {
        let has_ended = ["it has succeeded", "it has failed", "it is cancelled", "none is unfinished"]
            .iter()
            .any(|words| refusal.message.contains(words));
        let is_harmless = refusal.kind == RefusalKind::NotFound || has_ended;
        if !is_harmless || given.has("verbose") {
            warn(format_args!("scancel: error: Kill job error: {refusal}"));
        }
        status = status.max(u8::from(!is_harmless));
    }
    Ok(status)
}
