//! Joining a `qyard run` to its job on another host. An errand at each end passes the bytes on:
//! the near one opens what the command has made, and the far one makes the same for the job.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread;

use qyard_model::{Bytes, Input};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};
use serde::{Deserialize, Serialize};

use crate::terminal::{PseudoTerminal, make_fifo};
use crate::{Doing, staging, wire};

const LOOK_AT_SIZE_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// What a job wrote last takes a moment to pass through its terminal.
const DRAINED_AFTER: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// From the command to the job. The other way go a terminal's output, or for a pipe two bytes:
/// one when the job has opened it, and one when it needs no more.
#[derive(Serialize, Deserialize)]
enum Piece {
    Data(Bytes),
    Size { rows: u16, columns: u16 },
    End,
}

fn send(out: &mut File, piece: &Piece) -> io::Result<()> {
    let mut bytes = Vec::new();
    wire::encode(piece, &mut bytes);
    out.write_all(&bytes)
}

/// Sends what one read gives, and says whether that was anything.
fn send_next(from: &mut File, out: &mut File) -> io::Result<bool> {
    let mut piece = [0; 32 << 10];
    let count = from.read(&mut piece)?;
    send(out, &if count == 0 { Piece::End } else { Piece::Data(piece[..count].into()) }).map(|()| count > 0)
}

fn pieces(mut input: impl Read) -> impl Iterator<Item = Piece> {
    let mut received = Vec::new();
    let batches = std::iter::from_fn(move || {
        let mut piece = [0; 32 << 10];
        let count = input.read(&mut piece).ok().filter(|count| *count > 0)?;
        received.extend(&piece[..count]);
        wire::decode(&mut received).ok()
    });
    batches.flatten()
}

fn is_ready(file: &File, wanted: PollFlags, within: Option<&Timespec>) -> io::Result<bool> {
    Ok(poll(&mut [PollFd::new(file, wanted)], within)? > 0)
}

/// Returns when `input` ends.
pub(crate) fn near(
    of_command: &Input,
    mut input: impl Read,
    begin: impl FnOnce() -> io::Result<File>,
) -> io::Result<()> {
    match of_command {
        Input::Terminal(path) => {
            let open = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path.as_path());
            let mut terminal = open.doing("open the terminal", path.as_path())?;
            // The one that the job has does all the editing and echoing.
            let mut settings = tcgetattr(&terminal)?;
            settings.make_raw();
            tcsetattr(&terminal, OptionalActions::Now, &settings)?;
            let (keys, out) = (terminal.try_clone()?, begin()?);
            thread::spawn(move || {
                let _ = send_keys(keys, out);
                // The command is gone, and the job is to be hung up on.
                std::process::exit(0)
            });
            io::copy(&mut input, &mut terminal).map(drop)
        }
        Input::Pipe(path) => {
            let path = path.as_path().to_owned();
            path.metadata().doing("read the input at", &path)?;
            let (mut out, mut sign) = (begin()?, [0]);
            // Input can be read only once, so none is until the job has really started there.
            if input.read_exact(&mut sign).is_err() {
                return Ok(());
            }
            let mut pipe = File::open(&path)?;
            thread::spawn(move || while send_next(&mut pipe, &mut out).unwrap_or(false) {});
            if input.read_exact(&mut sign).is_err() {
                interrupt_command(&path);
            }
            Ok(())
        }
    }
}

fn send_keys(mut terminal: File, mut out: File) -> io::Result<()> {
    let mut told = None;
    loop {
        let Winsize { ws_row: rows, ws_col: columns, .. } = tcgetwinsize(&terminal)?;
        if told.replace((rows, columns)) != Some((rows, columns)) {
            send(&mut out, &Piece::Size { rows, columns })?;
        }
        if is_ready(&terminal, PollFlags::IN, Some(&LOOK_AT_SIZE_EVERY))? && !send_next(&mut terminal, &mut out)? {
            return Ok(());
        }
    }
}

/// The link is lost, so the command cancels its job. Its pipe is `/proc/PID/...`, and is there only while it lives.
fn interrupt_command(pipe: &Path) {
    let pid = pipe
        .strip_prefix("/proc")
        .ok()
        .and_then(|rest| Pid::from_raw(rest.iter().next()?.to_str()?.parse::<u32>().ok()?.try_into().ok()?));
    pid.filter(|_| pipe.exists()).into_iter().for_each(|pid| _ = kill_process(pid, Signal::TERM));
}

/// Makes what the job opens, in a folder of its own, and removes that afterwards.
pub(crate) fn far(of_job: &Input, input: impl Read, begin: impl FnOnce() -> io::Result<File>) -> io::Result<()> {
    let (Input::Terminal(path) | Input::Pipe(path)) = of_job;
    let (path, folder) = (path.as_path(), path.as_path().parent().unwrap_or(path.as_path()));
    staging::make_work_folder(folder)?;
    let _ = fs::remove_file(path);
    let result = match of_job {
        Input::Terminal(_) => serve_terminal(path, input, begin),
        Input::Pipe(_) => serve_pipe(path, input, begin),
    };
    let _ = (fs::remove_file(path), fs::remove_dir(folder));
    result
}

fn serve_terminal(link: &Path, input: impl Read, begin: impl FnOnce() -> io::Result<File>) -> io::Result<()> {
    let PseudoTerminal { mut master, slave: _kept_open, path } = PseudoTerminal::open()?;
    std::os::unix::fs::symlink(path, link)?;
    let (mut screen, mut out, is_over) = (master.try_clone()?, begin()?, Arc::new(OnceLock::new()));
    let shown = thread::spawn({
        let is_over = is_over.clone();
        move || loop {
            let (was_over, mut piece) = (is_over.get().is_some(), [0; 16 << 10]);
            if is_ready(&screen, PollFlags::IN, Some(&DRAINED_AFTER))? {
                let count = screen.read(&mut piece)?;
                out.write_all(&piece[..count])?;
            } else if was_over {
                return io::Result::Ok(());
            }
        }
    });
    for piece in pieces(input) {
        match piece {
            Piece::Data(keys) => master.write_all(&keys)?,
            Piece::Size { rows, columns } => {
                tcsetwinsize(&master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?
            }
            Piece::End => {}
        }
    }
    let _ = is_over.set(());
    shown.join().unwrap_or(Ok(()))
}

fn serve_pipe(path: &Path, input: impl Read, begin: impl FnOnce() -> io::Result<File>) -> io::Result<()> {
    make_fifo(path)?;
    let (mut out, pipe) = (begin()?, Arc::new(OnceLock::new()));
    thread::spawn({
        let (path, pipe, mut out) = (path.to_owned(), pipe.clone(), out.try_clone()?);
        move || File::options().write(true).open(path).and_then(|opened| (pipe.set(opened), out.write_all(b"+")).1)
    });
    let is_whole = pieces(input).any(|piece| match (piece, pipe.get()) {
        (Piece::Data(data), Some(mut pipe)) => pipe.write_all(&data).is_err(),
        _ => true,
    });
    let Some(pipe) = pipe.get() else { return Ok(()) };
    if !is_whole {
        // Closing it now would pass a part of the input off as the whole, so it is held until the job is gone.
        is_ready(pipe, PollFlags::empty(), None)?;
    }
    out.write_all(b"+")
}
