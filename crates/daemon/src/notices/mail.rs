//! Mailing jobs' owners, by sendmail or SMTP. A message is tried until it has gone, or for a day.

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use lettre::message::Mailbox;
use lettre::message::header::ContentType;
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::extension::ClientId;
use lettre::{AsyncSendmailTransport, AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use qyard_host::machine;
use qyard_model::api::{EventKind, JobDetail, TaskQuery};
use qyard_model::config::Mail;
use qyard_model::units::{format_duration, format_size};
use qyard_model::{Channel, Notice, Refusal, State, Tasks, Time};
use qyard_store::Reader;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::{next_page, note_failure};
use crate::engine::Input;
use crate::site::{Site, blocking};
use crate::views::{Subject, Viewer};

const USUAL_SENDMAIL: &str = "/usr/sbin/sendmail";
const SEND_WITHIN: Duration = Duration::from_secs(60);
const RETRY_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(600));
const GIVE_UP_AFTER: Duration = Duration::from_secs(24 * 3600);

const FAILED_TASKS_NAMED: u32 = 10;

type Smtp = AsyncSmtpTransport<Tokio1Executor>;

/// The server's URL or the program's path, if there is either.
pub(crate) fn means(mail: &Mail) -> Option<String> {
    let usual = || machine::may_execute(Path::new(USUAL_SENDMAIL)).then(|| USUAL_SENDMAIL.into());
    mail.smtp.clone().or_else(|| mail.sendmail.as_ref().map(ToString::to_string)).or_else(usual)
}

pub(crate) fn check_url(url: &str) -> Result<(), String> {
    Smtp::from_url(url)
        .map(drop)
        .map_err(|_| "it looks like smtp://HOST:25, smtp://HOST:587?tls=required or smtps://HOST".into())
}

/// New mail goes at once, and what is delayed is tried again at ever longer intervals.
pub(super) async fn send_all(site: Arc<Site>, mut news: watch::Receiver<()>) {
    let (mut last, mut delayed, mut setups) = (0, Vec::new(), site.setup.subscribe());
    let (mut pause, mut retry_at) = (RETRY_EVERY.0, Instant::now());
    loop {
        let is_retry = tokio::select! {
            _ = news.changed() => false,
            _ = setups.changed(), if !delayed.is_empty() => true,
            () = sleep_until(retry_at), if !delayed.is_empty() => true,
        };
        let is_renewed = is_retry || delayed.is_empty();
        if is_retry {
            delayed = deliver_each(&site, delayed, false).await;
        }
        while let Some(page) = next_page(&site, Channel::Mail, &mut last).await {
            delayed.extend(deliver_each(&site, page, true).await);
        }
        if is_renewed {
            pause = if is_retry { (pause * 2).min(RETRY_EVERY.1) } else { RETRY_EVERY.0 };
            retry_at = Instant::now() + pause;
        }
    }
}

/// Returns those that are not done with.
async fn deliver_each(site: &Arc<Site>, notices: Vec<(i64, Notice)>, is_first_try: bool) -> Vec<(i64, Notice)> {
    let mut left = Vec::new();
    for (number, notice) in notices {
        if !deliver(site, notice, is_first_try).await
            || site.ask(|reply| Input::Delivered(number, reply)).await.is_err()
        {
            left.push((number, notice));
        }
    }
    left
}

/// Says whether the notice is done with, be it sent or given up.
async fn deliver(site: &Arc<Site>, notice: Notice, is_first_try: bool) -> bool {
    let setup = site.setup();
    let letter = match site.read_committed(move |site, reader| Letter::read(site, reader, notice)).await {
        Ok(letter) => letter,
        Err(refusal) => return refusal.kind == qyard_model::RefusalKind::NotFound,
    };
    let (is_asked, is_old) = (letter.is_asked, Time::now().since(letter.about) > GIVE_UP_AFTER);
    let mail = &setup.config.mail;
    let (cause, is_final) = match means(mail)
        .context(qyard_model::Refusal::no_means_of_mail())
        .and_then(|means| Ok((means, letter.message(mail, &site.standing().name)?)))
    {
        Err(error) => (error, true),
        Ok((means, message)) => {
            match tokio::time::timeout(SEND_WITHIN, send(mail, means, &site.standing().name, message)).await {
                Ok(Ok(())) => return true,
                Ok(Err(error)) => {
                    let is_refused = error.downcast_ref().is_some_and(lettre::transport::smtp::Error::is_permanent);
                    (error, is_refused || is_old)
                }
                Err(late) => (late.into(), is_old),
            }
        }
    };
    let cause = if is_final { cause.to_string() } else { format!("it is tried again: {cause}") };
    match is_asked && (is_final || is_first_try) {
        true => note_failure(site, notice.job, EventKind::MailFailed, &cause),
        false => tracing::warn!(job = notice.job.0, "cannot send mail: {cause}"),
    }
    is_final
}

async fn send(mail: &Mail, means: String, host: &str, message: Message) -> Result<()> {
    if mail.smtp.is_none() {
        return Ok(AsyncSendmailTransport::<Tokio1Executor>::new_with_command(means).send(message).await?);
    }
    let mut server = Smtp::from_url(&means)?.hello_name(ClientId::Domain(host.into()));
    if let Some((user, file)) = mail.user.clone().zip(mail.password_file.clone()) {
        let password =
            blocking(move || std::fs::read_to_string(file.as_path())).await.context("cannot read the password")?;
        let password = password.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']);
        server = server.credentials(Credentials::new(user, password.into()));
    }
    Ok(server.build::<Tokio1Executor>().send(message).await.map(drop)?)
}

struct Letter {
    to: String,
    subject: String,
    body: String,
    /// When what it tells of happened.
    about: Time,
    is_asked: bool,
}

impl Letter {
    fn read(site: &Site, reader: &Reader, notice: Notice) -> Result<Self, Refusal> {
        let subject = Subject::read(site, reader, notice.job)?;
        let failed = TaskQuery { state: Some(State::Failed), limit: Some(FAILED_TASKS_NAMED), from: None };
        let failed: Vec<_> =
            subject.tasks(reader, Tasks::ALL, failed)?.iter().map(|task| task.id.to_string()).collect();
        let json = subject.detail(&Viewer::daemon(site), reader, Tasks::ALL)?;
        let job: JobDetail = serde_json::from_slice(&json).map_err(|error| Refusal::not_found(error.to_string()))?;
        let (row, has_ended) = (&job.row, notice.state.is_final());
        let what = if has_ended { notice.state.to_string() } else { "started".into() };
        let seconds = |seconds: f64| format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let time = |at: Time| format!("{:.0}", at.timestamp());
        let start = [
            ("name", Some(row.name.to_string())),
            ("queue", Some(row.queue.to_string())),
            ("started", row.started_at.map(time)),
        ];
        let end = [
            ("ended", row.ended_at.map(time)),
            ("tasks", row.tasks.map(|tasks| tasks.to_string())),
            ("failed first", row.tasks.filter(|tasks| tasks.failed > 0).map(|_| failed.join(", "))),
            ("exit code", row.exit_code.map(|code| code.to_string())),
            ("signal", row.signal.map(qyard_host::signal_name)),
            ("why", job.message.clone()),
            (
                "not delivered",
                job.timeline
                    .iter()
                    .rfind(|event| event.event == EventKind::NotDelivered && row.reason.is_none())
                    .and_then(|event| event.detail.clone()),
            ),
            ("run time", job.wall_seconds.map(seconds)),
            ("cpu time", job.cpu_seconds.map(seconds)),
            ("peak memory", job.peak_memory_bytes.map(|bytes| format_size(bytes.unsigned_abs()))),
        ];
        let verb = if notice.state == State::Cancelled { "was" } else { "has" };
        let mut body =
            format!("Job {} {verb} {what} on {}.\n\n", row.id, row.host.as_deref().unwrap_or(&site.standing().name));
        for (label, value) in start.into_iter().chain(end.into_iter().filter(|_| has_ended)) {
            body.extend(value.map(|value| format!("{label:<12} {value}\n")));
        }
        let _ = write!(body, "\n`qyard show {0}` has the rest, and `qyard logs {0}` its output.\n", row.id);
        Ok(Self {
            to: job.mail_to.clone().unwrap_or_else(|| row.user.to_string()),
            subject: format!("qyard job {} ({}) {what}", row.id, row.name),
            body,
            about: row.ended_at.filter(|_| has_ended).or(row.started_at).unwrap_or(row.submitted_at),
            is_asked: !job.mail.is_empty(),
        })
    }

    fn message(self, mail: &Mail, host: &str) -> Result<Message> {
        let mailbox = |name: Option<&str>, address: &str| {
            let domain = mail.domain.as_deref().unwrap_or(host);
            let whole = if address.contains('@') { address.into() } else { format!("{address}@{domain}") };
            whole
                .parse()
                .map(|address| Mailbox::new(name.map(Into::into), address))
                .context(format!("{whole} is no address"))
        };
        let message = Message::builder()
            .from(mailbox(Some("qyard"), mail.from.as_deref().unwrap_or("qyard"))?)
            .to(mailbox(None, &self.to)?)
            .subject(self.subject)
            .message_id(Some(format!("<qyard.{}.{:x}@{host}>", self.about.0, machine::random()?)))
            .header(ContentType::TEXT_PLAIN);
        Ok(message.body(self.body)?)
    }
}
