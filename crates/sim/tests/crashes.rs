//! `QYARD_SIM_SEEDS=FIRST-LAST` runs other seeds, or replays one.

mod common;

use common::seeds;
use qyard_sim::{Fault, Scenario, Summary};

fn stormy(seed: u64) -> Scenario {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let faults = (0..rng.u8(..12)).map(|_| (rng.u32(..800), rng.choice(Fault::ALL).unwrap())).collect();
    Scenario { seed, steps: 800, faults, ..Scenario::default() }
}

#[test]
fn every_fault_at_every_step() {
    let steps = 150;
    for seed in seeds(4) {
        for fault in Fault::ALL {
            for step in 0..steps {
                Scenario { seed, steps, faults: vec![(step, fault)], ..Scenario::default() }.run().unwrap();
            }
        }
    }
}

#[test]
fn many_faults_at_random() {
    let summaries: Vec<Summary> = seeds(150).map(|seed| stormy(seed).run().unwrap()).collect();
    if summaries.len() >= 100 {
        let reached = |count: fn(&Summary) -> usize| summaries.iter().any(|summary| count(summary) > 0);
        assert!(
            reached(|s| s.attempts)
                && reached(|s| s.granted_ahead)
                && reached(|s| s.lost_to_reboots)
                && reached(|s| s.revived)
                && reached(|s| s.routed)
        );
    }
}

#[test]
fn a_seed_replays() {
    assert_eq!(stormy(7).run(), stormy(7).run());
}

#[test]
fn a_daemon_that_acts_before_it_commits_is_caught() {
    let caught = (1..=40).filter_map(|seed| Scenario { acts_before_commit: true, ..stormy(seed) }.run().err());
    assert!(caught.into_iter().any(|broken| broken.contains("started twice") || broken.contains("no known job")));
}
