//! Answering a home: its offers, its questions and its commands.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use qyard_model::config::Kind;
use qyard_model::custody::{Cause, CustodyChange, Guest, Manner, More, Offer, ToHome, ToHost, WINDOW};
use qyard_model::ledger::{Change, History, Job, Payload, Place, Span};
use qyard_model::{
    Account, GroupId, HostId, JobId, Measure, QueueId, Refusal, Settings, ShepherdId, State, Tasks, Time, limits,
};

use crate::admission::Entrant;
use crate::caps::Party;
use crate::jobs::new_job;
use crate::lineup::Age;
use crate::{Core, Effect};

/// An offered job, once this host has found its owner and its folder.
pub struct Visitor {
    pub owner: Arc<Account>,
    pub group: GroupId,
    /// Only its priority, demand and time limit count.
    pub settings: Settings,
    pub fingerprint: i64,
    /// Its lines are that of the offered task alone.
    pub payload: Payload,
    pub stages_in: bool,
    pub copies_files: bool,
}

fn refused(refusal: Refusal) -> Cause {
    Cause::Refused(refusal.message)
}

/// Of the tasks that a home sends at one time.
fn is_possible(tasks: Tasks) -> bool {
    tasks.first <= tasks.last && tasks.last < limits::ARRAY_TASKS && tasks.count() <= WINDOW
}

impl Core {
    /// `visitor` says why, if the host cannot run the job at all.
    pub fn offered(&mut self, now: Time, home: HostId, offer: &Offer, visitor: Result<Visitor, String>) {
        let lane = offer.lane;
        if self.guest_in(home, lane).is_some() {
            return;
        }
        let verdict = match self.guests.fence(home, lane) {
            true => visitor.map_err(Cause::Refused).and_then(|visitor| self.take_in(now, home, offer, visitor)),
            false => Err(Cause::NeverHad),
        };
        if let Err(cause) = verdict {
            if !matches!(cause, Cause::Busy(_)) {
                self.guests.backlogs.withdraw(home, offer.job);
            }
            self.effects
                .push(Effect::ToHome(home, ToHome::Returned { lane, tasks: vec![Tasks::one(offer.position)], cause }));
        }
    }

    fn take_in(&mut self, now: Time, home: HostId, offer: &Offer, mut visitor: Visitor) -> Result<(), Cause> {
        self.why_closed_to_guests().map_or(Ok(()), |why| Err(Cause::Refused(why)))?;
        if !is_possible(Tasks::one(offer.position)) {
            return Err(Cause::Refused("no array has such a task".into()));
        }
        let Settings { priority, demand, time_limit, .. } = visitor.settings.clone();
        // Retries, dependencies and notices are the home's business.
        let asked = Settings { priority, demand, time_limit, at_once: Some(1), ..Settings::default() };
        let party = Party { queue: QueueId(0), owner: visitor.owner.user, group: visitor.group, is_guest: true };
        let (account, amounts) = (Some(&*visitor.owner), visitor.payload.spec.amounts(&asked));
        let entrant =
            Entrant { party, is_counted: false, account, settings: &asked, amounts, may_pass_maximums: false };
        let (queue, mut settings) = self.land(now, &offer.queue, &entrant)?;
        // A maximum of the queue that it comes from holds too.
        settings.time_limit = settings.time_limit.into_iter().chain(time_limit).min();
        let id = Age::next_guest(JobId(self.last_job), JobId(self.guests.last_id));
        let job = new_job(now, id, Party { queue, ..party }, settings, visitor.fingerprint);
        if offer.manner == Manner::OnDemand {
            self.take_on_demand(now, (home, offer.job), &job)?;
        }
        self.guests.last_id = id.0;
        let lines = visitor.payload.lines.take();
        self.changes.push(Change::Submitted(Box::new(job.clone()), Box::new(visitor.payload)));
        self.changes.extend(lines.map(|lines| Change::Custody(CustodyChange::Lines(id, offer.position, lines))));
        self.guests.add(Guest {
            job: id,
            home,
            lane: offer.lane,
            origin: offer.job,
            next: offer.position + 1,
            is_prompt: offer.manner == Manner::Prompt,
            copies_files: visitor.copies_files,
            is_closed: false,
            is_settled: false,
            remark: None,
            is_undelivered: false,
            over_at: None,
        });
        self.guests.edit(id);
        self.introduce(now, visitor.owner);
        self.admit(now, job);
        let place = if visitor.stages_in { Place::Held } else { Place::Queued };
        self.put_span(Span {
            job: id,
            tasks: Tasks::one(offer.position),
            attempt: offer.attempt,
            failures: 0,
            place,
            sequel: None,
        });
        if visitor.stages_in {
            self.guests.staging_in.insert(id);
            self.effects.push(Effect::StageIn(id));
        }
        self.touch(now, id);
        self.tell_accepted(id);
        Ok(())
    }

    /// The queue in which the job is to run, and its terms there. No guest waits in a pipe.
    fn land(&mut self, now: Time, name: &str, entrant: &Entrant) -> Result<(QueueId, Settings), Cause> {
        let config = self.config.clone();
        let mut id = config.find_queue(Some(name)).map_err(refused)?;
        let mut settings = self.try_queue(id, entrant, &mut BTreeSet::new()).map_err(refused)?;
        loop {
            let (queue, name) = (&config.queues[&id], &config.queues[&id].name);
            match (&queue.pipe, queue.forwarding()) {
                (Some(_), _) if queue.is_paused => return Err(Cause::Refused(format!("queue {name} is paused"))),
                (_, Some(forwarding)) => return Err(self.redirect(now, id, forwarding)),
                (Some(pipe), None) => {
                    let nowhere = |why| Cause::Refused(format!("no destination of queue {name} takes it: {why}"));
                    (id, settings) = self.first_destination(pipe, entrant, &mut BTreeSet::new()).map_err(nowhere)?;
                }
                _ if queue.kind() == Kind::Batch => return Ok((id, settings)),
                _ => return Err(Cause::Refused(format!("queue {name} places only the jobs that are submitted to it"))),
            }
        }
    }

    pub(super) fn tell_accepted(&mut self, id: JobId) {
        let Some(entry) = self.jobs.get(&id) else { return };
        let queue = self.config.queue_names.name(entry.job.queue).to_owned();
        let (stages_in, copies_files) =
            (self.guests.staging_in.contains(&id), self.guests.stays[&id].guest.copies_files);
        self.tell_home(id, |lane| ToHome::Accepted { lane, queue, stages_in, copies_files });
    }

    /// `history` must have every change so far.
    pub fn hear_home(
        &mut self,
        now: Time,
        home: HostId,
        message: ToHost,
        history: &dyn History,
    ) -> Result<(), Refusal> {
        match message {
            ToHost::More(more) => {
                let Some(job) = self.guest_or_fence(home, more.lane, &[more.tasks]) else { return Ok(()) };
                self.take_more(now, job, *more, history)?;
            }
            ToHost::Inquire { lane, tasks, recall } => {
                let Some(job) = self.guest_or_fence(home, lane, &tasks) else { return Ok(()) };
                self.tell_accepted(job);
                if recall {
                    self.close(job, Cause::Recalled);
                }
                tasks.into_iter().try_for_each(|tasks| self.account_for(job, tasks, history))?;
            }
            ToHost::Steer { lane, position, suspended, cancelled, time_limit } => {
                let is_open = |job: &JobId| !self.guests.stays[job].guest.is_settled;
                let Some(job) = self.guest_in(home, lane).filter(is_open) else { return Ok(()) };
                self.steer_guest(now, (job, position), (suspended, cancelled), time_limit);
                // A job that waits only for its files can be cancelled too.
                if cancelled && self.guests.stays[&job].guest.copies_files {
                    self.abandon_parcel(job, position);
                }
            }
            ToHost::Signal { lane, position, signalling } => {
                if let Some(job) = self.guest_in(home, lane) {
                    // The home has answered its user by now, so there is nobody to refuse.
                    let _ = self.signal(job, Tasks::one(position), signalling);
                }
            }
            ToHost::Done(lane) => match self.guest_in(home, lane) {
                Some(job) => self.settle(now, job),
                None => drop(self.guests.fence(home, lane)),
            },
            ToHost::DoneUpTo { last, open } => {
                self.guests.fence(home, last);
                let open = BTreeSet::from_iter(open);
                let done = self.guests.of_home(home).filter(|(lane, _)| *lane <= last && !open.contains(lane));
                done.collect::<Vec<_>>().into_iter().for_each(|(_, job)| self.settle(now, job));
            }
            ToHost::Withdraw(job) => self.guests.backlogs.withdraw(home, job),
        }
        Ok(())
    }

    /// Without a guest, the home is told that there will never be one.
    fn guest_or_fence(&mut self, home: HostId, lane: ShepherdId, tasks: &[Tasks]) -> Option<JobId> {
        self.guest_in(home, lane).or_else(|| {
            self.guests.fence(home, lane);
            self.effects
                .push(Effect::ToHome(home, ToHome::Returned { lane, tasks: tasks.into(), cause: Cause::NeverHad }));
            None
        })
    }

    fn take_more(&mut self, now: Time, id: JobId, more: More, history: &dyn History) -> Result<(), Refusal> {
        let Guest { next, is_prompt, copies_files, .. } = self.guests.stays[&id].guest;
        if more.follows < next || more.tasks.first < more.follows || !is_possible(more.tasks) {
            return Ok(());
        }
        let stored = self.jobs.get(&id).map_or_else(|| history.job(id), |entry| Ok(Some(entry.job.clone())))?;
        let is_sound = |job: &Job| job.reason != Some(qyard_model::Reason::Damaged) && self.queue(job.queue).is_ok();
        let takes_more = is_prompt && !copies_files && more.follows == next && self.why_closed_to_guests().is_none();
        let Some(stored) = stored.filter(|job| takes_more && !self.guests.is_closed(id) && is_sound(job)) else {
            self.close(id, Cause::Recalled);
            self.tell_home(id, |lane| ToHome::Returned { lane, tasks: vec![more.tasks], cause: Cause::Recalled });
            return Ok(());
        };
        if !self.jobs.contains_key(&id) {
            self.admit(now, stored);
        }
        self.entry_mut(id).job.ended_at = None;
        self.guests.edit(id).guest.next = more.tasks.last + 1;
        self.changes.extend(more.lines.map(|lines| Change::Custody(CustodyChange::Lines(id, more.tasks.first, lines))));
        self.put_span(Span {
            job: id,
            tasks: more.tasks,
            attempt: more.attempt,
            failures: 0,
            place: Place::Queued,
            sequel: None,
        });
        self.touch(now, id);
        Ok(())
    }

    /// Tells again all that has become of the tasks. What is yet to start is told when it does, or is given back.
    fn account_for(&mut self, id: JobId, tasks: Tasks, history: &dyn History) -> Result<(), Refusal> {
        let next = self.guests.stays[&id].guest.next;
        if let Some(unheard_of) = tasks.overlap(Tasks { first: next, last: u32::MAX }) {
            self.close(id, Cause::Recalled);
            self.tell_home(id, |lane| ToHome::Returned { lane, tasks: vec![unheard_of], cause: Cause::Recalled });
        }
        let Some(tasks) = next.checked_sub(1).and_then(|last| tasks.overlap(Tasks { first: 0, last })) else {
            return Ok(());
        };
        let mut known = Vec::new();
        for (span, part) in self.spans_within(id, tasks).collect::<Vec<_>>() {
            known.push(part);
            if let Place::Running { since, .. } = span.place {
                self.tell_home(id, |lane| ToHome::Started { lane, position: part.first, at: since });
            }
        }
        for ending in history.endings(id, tasks, &State::FINAL, usize::MAX)? {
            known.extend(ending.tasks.overlap(tasks));
            self.tell_of(&ending);
        }
        known.sort();
        let (mut lost, mut first) = (Vec::new(), tasks.first);
        for part in known.into_iter().chain([Tasks::one(tasks.last + 1)]) {
            lost.extend((first < part.first).then(|| Tasks { first, last: part.first - 1 }));
            first = part.last.saturating_add(1);
        }
        if !lost.is_empty() {
            self.tell_home(id, |lane| ToHome::Returned { lane, tasks: lost, cause: Cause::Lost });
        }
        Ok(())
    }

    pub(super) fn steer_guest(
        &mut self,
        now: Time,
        (id, position): (JobId, u32),
        (suspended, cancelled): (bool, bool),
        limit: Option<Duration>,
    ) {
        let Some((span, _)) = self.spans_within(id, Tasks::one(position)).next() else { return };
        let Place::Running { shepherd, since, cancelling, .. } = span.place else { return };
        let (job, is_prompt) = (&self.jobs[&id].job, self.guests.stays[&id].guest.is_prompt);
        // Where the home sets no limit, that of this host's queue stands.
        let own = self.queue(job.queue).ok();
        let [default, most] = [own.map(|it| &it.default), own.map(|it| &it.max)]
            .map(|it| it?.get(&Measure::Time).copied().map(Duration::from_millis));
        let limit = limit.or(if is_prompt { default } else { job.settings.time_limit });
        self.entry_mut(id).job.settings.time_limit = limit.into_iter().chain(most).min();
        let cancelling = cancelling || cancelled;
        let place = Place::Running { shepherd, since, suspended: suspended && !cancelling, cancelling };
        let span = self.move_tasks(span.key(), span.tasks, place);
        self.steer(span);
        self.touch(now, id);
    }
}
