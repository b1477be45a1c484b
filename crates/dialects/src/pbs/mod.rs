//! The `#PBS` directives of Torque, PBS Pro and NEC's NQSV.

mod resources;

use anyhow::{Result, anyhow, bail, ensure};
use bstr::ByteSlice;
use qyard_frontend::Session;
use qyard_model::api::{After, JobOptions, Submission};
use qyard_model::{ArraySpec, Bytes, Condition, HostFile, OutputPattern, RequeueOn, template};

use crate::foreign::System;
use crate::options::{Given, Syntax, Table, Unsupported, acts, describes, refused};
use crate::script::Directives;
use crate::site::Site;
use crate::submission::{ONE_HOST, Variables, assignments, mail_events, path_for_any_host, set_folder, set_mail};
use crate::values::{number, posix_time, split_list};
use resources::Request;

pub(crate) const SYSTEM: System = System {
    name: "pbs",
    directives: Directives { prefix: b"#PBS", table: OPTIONS, end_at_first_command: true },
    only_for_its_command: &[],
    wishes,
    environment,
};

const OPTIONS: Table = Table(
    Syntax::Mixed,
    &[&[
        acts("-N --name NAME", "a name"),
        acts("-q --queue NAME", "the queue"),
        acts("-l RESOURCES", "what it books and is limited to"),
        acts("-t INDICES", "an array"),
        acts("-J INDICES", "the same"),
        acts("-b N", "how many hosts: 1"),
        acts("-o FILE", "standard output"),
        acts("-e FILE", "standard error"),
        acts("-j oe|eo|o|e|n", "both to one file"),
        acts("-d -w FOLDER", "run there"),
        acts("-S SHELL", "what reads the script"),
        acts("-v NAME[=VALUE],...", "variables"),
        acts("-V", "all of yours, which it has anyway"),
        acts("-a TIME", "start no sooner"),
        acts("-h", "do not start until released"),
        acts("-p PRIORITY", "among your jobs"),
        acts("-r y|n", "run it again if its host is lost"),
        acts("-m EVENTS", "mail"),
        acts("-M ADDRESS", "where that goes"),
        acts("-W ATTRIBUTES", "depend, group_list, umask and max_run_subjobs"),
        acts("-n --exclusive", "all the CPUs of a host"),
        acts("-T TOPOLOGY", "an MPI library, which is only recorded"),
        acts("-c n", "no checkpoints"),
        acts("--after IDS", "start when these have ended"),
        acts("--cpunum-lhost N", "CPUs"),
        acts("--gpunum-lhost N", "GPUs"),
        acts("--memsz-lhost SIZE", "memory"),
        acts("--cputim-lhost TIME", "CPU time"),
        describes("-A --account NAME"),
        describes("-P --project NAME"),
        describes("--group NAME"),
        describes("-k --keep WHICH"),
        describes("-R --remove WHICH"),
        refused("-I -X -x", "use `qyard run --pty`"),
        refused("-u NAME", "a job runs as whoever submits it"),
        refused("-D FOLDER", "it changes no job's root folder"),
        refused("--venode --venum-lhost N", "declare a resource, and use -l NAME=N"),
        refused("--accept-sigterm --warning-signal HOW", "use #QYARD --warn"),
    ]],
);

/// `stream` is `o` or `e`, as in the name that a file in a folder gets.
fn file_pattern(path: &Bytes, stream: char, given: &Given, is_array: bool) -> OutputPattern {
    let path = path_for_any_host(path);
    let here = qyard_frontend::surroundings::current_folder().map(Bytes::from).unwrap_or_default();
    let home = std::env::home_dir().map(Bytes::from).unwrap_or_default();
    let (here, home) = (template::literal(&*here), template::literal(&*home));
    let words: [(&str, &[u8]); 9] = [
        ("PBS_JOBID", b"{number}"),
        ("PBS_JOBNAME", b"{name}"),
        ("PBS_ARRAYID", b"{task}"),
        ("PBS_ARRAY_INDEX", b"{task}"),
        ("PBS_O_WORKDIR", &here),
        ("HOME", &home),
        ("^array_index^", b"{task}"),
        ("%r", b"{id}"),
        ("%s", b"{task}"),
    ];
    let mut pattern = template::literal(&*path);
    for (word, value) in words {
        pattern = match word.starts_with(['^', '%']) {
            true => pattern.replace(word, value),
            false => pattern.replace(format!("${{brace}}{word}}}"), value).replace(format!("${word}"), value),
        };
    }
    if path.ends_with(b"/") || path.as_path().is_dir() {
        pattern = [pattern.trim_end_with(|c| c == '/'), format!("/{{name}}.{stream}{{id}}").as_bytes()].concat();
        pattern.extend(if is_array { &b"-{task}"[..] } else { b"" });
    }
    let mut pattern = OutputPattern(Bytes(pattern));
    // Torque, whose spelling this is, numbers the files by itself.
    if given.has("t") && !pattern.is_per_task() && !pattern.0.starts_with(b"/dev/") {
        pattern.0.0.extend(b"-{task}");
    }
    pattern
}

fn set_attribute(job: &mut JobOptions, attribute: &str) -> Result<()> {
    let (name, value) = attribute.split_once('=').unwrap_or((attribute, ""));
    match name {
        "depend" => return set_dependencies(job, value),
        // A list of dependencies has commas too.
        _ if name.starts_with("after") => return set_dependencies(job, attribute),
        "max_run_subjobs" => job.at_once = Some(number(value).ok_or_else(|| anyhow!("-W {attribute} is no count"))?),
        "umask" => {}
        "group_list" => _ = job.tags.insert("group".into(), value.into()),
        _ => bail!(Unsupported(format!("-W {name}"), "it has depend, group_list, umask and max_run_subjobs")),
    }
    Ok(())
}

fn set_dependencies(job: &mut JobOptions, text: &str) -> Result<()> {
    let (kind, ids) =
        text.split_once(':').ok_or_else(|| anyhow!("a dependency looks like afterok:12, and not {text}"))?;
    let condition = match kind.strip_suffix("array").unwrap_or(kind) {
        "after" | "afterstart" => Condition::Started,
        "afterok" => Condition::Succeeded,
        "afternotok" => Condition::Failed,
        "afterany" => Condition::Ended,
        _ => bail!(Unsupported(format!("depend={kind}"), "it has after, afterok, afternotok and afterany")),
    };
    for id in ids.split([':', ',']) {
        let id = id.replace("[]", "").replace('[', "_").replace(']', "").parse()?;
        job.after.get_or_insert_default().push(After { id, condition });
    }
    Ok(())
}

fn wishes(given: &Given, session: &mut Session, is_array: bool) -> Result<Submission> {
    ensure!(
        given.text("b").is_none_or(|count| count == "1"),
        Unsupported(format!("-b {}", given.text("b").unwrap_or_default()), ONE_HOST)
    );
    ensure!(
        given.text("c").is_none_or(|when| ["n", "none"].contains(&when.as_str())),
        Unsupported("-c".into(), "it takes no checkpoints")
    );
    let array: Option<ArraySpec> = given.last_of(&["t", "J"]).map(|(_, text)| text.to_string().parse()).transpose()?;
    let request = Request::of(given)?;
    let mut job = JobOptions {
        name: given.get("name").cloned(),
        at_once: array.as_ref().and_then(|array| array.at_once),
        ..request.job
    };
    job.tags.extend(given.tags());
    if let Some(topology) = given.text("T") {
        ensure!(
            topology.contains("mpi") || topology == "distrib",
            Unsupported(format!("-T {topology}"), "a queue can have a prologue")
        );
        job.tags.insert("topology".into(), topology.as_str().into());
    }
    let invalid = |key: &str| anyhow!("-{key} cannot be {}", given.text(key).unwrap_or_default());
    job.start_at = given.text("a").map(|text| posix_time(&text).ok_or_else(|| invalid("a"))).transpose()?;
    job.priority = given.text("p").map(|text| text.parse().map_err(|_| invalid("p"))).transpose()?;
    job.requeue_on = given.text("r").map(|word| RequeueOn { loss: word.eq_ignore_ascii_case("y"), exit_code: None });
    let events = given.text("m").map(|letters| mail_events(&letters).ok_or_else(|| invalid("m"))).transpose()?;
    set_mail(&mut job, events, given.text("M"));
    given.get("d").map_or(Ok(()), |folder| set_folder(&mut job, folder.as_path()))?;
    given.list("W").iter().try_for_each(|attribute| set_attribute(&mut job, attribute))?;
    given.list("after").iter().try_for_each(|id| set_dependencies(&mut job, &format!("afterany:{id}")))?;
    job.environment.extend(given.items().filter(|(key, _)| *key == "v").flat_map(|(_, list)| assignments(list)));

    let file = |key, stream| given.get(key).map(|path| file_pattern(path, stream, given, is_array || array.is_some()));
    (job.output, job.error, job.merges) = match given.text("j").as_deref() {
        Some("oe" | "o") => (file("o", 'o'), None, Some(true)),
        Some("eo" | "e") => (file("e", 'e'), None, Some(true)),
        Some("n") | None => (file("o", 'o'), file("e", 'e'), None),
        Some(_) => return Err(invalid("j")),
    };
    // What follows an @ is the other site's server.
    let queue = given.text("queue").and_then(|queue| split_list(queue.split('@').next()?).next().map(String::from));
    if request.is_exclusive || given.has("exclusive") {
        job.cpus = Site::read(session)?.whole_host(queue.as_deref(), &job).or(job.cpus);
    }
    let umask = given
        .list("W")
        .iter()
        .rev()
        .find_map(|attribute| Some(u32::from_str_radix(attribute.strip_prefix("umask=")?, 8)))
        .transpose()
        .map_err(|_| anyhow!("-W umask takes an octal number"))?;
    job.host_file = Some(HostFile { line: "{host}".into(), times: request.ranks.try_into().unwrap_or(u16::MAX) });
    Ok(Submission {
        queue,
        array: array.map(|array| array.indices),
        hold: given.has("h"),
        umask,
        options: job,
        ..Submission::default()
    })
}

fn environment(given: &Given, inherited: Vec<Bytes>, job: &Submission) -> Result<Vec<Bytes>> {
    let mut own = Variables::default();
    own.of_submitter("PBS_O_", &["HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"])?;
    own.filled("PBS_JOBID", "{number}");
    own.filled("PBS_JOBNAME", "{name}");
    own.filled("PBS_QUEUE PBS_O_QUEUE", "{queue}");
    own.filled("PBS_NODEFILE", "{hostfile}");
    own.filled("PBS_NP PBS_NUM_PPN NCPUS", "{cpus}");
    own.filled("PBS_NUM_NODES PBS_TASKNUM", "1");
    own.filled("PBS_NODENUM PBS_VNODENUM", "0");
    own.filled("PBS_ENVIRONMENT", "PBS_BATCH");
    own.filled("ENVIRONMENT", "BATCH");
    job.options.time_limit_seconds.into_iter().for_each(|seconds| own.number("PBS_WALLTIME", seconds.ceil()));
    let is_set = job.options.environment.iter().any(|entry| entry.starts_with(b"OMP_NUM_THREADS="));
    Request::of(given)?
        .threads
        .filter(|_| !is_set)
        .into_iter()
        .for_each(|threads| own.number("OMP_NUM_THREADS", threads));
    if job.array.is_some() {
        own.filled("PBS_ARRAYID PBS_ARRAY_INDEX PBS_SUBREQNO", "{task}");
        own.filled("PBS_ARRAY_ID", "{id}");
    }
    Ok([inherited, own.0].concat())
}
