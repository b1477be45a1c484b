//! From a grant to what each of its attempts needs.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use qyard_model::shepherd::{AttemptId, Grant};
use qyard_model::{Bytes, Input, ShepherdId, Stream, UserId, limits};

use super::Spool;
use super::meter::Meter;
use super::program::{self, c_string, variable};
use super::variables::{Facts, task_of};
use crate::cgroup::Confinement;
use crate::process::spawn::{Emptying, Plan, Program, Sink};
use crate::scratch::Scratch;
use crate::{Doing, Home, Mark};

/// The tasks of one grant that have yet to start.
pub(super) struct Batch {
    grant: Grant,
    program: Rc<Program>,
    script_path: PathBuf,
    host_file_path: PathBuf,
    taken: u32,
}

/// All that runs for one attempt.
pub(super) struct Course {
    pub(super) id: AttemptId,
    pub(super) prologue: Option<Plan>,
    pub(super) job: Option<(Plan, Meter)>,
    pub(super) epilogue: Option<Plan>,
    pub(super) time_limit: Option<Duration>,
    pub(super) hook_limit: Duration,
    pub(super) output_limit: Option<u64>,
    pub(super) nice: i8,
}

impl Batch {
    pub(super) fn new(grant: Grant, home: &Home, shepherd: ShepherdId) -> Self {
        let script_path = home.script(shepherd);
        Self {
            program: Rc::new(program::of_job(&grant, &script_path)),
            grant,
            script_path,
            host_file_path: home.host_file(shepherd),

            taken: 0,
        }
    }

    pub(super) fn remaining(&self) -> u32 {
        self.grant.count - self.taken
    }

    /// Whom the files that the shepherd makes for the job are given to, if that is not itself.
    fn owner(&self) -> Option<UserId> {
        self.grant.terms.is_shared.then_some(self.grant.terms.owner)
    }

    fn write_for_job(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        // A new file: the old one may be another user's, and ext4 flushes one that is truncated and written again.
        let _ = std::fs::remove_file(path);
        let mut file = File::create_new(path)?;
        file.write_all(content)?;
        self.owner().map_or(Ok(()), |owner| std::os::unix::fs::fchown(file, Some(owner.0), None))
    }

    /// `used` are the groups of the attempt before.
    pub(super) fn take(
        &mut self,
        spool: &mut Spool,
        (mark, used): (Mark, Option<Confinement>),
        not_for_child: Vec<RawFd>,
    ) -> io::Result<Course> {
        let (launch, terms) = (&self.grant.launch, &self.grant.terms);
        let id = AttemptId { position: self.grant.first.position + self.taken, ..self.grant.first };
        if let Some(script) = launch.script.as_ref().filter(|_| self.taken == 0 || !self.script_path.exists()) {
            self.write_for_job(&self.script_path, script).doing("write", &self.script_path)?;
        }
        let index = launch.spec.array.as_ref().map(|indices| indices.index(id.position));
        let task_id = index.map(|index| variable("QYARD_TASK_ID", index.to_string()));
        let line = launch.lines.get(self.taken as usize).map(|line| variable("QYARD_LINE", &**line));
        let hook = |path: &Option<Bytes>| {
            let plan = Plan::plain(program::of_hook(path.as_ref()?, &self.grant), not_for_child.clone());
            Some(Plan { more_environment: task_id.iter().cloned().collect(), ..plan })
        };
        let (prologue, epilogue) = (hook(&terms.hooks.prologue), hook(&terms.hooks.epilogue));

        let stdout = self.sink(id, Stream::Stdout, spool)?;
        let (task, particulars) = (task_of(&self.grant, id), launch.spec.particulars());
        let input = particulars.input_file.as_ref().map(|pattern| c_string(launch.spec.expand(pattern, task).0));
        let files = Stream::BOTH.map(|stream| launch.spec.named_file(task, stream));
        let is_one_file = particulars.merges || (files[0].is_some() && files[0] == files[1]);
        let stderr = if is_one_file { Sink::SameAsStdout } else { self.sink(id, Stream::Stderr, spool)? };

        let folder = launch.spec.scratch.then(|| Scratch::new(terms.scratch_root.as_path(), mark, id)).transpose()?;
        let scratch = folder.as_ref().map(|folder| c_string(folder.0.as_os_str().as_bytes()));
        let scratch_variables =
            scratch.iter().flat_map(|folder| ["TMPDIR", "QYARD_SCRATCH"].map(|name| variable(name, folder.as_bytes())));
        // Only a name, until the job's first step makes the folder.
        let steps = Scratch::new(terms.scratch_root.as_path(), mark, id)?;
        let facts = Facts {
            grant: &self.grant,
            id,
            script: &self.script_path,
            host_file: &self.host_file_path,
            scratch: folder.as_ref().map(|folder| &*folder.0),
        };
        if let Some(file) = &particulars.host_file {
            let times = if file.times == 0 {
                (self.grant.allocation.demand.cpus as usize).min(limits::STEP_TASKS)
            } else {
                file.times.into()
            };
            let content = [&facts.fill(&file.line)[..], b"\n"].concat().repeat(times);
            self.write_for_job(&self.host_file_path, &content).doing("write", &self.host_file_path)?;
        }
        let own = task_id.into_iter().chain(line).chain([variable("QYARD_STEPS", steps.0.as_os_str().as_bytes())]);
        let more_environment = own.chain(scratch_variables).chain(facts.variables()).collect();

        let meter = Meter::new(&self.grant, (mark, used), folder.into_iter().chain([steps]).collect())?;
        let (cgroups, program) = (meter.confinement.entrances(), self.program.clone());
        self.taken += 1;
        Ok(Course {
            id,
            prologue,
            job: Some((
                Plan { not_for_child, cgroups, scratch, program, more_environment, input, stdout, stderr },
                meter,
            )),
            epilogue,
            time_limit: self.grant.time_limit,
            hook_limit: terms.hooks.time_limit,
            output_limit: terms.output_limit,
            nice: terms.nice.unwrap_or(0),
        })
    }

    fn sink(&self, id: AttemptId, stream: Stream, spool: &mut Spool) -> io::Result<Sink> {
        let spec = &self.grant.launch.spec;
        let named = spec.pattern(stream).filter(|_| !spec.visit().is_some_and(|visit| visit.spools(stream)));
        let pattern = match (named, &spec.input) {
            (Some(pattern), _) => pattern,
            (None, Some(Input::Terminal(_))) => return Ok(Sink::Inherited),
            (None, _) => return spool.lend(stream, self.owner()).map(Sink::Descriptor),
        };
        let path = spec.expand(pattern, task_of(&self.grant, id));
        let parents = path.as_path().ancestors().skip(1).filter(|folder| folder.file_name().is_some());
        let mut folders: Vec<_> = parents.map(|folder| c_string(folder.as_os_str().as_bytes())).collect();
        folders.reverse();
        let emptying = match () {
            // On a visit, tasks of it may be writing on other hosts, so its home has had the file emptied.
            () if spec.empties_common_file(stream) && spec.visit().is_none() => {
                Emptying::Once(spool.witness(id.job, stream)?)
            }
            () if spec.empties_own_file(stream, id.attempt) => Emptying::Always,
            () => Emptying::Never,
        };
        Ok(Sink::File { path: c_string(path.0), folders, emptying })
    }
}
