use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use qyard_model::api::{JobDetail, TaskQuery};
use qyard_model::units::{counted, format_duration, format_size};
use qyard_model::{Condition, State, Target, Time};

use crate::terminal;
use crate::{ExitStatus, SUCCESS};
use qyard_frontend::Session;

const FAILED_TASKS_SHOWN: u32 = 10;
/// The latest.
const STEPS_SHOWN: usize = 20;
const DEPENDENCIES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// 12, an array task 12_3, or last
    id: Target,
    /// Print the copy of its script instead
    #[arg(long, conflicts_with = "json")]
    script: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let mut session = Session::new()?;
    if args.script {
        io::stdout().write_all(&session.ask(|client| client.script(args.id))?)?;
        return Ok(SUCCESS);
    }
    let json = session.ask(|client| client.job(args.id))?;
    let job = json.job()?;
    if args.json {
        terminal::print_json(&job)?;
        return Ok(SUCCESS);
    }
    io::stdout().write_all(describe(&job).as_bytes())?;
    if let Some(failed @ 1..) = job.row.tasks.map(|tasks| tasks.failed) {
        let (id, query) =
            (job.row.id, TaskQuery { state: Some(State::Failed), limit: Some(FAILED_TASKS_SHOWN), from: None });
        let more = if failed > FAILED_TASKS_SHOWN {
            format!(" (all {failed}: qyard list {id} --tasks --state failed)")
        } else {
            String::new()
        };
        writeln!(io::stdout(), "\nFailed tasks{more}")?;
        super::list::task_table(&session.ask(|client| client.tasks(id, query))?).print()?;
    }
    Ok(SUCCESS)
}

fn duration(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

fn describe(job: &JobDetail) -> String {
    let (row, mut text) = (&job.row, String::new());
    let mut field =
        |label: &str, value: Option<&dyn Display>| text.extend(value.map(|value| format!("{label:<12} {value}\n")));
    macro_rules! optional {
        ($label:literal, $value:expr) => {
            field($label, $value.as_ref().map(|value| value as &dyn Display))
        };
    }
    let style = if terminal::has_colour() { terminal::style_of(row.state) } else { anstyle::Style::new() };
    let reason = row.reason.filter(|_| job.message.is_some()).map(|reason| format!(" ({reason})")).unwrap_or_default();
    let running_for =
        row.started_at.filter(|_| row.state == State::Running).map(|at| format_duration(Time::now().since(at)));

    field("job", Some(&row.id));
    field("name", Some(&row.name));
    field("state", Some(&format_args!("{style}{}{style:#}{reason}", row.state)));
    optional!("why", job.message);
    optional!("exit code", row.exit_code);
    optional!("signal", row.signal.map(|number| format!("{number} ({})", qyard_host::signal_name(number))));
    optional!("tasks", row.tasks);
    optional!("array", job.array.as_ref().filter(|_| row.tasks.is_some()));
    optional!("at once", job.at_once);
    optional!("line", job.line);
    optional!("command", Some(&job.command_line).filter(|_| !job.private));
    optional!("folder", Some(&job.folder).filter(|_| !job.private));
    optional!("input", job.input);
    optional!("output", job.output);
    optional!("error", job.error);
    for (label, paths) in [("stage in", &job.stage_in), ("stage out", &job.stage_out)] {
        paths.iter().for_each(|path| field(label, Some(path)));
    }
    field("user", Some(&row.user));
    optional!("group", job.group);
    field("queue", Some(&row.queue));
    optional!("host", row.host);
    field("priority", Some(&row.priority));
    let listed = |items: Vec<String>| Some(items.join(", ")).filter(|list| !list.is_empty());
    let model = job.gpu_model.as_ref().map(|model| format!(" ({model})")).unwrap_or_default();
    field("cpus", Some(&format_args!("{}{}", row.cpus, if job.pin { ", pinned" } else { "" })));
    optional!("memory", job.memory_bytes.map(format_size));
    let booked = Some(job.booked_memory_bytes).filter(|bytes| *bytes > 0 && Some(*bytes) != job.memory_bytes);
    optional!("books", booked.map(format_size));
    optional!("gpus", (job.gpus > 0.0).then(|| format!("{}{model}", job.gpus)));
    optional!(
        "on gpus",
        listed(job.assigned_gpus.iter().map(|gpu| format!("{} ({})", gpu.index, gpu.model)).collect())
    );
    optional!("resources", listed(job.resources.iter().map(|(name, count)| format!("{name}={count}")).collect()));
    optional!(
        "classes",
        listed(job.classes.iter().cloned().chain(job.not_classes.iter().map(|name| format!("not {name}"))).collect())
    );
    optional!(
        "limits",
        listed(job.limits.iter().map(|(limit, value)| format!("{limit}={}", limit.format(*value))).collect())
    );
    let warning =
        job.warning.map(|warning| (qyard_host::signal_name(warning.signal), duration(warning.seconds_before.into())));
    optional!("warning", warning.map(|(signal, lead)| format!("{signal}, {lead} before")));
    optional!("scratch", job.scratch.then_some("its own TMPDIR"));
    let to = job.mail_to.as_ref().map(|address| format!(", to {address}")).unwrap_or_default();
    optional!("mail", listed(job.mail.iter().map(ToString::to_string).collect()).map(|events| events + &to));
    optional!("on end", job.on_end);
    optional!("time limit", job.time_limit_seconds.map(duration));
    optional!("start at", job.start_at.map(terminal::local_time));
    optional!("retries", Some(job.retries).filter(|retries| *retries > 0));
    let requeue_on = job.requeue_on.exit_code.map(|code| format!("exit code {code}")).into_iter();
    optional!("requeue on", listed(requeue_on.chain(job.requeue_on.loss.then(|| "loss".into())).collect()));
    job.tags.iter().for_each(|(name, text)| field("tag", Some(&format_args!("{name}={text}"))));
    for after in job.after.iter().take(DEPENDENCIES_SHOWN) {
        let condition = match after.condition {
            Condition::Succeeded => "succeeds",
            Condition::Failed => "fails",
            Condition::Started => "starts",
            Condition::Ended => "ends",
        };
        field("after", Some(&format_args!("{} {condition} ({})", after.id, if after.met { "met" } else { "not met" })));
    }
    optional!(
        "after",
        job.after.len().checked_sub(DEPENDENCIES_SHOWN + 1).map(|more| format!("and {} more", more + 1))
    );
    optional!("run time", running_for.or(job.wall_seconds.map(duration)));
    optional!("cpu time", job.cpu_seconds.map(duration));
    optional!("peak memory", job.peak_memory_bytes.map(|bytes| format_size(bytes.unsigned_abs())));

    for step in &job.steps[job.steps.len().saturating_sub(STEPS_SHOWN)..] {
        let unended = if row.state.is_final() { "ended with the job" } else { "running" };
        let end = step.end.map_or(unended.into(), |end| {
            format!(
                "{} after {}",
                qyard_host::describe_outcome(end.outcome),
                format_duration(end.at.since(step.started_at))
            )
        });
        field("step", Some(&format_args!("{} {}, {}: {end}", step.number, step.name, counted(step.tasks, "task"))));
    }

    text.push('\n');
    for event in &job.timeline {
        let detail = event.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        text += &format!("{}  {}{detail}\n", terminal::local_time(event.at), event.event.to_string().replace('_', " "));
    }
    text
}
