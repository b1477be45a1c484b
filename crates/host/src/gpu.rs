//! Asking NVML for the GPUs and who uses them.
//!
//! It is loaded in a process of its own: the library is large, and hangs when a card does.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use qyard_model::Gpu;
use rustix::fs::FileType;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::process::tree;
use crate::{Home, shepherd, wire};

/// The first argument with which `qyard` is this probe.
pub const ARGUMENT: &str = "__gpus";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub gpus: Vec<Gpu>,
    /// The UUIDs of those that compute for a process which is no job of this daemon.
    pub busy: BTreeSet<String>,
    /// By UUID, the number in `/dev/nvidiaN`, which need not follow the bus.
    minors: BTreeMap<String, u32>,
}

impl Survey {
    /// The major and minor number of the card's device file, if it has one.
    pub fn device(&self, gpu: &Gpu) -> Option<(u32, u32)> {
        let number = self.minors.get(&gpu.uuid)?;
        let found = rustix::fs::stat(format!("/dev/nvidia{number}")).ok()?;
        let is_device = FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice;
        is_device.then(|| (rustix::fs::major(found.st_rdev), rustix::fs::minor(found.st_rdev)))
    }
}

/// Its output is for [`parse`].
pub fn command(home: &Home) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("qyard").arg(ARGUMENT).arg(home.root()).stdin(Stdio::null());
    command
}

pub fn parse(Output { mut stdout, stderr, .. }: Output) -> io::Result<Survey> {
    wire::decode(&mut stdout)?.pop().ok_or_else(|| io::Error::other(String::from_utf8_lossy(&stderr).trim().to_owned()))
}

/// The probe's whole life, given the arguments after [`ARGUMENT`].
pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let home = Home::at(Path::new(arguments.first().ok_or_else(|| io::Error::other("only the daemon probes GPUs"))?))?;
    let survey = match Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init() {
        Ok(nvml) => survey(&nvml, &home),
        // Most hosts have no driver.
        Err(NvmlError::LibloadingError(_)) => Survey::default(),
        Err(error) => return Err(io::Error::other(format!("NVML: {error}"))),
    };
    let mut output = Vec::new();
    wire::encode(&survey, &mut output);
    io::stdout().write_all(&output)
}

fn survey(nvml: &Nvml, home: &Home) -> Survey {
    let (mut survey, mut found) = (Survey::default(), Vec::new());
    // A card that has fallen off the bus is left out.
    for device in (0..nvml.device_count().unwrap_or(0)).filter_map(|number| nvml.device_by_index(number).ok()) {
        let (Ok(uuid), Ok(pci)) = (device.uuid(), device.pci_info()) else { continue };
        let is_ours = |pid: u32| {
            let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
            // The multi-process service computes on behalf of jobs, and stays after them.
            let is_service = pid
                .and_then(|pid| tree::read_proc(pid, "comm"))
                .is_some_and(|name| name.starts_with("nvidia-cuda-mps"));
            is_service || shepherd::shepherd_above(pid, home).is_some()
        };
        let users = device.running_compute_processes().or_else(|_| device.running_compute_processes_v2());
        if users.is_ok_and(|users| users.iter().any(|user| !is_ours(user.pid))) {
            survey.busy.insert(uuid.clone());
        }
        survey.minors.extend(device.minor_number().ok().map(|minor| (uuid.clone(), minor)));
        found.push(((pci.domain, pci.bus, pci.device), uuid, device.name().unwrap_or_default()));
    }
    // Jobs are told to count in this order too.
    found.sort();
    survey.gpus = (0..).zip(found).map(|(index, (_, uuid, model))| Gpu { uuid, index, model }).collect();
    survey
}
