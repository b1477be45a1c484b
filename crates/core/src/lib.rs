//! All of qyard's policy, as a deterministic state machine.
//!
//! Inputs are method calls that carry the time. Out come [`Change`]s, to be made durable, and
//! [`Effect`]s, to be carried out only once every earlier change is. There is no clock, file,
//! socket or thread here. After any batch of inputs, call [`Core::advance`].

mod admission;
mod ahead;
mod arena;
mod backfill;
mod by_id;
mod caps;
mod configure;
mod control;
mod dependencies;
mod forecast;
mod gpus;
mod guests;
mod home;
mod invariants;
mod jobs;
mod lanes;
mod lineup;
mod modify;
mod pool;
mod ready;
mod reports;
mod restore;
mod retry;
mod routing;
mod schedule;
mod signals;
mod spans;
mod users;
mod why;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::api::ControlResult;
use qyard_model::config::Config;
use qyard_model::custody::{Offer, ToHome, ToHost};
use qyard_model::ledger::{Change, History, Job, Span, SpanKey};
use qyard_model::shepherd::{AttemptId, Order};
use qyard_model::{Allocation, GroupId, HostId, JobId, QueueId, Refusal, ShepherdId, Time, UserId};

use arena::PerArena;
pub use control::Command;
pub use guests::{StageInFailure, Visitor};
pub use jobs::NewJob;
pub use modify::Modification;
pub use reports::Fate;
pub use users::{Actor, Bar};

/// Pairs a command with its answer, which may have to wait for a shepherd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Start a shepherd with an empty journal. Unlike the others, do this before the commit: a
    /// durable grant must never name a shepherd that has no journal.
    Hire(ShepherdId),
    Grant(Award),
    Order(ShepherdId, Order),
    /// All that its journal says is durable, so the journal can go.
    Forget(ShepherdId),
    Answer(Ticket, ControlResult),
    /// Find out which GPUs work from outside the queue is using, and tell `Core::gpus_probed`.
    ProbeGpus,
    /// Look the user up, for as long as it takes, and tell `Core::introduce`.
    LookUp(UserId),
    /// Keep a connection to the host, and tell `Core::hear_host` and `Core::host_lost_contact` of it.
    Dial(HostId),
    /// With the job on the terms that the host is to give it. Its stored parts are still to be added.
    Offer(HostId, Box<Offer>, Box<Job>),
    /// These two are dropped if there is no connection.
    ToHost(HostId, ToHost),
    ToHome(HostId, ToHome),
    /// Fetch the guest's files, and tell `Core::staged_in`.
    StageIn(JobId),
    /// The guest was cancelled, so give its parcel up if it cannot be delivered at the next try.
    StopTrying(JobId),
    /// The host wants to be drained, for this reason.
    Drain(HostId, String),
}

/// An `Order::Grant`, less what has to be read from the store and the configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Award {
    pub shepherd: ShepherdId,
    pub first: AttemptId,
    pub count: u32,
    pub allocation: Allocation,
    pub time_limit: Option<Duration>,
    pub queue: QueueId,
    pub owner: UserId,
    pub group: GroupId,
}

pub struct Core {
    config: Arc<Config>,

    users: users::Users,
    routes: routing::Routes,
    home: home::Home,
    guests: guests::Guests,
    /// How many jobs hold a reservation for each thing that the host is short of.
    depth: usize,
    /// The host with nothing running.
    whole: pool::Pool,
    gpu_watch: gpus::GpuWatch,
    /// Those that the last pass made.
    reservations: PerArena<Vec<backfill::Reservation>>,
    /// While set, nothing new starts.
    halted: bool,
    signals_since: Option<Time>,
    /// How much short work a shepherd is granted ahead, so that it never waits for a commit.
    horizon: Duration,

    last_job: i64,
    /// Unfinished jobs, and finished ones until their changes are taken.
    jobs: by_id::ById<JobId, Box<jobs::Entry>>,
    /// How many of them are guests.
    guest_jobs: usize,
    spans: BTreeMap<SpanKey, Span>,
    queued: BTreeSet<SpanKey>,
    ready: PerArena<ready::Ready>,
    /// How many jobs of each queue wait for nothing but room on this host.
    listed: BTreeMap<QueueId, u32>,
    start_times: BTreeSet<(Time, JobId)>,
    dependencies: dependencies::Unmet,
    lanes: lanes::Lanes,
    /// When surplus idle shepherds are next let go.
    retire_at: Option<Time>,
    parked: Vec<control::Parked>,

    changes: Vec<Change>,
    /// Jobs and spans change many times in a batch, and are written once.
    dirty_jobs: BTreeSet<JobId>,
    dirty_spans: BTreeSet<SpanKey>,
    effects: Vec<Effect>,
}

/// The most that a driver gives a core before it commits. On a busy head, a larger batch rewrites the same pages less often.
pub const INPUTS_PER_TURN: usize = 16_384;
const MIN_HORIZON: Duration = Duration::from_millis(50);

impl Core {
    /// Acts on the inputs so far and on the passing of time.
    pub fn advance(&mut self, now: Time, history: &dyn History) -> Result<(), Refusal> {
        self.resume_parked(now, history)?;
        self.reach_start_times(now);
        self.route(now, history);
        self.tend_consignments(now);
        self.forward(now);
        self.spread(now);
        self.schedule(now);
        self.tend_guests(now);
        Ok(())
    }

    /// Whether `advance` may consult its `History`, which must then be up to date.
    pub fn needs_history(&self) -> bool {
        !self.parked.is_empty() || self.routes.deadline().is_some()
    }

    /// When `advance` is next due if no input comes.
    pub fn next_deadline(&self) -> Option<Time> {
        self.start_times
            .first()
            .map(|(at, _)| *at)
            .into_iter()
            .chain(self.lanes.next_stall())
            .chain(self.retire_at)
            .chain(self.routes.deadline())
            .chain(self.gpu_watch.ask_at)
            .chain(self.home_deadline())
            .chain(self.guests.deadline())
            .min()
    }

    pub fn set_backfill_depth(&mut self, depth: std::num::NonZeroUsize) {
        self.depth = depth.get();
    }

    /// A slower disk needs more work granted ahead.
    pub fn observe_commit(&mut self, took: Duration) {
        self.horizon = ((self.horizon * 7 + took * 10) / 8).max(MIN_HORIZON);
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        let mut changes = std::mem::take(&mut self.changes);
        // A new job is written once, as it stands now.
        let mut is_written = BTreeSet::new();
        for change in &mut changes {
            if let Change::Submitted(job, _) = change {
                **job = self.jobs[&job.id].job.clone();
                is_written.insert(job.id);
            }
        }
        self.take_home_changes(&mut changes);
        self.guests.take_changes(&mut changes);
        for key in std::mem::take(&mut self.dirty_spans) {
            changes.push(self.spans.get(&key).map_or(Change::SpanGone(key), |span| Change::Span(*span)));
        }
        for id in std::mem::take(&mut self.dirty_jobs) {
            let job = &self.jobs[&id].job;
            changes.extend((!is_written.contains(&id)).then(|| Change::Job(Box::new(job.clone()))));
            if job.state.is_final() {
                self.jobs.remove(&id);
                self.guest_jobs -= usize::from(id.is_guest());
            }
        }
        by_id::shrink_if_sparse(&mut self.jobs);
        changes
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn cpus_in_use(&self) -> u32 {
        (self.whole.cpus - self.lanes.free.cpus) as u32
    }

    /// Of its own.
    pub fn unfinished_jobs(&self) -> usize {
        self.jobs.len() - self.guest_jobs
    }

    /// Whether a shepherd has yet to answer a recall.
    pub fn is_recalling(&self) -> bool {
        self.lanes.local().any(|(_, lane)| lane.recalling)
    }
}
