//! What a job takes over from the command that submits it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bstr::ByteSlice;
use qyard_host::{Home, machine};
use qyard_model::api::{JobOptions, Submission};
use qyard_model::{Bytes, FILL_PREFIX, Time};

pub fn current_folder() -> Result<PathBuf> {
    std::env::current_dir().context("the current folder is gone; change to one that exists")
}

pub fn entry(name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Bytes {
    Bytes([name.as_ref(), b"=", value.as_ref()].concat())
}

/// Our own, less what an enclosing job was given, which is no use to another.
pub fn environment(home: &Home) -> Vec<Bytes> {
    let filled = std::env::var_os("QYARD_FILLED").unwrap_or_default().into_vec();
    let lent = [("QYARD_GPUS", "CUDA_VISIBLE_DEVICES"), ("QYARD_SCRATCH", "TMPDIR")];
    let lent = lent.iter().filter(|(sign, _)| std::env::var_os(sign).is_some()).map(|(_, name)| name.as_bytes());
    let of_job: BTreeSet<&[u8]> = filled.split_str(" ").chain(lent).collect();
    let is_passed_on = |name: &OsStr| {
        let name = name.as_bytes();
        !name.starts_with(b"=") && !name.starts_with(FILL_PREFIX.as_bytes()) && !of_job.contains(name)
    };
    let passed_on = std::env::vars_os().filter(|(name, _)| is_passed_on(name)).map(|(name, value)| {
        // A relative path would lead a job in another folder to another daemon.
        entry(name.as_bytes(), if name == "QYARD_HOME" { home.root().as_os_str() } else { &value }.as_bytes())
    });
    passed_on.collect()
}

/// Adds what every submission needs. `program` is the file that it runs, or that its script was read from.
pub fn complete(home: &Home, submission: &mut Submission, program: Option<&Path>) -> Result<()> {
    let job = &mut submission.options;
    let folder = job.folder.take().map_or_else(|| current_folder().map(Bytes::from), Ok)?;
    job.folder = Some(folder);
    program.iter().try_for_each(|file| refuse_overwriting(file, job))?;
    crate::prepare_for_travel(home, job)?;
    // It starts with the time, so that the store's index of keys grows at one end.
    submission.key = Some(format!("{:x}{:016x}", Time::now().0, machine::random()?));
    submission.umask.get_or_insert_with(machine::umask);
    Ok(())
}

fn refuse_overwriting(program: &Path, job: &JobOptions) -> Result<()> {
    for pattern in job.output.iter().chain(&job.error) {
        let path = job.folder.clone().unwrap_or_default().as_path().join(pattern.0.as_path());
        let is_same = path.canonicalize().is_ok_and(|path| program.canonicalize().is_ok_and(|program| program == path));
        anyhow::ensure!(!is_same, "the output would overwrite {}, which the job runs", pattern.0);
    }
    Ok(())
}
