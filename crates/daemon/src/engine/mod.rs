//! The one owner of core and store. Each turn takes the inputs that have gathered, commits what
//! they changed, and only then lets their answers and effects out.

mod configuring;
mod grants;
mod links;
mod peers;
mod pruning;
mod recovery;
mod requests;
mod trouble;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use qyard_core::{Bar, Core, Effect, Fate, INPUTS_PER_TURN, StageInFailure, Ticket};
use qyard_host::{journal, machine};
use qyard_model::api::{Action, ControlResult, Free, HostStanding, Pruned, QueueLoad, Why};
use qyard_model::config::Problem;
use qyard_model::custody::CustodyChange;
use qyard_model::ledger::{Change, Job};
use qyard_model::shepherd::Order;
use qyard_model::{Account, GroupId, HostId, JobId, QueueId, Refusal, ShepherdId, Time, UserId};
use qyard_store::{Result, Store};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};

pub(crate) use requests::{Admission, Chosen};

use crate::cluster::{Standing, channel, head, transfer};
use crate::setup::{Setup, probe_gpus};
use crate::site::{Site, blocking, locked};
use grants::look_up;
use links::{Links, News};
use trouble::Trouble;

/// How long changes that nobody waits for may ride on a later commit. Shepherds' journals hold them meanwhile.
const COMMIT_WITHIN: Duration = Duration::from_millis(50);
/// After a commit that took longer, turns run off the event loop, which goes on serving.
const QUICK_COMMIT: Duration = Duration::from_millis(2);
/// How long a stopping daemon waits for shepherds to give back what they have not started.
const STOP_WITHIN: Duration = Duration::from_secs(2);

pub(crate) type Reply<T> = oneshot::Sender<std::result::Result<T, Refusal>>;

type Consigned = (HostId, ShepherdId);

pub(crate) enum Input {
    Submit(Box<Admission>, Reply<JobId>),
    Control(Box<Chosen>, Action, Reply<ControlResult>),
    Step(Box<(qyard_model::UserId, qyard_model::Target, qyard_model::api::StepRow)>, Reply<()>),
    /// Prunes one batch, and says whether there is more.
    Prune(Box<Chosen>, Reply<(Pruned, bool)>),
    /// Answered once everything before it is committed, or cannot be.
    Sync(Reply<Load>),
    Shepherd {
        generation: u64,
        id: ShepherdId,
        news: News,
    },
    /// `None` if nothing of the job is left to start. With the consignment, if it waits in a host's queue.
    Why(JobId, Reply<Option<(Why, Option<Consigned>)>>),
    /// The same for the guest in that consignment of that home.
    WhyHere(HostId, ShepherdId, Reply<Option<Why>>),
    Channel {
        peer: HostId,
        serial: u64,
        event: channel::Event,
    },
    Stand(Arc<Standing>, Reply<()>),
    Hosts(Reply<Hosts>),
    /// The head has forgotten this host.
    Revoked,
    StagedIn(JobId, std::result::Result<(), StageInFailure>),
    ParcelDone {
        job: JobId,
        position: u32,
        result: std::result::Result<Option<String>, String>,
    },
    /// A host keeps the output of this task, for this reason.
    LeftBehind(Box<Job>, u32, String),
    /// Puts it in force unless there are problems, or this is only a trial.
    Configure {
        setup: Arc<Setup>,
        is_trial: bool,
        reply: Reply<Vec<Problem>>,
    },
    /// How each queue stands, with its caps as they apply to this user and group.
    Queues(UserId, GroupId, Reply<BTreeMap<QueueId, (QueueLoad, Vec<String>)>>),
    /// The notice with this number is done with.
    Delivered(i64, Reply<()>),
    /// For the timeline of a job that may have left the core.
    Note(Box<Change>),
    LookedUp(Arc<Account>),
    /// The GPUs that may not be handed out.
    GpusProbed(BTreeSet<String>),
    /// A reader has run into a damaged page.
    CheckStore,
    Stop,
}

#[derive(Default)]
pub(crate) struct Load {
    pub(crate) cpus_in_use: u32,
    pub(crate) free: Free,
    pub(crate) unfinished_jobs: u64,
    pub(crate) trouble: Option<String>,
}

pub(crate) struct Hosts {
    pub(crate) standings: BTreeMap<HostId, HostStanding>,
    pub(crate) has_guests: bool,
    pub(crate) has_consignments: bool,
}

/// An answer that waits for the commit, and is told if that failed.
type Deferred = Box<dyn FnOnce(Option<&Refusal>) + Send>;

pub(crate) struct Engine {
    site: Arc<Site>,
    /// Ahead of the site's while a change of it is yet to be committed.
    setup: Arc<Setup>,
    standing: Arc<Standing>,
    store: Store,
    /// `None` from a failure of the store until it has been read again.
    core: Option<Core>,
    links: Links,
    peers: peers::Peers,
    trouble: Trouble,
    prune_at: Instant,
    prune_guests_at: Option<Instant>,
    has_pruned_guests: bool,
    may_have_unused_blobs: bool,
    stop_by: Option<Instant>,
    is_disk_slow: bool,

    // What the open transaction holds up.
    commit_by: Option<Instant>,
    answers: Vec<Deferred>,
    syncs: Vec<Reply<Load>>,
    orders: Vec<(ShepherdId, Order)>,
    forgotten: Vec<ShepherdId>,
    changed: Vec<Job>,
    /// Jobs may have been set aside or lost, which `changed` does not show.
    is_reloaded: bool,
    has_notices: bool,
    has_parcels: bool,

    /// Commands that the core has yet to answer, with what was refused before it saw them.
    tickets: BTreeMap<Ticket, (Reply<ControlResult>, Vec<Refusal>)>,
    last_ticket: u64,
}

impl Engine {
    pub(crate) fn new(site: Arc<Site>, store: Store) -> Box<Self> {
        Box::new(Self {
            links: Links::new(site.clone()),
            peers: Default::default(),
            setup: site.setup(),
            standing: site.standing(),
            site,
            store,
            core: None,
            trouble: Trouble::default(),
            prune_at: Instant::now(),
            prune_guests_at: None,
            has_pruned_guests: false,
            may_have_unused_blobs: true,
            stop_by: None,
            is_disk_slow: false,
            commit_by: None,
            answers: Vec::new(),
            syncs: Vec::new(),
            orders: Vec::new(),
            forgotten: Vec::new(),
            changed: Vec::new(),
            is_reloaded: false,
            has_notices: false,
            has_parcels: false,
            tickets: BTreeMap::new(),
            last_ticket: 0,
        })
    }

    pub(crate) async fn run(mut self: Box<Self>, mut inbox: mpsc::UnboundedReceiver<Input>) -> std::io::Result<()> {
        let alarm = machine::Alarm::new()?;
        let (mut ringing, mut rings) = (pipe::Receiver::from_owned_fd_unchecked(alarm.descriptor()?)?, [0; 8]);
        let (mut inputs, mut alarm_at) = (Vec::new(), None);
        loop {
            let batch = std::mem::take(&mut inputs);
            if self.is_disk_slow {
                self = blocking(move || (self.turn(batch), self).1).await;
            } else {
                self.turn(batch);
            }
            if self
                .stop_by
                .is_some_and(|by| by <= Instant::now() || !self.core.as_ref().is_some_and(Core::is_recalling))
            {
                return Ok(());
            }

            let due = self.core.as_ref().and_then(Core::next_deadline);
            // One that has gone off does not ring again unless it is set again.
            if std::mem::replace(&mut alarm_at, due) != due || due.is_some_and(|due| due <= Time::now()) {
                alarm.set(due)?;
            }
            let deadline = [self.commit_by, self.stop_by, self.prune_guests_at, self.trouble.deadline()]
                .into_iter()
                .flatten()
                .min();
            tokio::select! {
                biased;
                _ = inbox.recv_many(&mut inputs, INPUTS_PER_TURN) => {}
                rang = ringing.read(&mut rings) => drop(rang?),
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
            }
        }
    }

    fn turn(&mut self, inputs: Vec<Input>) {
        let now = Time::now();
        self.trouble.look_again(&self.site.home);
        if self.core.is_none() && self.trouble.may_reload() {
            self.attempt(|engine| engine.recover(now));
        }
        for input in inputs {
            self.attempt(|engine| engine.take(now, input));
        }
        self.attempt(|engine| engine.conclude(now));
        if self.core.is_some() && self.store.has_met_corruption() {
            self.attempt(|engine| engine.store.check());
        }
        for reply in std::mem::take(&mut self.syncs) {
            let _ = reply.send(Ok(Load {
                cpus_in_use: self.core.as_ref().map_or(0, Core::cpus_in_use),
                unfinished_jobs: self.core.as_ref().map_or(0, Core::unfinished_jobs) as u64,
                free: self.core.as_ref().map(Core::free).unwrap_or_default(),
                trouble: self.trouble.describe(),
            }));
        }
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = step(self) {
            self.abandon(&error);
        }
    }

    fn take(&mut self, now: Time, input: Input) -> Result<()> {
        match input {
            Input::Submit(admission, reply) => {
                return self.answer(reply, |engine| engine.submit(now, *admission));
            }
            Input::Step(report, reply) => return self.answer(reply, |engine| engine.record_step(*report)),
            Input::Control(chosen, action, reply) => {
                return self.control(now, &chosen, action, reply);
            }
            Input::Prune(chosen, reply) => {
                return self.answer(reply, |engine| engine.prune(&chosen));
            }
            Input::Sync(reply) => self.syncs.push(reply),
            Input::Shepherd { generation, id, news } if self.links.is_current(generation) => self.hear(now, id, news),
            Input::Shepherd { .. } => {}
            Input::Why(job, reply) => {
                let why =
                    |(core, store): (&mut Core, &mut Store)| Some((core.why(now, job, &**store)?, core.waits_at(job)));
                return self.answer(reply, |engine| engine.parts().map(why));
            }
            Input::WhyHere(home, lane, reply) => {
                let why = |(core, store): (&mut Core, &mut Store)| core.why(now, core.guest_in(home, lane)?, &**store);
                return self.answer(reply, |engine| engine.parts().map(why));
            }
            Input::Channel { peer, serial, event } => return self.hear_channel(now, peer, serial, event),
            Input::Stand(standing, reply) => return self.answer(reply, |engine| engine.stand(now, standing)),
            Input::Hosts(reply) => {
                let hosts = |(core, _): (&mut Core, &mut Store)| Hosts {
                    standings: core.host_standings(),
                    has_guests: core.has_guests(),
                    has_consignments: core.has_consignments(None),
                };
                return self.answer(reply, |engine| engine.parts().map(hosts));
            }
            Input::Revoked => self.core.iter_mut().for_each(|core| core.expel_guests(now)),
            Input::StagedIn(job, result) => {
                self.core.iter_mut().for_each(|core| core.staged_in(now, job, result.clone()))
            }
            Input::ParcelDone { job, position, result } if self.core.is_some() => {
                let (core, store) = self.parts()?;
                core.delivered(job, position, result, &**store)?;
            }
            Input::ParcelDone { .. } => {}
            Input::LeftBehind(job, position, why) => {
                self.core.iter_mut().for_each(|core| core.output_left_behind(now, &job, position, &why));
            }
            Input::Configure { setup, is_trial, reply } => {
                return self.answer(reply, |engine| engine.configure(setup, is_trial));
            }
            Input::Queues(user, group, reply) => return self.answer(reply, |engine| engine.queues(user, group)),
            Input::Delivered(number, reply) => {
                return self.answer(reply, |engine| engine.parts()?.1.forget_notice(number));
            }
            Input::Note(event) if self.core.is_some() => return self.store.apply(&[*event]),
            Input::Note(_) => {}
            Input::LookedUp(account) => self.core.iter_mut().for_each(|core| core.introduce(now, account.clone())),
            Input::GpusProbed(busy) => self.core.iter_mut().for_each(|core| core.gpus_probed(now, busy.clone())),
            Input::CheckStore => return self.store.check(),
            Input::Stop => drop(self.stop_by.get_or_insert(Instant::now() + STOP_WITHIN)),
        }
        Ok(())
    }

    fn hear(&mut self, now: Time, id: ShepherdId, news: News) {
        let Some(core) = &mut self.core else { return };
        for report in news.reports {
            tracing::debug!(shepherd = id.0, ?report);
            core.report(now, id, report);
        }
        news.unknown_user.into_iter().for_each(|user| core.withhold(id, user, Bar::Unknown));
        match news.fate {
            None => self.trouble.shepherd_works(),
            Some(fate) => {
                self.links.remove(id);
                core.shepherd_gone(now, id, fate);
                news.fault.into_iter().for_each(|fault| self.trouble.shepherd_failed(fault));
            }
        }
    }

    /// Hands the core's changes to the store, uncommitted, so that look-ups see them.
    fn flush(&mut self) -> Result<()> {
        let changes = self.core.as_mut().map(Core::take_changes).unwrap_or_default();
        self.store.apply(&changes)?;
        for change in &changes {
            match change {
                Change::Notice(_) => self.has_notices = true,
                Change::Custody(CustodyChange::Parcel { .. }) => self.has_parcels = true,
                Change::Custody(CustodyChange::Guest(guest)) if guest.over_at.is_some() => self.prune_guests_soon(),
                _ => {}
            }
        }
        if self.site.commits.receiver_count() > 0 {
            self.changed.extend(changes.into_iter().filter_map(|change| {
                if let Change::Job(job) | Change::Submitted(job, _) = change { Some(*job) } else { None }
            }));
        }
        Ok(())
    }

    fn conclude(&mut self, now: Time) -> Result<()> {
        if self.core.as_ref().is_some_and(Core::needs_history) {
            self.flush()?;
        }
        self.prune_by_age(now)?;
        self.prune_guests(now)?;
        let mut is_settled = false;
        while let Some(core) = self.core.as_mut().filter(|_| !is_settled) {
            core.halt(self.stop_by.map(|_| "its daemon is stopping".into()).or_else(|| self.trouble.describe()));
            core.advance(now, &*self.store)?;
            let effects = core.take_effects();
            self.flush()?;
            is_settled = true;
            for effect in effects {
                is_settled &= self.stage(now, effect)?;
            }
        }

        let is_awaited =
            !(self.answers.is_empty() && self.syncs.is_empty() && self.orders.is_empty() && self.forgotten.is_empty())
                || self.changed.iter().any(|job| job.state.is_final())
                || self.is_reloaded
                || self.has_notices
                || self.peers.is_waiting()
                || self.stop_by.is_some();
        if is_awaited || self.commit_by.is_some_and(|by| by <= Instant::now()) {
            self.commit()?;
        } else if self.store.has_uncommitted() || self.peers.has_mail() || self.has_parcels {
            self.commit_by.get_or_insert_with(|| Instant::now() + COMMIT_WITHIN);
        }
        Ok(())
    }

    /// Makes an effect ready to leave. `false` if that went wrong and the core has been told.
    fn stage(&mut self, now: Time, effect: Effect) -> Result<bool> {
        let Some(core) = &mut self.core else { return Ok(true) };
        match effect {
            Effect::Hire(shepherd) => {
                if let Err(error) = self.links.hire(shepherd) {
                    self.trouble.shepherd_failed(error.to_string());
                    core.shepherd_gone(now, shepherd, Fate::Exited);
                    return Ok(false);
                }
            }
            Effect::Grant(award) => return self.stage_grant(now, award),
            Effect::Dial(host) => self.peers.dial(host),
            Effect::Offer(host, offer, job) => return self.stage_offer(now, host, *offer, *job),
            Effect::ToHost(host, message) => self.stage_message(host, message)?,
            Effect::ToHome(home, message) => self.peers.tell_home(home, message),
            Effect::StageIn(job) => self.after_commit(move |site| drop(tokio::spawn(transfer::stage_in(site, job)))),
            Effect::StopTrying(job) => self.has_parcels |= locked(&self.site.cluster.cancelled).insert(job),
            Effect::Drain(host, why) => head::drain_for(self.site.clone(), host, why),
            Effect::LookUp(user) => look_up(self.site.clone(), user),
            Effect::Order(shepherd, order) => self.orders.push((shepherd, order)),
            Effect::ProbeGpus => probe_gpus(self.site.clone()),
            Effect::Forget(shepherd) => self.forgotten.push(shepherd),
            Effect::Answer(ticket, mut result) => {
                if let Some((reply, refused)) = self.tickets.remove(&ticket) {
                    result.refused.splice(..0, refused);
                    self.defer(reply, Ok(result));
                }
            }
        }
        Ok(true)
    }

    fn after_commit(&mut self, action: impl FnOnce(Arc<Site>) + Send + 'static) {
        let site = self.site.clone();
        self.answers.push(Box::new(move |failure| _ = failure.is_none().then(|| action(site))));
    }

    fn defer<T: Send + 'static>(&mut self, reply: Reply<T>, answer: std::result::Result<T, Refusal>) {
        self.answers.push(Box::new(|failure| drop(reply.send(failure.map_or(answer, |refusal| Err(refusal.clone()))))));
    }

    fn commit(&mut self) -> Result<()> {
        if self.store.has_uncommitted() {
            let began = Instant::now();
            self.store.commit()?;
            self.is_disk_slow = began.elapsed() > QUICK_COMMIT;
            self.core.iter_mut().for_each(|core| core.observe_commit(began.elapsed()));
        }
        self.commit_by = None;
        // Answers first: a job that starts on this CPU would hold them up for its whole start-up.
        self.answers.drain(..).for_each(|answer| answer(None));
        self.orders.drain(..).for_each(|(shepherd, order)| self.links.send(shepherd, order));
        self.release_to_peers();
        self.forgotten.drain(..).for_each(|shepherd| journal::forget(&self.site.home, shepherd));
        if std::mem::take(&mut self.is_reloaded) {
            let _ = self.site.commits.send(Arc::new([]));
            self.site.cluster.parcels.send_if_modified(|reloads| (*reloads += 1, false).1);
        }
        if std::mem::take(&mut self.has_parcels) {
            self.site.cluster.parcels.send_modify(|_| {});
        }
        if std::mem::take(&mut self.has_notices) {
            self.site.notices.send_replace(());
        }
        if !self.changed.is_empty() {
            let _ = self.site.commits.send(std::mem::take(&mut self.changed).into());
        }
        Ok(())
    }
}
