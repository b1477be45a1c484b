//! Why a job has not started, by the same tests that a scheduling pass makes.

use std::time::Duration;

use qyard_model::api::{Blocker, Free, Why};
use qyard_model::ledger::{History, Job};
use qyard_model::units::format_duration;
use qyard_model::{JobId, State, Time};

use crate::arena::Arena;
use crate::backfill::{Reservation, Scope};
use crate::caps::Party;
use crate::lineup::Rank;
use crate::pool::Shortage;
use crate::ready::Gate;
use crate::{Bar, Core};

const JOBS_NAMED: usize = 5;

pub(crate) fn blocker_of(shortage: &Shortage) -> Blocker {
    match shortage {
        Shortage::Cpus | Shortage::Cores => Blocker::Cpus,
        Shortage::Memory => Blocker::Memory,
        Shortage::Gpus => Blocker::Gpus,
        Shortage::Resource(_) | Shortage::Class(_) => Blocker::Resource,
    }
}

impl Core {
    /// `job 3`, `jobs 3, 4`.
    pub(crate) fn name(&self, jobs: Vec<JobId>) -> String {
        let mut jobs: Vec<_> = jobs.into_iter().map(|job| self.known_as(job)).collect();
        jobs.sort();
        jobs.dedup();
        let more =
            if jobs.len() > JOBS_NAMED { format!(" and {} more", jobs.len() - JOBS_NAMED) } else { String::new() };
        let ids: Vec<_> = jobs.iter().take(JOBS_NAMED).map(|(job, home)| format!("{job}{home}")).collect();
        format!("job{} {}{more}", if jobs.len() == 1 { "" } else { "s" }, ids.join(", "))
    }

    /// `None` if nothing of the job is left to start.
    pub fn why(&self, now: Time, id: JobId, history: &dyn History) -> Option<Why> {
        let entry = self.jobs.get(&id)?;
        let job = &entry.job;
        let why = |blocker, message: String| Why {
            id: id.into(),
            state: job.state,
            blocker: Some(blocker),
            message,
            position: None,
            expected_start: None,
        };
        if let Some(message) = self.why_in_custody(job) {
            return Some(why(Blocker::Host, message));
        }
        (job.tally.queued + job.tally.held > 0).then_some(())?;
        let (at_once, is_local) =
            (job.settings.at_once.unwrap_or(0), self.queue(job.queue).is_ok_and(|queue| !queue.leads_away));
        Some(if job.locked && (job.tally.queued == 0 || job.paused) {
            why(Blocker::Hold, format!("an operator has stopped it; `qyard show {id}` says who"))
        } else if job.tally.queued == 0 {
            why(Blocker::Hold, format!("it is held; `qyard release {id}` lets it start"))
        } else if job.paused {
            why(Blocker::Hold, format!("it is suspended; `qyard resume {id}` lets it go on"))
        } else if self.is_passing_through(job) {
            why(Blocker::Routing, self.why_routing(now, job, history))
        } else if self.dependencies.blocks(id) {
            let awaited: Vec<_> = self.dependencies.of(id).map(|dependency| dependency.on).collect();
            let held = awaited
                .iter()
                .copied()
                .filter(|on| self.jobs.get(on).is_some_and(|entry| entry.job.state == State::Held));
            let held = Some(held.collect::<Vec<_>>()).filter(|held| !held.is_empty());
            let hint = held.map(|held| format!("; release {} first", self.name(held))).unwrap_or_default();
            why(Blocker::Dependency, format!("it waits for {} to end{hint}", self.name(awaited)))
        } else if entry.deferred {
            let message = format!("it waits for its start time; `qyard modify {id} --at now` lifts that");
            Why { expected_start: job.settings.start_at, ..why(Blocker::StartTime, message) }
        } else if let Some((blocker, message)) = self.why_barred(job) {
            why(blocker, message)
        } else if is_local && self.whole.capacity.cpus == 0 {
            why(Blocker::Host, "the daemon has been given no CPUs, by --cpus 0 or host.cpus=0".into())
        } else if let Some(misfit) = self.misfit(Party::of(job), &job.settings.demand) {
            why(Blocker::TooLarge, format!("it {misfit}"))
        } else if self.halted {
            why(Blocker::Host, "the daemon starts no jobs just now; `qyard daemon status` says why".into())
        } else if self.first_queued(id).is_none() {
            Why { blocker: None, ..why(Blocker::Host, "it is starting".into()) }
        } else if self.is_forwarded(job) && self.wants_a_lane(entry) {
            why(Blocker::Routing, self.why_forwarding(now, job))
        } else if !entry.is_listed {
            why(
                Blocker::AtOnce,
                format!("it may run {at_once} at once, and does; `qyard modify {id} --at-once N` allows more"),
            )
        } else {
            self.why_ready(now, job)
        })
    }

    fn why_routing(&self, now: Time, job: &Job, history: &dyn History) -> String {
        let reasons = self.pipe_of(job).and_then(|pipe| self.destination(job, pipe, history).err());
        self.why_refused(now, job, &reasons.unwrap_or_default()).unwrap_or_else(|| {
            let name = self.config.queue_names.name(job.queue);
            format!("it is about to leave the pipe queue {name}, once its owner has been looked up")
        })
    }

    pub(crate) fn why_refused(&self, now: Time, job: &Job, reasons: &str) -> Option<String> {
        let name = self.config.queue_names.name(job.queue);
        let (pipe, refused) = (self.pipe_of(job)?, self.routes.refused.get(&job.id)?);
        let [retry_in, give_up_in] =
            [refused.retry_at, refused.since + pipe.lifetime].map(|at| format_duration(at.since(now)));
        Some(format!(
            "no destination of queue {name} takes it: {reasons}; it is tried again in {retry_in}, and given up in {give_up_in}"
        ))
    }

    pub(crate) fn why_barred(&self, job: &Job) -> Option<(Blocker, String)> {
        let name = self.config.queue_names.name(job.queue);
        let message = match (self.config.queues.get(&job.queue), self.users.bar_to(job.owner)) {
            (None, _) => format!("its queue {name} has been deleted; `qyard move {} QUEUE` gives it another", job.id),
            (Some(queue), _) if queue.is_paused => {
                format!("queue {name} is paused, until an operator runs `qyard queue resume {name}`")
            }
            (_, Some(Bar::Unknown)) => {
                return Some((Blocker::User, "its owner cannot be looked up just now; that is tried again".into()));
            }
            (_, Some(Bar::KeepsTooMuch)) => {
                return Some((Blocker::User, format!("for its owner, {}", self.config.no_more_kept())));
            }
            (_, None) => return None,
        };
        Some((Blocker::Queue, message))
    }

    /// Of a job that is in line.
    fn why_ready(&self, now: Time, job: &Job) -> Why {
        let denial = self.admit_now(now, job).err();
        let gate = denial.as_ref().map(|denial| &denial.gate);
        let ahead = self.ahead_of(job, gate);
        let (demand, free) = (&job.settings.demand, &self.lanes.free);
        let (blocker, message) = match (gate, denial.as_ref().and_then(|denial| denial.delays)) {
            (_, Some((other, at))) => {
                let under = if let Some(Gate::Cap(tab)) = gate {
                    format!("{}, and ", self.lanes.tabs.cap(*tab))
                } else {
                    String::new()
                };
                let room = at.map(|at| Duration::from_secs(at.since(now).as_secs())).filter(|room| room.as_secs() > 1);
                let hint = room.map(|room| format!("; with --time under {} it could start now", format_duration(room)));
                let message =
                    format!("{under}what is free is kept for {}, which is ahead of it", self.name(vec![other]));
                (Blocker::Reservation, message + &hint.unwrap_or_default())
            }
            (Some(gate @ Gate::Cap(tab)), _) => (
                Blocker::Limit,
                format!("{}; {}", self.lanes.tabs.describe(*tab), self.holders(now, job, gate, &ahead)),
            ),
            (Some(gate @ Gate::Short(_)), _) if self.arena(job.queue) == Arena::Cluster => {
                self.why_no_host(now, job, gate, &ahead)
            }
            (Some(gate @ Gate::Short(shortage)), _) => {
                let (wanted, has) = free.compare(demand, shortage);
                (
                    blocker_of(shortage),
                    format!("it needs {wanted}, with {has} free; {}", self.holders(now, job, gate, &ahead)),
                )
            }
            _ => (Blocker::Turn, "it fits, and is next once the jobs ahead of it have started".into()),
        };
        Why {
            id: job.id.into(),
            state: job.state,
            blocker: Some(blocker),
            message,
            position: Some(ahead.len() as u64 + 1),
            expected_start: match self.arena(job.queue) {
                Arena::Local => gate.and_then(|gate| self.forecast(now, job, gate, &ahead)),
                Arena::Cluster if ahead.is_empty() && gate.is_some_and(Gate::is_of_host) => {
                    self.reserve(now, job, None, Scope::Host).and_then(|reservation| reservation.at)
                }
                Arena::Cluster => None,
            },
        }
    }

    /// What has to happen before there is room at the gate.
    pub(crate) fn holders(&self, now: Time, job: &Job, gate: &Gate, ahead: &[Rank]) -> String {
        let scope = if gate.is_of_host() { Scope::Host } else { Scope::Caps };
        let Some(Reservation { waits_for, .. }) = self.reserve(now, job, None, scope) else {
            let suspended = self
                .occupants_of(now, self.lanes.iter())
                .into_iter()
                .filter(|it| it.is_suspended && self.eases(it.party, &it.allocation.demand, gate));
            return match (suspended.map(|occupant| occupant.job).collect::<Vec<_>>(), scope) {
                (jobs, _) if !jobs.is_empty() => {
                    format!("what it needs is held while suspended by {}", self.name(jobs))
                }
                (_, Scope::Caps) => "only a higher limit lets it start".into(),
                _ if self.arena(job.queue) == Arena::Cluster => "the hosts' own jobs hold what it needs".into(),
                _ => "work from outside the queue is using the GPUs that it could have".into(),
            };
        };
        let mut rivals = ahead.iter().map(|rank| &self.jobs[&rank.job()].job);
        if rivals.any(|rival| self.eases(Party::of(rival), &rival.settings.demand, gate)) {
            return "other jobs are ahead of it".into();
        }
        format!("there is room after the end of {}", self.name(waits_for))
    }

    pub fn free(&self) -> Free {
        self.lanes.free.free()
    }
}
