//! The first part of a run: small steps on any host in any order, with faults between them.

use std::time::Duration;

use super::{Cluster, HEAD, Seat};
use crate::Verdict;

impl Cluster {
    pub(super) fn step(&mut self) -> Verdict {
        let time = Duration::from_micros(if self.rng.u8(..100) == 0 { 150_000 } else { self.rng.u64(..1000) });
        self.pass_time(time);
        let seat = if self.rng.u8(..5) == 0 { HEAD } else { self.rng.usize(..self.hosts.len()) };
        let reaches_head = self.hosts[seat].is_cut_off == self.hosts[HEAD].is_cut_off;
        let machine = &mut self.hosts[seat].machine;
        match self.rng.u8(..200) {
            0..6 => machine.submit(),
            6..18 => machine.control_at_random(),
            18..22 => self.strike(seat),
            22 if self.rng.bool() => machine.pause_at_random(),
            23..28 if reaches_head => self.copy_roster(seat),
            28..40 => self.tend_links(seat),
            40..50 => drop(self.move_files(seat)?),
            _ => self.take_part_of_a_turn(seat)?,
        }
        self.enter_lives(seat)?;
        self.send_from(seat);
        Ok(())
    }

    /// Each part may be left out, so a fault can strike between any two, and yet the work gets on.
    fn take_part_of_a_turn(&mut self, seat: Seat) -> Verdict {
        for _ in 0..self.rng.u8(..4) {
            self.let_work(seat)?;
        }
        let most = self.rng.usize(..12);
        self.receive_at(seat, most)?;
        let machine = &mut self.hosts[seat].machine;
        if self.rng.u8(..4) > 0 {
            machine.shepherds().into_iter().for_each(|id| machine.hear(id));
        }
        if machine.is_due() && self.rng.u8(..4) > 0 {
            machine.advance();
            machine.core().check_invariants();
        }
        if self.rng.u8(..3) > 0 {
            machine.commit();
        }
        Ok(())
    }

    pub(super) fn let_work(&mut self, seat: Seat) -> Verdict {
        self.pass_time(Duration::from_micros(100));
        for id in self.hosts[seat].machine.shepherds() {
            self.hosts[seat].machine.let_work(id)?;
            self.enter_lives(seat)?;
        }
        Ok(())
    }
}
