//! A job's way in and out: admission, its state as a whole, and its end.

use std::cmp::Reverse;
use std::sync::Arc;

use qyard_model::api::EventKind;
use qyard_model::custody::Stage;
use qyard_model::ledger::{Change, Dependency, EndedFrom, Ending, History, Job, Payload, Place, Sequel, Span};
use qyard_model::{
    Account, Channel, GroupId, HostId, Indices, JobId, MailEvent, Notice, Outcome, QueueId, Reason, Refusal, Run,
    Settings, State, Tally, Tasks, Time, limits,
};

use crate::Core;
use crate::admission::Entrant;
use crate::arena::Arena;
use crate::caps::Party;
use crate::dependencies::Verdict;
use crate::lineup::{Age, Rank};

pub struct NewJob {
    pub owner: Arc<Account>,
    pub group: GroupId,
    pub queue: QueueId,
    pub settings: Settings,
    pub fingerprint: i64,
    pub hold: bool,
    pub dependencies: Vec<Dependency>,
    pub payload: Payload,
}

pub(crate) struct Entry {
    pub(crate) job: Job,
    /// Its start time is yet to come.
    pub(crate) deferred: bool,
    /// How many commands wait for its grants to come back. Until then it gets no more.
    pub(crate) parked: u32,
    pub(crate) is_listed: bool,
    /// Toward the limits on unfinished jobs.
    pub(crate) is_counted: bool,
    /// Its start is no news any more.
    pub(crate) has_begun: bool,
    /// Shepherds report in any order, so the last to report need not be the last to end.
    latest_end: Time,
}

type Assessment = (JobId, Party, Settings, Vec<(Dependency, Verdict)>);

impl Core {
    /// The id that the job would get, if it would be taken.
    pub fn try_submit(&self, new: &NewJob, history: &dyn History) -> Result<JobId, Refusal> {
        self.assess(new, history).map(|(id, ..)| id)
    }

    fn assess(&self, new: &NewJob, history: &dyn History) -> Result<Assessment, Refusal> {
        let party = Party { queue: new.queue, owner: new.owner.user, group: new.group, is_guest: false };
        let (account, amounts) = (Some(&*new.owner), new.payload.spec.amounts(&new.settings));
        let settings = self.enter(
            new.queue,
            &Entrant { party, is_counted: false, account, settings: &new.settings, amounts, may_pass_maximums: false },
        )?;
        let id = JobId(self.last_job + 1);
        // Or such arrays could use up the ids of all other jobs.
        if new.payload.spec.further_numbers() > 0 && id.0 > JobId::MAX.0 / 2 {
            return Err(Refusal::conflict("this store has too few job numbers left to give each task one"));
        }
        Ok((id, party, settings, self.judge(id, &new.dependencies, history)?))
    }

    pub fn submit(&mut self, now: Time, new: NewJob, history: &dyn History) -> Result<JobId, Refusal> {
        let (id, party, settings, verdicts) = self.assess(&new, history)?;
        self.last_job = id.0 + i64::from(new.payload.spec.further_numbers());
        let job = new_job(now, id, party, settings, new.fingerprint);
        let tasks = Tasks { first: 0, last: new.payload.spec.array.as_ref().map_or(1, Indices::count) - 1 };
        self.changes.push(Change::Submitted(Box::new(job.clone()), Box::new(new.payload)));
        self.introduce(now, new.owner);
        self.admit(now, job);
        let place = if new.hold { Place::Held } else { Place::Queued };
        self.put_span(Span { job: id, tasks, attempt: 1, failures: 0, place, sequel: None });
        if new.hold {
            self.note(now, id, EventKind::Held, None, None);
        }
        self.depend(now, id, verdicts);
        self.touch(now, id);
        Ok(id)
    }

    /// Ends all that has not started of a job whose stored command cannot be read, in place of
    /// sending the grant of `granted`.
    pub fn fail_damaged(&mut self, now: Time, job: JobId, granted: Tasks) {
        if self.jobs.contains_key(&job) {
            for (span, part) in self.spans_within(job, granted).collect::<Vec<_>>() {
                self.move_tasks(span.key(), part, Place::Queued);
            }
            self.end_unstarted(now, job, Tasks::ALL, Reason::Damaged);
            self.touch(now, job);
        }
    }

    pub(crate) fn admit(&mut self, now: Time, job: Job) {
        let (id, latest_end, has_begun) = (job.id, job.submitted_at, job.started_at.is_some() && !job.state.is_final());
        let entry =
            Entry { job, deferred: false, parked: 0, is_listed: false, is_counted: false, has_begun, latest_end };
        self.guest_jobs += usize::from(self.jobs.insert(id, Box::new(entry)).is_none() && id.is_guest());
        self.defer(now, id);
    }

    pub(crate) fn entry_mut(&mut self, job: JobId) -> &mut Entry {
        self.jobs.get_mut(&job).expect("the job is in memory")
    }

    pub(crate) fn note(&mut self, at: Time, job: JobId, kind: EventKind, tasks: Option<Tasks>, detail: Option<String>) {
        self.changes.push(Change::Event { job, at, kind, tasks, detail });
    }

    pub(crate) fn defer(&mut self, now: Time, job: JobId) {
        let entry = self.entry_mut(job);
        if let Some(at) = entry.job.settings.start_at.filter(|at| *at > now) {
            entry.deferred = true;
            self.start_times.insert((at, job));
        }
    }

    pub(crate) fn undefer(&mut self, job: JobId) {
        let entry = self.entry_mut(job);
        entry.deferred = false;
        if let Some(at) = entry.job.settings.start_at {
            self.start_times.remove(&(at, job));
        }
    }

    pub(crate) fn reach_start_times(&mut self, now: Time) {
        while let Some(&(_, job)) = self.start_times.first().filter(|(at, _)| *at <= now) {
            self.undefer(job);
            self.touch(now, job);
        }
    }

    /// Ends the held and queued tasks among `tasks`, and says whether there were any.
    pub(crate) fn end_unstarted(&mut self, now: Time, job: JobId, tasks: Tasks, reason: Reason) -> bool {
        let unstarted: Vec<_> =
            self.spans_within(job, tasks).filter(|(span, _)| span.place.shepherd().is_none()).collect();
        for (span, part) in &unstarted {
            let span = self.take_tasks(span.key(), *part);
            self.end(span, Outcome::without_exit(reason), None, now);
        }
        !unstarted.is_empty()
    }

    /// Records the end of tasks that were just taken, or queues their next attempt.
    pub(crate) fn end(&mut self, span: Span, outcome: Outcome, run: Option<(Time, Run)>, ended_at: Time) {
        let (from, since) = match span.place {
            Place::Held => (EndedFrom::Hold, None),
            Place::Queued => (EndedFrom::Queue, None),
            Place::Granted(_) => (EndedFrom::Shepherd, None),
            Place::Running { since, .. } => (EndedFrom::Shepherd, Some(since)),
        };
        let host = span
            .place
            .shepherd()
            .and_then(|lane| self.lanes.custody(lane))
            .map_or(HostId::HERE, |custody| custody.host);
        let Entry { job, latest_end, .. } = self.entry_mut(span.job);
        *latest_end = ended_at.max(*latest_end);
        let is_cut_short = span.sequel.is_some() && outcome.reason == Some(Reason::Cancelled);
        let outcome = if is_cut_short { Outcome { reason: Some(Reason::Requeued), ..outcome } } else { outcome };
        let state = outcome.state();
        let is_unwanted = matches!(span.place, Place::Running { cancelling: true, .. });
        let may_retry = from == EndedFrom::Shepherd && !is_unwanted && span.failures < job.settings.retries;
        let asks_for_more = !is_unwanted && span.attempt <= limits::RETRIES && job.settings.requeue_on.covers(outcome);
        let is_requeued = span.sequel.is_some() || asks_for_more;
        let superseded = is_requeued || (state == State::Failed && may_retry);
        let started_at = run.map(|(at, _)| at).or(since);
        if from == EndedFrom::Shepherd {
            note_host(job, host);
        }
        job.started_at = job.started_at.into_iter().chain(started_at).min();
        if superseded {
            self.put_span(Span {
                attempt: span.attempt + 1,
                failures: span.failures + u32::from(!is_requeued),
                place: if span.sequel == Some(Sequel::Hold) { Place::Held } else { Place::Queued },
                sequel: None,
                ..span
            });
            self.forget_start_of_single(span.job);
        } else {
            *job.tally.of(state) += span.tasks.count();
            if job.outcome.is_none_or(|known| severity(known) < severity(outcome)) {
                job.outcome = Some(outcome);
            }
            self.dependencies.tasks_ended(span.job, span.tasks, state == State::Succeeded);
        }
        let Span { job, tasks, attempt, .. } = span;
        let run = run.map(|(_, run)| run);
        let ending = Ending { job, tasks, attempt, outcome, from, host, started_at, ended_at, run, superseded };
        self.changes.push(Change::Ended(ending));
        if span.place.shepherd().is_none_or(qyard_model::ShepherdId::is_local) {
            self.ended_here(&ending);
        }
    }

    /// A plain job's start is that of its latest attempt; an array's is that of its first task.
    pub(crate) fn forget_start_of_single(&mut self, job: JobId) {
        let job = &mut self.entry_mut(job).job;
        if job.tally.total() == 1 {
            (job.started_at, job.host) = (None, HostId::HERE);
        }
    }

    /// Brings a changed job up to date, and with it every job that its end settles.
    pub(crate) fn touch(&mut self, now: Time, job: JobId) {
        // A loop and not recursion: a chain of dependents can be as long as the queue.
        let mut next = Some(job);
        while let Some(job) = next {
            self.dirty_jobs.insert(job);
            self.refresh(job);
            self.notify(job);
            let entry = self.entry_mut(job);
            if entry.job.state.is_final() && entry.job.ended_at.is_none() {
                entry.job.ended_at = Some(entry.latest_end);
                entry.job.paused = false;
                let succeeded = entry.job.state == State::Succeeded;
                self.undefer(job);
                self.renew_offers(job);
                self.dependencies.job_ended(job, succeeded);
            }
            next = self.settle_next_dependency(now);
        }
    }

    /// Once when the first task starts, and once when the last has ended.
    fn notify(&mut self, id: JobId) {
        let Entry { job, has_begun, .. } = self.entry_mut(id);
        let (notify, state) = (job.settings.notify, job.state);
        let begins = job.started_at.is_some() && !std::mem::replace(has_begun, true);
        let ends = state.is_final() && job.ended_at.is_none();
        let is_end_mailed = notify.mails_on(MailEvent::End)
            || (notify.mails_on(MailEvent::Fail) && state != State::Succeeded)
            || (matches!(job.reason, Some(Reason::Unroutable | Reason::NotDelivered)) && !id.is_guest());
        if begins {
            self.dependencies.job_started(id);
        }
        let notices = [
            (begins && notify.mails_on(MailEvent::Start), Channel::Mail, State::Running),
            (ends && is_end_mailed, Channel::Mail, state),
            (ends && notify.has_command(), Channel::Command, state),
        ];
        let due = notices.into_iter().filter(|(is_due, ..)| *is_due);
        self.changes.extend(due.map(|(_, channel, state)| Change::Notice(Notice { job: id, channel, state })));
    }

    /// Whether the job's queued tasks may be granted, leaving aside how many run at once.
    pub(crate) fn is_eligible(&self, entry: &Entry) -> bool {
        !entry.deferred
            && !entry.job.paused
            && entry.parked == 0
            && !self.dependencies.blocks(entry.job.id)
            && self.guests.may_start(entry.job.id)
    }

    /// Whether a further task of the job may be given a lane.
    pub(crate) fn wants_a_lane(&self, entry: &Entry) -> bool {
        let (id, at_once) = (entry.job.id, entry.job.settings.at_once);
        self.is_eligible(entry)
            && self.first_queued(id).is_some()
            && at_once.is_none_or(|at_once| self.lanes.holding(id).nth(at_once as usize - 1).is_none())
    }

    /// Derives the job's state and its place among the ready jobs.
    pub(crate) fn refresh(&mut self, id: JobId) {
        let entry = &self.jobs[&id];
        let (state, reason) = self.state_of(entry);
        let reason = self.home.silent_lane(id).filter(|_| !state.is_final()).map(|_| Reason::OutOfContact).or(reason);
        let is_ready = self.wants_a_lane(entry)
            && self.pipe_of(&entry.job).is_none()
            && self.misfit(Party::of(&entry.job), &entry.job.settings.demand).is_none();
        let job = &mut self.entry_mut(id).job;
        (job.state, job.reason) = (state, reason);
        self.list(id, is_ready);
        self.count(id, !state.is_final());
        self.guests.attend_to(id);
        let job = &self.jobs[&id].job;
        if self.is_forwarded(job) {
            self.review_forwarding(id);
        } else if self.is_passing_through(job) {
            self.routes.try_soon(id);
        } else {
            self.stop_routing(id);
        }
    }

    /// A job must be counted out before its queue changes.
    pub(crate) fn count(&mut self, id: JobId, is_unfinished: bool) {
        let entry = self.jobs.get_mut(&id).expect("the job is in memory");
        if std::mem::replace(&mut entry.is_counted, is_unfinished) != is_unfinished {
            self.lanes.tabs.count_job(Party::of(&entry.job), if is_unfinished { 1 } else { -1 });
            self.routes.may_have_room |= !is_unfinished;
        }
    }

    pub(crate) fn rank(&self, job: &Job) -> Rank {
        let queue_priority = self.config.queues.get(&job.queue).map_or(0, |queue| queue.priority);
        Rank { line: (Reverse(queue_priority), job.owner), turn: (Reverse(job.settings.priority), Age::of(job.id)) }
    }

    /// A job must be taken off the list before its queue, priority or demand changes.
    pub(crate) fn list(&mut self, id: JobId, is_ready: bool) {
        if std::mem::replace(&mut self.entry_mut(id).is_listed, is_ready) != is_ready {
            let job = &self.jobs[&id].job;
            let (arena, shape, rank) = (self.arena(job.queue), self.shape(job), self.rank(job));
            if arena == Arena::Local {
                let count = self.listed.entry(job.queue).or_default();
                *count = if is_ready { *count + 1 } else { *count - 1 };
            }
            self.ready[arena].set(&shape, rank, is_ready);
        }
    }

    fn state_of(&self, entry: &Entry) -> (State, Option<Reason>) {
        let job = &entry.job;
        let stage =
            self.lanes.holding(job.id).next().and_then(|lane| self.lanes.custody(lane)).map(|custody| custody.stage);
        let is_routing = || match self.pipe_of(job) {
            Some(pipe) if pipe.forwarding.is_none() => !(pipe.keeps_until_start_time && entry.deferred),
            Some(_) => {
                let is_at_home = self.first_queued(job.id).is_some() || stage == Some(Stage::Offered);
                is_at_home && !entry.deferred && !self.dependencies.blocks(job.id)
            }
            None => false,
        };
        match job.tally.state() {
            state if state.is_final() => (state, job.outcome.and_then(|outcome| outcome.reason)),
            _ if job.tally.total() == 1 && matches!(stage, Some(Stage::StagingIn | Stage::StagingOut)) => {
                (State::Staging, None)
            }
            // Tasks too short to be reported as started are running all the same.
            State::Queued if job.started_at.is_some() && self.lanes.holding(job.id).next().is_some() => {
                (State::Running, None)
            }
            State::Queued if job.paused => (State::Suspended, None),
            State::Queued if is_routing() => (State::Routing, None),
            State::Queued if self.dependencies.blocks(job.id) => (State::Waiting, Some(Reason::Dependency)),
            State::Queued if entry.deferred => (State::Waiting, Some(Reason::StartTime)),
            State::Queued if self.misfit(Party::of(job), &job.settings.demand).is_some() => {
                (State::Waiting, Some(Reason::TooLarge))
            }
            state => (state, None),
        }
    }
}

fn severity(outcome: Outcome) -> u8 {
    match outcome.state() {
        State::Failed => 2,
        State::Cancelled => 1,
        _ => 0,
    }
}

pub(crate) fn new_job(now: Time, id: JobId, party: Party, settings: Settings, fingerprint: i64) -> Job {
    Job {
        id,
        owner: party.owner,
        group: party.group,
        queue: party.queue,
        settings,
        fingerprint,
        state: State::Queued,
        reason: None,
        tally: Tally::default(),
        paused: false,
        locked: false,
        host: HostId::HERE,
        submitted_at: now,
        started_at: None,
        ended_at: None,
        outcome: None,
    }
}

/// Call it before the job is marked as started.
pub(crate) fn note_host(job: &mut Job, host: HostId) {
    let is_only = job.started_at.is_none() || job.host == host;
    job.host = if is_only { host } else { HostId::SEVERAL };
}
