//! From a command line, and the files that it names, to a submission.

mod directives;
mod options;
mod program;
mod resources;
mod travel;

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::Result;
use bstr::ByteSlice;
use qyard_host::{Home, machine};
use qyard_model::api::{JobOptions, Submission};
use qyard_model::{Bytes, Time, limits};

use crate::text;
pub(crate) use options::Changeable;
use options::Options;
use program::Program;
pub(crate) use resources::named_count;
pub(crate) use travel::prepare_for_travel;

// What `submit` and `run` both take. Not a doc comment, which would replace their help.
#[derive(clap::Args)]
pub(crate) struct Request {
    #[command(flatten)]
    options: Options,
    /// Run this line in a shell, for pipes, redirections and variables
    #[arg(short = 'c', long = "shell", value_name = "LINE")]
    shell_line: Option<OsString>,
    /// A program or script, and its arguments. Without one, a script is read from standard input
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Request {
    pub(crate) fn without_options(command: Vec<OsString>) -> Self {
        Self { options: Options::default(), shell_line: None, command }
    }

    pub(crate) fn reads_standard_input(&self) -> bool {
        let is_dash = |word: &std::ffi::OsStr| word == "-";
        let lacks_command = self.shell_line.is_none() && self.command.first().is_none_or(|word| is_dash(word));
        lacks_command || self.options.each_line.as_ref().is_some_and(|path| is_dash(path.as_os_str()))
    }

    /// For `run --pty` on its own.
    pub(crate) fn default_to_shell(&mut self) {
        if self.shell_line.is_none() && self.command.is_empty() {
            self.command.push(std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into()));
        }
    }

    pub(crate) fn into_submission(self, home: &Home) -> Result<Submission> {
        let mut program = match self.shell_line {
            Some(line) => Program::shell_line(line, self.command)?,
            None => Program::find(self.command, &self.options)?,
        };
        let options = self.options.over(program.directives.take().unwrap_or_default());
        let lines = options.each_line.as_deref().map(read_lines).transpose()?;
        let (array, at_once) = options.array.map(|array| (array.indices, array.at_once)).unzip();
        let mut job = options.changeable.into_api()?;
        job.name = job.name.or(Some(program.name));
        job.at_once = job.at_once.or(at_once.flatten());
        job.folder = Some(job.folder.map_or_else(|| options::current_folder().map(Bytes::from), Ok)?);
        program.file.iter().try_for_each(|file| refuse_overwriting(file, &job))?;
        // A job that is copied to another host needs its own program too.
        let folder = job.folder.clone().unwrap_or_default();
        let own_program = program.file.as_ref().filter(|file| job.stages() && file.starts_with(folder.as_path()));
        job.stage_in.extend(own_program.map(|file| qyard_model::OutputPattern(file.clone().into())));
        prepare_for_travel(home, &mut job)?;
        let runs_in_place = |file: &Bytes| program.command.contains(file) && home.cluster_sign().exists();
        let in_place = program.file.map(Bytes::from).filter(runs_in_place);
        job.environment.splice(..0, inherited_environment(home));
        Ok(Submission {
            key: Some(new_key()?),
            command: program.command,
            script: program.script,
            script_at: program.script_at,
            has_default_shell: program.has_default_shell,
            summary: program.summary,
            program: in_place,
            umask: Some(machine::umask()),
            input: None,
            queue: options.queue,
            array,
            lines,
            hold: options.hold,
            options: job,
        })
    }
}

fn refuse_overwriting(program: &Path, job: &JobOptions) -> Result<()> {
    for pattern in job.output.iter().chain(&job.error) {
        let path = job.folder.clone().unwrap_or_default().as_path().join(pattern.0.as_path());
        let is_same = path.canonicalize().is_ok_and(|path| program.canonicalize().is_ok_and(|program| program == path));
        anyhow::ensure!(!is_same, "the output would overwrite {}, which the job runs", pattern.0);
    }
    Ok(())
}

/// It starts with the time, so that the store's index of keys grows at one end.
fn new_key() -> Result<String> {
    Ok(format!("{:x}{:016x}", Time::now().0, machine::random()?))
}

fn inherited_environment(home: &Home) -> impl Iterator<Item = Bytes> {
    // What an enclosing job was given is no use to another.
    let lent = [("QYARD_GPUS", "CUDA_VISIBLE_DEVICES"), ("QYARD_SCRATCH", "TMPDIR")];
    let is_lent =
        move |name: &OsString| lent.iter().any(|(sign, lent)| name == lent && std::env::var_os(sign).is_some());
    std::env::vars_os().filter(move |(name, _)| !name.as_bytes().starts_with(b"=") && !is_lent(name)).map(
        |(name, value)| {
            // A relative path would lead a job in another folder to another daemon.
            let value = if name == "QYARD_HOME" { home.root().as_os_str() } else { &value };
            let mut entry = name.into_vec();
            entry.push(b'=');
            entry.extend(value.as_bytes());
            Bytes(entry)
        },
    )
}

fn read_lines(path: &Path) -> Result<Bytes> {
    let content = text::read(path, "the --each-line file", limits::LINES_BYTES)?;
    let mut lines = Vec::with_capacity(content.len() + 1);
    for line in text::clean(&content).lines().filter(|line| !line.trim_ascii().is_empty()) {
        lines.extend(line);
        lines.push(b'\n');
    }
    anyhow::ensure!(!lines.is_empty(), "{} has no lines, so there would be no tasks", text::name_of(path));
    Ok(Bytes(lines))
}
