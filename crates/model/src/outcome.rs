//! How an attempt ended, and what it used.

use serde::{Deserialize, Serialize};
use strum::{EnumString, FromRepr, IntoStaticStr};

use crate::{Reason, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit: Option<Exit>,
    /// `None` if the program ended by itself.
    pub reason: Option<Reason>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

impl Outcome {
    pub fn without_exit(reason: Reason) -> Self {
        Self { exit: None, reason: Some(reason) }
    }

    pub fn state(self) -> State {
        match (self.reason, self.exit) {
            (Some(Reason::Cancelled | Reason::DependencyFailed | Reason::Requeued), _) => State::Cancelled,
            (None, Some(Exit::Code(0))) => State::Succeeded,
            _ => State::Failed,
        }
    }

    /// What an epilogue and a command for the job's end are told, as `NAME=VALUE`.
    pub fn variables(self) -> Vec<String> {
        let values = [
            ("STATE", Some(self.state().to_string())),
            ("REASON", self.reason.map(|reason| reason.to_string())),
            ("EXIT_CODE", self.exit_code().map(|code| code.to_string())),
            ("SIGNAL", self.signal().map(|signal| signal.to_string())),
        ];
        values.into_iter().map(|(name, value)| format!("QYARD_{name}={}", value.unwrap_or_default())).collect()
    }

    pub fn exit_code(self) -> Option<u8> {
        if let Some(Exit::Code(code)) = self.exit { Some(code) } else { None }
    }

    pub fn signal(self) -> Option<u8> {
        if let Some(Exit::Signal(signal)) = self.exit { Some(signal) } else { None }
    }
}

/// What the shepherd measured of one attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// By the monotonic clock, less the time spent suspended.
    pub wall_micros: i64,
    pub cpu_micros: i64,
    pub peak_memory_bytes: i64,
    /// Sizes of the output that the daemon keeps.
    pub stdout_bytes: i64,
    pub stderr_bytes: i64,
    pub start_failure: Option<StartFailure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StartFailure {
    pub step: StartStep,
    pub errno: i32,
}

/// Shepherds' journals hold these by number: add new ones at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum StartStep {
    Process,
    Folder,
    Input,
    Output,
    Error,
    Program,
    /// The program exists, but what its `#!` line or ELF header names does not.
    Interpreter,
    Limits,
    Scratch,
    /// Taking on the owner's user and groups.
    Identity,
}
