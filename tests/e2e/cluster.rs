//! The cluster queue, commands from any host, and hosts that come and go.

use std::collections::BTreeSet;

use crate::hosts::Hosts;
use crate::yard::{GATED, kill, until};

#[test]
fn a_submission_on_any_host_uses_them_all() {
    let hosts = Hosts::new("--cpus 1", &["--cpus 1", "--cpus 1"]);
    let meet = "touch here.$QYARD_HOST; until [ $(ls here.* | wc -l) = 3 ]; do sleep 0.01; done";
    let id =
        hosts.ok(&format!("on b qyard submit --array 1-3 -c '{meet}; echo $QYARD_JOB_ID $QYARD_QUEUE $QYARD_HOST'"));
    assert_eq!(id, "1");
    assert_eq!(hosts.ok("on c qyard wait 1; on c qyard logs 1 | sort"), "1 cluster a\n1 cluster b\n1 cluster c");
    let tasks = hosts.json("qyard list 1 --tasks --json");
    assert_eq!(
        BTreeSet::from_iter(tasks.as_array().unwrap().iter().map(|task| task["host"].as_str().unwrap())).len(),
        3
    );
    // What has run here for the cluster takes no ids, and is in no list twice.
    assert_eq!(hosts.ok("qyard submit true; qyard wait --all; qyard list --all | wc -l"), "2\n3");
    assert!(hosts.ok("on b qyard").starts_with("3 hosts: 3 of 3 CPUs free"));
}

#[test]
fn every_task_of_a_large_array_runs_once_with_its_own_line() {
    let hosts = Hosts::new("--cpus 1", &["--cpus 2"]);
    hosts.ok(
        "echo stale > all; seq 1500 > lines; qyard submit --each-line lines -o all -c 'echo $QYARD_LINE'; qyard wait 1",
    );
    hosts.ok("sort -n all | cmp - lines");
}

#[test]
fn a_job_waits_at_the_head_until_some_host_has_room() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1", "--cpus 1"]);
    hosts.ok(&format!(
        "qyard submit {GATED}; qyard submit -c 'until [ -e early ]; do sleep 0.01; done'; qyard submit true"
    ));
    hosts.reaches("2", "running");
    hosts.explains("3", "it needs 1 CPU, with 0 free");
    assert!(hosts.show("3")["host"].is_null());
    assert_eq!(hosts.ok("touch early") + &hosts.hosts_of("3"), hosts.hosts_of("2"));
}

#[test]
fn hosts_are_picked_by_what_they_have() {
    let hosts = Hosts::new(
        "--cpus 1 --memory 1G",
        &["--cpus 1 --memory 8G --class fast", "--cpus 4 --memory 1G --gpu-list 0:t4"],
    );
    for options in ["--memory 4G", "--class fast", "--cpus 3", "--gpus t4:1", "--class a"] {
        hosts.ok(&format!("qyard submit {options} -c 'echo $CUDA_VISIBLE_DEVICES'"));
    }
    assert_eq!(hosts.hosts_of("1-5"), "bbcca");
    assert_eq!(hosts.ok("qyard logs 4"), "0");
    hosts.says("qyard submit --cpus 5 true", 1, "fits no host");
    hosts.says("qyard submit --cpus 2 --memory 4G true", 1, "fits no host");
}

#[test]
fn licences_and_limits_hold_across_hosts() {
    let hosts = Hosts::new("--cpus 2", &["--cpus 2", "--cpus 2"]);
    hosts.ok("qyard config set cluster.resource.matlab=1");
    hosts.ok(
        "qyard submit --array 1-12 --resource matlab=1 -c 'mkdir seat; sleep 0.02; rmdir seat || exit 1'; qyard wait 1",
    );
    hosts.says("on b qyard config set cluster.resource.matlab=2", 1, "--host a");
    hosts.says("qyard submit --resource matlab=2 true", 1, "the cluster has 1 of matlab");
    hosts.ok(&format!("on b qyard queue set cluster per-user.running=2; qyard submit --array 1-5 {GATED}"));
    hosts.explains("2", "allows 2 running jobs for each user, with 2");
    until("two run", || hosts.show("2")["tasks"]["running"] == 2);
}

#[test]
fn a_wide_job_keeps_its_host_and_short_ones_fill_in() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 2"]);
    hosts.ok(&format!("qyard submit --time 1h {GATED}; qyard submit --cpus 2 true; qyard submit --time 2h true"));
    hosts.ok("qyard submit --time 1m true; qyard wait 4");
    hosts.explains("3", "kept for job 2");
    assert!(!hosts.json("qyard why 2 --json")["expected_start"].is_null());
    hosts.ok("touch gate; qyard wait --all");
}

#[test]
fn a_maximum_of_the_cluster_queue_is_no_request() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("qyard queue set cluster max.time=2d max.open-files=500 max.core=1M; on b qyard queue set batch max.time=1h max.open-files=100");
    assert_eq!(hosts.ok("timeout 30 qyard run -c 'ulimit -n; ulimit -c'"), "100\n1024");
    hosts.says("qyard queue set cluster max.time=200ms; qyard run sleep 600", 143, "time limit");
}

#[test]
fn dependencies_cross_hosts() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1", "--cpus 1"]);
    hosts.ok("qyard submit --hold --class b -c 'echo made > file'; on b qyard submit --class c --after 1 cat file; qyard release 1");
    assert_eq!(hosts.hosts_of("1-2") + &hosts.ok("qyard logs 2"), "bcmade");
    hosts.says("on b qyard submit -q batch --after 1 true", 1, "only for other jobs of b");
}

#[test]
fn every_job_command_works_from_another_host() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1", "--cpus 0"]);
    hosts.ok("on c qyard submit -c 'echo $$ > pid; echo first; until [ -e gate ]; do sleep 0.01; done; echo second'");
    let pid = hosts.pid_in("pid");
    let mut follower = hosts.shell("on c qyard logs -f 1 > followed").spawn().unwrap();
    until("it is followed", || hosts.read("followed") == "first");
    hosts.ok("on c qyard suspend 1");
    until("it is stopped", || crate::yard::process_state(pid) == Some('T'));
    hosts.ok("on c qyard resume 1; touch gate; on c qyard wait 1");
    assert!(follower.wait().unwrap().success());
    assert_eq!(hosts.read("followed"), "first\nsecond");

    hosts.ok("on c qyard submit sleep 600; on c qyard submit sleep 600; on c qyard hold 3");
    hosts.reaches("2", "running");
    hosts.ok("on c qyard modify 2 --time 1ms; on c qyard release 3");
    hosts.reaches("2", "failed time_limit");
    hosts.reaches("3", "running");
    hosts.ok("on c qyard cancel 3");
    hosts.reaches("3", "cancelled cancelled");
    assert_eq!(
        hosts.ok("on c qyard retry 1 --succeeded; on c qyard wait 1; on c qyard logs 1 --attempt 1"),
        "first\nsecond"
    );
    hosts.says("on c qyard run -c 'echo $QYARD_HOST >&2; exit 7'", 7, "b");
    assert_eq!(hosts.json("on c qyard prune --all --json")["jobs"], 4);
}

#[test]
fn a_job_on_another_host_reads_the_input_of_its_command() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1 --scratch .", "--cpus 0"]);
    hosts.ok("seq 500000 > wanted; on c qyard run cat < wanted | cmp - wanted");
    assert_eq!(hosts.ok("yes | on c qyard run head -1; mkfifo never; on c qyard run echo done <> never"), "y\ndone");
    hosts.says("echo piped | on c qyard run -q batch@b cat", 1, "with --class b");
    until("nothing is left", || hosts.ok("ls | grep -c qyard-input || true") == "0");

    // With the link lost, the job must not take what it has for all of its input.
    let mut run = hosts.shell("on c qyard run -c 'touch begun; cat; touch whole' <> never").spawn().unwrap();
    until("it reads", || hosts.path("begun").exists());
    hosts.kill("b");
    hosts.ok("on b qyard hosts");
    assert!(!run.wait().unwrap().success() && !hosts.path("whole").exists());
}

#[test]
fn a_job_on_another_host_gets_a_terminal() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    let screen =
        hosts.ok("echo typed | qyard run --pty -c 'read line; test -t 0 && echo $QYARD_HOST got $line; seq 20000'");
    assert!(
        screen.contains("b got typed\r\n") && screen.ends_with("19999\r\n20000"),
        "{}",
        &screen[..100.min(screen.len())]
    );
    hosts.ok("seq 200000 | timeout -s KILL 30 qyard run --pty sleep 0.3 > unread");

    let mut run = hosts.shell("qyard run --pty -c 'trap \"\" HUP; touch begun; sleep 600'").spawn().unwrap();
    until("it runs", || hosts.path("begun").exists());
    hosts.kill("b");
    hosts.ok("on b qyard hosts");
    assert!(!run.wait().unwrap().success());
    assert_eq!(hosts.standing("3"), "cancelled cancelled");
}

#[test]
fn a_hosts_own_jobs_have_its_name_and_share_its_room() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    assert_eq!(
        hosts.ok(&format!("on b qyard submit -q batch {GATED}; qyard submit -q batch@b -c 'echo $QYARD_JOB_ID'")),
        "1.b\n2.b"
    );
    hosts.reaches("1.b", "running");
    hosts.ok("qyard submit true");
    hosts.explains("1", "the hosts' own jobs hold what it needs");
    hosts.explains("2.b", "job 1.b");
    hosts.says("qyard hold 2.b 1", 0, "held job 2.b");
    hosts.explains("2.b", "`qyard --host b release 2`");
    assert_eq!(hosts.json("qyard --host b list --json")[1]["id"], "2.b");
    assert_eq!(hosts.ok("touch gate; qyard release 1 2.b; qyard wait 1 1-2.b; qyard logs 2.b"), "2.b");
    hosts.ok("qyard --host b queue create extra; on b qyard queue show extra; on b qyard queue list | grep cluster@a");
    hosts.says("qyard queue show extra", 1, "there is no queue");
    hosts.says("qyard --host z list", 1, "there is no host z");
}

#[test]
fn a_drained_host_gets_nothing() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("on b qyard host drain b --reason 'new disk'; qyard submit true");
    assert_eq!(hosts.host("b")["state"], "draining");
    hosts.explains("1", "host b is draining: new disk");
    hosts.ok("qyard host resume b; qyard wait 1");
}

#[test]
fn a_host_that_fails_every_launch_drains_itself() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("on b qyard queue set batch prologue=/bin/false; qyard submit --array 1-200 true");
    hosts.becomes("b", "draining");
    hosts.explains("1", "could not start, as its prologue failed");
    hosts.logs("a", "its prologue failed");
    assert!(hosts.show("1")["tasks"]["failed"].as_u64().unwrap() < 20);
    hosts.run("on b qyard queue unset batch prologue; qyard host resume b; qyard wait 1");
    assert!(hosts.show("1")["tasks"]["succeeded"].as_u64().unwrap() > 180);
}

#[test]
fn a_silent_hosts_jobs_start_nowhere_else_until_it_is_forgotten() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 2", "--cpus 1"]);
    hosts.ok("qyard submit --retries 1 -c 'echo $QYARD_HOST >> ran; until [ -e gate ]; do sleep 0.01; done'");
    hosts.reaches("1", "running");
    hosts.kill("b");
    hosts.reaches("1", "running out_of_contact");
    hosts.explains("1", "`qyard host forget b`");
    assert_eq!(hosts.ok("qyard submit true; qyard wait 2; cat ran"), "2\nb");
    hosts.ok("qyard host forget b; touch gate; qyard wait 1");
    assert_eq!(hosts.read("ran"), "b\nc");
    assert!(hosts.ok("qyard show 1").contains("host lost") || hosts.ok("qyard show 1").contains("host_lost"));
}

#[test]
fn a_cancel_reaches_a_silent_host_when_it_is_back() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("qyard submit sleep 600");
    hosts.reaches("1", "running");
    hosts.kill("b");
    hosts.ok("qyard cancel 1; on b qyard hosts");
    hosts.reaches("1", "cancelled cancelled");
}

#[test]
fn hosts_go_on_without_the_head() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 2"]);
    hosts.ok("qyard submit -c 'until [ -e gate ]; do sleep 0.01; done; echo result; touch done'");
    hosts.reaches("1", "running");
    kill(hosts.daemon_pid());
    hosts.says("on b timeout 5 qyard submit true", 1, "cannot reach the head, a");
    assert_eq!(hosts.ok("on b qyard run -q batch echo local"), "local");
    hosts.open_gate();
    until("it has ended", || hosts.path("done").exists());
    assert_eq!(hosts.ok("qyard wait 1; qyard logs 1"), "result");
    until("the output is home", || hosts.read("state/output/0/1.1.out") == "result");
    until("nothing of it is left there", || hosts.ok("find state-b/output -type f | wc -l") == "1");
}

#[test]
fn a_host_that_comes_back_without_its_jobs_has_lost_them() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    // A copy from before it was given the job, which must not take that for a job that never ran.
    hosts.ok(&format!("on b qyard daemon stop; cp -a state-b backup; on b qyard hosts; qyard submit {GATED}"));
    hosts.reaches("1", "running");
    hosts.kill("b");
    hosts.ok("mv state-b former; mv backup state-b; on b qyard hosts");
    hosts.reaches("1", "failed host_lost");

    hosts.ok(&format!("qyard submit {GATED}"));
    hosts.reaches("2", "running");
    hosts.kill("b");
    let join = "on b qyard cluster join --name b $(qyard cluster invite)";
    hosts.says(&format!("mv state-b reinstalled; {join}"), 1, "`qyard host forget b`");
    hosts.ok(&format!("qyard host forget b; {join}"));
    hosts.reaches("2", "failed host_lost");
    assert_eq!(hosts.ok("qyard run -c 'echo $QYARD_HOST'"), "b");
}
