//! `service install` and `service uninstall`: the daemon as a unit of systemd.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use qyard_client::Client;
use qyard_host::{Home, background, cgroup, machine};

use crate::terminal::say;
use crate::{ExitStatus, SUCCESS};

const UNIT: &str = "qyard.service";
const SYSTEM_PROGRAM: &str = "/usr/local/bin/qyard";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start the daemon as a service, now and from now on: as root for all users, otherwise for you
    Install {
        #[command(flatten)]
        choice: Choice,
        /// Only print the unit
        #[arg(long)]
        print: bool,
    },
    /// Stop and remove the service. Running jobs go on, and all data is kept
    Uninstall(Choice),
    /// What the unit runs when its daemon has ended. Installed units rely on this name
    #[command(hide = true)]
    MakeWay {
        /// The unit has a DelegateSubgroup
        #[arg(long)]
        subgroup: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Choice {
    /// Your personal daemon, even if you are root
    #[arg(long, conflicts_with = "system")]
    user: bool,
    /// The daemon that all users share; the default for root
    #[arg(long)]
    system: bool,
}

pub(crate) fn main(command: Command) -> Result<ExitStatus> {
    match command {
        Command::Install { choice, print: true } => write!(io::stdout(), "{}", Unit::plan(choice.manager())?.text)?,
        Command::Install { choice, print: false } => install(choice.manager().permitted()?)?,
        Command::Uninstall(choice) => uninstall(choice.manager().permitted()?)?,
        // Asked anew each time, as systemd may have been upgraded since the unit was written.
        Command::MakeWay { subgroup } if subgroup && starts_in_subgroup() => {}
        Command::MakeWay { .. } => cgroup::make_way()?,
    }
    Ok(SUCCESS)
}

fn install(manager: Manager) -> Result<()> {
    let (unit, file) = (Unit::plan(manager)?, manager.unit_file()?);
    if unit.needs_copy {
        copy_program()?;
    }
    replace(&file, 0o644, unit.text.as_bytes())?;
    say(format_args!("wrote {}", file.display()));
    if let Err(error) = manager.reach() {
        bail!(
            "the service was neither enabled nor started, as {error}\n\
             Run this again once it does, or have whatever starts services here run: qyard {}",
            manager.serve()
        );
    }
    manager.systemctl(&["daemon-reload"])?;
    manager.systemctl(&["enable", UNIT])?;
    stop_daemon(&unit.home)?;
    manager.systemctl(&["restart", UNIT]).with_context(|| manager.did_not_start())?;
    let pid = await_daemon(manager, &unit.home)?;
    say(format_args!("enabled and started {UNIT}; its daemon, pid {pid}, serves {}", unit.home.root().display()));
    match manager {
        Manager::System if unit.home.root() == Path::new(Home::SHARED_ROOT) => say("every user can now submit jobs"),
        Manager::System => say("every user who sets QYARD_HOME to that folder can now submit jobs"),
        Manager::User if machine::lingers() => {}
        Manager::User => say("to keep it and its jobs running while you are logged out, run: loginctl enable-linger"),
    }
    Ok(())
}

fn uninstall(manager: Manager) -> Result<()> {
    let file = manager.unit_file()?;
    if file.symlink_metadata().is_err() {
        say(format_args!("no service is installed at {}", file.display()));
    } else {
        let reached = manager.reach();
        match &reached {
            Ok(()) => {
                manager.systemctl(&["disable", "--now", UNIT])?;
                say(format_args!("stopped and disabled {UNIT}; running jobs go on"));
            }
            Err(error) => say(format_args!("no daemon was stopped, as {error}")),
        }
        // The link that enables it, where systemd was not there to remove that.
        remove(&file.with_file_name(format!("{}.wants", manager.target())).join(UNIT))?;
        remove(&file)?;
        say(format_args!("removed {}; the program, the jobs and their output are kept", file.display()));
        if reached.is_ok() {
            manager.systemctl(&["daemon-reload"])?;
        }
    }
    let sign = Home::at(Path::new(Home::SHARED_ROOT))?.shared_sign();
    if manager == Manager::System && remove(&sign)? {
        say(format_args!("removed {}, so commands use each user's personal daemon again", sign.display()));
    }
    Ok(())
}

fn stop_daemon(home: &Home) -> Result<()> {
    let Some(stream) = background::connect(home)? else { return Ok(()) };
    let pid = Client::new(stream).stop()?.pid;
    ensure!(background::wait_for_exit(pid)?, "the daemon that was running (pid {pid}) has not stopped");
    say(format_args!("stopped the daemon that was running, pid {pid}; its jobs go on"));
    Ok(())
}

fn await_daemon(manager: Manager, home: &Home) -> Result<u32> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if let Some(mut client) = background::connect(home)?.map(Client::new) {
            client.set_patience(PATIENCE)?;
            if let Ok(status) = client.status() {
                return Ok(status.pid);
            }
        }
        if manager.systemctl(&["is-failed", UNIT]).is_ok() {
            break;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    bail!(manager.did_not_start())
}

/// The instance of systemd that is to run the daemon.
#[derive(Clone, Copy, PartialEq)]
enum Manager {
    System,
    User,
}

impl Choice {
    fn manager(&self) -> Manager {
        if self.system || (machine::user().0 == 0 && !self.user) { Manager::System } else { Manager::User }
    }
}

impl Manager {
    fn either<T>(self, system: T, user: T) -> T {
        if self == Self::System { system } else { user }
    }

    fn permitted(self) -> Result<Self> {
        ensure!(self == Self::User || machine::user().0 == 0, "only root can change the system's service; use sudo");
        Ok(self)
    }

    fn serve(self) -> &'static str {
        self.either("serve --shared --last-options", "serve --last-options")
    }

    fn target(self) -> &'static str {
        self.either("multi-user.target", "default.target")
    }

    fn unit_file(self) -> Result<PathBuf> {
        let configuration = match self {
            Self::System => "/etc".into(),
            Self::User => (std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute()))
                .or_else(|| Some(std::env::home_dir()?.join(".config")))
                .context("you have no home folder to keep a unit in")?,
        };
        Ok(configuration.join(self.either("systemd/system", "systemd/user")).join(UNIT))
    }

    fn systemctl(self, words: &[&str]) -> Result<String> {
        systemctl(&[&[self.either("--system", "--user")], words].concat())
    }

    fn reach(self) -> Result<()> {
        let absent = self.either("systemd does not run here", "systemd does not run for you here");
        match self.systemctl(&["show", "--property=Version"]) {
            // In a chroot it succeeds, and says nothing.
            Ok(answer) => ensure!(!answer.is_empty(), absent),
            Err(error) => bail!("{absent} ({error:#})"),
        }
        Ok(())
    }

    fn did_not_start(self) -> String {
        let unit = self.either("--unit", "--user-unit");
        format!("the service is enabled, but its daemon has not started; see why with `journalctl {unit} qyard`")
    }
}

fn systemctl(words: &[&str]) -> Result<String> {
    let output = std::process::Command::new("systemctl").args(words).stdin(Stdio::null()).output();
    let output = output.context("cannot run systemctl")?;
    let complaint = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(output.status.success(), "`systemctl {}` failed: {complaint}", words.join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Whether systemd starts a daemon straight in its `DelegateSubgroup`, so that controllers can stay
/// on. Older versions lack the setting, and newer ones go by way of the unit's own group.
fn starts_in_subgroup() -> bool {
    let version = systemctl(&["--version"]).ok().and_then(|text| text.split_whitespace().nth(1)?.parse().ok());
    matches!(version, Some(254u32..=257))
}

struct Unit {
    text: String,
    home: Home,
    /// It runs `SYSTEM_PROGRAM`, and not this program where it is.
    needs_copy: bool,
}

impl Unit {
    fn plan(manager: Manager) -> Result<Self> {
        let is_home_named = std::env::var_os("QYARD_HOME").is_some_and(|home| !home.is_empty());
        let is_default_shared = manager == Manager::System && !is_home_named;
        let home = manager.either(Home::find_shared(), Home::find())?;
        ensure!(
            manager == Manager::System || home.root() != Path::new(Home::SHARED_ROOT),
            "your commands use this host's shared daemon; for one of your own, set QYARD_HOME"
        );
        let program = std::env::current_exe().context("cannot find this program")?;
        let needs_copy = manager == Manager::System && !is_roots_alone(&program);
        let program = escape(if needs_copy { Path::new(SYSTEM_PROGRAM) } else { &program })?;
        ensure!(!program.contains(['\\', '\'']), "systemd runs no program with a quote or backslash in its path");

        let mut text = String::from("# Written by `qyard service install`. Add to it with `systemctl edit`.\n");
        text += "[Unit]\nDescription=qyard batch queue\n";
        text += manager.either("After=network.target remote-fs.target nss-user-lookup.target\n", "");
        text += "\n[Service]\n";
        // A personal home is always named: systemd may not have the variables by which it was found.
        if !is_default_shared {
            text += &format!(
                "Environment=\"QYARD_HOME={}\"\n\
                 # A command may have started a daemon while there was none.\n\
                 ExecStartPre=-\"{program}\" daemon stop\n",
                escape(home.root())?
            );
        }
        let has_subgroup = starts_in_subgroup();
        text += &format!(
            "ExecStart=\"{program}\" {}\n\
             # Under cgroup v2, running jobs could otherwise keep the next daemon out of the unit's group.\n\
             ExecStopPost=-\"{program}\" service make-way{}\n\
             Restart=on-failure\n\
             # Jobs outlive the daemon, and one that runs out of memory ends alone.\n\
             KillMode=process\n\
             OOMPolicy=continue\n\
             TasksMax=infinity\n\
             Delegate=yes\n",
            manager.serve(),
            if has_subgroup { " --subgroup" } else { "" }
        );
        if has_subgroup {
            text += &format!("DelegateSubgroup={}\n", cgroup::DAEMON_LEAF);
        }
        text +=
            manager.either("# The jobs of all users would share a keyring of the unit's.\nKeyringMode=inherit\n", "");
        text += &format!("\n[Install]\nWantedBy={}\n", manager.target());
        Ok(Self { text, home, needs_copy })
    }
}

/// For use between double quotes in a unit.
fn escape(path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(char::is_control));
    let text = text.with_context(|| format!("a unit cannot name {path:?}, which is not plain UTF-8 text"))?;
    Ok(text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"))
}

/// Whether everyone can reach a path that has no links, and only root can change what is there.
fn is_roots_alone(path: &Path) -> bool {
    path.ancestors().all(|step| step.metadata().is_ok_and(|found| found.uid() == 0 && found.mode() & 0o023 == 0o001))
}

fn copy_program() -> Result<()> {
    let copy = Path::new(SYSTEM_PROGRAM);
    ensure!(
        copy.parent().and_then(|folder| folder.canonicalize().ok()).is_some_and(|folder| is_roots_alone(&folder)),
        "the service needs the program where all can run it and only root can change it, and neither its own \
         folder nor that of {SYSTEM_PROGRAM} is such a place; copy it to one, such as /usr/bin, and run it from there"
    );
    // Not by its path, where whoever owns that could have put another by now.
    replace(copy, 0o755, File::open("/proc/self/exe").context("cannot read this program")?)?;
    say(format_args!("copied this program to {SYSTEM_PROGRAM}, where all can run it and only root can change it"));
    Ok(())
}

/// In one step, since the old file may be in use.
fn replace(path: &Path, mode: u32, mut content: impl Read) -> Result<()> {
    let mut write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(&mut content, &mut file)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Says whether it was there.
fn remove(path: &Path) -> Result<bool> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true).with_context(|| format!("cannot remove {}", path.display())),
    }
}
