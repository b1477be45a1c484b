//! The scenario of one machine on its own.

use std::time::Duration;

use fastrand::Rng;
use qyard_model::Time;

use crate::machine::Machine;
use crate::site::Site;
use crate::{Scenario, Summary, Verdict, promise, users};

/// Rounds in which everything must end once the faults have stopped.
const MOST_ROUNDS: u32 = 100_000;

pub(crate) struct World {
    rng: Rng,
    machine: Machine,
}

impl World {
    pub(crate) fn new(scenario: &Scenario) -> Self {
        let mut rng = Rng::with_seed(scenario.seed);
        let (capacity, site) = (users::host(rng.u32(1..=users::MOST_CPUS)), Site::new(&mut rng, true));
        let mut machine = Machine::new(rng.fork(), Time(1), capacity, site);
        if scenario.acts_before_commit {
            machine.is_hasty_with = |_| true;
        }
        Self { rng, machine }
    }

    pub(crate) fn run(mut self, scenario: &Scenario) -> Verdict<Summary> {
        for step in 0..scenario.steps {
            for (_, fault) in scenario.faults.iter().filter(|(at, _)| *at == step) {
                self.machine.strike(*fault, |_| {});
            }
            self.step()?;
        }
        self.drain()?;
        let Machine { truth, store, summary, .. } = self.machine;
        Ok(Summary { attempts: truth.attempts.len(), lost_to_reboots: truth.audit(&store)?, ..summary })
    }

    fn step(&mut self) -> Verdict {
        let (rng, machine) = (&mut self.rng, &mut self.machine);
        machine.now = machine.now + Duration::from_micros(if rng.u8(..30) == 0 { 150_000 } else { rng.u64(..1500) });
        match (rng.u8(..100), rng.choice(machine.shepherds())) {
            (0..7, _) => machine.submit(),
            (7..12, _) => machine.control_at_random(),
            (12..55, Some(id)) => machine.let_work(id)?,
            (55..70, Some(id)) => machine.hear(id),
            (70..85, _) => machine.advance(),
            (85, _) => machine.pause_at_random(),
            _ => machine.commit(),
        }
        machine.core().check_invariants();
        self.enter_lives()
    }

    fn enter_lives(&mut self) -> Verdict {
        let Machine { now, lives, truth, outbound, .. } = &mut self.machine;
        promise!(outbound.is_empty(), "there is no other host for {outbound:?}");
        lives.drain(..).try_for_each(|(id, life)| truth.enter(*now, id, life))
    }

    /// With no more faults, and nothing held or suspended, everything must end.
    fn drain(&mut self) -> Verdict {
        self.machine.pause(None);
        for round in 0..MOST_ROUNDS {
            let machine = &mut self.machine;
            machine.now = machine.now + Duration::from_millis(if round % 16 == 0 { 200 } else { 1 });
            if round % 64 == 0 {
                machine.let_all_go_on()?;
            }
            for id in machine.shepherds() {
                for _ in 0..8 {
                    machine.now = machine.now + Duration::from_micros(100);
                    machine.let_work(id)?;
                }
                machine.hear(id);
            }
            self.enter_lives()?;
            self.machine.advance();
            self.machine.commit();
            let core = self.machine.core();
            core.check_invariants();
            if core.unfinished_jobs() == 0 {
                promise!(core.cpus_in_use() == 0, "CPUs are booked with nothing to run");
                return Ok(());
            }
        }
        Err(format!("the queue is wedged on {:?}", self.machine.excuses()))
    }
}
