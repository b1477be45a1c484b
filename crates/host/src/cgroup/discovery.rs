//! Finding where the daemon may make groups, and what it has to do first.

use std::io;
use std::path::{Path, PathBuf};

use qyard_model::{Bytes, Cgroups};
use rustix::fs::Access;

use super::{create, fence, group_of, read, set};
use crate::Mark;

/// In v2 a group with controllers for its children can have no processes, so they move here.
pub const DAEMON_LEAF: &str = "qyard-daemon";
/// Where systemd runs the other commands of a unit with a delegated group.
const SYSTEMD_LEAF: &str = ".control";
const CONTROLLERS: [&str; 2] = ["memory", "pids"];

fn has_word(list: &str, word: &str) -> bool {
    list.split([',', ' ', '\n']).any(|listed| listed == word)
}

/// This process's group in the v1 hierarchy of a controller, or with `None` in v2.
fn own_group(controller: Option<&str>) -> Option<PathBuf> {
    let groups = read("/proc/self/cgroup");
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controller.map_or(controllers.is_empty(), |wanted| has_word(controllers, wanted)).then_some(path)
    })?;
    read("/proc/self/mountinfo").lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let (mount, source): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), source.split(' ').collect());
        let is_it = match (controller, &source[..]) {
            (None, ["cgroup2", ..]) => true,
            (Some(wanted), ["cgroup", _, options]) => has_word(options, wanted),
            _ => false,
        };
        is_it.then_some(Path::new(mount.get(4)?).join(Path::new(group).strip_prefix(mount.get(3)?).ok()?))
    })
}

fn is_writable(path: &Path) -> bool {
    rustix::fs::access(path, Access::WRITE_OK).is_ok()
}

/// The lowest limit on memory of this process's groups and those above them.
pub(crate) fn memory_ceiling() -> Option<u64> {
    let files = [(Some("memory"), "memory.limit_in_bytes"), (None, "memory.max")];
    let lowest = |(controller, file)| {
        own_group(controller)?.ancestors().filter_map(|group| read(group.join::<&str>(file)).trim().parse().ok()).min()
    };
    files.into_iter().filter_map(lowest).min()
}

/// Finds where the daemon may make groups. In a v2 group that it has to itself, it makes room.
pub fn discover() -> Cgroups {
    if own_group(Some("memory")).is_some() {
        let v1 = |controller| own_group(Some(controller)).filter(|group| is_writable(group)).map(Bytes::from);
        let devices = v1("devices").filter(|parent| can_fence(parent, false));
        return Cgroups { is_v2: false, memory: v1("memory"), pids: v1("pids"), devices };
    }
    let Some(mut group) = own_group(None) else { return Cgroups::default() };
    if group.ends_with(DAEMON_LEAF) {
        group.pop();
    }
    if !is_writable(&group) || !is_writable(&group.join("cgroup.procs")) {
        return Cgroups::default();
    }
    let _ = enable_controllers(&group);
    let (enabled, parent) = (read(group.join("cgroup.subtree_control")), Bytes::from(group));
    let v2 = |controller| has_word(&enabled, controller).then(|| parent.clone());
    let devices = can_fence(&parent, true).then(|| parent.clone());
    Cgroups { is_v2: true, memory: v2("memory"), pids: v2("pids"), devices }
}

fn enable_controllers(group: &Path) -> io::Result<()> {
    let (offered, members) = (read(group.join("cgroup.controllers")), read(group.join("cgroup.procs")));
    let wanted: Vec<_> =
        CONTROLLERS.into_iter().filter(|name| has_word(&offered, name)).map(|name| format!("+{name}")).collect();
    let own_pid = std::process::id().to_string();
    if wanted.is_empty() || members.lines().any(|pid| pid != own_pid) {
        return Ok(());
    }
    // With no members, this process was started in the leaf.
    if !members.is_empty() {
        let leaf = group.join(DAEMON_LEAF);
        if !leaf.exists() {
            create(&leaf)?;
        }
        set(&leaf, "cgroup.procs", 0)?;
    }
    set(group, "cgroup.subtree_control", wanted.join(" "))
}

/// It depends on capabilities, the kernel's options and any sandbox, so only trying tells.
fn can_fence(parent: &Bytes, is_v2: bool) -> bool {
    // Kept for local use, so that no list of allowed devices has a wildcard for it.
    const UNUSED_DEVICE: (u32, u32) = (60, 0);
    let Ok(group) = Mark::new().map(|mark| group_of(parent, mark)) else { return false };
    let is_fenced = create(&group).and_then(|()| fence::raise(&group, is_v2, &[UNUSED_DEVICE])).is_ok();
    let _ = std::fs::remove_dir(&group);
    is_fenced
}

/// For a command that systemd runs after the daemon has ended. Turns off the controllers that
/// [`discover`] turned on, since no next daemon could be started in the unit's group while they
/// are. Jobs that are running keep their fences, and their limits are sampled from here on.
pub fn make_way() -> io::Result<()> {
    let leaf = own_group(None).filter(|group| group.ends_with(SYSTEMD_LEAF));
    let Some(group) = leaf.as_deref().and_then(Path::parent) else { return Ok(()) };
    let enabled = read(group.join("cgroup.subtree_control"));
    CONTROLLERS
        .into_iter()
        .filter(|name| has_word(&enabled, name))
        .try_for_each(|name| set(group, "cgroup.subtree_control", format_args!("-{name}")))
}
