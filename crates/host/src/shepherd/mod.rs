//! The small process that runs jobs, one after another, and outlives the daemon.
//!
//! It starts an attempt only on a grant, claims it in its journal first, and reports its end
//! only when every process of it is gone. It never gives back a grant unasked: when it loses its
//! daemon it drops what has not started, finishes what has, and exits.

mod attempt;
mod hire;
mod link;
mod meter;
mod plan;
mod program;
mod revive;
mod signals;
mod spool;
mod step;
mod variables;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Instant;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use qyard_model::shepherd::{Order, Report};
use qyard_model::{ShepherdId, Time};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

pub use hire::{ARGUMENT, Hired, hire, main};
pub(crate) use revive::{ask_to_start_daemon, home_of, shepherd_above};

use crate::cgroup::Confinement;
use crate::{Home, Mark, journal};
use attempt::Attempt;
use link::Link;
use plan::Batch;
use spool::Spool;

struct Shepherd {
    id: ShepherdId,
    home: Home,

    mark: Mark,
    journal: journal::Writer,
    link: Link,
    spool: Spool,
    signals: SignalFd,
    granted: VecDeque<Batch>,
    attempt: Option<Attempt>,
    /// Those of the last attempt, while more are granted.
    groups: Option<Confinement>,
    /// That of its session, which is all that counts between sessions where the kernel groups them.
    nice: i8,
    /// It starts nothing more, and exits as soon as it runs nothing.
    leaving: bool,
}

/// Every signal is blocked, so that none but KILL ends a shepherd. These are then read.
fn take_over_signals() -> io::Result<SignalFd> {
    SigSet::all().thread_set_mask()?;
    crate::process::default_all_signals();
    let wanted = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, revive::REQUEST]);
    Ok(SignalFd::with_flags(&wanted, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

impl Shepherd {
    fn run(&mut self) -> io::Result<()> {
        self.link.accept();
        while self.attempt.is_some() || (self.link.is_connected() && !self.leaving) {
            let [signalled, ordered, called] = self.wait()?;
            if called {
                // Whatever an earlier daemon still had on its way is never read.
                self.link.accept();
                self.granted.clear();
                self.announce();
            } else if ordered {
                self.take_orders()?;
            }
            if signalled {
                self.take_signal()?;
            }
            if !self.link.is_connected() && self.journal.is_in_place() {
                self.link.stay_reachable(&self.home.shepherd_socket(self.id));
            }
            self.tend(signalled)?;
            self.start_next()?;
            self.groups = None;
            self.link.send_if_due(self.granted.iter().map(Batch::remaining).sum());
        }
        Ok(())
    }

    /// Says which have something to read: the signals, the daemon, and the listener.
    fn wait(&self) -> io::Result<[bool; 3]> {
        let deadline = self.attempt.as_ref().map(Attempt::deadline).into_iter().chain(self.link.deadline()).min();
        let timeout = deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        let (listener, daemon) = self.link.descriptors();
        let mut watched = [
            self.signals.as_fd(),
            listener,
            daemon.unwrap_or(listener),
            self.attempt.as_ref().and_then(|attempt| attempt.step.alarm()).unwrap_or(listener),
        ]
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        match poll(&mut watched, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let [signalled, called, ordered, _] = watched.map(|fd| !fd.revents().is_empty());
        Ok([signalled, ordered && daemon.is_some(), called])
    }

    fn take_signal(&mut self) -> io::Result<()> {
        match self.signals.read_signal()?.map(|signal| Signal::try_from(signal.ssi_signo as i32)) {
            Some(Ok(Signal::SIGTERM)) => self.leaving = true,
            Some(Ok(revive::REQUEST)) if !self.home.is_shared() => revive::start_daemon(&self.home),
            _ => {}
        }
        Ok(())
    }

    fn take_orders(&mut self) -> io::Result<()> {
        for order in self.link.receive() {
            match order {
                Order::Grant(grant) => {
                    self.granted.push_back(Batch::new(*grant, &self.home, self.id));
                    self.start_next()?;
                }
                Order::Recall => {
                    self.granted.clear();
                    self.announce();
                    self.link.send_now(Report::Returned);
                }
                Order::Steer(steering) => {
                    self.attempt
                        .iter_mut()
                        .filter(|attempt| attempt.id == steering.id)
                        .for_each(|attempt| attempt.steer(steering));
                }
                Order::Signal(id, signalling) => {
                    self.attempt
                        .iter()
                        .filter(|attempt| attempt.id == id)
                        .for_each(|attempt| attempt.signal(signalling));
                }
                Order::Retire => {
                    self.leaving = true;
                    self.attempt.iter_mut().for_each(Attempt::cancel);
                }
            }
        }
        Ok(())
    }

    /// An error leaves the grant unclaimed, so the daemon can give it to another.
    fn start_next(&mut self) -> io::Result<()> {
        if self.attempt.is_none()
            && self.link.is_connected()
            && !self.leaving
            && let Some(batch) = self.granted.front_mut()
        {
            let (listener, daemon) = self.link.descriptors();
            let own = [self.journal.as_fd(), listener].into_iter().chain(daemon).map(|own| own.as_raw_fd());
            let course = batch.take(&mut self.spool, (self.mark, self.groups.take()), own.collect())?;
            // The kernel may lack the file, and limits how often it is written.
            if course.nice != self.nice && std::fs::write("/proc/self/autogroup", course.nice.to_string()).is_ok() {
                self.nice = course.nice;
            }
            self.granted.pop_front_if(|batch| batch.remaining() == 0);
            let at = Time::now();
            self.journal.record(Report::Started { id: course.id, at })?;
            match Attempt::start(course, at) {
                Ok(attempt) => self.attempt = Some(attempt),
                // A host that is out of processes is no fault of the job, nor of all those behind it.
                Err(error) => return self.journal.withdraw().and(Err(error)),
            }
        }
        Ok(())
    }

    /// Makes the running attempt and its output known.
    fn announce(&mut self) {
        if let Some(attempt) = &mut self.attempt {
            attempt.announced = true;
            self.spool.publish(attempt.id);
            self.link.send_now(Report::Started { id: attempt.id, at: attempt.started_at });
        }
    }

    fn tend(&mut self, signalled: bool) -> io::Result<()> {
        let Some(attempt) = &mut self.attempt else { return Ok(()) };
        let Some((outcome, mut run)) = signalled.then(|| attempt.reap()).flatten() else {
            attempt.keep_time(&self.spool);
            if attempt.is_due_for_announcing() {
                self.announce();
            }
            return Ok(());
        };
        let (id, started_at) = (attempt.id, attempt.started_at);
        self.groups = self.attempt.take().and_then(Attempt::finish);
        [run.stdout_bytes, run.stderr_bytes] = self.spool.finish(id);
        let report = Report::Ended { id, started_at, ended_at: Time::now(), outcome, run };
        // Even if the journal fails, a daemon that is listening gets the result.
        let recorded = self.journal.record(report);
        self.link.send_later(report);
        recorded
    }
}
