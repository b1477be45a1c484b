//! Times qyard beside whichever peers are installed, and prints ratios. Start it with `bench/run`.

mod cluster;
mod dialects;
mod footprint;
mod link;
mod report;
mod routing;
mod scale;
mod sharing;
mod shell;
mod speed;
mod systems;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use systems::Kind;

/// Every system gets this many jobs at a time.
const SLOTS: usize = 2;

struct Bench {
    qyard: PathBuf,
    peers: Vec<Kind>,
    /// Smaller sizes and one round, to see that it all works.
    quick: bool,
    tools: tempfile::TempDir,
}

type Case = fn(&Bench) -> Result<()>;

const CASES: [(&str, Case); 16] = [
    ("array", speed::array),
    ("loop", speed::submit_loop),
    ("latency", speed::latency),
    ("chain", speed::chain),
    ("million", footprint::million),
    ("queue", footprint::long_queue),
    ("idle", footprint::idle),
    ("shared", sharing::array),
    ("blocked", sharing::blocked),
    ("sbatch", dialects::submission),
    ("squeue", dialects::listing),
    ("sacct", dialects::history),
    ("cluster", cluster::array),
    ("delay", cluster::delay),
    ("routing", routing::methods),
    ("scale", scale::head),
];

impl Bench {
    fn scaled(&self, count: usize) -> usize {
        if self.quick { count / 10 } else { count }
    }

    fn rounds(&self) -> usize {
        if self.quick { 1 } else { 5 }
    }

    fn kinds(&self) -> impl Iterator<Item = Kind> {
        [Kind::Qyard].into_iter().chain(self.peers.iter().copied())
    }

    fn compile(&self, name: &str, source: &str, flags: &str) -> Result<PathBuf> {
        let path = self.tools.path().join(name);
        std::fs::write(path.with_extension("c"), source)?;
        shell::Shell::new()?.run(&format!("cc -O2 {flags} -o {0} {0}.c", shell::quote(&path)))?;
        Ok(path)
    }
}

fn main() -> Result<()> {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    ensure!(!arguments.is_empty(), "start this with bench/run");
    let qyard = std::fs::canonicalize(arguments.remove(0)).context("cannot find qyard")?;
    let quick = arguments.iter().any(|argument| argument == "--quick");
    arguments.retain(|argument| argument != "--quick");
    let names = CASES.map(|(name, _)| name);
    ensure!(arguments.iter().all(|wanted| names.contains(&wanted.as_str())), "the cases are {}", names.join(", "));

    let bench = Bench { qyard, peers: systems::installed_peers()?, quick, tools: tempfile::tempdir()? };
    let cpus = std::thread::available_parallelism()?;
    println!("{SLOTS} slots on {cpus} CPUs; each figure is the median of {} rounds, taken in turn", bench.rounds());
    for (name, case) in CASES {
        if arguments.is_empty() || arguments.iter().any(|wanted| wanted == name) {
            case(&bench).with_context(|| format!("the case {name} failed"))?;
        }
    }
    Ok(())
}
