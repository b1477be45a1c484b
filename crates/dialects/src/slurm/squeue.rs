//! `squeue`.

use std::cmp::Reverse;

use anyhow::{Result, anyhow, ensure};
use qyard_frontend::Session;
use qyard_model::api::RecordQuery;
use qyard_model::{Bytes, Target, Time};

use super::columns::{self, Field, Fields, Format, fields};
use super::filter::Filter;
use super::standing::{self, COMPLETING, FAILED, Job, OUT_OF_MEMORY, PENDING, RUNNING, SUSPENDED, TIMEOUT};
use super::values::{all_ids, format_memory, short_duration, time_or};
use super::{CLUSTER, COMMON, MIN_JOB_AGE};
use crate::options::{Given, Syntax, Table, acts, refused};
use crate::records::{self, EVER, RecordExt};
use crate::values::iso_time;
use crate::{ExitStatus, Failure};

const OPTIONS: Table = Table(
    Syntax::Mixed,
    &[
        &[
            acts("-j --jobs [IDS]", "only these jobs"),
            acts("-u --user --users NAMES", "only these users'"),
            acts("--me", "only yours"),
            acts("-n --name NAMES", "only those of these names"),
            acts("-p --partition --partitions NAMES", "only those in these queues"),
            acts("-t --states STATES", "only those in these states; all adds the last 5 minutes' finished jobs"),
            acts("-w --nodelist --nodes HOSTS", "only those on these hosts"),
            acts("-A --account --accounts NAMES", "only those with these accounts"),
            acts("-q --qos NAMES", "only those with these qualities of service"),
            acts("-o --format FORMAT", "such as '%.10i %j %T'"),
            acts("-O --Format FIELDS", "such as jobid,name:30,state"),
            acts("-l --long", "with the state in full, and the time limit"),
            acts("--start", "when waiting jobs are expected to start"),
            acts("-s --steps", "list steps"),
            acts("-r --array", "a line for each task"),
            acts("-S --sort FIELDS", "such as P,-t"),
            acts("-h --noheader", "no titles"),
            acts("-i --iterate SECONDS", "again and again"),
            acts("-a --all --hide --local --only-job-state", "nothing is hidden, and all is here"),
            refused("--json --yaml", "`qyard list --json` prints JSON"),
            refused("-R --reservation -L --licenses NAME", "jobs cannot be picked by that"),
        ],
        COMMON,
    ],
);

const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const STEPS: &str = "%.15i %.8j %.9P %.8u %.9M %N";

static FIELDS: Fields<Job> = &[PLAIN, EXPLAINED, DETAILED];

static PLAIN: &[Field<Job>] = fields! {
    'i' "jobarrayid stepid" "JOBID" => Job::array_id,
    'A' "jobid" "JOBID" => |job| job.number().to_string(),
    'F' "arrayjobid" "ARRAY_JOB_ID" => |job| job.id.to_string(),
    'K' "arraytaskid" "ARRAY_TASK_ID" => |job| job.task_text().unwrap_or("N/A".into()),
    'j' "name stepname" "NAME" => |job| job.name.clone(),
    'u' "username" "USER" => |job| job.user.clone(),
    'U' "userid" "UID" => |job| job.uid.0.to_string(),
    'P' "partition" "PARTITION" => |job| job.queue.clone(),
    't' "statecompact" "ST" => |job| job.state.code.into(),
    'T' "state" "STATE" => |job| job.state.name.into(),
    'M' "timeused" "TIME" => |job| short_duration(job.elapsed().as_secs()),
    'l' "timelimit" "TIME_LIMIT" => |job| job.time_limit(short_duration),
    'L' "timeleft" "TIME_LEFT" => |job| {
        let left = |limit: f64| short_duration((limit as u64).saturating_sub(job.elapsed().as_secs()));
        job.time_limit_seconds.map_or("UNLIMITED".into(), left)
    },
    'V' "submittime" "SUBMIT_TIME" => |job| iso_time(job.submitted_at),
    'C' "numcpus maxcpus" "CPUS" => |job| job.cpus.to_string(),
    'c' "mincpus" "MIN_CPUS" => |job| job.cpus.to_string(),
    'D' "numnodes maxnodes" "NODES" => |_| "1".into(),
    'm' "minmemory" "MIN_MEMORY" => |job| format_memory(job.memory_bytes),
    'N' "nodelist nodes" "NODELIST" => |job| job.host().into(),
    'B' "batchhost" "EXEC_HOST" => |job| if job.host().is_empty() { "n/a" } else { job.host() }.into(),
    'Q' "prioritylong" "PRIORITY" => |job| job.rank().to_string(),
    'p' "priority" "PRIORITY" => |job| format!("{:.14}", f64::from(job.rank()) / f64::from(u32::MAX)),
    'y' "nice" "NICE" => |job| job.priority.saturating_neg().to_string(),
    'b' "tres-per-node gres tres-per-job" "TRES_PER_NODE" => |job| if job.gpus > 0.0 { format!("gres:gpu:{}", job.gpus) } else { "N/A".into() },
    ' ' "tres-alloc tres" "TRES_ALLOC" => |job| format!("{},billing={}{}", job.resources(), job.cpus, job.gpu_resource()),
    ' ' "exit_code" "EXIT_CODE" => |job| (u16::from(job.exit_code().0) << 8 | u16::from(job.exit_code().1)).to_string(),
    ' ' "eligibletime" "ELIGIBLE_TIME" => |job| time_or(job.eligible_at(), "N/A"),
    ' ' "pendingtime" "PENDING_TIME" => |job| job.started_at().unwrap_or_else(Time::now).since(job.submitted_at).as_secs().to_string(),
    ' ' "cluster" "CLUSTER" => |_| CLUSTER.into(),
    'v' "reservation" "RESERVATION" => |_| "(null)".into(),
    'Y' "schednodes" "SCHEDNODES" => |_| "(null)".into(),
    'd' "mintmpdisk" "MIN_TMP_DISK" => |_| "0".into(),
    'h' "oversubscribe" "OVER_SUBSCRIBE" => |_| "OK".into(),
    'O' "contiguous" "CONTIGUOUS" => |_| "0".into(),
    'X' "corespec" "CORE_SPEC" => |_| "N/A".into(),
    'z' "sct" "S:C:T" => |_| "*:*:*".into(),
    'H' "sockets" "SOCKETS_PER_NODE" => |_| "*".into(),
    'I' "cores" "CORES_PER_SOCKET" => |_| "*".into(),
    'J' "threads" "THREADS_PER_CORE" => |_| "*".into(),
};

/// These need to know why a job waits.
static EXPLAINED: &[Field<Job>] = fields! {
    'r' "reason" "REASON" => |job| job.reason.into(),
    'R' "reasonlist" "NODELIST(REASON)" => |job| {
        if [PENDING, FAILED, TIMEOUT, OUT_OF_MEMORY].contains(&job.state) { ["(", job.reason, ")"].concat() } else { job.host().into() }
    },
    'S' "starttime" "START_TIME" => |job| time_or(job.start(), "N/A"),
    'e' "endtime" "END_TIME" => |job| time_or(job.end(), if job.start().is_some() { "NONE" } else { "N/A" }),
};

static DETAILED: &[Field<Job>] = fields! {
    'Z' "workdir" "WORK_DIR" => |job| job.detail(|details| Some(details.folder.clone())),
    'o' "command" "COMMAND" => |job| job.tag_or("script", "(null)"),
    'a' "account" "ACCOUNT" => |job| job.tag_or("account", "(null)"),
    'q' "qos" "QOS" => |job| job.tag_or("qos", "normal"),
    'k' "comment" "COMMENT" => |job| job.tag_or("comment", "(null)"),
    'w' "wckey" "WCKEY" => |job| job.tag_or("wckey", "(null)"),
    'E' "dependency" "DEPENDENCY" => |job| job.dependencies().unwrap_or("(null)".into()),
    'f' "feature" "FEATURES" => Job::features,
    'n' "reqnodes" "REQ_NODES" => |job| job.tag_or("nodelist", ""),
    'x' "excnodes" "EXC_NODES" => Job::excluded,
    'W' "licenses" "LICENSES" => Job::licenses,
    'g' "groupname" "GROUP" => Job::group,
    'G' "groupid" "GROUP" => |job| job.detail(|details| Some(details.gid.0)),
    ' ' "numtasks" "TASKS" => |job| job.tag_or("ntasks", "1"),
    ' ' "cpus-per-task" "CPUS_PER_TASK" => |job| job.tag_or("cpus-per-task", "1"),
    ' ' "stdin" "STDIN" => |job| job.detail(|details| details.input.clone().or(Some("/dev/null".into()))),
    ' ' "stdout" "STDOUT" => |job| job.detail(|details| details.output.clone()),
    ' ' "stderr" "STDERR" => |job| job.detail(|details| details.error.clone()),
    ' ' "batchflag" "BATCH_FLAG" => |job| u8::from(job.is_batch()).to_string(),
    ' ' "requeue" "REQUEUE" => |job| u8::from(job.may_requeue()).to_string(),
    ' ' "restartcnt" "RESTART_COUNT" => |job| job.restarts.to_string(),
};

static OF_STEPS: Fields<Job> = &[
    fields! { 'i' "stepid" "STEPID" => |job| format!("{}.{}", job.array_id(), job.step.map_or("batch".into(), |step| step.to_string())), },
    PLAIN,
];

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let typed = super::parse(OPTIONS, "squeue [OPTION...]", &words)?;
    let given = OPTIONS.environment("SQUEUE_", &[("USERS", "user"), ("NAMES", "name"), ("FORMAT", "")])?.beneath(typed);
    given.refuse_empty(if given.operands.is_empty() { &["jobs", "user"] } else { &["user"] })?;
    // The list may stand apart from its option.
    if !given.has("jobs") && !given.has("steps") {
        super::no_operands(&given)?;
    }
    let lists: Vec<String> =
        given.list("jobs").into_iter().chain(given.operands.iter().map(Bytes::to_string)).collect();
    let ids = all_ids(&lists).map_err(|word| anyhow!("Invalid job id: {word}"))?;
    let mut session = Session::brief()?;
    columns::iterate(&given, || listing(&mut session, &given, ids.clone()))
}

fn listing(session: &mut Session, given: &Given, ids: Vec<Target>) -> Result<String> {
    let (fields, usual) = match () {
        () if given.has("steps") => (OF_STEPS, STEPS),
        () if given.has("start") => (FIELDS, START),
        () => (FIELDS, if given.has("long") { LONG } else { USUAL }),
    };
    let (format, keys) = (Format::chosen(fields, given, "SQUEUE_FORMAT", usual)?, columns::sort_keys(fields, given)?);
    let uses = |part| format.fields().chain(keys.iter().map(|(field, _)| *field)).any(|field| field.is_among(part));
    let unfinished = [PENDING, RUNNING, SUSPENDED, COMPLETING];
    let states = match given.text("states") {
        Some(list) => standing::states("squeue", &list)?,
        None => unfinished[..if given.has("start") { 1 } else { 4 }].into(),
    };
    let wants_finished = states.iter().any(|state| !unfinished.contains(state));
    let mut filter = Filter::of(given);
    let query = RecordQuery {
        jobs: filter.narrow(ids.clone()),
        ended_since: if ids.is_empty() { Some(Time::now() - MIN_JOB_AGE) } else { EVER }.filter(|_| wants_finished),
        details: uses(DETAILED) || filter.needs_details() || given.has("steps"),
        steps: given.has("steps"),
    };
    let mut jobs = records::fold(session, query, Vec::new, |jobs, record| {
        let job = Job::from(record);
        jobs.extend((states.contains(&job.state) && filter.passes(&job)).then_some(job));
    })?;
    if let ([], [only]) = (&jobs[..], &ids[..]) {
        let query = RecordQuery { jobs: records::of_ids(vec![*only]), ended_since: EVER, ..RecordQuery::default() };
        ensure!(records::fold(session, query, || false, |is_known, _| *is_known = true)?, no_such_job());
    }
    jobs.sort_by(|a, b| (&a.queue, a.state, Reverse(a.rank())).cmp(&(&b.queue, b.state, Reverse(b.rank()))));
    if uses(EXPLAINED) {
        standing::explain(session, &mut jobs)?;
    }
    if given.has("start") {
        jobs.sort_by_key(|job| (job.start().is_none(), job.start()));
    }
    if given.has("array") {
        records::check_task_count(jobs.iter().map(|job| &job.record))?;
        let split = |job: Job| job.record.split().into_iter().map(move |record| Job { record, ..job });
        jobs = jobs.into_iter().flat_map(split).collect();
    }
    if given.has("steps") {
        jobs = jobs.iter().filter(|job| job.started_at().is_some()).flat_map(running_steps).collect();
    }
    columns::sort(&mut jobs, &keys);
    Ok(format.table(!given.has("noheader"), &jobs))
}

pub(super) fn no_such_job() -> Failure {
    Failure(1, "slurm_load_jobs error: Invalid job id specified".into())
}

fn running_steps(job: &Job) -> Vec<Job> {
    let open = job.course().steps.iter().filter(|step| step.end.is_none());
    let steps = open.map(|step| (Some(step.number), step.name.as_str(), step.cpus, Some(step.started_at)));
    let batch = job.is_batch().then_some((None, "batch", job.cpus, job.started_at()));
    let as_job = |(step, name, cpus, started_at): (_, &str, _, _)| {
        let course = Some(Box::new(qyard_model::api::Course {
            started_at,
            host: job.course().host.clone(),
            ..Default::default()
        }));
        let record = qyard_model::api::Record { name: name.into(), cpus, course, details: None, ..job.record.clone() };
        Job { record, step, ..*job }
    };
    steps.chain(batch).map(as_job).collect()
}
