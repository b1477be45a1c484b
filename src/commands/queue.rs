//! `queue` and `complex`.

use std::io::{self, Write};

use anstyle::Style;
use anyhow::{Result, anyhow};
use qyard_client::Client;
use qyard_model::api::{QueueLoad, QueueRow};
use qyard_model::config::{Edit, Section, Table as Settings};
use qyard_model::{HostName, printable};

use super::config::{self, Keys, Manner, keys_help};
use crate::terminal::{self, Table};
use crate::{ExitStatus, SUCCESS, config_file};
use qyard_frontend::Session;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the queues
    #[command(visible_alias = "ls")]
    List(Json),
    /// Show a queue's settings, and how much of each limit is taken
    Show {
        /// The default queue if left out
        name: Option<String>,
        #[command(flatten)]
        format: Json,
    },
    /// Make a queue, which works at once
    #[command(after_help = keys_help(Section::Queue(String::new())))]
    Create(Named<config::Settings>),
    /// Change a queue's settings
    #[command(after_help = keys_help(Section::Queue(String::new())))]
    Set(Named<config::Settings>),
    /// Put a queue's settings back to their defaults
    Unset(Named<Keys>),
    /// Delete queues that have no unfinished jobs
    Delete(Names),
    /// Let queues take jobs again
    Open(Names),
    /// Have queues take no more jobs; those that they have still run
    Close(Names),
    /// Have queues start no more jobs; running ones go on
    Pause(Names),
    /// Let queues start jobs again
    Resume(Names),
}

#[derive(clap::Subcommand)]
pub(crate) enum ComplexCommand {
    /// List the complexes
    #[command(visible_alias = "ls")]
    List(Json),
    /// Make a complex: limits that hold across a set of queues
    #[command(after_help = keys_help(Section::Complex(String::new())))]
    Create(Named<config::Settings>),
    /// Change a complex's queues or limits
    #[command(after_help = keys_help(Section::Complex(String::new())))]
    Set(Named<config::Settings>),
    /// Remove limits from a complex
    Unset(Named<Keys>),
    /// Delete complexes; their queues stay
    Delete(Names),
}

#[derive(clap::Args)]
pub(crate) struct Json {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Named<T: clap::Args> {
    name: String,
    #[command(flatten)]
    rest: T,
}

#[derive(clap::Args)]
pub(crate) struct Names {
    #[arg(value_name = "NAME", required = true, value_delimiter = ',')]
    names: Vec<String>,
    #[command(flatten)]
    manner: Manner,
}

impl Names {
    fn edit(self, section: fn(String) -> Section, edit: Edit) -> Result<ExitStatus> {
        self.manner.edit(self.names.into_iter().map(|name| (section(name), edit.clone())))
    }

    fn switch(self, key: &str, is_on: bool) -> Result<ExitStatus> {
        self.edit(Section::Queue, Edit::Set(key.into(), is_on.to_string()))
    }
}

pub(crate) fn main(command: Command) -> Result<ExitStatus> {
    match command {
        Command::List(Json { json }) => list(json),
        Command::Show { name, format } => show(name.as_deref(), format.json),
        Command::Create(Named { name, rest }) => rest.create(Section::Queue(name)),
        Command::Set(Named { name, rest }) => rest.apply_to(Section::Queue(name)),
        Command::Unset(Named { name, rest }) => rest.unset_in(Section::Queue(name)),
        Command::Delete(names) => names.edit(Section::Queue, Edit::Delete),
        Command::Open(names) => names.switch("open", true),
        Command::Close(names) => names.switch("open", false),
        Command::Pause(names) => names.switch("paused", true),
        Command::Resume(names) => names.switch("paused", false),
    }
}

pub(crate) fn complex(command: ComplexCommand) -> Result<ExitStatus> {
    match command {
        ComplexCommand::List(Json { json }) => list_complexes(json),
        ComplexCommand::Create(Named { name, rest }) => rest.create(Section::Complex(name)),
        ComplexCommand::Set(Named { name, rest }) => rest.apply_to(Section::Complex(name)),
        ComplexCommand::Unset(Named { name, rest }) => rest.unset_in(Section::Complex(name)),
        ComplexCommand::Delete(names) => names.edit(Section::Complex, Edit::Delete),
    }
}

fn standing(queue: &QueueRow) -> String {
    let words = [
        (queue.open, "open"),
        (!queue.open, "closed"),
        (queue.paused, "paused"),
        (queue.is_default, "default"),
        (!queue.allowed, "not for you"),
    ];
    words.iter().filter(|(holds, _)| *holds).map(|(_, word)| *word).collect::<Vec<_>>().join(", ")
}

/// On one line, less those that have a column of their own.
fn in_brief(settings: &Settings) -> String {
    let rest =
        settings.iter().filter(|(key, _)| !["open", "paused", "priority", "description"].contains(&key.as_str()));
    let rest = rest.map(|(key, text)| format!("{key}={}", text.replace(", ", ",")));
    let all: Vec<_> = settings.get("description").map(|text| format!("({text})")).into_iter().chain(rest).collect();
    printable(all.join(" ").as_bytes()).into_owned()
}

/// On a host that has joined a cluster, with those of the head that it has none of the name of.
fn queues(host: Option<HostName>) -> Result<Vec<QueueRow>> {
    let mut session = host.into_iter().fold(Session::new()?, Session::at);
    let mut queues = session.ask(Client::queues)?;
    let is_named = host.is_some() || qyard_frontend::session::HOST.get().is_some();
    if let Some(cluster) = session.ask(Client::status)?.cluster.filter(|cluster| !cluster.is_head && !is_named) {
        let of_head =
            session.at(cluster.head).ask(Client::queues).inspect_err(|error| terminal::say(error)).unwrap_or_default();
        let default = of_head.iter().find(|queue| queue.is_default).map(|queue| queue.name.clone());
        let own: Vec<_> = queues.iter().map(|queue| queue.name.clone()).collect();
        queues.iter_mut().for_each(|queue| queue.is_default = false);
        let shown =
            of_head.into_iter().filter(|queue| !own.contains(&queue.name) || Some(&queue.name) == default.as_ref());
        queues.extend(shown.map(|queue| QueueRow { host: Some(cluster.head.to_string()), ..queue }));
    }
    Ok(queues)
}

fn list(json: bool) -> Result<ExitStatus> {
    let queues = queues(None)?;
    let mut table = Table::new(&["QUEUE", "STATE", "PRIO", "RUNNING", "WAITING", "SETTINGS"]);
    for queue @ QueueRow { name, host, priority, load, settings, .. } in &queues {
        let name = &host.as_ref().map_or(name.clone(), |host| format!("{name}@{host}"));
        table.add(
            Style::new(),
            &[name, &standing(queue), priority, &load.running_tasks, &load.waiting_tasks, &in_brief(settings)],
        );
    }
    match table.rows() {
        _ if json => terminal::print_json(&queues)?,
        0 => terminal::say("there are no queues; `qyard queue create NAME` makes one"),
        _ => table.print()?,
    }
    Ok(SUCCESS)
}

fn show(name: Option<&str>, json: bool) -> Result<ExitStatus> {
    let (name, host) =
        name.and_then(|name| name.split_once('@')).map_or((name, None), |(name, host)| (Some(name), Some(host)));
    let host = host.map(str::parse).transpose()?;
    let is_it = |queue: &QueueRow| match name {
        Some(name) => queue.name == name || queue.aliases.iter().any(|alias| alias == name),
        None => queue.is_default,
    };
    let missing = || {
        anyhow!(
            "there is no queue {}; `qyard queue list` shows them all",
            printable(name.unwrap_or("by default").as_bytes())
        )
    };
    let queue = queues(host)?.into_iter().find(is_it).ok_or_else(missing)?;
    if json {
        terminal::print_json(&queue)?;
        return Ok(SUCCESS);
    }
    let QueueLoad { unfinished_jobs, running_tasks, waiting_tasks } = queue.load;
    let mut text = format!(
        "queue   {}{}\nstate   {}\n",
        queue.name,
        if queue.is_pipe { ", a pipe" } else { "" },
        standing(&queue)
    );
    text += &format!(
        "jobs    {unfinished_jobs} unfinished; of their tasks, {running_tasks} running and {waiting_tasks} waiting\n"
    );
    text.extend(queue.limits.iter().map(|limit| format!("limit   {limit}\n")));
    text.extend((!queue.settings.is_empty()).then_some('\n'));
    config_file::write_table(&queue.settings, &mut text);
    text.lines().try_for_each(|line| writeln!(io::stdout(), "{}", printable(line.as_bytes())))?;
    Ok(SUCCESS)
}

fn list_complexes(json: bool) -> Result<ExitStatus> {
    let complexes = Session::new()?.ask(Client::config)?.complexes;
    let mut table = Table::new(&["COMPLEX", "SETTINGS"]);
    complexes.iter().for_each(|(name, settings)| table.add(Style::new(), &[name, &in_brief(settings)]));
    match table.rows() {
        _ if json => terminal::print_json(&complexes)?,
        0 => terminal::say("there are no complexes; `qyard complex create NAME queues=A,B` makes one"),
        _ => table.print()?,
    }
    Ok(SUCCESS)
}
