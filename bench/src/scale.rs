//! The head of a large cluster: the real core and store, against hosts that only answer.
//!
//! The hosts are kept full, and tasks end in random order as fast as the head can take that in.
//! So each job is written when it is offered, when it starts and when it ends, as a real one is.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use qyard_core::{Core, Effect, INPUTS_PER_TURN, NewJob};
use qyard_model::cluster::KnownHost;
use qyard_model::config::{Config, Document, Edit, Section};
use qyard_model::custody::{Busyness, Load, Offer, TaskResult, ToHome, ToHost};
use qyard_model::ledger::Payload;
use qyard_model::{
    Account, Bytes, CLUSTER_QUEUE, Capacity, DEFAULT_QUEUE, Demand, Environment, Exit, GroupId, HostId, JobId, Outcome,
    QueueId, Run, Settings, ShepherdId, Spec, Tasks, Time, UserId,
};
use qyard_store::Store;

use crate::Bench;

const HOSTS: u32 = 1000;
const CPUS: u32 = 64;
const USERS: u32 = 8;

/// As often as a host tells how busy it is.
const REPORT_EVERY: Duration = Duration::from_millis(25);
/// What 64,000 CPUs take over each job, if they finish 20,000 a second.
const TASK_TAKES: Duration = Duration::from_millis(3200);

#[derive(Clone, Copy, PartialEq)]
enum Workload {
    Separate,
    /// They end in the order of their starts, so each commit changes far fewer pages.
    EquallyLong,
    /// The first job needs a whole host, and each host runs something of its own.
    BehindBlockedJob,
    SomeWide,
    Capped,
    Array,
}

const WORKLOADS: [(&str, Workload); 6] = [
    ("separate jobs (the target is 20,000)", Workload::Separate),
    ("all equally long", Workload::EquallyLong),
    ("behind a wide job that stays blocked", Workload::BehindBlockedJob),
    ("one in 1,000 needs a whole host", Workload::SomeWide),
    ("each user at a cap, with jobs of two sizes", Workload::Capped),
    ("one array", Workload::Array),
];

pub(crate) fn head(bench: &Bench) -> Result<()> {
    let jobs = bench.scaled(1_000_000);
    println!("\nplacing and settling {jobs} queued jobs on {HOSTS} simulated hosts of {CPUS} CPUs, in one round");
    for (name, workload) in WORKLOADS {
        println!("  {name:<48}{:>10.0} jobs/s", rate(workload, jobs as u32)?);
    }
    Ok(())
}

fn rate(workload: Workload, jobs: u32) -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let mut head = Head::new(Store::open(&folder.path().join("store"))?, workload)?;
    head.fill(workload, jobs)?;
    rustix::fs::sync();

    let (began, is_blocked) = (Instant::now(), workload == Workload::BehindBlockedJob);
    let mut hosts = Hosts::greeting(workload);
    while head.core.unfinished_jobs() > usize::from(is_blocked) {
        let inputs = hosts.next_inputs();
        ensure!(!inputs.is_empty(), "nothing runs, and {} jobs are left", head.core.unfinished_jobs());
        head.turn(inputs)?.into_iter().for_each(|(host, offer, cpus)| hosts.take(host, &offer, cpus));
    }
    let (took, settled) = (began.elapsed(), jobs - u32::from(is_blocked));
    ensure!(hosts.ended == settled, "{} tasks ran for {settled}", hosts.ended);
    ensure!(head.store.unfinished()?.len() == usize::from(is_blocked), "the store has unfinished jobs");
    Ok(f64::from(settled) / took.as_secs_f64())
}

struct Head {
    core: Core,
    store: Store,
    queue: QueueId,
}

impl Head {
    fn new(mut store: Store, workload: Workload) -> Result<Self> {
        let (mut document, section) = (Document::initial(), Section::Queue(CLUSTER_QUEUE.into()));
        document.edit(&section, &Edit::Create)?;
        document.edit(&section, &Edit::Set("hosts".into(), "all".into()))?;
        if workload == Workload::Capped {
            document.edit(&section, &Edit::Set("per-user.cpus".into(), (HOSTS * CPUS / USERS / 2).to_string()))?;
        }
        let config = Config::read(&document, Default::default(), true).map_err(|problems| anyhow!("{problems:?}"))?;
        let (now, queue) = (Time::now(), config.find_queue(Some(CLUSTER_QUEUE))?);
        let (snapshot, _) = store.load(now)?;
        let mut core = Core::restore(now, (config.into(), Arc::default()), snapshot, &[], ShepherdId(0), &*store)?;
        let known = |host| KnownHost { name: format!("node{host}"), is_head: host == 0, drained: None };
        core.set_hosts(now, &(0..=HOSTS).map(|host| (HostId(host), known(host))).collect());
        Ok(Self { core, store, queue })
    }

    fn fill(&mut self, workload: Workload, jobs: u32) -> Result<()> {
        let variables: Vec<Bytes> =
            (0..50).map(|number| format!("VARIABLE_{number}={:x<48}", "").as_str().into()).collect();
        let (environment, is_array) = (Environment::new(&variables)?, workload == Workload::Array);
        for number in 0..if is_array { 1 } else { jobs } {
            let cpus = match workload {
                Workload::BehindBlockedJob if number == 0 => CPUS,
                Workload::SomeWide if number % 1000 == 999 => CPUS,
                Workload::Capped if number % 11 == 0 => 4,
                _ => 1,
            };
            let (user, input) = (1000 + number % USERS, format!("input-{number}.dat"));
            let spec = Spec {
                command: vec!["./simulate".into(), input.as_str().into()],
                folder: "/home/someone/project".into(),
                name: "simulate".into(),
                array: is_array.then(|| format!("1-{jobs}").parse()).transpose()?,
                ..Spec::default()
            };
            let job = NewJob {
                owner: Account::nameless(UserId(user), GroupId(user)).into(),
                group: GroupId(user),
                queue: self.queue,
                settings: Settings { demand: Demand::new(cpus, Default::default()), ..Settings::default() },
                fingerprint: number.into(),
                hold: false,
                dependencies: Vec::new(),
                payload: Payload {
                    summary: spec.command_line(),
                    spec,
                    environment: environment.clone(),
                    ..Payload::default()
                },
            };
            let id = self.core.submit(Time::now(), job, &*self.store)?;
            ensure!(id == JobId(i64::from(number) + 1), "the store was not empty");
            if (number as usize).is_multiple_of(INPUTS_PER_TURN) {
                self.turn(Vec::new())?;
            }
        }
        self.turn(Vec::new()).map(drop)
    }

    /// As the daemon's. Gives the offers that may leave, each with the CPUs that it takes.
    fn turn(&mut self, inputs: Vec<(HostId, ToHome)>) -> Result<Vec<(HostId, Box<Offer>, u32)>> {
        let now = Time::now();
        inputs.into_iter().for_each(|(host, message)| self.core.hear_host(now, host, now, message));
        if self.core.needs_history() {
            self.store.apply(&self.core.take_changes())?;
        }
        self.core.advance(now, &*self.store)?;
        let (effects, mut offers) = (self.core.take_effects(), Vec::new());
        self.store.apply(&self.core.take_changes())?;
        for effect in effects {
            match effect {
                Effect::Offer(host, offer, job) => {
                    std::hint::black_box(self.store.launch(offer.job, Tasks::one(offer.position))?);
                    offers.push((host, offer, job.settings.demand.cpus));
                }
                Effect::Dial(_) | Effect::ToHost(_, ToHost::Done(_) | ToHost::DoneUpTo { .. }) => {}
                other => bail!("the hosts have no answer to {other:?}"),
            }
        }
        let began = Instant::now();
        self.store.commit()?;
        self.core.observe_commit(began.elapsed());
        Ok(offers)
    }
}

struct Task {
    host: HostId,
    lane: ShepherdId,
    position: u32,
    cpus: u32,
    since: Time,
}

struct Hosts {
    inbox: VecDeque<(HostId, ToHome)>,
    /// Those whose start the head has been told of.
    running: VecDeque<Task>,
    /// The others, in the order of the inbox.
    starting: VecDeque<Task>,
    /// The CPUs in use on each, and when it last said so.
    usage: BTreeMap<HostId, (u32, Time)>,
    ended: u32,
    /// Picks the task to end next, unless that is always the oldest.
    rng: Option<fastrand::Rng>,
}

impl Hosts {
    fn greeting(workload: Workload) -> Self {
        let have_own_work = workload == Workload::BehindBlockedJob;
        let load = Load {
            capacity: Capacity {
                cpus: CPUS,
                cores: (0..CPUS).collect(),
                memory_bytes: 256 << 30,
                ..Capacity::default()
            },
            others: have_own_work.then(Demand::default).into_iter().collect(),
            ..Load::default()
        };
        let hello = ToHome::Hello { incarnation: 1, last_lane: ShepherdId::LAST_LOCAL };
        let greeting = |host| [(host, hello.clone()), (host, ToHome::Load(Box::new(load.clone())))];
        let hosts = (1..=HOSTS).map(HostId);
        Self {
            inbox: hosts.clone().flat_map(greeting).collect(),
            running: VecDeque::new(),
            starting: VecDeque::new(),
            usage: hosts.map(|host| (host, (have_own_work.into(), Time(0)))).collect(),
            ended: 0,
            rng: (workload != Workload::EquallyLong).then(|| fastrand::Rng::with_seed(1)),
        }
    }

    fn take(&mut self, host: HostId, &Offer { lane, position, .. }: &Offer, cpus: u32) {
        let since = Time::now();
        let accepted = ToHome::Accepted { lane, queue: DEFAULT_QUEUE.into(), stages_in: false, copies_files: false };
        self.inbox.extend([(host, accepted), (host, ToHome::Started { lane, position, at: since })]);
        self.starting.push_back(Task { host, lane, position, cpus, since });
        self.use_cpus(since, host, cpus as i32);
    }

    fn use_cpus(&mut self, now: Time, host: HostId, more: i32) {
        let (in_use, told_at) = self.usage.get_mut(&host).expect("only a host that has greeted is offered a job");
        *in_use = in_use.strict_add_signed(more);
        assert!(*in_use <= CPUS, "{host:?} is overbooked");
        if now.since(*told_at) >= REPORT_EVERY {
            *told_at = now;
            let own = Busyness { cpus: CPUS, cpus_in_use: *in_use, waiting: 0 };
            self.inbox.push_back((host, ToHome::Busyness { own, group: Vec::new() }));
        }
    }

    fn next_inputs(&mut self) -> Vec<(HostId, ToHome)> {
        let now = Time::now();
        // No more than keeps the turns alike: each end brings on an offer, with its two answers.
        for _ in 0..INPUTS_PER_TURN / 4 {
            if self.inbox.len() >= INPUTS_PER_TURN || self.running.is_empty() {
                break;
            }
            let next = self.rng.as_mut().map_or(0, |rng| rng.usize(..self.running.len()));
            let Some(Task { host, lane, position, cpus, since }) = self.running.swap_remove_front(next) else { break };
            let result = TaskResult {
                outcome: Outcome { exit: Some(Exit::Code(0)), reason: None },
                started_at: Some(since),
                ended_at: now,
                run: Some(Run { wall_micros: TASK_TAKES.as_micros() as i64, ..Run::default() }),
                remark: None,
            };
            self.inbox.push_back((host, ToHome::Ended { lane, position, result }));
            self.use_cpus(now, host, -(cpus as i32));
            self.ended += 1;
        }
        let inputs: Vec<_> = self.inbox.drain(..self.inbox.len().min(INPUTS_PER_TURN)).collect();
        let started = inputs.iter().filter(|(_, message)| matches!(message, ToHome::Started { .. })).count();
        self.running.extend(self.starting.drain(..started));
        inputs
    }
}
