//! Random submissions and commands.

use std::time::Duration;

use fastrand::Rng;
use qyard_core::{Command, Modification, NewJob};
use qyard_model::api::{JobOptions, Retry};
use qyard_model::ledger::{Dependency, Payload, Scope};
use qyard_model::{Condition, JobId, QueueId, Settings, Spec, Tasks, Time, UserId};

use crate::truth::{Known, Truth};

fn some_job(rng: &mut Rng, truth: &Truth) -> Option<(JobId, u32)> {
    let job = *rng.choice(truth.acknowledged.iter().rev().take(5).collect::<Vec<_>>())?;
    Some((job, truth.jobs[&job].tasks))
}

pub(crate) fn new_job(rng: &mut Rng, now: Time, cpus: u32, truth: &Truth) -> (NewJob, Known) {
    let tasks = match rng.u8(..40) {
        0 => rng.u32(300..600),
        1..16 => rng.u32(2..30),
        _ => 1,
    };
    let settings = Settings {
        priority: rng.i32(-4..=4) / 3,
        cpus: if rng.u8(..5) == 0 { rng.u32(1..=cpus) } else { 1 },
        start_at: (rng.u8(..10) == 0).then(|| now + Duration::from_millis(rng.u64(..300))),
        retries: rng.u32(..7).saturating_sub(4),
        at_once: (tasks > 1 && rng.u8(..4) == 0).then(|| rng.u32(1..3)),
        time_limit: None,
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
    let known = Known { tasks, settings, dependencies: dependencies.clone(), is_long: tasks < 30 && rng.u8(..5) == 0 };
    let spec =
        Spec { array: (tasks > 1).then(|| format!("1-{tasks}").parse().expect("a sound array")), ..Spec::default() };
    let payload = Payload { spec, ..Payload::default() };
    let (owner, queue) = (UserId(1000), QueueId(1));
    (
        NewJob { owner, queue, settings, fingerprint: rng.i64(0..2), hold: rng.u8(..10) == 0, dependencies, payload },
        known,
    )
}

pub(crate) fn command(rng: &mut Rng, truth: &Truth) -> Option<(Command, Scope)> {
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
        retry.clone(),
        retry,
        modify,
    ];
    Some((rng.choice(commands)?, scope))
}
