//! The files that an attempt's kept output goes to.
//!
//! Making two files is a fifth of the cost of a short job, and most short jobs print nothing to
//! one stream or both. So an attempt starts on the shepherd's own pair. They move to their place
//! when it outlives its first moments or turns out to have written, and otherwise serve the next.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use qyard_model::shepherd::AttemptId;
use qyard_model::{JobId, ShepherdId, Stream, UserId};

use crate::{Doing, Home, output};

pub(super) struct Spool {
    home: Home,
    shepherd: ShepherdId,
    files: [Option<Spooled>; 2],
}

struct Spooled {
    file: File,
    stage: Stage,
    owner: Option<UserId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Spare,
    Lent,
    Published,
}

impl Spool {
    pub(super) fn new(home: Home, shepherd: ShepherdId) -> Self {
        Self { home, shepherd, files: [None, None] }
    }

    /// The descriptor stays open until `finish`. The file is the job's owner's, or the job could not open `/dev/stdout`.
    pub(super) fn lend(&mut self, stream: Stream, owner: Option<UserId>) -> io::Result<RawFd> {
        // A user may still have the file open from an earlier job, so it never serves another user.
        if self.files[stream as usize].take_if(|spooled| spooled.owner != owner).is_some() {
            fs::remove_file(output::spool_path(&self.home, self.shepherd, stream))?;
        }
        let spooled = match &mut self.files[stream as usize] {
            Some(spooled) => spooled,
            vacant => {
                let path = output::spool_path(&self.home, self.shepherd, stream);
                let file = File::options().append(true).create_new(true).open(&path).doing("create", &path)?;
                owner.iter().try_for_each(|owner| std::os::unix::fs::fchown(&file, Some(owner.0), None))?;
                vacant.insert(Spooled { file, stage: Stage::Spare, owner })
            }
        };
        spooled.stage = Stage::Lent;
        Ok(spooled.file.as_raw_fd())
    }

    /// What the running attempt has written so far.
    pub(super) fn bytes(&self) -> u64 {
        let sizes = self.files.iter().flatten().filter_map(|spooled| spooled.file.metadata().ok());
        sizes.fold(0, |sum, found| sum.saturating_add(found.len()))
    }

    pub(super) fn witness(&self, job: JobId, stream: Stream) -> io::Result<File> {
        output::Witness::of_emptying(&self.home, job, stream).open()
    }

    pub(super) fn publish(&mut self, id: AttemptId) {
        for (stream, spooled) in Stream::BOTH.into_iter().zip(&mut self.files) {
            if let Some(spooled) = spooled.as_mut().filter(|spooled| spooled.stage == Stage::Lent)
                && output::publish(&self.home, self.shepherd, id, stream).is_ok()
            {
                spooled.stage = Stage::Published;
            }
        }
    }

    /// Returns the sizes of what is kept. No process of the attempt is left to write.
    pub(super) fn finish(&mut self, id: AttemptId) -> [i64; 2] {
        Stream::BOTH.map(|stream| {
            let slot = &mut self.files[stream as usize];
            let Some(Spooled { file, stage, owner }) = slot.take_if(|spooled| spooled.stage != Stage::Spare) else {
                return 0;
            };
            let size = rustix::fs::fstat(&file).map_or(0, |stat| stat.st_size);
            match (stage, size) {
                (Stage::Published, 0) => drop(fs::remove_file(output::path(&self.home, id, stream))),
                (Stage::Published, _) => {}
                (_, 0) => *slot = Some(Spooled { file, stage: Stage::Spare, owner }),
                _ => {
                    if let Err(error) = output::publish(&self.home, self.shepherd, id, stream) {
                        let _ = io::Write::write_fmt(
                            &mut io::stderr(),
                            format_args!("qyard: cannot keep the output of job {}: {error}\n", id.job),
                        );
                        let _ = fs::remove_file(output::spool_path(&self.home, self.shepherd, stream));
                    }
                }
            }
            size
        })
    }
}
