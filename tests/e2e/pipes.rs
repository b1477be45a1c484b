use crate::yard::{GATED, Yard, kill};

fn sorter(pipe: &str) -> Yard {
    let yard = Yard::with_cpus(4);
    yard.ok("qyard queue create small max.time=1h max.cpus=1 pipe-only=true; qyard queue create large max.time=1d default.cpus=2");
    yard.ok(&format!("qyard queue create auto destinations=small,large {pipe}"));
    yard
}

#[test]
fn a_job_goes_to_the_first_destination_that_admits_it() {
    let yard = sorter("");
    let ran = |options: &str| yard.ok(&format!("qyard run {options} -c 'echo $QYARD_QUEUE $QYARD_CPUS'"));
    assert_eq!(["-q auto", "-q auto --time 2h", "-q auto --cpus 3"].map(ran), ["small 1", "large 2", "large 3"]);
    yard.says("qyard submit -q small true", 1, "only through a pipe");
    yard.ok("qyard queue close small; qyard queue create outer destinations=auto");
    assert_eq!(ran("-q outer"), "large 2");
    assert!(yard.ok("qyard show last").contains("routed: from auto to large"));
    yard.says("qyard queue set auto destinations+=outer", 1, "loop");
    yard.says("qyard queue set auto nice=5", 1, "a pipe runs no jobs");
    yard.says("qyard queue set large check=true", 1, "only for a pipe");
}

#[test]
fn a_check_at_entry_refuses_what_no_destination_would_take() {
    let yard = sorter("check=true");
    yard.says("qyard submit -q auto --time 2d true", 1, "queue small allows 1h of time");
    yard.says("qyard submit -q auto --time 2d true", 1, "queue large allows 1d of time");
    yard.ok("qyard run -q auto --time 1d true");
}

#[test]
fn a_refused_job_waits_and_goes_on_when_there_is_room() {
    let yard = sorter("retry-every=1h");
    yard.ok(&format!("qyard queue set small total.jobs=1; qyard queue close large; qyard submit -q auto {GATED}"));
    yard.ok("qyard submit -q auto true; qyard submit -q auto --time 2h true; qyard submit -q auto --time 9d true");
    kill(yard.daemon_pid());
    assert_eq!((yard.standing("2"), yard.blocker("2")), ("routing".into(), "routing".into()));
    assert!(yard.ok("qyard why 2").contains("(queue large is closed); it is tried again in"));
    yard.ok("touch gate; qyard wait 2; qyard queue open large; qyard wait 3; qyard modify 4 --time 1m; qyard wait 4");
}

#[test]
fn a_job_that_outlives_the_lifetime_fails_and_its_owner_is_told_why() {
    let yard = sorter("retry-every=100ms lifetime=1s");
    let sendmail =
        yard.write_program("sendmail", &format!("cat > {0}.new; mv {0}.new {0}", yard.path("mail").display()));
    yard.ok(&format!("qyard config set mail.sendmail={sendmail}; qyard submit -q auto --time 2d true"));
    let job = yard.finish("1");
    assert!(
        job["reason"] == "unroutable" && job["message"].as_str().unwrap().contains("queue large allows 1d"),
        "{job}"
    );
    crate::yard::until("the mail is sent", || yard.path("mail").exists());
    assert!(yard.read("mail").contains("no destination of its pipe queue took it"));
    yard.ok("qyard queue set large max.time=2d; qyard retry 1; qyard wait 1");
}

#[test]
fn a_pipe_can_keep_a_job_until_its_start_time() {
    let yard = sorter("");
    yard.ok(
        "qyard submit -q auto --at +1h true; qyard queue set auto stay-wait=true; qyard submit -q auto --at +1h true",
    );
    assert_eq!(["1", "2"].map(|id| yard.show(id)["queue"].to_string()), ["\"small\"", "\"auto\""]);
    assert_eq!(yard.standing("2"), "waiting start_time");
    yard.ok("qyard queue close small; qyard modify 2 --at +1s; qyard wait 2");
    assert_eq!(yard.show("2")["queue"], "large");
}
