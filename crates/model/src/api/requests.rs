use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use crate::ledger::Payload;
use crate::measure::gpu_thousandths;
use crate::spec::check_word;
use crate::{
    Bytes, Condition, Demand, Environment, Indices, Input, Landmark, Limits, MailEvent, Measure, Notify, OutputPattern,
    Refusal, Settings, Spec, State, Stream, Target, Time, Travel, Warning, check_label, limits, printable,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Submission {
    /// Made up by the client. A repeat with the same key gets the same job.
    pub key: Option<String>,
    pub command: Vec<Bytes>,
    /// Copied to a file, whose path is in `QYARD_SCRIPT` and at `script_at` in the command.
    pub script: Option<Bytes>,
    pub script_at: Option<usize>,
    /// The program is a shell that nobody named, so the queue's own takes its place.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_default_shell: bool,
    /// What lists show as the command, where that says more than `command`.
    pub summary: Option<Bytes>,
    /// The file that it runs in place. A host that lacks it is passed over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<Bytes>,
    pub umask: Option<u32>,
    pub input: Option<Input>,
    pub queue: Option<String>,
    pub array: Option<Indices>,
    /// One task for each line. Every line ends with a newline.
    pub lines: Option<Bytes>,
    pub hold: bool,
    pub options: JobOptions,
}

/// What `submit` sets and `modify` changes. What is absent has its default, or stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobOptions {
    pub name: Option<Bytes>,
    pub priority: Option<i32>,
    pub cpus: Option<u32>,
    /// 0 for none.
    pub memory_bytes: Option<u64>,
    pub gpus: Option<f64>,
    pub gpu_model: Option<String>,
    /// These and the limits are added to the job's. A count of 0 removes a resource.
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
    pub limits: Limits,
    pub pin: bool,
    pub scratch: bool,
    pub warning: Option<Warning>,
    /// 0 for no limit.
    pub time_limit_seconds: Option<f64>,
    pub start_at: Option<Time>,
    pub retries: Option<u32>,
    /// 0 for no limit.
    pub at_once: Option<u32>,
    pub after: Option<Vec<After>>,
    pub folder: Option<Bytes>,
    pub output: Option<OutputPattern>,
    pub error: Option<OutputPattern>,
    /// `NAME=VALUE` entries. `modify` adds them to the job's.
    pub environment: Vec<Bytes>,
    /// When the owner is mailed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail: Option<Vec<MailEvent>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail_to: Option<String>,
    /// A shell line to run when the job has ended. Empty for none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_end: Option<Bytes>,
    /// These are added to the job's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stage_in: Vec<OutputPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stage_out: Vec<OutputPattern>,
    /// Without them, no other host is taken to share the job's files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub landmarks: Vec<Landmark>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct After {
    pub id: Target,
    pub condition: Condition,
}

impl JobOptions {
    pub fn settings(&self, base: &Settings) -> Result<Settings, Refusal> {
        let time_limit = match self.time_limit_seconds.map(Duration::try_from_secs_f64) {
            None => base.time_limit,
            Some(Ok(Duration::ZERO)) => None,
            Some(Ok(limit)) if limit <= limits::DURATION => Some(limit),
            Some(_) => return Err(Refusal::invalid("a time limit lies between 0 and 100 years")),
        };

        limits::check_count("retries", self.retries.unwrap_or(0) as usize, limits::RETRIES as usize)?;
        Ok(Settings {
            priority: self.priority.unwrap_or(base.priority),
            demand: self.demand(&base.demand)?,
            time_limit,
            start_at: self.start_at.or(base.start_at),
            retries: self.retries.unwrap_or(base.retries),
            at_once: self.at_once.or(base.at_once).filter(|at_once| *at_once > 0),
            notify: self.notify(base.notify),
        })
    }

    fn notify(&self, base: Notify) -> Notify {
        let is_implied = self.mail_to.is_some() && base.mail_events().is_empty();
        let events = self.mail.as_deref().or(is_implied.then_some(&[MailEvent::End]));
        let notify = events.map_or(base, |events| base.with_mail(events));
        self.on_end.as_ref().map_or(notify, |line| notify.with_command(!line.is_empty()))
    }

    pub fn asks_for_mail(&self) -> bool {
        !self.notify(Notify::default()).mail_events().is_empty()
    }

    /// Puts these options into the stored part of a job, whose settings are `base` so far.
    pub fn amend(&self, spec: &mut Spec, base: &Settings) -> Result<(), Refusal> {
        let mut asked = spec.asked(base);
        let counts = [
            (Measure::Cpus, self.cpus.map(u64::from)),
            (Measure::Memory, self.memory_bytes),
            (Measure::Gpus, self.gpus.map(|gpus| gpu_thousandths(gpus).into())),
            (
                Measure::Time,
                self.time_limit_seconds.map(|seconds| (seconds * 1e3).round().max(seconds.ceil().min(1.0)) as u64),
            ),
        ];
        asked.extend(counts.into_iter().filter_map(|(measure, amount)| Some((measure, amount?))));
        asked.extend(self.resources.iter().map(|(name, count)| (Measure::Resource(name.clone()), (*count).into())));
        // Asking for no memory is no way round a queue's default.
        asked.retain(|measure, amount| *measure != Measure::Memory || *amount > 0);
        spec.asked = Some(asked);
        self.name.iter().for_each(|name| spec.name = name.clone());
        self.folder.iter().for_each(|folder| spec.folder = folder.clone());
        spec.output = self.output.clone().or(spec.output.take());
        spec.error = self.error.clone().or(spec.error.take());
        spec.limits.extend(&self.limits);
        spec.warning = self.warning.or(spec.warning);
        spec.scratch |= self.scratch;
        spec.mail_to = self.mail_to.clone().or(spec.mail_to.take());
        spec.on_end = self.on_end.clone().or(spec.on_end.take()).filter(|line| !line.is_empty());
        if self.stages() || !self.landmarks.is_empty() {
            let travel = spec.travel.get_or_insert_default();
            travel.stage_in.extend(self.stage_in.iter().cloned());
            travel.stage_out.extend(self.stage_out.iter().cloned());
            travel.landmarks.retain(|old| self.landmarks.iter().all(|new| new.path != old.path));
            travel.landmarks.extend(self.landmarks.iter().cloned());
        }
        spec.check()
    }

    fn demand(&self, base: &Demand) -> Result<Demand, Refusal> {
        let mut extras = base.extras().clone();
        extras.memory_bytes = self.memory_bytes.unwrap_or(extras.memory_bytes);
        extras.pin |= self.pin;
        extras.classes.extend(self.classes.iter().cloned());
        extras.resources.extend(self.resources.clone());
        extras.resources.retain(|_, count| *count > 0);
        if let Some(gpus) = self.gpus {
            let is_sound =
                (0.001..1.0).contains(&gpus) || ((0.0..1e6).contains(&gpus) && gpus == f64::from(gpus as u32));
            is_sound
                .then_some(())
                .ok_or_else(|| Refusal::invalid("GPUs are a whole number, or a share of one from 0.001 to 0.999"))?;
            extras.gpu_thousandths = gpu_thousandths(gpus);
            extras.gpu_model = self.gpu_model.clone().filter(|_| gpus > 0.0);
        } else if self.gpu_model.is_some() {
            return Err(Refusal::invalid("a GPU model needs a number of GPUs"));
        }
        limits::check_count("resources and classes", extras.resources.len() + extras.classes.len(), limits::LABELS)?;
        extras
            .resources
            .keys()
            .chain(&extras.classes)
            .chain(&extras.gpu_model)
            .try_for_each(|name| check_label(name).map(drop))?;
        if (1..1 << 20).contains(&extras.memory_bytes) {
            return Err(Refusal::invalid("a limit on memory is at least 1 MiB"));
        }
        if self.cpus == Some(0) {
            return Err(Refusal::invalid("a job needs at least 1 CPU"));
        }
        Ok(Demand::new(self.cpus.unwrap_or(base.cpus), extras))
    }

    pub fn changes_demand(&self) -> bool {
        let counts = self.cpus.is_some() || self.memory_bytes.is_some() || self.gpus.is_some();
        counts || self.pin || !self.resources.is_empty() || !self.classes.is_empty()
    }

    /// Whether these options change where output is looked for.
    pub fn moves_files(&self) -> bool {
        self.folder.is_some()
            || self.output.is_some()
            || self.error.is_some()
            || self.stages()
            || !self.landmarks.is_empty()
    }

    pub fn stages(&self) -> bool {
        !(self.stage_in.is_empty() && self.stage_out.is_empty())
    }

    /// Whether these options could make the job, with its owner's rights, do something else.
    pub fn changes_conduct(&self) -> bool {
        let tells = self.mail.is_some() || self.mail_to.is_some() || self.on_end.is_some();
        self.moves_files() || self.name.is_some() || !self.environment.is_empty() || tells
    }

    /// Whether these options touch what only a task that has yet to start can take up.
    pub fn affects_launch(&self) -> bool {
        let confines = !self.limits.is_empty() || self.scratch || self.warning.is_some();
        let terms = self.changes_demand() || confines || self.start_at.is_some() || self.after.is_some();
        self.moves_files() || terms || !self.environment.is_empty()
    }
}

/// The new stored parts of a modified job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Amendment {
    pub name: Bytes,
    pub spec: Spec,
    /// Shared, as a command may modify many jobs that have the same one.
    pub environment: Option<Arc<Environment>>,
}

const SUMMARY_CHARS: usize = 80;

impl Submission {
    /// Checks all that can be checked without the daemon's state.
    pub fn into_payload(self) -> Result<(Payload, Settings), Refusal> {
        let settings = self.options.settings(&Settings::default())?;
        let environment = Environment::new(&self.options.environment)?;
        limits::check_size("the key", self.key.as_ref().map_or(0, String::len), limits::KEY_BYTES)?;
        limits::check_size("the script", self.script.as_ref().map_or(0, |s| s.len()), limits::SCRIPT_BYTES)?;
        let array = match (&self.lines, self.array) {
            (Some(_), Some(_)) => {
                return Err(Refusal::invalid("a job cannot have both an array and lines"));
            }
            (Some(lines), None) => Some(format!("1-{}", count_lines(lines)?).parse()?),
            (None, array) => array,
        };
        if array.is_none() && settings.at_once.is_some() {
            return Err(Refusal::invalid("only an array can limit how many tasks run at once"));
        }
        if self.script.is_none() && self.script_at.is_some() {
            return Err(Refusal::invalid("script_at needs a script"));
        }
        let program = self.command.first().and_then(|program| program.rsplit_str("/").next());
        let mut spec = Spec {
            name: program.unwrap_or_default().into(),
            command: self.command,
            script_at: self.script_at,
            has_default_shell: self.has_default_shell,
            umask: self.umask.unwrap_or(0o077),
            input: self.input,
            array,
            has_lines: self.lines.is_some(),
            asked: Some(Default::default()),
            travel: self.program.map(|program| Box::new(Travel { program: Some(program), ..Travel::default() })),
            ..Spec::default()
        };
        self.options.folder.as_ref().ok_or_else(|| Refusal::invalid("the job has no folder to run in"))?;
        self.options.amend(&mut spec, &settings)?;
        let mut summary = self.summary.map_or_else(|| spec.command_line(), |text| printable(&text).into_owned());
        if let Some((cut, _)) = summary.char_indices().nth(SUMMARY_CHARS) {
            summary.replace_range(cut.., "...");
        }
        Ok((Payload { key: self.key, spec, summary, environment, script: self.script, lines: self.lines }, settings))
    }
}

fn count_lines(lines: &[u8]) -> Result<usize, Refusal> {
    limits::check_size("the list of lines", lines.len(), limits::LINES_BYTES)?;
    let lines = lines.strip_suffix(b"\n").ok_or_else(|| Refusal::invalid("lines must end with a newline"))?;
    lines.split_str("\n").try_fold(0, |count, line| check_word("a line", line, limits::LINE_BYTES).map(|()| count + 1))
}

/// Jobs named by id, or else all of the caller's, narrowed by the filters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    pub ids: Vec<Target>,
    /// Needed where there are no ids and no filters, so that an empty list never means everything.
    pub all: bool,
    /// May have `*`, `?` and `[...]`.
    pub name: Option<Bytes>,
    pub queue: Option<String>,
    /// `*` for all users.
    pub user: Option<String>,
    pub states: Vec<State>,
}

impl Selection {
    pub const ALL_USERS: &str = "*";

    pub fn of(target: impl Into<Target>) -> Self {
        Self { ids: vec![target.into()], ..Self::default() }
    }

    pub fn has_filters(&self) -> bool {
        self.name.is_some() || self.queue.is_some() || self.user.is_some() || !self.states.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty() && !self.all && !self.has_filters()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Control {
    pub jobs: Selection,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    Cancel,
    Hold,
    Release,
    Suspend,
    Resume,
    Retry(Retry),
    Modify(Box<JobOptions>),
    /// To the queue with this name.
    Move(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    /// Which finished tasks run again.
    pub states: Vec<State>,
    pub ignore_dependencies: bool,
    pub hold: bool,
}

impl Default for Retry {
    fn default() -> Self {
        Self { states: vec![State::Failed, State::Cancelled], ignore_dependencies: false, hold: false }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listing {
    pub jobs: Selection,
    /// Of the finished jobs, only this many of one user's, the latest to end.
    pub latest_finished: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prune {
    pub jobs: Selection,
    #[serde(default)]
    pub ended_before: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskQuery {
    /// The lowest index wanted.
    pub from: Option<u32>,
    pub state: Option<State>,
    /// At most `TaskQuery::PAGE`, which is the default.
    pub limit: Option<u32>,
}

impl TaskQuery {
    pub const PAGE: u32 = 1000;
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OutputQuery {
    pub stream: Stream,
    /// The latest by default.
    pub attempt: Option<u32>,
    pub offset: u64,
    /// Keep sending until the attempt has ended.
    pub follow: bool,
}
