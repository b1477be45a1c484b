//! The parts of a job that most jobs do without.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::spec::check_word;
use crate::{Bytes, OutputPattern, Refusal, check_label, limits};

/// An environment entry `QYARD_FILL_NAME=TEMPLATE` gives each task `NAME`, with the template filled in.
pub const FILL_PREFIX: &str = "QYARD_FILL_";
/// What such a template may have, beside the placeholders of a path.
pub const FILL_PLACEHOLDERS: [&str; 11] =
    ["queue", "cpus", "gpus", "memory", "attempt", "restarts", "script", "scratch", "stdout", "stderr", "hostfile"];

pub type Tags = BTreeMap<String, Bytes>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Particulars {
    /// Recorded and shown, and nothing more.
    pub tags: Tags,
    pub input_file: Option<OutputPattern>,
    /// Its output files are never emptied.
    pub appends: bool,
    /// Standard error goes wherever standard output does.
    pub merges: bool,
    /// In place of the memory that it books. 0 for none.
    pub memory_limit: Option<u64>,
    /// Who gets its warning, if not the program alone.
    pub warned: Option<Reach>,
    pub warns_of_time_only: bool,
    /// In place of TERM.
    pub end_signal: Option<u8>,
    /// Sent a little before it is suspended.
    pub stop_signal: Option<u8>,
    /// Its environment has entries with `FILL_PREFIX`.
    pub fills_variables: bool,
    pub host_file: Option<HostFile>,
    /// Each task of its array takes a job number of its own.
    pub numbers_tasks: bool,
    /// Its program is qyard, wherever the host that runs it has that.
    pub runs_qyard: bool,
}

/// What the file at `{hostfile}` holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostFile {
    /// With placeholders.
    pub line: Bytes,
    /// 0 for once for each CPU.
    pub times: u16,
}

/// Which of a job's processes a signal is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Reach {
    #[default]
    Program,
    /// The tasks of its steps, and all below them.
    Steps,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signalling {
    pub signal: u8,
    pub reach: Reach,
}

/// The ends after which a task is queued again without spending a retry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RequeueOn {
    /// Its host or its shepherd was lost.
    pub loss: bool,
    pub exit_code: Option<std::num::NonZeroU8>,
}

impl RequeueOn {
    pub fn covers(self, outcome: crate::Outcome) -> bool {
        match outcome.reason {
            Some(crate::Reason::HostLost | crate::Reason::ShepherdLost) => self.loss,
            None => self.exit_code.is_some_and(|code| outcome.exit_code() == Some(code.get())),
            Some(_) => false,
        }
    }
}

pub fn check_signal(number: u8) -> Result<(), Refusal> {
    (1..=31).contains(&number).then_some(()).ok_or_else(|| Refusal::invalid("a signal is a number from 1 to 31"))
}

impl Particulars {
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        limits::check_count("the tags", self.tags.len(), limits::LABELS)?;
        for (name, value) in &self.tags {
            check_label(name).and_then(|_| check_word("a tag", value, limits::PATH_BYTES))?;
        }
        if self.memory_limit.is_some_and(|bytes| (1..1 << 20).contains(&bytes) || bytes > 1 << 60) {
            return Err(Refusal::invalid("a limit on memory lies between 1 MiB and 1 EiB"));
        }
        self.end_signal.into_iter().chain(self.stop_signal).try_for_each(check_signal)?;
        if let Some(HostFile { line, times }) = &self.host_file {
            check_word("a line of the host file", line, limits::LABEL_BYTES)?;
            limits::check_count("the lines of the host file", (*times).into(), limits::STEP_TASKS)?;
            if crate::template::has_unknown(line, &["host", "cpus", "queue"]) {
                return Err(Refusal::invalid("the placeholders of a host file are {host}, {cpus} and {queue}"));
            }
        }
        self.input_file.iter().try_for_each(OutputPattern::check)
    }
}
