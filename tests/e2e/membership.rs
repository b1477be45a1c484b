//! Joining and leaving, certificates and roles, and whose user is whose.

use std::io::{Read, Write};

use crate::hosts::Hosts;
use crate::lab::lab;
use crate::yard::{GATED, Yard, until};

#[test]
fn no_port_is_open_until_someone_asks() {
    let yard = Yard::new();
    yard.serve("qyard serve --name alone --listen 127.0.0.1:0");
    let sockets = format!(
        "ls -l /proc/{}/fd | grep -o 'socket:.[0-9]*' | tr -dc '0-9\\n' | grep -cwf - /proc/net/tcp || true",
        yard.daemon_pid()
    );
    assert_eq!((yard.ok(&sockets), yard.json("qyard hosts --json")[0]["name"].clone()), ("0".into(), "alone".into()));
    yard.says("qyard cluster invite", 1, "`qyard cluster init`");
    yard.ok("qyard cluster init");
    assert_eq!(yard.ok(&sockets), "1");
    yard.says("qyard cluster init", 1, "is the head");
    yard.ok("qyard cluster leave");
    until("it is closed", || yard.ok(&sockets) == "0");
    assert_eq!(yard.ok("qyard run -c 'echo $QYARD_QUEUE'"), "batch");
}

#[test]
fn a_token_works_once_and_only_in_time() {
    let hosts = Hosts::new("", &[]);
    ["b", "c"].iter().for_each(|name| hosts.start(name, "qyard serve --name b"));
    hosts.ok("qyard cluster invite > token; qyard cluster invite --expires 1s --json > brief; fold -w 40 token | sed 's/$/\\r/' | on b qyard cluster join -");
    hosts.says("on c qyard cluster join --name c $(cat token)", 1, "has been used");
    hosts.logs("a", "refused a request from 127.0.0.1: the token has been used");
    hosts.says("on c qyard cluster join $(head -c 70 token)", 1, "not a whole token");
    let brief = hosts.json("cat brief");
    until("it has expired", || jiff::Timestamp::now() > brief["expires_at"].as_str().unwrap().parse().unwrap());
    hosts.says(&format!("on c qyard cluster join --name c {}", brief["token"]), 1, "expired");
    hosts.says("qyard cluster invite > token; on c qyard cluster join $(cat token)", 1, "has a host b");
    hosts.ok("on c qyard cluster join --name c $(cat token)");
    assert_eq!(hosts.ok("qyard run --class c -c 'echo $QYARD_HOST'"), "c");
}

#[test]
fn a_host_leaves_when_its_jobs_are_done_and_keeps_its_own() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 2"]);
    hosts.ok(&format!("on b qyard submit -q batch true; qyard submit {GATED}"));
    hosts.reaches("1", "running");
    hosts.says("on b qyard cluster leave", 1, "unfinished jobs");
    hosts.says("qyard host forget b", 1, "has jobs");
    hosts.says("qyard cluster leave", 1, "other hosts");
    hosts.ok("touch gate; qyard wait 1");
    until("it has left", || hosts.run("on b qyard cluster leave").status.success());
    assert!(hosts.host("b").is_null());
    assert_eq!((hosts.show("1")["host"].clone(), hosts.ok("on b qyard submit true")), ("b".into(), "2".into()));
}

#[test]
fn a_forgotten_hosts_certificate_is_refused() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1", "--cpus 1"]);
    hosts.ok("on b qyard --host c run true; qyard host forget b");
    hosts.says("on b qyard submit true", 1, "revoked");
    hosts.logs("a", "host b is not in the cluster");
    until("the others refuse it too", || !hosts.run("on b qyard --host c list").status.success());
    hosts.logs("c", "revoked");
    hosts.ok("on b qyard cluster leave");
    hosts.join("b");
    hosts.ok("on b qyard hosts");
}

#[test]
fn a_forgotten_host_ends_what_it_runs_and_starts_nothing_more() {
    let hosts = Hosts::new("--cpus 0", &["--cpus 1"]);
    hosts.ok("qyard queue create pipe destinations=batch@b; qyard submit -q pipe -c 'echo $$ > pid; sleep 600'; qyard submit -q pipe touch ran");
    let pid = hosts.pid_in("pid");
    hosts.reaches("2", "queued");

    hosts.kill("b");
    hosts.ok("qyard host forget b");
    hosts.start("b", "qyard serve --name b --cpus 2");
    until("it is ended", || crate::yard::process_state(pid).is_none());
    hosts.ok("on b qyard run -q batch true; [ ! -e ran ]; on b qyard cluster leave");
}

#[test]
fn certificates_are_renewed_and_an_expired_one_is_refused() {
    let hosts = Hosts::new("--cpus 0", &[]);
    hosts.ok("qyard config set cluster.certificate-life=6s");
    hosts.start("b", "qyard serve --name b");
    hosts.join("b");
    let ends_at = || -> jiff::Timestamp {
        hosts.json("on b qyard daemon status --json")["cluster"]["certificate_ends_at"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    };
    let has_passed = |end: jiff::Timestamp| jiff::Timestamp::now().as_second() > end.as_second() + 1;
    let first = ends_at();
    until("the first has expired", || has_passed(first));
    hosts.ok("on b qyard run true");
    let last = ends_at() + std::time::Duration::from_secs(2);
    hosts.kill("b");
    until("the last has expired", || has_passed(last));
    hosts.says("on b qyard submit true", 1, "Expired");
    hosts.logs("a", "expired");
    assert_eq!(hosts.host("b")["state"], "unreachable");
}

#[test]
fn strangers_are_refused_and_logged() {
    let (hosts, other) = (Hosts::new("", &["--cpus 1"]), Hosts::new("", &[]));
    let address = hosts.host("a")["address"].as_str().unwrap().to_owned();
    std::net::TcpStream::connect(&address).unwrap().write_all(b"GET /v1/hosts HTTP/1.1\r\n\r\n").unwrap();
    hosts.logs("a", "refused a connection from 127.0.0.1");
    let idle: Vec<_> = (0..300).map(|_| std::net::TcpStream::connect(&address).unwrap()).collect();
    hosts.ok("on b qyard hosts");
    drop(idle);
    // The token pins its own head.
    other.start("b", "qyard serve --name b");
    other.says(&format!("on b qyard cluster join $(qyard cluster invite --address {address})"), 1, "certificate");
    hosts.ok("qyard run true");
}

#[test]
fn a_user_cannot_have_their_host_speak_for_them_as_a_host() {
    let hosts = Hosts::new("", &[""]);
    let mut socket = std::os::unix::net::UnixStream::connect(hosts.path("state-b/run/daemon.sock")).unwrap();
    let request = "POST /peer/leave HTTP/1.1\r\nqyard-host: a\r\nconnection: close\r\ncontent-length: 4\r\n\r\ntrue";
    let mut answer = String::new();
    socket.write_all(request.as_bytes()).and_then(|()| socket.read_to_string(&mut answer)).unwrap();
    assert!(answer.starts_with("HTTP/1.1 403") && hosts.host("b")["state"] == "up", "{answer}");
}

#[test]
fn a_host_with_unfinished_jobs_joins_only_when_told_to() {
    let hosts = Hosts::new("", &[]);
    hosts.start("b", "qyard serve --name b");
    hosts.says(
        "on b qyard submit --hold true; qyard cluster invite > token; on b qyard cluster join $(cat token)",
        1,
        "--force",
    );
    hosts.ok("on b qyard cluster join --force $(cat token); qyard release 1.b; qyard wait 1.b");
}

#[test]
fn a_host_that_only_executes_cannot_submit() {
    let hosts = Hosts::new("--cpus 0", &[]);
    hosts.start("b", "qyard serve --name b");
    hosts.ok("on b qyard cluster join $(qyard cluster invite --role execute)");
    assert_eq!(hosts.ok("qyard run echo ran"), "ran");
    for command in ["submit true", "cancel 1", "logs 1", "cluster invite"] {
        hosts.says(&format!("on b qyard {command}"), 1, "only runs jobs");
    }
    hosts.ok(
        "qyard config set host.cpus=1; on b qyard queue create out destinations=batch@a; on b qyard submit -q out true",
    );
    hosts.explains("1.b", "host a is out of contact");
}

/// On `b`, bob has another id, carol is called caroline, and dave exists.
fn two_labs() -> Hosts {
    let hosts = Hosts::around(lab("--name a --cpus 0"));
    hosts.ok("sed 's/^bob:x:61002/bob:x:61012/; s/^carol:/caroline:/' passwd > passwd-b; chmod 777 bob");
    hosts.write_program(
        "bin/serve-b",
        "mount --bind passwd-b /etc/passwd && mount --bind group /etc/group && exec qyard serve --shared --name b",
    );
    hosts.start("b", "unshare --mount serve-b");
    hosts.join("b");
    hosts
}

#[test]
#[ignore = "needs root"]
fn users_are_mapped_by_name_by_id_or_by_table() {
    let hosts = two_labs();
    let who = "qyard submit -c 'echo $(id -un) $(id -gn)'";
    assert_eq!(hosts.output_of(&format!("IN_GROUP=62002 as alice {who}")), "alice chips");
    for (user, why) in [
        ("as bob", "that name has the id 61012 here, and 61002 there"),
        ("as carol", "no user of that name"),
        ("", "never taken on trust"),
    ] {
        hosts.explains(&hosts.ok(&format!("{user} {who}")), why);
    }
    hosts.ok("on b qyard config set map.users=bob@a:bob map.mode=id; qyard wait 2 3");
    assert_eq!(hosts.ok("qyard logs 2; qyard logs 3"), "bob chem\ncaroline chips");
    hosts.ok("on b qyard config set map.mode=table map.groups=chem@*:chips");
    hosts.explains(&hosts.ok(&format!("as alice {who}")), "its table has no entry");
    assert_eq!(
        hosts.ok("on b qyard config set map.users+=61001@*:alice >&2; qyard wait 5; qyard logs 5"),
        "alice chips"
    );
}

#[test]
#[ignore = "needs root"]
fn a_user_has_the_same_rights_from_any_host() {
    let hosts = two_labs();
    assert_eq!(hosts.ok("on b as alice qyard run -o secret echo hidden; on b as alice qyard logs 1"), "hidden");
    assert_eq!(hosts.show("1")["user"], "alice");
    hosts.says("on b as otto qyard logs 1", 1, "another user's");
    hosts.says("on b qyard submit true", 1, "never taken on trust");
    ["cancel 1", "wait --all"]
        .iter()
        .for_each(|command| hosts.says(&format!("on b qyard {command}"), 1, "never taken on trust"));
    assert_eq!(hosts.json("on b qyard show 1 --json")["private"], true);
    hosts.says("on b as alice qyard host drain b", 1, "only an operator");
    hosts.says("as mary qyard cluster invite", 1, "only root");
    hosts.says("as mary qyard config set map.users=mary@b:root", 1, "only root");
    hosts.ok("on b as otto qyard host drain b");
    hosts.start("c", "qyard serve --name c");
    hosts.says("on c qyard cluster join $(qyard cluster invite)", 1, "shared daemons");
}
