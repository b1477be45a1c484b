//! Offering tasks to a host, and taking in what it says of them.

use qyard_model::api::EventKind;
use qyard_model::custody::{Cause, Manner, Offer, Stage, TaskResult, ToHome, ToHost};
use qyard_model::ledger::{Change, Job, Place, Span};
use qyard_model::{Channel, HostId, JobId, Notice, Reason, Run, ShepherdId, State, Tasks, Time, printable};

use super::SKEW_IGNORED;
use super::rooms::Contact;
use crate::jobs::note_host;
use crate::lanes::Booking;
use crate::{Core, Effect};

/// Of what a host says in words.
const REMARK_CHARS: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) struct Custody {
    pub(crate) host: HostId,
    pub(crate) job: JobId,
    pub(crate) stage: Stage,
    pub(super) is_doubted: bool,
    pub(super) is_unwanted: bool,
    /// The position after its last task, for as long as it may be given more.
    pub(super) next: Option<u32>,
    pub(super) offered_at: Time,
}

/// Another host's words end up in terminals and in the store.
pub(super) fn tame(text: &str) -> String {
    printable(text.as_bytes()).chars().take(REMARK_CHARS).collect()
}

/// So that no sum of another host's figures overflows.
fn within_reason(run: Run) -> Run {
    let [wall_micros, cpu_micros, peak_memory_bytes, stdout_bytes, stderr_bytes] =
        [run.wall_micros, run.cpu_micros, run.peak_memory_bytes, run.stdout_bytes, run.stderr_bytes]
            .map(|it| it.clamp(0, 1 << 52));
    Run { wall_micros, cpu_micros, peak_memory_bytes, stdout_bytes, stderr_bytes, ..run }
}

impl Core {
    /// Puts the job's first queued task into a new consignment. The caller touches the job afterwards.
    pub(super) fn consign(
        &mut self,
        now: Time,
        (host, queue): (HostId, String),
        job: Job,
        manner: Manner,
        booking: Option<Booking>,
    ) -> ShepherdId {
        let span = self.first_queued(job.id).expect("a job that wants a lane has a queued task");
        self.home.last_lane += 1;
        let (lane, position) = (ShepherdId(self.home.last_lane), span.tasks.first);
        let custody = Custody {
            host,
            job: job.id,
            stage: Stage::Offered,
            is_doubted: false,
            is_unwanted: false,
            next: booking.is_some().then_some(position + 1),
            offered_at: now,
        };
        self.lanes.consign(lane, custody, booking);
        self.home.dirty_lanes.insert(lane);
        self.move_tasks(span.key(), Tasks::one(position), Place::Granted(lane));
        let offer = Offer { lane, job: job.id, position, attempt: span.attempt, queue, manner };
        self.effects.push(Effect::Offer(host, Box::new(offer), Box::new(job)));
        lane
    }

    pub(crate) fn tell_custodian(&mut self, lane: ShepherdId, message: ToHost) {
        self.effects.extend(self.lanes.custody(lane).map(|custody| Effect::ToHost(custody.host, message)));
    }

    pub(crate) fn inquire(&mut self, lane: ShepherdId) {
        let tasks = self.spans_held_by(lane).iter().map(|span| span.tasks).collect();
        self.tell_custodian(lane, ToHost::Inquire { lane, tasks, recall: self.lanes[lane].recalling });
    }

    /// Closes the consignments that are empty, and ends what has had its time.
    pub(crate) fn tend_consignments(&mut self, now: Time) {
        for lane in std::mem::take(&mut self.lanes.emptied) {
            let job = self.lanes.custody_mut(lane).job;
            self.tell_custodian(lane, ToHost::Done(lane));
            self.lanes.remove(lane);
            self.home.closed.push(lane);
            if self.home.silent.remove(&(job, lane)) {
                self.review_if_kept(job);
            }
        }
        self.lanes.rooms.keep_time(now);
        self.end_passing_over(now);
    }

    /// What the host sent at `sent_at`, by its own clock.
    pub fn hear_host(&mut self, now: Time, host: HostId, sent_at: Time, message: ToHome) {
        let is_skewed = now.since(sent_at).max(sent_at.since(now)) > SKEW_IGNORED;
        let skew = if is_skewed { now.0.saturating_sub(sent_at.0) } else { 0 };
        let local = |at: Time| Time(at.0.saturating_add(skew));
        // A host is heard only on what it has in custody.
        let has = |lane: ShepherdId| self.lanes.custody(lane).is_some_and(|custody| custody.host == host);
        match message {
            ToHome::Hello { incarnation, last_lane } => self.greeted(host, incarnation, last_lane),
            _ if self.lanes.rooms.get(host).is_none_or(|room| room.contact != Contact::Up) => {}
            ToHome::Load(mut load) => {
                [&mut load.trouble, &mut load.failing].into_iter().flatten().for_each(|text| *text = tame(text));
                self.take_load(host, *load);
            }
            ToHome::Busyness { own, group } => {
                self.lanes.rooms.update(host, |room| (room.busyness, room.group) = (own, group))
            }
            ToHome::Demand(job) => self.demanded(host, job),
            ToHome::Accepted { lane, queue, stages_in, copies_files } if has(lane) => {
                self.accepted(now, lane, &queue, if stages_in { Stage::StagingIn } else { Stage::Accepted });
                self.lanes.custody_mut(lane).next.take_if(|_| copies_files);
            }
            ToHome::Started { lane, position, at } if has(lane) => self.started(now, lane, position, local(at)),
            ToHome::StagingOut(lane) if has(lane) && self.lanes[lane].tasks == 1 => {
                self.lanes.unbook(lane);
                self.accepted(now, lane, "", Stage::StagingOut);
            }
            ToHome::Ended { lane, position, result } if has(lane) => {
                let (started_at, ended_at) = (result.started_at.map(local), local(result.ended_at));
                self.ended(now, lane, position, TaskResult { started_at, ended_at, ..result });
            }
            ToHome::Returned { lane, tasks, cause } if has(lane) => self.returned(now, lane, &tasks, cause),
            _ => {}
        }
    }

    /// Of output that the host could not bring here. The caller has checked that the task ran there.
    pub fn output_left_behind(&mut self, now: Time, job: &Job, position: u32, why: &str) {
        self.note(
            now,
            job.id,
            EventKind::NotDelivered,
            (job.tally.total() > 1).then(|| Tasks::one(position)),
            Some(tame(why)),
        );
        if job.tally.total() == 1 && job.state.is_final() {
            self.changes.push(Change::Notice(Notice { job: job.id, channel: Channel::Mail, state: job.state }));
        }
    }

    fn accepted(&mut self, now: Time, lane: ShepherdId, queue: &str, stage: Stage) {
        let Custody { host, job, stage: before, offered_at, .. } = *self.lanes.custody_mut(lane);
        if stage <= before || self.lanes[lane].tasks == 0 {
            return;
        }
        self.lanes.custody_mut(lane).stage = stage;
        if before == Stage::Offered {
            let took = now.since(offered_at);
            self.lanes.rooms.update(host, |room| room.turnaround = (room.turnaround * 3 + took) / 4);
            // From a cluster queue it starts at once, and that is what is written down.
            if self.lanes[lane].booking.is_some() && stage == Stage::Accepted {
                return;
            }
        }
        self.home.dirty_lanes.insert(lane);
        let entry = &self.jobs[&job].job;
        if before == Stage::Offered && entry.tally.total() == 1 {
            if self.is_forwarded(entry) && !queue.is_empty() {
                let from = self.config.queue_names.name(entry.queue);
                let detail = format!("from {from} to {}@{}", tame(queue), self.host_name(host));
                self.note(now, job, EventKind::Routed, None, Some(detail));
            }
            self.entry_mut(job).job.host = host;
        }
        self.route_taken(job, lane);
        self.touch(now, job);
    }

    fn task_of(&self, lane: ShepherdId, position: u32) -> Option<Span> {
        let (span, _) = self.spans_within(self.lanes.custody(lane)?.job, Tasks::one(position)).next()?;
        (span.place.shepherd()? == lane).then_some(span)
    }

    /// Another clock must not put a start before the submission, nor anything in the future.
    fn plausible(&self, now: Time, job: JobId, at: Time) -> Time {
        at.max(self.jobs[&job].job.submitted_at).min(now)
    }

    fn started(&mut self, now: Time, lane: ShepherdId, position: u32, at: Time) {
        let Some(span @ Span { place: Place::Granted(_), .. }) = self.task_of(lane, position) else { return };
        self.accepted(now, lane, "", Stage::Accepted);
        let (Custody { host, is_unwanted, .. }, since) =
            (*self.lanes.custody_mut(lane), self.plausible(now, span.job, at));
        let place = Place::Running { shepherd: lane, since, suspended: false, cancelling: is_unwanted };
        let span = self.move_tasks(span.key(), Tasks::one(position), place);
        if is_unwanted {
            self.steer(span);
        }
        let job = &mut self.entry_mut(span.job).job;
        note_host(job, host);
        job.started_at.get_or_insert(since);
        self.touch(now, span.job);
    }

    fn ended(&mut self, now: Time, lane: ShepherdId, position: u32, result: TaskResult) {
        let Some(span) = self.task_of(lane, position) else { return };
        self.accepted(now, lane, "", Stage::Accepted);
        let (id, Custody { host, is_unwanted, next, .. }) = (span.job, *self.lanes.custody_mut(lane));
        let started_at = result.started_at.map(|at| self.plausible(now, id, at));
        let ended_at = self.plausible(now, id, result.ended_at.max(result.started_at.unwrap_or(result.ended_at)));
        let mut span = self.take_tasks(span.key(), Tasks::one(position));
        if let (Place::Granted(_), Some(since)) = (span.place, started_at.or(is_unwanted.then_some(ended_at))) {
            span.place = Place::Running { shepherd: lane, since, suspended: false, cancelling: is_unwanted };
        }
        let run = result.run.map(within_reason);
        self.end(span, result.outcome, started_at.zip(run), ended_at);
        let job = &self.jobs[&id].job;
        let (is_array, starts_elsewhere) = (job.tally.total() > 1, job.tally.succeeded + job.tally.running > 0);
        if let Some(remark) = result.remark {
            let is_inward = result.outcome.reason == Some(Reason::StageInFailed);
            let kind = if is_inward { EventKind::StageInFailed } else { EventKind::NotDelivered };
            self.note(ended_at, id, kind, is_array.then(|| Tasks::one(position)), Some(tame(&remark)));
        }
        if result.outcome.exit.is_none() {
            // A launch that fails is quick, and must not earn the host more tasks.
            self.home.paces.remove(&id);
        } else if let Some(run) = run.filter(|_| is_array && next.is_some()) {
            self.home
                .paces
                .entry(id)
                .or_default()
                .record(std::time::Duration::from_micros(run.wall_micros.unsigned_abs()));
            self.home.low.insert(lane);
        }
        // Or a host that lacks the program would take in the whole array, as it fails faster than others work.
        if result.outcome.reason == Some(Reason::StartFailed) && starts_elsewhere && next.is_some() {
            self.pass_over(now, id, host, "a task of it could not be started there".into());
            self.recall(lane);
        }
        self.lanes.rooms.forget_busy(host);
        self.touch(now, id);
    }

    pub(super) fn returned(&mut self, now: Time, lane: ShepherdId, tasks: &[Tasks], cause: Cause) {
        let Custody { host, job, stage, is_doubted, is_unwanted, .. } = *self.lanes.custody_mut(lane);
        let is_lost = is_doubted || cause == Cause::Lost || (cause == Cause::NeverHad && stage != Stage::Offered);
        let (is_placed, mut is_news) = (self.lanes[lane].booking.is_some(), false);
        self.lanes.custody_mut(lane).next = None;
        for given_back in tasks.iter().take(qyard_model::custody::WINDOW as usize) {
            for span in self.spans_held_by(lane) {
                let Some(part) = span.tasks.overlap(*given_back) else { continue };
                is_news = true;
                if is_lost || span.place.state() != State::Queued {
                    let is_cancelled = is_unwanted || matches!(span.place, Place::Running { cancelling: true, .. });
                    self.lose(now, span, part, if is_cancelled { Reason::Cancelled } else { Reason::HostLost });
                } else {
                    self.move_tasks(span.key(), part, Place::Queued);
                    self.forget_start_of_single(job);
                    if is_unwanted {
                        self.end_unstarted(now, job, part, Reason::Cancelled);
                    }
                }
            }
        }
        if !is_news {
            return;
        }
        self.home.paces.remove(&job);
        match cause {
            Cause::Busy(why) if is_placed => {
                let shape = crate::ready::Shape::of(&self.jobs[&job].job);
                self.lanes.rooms.note_busy(now, host, shape, tame(&why));
            }
            Cause::Refused(why) if is_placed => self.pass_over(now, job, host, tame(&why)),
            Cause::Redirected(_) if is_placed => {
                self.pass_over(now, job, host, "its queue there leads to other hosts".into())
            }
            cause => self.route_refused(now, job, (lane, host), cause),
        }
        self.touch(now, job);
    }
}
