//! What it costs to serve many users: other users' jobs in cgroups, and a queue full of blocked jobs.
//!
//! Both need root. The users exist only in the daemon's own mount namespace.

use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, ensure};
use qyard_client::Client;
use qyard_model::api::{JobOptions, Submission};

use crate::report::{Contestant, contest, print};
use crate::shell::{Shell, quote};
use crate::systems::{Kind, Setup, System, USUAL};
use crate::{Bench, SLOTS, speed};

const USERS: u32 = 100;
const QUEUES: u32 = 20;
const FIRST_USER: u32 = 61_000;
/// The one who is timed, and who has no other jobs.
const NEWCOMER: u32 = FIRST_USER + USERS;

fn is_possible(case: &str) -> Result<bool> {
    let is_possible = Shell::new()?.run("[ $(id -u) = 0 ] && unshare --mount true").is_ok();
    if !is_possible {
        println!("\n{case}: left out, as it needs root");
    }
    Ok(is_possible)
}

/// The benchmark's own folders are closed to other users, so they get a copy of the program.
fn start_shared(bench: &Bench, slots: usize) -> Result<System> {
    let mut system = System::new(bench, Kind::Qyard)?;
    let accounts =
        (FIRST_USER..=NEWCOMER).map(|user| format!("u{user}:x:{user}:{}::/:/bin/sh\n", FIRST_USER + user % 10));
    std::fs::write(
        system.shell.folder().join("passwd"),
        format!("root:x:0:0::/:/bin/sh\n{}", String::from_iter(accounts)),
    )?;
    system.shell.run(&format!("chmod 755 .; install {} qyard", quote(&bench.qyard)))?;
    let wrapper = "unshare --mount sh -c 'mount --bind passwd /etc/passwd && exec \"$@\" --shared' sh";
    system.qyard = quote(&system.shell.folder().join("qyard"));
    system.launch(Setup { slots, wrapper, ..USUAL })?;
    Ok(system)
}

pub(crate) fn array(bench: &Bench) -> Result<()> {
    if !is_possible("shared")? {
        return Ok(());
    }
    let tasks = bench.scaled(10_000);
    let run = |name: &str, is_shared: bool, options: &'static str| -> Contestant {
        let measure = move || {
            let mut system =
                if is_shared { start_shared(bench, SLOTS)? } else { System::start(bench, Kind::Qyard, USUAL)? };
            let is_confined =
                system.shell.run(&format!("{} doctor", system.qyard))?.contains("limit   enforced by cgroup");
            ensure!(is_confined || options.is_empty(), "this machine gives the daemon no cgroups");
            system.shell.user = is_shared.then_some(NEWCOMER);
            let submit = system.submit(&format!("--array 1-{tasks} {options} /bin/true"));
            Ok(tasks as f64 / system.shell.time(&format!("{submit}; {}", system.wait()))?)
        };
        (name.into(), Box::new(measure))
    };
    let contestants = vec![
        run("shared, in cgroups for memory and processes", true, "--memory 100M --limit processes=100"),
        run("shared, with no limit to need a cgroup", true, ""),
        run("personal, with none either", false, ""),
    ];
    print(
        &format!("An array of {tasks} /bin/true of another user's"),
        "tasks/s",
        &contest(bench.rounds(), contestants)?,
    );
    Ok(())
}

/// Each queue blocks its jobs in one of these ways, given one job that holds what they need.
const BLOCKS: [&str; 7] = [
    "total.running=1",
    "per-user.running=0",
    "per-group.running=0",
    "total.memory=100G",
    "paused=true",
    // The host's one licence.
    "default.resource.licence=1",
    // The host's memory.
    "",
];
/// The queues that have a job running, which takes a slot and no CPU time.
const HOLDERS: usize = (QUEUES as usize).div_ceil(BLOCKS.len()) * 2 + 1;

fn submit_as(socket: &Path, user: u32, jobs: impl Iterator<Item = Submission> + Send) -> Result<()> {
    let work = move || {
        rustix::thread::set_thread_res_uid(None, rustix::fs::Uid::from_raw(user), None)?;
        let mut client = Client::new(UnixStream::connect(socket)?);
        jobs.into_iter().try_for_each(|job| Ok(client.submit(&job).map(drop)?))
    };
    std::thread::scope(|scope| scope.spawn(work).join().expect("it does not panic"))
}

fn crowded(bench: &Bench, jobs: u32) -> Result<System> {
    let mut system = start_shared(bench, SLOTS + HOLDERS)?;
    let qyard = system.qyard.clone();
    system.shell.run(&format!("{qyard} config set host.memory=1000G host.resource.licence=1"))?;
    let hold = |options: &str| format!("{qyard} submit {options} sleep 100000");
    system.shell.run(&hold("--resource licence=1 --memory 650G"))?;
    for queue in 0..QUEUES {
        let (kind, create) = (queue as usize % BLOCKS.len(), format!("{qyard} queue create q{queue} priority=1"));
        let holder = [(0, ""), (3, "--memory 99G")].iter().find(|(of, _)| *of == kind).map(|(_, options)| options);
        let holder = holder.map_or("true".into(), |options| hold(&format!("-q q{queue} {options}")));
        system.shell.run(&format!("{create} {}; {holder}", BLOCKS[kind]))?;
    }
    let socket = system.shell.folder().join("state/run/daemon.sock");
    for user in 0..USERS {
        // No two jobs ask for the same, so none can be grouped with another.
        let job = |number: u32| {
            let (queue, mebibytes) = (number % QUEUES, u64::from(number));
            let least = if BLOCKS[queue as usize % BLOCKS.len()].is_empty() { 100 << 10 } else { 2 << 10 };
            let options = JobOptions {
                folder: Some("/".into()),
                memory_bytes: Some((least + mebibytes) << 20),
                ..JobOptions::default()
            };
            Submission {
                command: vec!["/bin/true".into()],
                queue: Some(format!("q{queue}")),
                options,
                ..Submission::default()
            }
        };
        submit_as(&socket, FIRST_USER + user, (0..jobs / USERS).map(job))?;
    }
    let waiting = system.shell.run(&format!("{qyard} list --state queued --json | grep -c queued || true"))?;
    ensure!(waiting.trim() == jobs.to_string(), "{} of {jobs} jobs are blocked", waiting.trim());
    system.shell.user = Some(NEWCOMER);
    Ok(system)
}

pub(crate) fn blocked(bench: &Bench) -> Result<()> {
    if !is_possible("blocked")? {
        return Ok(());
    }
    let (jobs, tasks) = (bench.scaled(100_000) as u32, bench.scaled(10_000));
    let systems = [(format!("{jobs} blocked"), crowded(bench, jobs)?), ("none blocked".into(), crowded(bench, 0)?)];
    let compare = |title: &str, unit: &str, measure: &dyn Fn(&System) -> Result<f64>| {
        let contestants =
            systems.iter().map(|(name, system)| -> Contestant { (name.clone(), Box::new(move || measure(system))) });
        contest(bench.rounds(), contestants.collect()).map(|figures| print(title, unit, &figures))
    };
    let title =
        format!("Behind the blocked jobs of {USERS} users in {QUEUES} higher queues: from submit to the job's main()");
    compare(&title, "ms", &|system| speed::time_to_start(bench, system))?;
    compare(&format!("An array of {tasks} /bin/true behind them"), "tasks/s", &|system| {
        Ok(tasks as f64
            / system.shell.time(&format!(
                "{}; {}",
                system.submit(&format!("--array 1-{tasks} /bin/true")),
                system.wait()
            ))?)
    })
}
