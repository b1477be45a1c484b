//! What the systems' ways of submitting have in common.

use anyhow::Result;
use bstr::ByteSlice;
use qyard_frontend::surroundings::entry;
use qyard_frontend::{Session, say};
use qyard_host::{Home, accounts, machine};
use qyard_model::api::{Blocker, JobOptions, Submission};
use qyard_model::{Bytes, FILL_PREFIX, Indices, MailEvent, Refusal, Target, template};

pub(crate) const ONE_HOST: &str = "a job runs on one host";

/// Scripts ask for mail as a matter of course, so a site that sends none takes the job all the same.
pub fn submit(session: &mut Session, job: &mut Submission) -> Result<Target> {
    session.follow(&mut job.queue)?;
    match session.ask(|client| client.submit(job)) {
        Err(error) if crate::refusal_in(&error) == Some(&Refusal::no_means_of_mail()) => {
            say(format_args!("no mail will be sent: {error}"));
            (job.options.mail, job.options.mail_to) = (None, None);
            session.ask(|client| client.submit(job))
        }
        result => result,
    }
}

/// Whether a job that was just submitted waits for anything but a shepherd or a host to take it up.
pub(crate) fn has_to_wait(session: &mut Session, job: Target) -> Result<bool> {
    let why = session.ask(|client| client.why(job))?;
    Ok(why.blocker.is_some_and(|blocker| blocker != Blocker::Routing))
}

/// Variables that are filled in for each task, and not passed on to the jobs that it submits.
#[derive(Default)]
pub(crate) struct Variables(pub(crate) Vec<Bytes>);

impl Variables {
    /// `names` are separated by blanks.
    pub(crate) fn filled(&mut self, names: &str, text: impl AsRef<[u8]>) {
        self.0.extend(names.split(' ').map(|name| entry(format!("{FILL_PREFIX}{name}"), &text)));
    }

    pub(crate) fn fixed(&mut self, names: &str, text: impl AsRef<[u8]>) {
        self.filled(names, template::literal(text));
    }

    pub(crate) fn number(&mut self, names: &str, number: impl ToString) {
        self.filled(names, number.to_string());
    }

    /// `SGE_O_HOME` from `HOME`, and so on.
    pub(crate) fn of_submitter(&mut self, prefix: &str, names: &[&str]) -> Result<()> {
        for (name, value) in names.iter().filter_map(|name| Some((name, std::env::var_os(name)?))) {
            self.fixed(&format!("{prefix}{name}"), value.as_encoded_bytes());
        }
        self.fixed(&format!("{prefix}HOST"), machine::host_name());
        self.fixed(&format!("{prefix}WORKDIR"), &*Bytes::from(qyard_frontend::surroundings::current_folder()?));
        Ok(())
    }
}

/// The first and last index, and the step between the first two.
pub(crate) fn bounds(array: &Indices) -> (u32, u32, u32) {
    let (first, last) = (array.index(0), array.index(array.count() - 1));
    (first, last, if first < last { array.index(1) - first } else { 1 })
}

pub(crate) fn name_of(entry: &[u8]) -> &[u8] {
    entry.split_str("=").next().unwrap_or_default()
}

/// For a job that is not to have the submitter's variables. It keeps `PATH`, on which these very commands are.
pub(crate) fn login_environment(mut environment: Vec<Bytes>) -> Result<Vec<Bytes>> {
    let kept = ["HOME", "LOGNAME", "USER", "SHELL", "PATH", "TZ"];
    environment.retain(|entry| kept.iter().any(|name| name.as_bytes() == name_of(entry)));
    environment.push(entry("QYARD_HOME", &*Bytes::from(Home::find()?.root().to_owned())));
    Ok(environment)
}

/// From `A=1,B="x,y",C`, where a bare name stands for the submitter's value.
pub(crate) fn assignments(list: &[u8]) -> Vec<Bytes> {
    let mut quote = None;
    let is_end = |byte: &u8| {
        quote = if quote == Some(*byte) { None } else { quote.or(b"\"'".contains(byte).then_some(*byte)) };
        *byte == b',' && quote.is_none()
    };
    let assign = |item: &[u8]| match item.split_once_str("=") {
        Some((name, [first @ (b'"' | b'\''), inner @ .., last])) if first == last => Some(entry(name, inner)),
        Some(_) => Some(item.into()),
        None => std::env::var_os(item.to_os_str().ok()?).map(|value| entry(item, value.as_encoded_bytes())),
    };
    list.split(is_end).map(<[u8]>::trim_ascii_start).filter(|item| !item.is_empty()).filter_map(assign).collect()
}

pub(crate) fn user_name() -> String {
    let from_environment = ["USER", "LOGNAME"].iter().find_map(|name| std::env::var(name).ok());
    accounts::name_of(machine::user()).or(from_environment).unwrap_or_else(|| machine::user().0.to_string())
}

/// Of `[[host]:]path,...` or `path[@host],...`: the one for any host, or else the first.
pub(crate) fn path_for_any_host(list: &Bytes) -> Bytes {
    let without_host = |path: &[u8]| match path.split_once_str(":") {
        Some((host, path)) if !host.contains(&b'/') => Bytes::from(path),
        _ => path.into(),
    };
    let is_list = list.contains(&b':') && list.contains(&b',');
    let general = list.split_str(",").find(|path| !path.contains(&b':')).or(list.split_str(",").next());
    without_host(general.filter(|_| is_list).unwrap_or(list))
}

pub(crate) fn set_folder(job: &mut JobOptions, folder: &std::path::Path) -> Result<()> {
    let folder = Bytes::from(std::path::absolute(folder)?);
    job.environment.push(entry("PWD", &*folder));
    job.folder = Some(folder);
    Ok(())
}

/// From the letters of `-m`. `None` if there is another.
pub(crate) fn mail_events(letters: &str) -> Option<Vec<MailEvent>> {
    let event = |letter| match letter {
        'b' => Some(Some(MailEvent::Start)),
        'e' => Some(Some(MailEvent::End)),
        'a' | 'f' => Some(Some(MailEvent::Fail)),
        'n' | 's' | 'p' | 'j' | ',' => Some(None),
        _ => None,
    };
    letters.chars().map(event).collect::<Option<Vec<_>>>().map(|events| events.into_iter().flatten().collect())
}

/// An address alone asks for no mail. qyard mails one, so of several the others are only recorded.
pub(crate) fn set_mail(job: &mut JobOptions, events: Option<Vec<MailEvent>>, addresses: Option<String>) {
    if let Some(addresses) = addresses {
        let first = addresses.split(',').next().filter(|_| events.as_ref().is_some_and(|events| !events.is_empty()));
        job.mail_to = first.map(Into::into);
        if job.mail_to.as_ref() != Some(&addresses) {
            job.tags.insert("mail-user".into(), addresses.as_str().into());
        }
    }
    job.mail = events;
}
