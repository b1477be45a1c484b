//! The files in which the daemon keeps jobs' output.
//!
//! Folders hold a thousand jobs, or a thousand tasks of one, so that none grows large:
//! `0/12.1.out` is attempt 1 of job 12, and `0/12.tasks/3/3000.1.out` that of its task at 3000.
//! An attempt that printed nothing has no file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use qyard_model::shepherd::AttemptId;
use qyard_model::{JobId, ShepherdId, Stream};

use crate::home::create_folders;
use crate::{Doing, Home};

const PER_FOLDER: i64 = 1000;

fn extension(stream: Stream) -> &'static str {
    match stream {
        Stream::Stdout => "out",
        Stream::Stderr => "err",
    }
}

fn folder_of(home: &Home, job: JobId) -> PathBuf {
    home.output_folder().join((job.0 / PER_FOLDER).to_string())
}

pub fn path(home: &Home, AttemptId { job, position, attempt }: AttemptId, stream: Stream) -> PathBuf {
    let end = format!("{attempt}.{}", extension(stream));
    folder_of(home, job).join(match position {
        0 => format!("{job}.{end}"),
        _ => format!("{job}.tasks/{}/{position}.{end}", i64::from(position) / PER_FOLDER),
    })
}

/// Keeps a sealed copy of what an attempt printed on another host, of up to `most` bytes.
pub fn receive(home: &Home, id: AttemptId, stream: Stream, source: impl io::Read, most: u64) -> io::Result<()> {
    let to = path(home, id, stream);
    let folder = to.parent().unwrap_or(&to);
    create_folders(folder)?;
    // So named that it goes with its job if the daemon dies now.
    let mut whole =
        tempfile::Builder::new().prefix(&format!("{}.", id.job)).tempfile_in(folder).doing("write in", folder)?;
    let mut content = io::BufReader::with_capacity(256 << 10, io::Read::take(crate::seal::Unsealer::new(source), most));
    if io::copy(&mut content, whole.as_file_mut()).doing("write", &to)? == most {
        return Err(io::Error::other("it is more than the daemon keeps for one user"));
    }
    whole.persist(&to).map(drop).doing("write", &to)
}

/// The same for an attempt that ran on this very host, as the guest `from`.
pub fn adopt(home: &Home, from: AttemptId, id: AttemptId, stream: Stream) -> io::Result<()> {
    let to = path(home, id, stream);
    create_folders(to.parent().unwrap_or(&to))?;
    match fs::hard_link(path(home, from, stream), &to) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists) => Ok(()),
        result => result.doing("write", &to),
    }
}

/// A file that, once it is not empty, says that something has been done for a job which must not be done twice.
pub struct Witness(PathBuf);

impl Witness {
    /// That the file which an array's tasks share has been emptied.
    pub fn of_emptying(home: &Home, job: JobId, stream: Stream) -> Self {
        Self(folder_of(home, job).join(format!("{job}.emptied-{}", extension(stream))))
    }

    /// That what another host had of the attempt's stream has been dealt with.
    pub fn of_delivery(home: &Home, id: AttemptId, stream: Stream) -> Self {
        Self(path(home, id, stream).with_added_extension("done"))
    }

    pub fn has_seen(&self) -> bool {
        self.0.metadata().is_ok_and(|found| found.len() > 0)
    }

    pub fn record(&self) -> io::Result<()> {
        self.open()?.set_len(1).doing("write", &self.0)
    }

    pub(crate) fn open(&self) -> io::Result<File> {
        create_folders(self.0.parent().unwrap_or(&self.0))?;
        File::options().append(true).create(true).open(&self.0).doing("open", &self.0)
    }
}

/// Where an attempt writes during its first moments.
pub(crate) fn spool_path(home: &Home, shepherd: ShepherdId, stream: Stream) -> PathBuf {
    home.shepherd_file(shepherd, extension(stream))
}

/// Moves a shepherd's spool file to where the attempt's output belongs.
pub fn publish(home: &Home, shepherd: ShepherdId, id: AttemptId, stream: Stream) -> io::Result<()> {
    let (from, to) = (spool_path(home, shepherd, stream), path(home, id, stream));
    match (fs::rename(&from, &to), to.parent()) {
        (Err(error), Some(folder)) if error.kind() == io::ErrorKind::NotFound && from.exists() => {
            create_folders(folder)?;
            fs::rename(&from, &to)
        }
        (result, _) => result,
    }
}

/// `None` if there is no such file yet. A FIFO or a device is refused without blocking.
pub fn open(path: &Path) -> io::Result<Option<File>> {
    match fs::metadata(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        Ok(found) if !found.is_file() => {
            Err(io::Error::other(format!("the output went to {}, which is not a plain file", path.display())))
        }
        _ => match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file.map(Some).doing("read", path),
        },
    }
}

fn delete(entry: &fs::DirEntry) -> io::Result<()> {
    let path = entry.path();
    match if entry.file_type()?.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.doing("delete", &path),
    }
}

/// Moves all the kept output of `jobs` to the trash, which is quick however large it is.
pub fn discard(home: &Home, jobs: &[JobId]) -> io::Result<()> {
    let jobs: BTreeSet<JobId> = jobs.iter().copied().collect();
    let folders: BTreeSet<PathBuf> = jobs.iter().map(|job| folder_of(home, *job)).collect();
    for folder in folders.iter().filter(|folder| folder.exists()) {
        for entry in fs::read_dir(folder).doing("read", folder)? {
            let entry = entry?;
            let job = entry.file_name().to_str().and_then(|name| name.split('.').next()?.parse().ok());
            if job.is_some_and(|job| jobs.contains(&job)) {
                // On a full disk even a new name may not fit.
                fs::rename(entry.path(), home.trash_folder().join(entry.file_name())).or_else(|_| delete(&entry))?;
            }
        }
    }
    Ok(())
}

pub fn empty_trash(home: &Home) -> io::Result<()> {
    let folder = home.trash_folder();
    fs::read_dir(&folder).doing("read", &folder)?.try_for_each(|entry| delete(&entry?))
}
