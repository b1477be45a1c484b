//! Two network namespaces with a slow link between them. It uses vde's wirefilter, as not every kernel has netem.
//!
//! The namespaces have no names, and every helper ends with its standard input, so nothing outlives the benchmark.

use std::fs::File;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::shell::Shell;

pub(crate) const NEAR_ADDRESS: &str = "10.76.0.1";
const FAR_ADDRESS: &str = "10.76.0.2";

pub(crate) fn is_possible() -> Result<bool> {
    // The root of a user namespace may not be able to make tap devices.
    Ok(Shell::new()?.run("unshare --net ip tuntap add probe mode tap").is_ok())
}

struct Helper(Child);

impl Helper {
    fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdin(Stdio::piped()).spawn()?))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

pub(crate) struct Namespace(Helper);

impl Namespace {
    fn new(shell: &Shell) -> Result<Self> {
        let namespace = Self(Helper::start(&mut shell.command("unshare --net cat"))?);
        shell.wait_until(&format!("grep -x cat /proc/{}/comm", namespace.pid()))?;
        shell.run(&format!("{} ip link set lo up", namespace.wrapper()))?;
        Ok(namespace)
    }

    fn pid(&self) -> u32 {
        self.0.0.id()
    }

    /// Put in front of a command to run it there.
    pub(crate) fn wrapper(&self) -> String {
        format!("nsenter --net --target {}", self.pid())
    }
}

pub(crate) struct SlowLink {
    pub(crate) near: Namespace,
    pub(crate) far: Namespace,
    _wire: (Helper, Helper, Namespace),
    shell: Shell,
}

impl SlowLink {
    /// The delay is that of each direction.
    pub(crate) fn new(delay_ms: u32) -> Result<Self> {
        let shell = Shell::new()?;
        shell
            .run("command -v vde_switch; command -v wirefilter; command -v ping")
            .context("it needs the packages vde-switch, vde-wirefilter and iputils-ping")?;
        let (near, far, middle) = (Namespace::new(&shell)?, Namespace::new(&shell)?, Namespace::new(&shell)?);
        let between = middle.wrapper();
        for (side, end, address) in [("near", &near, NEAR_ADDRESS), ("far", &far, FAR_ADDRESS)] {
            let (inside, pid) = (end.wrapper(), end.pid());
            shell.run(&format!(
                "{between} ip link add {side} up type bridge
                 {between} ip tuntap add {side}-tap mode tap
                 {between} ip link set {side}-tap master {side} up
                 {between} ip link add {side}-port master {side} up type veth peer name eth0 netns {pid}
                 {inside} ip address add {address}/24 dev eth0
                 {inside} ip link set eth0 up"
            ))?;
        }
        let hub = Helper::start(&mut shell.command(&format!("{between} vde_switch --hub --tap far-tap --sock hub")))?;
        shell.wait_until("[ -S hub/ctl ]")?;
        let filter =
            Helper::start(&mut shell.command(&format!("{between} wirefilter -v ./hub:tap://near-tap -d {delay_ms}")))?;
        shell.wait_until(&format!("{} ping -c 1 -W 0.2 {FAR_ADDRESS}", near.wrapper()))?;
        Ok(Self { near, far, _wire: (filter, hub, middle), shell })
    }

    /// Gives the result of `work`, and the milliseconds that pings took meanwhile.
    pub(crate) fn round_trips_during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<f64>)> {
        let path = self.shell.folder().join("pings");
        let mut ping = self.shell.command(&format!("{} ping -n -i 0.2 -w 120 {FAR_ADDRESS}", self.near.wrapper()));
        let ping = Helper::start(ping.stdout(File::create(&path)?))?;
        let result = work()?;
        drop(ping);
        let milliseconds = |line: &str| line.split_once("time=")?.1.strip_suffix(" ms")?.parse().ok();
        let round_trips: Vec<f64> = std::fs::read_to_string(path)?.lines().filter_map(milliseconds).collect();
        ensure!(!round_trips.is_empty(), "no ping was answered");
        Ok((result, round_trips))
    }
}
