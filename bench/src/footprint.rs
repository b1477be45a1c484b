//! What size costs: a huge array, a long queue, and nothing to do at all.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use qyard_client::Client;
use qyard_model::api::{JobOptions, Submission};

use crate::Bench;
use crate::report::{median, print};
use crate::systems::{Kind, QUEUE_ONLY, System, USUAL};

/// The sum of a numeric field over some `/proc` files.
fn sum_of(field: &str, files: impl IntoIterator<Item = String>) -> f64 {
    let texts = files.into_iter().filter_map(|file| std::fs::read_to_string(file).ok());
    let value = |line: &str| {
        line.split_once(':').filter(|(name, _)| name.ends_with(field))?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    texts.map(|text| text.lines().filter_map(value).sum::<f64>()).sum()
}

fn threads(pid: u32) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.map(|entry| entry.path().display().to_string()).collect()
}

/// The daemon and its children, which for qyard are its shepherds.
fn family(system: &System) -> Result<Vec<u32>> {
    let daemon = system.daemon_pid().context("no daemon")?;
    let lists: String = threads(daemon)
        .iter()
        .filter_map(|thread| std::fs::read_to_string(format!("{thread}/children")).ok())
        .collect();
    Ok([daemon].into_iter().chain(lists.split_whitespace().filter_map(|pid| pid.parse().ok())).collect())
}

fn resident_kib(system: &System) -> Result<f64> {
    Ok(sum_of("VmRSS", family(system)?.iter().map(|pid| format!("/proc/{pid}/status"))))
}

fn those_with_arrays(bench: &Bench) -> impl Iterator<Item = Kind> {
    bench.kinds().filter(|kind| matches!(kind, Kind::Qyard | Kind::HyperQueue))
}

pub(crate) fn million(bench: &Bench) -> Result<()> {
    let tasks = bench.scaled(1_000_000);
    let (mut times, mut sizes) = (Vec::new(), Vec::new());
    for kind in those_with_arrays(bench) {
        let system = System::start(bench, kind, QUEUE_ONLY)?;
        system.shell.run(&system.submit("/bin/true"))?;
        let before = resident_kib(&system)?;
        times.push((kind.name(), 1000.0 * system.shell.time(&system.submit(&format!("--array 1-{tasks} /bin/true")))?));
        sizes.push((kind.name(), (resident_kib(&system)? - before) / 1024.0));
    }
    print(&format!("Submitting an array of {tasks}"), "ms", &times);
    print("Memory that it adds", "MiB", &sizes);
    Ok(())
}

/// qyard is filled through its API, only because that is quicker than its command.
pub(crate) fn fill(system: &System, jobs: usize) -> Result<()> {
    if system.kind != Kind::Qyard {
        return system
            .shell
            .run(&format!("seq {jobs} | xargs -P4 -n1 {} >/dev/null", system.submit("/bin/true")))
            .map(drop);
    }
    let mut client = Client::new(UnixStream::connect(system.shell.folder().join("state/run/daemon.sock"))?);
    for number in 0..jobs {
        let options = JobOptions { folder: Some(system.shell.folder().to_owned().into()), ..JobOptions::default() };
        let command = vec!["/bin/true".into(), number.to_string().as_str().into()];
        client.submit(&Submission { key: Some(format!("{number:029}")), command, options, ..Submission::default() })?;
    }
    Ok(())
}

pub(crate) fn long_queue(bench: &Bench) -> Result<()> {
    let (jobs, probes) = (bench.scaled(100_000), bench.scaled(500));
    let [mut sizes, mut slowdowns, mut lists, mut restarts] = [const { Vec::new() }; 4];
    for kind in those_with_arrays(bench) {
        let mut system = System::start(bench, kind, QUEUE_ONLY)?;
        let before = resident_kib(&system)?;
        fill(&system, jobs)?;
        sizes.push((kind.name(), (resident_kib(&system)? - before) / jobs as f64));

        let (mut list, mut restart, mut slowdown) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..bench.rounds() {
            list.push(1000.0 * system.shell.time(&format!("{} >/dev/null", system.list()))?);
            system.stop();
            let began = Instant::now();
            system.launch(QUEUE_ONLY)?;
            system.shell.run(&system.submit("/bin/true"))?;
            restart.push(1000.0 * began.elapsed().as_secs_f64());
        }
        let listed: usize = system.shell.run(&format!("{} | grep -c true", system.list()))?.trim().parse()?;
        ensure!(listed >= jobs, "{} lists only {listed} jobs after its restarts", kind.name());
        for _ in 0..bench.rounds() {
            let submissions = |system: &System| {
                system.shell.time(&format!("for i in {{1..{probes}}}; do {}; done", system.submit("/bin/true")))
            };
            slowdown.push(submissions(&system)? / submissions(&System::start(bench, kind, QUEUE_ONLY)?)?);
        }
        lists.push((kind.name(), median(list)));
        restarts.push((kind.name(), median(restart)));
        slowdowns.push((kind.name(), median(slowdown)));
    }
    print(&format!("With {jobs} separate jobs queued: memory for each"), "KiB", &sizes);
    print("Time of a submission, against an empty queue", "times", &slowdowns);
    print("Listing them", "ms", &lists);
    print("From a restart to the first acknowledged submission", "ms", &restarts);
    Ok(())
}

pub(crate) fn idle(bench: &Bench) -> Result<()> {
    let watched = Duration::from_secs(if bench.quick { 2 } else { 20 });
    let [mut sizes, mut own_sizes, mut wakeups] = [const { Vec::new() }; 3];
    for kind in bench.kinds().filter(|kind| *kind != Kind::TaskSpooler) {
        let system = System::start(bench, kind, USUAL)?;
        let submit = system.submit("sleep 0.2");
        system.shell.run(&format!("{submit}; {submit}; {}; {}", system.wait(), system.list()))?;
        std::thread::sleep(Duration::from_secs(3));
        let pids = family(&system)?;
        let switches = || {
            sum_of("ctxt_switches", pids.iter().flat_map(|pid| threads(*pid)).map(|thread| format!("{thread}/status")))
        };
        let before = switches();
        std::thread::sleep(watched);
        wakeups.push((kind.name(), switches() - before));
        sizes.push((kind.name(), resident_kib(&system)? / 1024.0));
        own_sizes.push((kind.name(), sum_of("RssAnon", pids.iter().map(|pid| format!("/proc/{pid}/status"))) / 1024.0));
    }
    print("Idle after two jobs: resident memory of the daemon and its children", "MiB", &sizes);
    print("Of that, what is not pages of the program or its libraries", "MiB", &own_sizes);
    print(&format!("Wake-ups in {} seconds", watched.as_secs()), "", &wakeups);
    Ok(())
}
