use serde_json::json;

use crate::yard::{GATED, Yard, kill};

#[test]
fn a_new_queue_works_at_once_by_any_of_its_names() {
    let yard = Yard::new();
    assert_eq!(yard.ok("qyard queue create short aliases=s,quick"), "+ queue short\n+ queue short: aliases = s, quick");
    assert_eq!(yard.ok("qyard run -q quick printenv QYARD_QUEUE"), "short");
    assert_eq!(yard.ok("qyard config set default-queue=s >/dev/null; qyard run printenv QYARD_QUEUE"), "short");
    assert_eq!(yard.json("qyard queue show --json")["name"], "short");
    yard.says("qyard submit -q long true", 1, "the queues are batch, short");
    yard.says("qyard queue create short", 1, "exists already");
    yard.says("qyard queue create quick", 1, "a name of another queue");
    yard.says("qyard queue create 12", 1, "taken for an id");
    yard.says("qyard queue set s max.tim=1h", 1, "did you mean max.time?");
    yard.says("qyard queue delete short", 1, "default-queue");

    yard.ok("qyard config unset default-queue; qyard queue delete s");
    kill(yard.daemon_pid());
    assert_eq!(yard.json("qyard queue list --json").as_array().unwrap().len(), 1);
    assert_eq!(yard.json("qyard list --all --queue short --json")[1]["queue"], "short");
}

#[test]
fn a_closed_queue_takes_no_jobs_and_a_paused_one_starts_none() {
    let yard = Yard::new();
    yard.ok("qyard queue create other; qyard queue pause batch; qyard submit true; qyard queue close batch");
    yard.says("qyard submit true", 1, "queue batch is closed");
    yard.says("qyard queue delete batch", 1, "1 unfinished job");
    yard.ok("qyard run -q other true");
    assert_eq!((yard.standing("1"), yard.blocker("1")), ("queued".into(), "queue".into()));
    assert!(yard.ok("qyard queue list").contains("closed, paused, default"));
    yard.ok("qyard queue resume batch; qyard wait 1");
    yard.says("qyard retry 1 --succeeded", 1, "closed");
    yard.ok("qyard queue open batch; qyard retry 1 --succeeded");
}

#[test]
fn pausing_stops_an_array_of_short_tasks_too() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --array 1-10000000 true; qyard wait 1_200; qyard queue pause batch");
    yard.reaches("1", "queued");
    let done = yard.show("1")["tasks"]["succeeded"].clone();
    yard.ok("qyard queue create other; qyard run -q other true");
    assert_eq!(yard.show("1")["tasks"]["succeeded"], done);
}

#[test]
fn a_higher_queue_goes_first_whatever_the_priority_of_the_job() {
    let yard = Yard::with_cpus(1);
    yard.ok(&format!("qyard queue create high priority=5; qyard queue create low priority=-5; qyard submit {GATED}"));
    yard.reaches("1", "running");
    yard.ok("for queue in low batch high; do qyard submit -p $((-${#queue})) -q $queue -c 'printf \"$QYARD_QUEUE \" >> order'; done");
    yard.ok("touch gate; qyard wait --all");
    assert_eq!(yard.read("order"), "high batch low");
}

#[test]
fn maximums_refuse_and_defaults_fill_in() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 8 --gpu-list 70,71 --resource licence=4");
    yard.ok("qyard queue set batch max.cpus=4 default.cpus=2 max.time=1h max.memory=1G max.gpus=0.5 max.tasks=10 \
             default.resource.licence=1 max.open-files=200 default.open-files=100 max.stack=4M");
    for (option, nearest) in [
        ("--cpus 5", "--cpus 4"),
        ("--time 2h", "--time 1h"),
        ("--time none", "--time 1h"),
        ("--memory 2G", "--memory 1024M"),
        ("--gpus 1", "--gpus 0.5"),
        ("--array 1-11", "--array 1-10"),
        ("--limit open-files=201", "--limit open-files=200"),
    ] {
        yard.says(&format!("qyard submit {option} true"), 1, &format!("use {nearest} or less"));
    }
    let report = "-c 'echo $QYARD_CPUS $QYARD_MEMORY $(ulimit -n) $(ulimit -s)'";
    assert_eq!(yard.ok(&format!("qyard run {report}")), "2 1073741824 100 4096");
    assert_eq!(
        yard.ok(&format!("qyard run --cpus 1 --memory 64M --limit open-files=150 {report}")),
        "1 67108864 150 4096"
    );
    let job = yard.show("1");
    assert_eq!((&job["time_limit_seconds"], &job["resources"]), (&json!(3600.0), &json!({ "licence": 1 })));

    yard.ok(&format!("qyard submit {GATED}; qyard submit --hold true"));
    yard.says("qyard modify 3 --time 2h", 1, "allows 1h");
    yard.says("qyard modify 4 --cpus 5", 1, "allows 4 CPUs");
    yard.says("qyard queue set batch default.cpus=5", 1, "above the maximum");
}

#[test]
fn the_maximum_of_memory_holds_for_a_job_that_books_none() {
    let yard = Yard::new();
    yard.ok("qyard queue set batch max.memory=30M; qyard submit -c 'dd if=/dev/zero bs=90M count=1 | sleep 1000'");
    assert!(yard.finish("1")["message"].as_str().unwrap().contains("its 30 MiB of memory"));
}

#[test]
fn a_moved_job_keeps_what_it_asked_for_and_gets_the_rest_anew() {
    let yard = Yard::with_cpus(4);
    yard.ok("qyard queue create short max.time=1h; qyard queue create long default.time=2d default.cpus=3 paused=true");
    yard.ok(&format!("qyard submit -q long true; qyard submit -q long --time 3h --cpus 2 true; qyard submit {GATED}"));
    yard.reaches("3", "running");
    yard.says("qyard move 2 short", 1, "allows 1h");
    yard.says("qyard move 3 short", 1, "it has started");
    yard.ok(&format!("qyard submit --array 1-2%1 {GATED}"));
    yard.reaches("4", "running");
    yard.says("qyard move 4 short", 1, "`qyard hold 4`");
    yard.ok("qyard move 1 short; qyard move --queue long batch; qyard wait 1 2");
    let terms = |id| ["queue", "cpus", "time_limit_seconds"].map(|key| yard.show(id)[key].to_string()).join(" ");
    assert_eq!([terms("1"), terms("2")], ["\"short\" 1 3600.0", "\"batch\" 2 10800.0"]);
    assert!(yard.ok("qyard show 1").contains("moved: from long to short"));
}

#[test]
fn a_queue_sets_nice_and_pins() {
    let yard = Yard::new();
    yard.ok("qyard queue create low nice=19 pin=true");
    assert_eq!(yard.ok("qyard run -q low -c 'nice; nproc'"), "19\n1");
    assert_eq!(yard.ok("qyard run nice"), yard.ok("nice"));
}

#[test]
fn the_shell_strategy_picks_what_reads_a_script_that_names_nothing() {
    let yard = Yard::new();
    let shell = yard.write_program("shell", "echo by the fixed shell");
    yard.ok(&format!(
        "qyard queue set batch shell={shell}; echo 'echo $0' > plain.sh; printf '#!/bin/sh\\necho named' > named.sh"
    ));
    let said = ["-c true", "plain.sh", "< plain.sh", "named.sh", "bash -c 'echo own'"]
        .map(|job| yard.ok(&format!("qyard run {job}")));
    assert_eq!(said, ["by the fixed shell", "by the fixed shell", "by the fixed shell", "named", "own"]);
    assert_eq!(yard.ok("qyard queue set batch shell=free >/dev/null; qyard run -c 'echo $0'"), "/bin/bash");
    yard.says("qyard queue set batch shell=/no/such/shell", 1, "not a program");
}

fn with_hooks(prologue: &str) -> Yard {
    let yard = Yard::with_cpus(1);
    let log = yard.path("log").display().to_string();
    let before = yard.write_program(
        "before",
        &format!(
            "echo before $QYARD_JOB_ID $QYARD_TASK_ID $SECRET >> {log}; cd {}; {prologue}",
            yard.path("").display()
        ),
    );
    let after = yard
        .write_program("after", &format!("echo after $QYARD_STATE $QYARD_REASON $QYARD_EXIT_CODE >> {log}; exit 9"));
    yard.ok(&format!("qyard queue set batch prologue={before} epilogue={after}"));
    yard
}

#[test]
fn prologue_and_epilogue_run_around_each_task() {
    let yard = with_hooks("echo not for the job");
    yard.run("SECRET=x qyard run --array 7-8 -c 'echo job >> log; exit $((QYARD_TASK_ID - 7))'");
    assert_eq!(yard.read("log"), "before 1 7\njob\nafter succeeded 0\nbefore 1 8\njob\nafter failed 1");
    assert_eq!((yard.standing("1_7"), yard.ok("qyard logs 1")), ("succeeded".into(), String::new()));
    assert!(yard.read("state/log/daemon.log").contains("the epilogue of job 1 failed: exit code 9"));
}

#[test]
fn a_job_does_not_run_unless_its_prologue_succeeds() {
    let yard = with_hooks("[ $QYARD_JOB_ID = 1 ] && exit 4; echo $$ > pid; exec sleep 1000");
    yard.says("qyard run touch ran", 1, "prologue failed");
    yard.ok("qyard submit touch ran");
    yard.pid_in("pid");
    yard.ok("qyard cancel 2; qyard queue set batch hook-time=1s");
    yard.says("qyard run touch ran", 1, "prologue failed");
    assert_eq!(
        yard.read("log"),
        "before 1\nafter failed prologue_failed\nbefore 2\nafter cancelled cancelled\nbefore 3\nafter failed prologue_failed"
    );
    yard.says("rm before; qyard run touch ran", 1, "prologue failed");
    let log = yard.read("state/log/daemon.log");
    assert!(
        ["exit code 4", "time_limit", "No such file"].iter().all(|cause| log.contains(&format!("failed: {cause}"))),
        "{log}"
    );
    assert!(!yard.path("ran").exists());
}
