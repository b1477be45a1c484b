//! From a command line, and the files that it names, to a submission.

mod directives;
mod options;
mod program;
mod resources;

use std::ffi::OsString;

use std::path::Path;

use anyhow::Result;
use bstr::ByteSlice;
use qyard_frontend::{Session, surroundings};
use qyard_model::api::Submission;
use qyard_model::{Bytes, OutputPattern, limits};

use crate::text;
use options::Options;
pub(crate) use options::{Changeable, check_paths};
use program::Program;
pub(crate) use resources::{named_count, reach, signal};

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

    pub(crate) fn into_submission(self, session: &mut Session) -> Result<Prepared> {
        let mut program = match self.shell_line {
            Some(line) => Program::shell_line(line, self.command)?,
            None => Program::find(self.command, &self.options)?,
        };
        let (mut own, foreign) = (std::mem::take(&mut program.directives.own), program.directives.foreign.take());
        own.push(self.options);
        Options::settle_mail(&mut own);
        let own = own.into_iter().map(Options::into_api).collect::<Result<Vec<_>>>()?;
        let is_array = own.iter().any(|(wishes, each_line)| wishes.array.is_some() || each_line.is_some());
        let base = foreign.as_ref().map(|foreign| foreign.wishes(session, is_array)).transpose()?;
        let mut submission = base.unwrap_or_default();
        for (wishes, each_line) in own {
            if wishes.array.is_some() || each_line.is_some() {
                (submission.array, submission.lines) =
                    (wishes.array, each_line.as_deref().map(read_lines).transpose()?);
            }
            submission.queue = wishes.queue.or(submission.queue);
            submission.hold |= wishes.hold;
            submission.options = wishes.options.over(submission.options);
        }
        let (job, home) = (&mut submission.options, session.home());
        job.name.get_or_insert(program.name);
        options::check_paths(job)?;
        // A job that is copied to another host needs its own program too.
        if let Some(file) = program.file.as_ref().filter(|_| job.stages()) {
            let folder = job.folder.clone().map_or_else(|| surroundings::current_folder().map(Bytes::from), Ok)?;
            job.stage_in.extend(file.starts_with(folder.as_path()).then(|| OutputPattern(file.clone().into())));
        }
        let runs_in_place = |file: &Bytes| program.command.contains(file) && home.cluster_sign().exists();
        submission.program = program.file.clone().map(Bytes::from).filter(runs_in_place);
        (submission.command, submission.summary) = (program.command, program.summary);
        (submission.script, submission.script_at) = (program.script, program.script_at);
        submission.has_default_shell = program.has_default_shell;
        surroundings::complete(home, &mut submission, program.file.as_deref())?;
        let inherited = match &foreign {
            Some(foreign) => foreign.environment(home, &submission)?,
            None => surroundings::environment(home),
        };
        submission.options.environment.splice(..0, inherited);
        Ok(Prepared { job: submission, is_foreign: foreign.is_some() })
    }
}

pub(crate) struct Prepared {
    pub(crate) job: Submission,
    /// Its script has another system's directives.
    pub(crate) is_foreign: bool,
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
