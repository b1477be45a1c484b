//! The `qyard` program: the native commands, and the way into daemon and shepherd.

#![cfg_attr(not(test), no_main)]

mod commands;
mod config_file;
mod selection;
mod submission;
mod terminal;

use clap::{Parser, Subcommand};
use commands::{
    cluster, config, control, daemon, doctor, hosts, links, list, logs, prune, queue, run, service, show, step, submit,
    wait, why,
};
use qyard_frontend::{Usage, session, text, when};

/// A batch queue that needs no set-up. With no command, shows the jobs and what is free.
#[derive(Parser)]
#[command(name = "qyard", version,  after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print the overview as JSON
    #[arg(long)]
    json: bool,
    /// Send the command to this host of the cluster
    #[arg(long, global = true, value_name = "HOST", display_order = 900)]
    host: Option<qyard_model::HostName>,
}

const AFTER_HELP: &str = "\
Get started:
  qyard submit ./simulate input.dat    queue a job; prints its id
  qyard logs last -f                   follow its output
  qyard wait --all                     wait until everything has ended

An ID is 12, a range 12-20, an array task 12_3 or 12_3-7, or last. In a cluster,
12.host is a job in that host's own queues.";

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Queue a command or script, and print its id
    Submit(submit::Args),
    /// Queue a command and stay with it: show its output, and exit as it does
    Run(run::Args),
    /// Within a job: run tasks side by side on a part of what it has booked
    Step(step::Args),
    /// List unfinished jobs and the latest finished ones
    #[command(visible_alias = "ls")]
    List(list::Args),
    /// Show everything about one job or task
    Show(show::Args),
    /// Say what a job waits for, and when it is expected to start
    Why(why::Args),
    /// Print a job's output
    #[command(alias = "log")]
    Logs(logs::Args),
    /// Wait for jobs to end; exit 0 only if all succeeded
    Wait(wait::Args),
    /// End jobs, whether they wait or run
    Cancel(control::Args),
    /// Keep jobs from starting
    Hold(control::Args),
    /// Let held jobs start
    Release(control::Args),
    /// Stop running jobs where they are
    Suspend(control::Args),
    /// Continue suspended jobs
    Resume(control::Args),
    /// Send a signal to running jobs
    Signal(control::SignalArgs),
    /// End running jobs, and queue them again
    Requeue(control::RequeueArgs),
    /// Change jobs in place
    Modify(control::ModifyArgs),
    /// Put waiting jobs into another queue
    #[command(allow_missing_positional = true)]
    Move(control::MoveArgs),
    /// Run again what failed or was cancelled, and bring back its dependents
    Retry(control::RetryArgs),
    /// Forget finished jobs and delete their kept output
    Prune(prune::Args),
    /// List, make and change queues
    #[command(subcommand)]
    Queue(queue::Command),
    /// Set limits across several queues
    #[command(subcommand)]
    Complex(queue::ComplexCommand),
    /// Show or change the configuration
    #[command(subcommand)]
    Config(config::Command),
    /// Start, join or leave a cluster of hosts
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// List the hosts, and what is free on each
    Hosts(hosts::Args),
    /// Drain, resume or forget hosts
    #[command(subcommand)]
    Host(hosts::Command),
    /// Write Slurm's or Grid Engine's commands into a folder
    Links(links::Args),
    /// Run the daemon in the foreground
    Serve(daemon::ServeArgs),
    /// Show what is enforced on this host, and how to get more
    Doctor(doctor::Args),
    /// Look at or stop the daemon
    #[command(subcommand)]
    Daemon(daemon::Command),
    /// Have systemd run the daemon
    #[command(subcommand)]
    Service(service::Command),
}

type ExitStatus = u8;
const SUCCESS: ExitStatus = 0;

#[cfg(not(test))]
qyard_host::entry_point!(main);

fn main() -> ExitStatus {
    let arguments: Vec<_> = std::env::args_os().collect();
    let result = match arguments.get(1) {
        Some(first) if first == qyard_host::shepherd::ARGUMENT => {
            qyard_host::shepherd::main(&arguments[2..]).map(|()| SUCCESS).map_err(Into::into)
        }
        Some(first) if first == qyard_host::gpu::ARGUMENT => {
            qyard_host::gpu::main(&arguments[2..]).map(|()| SUCCESS).map_err(Into::into)
        }
        Some(first) if first == qyard_host::errand::ARGUMENT => {
            qyard_host::errand::main().map(|()| SUCCESS).map_err(Into::into)
        }
        Some(first) if first.as_encoded_bytes().starts_with(qyard_dialects::ARGUMENT.as_bytes()) => {
            qyard_dialects::main(&arguments[1..])
        }
        // With no option before the command there is nothing to parse, and setting up the parser
        // is a tenth of a submission.
        Some(first)
            if first == "submit" && arguments.get(2).is_some_and(|word| !word.as_encoded_bytes().starts_with(b"-")) =>
        {
            submit::main(submit::Args::without_options(arguments[2..].into()))
        }
        _ => dispatch(Cli::parse_from(arguments)),
    };
    result.unwrap_or_else(|error| {
        if terminal::is_closed_pipe(&error) {
            return SUCCESS;
        }
        terminal::say(format_args!("{error:#}"));
        if error.is::<Usage>() { 2 } else { 1 }
    })
}

fn dispatch(cli: Cli) -> anyhow::Result<ExitStatus> {
    use qyard_model::api::Action;
    cli.host.into_iter().for_each(|host| _ = session::HOST.set(host));
    let Some(command) = cli.command else { return list::overview(cli.json) };
    anyhow::ensure!(!cli.json, Usage("put --json after the command".into()));
    let is_of_this_machine =
        matches!(command, Command::Serve(_) | Command::Service(_) | Command::Step(_) | Command::Links(_));
    anyhow::ensure!(
        cli.host.is_none() || !is_of_this_machine,
        Usage("that command is run on the host itself, without --host".into())
    );
    match command {
        Command::Submit(args) => submit::main(args),
        Command::Run(args) => run::main(args),
        Command::Step(args) => step::main(args),
        Command::Links(args) => links::main(args),
        Command::Signal(args) => control::signal(args),
        Command::Requeue(args) => control::main(args.common, Action::Requeue { hold: args.hold }),
        Command::List(args) => list::main(args),
        Command::Show(args) => show::main(args),
        Command::Why(args) => why::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Logs(args) => logs::main(args),
        Command::Wait(args) => wait::main(args),
        Command::Cancel(args) => control::main(args, Action::Cancel),
        Command::Hold(args) => control::main(args, Action::Hold),
        Command::Release(args) => control::main(args, Action::Release),
        Command::Suspend(args) => control::main(args, Action::Suspend),
        Command::Resume(args) => control::main(args, Action::Resume),
        Command::Modify(args) => control::modify(args),
        Command::Move(args) => control::move_jobs(args),
        Command::Queue(command) => queue::main(command),
        Command::Complex(command) => queue::complex(command),
        Command::Cluster(command) => cluster::main(command),
        Command::Hosts(args) => hosts::list(args),
        Command::Host(command) => hosts::change(command),
        Command::Config(command) => config::main(command),
        Command::Service(command) => service::main(command),
        Command::Retry(args) => control::retry(args),
        Command::Prune(args) => prune::main(args),
        Command::Serve(args) => daemon::serve(args),
        Command::Daemon(command) => daemon::main(command),
    }
}
