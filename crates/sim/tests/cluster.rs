//! `QYARD_SIM_SEEDS=FIRST-LAST` runs other seeds, or replays one.

mod common;

use std::sync::Mutex;

use qyard_sim::cluster::{Flaw, Reached, Scenario};

const PATHS: [&str; 25] = [
    "placed",
    "forwarded",
    "taken on demand",
    "demanded",
    "withdrawn",
    "redirected",
    "routing loop",
    "loads of a machine group",
    "sent more",
    "given back",
    "never had",
    "busy",
    "refused",
    "ran as a guest",
    "ran again as a guest",
    "cancelled on a host",
    "suspended on a host",
    "command out of contact",
    "staging in",
    "staging out",
    "parcel delivered",
    "parcel given up",
    "drained itself",
    "reinstalled while running",
    "lost with a host",
];

fn scenario(seed: u64) -> Scenario {
    Scenario { seed, steps: 1000, flaw: None }
}

#[test]
fn a_cluster_keeps_its_promises() {
    let seeds = common::seeds(200);
    let (left, all) = (Mutex::new(seeds.clone()), Mutex::new((Reached::default(), Vec::new())));
    let next_seed = || left.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                for verdict in std::iter::from_fn(next_seed).map(|seed| scenario(seed).run()) {
                    let (reached, broken) = &mut *all.lock().unwrap();
                    match verdict {
                        Ok(own) => own.0.into_iter().for_each(|(path, count)| reached.add(path, count)),
                        Err(promise) => broken.push(promise),
                    }
                }
            });
        }
    });
    let (reached, broken) = all.into_inner().unwrap();
    println!("{reached:?}");
    assert!(
        broken.is_empty(),
        "{} runs failed, among them:\n{}",
        broken.len(),
        broken[..broken.len().min(30)].join("\n")
    );
    if seeds.count() >= 200 {
        let missed: Vec<_> = PATHS.iter().filter(|path| reached.0.get(*path).is_none_or(|count| *count == 0)).collect();
        assert!(missed.is_empty(), "no run reached {missed:?}");
    }
}

#[test]
fn a_seed_replays() {
    assert_eq!(scenario(7).run(), scenario(7).run());
}

fn is_caught(flaw: Flaw, signs: &[&str]) -> bool {
    let mut broken = (1..=200).filter_map(|seed| Scenario { flaw: Some(flaw), ..scenario(seed) }.run().err());
    broken.any(|promise| signs.iter().any(|sign| promise.contains(sign)))
}

#[test]
fn a_home_that_takes_silence_for_a_no_is_caught() {
    assert!(is_caught(Flaw::HomeTakesSilenceForNo, &["started twice"]));
}

#[test]
fn a_host_that_answers_before_it_commits_is_caught() {
    assert!(is_caught(Flaw::HostAnswersBeforeCommit, &["started twice", "no host lost anything"]));
}
