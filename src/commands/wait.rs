use std::io::{self, IsTerminal};

use anyhow::Result;
use qyard_model::api::{JobDetail, Progress, Selection};
use qyard_model::units::counted;

use crate::ExitStatus;
use crate::selection::{self, Jobs};
use crate::terminal::{self, ProgressBar};
use qyard_frontend::Session;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    jobs: Jobs,
    /// Print the final counts as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let mut jobs = selection::required(args.jobs.selection(Vec::new()))?;
    let mut session = Session::patient()?;
    session.follow(&mut jobs.queue)?;
    jobs.ids = jobs.ids.into_iter().map(|id| session.pin(id)).collect::<Result<_>>()?;
    let mut all = Progress { done: true, ..Progress::default() };
    for jobs in qyard_frontend::session::by_home(jobs) {
        let part = wait_at_home(&mut session, &jobs, args.json)?;
        (all.total, all.finished) = (all.total + part.total, all.finished + part.finished);
        (all.failed, all.cancelled) = (all.failed + part.failed, all.cancelled + part.cancelled);
        all.unsuccessful.extend(part.unsuccessful);
    }
    if args.json {
        terminal::print_json(&all)?;
    } else if all.total > 1 && !all.unsuccessful.is_empty() {
        terminal::say(format_args!("{} of {} did not succeed", all.failed + all.cancelled, counted(all.total, "task")));
    }
    Ok(u8::from(!all.unsuccessful.is_empty()))
}

fn wait_at_home(session: &mut Session, jobs: &Selection, is_quiet: bool) -> Result<Progress> {
    let bar = io::stderr().is_terminal().then(ProgressBar::start);
    let mut has_told = false;
    let mut on_progress = |progress: &Progress| match &bar {
        Some(bar) => bar.show(progress),
        None if !has_told && progress.held > 0 && progress.held + progress.finished == progress.total => {
            terminal::say("all that is left is held, and waits for `qyard release`");
            has_told = true;
        }
        None => {}
    };
    let result = session.ask(|client| client.wait(jobs, &mut on_progress));
    drop(bar);
    let result = result?;
    for &job in result.unsuccessful.iter().filter(|_| !is_quiet) {
        let only_task =
            jobs.ids.iter().find(|id| id.indices.is_some_and(|(low, high)| low == high) && id.jobs == job.jobs);
        let detail = session.ask(|client| client.job(only_task.copied().unwrap_or(job)))?;
        terminal::say(verdict(&detail.job()?));
    }
    Ok(result)
}

/// One line on how a job ended.
pub(super) fn verdict(job: &JobDetail) -> String {
    let row = &job.row;
    let how = match (row.tasks.filter(|_| row.started_at.is_some()), &job.message) {
        (Some(tasks), _) => tasks.to_string(),
        (None, Some(message)) => message.clone(),
        (None, None) => terminal::remark(row.reason, row.exit_code, row.signal),
    };
    format!("job {} ({}) {}{}{how}", row.id, row.name, row.state, if how.is_empty() { "" } else { ": " })
}
