use std::time::Duration;

use anyhow::Result;
use qyard_model::Time;
use qyard_model::api::{Prune, Pruned};
use qyard_model::units::{counted, parse_duration};

use crate::ExitStatus;
use crate::selection::{self, Jobs, States};
use crate::terminal;
use qyard_frontend::Session;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    states: States,
    /// Only jobs that ended longer ago than this, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Print how many were pruned, as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(mut args: Args) -> Result<ExitStatus> {
    args.jobs.all |= args.older_than.is_some() && args.jobs.ids.is_empty();
    let (mut jobs, mut session) = (selection::required(args.jobs.selection(args.states.states))?, Session::new()?);
    session.follow(&mut jobs.queue)?;
    let mut pruned = Pruned::default();
    for jobs in qyard_frontend::session::by_home(jobs) {
        let prune = Prune { jobs, ended_before: args.older_than.map(|age| Time::now() - age) };
        let part = session.once(|client| client.prune(&prune))?;
        pruned = Pruned { jobs: pruned.jobs + part.jobs, refused: [pruned.refused, part.refused].concat() };
    }
    if args.json {
        terminal::print_json(&pruned)?;
    } else if pruned.jobs > 0 || pruned.refused.is_empty() {
        terminal::say(format_args!("pruned {}", counted(pruned.jobs, "finished job")));
    }
    Ok(super::exit_for(&pruned.refused))
}
