//! Output and files, with a shared file system and without.

use rustix::process::Signal;

use crate::hosts::Hosts;
use crate::yard::{signal, until};

/// Only `b` runs jobs. It has a `private` folder of its own, and scratch space in `scratch`.
fn apart() -> Hosts {
    let hosts = Hosts::new("--cpus 0", &[]);
    hosts.ok("mkdir -p private/work scratch");
    hosts.write_program(
        "bin/apart",
        "mount -t tmpfs none private && exec qyard serve --name b --cpus 2 --scratch scratch",
    );
    hosts.start("b", "unshare --mount apart");
    hosts.join("b");
    hosts.start("c", "qyard serve --name c --cpus 0");
    hosts.join("c");
    hosts
}

#[test]
fn on_a_shared_file_system_a_job_runs_and_writes_in_place() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("echo in > in; qyard submit --stage-in in --stage-out out -o logs/{id} -c 'cp in out; pwd; until [ -e gate ]; do sleep 0.01; done'");
    until("it has written", || hosts.read("logs/1") == hosts.path("").display().to_string().trim_end_matches('/'));
    assert_eq!(hosts.ok("touch gate; qyard wait 1; qyard logs 1 | cmp - logs/1; cat out"), "in");
    hosts.says("qyard submit --stage-in missing true", 1, "there is no missing to stage in");
    hosts.says("qyard submit --stage-out ../up true", 1, "within the job's folder");
}

#[test]
fn a_paused_network_queue_keeps_output_where_it_can_still_be_read() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("on b qyard queue create net deliver-to=a transfers=1 paused=true; seq 300000 > wanted");
    hosts.ok("qyard submit cat wanted; qyard wait 1; qyard logs 1 | cmp - wanted; [ ! -e state/output/0/1.1.out ]");
    hosts.says("on b qyard submit -q net true", 1, "network queue");
    hosts.ok("on b qyard queue resume net");
    until("it is home", || hosts.path("state/output/0/1.1.out").exists());
    hosts.kill("b");
    hosts.ok("qyard logs 1 | cmp - wanted");
}

#[test]
#[ignore = "needs root"]
fn a_host_that_lacks_the_folder_is_passed_over() {
    let hosts = apart();
    hosts.ok("cd private/work; qyard submit true; cd ../..; qyard submit true; qyard wait 2");
    hosts.explains("1", "host b is passed over, as it lacks the folder");
    hosts.ok("on c qyard config set host.cpus=1");
    assert_eq!(hosts.hosts_of("1"), "c");
}

#[test]
#[ignore = "needs root"]
fn files_are_staged_from_and_to_the_host_that_submitted() {
    let hosts = apart();
    hosts.ok("cd private/work; mkdir -p data/deep; head -c 20M /dev/urandom > data/deep/big; ln -s deep/big data/link; echo 1 > n.1; echo 2 > n.2");
    hosts.write_program(
        "private/work/job.sh",
        "mkdir out; cp data/link out/copy.$QYARD_TASK_ID; cat n.*; echo oops >&2; touch junk",
    );
    hosts.ok("cd private/work; on c qyard submit --array 1-2 --stage-in data/ --stage-in 'n.{task}' --stage-out out --stage-out never -o 'log.{task}' job.sh; qyard wait 1");
    assert_eq!(hosts.ok("cd private/work; cmp out/copy.1 data/deep/big; cmp out/copy.2 data/deep/big; ls -A | xargs; cat log.1 log.2"), "data job.sh log.1 log.2 n.1 n.2 out\n1\n2");
    assert_eq!(hosts.ok("qyard logs 1; qyard logs 1_2 --stderr"), "1\n2\noops");
    assert!(hosts.ok("qyard show 1").contains("the job made no never"));
    hosts.says("cd private/work; qyard run --stage-in 'n.{id}.x' true", 1, "n.2.x: No such file");
    until("the work folders are gone", || hosts.ok("ls scratch").is_empty());
}

#[test]
#[ignore = "needs root"]
fn named_output_is_home_before_the_job_counts_as_ended() {
    let hosts = apart();
    hosts.ok("cd private; echo stale > all; qyard submit --array 1-20 -o all -e all -c 'echo $QYARD_TASK_ID >&2'; qyard wait 1; seq 20 | cmp - <(sort -n all)");
    hosts.ok("on b qyard queue create net deliver-to=all paused=true; cd private; qyard submit -o one echo result");
    hosts.reaches("2", "staging");
    assert_eq!(hosts.ok("qyard logs 2; [ ! -e private/one ]"), "result");
    // It holds no CPU meanwhile.
    assert_eq!(hosts.host("b")["cpus_in_use"], 0);
    assert_eq!(hosts.ok("on b qyard queue resume net >&2; qyard wait 2; cat private/one"), "result");
}

#[test]
#[ignore = "needs root"]
fn what_cannot_be_delivered_is_kept_and_its_owner_told_where() {
    let hosts = apart();
    let sendmail = hosts.write_program("sendmail", &format!("cat > {}", hosts.path("mail").display()));
    hosts.ok(&format!(
        "qyard config set mail.sendmail={sendmail}; on b qyard queue create net deliver-to=a retry-every=100ms"
    ));
    hosts.ok("cd private/work; mkdir -p result/in-the-way; qyard submit --stage-out result -o log -c 'echo precious > result; echo said'");
    hosts.reaches("1", "failed not_delivered");
    let message = hosts.show("1")["message"].as_str().unwrap().to_owned();
    assert_eq!(
        hosts.ok(&format!("cat {}/result; qyard logs 1", message.split_once("its files are in ").unwrap().1)),
        "precious\nsaid"
    );
    until("the owner is mailed", || hosts.read("mail").replace("=\r\n", "").contains("kept on host b"));
}

#[test]
fn an_array_that_never_starts_leaves_its_file_alone() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("on b qyard queue close batch; echo precious > all; qyard submit --array 1-2 -o all true");
    hosts.explains("1", "queue batch is closed");
    assert_eq!(hosts.ok("qyard cancel 1; cat all"), "precious");
}

/// Has `b` stage the job's files even without a folder of its own: the one that it sees is no longer the one submitted in.
fn staged(hosts: &Hosts, folder: &str, submission: &str) -> String {
    hosts.ok(&format!("cd {folder}; id=$(qyard submit --hold {submission}); cd ..; mv {folder} old; cp -a old {folder}; chmod -R u+w old; rm -r old; qyard release $id; echo $id"))
}

#[test]
fn staging_keeps_modes_and_lets_no_link_lead_out() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1 --scratch ."]);
    hosts.ok("mkdir -p work/ref elsewhere; echo basis > work/ref/set; chmod -R a-w work/ref");
    let job = "mkdir -m 700 out; cp -r ref out; ln -s ref/set out/near; ln -s $HOME/elsewhere out/far; pwd";
    hosts.ok(&format!("qyard wait {}", staged(&hosts, "work", &format!("--stage-in ref --stage-out out -c '{job}'"))));
    assert!(
        hosts.ok("qyard logs 1").contains("qyard-work-") && hosts.ok("qyard show 1").contains("their folder: out/far")
    );
    assert_eq!(
        hosts.ok("cd work; stat -c %a out; cat out/near; ls -A . out | xargs"),
        "700\nbasis\n.: out ref out: near ref"
    );
    hosts.ok("chmod -R u+w work");
}

#[test]
fn a_file_that_cannot_be_written_repeats_no_output_and_holds_up_nobody() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("mkdir work; mkfifo work/fifo; on b qyard queue create net deliver-to=a transfers=1 retry-every=100ms");
    hosts.reaches(
        &staged(&hosts, "work", "--array 1-2 -o all -e fifo -c 'echo $QYARD_TASK_ID'"),
        "failed not_delivered",
    );
    assert_eq!(hosts.ok("sort work/all"), "1\n2");

    hosts.ok("mkdir other; on b qyard queue pause net");
    hosts.reaches(&staged(&hosts, "other", "-o one echo kept"), "staging");
    hosts.ok("qyard cancel 2");
    hosts.reaches("2", "failed not_delivered");
    assert_eq!(hosts.ok("qyard logs 2"), "kept");
}

#[test]
fn what_a_task_has_not_changed_is_not_brought_back() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 3 --scratch ."]);
    hosts.ok("mkdir work; cd work; for n in 1 2 3; do echo old > r.$n; done; touch same");
    let job = "-c 'echo new > r.$QYARD_TASK_ID; touch ../at.$QYARD_TASK_ID; until [ $(ls ../at.* | wc -l) = 3 ]; do sleep 0.01; done'";
    hosts.ok(&format!(
        "qyard wait {}",
        staged(&hosts, "work", &format!("--array 1-3 --stage-in . --stage-out . --stage-out same {job}"))
    ));
    assert_eq!(hosts.ok("cd work; cat r.*; ls -A | xargs"), "new\nnew\nnew\nr.1 r.2 r.3 same");
    assert!(!hosts.ok("qyard show 1").contains("made no"));
    hosts.says("qyard submit --stage-out 'r*' true", 2, "wildcards");
}

#[test]
fn a_host_that_lacks_the_program_is_passed_over() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.write_program("job.sh", "true");
    hosts.ok("qyard submit --hold ./job.sh; mv job.sh away; qyard release 1");
    hosts.explains("1", "it lacks the program");
    hosts.ok("mv away job.sh; qyard wait 1");
}

#[test]
fn a_link_that_is_named_is_followed_even_within_a_staged_folder() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1 --scratch ."]);
    hosts.ok("mkdir -p work/dd library; echo basis > library/set; cd work; ln -s ../library data; echo old > dd/v1; ln -s v1 dd/cur");
    let job = "--stage-in . --stage-in data/set --stage-out dd/cur -c 'cp data/set dd/cur'";
    hosts.ok(&format!("timeout 30 qyard wait {}", staged(&hosts, "work", job)));
    assert_eq!(hosts.read("work/dd/cur"), "basis");
}

#[test]
fn a_cancel_during_a_transfer_lets_the_next_ones_go() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 3", "--cpus 0"]);
    hosts.ok("mkdir x y z; on b qyard queue create net deliver-to=a transfers=1");
    // The first transfer hangs, as the host with its folder has stopped.
    hosts.ok("cd x; on c qyard submit --hold -o out echo lost; cd ..; mv x old; mkdir x");
    let c = hosts.json("on c qyard daemon status --json")["pid"].as_u64().unwrap() as u32;
    signal(c, Signal::STOP);
    hosts.ok("qyard release 1");
    hosts.reaches("1", "staging");
    ["y", "z"].iter().for_each(|folder| drop(staged(&hosts, folder, "-o out echo brought")));
    hosts.ok("qyard cancel 1");
    signal(c, Signal::CONT);
    assert_eq!(hosts.ok("timeout 30 qyard wait 2 3; cat y/out z/out"), "brought\nbrought");
}
