//! Tasks side by side within a job.

use crate::yard::{Yard, kill, process_state, until};

#[test]
fn each_task_has_its_rank_and_all_of_the_input() {
    let yard = Yard::with_cpus(3);
    let step = "qyard step -n 3 --label sh -c 'echo $QYARD_STEP_ID $QYARD_RANK $(wc -c)'";
    assert_eq!(
        yard.ok(&format!("head -c 300000 /dev/zero | qyard run --cpus 3 {step} | sort")),
        "0: 0 0 300000\n1: 0 1 300000\n2: 0 2 300000"
    );
    yard.says("qyard run --cpus 2 qyard step -n 2 sh -c 'exit $((QYARD_RANK * 7))'", 7, "");
    let steps = &yard.show("2")["steps"];
    assert!(steps[0]["tasks"] == 2 && steps[0]["end"]["outcome"]["exit"]["Code"] == 7, "{steps}");
    yard.says("qyard run qyard step -n 2 true", 1, "the step needs 2 CPUs, and the job has 1");
    yard.says("qyard run qyard step nosuch", 1, "cannot run nosuch");
    yard.says("qyard step true", 1, "a step runs within a job");
}

#[test]
fn steps_wait_for_each_others_cpus_and_gpus() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 4 --gpu-list 0,1");
    // A folder can be made only once, so two tasks with one GPU would fail.
    let task = "mkdir gpu$CUDA_VISIBLE_DEVICES; touch seen$CUDA_VISIBLE_DEVICES
        until [ -e seen0 -a -e seen1 ]; do sleep 0.01; done; rmdir gpu$CUDA_VISIBLE_DEVICES; echo $QYARD_STEP_ID";
    yard.write_program("task", &format!("set -e\n{task}"));
    assert_eq!(yard.ok("qyard run --cpus 4 --gpus 2 -c 'for _ in $(seq 8); do qyard step --gpus 1 ./task & done; wait' | sort | xargs"), "0 1 2 3 4 5 6 7");
    let alone = "qyard step --cpus 2 sh -c \"mkdir alone && sleep 0.02 && rmdir alone && echo done\"";
    assert_eq!(yard.ok(&format!("qyard run --cpus 3 -c 'for _ in 1 2 3 4; do {alone} & done; wait' | wc -l")), "4");
    assert_eq!(yard.ok("qyard run qyard step qyard step echo nested"), "nested");
}

#[test]
fn a_step_ends_what_it_leaves_and_what_outlasts_it() {
    let yard = Yard::with_cpus(2);
    yard.ok(
        "qyard submit -c 'qyard step --label sh -c \"setsid sleep 600 & echo \\$! > left\"; touch over; sleep 600'",
    );
    until("the step is over", || yard.path("over").exists());
    assert_eq!(process_state(yard.pid_in("left")), None);
    yard.ok("qyard cancel 1");
    yard.says("qyard run qyard step --time 100ms sleep 600", 143, "step 0 has reached its time limit");
    yard.says(
        "qyard run --cpus 2 qyard step -n 2 --all-or-none sh -c '[ $QYARD_RANK = 0 ] || exec sleep 600; exit 1'",
        143,
        "",
    );
}

#[test]
fn steps_need_no_daemon_and_leave_no_folder() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard submit -c 'echo $QYARD_STEPS > folder; until [ -e gate ]; do sleep 0.01; done; qyard step -o out-{step} echo alone'");
    yard.sees("folder", "qyard-");
    kill(yard.daemon_pid());
    yard.open_gate();
    yard.sees("out-0", "alone");
    assert_eq!(yard.finish("1")["state"], "succeeded");
    assert!(!std::path::Path::new(&yard.read("folder")).exists());
}
