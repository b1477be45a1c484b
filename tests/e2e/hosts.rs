//! A cluster on loopback. The yard's own daemon is its head, `a`. In a script, `on b COMMAND` runs the command on `b`.

use serde_json::Value;

use crate::yard::{Yard, kill, until};

pub(crate) struct Hosts {
    yard: Yard,
    members: std::sync::Mutex<Vec<String>>,
}

impl std::ops::Deref for Hosts {
    type Target = Yard;

    fn deref(&self) -> &Yard {
        &self.yard
    }
}

impl Hosts {
    /// With the options of `serve` for the head, and for `b`, `c` and so on.
    pub(crate) fn new(head: &str, members: &[&str]) -> Self {
        let yard = Yard::new();
        yard.serve(&format!("qyard serve --name a {head}"));
        let hosts = Self::around(yard);
        for (name, options) in ('b'..).zip(members) {
            hosts.start(&name.to_string(), &format!("qyard serve --name {name} {options}"));
            hosts.join(&name.to_string());
        }
        hosts
    }

    /// Makes the daemon that the yard has a head.
    pub(crate) fn around(yard: Yard) -> Self {
        yard.ok("mkdir -p bin; qyard cluster init --listen 127.0.0.1:0");
        yard.write_program(
            "bin/on",
            &format!(r#"export QYARD_HOME={}/state-$1; shift; exec "$@""#, yard.path("").display()),
        );
        Self { yard, members: Default::default() }
    }

    pub(crate) fn start(&self, name: &str, serve: &str) {
        self.members.lock().unwrap().push(name.into());
        self.launch(&format!("on {name} {serve}"));
        until("the daemon answers", || self.run(&format!("on {name} qyard daemon status")).status.success());
    }

    pub(crate) fn join(&self, name: &str) {
        self.ok(&format!("on {name} qyard cluster join --listen 127.0.0.1:0 $(qyard cluster invite)"));
        self.becomes(name, "up");
    }

    pub(crate) fn host(&self, name: &str) -> Value {
        let hosts = self.json("qyard hosts --json");
        hosts.as_array().unwrap().iter().find(|host| host["name"] == name).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn becomes(&self, name: &str, state: &str) {
        until(&format!("{name} is {state}"), || self.host(name)["state"] == state);
    }

    pub(crate) fn kill(&self, name: &str) {
        kill(self.json(&format!("on {name} qyard daemon status --json"))["pid"].as_u64().unwrap() as u32);
        self.becomes(name, "unreachable");
    }

    /// Where each of these jobs has run, once all have.
    #[track_caller]
    pub(crate) fn hosts_of(&self, ids: &str) -> String {
        let jobs = self.json(&format!("qyard wait {ids}; qyard list {ids} --json"));
        jobs.as_array().unwrap().iter().map(|job| job["host"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub(crate) fn explains(&self, id: &str, words: &str) {
        let why = || self.ok(&format!("qyard why {id}"));
        let began = std::time::Instant::now();
        while !why().contains(words) {
            assert!(began.elapsed().as_secs() < 30, "{}", why());
        }
    }

    #[track_caller]
    pub(crate) fn logs(&self, name: &str, words: &str) {
        let home = if name == "a" { "state".into() } else { format!("state-{name}") };
        until(&format!("{name} logs {words}"), || self.read(&format!("{home}/log/daemon.log")).contains(words));
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.open_gate();
        self.run("qyard cancel --user '*'; timeout 5 qyard wait --user '*'");
        for name in self.members.lock().unwrap().iter() {
            if std::thread::panicking() {
                eprintln!("the log of {name}:\n{}", self.read(&format!("state-{name}/log/daemon.log")));
            }
            self.run(&format!("on {name} qyard daemon status && on {name} qyard --host {name} cancel --user '*' || true; on {name} qyard daemon stop"));
        }
        self.run("qyard host forget --force $(qyard hosts | awk '$2 == \"unreachable\" {print $1}')");
    }
}
