//! `qacct`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use qyard_frontend::Session;
use qyard_model::api::{Record, RecordQuery, Selection};
use qyard_model::{Bytes, Exit, Reason, Time};

use super::picks::{self, Pick};
use super::standing::long_time;
use crate::options::{Given, Syntax, Table, acts, refused};
use crate::records::{self, EVER, RecordExt};
use crate::values::{number, posix_time};
use crate::{ExitStatus, print};

const OPTIONS: Table = Table(
    Syntax::MixedWords,
    &[&[
        acts("-j [JOB]", "a record for each task of these jobs, by id, name or pattern"),
        acts("-t RANGE", "only these tasks"),
        acts("-o [USER]", "sums for each owner, or for this one"),
        acts("-q [QUEUE]", "the same for queues"),
        acts("-h [HOST]", "for hosts"),
        acts("-g [GROUP]", "for groups"),
        acts("-P [PROJECT]", "for projects"),
        acts("-A ACCOUNT", "only jobs with this account"),
        acts("-b TIME", "only jobs that started after [[CC]YY]MMDDhhmm"),
        acts("-e TIME", "or before"),
        acts("-d DAYS", "or in the last days"),
        acts("-help", "show this"),
        refused("-f -l -pe -D -slots -ar [WHAT]", "jobs cannot be picked by that"),
    ]],
);

fn tag(record: &Record, name: &str, absent: &str) -> String {
    record.tag(name).map_or(absent.into(), Bytes::to_string)
}

fn group(record: &Record) -> String {
    record.details.as_ref().map(|details| qyard_host::accounts::group_name(details.gid)).unwrap_or_default()
}

/// What sums can be by: an option, a title and a value.
type Aspect = (&'static str, &'static str, fn(&Record) -> String);

const ASPECTS: [Aspect; 6] = [
    ("h", "HOST", |record| record.course().host.clone().unwrap_or_default()),
    ("q", "CLUSTER QUEUE", |record| record.queue.clone()),
    ("g", "GROUP", group),
    ("o", "OWNER", |record| record.user.clone()),
    ("P", "PROJECT", |record| tag(record, "project", "NONE")),
    ("A", "ACCOUNT", |record| tag(record, "account", "sge")),
];

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let (given, mut session) = (super::parse(OPTIONS, "qacct [OPTION...]", &words)?, Session::brief()?);
    super::no_operands(&given)?;
    let moment = |key| {
        given
            .text(key)
            .map(|text| posix_time(&text).ok_or_else(|| anyhow!("-{key} takes [[CC]YY]MMDDhhmm")))
            .transpose()
    };
    let days = given
        .text("d")
        .map(|text| number::<u32>(&text).ok_or_else(|| anyhow!("-d takes a number of days")))
        .transpose()?;
    let (since, until) = (
        moment("b")?.or(days.map(|days| (Time::now() - Duration::from_secs(u64::from(days) * 86400)).max(Time(0)))),
        moment("e")?,
    );
    let aspects: Vec<_> = ASPECTS.iter().filter_map(|aspect| Some((aspect, given.text(aspect.0)?))).collect();
    let counts = |record: &Record| {
        let is_in_time = record
            .started_at()
            .is_some_and(|at| since.is_none_or(|since| at >= since) && until.is_none_or(|until| at <= until));
        record.state.is_final()
            && is_in_time
            && aspects.iter().all(|((.., value), wanted)| wanted.is_empty() || *wanted == value(record))
    };
    let query = RecordQuery { jobs: Selection::default(), ended_since: since.or(EVER), details: true, steps: false };
    if given.has("j") {
        return show_records(&mut session, &given, query, counts);
    }
    let details = aspects.iter().any(|((key, ..), _)| "gPA".contains(key));
    let sums = records::fold(
        &mut session,
        RecordQuery { details, ..query },
        BTreeMap::<Vec<String>, (f64, f64)>::new,
        |sums, record| {
            if counts(&record) {
                let sum = sums.entry(aspects.iter().map(|((.., value), _)| value(&record)).collect()).or_default();
                *sum = (sum.0 + record.elapsed().as_secs_f64(), sum.1 + record.course().cpu_seconds.unwrap_or(0.0));
            }
        },
    )?;
    let titles: Vec<String> = aspects.iter().map(|((_, title, _), _)| (*title).into()).collect();
    let widths: Vec<_> = (0..titles.len())
        .map(|at| sums.keys().chain([&titles]).map(|names| names[at].chars().count()).max().unwrap_or(0))
        .collect();
    let start = |names: &[String]| {
        names.iter().zip(&widths).map(|(name, width)| format!("{name:<width$} ")).collect::<String>()
    };
    let header = start(&titles)
        + "    WALLCLOCK         UTIME         STIME           CPU             MEMORY                 IO                IOW";
    let line = |(names, (wall, cpu)): (&Vec<String>, &(f64, f64))| {
        format!(
            "{}{wall:>13.0} {cpu:>13.3} {none:>13} {cpu:>13.3} {none:>18} {none:>18} {none:>18}\n",
            start(names),
            none = "0.000"
        )
    };
    let total = if titles.is_empty() { "Total System Usage\n" } else { "" };
    print(format!("{total}{header}\n{}\n{}", "=".repeat(header.len()), sums.iter().map(line).collect::<String>()))
}

fn show_records(
    session: &mut Session,
    given: &Given,
    query: RecordQuery,
    counts: impl Fn(&Record) -> bool,
) -> Result<ExitStatus> {
    let word = given.text("j").filter(|word| !word.is_empty()).unwrap_or("*".into());
    let picks = picks::look_up(session, vec![Pick::new(&word, given.text("t").as_deref())?], &["*".into()], query)?;
    let text: String = picks[0].records.iter().filter(|record| counts(record)).map(record).collect();
    ensure!(!text.is_empty(), "job {} {word} not found", if picks[0].is_by_id() { "id" } else { "name" });
    print(text)
}

fn size(bytes: f64) -> String {
    let (power, unit) = [(3, "GB"), (2, "MB"), (1, "KB")]
        .into_iter()
        .find(|(power, _)| bytes >= 1024f64.powi(*power))
        .unwrap_or((0, "B"));
    format!("{:.3}{unit}", bytes / 1024f64.powi(power))
}

/// Of what the kernel counts, it has the CPU time, as `ru_utime`, and the peak of memory.
fn record(record: &Record) -> String {
    let (course, padded) = (record.course(), |text: &dyn ToString| format!("{:<20}", text.to_string()));
    let exit = course.outcome.and_then(|outcome| outcome.exit);
    let failed = match (record.reason, exit) {
        (Some(Reason::TimeLimit | Reason::MemoryLimit | Reason::CpuLimit), _) => {
            "37  : qmaster enforced h_rt, h_cpu, or h_vmem limit"
        }
        (Some(Reason::PrologueFailed), _) => "8   : in prolog",
        (Some(Reason::StartFailed), _) => "1   : assumedly before job",
        (None, Some(Exit::Code(_))) => "0    ",
        _ => "100 : assumedly after job",
    };
    let status = match exit {
        Some(Exit::Signal(signal)) => {
            format!("{} ({})", padded(&(128 + u32::from(signal))), qyard_host::signal_description(signal))
        }
        Some(Exit::Code(code)) => padded(&code),
        None => padded(&1),
    };
    let (cpu, peak) =
        (format!("{:.3}s", course.cpu_seconds.unwrap_or(0.0)), course.peak_memory_bytes.unwrap_or(0) as f64);
    let time = |time: Option<Time>| time.map_or("-/-".into(), long_time);
    let lines = [
        ("qname", padded(&record.queue)),
        ("hostname", padded(&course.host.clone().unwrap_or_default())),
        ("group", padded(&group(record))),
        ("owner", padded(&record.user)),
        ("project", padded(&tag(record, "project", "NONE"))),
        ("department", padded(&"defaultdepartment")),
        ("jobname", padded(&record.name)),
        ("jobnumber", padded(&record.id)),
        ("taskid", record.index().map_or("undefined".into(), |index| padded(&index))),
        ("account", padded(&tag(record, "account", "sge"))),
        ("priority", padded(&record.priority)),
        ("qsub_time", long_time(record.submitted_at)),
        ("start_time", time(course.started_at)),
        ("end_time", time(course.ended_at)),
        ("granted_pe", padded(&tag(record, "pe", "NONE"))),
        ("slots", padded(&record.cpus)),
        ("failed", failed.into()),
        ("exit_status", status),
        ("ru_wallclock", format!("{}s", record.elapsed().as_secs())),
        ("ru_utime", cpu.clone()),
        ("ru_stime", "0.000s".into()),
        // Grid Engine takes the kernel's kilobytes for bytes, and scripts allow for that.
        ("ru_maxrss", size(peak / 1024.0)),
        ("cpu", cpu),
        ("maxvmem", size(peak)),
        ("category", record.tag("resources").map_or("NONE".into(), |list| format!("-l {list}"))),
    ];
    format!("{}\n{}", "=".repeat(62), lines.map(|(name, value)| format!("{name:<12} {value}\n")).concat())
}
