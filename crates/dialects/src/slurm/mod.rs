//! Slurm's commands, as of 22.05.

mod accounts;
mod columns;
mod filter;
mod hostlist;
mod job;
mod job_options;
mod sacct;
mod sbatch;
mod scancel;
mod scontrol;
mod sheet;
mod sinfo;
mod squeue;
mod srun;
mod standing;
mod values;
mod variables;

use anyhow::{Result, bail};
use qyard_model::{Bytes, Refusal};

use crate::foreign::System;
use crate::options::{Given, Misuse, Opt, Table, Unsupported, acts};
use crate::values::Invalid;
use crate::{Command, Dialect, Failure};

pub(crate) const DIALECT: Dialect = Dialect {
    name: "slurm",
    linked: &[
        Command { name: "sbatch", run: sbatch::main },
        Command { name: "srun", run: srun::main },
        Command { name: "salloc", run: srun::salloc },
        Command { name: "squeue", run: squeue::main },
        Command { name: "scancel", run: scancel::main },
        Command { name: "sacct", run: sacct::main },
        Command { name: "sinfo", run: sinfo::main },
        Command { name: "scontrol", run: scontrol::main },
        Command { name: "sacctmgr", run: accounts::sacctmgr },
        Command { name: "sshare", run: accounts::sshare },
    ],
    internal: &[Command { name: srun::IN_OWN_JOB, run: srun::in_own_job }],
    word,
};

pub(crate) const SYSTEM: System = System {
    name: "slurm",
    directives: sbatch::DIRECTIVES,
    only_for_its_command: &["wait"],
    wishes: job::wishes,
    environment: variables::of_batch_job,
};

const VERSION: &str = "22.05.8";
const CLUSTER: &str = "qyard";
/// How long `squeue` and `scontrol` go on listing a finished job.
const MIN_JOB_AGE: std::time::Duration = std::time::Duration::from_secs(300);

const COMMON: &[Opt] = &[
    acts("-M --clusters --cluster NAME", "qyard or all, which are the same"),
    acts("-v --verbose", "say more, where there is more to say"),
    acts("--help --usage", "show this"),
    acts("-V --version", "show the version of Slurm that is followed"),
];

/// Also deals with the options that all the commands have.
fn parse(table: Table, usage: &str, words: &[Bytes]) -> Result<Given> {
    let given = table.parse(words)?;
    if given.has("help") {
        crate::print(table.help(usage))?;
        bail!(Failure(0, String::new()));
    }
    if given.has("version") {
        crate::print(format!("slurm {VERSION}\n"))?;
        bail!(Failure(0, format!("qyard: version {}, with Slurm's commands", env!("CARGO_PKG_VERSION"))));
    }
    check_cluster(&given)?;
    Ok(given)
}

fn check_cluster(given: &Given) -> Result<(), Unsupported> {
    let names = given.list("clusters");
    let is_here = names.is_empty() || names.iter().any(|name| [CLUSTER, "all"].contains(&name.as_str()));
    is_here
        .then_some(())
        .ok_or_else(|| Unsupported(format!("--clusters={}", names.join(",")), "the only cluster is named qyard"))
}

fn no_operands(given: &Given) -> Result<()> {
    given.operands.first().map_or(Ok(()), |word| bail!("Unrecognized option: {word}"))
}

fn word(command: &str, error: anyhow::Error) -> Failure {
    let command = if command == srun::IN_OWN_JOB { "srun" } else { command };
    let for_usage = if ["sbatch", "srun", "salloc"].contains(&command) { 255 } else { 1 };
    if let Some(misuse) = error.downcast_ref::<Misuse>() {
        return Failure(for_usage, format!("{command}: {misuse}\nTry \"{command} --help\" for more information"));
    }
    Failure(if error.is::<Invalid>() { for_usage } else { 1 }, format!("{command}: error: {error:#}"))
}

/// Slurm's own lines for a job that is not taken, and then the cause as qyard knows it.
fn not_taken(command: &str, queue: Option<&str>, error: anyhow::Error) -> anyhow::Error {
    let Some(Refusal { message, kind }) = crate::refusal_in(&error) else { return error };
    let unfit = "Requested node configuration is not available";
    let partition = format!("invalid partition specified: {}", queue.unwrap_or_default());
    let has = |words| message.contains(words);
    let (first, summary) = match () {
        () if has("there is no queue") => (Some(partition.as_str()), "Invalid partition name specified"),
        () if has("there is no job") || has("can wait") => (None, "Job dependency problem"),
        () if has("of memory") => (Some("Memory specification can not be satisfied"), unfit),
        () if has("the class") => (None, "Invalid feature specification"),
        () if has("GPU") || has("resources") => {
            return Failure(
                1,
                format!("{command}: error: Invalid generic resource (gres) specification\nqyard: {message}"),
            )
            .into();
        }
        () if has("time") && has("allows") => (None, "Requested time limit is invalid (missing or exceeds some limit)"),
        () if has("numbered tasks") => (None, "Invalid job array specification"),
        () if has("asks for") => (None, unfit),
        () if *kind == qyard_model::RefusalKind::Forbidden => (None, "Access/permission denied"),
        () => (None, "Unspecified error"),
    };
    let deed = match command {
        "sbatch" => "Batch job submission failed",
        "salloc" => "Job submit/allocate failed",
        _ => "Unable to allocate resources",
    };
    let message = message.replace("use --cpus ", "use --cpus-per-task ").replace("use --memory ", "use --mem ");
    let first = first.map(|line| format!("{command}: error: {line}\n")).unwrap_or_default();
    Failure(1, format!("{first}{command}: error: {deed}: {summary}\nqyard: {message}")).into()
}
