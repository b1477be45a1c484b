//! The environment of a job, and of the tasks of a step.

use anyhow::Result;
use qyard_frontend::surroundings::current_folder;
use qyard_host::machine;
use qyard_model::api::Submission;
use qyard_model::{Bytes, template};

use super::CLUSTER;
use super::job::{Shape, appends};
use crate::options::Given;
use crate::submission::{Variables, assignments, bounds, login_environment, name_of, user_name};

/// What a real Slurm job around the submitter has set, and a job here may not set again.
const OF_ANOTHER_JOB: [&str; 9] =
    ["ARRAY_", "STEP", "NTASKS", "NPROCS", "CPUS_PER_", "MEM_PER_", "GPUS", "JOB_", "OPEN_MODE"];

/// As `--export` says.
pub(super) fn exported(given: &Given, environment: Vec<Bytes>) -> Result<Vec<Bytes>> {
    let Some(list) = given.get("export") else { return Ok(environment) };
    let has_all = list.split(|byte| *byte == b',').any(|item| item.eq_ignore_ascii_case(b"all"));
    Ok([if has_all { environment } else { login_environment(environment)? }, assignments(list)].concat())
}

pub(super) fn of_batch_job(given: &Given, environment: Vec<Bytes>, job: &Submission) -> Result<Vec<Bytes>> {
    let mut own = Variables::default();
    own.filled("SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_GTIDS", "0");
    own.filled("ENVIRONMENT", "BATCH");
    own.filled("HOSTNAME SLURMD_NODENAME", "{host}");
    Ok([of_allocation(given, environment, job)?, own.0].concat())
}

pub(super) fn of_allocation(given: &Given, mut environment: Vec<Bytes>, job: &Submission) -> Result<Vec<Bytes>> {
    let is_foreign = |name: &[u8]| OF_ANOTHER_JOB.iter().any(|start| name.starts_with(start.as_bytes()));
    environment.retain(|entry| !name_of(entry).strip_prefix(b"SLURM_").is_some_and(is_foreign));
    let (shape, mut own) = (Shape::of(given)?, Variables::default());
    own.filled("SLURM_JOB_ID SLURM_JOBID", "{number}");
    own.filled("SLURM_JOB_NAME", "{name}");
    own.filled("SLURM_JOB_PARTITION", "{queue}");
    own.filled("SLURM_JOB_NODELIST SLURM_NODELIST", "{host}");
    own.filled("SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE", "{cpus}");
    own.filled("SLURM_JOB_NUM_NODES SLURM_NNODES", "1");
    own.filled("SLURM_RESTART_COUNT", "{restarts}");
    own.fixed("SLURM_CLUSTER_NAME", CLUSTER);
    own.fixed("SLURM_SUBMIT_DIR", &*Bytes::from(current_folder()?));
    own.fixed("SLURM_SUBMIT_HOST", machine::host_name());
    own.fixed("SLURM_JOB_USER", std::env::var("USER").unwrap_or_else(|_| user_name()));
    own.number("SLURM_JOB_UID", machine::user().0);
    own.number("SLURM_JOB_GID", machine::group().0);
    own.fixed("SLURM_JOB_QOS", given.get("qos").map_or(&b"normal"[..], |qos| qos));
    own.number("SLURM_TASKS_PER_NODE", shape.tasks.unwrap_or(1));
    shape.tasks.into_iter().for_each(|tasks| own.number("SLURM_NTASKS SLURM_NPROCS", tasks));
    if let Some(cpus) = shape.cpus_per_task {
        // `qyard submit --cpus` may have overridden the script.
        let cpus = job.options.cpus.filter(|_| shape.tasks <= Some(1) && !given.has("exclusive")).unwrap_or(cpus);
        own.number("SLURM_CPUS_PER_TASK", cpus);
    }
    match given.last_of(&["mem", "mem-per-cpu", "mem-per-gpu"]) {
        Some((key @ ("mem-per-cpu" | "mem-per-gpu"), text)) => {
            own.number(&variable_for(key), super::values::memory(&text.to_string()).unwrap_or(0) >> 20)
        }
        _ if job.options.memory_bytes.is_some() => own.filled("SLURM_MEM_PER_NODE", "{memory}"),
        _ => {}
    }
    if let Some(gpus) = job.options.gpus.filter(|gpus| *gpus > 0.0) {
        own.number("SLURM_GPUS_ON_NODE", gpus.ceil());
        own.filled("SLURM_JOB_GPUS", "{gpus}");
    }
    for key in ["gpus", "gpus-per-node", "gpus-per-task", "cpus-per-gpu", "ntasks-per-gpu", "ntasks-per-node"] {
        given.get(key).into_iter().for_each(|text| own.fixed(&variable_for(key), &**text));
    }
    for (key, name) in
        [("account", "SLURM_JOB_ACCOUNT"), ("dependency", "SLURM_JOB_DEPENDENCY"), ("wckey", "SLURM_WCKEY")]
    {
        given.get(key).into_iter().for_each(|text| own.fixed(name, &**text));
    }
    appends(given)?.into_iter().for_each(|appends| own.fixed("SLURM_OPEN_MODE", if appends { "a" } else { "t" }));
    if let Some(array) = &job.array {
        let (first, last, step) = bounds(array);
        own.filled("SLURM_ARRAY_JOB_ID", "{id}");
        own.filled("SLURM_ARRAY_TASK_ID", "{task}");
        for (name, value) in [("COUNT", array.count()), ("MIN", first), ("MAX", last), ("STEP", step)] {
            own.number(&format!("SLURM_ARRAY_TASK_{name}"), value);
        }
    }
    Ok([exported(given, environment)?, own.0].concat())
}

fn variable_for(key: &str) -> String {
    format!("SLURM_{}", key.to_ascii_uppercase().replace('-', "_"))
}

/// `job_id` and `host` are the job's.
pub(super) fn of_step(
    given: &Given,
    (job_id, host): (&str, &str),
    tasks: u32,
    cpus_per_task: Option<u32>,
) -> Vec<(String, Bytes)> {
    let all_ranks = (0..tasks.min(4096)).map(|rank| rank.to_string()).collect::<Vec<_>>().join(",");
    let (tasks, host) = (tasks.to_string(), String::from_utf8_lossy(&template::literal(host)).into_owned());
    let mut values = vec![
        ("SLURM_JOB_ID SLURM_JOBID", job_id.into()),
        ("SLURM_STEP_ID SLURM_STEPID", "{step}".into()),
        ("SLURM_PROCID SLURM_LOCALID", "{rank}".into()),
        ("SLURM_NODEID", "0".into()),
        ("SLURM_GTIDS", all_ranks),
        ("SLURM_STEP_NUM_NODES SLURM_JOB_NUM_NODES SLURM_NNODES", "1".into()),
        ("SLURM_STEP_NUM_TASKS SLURM_STEP_TASKS_PER_NODE", tasks.clone()),
        ("SLURM_STEP_NODELIST SLURM_JOB_NODELIST SLURM_NODELIST SLURMD_NODENAME", host),
        ("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1".into()),
    ];
    values.extend((!given.has("preserve-env")).then_some(("SLURM_NTASKS SLURM_NPROCS SLURM_TASKS_PER_NODE", tasks)));
    values.extend(cpus_per_task.map(|cpus| ("SLURM_CPUS_PER_TASK", cpus.to_string())));
    values
        .iter()
        .flat_map(|(names, value): &(&str, String)| names.split(' ').map(|name| (name.into(), value.as_str().into())))
        .collect()
}
