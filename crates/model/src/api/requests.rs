use std::sync::Arc;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::JobOptions;
use crate::ledger::Payload;
use crate::spec::check_word;
use crate::{
    Bytes, Environment, Indices, Input, Particulars, Refusal, Settings, Signalling, Spec, State, Stream, Target, Time,
    Travel, limits, printable,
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
    /// Each task of the array takes a job number of its own, as `{number}`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub numbers_tasks: bool,
    /// The program is qyard itself, on whichever host.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub runs_qyard: bool,
    /// Only say whether it would be taken, and with which id.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
    pub options: JobOptions,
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
        let numbered = array.as_ref().filter(|_| self.numbers_tasks).map(Indices::count);
        limits::check_count("the numbered tasks", numbered.unwrap_or(0) as usize, limits::NUMBERED_TASKS as usize)?;
        let particulars =
            Particulars { numbers_tasks: numbered.is_some(), runs_qyard: self.runs_qyard, ..Particulars::default() };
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
            particulars: Some(Box::new(particulars)),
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
    /// Ends running tasks, and queues them again.
    Requeue {
        hold: bool,
    },
    Signal(Signalling),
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
