//! Where a job stands, in the words that users see.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantNames};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr, VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Held,
    /// For a dependency or a start time.
    Waiting,
    /// Only for free resources or its turn.
    Queued,
    /// In a pipe queue.
    Routing,
    Running,
    Suspended,
    /// Its files are being copied to or from the host that runs it.
    Staging,
    Succeeded,
    Failed,
    Cancelled,
}

impl State {
    pub const NAMES: &[&str] = <Self as VariantNames>::VARIANTS;
    pub const FINAL: [Self; 3] = [Self::Succeeded, Self::Failed, Self::Cancelled];

    pub fn is_final(self) -> bool {
        Self::FINAL.contains(&self)
    }
}

/// Why a job waits, or why it ended other than by its own doing.
///
/// Shepherds' journals hold these by number: add new ones at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Dependency,
    StartTime,
    /// It asks for more than the daemon now has.
    TooLarge,
    TimeLimit,
    Cancelled,
    DependencyFailed,
    StartFailed,
    /// The machine restarted, or was declared gone, while the job was, or may have been, running.
    HostLost,
    /// The process that supervised the job was killed.
    ShepherdLost,
    /// Its record in the store cannot be read.
    Damaged,
    MemoryLimit,
    CpuLimit,
    ProcessLimit,
    FileSizeLimit,
    /// It printed more than the daemon keeps for one user.
    OutputLimit,
    PrologueFailed,
    /// No destination of its pipe took it in time.
    Unroutable,
    /// A host that has tasks of it is silent. They may still be running, so they start nowhere else.
    OutOfContact,
    /// Of a guest: given back to its home unstarted.
    Returned,
    StageInFailed,
    /// Its files could not be brought back, and are kept on the host that ran it.
    NotDelivered,
    /// It was ended so that it could be queued again.
    Requeued,
}

/// How many of a job's tasks are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub held: u32,
    pub queued: u32,
    pub running: u32,
    pub suspended: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
}

impl Tally {
    pub fn of(&mut self, state: State) -> &mut u32 {
        match state {
            State::Held => &mut self.held,
            State::Waiting | State::Queued | State::Routing => &mut self.queued,
            State::Running | State::Staging => &mut self.running,
            State::Suspended => &mut self.suspended,
            State::Succeeded => &mut self.succeeded,
            State::Failed => &mut self.failed,
            State::Cancelled => &mut self.cancelled,
        }
    }

    pub fn finished(&self) -> u64 {
        [self.succeeded, self.failed, self.cancelled].into_iter().map(u64::from).sum()
    }

    pub fn unfinished(&self) -> u64 {
        [self.held, self.queued, self.running, self.suspended].into_iter().map(u64::from).sum()
    }

    pub fn total(&self) -> u64 {
        self.finished() + self.unfinished()
    }

    /// The one state that speaks for all of the tasks.
    pub fn state(&self) -> State {
        let by_precedence = [
            (self.running, State::Running),
            (self.suspended, State::Suspended),
            (self.queued, State::Queued),
            (self.held, State::Held),
            (self.failed, State::Failed),
            (self.cancelled, State::Cancelled),
        ];
        by_precedence.into_iter().find(|(count, _)| *count > 0).map_or(State::Succeeded, |(_, state)| state)
    }
}

/// `3 running, 90 succeeded, 7 failed`.
impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        use State::*;
        let mut tally = *self;
        let counts =
            [Running, Suspended, Queued, Held, Succeeded, Failed, Cancelled].map(|state| (*tally.of(state), state));
        let parts: Vec<_> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}")).collect();
        f.write_str(&parts.join(", "))
    }
}
