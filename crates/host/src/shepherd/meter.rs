//! Measuring what an attempt's processes use together, and holding that against its limits.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use qyard_model::shepherd::Grant;
use qyard_model::{Exit, Limit, Reason, Run, Warning};

use super::signals::Wishes;
use crate::Mark;
use crate::cgroup::{Bounds, Confinement};
use crate::process::tree;
use crate::scratch::Scratch;

const SAMPLE_EVERY: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

pub(super) struct Meter {
    pub(super) confinement: Confinement,
    pub(super) warning: Option<Warning>,
    pub(super) wishes: Wishes,
    pub(super) next_sample: Instant,
    /// Removed with the meter.
    _folders: Vec<Scratch>,
    memory_bytes: Option<i64>,
    cpu_micros: Option<i64>,
    processes: Option<u64>,
    /// The signals by which the kernel enforces the limits that are set on each process.
    telltales: Vec<(i32, Reason)>,
}

#[derive(Default)]
pub(super) struct Reading {
    pub(super) breach: Option<Reason>,
    pub(super) is_near_limit: bool,
}

impl Meter {
    /// For a hook, which has no limits but on time.
    pub(super) fn idle() -> Self {
        let (warning, wishes, _folders, memory_bytes, cpu_micros, processes, telltales) = Default::default();
        let (confinement, next_sample) = (Confinement::default(), Instant::now() + SAMPLE_EVERY.1);
        Self { confinement, warning, wishes, next_sample, _folders, memory_bytes, cpu_micros, processes, telltales }
    }

    /// `used` are the groups of the attempt before, which serve again if they can.
    pub(super) fn new(
        grant: &Grant,
        (mark, used): (Mark, Option<Confinement>),
        folders: Vec<Scratch>,
    ) -> io::Result<Self> {
        let (spec, terms) = (&grant.launch.spec, &grant.terms);
        let (memory, processes) = (terms.memory_limit, spec.limits.get(&Limit::Processes).copied());
        let bounds = Bounds { memory_bytes: memory, processes, denied_devices: terms.denied_devices.clone() };
        let confinement = match used.filter(|used| used.can_serve_again(&bounds)) {
            Some(used) => used,
            None => Confinement::new(&terms.cgroups, mark, bounds).or_else(|error| {
                let job = grant.first.job;
                // Its GPUs are numbered for the fence, so without one it would use another job's.
                if !terms.denied_devices.is_empty() {
                    return Err(io::Error::other(format!("cannot fence the GPUs of job {job}: {error}")));
                }
                let _ = writeln!(io::stderr(), "qyard: the limits of job {job} are enforced by sampling: {error}");
                Ok(Confinement::default())
            })?,
        };
        let telltales = [
            (Limit::ProcessCpuTime, libc::SIGXCPU, Reason::CpuLimit),
            (Limit::FileSize, libc::SIGXFSZ, Reason::FileSizeLimit),
        ];
        Ok(Self {
            confinement,
            warning: spec.warning,
            next_sample: Instant::now() + SAMPLE_EVERY.0,
            _folders: folders,
            wishes: Wishes::of(spec.particulars()),
            memory_bytes: memory.map(|bytes| bytes as i64),
            cpu_micros: spec.limits.get(&Limit::CpuTime).map(|seconds| *seconds as i64 * 1_000_000),
            processes,
            telltales: telltales
                .into_iter()
                .filter(|(limit, ..)| spec.limits.contains_key(limit))
                .map(|(_, signal, reason)| (signal, reason))
                .collect(),
        })
    }

    /// `run` has what the processes that are gone have used.
    pub(super) fn sample(&mut self, age: Duration, run: &mut Run) -> Reading {
        let (began, processes) = (Instant::now(), tree::descendants());
        let near_limit = self.memory_bytes.map_or(i64::MAX, |most| most / 10 * 9);
        // The kernel knows the peak of each process, but not that of their sum.
        let measure = |processes: &[tree::Stat]| {
            tree::memory_above(processes, run.peak_memory_bytes.min(near_limit)).unwrap_or(0)
        };
        let mut memory = measure(&processes);
        if self.memory_bytes.is_some_and(|most| memory > most) {
            // Processes that come and go while they are read can be counted too high.
            memory = memory.min(measure(&tree::descendants()));
        }
        run.peak_memory_bytes = run.peak_memory_bytes.max(memory);
        let cpu = run.cpu_micros + processes.iter().map(|stat| stat.cpu_micros).sum::<i64>();
        let threads: u64 = processes.iter().map(|stat| stat.threads).sum();

        let is_limited = self.memory_bytes.is_some() || self.cpu_micros.is_some() || self.processes.is_some();
        // Sampling a job of many processes must not come to cost much beside it.
        let (soonest, latest) = SAMPLE_EVERY;
        self.next_sample = began
            + match is_limited {
                true => (began.elapsed() * 50).clamp(soonest, latest / 10),
                false => (age / 2).clamp(soonest, latest).max(began.elapsed() * 200),
            };

        let sampled = [
            (
                Reason::MemoryLimit,
                self.memory_bytes.is_some_and(|most| memory > most) && !self.confinement.enforces_memory(),
            ),
            (Reason::ProcessLimit, self.processes.is_some_and(|most| threads > most)),
            (Reason::CpuLimit, self.cpu_micros.is_some_and(|most| cpu >= most)),
        ];
        let warn_from = |most: i64| {
            let lead = self.warning.map(|warning| warning.lead(Duration::from_micros(most.unsigned_abs())));
            most - lead.unwrap_or_default().as_micros() as i64
        };
        Reading {
            breach: self
                .confinement
                .breach()
                .or(sampled.into_iter().find(|(_, is_over)| *is_over).map(|(reason, _)| reason)),
            is_near_limit: memory > near_limit || self.cpu_micros.is_some_and(|most| cpu >= warn_from(most)),
        }
    }

    /// The limit by which the kernel ended an attempt. A shell passes a signal on as 128 plus its number.
    pub(super) fn cause_of(&self, exit: Option<Exit>) -> Option<Reason> {
        let tells =
            |signal: i32| [Exit::Signal(signal as u8), Exit::Code(128 + signal as u8)].map(Some).contains(&exit);
        self.confinement.breach().or(self
            .telltales
            .iter()
            .find(|(signal, _)| tells(*signal))
            .map(|(_, reason)| *reason))
    }
}
