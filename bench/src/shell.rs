//! Running commands as a user would, in a scratch folder with a small fixed environment.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub(crate) struct Shell {
    folder: tempfile::TempDir,
    variables: Vec<(&'static str, OsString)>,
    /// Whom commands run as, if not as the benchmark does.
    pub(crate) user: Option<u32>,
}

pub(crate) fn quote(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).expect("a path has no NUL").into_owned()
}

impl Shell {
    pub(crate) fn new() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let own = |name| (name, folder.path().as_os_str().to_owned());
        let variables = vec![
            ("PATH", std::env::var_os("PATH").unwrap_or_default()),
            own("HOME"),
            own("TMPDIR"),
            own("XDG_RUNTIME_DIR"),
        ];
        Ok(Self { folder, variables, user: None })
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn set(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.variables.push((name, value.into()));
    }

    /// The line is split into words and run through no shell.
    pub(crate) fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).expect("the benchmark's own commands are well quoted");
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_clear().envs(self.variables.iter().cloned()).current_dir(self.folder());
        self.user.into_iter().for_each(|user| _ = command.uid(user));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// Runs a bash script, which must succeed, and gives its output.
    pub(crate) fn run(&self, script: &str) -> Result<String> {
        // Files and not pipes: a peer's background processes would keep a pipe open.
        let [output, errors] = ["bench.out", "bench.err"].map(|name| self.folder().join(name));
        let mut bash = self.command("bash -e -c");
        let status = bash
            .arg(script)
            .stdout(std::fs::File::create(&output)?)
            .stderr(std::fs::File::create(&errors)?)
            .status()?;
        ensure!(status.success(), "`{script}` failed: {}", std::fs::read_to_string(errors)?);
        Ok(std::fs::read_to_string(output)?)
    }

    pub(crate) fn time(&self, script: &str) -> Result<f64> {
        let began = Instant::now();
        self.run(script)?;
        Ok(began.elapsed().as_secs_f64())
    }

    pub(crate) fn wait_until(&self, script: &str) -> Result<()> {
        let began = Instant::now();
        while let Err(error) = self.run(script) {
            ensure!(began.elapsed() < Duration::from_secs(60), error);
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}
