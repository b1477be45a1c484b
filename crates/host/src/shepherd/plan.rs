//! From a grant to what each of its processes needs.

use std::ffi::CString;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use qyard_model::shepherd::{AttemptId, Grant};
use qyard_model::{DEFAULT_PATH, Gpu, Input, ShepherdId, Stream};

use rustix::thread::CpuSet;

use super::Spool;
use super::meter::Meter;
use crate::process::spawn::{Emptying, Plan, Program, Sink, Source};
use crate::{Doing, Home, Mark, rlimits, scratch};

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

fn own_variables(grant: &Grant, host: &str) -> Vec<CString> {
    let (demand, gpus) = (&grant.allocation.demand, &grant.allocation.gpus);
    let mut variables = vec![
        variable("QYARD_JOB_ID", grant.first.job.to_string()),
        variable("QYARD_JOB_NAME", &*grant.launch.spec.name),
        variable("QYARD_ATTEMPT", grant.first.attempt.to_string()),
        variable("QYARD_CPUS", demand.cpus.to_string()),
        variable("QYARD_QUEUE", &grant.launch.queue),
        variable("QYARD_HOST", host),
    ];
    let memory = demand.extras().memory_bytes;
    variables.extend((memory > 0).then(|| variable("QYARD_MEMORY", memory.to_string())));
    if !gpus.is_empty() {
        // By index, since some programs read the list as numbers. CUDA's own order is fastest first.
        let list = |name: fn(&Gpu) -> String| gpus.iter().map(name).collect::<Vec<_>>().join(",");
        variables.extend([
            variable("CUDA_VISIBLE_DEVICES", list(|gpu| gpu.index.to_string())),
            variable("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
            variable("QYARD_GPUS", list(|gpu| gpu.uuid.clone())),
        ]);
    }
    variables
}

fn cpu_set(cores: &[u32]) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core as usize));
    (!cores.is_empty()).then_some(set)
}

impl Batch {
    pub(super) fn new(grant: Grant, home: &Home, shepherd: ShepherdId, host: &str) -> Self {
        let (launch, spec) = (&grant.launch, &grant.launch.spec);
        let script_path = home.shepherd_file(shepherd, "script");
        let mut arguments: Vec<_> = spec.command.iter().map(|word| c_string(&**word)).collect();
        if let Some(at) = spec.script_at {
            arguments.insert(at, c_string(script_path.as_os_str().as_bytes()));
        }

        let mut environment = own_variables(&grant, host);
        environment
            .extend(launch.script.as_ref().map(|_| variable("QYARD_SCRIPT", script_path.as_os_str().as_bytes())));
        let replaced = [
            (!grant.allocation.gpus.is_empty(), &["CUDA_VISIBLE_DEVICES=", "CUDA_DEVICE_ORDER="][..]),
            (spec.scratch, &["TMPDIR="]),
        ];
        let replaced: Vec<_> = replaced.iter().filter(|(is_set, _)| *is_set).flat_map(|(_, names)| *names).collect();
        let inherited = launch
            .environment
            .entries()
            .filter(|entry| !replaced.iter().any(|name| entry.starts_with(name.as_bytes())));
        environment.extend(inherited.map(c_string));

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
        let program = Program {
            candidates,
            arguments,
            environment,
            folder: c_string(&*spec.folder),
            umask: spec.umask,
            source,
            limits: rlimits::of(&spec.limits),
            cores: cpu_set(&grant.allocation.cores),
        };
        Self { grant, program: Rc::new(program), script_path, taken: 0 }
    }

    pub(super) fn remaining(&self) -> u32 {
        self.grant.count - self.taken
    }

    pub(super) fn time_limit(&self) -> Option<Duration> {
        self.grant.time_limit
    }

    pub(super) fn take(
        &mut self,
        spool: &mut Spool,
        mark: Mark,
        not_for_child: Vec<RawFd>,
    ) -> io::Result<(AttemptId, Plan, Meter)> {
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
        let scratch = launch.spec.scratch.then(|| scratch::path(self.grant.scratch_root.as_path(), mark, id));
        let meter = Meter::new(&self.grant, mark, scratch.clone());
        let scratch = scratch.map(|folder| c_string(folder.as_os_str().as_bytes()));
        let scratch_variables =
            scratch.iter().flat_map(|folder| ["TMPDIR", "QYARD_SCRATCH"].map(|name| variable(name, folder.as_bytes())));
        let more_environment = task_variables.into_iter().flatten().chain(scratch_variables).collect();
        let cgroups = meter.confinement.entrances();
        Ok((
            id,
            Plan { not_for_child, cgroups, scratch, program: self.program.clone(), more_environment, stdout, stderr },
            meter,
        ))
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
