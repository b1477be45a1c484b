use std::io::{self, IsTerminal};

use anyhow::Result;
use qyard_frontend::printer::{Layout, Printer};
use qyard_model::{Reason, State, Stream, Target};

use crate::terminal;
use crate::{ExitStatus, SUCCESS};
use qyard_frontend::Session;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// 12, an array task 12_3 or 12_3-7, or last
    id: Target,
    /// Keep printing until the job has ended
    #[arg(short, long)]
    follow: bool,
    /// Standard error, not standard output
    #[arg(short = 'e', long)]
    stderr: bool,
    /// Only the tasks that failed
    #[arg(long, conflicts_with = "follow")]
    failed: bool,
    /// An earlier attempt of one job or task, from 1; the latest by default
    #[arg(long, value_name = "N", conflicts_with = "failed", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Print each piece as a line of JSON, with its task and attempt
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let mut session = if args.follow { Session::patient() } else { Session::new() }?;
    let detail = session.ask(|client| client.job(Target { indices: None, ..args.id }))?;
    let job = detail.job()?;
    anyhow::ensure!(!job.private, "job {} is another user's, so its output is not for you to read", job.row.id);
    let id = Target { indices: args.id.indices.or(job.row.id.indices), ..job.row.id };
    let stream = if args.stderr { Stream::Stderr } else { Stream::Stdout };
    let is_several = job.row.tasks.is_some() && id.indices.is_none_or(|(low, high)| low < high);
    let named_file = if args.stderr { &job.error } else { &job.output };
    let layout = match () {
        () if args.json => Layout::Json,
        () if is_several && (args.failed || io::stdout().is_terminal()) => Layout::Headed,
        () => Layout::Plain,
    };
    let is_one_file = job.row.tasks.is_some()
        && named_file.as_ref().is_some_and(|path| !qyard_model::OutputPattern(path.clone()).is_per_task());
    let mut printer = Printer::new(id, stream, layout, io::stdout());
    (printer.follow, printer.is_named, printer.is_one_file) = (args.follow, named_file.is_some(), is_one_file);
    match args.attempt {
        Some(attempt) => printer.print_attempt(&mut session, id, attempt)?,
        None => printer.print(&mut session, args.failed.then_some(State::Failed))?,
    }

    if printer.has_unshown_errors {
        terminal::say(format_args!(
            "there is also standard error: qyard logs {id} --stderr{}",
            if args.failed { " --failed" } else { "" }
        ));
    }
    if printer.printed == 0 {
        let detail = session.ask(|client| client.job(if is_several { Target { indices: None, ..id } } else { id }))?;
        let job = detail.job()?;
        if job.row.started_at.is_none() || job.row.reason == Some(Reason::StartFailed) {
            let why = job.message.map(|message| format!(": {message}")).unwrap_or_default();
            terminal::say(format_args!("job {} has not run ({}){why}", job.row.id, job.row.state));
        }
    }
    Ok(SUCCESS)
}
