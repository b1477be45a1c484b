//! From a request's ids and names to the core's terms.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;
use std::sync::Arc;

use qyard_core::{Actor, Command, Core, Modification, NewJob, Ticket};
use qyard_model::api::{Action, After, Amendment, ControlResult, JobOptions, StepRow, Submission};
use qyard_model::config::Config;
use qyard_model::ledger::{Dependency, Scope, Sequel, Span};
use qyard_model::{
    Account, Bytes, Condition, Environment, GroupId, HostId, JobId, JobRef, Limit, Measure, Refusal, Role, Spec,
    Target, Tasks, Time, UserId, limits,
};
use qyard_store::{Error, Filter, Result, Store};

use super::{Engine, Reply};
use crate::cluster::Standing;
use crate::notices::mail;

const LARGE_JOB_BYTES: usize = 64 << 10;
/// About what one takes of the daemon's memory.
const DEPENDENCY_BYTES: usize = 128;

/// A submission that is sound in itself.
pub(crate) struct Admission {
    job: NewJob,
    after: Vec<After>,
    after_names: Vec<Bytes>,
    is_dry_run: bool,
}

impl Admission {
    pub(crate) fn new(
        config: &Config,
        owner: Arc<Account>,
        group: GroupId,
        mut submission: Submission,
        (source, standing): (HostId, &Standing),
    ) -> std::result::Result<Self, Refusal> {
        let (queue, hold) = (config.queue_to_enter(submission.queue.as_deref())?, submission.hold);
        let (home, is_dry_run) = (standing.suffix, submission.dry_run);
        check_options(config, &mut submission.options)?;
        if !config.queues[&queue].leads_away {
            keep_here(&mut submission.options, &standing.name)?;
        }
        let after_names = std::mem::take(&mut submission.options.after_names);
        let after = submission.options.after.take().unwrap_or_default();
        let (mut payload, settings) = submission.into_payload()?;
        // In a queue that runs it here, its paths are taken as this host's.
        let source = if config.queues[&queue].leads_away { source } else { HostId::HERE };
        if source != HostId::HERE || home.is_some() {
            let travel = payload.spec.travel.get_or_insert_default();
            (travel.source, travel.home) = (source, home);
        }
        if payload.spec.warning.is_some() && !payload.spec.particulars().warns_of_time_only {
            let (own, amounts) = (&config.queues[&queue], payload.spec.amounts(&settings));
            let is_limited = |measure| [&amounts, &own.max, &own.default].iter().any(|it| it.get(&measure) > Some(&0));
            if own.pipe.is_none()
                && ![Measure::Time, Measure::Limit(Limit::CpuTime)].map(is_limited).contains(&true)
                && own.memory_limit(&own.terms(&settings, &amounts).demand, &payload.spec).is_none()
            {
                return Err(Refusal::invalid("a warning needs --time, --memory or --limit cpu-time to warn of"));
            }
        }
        // It is only a hint, so it may differ between builds.
        let mut hasher = DefaultHasher::new();
        (owner.user, &payload.spec.command, &payload.spec.folder, &payload.script, &payload.environment.0)
            .hash(&mut hasher);
        // Each grant carries its job whole, so large jobs are kept from being granted by the hundred.
        let command_bytes: usize = payload.spec.command.iter().chain(&payload.script).map(|word| word.len()).sum();
        (command_bytes + payload.environment.0.len() > LARGE_JOB_BYTES).then(|| Time::now().0).hash(&mut hasher);
        let fingerprint = hasher.finish() as i64;
        Ok(Self {
            job: NewJob { owner, group, queue, settings, fingerprint, hold, dependencies: Vec::new(), payload },
            after,
            after_names,
            is_dry_run,
        })
    }
}

/// In a cluster queue every host is of the class of its own name. In any other, that can only be this one.
fn keep_here(options: &mut JobOptions, here: &str) -> std::result::Result<(), Refusal> {
    options.classes.remove(here);
    if options.not_classes.contains(here) {
        return Err(Refusal::invalid(format!("the job is to avoid {here}, the only host of its queue")));
    }
    Ok(())
}

/// Resolves the aliases in the options, and checks what they need of this host.
fn check_options(config: &Config, options: &mut JobOptions) -> std::result::Result<(), Refusal> {
    config.resolve_names(options)?;
    limits::check_count("the names to wait for", options.after_names.len(), limits::LABELS)?;
    if options.asks_for_mail() && mail::means(&config.mail).is_none() {
        return Err(Refusal::no_means_of_mail());
    }
    qyard_host::rlimits::check(&options.limits)
}

/// A selection whose names have been looked up. Its ids are resolved in the turn that uses them.
#[derive(Clone)]
pub(crate) struct Chosen {
    pub(crate) actor: Actor,
    pub(crate) ids: Vec<Target>,
    pub(crate) filter: Filter,
}

pub(super) fn not_yours(verb: &str, job: JobId) -> Refusal {
    Refusal::forbidden(format!("cannot {verb} job {job}: it is another user's"))
}

impl Engine {
    /// The core, with the store brought level with it.
    pub(super) fn parts(&mut self) -> Result<(&mut Core, &mut Store)> {
        self.flush()?;
        match &mut self.core {
            Some(core) => Ok((core, &mut self.store)),
            None => Err(self
                .trouble
                .of_storage()
                .unwrap_or_else(|| Refusal::unavailable("the job store is being repaired; try again"))
                .into()),
        }
    }

    /// Answers after the commit. A refusal is an answer; any other error fails the whole turn.
    pub(super) fn answer<T: Send + 'static>(
        &mut self,
        reply: Reply<T>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<()> {
        match work(self) {
            Ok(value) => self.defer(reply, Ok(value)),
            Err(error) => return self.refuse(reply, error),
        }
        Ok(())
    }

    fn refuse<T: Send + 'static>(&mut self, reply: Reply<T>, error: Error) -> Result<()> {
        if matches!(error, Error::Refused(_)) || error.is_damaged_record() {
            self.defer(reply, Err(error.into()));
            return Ok(());
        }
        self.defer(reply, Err(Refusal::unavailable(error.to_string())));
        Err(error)
    }

    pub(super) fn submit(
        &mut self,
        now: Time,
        Admission { mut job, after, after_names, is_dry_run }: Admission,
    ) -> Result<JobId> {
        let owner = job.owner.user;
        let is_over = self.keeps_too_much(owner)?.then(|| Refusal::conflict(self.setup.config.no_more_kept()));
        let no_room = self.trouble.of_storage().or(is_over);
        let (core, store) = self.parts()?;
        if let Some(key) = &job.payload.key
            && let Some(earlier) = store.job_with_key(owner, key)?
        {
            return Ok(earlier);
        }
        no_room.map_or(Ok(()), Err)?;
        job.dependencies = [dependencies(store, owner, &after)?, by_name(store, owner, &after_names)?].concat();
        if is_dry_run {
            return Ok(core.try_submit(&job, &**store)?);
        }
        let id = core.submit(now, job, &**store)?;
        tracing::debug!(job = id.0, "submitted");
        Ok(id)
    }

    /// Only of an attempt that a shepherd or host has, and only from the job's owner.
    pub(super) fn record_step(&mut self, (caller, target, step): (UserId, Target, StepRow)) -> Result<()> {
        let is_over = self.keeps_too_much(caller)?.then(|| Refusal::conflict(self.setup.config.no_more_kept()));
        self.trouble.of_storage().or(is_over).map_or(Ok(()), Err)?;
        let (_, store) = self.parts()?;
        let (job, tasks) = store.resolve(caller, target)?;
        if store.find_job(job)?.is_none_or(|job| job.owner != caller) {
            return Err(not_yours("add a step to", job).into());
        }
        let is_running = |span: &Span| span.attempt == step.attempt && span.place.shepherd().is_some();
        if store.spans(job, Tasks::one(tasks.first), 1, is_running)?.is_empty() {
            return Err(Refusal::conflict(format!("that attempt of job {job} is not running")).into());
        }
        store.record_step(job, tasks.first, &step)
    }

    pub(super) fn control(
        &mut self,
        now: Time,
        chosen: &Chosen,
        action: Action,
        reply: Reply<ControlResult>,
    ) -> Result<()> {
        tracing::debug!(ids = ?chosen.ids, ?action);
        let (config, here) = (self.setup.config.clone(), self.site.standing().name.clone());
        if matches!(&action, Action::Modify(options) if options.changes_conduct() || !options.tags.is_empty())
            && self.keeps_too_much(chosen.actor.account.user)?
        {
            return self.refuse(reply, Refusal::conflict(config.no_more_kept()).into());
        }
        let (command, scopes, refused) =
            match self.parts().and_then(|(_, store)| translate(store, (&config, &here), chosen, action)) {
                Ok(translated) => translated,
                Err(error) => return self.refuse(reply, error),
            };
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.tickets.insert(ticket, (reply, refused));
        let (core, store) = self.parts()?;
        Ok(core.control(now, ticket, chosen.actor.clone(), command, scopes, &**store)?)
    }
}

fn translate(
    store: &Store,
    (config, here): (&Config, &str),
    chosen: &Chosen,
    action: Action,
) -> Result<(Command, Vec<Scope>, Vec<Refusal>)> {
    let caller = chosen.actor.account.user;
    let selected = store.select(caller, &chosen.ids)?;
    // Whoever can change what a job does can act as its owner.
    let (role, verb) = match &action {
        Action::Modify(options) if options.changes_conduct() => {
            (Role::Owner, "change the name, files, variables or notices of")
        }
        _ => (Role::Operator, "change"),
    };
    // A job that is named gets told why the command does not apply. The rest of history is not read.
    let unfinished = selected.named.is_empty() && !matches!(action, Action::Retry(_));
    let (mut scopes, mut refused) = (Vec::new(), selected.refused.clone());
    store.scan(&selected.ranges, &Filter { unfinished, ..chosen.filter.clone() }, |listed| {
        match chosen.actor.may(role, listed.job.owner) {
            true => scopes.push(selected.scope(listed.job.id)),
            false => refused.push(not_yours(verb, listed.job.id)),
        }
        ControlFlow::Continue(())
    })?;
    let command = match action {
        Action::Cancel => Command::Cancel,
        Action::Hold => Command::Hold,
        Action::Release => Command::Release,
        Action::Suspend => Command::Suspend,
        Action::Resume => Command::Resume,
        Action::Retry(retry) => Command::Retry(retry),
        Action::Requeue { hold } => Command::Requeue(if hold { Sequel::Hold } else { Sequel::Queue }),
        Action::Signal(signalling) => {
            qyard_model::check_signal(signalling.signal).map(|()| Command::Signal(signalling))?
        }
        Action::Move(name) => {
            let queue = config.queue_to_enter(Some(&name))?;
            let needs_staging =
                |spec: Spec| spec.travel.is_some_and(|travel| travel.source != HostId::HERE && travel.has_staging());
            let is_stuck =
                |scope: &mut Scope| !config.queues[&queue].leads_away && store.spec(scope.job).is_ok_and(needs_staging);
            refused.extend(scopes.extract_if(.., is_stuck).map(|Scope { job, .. }| {
                Refusal::conflict(format!(
                    "cannot move job {job}: its files are on another host, and queue {name} stages none"
                ))
            }));
            Command::Move(queue)
        }
        Action::Modify(mut options) => {
            check_options(config, &mut options)?;
            let stays_here = |scope: &Scope| {
                store.find_job(scope.job).is_ok_and(|job| {
                    job.and_then(|job| config.queues.get(&job.queue)).is_some_and(|queue| !queue.leads_away)
                })
            };
            if (options.classes.contains(here) || options.not_classes.contains(here)) && scopes.iter().any(stays_here) {
                keep_here(&mut options, here)?;
            }
            Command::Modify(Box::new(modification(store, caller, *options, &scopes)?))
        }
    };
    Ok((command, scopes, refused))
}

fn modification(store: &Store, caller: UserId, options: JobOptions, scopes: &[Scope]) -> Result<Modification> {
    if options == JobOptions::default() {
        return Err(Refusal::invalid("nothing to modify; `qyard modify --help` lists what can change").into());
    }
    options.settings(&Default::default())?;
    let mut named = by_name(store, caller, &options.after_names)?;
    named.retain(|dependency| scopes.binary_search_by_key(&dependency.on, |scope| scope.job).is_err());
    let by_id = dependencies(store, caller, options.after.as_deref().unwrap_or_default())?;
    let dependencies = options.waits().then(|| [by_id, named].concat());
    let (mut amendments, mut extended) = (BTreeMap::new(), HashMap::new());
    let check_size = |bytes| limits::check_size("the change to so many jobs at once", bytes, limits::MODIFY_BYTES);
    let mut bytes = scopes.len().saturating_mul(dependencies.as_ref().map_or(0, Vec::len) * DEPENDENCY_BYTES);
    check_size(bytes)?;
    let is_amended = options.changes_conduct()
        || options.affects_launch()
        || options.time_limit_seconds.is_some()
        || !options.tags.is_empty();
    for scope in scopes.iter().filter(|_| is_amended) {
        let mut amendment = amendment(store, scope.job, &options)?;
        bytes += serde_json::to_vec(&amendment.spec)?.len();
        if !options.environment.is_empty() {
            amendment.environment = Some(match extended.entry(store.environment(scope.job)?.0) {
                Entry::Occupied(known) => Arc::clone(known.get()),
                Entry::Vacant(new) => {
                    let old = Environment(new.key().clone());
                    let entries: Vec<_> =
                        old.entries().map(Bytes::from).chain(options.environment.iter().cloned()).collect();
                    bytes += entries.iter().map(|entry| entry.len()).sum::<usize>();
                    new.insert(Arc::new(Environment::new(&entries)?)).clone()
                }
            });
        }
        check_size(bytes)?;
        amendments.insert(scope.job, amendment);
    }
    Ok(Modification { options, dependencies, amendments })
}

fn amendment(store: &Store, job: JobId, options: &JobOptions) -> Result<Amendment> {
    let (mut spec, stored) = (store.spec(job)?, store.find_job(job)?.ok_or_else(|| Refusal::no_such_job(job))?);
    let name = options.name.clone().map_or_else(|| store.name(job), Ok)?;
    let earlier_name = std::mem::replace(&mut spec.name, name.clone());
    options.amend(&mut spec, &stored.settings)?;
    // Files that `{name}` has already named must stay findable.
    if stored.started_at.is_some() {
        spec.name = earlier_name;
    }
    Ok(Amendment { name, spec, environment: None })
}

fn by_name(store: &Store, owner: UserId, names: &[Bytes]) -> Result<Vec<Dependency>> {
    let mut found = Vec::new();
    for name in names {
        let filter = Filter { owner: Some(owner), name: Some(name.clone()), unfinished: true, ..Filter::default() };
        store.scan(&[(JobId::MIN, JobId::MAX)], &filter, |listed| {
            found.push(Dependency { on: listed.job.id, task: None, condition: Condition::Ended });
            ControlFlow::Continue(())
        })?;
    }
    Ok(found)
}

/// A range stands for the caller's jobs in it, but all that it spans count toward the limit.
fn dependencies(store: &Store, caller: UserId, after: &[After]) -> Result<Vec<Dependency>> {
    let (mut found, mut seen) = (Vec::new(), 0);
    for &After { id, condition } in after {
        let mut add = |on, task, is_meant: bool| {
            found.extend(is_meant.then_some(Dependency { on, task, condition }));
            seen += 1;
            if seen <= limits::DEPENDENCIES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        if let JobRef::Range(..) = id.jobs {
            let selected = store.select_all(caller, &[id])?;
            store.scan(&selected.ranges, &Filter::default(), |listed| {
                add(listed.job.id, None, listed.job.owner == caller)
            })?;
        } else {
            let _ = match store.resolve(caller, id)? {
                (job, Tasks::ALL) => add(job, None, true),
                (job, tasks) => tasks.positions().try_for_each(|position| add(job, Some(position), true)),
            };
        }
        limits::check_count("dependencies", seen, limits::DEPENDENCIES)?;
    }
    Ok(found)
}
