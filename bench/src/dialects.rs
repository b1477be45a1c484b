//! Slurm's and Grid Engine's commands, on qyard and on the real systems.

use std::path::Path;

use anyhow::{Context, Result};

use crate::Bench;
use crate::footprint::fill;
use crate::report::{Contestant, contest, median, print};
use crate::shell::{Shell, quote};
use crate::systems::{Kind, QUEUE_ONLY, Setup, System, USUAL};

/// Defines `timed COMMAND`, which prints the milliseconds that it takes, and writes `job.sh`.
const PRELUDE: &str = r#"timed() { local began=${EPOCHREALTIME/[.,]/}; eval "$1" >/dev/null; echo $((${EPOCHREALTIME/[.,]/} - began))e-3; }
    printf '#!/bin/sh\ntrue\n' > job.sh; chmod +x job.sh"#;

/// The name, the kind of sandbox and a program of each real system.
const SLURM: [&str; 3] = ["Slurm", "slurm", "slurmctld"];
const GRID_ENGINE: [&str; 3] = ["Grid Engine", "grid-engine", "sge_qmaster"];

fn median_of(output: &str) -> Result<f64> {
    let figures: Vec<f64> = output.lines().map(str::parse).collect::<Result<_, _>>()?;
    (!figures.is_empty()).then(|| median(figures)).context("nothing was timed")
}

fn linked(bench: &Bench, setup: Setup) -> Result<System> {
    let system = System::start(bench, Kind::Qyard, setup)?;
    system.shell.run(&format!("{0} links bin --dialect slurm; {0} links bin --dialect grid-engine", system.qyard))?;
    Ok(system)
}

fn on_qyard(system: &System, script: &str) -> Result<f64> {
    median_of(&system.shell.run(&format!("PATH=$PWD/bin:$PATH; {PRELUDE}; {script}"))?)
}

/// `None` where it cannot be run.
fn on_real([name, sandbox, program]: [&'static str; 3], script: String) -> Result<Option<Contestant<'static>>> {
    if !rustix::process::geteuid().is_root() || Shell::new()?.run(&format!("command -v {program}")).is_err() {
        println!("\n{name}: left out, as it needs root, and `{program}` on PATH");
        return Ok(None);
    }
    let starter = quote(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/peers/sandbox"));
    let line =
        format!("TMPDIR=/tmp {starter} {sandbox} bash -e -c {}", shlex::try_quote(&format!("{PRELUDE}; {script}"))?);
    Ok(Some((name.into(), Box::new(move || median_of(&Shell::new()?.run(&line)?)))))
}

pub(crate) fn submission(bench: &Bench) -> Result<()> {
    let jobs = bench.scaled(1000);
    let contestant = |command: &'static str| -> Contestant {
        let measure = move || {
            let system = linked(bench, QUEUE_ONLY)?;
            let command = command.replace("qyard", &system.qyard);
            Ok(on_qyard(
                &system,
                &format!("timed 'for _ in $(seq {jobs}); do {} job.sh; done'", command.replace('\'', "\"")),
            )? / jobs as f64)
        };
        (command.into(), Box::new(measure))
    };
    let figures = contest(bench.rounds() * 2 - 1, ["qyard submit", "sbatch", "qsub"].map(contestant).into())?;
    print(&format!("One submission of a script, in a loop of {jobs}"), "ms", &figures);

    let script = format!(
        "timed 'for _ in $(seq {jobs}); do sbatch job.sh; done; while squeue -h -o %i | grep -q .; do sleep 0.02; done'
        test $(ls slurm-*.out | wc -l) = {jobs}"
    );
    let own: Contestant = ("qyard".into(), Box::new(|| on_qyard(&linked(bench, USUAL)?, &script)));
    let figures = contest(bench.rounds(), [own].into_iter().chain(on_real(SLURM, script.clone())?).collect())?;
    print(&format!("A script of {jobs} calls of sbatch, until all have ended"), "ms", &figures);
    Ok(())
}

/// The queue is filled once, and listed many times. A job of two CPUs keeps the others waiting.
pub(crate) fn listing(bench: &Bench) -> Result<()> {
    let (jobs, times) = (bench.scaled(10_000), bench.rounds() * 4 + 1);
    let systems = [
        (SLURM, "squeue", "sbatch -c 2 --wrap 'sleep 9999'", "sbatch"),
        (GRID_ENGINE, "qstat", "qsub -pe smp 2 -b y sleep 9999", "qsub -cwd"),
    ];
    for (real, list, block, submit) in systems {
        let script = format!(
            "{block} >/dev/null; until {list} | grep -qi ' r '; do sleep 0.1; done
            yes job.sh | head -{jobs} | xargs -P2 -n1 {submit} >/dev/null; test $({list} | wc -l) -gt {jobs}
            for _ in $(seq {times}); do sleep 0.1; timed {list}; done"
        );
        let measure = || {
            let system = linked(bench, USUAL)?;
            let figure = on_qyard(&system, &script);
            system.shell.run(&format!("{} cancel --all", system.qyard)).and(figure)
        };
        let own: Contestant = ("qyard".into(), Box::new(measure));
        let figures = contest(1, [own].into_iter().chain(on_real(real, script.clone())?).collect())?;
        print(&format!("{list} with {jobs} jobs"), "ms", &figures);
    }
    Ok(())
}

pub(crate) fn history(bench: &Bench) -> Result<()> {
    let (jobs, system) = (bench.scaled(bench.scaled(1_000_000)), linked(bench, USUAL)?);
    let qyard = &system.qyard;
    let time = |id: usize| {
        on_qyard(
            &system,
            &format!("sacct -j {id} | grep -q COMPLETED; for _ in $(seq 51); do timed 'sacct -j {id}'; done"),
        )
    };
    system.shell.run(&format!("{qyard} run true; {qyard} queue pause batch"))?;
    let alone = time(1)?;
    fill(&system, jobs)?;
    system.shell.run(&format!("{qyard} cancel --all; {qyard} queue resume batch; {qyard} run true"))?;
    let figures =
        [(format!("with {jobs} more jobs of history"), time(1)?.max(time(jobs + 2)?)), ("with none".into(), alone)];
    print("sacct -j of one job", "ms", &figures);
    Ok(())
}
