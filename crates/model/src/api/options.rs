//! What a user can ask for a job, and what that makes of its settings and its stored parts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use crate::measure::gpu_thousandths;
use crate::{
    Bytes, Condition, Demand, FILL_PLACEHOLDERS, FILL_PREFIX, HostFile, Landmark, Limits, MailEvent, Measure, Notify,
    OutputPattern, Particulars, Reach, Refusal, RequeueOn, Settings, Spec, Tags, Target, Time, Warning, check_label,
    limits, template,
};

/// What `submit` sets and `modify` changes. What is absent has its default, or stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobOptions {
    pub name: Option<Bytes>,
    pub priority: Option<i32>,
    pub cpus: Option<u32>,
    /// 0 for none.
    pub memory_bytes: Option<u64>,
    pub gpus: Option<f64>,
    pub gpu_model: Option<String>,
    /// These and the limits are added to the job's. A count of 0 removes a resource.
    pub resources: BTreeMap<String, u32>,
    pub classes: BTreeSet<String>,
    pub limits: Limits,
    pub pin: bool,
    pub scratch: bool,
    pub warning: Option<Warning>,
    /// 0 for no limit.
    pub time_limit_seconds: Option<f64>,
    pub start_at: Option<Time>,
    pub retries: Option<u32>,
    /// 0 for no limit.
    pub at_once: Option<u32>,
    pub after: Option<Vec<After>>,
    pub folder: Option<Bytes>,
    pub output: Option<OutputPattern>,
    pub error: Option<OutputPattern>,
    /// `NAME=VALUE` entries. `modify` adds them to the job's.
    pub environment: Vec<Bytes>,
    /// When the owner is mailed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail: Option<Vec<MailEvent>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail_to: Option<String>,
    /// A shell line to run when the job has ended. Empty for none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_end: Option<Bytes>,
    /// These are added to the job's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stage_in: Vec<OutputPattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stage_out: Vec<OutputPattern>,
    /// Without them, no other host is taken to share the job's files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub landmarks: Vec<Landmark>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub not_classes: BTreeSet<String>,
    /// Names from a script for another site, each with its value. `Config::resolve_names` says what they mean.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<(String, String)>,
    /// It waits for the end of the caller's unfinished jobs with these names, which may have wildcards.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_names: Vec<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requeue_on: Option<RequeueOn>,
    /// These are added to the job's, and an empty one removes it. `Particulars` explains the rest.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: Tags,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_file: Option<OutputPattern>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub appends: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merges: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warned: Option<Reach>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warns_of_time_only: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_signal: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_file: Option<HostFile>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct After {
    pub id: Target,
    pub condition: Condition,
}

impl JobOptions {
    /// These options, with `base` filling in what they leave open.
    pub fn over(self, base: Self) -> Self {
        macro_rules! merged {
            (either: $($either:ident)+; both: $($both:ident)+; any: $($any:ident)+; $($rest:tt)+) => {
                Self {
                    $($either: self.$either.or(base.$either),)+
                    $($both: base.$both.into_iter().chain(self.$both).collect(),)+
                    $($any: self.$any || base.$any,)+
                    $($rest)+
                }
            };
        }
        let gpu_model = if self.gpus.is_some() { self.gpu_model } else { base.gpu_model };
        let warns_of_time_only = self.warns_of_time_only.or(base.warns_of_time_only.filter(|_| self.warning.is_none()));
        let merges = self.merges.or(base.merges.filter(|_| self.error.is_none()));
        let after = base.after.into_iter().chain(self.after).reduce(|base, own| [base, own].concat());
        merged! {
            either: name priority cpus memory_bytes gpus warning time_limit_seconds start_at retries at_once folder
                output error mail mail_to on_end requeue_on input_file appends warned memory_limit end_signal
                stop_signal host_file;
            both: resources classes limits environment stage_in stage_out landmarks not_classes requests after_names tags;
            any: pin scratch;
            gpu_model, warns_of_time_only, merges, after
        }
    }

    pub fn settings(&self, base: &Settings) -> Result<Settings, Refusal> {
        let time_limit = match self.time_limit_seconds.map(Duration::try_from_secs_f64) {
            None => base.time_limit,
            Some(Ok(Duration::ZERO)) => None,
            Some(Ok(limit)) if limit <= limits::DURATION => Some(limit),
            Some(_) => return Err(Refusal::invalid("a time limit lies between 0 and 100 years")),
        };

        limits::check_count("retries", self.retries.unwrap_or(0) as usize, limits::RETRIES as usize)?;
        Ok(Settings {
            priority: self.priority.unwrap_or(base.priority),
            demand: self.demand(&base.demand)?,
            time_limit,
            start_at: self.start_at.or(base.start_at),
            retries: self.retries.unwrap_or(base.retries),
            at_once: self.at_once.or(base.at_once).filter(|at_once| *at_once > 0),
            notify: self.notify(base.notify),
            requeue_on: self.requeue_on.unwrap_or(base.requeue_on),
        })
    }

    fn notify(&self, base: Notify) -> Notify {
        let is_implied = self.mail_to.is_some() && base.mail_events().is_empty();
        let events = self.mail.as_deref().or(is_implied.then_some(&[MailEvent::End]));
        let notify = events.map_or(base, |events| base.with_mail(events));
        self.on_end.as_ref().map_or(notify, |line| notify.with_command(!line.is_empty()))
    }

    pub fn asks_for_mail(&self) -> bool {
        !self.notify(Notify::default()).mail_events().is_empty()
    }

    /// Puts these options into the stored part of a job, whose settings are `base` so far.
    pub fn amend(&self, spec: &mut Spec, base: &Settings) -> Result<(), Refusal> {
        let mut asked = spec.asked(base);
        let counts = [
            (Measure::Cpus, self.cpus.map(u64::from)),
            (Measure::Memory, self.memory_bytes),
            (Measure::Gpus, self.gpus.map(|gpus| gpu_thousandths(gpus).into())),
            (
                Measure::Time,
                self.time_limit_seconds.map(|seconds| (seconds * 1e3).round().max(seconds.ceil().min(1.0)) as u64),
            ),
        ];
        asked.extend(counts.into_iter().filter_map(|(measure, amount)| Some((measure, amount?))));
        asked.extend(self.resources.iter().map(|(name, count)| (Measure::Resource(name.clone()), (*count).into())));
        // Asking for no memory is no way round a queue's default.
        asked.retain(|measure, amount| *measure != Measure::Memory || *amount > 0);
        spec.asked = Some(asked);
        self.name.iter().for_each(|name| spec.name = name.clone());
        self.folder.iter().for_each(|folder| spec.folder = folder.clone());
        spec.output = self.output.clone().or(spec.output.take());
        spec.error = self.error.clone().or(spec.error.take());
        spec.limits.extend(&self.limits);
        spec.warning = self.warning.or(spec.warning);
        spec.scratch |= self.scratch;
        spec.mail_to = self.mail_to.clone().or(spec.mail_to.take());
        spec.on_end = self.on_end.clone().or(spec.on_end.take()).filter(|line| !line.is_empty());
        if self.stages() || !self.landmarks.is_empty() {
            let travel = spec.travel.get_or_insert_default();
            travel.stage_in.extend(self.stage_in.iter().cloned());
            travel.stage_out.extend(self.stage_out.iter().cloned());
            travel.landmarks.retain(|old| self.landmarks.iter().all(|new| new.path != old.path));
            travel.landmarks.extend(self.landmarks.iter().cloned());
        }
        let particulars = self.particulars(spec.particulars.take().map(|boxed| *boxed).unwrap_or_default())?;
        spec.particulars = (particulars != Particulars::default()).then(|| Box::new(particulars));
        spec.check()
    }

    fn particulars(&self, mut base: Particulars) -> Result<Particulars, Refusal> {
        for entry in self.environment.iter().filter_map(|entry| entry.strip_prefix(FILL_PREFIX.as_bytes())) {
            let known = [&OutputPattern::PLACEHOLDERS[..], &FILL_PLACEHOLDERS].concat();
            if entry.starts_with(b"=") || (entry.contains_str("{") && template::has_unknown(entry, &known)) {
                let (entry, known) = (Bytes::from(entry), known.join("}, {"));
                return Err(Refusal::invalid(format!("cannot fill in {entry}: the placeholders are {{{known}}}")));
            }
            base.fills_variables = true;
        }
        base.tags.extend(self.tags.clone());
        base.tags.retain(|_, value| !value.is_empty());
        Ok(Particulars {
            input_file: self.input_file.clone().or(base.input_file),
            appends: self.appends.unwrap_or(base.appends),
            merges: self.merges.unwrap_or(base.merges && self.error.is_none()),
            memory_limit: self.memory_limit.or(base.memory_limit),
            warned: self.warned.or(base.warned),
            warns_of_time_only: self.warns_of_time_only.unwrap_or(base.warns_of_time_only && self.warning.is_none()),
            end_signal: self.end_signal.or(base.end_signal),
            stop_signal: self.stop_signal.or(base.stop_signal),
            host_file: self.host_file.clone().or(base.host_file),
            ..base
        })
    }

    fn demand(&self, base: &Demand) -> Result<Demand, Refusal> {
        let mut extras = base.extras().clone();
        extras.memory_bytes = self.memory_bytes.unwrap_or(extras.memory_bytes);
        extras.pin |= self.pin;
        extras.classes.extend(self.classes.iter().cloned());
        extras.not_classes.extend(self.not_classes.iter().cloned());
        extras.resources.extend(self.resources.clone());
        extras.resources.retain(|_, count| *count > 0);
        if let Some(gpus) = self.gpus {
            let is_sound =
                (0.001..1.0).contains(&gpus) || ((0.0..1e6).contains(&gpus) && gpus == f64::from(gpus as u32));
            is_sound
                .then_some(())
                .ok_or_else(|| Refusal::invalid("GPUs are a whole number, or a share of one from 0.001 to 0.999"))?;
            extras.gpu_thousandths = gpu_thousandths(gpus);
            extras.gpu_model = self.gpu_model.clone().filter(|_| gpus > 0.0);
        } else if self.gpu_model.is_some() {
            return Err(Refusal::invalid("a GPU model needs a number of GPUs"));
        }
        limits::check_count("the classes to avoid", extras.not_classes.len(), limits::HOSTS)?;
        limits::check_count("resources and classes", extras.resources.len() + extras.classes.len(), limits::LABELS)?;
        extras
            .resources
            .keys()
            .chain(&extras.classes)
            .chain(&extras.not_classes)
            .chain(&extras.gpu_model)
            .try_for_each(|name| check_label(name).map(drop))?;
        if (1..1 << 20).contains(&extras.memory_bytes) {
            return Err(Refusal::invalid("a limit on memory is at least 1 MiB"));
        }
        if self.cpus == Some(0) {
            return Err(Refusal::invalid("a job needs at least 1 CPU"));
        }
        Ok(Demand::new(self.cpus.unwrap_or(base.cpus), extras))
    }

    pub fn changes_demand(&self) -> bool {
        let counts = self.cpus.is_some() || self.memory_bytes.is_some() || self.gpus.is_some();
        counts || self.pin || !self.resources.is_empty() || !self.classes.is_empty() || !self.not_classes.is_empty()
    }

    /// Whether these options change where output is looked for.
    pub fn moves_files(&self) -> bool {
        self.folder.is_some()
            || self.output.is_some()
            || self.error.is_some()
            || self.input_file.is_some()
            || self.merges.is_some()
            || self.appends.is_some()
            || self.stages()
            || !self.landmarks.is_empty()
    }

    pub fn waits(&self) -> bool {
        self.after.is_some() || !self.after_names.is_empty()
    }

    pub fn stages(&self) -> bool {
        !(self.stage_in.is_empty() && self.stage_out.is_empty())
    }

    /// Whether these options could make the job, with its owner's rights, do something else.
    pub fn changes_conduct(&self) -> bool {
        let tells = self.mail.is_some() || self.mail_to.is_some() || self.on_end.is_some();
        self.moves_files() || self.name.is_some() || self.host_file.is_some() || !self.environment.is_empty() || tells
    }

    /// Whether these options touch what only a task that has yet to start can take up.
    pub fn affects_launch(&self) -> bool {
        let signals = self.warning.is_some() || self.warned.is_some() || self.end_signal.or(self.stop_signal).is_some();
        let confines = !self.limits.is_empty() || self.scratch || self.memory_limit.is_some() || signals;
        let terms = self.changes_demand() || confines || self.start_at.is_some() || self.waits();
        self.moves_files() || terms || !self.environment.is_empty()
    }
}
