//! A daemon of the test's own, and a folder to work in.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Another user may not be able to reach the one that cargo built.
pub(crate) fn program() -> String {
    std::env::var("QYARD_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_qyard").into())
}

/// A command for a job that runs until the test calls `open_gate`.
pub(crate) const GATED: &str = "-c 'until [ -e gate ]; do sleep 0.01; done'";

pub(crate) struct Yard {
    folder: tempfile::TempDir,
    pub(crate) home: PathBuf,
    served: std::sync::Mutex<Vec<Child>>,
}

#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "timed out until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// `R`, `S`, `T` and so on; `None` once it has exited.
pub(crate) fn process_state(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !"ZX".contains(*state))
}

pub(crate) fn kill(pid: u32) {
    signal(pid, Signal::KILL);
    until("the process is dead", || process_state(pid).is_none());
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end().into()
}

impl Yard {
    /// With no daemon yet.
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { home: folder.path().join("state"), folder, served: Default::default() }
    }

    pub(crate) fn with_cpus(cpus: u32) -> Self {
        let yard = Self::new();
        yard.serve(&format!("qyard serve --cpus {cpus}"));
        yard
    }

    /// With the commands of both dialects.
    pub(crate) fn linked(self) -> Self {
        self.link();
        self
    }

    pub(crate) fn link(&self) {
        self.ok("qyard links bin --dialect slurm; qyard links bin --dialect grid-engine");
    }

    /// Waits until a job has written this to the file.
    #[track_caller]
    pub(crate) fn sees(&self, name: &str, text: &str) {
        until(&format!("{name} has {text:?}"), || self.read(name).contains(text));
    }

    pub(crate) fn serve(&self, line: &str) {
        self.launch(line);
        until("the daemon answers", || self.run("qyard daemon status").status.success());
    }

    /// In the background, until the yard is dropped.
    pub(crate) fn launch(&self, line: &str) {
        let mut command = self.shell(&format!("exec env {line}"));
        self.served.lock().unwrap().push(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    pub(crate) fn shell(&self, script: &str) -> Command {
        let (own, built) = (self.path("bin"), Path::new(&program()).parent().unwrap().to_owned());
        let path = format!("{}:{}:/usr/local/bin:/usr/bin:/bin:/usr/sbin", own.display(), built.display());
        let mut command = Command::new("bash");
        command.args(["-e", "-c", script]).current_dir(self.path("")).stdin(Stdio::null());
        command.env_clear().env("PATH", path).env("QYARD_HOME", &self.home).env("HOME", self.path(""));
        command
    }

    pub(crate) fn run(&self, script: &str) -> Output {
        self.shell(script).output().unwrap()
    }

    /// Standard output, less the last newline.
    #[track_caller]
    pub(crate) fn ok(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(output.status.success(), "`{script}` gave {}: {}", output.status, text(&output.stderr));
        text(&output.stdout)
    }

    #[track_caller]
    pub(crate) fn says(&self, script: &str, status: i32, words: &str) {
        let output = self.run(script);
        let said = text(&output.stderr);
        assert!(
            output.status.code() == Some(status) && said.contains(words),
            "`{script}` gave {}: {said}",
            output.status
        );
    }

    #[track_caller]
    pub(crate) fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.ok(script)).unwrap()
    }

    #[track_caller]
    pub(crate) fn show(&self, id: &str) -> Value {
        self.json(&format!("qyard show {id} --json"))
    }

    /// Such as `failed time_limit` or `queued`.
    #[track_caller]
    pub(crate) fn standing(&self, id: &str) -> String {
        let job = self.show(id);
        [&job["state"], &job["reason"]].iter().filter_map(|word| word.as_str()).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub(crate) fn reaches(&self, id: &str, standing: &str) {
        until(&format!("job {id} is {standing}"), || self.standing(id) == standing);
    }

    #[track_caller]
    pub(crate) fn finish(&self, id: &str) -> Value {
        self.run(&format!("qyard wait {id}"));
        self.show(id)
    }

    /// What `why` names, or `none`.
    #[track_caller]
    pub(crate) fn blocker(&self, id: &str) -> String {
        self.json(&format!("qyard why {id} --json"))["blocker"].as_str().unwrap_or("none").into()
    }

    pub(crate) fn write_program(&self, name: &str, script: &str) -> String {
        // By another process: while this one has it open, any of its children could keep it from being run.
        self.write("program.txt", format!("#!/bin/sh\n{script}\n"));
        self.ok(&format!("install -m 755 program.txt {name}"));
        self.path(name).display().to_string()
    }

    /// Submits, and gives the output of the job, which must succeed.
    #[track_caller]
    pub(crate) fn output_of(&self, submit: &str) -> String {
        let id = self.ok(submit);
        self.ok(&format!("qyard wait {id}; qyard logs {id}"))
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read(self.path(name)).map(|bytes| text(&bytes)).unwrap_or_default()
    }

    pub(crate) fn open_gate(&self) {
        self.write("gate", "");
    }

    /// The pid that a job writes to a file.
    pub(crate) fn pid_in(&self, name: &str) -> u32 {
        until(&format!("{name} is written"), || !self.read(name).is_empty());
        self.read(name).parse().unwrap()
    }

    pub(crate) fn daemon_pid(&self) -> u32 {
        self.json("qyard daemon status --json")["pid"].as_u64().unwrap() as u32
    }

    /// Only while no daemon runs.
    pub(crate) fn edit_store(&self, sql: &str) {
        rusqlite::Connection::open(self.home.join("store/qyard.db")).unwrap().execute_batch(sql).unwrap();
    }

    /// A library for `LD_PRELOAD`; see `disk.c`.
    pub(crate) fn faulty_disk(&self) -> String {
        self.write("disk.c", include_str!("disk.c"));
        self.ok("cc -shared -fPIC -o disk.so disk.c");
        format!("LD_PRELOAD={} DISK_CONTROLS={}", self.path("disk.so").display(), self.path("").display())
    }
}

impl Drop for Yard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.read("state/log/daemon.log"));
        }
        if self.home.exists() {
            self.run("qyard cancel --user '*' || true; timeout 20 qyard wait --user '*' || true; qyard daemon stop");
        }
        for mut daemon in self.served.get_mut().unwrap().drain(..) {
            let _ = daemon.kill().and(daemon.wait());
        }
    }
}
