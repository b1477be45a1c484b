//! Jobs that are queued again while they run, or by how they end.

use crate::yard::{GATED, Yard, kill};

#[test]
fn a_job_requeues_itself_and_its_dependent_waits_on() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard submit --hold -o out -c 'echo $QYARD_ATTEMPT; [ $QYARD_ATTEMPT = 3 ] || { qyard requeue $QYARD_JOB_ID; sleep 600; }'");
    yard.ok("qyard submit --after 1 -o out --append echo after; qyard release 1; qyard wait 1 2");
    assert_eq!(yard.read("out"), "1\n2\n3\nafter");
    assert_eq!(yard.ok("qyard show 1 | grep -c 'ended: requeued'"), "2");
    yard.says("qyard requeue 1", 1, "`qyard retry 1 --succeeded` runs it again");
}

#[test]
fn a_requeue_outlasts_the_daemon_and_yields_to_a_cancel() {
    let yard = Yard::with_cpus(2);
    yard.ok("for _ in 1 2; do qyard submit -c 'trap \"\" TERM; echo $$ > pid$QYARD_JOB_ID; until [ -e gate ]; do sleep 0.01; done'; done");
    for id in ["1", "2"] {
        yard.pid_in(&format!("pid{id}"));
        yard.reaches(id, "running");
    }
    yard.ok("qyard requeue 1 2 --hold; qyard cancel 2");
    kill(yard.daemon_pid());
    yard.open_gate();
    yard.reaches("1", "held");
    yard.reaches("2", "cancelled cancelled");
    assert_eq!(yard.show("1")["attempt"], 2);
}

#[test]
fn an_exit_code_or_a_loss_requeues_only_where_that_was_asked() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard submit --requeue-on 99,loss -c 'case $QYARD_ATTEMPT in 1) exit 99;; 2) kill -9 $PPID; sleep 600;; esac; exit 5'");
    let job = yard.finish("1");
    assert!(job["attempt"] == 3 && job["exit_code"] == 5, "{job}");
    yard.ok("qyard submit --requeue-on 99 -c 'kill -9 $PPID; sleep 600'");
    assert_eq!(yard.finish("2")["reason"], "shepherd_lost");
    yard.ok("qyard submit --requeue-on 1 false");
    assert_eq!(yard.finish("3")["attempt"], 1001);
}

#[test]
fn a_job_can_wait_for_a_start_or_for_a_name() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit --hold --name server {GATED}; qyard submit --after-start 1 true; qyard submit --after-name 'serv*' true"));
    assert_eq!(yard.standing("2"), "waiting dependency");
    yard.says("qyard modify 1 --after-name true", 1, "only for earlier jobs");
    yard.ok("qyard release 1; qyard wait 2; qyard run --after-start 1 --after-name nosuch true");
    assert_eq!(yard.standing("3"), "waiting dependency");
    yard.ok("qyard cancel 1; qyard wait 3");
}
