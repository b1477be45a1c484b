//! A job's reason, as a sentence.

use qyard_model::api::{DependencyView, Event, EventKind};
use qyard_model::ledger::Ending;
use qyard_model::units::{format_duration, format_size};
use qyard_model::{HostId, Input, Limit, Limits, Reason, StartFailure, StartStep, Stream};

use super::Subject;

/// What is known of a job beside its record.
pub(super) struct Facts<'a> {
    pub(super) ending: Option<&'a Ending>,
    pub(super) after: &'a [DependencyView],
    pub(super) timeline: &'a [Event],
    /// With those of its queue.
    pub(super) limits: Limits,
    pub(super) memory_limit: Option<u64>,
}

impl Subject {
    pub(super) fn explain(&self, reason: Reason, facts: &Facts) -> Option<String> {
        let Facts { ending, after, .. } = *facts;
        let unmet = || {
            let mut ids: Vec<_> =
                after.iter().filter(|after| !after.met).take(6).map(|after| after.id.to_string()).collect();
            ids.get_mut(5).into_iter().for_each(|sixth| *sixth = "and more".into());
            ids.join(", ")
        };
        let run = ending.and_then(|ending| ending.run).unwrap_or_default();
        let limit = |limit: Limit| facts.limits.get(&limit).map(|value| format!("{limit}={}", limit.format(*value)));
        let detail_of =
            |kind| facts.timeline.iter().rfind(|event| event.event == kind).and_then(|event| event.detail.as_ref());
        let (id, host) =
            (self.standing.id(self.job.id), self.standing.describe(ending.map_or(self.job.host, |ending| ending.host)));
        Some(match reason {
            Reason::OutOfContact if self.spec.array.is_some() => {
                "a host that has tasks of it is out of contact; `qyard hosts` shows which".into()
            }
            Reason::OutOfContact => format!("the host that has it is out of contact; `qyard why {id}` says more"),
            Reason::Returned | Reason::Requeued => return None,
            Reason::StageInFailed => {
                format!("never ran, as its files could not be copied: {}", detail_of(EventKind::StageInFailed)?)
            }
            Reason::NotDelivered => {
                format!("ran, but its files could not be brought back: {}", detail_of(EventKind::NotDelivered)?)
            }
            Reason::HostLost if ending.is_some_and(|ending| ending.host != HostId::HERE) => {
                format!("{host} restarted, or was given up, while it had the job")
            }
            Reason::Dependency => format!("waits for job {}", unmet()),
            Reason::StartTime => "waits for its start time".into(),
            Reason::TooLarge => {
                format!("asks for more than this host now has or allows; `qyard why {id}` says what")
            }
            Reason::MemoryLimit => {
                let most = format_size(facts.memory_limit?);
                format!(
                    "needed more than its {most} of memory; it had reached {}",
                    format_size(run.peak_memory_bytes.unsigned_abs())
                )
            }
            Reason::CpuLimit => {
                let limits: Vec<_> = [Limit::CpuTime, Limit::ProcessCpuTime].into_iter().filter_map(limit).collect();
                let used = format_duration(std::time::Duration::from_micros(run.cpu_micros.unsigned_abs()));
                format!("ran past its limit {}, having used {used}", limits.join(" or "))
            }
            Reason::ProcessLimit => {
                format!("wanted more processes and threads than its limit {}", limit(Limit::Processes)?)
            }
            Reason::FileSizeLimit => format!("wrote a file past its limit {}", limit(Limit::FileSize)?),
            Reason::TimeLimit => {
                format!("ran past its time limit of {}", format_duration(self.job.settings.time_limit?))
            }
            Reason::OutputLimit
                if self.spec.output.is_some() && ending.is_some_and(|ending| ending.host != HostId::HERE) =>
            {
                format!(
                    "printed more than keep-per-user of {host}, which holds all that is not written to a file that it shares"
                )
            }
            Reason::OutputLimit => "printed more than the daemon keeps for one user; -o FILE has no such limit".into(),
            Reason::PrologueFailed => {
                "never ran, as its queue's prologue failed; whoever runs the daemon finds why in its log".into()
            }
            Reason::Unroutable => {
                format!("no destination of its pipe queue took it: {}", detail_of(EventKind::NotRouted)?)
            }
            Reason::Cancelled => return None,
            Reason::DependencyFailed => {
                format!("never ran, as job {} did not end as it requires", unmet())
            }
            Reason::StartFailed => {
                let cause =
                    ending.and_then(|ending| Some(self.cause(ending.tasks.first, ending.run?.start_failure?)))?;
                if self.standing.is_in_cluster() { format!("on {host}, {cause}") } else { cause }
            }
            Reason::HostLost => "the machine restarted while it was running or about to start".into(),
            Reason::ShepherdLost => {
                "the process that supervised it was killed, and its own processes were then ended".into()
            }
            Reason::Damaged => "its record in the store is damaged; submit it again".into(),
        })
    }

    fn cause(&self, position: u32, StartFailure { step, errno }: StartFailure) -> String {
        let program = self.spec.command.first().cloned().unwrap_or_default();
        let file = |stream| self.named_file(position, None, stream).unwrap_or_else(|| "its output".into());
        let what = match (step, &self.spec.input) {
            (StartStep::Identity, _) => "cannot take on its owner's user and groups".into(),

            _ if self.spec.command.is_empty() => "cannot be started".into(),
            (StartStep::Process, _) => "cannot set up its process".into(),
            (StartStep::Limits, _) => "cannot set its limits, which cannot be above the daemon's own".into(),
            (StartStep::Scratch, _) => "cannot make its folder in the one that host.scratch names".into(),
            (StartStep::Folder, _) => format!("cannot enter the folder {}", self.spec.folder),
            (StartStep::Input, _) if let Some(file) = &self.spec.particulars().input_file => {
                format!("cannot read {}", file.0)
            }
            (StartStep::Input, Some(Input::Terminal(_))) => {
                "cannot open the terminal of the `qyard run` that submitted it".into()
            }
            (StartStep::Input, _) => "cannot read the input of the `qyard run` that submitted it".into(),
            (StartStep::Output, _) => format!("cannot write {}", file(Stream::Stdout)),
            (StartStep::Error, _) => format!("cannot write {}", file(Stream::Stderr)),
            (StartStep::Program, _) => format!("cannot run {program}"),
            (StartStep::Interpreter, _) => {
                format!("cannot run the interpreter or loader that {program} names")
            }
        };
        format!("{what}: {}", std::io::Error::from_raw_os_error(errno))
    }
}
