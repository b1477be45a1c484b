//! A job in the foreground: its streams are ours, and a signal cancels it.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use qyard_host::terminal::{PseudoTerminal, RawMode, copy_size_to, make_fifo};
use qyard_model::api::{Action, Control, Selection, Submission};
use qyard_model::{Bytes, Input, State, Stream, Target};
use signal_hook::consts::{SIGHUP, SIGINT, SIGPIPE, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use tempfile::TempDir;

use crate::printer::{Layout, Printer};
use crate::{Session, Usage};

const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(250));

#[derive(Clone, Copy)]
pub struct Manner {
    pub has_terminal: bool,
    /// Standard input was the script, or its lines.
    pub is_input_spent: bool,
}

/// Submits by `submit`, calls `attend`, and returns when the job has ended: with its id, and the
/// signal that made us cancel it.
pub fn run(
    session: &mut Session,
    (submission, manner): (&mut Submission, Manner),
    submit: impl FnOnce(&mut Session, &mut Submission) -> Result<Target>,
    attend: impl FnOnce(&mut Session, Target) -> Result<()>,
) -> Result<(Target, Option<u8>)> {
    // Input can be read once, so only a job that runs once gets it.
    let runs_once = submission.array.is_none()
        && submission.lines.is_none()
        && submission.options.retries.unwrap_or(0) == 0
        && submission.options.requeue_on.unwrap_or_default() == Default::default();
    ensure!(
        !manner.has_terminal || runs_once,
        Usage("--pty is for a job that runs once: no array, no retries and no requeueing".into())
    );
    let pty = manner.has_terminal.then(PseudoTerminal::open).transpose().context("cannot open a pseudo-terminal")?;
    submission.input = pty.as_ref().map(|pty| Input::Terminal(pty.path.clone().into()));
    // A relay must not take another session's terminal that has been given the same number.
    let _link = pty
        .as_ref()
        .filter(|_| session.home().cluster_sign().exists())
        .map(|pty| {
            let link = Doorway::new()?;
            std::os::unix::fs::symlink(&pty.path, &link.own_path)?;
            submission.input = Some(Input::Terminal(link.path_for_job.clone()));
            anyhow::Ok(link)
        })
        .transpose()?;
    // A terminal and /dev/null have nothing to pass on.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()?.file_type();
    let has_input =
        pty.is_none() && submission.options.input_file.is_none() && !manner.is_input_spent && !input.is_char_device();
    if has_input && !runs_once && io::stderr().is_terminal() {
        crate::say("standard input is not passed to an array, or to a job with retries");
    }
    let _fifo = (has_input && runs_once).then(|| pipe_input(submission)).transpose()?;

    // From here on a signal waits until there is a job to cancel.
    let signals = interruptions()?;
    let job = submit(session, submission)?;
    let interruption = cancel_on(signals, job);
    attend(session, job)?;
    match pty {
        Some(pty) => relay_terminal(session, job, pty)?,
        None => relay_output(submission, job, &interruption)?,
    }
    session.ask(|client| client.wait(&Selection::of(job), |_| {}))?;
    Ok((job, Some(interruption.load(Ordering::Relaxed) as u8).filter(|signal| *signal != 0)))
}

/// A place for what the job is to open. The job reaches it through our own descriptors, so if we are
/// killed it fails to start, where it could otherwise wait for ever.
struct Doorway {
    own_path: PathBuf,
    path_for_job: Bytes,
    _folder: (TempDir, File),
}

impl Doorway {
    fn new() -> Result<Self> {
        let folder =
            tempfile::Builder::new().prefix("qyard-").tempdir().context("cannot make a folder for the job's input")?;
        let (name, handle) = (format!("input-{:x}", qyard_host::machine::random()?), File::open(folder.path())?);
        let path_for_job = format!("/proc/{}/fd/{}/{name}", std::process::id(), handle.as_raw_fd()).as_str().into();
        Ok(Self { own_path: folder.path().join(name), path_for_job, _folder: (folder, handle) })
    }
}

/// Passes a pipe or file on to the job. The FIFO lives as long as what is returned.
fn pipe_input(submission: &mut Submission) -> Result<Doorway> {
    let doorway = Doorway::new()?;
    let fifo = doorway.own_path.clone();
    make_fifo(&fifo)?;
    submission.input = Some(Input::Pipe(doorway.path_for_job.clone()));
    // The open returns when the job has opened its end, so no input is read before the job runs.
    thread::spawn(move || io::copy(&mut io::stdin(), &mut File::options().write(true).open(fifo)?));
    Ok(doorway)
}

pub fn cancel(job: Target) {
    let control = Control { jobs: Selection::of(job), action: Action::Cancel };
    if let Err(error) = Session::patient().and_then(|mut session| session.ask(|client| client.control(&control))) {
        crate::say(format_args!("cannot cancel job {job}: {error:#}"));
    }
}

fn interruptions() -> io::Result<Signals> {
    Signals::new([SIGINT, SIGTERM].into_iter().chain((!qyard_host::background::ignores_hangup()).then_some(SIGHUP)))
}

pub fn cancel_when_interrupted(job: Target) -> io::Result<()> {
    interruptions().map(|signals| drop(cancel_on(signals, job)))
}

/// The first signal cancels the job, and is noted in the value returned. A second leaves at once.
fn cancel_on(mut signals: Signals, job: Target) -> Arc<AtomicI32> {
    let interruption = Arc::new(AtomicI32::new(0));
    let noted = interruption.clone();
    thread::spawn(move || {
        for signal in &mut signals {
            if noted.swap(signal, Ordering::Relaxed) != 0 {
                std::process::exit(128 + signal);
            }
            cancel(job);
        }
    });
    interruption
}

fn relay_output(submission: &Submission, job: Target, interruption: &AtomicI32) -> Result<()> {
    let relay = |stream, out: &mut dyn Write| {
        let mut printer = Printer::new(job, stream, Layout::Plain, out);
        (printer.follow, printer.has_every_attempt) = (true, true);
        match printer.print(&mut Session::patient()?, None) {
            // As in a pipeline, a job whose reader has left is ended.
            Err(error) if crate::is_closed_pipe(&error) => {
                interruption.store(SIGPIPE, Ordering::Relaxed);
                cancel(job);
                Ok(())
            }
            result => result,
        }
    };
    thread::scope(|scope| {
        let errors = (submission.options.error.is_none() && submission.options.merges != Some(true))
            .then(|| scope.spawn(|| relay(Stream::Stderr, &mut io::stderr())));
        if submission.options.output.is_none() {
            relay(Stream::Stdout, &mut io::stdout())?;
        }
        errors.map_or(Ok(()), |thread| thread.join().expect("the relay does not panic"))
    })
}

/// Its state, if it has neither started nor ended.
pub fn waiting_state(session: &mut Session, job: Target) -> Result<Option<State>> {
    let detail = session.ask(|client| client.job(job))?;
    let row = detail.job()?.row;
    Ok((row.started_at.is_none() && !row.state.is_final()).then_some(row.state))
}

pub fn await_start(session: &mut Session, job: Target) -> Result<()> {
    let began = Instant::now();
    while waiting_state(session, job)?.is_some() {
        thread::sleep((began.elapsed() / 4).clamp(LOOK_EVERY.0, LOOK_EVERY.1));
    }
    Ok(())
}

fn relay_terminal(
    session: &mut Session,
    job: Target,
    PseudoTerminal { master, slave, .. }: PseudoTerminal,
) -> Result<()> {
    // Until the job starts, Ctrl-C has to stay a signal.
    await_start(session, job)?;
    let _raw = io::stdin().is_terminal().then(RawMode::enter).transpose()?;
    let (mut keys, mut screen, window) = (master.try_clone()?, master.try_clone()?, master);
    let mut resizes = Signals::new([SIGWINCH])?;
    thread::spawn(move || resizes.forever().for_each(|_| copy_size_to(&window)));
    // The end of piped input is passed on as Ctrl-D.
    thread::spawn(move || io::copy(&mut io::stdin(), &mut keys).and_then(|_| keys.write_all(b"\x04")));
    let mut unbuffered = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let output = thread::spawn(move || io::copy(&mut screen, &mut unbuffered));
    session.ask(|client| client.wait(&Selection::of(job), |_| {}))?;
    // With the last of its other ends closed, reading the master fails once it is drained.
    drop(slave);
    let _ = output.join();
    Ok(())
}
