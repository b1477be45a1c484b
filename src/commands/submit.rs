use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::Result;
use qyard_model::api::Submitted;

use crate::session::Session;
use crate::submission::Request;
use crate::terminal;
use crate::{ExitStatus, SUCCESS};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    #[command(flatten)]
    request: Request,
    /// Print the id as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub(crate) fn without_options(command: Vec<OsString>) -> Self {
        Self { request: Request::without_options(command), json: false }
    }
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let mut session = Session::new()?;
    let mut submission = args.request.into_submission(session.home())?;
    session.follow(&mut submission.queue)?;
    let id = session.ask(|client| client.submit(&submission))?;
    if args.json { terminal::print_json(&Submitted { id }) } else { writeln!(io::stdout(), "{id}") }?;
    Ok(SUCCESS)
}
