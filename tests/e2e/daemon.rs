use rustix::process::Signal;

use crate::yard::{GATED, Yard, kill, process_state, signal, until};

#[test]
fn status_and_stop_start_no_daemon() {
    let yard = Yard::new();
    yard.says("qyard daemon status --json", 1, "no daemon");
    yard.says("qyard daemon stop", 0, "no daemon");
    assert!(!yard.home.exists());
    yard.ok("qyard list");
    let pid = yard.daemon_pid();
    yard.says("qyard serve", 1, "already running");
    yard.ok("qyard daemon stop");
    assert_eq!(process_state(pid), None);
}

#[test]
fn twenty_first_commands_start_one_daemon() {
    let yard = Yard::new();
    assert_eq!(yard.ok("(for n in {1..20}; do qyard submit true & done; wait) | sort -n"), yard.ok("seq 20"));
    assert_eq!(yard.read("state/log/daemon.log").matches("started").count(), 1);
}

#[test]
fn the_home_is_private_and_may_be_long_relative_or_the_default() {
    let mut yard = Yard::new();
    yard.home = yard.path(&["long"; 60].join("/"));
    assert_eq!(yard.output_of("umask 0; qyard submit echo long"), "long");
    assert_eq!(yard.ok("find $QYARD_HOME -perm /077"), "");
    assert_eq!(yard.ok("QYARD_HOME=${QYARD_HOME#$PWD/} qyard run --chdir / qyard logs 1"), "long");

    let mut yard = Yard::new();
    yard.home = yard.path(".local/state/qyard");
    yard.ok("env -u QYARD_HOME qyard run true; qyard show 1");
}

#[test]
fn a_daemon_that_starts_by_itself_keeps_the_options_of_the_last_serve() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 9999 --name bench7");
    assert!(yard.read("state/log/daemon.log").contains("more than the"));
    kill(yard.daemon_pid());
    assert_eq!(yard.output_of("qyard submit --cpus 9999 printenv QYARD_HOST"), "bench7");
}

#[test]
fn jobs_run_on_while_the_daemon_is_stopped_killed_or_replaced() {
    let yard = Yard::new();
    yard.ok("mkdir bin; cp $(command -v qyard) bin/qyard");
    yard.serve("bin/qyard serve --cpus 3");
    yard.ok("for n in 1 2 3; do qyard submit -c \"echo $n >> ran; until [ -e gate$n ]; do sleep 0.01; done; echo \\$\\$ > pid$n; exit 1$n\"; done");
    yard.reaches("3", "running");

    // It ends while no daemon runs.
    signal(yard.daemon_pid(), Signal::TERM);
    until("the daemon has stopped", || !yard.run("qyard daemon status").status.success());
    yard.write("gate1", "");
    let first = yard.pid_in("pid1");
    until("the job has ended", || process_state(first).is_none());
    assert_eq!(yard.finish("1")["exit_code"], 11);

    // It is adopted.
    kill(yard.daemon_pid());
    assert_eq!(yard.standing("2"), "running");
    yard.write("gate2", "");
    assert_eq!(yard.finish("2")["exit_code"], 12);

    // The program's file is replaced under daemon and shepherd.
    yard.ok("qyard daemon stop");
    yard.serve("bin/qyard serve --cpus 3");
    yard.ok("cp $(command -v qyard) bin/new; mv bin/new bin/qyard; bin/qyard run true; bin/qyard daemon stop; bin/qyard cancel 3");
    yard.reaches("3", "cancelled cancelled");
    assert_eq!(yard.ok("sort ran | xargs"), "1 2 3");
}

#[test]
fn a_daemon_started_from_inside_a_job_outlives_that_job() {
    let yard = Yard::with_cpus(2);
    yard.write("job.sh", format!("qyard daemon stop\nqyard submit {GATED}\nqyard daemon status --json > status"));
    yard.ok("qyard submit job.sh");
    until("the job has started a daemon", || yard.read("status").ends_with('}'));
    let pid = yard.daemon_pid();
    yard.ok("qyard wait 1; touch gate; qyard wait 2");
    assert_eq!(yard.daemon_pid(), pid);
}

#[test]
fn a_daemon_whose_home_is_deleted_stops() {
    let yard = Yard::with_cpus(1);
    let pid = yard.daemon_pid();
    yard.ok("rm -rf state");
    until("the daemon has stopped", || process_state(pid).is_none());
}

#[test]
fn the_log_is_rotated() {
    let yard = Yard::new();
    yard.ok(
        "mkdir -p state/log; cd state/log; for end in '' .1 .2 .3; do truncate -s 2M daemon.log$end; done; qyard list",
    );
    assert_eq!(yard.ok("ls state/log | xargs"), "daemon.log daemon.log.1 daemon.log.2 daemon.log.3");
    assert!(yard.read("state/log/daemon.log").len() < 1000);
}

#[test]
fn an_idle_daemon_never_wakes() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --array 1-4 sleep 0.02; qyard submit --at +1d true; qyard wait 1");
    let switches = format!("cat /proc/{}/task/*/status | grep ctxt", yard.daemon_pid());
    until("two quiet seconds", || yard.ok(&switches) == yard.ok(&format!("sleep 2; {switches}")));
}

#[test]
fn a_store_from_a_newer_qyard_is_left_alone() {
    let yard = Yard::new();
    yard.ok("qyard run true; qyard daemon stop");
    yard.edit_store("PRAGMA user_version = 999");
    yard.says("qyard list", 1, "format 999");
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_runs_jobs_that_nobody_else_can_see() {
    let yard = Yard::new();
    yard.ok("cp $(command -v qyard) .; chown 65534 .; chmod 755 .");
    let qyard = "setpriv --reuid 65534 --regid 65534 --clear-groups ./qyard";
    assert_eq!(yard.ok(&format!("{qyard} run id -u")), "65534");
    yard.says("qyard list", 1, "another user's");
    yard.ok(&format!("{qyard} daemon stop"));
    yard.says("qyard list", 1, "belongs to another user");
}
