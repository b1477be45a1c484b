//! A model of the shepherd, with the same protocol as the real one.

use std::collections::VecDeque;

use qyard_model::shepherd::{AttemptId, Order, Report, WINDOW};
use qyard_model::{Allocation, Exit, Outcome, Reason, Run, Time};

pub(crate) enum Message {
    Grant { first: AttemptId, count: u32, allocation: Allocation },
    Order(Order),
}

pub(crate) struct Running {
    pub(crate) id: AttemptId,
    pub(crate) allocation: Allocation,
    pub(crate) started_at: Time,
    pub(crate) ends_at: Time,
    /// Unless it is cancelled.
    pub(crate) outcome: Outcome,
    pub(crate) has_output: bool,
    pub(crate) suspended: bool,
    pub(crate) cancelled: bool,
}

#[derive(Default)]
pub(crate) struct Shepherd {
    pub(crate) is_dead: bool,
    pub(crate) inbox: VecDeque<Message>,
    pub(crate) outbox: VecDeque<Report>,
    pub(crate) granted: VecDeque<(AttemptId, Allocation)>,
    pub(crate) running: Option<Running>,
    /// A ring, as on disk.
    pub(crate) journal: VecDeque<Report>,
}

impl Shepherd {
    /// Whether it has anything to do or to tell without being asked.
    pub(crate) fn is_busy(&self) -> bool {
        let is_working =
            self.running.as_ref().map_or(!self.granted.is_empty(), |task| task.cancelled || !task.suspended);
        self.is_dead || is_working || !self.inbox.is_empty() || !self.outbox.is_empty()
    }

    pub(crate) fn take_message(&mut self) {
        match self.inbox.pop_front() {
            Some(Message::Grant { first, count, allocation }) => {
                self.granted.extend(
                    (0..count)
                        .map(|number| (AttemptId { position: first.position + number, ..first }, allocation.clone())),
                );
            }
            Some(Message::Order(Order::Recall)) => {
                self.granted.clear();
                self.announce();
                self.outbox.push_back(Report::Returned);
            }
            Some(Message::Order(Order::Steer(steering))) => {
                if let Some(running) = self.running.as_mut().filter(|running| running.id == steering.id) {
                    running.suspended = steering.suspended;
                    running.cancelled |= steering.cancelled;
                }
            }
            Some(Message::Order(Order::Retire)) => self.is_dead = true,
            Some(Message::Order(Order::Grant(_) | Order::Signal(..))) | None => {}
        }
    }

    pub(crate) fn announce(&mut self) {
        self.outbox
            .extend(self.running.as_ref().map(|running| Report::Started { id: running.id, at: running.started_at }));
    }

    pub(crate) fn start(&mut self, running: Running) {
        if self.journal.len() == WINDOW as usize {
            self.journal.pop_front();
        }
        self.journal.push_back(Report::Started { id: running.id, at: running.started_at });
        self.running = Some(running);
    }

    pub(crate) fn finish_if_due(&mut self, now: Time) -> Option<(AttemptId, Outcome)> {
        let running =
            self.running.take_if(|running| running.cancelled || (!running.suspended && running.ends_at <= now))?;
        let outcome = match running.cancelled {
            true => Outcome { exit: Some(Exit::Signal(15)), reason: Some(Reason::Cancelled) },
            false => running.outcome,
        };
        let wall_micros = running.ends_at.0 - running.started_at.0;
        let run = Run { wall_micros, stdout_bytes: running.has_output.into(), ..Run::default() };
        let report = Report::Ended { id: running.id, started_at: running.started_at, ended_at: now, outcome, run };
        self.journal.pop_back();
        self.journal.push_back(report);
        self.outbox.push_back(report);
        Some((running.id, outcome))
    }

    /// Whatever the old daemon still had on its way is lost.
    pub(crate) fn disconnect(&mut self) {
        self.inbox.clear();
        self.outbox.clear();
        self.granted.clear();
    }

    pub(crate) fn reconnect(&mut self) {
        self.disconnect();
        self.outbox.extend(self.journal.iter().copied());
        self.inbox.push_back(Message::Order(Order::Recall));
    }
}
