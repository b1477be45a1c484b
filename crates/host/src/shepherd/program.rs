//! From a grant to the programs that run for it: the job's own, and its queue's hooks.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use qyard_model::config::Shell;
use qyard_model::shepherd::Grant;
use qyard_model::{Bytes, DEFAULT_PATH, FILL_PREFIX, Input, SOURCE_COPY};
use rustix::thread::CpuSet;

use super::variables;
use crate::accounts::Identity;
use crate::process::spawn::{Program, Source};
use crate::{background, rlimits};

/// Admission refuses a NUL in anything that comes here.
pub(super) fn c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
}

pub(super) fn variable(name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> CString {
    c_string([name.as_ref(), b"=", value.as_ref()].concat())
}

fn listed<T: ToString>(items: impl Iterator<Item = T>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

fn own_variables(grant: &Grant) -> Vec<CString> {
    let (demand, gpus) = (&grant.allocation.demand, &grant.allocation.gpus);
    let mut variables = vec![
        variable("QYARD_JOB_ID", grant.launch.spec.known_as(grant.first.job).to_string()),
        variable("QYARD_JOB_NAME", &*grant.launch.spec.name),
        variable("QYARD_ATTEMPT", grant.first.attempt.to_string()),
        variable("QYARD_CPUS", demand.cpus.to_string()),
        variable("QYARD_QUEUE", &grant.terms.queue),
        variable("QYARD_HOST", &grant.terms.host),
    ];
    variables.extend(grant.terms.memory_limit.map(|bytes| variable("QYARD_MEMORY", bytes.to_string())));
    variables.extend((!gpus.is_empty()).then(|| variable("QYARD_GPUS", listed(gpus.iter().map(|gpu| &gpu.uuid)))));
    variables
}

fn cpu_set(cores: &[u32]) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core as usize));
    (!cores.is_empty()).then_some(set)
}

fn arguments(grant: &Grant, script: &Path) -> Vec<CString> {
    let (spec, script) = (&grant.launch.spec, Bytes::from(script.to_owned()));
    let mut words: Vec<&[u8]> = spec.command.iter().map(|word| &**word).collect();
    spec.script_at.into_iter().for_each(|at| words.insert(at, &script));
    let shell = match (&grant.terms.shell, &grant.terms.account) {
        (Shell::Fixed(path), _) => Some(&**path),
        (Shell::Login, Some(account)) => Some(if account.shell.is_empty() { b"/bin/sh" } else { &*account.shell }),
        _ => None,
    };
    if let Some(shell) = shell.filter(|_| spec.has_default_shell) {
        words[0] = shell;
        // That line is for the Bourne shells, and these can only be given the copy itself.
        if (shell.ends_with(b"csh") || shell.ends_with(b"fish"))
            && words.len() > 3
            && words[2] == SOURCE_COPY.as_bytes()
        {
            words.splice(1..4, [&*script]);
        }
    }
    words.into_iter().map(c_string).collect()
}

pub(super) fn of_job(grant: &Grant, script: &Path) -> Program {
    let (launch, spec, terms) = (&grant.launch, &grant.launch.spec, &grant.terms);
    let mut environment = own_variables(grant);
    environment.extend(launch.script.as_ref().map(|_| variable("QYARD_SCRIPT", script.as_os_str().as_bytes())));
    let mut replaced = Vec::from_iter(spec.scratch.then_some("TMPDIR="));
    if let Some(indices) = &terms.visible_gpus {
        // By index, since some programs read the list as numbers. CUDA's own order is fastest first.
        environment.push(variable("CUDA_VISIBLE_DEVICES", listed(indices.iter())));
        environment.push(variable("CUDA_DEVICE_ORDER", "PCI_BUS_ID"));
        replaced.extend(["CUDA_VISIBLE_DEVICES=", "CUDA_DEVICE_ORDER="]);
    }
    // Named, so that they are not passed on to the jobs that this one submits.
    let filled: Vec<&[u8]> = variables::templates(grant).map(|(name, _)| name).collect();
    if !filled.is_empty() {
        environment.push(variable("QYARD_FILLED", filled.join(&b' ')));
        replaced.push(FILL_PREFIX);
    }
    let is_kept = |entry: &&[u8]| !replaced.iter().any(|name| entry.starts_with(name.as_bytes()));
    environment.extend(launch.environment.entries().filter(is_kept).map(c_string));

    let arguments = arguments(grant, script);
    let name = arguments[0].as_bytes();
    let candidates = if spec.particulars().runs_qyard {
        Vec::from_iter(background::own_program().map(|path| c_string(path.as_os_str().as_bytes())))
    } else if name.contains(&b'/') {
        vec![arguments[0].clone()]
    } else {
        let folders = launch.environment.get("PATH").unwrap_or(DEFAULT_PATH.as_bytes()).split(|byte| *byte == b':');
        folders.map(|folder| c_string([if folder.is_empty() { b"." } else { folder }, b"/", name].concat())).collect()
    };
    let source = match &spec.input {
        None => Source::Inherited,
        Some(Input::Pipe(path)) => Source::Pipe(c_string(&**path)),
        Some(Input::Terminal(path)) => Source::Terminal(c_string(&**path)),
    };
    let account = terms.is_shared.then(|| terms.account.as_ref().expect("a shared daemon's grant has its account"));
    Program {
        candidates,
        arguments,
        environment,
        folder: c_string(&*spec.folder),
        umask: spec.umask,
        source,
        limits: rlimits::of(&spec.limits),
        cores: cpu_set(&grant.allocation.cores),
        nice: terms.nice,
        credentials: account.map(|account| Identity::new(account, terms.group).credentials()),
    }
}

/// A hook runs as the daemon does, so it gets nothing of the job's environment.
pub(super) fn of_hook(path: &Bytes, grant: &Grant) -> Program {
    let (mut environment, terms) = (own_variables(grant), &grant.terms);
    let group = terms.account.as_ref().map_or(terms.group, |account| account.group_for(terms.group));
    environment.extend([
        variable("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
        variable("QYARD_UID", terms.owner.0.to_string()),
        variable("QYARD_GID", group.0.to_string()),
    ]);
    environment.extend(terms.account.as_ref().map(|account| variable("QYARD_USER", &account.name)));
    Program::plain(c_string(&**path), vec![c_string(&**path)], environment, 0o022)
}
