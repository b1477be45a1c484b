//! The last part of a run: with no more faults, everything must end.
//!
//! A core gets a turn only for an input or at its deadline, as in the daemon, and a connection is
//! remade only if it was garbled. So a wake-up or a message that the core forgets wedges the run.

use std::time::Duration;

use super::faults::Weather;
use super::{Cluster, Seat};
use crate::{Verdict, promise, sound};

const MOST_ROUNDS: u32 = 30_000;

impl Cluster {
    pub(super) fn calm_down(&mut self) -> Verdict {
        self.weather = Weather::calm();
        for host in &mut self.hosts {
            (host.is_cut_off, host.machine.fails_every_launch) = (false, false);
            host.machine.input().halt(None);
            if host.machine.site.config.queues.values().any(|queue| queue.is_paused) {
                host.machine.pause(None);
            }
        }
        for round in 0..MOST_ROUNDS {
            self.pass_time(Duration::from_millis(if round % 8 == 0 { 90 } else { 1 }));
            self.cut_links(|_, link| link.is_garbled());
            let mut is_busy = false;
            for seat in 0..self.hosts.len() {
                is_busy |= self.take_turn(seat)?;
            }
            let is_quiet = !is_busy && self.links.values().all(|link| link.is_quiet());
            if is_quiet || round % 32 == 0 {
                self.edit_roster(|roster| roster.values_mut().for_each(|known| known.drained = None));
                self.hosts.iter_mut().try_for_each(|host| host.machine.let_all_go_on())?;
            }
            if is_quiet && self.hosts.iter().all(|host| !host.machine.is_due()) && !self.skip_to_deadline() {
                break;
            }
        }
        let is_wedged = self.hosts.iter().any(|host| host.machine.core().unfinished_jobs() > 0);
        let excuses = self.hosts.iter().map(|host| host.machine.excuses());
        promise!(!is_wedged, "the hosts are wedged on {:#?}", excuses.collect::<Vec<_>>());
        (0..self.hosts.len()).try_for_each(|seat| self.check_all_is_over(seat))
    }

    /// Says whether the host had anything to do.
    fn take_turn(&mut self, seat: Seat) -> Verdict<bool> {
        self.copy_roster(seat);
        self.tend_links(seat);
        self.receive_at(seat, usize::MAX)?;
        let is_working = self.move_files(seat)? | self.hosts[seat].machine.has_busy_shepherd();
        for _ in 0..if is_working { 8 } else { 0 } {
            self.let_work(seat)?;
        }
        let machine = &mut self.hosts[seat].machine;
        machine.shepherds().into_iter().for_each(|id| machine.hear(id));
        self.enter_lives(seat)?;
        let machine = &mut self.hosts[seat].machine;
        let is_due = machine.is_due();
        if is_due {
            machine.advance();
            machine.commit();
            machine.core().check_invariants();
        }
        self.send_from(seat);
        Ok(is_due || is_working)
    }

    /// Says whether any core has one.
    fn skip_to_deadline(&mut self) -> bool {
        let waits =
            self.hosts.iter().filter_map(|host| Some(host.machine.core().next_deadline()?.since(host.machine.now)));
        waits.min().map(|wait| self.pass_time(wait)).is_some()
    }

    fn check_all_is_over(&mut self, seat: Seat) -> Verdict {
        let machine = &mut self.hosts[seat].machine;
        let (left, _) = sound(machine.store.load(machine.now));
        let custody = &left.custody;
        promise!(custody.consignments.is_empty(), "host {seat} never closes {:?}", custody.consignments);
        promise!(custody.guests.is_empty(), "host {seat} never retires {:?} with {:?}", custody.guests, left.spans);
        promise!(left.jobs.is_empty() && custody.parcels.is_empty(), "host {seat} is left with {left:?}");
        promise!(machine.core().cpus_in_use() == 0, "host {seat} has CPUs booked with nothing to run");
        let deadline = machine.core().next_deadline();
        promise!(deadline.is_none(), "host {seat} never comes to rest");
        for (host, standing) in machine.core().host_standings() {
            promise!(standing.cpus_in_use == 0, "host {seat} takes {host:?} to be busy: {standing:?}");
        }
        Ok(())
    }
}
