//! `hosts`, and `host drain`, `resume` and `forget`.

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use qyard_client::Client;
use qyard_model::api::{HostAction, HostChange, HostRow, HostStanding, HostState};
use qyard_model::cluster::HostRole;
use qyard_model::units::{counted, format_size};
use qyard_model::{HostName, printable};

use crate::terminal::{self, Table};
use crate::{ExitStatus, SUCCESS};
use qyard_frontend::Session;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Send hosts no more jobs; those that they have go on
    Drain {
        #[command(flatten)]
        hosts: Names,
        /// Shown by `qyard hosts` and `qyard why`
        #[arg(long)]
        reason: Option<String>,
    },
    /// Send drained hosts jobs again
    #[command(alias = "release")]
    Resume(Names),
    /// Take hosts out of the cluster for good. Their certificates die, and their jobs end as host_lost
    Forget {
        #[command(flatten)]
        hosts: Names,
        /// Even a host that is up and has jobs
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Names {
    #[arg(value_name = "NAME", required = true, value_delimiter = ',')]
    names: Vec<HostName>,
}

pub(crate) fn change(command: Command) -> Result<ExitStatus> {
    let (Names { names: hosts }, action, done) = match command {
        Command::Drain { hosts, reason } => (hosts, HostAction::Drain { reason }, "draining"),
        Command::Resume(hosts) => (hosts, HostAction::Resume, "resumed"),
        Command::Forget { hosts, force } => (hosts, HostAction::Forget { force }, "forgot"),
    };
    let change = HostChange { hosts, action };
    Session::new()?.once(|client| client.change_hosts(&change))?;
    terminal::say(format_args!("{done} {}", change.hosts.iter().map(|name| &**name).collect::<Vec<_>>().join(", ")));
    Ok(SUCCESS)
}

pub(crate) fn list(args: Args) -> Result<ExitStatus> {
    let hosts = Session::new()?.ask(Client::hosts)?;
    if args.json {
        terminal::print_json(&hosts)?;
        return Ok(SUCCESS);
    }
    let mut table = Table::new(&["HOST", "STATE", "CPUS FREE", "MEMORY FREE", "GPUS FREE", "CLASSES", "NOTE"]);
    for HostRow { name, role, is_head, standing, .. } in &hosts {
        let HostStanding { state, reason, capacity, cpus_in_use, free, .. } = standing;
        let cpus = format!("{} of {}", capacity.cpus.saturating_sub(*cpus_in_use), capacity.cpus);
        let memory = format!("{} of {}", format_size(free.memory_bytes), format_size(capacity.memory_bytes));
        let gpus =
            if capacity.gpus.is_empty() { String::new() } else { format!("{} of {}", free.gpus, capacity.gpus.len()) };
        let classes = capacity.classes.iter().map(String::as_str).collect::<Vec<_>>().join(",");
        let notes =
            [is_head.then_some("head"), (*role == HostRole::Execute).then_some("only runs jobs"), reason.as_deref()];
        let note = notes.into_iter().flatten().collect::<Vec<_>>().join("; ");
        let style = match state {
            HostState::Up => Style::new(),
            HostState::Draining => AnsiColor::Yellow.on_default(),
            HostState::Unreachable => AnsiColor::Red.on_default(),
        };
        let [cpus, memory, gpus] =
            if *state == HostState::Unreachable { Default::default() } else { [cpus, memory, gpus] };
        table.add(
            style,
            &[name, state, &cpus, &memory, &gpus, &printable(classes.as_bytes()), &printable(note.as_bytes())],
        );
    }
    table.print()?;
    Ok(SUCCESS)
}

/// `3 hosts: 10 of 24 CPUs free`, of those that are up.
pub(super) fn summary(hosts: &[HostRow]) -> String {
    let up = || hosts.iter().map(|host| &host.standing).filter(|host| host.state == HostState::Up);
    let sum = |amount: fn(&HostStanding) -> f64| up().map(amount).sum::<f64>().abs();
    let (cpus, gpus) = (sum(|host| host.capacity.cpus.into()), sum(|host| host.capacity.gpus.len() as f64));
    let mut room = vec![format!(
        "{} of {}",
        sum(|host| host.capacity.cpus.saturating_sub(host.cpus_in_use).into()),
        counted(cpus as u64, "CPU")
    )];
    room.extend((gpus > 0.0).then(|| format!("{} of {}", sum(|host| host.free.gpus), counted(gpus as u64, "GPU"))));
    let some = if up().count() < hosts.len() { format!("{} up of ", up().count()) } else { String::new() };
    format!("{some}{}: {} free", counted(hosts.len() as u64, "host"), room.join(", "))
}
