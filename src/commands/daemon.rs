//! `serve`, `daemon status` and `daemon stop`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use qyard_client::Client;
use qyard_daemon::{Mode, ServeOptions};
use qyard_host::{Home, background};
use qyard_model::api::Status;
use qyard_model::units::{format_duration, parse_duration};

use crate::terminal;
use crate::{ExitStatus, SUCCESS};

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// The name of this host in lists and in $QYARD_HOST
    #[arg(long, value_name = "HOST", value_parser = host_name)]
    name: Option<String>,
    /// CPUs to share out; by default all that qyard may use. 0 runs nothing
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// How long finished jobs and their output are kept; 30d by default
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    keep: Option<Duration>,
    /// How a command starts the daemon when it finds none
    #[arg(long, hide = true, exclusive = true)]
    background: bool,
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_sound = (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    is_sound.then(|| text.into()).ok_or("a host name has up to 64 letters, digits, dots, dashes and underscores")
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show the daemon; exit 1, without starting one, if none runs
    Status {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop the daemon. Running jobs go on, and the next command starts it again
    Stop,
}

pub(crate) fn serve(args: ServeArgs) -> Result<ExitStatus> {
    let options = ServeOptions { name: args.name, cpus: args.cpus, keep: args.keep };
    qyard_daemon::serve(Home::find()?, if args.background { Mode::Background } else { Mode::Foreground(options) })?;
    Ok(SUCCESS)
}

pub(crate) fn main(command: Command) -> Result<ExitStatus> {
    let home = Home::find()?;
    let Some(mut client) = background::connect(&home)?.map(Client::new) else {
        terminal::say(format_args!("no daemon is running for {}", home.root().display()));
        return Ok(u8::from(matches!(command, Command::Status { .. })));
    };
    match command {
        Command::Status { json: true } => terminal::print_json(&client.status()?)?,
        Command::Status { json: false } => print_status(&client.status()?)?,
        Command::Stop => {
            let status = client.stop()?;
            ensure!(
                background::wait_for_exit(status.pid)?,
                "the daemon (pid {}) has not stopped; its log is {}",
                status.pid,
                status.log
            );
            terminal::say(if status.cpus_in_use > 0 {
                "the daemon has stopped; running jobs go on"
            } else {
                "the daemon has stopped"
            });
        }
    }
    Ok(SUCCESS)
}

fn print_status(status: &Status) -> io::Result<()> {
    let Status { pid, version, host, home, log, cpus, cpus_in_use, unfinished_jobs, .. } = status;
    let (since, keep) =
        (terminal::local_time(status.started_at), format_duration(Duration::from_secs(status.keep_seconds)));
    let mut out = io::stdout().lock();
    writeln!(out, "daemon   qyard {version} on {host}, pid {pid}, since {since}")?;
    writeln!(out, "cpus     {cpus_in_use} of {cpus} in use")?;
    writeln!(out, "jobs     {unfinished_jobs} unfinished; finished ones are kept for {keep}")?;
    writeln!(out, "home     {home}\nlog      {log}")?;
    status.trouble.iter().try_for_each(|trouble| writeln!(out, "trouble  {trouble}"))
}
