use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use qyard_model::api::{JobDetail, Progress};
use qyard_model::units::counted;

use crate::selection::{self, Jobs};
use crate::session::Session;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    jobs: Jobs,
    /// Print the final counts as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitCode> {
    let mut jobs = selection::required(args.jobs.selection(Vec::new()))?;
    let mut session = Session::new()?;
    jobs.ids = jobs.ids.into_iter().map(|id| session.pin(id)).collect::<Result<_>>()?;
    let mut bar = None;
    let result = session.ask(|client| {
        client.wait(&jobs, |progress| {
            if io::stderr().is_terminal() {
                draw(bar.get_or_insert_with(new_bar), progress);
            }
        })
    });
    bar.iter().for_each(ProgressBar::finish_and_clear);
    let result = result?;

    if args.json {
        terminal::print_json(&result)?;
    } else {
        for &job in &result.unsuccessful {
            let only_task = jobs.ids.iter().find(|id| {
                id.indices.is_some_and(|(low, high)| low == high)
                    && id.jobs == qyard_model::JobRef::One(job)
            });
            let detail =
                session.ask(|client| client.job(only_task.copied().unwrap_or(job.into())))?;
            terminal::say(verdict(&detail.job()?));
        }
        if result.total > 1 && !result.unsuccessful.is_empty() {
            terminal::say(format_args!(
                "{} of {} did not succeed",
                result.failed + result.cancelled,
                counted(result.total, "task")
            ));
        }
    }
    Ok(ExitCode::from(u8::from(!result.unsuccessful.is_empty())))
}

/// One line on how a job ended.
pub(super) fn verdict(job: &JobDetail) -> String {
    let row = &job.row;
    let how = match (row.tasks.filter(|_| row.started_at.is_some()), &job.message) {
        (Some(tasks), _) => terminal::describe_tally(tasks),
        (None, Some(message)) => message.clone(),
        (None, None) => terminal::remark(row.reason, row.exit_code, row.signal),
    };
    format!(
        "job {} ({}) {}{}{how}",
        row.id,
        row.name,
        row.state,
        if how.is_empty() { "" } else { ": " }
    )
}

fn new_bar() -> ProgressBar {
    let template = "{bar:30} {human_pos}/{human_len} done, {elapsed} {wide_msg}";
    let bar = ProgressBar::new(0)
        .with_style(ProgressStyle::with_template(template).expect("the template is sound"));
    bar.enable_steady_tick(Duration::from_secs(1));
    bar
}

fn draw(bar: &ProgressBar, progress: &Progress) {
    let counts =
        [(progress.failed, "failed"), (progress.cancelled, "cancelled"), (progress.held, "held")];
    let notes: Vec<_> = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, state)| format!("{count} {state}"))
        .collect();
    bar.set_length(progress.total);
    bar.set_position(progress.finished);
    bar.set_message(if notes.is_empty() {
        String::new()
    } else {
        format!("({})", notes.join(", "))
    });
}
