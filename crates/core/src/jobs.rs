//! A job's way in and out: admission, its state as a whole, and its end.

use qyard_model::api::EventKind;
use qyard_model::ledger::{Change, Dependency, EndedFrom, Ending, History, Job, Payload, Place, Span};

use qyard_model::{
    Demand, Indices, JobId, Outcome, QueueId, Reason, Refusal, Run, Settings, State, Tally, Tasks, Time, UserId,
};

use crate::Core;
use crate::ready::Rank;

pub struct NewJob {
    pub owner: UserId,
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
    /// Shepherds report in any order, so the last to report need not be the last to end.
    latest_end: Time,
}

impl Core {
    pub fn submit(&mut self, now: Time, new: NewJob, history: &dyn History) -> Result<JobId, Refusal> {
        self.check_fits(&new.settings)?;
        let id = JobId(self.last_job + 1);
        let verdicts = self.judge(id, &new.dependencies, history)?;
        self.last_job = id.0;
        let job = Job {
            id,
            owner: new.owner,
            queue: new.queue,
            settings: new.settings,
            fingerprint: new.fingerprint,
            state: State::Queued,
            reason: None,
            tally: Tally::default(),
            paused: false,
            submitted_at: now,
            started_at: None,
            ended_at: None,
            outcome: None,
        };
        let tasks = Tasks { first: 0, last: new.payload.spec.array.as_ref().map_or(1, Indices::count) - 1 };
        self.changes.push(Change::Submitted(Box::new(job.clone()), Box::new(new.payload)));
        self.admit(now, job);
        let place = if new.hold { Place::Held } else { Place::Queued };
        self.put_span(Span { job: id, tasks, attempt: 1, failures: 0, place });
        if new.hold {
            self.note(now, id, EventKind::Held, None);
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

    /// Why the demand can never be met here. A daemon with no CPUs only keeps jobs, and takes any.
    pub(crate) fn misfit(&self, demand: &Demand) -> Option<String> {
        let is_plain_fit = !demand.has_extras() && demand.cpus <= self.whole.capacity.cpus;
        if is_plain_fit || self.whole.capacity.cpus == 0 { None } else { self.whole.misfit(demand) }
    }

    pub(crate) fn check_fits(&self, settings: &Settings) -> Result<(), Refusal> {
        self.misfit(&settings.demand).map_or(Ok(()), |misfit| Err(Refusal::invalid(format!("the job {misfit}"))))
    }

    pub(crate) fn admit(&mut self, now: Time, job: Job) {
        let (id, latest_end) = (job.id, job.submitted_at);
        self.jobs.insert(id, Box::new(Entry { job, deferred: false, parked: 0, is_listed: false, latest_end }));
        self.defer(now, id);
    }

    pub(crate) fn entry_mut(&mut self, job: JobId) -> &mut Entry {
        self.jobs.get_mut(&job).expect("the job is in memory")
    }

    pub(crate) fn note(&mut self, at: Time, job: JobId, kind: EventKind, tasks: Option<Tasks>) {
        self.changes.push(Change::Event { job, at, kind, tasks });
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
        let Entry { job, latest_end, .. } = self.entry_mut(span.job);
        *latest_end = ended_at.max(*latest_end);
        let state = outcome.state();
        let is_unwanted = matches!(span.place, Place::Running { cancelling: true, .. });
        let may_retry = from == EndedFrom::Shepherd && !is_unwanted && span.failures < job.settings.retries;
        let superseded = state == State::Failed && may_retry;
        let started_at = run.map(|(at, _)| at).or(since);
        job.started_at = job.started_at.into_iter().chain(started_at).min();
        if superseded {
            self.put_span(Span {
                attempt: span.attempt + 1,
                failures: span.failures + 1,
                place: Place::Queued,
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
        self.changes.push(Change::Ended(Ending {
            job,
            tasks,
            attempt,
            outcome,
            from,
            started_at,
            ended_at,
            run,
            superseded,
        }));
    }

    /// A plain job's start is that of its latest attempt; an array's is that of its first task.
    pub(crate) fn forget_start_of_single(&mut self, job: JobId) {
        let job = &mut self.entry_mut(job).job;
        if job.tally.total() == 1 {
            job.started_at = None;
        }
    }

    /// Brings a changed job up to date, and with it every job that its end settles.
    pub(crate) fn touch(&mut self, now: Time, job: JobId) {
        // A loop and not recursion: a chain of dependents can be as long as the queue.
        let mut next = Some(job);
        while let Some(job) = next {
            self.dirty_jobs.insert(job);
            self.refresh(job);
            let entry = self.entry_mut(job);
            if entry.job.state.is_final() && entry.job.ended_at.is_none() {
                entry.job.ended_at = Some(entry.latest_end);
                entry.job.paused = false;
                let succeeded = entry.job.state == State::Succeeded;
                self.undefer(job);
                self.dependencies.job_ended(job, succeeded);
            }
            next = self.settle_next_dependency(now);
        }
    }

    /// Whether the job's queued tasks may be granted, leaving aside how many run at once.
    pub(crate) fn is_eligible(&self, entry: &Entry) -> bool {
        !entry.deferred && !entry.job.paused && entry.parked == 0 && !self.dependencies.blocks(entry.job.id)
    }

    /// Derives the job's state and its place among the ready jobs.
    pub(crate) fn refresh(&mut self, id: JobId) {
        let entry = &self.jobs[&id];
        let (state, reason) = self.state_of(entry);
        let is_ready = self.is_eligible(entry)
            && self.first_queued(id).is_some()
            && self.misfit(&entry.job.settings.demand).is_none()
            && entry
                .job
                .settings
                .at_once
                .is_none_or(|at_once| self.lanes.holding(id).nth(at_once as usize - 1).is_none());
        let job = &mut self.entry_mut(id).job;
        (job.state, job.reason) = (state, reason);
        self.list(id, is_ready);
    }

    /// A job must be taken off the list before its priority or demand changes.
    pub(crate) fn list(&mut self, id: JobId, is_ready: bool) {
        let entry = self.jobs.get_mut(&id).expect("the job is in memory");
        if std::mem::replace(&mut entry.is_listed, is_ready) != is_ready {
            self.ready.set(&entry.job.settings.demand, rank(&entry.job), is_ready);
        }
    }

    fn state_of(&self, entry: &Entry) -> (State, Option<Reason>) {
        let job = &entry.job;
        match job.tally.state() {
            state if state.is_final() => (state, job.outcome.and_then(|outcome| outcome.reason)),
            // Tasks too short to be reported as started are running all the same.
            State::Queued if job.started_at.is_some() && self.lanes.holding(job.id).next().is_some() => {
                (State::Running, None)
            }
            State::Queued if job.paused => (State::Suspended, None),
            State::Queued if self.dependencies.blocks(job.id) => (State::Waiting, Some(Reason::Dependency)),
            State::Queued if entry.deferred => (State::Waiting, Some(Reason::StartTime)),
            State::Queued if self.misfit(&job.settings.demand).is_some() => (State::Waiting, Some(Reason::TooLarge)),
            state => (state, None),
        }
    }
}

pub(crate) fn rank(job: &Job) -> Rank {
    (std::cmp::Reverse(job.settings.priority), job.id)
}

fn severity(outcome: Outcome) -> u8 {
    match outcome.state() {
        State::Failed => 2,
        State::Cancelled => 1,
        _ => 0,
    }
}
