//! Pipe queues that lead to other hosts.

use crate::hosts::Hosts;
use crate::yard::{GATED, until};

fn two_hosts(pipe: &str) -> Hosts {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1", "--cpus 1"]);
    hosts.ok(&format!("qyard queue create pipe {pipe}"));
    hosts
}

fn waiting_at(hosts: &Hosts, name: &str) -> usize {
    hosts.json(&format!("qyard --host {name} list --state queued --json")).as_array().unwrap().len()
}

#[test]
fn in_order_takes_the_first_that_admits_the_job() {
    let hosts = two_hosts("destinations=small@b,batch@c");
    hosts.ok("on b qyard queue create small max.time=1m");
    hosts.ok(
        "qyard submit -q pipe --time 10s -c 'echo $QYARD_QUEUE $QYARD_JOB_ID'; qyard submit -q pipe --time 1h true",
    );
    assert_eq!(hosts.hosts_of("1-2") + &hosts.ok("qyard logs 1"), "bcsmall 1");
    assert!(hosts.ok("qyard show 1").contains("routed: from pipe to small@b"));
    hosts.ok("on c qyard queue close batch; qyard submit -q pipe --time 1h true");
    hosts.explains("3", "use --time 1m or less");
    hosts.ok("qyard modify 3 --time 1m; timeout 30 qyard wait 3");
}

#[test]
fn a_job_that_waits_on_another_host_can_be_asked_about_held_and_cancelled() {
    let hosts = two_hosts("destinations=batch@b");
    hosts.ok(&format!("qyard submit -q pipe {GATED}; qyard submit -q pipe true; qyard submit -q pipe touch ran"));
    hosts.explains("2", "on host b, it needs 1 CPU, with 0 free; there is room after the end of job 1");
    until("both wait there", || waiting_at(&hosts, "b") == 2);
    hosts.ok("on c qyard hold 2; on c qyard cancel 3");
    assert_eq!((hosts.standing("2"), waiting_at(&hosts, "b")), ("held".into(), 0));
    hosts.ok("touch gate; qyard release 2; qyard wait 1 2; [ ! -e ran ]");
}

#[test]
fn round_robin_takes_turns_also_within_an_array() {
    let hosts = two_hosts("destinations=batch@b,batch@c method=round-robin");
    hosts.ok("for i in 1 2 3 4; do qyard submit -q pipe true; done");
    assert_eq!(hosts.hosts_of("1-4"), "bcbc");
    assert_eq!(hosts.output_of("qyard submit -q pipe --array 1-4 -c 'printf $QYARD_HOST'"), "bcbc");
}

#[test]
fn least_load_avoids_the_busy_and_waits_when_all_are_full() {
    let hosts = two_hosts("destinations=batch@b,batch@c method=least-load most-queued=0 full-wait=20ms load-age=10ms");
    hosts.ok(&format!("on b qyard submit -q batch {GATED}"));
    until("the head knows", || hosts.host("b")["cpus_in_use"] == 1);
    hosts.ok("for i in 1 2 3; do qyard wait $(qyard submit -q pipe true); done");
    assert_eq!(hosts.hosts_of("1-3"), "ccc");
    hosts.ok(&format!("qyard submit -q pipe {GATED}"));
    until("the head knows", || hosts.standing("4") == "running");
    hosts.ok("qyard submit -q pipe true");
    hosts.explains("5", "most-queued");
    hosts.ok("qyard queue set pipe most-queued=1");
    hosts.reaches("5", "queued");
    hosts.ok("touch gate; qyard wait --all");
}

#[test]
fn demand_delivery_keeps_jobs_until_a_host_asks() {
    let hosts = two_hosts("destinations=batch@b,batch@c method=demand transfers=2 reserved-transfers=1");
    hosts.ok("for host in a b c; do qyard --host $host config set machine-group=c,b; done; on b qyard queue set batch keep-limit=1");
    hosts.ok(&format!("for i in 1 2 3 4 5 6; do qyard submit -q pipe {GATED}; done"));
    hosts.explains("6", "its destinations are busy");
    assert_eq!((waiting_at(&hosts, "b"), waiting_at(&hosts, "c")), (1, 0));
    assert_eq!(hosts.json("qyard list --state routing --json").as_array().unwrap().len(), 3);
    // Long before the hour of destination-wait is over.
    hosts.ok(
        "touch gate; timeout 30 qyard wait --all; qyard submit -q pipe --array 1-20 true; timeout 30 qyard wait --all",
    );
}

#[test]
fn a_transparent_pipe_sorts_jobs_into_the_queues_of_its_host() {
    let hosts = two_hosts("destinations=sort@b method=demand lifetime=0s");
    hosts.ok("on b qyard queue create short max.time=1m pipe-only=true; on b qyard queue create long max.time=1h");
    hosts.ok("on b qyard queue create sort destinations=short,long transparent=true");
    for (time, queue) in [("10s", "short"), ("10m", "long")] {
        assert_eq!(hosts.output_of(&format!("qyard submit -q pipe --time {time} -c 'echo $QYARD_QUEUE'")), queue);
    }
    hosts.says("qyard run -q pipe --time 2h true", 1, "queue long allows 1h");
    hosts.says("on b qyard queue set sort destinations=batch@c", 1, "this host's queues in order");
}

#[test]
fn a_pipe_that_leads_on_sends_the_home_there_and_a_loop_is_found() {
    let hosts = two_hosts("destinations=onward@b");
    hosts.ok("on b qyard queue create onward destinations=batch@c; qyard submit -q pipe true");
    assert_eq!(hosts.hosts_of("1"), "c");
    hosts.ok("on c qyard queue create back destinations=pipe@a; on b qyard queue set onward destinations=back@c; qyard submit -q pipe true");
    hosts.explains("2", "a routing loop: pipe@a leads to onward@b leads to back@c leads to pipe@a");
    hosts.ok("qyard queue set pipe lifetime=0s");
    hosts.reaches("2", "failed unroutable");
}

#[test]
fn any_host_can_have_a_pipe_and_a_silent_destination_is_passed_over() {
    let hosts = Hosts::new("--cpus 1", &["--cpus 0", "--cpus 1"]);
    hosts.ok("on b qyard queue create out destinations=batch@c,batch@a");
    let run = "on b qyard run -q out -c 'echo $QYARD_JOB_ID $QYARD_HOST'";
    assert_eq!(hosts.ok(run), "1.b c");
    hosts.kill("c");
    hosts.logs("b", "lost host c");
    assert_eq!(hosts.ok(run), "2.b a");
}

#[test]
fn a_setting_that_would_do_nothing_is_refused() {
    let hosts = Hosts::new("", &[]);
    for (settings, why) in [
        ("destinations=batch@a most-queued=1", "method=least-load"),
        ("destinations=batch method=fastest", "in-order, round-robin"),
        ("destinations=batch method=demand transfers=1 reserved-transfers=1", "less than transfers"),
        ("hosts=all nice=5", "each host's own queue"),
        ("deliver-to=a max.cpus=1", "a network queue has only"),
        ("transfers=2", "only for a pipe"),
    ] {
        hosts.says(&format!("qyard queue create q {settings}"), 1, why);
    }
    hosts.says("qyard queue create q destinations=batch@nowhere", 0, "no host nowhere so far");
    hosts.says("qyard complex create both queues=cluster,batch", 1, "count again");
}
