//! The commands that change existing jobs.

use std::time::Duration;

use anyhow::Result;
use qyard_model::api::{Action, Control, ControlResult, JobOptions, Retry, Selection};
use qyard_model::units::counted;
use qyard_model::{HostName, JobId, JobRef, Reach, Signalling, State, Target};

use crate::ExitStatus;
use crate::selection::{self, Jobs, States};
use crate::submission::Changeable;
use crate::{Usage, terminal};
use qyard_frontend::Session;

/// `cancel` waits this long for running jobs to go, so that the next command finds them ended.
const CANCEL_PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    states: States,
    /// Print which jobs changed, as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct RetryArgs {
    #[command(flatten)]
    common: Args,
    /// Only the tasks that failed, not the cancelled ones
    #[arg(long)]
    failed: bool,
    /// Also the tasks that succeeded
    #[arg(long, conflicts_with = "failed")]
    succeeded: bool,
    /// Run even though a job that it depends on did not end as required
    #[arg(long)]
    ignore_dependencies: bool,
    /// Requeue it held, so that it can be modified first
    #[arg(long)]
    hold: bool,
}

#[derive(clap::Args)]
pub(crate) struct SignalArgs {
    /// By name or number: USR1, TERM, 10
    #[arg(value_parser = crate::submission::signal)]
    signal: u8,
    #[command(flatten)]
    common: Args,
    /// Who gets it: the job's own program, the tasks of its steps, or all of its processes
    #[arg(long, value_name = "program|steps|all", default_value_t, value_parser = crate::submission::reach)]
    to: Reach,
}

#[derive(clap::Args)]
pub(crate) struct RequeueArgs {
    #[command(flatten)]
    pub(crate) common: Args,
    /// Keep them from starting again until released
    #[arg(long)]
    pub(crate) hold: bool,
}

#[derive(clap::Args)]
pub(crate) struct MoveArgs {
    #[command(flatten)]
    common: Args,
    /// The queue to move them to
    #[arg(value_name = "QUEUE")]
    destination: String,
}

#[derive(clap::Args)]
pub(crate) struct ModifyArgs {
    /// 12, 12-20 or last
    #[arg(value_name = "ID", value_delimiter = ',', required = true)]
    ids: Vec<Target>,
    #[command(flatten)]
    options: Changeable,
    /// Wait for no other job. The --after options also replace all earlier ones
    #[arg(long, conflicts_with_all = ["after", "after_any", "after_fail", "after_start", "after_name"])]
    no_dependencies: bool,
    /// Print which jobs changed, as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(args: Args, action: Action) -> Result<ExitStatus> {
    carry_out(Control { jobs: selection::required(args.jobs.selection(args.states.states))?, action }, args.json)
}

pub(crate) fn retry(mut args: RetryArgs) -> Result<ExitStatus> {
    let mut retry = Retry { ignore_dependencies: args.ignore_dependencies, hold: args.hold, ..Retry::default() };
    if args.failed {
        retry.states = vec![State::Failed];
        args.common.jobs.all |= args.common.jobs.ids.is_empty();
    } else if args.succeeded {
        retry.states = State::FINAL.into();
    } else if args.common.states.states == [State::Failed] {
        retry.states = vec![State::Failed];
    }
    main(args.common, Action::Retry(retry))
}

pub(crate) fn signal(args: SignalArgs) -> Result<ExitStatus> {
    main(args.common, Action::Signal(Signalling { signal: args.signal, reach: args.to }))
}

pub(crate) fn move_jobs(args: MoveArgs) -> Result<ExitStatus> {
    anyhow::ensure!(
        !args.destination.contains('@'),
        Usage("a job moves only among the queues of its home; a pipe queue there can lead to another host".into())
    );
    main(args.common, Action::Move(args.destination))
}

pub(crate) fn modify(args: ModifyArgs) -> Result<ExitStatus> {
    let mut options = args.options.into_api()?;
    crate::submission::check_paths(&options)?;
    qyard_frontend::prepare_for_travel(&qyard_host::Home::find()?, &mut options)?;
    options.after = options.after.or(args.no_dependencies.then(Vec::new));
    anyhow::ensure!(
        options != JobOptions::default(),
        Usage("say what to change; `qyard modify --help` lists the options".into())
    );
    let jobs = Selection { ids: args.ids, ..Selection::default() };
    carry_out(Control { jobs, action: Action::Modify(Box::new(options)) }, args.json)
}

fn carry_out(Control { mut jobs, action }: Control, json: bool) -> Result<ExitStatus> {
    let mut session = Session::new()?;
    session.follow(&mut jobs.queue)?;
    let mut status = crate::SUCCESS;
    for jobs in qyard_frontend::session::by_home(jobs) {
        status = status.max(carry_out_at_home(&mut session, Control { jobs, action: action.clone() }, json)?);
    }
    Ok(status)
}

fn carry_out_at_home(session: &mut Session, control: Control, json: bool) -> Result<ExitStatus> {
    let result = session.control(&control)?;
    let is_lingering =
        control.action == Action::Cancel && !result.changed.is_empty() && !have_ended(session, &control, &result);
    let verb = match control.action {
        Action::Cancel => "cancelled",
        Action::Hold => "held",
        Action::Release => "released",
        Action::Suspend => "suspended",
        Action::Resume => "resumed",
        Action::Retry(_) | Action::Requeue { .. } => "requeued",
        Action::Signal(_) => "signalled",
        Action::Modify(_) => "modified",
        Action::Move(_) => "moved",
    };
    if json {
        terminal::print_json(&result)?;
    } else if !result.changed.is_empty() {
        let tasks = if control.jobs.ids.iter().all(|id| id.indices.is_none()) { "" } else { "tasks of " };
        let revived = if result.revived.is_empty() {
            String::new()
        } else {
            format!(", and brought back {}", name(&result.revived, result.host))
        };
        let lingering = match is_lingering {
            true if session.home().cluster_sign().exists() => {
                "; what still runs is killed within 5 seconds of its host hearing of it"
            }
            true => "; what still runs is killed within 5 seconds",
            false => "",
        };
        terminal::say(format_args!("{verb} {tasks}{}{revived}{lingering}", name(&result.changed, result.host)));
    } else if result.refused.is_empty() {
        let whose = match session.home().is_shared() && control.jobs.user.is_none() {
            true => "; without --user, filters and ranges select only your own jobs",
            false => "",
        };
        terminal::say(format_args!("no job was {verb}: none that is selected is in a state for it{whose}"));
    }
    Ok(super::exit_for(&result.refused))
}

fn have_ended(session: &mut Session, control: &Control, ControlResult { changed, host, .. }: &ControlResult) -> bool {
    let is_partial = control.jobs.ids.iter().any(|id| id.indices.is_some());
    let runs = JobId::runs(changed).map(|(first, last)| Target {
        jobs: JobRef::Range(first, last),
        indices: None,
        host: *host,
    });
    let ids = if is_partial { control.jobs.ids.clone() } else { runs.collect() };
    let jobs = Selection { ids, user: Some(Selection::ALL_USERS.into()), ..Selection::default() };
    session.once(|client| client.set_patience(CANCEL_PATIENCE).and_then(|()| client.wait(&jobs, |_| {}))).is_ok()
}

fn name(jobs: &[JobId], host: Option<HostName>) -> String {
    let id = |job: &JobId| Target { host, ..(*job).into() }.to_string();
    match jobs {
        [job] => format!("job {}", id(job)),
        _ if jobs.len() <= 8 => {
            format!("jobs {}", jobs.iter().map(id).collect::<Vec<_>>().join(", "))
        }
        _ => counted(jobs.len() as u64, "job"),
    }
}
