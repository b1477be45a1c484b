//! A job in the foreground, as whose exit we exit.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use qyard_frontend::foreground::{self, Manner};
use qyard_frontend::{Session, say};
use qyard_model::{State, Target};

use crate::ExitStatus;
use crate::submission::Request;

/// A job that has not started by then is said to be waiting.
const QUIET_FOR: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Args {
    #[command(flatten)]
    request: Request,
    /// Give the job this terminal, as for a shell, which is the default command then
    #[arg(long)]
    pty: bool,
}

pub(crate) fn main(mut args: Args) -> Result<ExitStatus> {
    let mut session = Session::patient()?;
    if args.pty {
        args.request.default_to_shell();
    }
    let manner = Manner { has_terminal: args.pty, is_input_spent: args.request.reads_standard_input() };
    let mut submission = args.request.into_submission(&mut session)?;
    anyhow::ensure!(!submission.job.dry_run, "the script asks only to be checked, which `qyard submit` does");
    let attend = |_: &mut Session, job| {
        let tell = move |state| say(format_args!("job {job} is {state}; Ctrl-C cancels it"));
        if io::stderr().is_terminal() || manner.has_terminal {
            std::thread::spawn(move || {
                std::thread::sleep(QUIET_FOR);
                foreground::waiting_state(&mut Session::patient()?, job).map(|state| state.map(tell))
            });
        }
        Ok(())
    };
    let (job, interruption) = foreground::run(
        &mut session,
        (&mut submission.job, manner),
        |session, job| super::submit::send(session, job, submission.is_foreign),
        attend,
    )?;
    exit_as(&mut session, job, interruption)
}

fn exit_as(session: &mut Session, job: Target, interruption: Option<u8>) -> Result<ExitStatus> {
    let detail = session.ask(|client| client.job(job))?;
    let job = detail.job()?;
    let row = &job.row;
    let is_own_doing = row.reason.is_none() && row.signal.is_none() && row.tasks.is_none();
    if row.state != State::Succeeded && !is_own_doing && interruption != qyard_host::signal_number("PIPE") {
        say(super::wait::verdict(&job));
    }
    Ok(match (row.state, row.exit_code, row.signal) {
        (State::Succeeded, ..) => 0,
        _ if let Some(signal) = interruption => 128 + signal,
        (_, Some(code @ 1..), _) => code,
        (_, _, Some(signal)) => signal.saturating_add(128),
        _ => 1,
    })
}
