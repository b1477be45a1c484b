//! Random submissions and commands.

use std::time::Duration;

use fastrand::Rng;
use qyard_core::{Command, Modification, NewJob};
use qyard_model::api::{JobOptions, Retry};
use qyard_model::config::Kind;
use qyard_model::ledger::Sequel;
use qyard_model::ledger::{Dependency, Payload, Scope};
use qyard_model::{Capacity, Condition, Demand, Extras, Gpu, JobId, Settings, Spec, Tasks, Time};

use crate::site::{self, Site};
use crate::truth::{Known, Truth};

pub(crate) const MOST_CPUS: u32 = 6;
/// The name of a job whose tasks take a while, on whichever host.
pub(crate) const LONG: &str = "long";

fn some_job(rng: &mut Rng, truth: &Truth) -> Option<(JobId, u32)> {
    let job = *rng.choice(truth.acknowledged.iter().rev().take(5).collect::<Vec<_>>())?;
    Some((job, truth.jobs[&job].tasks))
}

pub(crate) fn host(cpus: u32) -> Capacity {
    let gpus = (0..2).map(|index| Gpu { uuid: format!("GPU-{index}"), index, model: String::new() }).collect();
    Capacity {
        cpus,
        cores: (0..cpus).collect(),
        memory_bytes: 8,
        gpus,
        resources: [("licence".into(), 2)].into(),
        ..Capacity::default()
    }
}

fn demand(rng: &mut Rng, capacity: &Capacity, of_cluster: Option<&String>) -> Demand {
    let shared = of_cluster.filter(|_| rng.u8(..3) == 0).map(|name| (name.clone(), 1));
    let mut sometimes = |most: u32| if rng.u8(..7) == 0 { rng.u32(1..=most) } else { 0 };
    let extras = Extras {
        memory_bytes: sometimes(8).into(),
        gpu_thousandths: [0, 400, 1000, 2000][sometimes(3) as usize],
        resources: Some(("licence".into(), sometimes(2)))
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .chain(shared)
            .collect(),
        pin: sometimes(1) == 1,
        ..Extras::default()
    };
    Demand::new(sometimes(capacity.cpus.max(1)).max(1), extras)
}

pub(crate) fn new_job(
    rng: &mut Rng,
    now: Time,
    (capacity, site): (&Capacity, &Site),
    truth: &Truth,
) -> (NewJob, Known) {
    let (owner, queue) = (site::account(rng.u32(1..=3)), site.some_queue(rng));
    let kind = site.config.queues[&queue].kind();
    let of_cluster = site.config.cluster.resources.keys().next().filter(|_| kind == Kind::Cluster);
    let tasks = match rng.u8(..40) {
        0..4 if kind == Kind::Cluster => rng.u32(60..200),
        // Each task is offered on its own, so a long array adds only time.
        0..8 if kind == Kind::Forwarding => rng.u32(2..8),
        _ if kind == Kind::Forwarding => 1,
        0 => rng.u32(300..600),
        1..16 => rng.u32(2..30),
        _ => 1,
    };
    let settings = Settings {
        priority: rng.i32(-4..=4) / 3,
        demand: demand(rng, capacity, of_cluster),
        start_at: (rng.u8(..10) == 0).then(|| now + Duration::from_millis(rng.u64(..300))),
        retries: rng.u32(..7).saturating_sub(4),
        requeue_on: Default::default(),
        at_once: (tasks > 1 && rng.u8(..4) == 0).then(|| rng.u32(1..3)),
        // Shepherds are modelled without it, so jobs also overrun it.
        time_limit: (rng.u8(..3) == 0).then(|| Duration::from_millis(rng.u64(1..500))),
        notify: Default::default(),
    };
    let dependency = |_| {
        let (on, its_tasks) = some_job(rng, truth)?;
        let condition =
            rng.choice([Condition::Succeeded, Condition::Succeeded, Condition::Failed, Condition::Ended])?;
        (rng.u8(..4) == 0).then(|| Dependency {
            on,
            task: (its_tasks > 1 && rng.bool()).then(|| rng.u32(..its_tasks)),
            condition,
        })
    };
    let dependencies: Vec<_> = (0..2).filter_map(dependency).collect();
    let known = Known { owner: owner.user, tasks, settings: settings.clone(), dependencies: dependencies.clone() };
    let spec = Spec {
        name: if tasks < 30 && rng.u8(..if site.config.queues[&queue].leads_away { 3 } else { 5 }) == 0 {
            LONG
        } else {
            "short"
        }
        .into(),
        array: (tasks > 1).then(|| format!("1-{tasks}").parse().expect("a sound array")),
        ..Spec::default()
    };
    let payload = Payload { spec, ..Payload::default() };
    (
        NewJob {
            group: owner.primary_group,
            owner,
            queue,
            settings,
            fingerprint: rng.i64(0..2),
            hold: rng.u8(..10) == 0,
            dependencies,
            payload,
        },
        known,
    )
}

pub(crate) fn command(rng: &mut Rng, site: &Site, truth: &Truth) -> Option<(Command, Scope)> {
    let (job, tasks) = some_job(rng, truth)?;
    let first = rng.u32(..tasks);
    let part = Tasks { first, last: rng.u32(first..tasks) };
    let scope = Scope { job, tasks: vec![if tasks > 1 && rng.bool() { part } else { Tasks::ALL }], named: true };
    let options = JobOptions { priority: Some(rng.i32(-2..=2)), ..JobOptions::default() };
    let modify = Command::Modify(Box::new(Modification { options, ..Modification::default() }));
    let retry = Command::Retry(Retry::default());
    let commands = [
        Command::Cancel,
        Command::Hold,
        Command::Release,
        Command::Suspend,
        Command::Resume,
        Command::Requeue(if rng.bool() { Sequel::Queue } else { Sequel::Hold }),
        retry.clone(),
        retry,
        modify,
        Command::Move(site.some_queue(rng)),
    ];
    Some((rng.choice(commands)?, scope))
}
