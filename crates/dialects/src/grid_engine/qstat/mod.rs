//! `qstat`.

mod detail;
mod queues;

use std::cmp::Reverse;

use anyhow::{Result, bail};
use qyard_frontend::Session;
use qyard_model::api::{Record, RecordQuery, Selection};
use qyard_model::{Bytes, Reason, State, Time};

use super::standing::{self, XML_START, element, format_indices, push_cell, push_job, queue_instance};
use crate::options::{Given, Syntax, Table, acts, refused};
use crate::records::{self, RecordExt};
use crate::site::Site;
use crate::values::{iso_time, push_padded};
use crate::{ExitStatus, Failure, print};
pub(super) use detail::{mail_letters, requests};
pub(super) use queues::instances;

const OPTIONS: Table = Table(
    Syntax::MixedWords,
    &[&[
        acts("-u USERS", "these users' jobs, and not yours; '*' for everybody's"),
        acts("-s STATES", "pending (p), running (r), suspended (s), held (h), all those (a), or lately ended (z)"),
        acts("-q QUEUES", "only in these queues"),
        acts("-j [JOBS]", "all about these jobs"),
        acts("-f", "by queue and host"),
        acts("-ne", "without the empty ones"),
        acts("-g c|d|t", "a line for each queue (c), or for each task (d)"),
        acts("-r", "with full names and requests"),
        acts("-xml", "as XML"),
        acts("-ncb", "without bindings"),
        acts("-help", "show this"),
        refused("-ext -pri -urg -t", "use -j for more about a job"),
        refused("-F -explain -qs -l -pe -U [WHAT]", "`qyard queue show` and `qyard why` have that"),
    ]],
);

/// How long a job that has ended is listed by `-s z`.
const LATELY: std::time::Duration = std::time::Duration::from_secs(3600);

const HEADER: &str = "job-ID  prior   name       user         state submit/start at     queue                          slots ja-task-ID \n";

fn is_in(states: &str, record: &Record) -> bool {
    let holds = [
        ("hu", record.state == State::Held && !record.locked),
        ("ho", record.locked),
        ("hs", false),
        ("hd", false),
        ("hj", record.reason == Some(Reason::Dependency)),
        ("ha", record.reason == Some(Reason::StartTime)),
    ];
    let rest = holds.iter().fold(states.to_owned(), |rest, (kind, _)| rest.replace(kind, ""));
    let is_held = holds.iter().any(|(kind, has)| *has && (states.contains(kind) || rest.contains('h')));
    match standing::state(record) {
        "z" => rest.contains('z'),
        "s" => rest.contains(['s', 'a']),
        "r" | "dr" => rest.contains(['r', 'a']),
        _ => rest.contains(['p', 'a']) || is_held,
    }
}

/// The caller's by default. Those that run come first, and those that are held last.
pub(super) fn jobs(session: &mut Session, given: &Given, everybody_by_default: bool) -> Result<Vec<Record>> {
    let (users, states) = (super::picks::users(given), given.text("s"));
    given.check_letters("g", "cdt")?;
    if let Some(states) = states.as_ref().filter(|states| states.contains(|c| !"prszhuodja".contains(c))) {
        bail!("invalid option argument \"-s {states}\"");
    }
    let user = if users.len() > 1 { Some(Selection::ALL_USERS.into()) } else { users.first().cloned() };
    let query = RecordQuery {
        jobs: Selection { all: !everybody_by_default, user, ..Selection::default() },
        ended_since: states.as_ref().filter(|states| states.contains('z')).map(|_| Time::now() - LATELY),
        details: given.has("r"),
        steps: false,
    };
    let mut jobs = records::fetch(session, query)?;
    jobs.retain(|job| {
        (users.len() < 2 || users.iter().any(|user| *user == job.user || user == "*"))
            && states.as_ref().is_none_or(|states| is_in(states, job))
    });
    if given.list("g").concat().contains('d') {
        records::check_task_count(jobs.iter())?;
        jobs = jobs.into_iter().flat_map(Record::split).collect();
    }
    jobs.sort_by_key(|job| (job.is_pending(), standing::state(job) == "hqw", Reverse(job.priority)));
    Ok(jobs)
}

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let (given, mut session) = (super::parse(OPTIONS, "qstat [OPTION...]", &words)?, Session::brief()?);
    if given.has("j") {
        return detail::main(&mut session, &given);
    }
    super::no_operands(&given)?;
    let is_summary = given.list("g").concat().contains('c');
    let mut site = (given.has("f") || given.has("q") || is_summary).then(|| Site::read(&mut session)).transpose()?;
    let mut jobs = jobs(&mut session, &given, false)?;
    if let Some(site) = site.as_mut().filter(|_| given.has("q")) {
        let names: Vec<_> =
            given.list("q").iter().flat_map(|word| site.queues_like(word)).map(|queue| queue.name.clone()).collect();
        anyhow::ensure!(
            !names.is_empty(),
            Failure(1, format!("qyard: there is no queue {}", given.list("q").join(",")))
        );
        site.queues.retain(|queue| names.contains(&queue.name));
        jobs.retain(|job| names.contains(&job.queue));
    }
    let (running, pending) = jobs.split_at(jobs.partition_point(|job| !job.is_pending()));
    let view = View {
        is_xml: given.has("xml"),
        has_requests: given.has("r"),
        has_queue: !given.has("f"),
        has_binding: !given.has("ncb"),
    };
    let first_part = match &site {
        Some(site) if is_summary => {
            return print(queues::summary(&queues::instances(&mut session, site)?, view.is_xml));
        }
        Some(site) if given.has("f") => {
            queues::full(&queues::instances(&mut session, site)?, running, view, given.has("ne"))
        }
        _ => view.lines(running, 2),
    };
    let second_part = view.lines(pending, 2);
    print(match () {
        () if view.is_xml => format!(
            "{XML_START}<job_info>\n  <queue_info>\n{first_part}  </queue_info>\n  <job_info>\n{second_part}  </job_info>\n</job_info>\n"
        ),
        () if given.has("f") && !pending.is_empty() => {
            format!("{first_part}\n{0}\n{1}\n{0}\n{second_part}", "#".repeat(76), " - PENDING JOBS".repeat(5))
        }
        () if given.has("f") || jobs.is_empty() => first_part,
        () => [HEADER, &"-".repeat(HEADER.len() - 2), "\n", &first_part, &second_part].concat(),
    })
}

#[derive(Clone, Copy)]
struct View {
    is_xml: bool,
    has_requests: bool,
    has_queue: bool,
    has_binding: bool,
}

impl View {
    fn lines<'a>(self, jobs: impl IntoIterator<Item = &'a Record>, depth: usize) -> String {
        let mut text = String::new();
        jobs.into_iter().for_each(|job| {
            if self.is_xml { self.push_xml(&mut text, job, depth) } else { self.push_line(&mut text, job) }
        });
        text
    }

    fn push_line(self, text: &mut String, job: &Record) {
        push_job(text, job);
        self.has_queue.then(|| push_cell(text, &queue_instance(job), 30));
        push_padded(text, &job.cpus.to_string(), 5, true);
        text.extend([" ", &if job.tasks.is_some() { format_indices(job.strides()) } else { "       ".into() }, "\n"]);
        if self.has_requests {
            let listed = |tag| {
                detail::requests(job, tag)
                    .iter()
                    .map(|(name, value)| format!("{name}={value} (0.000000)"))
                    .collect::<Vec<_>>()
                    .join("\n                         ")
            };
            let lines = [
                ("Full jobname:", Some(job.name.clone())),
                ("Master Queue:", Some(queue_instance(job)).filter(|name| !name.is_empty())),
                ("Requested PE:", job.tag("pe").map(|name| format!("{name} {}", job.cpus))),
                ("Hard Resources:", Some(listed("resources"))),
                ("Soft Resources:", Some(listed("soft-resources"))),
                ("Predecessor Jobs: ", detail::predecessors(job)),
                ("Binding:", self.has_binding.then(|| "NONE".into())),
            ];
            text.extend(lines.into_iter().filter_map(|(label, value)| Some(format!("       {label:<18}{}\n", value?))));
        }
    }

    fn push_xml(self, text: &mut String, job: &Record, depth: usize) {
        let (indent, is_running) = ("  ".repeat(depth), !job.is_pending() && !job.state.is_final());
        let children = [
            ("JB_job_number", Some(job.id.to_string())),
            ("JAT_prio", Some(standing::urgency(job))),
            ("JB_name", Some(job.name.clone())),
            ("JB_owner", Some(job.user.clone())),
            ("state", Some(standing::state(job).into())),
            (if is_running { "JAT_start_time" } else { "JB_submission_time" }, Some(iso_time(standing::since(job)))),
            ("queue_name", self.has_queue.then(|| queue_instance(job))),
            ("slots", Some(job.cpus.to_string())),
            ("tasks", job.tasks.as_ref().map(|_| format_indices(job.strides()))),
            ("full_job_name", self.has_requests.then(|| job.name.clone())),
        ];
        *text += &format!("{indent}<job_list state=\"{}\">\n", if is_running { "running" } else { "pending" });
        text.extend(children.into_iter().filter_map(|(name, value)| Some(element(depth + 1, name, value?))));
        for (name, value) in detail::requests(job, "resources") {
            let [name, value] = [name, value].map(quick_xml::escape::escape);
            *text += &format!(
                "{indent}  <hard_request name=\"{name}\" resource_contribution=\"0.000000\">{value}</hard_request>\n"
            );
        }
        *text += &format!("{indent}</job_list>\n");
    }
}
