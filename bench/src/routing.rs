//! The ways to spread separate jobs over hosts, compared on jobs of one length and on very uneven ones.

use std::time::Duration;

use anyhow::{Result, ensure};
use qyard_model::Time;
use serde_json::Value;

use crate::cluster::Cluster;
use crate::report::median;
use crate::systems::USUAL;
use crate::{Bench, SLOTS};

const HOSTS: usize = 3;
/// One uneven job in so many is long, and takes so many times as long as the others.
const LONG_JOBS: (usize, u32) = (10, 31);

struct Method {
    name: &'static str,
    /// The pipe's settings. Without a pipe, jobs go to the default queue.
    pipe: Option<&'static str>,
    /// The settings of each host's queue.
    destination: &'static str,
}

/// The pauses are cut to suit jobs of less than a second; the defaults are for jobs of minutes.
const METHODS: [Method; 5] = [
    // Without a limit the first host would take everything. This one keeps a job ready for each CPU.
    Method { name: "in-order", pipe: Some("method=in-order retry-every=100ms"), destination: "total.jobs=4" },
    Method { name: "round-robin", pipe: Some("method=round-robin"), destination: "" },
    Method {
        name: "least-load",
        pipe: Some("method=least-load most-queued=1 full-wait=20ms load-age=10ms"),
        destination: "",
    },
    Method { name: "demand", pipe: Some("method=demand"), destination: "keep-limit=0" },
    Method { name: "the cluster queue", pipe: None, destination: "" },
];

impl Method {
    fn settings(&self) -> String {
        match (self.pipe, self.destination) {
            (None, _) => "the defaults".into(),
            (Some(pipe), "") => pipe.into(),
            (Some(pipe), destination) => format!("{pipe}; on each host {destination}"),
        }
    }
}

/// As much work as that many jobs of the mean length, in an order that depends only on the seed.
fn uneven(jobs: usize, mean: Duration, seed: u64) -> Vec<Duration> {
    let (one_in, times) = LONG_JOBS;
    let short = mean * one_in as u32 / (one_in as u32 - 1 + times);
    let mut lengths = Vec::from_iter((0..jobs).map(|job| if job % one_in == 0 { short * times } else { short }));
    fastrand::Rng::with_seed(seed).shuffle(&mut lengths);
    lengths
}

/// No schedule is shorter than this.
fn ideal_seconds(lengths: &[Duration]) -> f64 {
    let spread_evenly = lengths.iter().sum::<Duration>() / (HOSTS * SLOTS) as u32;
    lengths.iter().copied().fold(spread_evenly, Duration::max).as_secs_f64()
}

/// The seconds until all have ended, and the mean of those until a job starts. Both count from the first
/// submission, or a method would gain by taking its jobs in slowly.
fn run(bench: &Bench, method: &Method, lengths: &[Duration]) -> Result<(f64, f64)> {
    let Cluster { hosts, head } = &Cluster::on_loopback(bench, HOSTS, USUAL)?;
    let qyard = &head.qyard;
    for host in hosts.iter().filter(|_| !method.destination.is_empty()) {
        host.shell.run(&format!("{qyard} queue set batch {}", method.destination))?;
    }
    if let Some(pipe) = method.pipe {
        let destinations = Vec::from_iter((1..=HOSTS).map(|number| format!("batch@h{number}"))).join(",");
        head.shell.run(&format!("{qyard} queue create pipe destinations={destinations} {pipe}"))?;
    }
    let queue = method.pipe.map_or("", |_| "-q pipe");
    let submit = |length: &Duration| head.submit(&format!("{queue} sleep {}\n", length.as_secs_f64()));
    let seconds =
        head.shell.time(&format!("{}timeout 120 {}", String::from_iter(lengths.iter().map(submit)), head.wait()))?;

    let jobs: Vec<Value> = serde_json::from_str(&head.shell.run(&format!("{qyard} list --all --json"))?)?;
    ensure!(jobs.len() == lengths.len(), "{} of {} jobs are listed", jobs.len(), lengths.len());
    let times = |field: &str| -> Result<Vec<Time>> {
        jobs.iter().map(|job| Ok(serde_json::from_value(job[field].clone())?)).collect()
    };
    let began = times("submitted_at")?.into_iter().min().expect("there are jobs");
    let waited: Duration = times("started_at")?.into_iter().map(|started| started.since(began)).sum();
    Ok((seconds, waited.as_secs_f64() / jobs.len() as f64))
}

fn compare(bench: &Bench, title: &str, lengths_for_round: impl Fn(u64) -> Vec<Duration>) -> Result<()> {
    let mut samples = METHODS.map(|_| Vec::new());
    for round in 0..bench.rounds() {
        let lengths = lengths_for_round(round as u64);
        for (method, samples) in METHODS.iter().zip(&mut samples) {
            rustix::fs::sync();
            samples.push(run(bench, method, &lengths)?);
        }
    }
    let ideal = ideal_seconds(&lengths_for_round(0));
    println!("\n{title}, over {HOSTS} hosts of {SLOTS} CPUs; the ideal is {ideal:.2} s");
    println!("  {:<20}{:>12}{:>10}{:>12}", "", "all ended", "/ ideal", "mean wait");
    for (method, samples) in METHODS.iter().zip(samples) {
        let (seconds, waits) = samples.into_iter().unzip();
        let (seconds, wait) = (median(seconds), median(waits));
        println!("  {:<20}{seconds:>10.2} s{:>10.2}{wait:>10.2} s", method.name, seconds / ideal);
    }
    Ok(())
}

pub(crate) fn methods(bench: &Bench) -> Result<()> {
    let (jobs, mean) = if bench.quick { (30, Duration::from_millis(80)) } else { (120, Duration::from_millis(200)) };
    compare(bench, &format!("{jobs} jobs that sleep for {mean:?}"), |_| vec![mean; jobs])?;
    let mut sorted = uneven(jobs, mean, 0);
    sorted.sort();
    let (short, long, one_in) = (sorted[0], sorted[jobs - 1], LONG_JOBS.0);
    // Each round has another order, as round robin can be lucky in any one.
    let title = format!("{jobs} jobs that sleep for {short:?}, but one in {one_in} for {long:?}");
    compare(bench, &title, |round| uneven(jobs, mean, round))?;
    println!("\nTimes count from the first submission. The settings were:");
    METHODS.iter().for_each(|method| println!("  {:<20}{}", method.name, method.settings()));
    Ok(())
}
