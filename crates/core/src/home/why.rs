//! Why a job that is to run on some host has not, in words.

use qyard_model::api::Blocker;
use qyard_model::custody::Stage;
use qyard_model::ledger::Job;
use qyard_model::units::format_duration;
use qyard_model::{HostId, JobId, ShepherdId, Time};

use super::Custody;
use crate::Core;
use crate::lineup::Rank;
use crate::ready::{Gate, Shape};
use crate::why::blocker_of;

const HOSTS_NAMED: usize = 3;

impl Core {
    /// The host in whose queue the job waits, which knows why.
    pub fn waits_at(&self, id: JobId) -> Option<(HostId, ShepherdId)> {
        let job = &self.jobs.get(&id)?.job;
        let is_away = self.is_forwarded(job) && self.first_queued(id).is_none() && self.home.silent_lane(id).is_none();
        let (lane, _) = self.grants_within(&qyard_model::ledger::Scope::whole(id, false)).next().filter(|_| is_away)?;
        self.lanes.custody(lane).filter(|custody| custody.stage == Stage::Accepted).map(|custody| (custody.host, lane))
    }

    /// Of a job that has nothing left at home.
    pub(crate) fn why_in_custody(&self, job: &Job) -> Option<String> {
        let silent = self.home.silent_lane(job.id);
        let lane = silent.or(self.lanes.holding(job.id).next()).filter(|_| self.first_queued(job.id).is_none())?;
        let Custody { host, stage, .. } = *self.lanes.custody(lane)?;
        let host = self.host_name(host);
        match stage {
            _ if silent.is_some() => Some(format!(
                "it is with host {host}, which is out of contact; it may be running there, so it starts nowhere else \
                 until the host is back or a manager runs `qyard host forget {host}`"
            )),
            Stage::StagingIn => Some(format!("its files are being copied to host {host}")),
            Stage::StagingOut => Some(format!(
                "it has run, and its files are being brought back from host {host}; that waits while its network queue is paused, or the host that the job was submitted on is away"
            )),
            _ if job.tally.queued == 0 || !self.is_forwarded(job) => None,
            Stage::Offered => Some(format!("it is being offered to host {host}")),
            Stage::Accepted => Some(format!("it waits on host {host}")),
        }
    }

    pub(crate) fn why_forwarding(&self, now: Time, job: &Job) -> String {
        let (forwarder, pipe) = (&self.home.forwarder, self.config.queue_names.name(job.queue));
        if let Some(backlogged) = forwarder.backlogged.get(&job.id) {
            let hosts: Vec<_> = backlogged.hosts().take(HOSTS_NAMED * 3).map(|host| self.host_name(host)).collect();
            return format!(
                "its destinations are busy; the first of {} to have room will ask for it",
                hosts.join(", ")
            );
        }
        let refused = forwarder.reasons.get(&job.id).and_then(|reasons| self.why_refused(now, job, reasons));
        refused.unwrap_or_else(|| match forwarder.lines.get(&job.queue).and_then(|line| line.paused_until) {
            Some(_) => format!("every host of queue {pipe} has as many jobs waiting as its most-queued allows"),
            None => format!("it waits for its turn to be offered to the destinations of queue {pipe}"),
        })
    }

    /// Of a job in a cluster queue, for which no host has room.
    pub(crate) fn why_no_host(&self, now: Time, job: &Job, gate: &Gate, ahead: &[Rank]) -> (Blocker, String) {
        let (demand, rooms, shape) = (&job.settings.demand, &self.lanes.rooms, Shape::of(job));
        if let Some(misfit) = self.fits_no_host(job.queue, demand) {
            return (Blocker::TooLarge, format!("it {misfit}"));
        }
        let refusals = self.home.passed_over.by_job.get(&job.id);
        let suitable = rooms.iter().filter(|(_, room)| {
            let is_large_enough = room.record.capacity.is_none() || room.whole.place(demand).is_ok();
            is_large_enough && self.spread_of(job.queue).is_some_and(|spread| room.serves(spread))
        });
        let hindrances = suitable.filter_map(|(host, room)| {
            let refusal = refusals.and_then(|refusals| refusals.reasons.get(&host));
            let passed_over = refusal.map(|why| format!("host {} is passed over, as {why}", room.name));
            let busy = room.busy_for.get(&shape).map(|why| {
                format!("on host {}, {}", room.name, why.replace("`qyard ", &format!("`qyard --host {} ", room.name)))
            });
            room.hindrance().or(passed_over).or(busy)
        });
        let mut parts: Vec<_> = hindrances.collect();
        if parts.len() > HOSTS_NAMED {
            parts.splice(HOSTS_NAMED.., [format!("{} more hosts cannot take it", parts.len() - HOSTS_NAMED)]);
        }
        let ask_again = refusals.filter(|refusals| refusals.until > now).map(|refusals| refusals.until.since(now));
        parts.extend(ask_again.map(|pause| format!("that is tried again in {}", format_duration(pause))));
        let mut open = self.candidates(job, rooms.with_free_cpus(i64::MIN));
        let best = open.find(|(_, room)| room.whole.place(demand).is_ok());
        let Some((room, shortage)) = best.and_then(|(_, room)| Some((room, room.free.place(demand).err()?))) else {
            let nobody = "its queue has no host with CPUs; `qyard hosts` shows them".into();
            return (
                Blocker::Host,
                if parts.is_empty() { nobody } else { format!("no host can take it: {}", parts.join("; ")) },
            );
        };
        let (wanted, has) = room.free.compare(demand, &shortage);
        let lack = format!("it needs {wanted}, with {has} free on {}, the least busy host that it can use", room.name);
        parts.splice(..0, [lack, self.holders(now, job, gate, ahead)]);
        (blocker_of(&shortage), parts.join("; "))
    }
}
