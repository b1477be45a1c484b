use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::yard::Yard;

#[test]
fn a_first_job_needs_no_set_up() {
    let yard = Yard::new();
    assert_eq!(yard.ok("qyard submit echo hello"), "1");
    assert_eq!(yard.ok("qyard wait last; qyard logs last"), "hello");
    let job = yard.show("1");
    for (key, value) in
        [("id", json!("1")), ("name", json!("echo")), ("queue", json!("batch")), ("state", json!("succeeded"))]
    {
        assert_eq!(job[key], value);
    }
    assert_eq!((&job["exit_code"], &job["signal"], &job["reason"]), (&json!(0), &json!(null), &json!(null)));
    let times = ["submitted_at", "started_at", "ended_at"]
        .map(|key| job[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert!(times.is_sorted() && job["user"].is_string() && job["host"].is_string());
    assert_eq!(yard.json("qyard list --json")[0]["ended_at"], job["ended_at"]);
    assert!(yard.ok("qyard").contains("free"));
    assert_eq!(yard.json("qyard --json")["jobs"][0]["id"], "1");
    assert_eq!(yard.json("qyard submit --json true"), json!({"id": "2"}));
}

#[test]
fn arguments_pass_through_no_shell() {
    let yard = Yard::new();
    let output = yard.output_of(r#"qyard submit printf '[%s]' 'a b' '' '$HOME' '*' -- --hold '{id}' ';'"#);
    assert_eq!(output, "[a b][][$HOME][*][--][--hold][{id}][;]");
    assert_eq!(yard.output_of("qyard submit -c 'echo $1 | tr a-z A-Z' loud"), "LOUD");
}

#[test]
fn bytes_that_are_not_text_arrive_unchanged_and_are_shown_safely() {
    let yard = Yard::new();
    yard.ok(r#"B=$'\xff'; mkdir "d$B"; cd "d$B"; V="v$B" qyard submit --name "n$B"$'\e[2J\n' sh -c 'printf "%s " "$0" "$V" "${PWD##*/}" "$QYARD_JOB_NAME"' "a$B""#);
    assert_eq!(yard.run("qyard wait 1; qyard logs 1").stdout, b"a\xff v\xff d\xff n\xff\x1b[2J\n ");
    for command in ["qyard list", "qyard show 1", "qyard"] {
        let shown = yard.ok(command);
        assert!(shown.contains(r"n\xff\u{1b}[2J\n") && !shown.contains('\x1b'), "{shown}");
    }
}

#[test]
fn a_job_has_the_submitters_folder_umask_and_environment() {
    let yard = Yard::new();
    yard.ok("ONLY_IN_DAEMON=1 qyard list; mkdir sub");
    let report = "-c 'pwd; umask; echo $A $B ${ONLY_IN_DAEMON-none} $QYARD_JOB_ID $QYARD_CPUS $QYARD_QUEUE; cat'";
    let output = yard.output_of(&format!("umask 027; A=1 B=2 qyard submit --env B=3 --chdir sub {report}"));
    assert_eq!(output, format!("{}\n0027\n1 3 none 1 1 batch", yard.path("sub").display()));
}

#[test]
fn a_job_inherits_no_descriptor_and_no_ignored_signal() {
    let yard = Yard::new();
    yard.ok("trap '' INT HUP; ulimit -Sn 500; qyard list 7</dev/null");
    assert_eq!(yard.output_of("qyard submit ls /proc/self/fd"), "0\n1\n2\n3");
    assert_eq!(yard.output_of("qyard submit grep -cE 'Sig(Blk|Ign):.0{16}' /proc/self/status"), "2");
    assert_eq!(yard.output_of("qyard submit -c 'ulimit -Sn'"), "500");
}

#[test]
fn a_nested_job_gets_none_of_its_parents_variables() {
    let yard = Yard::with_cpus(2);
    yard.write("lines", "one\n");
    yard.write("inner.sh", "echo $QYARD_JOB_ID ${QYARD_TASK_ID-none} ${QYARD_LINE-none} $QYARD_CPUS");
    yard.ok("qyard submit --cpus 2 --each-line lines qyard submit inner.sh; qyard wait --all");
    assert_eq!(yard.ok("qyard logs 2"), "2 none none 1");
}

#[test]
fn what_cannot_run_is_refused_at_once() {
    let yard = Yard::with_cpus(2);
    yard.ok(
        "cp /bin/true binary; chmod -x binary; echo '#!/no/such' > bad.sh; echo 'import os' > bare.py; mkdir folder",
    );
    yard.ok("touch empty.sh; echo true > job.sh");
    for (arguments, status, words) in [
        ("no-such-program", 1, "no program no-such-program"),
        ("./missing.sh", 1, "./missing.sh"),
        ("'echo a | wc'", 1, "-c"),
        ("./binary", 1, "chmod +x"),
        ("./folder", 1, "Is a directory"),
        ("bad.sh", 1, "/no/such"),
        ("bare.py", 1, "#!"),
        ("empty.sh", 1, "is empty"),
        ("-o ./job.sh job.sh", 1, "overwrite"),
        ("-c 2 true", 2, "--cpus"),
        ("--chdir nowhere true", 1, "nowhere"),
        ("--cpus 3 true", 1, "--cpus 2"),
        ("-q gpu true", 1, "batch"),
        ("--after 9 true", 1, "no job 9"),
        ("-o '{jobid}.log' true", 1, "{id}"),
        ("--at-once 2 true", 1, "array"),
        ("--time 10 true", 2, "10s, 10m or 10h"),
        ("--time 1:30 true", 2, "1h30m or 1m30s"),
        ("--cpus 0 true", 2, "--cpus"),
        ("--env A true", 2, "NAME=VALUE"),
        ("--no-such-option true", 2, "--no-such-option"),
        ("", 2, "say what to run"),
    ] {
        yard.says(&format!("qyard submit {arguments}"), status, words);
    }
    assert_eq!(yard.json("qyard list --all --json"), json!([]));
}

#[test]
fn an_unreadable_script_is_refused() {
    let yard = Yard::new();
    yard.ok("echo '#!/bin/sh' > secret.sh; chmod 100 secret.sh");
    // Root reads everything, unless it gives that up.
    let as_user =
        if rustix::process::geteuid().is_root() { "setpriv --bounding-set=-dac_override,-dac_read_search" } else { "" };
    yard.says(&format!("{as_user} qyard submit secret.sh"), 1, "cannot read secret.sh: Permission denied");
}

#[test]
fn limits_are_refused_by_name() {
    let yard = Yard::with_cpus(0);
    yard.says("yes 'echo x' | qyard submit", 1, "the script is over the limit of 4 MiB");
    yard.says(
        "for n in {1..11}; do export V$n=$(printf %0100000d 0); done; qyard submit true",
        1,
        "the environment is over the limit of 1 MiB",
    );
    yard.says("qyard submit --array 1-100000001 true", 2, "over the limit of 100000000 tasks");
    yard.says("printf %70000s x | qyard submit --each-line - true", 1, "a line is over the limit");
    yard.ok("qyard submit --array 1-100000000 true; qyard cancel 1_5-99999990");
    assert_eq!(yard.show("1")["tasks"]["queued"], 14);
}

fn post(yard: &Yard, body: &str) -> UnixStream {
    let mut stream = UnixStream::connect(yard.home.join("run/daemon.sock")).unwrap();
    write!(stream, "POST /v1/jobs HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    stream
}

fn answer(mut stream: UnixStream) -> String {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn a_repeated_submission_gets_the_same_job_also_after_a_restart() {
    let yard = Yard::with_cpus(0);
    let body = r#"{"key": "k", "command": ["true"], "options": {"folder": "/"}}"#;
    assert!(answer(post(&yard, body)).ends_with(r#"{"id":"1"}"#));
    yard.ok("qyard daemon stop; qyard list");
    assert!(answer(post(&yard, body)).ends_with(r#"{"id":"1"}"#));
    assert_eq!(yard.json("qyard list --json").as_array().unwrap().len(), 1);
}

#[test]
fn the_api_refuses_what_it_does_not_understand() {
    let yard = Yard::with_cpus(0);
    for (body, words) in [
        ("{", "cannot read"),
        (r#"{"command": ["true"], "options": {"folder": "/", "magic": 1}}"#, "unknown field"),
        (r#"{"command": [], "options": {"folder": "/"}}"#, "no command"),
        (r#"{"command": ["a\u0000"], "options": {"folder": "/"}}"#, "NUL"),
        (r#"{"command": ["sh"], "script": "", "script_at": 5, "options": {"folder": "/"}}"#, "script_at"),
        (r#"{"command": ["true"], "options": {"folder": "/", "time_limit_seconds": -1}}"#, "time limit"),
    ] {
        let answer = answer(post(&yard, body));
        assert!(answer.starts_with("HTTP/1.1 400") && answer.contains(words), "{answer}");
    }
}

/// Counted in bytes written and not in time, which `bench/` measures.
#[test]
fn a_submission_costs_the_same_however_long_the_queue_is() {
    let yard = Yard::with_cpus(0);
    let written =
        || yard.ok(&format!("awk '/wchar/ {{ print $2 }}' /proc/{}/io", yard.daemon_pid())).parse::<u64>().unwrap();
    let cost_of = |jobs| {
        let before = written();
        (0..jobs).for_each(|_| drop(answer(post(&yard, r#"{"command": ["true"], "options": {"folder": "/"}}"#))));
        written() - before
    };
    let (first, _, later) = (cost_of(200), cost_of(2000), cost_of(200));
    assert!(later < first * 3 / 2, "{first} bytes, and then {later}");
}

#[test]
fn a_request_that_would_multiply_is_refused() {
    let yard = Yard::with_cpus(0);
    let socket = std::os::unix::net::UnixStream::connect(yard.home.join("run/daemon.sock")).unwrap();
    let mut client = qyard_client::Client::new(socket);
    let mut submit = |command: Vec<&str>, after: Vec<serde_json::Value>| {
        let request = serde_json::json!({ "command": command, "options": { "folder": "/", "after": after } });
        client.submit(&serde_json::from_value(request).unwrap()).map_err(|error| error.to_string())
    };
    let range = |ids: &str| serde_json::json!({ "id": ids, "condition": "ended" });
    (0..40).for_each(|_| _ = submit(vec!["true"], Vec::new()).unwrap());
    assert!(submit(vec!["true"], vec![range("1-40"); 3000]).unwrap_err().contains("dependencies are over the limit"));
    assert!(submit(vec![""; 2_000_001], Vec::new()).unwrap_err().contains("values in the request are over the limit"));
    yard.says("qyard modify 2-40 $(printf -- '--after 1-40 %.0s' {1..2400})", 1, "so many jobs at once");
}
