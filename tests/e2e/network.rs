//! A head `a` and the hosts `b` and `c`, each in a network namespace, under crashes and partitions.
//!
//! The namespaces have no names. Each lasts as long as its processes, and takes its devices and rules with it.

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::yard::{Yard, kill, until};

const HOSTS: [&str; 3] = ["a", "b", "c"];
/// Has the bridge, and the rules that drop packets on it.
const SWITCH: &str = "switch";
const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// In a script, `on b COMMAND` runs the command on `b`. The yard's own daemon is never started.
struct Network {
    yard: Yard,
    /// One in each namespace, to keep it while its daemon is dead.
    keepers: Vec<Child>,
}

impl std::ops::Deref for Network {
    type Target = Yard;

    fn deref(&self) -> &Yard {
        &self.yard
    }
}

impl Network {
    /// The head runs no jobs.
    fn new(cpus_of_hosts: u32) -> Self {
        let mut network = Self { yard: Yard::new(), keepers: Vec::new() };
        network.ok("mkdir bin; nft --version; ip -V");
        let on = r#"export QYARD_HOME=$HOME/state-$1; keeper=$(cat "$HOME/keeper-$1"); shift
            exec nsenter --net --target "$keeper" "$@""#;
        network.write_program("bin/on", on);
        network.add_namespace(SWITCH);
        network.ok("on switch ip link add bridge0 up type bridge
            on switch nft 'add table bridge faults
                add set bridge faults cut { type ifname; }
                add chain bridge faults forward { type filter hook forward priority 0; }
                add rule bridge faults forward iifname @cut drop
                add rule bridge faults forward oifname @cut drop'");
        for (number, name) in (1..).zip(HOSTS) {
            let keeper = network.add_namespace(name);
            network.ok(&format!(
                "on switch ip link add port-{name} master bridge0 up type veth peer name eth0 netns {keeper}
                on {name} sh -ec 'ip address add 10.76.0.{number}/24 dev eth0; ip link set eth0 up; ip link set lo up'"
            ));
            network.start(name, &format!("--name {name} --cpus {}", if name == "a" { 0 } else { cpus_of_hosts }));
        }
        network.ok("on a qyard cluster init");
        for name in ["b", "c"] {
            network.ok(&format!("on {name} qyard cluster join $(on a qyard cluster invite)"));
            network.becomes(name, "up");
        }
        network
    }

    fn add_namespace(&mut self, name: &str) -> u32 {
        // It ends with its input, and so with the test, however that ends.
        let mut keeper = self.shell(&format!("exec unshare --net sh -c 'echo $$ > keeper-{name}; exec cat'"));
        self.keepers.push(keeper.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
        self.pid_in(&format!("keeper-{name}"))
    }

    fn start(&self, name: &str, options: &str) {
        self.launch(&format!("on {name} qyard serve {options}"));
        until("the daemon answers", || self.run(&format!("on {name} qyard daemon status")).status.success());
    }

    fn crash(&self, names: &[&str]) {
        for name in names {
            kill(self.json(&format!("on {name} qyard daemon status --json"))["pid"].as_u64().unwrap() as u32);
        }
    }

    fn restart(&self, names: &[&str]) {
        names.iter().for_each(|name| self.start(name, "--last-options"));
    }

    /// Drops all that goes to or from the host, and tells nobody.
    fn cut_off(&self, name: &str) {
        self.ok(&format!("on switch nft add element bridge faults cut {{ port-{name} }}"));
    }

    fn heal(&self) {
        self.ok("on switch nft flush set bridge faults cut");
    }

    fn host(&self, name: &str) -> Value {
        let hosts = self.json("on a qyard hosts --json");
        hosts.as_array().unwrap().iter().find(|host| host["name"] == name).cloned().unwrap_or_default()
    }

    #[track_caller]
    fn becomes(&self, name: &str, state: &str) {
        until(&format!("{name} is {state}"), || self.host(name)["state"] == state);
    }

    fn job(&self, id: u32) -> Value {
        self.json(&format!("on a qyard show {id} --json"))
    }

    /// The indices of the tasks that have run on the host.
    fn ran_on(&self, name: &str) -> Vec<u32> {
        self.read(&format!("ran-{name}")).lines().map(|index| index.parse().unwrap()).collect()
    }

    /// Returns when each host is up and has run further tasks, so that the next fault meets it at work.
    #[track_caller]
    fn sees_progress_on(&self, names: &[&str]) {
        for name in names {
            self.becomes(name, "up");
            let before = self.ran_on(name).len();
            until(&format!("{name} runs more tasks"), || self.ran_on(name).len() >= before + 20);
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.open_gate();
        self.run("on switch nft flush ruleset");
        if self.run("on a qyard daemon status").status.success() {
            self.run("on a timeout 10 qyard cancel --all");
        }
        for name in HOSTS {
            if std::thread::panicking() {
                eprintln!("the log of {name}:\n{}", self.read(&format!("state-{name}/log/daemon.log")));
            }
        }
        // Jobs and their shepherds outlive a daemon, but not the test.
        for mut keeper in self.keepers.drain(..) {
            let namespace_of = |pid: u32| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
            let namespace =
                namespace_of(keeper.id()).filter(|it| Some(it) != namespace_of(std::process::id()).as_ref());
            let processes = std::fs::read_dir("/proc").unwrap();
            let pids = processes.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            for pid in pids.filter(|pid| namespace.is_some() && namespace_of(*pid) == namespace) {
                let _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
            }
            let _ = keeper.kill().and(keeper.wait());
        }
    }
}

#[test]
#[ignore = "needs root"]
fn every_task_runs_once_through_crashes_and_partitions() {
    const TASKS: u32 = 5000;
    let network = Network::new(2);
    // Slow until the gate opens, so that the array outlasts the faults on any machine.
    let task = "echo $QYARD_TASK_ID >> ran-$QYARD_HOST; [ -e gate ] || sleep 0.04";
    network.ok(&format!("on b qyard submit --array 1-{TASKS} -c '{task}'"));

    for victims in [&["a"][..], &["b"], &["a", "c"], &HOSTS] {
        network.sees_progress_on(&["b", "c"]);
        network.crash(victims);
        network.restart(victims);
    }

    // Well under the limit for silence, so the same connection goes on.
    network.sees_progress_on(&["b", "c"]);
    network.cut_off("b");
    network.sees_progress_on(&["c"]);
    network.heal();

    // What the head sent just before its end is lost for good.
    network.sees_progress_on(&["b", "c"]);
    network.cut_off("c");
    network.sees_progress_on(&["b"]);
    network.crash(&["a"]);
    network.restart(&["a"]);
    network.heal();

    // Both ends give the connection up, and the host crashes with results that the head has not heard.
    network.sees_progress_on(&["b", "c"]);
    let began = Instant::now();
    network.cut_off("b");
    network.becomes("b", "unreachable");
    until("the limit for silence has passed", || began.elapsed() > SILENCE_LIMIT);
    network.sees_progress_on(&["c"]);
    network.crash(&["b"]);
    network.restart(&["b"]);
    network.heal();

    network.sees_progress_on(&["b", "c"]);
    network.ok("touch gate; on c timeout 120 qyard wait 1");
    let mut runs = vec![0; TASKS as usize];
    ["b", "c"].iter().flat_map(|name| network.ran_on(name)).for_each(|index| runs[index as usize - 1] += 1);
    let not_once = Vec::from_iter((1..).zip(runs).filter(|(_, runs)| *runs != 1));
    assert_eq!(not_once, [], "these tasks did not run once, but so many times");
    let job = network.job(1);
    assert_eq!((&job["state"], &job["tasks"]["succeeded"]), (&"succeeded".into(), &TASKS.into()));
}

#[test]
#[ignore = "needs root"]
fn a_host_that_is_cut_off_works_on_and_reports_later() {
    let network = Network::new(2);
    assert_eq!(network.host("b")["address"], "10.76.0.2:7620");
    network.ok("on b qyard submit --class b -c 'until [ -e gate ]; do sleep 0.01; done; echo result; touch done'");
    until("it runs", || network.job(1)["state"] == "running");

    network.cut_off("b");
    // The first may go out on a connection that is still open. It then waits for that to time out, and asks again.
    network.says("on b timeout 15 qyard submit touch ran", 1, "cannot reach the head, a");
    network.says("on b timeout 6 qyard submit touch ran", 1, "cannot reach the head, a");
    assert_eq!(network.ok("on b timeout 6 qyard run -q batch echo local"), "local");
    assert_eq!(network.ok("on c timeout 30 qyard run --class c echo elsewhere"), "elsewhere");
    network.open_gate();
    until("the job has gone on to its end", || network.path("done").exists());
    network.becomes("b", "unreachable");
    assert_eq!(network.job(1)["reason"], "out_of_contact");

    network.heal();
    assert_eq!(network.ok("on a timeout 60 qyard wait 1; on c qyard logs 1"), "result");
    until("the output is home", || network.read("state-a/output/0/1.1.out") == "result");
    // What was said to have failed has not slipped through since.
    assert_eq!(network.ok("on b qyard submit true; on b timeout 60 qyard wait --all; [ ! -e ran ]"), "3");
}
