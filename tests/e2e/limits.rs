//! As root these use cgroups where the machine has them, and as an ordinary user sampling.

use crate::yard::{Yard, kill, process_state, until};

/// Holds that much memory for good.
fn hog(mebibytes: u32) -> String {
    format!("dd if=/dev/zero bs={mebibytes}M count=1 2>/dev/null | sleep 1000")
}

const SPIN: &str = "while :; do :; done";

#[test]
fn a_job_over_its_memory_ends_with_that_reason_and_its_use() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit --memory 100M -c 'for n in 1 2 3; do {} & done; wait'", hog(45)));
    let job = yard.finish("1");
    assert_eq!(job["reason"], "memory_limit");
    assert!(
        job["peak_memory_bytes"].as_u64() >= Some(90 << 20) && job["message"].as_str().unwrap().contains("100 MiB"),
        "{job}"
    );
    // Files pass through memory, and are not held against a job.
    assert_eq!(
        yard.ok("qyard run --memory 30M -c 'head -c 60M /dev/zero | wc -c; sleep 0.3; echo $QYARD_MEMORY'"),
        "62914560\n31457280"
    );
}

#[test]
fn cpu_time_is_limited_for_the_job_and_for_each_process() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit --limit cpu-time=1s -c 'while :; do timeout 0.2 sh -c \"{SPIN}\"; done'"));
    yard.ok(&format!("qyard submit --limit process-cpu-time=1s --limit core=0 sh -c '{SPIN}'"));
    // The kernel holds its own limit against a count of ticks, which is rough on a busy machine.
    for (id, least) in [("1", 1.0), ("2", 0.3)] {
        let job = yard.finish(id);
        assert!(job["reason"] == "cpu_limit" && job["cpu_seconds"].as_f64() >= Some(least), "{job}");
    }
}

#[test]
fn limits_on_each_process_are_set() {
    let yard = Yard::new();
    let limits = "--limit stack=4M --limit data=1G --limit open-files=77 --limit core=0 --limit address-space=2G";
    assert_eq!(
        yard.ok(&format!("qyard run {limits} -c 'for which in s d n c v; do ulimit -H$which; done' | xargs")),
        "4096 1048576 77 0 2097152"
    );
    yard.says("qyard run --limit file-size=1M --limit core=0 -c 'head -c 2M /dev/zero > big'", 153, "file-size=1 MiB");
    yard.says("qyard run --limit open-files=4000000000 true", 1, "open-files cannot be above");
    yard.says("qyard run --limit stack=4 true", 2, "4M or 4G");
    yard.says("qyard run --limit height=4 true", 2, "open-files");
}

#[test]
fn a_job_with_too_many_processes_is_ended() {
    let yard = Yard::new();
    yard.ok("qyard run --limit processes=5 -c 'sleep 0.3 | sleep 0.3'");
    yard.ok("qyard submit --limit processes=5 -c 'for n in {1..9}; do sleep 1000 & done; wait'");
    assert_eq!(yard.finish("2")["reason"], "process_limit");
}

#[test]
fn a_warning_comes_before_the_limit() {
    let yard = Yard::with_cpus(2);
    let saves = |work: &str| format!("-c 'trap \"echo saved; exit\" USR1; {work}'");
    assert_eq!(
        yard.ok(&format!("qyard run --time 61s --warn usr1 {} || true", saves("while :; do sleep 0.01; done"))),
        "saved"
    );
    assert_eq!(yard.ok(&format!("qyard run --limit cpu-time=1m --warn USR1@59s {} || true", saves(SPIN))), "saved");
    assert_eq!(
        yard.ok(&format!("qyard run --memory 400M --warn 10 {} || true", saves(&format!("{} & wait", hog(368))))),
        "saved"
    );
    yard.says("qyard submit --warn USR1 true", 1, "needs --time");
}

#[test]
fn pinned_jobs_get_processors_of_their_own() {
    let yard = Yard::with_cpus(9999);
    let cores = yard.ok("nproc");
    let job = "grep Cpus_allowed_list /proc/self/status >> pins; until [ -e gate ]; do sleep 0.01; done";
    yard.ok(&format!("qyard submit --pin --array 0-{cores} -c '{job}'"));
    until("all processors are taken", || yard.read("pins").lines().count().to_string() == cores);
    assert_eq!(yard.ok("sort -u pins | grep -cP '\\t\\d+$'"), cores);
    assert!(yard.ok("qyard why 1").contains("to pin to"));
    yard.ok("touch gate; qyard wait 1");
}

#[test]
fn a_scratch_folder_is_private_and_removed_however_the_job_ends() {
    let yard = Yard::new();
    yard.serve("qyard serve --scratch $(mkdir fast; echo fast)");
    let fill = "mkdir $TMPDIR/locked; touch $TMPDIR/locked/file; chmod 500 $TMPDIR/locked";
    assert_eq!(
        yard.ok(&format!("TMPDIR=/tmp qyard run --scratch -c '{fill}; stat -c %a $TMPDIR; ls fast | wc -l'")),
        "700\n1"
    );
    assert_eq!(yard.ok("ls fast"), "");
    yard.ok(&format!("qyard submit --scratch -c '{fill}; echo $PPID > shepherd; sleep 1000'"));
    kill(yard.pid_in("shepherd"));
    until("it is removed", || yard.ok("ls fast").is_empty());
}

#[test]
#[ignore = "needs root"]
fn cgroups_are_made_beneath_our_own_and_removed() {
    let yard = Yard::with_cpus(1);
    assert!(
        yard.ok("qyard doctor").contains("memory limit   enforced by cgroup"),
        "this needs a cgroup with the memory controller"
    );
    let parent = yard.json("qyard daemon status --json")["cgroups"]["memory"].as_str().unwrap().to_owned();
    for kills_shepherd in [false, true] {
        yard.ok("rm -f job; qyard submit --memory 64M -c 'echo $PPID > shepherd; echo $$ > job; exec sleep 1000'");
        let job = yard.pid_in("job");
        let group = yard.ok(&format!("dirname $(grep -lx {job} {parent}/qyard-*/cgroup.procs)"));
        kill(if kills_shepherd { yard.pid_in("shepherd") } else { job });
        yard.finish("last");
        assert!(process_state(job).is_none() && !std::path::Path::new(&group).exists());
    }
}

#[test]
fn memory_is_counted_once_and_mapped_files_not_at_all() {
    let yard = Yard::new();
    yard.write("frugal.c", include_str!("frugal.c"));
    yard.ok("cc -o frugal frugal.c; truncate -s 200M big; qyard run --memory 100M ./frugal big");
}

#[test]
fn the_rest_of_a_script_does_not_run_after_a_step_was_killed_for_memory() {
    let yard = Yard::new();
    let step = "dd if=/dev/zero bs=200M count=1 2>/dev/null > >(sleep 1000)";
    yard.says(&format!("qyard run --memory 100M -c '{step}; sleep 0.5; touch published'"), 137, "100 MiB of memory");
    assert!(!yard.path("published").exists());
}

#[test]
fn a_job_that_is_continued_behind_the_daemons_back_still_meets_its_time_limit() {
    let yard = Yard::new();
    yard.ok("qyard submit --time 3s -c 'echo $$ > pid; exec sleep 1000'");
    let pid = yard.pid_in("pid");
    yard.ok("qyard suspend 1");
    until("it is ended", || {
        yard.run(&format!("kill -CONT {pid}"));
        yard.standing("1") == "failed time_limit"
    });
}

#[test]
fn a_scratch_folder_of_any_depth_is_removed() {
    let yard = Yard::new();
    let nest = "for n in {1..30}; do mkdir -p $LONG; cd -P $LONG; done; chmod 0 .";
    let folder = yard
        .ok(&format!("LONG=$(printf 'd/%.0s' {{1..700}}) qyard run --scratch -c 'echo $TMPDIR; cd $TMPDIR; {nest}'"));
    assert!(folder.contains("qyard-1-") && !std::path::Path::new(&folder).exists());
}
