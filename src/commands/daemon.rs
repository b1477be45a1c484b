//! `serve`, `daemon status` and `daemon stop`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use crate::submission::named_count;
use anyhow::{Context, Result, ensure};
use qyard_client::Client;
use qyard_daemon::{Mode, ServeOptions};
use qyard_host::{Home, background};
use qyard_model::api::Status;
use qyard_model::check_label;
use qyard_model::units::{format_duration, parse_duration, parse_size};

use crate::terminal;
use crate::{ExitStatus, SUCCESS, Usage};

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// As root: serve all users, and run each job as its owner
    #[arg(long)]
    shared: bool,
    /// The name of this host in lists and in $QYARD_HOST
    #[arg(long, value_name = "HOST", value_parser = check_label)]
    name: Option<String>,
    /// CPUs to share out; by default all that qyard may use. 0 runs nothing
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory to share out; by default all that qyard may use
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The GPUs to share out, by index: 0,1 or 0:a100,1:t4 or none; by default all that NVML finds
    #[arg(long, value_name = "LIST", value_parser = gpu_list)]
    gpu_list: Option<GpuList>,
    /// Something countable that jobs can book, such as licences; may be repeated
    #[arg(long, value_name = "NAME=N", value_parser = named_count)]
    resource: Vec<(String, u32)>,
    /// A class that this host belongs to; may be repeated
    #[arg(long, value_name = "NAME", value_parser = check_label)]
    class: Vec<String>,
    /// Where jobs' scratch folders are made; /var/tmp by default
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// How long finished jobs and their output are kept; 30d by default
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    keep: Option<Duration>,
    /// Where to listen for other hosts, once it is in a cluster
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<std::net::SocketAddr>,
    /// Take the options that the last `serve` had
    #[arg(long)]
    last_options: bool,
    /// How a command starts the daemon when it finds none
    #[arg(long, hide = true, exclusive = true)]
    background: bool,
}

#[derive(Clone)]
struct GpuList(Vec<(u32, Option<String>)>);

fn gpu_list(text: &str) -> Result<GpuList> {
    Ok(GpuList(qyard_model::config::parse_gpu_list(text)?))
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show the daemon; exit 1, without starting one, if none runs
    Status {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop the daemon. Running jobs go on, and the next command starts a personal one again
    Stop,
}

pub(crate) fn serve(args: ServeArgs) -> Result<ExitStatus> {
    let scratch =
        args.scratch.map(std::fs::canonicalize).transpose().context("cannot find the folder for --scratch")?;
    let options = ServeOptions {
        name: args.name,
        cpus: args.cpus,
        memory_bytes: args.memory,
        gpus: args.gpu_list.map(|list| list.0),
        resources: args.resource.into_iter().collect(),
        classes: args.class.into_iter().collect(),
        scratch: scratch.map(Into::into),
        keep: args.keep,
        listen: args.listen,
    };
    ensure!(
        !args.last_options || options == ServeOptions::default(),
        Usage("give options or --last-options, not both".into())
    );
    let options = (!args.background && !args.last_options).then_some(options);
    let home = if args.shared { Home::find_shared() } else { Home::find() }?;
    qyard_daemon::serve(home, Mode { options, is_shared: args.shared, is_background: args.background })?;
    Ok(SUCCESS)
}

pub(crate) fn main(command: Command) -> Result<ExitStatus> {
    let (home, host) = (Home::find()?, qyard_frontend::session::HOST.get().copied());
    let Some(mut client) = background::connect(&home)?.map(|stream| Client::new(stream).for_host(host)) else {
        terminal::say(format_args!("no daemon is running for {}", home.root().display()));
        return Ok(u8::from(matches!(command, Command::Status { .. })));
    };
    match command {
        Command::Status { json: true } => terminal::print_json(&client.status()?)?,
        Command::Status { json: false } => print_status(&client.status()?)?,
        Command::Stop => {
            let is_elsewhere = host.is_some()
                && Client::new(background::connect_or_start(&home)?).status()?.host != client.status()?.host;
            let status = client.stop()?;
            ensure!(
                is_elsewhere || background::wait_for_exit(status.pid)?,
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
    if status.shared {
        writeln!(out, "shared   by all users; your role is {}", status.role)?;
    }
    if let Some(cluster) = &status.cluster {
        let part = if cluster.is_head {
            "its head".into()
        } else {
            format!("with the head {}, in the role {}", cluster.head, cluster.role)
        };
        writeln!(out, "cluster  {part}; it listens on {}", cluster.listen)?;
        cluster.trouble.iter().try_for_each(|trouble| writeln!(out, "trouble  {trouble}"))?;
    }
    writeln!(out, "cpus     {cpus_in_use} of {cpus} in use")?;
    writeln!(out, "jobs     {unfinished_jobs} unfinished; finished ones are kept for {keep}")?;
    writeln!(out, "home     {home}\nlog      {log}")?;
    status.trouble.iter().try_for_each(|trouble| writeln!(out, "trouble  {trouble}"))
}
