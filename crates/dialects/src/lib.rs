//! Other batch systems' commands and directives. They only translate: words to API calls, and answers to text.

mod foreign;
mod grid_engine;
mod options;
mod pbs;
mod records;
mod script;
mod site;
mod slurm;
mod submission;
mod values;

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::{Context, Result};
use qyard_model::{Bytes, Refusal};

pub use foreign::Foreign;
pub use submission::submit;

/// `qyard --as=slurm:sbatch LINK ARG...` is how the kernel runs a link's `#!` line.
pub const ARGUMENT: &str = "--as=";

type ExitStatus = u8;

struct Command {
    name: &'static str,
    run: fn(Vec<Bytes>) -> Result<ExitStatus>,
}

pub struct Dialect {
    pub name: &'static str,
    linked: &'static [Command],
    /// What those run within jobs.
    internal: &'static [Command],
    /// Puts an error of that command as the system would.
    word: fn(&str, anyhow::Error) -> Failure,
}

impl Dialect {
    pub const ALL: [&Self; 2] = [&slurm::DIALECT, &grid_engine::DIALECT];

    pub fn named(name: &str) -> Result<&'static Self> {
        Self::ALL
            .into_iter()
            .find(|dialect| dialect.name.eq_ignore_ascii_case(name))
            .context("there is no such dialect")
    }

    pub fn commands(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.linked.iter().map(|command| command.name)
    }

    pub fn argument(&self, command: &str) -> String {
        format!("{ARGUMENT}{}:{command}", self.name)
    }
}

/// The end of a command, with all that it says on standard error.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failure(ExitStatus, String);

/// What the daemon, or a check of its kind, has refused.
fn refusal_in(error: &anyhow::Error) -> Option<&Refusal> {
    match error.downcast_ref() {
        Some(qyard_client::Error::Refused(refusal)) => Some(refusal),
        _ => error.downcast_ref(),
    }
}

fn print(text: impl AsRef<[u8]>) -> Result<ExitStatus> {
    io::stdout().write_all(text.as_ref())?;
    Ok(io::stdout().flush().map(|()| 0)?)
}

fn warn(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// `arguments` start with the one for `ARGUMENT`.
pub fn main(arguments: &[OsString]) -> Result<ExitStatus> {
    let find = || {
        let (dialect, name) = arguments.first()?.to_str()?.strip_prefix(ARGUMENT)?.split_once(':')?;
        let dialect = Dialect::named(dialect).ok()?;
        Some((dialect, dialect.linked.iter().chain(dialect.internal).find(|command| command.name == name)?))
    };
    let (dialect, command) = find().context("this qyard has no such command; run `qyard links` again")?;
    (command.run)(arguments.iter().skip(2).cloned().map(Into::into).collect()).or_else(|error| {
        if qyard_frontend::is_closed_pipe(&error) {
            return Ok(0);
        }
        let Failure(status, text) = error.downcast().unwrap_or_else(|error| (dialect.word)(command.name, error));
        (!text.is_empty()).then(|| warn(text));
        Ok(status)
    })
}
