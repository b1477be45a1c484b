use serde_json::json;

use crate::yard::{GATED, Yard, until};

#[test]
fn tasks_have_their_indices_and_their_own_output() {
    let yard = Yard::with_cpus(2);
    assert_eq!(yard.output_of("qyard submit --array 0-20:10,7000 -c 'echo $QYARD_TASK_ID'"), "0\n10\n20\n7000");
    assert_eq!(yard.ok("qyard logs 1_20; qyard logs 1_5-25"), "20\n10\n20");
    assert_eq!(yard.show("1_7000")["id"], "1_7000");
    yard.says("qyard show 1_5", 1, "no task 1_5");
    assert_eq!(yard.json("qyard list --json").as_array().unwrap().len(), 1);
}

#[test]
fn many_lines_each_reach_their_task() {
    let yard = Yard::with_cpus(2);
    let output = yard.output_of("seq -f 'line %g' 2500 | qyard submit --each-line - printenv QYARD_LINE");
    assert_eq!(output, yard.ok("seq -f 'line %g' 2500"));
    assert_eq!(yard.show("1_1234")["line"], "line 1234");
    assert!(yard.ok("qyard list 1_77").ends_with("line 77"));
    assert_eq!(yard.json("qyard list 1 --tasks --json").as_array().unwrap().len(), 2500);
}

#[test]
fn the_throttle_holds_and_can_be_changed() {
    let yard = Yard::with_cpus(4);
    yard.ok(&format!("qyard submit --array 1-9%2 {GATED}"));
    // The job behind it gets a CPU only if the array has left one free.
    yard.ok("qyard submit --cpus 2 true; qyard wait 2");
    until("two tasks run", || yard.show("1")["tasks"]["running"] == 2);
    yard.ok("qyard modify 1 --at-once 3");
    until("three tasks run", || yard.show("1")["tasks"]["running"] == 3);
    yard.open_gate();
    yard.ok("qyard submit --array 1-200%1 -c 'mkdir only && rmdir only'; qyard wait --all");
}

#[test]
fn only_the_failed_tasks_are_shown_and_retried() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold --array 1-6 -c 'echo $QYARD_TASK_ID | tee -a ran; [ -e fixed ] || (( QYARD_TASK_ID % 2 ))'");
    yard.ok("qyard cancel 1_5-6; qyard release 1");
    yard.says("qyard wait 1", 1, "2 succeeded, 2 failed, 2 cancelled");
    yard.ok("qyard wait 1_1 1_3");
    assert_eq!(yard.ok("qyard logs 1 --failed"), "==> 1_2 <==\n2\n\n==> 1_4 <==\n4");
    assert_eq!(yard.json("qyard list 1 --tasks --state failed --json")[1]["id"], "1_4");

    yard.ok("touch fixed; qyard retry 1 --failed");
    assert_eq!(yard.finish("1")["tasks"]["succeeded"], 4);
    assert_eq!(yard.standing("1"), "cancelled cancelled");
    yard.ok("qyard retry 1_6; qyard wait 1_6; qyard retry 1; qyard wait 1");
    assert_eq!(yard.ok("sort ran | xargs"), "1 2 2 3 4 4 5 6");
    assert_eq!((&yard.show("1")["exit_code"], &yard.show("1_2")["attempt"]), (&json!(0), &json!(2)));
}

#[test]
fn nothing_starts_after_a_hold_or_cancel_is_acknowledged() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --array 1-1000000 true");
    until("tasks are granted ahead", || yard.show("1")["tasks"]["succeeded"].as_u64() > Some(200));
    yard.ok("qyard hold 1");
    let at_hold = yard.show("1")["tasks"].clone();
    assert_eq!(at_hold["queued"], 0);
    yard.reaches("1", "held");
    assert_eq!(yard.show("1")["tasks"]["held"], at_hold["held"]);

    yard.ok("qyard release 1; qyard cancel 1");
    let tasks = &yard.finish("1")["tasks"];
    assert_eq!(tasks["succeeded"].as_u64().unwrap() + tasks["cancelled"].as_u64().unwrap(), 1_000_000);
}

#[test]
fn tasks_granted_behind_a_long_one_move_to_another_cpu() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --array 1-300 sh -c '[ $QYARD_TASK_ID != 100 ] || exec sleep 1000'");
    yard.ok("qyard wait 1_1-99 1_101-300");
    assert_eq!(yard.standing("1_100"), "running");
}

#[test]
fn a_suspended_array_starts_no_more_tasks() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit --array 1-5%1 {GATED}"));
    yard.reaches("1", "running");
    yard.ok("qyard suspend 1; qyard modify 1 --at-once 0; qyard submit true; qyard wait 2");
    assert_eq!((&yard.show("1")["tasks"]["queued"], yard.standing("1").as_str()), (&json!(4), "suspended"));
    yard.ok("touch gate; qyard resume 1; qyard wait 1");
}
