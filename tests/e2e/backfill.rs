use serde_json::json;

use crate::yard::{GATED, Yard};

#[test]
fn a_short_job_passes_a_wide_one_that_it_cannot_delay() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit --time 1h {GATED}; qyard submit --cpus 2 true"));
    yard.ok("qyard submit true; qyard submit --time 2h true; qyard run --time 30m true");
    assert_eq!(["2", "3", "4"].map(|id| yard.blocker(id)), ["cpus", "reservation", "reservation"]);

    let (why, started) = (yard.json("qyard why 2 --json"), yard.show("1")["started_at"].clone());
    let [expected, started] =
        [&why["expected_start"], &started].map(|at| at.as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert_eq!((expected.duration_since(started).as_secs(), &why["position"]), (3600, &json!(1)));
    let told = yard.ok("qyard why 2; qyard why 4");
    for words in [
        "needs 2 CPUs, with 1 free",
        "after the end of job 1",
        "kept for job 2",
        "--time under 59m",
        "number 3 in line",
    ] {
        assert!(told.contains(words), "{told}");
    }
    yard.ok("touch gate; qyard wait --all");
}

#[test]
fn without_time_limits_a_wide_job_is_passed_only_on_what_it_leaves_over() {
    let yard = Yard::with_cpus(4);
    yard.ok(&format!(
        "qyard submit --cpus 2 {GATED}; qyard submit --cpus 3 true; qyard submit --array 1-99 sleep 1000"
    ));
    yard.reaches("3", "running");
    assert_eq!(yard.show("3")["tasks"]["running"], 1);
    yard.ok("touch gate; qyard wait 2");
}

#[test]
fn every_resource_is_booked_and_holds_up_only_those_who_need_it() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 8 --memory 1G --resource licence=2 --class fast");
    yard.ok(&format!("qyard submit --memory 600M --resource licence=1 --class fast {GATED}"));
    yard.ok("qyard submit --memory 600M true; qyard submit --resource licence=2 true; qyard submit --resource licence=1 true");
    yard.ok("qyard run --memory 400M true");
    assert_eq!(["1", "2", "3", "4"].map(|id| yard.blocker(id)), ["none", "memory", "resource", "reservation"]);
    assert!(yard.ok("qyard").contains("7 of 8 CPUs, 424 MiB of 1 GiB, 1 of 2 licence free"));
    yard.ok("qyard modify 2 --memory 100M; qyard wait 2; touch gate; qyard wait --all");

    yard.says("qyard submit --memory 2G true", 1, "--memory 1024M or less");
    yard.says("qyard submit --memory 2 true", 2, "2M or 2G");
    yard.says("qyard submit --resource licence=3 true", 1, "licence=2 or less");
    yard.says("qyard submit --resource license=1 true", 1, "resources are: licence");
    yard.says("qyard submit --class slow true", 1, "classes are: fast");
}

#[test]
fn why_names_what_is_not_about_resources_too() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit --hold true; qyard submit --after 1 true; qyard submit --at +1h true; qyard submit --array 1-2%1 {GATED}"));
    assert_eq!(["1", "2", "3", "4"].map(|id| yard.blocker(id)), ["hold", "dependency", "start_time", "at_once"]);
    assert!(yard.ok("qyard why 2").contains("release job 1 first"));
}

#[test]
fn gaps_are_filled_by_priority_whatever_else_is_held_up() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 4 --resource licence=1");
    yard.ok(&format!(
        "qyard submit --cpus 3 --time 1h {GATED}; qyard submit -p 9 --cpus 4 true; qyard submit -p 8 true"
    ));
    yard.ok("qyard submit --hold -p 1 --time 1m -c 'printf low >> order'");
    yard.ok("qyard submit --hold -p 5 --time 1m --resource licence=1 -c 'printf high >> order'");
    yard.ok("qyard release 4 5; qyard wait 4 5");
    assert_eq!(yard.read("order"), "highlow");
}

#[test]
fn a_stream_of_short_tasks_does_not_starve_a_wide_job_with_the_same_command() {
    let yard = Yard::with_cpus(2);
    yard.ok(&format!("qyard submit --time 1h {GATED}; qyard submit --cpus 2 true"));
    yard.ok("qyard submit --array 1-10000000%1 --time 1m true; qyard wait 3_50; touch gate; timeout 50 qyard wait 2");
}

#[test]
fn why_foretells_the_start_of_a_job_that_is_not_first() {
    let yard = Yard::with_cpus(1);
    yard.ok(&format!(
        "qyard submit --time 1h {GATED}; qyard submit --time 2h --array 1-2 true; qyard submit true; qyard submit true"
    ));
    yard.reaches("1", "running");
    let [expected, started] = [&yard.json("qyard why 3 --json")["expected_start"], &yard.show("1")["started_at"]]
        .map(|at| at.as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert_eq!(expected.duration_since(started).as_hours(), 5);
    assert_eq!(yard.json("qyard why 4 --json")["expected_start"], json!(null));
}

#[test]
fn a_job_behind_thousands_of_blocked_ones_still_starts() {
    let yard = Yard::new();
    yard.serve("qyard serve --cpus 2 --memory 100G --resource licence=1");
    yard.ok(&format!("qyard submit --resource licence=1 {GATED}"));
    let mut client =
        qyard_client::Client::new(std::os::unix::net::UnixStream::connect(yard.home.join("run/daemon.sock")).unwrap());
    for mebibytes in 100u64..2200 {
        let options = json!({ "folder": "/", "memory_bytes": mebibytes << 20u64, "resources": { "licence": 1 } });
        client
            .submit(&serde_json::from_value(json!({ "command": ["/bin/true"], "options": options })).unwrap())
            .unwrap();
    }
    yard.ok("timeout 50 qyard run true");
    assert_eq!(yard.json("qyard why 2101 --json")["position"], 2100);
    yard.ok("qyard cancel 10-2090; touch gate; qyard wait 2-9 2091-2101");
}

#[test]
fn nothing_is_kept_idle_for_the_end_of_a_suspended_job() {
    let yard = Yard::with_cpus(4);
    yard.ok(&format!("qyard submit {GATED}; qyard submit --cpus 4 true"));
    yard.reaches("1", "running");
    yard.ok("qyard suspend 1; timeout 50 qyard run true");
    assert!(yard.ok("qyard why 2").contains("suspended by job 1"));
}
