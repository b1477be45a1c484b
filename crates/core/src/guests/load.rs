//! Keeping homes told of how this host stands, and noticing when it fails every job.

use std::collections::BTreeMap;
use std::time::Duration;

use qyard_model::custody::{Busyness, Load, ToHome};
use qyard_model::ledger::{EndedFrom, Ending, Job};
use qyard_model::{HostId, Reason, ShepherdId, StartStep, Time};

use crate::ready::Gate;
use crate::{Core, Effect};

const REPORT_EVERY: Duration = Duration::from_millis(25);
/// After so many launches in a row have failed by its own fault, a host has itself drained.
const FAILURES_TO_DRAIN: u32 = 5;

/// What a home was last sent.
#[derive(Default)]
struct Told {
    load: Option<Load>,
    busyness: Option<ToHome>,
}

#[derive(Default)]
pub(super) struct Reporter {
    homes: BTreeMap<HostId, Told>,
    reported_at: Option<Time>,
    due_at: Option<Time>,
    trouble: Option<String>,
    pub(super) is_drained: bool,
    failures: u32,
    failing: Option<String>,
}

/// What the host did wrong, if the attempt failed by no doing of the job's.
fn fault_of_host(ending: &Ending) -> Option<String> {
    let failure = ending.run.and_then(|run| run.start_failure);
    let what = match (ending.outcome.reason?, failure.map(|failure| failure.step)) {
        (Reason::PrologueFailed, _) => "its prologue failed",
        (_, Some(StartStep::Process)) => "it could not set up a process",
        (_, Some(StartStep::Scratch)) => "it could not make a scratch folder",
        (_, Some(StartStep::Identity)) => "it could not become the job's owner",
        _ => return None,
    };
    Some(failure.map_or(what.into(), |failure| format!("{what}: {}", std::io::Error::from_raw_os_error(failure.errno))))
}

impl Reporter {
    pub(super) fn deadline(&self) -> Option<Time> {
        self.due_at
    }

    pub(super) fn wake_at(&mut self, at: Time) {
        self.due_at = Some(at);
    }

    pub(super) fn forget_failures(&mut self) {
        (self.failures, self.failing) = (0, None);
    }

    pub(super) fn note_launch(&mut self, ending: &Ending) {
        match fault_of_host(ending) {
            Some(_) if self.is_drained => {}
            Some(fault) => {
                self.failures += 1;
                if self.failures == FAILURES_TO_DRAIN {
                    self.failing = Some(format!("{FAILURES_TO_DRAIN} jobs in a row could not start, as {fault}"));
                }
            }
            None if ending.from == EndedFrom::Shepherd && ending.outcome.exit.is_some() => self.failures = 0,
            None => {}
        }
    }
}

impl Core {
    /// A home has connected, in place of any connection that it had.
    pub fn home_connected(&mut self, home: HostId) {
        self.home_lost_contact(home);
        let last_lane = self.guests.fences.get(&home).copied().unwrap_or(ShepherdId::LAST_LOCAL);
        self.effects.push(Effect::ToHome(home, ToHome::Hello { incarnation: self.guests.incarnation, last_lane }));
        self.guests.reporter.homes.insert(home, Told::default());
        self.guests.reporter.reported_at = None;
        if self.guests.heard.insert(home) {
            let waiting = self.guests.of_home(home).map(|(_, job)| job).filter(|job| self.jobs.contains_key(job));
            waiting.collect::<Vec<_>>().into_iter().for_each(|job| self.review(job));
        }
    }

    pub fn home_lost_contact(&mut self, home: HostId) {
        self.guests.reporter.homes.remove(&home);
        self.guests.backlogs.forget_home(home);
    }

    /// Stops or restarts the starting of jobs, for a reason that homes are told. Stopping takes back what was granted ahead.
    pub fn halt(&mut self, why: Option<String>) {
        (self.halted, self.guests.reporter.trouble) = (why.is_some(), why);
    }

    pub(super) fn why_closed_to_guests(&self) -> Option<String> {
        let Reporter { trouble, failing, is_drained, .. } = &self.guests.reporter;
        let has_no_cpus = (self.whole.capacity.cpus == 0).then(|| "it runs no jobs".into());
        trouble.clone().or(failing.clone()).or(is_drained.then(|| "it is draining".into())).or(has_no_cpus)
    }

    /// Why a job cannot start here now, without naming anybody's jobs.
    pub(super) fn why_busy(&self, now: Time, job: &Job) -> String {
        let barred = self.why_barred(job).map(|(_, message)| message).or_else(|| self.why_closed_to_guests());
        barred.unwrap_or_else(|| match self.admit_now(now, job).err().map(|denial| denial.gate) {
            Some(Gate::Cap(tab)) => self.lanes.tabs.describe(tab),
            Some(Gate::Short(shortage)) => {
                let (wanted, has) = self.lanes.free.compare(&job.settings.demand, &shortage);
                format!("it needs {wanted}, with {has} free")
            }
            _ => "what is free is kept for the jobs that wait there".into(),
        })
    }

    pub(super) fn report_load(&mut self, now: Time) {
        let reporter = &mut self.guests.reporter;
        let is_woken = reporter.due_at.take() == Some(now);
        let next =
            reporter.reported_at.filter(|at| (*at..*at + REPORT_EVERY).contains(&now)).map(|at| at + REPORT_EVERY);
        if reporter.homes.is_empty() || next.is_some() {
            reporter.due_at = next.filter(|_| !reporter.homes.is_empty());
            return;
        }
        (reporter.reported_at, reporter.due_at) = (Some(now), is_woken.then_some(now + REPORT_EVERY));
        let own = Busyness {
            cpus: self.whole.capacity.cpus,
            cpus_in_use: self.cpus_in_use(),
            waiting: self.listed.values().sum(),
        };
        let busyness = ToHome::Busyness { own, group: self.group_loads() };
        for home in self.guests.reporter.homes.keys().copied().collect::<Vec<_>>() {
            let load = self.load_for(home);
            let told = self.guests.reporter.homes.entry(home).or_default();
            // First, so that a home which finds the host open knows how busy it is.
            if told.busyness.replace(busyness.clone()).as_ref() != Some(&busyness) {
                self.effects.push(Effect::ToHome(home, busyness.clone()));
            }
            if told.load.as_ref() != Some(&load) {
                self.effects.push(Effect::ToHome(home, ToHome::Load(Box::new(told.load.insert(load).clone()))));
            }
        }
    }

    fn load_for(&self, home: HostId) -> Load {
        let is_placed_by_home = |job| {
            self.guests
                .stays
                .get(job)
                .is_some_and(|stay| stay.guest.home == home && stay.guest.is_prompt && !stay.guest.is_settled)
        };
        let others =
            self.lanes.local().filter(|(_, lane)| !lane.spans.first().is_some_and(|(job, _)| is_placed_by_home(job)));
        let mut others: Vec<_> =
            others.filter_map(|(_, lane)| Some(lane.booked()?.allocation.demand.clone())).collect();
        others.sort();
        let Reporter { trouble, failing, .. } = &self.guests.reporter;
        Load {
            capacity: (*self.whole.capacity).clone(),
            others,
            takes_signals: true,
            trouble: trouble.clone(),
            failing: failing.clone(),
        }
    }
}
