//! Grid Engine's commands, as of 8.1.9.

mod control;
mod job;
mod job_options;
mod picks;
mod qacct;
mod qalter;
mod qhost;
mod qstat;
mod qsub;
mod resources;
mod standing;

use anyhow::{Result, bail};
use qyard_model::Bytes;

use crate::foreign::System;
use crate::options::{Given, Misuse, Table};
use crate::values::Invalid;
use crate::{Command, Dialect, Failure};

pub(crate) const DIALECT: Dialect = Dialect {
    name: "grid-engine",
    linked: &[
        Command { name: "qsub", run: qsub::main },
        Command { name: "qstat", run: qstat::main },
        Command { name: "qdel", run: control::qdel },
        Command { name: "qhold", run: control::qhold },
        Command { name: "qrls", run: control::qrls },
        Command { name: "qalter", run: qalter::main },
        Command { name: "qmod", run: control::qmod },
        Command { name: "qacct", run: qacct::main },
        Command { name: "qhost", run: qhost::main },
    ],
    internal: &[],
    word,
};

pub(crate) const SYSTEM: System = System {
    name: "grid-engine",
    directives: qsub::DIRECTIVES,
    only_for_its_command: &["sync", "now", "@", "C", "clear", "b"],
    wishes: job::wishes,
    environment: job::environment,
};

/// Tools tell the kind of Grid Engine by the first line of any command's help.
const VERSION: &str = "SGE 8.1.9";

fn architecture() -> String {
    format!("lx-{}", std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64"))
}

fn parse(table: Table, usage: &str, words: &[Bytes]) -> Result<Given> {
    let given = table.parse(words)?;
    given.check_letters("w", "ewnpv")?;
    if given.has("help") {
        crate::print(format!("{VERSION}\n{}", table.help(usage)))?;
        bail!(Failure(0, String::new()));
    }
    Ok(given)
}

fn no_operands(given: &Given) -> Result<(), Misuse> {
    given.operands.first().map_or(Ok(()), |word| Err(Misuse::Unknown(word.clone())))
}

fn word(command: &str, error: anyhow::Error) -> Failure {
    let for_usage = if command == "qsub" { 2 } else { 1 };
    match error.downcast_ref::<Misuse>() {
        Some(Misuse::Unknown(name)) => Failure(for_usage, format!("{command}: invalid option argument \"{name}\"")),
        Some(Misuse::NoValue(name)) => Failure(for_usage, format!("{command}: {name} option must have argument")),
        _ if error.is::<Invalid>() => Failure(for_usage, format!("{command}: {error:#}")),
        _ if command == "qsub" => Failure(1, format!("Unable to run job: {error:#}\nExiting.")),
        _ => Failure(1, format!("error: {error:#}")),
    }
}
