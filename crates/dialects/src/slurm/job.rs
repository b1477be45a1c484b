//! From the options of `sbatch`, `srun` and `salloc` to what qyard is asked for.

use anyhow::{Result, bail, ensure};
use qyard_frontend::Session;
use qyard_model::api::{After, JobOptions, Submission};
use qyard_model::{ArraySpec, Bytes, Condition, MailEvent, OutputPattern, Reach, RequeueOn, Warning};

use super::hostlist;
use super::values::{self, Piece};
use crate::options::{Given, Unsupported};
use crate::site::{Site, first_known_queue};
use crate::submission::{ONE_HOST, set_folder, set_mail, user_name};
use crate::values::{Invalid, number, split_list};

/// What `%a` is outside an array.
pub(super) const NO_TASK: &str = "4294967294";

/// The option's value, read by `read`.
pub(super) fn value<T>(given: &Given, key: &str, read: impl Fn(&str) -> Option<T>) -> Result<Option<T>, Invalid> {
    given.text(key).map(|text| read(&text).ok_or_else(|| Invalid(format!("Invalid --{key} specification")))).transpose()
}

pub(super) fn count(given: &Given, key: &str) -> Result<Option<u32>> {
    let read = |text: String| {
        number(&text)
            .filter(|count| *count > 0)
            .ok_or_else(|| anyhow::anyhow!("Invalid numeric value \"{text}\" for --{key}."))
    };
    given.text(key).map(read).transpose()
}

/// How many there are of tasks and GPUs, where the options say.
pub(super) struct Shape {
    pub(super) tasks: Option<u32>,
    pub(super) cpus_per_task: Option<u32>,
    pub(super) gpus: Option<u32>,
    pub(super) gpu_model: Option<String>,
}

/// `[MODEL:]N` or `MODEL`.
fn gpus(text: &str) -> Option<(Option<String>, u32)> {
    match text.rsplit_once(':') {
        Some((model, count)) => Some((Some(model.into()), number(count)?)),
        None => Some(number(text).map_or((Some(text.into()), 1), |count| (None, count))).filter(|_| !text.is_empty()),
    }
}

/// The items of `--gres` and `--licenses`, each a name and what follows it.
fn resources(given: &Given, key: &str) -> Vec<(String, String)> {
    let list = given.text(key).filter(|list| !list.eq_ignore_ascii_case("none")).unwrap_or_default();
    let items = split_list(&list).map(|item| item.strip_prefix("gres:").or(item.strip_prefix("gres/")).unwrap_or(item));
    items
        .map(|item| item.split_once([':', '=', '*']).unwrap_or((item, "1")))
        .map(|(name, rest)| (name.into(), rest.into()))
        .collect()
}

impl Shape {
    pub(super) fn of(given: &Given) -> Result<Self> {
        let least_nodes = value(given, "nodes", |text| number::<u32>(text.split(['-', ',']).next()?))?;
        ensure!(least_nodes <= Some(1), Unsupported(format!("--nodes={}", least_nodes.unwrap_or(0)), ONE_HOST));
        let mut of_gres = resources(given, "gres").into_iter().filter(|(name, _)| name == "gpu");
        let (of_gres, another) = (of_gres.next(), of_gres.next());
        ensure!(
            another.is_none(),
            Unsupported("--gres with two kinds of GPU".into(), "a job's GPUs are of one model, or of any")
        );
        let of_gres =
            of_gres.map(|(_, rest)| gpus(&rest).ok_or(Invalid("Invalid --gres specification".into()))).transpose()?;
        let total = value(given, "gpus", gpus)?.or(value(given, "gpus-per-node", gpus)?).or(of_gres);
        let (each, tasks_per_gpu) = (value(given, "gpus-per-task", gpus)?, count(given, "ntasks-per-gpu")?);
        let total_count = total.as_ref().map(|(_, count)| *count);
        let tasks = (count(given, "ntasks")?.or(count(given, "ntasks-per-node")?))
            .or(total_count.zip(tasks_per_gpu).map(|(gpus, tasks)| gpus.saturating_mul(tasks)))
            .or(total_count.zip(each.as_ref()).and_then(|(gpus, (_, each))| gpus.checked_div(*each)))
            .or(count(given, "ntasks-per-socket")?
                .zip(number(&given.text("sockets-per-node").unwrap_or("1".into())))
                .map(|(each, sockets)| each.saturating_mul(sockets)))
            .filter(|tasks| *tasks > 0);
        let for_tasks = each.map(|(model, each)| (model, each.saturating_mul(tasks.unwrap_or(1))));
        let for_tasks = for_tasks.or(tasks.zip(tasks_per_gpu).map(|(tasks, each)| (None, tasks.div_ceil(each))));
        let (gpu_model, gpus) = total.or(for_tasks).unzip();
        let for_gpus = count(given, "cpus-per-gpu")?
            .zip(gpus)
            .map(|(each, gpus)| each.saturating_mul(gpus).div_ceil(tasks.unwrap_or(1)));
        let cpus_per_task = count(given, "cpus-per-task")?.or(for_gpus).filter(|cpus| *cpus > 0);
        Ok(Self { tasks, cpus_per_task, gpus, gpu_model: gpu_model.flatten() })
    }
}

/// Whether `--open-mode` says to append.
pub(super) fn appends(given: &Given) -> Result<Option<bool>, Invalid> {
    value(given, "open-mode", |mode| "at".find(mode.chars().next()?.to_ascii_lowercase()).map(|at| at == 0))
}

pub(super) fn wishes(given: &Given, session: &mut Session, is_array: bool) -> Result<Submission> {
    super::check_cluster(given)?;
    ensure!(
        given.text("propagate").is_none_or(|limits| limits.eq_ignore_ascii_case("none")),
        Unsupported("--propagate".into(), "use `ulimit` in the job, or a queue's default.stack and the like")
    );
    let array =
        given.text("array").map(|text| text.strip_suffix("%0").unwrap_or(&text).parse::<ArraySpec>()).transpose();
    let array = array.map_err(|refusal| {
        anyhow::anyhow!("Batch job submission failed: Invalid job array specification\nqyard: {refusal}")
    })?;
    let mut job = JobOptions {
        name: given.get("job-name").filter(|name| !name.is_empty()).cloned(),
        time_limit_seconds: value(given, "time", values::time_limit)?,
        start_at: value(given, "begin", |text| values::moment(text, false))?,
        at_once: array.as_ref().and_then(|array| array.at_once),
        tags: given.tags(),
        ..JobOptions::default()
    };
    let nice = value(given, "nice", |text| if text.is_empty() { Some(100) } else { text.parse::<i32>().ok() })?;
    job.priority =
        value(given, "priority", |text| text.eq_ignore_ascii_case("top").then_some(i32::MAX).or(text.parse().ok()))?
            .or(nice.map(i32::saturating_neg));
    given.get("chdir").map_or(Ok(()), |folder| set_folder(&mut job, folder.as_path()))?;
    given.text("dependency").map_or(Ok(()), |list| set_dependencies(&mut job, &list))?;
    ensure!(
        given.text("kill-on-invalid-dep").is_none_or(|word| word.eq_ignore_ascii_case("yes")),
        Unsupported("--kill-on-invalid-dep=no".into(), "such a job is cancelled, and `qyard retry` brings it back")
    );
    match given.last_of(&["requeue", "no-requeue"]) {
        Some(("requeue", _)) => job.requeue_on = Some(RequeueOn { loss: true, exit_code: None }),
        Some(_) => _ = job.tags.insert("requeue".into(), "no".into()),
        None => {}
    }
    if let Some((warning, reach)) = value(given, "signal", warning)? {
        (job.warning, job.warned, job.warns_of_time_only) = (Some(warning), Some(reach), Some(true));
    }
    set_mail(&mut job, value(given, "mail-type", mail_events)?, given.text("mail-user"));
    set_streams(&mut job, given, is_array || array.is_some())?;
    let queue =
        first_known_queue(session, split_list(&given.text("partition").unwrap_or_default()).map(Into::into).collect())?;
    set_hosts(&mut job, given, session)?;
    set_resources(&mut job, given, queue.as_deref(), session)?;
    let (array, hold, dry_run) = (array.map(|array| array.indices), given.has("hold"), given.has("test-only"));
    Ok(Submission { queue, array, hold, dry_run, numbers_tasks: true, options: job, ..Submission::default() })
}

fn set_resources(job: &mut JobOptions, given: &Given, queue: Option<&str>, session: &mut Session) -> Result<()> {
    let Shape { tasks, cpus_per_task, gpus, gpu_model } = Shape::of(given)?;
    (job.gpus, job.gpu_model) = (gpus.map(f64::from), gpu_model);
    let booked_tasks = tasks.filter(|_| !given.has("overcommit")).unwrap_or(1);
    let cpus = tasks.or(cpus_per_task).map(|_| booked_tasks.saturating_mul(cpus_per_task.unwrap_or(1)));
    job.cpus = cpus.max(count(given, "mincpus")?);
    if given.has("exclusive") {
        job.cpus = Site::read(session)?.whole_host(queue, job).or(job.cpus);
    }
    for (name, count) in [("ntasks", tasks), ("cpus-per-task", cpus_per_task)] {
        job.tags.extend(count.filter(|count| *count > 1).map(|count| (name.into(), count.to_string().as_str().into())));
    }
    if let Some((key, _)) = given.last_of(&["mem", "mem-per-cpu", "mem-per-gpu"]) {
        let times = match key {
            "mem-per-cpu" => job.cpus.unwrap_or(1),
            "mem-per-gpu" => gpus.ok_or(Invalid("--mem-per-gpu needs GPUs to be asked for".into()))?,
            _ => 1,
        };
        job.memory_bytes = value(given, key, values::memory)?.map(|bytes| bytes.saturating_mul(times.into()));
    }
    let named =
        resources(given, "gres").into_iter().filter(|(name, _)| name != "gpu").chain(resources(given, "licenses"));
    // A licence's server and a resource's type say nothing here.
    let plain = |(name, rest): (String, String)| {
        (name.split('@').next().unwrap_or_default().into(), rest.rsplit(':').next().unwrap_or_default().into())
    };
    job.requests = named.map(plain).collect();

    Ok(())
}

fn set_hosts(job: &mut JobOptions, given: &Given, session: &mut Session) -> Result<()> {
    let hosts = value(given, "nodelist", hostlist::expand)?.unwrap_or_default();
    ensure!(hosts.len() <= 1, Unsupported("--nodelist with several hosts".into(), ONE_HOST));
    // The host is a class like any other, so only the tag tells it from the features.
    job.tags.extend(hosts.first().map(|host| ("nodelist".into(), host.as_str().into())));
    job.classes.extend(hosts);
    job.not_classes.extend(value(given, "exclude", hostlist::expand)?.unwrap_or_default());
    let constraint = given.text("constraint").unwrap_or_default();
    let alternatives: Vec<Vec<&str>> = constraint
        .trim_matches(['[', ']'])
        .split('|')
        .map(|all| all.split(['&', ',']).filter(|name| !name.is_empty()).collect())
        .collect();
    ensure!(!constraint.contains(['(', '*']), Unsupported(format!("--constraint={constraint}"), "it has only & and |"));
    let site = (alternatives.len() > 1).then(|| Site::read(session)).transpose()?;
    let exists = |names: &&Vec<&str>| site.as_ref().is_some_and(|site| names.iter().all(|name| site.has_class(name)));
    job.classes.extend(
        alternatives.iter().find(exists).or(alternatives.first()).into_iter().flatten().map(|name| (*name).into()),
    );
    Ok(())
}

pub(super) fn file_pattern(name: &[u8], is_array: bool) -> OutputPattern {
    use Piece::{Placeholder, Text};
    let piece = |letter| {
        Some(vec![match letter {
            b'A' => Placeholder("id"),
            b'a' if is_array => Placeholder("task"),
            b'a' => Text(NO_TASK.into()),
            b'j' | b'J' => Placeholder("number"),
            b'N' => Placeholder("host"),
            b'x' => Placeholder("name"),
            b'n' | b't' => Text("0".into()),
            b's' => Text("batch".into()),
            b'u' => Text(user_name()),
            _ => return None,
        }])
    };
    OutputPattern(values::file_pattern(name, piece))
}

fn set_streams(job: &mut JobOptions, given: &Given, is_array: bool) -> Result<()> {
    let file = |key| {
        given
            .get(key)
            .map(|name| file_pattern(if name.eq_ignore_ascii_case(b"none") { b"/dev/null" } else { name }, is_array))
    };
    (job.output, job.error, job.input_file, job.appends) =
        (file("output"), file("error"), file("input"), appends(given)?);
    job.merges = (job.output.is_some() && job.error.is_none()).then_some(true);
    Ok(())
}

/// For `singleton`, the job must have its name by now.
pub(super) fn set_dependencies(job: &mut JobOptions, list: &str) -> Result<()> {
    let problem = || anyhow::anyhow!("Batch job submission failed: Job dependency problem");
    ensure!(!list.contains('?'), Unsupported("--dependency with ?".into(), "a job waits for all that it names"));
    ensure!(!list.contains('+'), Unsupported("--dependency with a delay".into(), "use --begin"));
    let (mut after, mut condition) = (Vec::new(), Condition::Ended);
    for item in split_list(list).filter(|item| *item != "0") {
        let mut words = item.split(':').peekable();
        match words
            .next_if(|word| !word.starts_with(|c: char| c.is_ascii_digit()))
            .map(str::to_ascii_lowercase)
            .as_deref()
        {
            Some("singleton") => {
                let name = job.name.as_ref().ok_or(Invalid("a singleton needs --job-name".into()))?;
                job.after_names.push(only_name(name));
                continue;
            }
            Some("after") => condition = Condition::Started,
            Some("afterok") => condition = Condition::Succeeded,
            Some("afternotok") => condition = Condition::Failed,
            Some("afterany") => condition = Condition::Ended,
            Some(kind @ ("aftercorr" | "afterburstbuffer")) => {
                bail!(Unsupported(format!("--dependency={kind}"), "afterok waits for the whole array"))
            }
            Some(_) => return Err(problem()),
            // A bare id goes with the kind before it.
            None => {}
        }
        words.peek().ok_or_else(problem)?;
        for word in words {
            after.extend(values::ids(word).ok_or_else(problem)?.0.into_iter().map(|id| After { id, condition }));
        }
    }
    job.after = Some(after);
    Ok(())
}

/// The pattern that matches just this name.
pub(super) fn only_name(name: &Bytes) -> Bytes {
    Bytes(
        name.iter()
            .flat_map(|byte| if b"*?[".contains(byte) { vec![b'[', *byte, b']'] } else { vec![*byte] })
            .collect(),
    )
}

fn warning(text: &str) -> Option<(Warning, Reach)> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let (name, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let warning = Warning { signal: qyard_host::signal_number(name)?, seconds_before: number(seconds)? };
    let reach = if flags.contains(['B', 'b']) { Reach::Program } else { Reach::Steps };
    flags.chars().all(|flag| "BbRr".contains(flag)).then_some((warning, reach))
}

pub(super) fn mail_events(list: &str) -> Option<Vec<MailEvent>> {
    use MailEvent::{End, Fail, Start};
    let events = |word: &str| -> Option<&[MailEvent]> {
        Some(match word.to_ascii_uppercase().as_str() {
            "BEGIN" => &[Start],
            "END" | "STAGE_OUT" => &[End],
            "FAIL" | "TIME_LIMIT" | "INVALID_DEPEND" => &[Fail],
            "ALL" => &[Start, End, Fail],
            "NONE" => &[],
            word @ ("REQUEUE" | "ARRAY_TASKS" | "TIME_LIMIT_50" | "TIME_LIMIT_80" | "TIME_LIMIT_90") => {
                qyard_frontend::say(format_args!("it sends no mail for {word}"));
                &[]
            }
            _ => return None,
        })
    };
    split_list(list).map(events).collect::<Option<Vec<_>>>().map(|events| events.concat())
}
