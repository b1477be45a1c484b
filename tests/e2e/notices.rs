use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use crate::yard::{GATED, Yard, kill, until};

/// An SMTP server that answers each RCPT with the next of `verdicts`, and then takes everything.
fn mail_server(yard: &Yard, verdicts: &'static [&'static str]) -> Receiver<String> {
    let (listener, (inbox, mail)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    yard.ok(&format!("qyard config set mail.smtp=smtp://{} mail.domain=example.org", listener.local_addr().unwrap()));
    let mut verdicts = verdicts.iter().copied();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (mut lines, mut heard) = (BufReader::new(&stream).lines().map_while(Result::ok), Vec::new());
            let say = |answer: &str| drop(write!(&stream, "{answer}\r\n"));
            say("220 here");
            while let Some(line) = lines.next() {
                heard.push(line.clone());
                match line.get(..4).unwrap_or_default() {
                    "EHLO" => say("250-here\r\n250 AUTH PLAIN"),
                    "AUTH" => say("235 welcome"),
                    "RCPT" => say(verdicts.next().unwrap_or("250 yes")),
                    "DATA" => {
                        say("354 go on");
                        heard.extend(lines.by_ref().take_while(|line| line != "."));
                        say("250 taken");
                        let _ = inbox.send(heard.join("\n"));
                    }
                    _ => say("250 yes"),
                }
            }
        }
    });
    mail
}

#[track_caller]
fn next_has(mail: &Receiver<String>, words: &[&str]) -> String {
    let message = mail.recv_timeout(Duration::from_secs(60)).expect("no mail came");
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
    message
}

#[test]
fn mail_comes_at_the_events_asked_for_and_once_for_an_array() {
    let yard = Yard::new();
    let mail = mail_server(&yard, &[]);
    yard.ok("qyard run --mail-on fail true; qyard run true");
    yard.run("qyard run --name sweep --mail-on start,end --mail-to me@example.org --array 1-50 -c 'test $QYARD_TASK_ID != 7'");
    next_has(&mail, &["RCPT TO:<me@example.org>", "Subject: qyard job 3 (sweep) started"]);
    next_has(&mail, &["Subject: qyard job 3 (sweep) failed", "49 succeeded, 1 failed", "failed first 3_7"]);
    yard.run("qyard run --mail-on fail --time 100ms sleep 1000");
    next_has(&mail, &["@example.org>", "job 4 (sleep) failed", "ran past its time limit"]);
    yard.says("qyard submit --mail-to 'a@b, c@d' true", 2, "name@example.org");

    yard.ok("qyard run --mail --name $'x\\r\\nBcc: all@example.org' true");
    assert!(!next_has(&mail, &["job 5"]).contains("\nBcc"));
}

#[test]
fn mail_is_tried_again_even_by_the_next_daemon_unless_it_is_refused_for_good() {
    let yard = Yard::new();
    let mail = mail_server(&yard, &["550 no such mailbox", "450 later", "450 later"]);
    yard.ok("qyard run --mail true");
    until("the refusal is noted", || yard.ok("qyard show 1").contains("no such mailbox"));
    yard.ok("qyard run --mail true");
    until("the first try has failed", || yard.ok("qyard show 2").contains("later"));
    kill(yard.daemon_pid());
    yard.ok("qyard list");
    next_has(&mail, &["job 2"]);
}

#[test]
fn the_daemon_logs_in_with_a_password_from_a_file() {
    let yard = Yard::new();
    let mail = mail_server(&yard, &[]);
    yard.write("password", "secret\r\n");
    yard.ok("qyard config set mail.user=lab mail.password-file=$PWD/password mail.from=queue@example.org; qyard run --mail true");
    next_has(&mail, &["AUTH PLAIN AGxhYgBzZWNyZXQ=", "MAIL FROM:<queue@example.org>"]);
    yard.says("qyard config set mail.smtp=smtp://lab:secret@localhost", 1, "mail.password-file");
    yard.says("qyard config set mail.smtp=localhost", 1, "smtp://HOST");
}

#[test]
fn mail_goes_by_sendmail_too() {
    let yard = Yard::new();
    let sendmail = yard.write_program(
        "sendmail",
        &format!("(echo \"$@\"; cat) > {0}.new; mv {0}.new {0}", yard.path("mail").display()),
    );
    yard.ok(&format!("qyard config set mail.sendmail={sendmail}; qyard submit --hold true; qyard modify 1 --mail-to me@example.org; qyard cancel 1"));
    until("the mail is sent", || yard.path("mail").exists());
    assert!(yard.read("mail").contains("-- me@example.org") && yard.read("mail").contains("Job 1 was cancelled"));
}

#[test]
fn a_command_runs_once_when_the_whole_job_has_ended() {
    let yard = Yard::new();
    let told = "--on-end 'echo $QYARD_JOB_ID $QYARD_JOB_NAME $QYARD_STATE $QYARD_EXIT_CODE $OWN >> ends'";
    yard.run(&format!("OWN=mine qyard run {told} --name '$(touch bad)' --retries 1 --array 1-9 -c 'exit 3'"));
    until("it has run", || yard.path("ends").exists());
    yard.ok(&format!("qyard submit {told} --name late {GATED}"));
    yard.reaches("2", "running");
    yard.ok("qyard daemon stop; touch gate; qyard wait 2; qyard run --on-end 'echo no route >&2; exit 7' true");
    until("the failure is noted", || yard.ok("qyard show 3").contains("on end failed: exit status: 7; no route"));
    assert_eq!(yard.read("ends"), "1 $(touch bad) failed 3 mine\n2 late succeeded 0");
}
