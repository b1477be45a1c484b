//! Asking NVML for the GPUs and who uses them.
//!
//! It is loaded in a process of its own: the library is large, and hangs when a card does.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nvml_wrapper::Nvml;
use qyard_model::Gpu;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::{Home, shepherd, wire};

/// The first argument with which `qyard` is this probe.
pub const ARGUMENT: &str = "__gpus";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub gpus: Vec<Gpu>,
    /// The UUIDs of those that compute for a process which is no job of this daemon.
    pub busy: BTreeSet<String>,
}

/// Its output is for [`parse`].
pub fn command(home: &Home) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("qyard").arg(ARGUMENT).arg(home.root()).stdin(Stdio::null());
    command
}

pub fn parse(mut output: Vec<u8>) -> io::Result<Survey> {
    wire::decode(&mut output)?.pop().ok_or_else(|| io::Error::other("NVML gave no answer"))
}

/// The probe's whole life, given the arguments after [`ARGUMENT`].
pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let home = Home::at(Path::new(arguments.first().ok_or_else(|| io::Error::other("only the daemon probes GPUs"))?))?;
    // Most hosts have no driver.
    let survey = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().map(|nvml| survey(&nvml, &home));
    let mut output = Vec::new();
    wire::encode(&survey.unwrap_or_default(), &mut output);
    io::stdout().write_all(&output)
}

fn survey(nvml: &Nvml, home: &Home) -> Survey {
    let (mut survey, mut found) = (Survey::default(), Vec::new());
    // A card that has fallen off the bus is left out.
    for device in (0..nvml.device_count().unwrap_or(0)).filter_map(|number| nvml.device_by_index(number).ok()) {
        let (Ok(uuid), Ok(pci)) = (device.uuid(), device.pci_info()) else { continue };
        let is_ours =
            |pid: u32| shepherd::shepherd_above(i32::try_from(pid).ok().and_then(Pid::from_raw), home).is_some();
        let users = device.running_compute_processes().or_else(|_| device.running_compute_processes_v2());
        if users.is_ok_and(|users| users.iter().any(|user| !is_ours(user.pid))) {
            survey.busy.insert(uuid.clone());
        }
        found.push(((pci.domain, pci.bus, pci.device), uuid, device.name().unwrap_or_default()));
    }
    // Jobs are told to count in this order too.
    found.sort();
    survey.gpus = (0..).zip(found).map(|(index, (_, uuid, model))| Gpu { uuid, index, model }).collect();
    survey
}
