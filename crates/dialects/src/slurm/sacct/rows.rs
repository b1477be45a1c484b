//! The lines of `sacct`, and their fields.

use std::time::Duration;

use qyard_model::api::StepRow;
use qyard_model::{Outcome, Time};

use crate::records::RecordExt;
use crate::slurm::CLUSTER;
use crate::slurm::standing::{CANCELLED, COMPLETING, FAILED, Job, JobState, RUNNING, TIMEOUT, exit_pair, state_after};
use crate::slurm::values::{self, StepId, long_duration, time_or};
use crate::values::iso_time;

/// A job's own line, or that of one of its steps.
pub(super) struct Row<'a> {
    pub(super) job: &'a Job,
    pub(super) step: Option<Step<'a>>,
    /// For memory: a letter and its size.
    pub(super) unit: Option<(char, u64)>,
}

pub(super) struct Step<'a> {
    pub(super) id: StepId,
    name: &'a str,
    tasks: u32,
    cpus: u32,
    started_at: Time,
    ended_at: Option<Time>,
    outcome: Option<Outcome>,
    cpu_seconds: f64,
    peak_memory_bytes: Option<i64>,
}

impl<'a> Step<'a> {
    /// Its script. What the steps have used is within what the job has, and is taken off.
    pub(super) fn batch(job: &'a Job) -> Option<Self> {
        let course = job.course();
        let of_steps: f64 =
            course.steps.iter().filter_map(|step| step.end).map(|end| end.cpu_micros as f64 / 1e6).sum();
        Some(Self {
            id: StepId::Batch,
            name: "batch",
            tasks: 1,
            cpus: job.cpus,
            started_at: course.started_at.filter(|_| job.is_batch())?,
            ended_at: course.ended_at,
            outcome: course.outcome,
            cpu_seconds: (course.cpu_seconds.unwrap_or(0.0) - of_steps).max(0.0),
            peak_memory_bytes: course.peak_memory_bytes,
        })
    }

    pub(super) fn of(job: &Job, step: &'a StepRow) -> Self {
        let killed =
            job.course().outcome.map(|outcome| Outcome { reason: Some(qyard_model::Reason::Cancelled), ..outcome });
        Self {
            id: StepId::Number(step.number),
            name: &step.name,
            tasks: step.tasks,
            cpus: step.cpus,
            started_at: step.started_at,
            ended_at: step.end.map(|end| end.at).or(job.course().ended_at),
            outcome: step.end.map(|end| end.outcome).or(killed),
            cpu_seconds: step.end.map_or(0.0, |end| end.cpu_micros as f64 / 1e6),
            peak_memory_bytes: step.end.map(|end| end.peak_memory_bytes),
        }
    }

    fn state(&self) -> JobState {
        match self.outcome.map(|outcome| (state_after(outcome), exit_pair(Some(outcome)))) {
            None => RUNNING,
            Some((TIMEOUT, _) | (FAILED, (_, 1..))) => CANCELLED,
            Some((state, _)) => state,
        }
    }
}

impl Row<'_> {
    fn of_job(&self, value: impl Fn(&Job) -> String) -> String {
        if self.step.is_none() { value(self.job) } else { String::new() }
    }

    fn with_step(&self, id: String) -> String {
        match self.step.as_ref().map(|step| step.id) {
            None => id,
            Some(StepId::Batch) => format!("{id}.batch"),
            Some(StepId::Number(number)) => format!("{id}.{number}"),
        }
    }

    fn cpus(&self) -> u32 {
        self.step.as_ref().map_or(self.job.cpus, |step| step.cpus)
    }

    fn seconds(&self) -> u64 {
        let of_step = |step: &Step| step.ended_at.unwrap_or_else(Time::now).since(step.started_at);
        self.step.as_ref().filter(|step| step.id != StepId::Batch).map_or(self.job.elapsed(), of_step).as_secs()
    }

    pub(super) fn state(&self) -> JobState {
        self.step.as_ref().map_or(if self.job.state == COMPLETING { RUNNING } else { self.job.state }, Step::state)
    }

    fn state_and_cause(&self) -> String {
        let is_asked_for = self.step.is_none() && self.job.record.reason == Some(qyard_model::Reason::Cancelled);
        let by = self
            .job
            .course()
            .cancelled_by
            .as_deref()
            .and_then(qyard_host::accounts::user_named)
            .unwrap_or(self.job.uid);
        if is_asked_for { format!("CANCELLED by {}", by.0) } else { self.state().name.into() }
    }

    fn cpu_time(&self) -> String {
        let seconds = self.step.as_ref().map_or(self.job.course().cpu_seconds.unwrap_or(0.0), |step| step.cpu_seconds);
        match Duration::try_from_secs_f64(seconds).unwrap_or_default() {
            time if time.as_millis() == 0 || time.as_secs() >= 3600 => long_duration(time.as_secs()),
            time => format!("{:02}:{:02}.{:03}", time.as_secs() / 60, time.as_secs() % 60, time.subsec_millis()),
        }
    }

    fn memory(&self, bytes: u64, otherwise: String) -> String {
        let in_unit = |(letter, size): (char, u64)| {
            format!("{:.*}{letter}", if bytes.is_multiple_of(size) { 0 } else { 2 }, bytes as f64 / size as f64)
        };
        self.unit.map_or(otherwise, in_unit)
    }

    fn peak_memory(&self) -> String {
        let peak = self.step.as_ref().and_then(|step| step.peak_memory_bytes).map(i64::unsigned_abs);
        peak.map(|bytes| self.memory(bytes, format!("{}K", bytes >> 10))).unwrap_or_default()
    }

    fn resources(&self) -> String {
        let job = self.job;
        let memory = if job.memory_bytes > 0 {
            format!(",mem={}", values::format_memory(job.memory_bytes))
        } else {
            String::new()
        };
        format!(
            "{}cpu={}{}{memory},node=1",
            self.of_job(|job| format!("billing={},", job.cpus)),
            self.cpus(),
            job.gpu_resource()
        )
    }
}

/// A title, a width that is negative for one that is set left, and a value.
pub(super) type Field = (&'static str, i32, fn(&Row) -> String);

const FIELDS: &[Field] = &[
    ("JobID", -12, |row| row.with_step(row.job.array_id())),
    ("JobIDRaw", -12, |row| row.with_step(row.job.number().to_string())),
    ("JobName", 10, |row| row.step.as_ref().map_or(row.job.name.as_str(), |step| step.name).into()),
    ("User", 9, |row| row.of_job(|job| job.user.clone())),
    ("UID", 6, |row| row.of_job(|job| job.uid.0.to_string())),
    ("Group", 9, |row| row.of_job(Job::group)),
    ("GID", 6, |row| row.of_job(|job| job.detail(|details| Some(details.gid.0)))),
    ("Partition", 10, |row| row.of_job(|job| job.queue.clone())),
    ("Account", 10, |row| row.job.tag_or("account", "")),
    ("AllocCPUS", 10, |row| row.cpus().to_string()),
    ("NCPUS", 10, |row| row.cpus().to_string()),
    ("ReqCPUS", 8, |row| row.cpus().to_string()),
    ("NNodes", 8, |_| "1".into()),
    ("ReqNodes", 8, |_| "1".into()),
    ("AllocNodes", 10, |row| u8::from(row.job.started_at().is_some()).to_string()),
    ("NTasks", 8, |row| row.step.as_ref().map(|step| step.tasks.to_string()).unwrap_or_default()),
    ("NodeList", 15, |row| if row.job.host().is_empty() { "None assigned" } else { row.job.host() }.into()),
    ("State", 10, |row| row.state_and_cause()),
    ("ExitCode", 8, |row| {
        let (code, signal) = row.step.as_ref().map_or(row.job.exit_code(), |step| exit_pair(step.outcome));
        format!("{code}:{signal}")
    }),
    ("DerivedExitCode", 15, |row| {
        let worst = row.job.course().steps.iter().map(|step| exit_pair(step.end.map(|end| end.outcome))).max();
        row.of_job(|_| format!("{}:{}", worst.unwrap_or_default().0, worst.unwrap_or_default().1))
    }),
    ("Reason", 22, |row| row.of_job(|job| if job.started_at().is_some() { "None" } else { job.reason }.into())),
    ("Submit", 19, |row| iso_time(row.step.as_ref().map_or(row.job.submitted_at, |step| step.started_at))),
    ("Eligible", 19, |row| time_or(row.step.as_ref().map(|step| step.started_at).or(row.job.eligible_at()), "Unknown")),
    ("Start", 19, |row| {
        let start = row.step.as_ref().map(|step| step.started_at).or(row.job.started_at());
        time_or(start, if row.job.course().ended_at.is_some() { "None" } else { "Unknown" })
    }),
    ("End", 19, |row| time_or(row.step.as_ref().map_or(row.job.course().ended_at, |step| step.ended_at), "Unknown")),
    ("Elapsed", 10, |row| long_duration(row.seconds())),
    ("ElapsedRaw", 10, |row| row.seconds().to_string()),
    ("Reserved", 10, |row| row.of_job(waited)),
    ("Planned", 10, |row| row.of_job(waited)),
    ("Timelimit", 10, |row| row.of_job(|job| job.time_limit(long_duration))),
    ("TimelimitRaw", 10, |row| row.of_job(|job| job.time_limit(|seconds| seconds.div_ceil(60).to_string()))),
    ("CPUTime", 10, |row| long_duration(row.seconds().saturating_mul(row.cpus().into()))),
    ("CPUTimeRAW", 10, |row| row.seconds().saturating_mul(row.cpus().into()).to_string()),
    ("TotalCPU", 10, |row| row.cpu_time()),
    ("MaxRSS", 10, |row| row.peak_memory()),
    ("ReqMem", 10, |row| {
        row.of_job(|job| {
            row.memory(
                job.memory_bytes,
                if job.memory_bytes > 0 { values::format_memory(job.memory_bytes) } else { "0M".into() },
            )
        })
    }),
    ("AllocTRES", 10, |row| if row.job.started_at().is_some() { row.resources() } else { String::new() }),
    ("ReqTRES", 10, |row| row.of_job(|_| row.resources())),
    ("Priority", 10, |row| row.of_job(|job| job.rank().to_string())),
    ("Restarts", 8, |row| row.of_job(|job| job.restarts.to_string())),
    ("QOS", 10, |row| row.of_job(|job| job.tag_or("qos", "normal"))),
    ("Comment", 14, |row| row.of_job(|job| job.tag_or("comment", ""))),
    ("WCKey", 10, |row| row.of_job(|job| job.tag_or("wckey", ""))),
    ("Constraints", 19, |row| row.of_job(|job| job.features().replace("(null)", ""))),
    ("WorkDir", 20, |row| row.of_job(|job| job.detail(|details| Some(details.folder.clone())))),
    ("StdOut", 20, |row| row.of_job(|job| job.detail(|details| details.output.clone()))),
    ("StdErr", 20, |row| row.of_job(|job| job.detail(|details| details.error.clone()))),
    ("Cluster", 10, |_| CLUSTER.into()),
];

/// Fields that scripts ask for, and that qyard leaves empty as it does not measure them.
const UNMEASURED: &str = "AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize ConsumedEnergy \
    ConsumedEnergyRaw Flags Layout MaxDiskRead MaxDiskWrite MaxPages MaxRSSNode MaxRSSTask MaxVMSize MaxVMSizeNode MinCPU ReqCPUFreq \
    Reservation SubmitLine Suspended SystemComment SystemCPU TRESUsageInAve TRESUsageInMax TRESUsageInTot TRESUsageOutTot UserCPU";

fn waited(job: &Job) -> String {
    long_duration(job.start().unwrap_or_else(Time::now).since(job.eligible_at().unwrap_or_else(Time::now)).as_secs())
}

pub(super) fn all_fields() -> impl Iterator<Item = Field> {
    FIELDS
        .iter()
        .copied()
        .chain(UNMEASURED.split(' ').map(|title| -> Field { (title, title.len().max(10) as i32, |_| String::new()) }))
}
