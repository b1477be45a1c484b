//! One machine: a daemon around the real core and store, its shepherds, and the clock.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use qyard_core::{Actor, Award, Bar, Command, Core, Effect, Fate, Ticket};
use qyard_model::api::EventKind;
use qyard_model::ledger::{Change, Scope};
use qyard_model::shepherd::AttemptId;
use qyard_model::{Capacity, JobId, QueueId, Role, ShepherdId, Tasks, Time};
use qyard_store::Store;

use crate::shepherd::{Message, Running, Shepherd};
use crate::site::{self, Site};
use crate::truth::{self, Life, Truth};
use crate::{Fault, Scenario, Summary, Verdict, promise, users};

/// Rounds in which everything must end once the faults have stopped.
const MOST_ROUNDS: u32 = 100_000;

pub(crate) struct World {
    rng: Rng,
    now: Time,
    capacity: Arc<Capacity>,
    site: Site,
    depth: NonZeroUsize,
    store: Store,
    core: Core,
    /// Those with a journal, alive or not, and whether the core has been told that they are gone.
    shepherds: BTreeMap<ShepherdId, (Shepherd, bool)>,
    truth: Truth,
    summary: Summary,
    acts_before_commit: bool,

    // What waits for the commit.
    effects: Vec<Effect>,
    submitted: Vec<JobId>,
    /// The tasks that an answer will bar from starting.
    tickets: BTreeMap<Ticket, (JobId, Vec<u32>)>,
    last_ticket: u64,
}

fn sound<T>(result: Result<T, impl std::fmt::Debug>) -> T {
    result.expect("a store in memory does not fail")
}

fn restore(
    now: Time,
    (site, capacity, depth): (&Site, &Arc<Capacity>, NonZeroUsize),
    store: &mut Store,
    journals: &[ShepherdId],
) -> Core {
    let (snapshot, damaged) = sound(store.load(now));
    assert!(damaged.is_empty(), "the store set aside {damaged:?}");
    let terms = (site.config.clone(), capacity.clone());
    let mut core = sound(Core::restore(now, terms, snapshot, journals, ShepherdId(0), &**store));
    core.set_backfill_depth(depth);
    core
}

impl World {
    pub(crate) fn new(scenario: &Scenario) -> Self {
        let mut rng = Rng::with_seed(scenario.seed);
        let (now, capacity, mut store) = (Time(1), Arc::new(users::host(&mut rng)), sound(Store::in_memory()));
        // Shallow, so that a few jobs are enough for some to be parked.
        let (site, depth) = (Site::new(&mut rng), NonZeroUsize::MIN.saturating_add(rng.usize(..3)));
        Self {
            core: restore(now, (&site, &capacity, depth), &mut store, &[]),
            site,
            depth,
            rng,
            now,
            capacity,
            store,
            shepherds: BTreeMap::new(),
            truth: Truth::default(),
            summary: Summary::default(),
            acts_before_commit: scenario.acts_before_commit,
            effects: Vec::new(),
            submitted: Vec::new(),
            tickets: BTreeMap::new(),
            last_ticket: 0,
        }
    }

    pub(crate) fn run(mut self, scenario: &Scenario) -> Verdict<Summary> {
        for step in 0..scenario.steps {
            scenario.faults.iter().filter(|(at, _)| *at == step).for_each(|(_, fault)| self.strike(*fault));
            self.step()?;
        }
        self.drain()?;
        let lost_to_reboots = self.truth.audit(&self.store)?;
        Ok(Summary { attempts: self.truth.attempts.len(), lost_to_reboots, ..self.summary })
    }

    fn step(&mut self) -> Verdict {
        self.now =
            self.now + Duration::from_micros(if self.rng.u8(..30) == 0 { 150_000 } else { self.rng.u64(..1500) });
        let shepherd = self.rng.choice(self.shepherds.keys().copied().collect::<Vec<_>>());
        match (self.rng.u8(..100), shepherd) {
            (0..7, _) => self.submit(),
            (7..12, _) => users::command(&mut self.rng, &self.site, &self.truth)
                .into_iter()
                .for_each(|(command, scope)| self.control(command, scope)),
            (12..55, Some(id)) => self.let_work(id)?,
            (55..70, Some(id)) => self.hear(id),
            (70..85, _) => self.advance(),
            (85, _) => {
                let queue = self.site.some_queue(&mut self.rng);
                let paused = self.rng.bool().then_some(queue);
                self.pause(paused);
            }
            _ => self.commit(),
        }
        self.core.check_invariants();
        Ok(())
    }

    fn flush(&mut self) {
        let changes = self.core.take_changes();
        self.summary.routed +=
            changes.iter().filter(|it| matches!(it, Change::Event { kind: EventKind::Routed, .. })).count();
        sound(self.store.apply(&changes));
    }

    fn pause(&mut self, queue: Option<QueueId>) {
        self.site.pause(queue);
        self.core.configure(self.site.config.clone(), self.capacity.clone());
    }

    fn submit(&mut self) {
        self.flush();
        let (job, known) = users::new_job(&mut self.rng, self.now, (&self.capacity, &self.site), &self.truth);
        if let Ok(id) = self.core.submit(self.now, job, &*self.store) {
            self.truth.jobs.insert(id, known);
            self.submitted.push(id);
        }
    }

    fn control(&mut self, command: Command, scope: Scope) {
        self.flush();
        let (job, known) = (scope.job, &self.truth.jobs[&scope.job]);
        let tasks = scope.tasks[0].overlap(Tasks { first: 0, last: known.tasks - 1 });
        let actor = Actor { account: site::account(known.owner.0), role: Role::User };
        self.last_ticket += 1;
        match command {
            // A hold does not keep a task that was running from its automatic retry.
            Command::Hold if known.settings.retries > 0 => {}
            Command::Cancel | Command::Hold => {
                self.tickets
                    .insert(Ticket(self.last_ticket), (job, tasks.into_iter().flat_map(Tasks::positions).collect()));
            }
            // A retry also brings back dependents, which are later jobs.
            Command::Release | Command::Retry(_) => {
                self.truth.barred.retain(|(barred, _)| *barred < job);
                self.tickets.retain(|_, (barred, _)| *barred < job);
                self.truth.retried.extend(matches!(command, Command::Retry(_)).then_some(job));
            }

            _ => {}
        }
        sound(self.core.control(self.now, Ticket(self.last_ticket), actor, command, vec![scope], &*self.store));
    }

    fn advance(&mut self) {
        if self.core.needs_history() {
            self.flush();
        }
        sound(self.core.advance(self.now, &*self.store));
        self.core.check_none_is_overlooked(self.now);
        for effect in self.core.take_effects() {
            match effect {
                Effect::Hire(id) => drop(self.shepherds.insert(id, (Shepherd::default(), false))),
                effect if self.acts_before_commit => self.carry_out(effect),
                effect => self.effects.push(effect),
            }
        }
    }

    fn commit(&mut self) {
        self.flush();
        sound(self.store.commit());
        self.truth.acknowledged.extend(self.submitted.drain(..));
        std::mem::take(&mut self.effects).into_iter().for_each(|effect| self.carry_out(effect));
    }

    fn carry_out(&mut self, effect: Effect) {
        let (id, message) = match effect {
            Effect::Grant(Award { shepherd, first, count, allocation, queue, owner, group, .. }) => {
                // Now and then the owner cannot be looked up.
                if self.rng.u8(..50) == 0 {
                    return self.core.withhold(shepherd, owner, Bar::Unknown);
                }
                let ids = (0..count).map(|number| AttemptId { position: first.position + number, ..first });
                self.truth.parties.extend(ids.map(|id| (id, (queue, owner, group))));
                self.summary.granted_ahead += count as usize - 1;
                (shepherd, Message::Grant { first, count, allocation })
            }
            Effect::Order(shepherd, order) => (shepherd, Message::Order(order)),
            Effect::Forget(shepherd) => return drop(self.shepherds.remove(&shepherd)),
            Effect::Answer(ticket, result) => {
                self.summary.revived += result.revived.len();
                if let Some((job, positions)) = self.tickets.remove(&ticket).filter(|_| !result.changed.is_empty()) {
                    self.truth.barred.extend(positions.into_iter().map(|position| (job, position)));
                }
                return;
            }
            Effect::Hire(_) => return,
            Effect::LookUp(user) => return self.core.introduce(self.now, site::account(user.0)),
            Effect::ProbeGpus => return self.core.gpus_probed(self.now, Default::default()),
        };
        if let Some((shepherd, _)) = self.shepherds.get_mut(&id) {
            shepherd.inbox.push_back(message);
        }
    }

    /// The shepherd ends what is due, reads one message or none, and starts what it may.
    fn let_work(&mut self, id: ShepherdId) -> Verdict {
        let Some((shepherd, _)) = self.shepherds.get_mut(&id).filter(|(shepherd, _)| !shepherd.is_dead) else {
            return Ok(());
        };
        self.truth.attempts.extend(shepherd.finish_if_due(self.now).map(|(id, outcome)| (id, Life::Ended(outcome))));
        if self.rng.u8(..4) > 0 {
            shepherd.take_message();
        }
        if shepherd.running.is_some() {
            if self.rng.u8(..4) == 0 {
                shepherd.announce();
            }
        } else if let Some((id, allocation)) = shepherd.granted.pop_front() {
            self.truth.start(self.now, id)?;
            let takes =
                Duration::from_micros(if self.truth.jobs[&id.job].is_long { self.rng.u64(..400_000) } else { 100 });
            let exit_code = u8::from(self.rng.u8(..12) == 0);
            shepherd.start(Running {
                id,
                allocation,
                started_at: self.now,
                ends_at: self.now + takes,
                exit_code,
                suspended: false,
                cancelled: false,
            });
            let running = || self.shepherds.values().filter_map(|(shepherd, _)| shepherd.running.as_ref());
            truth::check_fit(&self.capacity, &running().map(|task| &task.allocation).collect::<Vec<_>>())?;

            self.site.check_limits(
                &running().map(|task| (self.truth.parties[&task.id], &task.allocation)).collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }

    fn hear(&mut self, id: ShepherdId) {
        let Some((shepherd, is_buried @ false)) = self.shepherds.get_mut(&id) else { return };
        let count = if shepherd.is_dead { shepherd.outbox.len() } else { self.rng.usize(..=shepherd.outbox.len() * 2) };
        shepherd
            .outbox
            .drain(..count.min(shepherd.outbox.len()))
            .for_each(|report| self.core.report(self.now, id, report));
        if shepherd.is_dead {
            *is_buried = true;
            self.bury(id, Fate::Exited);
        }
    }

    fn bury(&mut self, id: ShepherdId, fate: Fate) {
        let (shepherd, _) = self.shepherds.get_mut(&id).expect("a shepherd that the core knows has a journal");
        self.truth.attempts.extend(shepherd.running.take().map(|running| (running.id, Life::Killed)));
        shepherd.journal.iter().for_each(|report| self.core.report(self.now, id, *report));
        self.core.shepherd_gone(self.now, id, fate);
    }

    fn strike(&mut self, fault: Fault) {
        if fault == Fault::ShepherdKilled {
            let victim = self.rng.choice(self.shepherds.values_mut().collect::<Vec<_>>());
            return victim.into_iter().for_each(|(shepherd, _)| shepherd.is_dead = true);
        }
        sound(self.store.roll_back());
        self.effects.clear();
        self.tickets.clear();
        self.submitted.drain(..).for_each(|job| drop(self.truth.jobs.remove(&job)));
        let journals: Vec<_> = self.shepherds.keys().copied().collect();
        self.core = restore(self.now, (&self.site, &self.capacity, self.depth), &mut self.store, &journals);
        for (shepherd, is_buried) in self.shepherds.values_mut() {
            *is_buried = fault == Fault::PowerLoss;
            shepherd.is_dead |= fault == Fault::PowerLoss || (shepherd.running.is_none() && self.rng.bool());
            if shepherd.is_dead { shepherd.disconnect() } else { shepherd.reconnect() }
        }
        if fault == Fault::PowerLoss {
            for id in journals {
                self.lose_unsynced(id);
                self.bury(id, Fate::Rebooted);
            }
            // The daemon commits the new boot id with these losses, and else does all this again.
            self.commit();
        }
    }

    fn lose_unsynced(&mut self, id: ShepherdId) {
        let Some((shepherd, _)) = self.shepherds.get_mut(&id) else { return };
        shepherd.journal.retain(|report| {
            let survives = self.rng.bool();
            if let (false, qyard_model::shepherd::Report::Ended { id, outcome, .. }) = (survives, report) {
                self.truth.attempts.insert(*id, Life::EndedBeforePowerLoss(*outcome));
            }
            survives
        });
    }

    /// With no more faults, and nothing held or suspended, everything must end.
    fn drain(&mut self) -> Verdict {
        self.pause(None);
        for round in 0..MOST_ROUNDS {
            self.now = self.now + Duration::from_millis(if round % 16 == 0 { 200 } else { 1 });
            if round % 64 == 0 {
                self.commit();
                for job in sound(self.store.unfinished()) {
                    promise!(self.truth.jobs.contains_key(&job), "job {job} was never submitted");
                    [Command::Release, Command::Resume]
                        .into_iter()
                        .for_each(|command| self.control(command, Scope::whole(job, false)));
                }
            }
            for id in self.shepherds.keys().copied().collect::<Vec<_>>() {
                for _ in 0..8 {
                    self.now = self.now + Duration::from_micros(100);
                    self.let_work(id)?;
                }
                self.hear(id);
            }
            self.advance();
            self.commit();
            self.core.check_invariants();
            if self.core.unfinished_jobs() == 0 {
                promise!(self.core.cpus_in_use() == 0, "CPUs are booked with nothing to run");
                return Ok(());
            }
        }
        Err(format!("the queue is wedged on {:?}", sound(self.store.unfinished())))
    }
}
