//! How a job stands, in Slurm's words.

use anyhow::{Result, anyhow};
use qyard_frontend::Session;
use qyard_model::api::{Blocker, Record};
use qyard_model::{Condition, Exit, Outcome, Reason, State, Target, Time};

use super::values::{format_indices, format_memory};
use crate::records::RecordExt;
use crate::values::split_list;

/// Ordered by code, as `squeue` sorts them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JobState {
    pub(super) code: &'static str,
    pub(super) name: &'static str,
}

macro_rules! states {
    ($($name:ident $code:literal),+; never $($other:literal $other_code:literal),+) => {
        $(pub(super) const $name: JobState = JobState { code: $code, name: stringify!($name) };)+
        const STATES: &[JobState] = &[$($name,)+ $(JobState { code: $other_code, name: $other }),+];
    };
}

states! {
    PENDING "PD", RUNNING "R", SUSPENDED "S", COMPLETED "CD", CANCELLED "CA", FAILED "F", TIMEOUT "TO", NODE_FAIL "NF",
    OUT_OF_MEMORY "OOM", COMPLETING "CG";
    never "PREEMPTED" "PR", "BOOT_FAIL" "BF", "DEADLINE" "DL", "CONFIGURING" "CF", "RESIZING" "RS", "RESV_DEL_HOLD" "RD",
    "REQUEUED" "RQ", "REQUEUE_FED" "RF", "REQUEUE_HOLD" "RH", "REVOKED" "RV", "SIGNALING" "SI", "SPECIAL_EXIT" "SE",
    "STAGE_OUT" "SO", "STOPPED" "ST"
}

/// From a list of names, codes or `all`.
pub(super) fn states(command: &str, list: &str) -> Result<Vec<JobState>> {
    let find = |word: &str| {
        let is_meant =
            |state: &JobState| ["all", state.code, state.name].iter().any(|name| name.eq_ignore_ascii_case(word));
        Some(STATES.iter().copied().filter(is_meant).collect::<Vec<_>>()).filter(|found| !found.is_empty()).ok_or_else(
            || {
                let all = STATES.iter().map(|state| state.name).collect::<Vec<_>>().join(",");
                anyhow!("Invalid job state specified: {word}\n{command}: error: Valid job states include: {all}")
            },
        )
    };
    Ok(split_list(list).map(find).collect::<Result<Vec<_>>>()?.concat())
}

pub(super) fn state_after(outcome: Outcome) -> JobState {
    match (outcome.state(), outcome.reason) {
        (State::Succeeded, _) => COMPLETED,
        (State::Cancelled, _) => CANCELLED,
        (_, Some(Reason::TimeLimit)) => TIMEOUT,
        (_, Some(Reason::MemoryLimit)) => OUT_OF_MEMORY,
        (_, Some(Reason::HostLost | Reason::ShepherdLost)) => NODE_FAIL,
        _ => FAILED,
    }
}

/// The exit code and the signal.
pub(super) fn exit_pair(outcome: Option<Outcome>) -> (u8, u8) {
    match outcome {
        Some(Outcome { reason: Some(Reason::MemoryLimit), .. }) => (0, 125),
        Some(Outcome { exit: Some(Exit::Code(code)), .. }) => (code, 0),
        Some(Outcome { exit: Some(Exit::Signal(signal)), .. }) => (0, signal),
        Some(Outcome { reason: Some(Reason::StartFailed), .. }) => (0, 53),
        Some(outcome) if outcome.state() == State::Failed => (1, 0),
        _ => (0, 0),
    }
}

pub(super) struct Job {
    pub(super) record: Record,
    pub(super) state: JobState,
    pub(super) reason: &'static str,
    pub(super) expected_start: Option<Time>,
    /// Where it stands for one of its steps in a list of those.
    pub(super) step: Option<u32>,
}

impl std::ops::Deref for Job {
    type Target = Record;

    fn deref(&self) -> &Record {
        &self.record
    }
}

impl From<Record> for Job {
    fn from(record: Record) -> Self {
        let state = match (record.course().outcome, record.state) {
            (Some(outcome), _) => state_after(outcome),
            _ if record.is_pending() => PENDING,
            _ if record.course().is_ending => COMPLETING,
            (_, State::Suspended) => SUSPENDED,
            _ => RUNNING,
        };
        // A job that has failed has only such reasons as every client knows.
        let reason = match (record.state, record.reason) {
            (State::Held | State::Suspended, _) if state == PENDING => {
                if record.locked {
                    "JobHeldAdmin"
                } else {
                    "JobHeldUser"
                }
            }
            (_, Some(Reason::Dependency)) => "Dependency",
            (_, Some(Reason::StartTime)) => "BeginTime",
            (_, Some(Reason::TooLarge)) => "PartitionConfig",
            (_, Some(Reason::DependencyFailed)) => "DependencyNeverSatisfied",
            (_, Some(Reason::TimeLimit)) => "TimeLimit",
            (_, Some(Reason::HostLost | Reason::OutOfContact)) => "NodeDown",
            (_, Some(Reason::StartFailed | Reason::PrologueFailed | Reason::StageInFailed)) => "JobLaunchFailure",
            (State::Failed, _) if record.course().outcome.is_some_and(|outcome| outcome.exit.is_some()) => {
                "NonZeroExitCode"
            }
            (State::Failed, _) => "SystemFailure",
            _ if state == PENDING => PRIORITY,
            _ => "None",
        };
        Self { expected_start: record.start_at.filter(|_| reason == "BeginTime"), record, state, reason, step: None }
    }
}

const PRIORITY: &str = "Priority";
/// Each takes a request of its own.
const MOST_EXPLAINED: usize = 32;

/// Finds out what the first few jobs wait for, of those that are ready. In a long list, that is only the first of each queue.
pub(super) fn explain(session: &mut Session, jobs: &mut [Job]) -> Result<()> {
    let ready: Vec<_> = jobs.iter_mut().filter(|job| job.reason == PRIORITY).collect();
    let (is_long, mut asked) = (ready.len() > MOST_EXPLAINED, Vec::<(String, &str)>::new());
    for job in ready {
        let known = asked.iter().find(|(queue, _)| is_long && *queue == job.queue).map(|(_, reason)| *reason);
        if known.is_some() || asked.len() == MOST_EXPLAINED {
            job.reason = known.filter(|reason| *reason == "PartitionDown").unwrap_or(PRIORITY);
            continue;
        }
        let why = session.ask(|client| client.why(job.id))?;
        job.expected_start = why.expected_start;
        job.reason = match why.blocker {
            Some(Blocker::AtOnce) => "JobArrayTaskLimit",
            Some(Blocker::Queue) => "PartitionDown",
            Some(Blocker::Limit | Blocker::User) => "QOSResourceLimit",
            Some(Blocker::Host) => "ReqNodeNotAvail",
            Some(Blocker::Turn | Blocker::Reservation) => PRIORITY,
            Some(_) if why.position > Some(1) => PRIORITY,
            Some(_) => "Resources",
            None => "None",
        };
        asked.push((job.queue.clone(), job.reason));
    }
    Ok(())
}

impl Job {
    /// `2-10%2`, if it is of an array.
    pub(super) fn task_text(&self) -> Option<String> {
        let at_once = self.tasks.as_ref()?.at_once.filter(|_| self.index().is_none());
        Some(format_indices(self.strides()) + &at_once.map(|most| format!("%{most}")).unwrap_or_default())
    }

    /// `12`, `12_3` or `12_[4-9]`.
    pub(super) fn array_id(&self) -> String {
        let Some(tasks) = self.task_text() else { return self.id.to_string() };
        let (job, host) =
            (Target { host: None, ..self.id }, self.id.host.map(|host| format!(".{host}")).unwrap_or_default());
        if self.index().is_some() { format!("{job}_{tasks}{host}") } else { format!("{job}_[{tasks}]{host}") }
    }

    /// Tasks go by their array's until they start.
    pub(super) fn number(&self) -> Target {
        let has_own = self.started_at().is_some() || self.restarts > 0;
        self.tasks.as_ref().and_then(|tasks| tasks.number).filter(|_| has_own).unwrap_or(self.id)
    }

    pub(super) fn host(&self) -> &str {
        self.course().host.as_deref().unwrap_or_default()
    }

    /// 0 stands for held.
    pub(super) fn rank(&self) -> u32 {
        if self.record.state == State::Held { 0 } else { (1u32 << 31).saturating_add_signed(self.priority).max(1) }
    }

    pub(super) fn tag_or(&self, name: &str, absent: &str) -> String {
        self.tag(name).map_or(absent.into(), ToString::to_string)
    }

    pub(super) fn time_limit(&self, format: fn(u64) -> String) -> String {
        self.time_limit_seconds.map_or("UNLIMITED".into(), |seconds| format(seconds.ceil() as u64))
    }

    /// When it did, or is expected to.
    pub(super) fn start(&self) -> Option<Time> {
        self.started_at().or(self.course().ended_at).or(self.expected_start)
    }

    pub(super) fn end(&self) -> Option<Time> {
        let limit = self.time_limit_seconds.and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
        self.course().ended_at.or(self.start().zip(limit).map(|(start, limit)| start + limit))
    }

    pub(super) fn eligible_at(&self) -> Option<Time> {
        let is_blocked = self.record.state == State::Held || self.reason == "Dependency";
        Some(self.start_at.unwrap_or(self.submitted_at)).filter(|_| !is_blocked)
    }

    /// The signal that ended a job for qyard is its step's, and not its own.
    pub(super) fn exit_code(&self) -> (u8, u8) {
        exit_pair(self.course().outcome.filter(|_| ![CANCELLED, TIMEOUT].contains(&self.state)))
    }

    /// `cpu=2,mem=1G,node=1`.
    pub(super) fn resources(&self) -> String {
        let memory =
            if self.memory_bytes > 0 { format!(",mem={}", format_memory(self.memory_bytes)) } else { String::new() };
        format!("cpu={}{memory},node=1", self.cpus)
    }

    pub(super) fn gpu_resource(&self) -> String {
        if self.gpus > 0.0 { format!(",gres/gpu={}", self.gpus) } else { String::new() }
    }

    /// Those that are not met.
    pub(super) fn dependencies(&self) -> Option<String> {
        let standing = if self.record.reason == Some(Reason::DependencyFailed) { "failed" } else { "unfulfilled" };
        let unmet = self.details.as_ref()?.after.iter().filter(|after| !after.met).map(|after| {
            let kind = match after.condition {
                Condition::Succeeded => "afterok",
                Condition::Failed => "afternotok",
                Condition::Started => "after",
                Condition::Ended => "afterany",
            };
            format!("{kind}:{}({standing})", after.id)
        });
        unmet.reduce(|list, next| format!("{list},{next}"))
    }

    /// A detail, or `(null)`.
    pub(super) fn detail<T: ToString>(&self, pick: impl Fn(&qyard_model::api::Details) -> Option<T>) -> String {
        let text = self.details.as_deref().and_then(pick).map(|value| value.to_string());
        text.filter(|text| !text.is_empty()).unwrap_or("(null)".into())
    }

    pub(super) fn group(&self) -> String {
        self.detail(|details| Some(qyard_host::accounts::group_name(details.gid)))
    }

    pub(super) fn features(&self) -> String {
        let host = self.tag_or("nodelist", "");
        self.detail(|details| Some(Vec::from_iter(details.classes.iter().filter(|it| **it != host).cloned()).join("&")))
    }

    pub(super) fn excluded(&self) -> String {
        self.details
            .as_ref()
            .map(|details| super::hostlist::compress(details.not_classes.iter().map(String::as_str)))
            .unwrap_or_default()
    }

    pub(super) fn licenses(&self) -> String {
        self.detail(|details| {
            details
                .resources
                .iter()
                .map(|(name, count)| format!("{name}:{count}"))
                .reduce(|list, next| format!("{list},{next}"))
        })
    }

    pub(super) fn is_batch(&self) -> bool {
        self.tag("via").is_none()
    }

    pub(super) fn may_requeue(&self) -> bool {
        self.tag("requeue").is_none_or(|word| **word != *b"no")
    }
}
