//! `qsub`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use bstr::ByteSlice;
use qyard_frontend::{Session, foreground, surroundings};
use qyard_model::api::Submission;
use qyard_model::{Bytes, Exit, Target};

use super::job::{self, yes};
use super::job_options::QSUB;
use crate::options::Given;
use crate::records::{self, RecordExt};
use crate::script::{self, Directives};
use crate::submission::{self, has_to_wait, login_environment, path_for_any_host, set_folder};
use crate::{ExitStatus, Failure, print, warn};

pub(super) const DIRECTIVES: Directives = Directives { prefix: b"#$", table: QSUB, end_at_first_command: false };

/// A file of options, such as `.sge_request`.
fn options_in(path: &Path) -> Result<Given> {
    let text = script::read(path)?;
    let mut lines = text.lines().map(|line| DIRECTIVES.parse(line));
    lines
        .try_fold(Given::default(), |all, line| Ok(all.then(line?)))
        .map_err(|error: anyhow::Error| error.context(path.display().to_string()))
}

/// With each source starting out hard, and the file of a `-@` beneath it.
fn layered(base: Given, mut later: Given) -> Result<Given> {
    let mut base =
        later.get("@").map(|path| options_in(path.as_path())).transpose()?.into_iter().fold(base, Given::then);
    base.set("hard", "");
    later = base.then(later);
    later.start_at("clear");
    Ok(later)
}

fn unreadable(name: &Bytes, error: anyhow::Error) -> Failure {
    let cause = error.root_cause().to_string();
    Failure(
        14,
        format!(
            "Unable to read script file because of error: error opening {name}: {}",
            cause.split(" (os error").next().unwrap_or_default()
        ),
    )
}

/// The options from all their sources, and the script unless the job is a command.
fn gather(typed: Given) -> Result<(Given, Option<Bytes>)> {
    let places = std::env::home_dir().into_iter().chain([PathBuf::new()]).map(|folder| folder.join(".sge_request"));
    let defaults =
        places.filter(|path| path.exists()).try_fold(Given::default(), |all, path| layered(all, options_in(&path)?))?;
    if yes(&typed, "b")?.or(yes(&defaults, "b")?) == Some(true) {
        ensure!(!typed.operands.is_empty(), "command required for a binary job");
        return Ok((layered(defaults, typed)?, None));
    }
    let name = typed.operands.first().cloned().unwrap_or("-".into());
    let text = script::read(name.as_path()).map_err(|error| unreadable(&name, error))?;
    ensure!(!text.trim_ascii().is_empty(), "job rejected: no script in your request");
    let prefix = typed.get("C").or(defaults.get("C")).cloned().unwrap_or(DIRECTIVES.prefix.into());
    let directives =
        if prefix.is_empty() { Given::default() } else { Directives { prefix: &prefix, ..DIRECTIVES }.read(&text)? };
    if let Some(line) = crate::pbs::SYSTEM.directives.first_line(&text).filter(|_| directives.is_empty()) {
        qyard_frontend::say(format_args!(
            "line {line}: this is Grid Engine's qsub, and it is `qyard submit` that reads #PBS lines"
        ));
    }
    ensure!(yes(&directives, "b")? != Some(true), "-b y cannot be a directive");
    Ok((layered(layered(defaults, directives)?, typed)?, Some(text)))
}

fn set_command(job: &mut Submission, given: &Given, text: Option<Bytes>) -> Result<()> {
    let shell = given.get("S").map(path_for_any_host);
    let own = text.as_ref().and_then(|text| script::interpreter(text));
    let is_direct = text.is_none() && yes(given, "shell")? == Some(false);
    job.has_default_shell = shell.is_none() && own.is_none() && !is_direct;
    let interpreter =
        shell.map(|shell| vec![shell]).or(own).unwrap_or_else(|| vec![qyard_host::machine::default_shell().into()]);
    match text {
        Some(text) => script::install(job, text, interpreter, given.operands.get(1..).unwrap_or_default()),
        None if is_direct => job.command = given.operands.clone(),
        None => {
            job.command =
                [interpreter, vec!["-c".into(), Bytes(bstr::join(" ", given.operands.iter().map(|word| &**word)))]]
                    .concat()
        }
    }
    Ok(())
}

fn prepare(given: &Given, text: Option<Bytes>, session: &mut Session) -> Result<Submission> {
    let mut job = job::wishes(given, session, false)?;
    let file = given.operands.first().filter(|name| ***name != *b"-");
    let path = file.filter(|_| text.is_some()).map(|name| name.as_path());
    let (options, is_array) = (&mut job.options, job.array.is_some());
    options.tags.insert(
        if text.is_some() { "script" } else { "binary" }.into(),
        file.map_or("STDIN".into(), |name| name[..name.len().min(1000)].into()),
    );
    options.name.get_or_insert_with(|| {
        file.map_or("STDIN".into(), |name| script::base_name(name.split_str(" ").next().unwrap_or_default()))
    });
    if options.folder.is_none() {
        set_folder(
            options,
            &std::env::home_dir().ok_or_else(|| anyhow!("you have no home folder to run in; use -cwd"))?,
        )?;
    }
    // Only now is it known what a relative path is relative to.
    let pattern = |key, stream| {
        job::file_pattern(given.get(key).unwrap_or(&Bytes::default()), stream, (options.folder.as_ref(), is_array))
    };
    (options.output, options.error) =
        (Some(pattern("o", 'o')), (options.merges != Some(true)).then(|| pattern("e", 'e')));
    job.summary = file.map(|_| qyard_model::command_line(&given.operands).as_str().into());
    set_command(&mut job, given, text)?;
    surroundings::complete(session.home(), &mut job, path)?;
    let inherited = surroundings::environment(session.home());
    let environment =
        job::environment(given, if given.has("V") { inherited } else { login_environment(inherited)? }, &job)?;
    job.options.environment.splice(..0, environment);
    Ok(job)
}

/// Grid Engine's own line, and then the cause as qyard knows it.
fn not_taken(job: &Submission, error: anyhow::Error) -> anyhow::Error {
    let Some(refusal) = crate::refusal_in(&error) else { return error };
    let is_unknown = |name: &&String| refusal.message.contains(&format!("alias.{name}="));
    let line = match job.options.requests.iter().map(|(name, _)| name).find(is_unknown) {
        Some(name) => format!("unknown resource \"{name}\""),
        None if refusal.message.contains("there is no queue") => format!(
            "Job was rejected because job requests unknown queue \"{}\"",
            job.queue.as_deref().unwrap_or_default()
        ),
        None if refusal.message.contains("asks for") => "error: no suitable queues".into(),
        None => return error,
    };
    Failure(1, format!("Unable to run job: {line}\nqyard: {refusal}\nExiting.")).into()
}

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let (given, text) = gather(super::parse(QSUB, "qsub [OPTION...] [SCRIPT [ARG...]]", &words)?)?;
    let (waits, is_immediate) = (yes(&given, "sync")? == Some(true), yes(&given, "now")? == Some(true));
    let mut session = Session::new()?;
    let mut job = prepare(&given, text, &mut session)?;
    let id = submission::submit(&mut session, &mut job).map_err(|error| not_taken(&job, error))?;
    if job.dry_run {
        return print("verification: found suitable queue(s)\n");
    }
    if is_immediate && has_to_wait(&mut session, id)? {
        foreground::cancel(id);
        bail!(Failure(1, "Your qsub request could not be scheduled, try again later.".into()));
    }
    let (name, tasks) =
        (job.options.name.unwrap_or_default(), given.text("t").and_then(|text| job::typed_range(&text)));
    print(match tasks.map(|(first, last, step)| format!("{id}.{first}-{last}:{step}")) {
        tasks if given.has("terse") => format!("{}\n", tasks.unwrap_or(id.to_string())),
        Some(tasks) => format!("Your job-array {tasks} (\"{name}\") has been submitted\n"),
        None => format!("Your job {id} (\"{name}\") has been submitted\n"),
    })?;
    if waits { synchronize(id, given.has("terse")) } else { Ok(0) }
}

/// The status is that of the first task to fail.
fn synchronize(id: Target, is_terse: bool) -> Result<ExitStatus> {
    foreground::cancel_when_interrupted(id)?;
    let mut status = 0;
    // Tasks that never started are told of together.
    for task in records::await_end(id)? {
        let name = task.index().map_or(id.to_string(), |index| format!("{id}.{index}"));
        let (text, own) = match task.course().outcome.and_then(|outcome| outcome.exit) {
            Some(Exit::Code(code)) => {
                (format!("Job {name} exited with exit code {code}."), code.max(u8::from(task.reason.is_some())))
            }
            Some(Exit::Signal(signal)) => {
                (format!("Job {name} exited because of signal {}", qyard_host::signal_name(signal)), 1)
            }
            None => (format!("Unable to run job {name}"), 1),
        };
        match own {
            0 if is_terse => {}
            0 => _ = print(text + "\n")?,
            _ => warn(text),
        }
        status = if status == 0 { own } else { status };
    }
    Ok(status)
}
