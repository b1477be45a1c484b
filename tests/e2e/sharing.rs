//! Several users on one daemon. What they must not be able to do to each other is in `trust`.

use crate::lab::{GATED, lab, lab_after};
use crate::yard::{Yard, kill, until};

#[test]
#[ignore = "needs root"]
fn a_job_runs_as_its_submitter_with_their_groups() {
    let yard = lab("");
    let ids = "-c 'grep -E \"^(Uid|Gid|Groups|CapEff)\" /proc/self/status | xargs'";
    let expected =
        "Uid: 61001 61001 61001 61001 Gid: 62001 62001 62001 62001 Groups: 62001 62002 CapEff: 0000000000000000";
    assert_eq!(yard.ok(&format!("as alice qyard run {ids}")), expected);
    assert_eq!(
        yard.ok("IN_GROUP=62002 as alice qyard run id -gn; IN_GROUP=62002 as bob qyard run id -gn"),
        "chips\nchem"
    );
    assert_eq!(yard.ok("printf '#QYARD --scratch\\ncat $0 > $TMPDIR/x; echo $TMPDIR >/dev/stdout' | as alice qyard run | xargs test ! -e; echo in | as bob qyard run cat"), "in");
    assert_eq!(yard.ok("as bob qyard run --pty id -un"), "bob");
    assert_eq!(
        yard.ok("as alice qyard run -o new/out echo hi; stat -c %u alice/new alice/new/out; as alice qyard logs last"),
        "61001\n61001\nhi"
    );
    assert_eq!(
        yard.ok(
            "as alice qyard submit -o late -c 'echo one; sleep 0.3; echo two' >/dev/null; as alice qyard logs last -f"
        ),
        "one\ntwo"
    );
    assert_eq!(
        yard.ok("qyard queue create own shell=login >/dev/null; as alice qyard run -q own -c 'echo $0'"),
        "/bin/dash"
    );
    yard.ok("as alice qyard run --on-end 'id -un > ended' true");
    until("her command has run", || yard.read("alice/ended") == "alice");
}

#[test]
fn only_root_can_share() {
    let yard = Yard::new();
    let drop = if rustix::process::geteuid().is_root() { "setpriv --reuid 65534" } else { "" };
    yard.says(&format!("chmod 755 .; cp $(command -v qyard) .; {drop} ./qyard serve --shared"), 1, "only root");
}

#[test]
#[ignore = "needs root"]
fn jobs_and_waiting_commands_outlast_a_restart_that_only_root_can_make() {
    let yard = lab("");
    yard.ok(&format!("as alice qyard submit {GATED}; as bob qyard submit --after 1 id -un"));
    yard.reaches("1", "running");
    let mut waiter = yard.shell("as bob timeout 50 qyard logs 2 -f > followed").spawn().unwrap();
    yard.says("as mary qyard daemon stop", 1, "only root");
    kill(yard.daemon_pid());
    until("its socket is closed", || yard.ok("qyard daemon status 2>&1 || true").contains("no daemon"));
    yard.says("as alice qyard submit true", 1, "is not running");
    yard.says("qyard serve", 1, "only by root, with --shared");
    yard.says("mv state/shared away; trap 'mv away state/shared' EXIT; qyard serve", 1, "only by root, with --shared");

    yard.serve("unshare --mount serve");
    yard.open_gate();
    assert!(waiter.wait().unwrap().success());
    assert_eq!(yard.read("followed"), "bob");
}

#[test]
#[ignore = "needs root"]
fn a_priority_orders_only_ones_own_jobs() {
    let yard = lab("--cpus 1");
    yard.ok(&format!("install -m 666 /dev/null order; as carol qyard submit {GATED}"));
    for (user, priority) in [("alice", -5), ("bob", 0), ("bob", 900), ("alice", -9)] {
        yard.ok(&format!("as {user} qyard submit -p {priority} -c 'printf $QYARD_JOB_ID >> ../order'"));
    }
    assert_eq!(
        ["2", "4", "3", "5"].map(|id| yard.json(&format!("qyard why {id} --json"))["position"].clone()),
        [1, 2, 3, 4]
    );
    yard.ok("touch gate; qyard wait --user '*'");
    assert_eq!(yard.read("order"), "2435");
}

#[test]
#[ignore = "needs root"]
fn limits_for_each_user_and_group_hold_up_nobody_else() {
    let yard = lab("--cpus 8");
    yard.ok("qyard queue set batch per-user.running=2 per-group.cpus=3 per-user.jobs=3");
    yard.ok(&format!("for user in alice alice alice bob bob; do as $user qyard submit {GATED}; done; as carol qyard run --cpus 3 true"));
    yard.reaches("4", "running");
    assert!(yard.ok("as bob qyard why 3").contains("2 running jobs for each user"));
    assert!(yard.ok("as bob qyard why 5").contains("3 CPUs for each group"));
    yard.says("as alice qyard submit true", 1, "3 unfinished jobs for each user");
    assert!(
        yard.ok("as bob qyard queue show")
            .contains("allows 2 running jobs for each user, with 1 running job now for you")
    );
    let rows = |command: &str| yard.json(&format!("as bob qyard {command} --json")).as_array().unwrap().len();
    assert_eq!(["list", "list --all", "list --user carol", "list --state running"].map(rows), [5, 2, 1, 3]);
    yard.ok("touch gate; qyard wait --user '*'");
}

#[test]
#[ignore = "needs root"]
fn access_lists_allow_only_some_or_deny_some() {
    let yard = lab("");
    yard.ok("as mary qyard queue create few allow=bob,@chips deny=carol; as mary qyard queue create most deny=@chem");
    let admitted = |queue: &str| {
        let users = ["alice", "bob", "carol", "mary"].into_iter();
        users
            .filter(|user| yard.run(&format!("as {user} qyard run -q {queue} true")).status.success())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!([admitted("few"), admitted("most")], ["alice bob mary", "carol mary"]);
    yard.says("as bob qyard submit --hold true; as bob qyard move last most", 1, "bob may not use queue most");
    assert!(yard.ok("as bob qyard queue list").contains("not for you"));
    yard.ok("qyard queue create auto destinations=most,few");
    assert_eq!(yard.ok("for user in bob carol; do as $user qyard run -q auto printenv QYARD_QUEUE; done"), "few\nmost");
    yard.ok("qyard queue set few allow-=bob,@chips; qyard run -q few true");
    assert_eq!(admitted("few"), "");
    yard.says("qyard queue set few allow+=chem", 1, "the group is @chem");
}

#[test]
#[ignore = "needs root"]
fn the_jobs_of_a_user_who_cannot_be_looked_up_wait_and_block_nobody() {
    let yard = lab("--cpus 1");
    yard.ok("as alice qyard submit --hold id -Gn; cp passwd whole; grep -v alice whole > passwd");
    until("she is gone", || !yard.run("setpriv --reuid 61001 qyard list").status.success());
    yard.ok("qyard release 1; as bob qyard run true");
    assert_eq!(yard.blocker("1"), "user");
    // She comes back with other groups, and the job has those.
    yard.ok("sed s/:alice/:/ group > fewer; cat fewer > group; cat whole > passwd; qyard wait 1");
    assert_eq!(yard.ok("qyard logs 1"), "chem");
}

/// Three cards, whose device files are those of harmless devices.
const CARDS: &str = "mkdir dev; mount -t tmpfs dev dev; mknod -m 666 dev/null c 1 3
    mknod -m 666 dev/nvidia0 c 1 5; mknod -m 666 dev/nvidia1 c 1 7; mknod -m 666 dev/nvidia2 c 1 8; mount --bind dev /dev";

fn with_cards(devices: &str) -> Yard {
    // The compiler wants another `as` than ours.
    let nvml = format!(
        "cat > nvml.c <<'END'\n{}END\nPATH=/usr/bin:/bin cc -shared -fPIC -o libnvidia-ml.so.1 nvml.c",
        include_str!("nvml.c")
    );
    lab_after(&format!("{nvml}\n{devices}\nexport LD_LIBRARY_PATH=$PWD NVML_USERS=$PWD"), "--cpus 4")
}

#[test]
#[ignore = "needs root"]
fn a_job_can_open_only_its_own_gpus() {
    let yard = with_cards(CARDS);
    assert!(yard.ok("qyard doctor").contains("fenced by the devices cgroup"), "this test needs the devices cgroup");
    let report = "-c 'printf \"[$CUDA_VISIBLE_DEVICES]\"; for n in 0 1 2; do ! head -c1 /dev/nvidia$n &>/dev/null || printf $n; done'";
    let sees = |options: &str| yard.ok(&format!("CUDA_VISIBLE_DEVICES=1 as alice qyard run {options} {report}"));
    // The T4 is last on the bus, and has the first device file.
    assert_eq!(["", "--gpus t4:1", "--gpus a100:2", "--gpus 3"].map(sees), ["[]", "[0]0", "[0,1]12", "[0,1,2]012"]);
    yard.says("as alice qyard run -o /dev/nvidia0 true", 1, "not permitted");
}

#[test]
#[ignore = "needs root"]
fn without_a_fence_a_job_that_asked_for_no_gpu_is_still_told_of_none() {
    let yard = with_cards("mkdir dev; mount -t tmpfs dev dev; mknod -m 666 dev/null c 1 3; mount --bind dev /dev");
    let sees = |options: &str| {
        yard.ok(&format!("CUDA_VISIBLE_DEVICES=1 as bob qyard run {options} -c 'echo [$CUDA_VISIBLE_DEVICES]'"))
    };
    assert_eq!(["", "--gpus t4:1"].map(sees), ["[]", "[2]"]);
}
