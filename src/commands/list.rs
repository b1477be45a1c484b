//! `list`, and the overview that bare `qyard` gives.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use qyard_client::Client;
use qyard_host::{Home, accounts, machine};
use qyard_model::api::{JobRow, Listing, Selection, TaskQuery, TaskRow};
use qyard_model::units::{counted, format_duration, format_size};
use qyard_model::{CLUSTER_QUEUE, DEFAULT_QUEUE, State, Tally, Target, Time};

use crate::Usage;
use crate::selection::{Jobs, States};
use crate::terminal::{self, Table};
use crate::{ExitStatus, SUCCESS};
use qyard_frontend::Session;

const LATEST_FINISHED: u32 = 10;
const OVERVIEW_FINISHED: u32 = 5;
const OVERVIEW_WAITING: u32 = 15;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    states: States,
    /// List the tasks of the arrays named; --state then selects tasks
    #[arg(long, conflicts_with_all = ["all", "name", "queue", "user"], requires = "ids")]
    tasks: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let (mut jobs, mut session) = (args.jobs.selection(args.states.states), Session::new()?);
    session.follow(&mut jobs.queue)?;
    if args.tasks || jobs.ids.iter().any(|id| id.indices.is_some()) {
        return list_tasks(&mut session, jobs, args.json);
    }
    let latest_finished = jobs.is_empty().then_some(LATEST_FINISHED);
    let listing: Vec<_> =
        qyard_frontend::session::by_home(jobs).into_iter().map(|jobs| Listing { jobs, latest_finished }).collect();
    if args.json {
        // Rows that are out cannot be taken back, so only a list that is yet to begin is asked for again.
        session.ask(|client| print_json_rows(client, &listing))?;
        return Ok(SUCCESS);
    }
    let table = session.ask(|client| job_table(client, &listing, |_| true))?;
    match (table.rows(), latest_finished) {
        (0, Some(_)) => terminal::say("no jobs; `qyard submit COMMAND` queues one"),
        (0, None) => terminal::say("no jobs match"),
        _ => table.print()?,
    }
    Ok(SUCCESS)
}

fn print_json_rows(client: &mut Client, listings: &[Listing]) -> Result<()> {
    let (mut out, mut separator) = (BufWriter::with_capacity(64 << 10, io::stdout().lock()), "[\n");
    for listing in listings {
        let mut lines = client
            .list(listing)
            .map_err(|error| if separator == "[\n" { error.into() } else { anyhow::anyhow!(error.to_string()) })?;
        while let Some(line) = lines.next_line().map_err(|error| anyhow::anyhow!(error.to_string()))? {
            out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
            out.write_all(line.as_bytes())?;
        }
    }
    out.write_all(if separator == "[\n" { b"[]\n" } else { b"\n]\n" })?;
    Ok(out.flush()?)
}

fn elapsed(started_at: Option<Time>, ended_at: Option<Time>, now: Time) -> String {
    started_at.map(|start| format_duration(ended_at.unwrap_or(now).since(start))).unwrap_or_default()
}

fn job_table(
    client: &mut Client,
    listings: &[Listing],
    mut is_shown: impl FnMut(&JobRow) -> bool,
) -> qyard_client::Result<Table> {
    let mut table =
        Table::new(&["ID", "NAME", "USER", "QUEUE", "HOST", "STATE", "PRIO", "CPUS", "TIME", "NOTE", "COMMAND"]);
    let (now, in_cluster) = (Time::now(), is_in_cluster());
    for listing in listings {
        let mut lines = client.list(listing)?;
        while let Some(line) = lines.next_line()? {
            let job: JobRow = serde_json::from_str(line)?;
            if is_shown(&job) {
                let remark = terminal::remark(job.reason, job.exit_code, job.signal);
                let note = job.tasks.map_or(remark, |tasks| array_note(&job, tasks));
                let priority: &dyn std::fmt::Display = if job.priority == 0 { &"" } else { &job.priority };
                let time = elapsed(job.started_at, job.ended_at, now);
                table.add(
                    terminal::style_of(job.state),
                    &[
                        &job.id,
                        &job.name,
                        &job.user,
                        &job.queue,
                        &job.host.as_deref().filter(|_| in_cluster).unwrap_or_default(),
                        &job.state,
                        priority,
                        &job.cpus,
                        &time,
                        &note,
                        &job.summary,
                    ],
                );
            }
        }
    }
    let me = machine::user();
    table.drop_if_all("USER", &accounts::name_of(me).unwrap_or_else(|| me.0.to_string()));
    table.drop_if_all("QUEUE", if in_cluster { CLUSTER_QUEUE } else { DEFAULT_QUEUE });
    Ok(table)
}

fn array_note(job: &JobRow, tasks: Tally) -> String {
    if job.started_at.is_none() && tasks.failed + tasks.cancelled == 0 || u64::from(tasks.cancelled) == tasks.total() {
        let remark = terminal::remark(job.reason, None, None);
        return format!("{}{}{remark}", counted(tasks.total(), "task"), if remark.is_empty() { "" } else { ", " });
    }
    let others = terminal::setbacks(tasks.failed.into(), tasks.cancelled.into(), tasks.held.into());
    format!("{}/{} succeeded{others}", tasks.succeeded, tasks.total())
}

/// Visits a job's tasks in order, a page at a time.
fn each_task(session: &mut Session, id: Target, state: Option<State>, mut visit: impl FnMut(TaskRow)) -> Result<()> {
    let mut query = TaskQuery { state, ..TaskQuery::default() };
    loop {
        let page = session.ask(|client| client.tasks(id, query))?;
        query.from = page.get(TaskQuery::PAGE as usize - 1).and_then(TaskRow::next_index);
        page.into_iter().for_each(&mut visit);
        if query.from.is_none() {
            return Ok(());
        }
    }
}

fn list_tasks(session: &mut Session, jobs: Selection, json: bool) -> Result<ExitStatus> {
    let Selection { ids, states, all: false, name: None, queue: None, user: None } = jobs else {
        return Err(Usage("tasks are selected only by id and --state".into()).into());
    };
    let only_state = states.first().copied().filter(|_| states.len() == 1);
    let mut rows = Vec::new();
    for id in ids {
        let id = session.pin(id)?;
        each_task(session, id, only_state, |task| {
            rows.extend((states.is_empty() || states.contains(&task.state)).then_some(task))
        })?;
    }
    if json {
        terminal::print_json(&rows)?;
    } else if rows.is_empty() {
        terminal::say("no tasks match");
    } else {
        task_table(&rows).print()?;
    }
    Ok(SUCCESS)
}

fn is_in_cluster() -> bool {
    Home::find().is_ok_and(|home| home.cluster_sign().exists())
}

pub(super) fn task_table(tasks: &[TaskRow]) -> Table {
    let in_cluster = is_in_cluster();
    let (mut table, now) =
        (Table::new(&["ID", "HOST", "STATE", "TIME", "MEMORY", "ATTEMPT", "NOTE", "LINE"]), Time::now());
    for task in tasks {
        let time = elapsed(task.started_at, task.ended_at, now);
        let memory = task.peak_memory_bytes.map(|bytes| format_size(bytes.unsigned_abs())).unwrap_or_default();
        let attempt = if task.attempt > 1 { task.attempt.to_string() } else { String::new() };
        let note = terminal::remark(task.reason, task.exit_code, task.signal);
        table.add(
            terminal::style_of(task.state),
            &[
                &task.id,
                &task.host.as_deref().filter(|_| in_cluster).unwrap_or_default(),
                &task.state,
                &time,
                &memory,
                &attempt,
                &note,
                &task.line.clone().unwrap_or_default(),
            ],
        );
    }

    table
}

pub(crate) fn overview(json: bool) -> Result<ExitStatus> {
    let mut session = Session::new()?;
    let listing = [Listing { jobs: Selection::default(), latest_finished: Some(OVERVIEW_FINISHED) }];
    let status = session.ask(Client::status)?;
    let (mut shown, mut unfinished) = (Vec::new(), Tally::default());
    let table = session.ask(|client| {
        (shown, unfinished) = Default::default();
        job_table(client, &listing, |job| {
            *unfinished.of(job.state) += u32::from(!job.state.is_final());
            let is_shown = job.started_at.is_some()
                || job.state.is_final()
                || unfinished.queued + unfinished.held <= OVERVIEW_WAITING;
            shown.extend(is_shown.then(|| serde_json::to_value(job).ok()).flatten());
            is_shown
        })
    })?;
    if json {
        terminal::print_json(&serde_json::json!({ "daemon": status, "unfinished": unfinished, "jobs": shown }))?;
        return Ok(SUCCESS);
    }
    let free = status.cpus.saturating_sub(status.cpus_in_use);
    let jobs = if unfinished.total() == 0 { "nothing is queued".into() } else { unfinished.to_string() };
    let (capacity, mut room) = (&status.capacity, vec![format!("{free} of {}", counted(status.cpus, "CPU"))]);
    room.push(format!("{} of {}", format_size(status.free.memory_bytes), format_size(capacity.memory_bytes)));
    room.extend(
        (!capacity.gpus.is_empty())
            .then(|| format!("{} of {}", status.free.gpus, counted(capacity.gpus.len() as u64, "GPU"))),
    );
    room.extend(
        status
            .free
            .resources
            .iter()
            .zip(capacity.resources.values())
            .map(|((name, free), all)| format!("{free} of {all} {name}")),
    );
    if status.cluster.is_some() && qyard_frontend::session::HOST.get().is_none() {
        writeln!(io::stdout(), "{}; {jobs}", super::hosts::summary(&session.ask(Client::hosts)?))?;
    } else {
        writeln!(io::stdout(), "{}: {} free; {jobs}", status.host, room.join(", "))?;
    }
    status.trouble.iter().for_each(terminal::say);
    if table.rows() == 0 {
        terminal::say("`qyard submit COMMAND` queues a job, and `qyard --help` lists the rest");
        return Ok(SUCCESS);
    }
    writeln!(io::stdout())?;
    table.print()?;
    if unfinished.queued + unfinished.held > OVERVIEW_WAITING {
        terminal::say("`qyard list` shows all the jobs that wait");
    }
    Ok(SUCCESS)
}
