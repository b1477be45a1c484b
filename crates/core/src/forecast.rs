//! Where a job stands in line, and when it will start if everything uses its whole time limit.

use std::collections::BTreeMap;

use qyard_model::Time;
use qyard_model::ledger::Job;

use crate::Core;
use crate::backfill::{Scope, latest_end};
use crate::caps::Party;
use crate::lineup::Rank;
use crate::ready::Gate;

/// Behind more tasks than this, no start is foretold.
const MOST_TASKS: u64 = 10_000;

impl Core {
    /// The jobs that are ahead of one that waits at `gate`, less those that another rule keeps back.
    pub(crate) fn ahead_of(&self, job: &Job, gate: Option<&Gate>) -> Vec<Rank> {
        let (rank, ready) = (self.rank(job), &self.ready[self.arena(job.queue)]);
        // Its line moves only when the youngest of those before it there has had its turn.
        let own_line = ready.all().filter(|(other, _)| other.line == rank.line && other.turn <= rank.turn);
        let youngest = own_line.map(|(other, _)| other).max_by_key(|other| other.turn.1).unwrap_or(rank);
        let is_ahead = |other: &Rank| other.is_ahead_of(if other.line == rank.line { rank } else { youngest });
        let competing = ready.all().filter(|(_, at)| *at == gate || at.is_none_or(Gate::is_of_host));
        competing.map(|(other, _)| other).filter(is_ahead).collect()
    }

    /// Plays out, with no backfill, the jobs ahead that need what this one lacks.
    pub(crate) fn forecast(&self, now: Time, job: &Job, gate: &Gate, ahead: &[Rank]) -> Option<Time> {
        let mut rivals: Vec<_> = ahead.iter().map(|rank| (rank, &self.jobs[&rank.job()].job)).collect();
        rivals.retain(|(_, rival)| self.eases(Party::of(rival), &rival.settings.demand, gate));
        (rivals.iter().map(|(_, rival)| u64::from(rival.tally.queued)).sum::<u64>() <= MOST_TASKS).then_some(())?;
        rivals.sort_by_key(|(rank, _)| rank.seniority());
        let tasks = rivals.into_iter().flat_map(|(_, rival)| std::iter::repeat_n(rival, rival.tally.queued as usize));

        let (mut free, mut tabs, mut clock) = (self.lanes.free.clone(), self.lanes.tabs.clone(), now);
        let mut ends = BTreeMap::<Time, Vec<_>>::new();
        for occupant in self.occupants(now, job, Scope::Host) {
            if let Some(until) = occupant.until {
                ends.entry(until).or_default().push((occupant.party, occupant.allocation));
            }
        }
        for next in tasks.chain([job]) {
            let (party, demand) = (Party::of(next), &next.settings.demand);
            let allocation = loop {
                if let Some(allocation) = free.place(demand).ok().filter(|_| tabs.first_full(party, demand).is_none()) {
                    break allocation;
                }
                let (at, ended) = ends.pop_first()?;
                clock = at;
                for (party, allocation) in ended {
                    free.give(&allocation);
                    tabs.count_task(party, &allocation.demand, -1);
                }
            };
            free.take(&allocation);
            tabs.count_task(party, demand, 1);
            if let Some(end) = latest_end(next, clock) {
                ends.entry(end).or_default().push((party, allocation));
            }
        }
        (clock > now).then_some(clock)
    }
}
