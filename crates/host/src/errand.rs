//! What the daemon has done as a user, outside any job: it takes a process of its own, which
//! becomes that user first. So root opens no path that a user named, and a hung mount holds up
//! nothing else.

use std::ffi::OsStr;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use qyard_model::{Bytes, Environment, FolderId, Input};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use crate::accounts::Identity;
use crate::{Doing, machine, output, relay, scratch, staging, wire};

/// The first argument with which `qyard` runs an errand, which it reads from standard input.
pub const ARGUMENT: &str = "__errand";

const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(Serialize, Deserialize)]
pub struct Errand {
    /// `None` for the daemon's own.
    pub identity: Option<Identity>,
    pub task: Task,
}

/// All but `Run` print one byte once they can no longer be refused, and then what they have to give.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Gives the file from the offset, as it grows, until standard input is closed. It need not be there yet.
    Read {
        path: Bytes,
        offset: u64,
    },
    /// Becomes a shell that runs the line, and leads a process group.
    Run {
        line: Bytes,
        folder: Bytes,
        umask: u32,
        environment: Environment,
    },
    /// Gives what `read_look` reads.
    Look(Vec<Bytes>),
    /// Gives a sealed archive of paths within the folder.
    Pack {
        folder: Bytes,
        paths: Vec<Bytes>,
        may_be_missing: bool,
    },
    /// Takes one, and gives a remark if anything was missing or left out.
    Unpack {
        folder: Bytes,
        paths: Vec<Bytes>,
        is_new: bool,
        umask: u32,
    },
    /// Takes a sealed stream.
    Write {
        path: Bytes,
        append: bool,
        umask: u32,
    },
    Empty(Bytes),
    Remove(Bytes),
    /// The two ends of a relay, each of which takes what the other gives.
    RelayNear(Input),
    RelayFar(Input),
}

/// For each folder, which it is or why it cannot be entered.
pub type Look = Vec<Result<FolderId, String>>;

pub fn read_look(mut given: Vec<u8>) -> io::Result<Look> {
    wire::decode(&mut given)?.pop().ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

fn begin() -> io::Result<std::fs::File> {
    // Not `Stdout`, which would look for line ends.
    let mut out = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    out.write_all(b"+").map(|()| out)
}

fn set_umask(umask: u32) {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask));
}

impl Errand {
    /// With what is to be written to its standard input.
    pub fn command(&self) -> (Command, Vec<u8>) {
        let (mut command, mut input) = (Command::new("/proc/self/exe"), Vec::new());
        command.arg0("qyard").arg(ARGUMENT).env_clear().stdin(Stdio::piped()).stderr(Stdio::piped());
        wire::encode(self, &mut input);
        (command, input)
    }
}

/// Ends what is left of a `Task::Run`, which must not have been waited for.
pub fn kill_group(leader: u32) {
    let leader = i32::try_from(leader).ok().and_then(Pid::from_raw);
    leader.into_iter().for_each(|leader| _ = rustix::process::kill_process_group(leader, Signal::KILL));
}

pub fn main() -> io::Result<()> {
    crate::process::close_inherited()?;
    rustix::process::setsid()?;
    let (mut received, mut piece) = (Vec::new(), [0; 16 << 10]);
    let (Errand { identity, task }, begun) = loop {
        match io::stdin().read(&mut piece)? {
            0 => return Err(io::Error::other("only the daemon gives errands")),
            count => received.extend(&piece[..count]),
        }
        if let Some((errand, rest)) = wire::decode_one(&received)? {
            break (errand, rest);
        }
    };
    identity.iter().try_for_each(|identity| identity.credentials().assume())?;
    let input = begun.chain(io::stdin());
    match task {
        Task::Look(folders) => {
            let (look, mut given) = (folders.iter().map(|folder| staging::folder_id(folder.as_path())), Vec::new());
            wire::encode(&Look::from_iter(look.map(|id| id.map_err(|error| error.to_string()))), &mut given);
            begin()?.write_all(&given)
        }
        Task::Pack { folder, paths, may_be_missing } => staging::pack(folder.as_path(), &paths, may_be_missing, begin),
        Task::Unpack { folder, paths, is_new, umask } => {
            is_new.then(|| staging::make_work_folder(folder.as_path())).transpose()?;
            set_umask(umask);
            let found = staging::unpack(input, folder.as_path(), &paths, !is_new)?;
            let remarks =
                ["the job made no", "left out, as links that lead out of their folder:"].into_iter().zip(found);
            let remarks = remarks.filter(|(_, paths)| !paths.is_empty());
            let remarks: Vec<_> = remarks
                .map(|(what, paths)| {
                    format!("{what} {}", Vec::from_iter(paths.iter().map(Bytes::to_string)).join(", "))
                })
                .collect();
            begin()?.write_all(remarks.join("; ").as_bytes())
        }
        Task::Write { path, append, umask } => {
            set_umask(umask);
            staging::write_output(input, path.as_path(), append).and_then(|()| begin().map(drop))
        }
        Task::RelayNear(of_command) => relay::near(&of_command, input, begin),
        Task::RelayFar(of_job) => relay::far(&of_job, input, begin),
        Task::Empty(path) => staging::empty(path.as_path()).and_then(|()| begin().map(drop)),
        Task::Remove(folder) => {
            scratch::remove_own(folder.as_path());
            begin().map(drop)
        }
        Task::Read { path, offset } => follow(&path, offset),
        Task::Run { line, folder, umask, environment } => {
            crate::process::default_all_signals();
            set_umask(umask);
            std::env::set_current_dir(folder.as_path()).doing("enter", folder.as_path())?;
            let variables = environment.entries().filter_map(|entry| {
                let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
                Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
            });
            let mut shell = Command::new(machine::default_shell());
            Err(shell.arg("-c").arg(line.as_path()).envs(variables).stdin(Stdio::null()).exec())
        }
    }
}

fn follow(path: &Bytes, offset: u64) -> io::Result<()> {
    let open =
        || output::open(path.as_path())?.map(|mut file| file.seek(SeekFrom::Start(offset)).map(|_| file)).transpose();
    let (mut file, mut out, input) = (open()?, begin()?, io::stdin());
    let mut pause = Timespec::default();
    loop {
        let is_last = poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&pause))? > 0;
        file = file.map_or_else(open, |file| Ok(Some(file)))?;
        if let Some(file) = &mut file {
            // Up to its present end, even if the job writes faster than this is read.
            let unread = file.metadata()?.len().saturating_sub(file.stream_position()?);
            io::copy(&mut file.take(unread), &mut out)?;
        }

        if is_last {
            return Ok(());
        }
        pause = LOOK_EVERY;
    }
}
