//! Against the real kernel, in whichever version of cgroups it has. `tests/guest/run` gives them v2.

use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use qyard_model::{Cgroups, Reason};

use super::*;

const ZERO: (u32, u32) = (1, 5);
const RANDOM: (u32, u32) = (1, 8);

static CGROUPS: LazyLock<Cgroups> = LazyLock::new(discover);

fn confine(bounds: &Bounds) -> (Confinement, Mark) {
    let mark = Mark::new().unwrap();
    (Confinement::new(&CGROUPS, mark, bounds.clone()).unwrap(), mark)
}

fn succeeds(confinement: &Confinement, script: &str) -> bool {
    let (entrances, mut command) = (confinement.entrances(), Command::new("sh"));
    let enter = move || {
        // SAFETY: the confinement keeps it open until the child has ended.
        entrances.iter().try_for_each(|fd| Ok(_ = rustix::io::write(unsafe { BorrowedFd::borrow_raw(*fd) }, b"0")?))
    };
    // SAFETY: the child only makes system calls.
    unsafe { command.pre_exec(enter) }.args(["-c", script]).stderr(Stdio::null()).status().unwrap().success()
}

fn megabytes(count: u64) -> Bounds {
    Bounds { memory_bytes: Some(count << 20), ..Bounds::default() }
}

#[test]
#[ignore = "needs root"]
fn denied_devices_cannot_be_opened_and_all_others_can() {
    assert!(CGROUPS.devices.is_some(), "this needs a cgroup that can fence devices");
    // The last shares only its minor number with /dev/null.
    let denied_devices = vec![ZERO, RANDOM, (60, 3)];
    for others in [Bounds::default(), Bounds { processes: Some(9), ..megabytes(64) }] {
        let bounds = Bounds { denied_devices: denied_devices.clone(), ..others };
        let (confinement, mark) = confine(&bounds);
        let opens = ["</dev/zero", ">/dev/zero", "</dev/random", "</dev/urandom", ">/dev/null"]
            .map(|redirection| succeeds(&confinement, &format!("true {redirection}")));
        assert_eq!(opens, [false, false, false, true, true]);
        assert!(fs::File::open("/dev/zero").is_ok() && confinement.can_serve_again(&bounds));

        remove(&CGROUPS, mark);
        assert!(!groups_of(&CGROUPS, mark).iter().any(|group| group.exists()));
        assert!(!confinement.can_serve_again(&bounds) && !confinement.enforces_memory());
    }
}

#[test]
#[ignore = "needs root"]
fn a_group_serves_again_until_a_limit_is_breached() {
    let bounds = Bounds { processes: Some(3), ..megabytes(32) };
    for (script, reason) in [
        ("dd if=/dev/zero of=/dev/null bs=64M count=1", Reason::MemoryLimit),
        ("sh -c 'sh -c \"sh -c true; exit\"; exit'; exit", Reason::ProcessLimit),
    ] {
        let (confinement, _) = confine(&bounds);
        assert!(succeeds(&confinement, "true") && confinement.breach().is_none());
        assert!(confinement.can_serve_again(&bounds) && !confinement.can_serve_again(&megabytes(32)));
        assert!(!succeeds(&confinement, script));
        assert_eq!(confinement.breach(), Some(reason));
        assert!(!confinement.can_serve_again(&bounds));
    }
}

#[test]
#[ignore = "needs root"]
fn memory_that_stays_charged_is_not_left_to_the_next_task() {
    let ((confinement, _), file) = (confine(&megabytes(64)), tempfile::NamedTempFile::new_in("/dev/shm").unwrap());
    assert!(succeeds(&confinement, &format!("dd if=/dev/zero of={} bs=1M count=16", file.path().display())));
    assert!(confinement.breach().is_none() && !confinement.can_serve_again(&megabytes(64)));
}

#[test]
#[ignore = "needs root"]
fn a_limit_that_was_lifted_is_not_relied_on() {
    let (confinement, mark) = confine(&megabytes(64));
    assert!(confinement.enforces_memory() && !Confinement::default().enforces_memory());
    let group = group_of(CGROUPS.memory.as_ref().unwrap(), mark);
    let _ = set(&group, "memory.memsw.limit_in_bytes", 1 << 30);
    set(&group, if CGROUPS.is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, 1 << 30).unwrap();
    assert!(!confinement.enforces_memory() && !confinement.can_serve_again(&megabytes(64)));
}

#[test]
#[ignore = "needs root"]
fn a_fence_stands_where_the_other_controllers_are_off() {
    // In v2 a new group has none for its children, and in v1 they are in other hierarchies.
    let (outer, mark) = confine(&Bounds { denied_devices: vec![RANDOM], ..Bounds::default() });
    let parent = Some(group_of(CGROUPS.devices.as_ref().unwrap(), mark).into());
    let cgroups = Cgroups { memory: parent.clone(), pids: parent.clone(), devices: parent, ..CGROUPS.clone() };
    let bounds = Bounds { processes: Some(9), denied_devices: vec![ZERO], ..megabytes(64) };
    let inner = Confinement::new(&cgroups, mark, bounds.clone()).unwrap();
    assert!(succeeds(&inner, "! true </dev/zero && ! true </dev/random") && succeeds(&outer, "true </dev/zero"));
    assert!(!inner.enforces_memory() && !inner.can_serve_again(&bounds));
}
