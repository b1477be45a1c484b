use std::process::Command;

use crate::yard::{Yard, kill, process_state};

/// Orphaned, in its own session, deaf to TERM and with no environment.
const STRAY: &str = r#"( setsid env -i sh -c 'trap "" TERM HUP; echo $$ > stray; while :; do sleep 1; done' & )"#;

fn submit_with_stray(yard: &Yard, options: &str, then: &str) -> u32 {
    yard.write(
        "job.sh",
        format!("echo $PPID > shepherd\n{STRAY}\nuntil [ -s stray ]; do sleep 0.01; done\necho so far\n{then}\n"),
    );
    yard.ok(&format!("qyard submit {options} job.sh"));
    yard.pid_in("stray")
}

#[test]
fn no_process_outlives_a_job_that_ends() {
    let yard = Yard::new();
    let stray = submit_with_stray(&yard, "", "exit 0");
    yard.ok("qyard wait 1");
    assert_eq!(process_state(stray), None);
}

#[test]
fn no_process_outlives_a_cancel_and_its_cpu_stays_booked_until_then() {
    let yard = Yard::with_cpus(1);
    let stray = submit_with_stray(&yard, "", "sleep 1000");
    yard.ok(&format!("qyard submit test ! -e /proc/{stray}; qyard cancel 1; qyard wait 2"));
    assert_eq!(yard.standing("1"), "cancelled cancelled");
}

#[test]
fn no_process_outlives_a_killed_shepherd() {
    for is_daemon_killed_too in [false, true] {
        let yard = Yard::with_cpus(1);
        let stray = submit_with_stray(&yard, "", "echo $$ > ready; sleep 1000");
        let program = yard.pid_in("ready");
        yard.ok("qyard submit true");
        let mut stranger = Command::new("sleep").arg("1000").spawn().unwrap();
        if is_daemon_killed_too {
            kill(yard.daemon_pid());
        }
        kill(yard.pid_in("shepherd"));
        yard.ok("qyard wait 2");
        assert_eq!(
            (yard.standing("1").as_str(), process_state(stray), process_state(program)),
            ("failed shepherd_lost", None, None)
        );
        assert_eq!(yard.ok("qyard logs 1"), "so far");
        assert!(stranger.try_wait().unwrap().is_none());
        stranger.kill().and(stranger.wait()).unwrap();
    }
}

#[test]
fn a_job_cannot_end_its_shepherd_by_accident() {
    let yard = Yard::new();
    yard.ok("qyard submit -c 'kill -HUP $PPID; kill -TERM $PPID; kill 0'");
    assert_eq!(yard.finish("1")["signal"], 15);
    assert_eq!(yard.output_of("qyard submit echo next"), "next");
}

#[test]
fn a_helper_process_gets_to_finish_its_writing() {
    assert_eq!(Yard::new().output_of("qyard submit -c 'exec > >(sort); echo b; echo a'"), "a\nb");
}

#[test]
fn usage_counts_every_process() {
    let yard = Yard::new();
    // Each `dd` holds its 40 MiB until the gate opens, and only together do they pass 100.
    let hog = "dd if=/dev/zero bs=40M count=1 2>/dev/null | (head -c1 > /dev/null; sleep 1)";
    yard.ok(&format!("qyard submit -c 'for n in 1 2 3; do {hog} & done; until [ $(cut -d\" \" -f14 /proc/$$/stat) -ge 5 ]; do for n in {{1..9999}}; do :; done; done; wait'"));
    let job = yard.finish("1");
    assert!(job["peak_memory_bytes"].as_u64() > Some(100 << 20) && job["cpu_seconds"].as_f64() >= Some(0.04), "{job}");
    let shown = yard.ok("qyard show 1");
    assert!(shown.contains("cpu time") && shown.contains("peak memory"));
}

#[test]
fn a_job_that_cannot_start_has_the_exact_cause() {
    let yard = Yard::with_cpus(1);
    yard.ok("mkdir gone; cp /bin/true program; cp /bin/true locked; cp /bin/sh shell; echo \"#!$PWD/shell\" > script; chmod +x script; touch plain");
    yard.ok("for job in '--chdir gone touch ran' ./program ./locked ./script '-o plain/log true'; do qyard submit --hold $job; done");
    yard.ok("rm -r gone program shell; chmod -x locked; qyard release --all; qyard submit true; qyard wait last");
    let here = yard.path("").display().to_string();
    for (id, cause) in [
        ("1", format!("cannot enter the folder {here}gone: No such file")),
        ("2", format!("cannot run {here}program: No such file")),
        ("3", format!("cannot run {here}locked: Permission denied")),
        ("4", "cannot run the interpreter".into()),
        ("5", format!("cannot write {here}plain/log: Not a directory")),
    ] {
        assert_eq!(yard.standing(id), "failed start_failed");
        assert!(yard.ok(&format!("qyard show {id}")).contains(&cause), "{}", yard.show(id));
    }
    assert_eq!(yard.ok("find . -name ran"), "");
}

#[test]
fn a_job_stuck_opening_a_fifo_blocks_nothing_and_can_be_ended() {
    let yard = Yard::with_cpus(3);
    yard.ok("mkfifo fifo; qyard submit -o fifo true; qyard submit -o fifo --time 50ms true; qyard run true");
    yard.reaches("1", "running");
    yard.says("qyard logs 1", 1, "not a plain file");
    yard.ok("qyard cancel 1");
    yard.reaches("1", "cancelled cancelled");
    yard.reaches("2", "failed time_limit");
}

/// tokio retires idle threads after ten seconds, and a parent-death signal would follow one.
#[test]
fn a_job_on_an_idle_daemon_is_left_alone() {
    Yard::new().ok("qyard submit sleep 11; qyard wait 1");
}

#[test]
fn a_shepherd_killed_while_its_child_is_stuck_is_noticed() {
    let yard = Yard::with_cpus(1);
    yard.ok("mkfifo fifo; qyard run -c 'echo $PPID > shepherd'; qyard submit -o fifo true");
    yard.reaches("2", "running");
    kill(yard.pid_in("shepherd"));
    yard.reaches("2", "failed shepherd_lost");
}
