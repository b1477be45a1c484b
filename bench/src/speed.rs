//! How quickly jobs that do nothing get through.

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};

use crate::report::{Contestant, contest, median, print};
use crate::shell::{Shell, quote};
use crate::systems::{Kind, Setup, System, USUAL};
use crate::{Bench, SLOTS};

/// pueue starts a few jobs a second, so it gets fewer.
fn jobs_for(kind: Kind, jobs: usize) -> usize {
    if kind == Kind::Pueue { jobs.min(10) } else { jobs }
}

pub(crate) fn array(bench: &Bench) -> Result<()> {
    let tasks = bench.scaled(10_000);
    let slow_sync = bench.compile("slow_sync", include_str!("../c/slow_sync.c"), "-shared -fPIC")?;
    let run = |name: &str, kind, setup, options: &'static str| -> Contestant {
        let measure = move || {
            let system = System::start(bench, kind, setup)?;
            let submit = system.submit(&format!("--array 1-{tasks} {options} /bin/true"));
            Ok(tasks as f64 / system.shell.time(&format!("{submit}; {}", system.wait()))?)
        };
        (name.into(), Box::new(measure))
    };
    let mut contestants = vec![
        run("qyard", Kind::Qyard, USUAL, ""),
        run("qyard, with 5 ms syncs", Kind::Qyard, Setup { preload: Some(&slow_sync), ..USUAL }, ""),
    ];
    if bench.peers.contains(&Kind::HyperQueue) {
        contestants.extend([
            run("HyperQueue, a worker per slot", Kind::HyperQueue, USUAL, ""),
            run("HyperQueue, a worker per slot, --stream", Kind::HyperQueue, USUAL, "--stream ."),
            run("HyperQueue, one worker", Kind::HyperQueue, Setup { workers: 1, ..USUAL }, ""),
        ]);
    }
    let xargs = move || Ok(tasks as f64 / Shell::new()?.time(&format!("seq {tasks} | xargs -P{SLOTS} -n1 /bin/true"))?);
    contestants.push((format!("xargs -P{SLOTS} -n1"), Box::new(xargs)));
    let bare = bench.compile("bare_spawn", include_str!("../c/bare_spawn.c"), "")?;
    let spawn = move || {
        Ok(tasks as f64
            / Shell::new()?.time(&format!(
                "for _ in $(seq {SLOTS}); do {} {} & done; wait",
                quote(&bare),
                tasks / SLOTS
            ))?)
    };
    contestants.push(("bare vfork loops".into(), Box::new(spawn)));
    print(
        &format!("An array of {tasks} /bin/true, until all have ended"),
        "tasks/s",
        &contest(bench.rounds(), contestants)?,
    );
    Ok(())
}

fn for_each_kind(
    bench: &Bench,
    kinds: impl Iterator<Item = Kind>,
    measure: impl Fn(&System) -> Result<f64>,
) -> Result<Vec<(String, f64)>> {
    let measure = &measure;
    let contestant =
        |kind: Kind| -> Contestant { (kind.name(), Box::new(move || measure(&System::start(bench, kind, USUAL)?))) };
    contest(bench.rounds(), kinds.map(contestant).collect())
}

pub(crate) fn submit_loop(bench: &Bench) -> Result<()> {
    let most = bench.scaled(1000);
    let figures = for_each_kind(bench, bench.kinds(), |system| {
        let jobs = jobs_for(system.kind, most);
        Ok(jobs as f64
            / system.shell.time(&format!(
                "for i in {{1..{jobs}}}; do {}; done; {}",
                system.submit("/bin/true"),
                system.wait()
            ))?)
    })?;
    let bare = move || Ok(most as f64 / Shell::new()?.time(&format!("for i in {{1..{most}}}; do /bin/true; done"))?);
    let figures =
        [figures, contest(bench.rounds(), vec![("the loop with /bin/true for the command".into(), Box::new(bare))])?]
            .concat();
    print(&format!("A shell loop of {most} submissions, until all have ended"), "jobs/s", &figures);
    Ok(())
}

/// The median, in milliseconds.
pub(crate) fn time_to_start(bench: &Bench, system: &System) -> Result<f64> {
    let stamp = bench.compile("stamp", include_str!("../c/stamp.c"), "")?;
    // Where a job of any user can reach them.
    let place = Shell::new()?;
    place.run(&format!("chmod 755 .; install {} stamp; mkfifo -m 666 stamps", quote(&stamp)))?;
    let stamp = quote(&place.folder().join("stamp"));
    let path = place.folder().join("stamps");
    let mut stamps = File::options().read(true).write(true).open(&path)?;
    let submit = system.submit(&format!("{stamp} {}", quote(&path)));
    // Looked up once, as a shell does.
    let (program, rest) = submit.split_once(' ').unwrap_or_default();
    let submit = format!("{} {rest}", quote(system.shell.run(&format!("command -v {program}"))?.trim().as_ref()));
    let mut samples = Vec::new();
    for _ in 0..jobs_for(system.kind, bench.scaled(200)) {
        let (mut command, mut started) = (system.shell.command(&submit), [0; 8]);
        let before = clock_gettime(ClockId::Monotonic);
        ensure!(command.status()?.success(), "`{submit}` failed");
        stamps.read_exact(&mut started)?;
        samples.push((i64::from_ne_bytes(started) - before.tv_sec * 1_000_000_000 - before.tv_nsec) as f64 / 1e6);
        // Each job meets an idle system.
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(median(samples))
}

pub(crate) fn latency(bench: &Bench) -> Result<()> {
    let figures = for_each_kind(bench, bench.kinds(), |system| time_to_start(bench, system))?;
    print("From starting the submit command to the job's main()", "ms", &figures);
    Ok(())
}

pub(crate) fn chain(bench: &Bench) -> Result<()> {
    let kinds = || bench.kinds().filter(|kind| *kind != Kind::HyperQueue);
    let links = |system: &System, first: &str, jobs: usize| -> Result<String> {
        Ok(format!(
            "{}; for i in {{1..{}}}; do {}; done",
            system.submit(first),
            jobs - 1,
            system.submit_after("/bin/true")?
        ))
    };
    let most = bench.scaled(1000);
    let figures = for_each_kind(bench, kinds(), |system| {
        let jobs = jobs_for(system.kind, most);
        Ok(jobs as f64 / system.shell.time(&format!("{}; {}", links(system, "/bin/true", jobs)?, system.wait()))?)
    })?;
    print(&format!("A chain of {most} dependent jobs, submitted and run"), "jobs/s", &figures);

    // task-spooler holds fewer than 1,000 unfinished jobs.
    let most = bench.scaled(900);
    let figures = for_each_kind(bench, kinds(), |system| {
        let jobs = jobs_for(system.kind, most);
        system.shell.run(&format!("mkfifo gate; {}", links(system, "cat gate", jobs)?))?;
        let gate = File::options().write(true).open(system.shell.folder().join("gate"))?;
        let began = Instant::now();
        drop(gate);
        system.shell.run(&system.wait())?;
        Ok(jobs as f64 / began.elapsed().as_secs_f64())
    })?;
    print(&format!("A chain of {most} dependent jobs, submitted beforehand"), "jobs/s", &figures);
    Ok(())
}
