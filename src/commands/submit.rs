use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::Result;
use qyard_model::Target;
use qyard_model::api::{Submission, Submitted};

use crate::submission::Request;
use crate::terminal;
use crate::{ExitStatus, SUCCESS};
use qyard_frontend::Session;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    #[command(flatten)]
    request: Request,
    /// Only check that the job would be taken
    #[arg(long)]
    dry_run: bool,
    /// Print the id as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub(crate) fn without_options(command: Vec<OsString>) -> Self {
        Self { request: Request::without_options(command), dry_run: false, json: false }
    }
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let mut session = Session::new()?;
    let mut submission = args.request.into_submission(&mut session)?;
    submission.job.dry_run |= args.dry_run;
    let id = send(&mut session, &mut submission.job, submission.is_foreign)?;
    match (submission.job.dry_run, args.json) {
        (_, true) => terminal::print_json(&Submitted { id })?,
        (true, false) => terminal::say("the job would be taken"),
        (false, false) => writeln!(io::stdout(), "{id}")?,
    }
    Ok(SUCCESS)
}

pub(super) fn send(session: &mut Session, job: &mut Submission, is_foreign: bool) -> Result<Target> {
    if is_foreign {
        return qyard_dialects::submit(session, job);
    }
    session.follow(&mut job.queue)?;
    session.ask(|client| client.submit(job))
}
