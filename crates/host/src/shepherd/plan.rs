//! From a grant to what each of its processes needs.

use std::ffi::CString;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use qyard_model::shepherd::{AttemptId, Grant};
use qyard_model::{DEFAULT_PATH, Input, ShepherdId, Stream};

use super::Spool;
use crate::process::spawn::{Emptying, Plan, Program, Sink, Source};
use crate::{Doing, Home};

/// The tasks of one grant that have yet to start.
pub(super) struct Batch {
    grant: Grant,
    program: Rc<Program>,
    script_path: PathBuf,
    taken: u32,
}

/// Admission refuses a NUL in anything that comes here.
pub(super) fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
}

pub(super) fn variable(name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> CString {
    c_string([name.as_ref(), b"=", value.as_ref()].concat())
}

impl Batch {
    pub(super) fn new(grant: Grant, home: &Home, shepherd: ShepherdId, host: &str) -> Self {
        let (launch, spec) = (&grant.launch, &grant.launch.spec);
        let script_path = home.shepherd_file(shepherd, "script");
        let mut arguments: Vec<_> = spec.command.iter().map(|word| c_string(&**word)).collect();
        if let Some(at) = spec.script_at {
            arguments.insert(at, c_string(script_path.as_os_str().as_bytes()));
        }

        let mut environment: Vec<_> = launch.environment.entries().map(c_string).collect();
        environment.extend([
            variable("QYARD_JOB_ID", grant.first.job.to_string()),
            variable("QYARD_JOB_NAME", &*spec.name),
            variable("QYARD_ATTEMPT", grant.first.attempt.to_string()),
            variable("QYARD_CPUS", grant.cpus.to_string()),
            variable("QYARD_QUEUE", &launch.queue),
            variable("QYARD_HOST", host),
        ]);
        environment
            .extend(launch.script.as_ref().map(|_| variable("QYARD_SCRIPT", script_path.as_os_str().as_bytes())));

        let name = arguments[0].as_bytes();
        let candidates = if name.contains(&b'/') {
            vec![arguments[0].clone()]
        } else {
            let folders = launch.environment.get("PATH").unwrap_or(DEFAULT_PATH.as_bytes()).split(|byte| *byte == b':');
            folders
                .map(|folder| c_string([if folder.is_empty() { b"." } else { folder }, b"/", name].concat()))
                .collect()
        };
        let source = match &spec.input {
            None => Source::Inherited,
            Some(Input::Pipe(path)) => Source::Pipe(c_string(&**path)),
            Some(Input::Terminal(path)) => Source::Terminal(c_string(&**path)),
        };
        let program =
            Program { candidates, arguments, environment, folder: c_string(&*spec.folder), umask: spec.umask, source };
        Self { grant, program: Rc::new(program), script_path, taken: 0 }
    }

    pub(super) fn remaining(&self) -> u32 {
        self.grant.count - self.taken
    }

    pub(super) fn time_limit(&self) -> Option<Duration> {
        self.grant.time_limit
    }

    pub(super) fn take(&mut self, spool: &mut Spool, not_for_child: Vec<RawFd>) -> io::Result<(AttemptId, Plan)> {
        let launch = &self.grant.launch;
        let id = AttemptId { position: self.grant.first.position + self.taken, ..self.grant.first };
        if let Some(script) = launch.script.as_ref().filter(|_| self.taken == 0 || !self.script_path.exists()) {
            // A new file: ext4 flushes one that is truncated and written again.
            let _ = std::fs::remove_file(&self.script_path);
            std::fs::write(&self.script_path, &**script).doing("write", &self.script_path)?;
        }
        let index = launch.spec.array.as_ref().map(|indices| indices.index(id.position));
        let line = launch.lines.get(self.taken as usize);
        let task_variables = [
            index.map(|index| variable("QYARD_TASK_ID", index.to_string())),
            line.map(|line| variable("QYARD_LINE", &**line)),
        ];

        let stdout = self.sink(id, index, Stream::Stdout, spool)?;
        let stderr = match (&stdout, self.sink(id, index, Stream::Stderr, spool)?) {
            (Sink::File { path, .. }, Sink::File { path: same, .. }) if *path == same => Sink::SameAsStdout,
            (_, sink) => sink,
        };
        self.taken += 1;
        let more_environment = task_variables.into_iter().flatten().collect();
        Ok((id, Plan { not_for_child, program: self.program.clone(), more_environment, stdout, stderr }))
    }

    fn sink(&self, id: AttemptId, index: Option<u32>, stream: Stream, spool: &mut Spool) -> io::Result<Sink> {
        let spec = &self.grant.launch.spec;
        let pattern = match (spec.pattern(stream), &spec.input) {
            (Some(pattern), _) => pattern,
            (None, Some(Input::Terminal(_))) => return Ok(Sink::Inherited),
            (None, _) => return spool.lend(stream).map(Sink::Descriptor),
        };
        let path = pattern.expand(id.job, index, &spec.name);
        let parents = path.as_path().ancestors().skip(1).filter(|folder| folder.file_name().is_some());
        let mut folders: Vec<_> = parents.map(|folder| c_string(folder.as_os_str().as_bytes())).collect();
        folders.reverse();
        // Neither a later attempt nor another task may wipe out what an earlier one wrote.
        let emptying = match id.attempt {
            _ if index.is_some() && !pattern.is_per_task() => Emptying::Once(spool.witness(id.job, stream)?),
            1 => Emptying::Always,
            _ => Emptying::Never,
        };
        Ok(Sink::File { path: c_string(path.0), folders, emptying })
    }
}
