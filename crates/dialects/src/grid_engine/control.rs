//! `qdel`, `qhold`, `qrls` and `qmod`.

use anyhow::{Result, bail, ensure};
use qyard_frontend::Session;
use qyard_model::api::{Action, Record, RecordQuery, Selection};
use qyard_model::{Bytes, JobRef, State};

use super::picks::{self, Pick};
use super::standing::format_indices;
use crate::options::{Given, Opt, Syntax, Table, Unsupported, acts};
use crate::records::{self, RecordExt};
use crate::site::{Site, set_queue};
use crate::submission::user_name;
use crate::{ExitStatus, Failure, print};

const PICKING: &[Opt] = &[
    acts("-t RANGE", "only these tasks"),
    acts("-u USERS", "the jobs of these users; '*' for everybody's"),
    acts("-help", "show this"),
];
const QDEL: Table = Table(Syntax::MixedWords, &[&[acts("-f", "as without: what does not end is killed")], PICKING]);
const QHOLD: Table = Table(
    Syntax::MixedWords,
    &[&[acts("-h u|o|s", "there is one kind of hold, and an operator's stays theirs")], PICKING],
);
const QMOD: Table = Table(
    Syntax::MixedWords,
    &[
        &[
            acts("-sj -s", "suspend these jobs"),
            acts("-usj -us", "continue them"),
            acts("-rj -r", "end them, and queue them again"),
            acts("-cj -c", "clear their errors; here no job stays in one"),
            acts("-d", "have these queues start nothing"),
            acts("-e", "have them start jobs again"),
            acts("-sq", "the same as -d, and suspend what runs in them"),
            acts("-usq", "the same as -e, and continue all that is suspended in them"),
            acts("-cq", "clear their errors; here no queue stays in one"),
            acts("-f", "as without"),
        ],
        PICKING,
    ],
);

/// What has been done, and what not, for standard output.
pub(super) struct Report {
    pub(super) text: String,
    pub(super) status: ExitStatus,
}

impl Report {
    pub(super) fn print(self) -> Result<ExitStatus> {
        print(self.text).map(|_| self.status)
    }
}

pub(super) fn find(session: &mut Session, given: &Given) -> Result<Vec<Pick>> {
    let picks = picks::from_operands(given)?;
    ensure!(!picks.is_empty(), Failure(1, "ERROR! no option argument".into()));
    picks::look_up(
        session,
        picks,
        &picks::users(given),
        RecordQuery { details: ["l", "pe", "m", "M"].iter().any(|key| given.has(key)), ..RecordQuery::default() },
    )
}

/// Does it to what is `wanted` of the picks. `tell` words what became of one job that was not refused.
pub(super) fn carry_out(
    session: &mut Session,
    (picks, given): (&[Pick], &Given),
    (action, wanted): (Action, &dyn Fn(&Record) -> bool),
    tell: impl Fn(&Pick, &[Record]) -> String,
) -> Result<Report> {
    let mut result = records::control(
        session,
        picks.iter().flat_map(|pick| pick.targets(pick.records.iter().filter(|record| wanted(record)))).collect(),
        action,
    )?;
    result.changed.sort();
    let is_done = |records: &&[Record]| {
        !records.iter().any(wanted)
            || matches!(records[0].id.jobs, JobRef::One(id) if result.changed.binary_search(&id).is_ok())
    };
    let mut report = Report { text: String::new(), status: u8::from(!result.refused.is_empty()) };
    for pick in picks {
        report.text.extend(pick.jobs().filter(is_done).map(|records| tell(pick, records)));
        if pick.records.is_empty() {
            report.text += &pick.complaint(given);
            report.status = 1;
        }
    }
    report.text.extend(result.refused.iter().map(|refusal| format!("denied: {refusal}\n")));
    Ok(report)
}

/// `job 12`, or a `job-array task 12.3` for each.
fn subjects(pick: &Pick, records: &[Record]) -> Vec<String> {
    let (id, indices) = (records[0].id, records.iter().flat_map(Record::strides).flat_map(|stride| stride.indices()));
    if pick.is_of_tasks() {
        indices.take(qyard_model::limits::IDS).map(|index| format!("job-array task {id}.{index}")).collect()
    } else {
        vec![format!("job {id}")]
    }
}

pub(super) fn qdel(words: Vec<Bytes>) -> Result<ExitStatus> {
    let (given, mut session, user) =
        (super::parse(QDEL, "qdel [OPTION...] JOB...", &words)?, Session::new()?, user_name());
    let tell = |pick: &Pick, records: &[Record]| {
        let line = |record: &Record| match (record.is_pending(), record.index(), record.id) {
            (false, _, id) if record.course().is_ending => format!("job {id} is already in deletion\n"),
            (false, Some(index), id) => format!("{user} has registered the job-array task {id}.{index} for deletion\n"),
            (false, None, id) => format!("{user} has registered the job {id} for deletion\n"),
            (true, _, id) if !pick.is_of_tasks() => format!("{user} has deleted job {id}\n"),
            (true, Some(index), id) => format!("{user} has deleted job-array task {id}.{index}\n"),
            (true, None, id) => {
                format!("{user} has deleted job-array tasks {} of job {id}\n", format_indices(record.strides()))
            }
        };
        let mut lines: Vec<_> = records.iter().map(line).collect();
        lines.dedup();
        lines.concat()
    };
    let picks = find(&mut session, &given)?;
    carry_out(&mut session, (&picks, &given), (Action::Cancel, &|_| true), tell)?.print()
}

pub(super) fn change_hold(session: &mut Session, (picks, given): (&[Pick], &Given), holds: bool) -> Result<Report> {
    if let Some(records) =
        picks.iter().flat_map(Pick::jobs).find(|records| holds && !records.iter().any(Record::is_pending))
    {
        qyard_frontend::say(format_args!("job {} has started, so there is nothing to hold", records[0].id));
    }
    let wanted = |record: &Record| if holds { record.is_pending() } else { record.state == State::Held };
    let tell = |pick: &Pick, records: &[Record]| {
        subjects(pick, records).iter().map(|subject| format!("modified hold of {subject}\n")).collect()
    };
    carry_out(session, (picks, given), (if holds { Action::Hold } else { Action::Release }, &wanted), tell)
}

fn hold_or_release(usage: &str, words: &[Bytes], holds: bool) -> Result<ExitStatus> {
    let (given, mut session) = (super::parse(QHOLD, usage, words)?, Session::new()?);
    given.check_letters("h", "uos")?;
    let picks = find(&mut session, &given)?;
    Ok(change_hold(&mut session, (&picks, &given), holds)?.print()? * 3)
}

pub(super) fn qhold(words: Vec<Bytes>) -> Result<ExitStatus> {
    hold_or_release("qhold [OPTION...] JOB...", &words, true)
}

pub(super) fn qrls(words: Vec<Bytes>) -> Result<ExitStatus> {
    hold_or_release("qrls [OPTION...] JOB...", &words, false)
}

pub(super) fn qmod(words: Vec<Bytes>) -> Result<ExitStatus> {
    let (given, mut session, user) =
        (super::parse(QMOD, "qmod OPTION JOB...|QUEUE...", &words)?, Session::new()?, user_name());
    let (action, done) =
        match given.items().map(|(key, _)| key).filter(|key| !["f", "t", "u"].contains(key)).collect::<Vec<_>>()[..] {
            ["sj"] => (Action::Suspend, format!("{user} - suspended")),
            ["usj"] => (Action::Resume, format!("{user} - unsuspended")),
            ["rj"] => (Action::Requeue { hold: false }, "Pushed rescheduling of".into()),
            ["cj"] => {
                let picks = find(&mut session, &given)?;
                let tell = |_: &Pick, records: &[Record]| format!("Job {} is not in error state\n", records[0].id);
                return carry_out(&mut session, (&picks, &given), (Action::Resume, &|_| false), tell)?.print();
            }
            [deed] => return change_queues(&mut session, &given, deed),
            _ => bail!("give one thing to do; `qmod -help` lists them"),
        };
    let (picks, tell) = (find(&mut session, &given)?, |pick: &Pick, records: &[Record]| {
        subjects(pick, records).iter().map(|subject| format!("{done} {subject}\n")).collect()
    });
    carry_out(&mut session, (&picks, &given), (action, &|_| true), tell)?.print()
}

fn change_queues(session: &mut Session, given: &Given, deed: &str) -> Result<ExitStatus> {
    let (site, user) = (Site::read(session)?, user_name());
    let words = given.operands.iter().map(Bytes::to_string).collect::<Vec<_>>().join(",");
    ensure!(!words.is_empty(), Failure(1, "ERROR! no option argument".into()));
    for word in crate::values::split_list(&words) {
        let queues = site.queues_like(word);
        ensure!(!queues.is_empty(), Failure(1, format!("invalid queue or job \"{word}\"")));
        for queue in queues {
            let is_part =
                word.split_once('@').is_some_and(|(_, hosts)| hosts != "*") && site.hosts_of(queue).count() > 1;
            ensure!(!is_part, Unsupported("changing a queue on one host".into(), "use `qyard host drain`"));
            let (stops, name) = (["d", "sq"].contains(&deed), &queue.name);
            if deed == "cq" {
                print(format!("Queue instance \"{name}\" is already in the specified state: no error\n"))?;
                continue;
            }
            set_queue(session, name, &[("paused", stops)])?;
            if deed.ends_with('q') {
                let jobs = Selection {
                    queue: Some(name.clone()),
                    user: Some(Selection::ALL_USERS.into()),
                    ..Selection::default()
                };
                session
                    .control(&qyard_model::api::Control {
                        jobs,
                        action: if stops { Action::Suspend } else { Action::Resume },
                    })?
                    .refused
                    .into_iter()
                    .next()
                    .map_or(Ok(()), Err)?;
            }
            let state = [("d", "disabled"), ("e", "enabled"), ("sq", "suspended")]
                .iter()
                .find(|it| it.0 == deed)
                .map_or("unsuspended", |it| it.1);
            for host in site.hosts_of(queue) {
                print(format!(
                    "{user}@{} changed state of \"{name}@{}\" ({state})\n",
                    qyard_host::machine::host_name(),
                    host.name
                ))?;
            }
        }
    }
    Ok(0)
}
