//! Input past these limits is refused. The user guide lists them.

use std::time::Duration;

use crate::{Refusal, units};

pub const SCRIPT_BYTES: usize = 4 << 20;
pub const ENVIRONMENT_BYTES: usize = 1 << 20;
pub const COMMAND_BYTES: usize = 1 << 20;
/// The kernel refuses to start a program with a longer argument or variable (`MAX_ARG_STRLEN`).
pub const WORD_BYTES: usize = (128 << 10) - 1;
pub const LINE_BYTES: usize = 64 << 10;
pub const LINES_BYTES: usize = 256 << 20;
pub const NAME_BYTES: usize = 255;
pub const PATH_BYTES: usize = 4095;
pub const LABEL_BYTES: usize = 64;
/// Resources and classes that one job names.
pub const LABELS: usize = 64;
pub const KEY_BYTES: usize = 128;
/// Of any request but a submission.
pub const COMMAND_REQUEST_BYTES: usize = 32 << 20;
/// Room for the largest `--each-line` file once it is escaped as JSON.
pub const REQUEST_BYTES: usize = 2 * LINES_BYTES;

/// Queues and complexes together.
pub const QUEUES: usize = 10_000;
/// Pipes that a job can pass through in a row.
pub const PIPE_DEPTH: usize = 16;
pub const SETTING_BYTES: usize = 64 << 10;
pub const CONFIG_BYTES: usize = 4 << 20;
/// Of one user of a shared daemon.
pub const CONNECTIONS: usize = 1024;

pub const HOSTS: usize = 10_000;
/// Paths that one job stages in and out.
pub const STAGED_PATHS: usize = 1_000;
/// Of one message between hosts: room for the largest job once it is escaped as JSON.
pub const MESSAGE_BYTES: usize = 64 << 20;
pub const ARRAY_TASKS: u32 = 100_000_000;
/// Of an array whose tasks each take a job number.
pub const NUMBERED_TASKS: u32 = 1_000_001;
/// In all of one job's variables.
pub const PLACEHOLDERS: usize = 1024;
pub const STEP_TASKS: usize = 4096;
/// Of one attempt of a job.
pub const STEPS: u32 = 40_000;
pub const ARRAY_PARTS: usize = 1_000;
pub const DEPENDENCIES: usize = 100_000;
/// With more than this many open in all, only a job with a few can add to them.
pub const OPEN_DEPENDENCIES: usize = 2_000_000;
/// Ids and ranges in one command.
pub const IDS: usize = 200_000;
/// Values in one request, which take more room parsed than written.
pub const REQUEST_VALUES: usize = 2_000_000;
/// What one `modify` may write, over all its jobs.
pub const MODIFY_BYTES: usize = 256 << 20;
pub const RETRIES: u32 = 1_000;
pub const DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub fn check_count(what: &str, count: usize, limit: usize) -> Result<(), Refusal> {
    (count <= limit).then_some(()).ok_or_else(|| Refusal::invalid(format!("{what} are over the limit of {limit}")))
}

pub fn check_size(what: &str, bytes: usize, limit: usize) -> Result<(), Refusal> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Refusal::invalid(format!("{what} is over the limit of {}", units::format_size(limit as u64))))
}
