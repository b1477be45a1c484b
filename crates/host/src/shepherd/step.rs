//! One running program, the job's or a hook: its clock, its processes and their end.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use qyard_model::shepherd::Steering;
use qyard_model::{Exit, Outcome, Reach, Reason, Run, Signalling};
use rustix::process::Signal;

use super::meter::Meter;
use super::signals;

use crate::process::spawn::{Child, Kinship, Plan, spawn};
use crate::process::{Reaped, reap, tree};

/// For what the program leaves behind to end by itself, as the `tee` in `exec > >(tee log)` does.
const LINGER: Duration = Duration::from_millis(250);
/// From TERM to KILL.
const GRACE: Duration = Duration::from_secs(5);
/// KILL is repeated, as a process may have forked just before it.
const KILL_EVERY: Duration = Duration::from_millis(50);

pub(super) struct Step {
    /// Until it is reaped.
    program: Option<Child>,
    began: Instant,
    suspended_since: Option<Instant>,
    suspended_for: Duration,
    /// It has been told that it will be suspended.
    suspend_at: Option<Instant>,
    time_limit: Option<Duration>,
    ending: Option<(Instant, Signal)>,
    pub(super) meter: Meter,
    exit: Option<Exit>,
    reason: Option<Reason>,
    run: Run,
}

impl Step {
    pub(super) fn start(plan: Plan, meter: Meter, time_limit: Option<Duration>) -> std::io::Result<Self> {
        let began = Instant::now();
        Ok(Self {
            program: Some(spawn(plan, Kinship::Child)?),
            began,
            suspended_since: None,
            suspend_at: None,
            suspended_for: Duration::ZERO,
            time_limit,
            ending: None,
            meter,
            exit: None,
            reason: None,
            run: Run::default(),
        })
    }

    /// Has something to read when `keep_time` is due before its deadline.
    pub(super) fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.meter.confinement.alarm()
    }

    fn limit_at(&self) -> Option<Instant> {
        let is_counting = self.suspended_since.is_none() && self.ending.is_none();
        self.began.checked_add(self.suspended_for + self.time_limit.filter(|_| is_counting)?)
    }

    fn warn_at(&self) -> Option<Instant> {
        self.limit_at()?.checked_sub(self.meter.warning?.lead(self.time_limit?))
    }

    /// When `keep_time` next has something to do.
    pub(super) fn deadline(&self) -> Instant {
        [self.limit_at(), self.warn_at(), self.suspend_at, self.ending.map(|(at, _)| at)]
            .into_iter()
            .flatten()
            .fold(self.meter.next_sample, Instant::min)
    }

    pub(super) fn keep_time(&mut self) {
        let now = Instant::now();
        if self.limit_at().is_some_and(|at| at <= now) {
            self.end_for(Reason::TimeLimit);
        }
        if let Some((_, signal)) = self.ending.filter(|(at, _)| *at <= now) {
            self.signal_to_end(signal);
        }
        let is_sample_due = self.meter.next_sample <= now;
        if is_sample_due {
            self.check_suspension(now);
        }
        let reading =
            if is_sample_due { self.meter.sample(now - self.began, &mut self.run) } else { Default::default() };
        let is_near_limit = reading.is_near_limit && !self.meter.wishes.warns_of_time_only;
        if (is_near_limit || self.warn_at().is_some_and(|at| at <= now))
            && let Some(warning) = self.meter.warning.take()
        {
            self.signal(Signalling { signal: warning.signal, reach: self.meter.wishes.warned });
        }
        if self.suspend_at.take_if(|at| *at <= now).is_some() && self.ending.is_none() {
            self.suspend();
        }
        match self.meter.confinement.is_out_of_memory().then_some(Reason::MemoryLimit).or(reading.breach) {
            // Given time, it would only take more.
            Some(reason @ (Reason::MemoryLimit | Reason::ProcessLimit)) => {
                self.reason = self.reason.or(Some(reason));
                self.signal_to_end(Signal::KILL);
            }
            Some(reason) => self.end_for(reason),
            None => {}
        }
    }

    pub(super) fn steer(&mut self, steering: Steering) {
        self.time_limit = steering.time_limit;
        if steering.cancelled {
            self.end_for(Reason::Cancelled);
        } else if !steering.suspended {
            self.suspend_at = None;
            self.resume();
        } else if self.suspended_since.or(self.suspend_at).is_none() && self.ending.is_none() {
            let Some(signal) = self.meter.wishes.before_stop else { return self.suspend() };
            self.signal(Signalling { signal, reach: Reach::All });
            self.suspend_at = Some(Instant::now() + GRACE);
        }
    }

    pub(super) fn signal(&self, signalling: Signalling) {
        signals::send(self.program.as_ref().map(|program| program.pid), signalling);
    }

    fn suspend(&mut self) {
        self.suspended_since = Some(Instant::now());
        // A process may fork before it is stopped, so go on until no new one turns up.
        let mut stopped = HashSet::new();
        let mut stop_new = || {
            let new: Vec<_> = tree::descendants().into_iter().filter(|stat| stopped.insert(stat.process)).collect();
            new.iter().for_each(|stat| stat.process.signal(Signal::STOP));
            !new.is_empty()
        };
        while stop_new() {}
    }

    /// Its owner can continue it by a signal. The time since the last look then counts as run.
    fn check_suspension(&mut self, now: Instant) {
        let Some(since) = self.suspended_since.take() else { return };
        if !tree::descendants().iter().any(|stat| stat.is_going) {
            self.suspended_for += now.saturating_duration_since(since);
            self.suspended_since = Some(now);
            return;
        }
        let is_overdue = self.limit_at().is_some_and(|at| at <= now);
        self.suspend();
        if is_overdue {
            self.end_for(Reason::TimeLimit);
        }
    }

    fn resume(&mut self) {
        if let Some(since) = self.suspended_since.take() {
            self.suspended_for += since.elapsed();
            // Children first, so that a parent does not find them stopped.
            tree::descendants().iter().rev().for_each(|stat| stat.process.signal(Signal::CONT));
        }
    }

    /// Once the program has exited or is being ended, its outcome stands.
    pub(super) fn end_for(&mut self, reason: Reason) {
        if self.ending.is_none() {
            self.reason = Some(reason);
            self.signal_to_end(self.meter.wishes.end.unwrap_or(Signal::TERM));
        }
    }

    fn signal_to_end(&mut self, signal: Signal) {
        tree::descendants().iter().for_each(|stat| stat.process.signal(signal));
        self.resume();
        let pause = if signal == Signal::KILL { KILL_EVERY } else { GRACE };
        self.ending = Some((Instant::now() + pause, Signal::KILL));
    }

    /// Collects the processes that have ended, and gives the result once none is left.
    pub(super) fn reap(&mut self) -> Option<(Outcome, Run)> {
        loop {
            match reap() {
                Reaped::Child { pid, exit, cpu_micros, peak_memory_bytes } => {
                    self.run.cpu_micros += cpu_micros;
                    self.run.peak_memory_bytes = self.run.peak_memory_bytes.max(peak_memory_bytes);
                    if let Some(program) = self.program.take_if(|program| program.pid == pid) {
                        // SAFETY: `reap` has just waited for this very process.
                        self.run.start_failure = unsafe { program.reaped() };
                        self.exit = Some(exit);
                        self.ending.get_or_insert_with(|| (Instant::now() + LINGER, Signal::TERM));
                    }
                }
                Reaped::NoneEnded => return None,
                Reaped::NoChildren => return Some(self.result()),
            }
        }
    }

    fn result(&self) -> (Outcome, Run) {
        let wall = self.suspended_since.unwrap_or_else(Instant::now) - self.began;
        let mut run = Run { wall_micros: wall.saturating_sub(self.suspended_for).as_micros() as i64, ..self.run };
        let reason = self.reason.or_else(|| self.meter.cause_of(self.exit));
        if reason == Some(Reason::MemoryLimit) {
            run.peak_memory_bytes = self.meter.confinement.peak_at_limit().unwrap_or(run.peak_memory_bytes);
        }
        match run.start_failure {
            Some(_) => (Outcome::without_exit(Reason::StartFailed), run),
            None => (Outcome { exit: self.exit, reason }, run),
        }
    }
}
