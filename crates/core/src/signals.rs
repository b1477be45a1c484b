//! Sending a signal to running tasks. Nothing of it is durable, so one may be lost but none is repeated.

use qyard_model::custody::ToHost;
use qyard_model::ledger::{Place, Span};
use qyard_model::shepherd::{AttemptId, Order};
use qyard_model::{JobId, Refusal, Signalling, Tasks, Time};

use crate::{Core, Effect};

impl Core {
    /// Tasks that have run since before this are with shepherds that cannot send signals.
    pub fn set_signals_since(&mut self, since: Option<Time>) {
        self.signals_since = since;
    }

    /// Says whether any of the tasks is running.
    pub(crate) fn signal(&mut self, job: JobId, tasks: Tasks, signalling: Signalling) -> Result<bool, Refusal> {
        let running = |(span, _): (Span, _)| match span.place {
            Place::Running { shepherd, since, .. } => Some((span, shepherd, since)),
            _ => None,
        };
        let running: Vec<_> = self.spans_within(job, tasks).filter_map(running).collect();
        let cannot = |why: String| Err(Refusal::conflict(format!("cannot signal job {job}: {why}")));
        for &(_, lane, since) in &running {
            if Some(since) < self.signals_since {
                return cannot("it was started by an older qyard".into());
            }
            if let Some(host) = self.lanes.custody(lane).map(|custody| custody.host) {
                let load = self.lanes.rooms.get(host).and_then(|room| room.load.as_ref());
                if self.is_silent(lane) || !load.is_some_and(|load| load.takes_signals) {
                    return cannot(format!("host {} is out of contact, or has an older qyard", self.host_name(host)));
                }
            }
        }
        for &(Span { tasks: Tasks { first: position, .. }, attempt, .. }, lane, _) in &running {
            if lane.is_local() {
                self.effects.push(Effect::Order(lane, Order::Signal(AttemptId { job, position, attempt }, signalling)));
            } else {
                self.tell_custodian(lane, ToHost::Signal { lane, position, signalling });
            }
        }
        Ok(!running.is_empty())
    }
}
