use serde_json::json;

use crate::yard::{GATED, Yard};

#[test]
fn each_condition_holds_for_each_ending() {
    for is_early in [true, false] {
        let yard = Yard::with_cpus(2);
        yard.ok("qyard submit --hold true; qyard submit --hold false; qyard submit --hold true");
        let end_them = "qyard cancel 3; qyard release 1 2; qyard wait 1-3 || true";
        let submit =
            "for on in 1 2 3; do for how in after after-any after-fail; do qyard submit --$how $on true; done; done";
        yard.ok(&if is_early { format!("{submit}; {end_them}") } else { format!("{end_them}; {submit}") });
        yard.run("qyard wait --all");
        let ran: Vec<_> = (4..=12).filter(|id| yard.standing(&id.to_string()) == "succeeded").collect();
        assert_eq!(ran, [4, 5, 8, 9, 11, 12]);
        assert_eq!(yard.standing("6"), "cancelled dependency_failed");
    }
}

#[test]
fn a_job_waits_for_a_whole_array_or_for_one_task() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold --array 1-3 true; qyard submit --after 1 true; qyard submit --after 1_2 true");
    yard.ok("qyard release 1_2; qyard wait 3");
    assert_eq!(yard.standing("2"), "waiting dependency");
    yard.ok("qyard release 1; qyard wait --all");
}

#[test]
fn a_retry_brings_dependents_back() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold test -e a; qyard submit --hold test -e b");
    yard.ok("qyard submit --after 1 true; qyard submit --after 3 true; qyard submit --after 4,2 true; qyard submit --after 1 --hold true");
    yard.says("qyard release 1 2; qyard wait --all", 1, "job 4 (true) cancelled: never ran, as job 3");
    yard.says("qyard retry 3", 1, "retry job 1");

    yard.ok("qyard daemon stop; touch a");
    assert_eq!(yard.json("qyard retry 1 --json"), json!({"changed": ["1"], "revived": ["3", "4", "6"], "refused": []}));
    yard.ok("qyard wait 1 3 4");
    assert_eq!((yard.standing("5"), yard.standing("6")), ("cancelled dependency_failed".into(), "held".into()));
    yard.ok("touch b; qyard retry 2; qyard release 6; qyard wait --all");
}

#[test]
fn dependents_wait_out_automatic_retries() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold --retries 2 -c '[ $QYARD_ATTEMPT = 3 ]'; qyard submit --after 1 true; qyard release 1; qyard wait --all");
}

#[test]
fn a_dependency_can_be_replaced_or_ignored_but_never_circular() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold true; qyard submit --after 1 true; qyard submit --after 1 true");
    yard.says("qyard modify 1 --after 2", 1, "earlier jobs");
    yard.ok("qyard modify 2 --no-dependencies; qyard wait 2; qyard cancel 1; qyard retry 3 --ignore-dependencies; qyard wait 3");
}

#[test]
fn cancelling_everything_starts_no_clean_up_job() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit {GATED}; qyard submit --after-any 1 touch ran; qyard cancel --all"));
    yard.run("qyard wait --all");
    assert!(yard.show("2")["started_at"].is_null() && !yard.path("ran").exists());
}

#[test]
fn a_program_that_an_earlier_job_builds_is_accepted() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold cp /bin/echo built");
    yard.says("qyard submit --after 1 ./built made", 0, "queued anyway");
    assert_eq!(yard.ok("qyard release 1; qyard wait 2; qyard logs 2"), "made");
}
