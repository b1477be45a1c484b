//! `sbatch`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use qyard_frontend::{Session, surroundings};
use qyard_model::{Bytes, State, Time};

use super::{CLUSTER, job, job_options, variables};
use crate::options::Given;
use crate::records::{self, RecordExt};
use crate::script::{self, Directives};
use crate::{ExitStatus, pbs, print, submission, warn};

pub(super) const DIRECTIVES: Directives =
    Directives { prefix: b"#SBATCH", table: job_options::SBATCH, end_at_first_command: true };

/// The variables whose names are not those of their options.
const VARIABLES: [(&str, &str); 3] = [("TIMELIMIT", "time"), ("MEM_PER_NODE", "mem"), ("ARRAY_INX", "array")];

/// With its path, unless it comes from standard input or `--wrap`.
fn read_script(given: &Given) -> Result<(Bytes, Option<PathBuf>)> {
    if let Some(line) = given.get("wrap") {
        ensure!(given.operands.is_empty(), "Script arguments not permitted with --wrap option");
        return Ok((Bytes([b"#!/bin/sh\n", &**line, b"\n"].concat()), None));
    }
    let Some(name) = given.operands.first() else { return Ok((script::read(Path::new("-"))?, None)) };
    let folders = std::env::var_os("PATH").filter(|_| !name.contains(&b'/')).unwrap_or_default();
    let mut places =
        [PathBuf::new()].into_iter().chain(std::env::split_paths(&folders)).map(|folder| folder.join(name.as_path()));
    let Some(path) = places.find(|path| path.exists() && !path.is_dir()) else { bail!("Unable to open file {name}") };
    let path = std::path::absolute(path)?;
    Ok((script::read(&path)?, Some(path)))
}

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let typed = super::parse(job_options::SBATCH, "sbatch [OPTION...] [SCRIPT [ARG...]]", &words)?;
    let (text, path) = read_script(&typed)?;
    ensure!(!text.trim_ascii().is_empty(), "Batch script is empty!");
    let Some(interpreter) = script::interpreter(&text) else {
        bail!(
            "This does not look like a batch script.  The first\n\
             sbatch: error: line must start with #! followed by the path to an interpreter.\n\
             sbatch: error: For instance: #!/bin/sh"
        );
    };
    let mut given = Given::default();
    let unnamed = if typed.has("wrap") { "wrap" } else { "sbatch" };
    let name = typed.operands.first().map_or(unnamed.into(), |path| script::base_name(path));
    let directives = if typed.has("wrap") { Given::default() } else { DIRECTIVES.read(&text)? };
    ensure!(!directives.has("wrap"), "--wrap cannot be a directive");
    // As in Slurm, a script for PBS is read too. One with lines for both has what it needs in those for Slurm.
    let is_for_both = !directives.is_empty() && !typed.has("ignore-pbs") && !directives.has("ignore-pbs");
    if let Some(line) = pbs::SYSTEM.directives.first_line(&text).filter(|_| is_for_both) {
        qyard_frontend::say(format_args!("line {line}: beside #SBATCH lines, those for PBS are not read"));
    }
    let of_pbs = (!typed.has("ignore-pbs") && !directives.has("ignore-pbs") && directives.is_empty())
        .then(|| pbs::SYSTEM.directives.read(&text))
        .transpose()?
        .filter(|given| !given.is_empty());
    given.set("job-name", of_pbs.as_ref().and_then(|given| given.get("name")).cloned().unwrap_or(name));
    let given = given.then(directives).then(job_options::SBATCH.environment("SBATCH_", &VARIABLES)?).then(typed);

    let mut session = Session::new()?;
    let base = of_pbs
        .as_ref()
        .map(|of_pbs| (pbs::SYSTEM.wishes)(of_pbs, &mut session, given.has("array")))
        .transpose()?
        .unwrap_or_default();
    let mut job = job::wishes(&given, &mut session, base.array.is_some())?;
    (job.queue, job.array, job.hold) = (job.queue.or(base.queue), job.array.or(base.array), job.hold || base.hold);
    (job.options, job.umask) = (job.options.over(base.options), base.umask);
    let (options, is_array) = (&mut job.options, job.array.is_some());
    options.output.get_or_insert_with(|| {
        job::file_pattern(if is_array { b"slurm-%A_%a.out" } else { b"slurm-%j.out" }, is_array)
    });
    options.merges = options.merges.or(options.error.is_none().then_some(true));
    if let Some(path) = path.clone().map(Bytes::from) {
        let line = bstr::join(" ", [&path].into_iter().chain(&given.operands[1..]).map(|word| &**word));
        options.tags.insert("script".into(), line[..line.len().min(qyard_model::limits::PATH_BYTES)].into());
    }
    let shell =
        of_pbs.as_ref().and_then(|of_pbs| of_pbs.get("S")).map(|list| vec![submission::path_for_any_host(list)]);
    script::install(&mut job, text, shell.unwrap_or(interpreter), given.operands.get(1..).unwrap_or_default());
    job.summary = given
        .get("wrap")
        .cloned()
        .or(path.is_some().then(|| qyard_model::command_line(&given.operands).as_str().into()));
    surroundings::complete(session.home(), &mut job, path.as_deref())?;
    let mut environment = variables::of_batch_job(&given, surroundings::environment(session.home()), &job)?;
    if let Some(of_pbs) = &of_pbs {
        environment = (pbs::SYSTEM.environment)(of_pbs, environment, &job)?;
    }
    job.options.environment.splice(..0, environment);

    let id = submission::submit(&mut session, &mut job)
        .map_err(|error| super::not_taken("sbatch", job.queue.as_deref(), error))?;
    if job.dry_run {
        let (at, cpus) =
            (crate::values::iso_time(job.options.start_at.unwrap_or(Time::now())), job.options.cpus.unwrap_or(1));
        let site = crate::site::Site::read(&mut session)?;
        let queue = site.queue(job.queue.as_deref());
        let host = queue.and_then(|queue| site.hosts_of(queue).next()).map_or("", |host| &host.name);
        let queue = queue.map_or("", |queue| &queue.name);
        warn(format_args!(
            "sbatch: Job {id} to start at {at} using {cpus} processors on nodes {host} in partition {queue}"
        ));
        return Ok(0);
    }
    match (given.has("parsable"), given.has("clusters")) {
        _ if given.has("quiet") => 0,
        (true, false) => print(format!("{id}\n"))?,
        (true, true) => print(format!("{id};{CLUSTER}\n"))?,
        (false, false) => print(format!("Submitted batch job {id}\n"))?,
        (false, true) => print(format!("Submitted batch job {id} on cluster {CLUSTER}\n"))?,
    };
    if !given.has("wait") {
        return Ok(0);
    }
    let status = |task: &qyard_model::api::Record| {
        let code = task.course().outcome.and_then(|outcome| outcome.exit_code()).unwrap_or(0);
        code.max(u8::from(task.state != State::Succeeded))
    };
    Ok(records::await_end(id)?.iter().map(status).max().unwrap_or(1))
}
