//! What a job needs in order to run on another host than the one that has its files.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::{Bytes, HostId, HostName, JobId, Limits, OutputPattern, Refusal, Stream, limits};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Travel {
    /// What follows the number in the job's id, if anything does.
    pub home: Option<HostName>,
    /// The host that it was submitted on, as its home calls it. Its paths are that host's.
    pub source: HostId,
    pub landmarks: Vec<Landmark>,
    /// The file that it runs in place, which a host must have.
    pub program: Option<Bytes>,
    /// Within the job's folder.
    pub stage_in: Vec<OutputPattern>,
    pub stage_out: Vec<OutputPattern>,
    pub visit: Option<Visit>,
}

/// A folder as the submitting host sees it. A host that sees the same there shares its files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landmark {
    pub path: Bytes,
    pub id: FolderId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderId {
    pub inode: u64,
    /// In seconds, where the file system tells.
    pub born: Option<u64>,
    pub is_on_network: bool,
    /// The machine's boot id and the device, which tell only on one machine.
    pub disk: (String, u64),
}

impl FolderId {
    /// Network file systems show all their clients, and their server, the same inode numbers.
    pub fn is(&self, other: &Self) -> bool {
        self.inode == other.inode
            && self.born.zip(other.born).is_none_or(|(own, other)| own == other)
            && (self.is_on_network || other.is_on_network || self.disk == other.disk)
    }
}

/// What a host adds to its copy of a job that it has in custody.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Visit {
    /// Its number at home.
    pub job: JobId,
    /// The cluster queue that it came from, and that queue's limit on its memory.
    pub queue: Option<String>,
    pub memory_limit: Option<u64>,
    /// Its maximums, of the limits that the job does not ask for.
    pub ceilings: Limits,
    /// For each stream: it was to go to a file that this host does not share, so it is kept and sent there.
    pub spooled: [bool; 2],
    /// It runs in a folder of its own, to and from which its files are copied.
    pub is_staged: bool,
    /// Its input or terminal is that of a command on another host.
    pub is_relayed: bool,
    /// Its array has a common output file, which the home is to empty before any task starts.
    pub empties_first: bool,
}

impl Visit {
    pub fn spools(&self, stream: Stream) -> bool {
        self.spooled[stream as usize]
    }

    pub fn copies_files(&self) -> bool {
        self.is_staged || self.spooled.contains(&true)
    }
}

impl Travel {
    pub fn has_staging(&self) -> bool {
        !(self.stage_in.is_empty() && self.stage_out.is_empty())
    }

    /// The one that lies nearest above the path.
    pub fn landmark_of(&self, path: &Path) -> Option<&Landmark> {
        let above = self.landmarks.iter().filter(|landmark| path.starts_with(landmark.path.as_path()));
        above.max_by_key(|landmark| landmark.path.len())
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        limits::check_count("the staged paths", self.stage_in.len() + self.stage_out.len(), limits::STAGED_PATHS)?;
        limits::check_count("the landmarks", self.landmarks.len(), limits::LABELS)?;
        for Landmark { path, id } in &self.landmarks {
            crate::spec::check_word("a landmark", path, limits::PATH_BYTES - id.disk.0.len().min(limits::PATH_BYTES))?;
        }
        self.program.iter().try_for_each(|path| crate::spec::check_word("the program", path, limits::PATH_BYTES))?;
        for pattern in self.stage_in.iter().chain(&self.stage_out) {
            pattern.check()?;
            if crate::template::mentions(&pattern.0, &["host"]) {
                return Err(Refusal::invalid(format!("cannot stage {}: {{host}} is not filled in there", pattern.0)));
            }
            if !pattern.0.as_path().components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(Refusal::invalid(format!("cannot stage {}: it is not within the job's folder", pattern.0)));
            }
        }
        Ok(())
    }
}
