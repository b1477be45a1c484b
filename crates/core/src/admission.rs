//! Whether a queue takes a job, be it submitted, moved, retried or passed on by a pipe.

use std::collections::BTreeSet;

use qyard_model::api::EventKind;
use qyard_model::config::{Pipe, Queue};
use qyard_model::ledger::{History, Job};
use qyard_model::{Account, Amounts, Demand, JobId, Measure, QueueId, Refusal, Role, Settings, Time};

use crate::caps::Party;
use crate::{Actor, Core};

/// Of a pipe's destinations, this many have their reason told.
const REFUSALS_TOLD: usize = 5;

/// A job at the door of a queue.
pub(crate) struct Entrant<'a> {
    pub(crate) party: Party,
    /// Whether it counts as an unfinished job of that party already.
    pub(crate) is_counted: bool,
    /// `None` if access lists do not matter.
    pub(crate) account: Option<&'a Account>,
    pub(crate) settings: &'a Settings,
    pub(crate) amounts: Amounts,
    pub(crate) may_pass_maximums: bool,
}

impl<'a> Entrant<'a> {
    pub(crate) fn of(job: &'a Job, account: Option<&'a Account>, history: &dyn History) -> Result<Self, Refusal> {
        let (amounts, settings) = (history.spec(job.id)?.amounts(&job.settings), &job.settings);
        Ok(Self {
            party: Party::of(job),
            is_counted: !job.state.is_final(),
            account,
            settings,
            amounts,
            may_pass_maximums: false,
        })
    }
}

impl Core {
    pub(crate) fn queue(&self, id: QueueId) -> Result<&Queue, Refusal> {
        let gone = || Refusal::conflict(format!("queue {} has been deleted", self.config.queue_names.name(id)));
        self.config.queues.get(&id).ok_or_else(gone)
    }

    /// The terms that the job would have in a queue that it is sent to by name.
    pub(crate) fn enter(&self, id: QueueId, entrant: &Entrant) -> Result<Settings, Refusal> {
        let queue = self.queue(id)?;
        if queue.is_pipe_only && entrant.account.is_some() {
            return Err(Refusal::forbidden(format!("queue {} takes jobs only through a pipe queue", queue.name)));
        }
        self.try_queue(id, entrant, &mut BTreeSet::new())
    }

    /// The first destination that takes the job, with its terms there. Otherwise, why each does not.
    pub(crate) fn first_destination(
        &self,
        pipe: &Pipe,
        entrant: &Entrant,
        tried: &mut BTreeSet<QueueId>,
    ) -> Result<(QueueId, Settings), String> {
        let mut refusals = Vec::new();
        for &destination in &pipe.destinations {
            // Pipes may fork and meet again, and no queue need be asked twice.
            match tried.insert(destination).then(|| self.try_queue(destination, entrant, tried)) {
                Some(Ok(settings)) => return Ok((destination, settings)),
                Some(Err(refusal)) if refusals.len() < REFUSALS_TOLD => refusals.push(format!("({refusal})")),
                _ => {}
            }
        }
        Err(refusals.join(" "))
    }

    pub(crate) fn try_queue(
        &self,
        id: QueueId,
        entrant: &Entrant,
        tried: &mut BTreeSet<QueueId>,
    ) -> Result<Settings, Refusal> {
        let (queue, party) = (self.queue(id)?, Party { queue: id, ..entrant.party });
        self.check_door(party, entrant.account, entrant.is_counted.then_some(entrant.party))?;
        if !entrant.may_pass_maximums {
            queue.check_maximums(&entrant.amounts)?;
        }
        let settings = queue.terms(entrant.settings, &entrant.amounts);
        self.check_fits(party, &settings.demand)?;
        if let Some(pipe) = queue.pipe.as_ref().filter(|pipe| pipe.checks_at_entry) {
            let refused =
                |why| Refusal::invalid(format!("no destination of queue {} takes the job: {why}", queue.name));
            self.first_destination(pipe, entrant, tried).map_err(refused)?;
        }
        Ok(settings)
    }

    /// All that does not depend on the size of the job.
    pub(crate) fn check_door(
        &self,
        party: Party,
        account: Option<&Account>,
        from: Option<Party>,
    ) -> Result<(), Refusal> {
        let (queue, tabs) = (self.queue(party.queue)?, &self.lanes.tabs);
        account.into_iter().try_for_each(|account| queue.check_access(account))?;
        if queue.network.is_some() {
            return Err(Refusal::invalid(format!(
                "queue {} is a network queue, which takes output and no jobs",
                queue.name
            )));
        }
        if queue.is_closed {
            return Err(Refusal::conflict(format!("queue {} is closed", queue.name)));
        }
        let is_new = |tab| from.is_none_or(|from| tabs.of(from).all(|(counted, _)| counted != tab));
        match tabs.of(party).find(|(tab, cap)| cap.measure == Measure::Jobs && tabs.room(*tab) < 1 && is_new(*tab)) {
            Some((_, cap)) => Err(Refusal::conflict(format!("{cap}, and has no room for another until one has ended"))),
            None => Ok(()),
        }
    }

    /// Why the demand can never be met. A daemon with no CPUs only keeps jobs, and has room for any.
    pub(crate) fn misfit(&self, party: Party, demand: &Demand) -> Option<String> {
        // A cap of no running jobs is a pause, and no fault of the job.
        let mut caps = self.lanes.tabs.of(party).map(|(_, cap)| cap).filter(|cap| cap.measure != Measure::Running);
        if let Some(cap) = caps.find(|cap| cap.measure.booked_by(demand) > cap.most) {
            let (wanted, advice) = (cap.measure.describe(cap.measure.booked_by(demand)), cap.measure.advice(cap.most));
            return Some(format!("asks for {wanted}, and {cap}; {advice}"));
        }
        let is_plain_fit = !demand.has_extras() && demand.cpus <= self.whole.capacity.cpus;
        let leads_away = || self.config.queues.get(&party.queue).is_some_and(|queue| queue.leads_away);
        if is_plain_fit || self.whole.capacity.cpus == 0 || leads_away() {
            None
        } else {
            self.whole.misfit(demand, "this host")
        }
    }

    pub(crate) fn check_fits(&self, party: Party, demand: &Demand) -> Result<(), Refusal> {
        let misfit = self.misfit(party, demand).or_else(|| self.fits_no_host(party.queue, demand));
        misfit.map_or(Ok(()), |misfit| Err(Refusal::invalid(format!("the job {misfit}"))))
    }

    pub(crate) fn move_job(
        &mut self,
        now: Time,
        actor: &Actor,
        (id, to): (JobId, QueueId),
        history: &dyn History,
    ) -> Result<(), Refusal> {
        let job = &self.jobs[&id].job;
        let cannot = |refusal: Refusal| Refusal { message: format!("cannot move job {id}: {refusal}"), ..refusal };
        if job.tally.queued + job.tally.held == 0 || (job.started_at.is_some() && self.queue(to)?.pipe.is_some()) {
            return Err(cannot(Refusal::conflict("it has started")));
        }
        if self.lanes.holding(id).next().is_some() {
            let next_step = format!("tasks of it are running; `qyard hold {id}`, and move it when they have ended");
            return Err(cannot(Refusal::conflict(next_step)));
        }
        if job.queue == to {
            return Ok(());
        }
        let account = (actor.role == Role::User || actor.account.user == job.owner).then_some(&*actor.account);
        let entrant = Entrant { may_pass_maximums: actor.manages(job.owner), ..Entrant::of(job, account, history)? };
        let settings = self.enter(to, &entrant).map_err(cannot)?;
        self.transfer(now, id, (to, settings), EventKind::Moved, actor.signature(job.owner));
        Ok(())
    }

    pub(crate) fn transfer(
        &mut self,
        now: Time,
        id: JobId,
        (to, settings): (QueueId, Settings),
        kind: EventKind,
        by: Option<String>,
    ) {
        self.list(id, false);
        self.count(id, false);
        self.stop_routing(id);
        self.renew_offers(id);
        let job = &mut self.entry_mut(id).job;
        let from = std::mem::replace(&mut job.queue, to);
        job.settings = settings;
        let [from, to] = [from, to].map(|queue| self.config.queue_names.name(queue));
        let detail = format!("from {from} to {to}{}", by.map(|by| format!(", {by}")).unwrap_or_default());
        self.note(now, id, kind, None, Some(detail));
        self.touch(now, id);
    }
}
