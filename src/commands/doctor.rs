//! What is enforced on this host, what is not, and how to get it.

use std::io::{self, Write};

use anyhow::Result;
use qyard_client::Client;
use qyard_model::api::Status;
use qyard_model::units::{counted, format_size};
use serde::Serialize;

use crate::{ExitStatus, SUCCESS, terminal};
use qyard_frontend::Session;

const GET_CGROUPS: &str = "for the kernel to enforce it, have systemd run the daemon: qyard service install";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    topic: &'static str,
    state: String,
    advice: Option<&'static str>,
}

pub(crate) fn main(args: Args) -> Result<ExitStatus> {
    let findings = examine(&Session::new()?.ask(Client::status)?);
    if args.json {
        terminal::print_json(&findings)?;
        return Ok(SUCCESS);
    }
    let mut out = io::stdout().lock();
    for Finding { topic, state, advice } in findings {
        writeln!(out, "{topic:<14} {state}")?;
        advice.iter().try_for_each(|advice| writeln!(out, "{:<14} {advice}", ""))?;
    }
    Ok(SUCCESS)
}

fn examine(status: &Status) -> Vec<Finding> {
    let (capacity, cgroups) = (&status.capacity, &status.cgroups);
    let finding = |topic, state: &str, advice| Finding { topic, state: state.into(), advice };
    let enforcement = |topic, has_group| match (has_group, cgroups.is_v2) {
        (true, true) => finding(topic, "enforced by cgroup v2", None),
        (true, false) => finding(topic, "enforced by cgroup v1", None),
        (false, _) => finding(topic, "enforced by sampling, so a job can pass it for a moment", Some(GET_CGROUPS)),
    };
    let mut findings = vec![
        finding(
            "cpus",
            &format!("{} to book; a job is confined to its own only with --pin", counted(capacity.cpus, "CPU")),
            None,
        ),
        finding(
            "memory",
            &format!(
                "{} to book; a job is limited only by --memory or by its queue",
                format_size(capacity.memory_bytes)
            ),
            None,
        ),
        enforcement("memory limit", cgroups.memory.is_some()),
        enforcement("process limit", cgroups.pids.is_some()),
    ];
    findings.extend(
        capacity.gpus.iter().map(|gpu| finding("gpu", &format!("{}: {} ({})", gpu.index, gpu.model, gpu.uuid), None)),
    );
    findings.push(match (capacity.gpus.is_empty(), status.has_nvml) {
        (true, _) => {
            finding("gpus", "none", Some("without NVIDIA's driver, declare them: qyard config set host.gpus=0,1"))
        }
        (false, true) if status.fences_gpus => {
            finding("gpus", "fenced by the devices cgroup; cards in use from outside are passed over", None)
        }
        (false, true) => finding(
            "gpus",
            "assigned by CUDA_VISIBLE_DEVICES, not fenced; cards in use from outside are passed over",
            Some("a fence takes root, and the cards' files in /dev: run `sudo qyard service install`"),
        ),
        (false, false) => finding(
            "gpus",
            "assigned by CUDA_VISIBLE_DEVICES, not fenced; use from outside is not seen without NVML",
            None,
        ),
    });
    findings.push(match &status.mail {
        Some(means) => finding("mail", &format!("sent by {means}"), None),
        None => {
            finding("mail", "cannot be sent", Some("install sendmail, or run: qyard config set mail.smtp=smtp://HOST"))
        }
    });
    findings.push(match status.shared {
        true => finding("users", "all, and each job runs as its owner", None),
        false => finding("users", "only you", Some("to share this host, run: sudo qyard service install")),
    });
    findings.extend(status.cluster.as_ref().map(|cluster| {
        let well = format!("in touch, with a certificate until {}", terminal::local_time(cluster.certificate_ends_at));
        finding("cluster", cluster.trouble.as_ref().unwrap_or(&well), None)
    }));
    if !status.shared && qyard_frontend::session::HOST.get().is_none() && qyard_host::machine::may_end_at_logout() {
        findings.push(finding(
            "logout",
            "systemd may end the daemon and its jobs when you log out",
            Some("to prevent that, run: loginctl enable-linger"),
        ));
    }
    findings.extend(status.trouble.iter().map(|trouble| finding("trouble", trouble, None)));
    findings
}
