//! What a job runs, and the terms on which it is scheduled.

use std::time::Duration;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::{
    Amounts, Bytes, Demand, FILL_PREFIX, Indices, JobId, JobRef, Limits, Measure, Notify, OutputPattern, Particulars,
    Refusal, RequeueOn, Stream, Target, Time, Travel, Visit, Warning, check_address, limits, printable, template,
};

/// Variables that describe one job, and so are never passed on to a job that it submits.
pub const JOB_VARIABLES: [&str; 16] = [
    "QYARD_JOB_ID",
    "QYARD_JOB_NAME",
    "QYARD_TASK_ID",
    "QYARD_LINE",
    "QYARD_ATTEMPT",
    "QYARD_CPUS",
    "QYARD_QUEUE",
    "QYARD_HOST",
    "QYARD_SCRIPT",
    "QYARD_GPUS",
    "QYARD_MEMORY",
    "QYARD_SCRATCH",
    "QYARD_STEPS",
    "QYARD_STEP_ID",
    "QYARD_RANK",
    "QYARD_FILLED",
];

/// What is needed only to start or show a job. It stays in the store until then.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub command: Vec<Bytes>,
    /// Where in `command` the path of the copied script is to be inserted.
    pub script_at: Option<usize>,
    pub folder: Bytes,
    pub umask: u32,
    /// The job's name as `{name}` and `QYARD_JOB_NAME` have it.
    pub name: Bytes,
    pub input: Option<Input>,
    pub output: Option<OutputPattern>,
    pub error: Option<OutputPattern>,
    pub array: Option<Indices>,
    /// Each task has a line of a file.
    pub has_lines: bool,
    pub limits: Limits,
    pub warning: Option<Warning>,
    /// It gets a folder of its own as `TMPDIR`.
    pub scratch: bool,
    /// What its owner asked for, as against what its queue filled in. Store format 1 did not have it.
    #[serde(default)]
    pub asked: Option<Amounts>,
    /// The program is a shell that nobody named, which a queue may replace.
    #[serde(default)]
    pub has_default_shell: bool,
    #[serde(default)]
    pub mail_to: Option<String>,
    /// A shell line for when the whole job has ended.
    #[serde(default)]
    pub on_end: Option<Bytes>,
    #[serde(default)]
    pub travel: Option<Box<Travel>>,
    #[serde(default)]
    pub particulars: Option<Box<Particulars>>,
}

/// How a job in the foreground is joined to the command that waits for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// A path to read, which is gone once that command is.
    Pipe(Bytes),
    /// A pseudo-terminal for all three streams.
    Terminal(Bytes),
}

/// What placeholders are filled in from.
#[derive(Clone, Copy, Debug)]
pub struct TaskOf<'a> {
    pub job: JobId,
    pub position: u32,
    /// Where it runs, once that is known.
    pub host: Option<&'a str>,
}

impl Spec {
    pub fn visit(&self) -> Option<&Visit> {
        self.travel.as_ref()?.visit.as_ref()
    }

    /// What the job that is stored as `id` knows itself by, wherever it runs.
    pub fn known_as(&self, id: JobId) -> Target {
        let host = self.travel.as_ref().and_then(|travel| travel.home);
        Target { host, ..self.visit().map_or(id, |visit| visit.job).into() }
    }

    pub fn particulars(&self) -> &Particulars {
        static NONE: std::sync::LazyLock<Particulars> = std::sync::LazyLock::new(Particulars::default);
        self.particulars.as_deref().unwrap_or(&NONE)
    }

    /// How many job numbers it takes after its own.
    pub fn further_numbers(&self) -> u32 {
        self.array.as_ref().filter(|_| self.particulars().numbers_tasks).map_or(0, |indices| indices.count() - 1)
    }

    /// An id with no index in it, that is the task's alone where tasks are numbered. The last has the job's own.
    pub fn number(&self, id: JobId, position: u32) -> Target {
        let job = self.known_as(id);
        match job.jobs {
            JobRef::One(JobId(own)) if position < self.further_numbers() => {
                Target { jobs: JobRef::One(JobId(own + 1 + i64::from(position))), ..job }
            }
            _ if self.particulars().numbers_tasks => job,
            _ => Target { indices: self.array.as_ref().map(|all| (all.index(position), all.index(position))), ..job },
        }
    }

    /// Of the placeholders of a path. `{task}` is 0 outside an array.
    pub fn placeholder(&self, name: &str, task: TaskOf) -> Option<Bytes> {
        let text = match name {
            "id" => self.known_as(task.job).to_string(),
            "task" => self.array.as_ref().map_or(0, |indices| indices.index(task.position)).to_string(),
            "number" => self.number(task.job, task.position).to_string(),
            "host" => task.host?.into(),
            "name" => return Some(self.name.clone()),
            _ => return None,
        };
        Some(Bytes(text.into_bytes()))
    }

    /// No value can lead to another folder.
    pub fn expand(&self, pattern: &OutputPattern, task: TaskOf) -> Bytes {
        let tamed = |value: Bytes| if *value == *b".." { "__".into() } else { Bytes(value.replace("/", "_")) };
        template::fill(&pattern.0, |name| self.placeholder(name, task).map(tamed))
    }

    /// The file that `-o` or `-e` names for a task.
    pub fn named_file(&self, task: TaskOf, stream: Stream) -> Option<Bytes> {
        Some(self.folder.as_path().join(self.expand(self.pattern(stream)?, task).as_path()).into())
    }

    /// As `named_file`, unless this host keeps the stream, to be sent to that file afterwards.
    pub fn file_here(&self, task: TaskOf, stream: Stream) -> Option<Bytes> {
        self.named_file(task, stream).filter(|_| !self.visit().is_some_and(|visit| visit.spools(stream)))
    }

    /// Whether all the tasks of an array write the stream to one file.
    pub fn has_common_file(&self, stream: Stream) -> bool {
        self.array.is_some() && self.pattern(stream).is_some_and(|pattern| !pattern.is_per_task())
    }

    /// Whether that file is emptied before the first of them writes.
    pub fn empties_common_file(&self, stream: Stream) -> bool {
        self.has_common_file(stream) && !self.particulars().appends
    }

    /// Neither a later attempt nor another task may wipe out what an earlier one wrote.
    pub fn empties_own_file(&self, stream: Stream, attempt: u32) -> bool {
        attempt == 1 && !self.has_common_file(stream) && !self.particulars().appends
    }

    pub fn pattern(&self, stream: Stream) -> Option<&OutputPattern> {
        if stream == Stream::Stdout || self.particulars().merges { self.output.as_ref() } else { self.error.as_ref() }
    }

    /// What it asked for of all that it books, and of time.
    pub fn asked(&self, settings: &Settings) -> Amounts {
        self.asked.clone().unwrap_or_else(|| {
            let named = settings.demand.extras().resources.keys().cloned().map(Measure::Resource);
            let booked = [Measure::Cpus, Measure::Memory, Measure::Gpus].into_iter().chain(named);
            let booked = booked.map(|measure| (measure.booked_by(&settings.demand), measure));
            let time = settings.time_limit.map(|limit| (limit.as_millis() as u64, Measure::Time));
            booked.chain(time).filter(|(amount, _)| *amount > 0).map(|(amount, measure)| (measure, amount)).collect()
        })
    }

    /// All that a queue's maximums are held against.
    pub fn amounts(&self, settings: &Settings) -> Amounts {
        let mut amounts = self.asked(settings);
        amounts.extend(self.limits.iter().map(|(limit, value)| (Measure::Limit(*limit), *value)));
        amounts.extend(self.array.as_ref().map(|indices| (Measure::Tasks, indices.count().into())));
        amounts
    }

    /// The command as one would type it, safe to show.
    pub fn command_line(&self) -> String {
        let mut words = self.command.clone();
        if let Some(at) = self.script_at {
            words.insert(at.min(words.len()), "copied-script".into());
        }
        command_line(&words)
    }

    pub fn check(&self) -> Result<(), Refusal> {
        if self.command.first().is_none_or(|program| program.is_empty()) {
            return Err(Refusal::invalid("the job has no command"));
        }
        if self.script_at.is_some_and(|at| at == 0 || at > self.command.len()) {
            return Err(Refusal::invalid("script_at must be a place in the command, after the program"));
        }
        if !self.folder.starts_with(b"/") {
            return Err(Refusal::invalid(format!("the folder '{}' is not an absolute path", self.folder)));
        }
        self.limits.iter().try_for_each(|(limit, value)| limit.check(*value))?;
        if self.warning.is_some_and(|warning| !(1..=31).contains(&warning.signal) || [9, 19].contains(&warning.signal))
        {
            return Err(Refusal::invalid("a warning must be a signal that a program can catch"));
        }
        if self.warning.is_none() && self.particulars().warned.is_some() {
            return Err(Refusal::invalid("--warn-to needs --warn"));
        }
        if self.umask > 0o777 {
            return Err(Refusal::invalid("the umask has more than nine bits"));
        }
        if self.name.is_empty() {
            return Err(Refusal::invalid("the name is empty"));
        }
        check_words("the command", "an argument", &self.command, limits::COMMAND_BYTES)?;
        self.mail_to.iter().try_for_each(|address| check_address(address).map(drop))?;
        self.on_end.iter().try_for_each(|line| check_word("the command for the end", line, limits::WORD_BYTES))?;
        check_word("the name", &self.name, limits::NAME_BYTES)?;
        check_word("the folder", &self.folder, limits::PATH_BYTES)?;
        if let Some(Input::Pipe(path) | Input::Terminal(path)) = &self.input {
            check_word("the input path", path, limits::PATH_BYTES)?;
        }
        self.output.iter().chain(&self.error).try_for_each(OutputPattern::check)?;
        self.particulars().check()?;
        self.travel.iter().try_for_each(|travel| travel.check())
    }
}

/// The words, quoted as for a shell and safe to show.
pub fn command_line(words: &[Bytes]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,+@%".contains(c);
    let quoted = |word: &Bytes| match printable(word) {
        text if !text.is_empty() && text.chars().all(is_plain) => text.into_owned(),
        text => format!("'{}'", text.replace('\'', r"'\''")),
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

pub(crate) fn check_word(what: &str, word: &[u8], limit: usize) -> Result<(), Refusal> {
    if word.contains(&0) {
        return Err(Refusal::invalid(format!("{what} contains a NUL byte")));
    }
    limits::check_size(what, word.len(), limit)
}

fn check_words(whole: &str, each: &str, words: &[Bytes], limit: usize) -> Result<(), Refusal> {
    limits::check_size(whole, words.iter().map(|word| word.len() + 1).sum(), limit)?;
    words.iter().try_for_each(|word| check_word(each, word, limits::WORD_BYTES))
}

/// `NAME=VALUE` entries, each ended by a NUL: the form that the kernel takes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment(pub Bytes);

impl Environment {
    /// Of two entries for one name, filled in or not, the later stands.
    pub fn new(entries: &[Bytes]) -> Result<Self, Refusal> {
        check_words("the environment", "an environment variable", entries, limits::ENVIRONMENT_BYTES)?;
        let mut named = Vec::with_capacity(entries.len());
        for entry in entries.iter().rev() {
            match entry.split_once_str("=") {
                Some((name, _)) if !name.is_empty() => {
                    named.push((name.strip_prefix(FILL_PREFIX.as_bytes()).unwrap_or(name), entry))
                }
                _ => {
                    return Err(Refusal::invalid(format!("'{entry}' is not of the form NAME=VALUE")));
                }
            }
        }
        let templates = entries.iter().filter(|entry| entry.starts_with(FILL_PREFIX.as_bytes()));
        limits::check_count(
            "the placeholders",
            templates.map(|entry| entry.find_iter("{").count()).sum(),
            limits::PLACEHOLDERS,
        )?;
        // Sorted, equal environments are equal bytes and are stored once.
        named.sort_by_key(|(name, _)| *name);
        named.dedup_by_key(|(name, _)| *name);
        let mut block = Vec::new();
        for (name, entry) in named {
            if !JOB_VARIABLES.iter().any(|own| own.as_bytes() == name) {
                block.extend_from_slice(entry);
                block.push(0);
            }
        }
        Ok(Self(Bytes(block)))
    }

    pub fn entries(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split_str("\0").filter(|entry| !entry.is_empty())
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.entries().find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }
}

/// What the scheduler needs to know of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub priority: i32,
    pub demand: Demand,
    pub time_limit: Option<Duration>,
    pub start_at: Option<Time>,
    pub retries: u32,
    /// How many of an array's tasks may run together.
    pub at_once: Option<u32>,
    pub notify: Notify,
    pub requeue_on: RequeueOn,
}

/// What a dependency asks of the job that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Condition {
    Succeeded,
    /// It ended in any other way than by succeeding.
    Failed,
    /// A task of it has started, or all have ended.
    Started,
    Ended,
}

impl Condition {
    pub fn is_met_by(self, succeeded: bool) -> bool {
        match self {
            Self::Succeeded => succeeded,
            Self::Failed => !succeeded,
            Self::Started | Self::Ended => true,
        }
    }
}
