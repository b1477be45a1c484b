//! `qstat -j`.

use anyhow::{Result, ensure};
use qyard_frontend::Session;
use qyard_model::api::{Record, RecordQuery};
use qyard_model::{Bytes, MailEvent};

use crate::grid_engine::picks::{self, Pick};
use crate::grid_engine::standing::{XML_START, element, long_time};
use crate::options::Given;
use crate::records::RecordExt;
use crate::submission::bounds;
use crate::{ExitStatus, Failure, print};

/// As `-l` had them, or else what a job that came another way has.
pub(crate) fn requests(job: &Record, tag: &str) -> Vec<(String, String)> {
    let own = [
        ("h_rt", job.time_limit_seconds),
        ("h_vmem", Some((job.memory_bytes / u64::from(job.cpus.max(1))) as f64)),
        ("gpu", Some(job.gpus)),
    ];
    let own = own
        .into_iter()
        .filter(|_| tag == "resources" && job.details.is_some())
        .filter_map(|(name, amount)| Some((name.to_owned(), amount.filter(|amount| *amount > 0.0)?.to_string())));
    let Some(list) = job.tag(tag).map(Bytes::to_string) else { return own.collect() };
    let pair = |item: &str| {
        item.split_once('=').map_or((item.into(), "TRUE".into()), |(name, value)| (name.to_owned(), value.to_owned()))
    };
    // A time is shown in seconds, and as it is now.
    let limit = job.time_limit_seconds.filter(|_| tag == "resources");
    list.split(',')
        .map(pair)
        .map(|(name, value)| {
            (name.clone(), limit.filter(|_| name == "h_rt").map_or(value, |seconds| seconds.to_string()))
        })
        .collect()
}

pub(crate) fn mail_letters(details: &qyard_model::api::Details) -> String {
    let letters = [(MailEvent::Fail, 'a'), (MailEvent::Start, 'b'), (MailEvent::End, 'e')];
    letters.into_iter().filter(|(event, _)| details.mail.contains(event)).map(|(_, letter)| letter).collect()
}

pub(super) fn predecessors(job: &Record) -> Option<String> {
    let unmet = job.details.as_ref()?.after.iter().filter(|after| !after.met);
    unmet.map(|after| after.id.to_string()).reduce(|list, next| format!("{list},{next}"))
}

pub(super) fn main(session: &mut Session, given: &Given) -> Result<ExitStatus> {
    let words: Vec<_> = given.list("j").into_iter().chain(given.operands.iter().map(Bytes::to_string)).collect();
    let picks = words
        .iter()
        .map(String::as_str)
        .chain(words.is_empty().then_some("*"))
        .map(|word| Pick::new(word, None))
        .collect::<Result<_>>()?;
    let picks = picks::look_up(session, picks, &["*".into()], RecordQuery { details: true, ..RecordQuery::default() })?;
    let jobs: Vec<_> = picks.iter().flat_map(Pick::jobs).collect();
    if given.has("xml") {
        return print(match jobs[..] {
            [] => format!(
                "{XML_START}<unknown_jobs >\n{}</unknown_jobs>\n",
                words.iter().map(|word| element(2, "ST_name", word)).collect::<String>()
            ),
            _ => format!(
                "{XML_START}<detailed_job_info>\n  <djob_info>\n{}  </djob_info>\n</detailed_job_info>\n",
                jobs.into_iter().map(as_xml).collect::<String>()
            ),
        });
    }
    ensure!(
        !jobs.is_empty() || words.is_empty(),
        Failure(1, format!("Following jobs do not exist: \n{}", words.join(", ")))
    );
    let mut text = String::new();
    for tasks in jobs {
        let why =
            tasks.iter().any(Record::is_pending).then(|| session.ask(|client| client.why(tasks[0].id))).transpose()?;
        let running = tasks.iter().filter_map(|task| {
            Some((
                format!("exec_host_list {:>4}", task.index().unwrap_or(1)),
                format!("{}:{}", task.course().host.as_ref()?, task.cpus),
            ))
        });
        let lines = facts(&tasks[0])
            .into_iter()
            .map(|(label, _, value)| (label.to_owned(), value))
            .chain(running)
            .chain(why.map(|why| ("scheduling info".into(), why.message)));
        text += &format!("{}\n", "=".repeat(62));
        text.extend(lines.map(|(label, value)| {
            format!("{:<1$} {value}\n", format!("{label}:"), if label == "parallel environment" { 22 } else { 27 })
        }));
    }
    print(text)
}

/// Each with its label, and its element in XML if it has a plain one.
fn facts(job: &Record) -> Vec<(&'static str, &'static str, String)> {
    let Some(details) = &job.details else { return Vec::new() };
    let (tag, path) = (
        |name| job.tag(name).map(Bytes::to_string),
        |path: &Option<Bytes>| path.as_ref().map(|path| format!("NONE:NONE:{path}")),
    );
    let list = |tag| {
        requests(job, tag)
            .into_iter()
            .map(|(name, value)| format!("{name}={value}"))
            .reduce(|list, next| format!("{list},{next}"))
    };
    let is_merged = details.output.is_some() && details.output == details.error;
    let facts = [
        ("job_number", "JB_job_number", Some(job.id.to_string())),
        ("submission_time", "", Some(long_time(job.submitted_at))),
        ("owner", "JB_owner", Some(job.user.clone())),
        ("uid", "JB_uid", Some(job.uid.0.to_string())),
        ("group", "JB_group", Some(qyard_host::accounts::group_name(details.gid))),
        ("gid", "JB_gid", Some(details.gid.0.to_string())),
        ("execution_time", "", job.start_at.map(long_time)),
        ("account", "JB_account", tag("account").or(Some("sge".into()))),
        ("cwd", "JB_cwd", Some(details.folder.to_string()).filter(|folder| !folder.is_empty())),
        ("stderr_path_list", "", path(&details.error).filter(|_| !is_merged)),
        ("reserve", "", tag("reserve")),
        ("merge", "", is_merged.then(|| "y".into())),
        ("hard resource_list", "", list("resources")),
        ("soft resource_list", "", list("soft-resources")),
        ("mail_options", "", Some(mail_letters(details)).filter(|letters| !letters.is_empty())),
        ("mail_list", "", details.mail_to.clone().or(tag("mail-user"))),
        ("notify", "", Some(if job.tag("notify").is_some() { "TRUE" } else { "FALSE" }.into())),
        ("job_name", "JB_job_name", Some(job.name.clone())),
        ("stdout_path_list", "", path(&details.output)),
        ("stdin_path_list", "", path(&details.input)),
        ("priority", "", Some(job.priority).filter(|priority| *priority != 0).map(|priority| priority.to_string())),
        ("jobshare", "JB_jobshare", tag("share").or(Some("0".into()))),
        ("hard_queue_list", "", Some(job.queue.clone())),
        ("restart", "", details.requeue_on.loss.then(|| "y".into())),
        ("script_file", "JB_script_file", tag("script").or(tag("binary"))),
        ("parallel environment", "", tag("pe").map(|name| format!("{name} range: {}", job.cpus))),
        ("project", "JB_project", tag("project")),
        ("context", "", tag("context")),
        ("jid_predecessor_list", "", predecessors(job)),
        (
            "job-array tasks",
            "",
            details.array.as_ref().map(bounds).map(|(first, last, step)| format!("{first}-{last}:{step}")),
        ),
        (
            "maximum concurrency",
            "JB_ja_task_concurrency",
            job.tasks.as_ref().and_then(|tasks| tasks.at_once).map(|most| most.to_string()),
        ),
        ("binding", "", tag("binding").or(Some("NONE".into()))),
        ("job_type", "", Some(if job.tag("binary").is_some() { "binary" } else { "NONE" }.into())),
    ];
    facts.into_iter().filter_map(|(label, name, value)| Some((label, name, value?))).collect()
}

fn as_xml(tasks: &[Record]) -> String {
    let job = &tasks[0];
    let wrap = |depth: usize, name: &str, inner: String| {
        if inner.is_empty() { inner } else { format!("{0}<{name}>\n{inner}{0}</{name}>\n", "  ".repeat(depth)) }
    };
    let seconds = |time: qyard_model::Time| time.timestamp().as_second();
    let plain =
        facts(job).into_iter().filter(|(_, name, _)| !name.is_empty()).map(|(_, name, value)| element(3, name, value));
    let request =
        |(name, value)| wrap(4, "qstat_l_requests", element(5, "CE_name", name) + &element(5, "CE_stringval", value));
    let running = |task: &Record| {
        let start = element(5, "JAT_start_time", seconds(task.started_at()?));
        Some(wrap(
            4,
            "ulong_sublist",
            element(5, "JAT_status", 128) + &element(5, "JAT_task_number", task.index().unwrap_or(1)) + &start,
        ))
    };
    let rest = [
        element(3, "JB_submission_time", seconds(job.submitted_at)),
        element(3, "JB_priority", job.priority.saturating_add(1024)),
        wrap(3, "JB_hard_resource_list", requests(job, "resources").into_iter().map(request).collect()),
        wrap(3, "JB_ja_tasks", tasks.iter().filter_map(running).collect()),
    ];
    wrap(2, "element", plain.chain(rest).collect())
}
