//! The one table of job options, for the command line and for `#QYARD` directives.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::{PathBufValueParser, TypedValueParser};
use qyard_model::api::{After, JobOptions};
use qyard_model::units::parse_duration;
use qyard_model::{ArraySpec, Bytes, Condition, MailEvent, OutputPattern, Refusal, Target, Time, check_address};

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
    /// Write standard output to this file; {id}, {task} and {name} are filled in
    #[arg(short, long, value_name = "FILE", value_parser = output_path())]
    output: Option<PathBuf>,
    /// Write standard error to this file, which may be the same
    #[arg(short, long, value_name = "FILE", value_parser = output_path())]
    error: Option<PathBuf>,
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

pub(super) fn current_folder() -> Result<PathBuf> {
    std::env::current_dir().context("the current folder is gone; change to one that exists")
}

impl Options {
    /// These options, with `base` filling in what they leave open.
    pub(super) fn over(self, base: Self) -> Self {
        let has_own_tasks = self.array.is_some() || self.each_line.is_some();
        let mut changeable = self.changeable;
        changeable.at_once = changeable.at_once.or(self.array.as_ref().and_then(|array| array.at_once));
        let (array, each_line) =
            if has_own_tasks { (self.array, self.each_line) } else { (base.array, base.each_line) };
        Self {
            changeable: changeable.over(base.changeable),
            queue: self.queue.or(base.queue),
            array,
            each_line,
            hold: self.hold || base.hold,
        }
    }
}

impl Changeable {
    fn over(self, base: Self) -> Self {
        Self {
            name: self.name.or(base.name),
            priority: self.priority.or(base.priority),
            resources: self.resources.over(base.resources),
            time: self.time.or(base.time),
            at: self.at.or(base.at),
            retries: self.retries.or(base.retries),
            at_once: self.at_once.or(base.at_once),
            after: [base.after, self.after].concat(),
            after_any: [base.after_any, self.after_any].concat(),
            after_fail: [base.after_fail, self.after_fail].concat(),
            output: self.output.or(base.output),
            error: self.error.or(base.error),
            chdir: self.chdir.or(base.chdir),
            stage_in: [base.stage_in, self.stage_in].concat(),
            stage_out: [base.stage_out, self.stage_out].concat(),
            env: [base.env, self.env].concat(),
            mail: self.mail || base.mail,
            mail_on: self.mail_on.or(base.mail_on),
            mail_to: self.mail_to.or(base.mail_to),
            on_end: self.on_end.or(base.on_end),
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.output.iter().chain(&self.error).chain(&self.chdir).chain(&self.stage_in).chain(&self.stage_out)
    }

    fn has_dependencies(&self) -> bool {
        !(self.after.is_empty() && self.after_any.is_empty() && self.after_fail.is_empty())
    }

    /// Refuses what is missing now, unless an earlier job may yet make it.
    pub(super) fn lacks(&self, complaint: String) -> Result<()> {
        if !self.has_dependencies() {
            bail!(complaint);
        }
        terminal::say(format_args!("{complaint} (queued anyway, in case a job that it waits for makes it)"));
        Ok(())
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
        if let Some(folder) = &folder {
            if !folder.as_path().is_dir() {
                self.lacks(format!("there is no folder {folder}"))?;
            }
            environment.push(Bytes([b"PWD=", &**folder].concat()));
        }
        for path in self.stage_in.iter().filter(|path| !path.as_os_str().as_encoded_bytes().contains(&b'{')) {
            if !folder.as_ref().map_or(path.clone(), |folder| folder.as_path().join(path)).exists() {
                self.lacks(format!("there is no {} to stage in", Bytes::from(path.clone())))?;
            }
        }
        if let Some(at) = self.at.filter(|at| Time::now().since(*at) > Duration::from_secs(60)) {
            terminal::say(format_args!("{} has passed, so the job can start at once", terminal::local_time(at)));
        }
        let has_dependencies = self.has_dependencies();
        for entry in self.env.into_iter().map(Bytes::from) {
            let name = entry.split(|byte| *byte == b'=').next().unwrap_or_default();
            if name.is_empty() || name.len() == entry.len() {
                bail!(Usage(format!("--env takes NAME=VALUE, not '{entry}'")));
            }
            if qyard_model::JOB_VARIABLES.iter().any(|own| own.as_bytes() == name) {
                bail!(Usage(format!("--env cannot set {}: qyard sets it for each job", Bytes::from(name))));
            }
            environment.push(entry);
        }
        let conditions = [
            (self.after, Condition::Succeeded),
            (self.after_any, Condition::Ended),
            (self.after_fail, Condition::Failed),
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
            mail: self.mail_on.map(|events| events.0).or(self.mail.then(|| vec![MailEvent::End])),
            mail_to: self.mail_to,
            on_end: self.on_end.map(Into::into),
            stage_in: self.stage_in.into_iter().map(|path| OutputPattern(path.into())).collect(),
            stage_out: self.stage_out.into_iter().map(|path| OutputPattern(path.into())).collect(),
            ..self.resources.into_api()
        })
    }
}
