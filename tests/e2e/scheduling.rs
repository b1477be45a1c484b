use crate::yard::{GATED, Yard, until};

#[test]
fn jobs_start_by_priority_and_then_by_age() {
    let yard = Yard::with_cpus(1);
    yard.ok(&format!("qyard submit {GATED}"));
    yard.ok("for job in a:0 b:-1 c:5 d:0 e:0; do qyard submit -p ${job#*:} -c \"printf ${job%:*} >> order\"; done");
    yard.ok("qyard modify 6 -p 9; touch gate; qyard wait --all");
    assert_eq!(yard.read("order"), "ecadb");
}

#[test]
fn an_urgent_job_passes_an_array_of_short_tasks() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --array 1-1000000 true");
    until("tasks are granted ahead", || yard.show("1")["tasks"]["succeeded"].as_u64() > Some(200));
    yard.ok("qyard submit -p 1 --cpus 2 true; qyard wait 2");
    assert!(yard.show("1")["ended_at"].is_null());
}

#[test]
fn cpus_are_never_overbooked() {
    let yard = Yard::with_cpus(3);
    yard.ok(&format!("qyard submit --cpus 2 {GATED}; qyard submit {GATED}; qyard submit true"));
    yard.reaches("2", "running");
    assert_eq!(yard.standing("3"), "queued");
    assert_eq!(yard.json("qyard daemon status --json")["cpus_in_use"], 3);
    yard.ok("touch gate; qyard wait --all");
}

#[test]
fn a_job_that_no_longer_fits_holds_up_nobody() {
    let yard = Yard::with_cpus(0);
    yard.ok("qyard submit --cpus 4 true; qyard submit true; qyard daemon stop");
    yard.serve("qyard serve --cpus 2");
    yard.ok("qyard wait 2");
    assert_eq!(yard.standing("1"), "waiting too_large");
    yard.ok("qyard modify 1 --cpus 2; qyard wait 1");
}

#[test]
fn a_start_time_is_read_in_the_clients_zone_and_kept() {
    let yard = Yard::new();
    yard.serve("TZ=AAA+8 qyard serve");
    yard.ok("TZ=BBB-9 qyard submit --at '2090-06-01 3am' true; qyard submit --at +1s true");
    assert_eq!(yard.show("1")["start_at"], "2090-05-31T18:00:00.000000Z");
    assert_eq!(yard.standing("1"), "waiting start_time");
    let job = yard.finish("2");
    assert!(job["started_at"].as_str() >= job["start_at"].as_str());
    yard.ok("qyard modify 1 --at 'tomorrow 3am'; qyard modify 1 --at now; qyard wait 1");
}

#[test]
fn the_time_limit_ends_a_job_and_can_be_changed_while_it_runs() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --time 100ms sleep 1000; qyard submit --time 1h sleep 1000");
    assert_eq!(yard.finish("1")["signal"], 15);
    assert_eq!(yard.standing("1"), "failed time_limit");
    yard.reaches("2", "running");
    yard.ok("qyard modify 2 --time 1ms");
    yard.reaches("2", "failed time_limit");
}

#[test]
fn retries_run_after_any_failure_and_keep_each_attempt() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --retries 2 -c 'echo try $QYARD_ATTEMPT; [ $QYARD_ATTEMPT != 1 ] || kill -9 $$; exit 7'");
    let job = yard.finish("1");
    assert_eq!((job["attempt"].as_u64(), job["exit_code"].as_u64()), (Some(3), Some(7)));
    assert_eq!(yard.ok("qyard logs 1; qyard logs 1 --attempt 1"), "try 3\ntry 1");
    assert!(yard.ok("qyard show 1").contains("ended: SIGKILL"));
    yard.ok("qyard submit --retries 5 sleep 1000; qyard cancel 2");
    assert_eq!(yard.finish("2")["attempt"], 1);
}
