use serde_json::json;

use crate::yard::{GATED, Yard, process_state, until};

fn ids(yard: &Yard, options: &str) -> String {
    let jobs = yard.json(&format!("qyard list --json {options}"));
    jobs.as_array().unwrap().iter().map(|job| job["id"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn jobs_are_selected_by_id_range_name_and_state() {
    let yard = Yard::with_cpus(0);
    yard.ok("for name in a1 a2 b1 b2 c; do qyard submit --name $name true; done");
    yard.ok("qyard hold --name 'a*'; qyard hold last; qyard cancel 2-3");
    assert_eq!(ids(&yard, "--state held"), "1 5");
    assert_eq!(
        ids(&yard, &format!("--state queued,CANCELLED --queue batch --user {}", yard.show("1")["user"])),
        "2 3 4"
    );
    assert_eq!(yard.json("qyard release --state held --json")["changed"], json!(["1", "5"]));
    yard.says("qyard cancel", 2, "--all");
    assert_eq!(yard.run("qyard wait --name nothing").stderr, b"qyard: no job has that name\n");
    yard.says("qyard cancel 1 99", 1, "no job 99");
    assert_eq!(yard.standing("1"), "cancelled cancelled");
    yard.says("qyard list --user nobody-at-all", 1, "nobody-at-all");
}

#[test]
fn a_list_has_the_latest_finished_jobs_unless_all_are_asked_for() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard submit --hold true; for n in {1..12}; do qyard submit true; done; qyard wait 2-13");
    assert_eq!(ids(&yard, ""), "1 4 5 6 7 8 9 10 11 12 13");
    assert_eq!(yard.ok("qyard list --all").lines().count(), 14);
}

#[test]
fn a_command_that_does_not_apply_says_what_would() {
    let yard = Yard::with_cpus(1);
    yard.ok(&format!("qyard submit true; qyard submit {GATED}; qyard submit true"));
    yard.reaches("2", "running");
    yard.says("qyard hold 2", 1, "qyard suspend 2");
    yard.says("qyard suspend 3", 1, "qyard hold 3");
    yard.says("qyard retry 1", 1, "--succeeded");
    yard.says("qyard retry 2", 1, "it is running");
    yard.says("qyard cancel 1", 1, "it has succeeded");
    yard.says("qyard modify 2 --cpus 1", 1, "has started");
    yard.says("qyard modify 3", 2, "what to change");
}

#[test]
fn suspending_stops_every_process_and_the_clock() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit -c 'setsid sleep 1000 & echo $! > child; until [ -e gate ]; do sleep 0.01; done'");
    let child = yard.pid_in("child");
    yard.ok("qyard suspend 1");
    until("the child has stopped", || process_state(child) == Some('T'));
    yard.ok("qyard daemon stop; qyard run sleep 0.5");
    assert_eq!(yard.standing("1"), "suspended");
    yard.ok("touch gate; qyard resume 1; qyard wait 1");
    let job = yard.show("1");
    let [started, ended] =
        ["started_at", "ended_at"].map(|key| job[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert!(ended.duration_since(started).as_secs_f64() - job["wall_seconds"].as_f64().unwrap() > 0.45);
    let events: Vec<_> =
        job["timeline"].as_array().unwrap().iter().map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(events, ["submitted", "started", "suspended", "resumed", "ended"]);
}

#[test]
fn a_suspended_job_can_clean_up_when_cancelled() {
    let yard = Yard::new();
    yard.ok("qyard submit -c 'trap \"echo tidy; exit\" TERM; echo $$ > ready; sleep 1000 & wait'");
    yard.pid_in("ready");
    yard.run("qyard suspend 1; qyard cancel 1; qyard wait 1");
    assert_eq!((yard.standing("1").as_str(), yard.ok("qyard logs 1").as_str()), ("cancelled cancelled", "tidy"));
}

#[test]
fn modify_changes_what_a_waiting_job_will_do() {
    let yard = Yard::with_cpus(2);
    yard.ok("mkdir sub; A=1 B=2 qyard submit --hold -c 'echo $A $B $QYARD_CPUS'");
    yard.ok("qyard modify 1 --name new --cpus 2 --env B=3 --chdir sub -o '{name}.log'; qyard daemon stop; qyard release 1; qyard wait 1");
    assert_eq!(yard.read("sub/new.log"), "1 3 2");
}

#[test]
fn pruning_forgets_finished_jobs_and_never_reuses_an_id() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold true; qyard submit --array 1-3 echo kept; qyard submit echo kept; qyard wait 2 3");
    yard.says("qyard prune 1", 1, "cancel it first");
    assert_eq!(yard.json("qyard prune --older-than 1h --json")["jobs"], 0);
    assert_eq!(yard.json("qyard prune --all --json")["jobs"], 2);
    assert_eq!(yard.ok("find state/output state/trash -type f"), "");
    yard.says("qyard daemon stop; qyard show 3", 1, "no job 3");
    assert_eq!(yard.ok("qyard submit true; qyard release 1; qyard wait --all"), "4");
}

#[test]
fn old_jobs_are_pruned_by_themselves() {
    let yard = Yard::new();
    yard.ok("qyard run echo old; qyard run echo new; qyard daemon stop");
    let days = |count: i64| count * 86_400_000_000;
    yard.edit_store(&format!("UPDATE jobs SET ended_at = ended_at - iif(id = 1, {}, {})", days(31), days(29)));
    assert_eq!(ids(&yard, "--all"), "2");
    until("the output is deleted", || yard.ok("grep -rhs . state/output state/trash || true") == "new");
    yard.ok("qyard daemon stop");
    yard.serve("qyard serve --keep 7d");
    assert_eq!(ids(&yard, "--all"), "");
}
