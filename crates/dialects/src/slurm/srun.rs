//! `srun` and `salloc`. Outside a job, `srun` submits one that runs `srun` again, as a step.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use qyard_frontend::foreground::{self, Manner};
use qyard_frontend::step::{Enclosure, Feed, Finished, Step, Unstarted, exit_status};
use qyard_frontend::{Session, surroundings};
use qyard_model::api::Submission;
use qyard_model::{Bytes, Exit, Stride, Target};

use super::job::{self, NO_TASK, Shape};
use super::values::{self, Piece};
use super::{DIALECT, job_options, variables};
use crate::options::{Given, Unsupported};
use crate::submission::{has_to_wait, user_name};
use crate::values::{Invalid, number};
use crate::{ExitStatus, Failure, script, submission, warn};

pub(super) const IN_OWN_JOB: &str = "srun-in-own-job";

/// Those that stand for options, and that no job sets.
const INPUT_VARIABLES: [(&str, &str); 6] = [
    ("SLURM_LABELIO", "label"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_PARTITION", "partition"),
    ("SLURM_TIMELIMIT", "time"),
    ("SLURM_CONSTRAINT", "constraint"),
    ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"),
];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn parse(words: &[Bytes]) -> Result<Given> {
    let given = super::parse(job_options::SRUN, "srun [OPTION...] COMMAND [ARG...]", words)?;
    let mut from_environment = Given::default();
    for (name, key) in INPUT_VARIABLES {
        variable(name).into_iter().for_each(|value| from_environment.set(key, value.as_str()));
    }
    let given = from_environment.beneath(given);
    ensure!(
        !given.operands.is_empty() || given.has("test-only"),
        Failure(1, "srun: fatal: No command given to execute.".into())
    );
    ensure!(
        given.operands.iter().all(|word| **word != *b":"),
        Unsupported("a job of several parts".into(), submission::ONE_HOST)
    );
    for (key, why) in [("wait", "use --kill-on-bad-exit"), ("relative", submission::ONE_HOST)] {
        ensure!(given.text(key).is_none_or(|number| number == "0"), Unsupported(format!("--{key} above 0"), why));
    }
    let is_plain = given.text("mpi").is_none_or(|kind| kind == "none")
        || Shape::of(&given)?.tasks.or(inherited_tasks()) <= Some(1);
    ensure!(is_plain, Unsupported("--mpi".into(), "srun serves no PMI, so start MPI programs with mpirun"));
    Ok(given)
}

fn inherited_tasks() -> Option<u32> {
    number(&variable("SLURM_NTASKS")?).filter(|tasks| *tasks > 0)
}

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given = parse(&words)?;
    // As in Slurm, a script unsets the id to get a job of its own.
    let has_left = variable("SLURM_JOB_ID").is_none()
        && variable("QYARD_FILLED").is_some_and(|names| names.contains("SLURM_JOB_ID"));
    let enclosure = Enclosure::find().filter(|_| !has_left && !given.has("test-only"));
    let is_elsewhere = given.has("jobid") && (enclosure.is_none() || given.text("jobid") != variable("SLURM_JOB_ID"));
    ensure!(!is_elsewhere, Unsupported("--jobid from outside that job".into(), "a step starts from within its job"));
    if let Some(enclosure) = enclosure {
        return run_step(&given, &enclosure, false);
    }
    let again = ["qyard".into(), DIALECT.argument(IN_OWN_JOB).as_str().into(), "srun".into()];
    let has_terminal = given.has("pty");
    in_foreground("srun", given, (again.into_iter().chain(words).collect(), has_terminal))
}

pub(super) fn in_own_job(words: Vec<Bytes>) -> Result<ExitStatus> {
    run_step(&parse(&words)?, &Enclosure::find().ok_or_else(|| anyhow::anyhow!("this is run only within a job"))?, true)
}

pub(super) fn salloc(words: Vec<Bytes>) -> Result<ExitStatus> {
    let typed = super::parse(job_options::SALLOC, "salloc [OPTION...] [COMMAND [ARG...]]", &words)?;
    let given =
        job_options::SALLOC.environment("SALLOC_", &[("TIMELIMIT", "time"), ("MEM_PER_NODE", "mem")])?.then(typed);
    let shell = || vec![variable("SHELL").unwrap_or("/bin/sh".into()).as_str().into()];
    let command = if given.operands.is_empty() { shell() } else { given.operands.clone() };
    in_foreground("salloc", given, (command, io::stdin().is_terminal() && io::stdout().is_terminal()))
}

fn allocation(name: &str, given: &Given, session: &mut Session, command: Vec<Bytes>) -> Result<Submission> {
    let mut job = job::wishes(given, session, false)?;
    let options = &mut job.options;
    // The files are the step's.
    (options.output, options.error, options.input_file, options.merges, options.appends) = Default::default();
    options.tags.insert("via".into(), name.into());
    job.summary = Some(
        qyard_model::command_line(if given.operands.is_empty() { &command } else { &given.operands }).as_str().into(),
    );
    (job.command, job.runs_qyard) = (command, name == "srun");
    surroundings::complete(session.home(), &mut job, None)?;
    let environment = variables::of_allocation(given, surroundings::environment(session.home()), &job)?;
    job.options.environment.splice(..0, environment);
    Ok(job)
}

fn in_foreground(name: &str, typed: Given, (command, has_terminal): (Vec<Bytes>, bool)) -> Result<ExitStatus> {
    let (mut session, mut given) = (Session::patient()?, Given::default());
    given.set(
        "job-name",
        typed.operands.first().filter(|_| name == "srun").map_or("interactive".into(), |path| script::base_name(path)),
    );
    let given = given.then(typed);
    let mut job = allocation(name, &given, &mut session, command)?;
    let submit = |session: &mut Session, job: &mut Submission| {
        submission::submit(session, job).map_err(|error| super::not_taken(name, job.queue.as_deref(), error))
    };
    if job.dry_run {
        return submit(&mut session, &mut job)
            .map(|id| warn(format_args!("srun: Job {id} would be taken")))
            .map(|()| 0);
    }
    let patience = job::value(&given, "immediate", |text| if text.is_empty() { Some(0) } else { number::<u32>(text) })?;
    let tell = |text: String| {
        if !given.has("quiet") {
            warn(format_args!("{name}: {text}"))
        }
    };
    let attend = |session: &mut Session, id: Target| {
        let (began, has_waited) = (Instant::now(), has_to_wait(session, id)?);
        while let Some(seconds) = patience
            && has_to_wait(session, id)?
        {
            if began.elapsed().as_secs() >= seconds.into() {
                foreground::cancel(id);
                bail!("Unable to allocate resources: Requested nodes are busy");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        if has_waited {
            tell(format!("job {id} queued and waiting for resources"));
            foreground::await_start(session, id)?;
            if session.ask(|client| client.job(id))?.job()?.row.started_at.is_none() {
                bail!(Failure(1, format!("{name}: Job allocation {id} has been revoked")));
            }
            tell(format!("job {id} has been allocated resources"));
        }
        (name == "salloc").then(|| tell(format!("Granted job allocation {id}")));
        Ok(())
    };
    let (id, interruption) =
        foreground::run(&mut session, (&mut job, Manner { has_terminal, is_input_spent: false }), submit, attend)?;
    let detail = session.ask(|client| client.job(id))?;
    let detail = detail.job()?;
    if let Some(message) = detail.message.as_ref().filter(|_| interruption.is_none()) {
        warn(format_args!("{name}: error: job {id} {}: {message}", detail.row.state));
    }
    (name == "salloc").then(|| tell(format!("Relinquishing job allocation {id}")));
    let own = detail.row.exit_code.or(detail.row.signal.map(|signal| exit_status(Exit::Signal(signal)))).unwrap_or(1);
    Ok(interruption.map_or(own.max(u8::from(detail.row.reason.is_some())), |signal| exit_status(Exit::Signal(signal))))
}

fn file_pattern(name: &Bytes, (job_id, host): (&str, &str)) -> Bytes {
    use Piece::{Placeholder, Text};
    let text = |name, otherwise: &str| Text(variable(name).unwrap_or(otherwise.into()));
    let piece = |letter| {
        Some(match letter {
            b'A' => vec![text("SLURM_ARRAY_JOB_ID", job_id)],
            b'a' => vec![text("SLURM_ARRAY_TASK_ID", NO_TASK)],
            b'j' => vec![Text(job_id.into())],
            b'J' => vec![Text(job_id.into()), Text(".".into()), Placeholder("step")],
            b'N' => vec![Text(host.into())],
            b'n' => vec![Text("0".into())],
            b's' => vec![Placeholder("step")],
            b't' => vec![Placeholder("rank")],
            b'u' => vec![Text(user_name())],
            b'x' => vec![Text(variable("QYARD_JOB_NAME").unwrap_or_default().replace('/', "_"))],
            _ => return None,
        })
    };
    if name.eq_ignore_ascii_case(b"none") { "/dev/null".into() } else { values::file_pattern(name, piece) }
}

/// What only concerns a new job is passed over, as in Slurm. `is_whole_job` if that has been made for this step.
fn run_step(given: &Given, enclosure: &Enclosure, is_whole_job: bool) -> Result<ExitStatus> {
    let (job_id, host) =
        (variable("SLURM_JOB_ID").unwrap_or(enclosure.id.to_string()), variable("QYARD_HOST").unwrap_or_default());
    let place = (job_id.as_str(), host.as_str());
    let Shape { tasks, cpus_per_task, gpus, .. } = Shape::of(given)?;
    let tasks = tasks.or(inherited_tasks()).unwrap_or(1);
    let most_each = (enclosure.cpus / tasks).max(1);
    let inherited =
        variable("SLURM_CPUS_PER_TASK").and_then(|text| number::<u32>(&text)).map(|cpus| cpus.clamp(1, most_each));
    let gpus_each = variable("SLURM_GPUS_PER_TASK")
        .and_then(|text| number::<u32>(text.rsplit(':').next()?))
        .filter(|_| gpus.is_none());
    let gpus_each = job::value(given, "gpus-per-task", |text| number::<u32>(text.rsplit(':').next()?))?.or(gpus_each);
    let file =
        |key| given.get(key).filter(|name| !name.eq_ignore_ascii_case(b"all")).map(|name| file_pattern(name, place));
    let of_step = |key| given.get(key).filter(|_| !is_whole_job);
    let mut command = given.operands.clone();
    let is_on_path = |name: &Bytes| {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(name.as_path()).is_file())
    };
    if !command[0].contains(&b'/') && !is_on_path(&command[0]) && command[0].as_path().is_file() {
        command[0] = Bytes([b"./", &*command[0]].concat());
    }
    let own_environment = || {
        std::env::vars_os().map(|(name, value)| surroundings::entry(name.as_encoded_bytes(), value.as_encoded_bytes()))
    };
    let of_slurm = || own_environment().filter(|entry| entry.starts_with(b"SLURM"));
    let step = Step {
        command,
        name: given.get("job-name").cloned(),
        tasks,
        cpus_per_task: if given.has("whole") { most_each } else { cpus_per_task.or(inherited).unwrap_or(1) },
        gpus: gpus_each
            .map(|each| each.saturating_mul(tasks))
            .or(gpus)
            .or(given.text("gres").filter(|list| list.eq_ignore_ascii_case("none")).map(|_| 0)),
        gpu_variables: &["SLURM_STEP_GPUS"],
        splits_gpus: gpus_each.is_some() || given.has("ntasks-per-gpu"),
        overlaps: given.has("overlap") || given.has("overcommit"),
        labels: given.has("label"),
        input: match given.text("input").as_deref() {
            None if given.has("pty") => Feed::Rank(0),
            None | Some("all") => Feed::All,
            Some("none") => Feed::Nothing,
            Some(text) => number(text).map_or_else(|| Feed::File(file("input").unwrap_or_default()), Feed::Rank),
        },
        output: file("output"),
        error: if given.has("error") { file("error") } else { file("output") },
        appends: job::appends(given)?.unwrap_or(variable("SLURM_OPEN_MODE").is_some_and(|mode| mode == "a")),
        folder: of_step("chdir").cloned(),
        environment: of_step("export")
            .map(|_| {
                variables::exported(given, own_environment().collect()).map(|kept| of_slurm().chain(kept).collect())
            })
            .transpose()?,
        variables: variables::of_step(given, place, tasks, cpus_per_task),
        time_limit: job::value(given, "time", values::time_limit)?
            .filter(|seconds| *seconds > 0.0 && !is_whole_job)
            .map(Duration::from_secs_f64),
        ends_on_failure: given.text("kill-on-bad-exit").is_some_and(|text| text != "0"),
    };
    ensure!(
        given.text("nodelist").is_none_or(|named| is_whole_job || named == host),
        Invalid(format!("a step runs on its job's host, {host}"))
    );
    let finished = step.run(enclosure).map_err(|error| match error.downcast_ref() {
        Some(Unstarted::TooLarge(needed, _)) if needed.contains("GPU") => anyhow::anyhow!("Unable to create step for job {job_id}: Invalid generic resource (gres) specification\nqyard: {error}"),
Some(Unstarted::TooLarge(..)) => anyhow::anyhow!("Unable to create step for job {job_id}: More processors requested than permitted\nqyard: {error}"),
        Some(Unstarted::Program(name, cause)) => {
            let (code, cause) = (cause.raw_os_error().unwrap_or(1) as u8, cause.to_string());
            let cause = cause.split(" (os error").next().unwrap_or_default();
            Failure(code, format!("slurmstepd-{host}: error: execve(): {name}: {cause}\nsrun: error: {host}: task 0: Exited with exit code {code}")).into()
        }
        None => error,
    })?;
    tell_of_failures(&finished, place);
    Ok(finished.outcome.exit.map_or(1, exit_status).max(u8::from(finished.outcome.reason.is_some())))
}

fn tell_of_failures(finished: &Finished, (job_id, host): (&str, &str)) {
    if finished.outcome.reason.is_some() {
        warn(format_args!(
            "slurmstepd-{host}: error: *** STEP {job_id}.{} ON {host} CANCELLED DUE TO TIME LIMIT ***",
            finished.number
        ));
    }
    let mut first = 0;
    for run in finished.exits.chunk_by(Exit::eq) {
        let ranks = Stride { first, last: first + run.len() as u32 - 1, step: 1 };
        first = ranks.last + 1;
        let how = match run[0] {
            Exit::Code(0) => continue,
            Exit::Code(code) => format!("Exited with exit code {code}"),
            Exit::Signal(signal) => qyard_host::signal_description(signal),
        };
        warn(format_args!(
            "srun: error: {host}: task{} {}: {how}",
            if run.len() > 1 { "s" } else { "" },
            values::format_indices(&[ranks])
        ));
    }
}
