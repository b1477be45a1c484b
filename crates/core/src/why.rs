//! Why a job has not started, by the same tests that a scheduling pass makes.

use std::time::Duration;

use qyard_model::api::{Blocker, Free, Why};
use qyard_model::ledger::Job;
use qyard_model::units::format_duration;
use qyard_model::{JobId, Reason, State, Time, WHOLE_GPU};

use crate::Core;
use crate::backfill::Denial;
use crate::jobs::rank;
use crate::pool::Shortage;

const JOBS_NAMED: usize = 5;

fn name(mut jobs: Vec<JobId>) -> String {
    jobs.sort();
    jobs.dedup();
    let more = if jobs.len() > JOBS_NAMED { format!(" and {} more", jobs.len() - JOBS_NAMED) } else { String::new() };
    let ids: Vec<_> = jobs.iter().take(JOBS_NAMED).map(JobId::to_string).collect();
    format!("job{} {}{more}", if jobs.len() == 1 { "" } else { "s" }, ids.join(", "))
}

impl Core {
    /// `None` if nothing of the job is left to start.
    pub fn why(&self, now: Time, id: JobId) -> Option<Why> {
        let entry = self.jobs.get(&id).filter(|entry| entry.job.tally.queued + entry.job.tally.held > 0)?;
        let job = &entry.job;
        let why = |blocker, message: String| Why {
            id,
            state: job.state,
            blocker: Some(blocker),
            message,
            position: None,
            expected_start: None,
        };
        let at_once = job.settings.at_once.unwrap_or(0);
        Some(if job.tally.queued == 0 {
            why(Blocker::Hold, format!("it is held; `qyard release {id}` lets it start"))
        } else if job.paused {
            why(Blocker::Hold, format!("it is suspended; `qyard resume {id}` lets it go on"))
        } else if self.dependencies.blocks(id) {
            let awaited: Vec<_> = self.dependencies.of(id).map(|dependency| dependency.on).collect();
            let held = awaited
                .iter()
                .copied()
                .filter(|on| self.jobs.get(on).is_some_and(|entry| entry.job.state == State::Held));
            let held = Some(held.collect::<Vec<_>>()).filter(|held| !held.is_empty());
            let hint = held.map(|held| format!("; release {} first", name(held))).unwrap_or_default();
            why(Blocker::Dependency, format!("it waits for {} to end{hint}", name(awaited)))
        } else if entry.deferred {
            let message = format!("it waits for its start time; `qyard modify {id} --at now` lifts that");
            Why { expected_start: job.settings.start_at, ..why(Blocker::StartTime, message) }
        } else if self.whole.capacity.cpus == 0 {
            why(Blocker::Host, "the daemon was started with --cpus 0, and runs nothing".into())
        } else if let Some(misfit) = self.misfit(&job.settings.demand).filter(|_| job.reason == Some(Reason::TooLarge))
        {
            why(Blocker::TooLarge, format!("it {misfit}"))
        } else if self.halted {
            why(Blocker::Host, "the daemon starts no jobs just now; `qyard daemon status` says why".into())
        } else if self.first_queued(id).is_none() {
            Why { blocker: None, ..why(Blocker::Host, "it is starting".into()) }
        } else if !entry.is_listed {
            why(
                Blocker::AtOnce,
                format!("it may run {at_once} at once, and does; `qyard modify {id} --at-once N` allows more"),
            )
        } else {
            let (blocker, message, expected_start) = self.why_ready(now, job);
            Why {
                position: Some(self.ready.count_before(rank(job)) as u64 + 1),
                expected_start,
                ..why(blocker, message)
            }
        })
    }

    fn why_ready(&self, now: Time, job: &Job) -> (Blocker, String, Option<Time>) {
        let (demand, free) = (&job.settings.demand, &self.lanes.free);
        let shortage = match self.admit_now(now, job) {
            Err(Denial::Short(shortage)) => shortage,
            Ok(_) => {
                return (Blocker::Turn, "it fits, and is next once the jobs ahead of it have started".into(), None);
            }
            Err(Denial::Reserved(reservation)) => {
                let room = reservation.at.map(|at| at.since(now).as_secs()).filter(|seconds| *seconds > 1);
                let hint = room
                    .map(|seconds| {
                        format!(
                            "; with --time under {} it could start now",
                            format_duration(Duration::from_secs(seconds))
                        )
                    })
                    .unwrap_or_default();
                return (
                    Blocker::Reservation,
                    format!("what is free is kept for job {}, which is ahead of it{hint}", reservation.rank.1),
                    None,
                );
            }
        };
        let (wanted, has) = free.compare(demand, &shortage);
        let reservation = self.reserve(now, job, None);
        let holders = match &reservation {
            Some(reservation) => {
                let is_suspended = |job: &JobId| self.jobs[job].job.tally.suspended > 0;
                let suspended: Vec<_> = reservation.waits_for.iter().copied().filter(is_suspended).collect();
                let hint =
                    if suspended.is_empty() { String::new() } else { format!(" (suspended: {})", name(suspended)) };
                format!("there is room after the end of {}{hint}", name(reservation.waits_for.clone()))
            }
            None => "work from outside the queue is using the GPUs that it could have".into(),
        };
        // With others ahead of it, the end of what runs now is not yet its turn.
        let is_first = self.ready.head_after(None) == Some(rank(job));
        let blocker = match shortage {
            Shortage::Cpus | Shortage::Cores => Blocker::Cpus,
            Shortage::Memory => Blocker::Memory,
            Shortage::Gpus => Blocker::Gpus,
            Shortage::Resource(_) | Shortage::Class(_) => Blocker::Resource,
        };
        let holders = if is_first || reservation.is_none() { holders } else { "other jobs are ahead of it".into() };
        (
            blocker,
            format!("it needs {wanted}, with {has} free; {holders}"),
            reservation.filter(|_| is_first).and_then(|reservation| reservation.at),
        )
    }

    pub fn free(&self) -> Free {
        let free = &self.lanes.free;
        let gpus = free.capacity.gpus.iter().zip(&free.gpus).filter(|(gpu, _)| !free.barred_gpus.contains(&gpu.uuid));
        Free {
            memory_bytes: free.memory_bytes.max(0).unsigned_abs(),
            gpus: gpus.map(|(_, share)| (*share).max(0) as f64).sum::<f64>().abs() / f64::from(WHOLE_GPU),
            resources: free.resources.iter().map(|(name, count)| (name.clone(), (*count).max(0) as u32)).collect(),
        }
    }
}
