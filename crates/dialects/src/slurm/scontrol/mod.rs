//! `scontrol`.

mod show;
mod update;

use std::collections::HashSet;

use anyhow::{Result, bail};
use qyard_frontend::Session;
use qyard_model::api::{Action, RecordQuery, Retry, Selection};
use qyard_model::{Bytes, State, Target};

use super::standing::{Job, PENDING};
use super::{COMMON, values};
use crate::options::{Syntax, Table, Unsupported, acts, refused};
use crate::records::{self, EVER, RecordExt};
use crate::values::split_list;
use crate::{ExitStatus, Failure, print, warn};

const OPTIONS: Table = Table(
    Syntax::Mixed,
    &[
        &[
            acts("-o --oneliner", "a line for each record"),
            acts("-Q --quiet", "say only what is wrong"),
            acts("-d --details -a --all --local", "all that there is, is shown anyway"),
            acts("-h --help", "show this"),
            refused("--json --yaml", "`qyard show ID --json` prints JSON"),
        ],
        COMMON,
    ],
);

const USAGE: &str = "scontrol [OPTION...] COMMAND

  show job|node|partition [NAME]     show config|hostnames|hostlist [LIST]
  hold|release|requeue|requeuehold|suspend|resume IDS
  update JobId=ID|NodeName=HOSTS|PartitionName=NAME KEY=VALUE...
  write batch_script ID [FILE]       ping";

/// Words may be cut short, and be in any case.
fn keyword(typed: &str, known: &'static str) -> Option<&'static str> {
    let (typed, known) = (typed.to_ascii_lowercase(), || known.split(' '));
    known().find(|word| *word == typed).or(known().find(|word| !typed.is_empty() && word.starts_with(&typed)))
}

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let given = super::parse(OPTIONS, USAGE, &words)?;
    let Some((command, rest)) = given.operands.split_first() else {
        bail!(Unsupported("the interactive mode".into(), "give a command"))
    };
    let (command, mut session) = (command.to_string(), Session::brief()?);
    let known = "show update hold holdu uhold release requeue requeuehold suspend resume write ping version";
    given.refuse_empty(&[])?;
    anyhow::ensure!(!["r", "re", "s"].contains(&command.as_str()), Failure(1, format!("invalid keyword: {command}")));
    match keyword(&command, known) {
        Some("show") => show::main(&mut session, rest, given.has("oneliner")),
        Some("update") => update::main(&mut session, rest),
        Some("write") => write_script(&mut session, rest),
        Some("ping") => print(show::ping(&mut session)?),
        Some("version") => print(format!("slurm {}\n", super::VERSION)),
        Some(deed) => steer(&mut session, deed, rest),
        None if keyword(
            &command,
            "create delete reconfigure shutdown top notify setdebug listpids reboot takeover",
        )
        .is_some() =>
        {
            bail!(Unsupported(command, "`qyard --help` lists what there is instead"))
        }
        None => bail!(Failure(1, format!("invalid keyword: {command}"))),
    }
}

/// By id, or the caller's by `name=`. What names nothing is told of, and makes the status 1.
/// Finished tasks are left out, unless `has_finished` or the job has no others.
fn find(session: &mut Session, words: &[String], has_finished: bool) -> Result<(Vec<Job>, ExitStatus)> {
    let query = |jobs, ended_since| RecordQuery { jobs, ended_since, details: true, steps: false };
    let (mut ids, mut found) = (Vec::new(), Vec::new());
    for word in words.iter().flat_map(|list| split_list(list)) {
        let (key, value) = word.split_once('=').unwrap_or(("jobid", word));
        match (keyword(key, "jobid jobname name"), values::ids(value)) {
            (Some("jobid"), Some((named, None))) => ids.extend(named),
            (Some("jobname" | "name"), _) => {
                let jobs =
                    Selection { all: true, name: Some(super::job::only_name(&value.into())), ..Selection::default() };
                let named = records::fetch(session, query(jobs, None))?;
                anyhow::ensure!(!named.is_empty(), Failure(1, format!("Invalid job id specified for job {value}")));
                found.extend(named);
            }
            _ => bail!(Failure(1, format!("Invalid job id specified for job {word}"))),
        }
    }
    anyhow::ensure!(!ids.is_empty() || !found.is_empty(), "No job identification provided");
    let mut fetch = |ids: Vec<Target>, ended_since| {
        if ids.is_empty() { Ok(Vec::new()) } else { records::fetch(session, query(records::of_ids(ids), ended_since)) }
    };
    found.extend(fetch(ids.clone(), EVER.filter(|_| has_finished))?);
    // Those that have not come up under their own id may have ended, or be the numbers of tasks.
    let seen: HashSet<_> = found.iter().map(|record| record.id.to_string()).collect();
    let mut status = 0;
    for id in ids.into_iter().filter(|id| !seen.contains(&Target { indices: None, ..*id }.to_string())) {
        let rest = fetch(vec![id], EVER)?;
        if rest.is_empty() {
            warn(format_args!("Invalid job id specified for job {id}"));
            status = 1;
        }
        found.extend(rest.into_iter().filter(|record| !seen.contains(&record.id.to_string())));
    }
    Ok((found.into_iter().map(Job::from).collect(), status))
}

fn carry_out(session: &mut Session, ids: Vec<Target>, action: Action) -> Result<ExitStatus> {
    let refused = records::control(session, ids, action)?.refused;
    for refusal in &refused {
        let is_denied = refusal.kind == qyard_model::RefusalKind::Forbidden;
        warn(format_args!("{}: {refusal}", if is_denied { "Access/permission denied" } else { "scontrol: error" }));
    }
    Ok(u8::from(!refused.is_empty()))
}

fn steer(session: &mut Session, deed: &str, words: &[Bytes]) -> Result<ExitStatus> {
    anyhow::ensure!(!words.is_empty(), Failure(1, format!("too few arguments for keyword:{deed}")));
    let (is_requeue, hold) = (deed.starts_with("requeue"), deed.contains("hold"));
    let (jobs, mut status) = find(session, &words.iter().map(Bytes::to_string).collect::<Vec<_>>(), is_requeue)?;
    let mut complain = |what: &str, job: &Job| {
        warn(format_args!("{what} for job {}", job.id));
        status = 1;
    };
    let has_ended = |job: &Job| job.record.state.is_final();
    let ids = |pick: &dyn Fn(&Job) -> bool| {
        jobs.iter().filter(|job| pick(job)).flat_map(|job| job.targets()).collect::<Vec<_>>()
    };
    for tasks in jobs.chunk_by(|a, b| a.id == b.id) {
        match () {
            () if is_requeue && !tasks[0].may_requeue() => {
                complain("Requested operation is presently disabled", &tasks[0])
            }
            () if is_requeue && tasks.iter().all(|job| job.state == PENDING) => {
                // A job is listed as pending for its first milliseconds, in which it may well requeue itself.
                let ids = tasks.iter().flat_map(|job| job.targets()).collect();
                if records::control(session, ids, Action::Requeue { hold })?.changed.is_empty() {
                    complain("Job is pending execution", &tasks[0])
                }
            }
            () if !is_requeue && tasks.iter().all(has_ended) => complain("Job has already finished", &tasks[0]),
            () if hold && !is_requeue && tasks.iter().all(|job| job.state != PENDING) => {
                qyard_frontend::say(format_args!("job {} has started, so there is nothing to hold", tasks[0].id))
            }
            () => {}
        }
    }

    let done = match deed {
        "requeue" | "requeuehold" => {
            let retry = Retry { states: State::FINAL.into(), hold, ..Retry::default() };
            carry_out(session, ids(&|job| job.may_requeue() && has_ended(job)), Action::Retry(retry))?.max(carry_out(
                session,
                ids(&|job| job.may_requeue() && !has_ended(job) && job.state != PENDING),
                Action::Requeue { hold },
            )?)
        }
        "release" => carry_out(session, ids(&|job| job.record.state == State::Held), Action::Release)?,
        "suspend" => carry_out(session, ids(&|job| !has_ended(job)), Action::Suspend)?,
        "resume" => carry_out(session, ids(&|job| !has_ended(job)), Action::Resume)?,
        _ => carry_out(session, ids(&|job| job.state == PENDING), Action::Hold)?,
    };
    Ok(status.max(done))
}

fn write_script(session: &mut Session, words: &[Bytes]) -> Result<ExitStatus> {
    let id = words
        .get(1)
        .filter(|_| keyword(&words[0].to_string(), "batch_script").is_some())
        .and_then(|id| values::ids(&id.to_string()));
    let Some(&id) = id.as_ref().and_then(|(ids, _)| ids.first()) else {
        bail!("write takes batch_script and a job's id")
    };
    let script = session.ask(|client| client.script(id))?;
    match words.get(2).cloned().unwrap_or(format!("slurm-{id}.sh").as_str().into()) {
        path if *path == *b"-" => print(&*script),
        path => {
            std::fs::write(path.as_path(), &*script)?;
            print(format!("batch script for job {id} written to {path}\n"))
        }
    }
}
