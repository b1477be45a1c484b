//! What one user of a shared daemon cannot see of another, or do to them.

use std::io::Read;
use std::os::unix::net::UnixStream;

use crate::lab::{GATED, lab};
use crate::yard::until;

#[test]
#[ignore = "needs root"]
fn environment_script_and_output_are_for_the_owner_and_managers() {
    let yard = lab("");
    yard.write("alice/lines", "SECRET line\n");
    yard.ok("printf 'echo SECRET $KEY; echo $$ $0 > ../seen; until [ -e ../gate ]; do sleep 0.01; done' > script; install -m 666 /dev/null seen");
    yard.ok("mkdir -m 777 alice/SECRET; KEY=SECRET as alice qyard submit --each-line lines --on-end 'SECRET' < script");
    yard.ok("as alice qyard run --chdir SECRET -e SECRET/no/. -c 'KEY=SECRET true' || true");
    until("the job runs", || !yard.read("seen").is_empty());
    let (seen, views) =
        (yard.read("seen"), "list --user alice;list 1 --tasks;show 1;show 1_1;show 2;why 1;wait 2;logs 1;logs 2");
    let (pid, script) = seen.split_once(' ').unwrap();
    let mut attempts: Vec<_> =
        views.split(';').flat_map(|view| [format!("qyard {view}"), format!("qyard {view} --json")]).collect();
    attempts.extend([
        "qyard".into(),
        format!("cat {script} /proc/{pid}/environ /proc/{pid}/fd/1"),
        "grep -rs SECRET ../state".into(),
    ]);
    for attempt in attempts {
        for command in
            [format!("as bob {attempt}"), format!("as otto {attempt}"), format!("as bob qyard run {attempt}")]
        {
            let told = yard.ok(&format!("{command} 2>&1 || true"));
            assert!(!told.contains("SECRET"), "`{command}` told: {told}");
        }
    }
    yard.says("as bob qyard logs 1", 1, "another user's");
    for reader in ["as alice", "as mary", ""] {
        assert!(yard.ok(&format!("{reader} qyard show 1_1")).contains("SECRET line"));
        until("the output is read", || yard.ok(&format!("{reader} qyard logs 1")) == "SECRET SECRET");
    }
}

#[test]
#[ignore = "needs root"]
fn a_path_that_leads_to_anothers_file_neither_writes_nor_reads_it() {
    let yard = lab("");
    yard.ok("as alice sh -c 'echo SECRET > notes'; install -m 600 alice/notes roots");
    for target in ["../alice/notes", "../roots", "../state/store/qyard.db", "/proc/self/environ"] {
        yard.says(
            &format!("as bob ln -sf {target} link; as bob qyard run -o link echo spoilt"),
            1,
            "Permission denied",
        );
        // The link comes only once the job has written a file of its own there.
        yard.ok(&format!("as bob rm link; as bob qyard run -o link true; as bob ln -sf {target} link"));
        for reader in ["as bob", "as mary", ""] {
            let id = yard.json("as bob qyard show last --json")["id"].as_str().unwrap().to_owned();
            let told = yard.ok(&format!("{reader} qyard logs {id} 2>&1 || true"));
            assert!(told.contains("Permission denied"), "{target}: {told}");
        }
    }
    yard.says("as bob qyard run -o ../alice/new/file true", 1, "Permission denied");
    yard.says("as bob qyard run -o ../planted true", 1, "Permission denied");
    yard.ok("as bob qyard run --scratch -c 'ln -s $PWD/../alice $TMPDIR/in; mkdir $TMPDIR/shut; chmod 0 $TMPDIR/shut; echo $TMPDIR > scratch'");
    assert!(!std::path::Path::new(&yard.read("bob/scratch")).exists());
    assert_eq!([yard.read("alice/notes"), yard.read("roots"), yard.ok("ls alice")], ["SECRET", "SECRET", "notes"]);
}

#[test]
#[ignore = "needs root"]
fn a_job_inherits_no_file_of_the_daemon_nor_of_the_job_before() {
    let yard = lab("--cpus 1");
    assert_eq!(yard.ok("as bob qyard run ls /proc/self/fd | xargs"), "0 1 2 3");
    yard.ok("as bob qyard submit --array 1-20 true; as alice qyard submit stat -Lc %u /dev/stdout /dev/stderr; qyard wait 2 3");
    assert_eq!(yard.ok("qyard logs 3"), "61001\n61001");
    yard.says("as bob qyard run -c 'kill -9 $PPID'", 1, "not permitted");
}

#[test]
#[ignore = "needs root"]
fn only_operators_steer_other_users_jobs() {
    let yard = lab("");
    yard.ok(
        "qyard queue create other max.time=1h; as alice qyard submit --at +1h true; as bob qyard submit --at +1h true",
    );
    for command in ["cancel 1", "hold 1", "modify 1 -p 5", "move 1 other", "prune 1", "retry 1", "cancel --user alice"]
    {
        yard.says(&format!("as bob qyard {command}"), 1, "other user");
    }
    yard.ok("as bob qyard hold 1-2; as bob qyard cancel --all; as otto qyard cancel --all");
    assert_eq!(["1", "2"].map(|id| yard.standing(id)), ["waiting start_time", "cancelled cancelled"]);

    yard.ok("as otto qyard hold --user alice; as otto qyard move 1 other; as otto qyard modify 1 -p 5");
    yard.says("as alice qyard release 1", 1, "an operator has stopped");
    assert!(yard.ok("as alice qyard show 1").contains("held: by otto"));
    yard.ok("as alice qyard cancel 1; as alice qyard retry 1");
    assert_eq!(yard.standing("1"), "held");
    yard.says("as alice qyard release 1", 1, "an operator has stopped");
    yard.says("as otto qyard modify 1 --time 2h", 1, "allows 1h");
    yard.ok(
        "as mary qyard modify 1 --time 2h; as mary qyard move 1 batch; as mary qyard move 1 other; as otto qyard release 1; as alice qyard hold 1; as alice qyard release 1",
    );
    for option in ["--env LD_PRELOAD=/x", "-o .profile", "--chdir /", "--name x", "--on-end id", "--mail-on none"] {
        yard.says(&format!("as mary qyard modify 1 {option}"), 1, "another user's");
    }
    yard.says("as otto qyard prune 2", 1, "another user's");
    yard.ok("as mary qyard prune 2");
}

#[test]
#[ignore = "needs root"]
fn each_role_configures_its_part_and_only_root_names_programs() {
    let yard = lab("");
    yard.says("as bob qyard queue pause batch", 1, "only an operator or a manager");
    yard.ok("as otto qyard queue pause batch; as otto qyard queue resume batch");
    for command in ["queue create new", "queue set batch nice=1", "config set managers+=otto"] {
        yard.says(&format!("as otto qyard {command}"), 1, "only a manager");
    }
    let hook = yard
        .write_program("hook", &format!("echo $(id -un) $QYARD_USER $LD_PRELOAD > {}", yard.path("hooked").display()));
    for setting in [
        "queue set batch prologue",
        "queue create new Epilogue",
        "queue set batch shell",
        "config set mail.sendmail",
        "config set host.scratch",
    ] {
        yard.says(&format!("as mary qyard {setting}={hook}"), 1, "only root");
    }
    yard.ok(&format!("qyard queue set batch prologue={hook}; as bob qyard run --env LD_PRELOAD=x true"));
    assert_eq!(yard.read("hooked"), "root bob");
    yard.says("as mary qyard queue unset batch prologue", 1, "only root");
    yard.ok("(as bob qyard config export; echo '[queues.new]') | as mary qyard config apply -");
}

#[test]
#[ignore = "needs root"]
fn a_job_that_got_in_by_backfill_cannot_be_made_to_stay() {
    let yard = lab("--cpus 2");
    yard.ok(&format!("as alice qyard submit --time 1h {GATED}; as bob qyard submit --cpus 2 true; as carol qyard submit --time 1m {GATED}"));
    yard.reaches("3", "running");
    yard.says("as carol qyard modify 3 --time 9d", 1, "job 2 waits for the end of job 3");
    yard.ok("as otto qyard modify 3 --time 9d");
}

#[test]
#[ignore = "needs root"]
fn one_users_connections_leave_room_for_the_rest() {
    let yard = lab("");
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )
    .unwrap();
    let socket = yard.home.join("run/daemon.sock");
    let hoard = std::thread::spawn(move || {
        rustix::thread::set_thread_res_uid(None, rustix::fs::Uid::from_raw(61002), None).unwrap();
        (0..=qyard_model::limits::CONNECTIONS).map(|_| UnixStream::connect(&socket).unwrap()).collect::<Vec<_>>()
    });
    let (mut hoard, mut answer) = (hoard.join().unwrap(), String::new());
    hoard.pop().unwrap().read_to_string(&mut answer).unwrap();
    assert!(answer.contains("1024 connections"), "{answer}");
    yard.ok("as alice qyard run true");
    drop(hoard);
    until("he is served again", || yard.run("as bob qyard list").status.success());
}

#[test]
#[ignore = "needs root"]
fn output_of_an_absurd_size_harms_only_its_owner() {
    // tmpfs takes sparse files of any size.
    let yard =
        crate::lab::lab_after("mkdir -m 755 state; mkdir state/shepherds; mount -t tmpfs none state/shepherds", "");
    yard.ok(
        "as bob qyard submit truncate -s 5E /dev/stdout /dev/stderr; qyard wait 1 || true; as alice qyard run true",
    );
    yard.says("as bob qyard submit true", 1, "`qyard prune` makes room");
    yard.ok("as bob qyard prune 1; as bob qyard run true");
}
