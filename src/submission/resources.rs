//! The options for what a job books and what it is limited to.

use qyard_model::api::JobOptions;
use qyard_model::units::{parse_duration, parse_size};
use qyard_model::{Limit, Reach, Refusal, Warning, check_label};

const DEFAULT_WARNING_SECONDS: u32 = 60;

#[derive(clap::Args, Default)]
pub(super) struct Resources {
    /// CPUs to book for each task; 1 by default
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Confine the job to processors that no other pinned job has
    #[arg(long)]
    pin: bool,
    /// Memory to book, and the most that it may use: 512M, 4G
    #[arg(long, visible_alias = "mem", value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The most memory that it may use, if that is not what it books: 8G, or none
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| if text.eq_ignore_ascii_case("none") { Ok(0) } else { parse_size(text) })]
    memory_limit: Option<u64>,
    /// GPUs to book: 2, a share of one such as 0.5, or of one model such as a100:2
    #[arg(long, value_name = "[MODEL:]N", value_parser = gpus)]
    gpus: Option<(Option<String>, f64)>,
    /// Book some of a named resource, such as a licence; may be repeated
    #[arg(long, value_name = "NAME=N", value_parser = named_count)]
    resource: Vec<(String, u32)>,
    /// Run only on a host of this class; may be repeated
    #[arg(long, value_name = "NAME", value_parser = check_label)]
    class: Vec<String>,
    /// Run on no host of this class or name; may be repeated
    #[arg(long, value_name = "NAME", value_parser = check_label)]
    not_class: Vec<String>,
    /// cpu-time or processes, for the whole job; process-cpu-time, file-size, core, data, stack,
    /// address-space or open-files, for each process; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = Limit::parse_setting)]
    limit: Vec<(Limit, u64)>,
    /// Signal the program this long (1m by default) before its limit on time or CPU time, or at 90% of its memory
    #[arg(long, value_name = "SIGNAL[@DURATION]", value_parser = warning)]
    warn: Option<Warning>,
    /// Who gets that warning: the program (the default), the tasks of its steps, or all of its processes
    #[arg(long, value_name = "program|steps|all", value_parser = reach)]
    warn_to: Option<Reach>,
    /// End it by this signal and not by TERM; KILL follows after 5 seconds
    #[arg(long, value_name = "SIGNAL", value_parser = signal)]
    end_signal: Option<u8>,
    /// Send this signal 5 seconds before suspending it
    #[arg(long, value_name = "SIGNAL", value_parser = signal)]
    suspend_signal: Option<u8>,
    /// Give it a private folder as $TMPDIR, which is removed when it ends
    #[arg(long)]
    scratch: bool,
}

fn gpus(text: &str) -> Result<(Option<String>, f64), Refusal> {
    let (model, count) = text.rsplit_once(':').map_or((None, text), |(model, count)| (Some(model), count));
    let count = count.parse().ok().filter(|count: &f64| count.is_finite());
    Ok((model.map(check_label).transpose()?, count.ok_or_else(|| Refusal::invalid("GPUs look like 1, 0.5 or a100:2"))?))
}

pub(crate) fn named_count(text: &str) -> Result<(String, u32), Refusal> {
    let parts = text.split_once('=').and_then(|(name, count)| Some((name, count.parse().ok()?)));
    let (name, count) = parts.ok_or_else(|| Refusal::invalid("write NAME=N, with a whole number"))?;
    Ok((check_label(name)?, count))
}

pub(crate) fn signal(name: &str) -> Result<u8, Refusal> {
    qyard_host::signal_number(name).ok_or_else(|| Refusal::invalid("a signal looks like USR1, SIGTERM or 10"))
}

pub(crate) fn reach(text: &str) -> Result<Reach, Refusal> {
    text.parse().map_err(|_| Refusal::invalid("it is program, steps or all"))
}

fn warning(text: &str) -> Result<Warning, Refusal> {
    let (name, lead) = text.split_once('@').map_or((text, None), |(name, lead)| (name, Some(lead)));
    let signal =
        qyard_host::signal_number(name).ok_or_else(|| Refusal::invalid("a warning looks like USR1 or USR1@5m"))?;
    let lead = lead.map(parse_duration).transpose()?;
    Ok(Warning {
        signal,
        seconds_before: lead.map_or(DEFAULT_WARNING_SECONDS, |lead| lead.as_secs_f64().ceil() as u32),
    })
}

impl Resources {
    pub(super) fn into_api(self) -> JobOptions {
        let (gpu_model, gpus) = self.gpus.unzip();
        JobOptions {
            cpus: self.cpus,
            pin: self.pin,
            memory_bytes: self.memory,
            gpus,
            gpu_model: gpu_model.flatten(),
            resources: self.resource.into_iter().collect(),
            classes: self.class.into_iter().collect(),
            limits: self.limit.into_iter().collect(),
            warning: self.warn,

            warned: self.warn_to,
            end_signal: self.end_signal,
            stop_signal: self.suspend_signal,
            memory_limit: self.memory_limit,
            not_classes: self.not_class.into_iter().collect(),
            scratch: self.scratch,
            ..JobOptions::default()
        }
    }
}
