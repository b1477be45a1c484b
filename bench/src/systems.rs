//! Starting each system afresh, and the commands that drive it.

use std::path::Path;
use std::process::Child;

use anyhow::{Result, bail};

use crate::shell::{Shell, quote};
use crate::{Bench, SLOTS};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Qyard,
    TaskSpooler,
    HyperQueue,
    Pueue,
}

impl Kind {
    pub(crate) fn name(self) -> String {
        match self {
            Self::Qyard => "qyard",
            Self::TaskSpooler => "task-spooler",
            Self::HyperQueue => "HyperQueue",
            Self::Pueue => "pueue",
        }
        .into()
    }
}

pub(crate) fn installed_peers() -> Result<Vec<Kind>> {
    let (shell, mut peers) = (Shell::new()?, Vec::new());
    for (kind, program, version) in
        [(Kind::TaskSpooler, "tsp", "-V"), (Kind::HyperQueue, "hq", "--version"), (Kind::Pueue, "pueue", "--version")]
    {
        match shell.run(&format!("{program} {version}")) {
            Err(_) => println!("{}: left out, as `{program}` is not on PATH", kind.name()),
            Ok(_) if kind == Kind::HyperQueue && std::env::var_os("BENCH_ISOLATED").is_none() => {
                println!("HyperQueue: left out, as no network namespace could be made for it");
            }
            Ok(version) => {
                println!("{}: {}", kind.name(), version.lines().next().unwrap_or_default());
                peers.push(kind);
            }
        }
    }
    Ok(peers)
}

#[derive(Clone, Copy)]
pub(crate) struct Setup<'a> {
    /// With none, jobs only queue.
    pub(crate) slots: usize,
    /// HyperQueue's slots are split among this many workers.
    pub(crate) workers: usize,
    pub(crate) preload: Option<&'a Path>,
    /// Put in front of the daemon's command.
    pub(crate) wrapper: &'a str,
}

pub(crate) const USUAL: Setup = Setup { slots: SLOTS, workers: SLOTS, preload: None, wrapper: "" };
pub(crate) const QUEUE_ONLY: Setup = Setup { slots: 0, workers: 0, ..USUAL };

pub(crate) struct System {
    pub(crate) kind: Kind,
    pub(crate) shell: Shell,
    /// The daemon first.
    processes: Vec<Child>,
    pub(crate) qyard: String,
}

impl System {
    pub(crate) fn start(bench: &Bench, kind: Kind, setup: Setup) -> Result<Self> {
        let mut system = Self::new(bench, kind)?;
        system.launch(setup)?;
        Ok(system)
    }

    pub(crate) fn new(bench: &Bench, kind: Kind) -> Result<Self> {
        let mut shell = Shell::new()?;
        let state = shell.folder().join("state");
        match kind {
            Kind::Qyard => shell.set("QYARD_HOME", state),
            Kind::HyperQueue => shell.set("HQ_SERVER_DIR", state),
            Kind::TaskSpooler => shell.set("TS_SOCKET", state),
            Kind::Pueue => {}
        }
        Ok(Self { kind, shell, processes: Vec::new(), qyard: quote(&bench.qyard) })
    }

    /// Returns once the system answers.
    pub(crate) fn launch(&mut self, Setup { slots, workers, preload, wrapper }: Setup) -> Result<()> {
        let (daemon, ready) = match self.kind {
            Kind::Qyard => (format!("{} serve --cpus {slots}", self.qyard), format!("{} daemon status", self.qyard)),
            Kind::HyperQueue => ("hq server start --host localhost --journal journal".into(), "hq server info".into()),
            Kind::Pueue if slots == 0 => ("pueued".into(), "pueue pause".into()),
            Kind::Pueue => ("pueued".into(), format!("pueue parallel {slots}")),
            Kind::TaskSpooler => return self.shell.run(&format!("tsp -S {slots}")).map(drop),
        };
        self.processes.push(
            self.shell
                .command(&format!("{wrapper} {daemon}"))
                .envs(preload.map(|path| ("LD_PRELOAD", path)))
                .spawn()?,
        );
        self.shell.wait_until(&ready)?;
        if self.kind == Kind::HyperQueue && workers > 0 {
            for _ in 0..workers {
                self.processes
                    .push(self.shell.command(&format!("hq worker start --cpus {}", slots / workers)).spawn()?);
            }
            self.shell.run(&format!("hq worker wait {workers}"))?;
        }
        Ok(())
    }

    pub(crate) fn stop(&mut self) {
        let _ = self.shell.run(&match self.kind {
            Kind::Qyard => format!("{} daemon stop", self.qyard),
            Kind::HyperQueue => "hq server stop".into(),
            Kind::Pueue => "pueue shutdown".into(),
            Kind::TaskSpooler => "tsp -K".into(),
        });
        for mut process in self.processes.drain(..) {
            // HyperQueue writes out its journal as it stops, and gets the time to.
            let _ = self.shell.wait_until(&format!("! grep -qs '^State:.[RSD]' /proc/{}/status", process.id()));
            let _ = process.kill().and(process.wait());
        }
    }

    pub(crate) fn daemon_pid(&self) -> Option<u32> {
        self.processes.first().map(Child::id)
    }

    pub(crate) fn submit(&self, command: &str) -> String {
        match self.kind {
            Kind::Qyard => format!("{} submit {command}", self.qyard),
            Kind::HyperQueue => format!("hq submit {command}"),
            Kind::Pueue => format!("pueue add -- {command}"),
            Kind::TaskSpooler => format!("tsp {command}"),
        }
    }

    /// Submits a job that waits for the one before it, which is the `$i`th.
    pub(crate) fn submit_after(&self, command: &str) -> Result<String> {
        Ok(match self.kind {
            Kind::Qyard => self.submit(&format!("--after $i {command}")),
            Kind::TaskSpooler => self.submit(&format!("-d {command}")),
            Kind::Pueue => format!("pueue add --after $((i - 1)) -- {command}"),
            Kind::HyperQueue => bail!("HyperQueue has dependencies only within a job"),
        })
    }

    /// Returns when all jobs have ended, and fails unless they succeeded, where the system can tell.
    pub(crate) fn wait(&self) -> String {
        match self.kind {
            Kind::Qyard => format!("{} wait --all", self.qyard),
            Kind::HyperQueue => "hq job wait all".into(),
            Kind::Pueue => "pueue wait --all".into(),
            Kind::TaskSpooler => "tsp -w".into(),
        }
    }

    pub(crate) fn list(&self) -> String {
        match self.kind {
            Kind::Qyard => format!("{} list", self.qyard),
            Kind::HyperQueue => "hq job list".into(),
            Kind::Pueue => "pueue status".into(),
            Kind::TaskSpooler => "tsp".into(),
        }
    }
}

impl Drop for System {
    fn drop(&mut self) {
        // A shared daemon has jobs that would never end.
        if self.shell.user.take().is_some() {
            let _ = self.shell.run(&format!("{} cancel --user '*'", self.qyard));
        }
        self.stop();
    }
}
