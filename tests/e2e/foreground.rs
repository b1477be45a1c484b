use std::io::{Read, Write};
use std::process::Stdio;

use qyard_host::terminal::PseudoTerminal;
use rustix::process::Signal;

use crate::yard::{GATED, Yard, kill, signal};

#[test]
fn run_has_the_jobs_streams_and_exit_status() {
    let yard = Yard::new();
    let output = yard.run("echo in | qyard run -c 'cat; echo err >&2; exit 42'");
    assert_eq!((output.status.code(), &output.stdout[..], &output.stderr[..]), (Some(42), &b"in\n"[..], &b"err\n"[..]));
    yard.says("qyard run -c 'kill -SEGV $$'", 139, "SIGSEGV");
    yard.says("qyard run --time 50ms sleep 1000", 143, "time limit");
    assert_eq!(yard.ok("qyard run --array 1-3 printenv QYARD_TASK_ID"), "1\n2\n3");
    let job = "-c 'echo $QYARD_TASK_ID.$QYARD_ATTEMPT; [ $QYARD_ATTEMPT = 2 ]'";
    assert_eq!(yard.ok(&format!("qyard run --array 1-3 --retries 1 {job} | xargs")), "1.1 1.2 2.1 2.2 3.1 3.2");
}

#[test]
fn an_interrupt_cancels_the_job() {
    let yard = Yard::new();
    let mut run = yard.shell(&format!("exec qyard run {GATED}")).stderr(Stdio::null()).spawn().unwrap();
    crate::yard::until("it is submitted", || yard.run("qyard show 1").status.success());
    signal(run.id(), Signal::INT);
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert_eq!(yard.standing("1"), "cancelled cancelled");
}

#[test]
fn a_reader_that_leaves_ends_the_job() {
    let yard = Yard::new();
    assert_eq!(yard.ok("qyard run -c 'while sleep 0.01; do echo y; done' | head -1"), "y");
    assert_eq!(yard.standing("1"), "cancelled cancelled");
}

#[test]
fn a_job_whose_input_died_with_its_command_does_not_hang() {
    let yard = Yard::new();
    let mut run = yard.shell("TMPDIR=$PWD exec qyard run --hold cat").stdin(Stdio::piped()).spawn().unwrap();
    crate::yard::until("it is submitted", || yard.run("qyard show 1").status.success());
    kill(run.id());
    run.wait().unwrap();
    yard.says("qyard release 1; qyard wait 1", 1, "cannot read the input");
}

/// Runs the script on a terminal, and gives what it showed once `keys` had been typed.
fn on_terminal(yard: &Yard, script: &str, keys: &str) -> String {
    let PseudoTerminal { mut master, slave, .. } = PseudoTerminal::open().unwrap();
    let stream = || slave.try_clone().unwrap();
    let mut child =
        yard.shell(script).env("TERM", "xterm").stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();
    drop(slave);
    master.write_all(keys.as_bytes()).unwrap();
    let mut shown = Vec::new();
    let _ = master.read_to_end(&mut shown);
    child.wait().unwrap();
    String::from_utf8(shown).unwrap()
}

#[test]
fn a_job_can_have_a_terminal() {
    let yard = Yard::new();
    let shown = on_terminal(
        &yard,
        "qyard run --pty sh -c 'read word < /dev/tty; [ -t 1 ] && echo got $word; exit 3' || echo status $?",
        "key\n",
    );
    assert!(shown.contains("got key") && shown.contains("status 3"), "{shown}");
}

#[test]
fn colour_and_progress_are_only_for_terminals() {
    let yard = Yard::with_cpus(1);
    yard.ok(&format!("qyard submit --array 1-2 {GATED}"));
    let PseudoTerminal { mut master, slave, .. } = PseudoTerminal::open().unwrap();
    let mut wait = yard.shell("qyard wait 1").stderr(slave).spawn().unwrap();
    let mut shown = Vec::new();
    while !String::from_utf8_lossy(&shown).contains("0/2 done") {
        let mut byte = [0];
        master.read_exact(&mut byte).unwrap();
        shown.push(byte[0]);
    }
    yard.open_gate();
    assert!(wait.wait().unwrap().success());
    assert!(yard.run("qyard wait 1").stderr.is_empty());
    assert!(on_terminal(&yard, "qyard list", "").contains("\x1b[32msucceeded"));
    assert!(!on_terminal(&yard, "NO_COLOR=1 qyard list", "").contains('\x1b'));
}
