//! What shepherds tell the core. Any report may come twice, from a socket and from a journal.

use std::time::Duration;

use qyard_model::custody::ToHost;
use qyard_model::ledger::{Change, Place, Span};
use qyard_model::shepherd::{AttemptId, Order, Report, Steering};
use qyard_model::{Outcome, Reason, ShepherdId, Tasks, Time};

use crate::{Core, Effect};

/// What can be known of a shepherd that is gone, once its journal has been reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Its journal is whole: what it does not name never started.
    Exited,
    /// Its journal is missing or damaged: anything granted may have started.
    Untraceable,
    /// The machine restarted, and journals are not synced: anything granted may have started.
    Rebooted,
}

impl Core {
    pub fn report(&mut self, now: Time, shepherd: ShepherdId, report: Report) {
        match report {
            Report::Started { id, at } => {
                let Some(span @ Span { place: Place::Granted(shepherd), .. }) = self.span_of(shepherd, id) else {
                    return;
                };
                let place = Place::Running { shepherd, since: at, suspended: false, cancelling: false };
                self.move_tasks(span.key(), Tasks::one(id.position), place);
                self.entry_mut(id.job).job.started_at.get_or_insert(at);
                self.lanes.watch(shepherd, now);
                self.guest_started(now, id, at);
                self.touch(now, id.job);
            }
            Report::Ended { id, started_at, ended_at, outcome, run } => {
                let Some(span) = self.span_of(shepherd, id) else { return };
                let span = self.take_tasks(span.key(), Tasks::one(id.position));
                self.end(span, outcome, Some((started_at, run)), ended_at);
                self.lanes.record_task(shepherd, Duration::from_micros(run.wall_micros.unsigned_abs()));
                self.touch(now, id.job);
            }
            Report::Returned => {
                let Some(lane) = self.lanes.get(shepherd) else { return };
                let adopted = lane.adopted;
                self.lanes.update(shepherd, |lane| lane.recalling = false);
                for span in self.spans_held_by(shepherd) {
                    match span.place {
                        Place::Granted(_) => self.requeue(now, span),
                        // The daemon may have died between committing a command and sending it.
                        _ if adopted => self.steer(span),
                        _ => {}
                    }
                }
            }
        }
    }

    /// The shepherd and all of its processes are gone, or it could not be started.
    pub fn shepherd_gone(&mut self, now: Time, shepherd: ShepherdId, fate: Fate) {
        self.effects.push(Effect::Forget(shepherd));
        if self.lanes.get(shepherd).is_none() {
            return;
        }
        for span in self.spans_held_by(shepherd) {
            let reason = match (span.place, fate) {
                (Place::Granted(_), Fate::Exited) => {
                    self.requeue(now, span);
                    continue;
                }
                (Place::Running { cancelling: true, .. }, _) => Reason::Cancelled,
                (_, Fate::Rebooted) => Reason::HostLost,
                _ => Reason::ShepherdLost,
            };
            self.lose(now, span, span.tasks, reason);
        }
        self.dismiss(shepherd);
    }

    /// Ends tasks of the span that may have started, and of which nothing more will be heard.
    pub(crate) fn lose(&mut self, now: Time, span: Span, tasks: Tasks, reason: Reason) {
        for position in tasks.positions() {
            let task = self.take_tasks(span.key(), Tasks::one(position));
            self.end(task, Outcome::without_exit(reason), None, now);
        }
        self.touch(now, span.job);
    }

    pub(crate) fn dismiss(&mut self, shepherd: ShepherdId) {
        self.lanes.remove(shepherd);
        self.changes.push(Change::Booking(shepherd, None));
    }

    /// Tells the shepherd how a running task should now be.
    pub(crate) fn steer(&mut self, span: Span) {
        if let Place::Running { shepherd, suspended, cancelling, .. } = span.place {
            let (position, time_limit) = (span.tasks.first, self.jobs[&span.job].job.settings.time_limit);
            if !shepherd.is_local() {
                let steer = ToHost::Steer { lane: shepherd, position, suspended, cancelled: cancelling, time_limit };
                return self.tell_custodian(shepherd, steer);
            }
            let id = AttemptId { job: span.job, position, attempt: span.attempt };
            let steering = Steering { id, suspended, cancelled: cancelling, time_limit };
            self.effects.push(Effect::Order(shepherd, Order::Steer(steering)));
        }
    }

    pub(crate) fn recall(&mut self, shepherd: ShepherdId) {
        if self.lanes.get(shepherd).is_some_and(|lane| !lane.recalling) {
            self.lanes.update(shepherd, |lane| lane.recalling = true);
            if shepherd.is_local() {
                self.effects.push(Effect::Order(shepherd, Order::Recall))
            } else {
                self.inquire(shepherd)
            }
        }
    }

    fn requeue(&mut self, now: Time, span: Span) {
        self.move_tasks(span.key(), span.tasks, Place::Queued);
        self.touch(now, span.job);
    }

    pub(crate) fn spans_held_by(&self, shepherd: ShepherdId) -> Vec<Span> {
        self.lanes.get(shepherd).into_iter().flat_map(|lane| &lane.spans).map(|key| self.spans[key]).collect()
    }

    fn span_of(&self, shepherd: ShepherdId, id: AttemptId) -> Option<Span> {
        let (span, _) = self.spans_within(id.job, Tasks::one(id.position)).next()?;
        (span.attempt == id.attempt && span.place.shepherd()? == shepherd).then_some(span)
    }
}
