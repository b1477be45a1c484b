//! The one table of job options, for the command line and for `#QYARD` directives.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::{PathBufValueParser, TypedValueParser};
use qyard_frontend::surroundings;
use qyard_model::api::{After, JobOptions, Submission};
use qyard_model::units::parse_duration;
use qyard_model::{
    ArraySpec, Bytes, Condition, FILL_PREFIX, MailEvent, OutputPattern, Refusal, RequeueOn, Target, Time,
    check_address, check_label,
};

use super::resources::Resources;
use crate::{Usage, terminal, when};

#[derive(clap::Args, Default)]
pub(crate) struct Options {
    #[command(flatten)]
    pub(super) changeable: Changeable,
    /// The queue to wait in, or QUEUE@HOST; `qyard queue list` shows them
    #[arg(short, long)]
    pub(super) queue: Option<String>,
    /// One task for each index, in $QYARD_TASK_ID: 1-100, 0-90:10, 1,5,7-9; %4 runs four at once
    #[arg(long, value_name = "FIRST-LAST[:STEP][%AT_ONCE]")]
    pub(super) array: Option<ArraySpec>,
    /// One task for each line of the file (- for standard input), in $QYARD_LINE
    #[arg(long, value_name = "FILE", value_parser = path(), conflicts_with = "array")]
    pub(super) each_line: Option<PathBuf>,
    /// Do not start until released
    #[arg(long)]
    pub(super) hold: bool,
    /// Whose directives to read in a script beside #QYARD; by default those that come first
    #[arg(long, value_name = "SYSTEM", value_parser = ["slurm", "grid-engine", "pbs", "none"])]
    pub(super) directives: Option<String>,
}

// The options that `modify` takes too. Not a doc comment, which would replace its help.
#[derive(clap::Args, Default)]
pub(crate) struct Changeable {
    /// A name to show and select by; the program's by default
    #[arg(short, long)]
    name: Option<OsString>,
    /// Higher starts first; 0 by default, and may be negative
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    #[command(flatten)]
    resources: Resources,
    /// End it after this long: 90s, 10m, 1h30m, 2d, 1:30:00, or none
    #[arg(short, long, value_name = "DURATION", value_parser = time_limit)]
    time: Option<Duration>,
    /// Start no sooner than: 18:00, "tomorrow 3am", "2030-01-31 08:00", +2h
    #[arg(long, value_name = "TIME", value_parser = when::parse)]
    at: Option<Time>,
    /// Run again up to N times after a failure
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Queue it again, using no retry, after this exit code, or if its host is lost: 99, loss, 99,loss or none
    #[arg(long, value_name = "CODE,loss", value_parser = requeue_on)]
    requeue_on: Option<RequeueOn>,
    /// Run at most N of an array's tasks at a time; 0 for no limit
    #[arg(long, value_name = "N")]
    at_once: Option<u32>,
    /// Start after this job has succeeded; may be repeated
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<Target>,
    /// Start after this job has ended in any way
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after_any: Vec<Target>,
    /// Start after this job has failed or been cancelled
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after_fail: Vec<Target>,
    /// Start after this job has started
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after_start: Vec<Target>,
    /// Start after your unfinished jobs of this name have ended; * and ? are wildcards
    #[arg(long, value_name = "NAME")]
    after_name: Vec<OsString>,
    /// Read standard input from this file
    #[arg(long, value_name = "FILE", value_parser = path())]
    input: Option<PathBuf>,
    /// Write standard output to this file; {id}, {task}, {name} and {host} are filled in
    #[arg(short, long, value_name = "FILE", value_parser = output_path())]
    output: Option<PathBuf>,
    /// Write standard error to this file, which may be the same
    #[arg(short, long, value_name = "FILE", value_parser = output_path())]
    error: Option<PathBuf>,
    /// Send standard error wherever standard output goes
    #[arg(long, conflicts_with = "error")]
    merge: bool,
    /// Add to those files, and never empty them
    #[arg(long)]
    append: bool,
    /// Run in this folder, not the current one
    #[arg(long, value_name = "FOLDER", value_parser = path())]
    pub(super) chdir: Option<PathBuf>,
    /// Copy this file or folder to the host that runs the job, unless it sees the job's folder; may be repeated
    #[arg(long, value_name = "PATH", value_parser = path())]
    stage_in: Vec<PathBuf>,
    /// Copy this file or folder back afterwards; {id}, {task} and {name} are filled in
    #[arg(long, value_name = "PATH", value_parser = path())]
    stage_out: Vec<PathBuf>,
    /// Set a variable for the job; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    pub(super) env: Vec<OsString>,
    /// The same, with placeholders such as {id}, {task}, {host} and {cpus} filled in for each task
    #[arg(long, value_name = "NAME=TEXT")]
    fill: Vec<OsString>,
    /// Record something with the job, for `show`; may be repeated
    #[arg(long, value_name = "NAME=TEXT", value_parser = tag)]
    tag: Vec<(String, Bytes)>,
    /// Mail you when it ends; an array sends one summary
    #[arg(long)]
    mail: bool,
    /// Mail you at these instead: start, end, fail, or none
    #[arg(long, value_name = "EVENTS", value_parser = mail_events)]
    mail_on: Option<MailEvents>,
    /// Mail this address, and not your account's
    #[arg(long, value_name = "ADDRESS", value_parser = check_address)]
    mail_to: Option<String>,
    /// Run this shell line when the job has ended, however it did; it sees $QYARD_STATE
    #[arg(long, value_name = "LINE")]
    on_end: Option<OsString>,
}

#[derive(Clone)]
struct MailEvents(Vec<MailEvent>);

fn mail_events(text: &str) -> Result<MailEvents> {
    let words = text.split(',').map(str::trim).filter(|_| !text.eq_ignore_ascii_case("none"));
    words.map(str::parse).collect::<Result<_, _>>().map(MailEvents).context("write any of start,end,fail, or none")
}

fn tag(text: &str) -> Result<(String, Bytes)> {
    let (name, value) = text.split_once('=').context("write NAME=TEXT")?;
    Ok((check_label(name)?, value.into()))
}

fn requeue_on(text: &str) -> Result<RequeueOn> {
    let mut ends = RequeueOn::default();
    for word in text.split(',').filter(|_| !text.eq_ignore_ascii_case("none")) {
        match word.parse() {
            Ok(code) if ends.exit_code.is_none() => ends.exit_code = Some(code),
            _ if word.eq_ignore_ascii_case("loss") => ends.loss = true,
            _ => bail!("write one exit code from 1 to 255, loss, both, or none"),
        }
    }
    Ok(ends)
}

/// No shell has seen a directive, nor the `~` in `--output=~/x`.
fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

fn output_path() -> impl TypedValueParser<Value = PathBuf> {
    path().try_map(|path| {
        if path.as_os_str() == "-" { Err("leave the option out to have qyard keep the output") } else { Ok(path) }
    })
}

/// Zero stands for no limit, which has to be asked for in words.
fn time_limit(text: &str) -> Result<Duration, Refusal> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Duration::ZERO);
    }
    let limit = Some(parse_duration(text)?).filter(|limit| limit.as_millis() > 0);
    limit.ok_or_else(|| Refusal::invalid("that leaves no time to run; `none` means no limit"))
}

impl Options {
    /// `--mail` gives way to a `--mail-on`, wherever that stands.
    pub(super) fn settle_mail(all: &mut [Self]) {
        let has_events = all.iter().any(|options| options.changeable.mail_on.is_some());
        all.iter_mut().for_each(|options| options.changeable.mail &= !has_events);
    }

    /// With the file for `--each-line`.
    pub(super) fn into_api(self) -> Result<(Submission, Option<PathBuf>)> {
        let (array, at_once) = self.array.map(|array| (array.indices, array.at_once)).unzip();
        let mut options = self.changeable.into_api()?;
        options.at_once = options.at_once.or(at_once.flatten());
        Ok((Submission { queue: self.queue, array, hold: self.hold, options, ..Submission::default() }, self.each_line))
    }
}

/// Refuses what is missing now, unless an earlier job may yet make it.
fn lacks(has_dependencies: bool, complaint: String) -> Result<()> {
    if !has_dependencies {
        bail!(complaint);
    }
    terminal::say(format_args!("{complaint} (queued anyway, in case a job that it waits for makes it)"));
    Ok(())
}

/// Once all of a job's options are together.
pub(crate) fn check_paths(job: &JobOptions) -> Result<()> {
    if let Some(folder) = job.folder.as_ref().filter(|folder| !folder.as_path().is_dir()) {
        lacks(job.waits(), format!("there is no folder {folder}"))?;
    }
    let staged = job.stage_in.iter().map(|path| (path, "stage in"));
    for (OutputPattern(path), purpose) in staged.chain(job.input_file.iter().map(|path| (path, "read"))) {
        if !path.contains(&b'{') && !job.folder.clone().unwrap_or_default().as_path().join(path.as_path()).exists() {
            lacks(job.waits(), format!("there is no {path} to {purpose}"))?;
        }
    }
    if let Some(at) = job.start_at.filter(|at| Time::now().since(*at) > Duration::from_secs(60)) {
        terminal::say(format_args!("{} has passed, so the job can start at once", terminal::local_time(at)));
    }
    Ok(())
}

impl Changeable {
    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.output
            .iter()
            .chain(&self.error)
            .chain(&self.input)
            .chain(&self.chdir)
            .chain(&self.stage_in)
            .chain(&self.stage_out)
    }

    fn waits_for_ids(&self) -> bool {
        [&self.after, &self.after_any, &self.after_fail, &self.after_start].iter().any(|ids| !ids.is_empty())
    }

    pub(super) fn lacks(&self, complaint: String) -> Result<()> {
        lacks(self.waits_for_ids() || !self.after_name.is_empty(), complaint)
    }

    pub(crate) fn into_api(self) -> Result<JobOptions> {
        let mut environment = Vec::new();
        let folder = self
            .chdir
            .as_deref()
            .map(std::path::absolute)
            .transpose()
            .context("cannot find the folder for --chdir")?
            .map(Bytes::from);
        environment.extend(folder.as_ref().map(|folder| surroundings::entry("PWD", &**folder)));
        let has_dependencies = self.waits_for_ids();
        let filled = self.fill.into_iter().map(|entry| ("--fill", FILL_PREFIX, entry));
        for (option, prefix, entry) in self.env.into_iter().map(|entry| ("--env", "", entry)).chain(filled) {
            let entry = Bytes::from(entry);
            let name = entry.split(|byte| *byte == b'=').next().unwrap_or_default();
            if name.is_empty() || name.len() == entry.len() {
                bail!(Usage(format!("{option} takes NAME=VALUE, not '{entry}'")));
            }
            if qyard_model::JOB_VARIABLES.iter().any(|own| own.as_bytes() == name) {
                bail!(Usage(format!("{option} cannot set {}: qyard sets it for each job", Bytes::from(name))));
            }
            environment.push(Bytes([prefix.as_bytes(), &entry].concat()));
        }
        let conditions = [
            (self.after, Condition::Succeeded),
            (self.after_any, Condition::Ended),
            (self.after_fail, Condition::Failed),
            (self.after_start, Condition::Started),
        ];
        let after =
            conditions.into_iter().flat_map(|(ids, condition)| ids.into_iter().map(move |id| After { id, condition }));
        Ok(JobOptions {
            name: self.name.map(Into::into),
            priority: self.priority,

            time_limit_seconds: self.time.map(|limit| limit.as_secs_f64()),
            start_at: self.at,
            retries: self.retries,
            at_once: self.at_once,
            after: has_dependencies.then(|| after.collect()),
            folder,
            output: self.output.map(|path| OutputPattern(path.into())),
            error: self.error.map(|path| OutputPattern(path.into())),
            environment,
            after_names: self.after_name.into_iter().map(Into::into).collect(),
            requeue_on: self.requeue_on,
            input_file: self.input.map(|path| OutputPattern(path.into())),
            appends: self.append.then_some(true),
            merges: self.merge.then_some(true),
            tags: self.tag.into_iter().collect(),
            mail: self.mail_on.map(|events| events.0).or(self.mail.then(|| vec![MailEvent::End])),
            mail_to: self.mail_to,
            on_end: self.on_end.map(Into::into),
            stage_in: self.stage_in.into_iter().map(|path| OutputPattern(path.into())).collect(),
            stage_out: self.stage_out.into_iter().map(|path| OutputPattern(path.into())).collect(),
            ..self.resources.into_api()
        })
    }
}
