//! What a daemon refuses from the network, tried with a TLS client that sends what qyard itself never would.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use qyard_model::custody::{Cause, More, ToHome, ToHost};
use qyard_model::{Bytes, JobId, ShepherdId, Tasks, limits};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, TrustAnchor};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::hosts::Hosts;
use crate::yard::{GATED, until};

const HTTP: &[u8] = b"http/1.1";
const CUSTODY: &[u8] = b"qyard-custody/1";
const REFUSED_REQUEST: &str = "refused a request from 127.0.0.1";
const LANE: ShepherdId = ShepherdId(ShepherdId::LAST_LOCAL.0 + 1);
const BACKWARDS: Tasks = Tasks { first: 5, last: 1 };
/// Under the limit for silence, so that a connection which was only left to die does not pass for a refused one.
const PATIENCE: Duration = Duration::from_secs(8);

#[allow(deprecated, reason = "it is the one that the daemon has")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// What a member has stored about its place in the cluster.
struct Papers(Value);

impl Papers {
    /// Stops the member, so that the test can stand in for it.
    fn take(hosts: &Hosts, name: &str) -> Self {
        hosts.ok(&format!("on {name} qyard daemon stop"));
        let store = rusqlite::Connection::open(hosts.path(&format!("state-{name}/store/qyard.db"))).unwrap();
        let record: String =
            store.query_row("SELECT value FROM meta WHERE key = 'cluster'", [], |row| row.get(0)).unwrap();
        Self(serde_json::from_str::<Value>(&record).unwrap()["joined"].take())
    }

    fn bytes(&self, pointer: &str) -> Vec<u8> {
        serde_json::from_value::<Bytes>(self.0.pointer(pointer).unwrap().clone()).unwrap().0
    }

    fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.bytes("/certificate/der").into()]
    }

    fn key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.bytes("/key").into())
    }

    /// A member knows only the authority's key, so the DER around that and its name is spelt out.
    fn roots(&self) -> RootCertStore {
        let common_name = b"\x31\x16\x30\x14\x06\x03\x55\x04\x03\x0c\x0dqyard cluster";
        let ed25519_key = [&b"\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00"[..], &self.bytes("/authority")].concat();
        RootCertStore::from_iter([TrustAnchor {
            subject: common_name[..].into(),
            subject_public_key_info: ed25519_key.into(),
            name_constraints: None,
        }])
    }

    /// The id of a host, and where it listens.
    fn find(&self, name: &str) -> (&str, &str) {
        let members = self.0["roster"]["members"].as_object().unwrap();
        let (id, member) = members.iter().find(|(_, member)| member["name"] == name).unwrap();
        (id, member["address"].as_str().unwrap())
    }

    /// Calls a host of this member's cluster, and shows it the certificate in `shown`.
    fn call(&self, name: &str, shown: Option<&Papers>, protocol: &[u8]) -> impl Read + Write + use<> {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let builder = builder.with_root_certificates(self.roots());
        let mut config = match shown {
            Some(papers) => builder.with_client_auth_cert(papers.chain(), papers.key()).unwrap(),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        let (id, address) = self.find(name);
        let session = ClientConnection::new(config.into(), format!("h{id}.qyard").try_into().unwrap()).unwrap();
        StreamOwned::new(session, impatient(TcpStream::connect(address).unwrap()))
    }

    fn call_head(&self, protocol: &[u8]) -> impl Read + Write + use<> {
        self.call("a", Some(self), protocol)
    }

    /// Takes the next custody channel that is opened to this member.
    fn answer(&self, port: &TcpListener) -> impl Read + Write + use<> {
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_no_client_auth().with_single_cert(self.chain(), self.key()).unwrap();
        config.alpn_protocols = vec![CUSTODY.into()];
        port.set_nonblocking(true).unwrap();
        let mut caller = None;
        until("the head calls", || {
            caller = port.accept().ok();
            caller.is_some()
        });
        StreamOwned::new(ServerConnection::new(config.into()).unwrap(), impatient(caller.unwrap().0))
    }
}

fn impatient(tcp: TcpStream) -> TcpStream {
    tcp.set_read_timeout(Some(PATIENCE)).and(tcp.set_write_timeout(Some(PATIENCE))).unwrap();
    tcp
}

/// All that the daemon says until it hangs up, which it must, and then how the connection ended.
#[track_caller]
fn exchange(mut connection: impl Read + Write, sent: impl AsRef<[u8]>) -> String {
    // It may hang up before all is sent.
    let _ = connection.write_all(sent.as_ref()).and_then(|()| connection.flush());
    let mut heard = Vec::new();
    let failure = connection.read_to_end(&mut heard).err();
    assert_ne!(failure.as_ref().map(|error| error.kind()), Some(ErrorKind::WouldBlock), "the daemon did not hang up");
    String::from_utf8_lossy(&heard).into_owned() + &failure.map(|error| error.to_string()).unwrap_or_default()
}

fn announcing(method_and_target: &str, bytes: usize) -> String {
    format!("{method_and_target} HTTP/1.1\r\nhost: qyard\r\nconnection: close\r\ncontent-length: {bytes}\r\n\r\n")
}

fn request(method_and_target: &str, body: &str) -> String {
    announcing(method_and_target, body.len()) + body
}

fn line(message: impl serde::Serialize) -> Vec<u8> {
    format!("{}\n", json!({"Message": message})).into()
}

/// The head must log the words anew during `attempt`, or soon after it.
#[track_caller]
fn logged<T>(hosts: &Hosts, words: &str, attempt: impl FnOnce() -> T) -> T {
    let count = || hosts.read("state/log/daemon.log").matches(words).count();
    let (before, result) = (count(), attempt());
    until(&format!("the head logs `{words}`"), || count() > before);
    result
}

#[track_caller]
fn assert_has(answer: &str, words: &str) {
    assert!(answer.contains(words), "`{words}` is not in: {answer}");
}

/// A cluster whose member `b` has been stopped for its papers.
struct Scene {
    hosts: Hosts,
    b: Papers,
    head_pid: u32,
}

impl Scene {
    fn new() -> Self {
        Self::of(Hosts::new("--cpus 1", &["--cpus 1"]))
    }

    fn of(hosts: Hosts) -> Self {
        Self { b: Papers::take(&hosts, "b"), head_pid: hosts.daemon_pid(), hosts }
    }

    #[track_caller]
    fn assert_unharmed(&self) {
        self.hosts.ok("on b qyard --host b list");
        for name in ["a", "b"] {
            assert_eq!(self.hosts.ok(&format!("timeout 60 qyard run --class {name} -c 'echo $QYARD_HOST'")), name);
        }
        // Any command would have replaced a head that had crashed.
        assert_eq!(self.hosts.daemon_pid(), self.head_pid);
    }
}

#[test]
fn a_certificate_from_another_cluster_is_refused() {
    let (scene, foreign) = (Scene::new(), Scene::new().b);
    let Scene { hosts, b, .. } = &scene;
    for protocol in [HTTP, CUSTODY] {
        let answer = logged(hosts, "invalid peer certificate", || {
            exchange(b.call("a", Some(&foreign), protocol), request("GET /v1/hosts", ""))
        });
        assert!(answer.starts_with("received fatal alert"), "{answer}");
    }
    scene.assert_unharmed();
}

#[test]
fn without_a_certificate_one_can_only_ask_to_join() {
    let scene = Scene::of(Hosts::new("--cpus 1", &["--cpus 1", "--cpus 0"]));
    let Scene { hosts, b, .. } = &scene;
    let gets = "daemon config queues hosts jobs/1 jobs/1/tasks jobs/1/output jobs/1/why";
    let posts = "daemon/stop config jobs list control prune wait cluster invitations hosts";
    let of_peers = "check-in leave transfer errand why output";
    for (start, ends) in [("GET /v1", gets), ("POST /v1", posts), ("POST /peer", of_peers)] {
        for end in ends.split(' ') {
            let answer = logged(hosts, "it has shown no certificate", || {
                exchange(b.call("a", None, HTTP), request(&format!("{start}/{end}"), ""))
            });
            assert_has(&answer, "403 Forbidden");
        }
    }
    let answer = logged(hosts, "it has shown no certificate", || exchange(b.call("a", None, CUSTODY), ""));
    assert!(!answer.contains("Hello"), "{answer}");

    // Only the head lets hosts in, so to a member one cannot even say that.
    let c = Papers::take(hosts, "c");
    hosts.ok("on c qyard hosts");
    hosts.becomes("c", "up");
    assert_has(&exchange(c.call("c", None, HTTP), request("POST /peer/join", "{}")), "CertificateRequired");
    hosts.logs("c", "refused a connection from 127.0.0.1");
    scene.assert_unharmed();
}

#[test]
fn a_stranger_who_asks_for_what_does_not_exist_is_logged_too() {
    let scene = Scene::new();
    for asked in ["GET /", "DELETE /v1/jobs"] {
        let answer =
            logged(&scene.hosts, REFUSED_REQUEST, || exchange(scene.b.call("a", None, HTTP), request(asked, "")));
        assert_has(&answer, "HTTP/1.1 40");
    }
    scene.assert_unharmed();
}

#[test]
fn a_bad_line_from_a_home_ends_its_channel() {
    let scene = Scene::new();
    let Scene { hosts, b, .. } = &scene;
    let inquiry = |tasks| line(ToHost::Inquire { lane: LANE, tasks: vec![tasks], recall: false });
    // A sound line is answered, so what follows is refused for its content alone.
    let mut channel = b.call_head(CUSTODY);
    channel.write_all(&inquiry(Tasks::one(0))).unwrap();
    assert!(BufReader::new(channel).lines().any(|heard| heard.unwrap().contains("NeverHad")));

    let more = More { lane: LANE, job: JobId(1), follows: 0, tasks: Tasks::one(0), attempt: 1, lines: None };
    let more = |changed: fn(More) -> More| line(ToHost::More(changed(more.clone()).into()));
    for (sent, why) in [
        (b"not JSON\n".to_vec(), "expected"),
        (line("Explode"), "unknown variant"),
        (vec![b' '; limits::MESSAGE_BYTES + 1], "it is over the limit"),
        (inquiry(BACKWARDS), "it has impossible values"),
        (inquiry(Tasks::one(u32::MAX)), "it has impossible values"),
        (more(|sound| More { attempt: 0, ..sound }), "it has impossible values"),
        (more(|sound| More { lane: ShepherdId(1), ..sound }), "it has impossible values"),
    ] {
        logged(hosts, &format!("from host b has ended: refused a message: {why}"), || {
            exchange(b.call_head(CUSTODY), sent)
        });
    }
    scene.assert_unharmed();
}

#[test]
fn a_bad_line_from_a_host_ends_its_channel() {
    let scene = Scene::new();
    let Scene { hosts, b, .. } = &scene;
    let port = TcpListener::bind(b.find("b").1).unwrap();
    for (sent, why) in [
        (b"not JSON\n".to_vec(), "expected"),
        (vec![b' '; (4 << 20) + 1], "it is over the limit"),
        (line(ToHome::Returned { lane: LANE, tasks: vec![BACKWARDS], cause: Cause::Lost }), "it has impossible values"),
    ] {
        logged(hosts, &format!("lost host b: refused a message: {why}"), || exchange(b.answer(&port), sent));
    }
    drop(port);
    scene.assert_unharmed();
}

#[test]
fn a_malformed_or_oversized_body_is_refused() {
    let scene = Scene::new();
    let Scene { hosts, b, .. } = &scene;
    let unannounced =
        "POST /peer/join HTTP/1.1\r\nhost: qyard\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n";
    for (shown, sent, why) in [
        (None, request("POST /peer/join", "{\"secret\":"), "cannot read the request"),
        (None, announcing("POST /peer/join", 1 << 20), "over the limit"),
        (None, format!("{unannounced}2000\r\n{}\r\n0\r\n\r\n", " ".repeat(0x2000)), "length limit exceeded"),
        (Some(b), request("POST /peer/check-in", "[]"), "cannot read the request"),
        (Some(b), announcing("POST /peer/check-in", limits::COMMAND_REQUEST_BYTES + 1), "over the limit"),
    ] {
        let answer = logged(hosts, REFUSED_REQUEST, || exchange(b.call("a", shown, HTTP), sent));
        assert_has(&answer, "400 Bad Request");
        assert_has(&answer, why);
    }
    scene.assert_unharmed();
}

#[test]
fn a_malformed_or_oversized_request_head_is_refused() {
    let scene = Scene::new();
    let Scene { hosts, b, .. } = &scene;
    for sent in ["\0 is no method\r\n\r\n".into(), request("POST /peer/transfer?job=none", "")] {
        assert_has(&logged(hosts, REFUSED_REQUEST, || exchange(b.call_head(HTTP), sent)), "400 Bad Request");
    }
    let padded = format!("GET /v1/hosts HTTP/1.1\r\npadding: {}\r\n\r\n", "x".repeat(1 << 20));
    let answer = logged(hosts, REFUSED_REQUEST, || exchange(b.call_head(HTTP), padded));
    // Closed with the rest unread, the connection may lose the answer.
    assert!(answer.starts_with("HTTP/1.1 431") || !answer.starts_with("HTTP"), "{answer}");
    scene.assert_unharmed();
}

#[test]
fn a_host_that_only_executes_cannot_open_a_custody_channel() {
    let hosts = Hosts::new("--cpus 1", &[]);
    hosts.start("b", "qyard serve --name b --cpus 1");
    hosts.ok("on b qyard cluster join --listen 127.0.0.1:0 $(qyard cluster invite --role execute)");
    let scene = Scene::of(hosts);
    let answer = logged(&scene.hosts, "host b only runs jobs", || exchange(scene.b.call_head(CUSTODY), ""));
    assert!(!answer.contains("Hello"), "{answer}");
    scene.assert_unharmed();
}

#[test]
fn a_host_cannot_deliver_output_for_a_task_that_it_does_not_have() {
    let scene = Scene::of(Hosts::new("--cpus 1", &["--cpus 1", "--cpus 1"]));
    let Scene { hosts, b, .. } = &scene;
    hosts.ok("qyard run --class c echo genuine; qyard submit --hold -o named true");
    hosts.ok(&format!("qyard submit --class c -o named {GATED}"));
    hosts.reaches("3", "running");
    // With a right seal, so that nothing else is wrong with it.
    let mut forged = Vec::new();
    let mut sealer = qyard_host::seal::Sealer::new(&mut forged);
    sealer.write_all(b"forged").and_then(|()| sealer.finish()).unwrap();
    // One has ended on another host, one is nowhere yet, and one runs on another host.
    for (job, item) in [(1, "Kept"), (1, "Apology"), (2, "Named"), (3, "Named"), (3, "Kept"), (3, "StagedOut")] {
        let target = format!("POST /peer/transfer?job={job}&position=0&attempt=1&item={item}");
        let sent = [announcing(&target, forged.len()).as_bytes(), &forged].concat();
        let why = format!("host b does not have that task of job {job}");
        let answer = logged(hosts, &why, || exchange(b.call_head(HTTP), sent));
        assert_has(&answer, "403 Forbidden");
    }
    assert_eq!(hosts.ok("touch gate; qyard wait 3; qyard logs 1; qyard logs 3; cat named"), "genuine");
    scene.assert_unharmed();
}
