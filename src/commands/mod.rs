//! One module for each command, or family of commands.

pub(crate) mod cluster;
pub(crate) mod config;
pub(crate) mod control;
pub(crate) mod daemon;
pub(crate) mod doctor;
pub(crate) mod hosts;
pub(crate) mod links;
pub(crate) mod list;
pub(crate) mod logs;
pub(crate) mod prune;
pub(crate) mod queue;
pub(crate) mod run;
pub(crate) mod service;
pub(crate) mod show;
pub(crate) mod step;
pub(crate) mod submit;
pub(crate) mod wait;
pub(crate) mod why;

use qyard_model::Refusal;

use crate::ExitStatus;
use crate::terminal;

/// Reports the jobs that a command could not be applied to, if there were any.
fn exit_for(refused: &[Refusal]) -> ExitStatus {
    refused.iter().for_each(terminal::say);
    u8::from(!refused.is_empty())
}
