//! `scontrol show`. Of Slurm's many keys, it has those that mean something here, and those that scripts look for.

use anyhow::{Result, anyhow, bail, ensure};
use qyard_frontend::Session;
use qyard_model::api::{HostRow, HostState, QueueRow, RecordQuery};
use qyard_model::{Bytes, Measure, Time, limits};

use crate::options::Unsupported;
use crate::records::{self, EVER, RecordExt};
use crate::site::{Site, amount};
use crate::slurm::standing::{self, Job};
use crate::slurm::values::{all_ids, format_memory, long_duration, time_or};
use crate::slurm::{CLUSTER, MIN_JOB_AGE, VERSION, hostlist, sinfo, squeue};
use crate::values::iso_time;
use crate::{ExitStatus, Failure, print};

pub(super) fn main(session: &mut Session, words: &[Bytes], is_one_line: bool) -> Result<ExitStatus> {
    let words: Vec<String> = words.iter().map(Bytes::to_string).collect();
    let typed = words.first().ok_or_else(|| Failure(1, "too few arguments for keyword:show".into()))?;
    let (entity, name) = typed
        .split_once('=')
        .map_or((typed.as_str(), words.get(1).cloned()), |(entity, name)| (entity, Some(name.into())));
    let hosts = |list: &str| hostlist::expand(list).ok_or_else(|| anyhow!("Invalid hostlist: {list}"));
    let records = match super::keyword(
        entity,
        "jobs jobid nodes nodename partitions partitionname config configuration hostnames hostlist hostlistsorted",
    ) {
        Some("jobs" | "jobid") => jobs(session, name)?,
        Some("nodes" | "nodename") => {
            let site = Site::read(session)?;
            let names = name.as_deref().map_or(Ok(site.hosts.iter().map(|host| host.name.clone()).collect()), hosts)?;
            let find = |name: &String| {
                site.hosts
                    .iter()
                    .find(|host| host.name == *name)
                    .ok_or_else(|| Failure(1, format!("Node {name} not found")))
            };
            names.iter().map(|name| Ok(node(&site, find(name)?))).collect::<Result<_>>()?
        }
        Some("partitions" | "partitionname") => {
            let site = Site::read(session)?;
            let named = name
                .map(|name| site.queue(Some(&name)).ok_or_else(|| Failure(1, format!("Partition {name} not found"))))
                .transpose()?;
            site.queues
                .iter()
                .filter(|queue| named.is_none_or(|named| named.name == queue.name))
                .map(|queue| partition(&site, queue))
                .collect()
        }
        Some("config" | "configuration") => return print(config() + &ping(session)?),
        Some(kind) => {
            let list = name
                .or_else(|| std::env::var("SLURM_JOB_NODELIST").or(std::env::var("SLURM_NODELIST")).ok())
                .ok_or_else(|| anyhow!("host list is empty"))?;
            let mut names = hosts(&list)?;
            (kind == "hostlistsorted").then(|| {
                names.sort_by_key(|name| (name.trim_end_matches(char::is_numeric).to_owned(), name.len(), name.clone()))
            });
            let lines =
                if kind == "hostnames" { names } else { vec![hostlist::compress(names.iter().map(String::as_str))] };
            return print(lines.iter().map(|line| format!("{line}\n")).collect::<String>());
        }
        None => bail!(Unsupported(
            format!("show {entity}"),
            "it shows job, node, partition, config, hostnames and hostlist"
        )),
    };
    let lay_out = |record: String| {
        if is_one_line { record.replace('\n', " ") + "\n" } else { record.replace('\n', "\n   ") + "\n\n" }
    };
    print(records.into_iter().map(lay_out).collect::<String>())
}

pub(super) fn ping(session: &mut Session) -> Result<String> {
    Ok(format!("Slurmctld(primary) at {} is UP\n", Site::read(session)?.head))
}

fn config() -> String {
    let settings = [
        ("AccountingStorageEnforce", "none".into()),
        ("ClusterName", CLUSTER.into()),
        ("KillWait", "5 sec".into()),
        ("MaxArraySize", limits::NUMBERED_TASKS.to_string()),
        ("MaxStepCount", limits::STEPS.to_string()),
        ("MinJobAge", format!("{} sec", MIN_JOB_AGE.as_secs())),
        ("MpiDefault", "none".into()),
        ("SchedulerType", "sched/backfill".into()),
        ("SelectType", "select/cons_tres".into()),
        ("SelectTypeParameters", "CR_CPU_MEMORY".into()),
        ("SLURM_VERSION", VERSION.into()),
    ];
    let lines = settings.map(|(key, value): (&str, String)| format!("{key:<23} = {value}\n"));
    format!("Configuration data as of {}\n{}\n", iso_time(Time::now()), lines.concat())
}

fn jobs(session: &mut Session, id: Option<String>) -> Result<Vec<String>> {
    let ids = all_ids(&id).map_err(|_| squeue::no_such_job())?;
    let ended_since = if ids.is_empty() { Some(Time::now() - MIN_JOB_AGE) } else { EVER };
    let query = RecordQuery { jobs: records::of_ids(ids), ended_since, details: true, steps: false };
    let mut jobs = records::fold(session, query, Vec::new, |jobs, record| jobs.push(Job::from(record)))?;
    ensure!(!jobs.is_empty() || id.is_none(), squeue::no_such_job());
    standing::explain(session, &mut jobs)?;
    jobs.chunk_by_mut(|a, b| a.id == b.id).for_each(|tasks| tasks.sort_by_key(|job| !job.is_pending()));
    Ok(if jobs.is_empty() { vec!["No jobs in the system".into()] } else { jobs.iter().map(job).collect() })
}

fn job(job: &Job) -> String {
    let line_if = |key: &str, value: Option<String>| value.map(|value| format!("{key}={value}\n")).unwrap_or_default();
    let throttle = job
        .tasks
        .as_ref()
        .and_then(|tasks| tasks.at_once)
        .map(|most| format!(" ArrayTaskThrottle={most}"))
        .unwrap_or_default();
    let array = job
        .task_text()
        .map(|tasks| format!(" ArrayJobId={} ArrayTaskId={tasks}{throttle}", job.id))
        .unwrap_or_default();
    let [eligible, start, end] = [job.eligible_at(), job.start(), job.end()].map(|time| time_or(time, "Unknown"));
    let (code, signal) = job.exit_code();
    let file = |pick: fn(&qyard_model::api::Details) -> Option<Bytes>| job.detail(pick);
    [
        format!("JobId={}{array} JobName={}\n", job.number(), job.name),
        format!(
            "UserId={}({}) GroupId={}({}) MCS_label=N/A\n",
            job.user,
            job.uid.0,
            job.group(),
            job.detail(|details| Some(details.gid.0))
        ),
        format!(
            "Priority={} Nice={} Account={} QOS={}",
            job.rank(),
            job.priority.saturating_neg(),
            job.tag_or("account", "(null)"),
            job.tag_or("qos", "normal")
        ),
        job.tag("wckey").map(|key| format!(" WCKey={key}")).unwrap_or_default(),
        format!(
            "\nJobState={} Reason={} Dependency={}\n",
            job.state.name,
            job.reason,
            job.dependencies().unwrap_or("(null)".into())
        ),
        format!(
            "Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={code}:{signal}\n",
            u8::from(job.may_requeue()),
            job.restarts,
            u8::from(job.is_batch())
        ),
        format!(
            "RunTime={} TimeLimit={} TimeMin=N/A\n",
            long_duration(job.elapsed().as_secs()),
            job.time_limit(long_duration)
        ),
        format!("SubmitTime={} EligibleTime={eligible}\n", iso_time(job.submitted_at)),
        format!("StartTime={start} EndTime={end} Deadline=N/A\n"),
        format!("Partition={}\n", job.queue),
        format!(
            "ReqNodeList={} ExcNodeList={}\n",
            job.tag_or("nodelist", "(null)"),
            Some(job.excluded()).filter(|list| !list.is_empty()).unwrap_or("(null)".into())
        ),
        format!("NodeList={}\n", job.host()),
        line_if("BatchHost", job.course().host.clone()),
        format!(
            "NumNodes=1 NumCPUs={} NumTasks={} CPUs/Task={} ReqB:S:C:T=0:0:*:*\n",
            job.cpus,
            job.tag_or("ntasks", "1"),
            job.tag_or("cpus-per-task", "1")
        ),
        format!("TRES={},billing={}{}\n", job.resources(), job.cpus, job.gpu_resource()),
        format!("MinCPUsNode={} MinMemoryNode={} MinTmpDiskNode=0\n", job.cpus, format_memory(job.memory_bytes)),
        format!("Features={} DelayBoot=00:00:00\n", job.features()),
        format!("OverSubscribe=OK Contiguous=0 Licenses={} Network=(null)\n", job.licenses()),
        format!("Command={}\n", job.tag_or("script", "(null)")),
        format!("WorkDir={}\n", file(|details| Some(details.folder.clone()))),
        line_if("Comment", job.tag("comment").map(Bytes::to_string)),
        line_if("Hint", job.tag("hint").map(Bytes::to_string)),
        format!("StdErr={}\n", file(|details| details.error.clone())),
        format!("StdIn={}\n", file(|details| details.input.clone().or(Some("/dev/null".into())))),
        format!("StdOut={}", file(|details| details.output.clone())),
    ]
    .concat()
}

fn node(site: &Site, host: &HostRow) -> String {
    let (own, vitals, name) = (&host.standing, site.vitals(host), &host.name);
    let (cpus, used, megabytes) = (own.capacity.cpus, own.cpus_in_use, own.capacity.memory_bytes >> 20);
    let state = match own.state {
        HostState::Unreachable => "DOWN+NOT_RESPONDING".into(),
        HostState::Draining => format!("{}+DRAIN", if used > 0 { "MIXED" } else { "IDLE" }),
        HostState::Up => sinfo::host_state(own).0.to_ascii_uppercase(),
    };
    let queues: Vec<_> =
        site.queues.iter().filter(|queue| site.serves(queue, host)).map(|queue| queue.name.as_str()).collect();
    let (load, free) = vitals
        .map(|it| (format!("{:.2}", it.load), (it.memory_free_bytes >> 20).to_string()))
        .unwrap_or(("N/A".into(), "N/A".into()));
    let gpus = |count: f64| if count > 0.0 { format!(",gres/gpu={count}") } else { String::new() };
    let all_gpus = own.capacity.gpus.len() as f64;
    [
        format!("NodeName={name} Arch={} CoresPerSocket=1\n", std::env::consts::ARCH),
        format!("CPUAlloc={used} CPUEfctv={cpus} CPUTot={cpus} CPULoad={load}\n"),
        format!(
            "AvailableFeatures={0}\nActiveFeatures={0}\nGres={1}\n",
            sinfo::features(own),
            sinfo::generic_resources(own)
        ),
        format!("NodeAddr={name} NodeHostName={name} Version={VERSION}\n"),
        format!(
            "RealMemory={megabytes} AllocMem={} FreeMem={free} Sockets={cpus} Boards=1\n",
            megabytes.saturating_sub(own.free.memory_bytes >> 20)
        ),
        format!("State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A\n"),
        format!("Partitions={}\n", queues.join(",")),
        format!("CfgTRES=cpu={cpus},mem={megabytes}M,billing={cpus}{}\n", gpus(all_gpus)),
        format!(
            "AllocTRES={}",
            if used > 0 { format!("cpu={used}{}", gpus((all_gpus - own.free.gpus).ceil())) } else { String::new() }
        ),
        own.reason.as_ref().map(|reason| format!("\nReason={reason}")).unwrap_or_default(),
    ]
    .concat()
}

fn partition(site: &Site, queue: &QueueRow) -> String {
    let hosts: Vec<_> = site.hosts_of(queue).collect();
    let total =
        |measure: Measure| hosts.iter().filter_map(|host| host.standing.capacity.amount_of(&measure)).sum::<u64>();
    let setting =
        |kind, measure, show: fn(u64) -> String, absent: &str| amount(queue, kind, measure).map_or(absent.into(), show);
    let time = |kind, absent| setting(kind, Measure::Time, |millis| long_duration(millis.div_ceil(1000)), absent);
    let memory = |kind| setting(kind, Measure::Memory, |bytes| (bytes >> 20).to_string(), "UNLIMITED");
    let (cpus, gpus) = (total(Measure::Cpus), total(Measure::Gpus) / u64::from(qyard_model::WHOLE_GPU));
    [
        format!("PartitionName={}\n", queue.name),
        format!(
            "AllowGroups={} AllowAccounts=ALL AllowQos=ALL\n",
            queue.settings.get("allow").map_or("ALL".into(), |list| list.replace(' ', ""))
        ),
        format!("AllocNodes=ALL Default={} QoS=N/A\n", if queue.is_default { "YES" } else { "NO" }),
        format!("DefaultTime={} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO\n", time("default", "NONE")),
        format!(
            "MaxNodes=1 MaxTime={} MinNodes=0 LLN=NO MaxCPUsPerNode={}\n",
            time("max", "UNLIMITED"),
            setting("max", Measure::Cpus, |most| most.to_string(), "UNLIMITED")
        ),
        format!("Nodes={}\n", hostlist::compress(hosts.iter().map(|host| host.name.as_str()))),
        format!(
            "PriorityJobFactor=1 PriorityTier={} RootOnly=NO ReqResv=NO OverSubscribe=NO\n",
            queue.priority.saturating_add(1)
        ),
        "OverTimeLimit=NONE PreemptMode=OFF\n".into(),
        format!(
            "State={} TotalCPUs={cpus} TotalNodes={} SelectTypeParameters=NONE\n",
            sinfo::queue_state(queue).to_ascii_uppercase(),
            hosts.len()
        ),
        "JobDefaults=(null)\n".into(),
        format!("DefMemPerNode={} MaxMemPerNode={}\n", memory("default"), memory("max")),
        format!("TRES=cpu={cpus},mem={}M,node={},billing={cpus}", total(Measure::Memory) >> 20, hosts.len()),
        if gpus > 0 { format!(",gres/gpu={gpus}") } else { String::new() },
    ]
    .concat()
}
