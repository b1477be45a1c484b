//! From the options of `qsub` and `qalter` to what qyard is asked for, and a job's variables.

use std::num::NonZeroU8;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use bstr::ByteSlice;
use qyard_frontend::Session;
use qyard_frontend::surroundings::current_folder;
use qyard_model::api::{After, JobOptions, RecordQuery, Submission};
use qyard_model::{Bytes, Condition, HostFile, Indices, OutputPattern, RequeueOn, Target, template};

use super::resources;
use crate::options::{Given, Unsupported};
use crate::site::{Site, first_known_queue};
use crate::submission::{
    Variables, assignments, bounds, mail_events, path_for_any_host, set_folder, set_mail, user_name,
};
use crate::values::{Invalid, number, posix_time, signal};
use crate::{Failure, records};

/// The exit code by which a job asks to be run again.
const RESCHEDULE: Option<NonZeroU8> = NonZeroU8::new(99);

fn invalid(given: &Given, key: &str) -> Invalid {
    Invalid(format!("invalid option argument \"-{key} {}\"", given.text(key).unwrap_or_default()))
}

pub(super) fn yes(given: &Given, key: &str) -> Result<Option<bool>, Invalid> {
    let read = |word: String| {
        ["y", "yes", "n", "no"].iter().position(|known| known.eq_ignore_ascii_case(&word)).map(|at| at < 2)
    };
    given.text(key).map(|word| read(word).ok_or_else(|| invalid(given, key))).transpose()
}

/// The first, last and step of `3`, `1-10` or `1-10:2`. The last need not be a task.
pub(super) fn typed_range(text: &str) -> Option<(u32, u32, u32)> {
    let (range, step) = text.split_once(':').unwrap_or((text, "1"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (first, last) = (number::<u32>(first)?, number::<u32>(last)?);
    Some((first.min(last), first.max(last), number(step)?))
}

pub(super) fn task_range(text: &str) -> Option<Indices> {
    typed_range(text).and_then(|(first, last, step)| format!("{first}-{last}:{step}").parse().ok())
}

/// `stream` is `o` or `e`, as in the name that a file in a folder gets. An empty path is the job's folder.
pub(super) fn file_pattern(path: &Bytes, stream: char, (folder, is_array): (Option<&Bytes>, bool)) -> OutputPattern {
    let home = std::env::home_dir().map(Bytes::from).unwrap_or_default();
    let mut path = path_for_any_host(path).0;
    if path == b"~" || path.starts_with(b"~/") {
        path.splice(..1, home.iter().copied());
    }
    let path = path.replace("$HOME", &*home);
    let path = Bytes(if path.contains_str("$USER") { path.replace("$USER", user_name()) } else { path });
    let words = [("$JOB_ID", "{id}"), ("$JOB_NAME", "{name}"), ("$TASK_ID", "{task}"), ("$HOSTNAME", "{host}")];
    let mut pattern =
        words.iter().fold(template::literal(&*path), |pattern, (word, placeholder)| pattern.replace(word, placeholder));
    if path.is_empty()
        || path.ends_with(b"/")
        || folder.map_or(Path::new(""), Bytes::as_path).join(path.as_path()).is_dir()
    {
        pattern.extend((!path.is_empty() && !path.ends_with(b"/")).then_some(b'/'));
        pattern.extend(format!("{{name}}.{stream}{{id}}{}", if is_array { ".{task}" } else { "" }).bytes());
    }
    OutputPattern(Bytes(pattern))
}

fn check_name(name: &Bytes) -> Result<()> {
    ensure!(!name.contains(&b'/'), Failure(2, "qsub: argument to -N option must not contain / ".into()));
    ensure!(
        !name.first().is_some_and(u8::is_ascii_digit),
        "denied: \"{name}\" is not a valid object name (cannot start with a digit)"
    );
    Ok(())
}

/// A job that has ended, or never was, holds nothing up.
fn set_dependencies(job: &mut JobOptions, words: Vec<String>, session: &mut Session) -> Result<()> {
    let (ids, names): (Vec<_>, Vec<_>) =
        words.iter().filter(|word| *word != "0").partition(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    // What `-terse` prints for an array has its range.
    let whole = |word: &&String| {
        word.split_once('.')
            .filter(|(_, tasks)| task_range(tasks).is_some())
            .map_or(word.as_str(), |(id, _)| id)
            .parse::<Target>()
    };
    let ids = ids.iter().map(whole).collect::<Result<Vec<_>, _>>()?;
    let mut after = Vec::new();
    if !ids.is_empty() {
        let query = RecordQuery { jobs: records::of_ids(ids), ..RecordQuery::default() };
        after = records::fold(session, query, Vec::new, |after, record| {
            after.push(After { id: record.id, condition: Condition::Ended })
        })?;
        after.dedup();
    }
    (job.after, job.after_names) = (Some(after), names.into_iter().map(|name| name.as_str().into()).collect());
    Ok(())
}

/// All that `qalter` can change too. `slots` are those that the job has so far.
pub(super) fn changes(
    given: &Given,
    session: &mut Session,
    (is_array, slots): (bool, u32),
) -> Result<(JobOptions, Option<String>)> {
    let mut job = JobOptions { name: given.get("N").cloned(), merges: yes(given, "j")?, ..JobOptions::default() };
    job.name.iter().try_for_each(check_name)?;
    let long_names =
        [("A", "account"), ("P", "project"), ("R", "reserve"), ("js", "share"), ("ac", "context"), ("sc", "context")];
    let renamed =
        |(key, value): (String, Bytes)| (long_names.iter().find(|it| it.0 == key).map_or(key, |it| it.1.into()), value);
    job.tags = given.tags().into_iter().map(renamed).collect();
    job.start_at = given.text("a").map(|text| posix_time(&text).ok_or_else(|| invalid(given, "a"))).transpose()?;
    job.at_once = given
        .text("tc")
        .map(|text| number(&text).ok_or_else(|| invalid(given, "tc")))
        .transpose()?
        .filter(|_| is_array);
    let priority = |text: String| {
        text.parse().ok().filter(|priority| (-1023..=1024).contains(priority)).ok_or_else(|| invalid(given, "p"))
    };
    job.priority = given.text("p").map(priority).transpose()?;
    job.requeue_on = yes(given, "r")?.map(|loss| RequeueOn { loss, exit_code: RESCHEDULE });
    if given.has("notify") {
        (job.stop_signal, job.end_signal) = (Some(signal("USR1")?), Some(signal("USR2")?));
        job.tags.insert("notify".into(), "true".into());
    }
    let letters = given.text("m");
    set_mail(
        &mut job,
        letters.map(|letters| mail_events(&letters).ok_or_else(|| invalid(given, "m"))).transpose()?,
        given.text("M"),
    );
    match given.last_of(&["cwd", "wd"]) {
        Some(("wd", folder)) => set_folder(
            &mut job,
            Bytes(folder.replace("$HOME", &*std::env::home_dir().map(Bytes::from).unwrap_or_default())).as_path(),
        )?,
        Some(_) => set_folder(&mut job, &current_folder()?)?,
        None => {}
    }
    let file = |key, stream| given.get(key).map(|path| file_pattern(path, stream, (job.folder.as_ref(), is_array)));
    (job.output, job.error, job.input_file) =
        (file("o", 'o'), file("e", 'e').filter(|_| job.merges != Some(true)), file("i", 'i'));
    job.environment.extend(given.items().filter(|(key, _)| *key == "v").flat_map(|(_, list)| assignments(list)));
    if given.has("hold_jid") || given.has("hold_jid_ad") {
        set_dependencies(&mut job, [given.list("hold_jid"), given.list("hold_jid_ad")].concat(), session)?;
    }
    let is_exclusive = resources::apply(&mut job, given, slots)?;
    let by_resource = resources::listed(given, "l", true)
        .into_iter()
        .filter_map(|item| Some(item.strip_prefix("qname=").or(item.strip_prefix("q="))?.to_owned()));
    let queues: Vec<_> = resources::listed(given, "q", true).into_iter().chain(by_resource).collect();
    let names =
        queues.iter().map(|queue| queue.split('@').next().unwrap_or_default()).filter(|name| !["*", ""].contains(name));
    let queue = first_known_queue(session, names.map(String::from).collect())?;
    queues
        .first()
        .and_then(|queue| queue.split_once('@'))
        .map_or(Ok(()), |(_, hosts)| resources::set_hosts(&mut job, hosts))?;
    if is_exclusive {
        job.cpus = Site::read(session)?.whole_host(queue.as_deref(), &job).or(job.cpus);
    }
    Ok((job, queue))
}

pub(super) fn wishes(given: &Given, session: &mut Session, is_array: bool) -> Result<Submission> {
    let array = given
        .text("t")
        .map(|text| {
            task_range(&text).ok_or_else(|| anyhow!("job rejected: \"{text}\" is no range of tasks, or has too many"))
        })
        .transpose()?;
    if array.as_ref().is_some_and(|array| array.index(0) == 0) {
        bail!("job rejected: 0 is an invalid task id");
    }
    if let Some(key) = ["pty", "c"].into_iter().find(|key| given.get(key).is_some_and(|word| !word.starts_with(b"n"))) {
        bail!(Unsupported(format!("-{key} with anything but n"), "a batch job has no terminal and no checkpoints"));
    }
    let (mut job, queue) = changes(given, session, (is_array || array.is_some(), 1))?;
    job.requeue_on.get_or_insert(RequeueOn { loss: false, exit_code: RESCHEDULE });
    (job.appends, job.scratch) = (Some(true), true);
    job.host_file =
        given.has("pe").then(|| HostFile { line: "{host} {cpus} {queue}@{host} UNDEFINED".into(), times: 1 });
    let dry_run = given.text("w").is_some_and(|how| how == "v" || how == "p");
    Ok(Submission { queue, array, hold: given.has("h"), dry_run, options: job, ..Submission::default() })
}

pub(super) fn environment(given: &Given, inherited: Vec<Bytes>, job: &Submission) -> Result<Vec<Bytes>> {
    let mut own = Variables::default();
    own.of_submitter("SGE_O_", &["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"])?;
    own.filled("JOB_ID", "{id}");
    own.filled("JOB_NAME REQUEST REQNAME", "{name}");
    own.filled("JOB_SCRIPT", "{script}");
    own.filled("QUEUE", "{queue}");
    own.filled("HOSTNAME", "{host}");
    own.filled("NSLOTS", "{cpus}");
    own.filled("NHOSTS NQUEUES", "1");
    own.filled("RESTARTED", "{restarts}");
    own.filled("TMP", "{scratch}");
    own.filled("SGE_STDOUT_PATH", "{stdout}");
    own.filled("SGE_STDERR_PATH", "{stderr}");
    own.filled("ENVIRONMENT", "BATCH");
    own.filled("SGE_CELL", "default");
    own.filled("SGE_STDIN_PATH", job.options.input_file.as_ref().map_or(&b"/dev/null"[..], |pattern| &pattern.0));
    own.fixed("ARC SGE_ARCH", super::architecture());
    own.fixed("SGE_ACCOUNT", given.get("A").map_or(&b"sge"[..], |account| account));
    job.options.folder.iter().for_each(|folder| own.fixed("SGE_CWD_PATH", &**folder));
    if let Some((name, _)) = resources::parallel_environment(given)? {
        own.fixed("PE", name);
        own.filled("PE_HOSTFILE", "{hostfile}");
    }
    // A script works out its share from the range as it was written.
    let typed = given.text("t").filter(|text| task_range(text) == job.array).and_then(|text| typed_range(&text));
    match typed.or(job.array.as_ref().map(bounds)) {
        Some((first, last, step)) => {
            own.filled("SGE_TASK_ID", "{task}");
            [("FIRST", first), ("LAST", last), ("STEPSIZE", step)]
                .into_iter()
                .for_each(|(name, value)| own.number(&format!("SGE_TASK_{name}"), value));
        }
        None => own.filled("SGE_TASK_ID SGE_TASK_FIRST SGE_TASK_LAST SGE_TASK_STEPSIZE", "undefined"),
    }
    Ok([inherited, own.0].concat())
}
