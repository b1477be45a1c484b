use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::yard::{Yard, kill};

#[test]
fn the_two_streams_are_kept_apart_and_never_mix_between_jobs() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard submit true; qyard submit -c 'echo out; echo err >&2'; qyard submit true; qyard wait --all");
    assert_eq!(yard.ok("qyard logs 1; qyard logs 2; qyard logs 2 --stderr; qyard logs 3; qyard logs 3 -e"), "out\nerr");
    yard.says("qyard logs 2", 0, "qyard logs 2 --stderr");
    assert_eq!(yard.json("qyard logs 2 --json")["text"], "out\n");
}

#[test]
fn named_files_get_their_placeholders_and_folders() {
    let yard = Yard::with_cpus(2);
    let print = "-c 'echo out$QYARD_TASK_ID; echo err >&2'";
    yard.ok(&format!("qyard submit --array 3-4 --name ../x -o 'a/b/{{name}}-{{id}}-{{task}}' -e errors {print}"));
    yard.ok(&format!("echo stale > both; qyard submit -o both -e both {print}; qyard wait --all"));
    assert_eq!([yard.read("a/b/.._x-1-4"), yard.read("errors"), yard.read("both")], ["out4", "err\nerr", "out\nerr"]);
    assert_eq!(yard.ok("qyard logs 1; qyard logs 1 --stderr; qyard logs 2"), "out3\nout4\nerr\nerr\nout\nerr");
    yard.ok("qyard retry 2 --succeeded; qyard wait 2");
    assert_eq!(yard.read("both"), "out\nerr\nout\nerr");
}

#[test]
fn following_starts_before_the_job_and_outlasts_the_daemon() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold --retries 1 -c 'echo a$QYARD_ATTEMPT; until [ -e gate ]; do sleep 0.01; done; echo b; [ $QYARD_ATTEMPT = 2 ]'");
    let mut follower = yard.shell("qyard logs 1 -f").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    yard.ok("qyard release 1");
    assert_eq!(lines.next().unwrap(), "a1");
    kill(yard.daemon_pid());
    yard.open_gate();
    assert_eq!(lines.collect::<Vec<_>>(), ["b", "a2", "b"]);
    assert!(follower.wait().unwrap().success());
}

#[test]
fn following_an_array_prints_every_task_once_in_order() {
    let yard = Yard::with_cpus(2);
    assert_eq!(
        yard.ok("qyard submit --array 1-300 printenv QYARD_TASK_ID >&2; qyard logs last -f"),
        yard.ok("seq 300")
    );
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard run seq 200000 > /dev/null");
    for command in ["logs 1", "list", "list --json", "show 1", "show 1 --json", "daemon status", ""] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = yard.shell(&format!("qyard {command}")).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{command}: {output:?}");
    }
}

#[test]
fn gigabytes_of_output_do_not_swell_the_daemon() {
    let yard = Yard::with_cpus(2);
    // Sparse, but for its two ends, so that the test needs no room.
    yard.ok("qyard submit -c 'head -c 50M /dev/zero; truncate -s 2G /dev/stdout; echo end'; qyard wait 1");
    assert_eq!(yard.ok("qyard logs 1 | wc -c"), ((2u64 << 30) + 4).to_string());
    assert_eq!(yard.output_of("qyard submit echo next"), "next");
    let peak_kib: u64 =
        yard.ok(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", yard.daemon_pid())).parse().unwrap();
    assert!(peak_kib < 64 << 10, "{peak_kib} KiB");
}

#[test]
fn a_file_that_tasks_share_is_emptied_once() {
    let yard = Yard::with_cpus(4);
    yard.ok("echo stale > all; qyard submit --array 1-200 -o all printenv QYARD_TASK_ID; qyard wait 1");
    yard.ok("qyard retry 1_200 --succeeded; qyard wait 1");
    assert_eq!(yard.ok("sort -n all"), yard.ok("seq 200; echo 200"));
}

#[test]
fn output_stays_findable_when_a_job_is_modified() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold --array 1-2 true; qyard release 1_1; qyard wait 1_1");
    yard.says("qyard modify 1 -o moved", 1, "files cannot change");
    yard.says("qyard run -c 'echo $QYARD_ATTEMPT; false' || qyard modify 2 -o moved", 1, "retry 2 --hold");
    yard.run("qyard retry 2 --hold; qyard modify 2 -o moved; qyard release 2; qyard wait 2");
    assert_eq!(yard.ok("qyard logs 2 --attempt 1; cat moved"), "1\n2");
}
