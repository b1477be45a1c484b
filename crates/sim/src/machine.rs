//! One machine: a daemon around the real core and store, and its shepherds.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use qyard_core::{Actor, Award, Bar, Command, Core, Effect, Fate, Ticket};
use qyard_model::api::{ControlResult, EventKind};
use qyard_model::ledger::{Change, Scope};
use qyard_model::shepherd::{AttemptId, Report};
use qyard_model::{Capacity, Exit, JobId, Outcome, QueueId, Reason, Role, ShepherdId, Tasks, Time};
use qyard_store::Store;

use crate::shepherd::{Message, Running, Shepherd};
use crate::site::{self, Party, Site};
use crate::truth::{self, Life, Truth};
use crate::{Fault, Summary, Verdict, promise, sound, users};

pub(crate) struct Machine {
    rng: Rng,
    /// By its own clock.
    pub(crate) now: Time,
    capacity: Arc<Capacity>,
    pub(crate) site: Site,
    depth: NonZeroUsize,
    pub(crate) store: Store,
    core: Core,
    /// Since the core last advanced.
    has_input: bool,
    /// Those with a journal, alive or not, and whether the core has been told that they are gone.
    shepherds: BTreeMap<ShepherdId, (Shepherd, bool)>,
    parties: BTreeMap<AttemptId, Party>,
    pub(crate) fails_every_launch: bool,
    /// Picks the effects that a broken daemon lets out before their commit.
    pub(crate) is_hasty_with: fn(&Effect) -> bool,

    /// Of the jobs that were submitted here.
    pub(crate) truth: Truth,
    pub(crate) summary: Summary,
    /// What has become of attempts here, for the caller to enter in the truth of their homes.
    pub(crate) lives: Vec<(AttemptId, Life)>,
    /// Effects that concern other hosts, for the caller to carry out.
    pub(crate) outbound: Vec<Effect>,

    // What waits for the commit.
    effects: Vec<Effect>,
    submitted: Vec<JobId>,
    /// The tasks that an answer will bar from starting.
    tickets: BTreeMap<Ticket, (JobId, Vec<u32>)>,
    last_ticket: u64,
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

impl Machine {
    pub(crate) fn new(mut rng: Rng, now: Time, capacity: Capacity, site: Site) -> Self {
        let (capacity, mut store) = (Arc::new(capacity), sound(Store::in_memory()));
        // Shallow, so that a few jobs are enough for some to be parked.
        let depth = NonZeroUsize::MIN.saturating_add(rng.usize(..3));
        Self {
            core: restore(now, (&site, &capacity, depth), &mut store, &[]),
            site,
            depth,
            rng,
            now,
            capacity,
            store,
            has_input: true,
            shepherds: BTreeMap::new(),
            parties: BTreeMap::new(),
            fails_every_launch: false,
            is_hasty_with: |_| false,
            truth: Truth::default(),
            summary: Summary::default(),
            lives: Vec::new(),
            outbound: Vec::new(),
            effects: Vec::new(),
            submitted: Vec::new(),
            tickets: BTreeMap::new(),
            last_ticket: 0,
        }
    }

    pub(crate) fn core(&self) -> &Core {
        &self.core
    }

    pub(crate) fn input(&mut self) -> &mut Core {
        self.has_input = true;
        &mut self.core
    }

    /// For an input that may look something up.
    pub(crate) fn input_with_history(&mut self) -> (&mut Core, &Store) {
        self.flush();
        self.has_input = true;
        (&mut self.core, &self.store)
    }

    /// Whether the real daemon would wake for a turn.
    pub(crate) fn is_due(&self) -> bool {
        self.has_input || self.core.next_deadline().is_some_and(|at| at <= self.now)
    }

    pub(crate) fn shepherds(&self) -> Vec<ShepherdId> {
        self.shepherds.keys().copied().collect()
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = &Running> {
        self.shepherds.values().filter_map(|(shepherd, _)| shepherd.running.as_ref())
    }

    pub(crate) fn has_busy_shepherd(&self) -> bool {
        self.shepherds.values().any(|(shepherd, _)| shepherd.is_busy())
    }

    fn flush(&mut self) {
        let changes = self.core.take_changes();
        for change in &changes {
            match change {
                Change::Event { kind: EventKind::Routed, .. } => self.summary.routed += 1,
                Change::Event { kind: EventKind::NotRouted, detail: Some(why), .. } => {
                    self.summary.routing_loops += usize::from(why.contains("routing loop"));
                }
                Change::Event { kind: EventKind::CancelRequested, job, detail: Some(detail), .. }
                    if detail.contains("out of contact") =>
                {
                    self.summary.out_of_contact += 1;
                    self.tickets.retain(|_, (barred, _)| barred != job);
                }
                _ => {}
            }
        }
        sound(self.store.apply(&changes));
    }

    pub(crate) fn pause(&mut self, queue: Option<QueueId>) {
        self.site.pause(queue);
        let (config, capacity) = (self.site.config.clone(), self.capacity.clone());
        self.input().configure(config, capacity);
    }

    pub(crate) fn pause_at_random(&mut self) {
        let queue = self.site.some_queue(&mut self.rng);
        let paused = self.rng.bool().then_some(queue);
        self.pause(paused);
    }

    pub(crate) fn submit(&mut self) {
        let (now, (job, known)) =
            (self.now, users::new_job(&mut self.rng, self.now, (&self.capacity, &self.site), &self.truth));
        let (core, store) = self.input_with_history();
        if let Ok(id) = core.submit(now, job, &**store) {
            self.truth.jobs.insert(id, known);
            self.submitted.push(id);
        }
    }

    pub(crate) fn control_at_random(&mut self) {
        if let Some((command, scope)) = users::command(&mut self.rng, &self.site, &self.truth) {
            let job = scope.job;
            self.flush();
            let why = self.core.why(self.now, job, &*self.store);
            assert!(why.is_none_or(|why| !why.message.is_empty()), "job {job} waits for no reason");
            self.control(command, scope);
        }
    }

    fn control(&mut self, command: Command, scope: Scope) {
        self.flush();
        let (job, known) = (scope.job, &self.truth.jobs[&scope.job]);
        let tasks = scope.tasks[0].overlap(Tasks { first: 0, last: known.tasks - 1 });
        let actor = Actor { account: site::account(known.owner.0), role: Role::User };
        self.last_ticket += 1;
        let (now, ticket) = (self.now, Ticket(self.last_ticket));
        match command {
            // A hold does not keep a task that was running from its automatic retry.
            Command::Hold if known.settings.retries > 0 => {}
            Command::Cancel | Command::Hold => {
                self.tickets.insert(ticket, (job, tasks.into_iter().flat_map(Tasks::positions).collect()));
            }
            // A retry also brings back dependents, which are later jobs.
            Command::Release | Command::Retry(_) | Command::Requeue(_) => {
                self.truth.barred.retain(|(barred, _)| *barred < job);
                self.tickets.retain(|_, (barred, _)| *barred < job);
                self.truth.retried.extend(matches!(command, Command::Retry(_)).then_some(job));
                self.truth.requeued.extend(matches!(command, Command::Requeue(_)).then_some(job));
            }
            _ => {}
        }
        let (core, store) = self.input_with_history();
        sound(core.control(now, ticket, actor, command, vec![scope], &**store));
    }

    /// Releases and resumes all that is stopped.
    pub(crate) fn let_all_go_on(&mut self) -> Verdict {
        self.commit();
        for id in sound(self.store.unfinished()).into_iter().filter(|id| !id.is_guest()) {
            promise!(self.truth.jobs.contains_key(&id), "job {id} was never submitted");
            let job = sound(self.store.find_job(id));
            if job.is_some_and(|job| job.paused || job.tally.held + job.tally.suspended > 0) {
                [Command::Release, Command::Resume]
                    .into_iter()
                    .for_each(|it| self.control(it, Scope::whole(id, false)));
            }
        }
        Ok(())
    }

    /// Why each unfinished job waits, for when they wait for good.
    pub(crate) fn excuses(&self) -> Vec<String> {
        let excuse = |id| {
            let why = self.core.why(self.now, id, &*self.store).map(|why| why.message);
            format!("job {id}: {why:?} {:?}", sound(self.store.spans(id, Tasks::ALL, 3, |_| true)))
        };
        sound(self.store.unfinished()).into_iter().map(excuse).collect()
    }

    pub(crate) fn advance(&mut self) {
        if self.core.needs_history() {
            self.flush();
        }
        self.has_input = false;
        sound(self.core.advance(self.now, &*self.store));
        self.core.check_none_is_overlooked(self.now);
        self.stage_effects();
    }

    fn stage_effects(&mut self) {
        for effect in self.core.take_effects() {
            match effect {
                Effect::Hire(id) => drop(self.shepherds.insert(id, (Shepherd::default(), false))),
                effect if (self.is_hasty_with)(&effect) => self.carry_out(effect),
                effect => self.effects.push(effect),
            }
        }
    }

    pub(crate) fn commit(&mut self) {
        // An offer can hire a shepherd, whose journal must be there before its grant is durable.
        self.stage_effects();
        self.flush();
        sound(self.store.commit());
        self.truth.acknowledged.extend(self.submitted.drain(..));
        std::mem::take(&mut self.effects).into_iter().for_each(|effect| self.carry_out(effect));
    }

    fn carry_out(&mut self, effect: Effect) {
        let now = self.now;
        let (id, message) = match effect {
            Effect::Grant(Award { shepherd, first, count, allocation, queue, owner, group, .. }) => {
                // Now and then the owner cannot be looked up.
                if self.rng.u8(..50) == 0 {
                    return self.input().withhold(shepherd, owner, Bar::Unknown);
                }
                let ids = (0..count).map(|number| AttemptId { position: first.position + number, ..first });
                self.parties.extend(ids.map(|id| (id, (queue, owner, group))));
                self.summary.granted_ahead += count as usize - 1;
                (shepherd, Message::Grant { first, count, allocation })
            }
            Effect::Order(shepherd, order) => (shepherd, Message::Order(order)),
            Effect::Forget(shepherd) => return drop(self.shepherds.remove(&shepherd)),
            Effect::Answer(ticket, result) => return self.answer(ticket, &result),
            Effect::LookUp(user) => return self.input().introduce(now, site::account(user.0)),
            Effect::ProbeGpus => return self.input().gpus_probed(now, Default::default()),
            other => return self.outbound.push(other),
        };
        if let Some((shepherd, _)) = self.shepherds.get_mut(&id) {
            shepherd.inbox.push_back(message);
        }
    }

    fn answer(&mut self, ticket: Ticket, result: &ControlResult) {
        let is_excused = result.refused.iter().any(|refusal| refusal.message.contains("out of contact"));
        self.summary.revived += result.revived.len();
        self.summary.out_of_contact += usize::from(is_excused);
        if let Some((job, positions)) =
            self.tickets.remove(&ticket).filter(|_| !result.changed.is_empty() && !is_excused)
        {
            self.truth.barred.extend(positions.into_iter().map(|position| (job, position)));
        }
    }

    /// The shepherd ends what is due, reads one message or none, and starts what it may.
    pub(crate) fn let_work(&mut self, id: ShepherdId) -> Verdict {
        let Some((shepherd, _)) = self.shepherds.get_mut(&id).filter(|(shepherd, _)| !shepherd.is_dead) else {
            return Ok(());
        };
        self.lives.extend(shepherd.finish_if_due(self.now).map(|(id, outcome)| (id, Life::Ended(outcome))));
        if self.rng.u8(..4) > 0 {
            shepherd.take_message();
        }
        if shepherd.running.is_some() {
            if self.rng.u8(..4) == 0 {
                shepherd.announce();
            }
        } else if let Some((id, allocation)) = shepherd.granted.pop_front() {
            self.lives.push((id, Life::Running));
            let is_long = self.store.name(id.job).is_ok_and(|name| name == users::LONG.into());
            let takes = Duration::from_micros(if is_long { self.rng.u64(..400_000) } else { 100 });
            let outcome = match self.fails_every_launch {
                true => Outcome::without_exit(Reason::PrologueFailed),
                false => Outcome { exit: Some(Exit::Code(u8::from(self.rng.u8(..12) == 0))), reason: None },
            };
            shepherd.start(Running {
                id,
                allocation,
                started_at: self.now,
                ends_at: self.now + takes,
                outcome,
                has_output: self.rng.u8(..10) == 0,
                suspended: false,
                cancelled: false,
            });
            truth::check_fit(&self.capacity, &self.running().map(|task| &task.allocation).collect::<Vec<_>>())?;
            self.site.check_limits(
                &self.running().map(|task| (self.parties[&task.id], &task.allocation)).collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }

    pub(crate) fn hear(&mut self, id: ShepherdId) {
        let Some((shepherd, is_buried @ false)) = self.shepherds.get_mut(&id) else { return };
        let count = if shepherd.is_dead { shepherd.outbox.len() } else { self.rng.usize(..=shepherd.outbox.len() * 2) };
        self.has_input |= count > 0;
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
        self.lives.extend(shepherd.running.take().map(|running| (running.id, Life::Killed)));
        shepherd.journal.iter().for_each(|report| self.core.report(self.now, id, *report));
        self.core.shepherd_gone(self.now, id, fate);
        self.has_input = true;
    }

    /// If the daemon starts again, `set_up` is the first that its core hears.
    pub(crate) fn strike(&mut self, fault: Fault, set_up: impl FnOnce(&mut Core)) {
        if fault == Fault::ShepherdKilled {
            let victim = self.rng.choice(self.shepherds.values_mut().collect::<Vec<_>>());
            return victim.into_iter().for_each(|(shepherd, _)| shepherd.is_dead = true);
        }
        sound(self.store.roll_back());
        self.effects.clear();
        self.tickets.clear();
        self.submitted.drain(..).for_each(|job| drop(self.truth.jobs.remove(&job)));
        let journals = self.shepherds();
        self.core = restore(self.now, (&self.site, &self.capacity, self.depth), &mut self.store, &journals);
        set_up(self.input());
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
            if let (false, Report::Ended { id, outcome, .. }) = (survives, report) {
                self.lives.push((*id, Life::EndedUnsaved(*outcome)));
            }
            survives
        });
    }
}
