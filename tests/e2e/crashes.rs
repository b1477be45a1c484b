use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use crate::yard::{GATED, Yard, kill, process_state, until};

fn try_daemon_pid(yard: &Yard) -> Option<u32> {
    let status: serde_json::Value = serde_json::from_slice(&yard.run("qyard daemon status --json").stdout).ok()?;
    Some(status["pid"].as_u64()? as u32)
}

#[test]
fn killing_the_daemon_at_random_loses_nothing_and_repeats_nothing() {
    let (yard, tasks) = (Yard::with_cpus(2), 6000);
    let seed = fastrand::u64(..);
    let mut rng = fastrand::Rng::with_seed(seed);
    yard.ok(&format!("qyard submit --array 1-{tasks} sh -c 'echo $QYARD_TASK_ID >> ran; exit $((QYARD_TASK_ID % 7))'"));
    let submitter = yard
        .shell("for n in {1..150}; do qyard submit -p 1 sh -c 'echo $QYARD_JOB_ID >> singles'; done")
        .stdout(Stdio::piped())
        .spawn();
    let mut kills = 0;
    while yard.show("1")["ended_at"].is_null() {
        // The pause is the test: it picks the moment.
        std::thread::sleep(Duration::from_micros(rng.u64(..60_000)));
        if rng.u8(..8) == 0 {
            yard.run("qyard daemon stop");
        } else if let Some(pid) = try_daemon_pid(&yard) {
            std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
            kill(pid);
            kills += 1;
        }
    }
    let submitted = submitter.unwrap().wait_with_output().unwrap();
    yard.run("qyard wait --all");

    assert!(kills >= 5 && submitted.status.success(), "{kills} kills, seed {seed}");
    assert_eq!(yard.ok("sort -n ran"), yard.ok(&format!("seq {tasks}")), "seed {seed}");
    let results = yard.json("qyard list 1 --tasks --json");
    let codes: Vec<_> = results.as_array().unwrap().iter().map(|task| task["exit_code"].as_u64()).collect();
    assert_eq!(codes, (1..=tasks).map(|index| Some(index % 7)).collect::<Vec<_>>(), "seed {seed}");
    assert_eq!(String::from_utf8(submitted.stdout).unwrap().trim_end(), yard.ok("seq 2 151"), "seed {seed}");
    assert_eq!(yard.ok("sort -n singles"), yard.ok("seq 2 151"), "seed {seed}");
}

#[test]
fn nothing_leaves_before_its_sync_and_a_lost_reply_makes_no_second_job() {
    let yard = Yard::new();
    yard.serve(&format!("{} qyard serve", yard.faulty_disk()));
    let pid = yard.daemon_pid();
    yard.write("stall", "");
    let mut submit = yard.shell("qyard submit -c 'echo once >> ran'").stdout(Stdio::piped()).spawn().unwrap();
    until("the commit is written and not synced", || yard.path("stalled").exists());
    assert!(submit.try_wait().unwrap().is_none() && !yard.path("ran").exists());
    kill(pid);
    assert_eq!(submit.wait_with_output().unwrap().stdout, b"1\n");
    yard.ok("qyard wait --all");
    assert_eq!(yard.read("ran"), "once");
}

#[test]
fn a_power_loss_keeps_what_was_acknowledged_and_runs_nothing_again() {
    let yard = Yard::new();
    yard.ok("mkdir synced");
    yard.serve(&format!("{} qyard serve --cpus 3", yard.faulty_disk()));
    let note = "echo $PPID >> shepherds; echo $QYARD_JOB_ID.$QYARD_TASK_ID >> ran";
    yard.ok(&format!(
        "qyard submit -c '{note}; echo $$ > long; exec sleep 1000'; qyard submit --array 1-1500 sh -c '{note}'"
    ));
    until("the array is under way", || yard.read("ran").lines().count() > 100);
    let (daemon, long) = (yard.daemon_pid(), yard.pid_in("long"));
    yard.ok("qyard submit --hold true");

    kill(daemon);
    let shepherds: BTreeSet<u32> = yard.read("shepherds").lines().map(|pid| pid.parse().unwrap()).collect();
    yard.run(&format!("kill -9 {} {long}", shepherds.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")));
    until("all is dead", || shepherds.iter().all(|pid| process_state(*pid).is_none()));
    yard.ok("rm state/store/*; cp synced/qyard.db synced/qyard.db-wal state/store; truncate -s 0 state/shepherds/*");
    yard.edit_store("UPDATE meta SET value = 'another boot' WHERE key = 'boot_id'");

    let tasks = yard.finish("2")["tasks"].clone();
    assert_eq!((yard.standing("1").as_str(), yard.standing("3").as_str()), ("failed host_lost", "held"));
    assert_eq!(yard.ok("sort ran | uniq -d"), "");
    let failed = yard.json("qyard list 2 --tasks --state failed --json");
    assert!(failed.as_array().unwrap().iter().all(|task| task["reason"] == "host_lost"));
    assert!(
        yard.read("ran").lines().count() as u64 > tasks["succeeded"].as_u64().unwrap()
            && tasks["succeeded"].as_u64() > Some(900)
    );
}

#[test]
fn a_waiting_command_outlasts_the_daemon() {
    let yard = Yard::with_cpus(1);
    yard.ok(&format!("qyard submit {GATED}"));
    let mut wait = yard.shell("qyard wait 1").spawn().unwrap();
    yard.reaches("1", "running");
    kill(yard.daemon_pid());
    yard.open_gate();
    assert!(wait.wait().unwrap().success());
}
