//! Signals for a job, and who gets them.

use crate::hosts::Hosts;
use crate::yard::{Yard, process_state, until};

/// The script and a task of it note each signal in `got`.
fn write_listener(yard: &Yard) {
    let listen = "for signal in USR1 USR2 HUP; do trap \"echo $who $signal >> got\" $signal; done";
    let idle = "until [ -e gate ]; do sleep 0.01 & wait $!; done";
    yard.write_program("task", &format!("who=task; {listen}; echo $$ > ready; {idle}"));
    yard.write_program("listener", &format!("who=script; {listen}; qyard step ./task & {idle}"));
}

fn signals_reach_whom_they_are_for(yard: &Yard, submit: &str) {
    write_listener(yard);
    yard.ok(submit);
    yard.pid_in("ready");
    yard.reaches("1", "running");
    for (line, last) in
        [("USR1 1", "script USR1"), ("usr2 1 --to steps", "task USR2"), ("SIGHUP 1 --to all", "task HUP")]
    {
        yard.ok(&format!("qyard signal {line}"));
        yard.sees("got", last);
    }
    yard.sees("got", "script HUP");
    assert_eq!(yard.ok("sort got | xargs"), "script HUP script USR1 task HUP task USR2");
    yard.open_gate();
    yard.finish("1");
    yard.says("qyard signal USR1 1", 1, "cannot signal job 1: it has");
}

#[test]
fn a_signal_reaches_the_program_the_steps_or_all() {
    signals_reach_whom_they_are_for(&Yard::with_cpus(1), "qyard submit ./listener");
}

#[test]
fn a_signal_reaches_a_job_on_another_host() {
    signals_reach_whom_they_are_for(&Hosts::new("--cpus 0", &["--cpus 1"]), "qyard submit ./listener");
}

#[test]
fn a_job_chooses_its_signals_for_warning_suspension_and_the_end() {
    let yard = Yard::with_cpus(1);
    write_listener(&yard);
    yard.ok("qyard submit --time 1h --warn HUP@30m --warn-to steps --suspend-signal USR1 --end-signal USR2 ./listener");
    let task = yard.pid_in("ready");
    yard.reaches("1", "running");
    yard.ok("qyard modify 1 --time 1800.001s");
    yard.sees("got", "task HUP");
    yard.ok("qyard suspend 1");
    yard.sees("got", "task USR1");
    until("it is stopped", || process_state(task) == Some('T'));
    yard.ok("qyard cancel 1");
    yard.sees("got", "task USR2");
    yard.sees("got", "script USR2");
    yard.open_gate();
    yard.finish("1");
    assert_eq!(yard.ok("sort got | xargs"), "script USR1 script USR2 task HUP task USR1 task USR2");
    yard.says("qyard submit --warn-to all true", 1, "--warn-to needs --warn");
}
