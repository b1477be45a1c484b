//! How quickly jobs get from a head, which runs none itself, to other hosts.

use anyhow::Result;

use crate::link::{self, SlowLink};
use crate::report::{Contestant, contest, median, print};
use crate::systems::{Kind, Setup, System, USUAL};
use crate::{Bench, SLOTS};

/// In each direction.
const DELAY_MS: u32 = 5;

pub(crate) struct Cluster {
    /// Before the head, so that they stop first.
    pub(crate) hosts: Vec<System>,
    pub(crate) head: System,
}

impl Cluster {
    /// Its hosts are called `h1`, `h2` and so on.
    pub(crate) fn on_loopback(bench: &Bench, hosts: usize, host: Setup) -> Result<Self> {
        Self::start(bench, (Setup { slots: 0, ..host }, "127.0.0.1"), &vec![host; hosts])
    }

    fn start(bench: &Bench, (head, address): (Setup, &str), hosts: &[Setup]) -> Result<Self> {
        let head = System::start(bench, Kind::Qyard, head)?;
        let qyard = &head.qyard;
        head.shell.run(&format!("{qyard} cluster init --name head --listen {address}:0"))?;
        let join = |(number, setup): (usize, &Setup)| {
            let host = System::start(bench, Kind::Qyard, *setup)?;
            let token = head.shell.run(&format!("{qyard} cluster invite"))?;
            host.shell.run(&format!("{qyard} cluster join --name h{number} {token}"))?;
            head.shell.wait_until(&format!("{qyard} hosts | grep -E '^h{number} +up'"))?;
            Ok(host)
        };
        Ok(Self { hosts: (1..).zip(hosts).map(join).collect::<Result<_>>()?, head })
    }
}

/// Tasks a second, from the submission until all have ended.
fn array_rate(system: &System, tasks: usize, command: &str) -> Result<f64> {
    let submit = system.submit(&format!("--array 1-{tasks} {command}"));
    Ok(tasks as f64 / system.shell.time(&format!("{submit}; {}", system.wait()))?)
}

pub(crate) fn array(bench: &Bench) -> Result<()> {
    let tasks = bench.scaled(10_000);
    let slow_sync = bench.compile("slow_sync", include_str!("../c/slow_sync.c"), "-shared -fPIC")?;
    let qyard = |name: &str, preload| -> Contestant {
        let measure = move || {
            let cluster = Cluster::on_loopback(bench, SLOTS, Setup { slots: 1, preload, ..USUAL })?;
            array_rate(&cluster.head, tasks, "/bin/true")
        };
        (name.into(), Box::new(measure))
    };
    let hyperqueue = |name: &str, command: &'static str| -> Contestant {
        (name.into(), Box::new(move || array_rate(&System::start(bench, Kind::HyperQueue, USUAL)?, tasks, command)))
    };
    let mut contestants = vec![qyard("qyard", None), qyard("qyard, with 5 ms syncs on every host", Some(&slow_sync))];
    if bench.peers.contains(&Kind::HyperQueue) {
        contestants.extend([
            hyperqueue("HyperQueue, a worker per host", "/bin/true"),
            hyperqueue("HyperQueue, a worker per host, --stream", "--stream . /bin/true"),
        ]);
    }
    let figures = contest(bench.rounds(), contestants)?;
    print(&format!("An array of {tasks} /bin/true through a head to {SLOTS} hosts of 1 CPU"), "tasks/s", &figures);
    println!("  with 5 ms syncs it keeps {:.0}% of its rate", 100.0 * figures[1].1 / figures[0].1);
    println!("  the goals are 1.5 times HyperQueue, and to keep 80%");
    Ok(())
}

pub(crate) fn delay(bench: &Bench) -> Result<()> {
    if !link::is_possible()? {
        println!("\ndelay: left out, as it needs root");
        return Ok(());
    }
    let (tasks, command, link) = (bench.scaled(2000), "sleep 0.01", SlowLink::new(DELAY_MS)?);
    let (near, far) = (link.near.wrapper(), link.far.wrapper());
    let (head, host) = (Setup { slots: 0, wrapper: &near, ..USUAL }, Setup { wrapper: &far, ..USUAL });
    // Busy CPUs lengthen it, so it is taken while the array runs.
    let round_trips = std::cell::RefCell::new(Vec::new());
    let across = || {
        let cluster = Cluster::start(bench, (head, link::NEAR_ADDRESS), &[host])?;
        let (rate, measured) = link.round_trips_during(|| array_rate(&cluster.head, tasks, command))?;
        round_trips.borrow_mut().extend(measured);
        Ok(rate)
    };
    let alone = || array_rate(&System::start(bench, Kind::Qyard, host)?, tasks, command);
    let contestants: Vec<Contestant> =
        vec![("qyard, across the link".into(), Box::new(across)), ("the host on its own".into(), Box::new(alone))];
    let figures = contest(bench.rounds(), contestants)?;
    let title =
        format!("An array of {tasks} `{command}` to a host of {SLOTS} CPUs, {DELAY_MS} ms away in each direction");
    print(&title, "tasks/s", &figures);
    println!("  the round trip was {:.1} ms meanwhile; the goal is 0.95", median(round_trips.into_inner()));
    Ok(())
}
