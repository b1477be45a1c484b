//! A shepherd's record of what it started and how that ended.
//!
//! The file is a header and a ring of slots, one for each attempt, and is written in full when it
//! is made: a full disk cannot keep an exit status out of it. It is never synced, so it is the
//! truth only until the machine restarts. The ring needs no acknowledgements, as the core grants
//! an attempt only when the one a whole ring before it has a durable result.
//!
//! The shepherd holds a lock on the file all its life. That, and no pid, tells whether it lives.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use qyard_model::ShepherdId;
use qyard_model::shepherd::{AttemptId, Report, WINDOW};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Doing, Home, Mark, wire};

const SLOT_BYTES: usize = 256;
const FILE_BYTES: usize = (1 + WINDOW as usize) * SLOT_BYTES;
const EXTENSION: &str = "journal";

/// One message, zeros, and a checksum of both.
fn seal(value: &impl Serialize) -> Vec<u8> {
    let mut slot = Vec::with_capacity(SLOT_BYTES);
    wire::encode(value, &mut slot);
    assert!(slot.len() <= SLOT_BYTES - 4, "a report fits its slot");
    slot.resize(SLOT_BYTES - 4, 0);
    slot.extend(crc32fast::hash(&slot).to_le_bytes());
    slot
}

fn unseal<T: DeserializeOwned>(slot: &[u8]) -> Option<T> {
    let (body, checksum) = slot.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then_some(())?;
    wire::decode_one(body).ok()?.map(|(value, _)| value)
}

/// Makes an empty journal and takes its lock.
pub(crate) fn create(home: &Home, id: ShepherdId, mark: Mark) -> io::Result<File> {
    let path = home.shepherd_file(id, EXTENSION);
    let file = File::create_new(&path).doing("create", &path)?;
    file.lock().doing("lock", &path)?;
    // An empty slot is sealed too, so that a zeroed one is known to be damaged.
    let content = [seal(&mark), seal(&None::<Entry>).repeat(WINDOW as usize)].concat();
    file.write_all_at(&content, 0).doing("write", &path)?;
    Ok(file)
}

/// The attempt's number among the shepherd's own, and the latest news of it.
type Entry = (u64, Report);

pub(crate) struct Writer {
    file: File,
    attempts: u64,
}

impl Writer {
    pub(crate) fn new(file: File) -> Self {
        Self { file, attempts: 0 }
    }

    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// `false` once the home has been deleted, after which the shepherd's id may be another's.
    pub(crate) fn is_in_place(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() > 0)
    }

    /// A `Started` takes the next slot, and its `Ended` then replaces it.
    pub(crate) fn record(&mut self, report: Report) -> io::Result<()> {
        self.attempts += u64::from(matches!(report, Report::Started { .. }));
        self.write(Some((self.attempts, report)))
    }

    /// Takes back the last `Started`, for which no process could be made.
    pub(crate) fn withdraw(&mut self) -> io::Result<()> {
        self.write(None)
    }

    fn write(&self, entry: Option<Entry>) -> io::Result<()> {
        let slot = 1 + self.attempts % u64::from(WINDOW);
        self.file.write_all_at(&seal(&entry), slot * SLOT_BYTES as u64)
    }
}

#[derive(Debug, Default)]
pub struct Contents {
    pub mark: Option<Mark>,
    /// Oldest first.
    pub reports: Vec<Report>,
    /// If not, attempts may have started that `reports` does not name.
    pub is_whole: bool,
}

impl Contents {
    /// The attempt that was under way.
    pub fn unfinished(&self) -> Option<AttemptId> {
        if let Some(Report::Started { id, .. }) = self.reports.last() { Some(*id) } else { None }
    }

    fn parse(bytes: &[u8]) -> Self {
        let mut slots = bytes.chunks_exact(SLOT_BYTES);
        let mark = slots.next().and_then(unseal);
        let slots: Vec<Option<Option<Entry>>> = slots.map(unseal).collect();
        let is_whole = bytes.len() == FILE_BYTES && slots.iter().all(Option::is_some);
        let mut entries: Vec<Entry> = slots.into_iter().flatten().flatten().collect();
        entries.sort_by_key(|(number, _)| *number);
        Self { mark, reports: entries.into_iter().map(|(_, report)| report).collect(), is_whole }
    }
}

/// A journal that is not there is a damaged one. Other errors may pass, and are returned.
pub fn read(home: &Home, id: ShepherdId) -> io::Result<Contents> {
    let path = home.shepherd_file(id, EXTENSION);
    match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Contents::default()),
        bytes => Ok(Contents::parse(&bytes.doing("read", &path)?)),
    }
}

pub fn is_shepherd_alive(home: &Home, id: ShepherdId) -> io::Result<bool> {
    let path = home.shepherd_file(id, EXTENSION);
    let file = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        file => file.doing("open", &path)?,
    };
    match file.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(fs::TryLockError::WouldBlock) => Ok(true),
        Err(fs::TryLockError::Error(error)) => Err(error).doing("lock", &path),
    }
}

/// The shepherds that have a journal.
pub fn list(home: &Home) -> io::Result<Vec<ShepherdId>> {
    let folder = home.shepherds_folder();
    let mut found = Vec::new();
    for entry in fs::read_dir(&folder).doing("read", &folder)? {
        let name = entry?.file_name();
        let number = name.to_str().and_then(|name| name.strip_suffix(EXTENSION)?.strip_suffix('.')?.parse().ok());
        found.extend(number.map(ShepherdId));
    }
    Ok(found)
}

/// Removes all that a shepherd left behind, its journal last.
pub fn forget(home: &Home, id: ShepherdId) {
    let files = ["out", "err", "script", EXTENSION].map(|extension| home.shepherd_file(id, extension));
    for path in [home.shepherd_socket(id), home.script(id), home.host_file(id)].iter().chain(&files) {
        let _ = fs::remove_file(path);
    }
}

#[cfg(test)]
mod tests {
    use qyard_model::shepherd::{Order, Steering};
    use qyard_model::{Exit, JobId, Outcome, Reason, Run, StartFailure, StartStep, Time};

    use super::*;

    fn id(position: u32) -> AttemptId {
        AttemptId { job: JobId(12), position, attempt: 1 }
    }

    fn ended(position: u32) -> Report {
        let outcome = Outcome { exit: Some(Exit::Signal(9)), reason: Some(Reason::TimeLimit) };
        let start_failure = Some(StartFailure { step: StartStep::Program, errno: 2 });
        let run = Run {
            wall_micros: 1,
            cpu_micros: 2,
            peak_memory_bytes: 3,
            stdout_bytes: 4,
            stderr_bytes: 5,
            start_failure,
        };
        Report::Ended { id: id(position), started_at: Time(6), ended_at: Time(7), outcome, run }
    }

    fn journal_after(attempts: u32) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        home.create().unwrap();
        let mut writer = Writer::new(create(&home, ShepherdId(1), Mark::new().unwrap()).unwrap());
        for position in 0..attempts {
            writer.record(Report::Started { id: id(position), at: Time(6) }).unwrap();
            writer.record(ended(position)).unwrap();
        }
        writer.record(Report::Started { id: id(attempts), at: Time(6) }).unwrap();
        assert!(is_shepherd_alive(&home, ShepherdId(1)).unwrap());
        drop(writer);
        assert!(!is_shepherd_alive(&home, ShepherdId(1)).unwrap());
        fs::read(home.shepherd_file(ShepherdId(1), EXTENSION)).unwrap()
    }

    #[test]
    fn the_ring_keeps_a_whole_window_in_order() {
        let contents = Contents::parse(&journal_after(700));
        assert!(contents.is_whole);
        assert_eq!(contents.unfinished(), Some(id(700)));
        assert_eq!(contents.reports[..WINDOW as usize - 1], (701 - WINDOW..700).map(ended).collect::<Vec<_>>());
    }

    #[test]
    fn damage_is_noticed() {
        let sound = journal_after(3);
        assert!(!Contents::parse(&sound[..sound.len() - SLOT_BYTES]).is_whole);
        let mut zeroed = sound.clone();
        zeroed[2 * SLOT_BYTES..3 * SLOT_BYTES].fill(0);
        assert!(!Contents::parse(&zeroed).is_whole);
        let mut flipped = sound;
        flipped[2 * SLOT_BYTES + 12] ^= 1;
        assert!(!Contents::parse(&flipped).is_whole);
    }

    /// Shepherds of a released version outlive their daemon, so these bytes must stay readable.
    #[test]
    fn version_1_is_unchanged() {
        let mut reports = b"\x01\0\0\0\x01\0\0\0\0\
            \x07\0\0\0\x01\0\0\0\x01\x0212\x03\x01\x0c\
            \x15\0\0\0\x01\0\0\0\x02\x0212\x03\x01\x0c\x0e\x01\x01\x09\x01\x03\x02\x04\x06\x08\x0a\x01\x05\x04"
            .to_vec();
        let expected = [Report::Returned, Report::Started { id: id(3), at: Time(6) }, ended(3)];
        assert_eq!(wire::decode::<Report>(&mut reports).unwrap(), expected);

        let time_limit = Some(std::time::Duration::from_secs(9));
        let steering = Steering { id: id(3), suspended: true, cancelled: false, time_limit };
        let mut orders = Vec::new();
        [Order::Recall, Order::Steer(steering), Order::Retire]
            .iter()
            .for_each(|order| wire::encode(order, &mut orders));
        let expected = b"\x01\0\0\0\x01\0\0\0\0\
            \x0b\0\0\0\x01\0\0\0\x01\x0212\x03\x01\x01\0\x01\x09\0\
            \x01\0\0\0\x01\0\0\0\x02";
        assert_eq!(orders, expected);
    }
}
