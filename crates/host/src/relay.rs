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

/// To the job go its input and its terminal's size. Back comes its terminal's output, or one empty
/// piece when it has opened its pipe. A stream that stops without `End` has been cut.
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

/// The command's path is `/proc/PID/...` and ends in a random name, so it leads nowhere once the command is gone.
pub(crate) fn near(of_command: &Input, input: impl Read, begin: impl FnOnce() -> io::Result<File>) -> io::Result<()> {
    let (Input::Terminal(path) | Input::Pipe(path)) = of_command;
    let path = path.as_path();
    let pid = path.strip_prefix("/proc").ok().and_then(|rest| rest.iter().next()?.to_str()?.parse::<u32>().ok());
    let pid = pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).filter(|_| path.exists());
    let pid = pid.ok_or_else(|| io::Error::other("the `qyard run` that submitted it is gone"))?;
    let is_whole = match of_command {
        Input::Terminal(_) => lend_terminal(path, input, begin),
        Input::Pipe(_) => lend_pipe(path, input, begin),
    }?;
    // The command then cancels its job.
    if !is_whole && path.exists() {
        kill_process(pid, Signal::TERM)?;
    }
    Ok(())
}

fn lend_terminal(path: &Path, input: impl Read, begin: impl FnOnce() -> io::Result<File>) -> io::Result<bool> {
    let open = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path);
    let mut terminal = open.doing("open the terminal", path)?;
    let (before, keys, out) = (tcgetattr(&terminal)?, terminal.try_clone()?, begin()?);
    // The one that the job has does all the editing and echoing.
    let mut raw = before.clone();
    raw.make_raw();
    tcsetattr(&terminal, OptionalActions::Now, &raw)?;
    thread::spawn(move || {
        if send_keys(keys, out).is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return;
        }
        // The command is gone, and the job is to be hung up on.
        std::process::exit(0)
    });
    let is_whole = pieces(input).any(|piece| match piece {
        Piece::Data(output) => terminal.write_all(&output).is_err(),
        _ => true,
    });
    // The job may yet run elsewhere, or here.
    let _ = tcsetattr(&terminal, OptionalActions::Now, &before);
    Ok(is_whole)
}

fn lend_pipe(path: &Path, input: impl Read, begin: impl FnOnce() -> io::Result<File>) -> io::Result<bool> {
    let mut out = Some(begin()?);
    for piece in pieces(input) {
        // Input can be read only once, so none is until the job has really started there.
        let (Piece::Data(_), Some(mut out)) = (piece, out.take()) else { return Ok(true) };
        let mut pipe = File::open(path)?;
        thread::spawn(move || while send_next(&mut pipe, &mut out).unwrap_or(false) {});
    }
    Ok(false)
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
    let PseudoTerminal { master, slave: _kept_open, path } = PseudoTerminal::open()?;
    std::os::unix::fs::symlink(path, link)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    let (mut screen, mut out, is_over) = (master.try_clone()?, begin()?, Arc::new(OnceLock::new()));
    let shown = thread::spawn({
        let is_over = is_over.clone();
        move || loop {
            let was_over = is_over.get().is_some();
            if is_ready(&screen, PollFlags::IN, Some(&DRAINED_AFTER))? {
                let sent = send_next(&mut screen, &mut out).map(drop);
                sent.or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) })?;
            } else if was_over {
                return send(&mut out, &Piece::End);
            }
        }
    });
    for piece in pieces(input) {
        match piece {
            Piece::Data(keys) => type_in(&master, &keys)?,
            Piece::Size { rows, columns } => {
                tcsetwinsize(&master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?
            }
            Piece::End => {}
        }
    }
    let _ = is_over.set(());
    shown.join().unwrap_or(Ok(()))
}

/// Waits for the job to read, but no longer than the errand's own input is open, which ends with the job.
fn type_in(mut master: &File, mut keys: &[u8]) -> io::Result<()> {
    let stdin = io::stdin();
    while !keys.is_empty() {
        let mut watched = [PollFd::new(master, PollFlags::OUT), PollFd::new(&stdin, PollFlags::empty())];
        poll(&mut watched, None)?;
        match master.write(keys) {
            Ok(count) => keys = &keys[count..],
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            Err(_) if !watched[1].revents().is_empty() => break,
            Err(_) => {}
        }
    }
    Ok(())
}

fn serve_pipe(path: &Path, input: impl Read, begin: impl FnOnce() -> io::Result<File>) -> io::Result<()> {
    make_fifo(path)?;
    let (mut out, pipe) = (begin()?, Arc::new(OnceLock::new()));
    thread::spawn({
        let (path, pipe, mut out) = (path.to_owned(), pipe.clone(), out.try_clone()?);
        move || {
            let _ = pipe.set(File::options().write(true).open(path)?);
            send(&mut out, &Piece::Data(Bytes::default()))
        }
    });
    let is_whole = pieces(input).any(|piece| match (piece, pipe.get()) {
        (Piece::Data(data), Some(mut pipe)) => pipe.write_all(&data).is_err(),
        _ => true,
    });
    if let Some(pipe) = pipe.get().filter(|_| !is_whole) {
        // Closing it now would pass a part of the input off as the whole, so it is held until the job is gone.
        is_ready(pipe, PollFlags::empty(), None)?;
    }
    send(&mut out, &Piece::End)
}
