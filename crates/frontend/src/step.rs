//! Running a step: tasks side by side within the job that this process is part of.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use qyard_client::Client;
use qyard_host::steps::{Launcher, Share};
use qyard_host::{Home, background};
use qyard_model::api::{StepEnd, StepRow};
use qyard_model::units::counted;
use qyard_model::{Bytes, Exit, Outcome, Target, Time, limits, template};

/// A step goes on without the daemon, and is then missing from the job's history.
const REPORT_PATIENCE: Duration = Duration::from_secs(2);
/// How many pieces of common input one task may fall behind the others.
const INPUT_LAG: usize = 1024;
const PIECE_BYTES: usize = 64 << 10;

/// The job that this process runs in.
pub struct Enclosure {
    pub id: Target,
    pub attempt: u32,
    pub cpus: u32,
    /// As CUDA counts them.
    pub gpus: Vec<String>,
    folder: PathBuf,
    is_in_step: bool,
}

impl Enclosure {
    pub fn find() -> Option<Self> {
        let text = |name| std::env::var(name).ok();
        let indices = text("QYARD_TASK_ID").and_then(|index| index.parse().ok()).map(|index| (index, index));
        let gpus = text("QYARD_GPUS").and(text("CUDA_VISIBLE_DEVICES")).unwrap_or_default();
        Some(Self {
            id: Target { indices, ..text("QYARD_JOB_ID")?.parse().ok()? },
            attempt: text("QYARD_ATTEMPT")?.parse().ok()?,
            cpus: text("QYARD_CPUS")?.parse().ok()?,
            gpus: gpus.split_terminator(',').map(Into::into).collect(),
            folder: std::env::var_os("QYARD_STEPS")?.into(),
            is_in_step: text("QYARD_STEP_ID").is_some(),
        })
    }
}

#[derive(Default)]
pub enum Feed {
    /// Each task gets all of our standard input.
    #[default]
    All,
    Nothing,
    Rank(u32),
    File(Bytes),
}

/// Paths and the values of variables may have `{step}` and `{rank}`.
#[derive(Default)]
pub struct Step {
    pub command: Vec<Bytes>,
    pub name: Option<Bytes>,
    pub tasks: u32,
    pub cpus_per_task: u32,
    /// Shared by its tasks, unless `splits_gpus`. Without a number, they see all of the job's.
    pub gpus: Option<u32>,
    pub splits_gpus: bool,
    /// It neither waits for other steps nor makes them wait.
    pub overlaps: bool,
    pub labels: bool,
    pub input: Feed,
    pub output: Option<Bytes>,
    pub error: Option<Bytes>,
    pub appends: bool,
    pub folder: Option<Bytes>,
    /// More names for the list of its GPUs.
    pub gpu_variables: &'static [&'static str],
    /// In place of ours, but for qyard's own variables.
    pub environment: Option<Vec<Bytes>>,
    pub variables: Vec<(String, Bytes)>,
    pub time_limit: Option<Duration>,
    pub ends_on_failure: bool,
}

pub struct Finished {
    pub number: u32,
    /// By rank.
    pub exits: Vec<Exit>,
    /// The worst of them.
    pub outcome: Outcome,
}

#[derive(Debug, thiserror::Error)]
pub enum Unstarted {
    #[error("the step needs {0}, and the job has {1}")]
    TooLarge(String, usize),
    #[error("cannot run {0}: {1}")]
    Program(Bytes, io::Error),
}

/// As a shell has it.
pub fn exit_status(exit: Exit) -> u8 {
    match exit {
        Exit::Code(code) => code,
        Exit::Signal(signal) => signal.saturating_add(128),
    }
}

impl Step {
    pub fn run(&self, job: &Enclosure) -> Result<Finished> {
        let (cpus, gpus) = (self.tasks.saturating_mul(self.cpus_per_task), self.gpus.unwrap_or(0));
        ensure!(self.overlaps || cpus <= job.cpus, Unstarted::TooLarge(counted(cpus, "CPU"), job.cpus as usize));
        ensure!(gpus as usize <= job.gpus.len(), Unstarted::TooLarge(counted(gpus, "GPU"), job.gpus.len()));
        limits::check_count("the tasks of a step", self.tasks as usize, limits::STEP_TASKS)?;
        let mut share = Share::new(&job.folder)?;
        // A step within a step would wait for ever for what that one has.
        let gpus = match self.overlaps || job.is_in_step {
            true => (0..gpus).collect(),
            false => share.take((cpus, job.cpus), (gpus, job.gpus.len() as u32))?,
        };
        let gpus: Vec<&str> = gpus.iter().map(|slot| job.gpus[*slot as usize].as_str()).collect();
        let (number, mut launcher) = (share.next_number()?, Launcher::new()?);
        let program = self.command.first().cloned().unwrap_or_default();
        let name = self.name.as_deref().or(program.rsplit(|byte| *byte == b'/').next()).unwrap_or_default();
        let name = String::from_utf8_lossy(name).chars().take(limits::NAME_BYTES / 4).collect();
        let row =
            StepRow { attempt: job.attempt, number, name, tasks: self.tasks, cpus, started_at: Time::now(), end: None };

        // All files are emptied before any task writes. As for a job, a later attempt wipes nothing out.
        for rank in (0..self.tasks).filter(|_| !self.appends && job.attempt == 1) {
            // A device cannot be emptied, and need not be.
            self.files(number, rank)?.iter().flatten().for_each(|file| _ = file.set_len(0));
        }
        let (mut inputs, mut copiers) = (Vec::new(), Vec::new());
        for rank in 0..self.tasks {
            let (mut command, mut files) = (self.command(number, rank, &gpus)?, self.files(number, rank)?);
            let [output, error] = files.each_mut().map(|file| {
                if self.labels { Stdio::piped() } else { file.take().map_or_else(Stdio::inherit, Stdio::from) }
            });
            command.stdout(output).stderr(error);
            let [output, error] = files;
            let child = launcher.spawn(&mut command).map_err(|error| Unstarted::Program(program.clone(), error))?;
            let label = format!("{rank:0$}: ", (self.tasks - 1).to_string().len());
            inputs.extend(child.stdin);
            copiers.extend(child.stdout.map(|from| copy_labelled(label.clone(), from, output, io::stdout())));
            copiers.extend(child.stderr.map(|from| copy_labelled(label, from, error, io::stderr())));
        }
        share_input(inputs);
        let finish = thread::scope(|scope| {
            scope.spawn(|| report(job.id, &row));
            launcher.wait(self.time_limit, self.ends_on_failure)
        })?;
        drop(share);
        copiers.into_iter().for_each(|copier| _ = copier.join());
        let outcome =
            Outcome { exit: finish.exits.iter().copied().max_by_key(|exit| exit_status(*exit)), reason: finish.reason };
        let end = StepEnd {
            at: Time::now(),
            outcome,
            cpu_micros: finish.cpu_micros,
            peak_memory_bytes: finish.peak_memory_bytes,
        };
        let _ = report(job.id, &StepRow { end: Some(end), ..row });
        Ok(Finished { number, exits: finish.exits, outcome })
    }

    /// For output and errors, where they are named.
    fn files(&self, number: u32, rank: u32) -> Result<[Option<File>; 2]> {
        let open = |pattern: &Bytes| {
            let path = self.path(pattern, number, rank);
            File::options()
                .create(true)
                .append(true)
                .open(path.as_path())
                .with_context(|| format!("cannot write {path}"))
        };
        Ok([self.output.as_ref().map(open).transpose()?, self.error.as_ref().map(open).transpose()?])
    }

    fn path(&self, pattern: &Bytes, number: u32, rank: u32) -> Bytes {
        self.folder.clone().unwrap_or_default().as_path().join(fill(pattern, number, rank).as_path()).into()
    }

    fn command(&self, number: u32, rank: u32, gpus: &[&str]) -> Result<Command> {
        let mut words = self.command.iter().map(|word| OsStr::from_bytes(word));
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);
        if let Some(entries) = &self.environment {
            command.env_clear().envs(
                std::env::vars_os().filter(|(name, _)| {
                    name.as_bytes().starts_with(b"QYARD_") || name.as_bytes().starts_with(b"CUDA_")
                }),
            );
            let pairs = entries.iter().filter_map(|entry| bstr::ByteSlice::split_once_str(&entry[..], "="));
            command.envs(pairs.map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))));
        }
        let mut filled = std::env::var_os("QYARD_FILLED").unwrap_or_default();
        for (name, text) in &self.variables {
            command.env(name, OsStr::from_bytes(&fill(text, number, rank)));
            filled.push(format!(" {name}"));
        }
        command
            .env("QYARD_FILLED", filled)
            .env("QYARD_STEP_ID", number.to_string())
            .env("QYARD_RANK", rank.to_string());
        if self.gpus.is_some() {
            // With fewer GPUs than tasks, neighbours share one.
            let [first, next] = [rank, rank + 1].map(|rank| rank as usize * gpus.len() / self.tasks as usize);
            let own = gpus.get(first..next.max(first + 1)).filter(|_| self.splits_gpus).unwrap_or(gpus).join(",");
            command.envs(["CUDA_VISIBLE_DEVICES"].iter().chain(self.gpu_variables).map(|name| (name, &own)));
        }
        if let Some(folder) = &self.folder {
            ensure!(folder.as_path().is_dir(), "there is no folder {folder}");
            command.current_dir(folder.as_path()).env("PWD", std::path::absolute(folder.as_path())?);
        }
        command.stdin(match &self.input {
            Feed::All
                if self.tasks > 1
                    && !std::fs::read_link("/proc/self/fd/0").is_ok_and(|path| path.as_os_str() == "/dev/null") =>
            {
                Stdio::piped()
            }
            Feed::All => Stdio::inherit(),
            Feed::Rank(fed) if *fed == rank => Stdio::inherit(),
            Feed::Rank(_) | Feed::Nothing => Stdio::null(),
            Feed::File(pattern) => {
                let path = self.path(pattern, number, rank);
                File::open(path.as_path()).with_context(|| format!("cannot read {path}"))?.into()
            }
        });
        Ok(command)
    }
}

fn fill(text: &[u8], number: u32, rank: u32) -> Bytes {
    let value = |name: &str| [("step", number), ("rank", rank)].into_iter().find(|(known, _)| *known == name);
    template::fill(text, |name| value(name).map(|(_, value)| value.to_string().as_str().into()))
}

fn report(job: Target, step: &StepRow) -> Result<()> {
    let mut client = Client::new(background::connect(&Home::find()?)?.context("no daemon runs")?);
    client.set_patience(REPORT_PATIENCE)?;
    Ok(client.record_step(job, step)?)
}

/// Line by line, so that no two tasks' words mix. A line that never ends is passed on in pieces.
fn copy_labelled(
    label: String,
    from: impl Read + Send + 'static,
    file: Option<File>,
    own: impl Write + Send + 'static,
) -> thread::JoinHandle<io::Result<()>> {
    thread::spawn(move || {
        let mut to = file.map_or(Box::new(own) as Box<dyn Write>, |file| Box::new(file));
        let (mut from, mut line) = (BufReader::new(from), label.clone().into_bytes());
        while from.by_ref().take(PIECE_BYTES as u64).read_until(b'\n', &mut line)? > 0 {
            let is_whole = line.ends_with(b"\n") || line.len() < PIECE_BYTES;
            line.extend((is_whole && !line.ends_with(b"\n")).then_some(b'\n'));
            to.write_all(&line).and_then(|()| to.flush())?;
            line = if is_whole { label.clone().into_bytes() } else { Vec::new() };
        }
        Ok(())
    })
}

/// The threads end with the process.
fn share_input(inputs: Vec<ChildStdin>) {
    let feed = |mut input: ChildStdin| {
        let (sender, pieces) = mpsc::sync_channel::<Arc<[u8]>>(INPUT_LAG);
        thread::spawn(move || pieces.iter().try_for_each(|piece| input.write_all(&piece)));
        sender
    };
    let mut feeds: Vec<_> = inputs.into_iter().map(feed).collect();
    thread::spawn(move || {
        let mut buffer = vec![0; PIECE_BYTES];
        while !feeds.is_empty()
            && let Ok(count @ 1..) = io::stdin().read(&mut buffer)
        {
            let piece: Arc<[u8]> = buffer[..count].into();
            feeds.retain(|feed| feed.send(piece.clone()).is_ok());
        }
    });
}
