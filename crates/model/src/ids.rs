//! The names of jobs, tasks and the other things that records point to.

use std::fmt;
use std::str::FromStr;

use crate::{Refusal, serde_as_text};

/// Never repeats within a store. A string in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub i64);

impl JobId {
    pub const MIN: Self = Self(0);
    /// Of a host's own jobs.
    pub const MAX: Self = Self((1 << 34) - 1);
    /// Guests, which are tasks that a host has in custody, are numbered from here. No user sees those numbers.
    pub const FIRST_GUEST: Self = Self(1 << 62);

    pub fn is_guest(self) -> bool {
        self >= Self::FIRST_GUEST
    }

    /// The first and last of each run of consecutive ids.
    pub fn runs(ascending: &[Self]) -> impl Iterator<Item = (Self, Self)> {
        ascending.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| (run[0], run[run.len() - 1]))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for JobId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

serde_as_text!(JobId);

/// Names a lane: a shepherd here, or a consignment to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct ShepherdId(pub i64);

impl ShepherdId {
    /// Consignments are numbered above this, and their numbers never repeat.
    pub const LAST_LOCAL: Self = Self(1 << 40);

    pub fn is_local(self) -> bool {
        self <= Self::LAST_LOCAL
    }
}

/// Drawn at random when a host joins, so one that joins again under its old name is another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct HostId(pub u32);

impl HostId {
    /// What a host's own core and store call it.
    pub const HERE: Self = Self(0);
    /// Of an array whose tasks have gone to more than one.
    pub const SEVERAL: Self = Self(u32::MAX);
}

/// It needs no allocation, so an id can be copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostName(arrayvec::ArrayString<{ crate::limits::LABEL_BYTES }>);

impl std::ops::Deref for HostName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self)
    }
}

impl FromStr for HostName {
    type Err = Refusal;

    /// It starts with a letter, so that `1.5` is no id.
    fn from_str(text: &str) -> Result<Self, Refusal> {
        let name = arrayvec::ArrayString::from(&crate::check_label(text)?).ok();
        let name = name.filter(|name| name.starts_with(|c: char| c.is_ascii_alphabetic()));
        name.map(Self).ok_or_else(|| Refusal::invalid("a host's name starts with a letter"))
    }
}

serde_as_text!(HostName);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct UserId(pub u32);

impl UserId {
    pub const ROOT: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct GroupId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(pub u32);

/// A run of a job's tasks, by position: the first task is 0 whatever the array's indices are, and
/// a plain job is one task. Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Tasks {
    pub first: u32,
    pub last: u32,
}

impl Tasks {
    pub const ALL: Self = Self { first: 0, last: u32::MAX - 1 };

    pub fn one(position: u32) -> Self {
        Self { first: position, last: position }
    }

    pub fn count(self) -> u32 {
        self.last - self.first + 1
    }

    pub fn positions(self) -> std::ops::RangeInclusive<u32> {
        self.first..=self.last
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        let (first, last) = (self.first.max(other.first), self.last.min(other.last));
        (first <= last).then_some(Self { first, last })
    }

    /// What is left before and after `inner`, which lies within `self`.
    pub fn without(self, inner: Self) -> impl Iterator<Item = Self> {
        let before = (self.first < inner.first).then(|| Self { last: inner.first - 1, ..self });
        let after = (inner.last < self.last).then(|| Self { first: inner.last + 1, ..self });
        before.into_iter().chain(after)
    }
}

/// An id as people type it: `12`, `12-20`, `last`, `12_3` or `12_3-7`, and any of these with `.host`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub jobs: JobRef,
    /// The lowest and highest array index meant.
    pub indices: Option<(u32, u32)>,
    /// The job's home, unless that is the head of the cluster or the only host.
    pub host: Option<HostName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobRef {
    One(JobId),
    Range(JobId, JobId),
    /// The caller's latest submission.
    Last,
}

impl From<JobId> for Target {
    fn from(job: JobId) -> Self {
        Self { jobs: JobRef::One(job), indices: None, host: None }
    }
}

/// Reads `N` or `N-M`, in plain digits and ascending order.
pub(crate) fn parse_bounds<T: FromStr + Ord>(text: &str) -> Option<(T, T)> {
    let number = |digits: &str| digits.bytes().all(|b| b.is_ascii_digit()).then(|| digits.parse().ok())?;
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    Some((number(low)?, number(high)?)).filter(|(low, high)| low <= high)
}

impl FromStr for Target {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let parse = || {
            let (text, host) = match text.split_once('.') {
                Some((rest, host)) => (rest, Some(host.parse().ok()?)),
                None => (text, None),
            };
            let (jobs, indices) = match text.split_once('_') {
                Some((jobs, indices)) => (jobs, Some(parse_bounds(indices)?)),
                None => (text, None),
            };
            let jobs = match parse_bounds(jobs) {
                Some((low, _)) if !jobs.contains('-') => JobRef::One(low),
                Some((low, high)) if indices.is_none() => JobRef::Range(low, high),
                None if jobs.eq_ignore_ascii_case("last") => JobRef::Last,
                _ => return None,
            };
            Some(Self { jobs, indices, host })
        };
        parse().ok_or_else(|| Refusal::invalid("an id looks like 12, 12-20, 12_3, 12_3-7, 12.host or last"))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.jobs {
            JobRef::One(job) => write!(f, "{job}")?,
            JobRef::Range(low, high) => write!(f, "{low}-{high}")?,
            JobRef::Last => f.write_str("last")?,
        }
        match self.indices {
            Some((low, high)) if low == high => write!(f, "_{low}"),
            Some((low, high)) => write!(f, "_{low}-{high}"),
            None => Ok(()),
        }?;
        self.host.iter().try_for_each(|host| write!(f, ".{host}"))
    }
}

serde_as_text!(Target);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_read_as_they_print() {
        for text in ["12", "12-20", "12_3", "12_3-7", "last", "last_0"] {
            assert_eq!(text.parse::<Target>().unwrap().to_string(), text);
        }
        for text in ["", "-1", "+1", "20-12", "1-2_3", "1_", "x", "99999999999999999999"] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
