//! `cluster init`, `invite`, `join` and `leave`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use qyard_model::HostName;
use qyard_model::api::{ClusterChange, Invite, Membership};
use qyard_model::cluster::HostRole;
use qyard_model::units::parse_duration;

use crate::{ExitStatus, SUCCESS, terminal, text};
use qyard_frontend::Session;

const TOKEN_BYTES: usize = 4096;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make this host the head of a new cluster, and `cluster` its default queue
    Init(Entry),
    /// Print a token with which one host can join
    Invite {
        /// execute for a host that only runs jobs, and whose users cannot submit
        #[arg(long, value_name = "full|execute", default_value = "full")]
        role: HostRole,
        /// How long the token is valid
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
        expires: Duration,
        /// How the new host reaches this one, if not by one of its own addresses
        #[arg(long, value_name = "HOST[:PORT]")]
        address: Option<String>,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Join the cluster that the token is from
    Join {
        /// From `qyard cluster invite` on the head; - reads it from standard input, where other users cannot see it
        token: String,
        #[command(flatten)]
        entry: Entry,
        /// Even with unfinished jobs, whose ids then end in .HOST
        #[arg(long)]
        force: bool,
    },
    /// Take this host out of its cluster. It keeps its own queues and jobs
    Leave {
        /// Even if the head is away, or it has jobs of other hosts, which are then ended and count as lost
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Entry {
    /// This host's name in the cluster; by default the one that it has
    #[arg(long, value_name = "HOST")]
    name: Option<HostName>,
    /// Where to listen for other hosts; by default on all addresses, at the port 7620 if that is free
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
}

pub(crate) fn main(command: Command) -> Result<ExitStatus> {
    let mut session = Session::new()?;
    let change = match command {
        Command::Invite { role, expires, address, json } => {
            let invite = Invite { role, valid_seconds: expires.as_secs(), address };
            let invitation = session.ask(|client| client.invite(&invite))?;
            if json { terminal::print_json(&invitation) } else { writeln!(io::stdout(), "{}", invitation.token) }?;
            return Ok(SUCCESS);
        }
        Command::Init(Entry { name, listen }) => ClusterChange::Init { name, listen },
        Command::Join { mut token, entry: Entry { name, listen }, force } => {
            if token == "-" {
                token = String::from_utf8_lossy(&text::clean(&text::read(Path::new("-"), "the token", TOKEN_BYTES)?))
                    .into();
            }
            ClusterChange::Join { token, name, listen, force }
        }
        Command::Leave { force } => ClusterChange::Leave { force },
    };
    anyhow::ensure!(
        qyard_frontend::session::HOST.get().is_none(),
        crate::Usage("run that on the host itself; `qyard host forget` takes another out".into())
    );
    let Some(Membership { head, is_head, listen, trouble, .. }) =
        session.once(|client| client.change_cluster(&change))?
    else {
        terminal::say("this host has left its cluster");
        return Ok(SUCCESS);
    };
    let status = session.ask(qyard_client::Client::status)?;
    if is_head {
        terminal::say(format_args!(
            "{head} is the head of a cluster, on {listen}; `qyard cluster invite` prints a token for another host"
        ));
    } else {
        terminal::say(format_args!("{} has joined the cluster of {head}, and listens on {listen}", status.host));
        if status.unfinished_jobs > 0 {
            terminal::say(format_args!(
                "its own jobs go on, with ids that end in .{0}; `qyard --host {0} list` shows them",
                status.host
            ));
        }
    }
    trouble.iter().for_each(|trouble| {
        terminal::say(format_args!("it gets no jobs so far, as {trouble}; is a firewall in the way?"))
    });
    Ok(SUCCESS)
}
