//! The variables that a job has asked to have filled in for each task.

use std::ffi::CString;
use std::path::Path;

use qyard_model::shepherd::{AttemptId, Grant};
use qyard_model::{Bytes, FILL_PREFIX, Stream, TaskOf, template};

use super::program::variable;

pub(super) struct Facts<'a> {
    pub(super) grant: &'a Grant,
    pub(super) id: AttemptId,
    pub(super) script: &'a Path,
    pub(super) host_file: &'a Path,
    pub(super) scratch: Option<&'a Path>,
}

pub(super) fn task_of(grant: &Grant, id: AttemptId) -> TaskOf<'_> {
    TaskOf { job: id.job, position: id.position, host: Some(&grant.terms.host) }
}

/// Each name with its template.
pub(super) fn templates(grant: &Grant) -> impl Iterator<Item = (&[u8], &[u8])> {
    let entries = grant.launch.spec.particulars().fills_variables.then(|| grant.launch.environment.entries());
    entries.into_iter().flatten().filter_map(|entry| {
        let entry = entry.strip_prefix(FILL_PREFIX.as_bytes())?;
        let (name, rest) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        // What the job is given by qyard stands.
        let is_given = (name == b"TMPDIR" && grant.launch.spec.scratch)
            || (name.starts_with(b"CUDA_") && grant.terms.visible_gpus.is_some());
        (!is_given).then(|| (name, &rest[1..]))
    })
}

impl Facts<'_> {
    fn value(&self, name: &str) -> Option<Bytes> {
        let (spec, terms, task) = (&self.grant.launch.spec, &self.grant.terms, task_of(self.grant, self.id));
        let number = |number: u64| Bytes(number.to_string().into_bytes());
        let path = |path: Option<&Path>| path.map(|path| path.to_owned().into()).unwrap_or_default();
        Some(match name {
            "queue" => terms.queue.as_str().into(),
            "cpus" => number(self.grant.allocation.demand.cpus.into()),
            "gpus" => self
                .grant
                .allocation
                .gpus
                .iter()
                .map(|gpu| gpu.index.to_string())
                .collect::<Vec<_>>()
                .join(",")
                .as_str()
                .into(),
            "memory" => number(self.grant.allocation.demand.extras().memory_bytes >> 20),
            "attempt" => number(self.id.attempt.into()),
            "restarts" => number(self.id.attempt.saturating_sub(1).into()),
            "script" => path(self.grant.launch.script.as_ref().map(|_| self.script)),
            "hostfile" => path(spec.particulars().host_file.as_ref().map(|_| self.host_file)),
            "scratch" => path(self.scratch),
            "stdout" => spec.file_here(task, Stream::Stdout).unwrap_or("/dev/stdout".into()),
            "stderr" => spec.file_here(task, Stream::Stderr).unwrap_or("/dev/stderr".into()),
            _ => spec.placeholder(name, task)?,
        })
    }

    pub(super) fn fill(&self, text: &[u8]) -> Bytes {
        template::fill(text, |name| self.value(name))
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = CString> {
        templates(self.grant).map(|(name, text)| variable(name, &*self.fill(text)))
    }
}
