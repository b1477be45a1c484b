//! `qhost`.

use anyhow::Result;
use qyard_frontend::Session;
use qyard_model::Bytes;
use qyard_model::api::HostRow;

use super::qstat;
use super::standing::{XML_START, format_indices, push_cell, push_job, queue_instance};
use crate::options::{Syntax, Table, Unsupported, acts, refused};
use crate::records::RecordExt;
use crate::site::Site;
use crate::{ExitStatus, print};

const OPTIONS: Table = Table(
    Syntax::MixedWords,
    &[&[
        acts("-h HOSTS", "only these"),
        acts("-q", "with their queues"),
        acts("-j", "with their jobs"),
        acts("-u USERS", "with these users' jobs"),
        acts("-xml", "as XML"),
        acts("-help", "show this"),
        refused("-F -l [RESOURCES]", "`qyard hosts` shows what each has"),
        refused("-ncb", "it has one set of columns"),
    ]],
);

const HEADER: &str = "HOSTNAME                ARCH         NCPU NSOC NCOR NTHR  LOAD  MEMTOT  MEMUSE  SWAPTO  SWAPUS";
const JOB_HEADER: &str =
    "   job-ID  prior   name       user         state submit/start at     queue      master ja-task-ID ";

/// Their names in XML, and their widths.
const COLUMNS: [(&str, usize); 10] = [
    ("arch_string", 12),
    ("num_proc", 4),
    ("m_socket", 4),
    ("m_core", 4),
    ("m_thread", 4),
    ("load_avg", 5),
    ("mem_total", 7),
    ("mem_used", 7),
    ("swap_total", 7),
    ("swap_used", 7),
];

fn size(bytes: u64) -> String {
    let (shift, unit) = [(40, "T"), (30, "G"), (20, "M"), (10, "K")]
        .into_iter()
        .find(|(shift, _)| bytes >> shift > 0)
        .unwrap_or((0, ""));
    format!("{:.1}{unit}", bytes as f64 / (1u64 << shift) as f64)
}

fn values(site: &Site, host: Option<&HostRow>) -> [String; 10] {
    let (capacity, vitals) = (host.map(|host| &host.standing.capacity), host.and_then(|host| site.vitals(host)));
    let cpus = capacity.map(|capacity| capacity.cpus.to_string());
    [
        host.map(|_| super::architecture()),
        cpus.clone(),
        host.map(|_| "1".into()),
        cpus.clone(),
        cpus,
        vitals.map(|it| format!("{:.2}", it.load)),
        capacity.map(|capacity| size(capacity.memory_bytes)),
        vitals.map(|it| size(it.memory_used_bytes)),
        vitals.map(|it| size(it.swap_bytes)),
        vitals.map(|it| size(it.swap_used_bytes)),
    ]
    .map(|value| value.unwrap_or("-".into()))
}

pub(super) fn main(words: Vec<Bytes>) -> Result<ExitStatus> {
    let (given, mut session) = (super::parse(OPTIONS, "qhost [OPTION...]", &words)?, Session::brief()?);
    super::no_operands(&given)?;
    let (is_xml, has_jobs) = (given.has("xml"), given.has("j") || given.has("u"));
    anyhow::ensure!(!is_xml || !has_jobs, Unsupported("-xml with -j".into(), "use `qstat -f -xml`"));
    let (site, names) = (Site::read(&mut session)?, given.list("h"));
    if let Some(name) = names.iter().find(|name| site.hosts.iter().all(|host| host.name != **name)) {
        anyhow::bail!("can't resolve hostname \"{name}\"");
    }
    let jobs = if has_jobs { qstat::jobs(&mut session, &given, true)? } else { Vec::new() };
    let instances = if given.has("q") { qstat::instances(&mut session, &site)? } else { Vec::new() };
    let mut text =
        if is_xml { format!("{XML_START}<qhost>\n") } else { format!("{HEADER}\n{}\n", "-".repeat(HEADER.len())) };
    for host in [None]
        .into_iter()
        .chain(site.hosts.iter().filter(|host| names.is_empty() || names.contains(&host.name)).map(Some))
    {
        let name = host.map_or("global", |host| &host.name);
        let (cells, queues) =
            (values(&site, host).into_iter().zip(COLUMNS), instances.iter().filter(|instance| instance.host == name));
        if is_xml {
            text += &format!(" <host name='{name}'>\n");
            text.extend(cells.map(|(value, (key, _))| format!("   <hostvalue name='{key}'>{value}</hostvalue>\n")));
            for it in queues {
                let values = [
                    ("qtype_string", "BIP".into()),
                    ("slots_used", it.used.to_string()),
                    ("slots", it.total.to_string()),
                    ("state_string", it.state.into()),
                ];
                let values = values.map(|(key, value): (_, String)| {
                    format!("   <queuevalue qname='{}' name='{key}'>{value}</queuevalue>\n", it.queue)
                });
                text += &format!(" <queue name='{}'>\n{} </queue>\n", it.queue, values.concat());
            }
            text += " </host>\n";
            continue;
        }
        text += &format!("{name:<23}");
        text.extend(cells.map(|(value, (key, width))| {
            if key == "arch_string" { format!(" {value:<width$}") } else { format!(" {value:>width$}") }
        }));
        text.push('\n');
        text.extend(queues.map(|it| {
            format!("   {:<20} BIP   {:<13} {}\n", it.queue, format!("0/{}/{}", it.used, it.total), it.state)
        }));
        for (at, job) in jobs.iter().filter(|job| job.course().host.as_deref() == Some(name)).enumerate() {
            text += &if at == 0 { format!("{JOB_HEADER}\n   {}\n   ", "-".repeat(HEADER.len())) } else { "   ".into() };
            push_job(&mut text, job);
            push_cell(&mut text, &queue_instance(job), 10);
            text += &format!("MASTER {}\n", format_indices(job.strides()));
        }
    }
    print(text + if is_xml { "</qhost>\n" } else { "" })
}
