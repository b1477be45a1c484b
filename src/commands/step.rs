//! Tasks side by side, within the job that runs this command.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use qyard_frontend::step::{Enclosure, Step, exit_status};
use qyard_frontend::{Usage, say};
use qyard_model::units::parse_duration;
use qyard_model::{Bytes, template};

use crate::ExitStatus;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many copies to run; each has its number, from 0, in $QYARD_RANK
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    tasks: u32,
    /// CPUs of the job to take for each; the step waits until other steps leave enough
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    cpus: u32,
    /// GPUs of the job to give each, for itself alone; by default they all see all
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Start at once, and keep no other step waiting
    #[arg(long)]
    overlap: bool,
    /// Put the task's number before each line that it prints
    #[arg(short, long)]
    label: bool,
    /// A name to show; the program's by default
    #[arg(long)]
    name: Option<OsString>,
    /// Write standard output to this file; {step} and {rank} are filled in
    #[arg(short, long, value_name = "FILE")]
    output: Option<OsString>,
    /// The same for standard error
    #[arg(short, long, value_name = "FILE")]
    error: Option<OsString>,
    /// End the step after this long
    #[arg(short, long, value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// End the other tasks as soon as one fails
    #[arg(long)]
    all_or_none: bool,
    /// A program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let job = Enclosure::find().context("a step runs within a job; `qyard run qyard step ...` starts one for it")?;
    let [output, error] = [args.output, args.error].map(|path| path.map(Bytes::from));
    if let Some(path) = output.iter().chain(&error).find(|path| template::has_unknown(path, &["step", "rank"])) {
        anyhow::bail!(Usage(format!("cannot fill in the path '{path}': the placeholders are {{step}} and {{rank}}")));
    }
    let step = Step {
        command: args.command.into_iter().map(Into::into).collect(),
        name: args.name.map(Into::into),
        tasks: args.tasks,
        cpus_per_task: args.cpus,
        gpus: args.gpus.map(|each| each.saturating_mul(args.tasks)),
        splits_gpus: true,
        overlaps: args.overlap,
        labels: args.label,
        output,
        error,
        time_limit: args.time,
        ends_on_failure: args.all_or_none,
        ..Step::default()
    };
    let finished = step.run(&job)?;
    let status = finished.outcome.exit.map_or(1, exit_status);
    if finished.outcome.reason.is_some() {
        say(format_args!("step {} has reached its time limit", finished.number));
        return Ok(status.max(1));
    }
    Ok(status)
}
