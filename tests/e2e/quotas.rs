//! Limits on sums over jobs, as one user meets them. Those between users are in `sharing`.

use crate::yard::{GATED, Yard, kill, until};

fn running(yard: &Yard) -> usize {
    yard.json("qyard list --state running --json").as_array().unwrap().len()
}

#[test]
fn a_run_limit_holds_across_a_restart_and_follows_a_change() {
    let yard = Yard::with_cpus(8);
    yard.ok(&format!("qyard queue create two total.running=2; for n in 1 2 3 4; do qyard submit -q two {GATED}; done"));
    until("two run", || running(&yard) == 2);
    kill(yard.daemon_pid());
    yard.ok("qyard run true");
    assert_eq!((running(&yard), yard.blocker("3")), (2, "limit".into()));
    assert!(yard.ok("qyard why 3").contains(
        "queue two allows 2 running jobs in all, with 2 running jobs now; there is room after the end of job 1"
    ));
    yard.ok("qyard queue set two total.running=3");
    yard.reaches("3", "running");
    yard.ok("qyard queue set two total.running=1; qyard cancel 1 2; qyard run true");
    assert_eq!(yard.standing("4"), "queued");
    yard.ok("qyard cancel 3");
    yard.reaches("4", "running");
}

#[test]
fn short_tasks_keep_to_a_run_limit() {
    let yard = Yard::with_cpus(4);
    yard.ok("qyard config set total.running=1; qyard run --array 1-300 -c 'mkdir alone && rmdir alone'");
}

#[test]
fn a_complex_limits_its_queues_together_and_no_others() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 8 --memory 8G");
    yard.ok("qyard queue create a; qyard queue create b; qyard complex create both queues=a,b total.memory=1G");
    yard.ok(&format!("qyard submit -q a --memory 600M {GATED}; qyard submit -q b --memory 600M true"));
    yard.ok("qyard run --memory 600M true; qyard run -q b true");
    assert!(yard.ok("qyard why 2").contains("complex both allows 1 GiB of memory in all, with 600 MiB of memory now"));
    yard.says(
        "qyard submit -q a --memory 2G true",
        1,
        "complex both allows 1 GiB of memory in all; use --memory 1024M",
    );
    yard.says("qyard queue delete a", 1, "complex both");
    yard.ok("qyard complex set both total.memory=500M");
    assert_eq!(yard.standing("2"), "waiting too_large");
    yard.ok("qyard complex set both queues-=b; qyard wait 2");
}

#[test]
fn under_a_cap_a_large_job_is_passed_only_by_what_cannot_delay_it() {
    let yard = Yard::with_cpus(8);
    yard.ok(&format!("qyard queue create capped per-user.cpus=4; qyard submit -q capped --time 1h {GATED}"));
    yard.ok("qyard submit -q capped --cpus 4 true; qyard submit -q capped true; qyard run -q capped --time 10m true");
    // What it waits for is kept from nobody outside the cap.
    yard.ok("qyard run --cpus 7 true");
    assert_eq!(["2", "3"].map(|id| yard.blocker(id)), ["limit", "reservation"]);
    assert!(yard.json("qyard why 2 --json")["expected_start"].is_string());
    yard.ok("touch gate; qyard wait --all");
}

#[test]
fn a_submit_limit_counts_unfinished_jobs() {
    let yard = Yard::new();
    yard.ok("qyard queue create few per-user.jobs=2; qyard submit -q few --hold --array 1-9 true; qyard submit -q few --hold true");
    yard.says("qyard submit -q few true", 1, "allows 2 unfinished jobs for each user");
    yard.ok("qyard submit --hold true");
    yard.says("qyard move 3 few", 1, "allows 2 unfinished jobs");
    yard.ok("qyard cancel 2; qyard config set total.jobs=2; qyard move 3 few");
    yard.says("qyard retry 2", 1, "allows 2 unfinished jobs");
    yard.says("qyard submit true", 1, "this host allows 2 unfinished jobs in all");
}

#[test]
fn what_is_kept_for_a_user_has_a_limit() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard config set keep-per-user=1M; qyard submit --hold true; qyard submit -c 'head -c 2M /dev/zero; sleep 1000'");
    assert_eq!(yard.finish("2")["reason"], "output_limit");
    yard.says("qyard submit true", 1, "`qyard prune` makes room");
    yard.ok("qyard release 1");
    until("the job is barred", || yard.blocker("1") == "user");
    yard.ok("qyard prune 2; qyard wait 1; qyard run -o big head -c 2M /dev/zero; qyard run true");
}

#[test]
fn a_job_under_two_caps_is_not_starved_by_those_under_one() {
    let yard = Yard::with_cpus(4);
    yard.ok("for name in a b both; do qyard queue create $name; done");
    yard.ok("for name in a b; do qyard complex create $name queues=$name,both total.running=1; done");
    yard.ok(&format!("qyard submit -q a {GATED}; qyard submit -q b {GATED}; qyard submit -q both true"));
    yard.ok(&format!("qyard submit -q a {GATED}; qyard submit -q b {GATED}; qyard cancel 1; qyard run true"));
    assert_eq!(yard.blocker("4"), "reservation");
    yard.ok("qyard cancel 2; timeout 50 qyard wait 3; touch gate; qyard wait 4 5");
}
