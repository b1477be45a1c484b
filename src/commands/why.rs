use std::io::{self, Write};

use anyhow::Result;
use qyard_model::api::Blocker;
use qyard_model::units::format_duration;
use qyard_model::{Target, Time};

use crate::{ExitStatus, SUCCESS, terminal};
use qyard_frontend::Session;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// 12 or last
    id: Target,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let why = Session::new()?.ask(|client| client.why(args.id))?;
    if args.json {
        terminal::print_json(&why)?;
        return Ok(SUCCESS);
    }
    let mut out = io::stdout().lock();
    writeln!(out, "job {} ({}): {}", why.id, why.state, why.message)?;
    why.position.iter().try_for_each(|position| writeln!(out, "it is number {position} in line"))?;
    match why.expected_start {
        Some(at) => {
            let bound = if why.blocker == Some(Blocker::StartTime) { "from" } else { "by" };
            let wait = format_duration(at.since(Time::now()));
            writeln!(out, "it is expected to start {bound} {}, in {wait}", terminal::local_time(at))?;
        }
        None if why.position.is_some() => writeln!(out, "no time limit tells when it will start")?,
        None => {}
    }
    Ok(SUCCESS)
}
