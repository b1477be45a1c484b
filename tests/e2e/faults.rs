use crate::yard::{GATED, Yard, kill, process_state, until};

#[test]
fn failing_commits_refuse_new_work_lose_no_result_and_heal() {
    let yard = Yard::new();
    yard.serve(&format!("{} qyard serve --cpus 1", yard.faulty_disk()));
    yard.ok("qyard submit -c 'echo $$ > job; until [ -e gate ]; do sleep 0.01; done; exit 5'; qyard submit -c 'echo once >> ran'");
    yard.reaches("1", "running");
    let (daemon, job) = (yard.daemon_pid(), yard.pid_in("job"));
    yard.write("full", "");
    yard.says("qyard submit touch refused", 1, "disk is full");
    yard.open_gate();
    until("the job has ended", || process_state(job).is_none());
    assert_eq!(yard.standing("2"), "queued");

    yard.ok("rm full");
    until("the queue moves again by itself", || yard.read("ran") == "once");
    assert_eq!(yard.show("1")["exit_code"], 5);
    assert_eq!(yard.output_of("qyard submit echo healed"), "healed");
    assert!(yard.daemon_pid() == daemon && !yard.path("refused").exists() && yard.read("ran") == "once");
}

#[test]
#[ignore = "needs root"]
fn a_job_that_fills_a_real_disk_can_be_cancelled_and_pruned() {
    struct Mounted<'a>(&'a Yard);
    impl Drop for Mounted<'_> {
        fn drop(&mut self) {
            self.0.run("qyard cancel --all; qyard daemon stop; umount --lazy state; rmdir state");
        }
    }
    let yard = Yard::new();
    yard.ok("mkdir state; mount -t tmpfs -o size=8m tmpfs state");
    let _mounted = Mounted(&yard);
    yard.serve("qyard serve --cpus 1");
    yard.ok("qyard submit -c 'until [ -e gate ]; do sleep 0.01; done; yes; echo $$ > full; sleep 1000'; qyard submit --array 1-50 echo whole; touch gate");
    yard.pid_in("full");
    until("the daemon has noticed", || yard.ok("qyard daemon status").contains("is full"));
    yard.says("qyard submit true", 1, "is full");
    yard.says("qyard cancel 1; qyard wait 1", 1, "cancelled");
    // Were it started now, the array would only fail.
    yard.ok("qyard daemon stop");
    assert_eq!(yard.standing("2"), "queued");
    yard.ok("qyard prune 1; qyard wait 2");
    assert_eq!(yard.ok("qyard logs 2").lines().count(), 50);
}

#[test]
fn damaged_records_are_set_aside_and_the_rest_runs() {
    let yard = Yard::with_cpus(0);
    yard.ok(
        "for n in {1..7}; do N=$n qyard submit --array 1-2 true; done; qyard submit --after 1 true; qyard daemon stop",
    );
    yard.edit_store(
        "UPDATE jobs SET state = 'nonsense' WHERE id = 1;
         DELETE FROM spans WHERE job = 2;
         UPDATE spans SET first = 9 WHERE job = 3;
         UPDATE specs SET spec = substr(spec, 1, 20) WHERE job = 4;
         DELETE FROM specs WHERE job = 5;
         UPDATE blobs SET content = x'00' WHERE id = (SELECT environment FROM specs WHERE job = 6);",
    );
    yard.serve("qyard serve --cpus 1");
    yard.ok("qyard wait 7");
    for id in 1..=6 {
        assert_eq!(yard.standing(&id.to_string()), "failed damaged");
        assert!(yard.read("state/log/daemon.log").contains(&format!("job {id} is set aside")));
    }
    assert_eq!(yard.standing("8"), "cancelled dependency_failed");
    assert_eq!(yard.json("qyard prune --all --json")["jobs"], 8);
}

#[test]
fn a_damaged_page_costs_only_the_jobs_on_it() {
    let yard = Yard::with_cpus(0);
    yard.ok("for n in {1..200}; do qyard submit --name job-$n-of-many true; done; qyard daemon stop");
    // This also empties the log into the file.
    yard.edit_store("VACUUM");
    let path = yard.home.join("store/qyard.db");
    let mut file = std::fs::read(&path).unwrap();
    let wanted = b"job-100-of-manytrue";
    file.chunks_mut(4096).find(|page| page.windows(wanted.len()).any(|bytes| bytes == wanted)).unwrap().fill(0xA5);
    std::fs::write(path, file).unwrap();

    yard.serve("qyard serve --cpus 2");
    yard.ok("qyard wait 1 200");
    assert!((130..200).contains(&yard.json("qyard list --all --json").as_array().unwrap().len()));
    assert!(yard.home.join("store/qyard.db.damaged").exists());
    assert_eq!(yard.ok("qyard submit true"), "201");
}

#[test]
fn a_damaged_journal_never_makes_a_job_run_again() {
    let yard = Yard::with_cpus(1);
    yard.ok(&format!("qyard submit -c 'echo $PPID > shepherd; echo once >> ran; until [ -e gate ]; do sleep 0.01; done'; qyard submit {GATED}"));
    let shepherd = yard.pid_in("shepherd");
    kill(yard.daemon_pid());
    yard.open_gate();
    until("the shepherd has left", || process_state(shepherd).is_none());
    yard.ok("truncate -s 300 state/shepherds/*.journal; qyard wait 2");
    assert_eq!((yard.standing("1").as_str(), yard.read("ran").as_str()), ("failed shepherd_lost", "once"));
}

#[test]
fn a_host_that_cannot_start_jobs_keeps_them_queued() {
    let yard = Yard::with_cpus(1);
    yard.ok("rmdir state/shepherds; qyard submit true");
    until("the daemon says so", || yard.ok("qyard daemon status").contains("cannot start jobs"));
    assert_eq!(yard.standing("1"), "queued");
    yard.ok("mkdir state/shepherds; qyard wait 1");
}

#[test]
fn a_damaged_job_is_never_taken_for_a_success_and_stops_no_other() {
    let yard = Yard::with_cpus(2);
    yard.ok("qyard submit --hold --array 1-10 false; qyard release 1_1-3");
    yard.ok("qyard submit --hold true; qyard submit --after 2 true");
    yard.run("qyard submit true; qyard submit false; qyard submit test -e fixed; qyard wait 1_1-3 4-6");
    yard.ok("qyard daemon stop; touch fixed");
    yard.edit_store(
        "UPDATE spans SET place = 'nowhere' WHERE job = 1;
         UPDATE jobs SET owner = -1, queue = -1 WHERE id = 2;
         UPDATE jobs SET cpus = -1 WHERE id = 4;
         UPDATE endings SET ended_from = 'nowhere' WHERE job = 5;",
    );
    yard.says("qyard retry 1", 1, "damaged");
    for id in ["1", "1_5", "2", "3", "4"] {
        assert_eq!(yard.run(&format!("qyard wait {id}")).status.code(), Some(1), "job {id}");
    }
    yard.ok("qyard retry 5-6; qyard wait 6");
    assert_eq!(yard.json("qyard prune --all --json")["jobs"], 6);
}

#[test]
fn a_damaged_page_of_history_is_mended_when_it_is_met() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard run true; qyard submit {GATED}; qyard daemon stop"));
    let path = yard.home.join("store/qyard.db");
    yard.edit_store("VACUUM");
    let query = "SELECT rootpage FROM sqlite_schema WHERE name = 'events'";
    let page: u32 = rusqlite::Connection::open(&path).unwrap().query_row(query, [], |row| row.get(0)).unwrap();
    let mut file = std::fs::read(&path).unwrap();
    file.chunks_mut(4096).nth(page as usize - 1).unwrap().fill(0);
    std::fs::write(path, file).unwrap();
    until("the store is whole again", || yard.run("qyard show 1").status.success());
    yard.ok("touch gate; qyard wait --all");
}

#[test]
fn a_job_is_still_steered_after_its_sockets_and_the_boot_id_were_lost() {
    let yard = Yard::with_cpus(1);
    yard.ok("qyard submit sleep 1000");
    yard.reaches("1", "running");
    yard.ok("qyard daemon stop; rm state/run/*.sock");
    yard.edit_store("DELETE FROM meta");
    yard.ok("qyard cancel 1");
    assert_eq!(yard.finish("1")["signal"], 15);
}
