//! The durable records: what the core decides and the store keeps.

use crate::api::{Amendment, EventKind};
use crate::custody::{CustodyChange, CustodySnapshot};
use crate::{
    Allocation, Bytes, Condition, Environment, GroupId, HostId, JobId, Notice, Outcome, QueueId, Reason, Refusal, Run,
    Settings, ShepherdId, Spec, State, Tally, Tasks, Time, UserId,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub id: JobId,
    pub owner: UserId,
    pub group: GroupId,
    pub queue: QueueId,
    pub settings: Settings,
    /// Equal for jobs that run the same command, and so may be expected to take as long.
    pub fingerprint: i64,
    pub state: State,
    pub reason: Option<Reason>,
    pub tally: Tally,
    /// Suspended as a whole, so that no more of its tasks start.
    pub paused: bool,
    /// Held or suspended by an operator, which its owner cannot undo.
    pub locked: bool,
    /// Where it last went.
    pub host: HostId,
    pub submitted_at: Time,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    /// Of an array, the first of its worst.
    pub outcome: Option<Outcome>,
}

/// The parts of a new job that the core passes to the store unread.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Payload {
    pub key: Option<String>,
    pub spec: Spec,
    /// What lists show as the command.
    pub summary: String,
    pub environment: Environment,
    pub script: Option<Bytes>,
    /// One per task, each ended by a newline.
    pub lines: Option<Bytes>,
}

/// Neighbouring unfinished tasks of one job that stand alike. An untouched array is one span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub job: JobId,
    pub tasks: Tasks,
    /// Counts from 1. No attempt of a task is started twice.
    pub attempt: u32,
    /// How many of `--retries` are spent.
    pub failures: u32,
    pub place: Place,
    /// Of a task that is being ended so that it runs again.
    pub sequel: Option<Sequel>,
}

/// Where a requeued task goes once it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequel {
    Queue,
    Hold,
}

/// Spans are known by their last task, which stays put as tasks are taken from the front.
pub type SpanKey = (JobId, u32);

impl Span {
    pub fn key(&self) -> SpanKey {
        (self.job, self.tasks.last)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Held,
    Queued,
    /// The shepherd, or the host, may start it at any moment, or may have already.
    Granted(ShepherdId),
    Running {
        shepherd: ShepherdId,
        since: Time,
        suspended: bool,
        cancelling: bool,
    },
}

impl Place {
    pub fn shepherd(self) -> Option<ShepherdId> {
        match self {
            Self::Held | Self::Queued => None,
            Self::Granted(shepherd) | Self::Running { shepherd, .. } => Some(shepherd),
        }
    }

    pub fn state(self) -> State {
        match self {
            Self::Held => State::Held,
            Self::Queued | Self::Granted(_) => State::Queued,
            Self::Running { suspended: true, .. } => State::Suspended,
            Self::Running { .. } => State::Running,
        }
    }
}

/// The end of one attempt, or of a run of tasks that never left the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub job: JobId,
    pub tasks: Tasks,
    pub attempt: u32,
    pub outcome: Outcome,
    pub from: EndedFrom,
    pub host: HostId,
    pub started_at: Option<Time>,
    pub ended_at: Time,
    pub run: Option<Run>,
    /// A later attempt has taken its place.
    pub superseded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum EndedFrom {
    Hold,
    Queue,
    /// Only these use up their attempt number.
    Shepherd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dependency {
    /// Always an earlier job, so dependencies cannot form a cycle.
    pub on: JobId,
    /// One task's position, or `None` for the whole job.
    pub task: Option<u32>,
    pub condition: Condition,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Submitted(Box<Job>, Box<Payload>),
    Job(Box<Job>),
    Amended(JobId, Box<Amendment>),
    Span(Span),
    SpanGone(SpanKey),
    Ended(Ending),
    /// What a shepherd books whenever it holds a task; `None` once it is gone.
    Booking(ShepherdId, Option<Box<Allocation>>),
    /// The ending no longer stands, for its tasks are to run again.
    Reopened(Ending),
    Dependency {
        job: JobId,
        dependency: Dependency,
        met: bool,
    },
    DependenciesCleared(JobId),
    Event {
        job: JobId,
        at: Time,
        kind: EventKind,
        tasks: Option<Tasks>,
        detail: Option<String>,
    },
    /// Since when no destination of its pipe has taken the job; `None` once that is over.
    Unrouted(JobId, Option<Time>),
    Notice(Notice),
    Custody(CustodyChange),
}

/// Everything unfinished, from which a core is rebuilt.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub last_job: i64,
    pub jobs: Vec<Job>,
    pub spans: Vec<Span>,
    pub bookings: Vec<(ShepherdId, Allocation)>,
    pub unmet: Vec<(JobId, Dependency)>,
    pub unrouted: Vec<(JobId, Time)>,
    pub custody: CustodySnapshot,
}

/// Some tasks of one job, as a command selects them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub job: JobId,
    /// Ascending and apart. Only `Tasks::ALL` means the job as a whole.
    pub tasks: Vec<Tasks>,
    /// Picked by its own id, so it is an error if the command does not apply to it.
    pub named: bool,
}

impl Scope {
    pub fn whole(job: JobId, named: bool) -> Self {
        Self { job, tasks: vec![Tasks::ALL], named }
    }

    pub fn is_whole(&self) -> bool {
        self.tasks == [Tasks::ALL]
    }
}

/// Indexed look-ups into what has left the core's memory. Answers reflect every change that has
/// been taken from the core, committed or not.
pub trait History {
    fn job(&self, job: JobId) -> Result<Option<Job>, Refusal>;
    fn spec(&self, job: JobId) -> Result<Spec, Refusal>;
    /// Up to `limit` standing endings in one of `states` that touch `tasks`, in order.
    fn endings(&self, job: JobId, tasks: Tasks, states: &[State], limit: usize) -> Result<Vec<Ending>, Refusal>;
    /// What `job` depends on and has not been given.
    fn unmet(&self, job: JobId) -> Result<Vec<Dependency>, Refusal>;
    /// The jobs with an unmet dependency on `job`.
    fn dependents(&self, job: JobId) -> Result<Vec<JobId>, Refusal>;
}
