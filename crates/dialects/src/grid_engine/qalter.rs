//! `qalter`.

use anyhow::{Result, bail, ensure};
use qyard_frontend::{Session, surroundings};
use qyard_model::Bytes;
use qyard_model::api::{Action, JobOptions, Record};

use super::control::{self, Report};
use super::job;
use super::job_options::QALTER;
use super::picks::Pick;
use crate::options::Given;
use crate::records::{self, RecordExt};
use crate::submission::user_name;
use crate::{ExitStatus, Failure};

/// What Grid Engine calls the settings.
const NOUNS: [(&str, &str); 21] = [
    ("N", "job name"),
    ("l", "hard resource list"),
    ("q", "hard queue list"),
    ("pe", "slot range"),
    ("o", "stdout path list"),
    ("e", "stderr path list"),
    ("i", "stdin path list"),
    ("j", "output merge behaviour"),
    ("cwd", "working directory"),
    ("wd", "working directory"),
    ("v", "environment"),
    ("V", "environment"),
    ("hold_jid", "job id hold list"),
    ("a", "start time"),
    ("tc", "task concurrency"),
    ("r", "restart behaviour"),
    ("m", "mail options"),
    ("M", "mail address list"),
    ("A", "account"),
    ("P", "project"),
    ("R", "reservation behaviour"),
];

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let (given, mut session) = (super::parse(QALTER, "qalter OPTION... JOB...", &words)?, Session::new()?);
    let picks = control::find(&mut session, &given)?;
    let keys: Vec<_> =
        given.items().map(|(key, _)| key).filter(|key| !["u", "h", "hard", "soft", "w"].contains(key)).collect();
    let verifies = given.text("w").is_some_and(|how| how == "p" || how == "v");
    ensure!(!keys.is_empty() || given.has("h") || verifies, Failure(1, "No job attribute modified".into()));
    ensure!(!verifies || keys.is_empty(), "-w only checks a job as it is, so give it alone");
    let mut report = match given.text("h").as_deref() {
        Some(kind @ ("u" | "o" | "s" | "U" | "O" | "S" | "n")) => {
            control::change_hold(&mut session, (&picks, &given), "uos".contains(kind))?
        }
        Some(kind) => bail!("invalid hold list \"{kind}\""),
        None => {
            let text: String =
                picks.iter().filter(|pick| pick.records.is_empty()).map(|pick| pick.complaint(&given)).collect();
            Report { status: u8::from(!text.is_empty()), text }
        }
    };
    for (pick, records) in picks.iter().flat_map(|pick| pick.jobs().map(move |records| (pick, records))) {
        if verifies {
            verify(&mut session, &records[0], &mut report)?;
        } else if !keys.is_empty() {
            alter(&mut session, (&given, &keys), (pick, records), &mut report)?;
        }
    }
    report.print()
}

fn verify(session: &mut Session, record: &Record, report: &mut Report) -> Result<()> {
    let why = session.ask(|client| client.why(record.id))?;
    report.status = report.status.max(u8::from(why.blocker.is_some()));
    report.text += &match why.blocker {
        Some(_) => format!("Job {} cannot run: {}\nverification: no suitable queues\n", record.id, why.message),
        None => "verification: job is already running\n".into(),
    };
    Ok(())
}

fn alter(
    session: &mut Session,
    (given, keys): (&Given, &[&str]),
    (pick, records): (&Pick, &[Record]),
    report: &mut Report,
) -> Result<()> {
    let (id, ids) = (records[0].id, pick.targets(records));
    let (job, mut known) = (&records[0], Given::default());
    ensure!(job.tasks.is_some() || !given.has("tc"), "job {id} is not an array");
    // What it has asked for so far, as one limit may follow from another, and memory from the slots.
    let of_time = |name: &str| name.ends_with("_rt");
    let (names, details) = (given.list("l"), job.details.as_ref());
    let touches_time = names.iter().any(|item| of_time(item.split('=').next().unwrap_or_default()));
    let touches_rest = given.has("pe") || names.iter().any(|item| !of_time(item.split('=').next().unwrap_or_default()));
    let (kept, left): (Vec<_>, Vec<_>) = super::qstat::requests(job, "resources")
        .into_iter()
        .partition(|(name, _)| if of_time(name) { touches_time } else { touches_rest });
    kept.iter().for_each(|(name, value)| known.set("l", format!("{name}={value}").as_str()));
    if let Some(details) = details.filter(|_| given.has("M") || given.has("m")) {
        known.set("m", super::qstat::mail_letters(details).as_str());
        details
            .mail_to
            .clone()
            .map(|to| to.as_str().into())
            .or(job.tag("mail-user").cloned())
            .into_iter()
            .for_each(|to: Bytes| known.set("M", to));
    }
    let (mut options, queue) = job::changes(&known.then(given.clone()), session, (job.tasks.is_some(), job.cpus))?;
    if let Some(list) = options.tags.get_mut("resources") {
        list.0.extend(left.iter().flat_map(|(name, value)| format!(",{name}={value}").into_bytes()));
    }
    options
        .environment
        .splice(..0, if given.has("V") { surroundings::environment(session.home()) } else { Default::default() });
    qyard_frontend::prepare_for_travel(session.home(), &mut options)?;
    let change = (options != JobOptions::default()).then(|| Action::Modify(Box::new(options)));
    for action in change.into_iter().chain(queue.map(Action::Move)) {
        if let Some(refusal) = records::control(session, ids.clone(), action)?.refused.first() {
            (report.text, report.status) = (format!("{}denied: {refusal}\n", report.text), 1);
            return Ok(());
        }
    }
    for key in keys {
        report.text += &match (*key, NOUNS.iter().find(|(known, _)| known == key)) {
            ("p", _) => {
                let (host, priority) = (qyard_host::machine::host_name(), given.text("p").unwrap_or_default());
                format!("{}@{host} sets scheduling priority of job {id} to {priority}\n", user_name())
            }
            (_, noun) => format!("modified {} of job {id}\n", noun.map_or(*key, |(_, noun)| noun)),
        };
    }
    Ok(())
}
