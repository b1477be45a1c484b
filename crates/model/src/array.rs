//! An array's indices, and how they map to the positions that the rest of qyard counts in.

use std::fmt;
use std::str::FromStr;

use crate::ids::parse_bounds;
use crate::{Refusal, Tasks, limits, serde_as_text};

/// What `--array` takes: `1-1000:2%8`, or several parts such as `1,5,10-20`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArraySpec {
    pub indices: Indices,
    pub at_once: Option<u32>,
}

/// Ascending indices, never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Indices(Vec<Part>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Part {
    first: u32,
    last: u32,
    step: u32,
    /// How many indices the earlier parts have.
    offset: u32,
}

/// Evenly spaced indices. Both ends are among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Stride {
    pub first: u32,
    pub last: u32,
    pub step: u32,
}

impl Stride {
    pub fn indices(self) -> impl Iterator<Item = u32> {
        (self.first..=self.last).step_by(self.step.max(1) as usize)
    }
}

impl Indices {
    /// The indices of these tasks.
    pub fn strides(&self, tasks: Tasks) -> impl Iterator<Item = Stride> {
        let from = self.0.partition_point(|part| part.offset <= tasks.first) - 1;
        self.0[from..].iter().map_while(move |part| {
            let own = Tasks { first: part.offset, last: part.offset + (part.last - part.first) / part.step };
            let Tasks { first, last } = own.overlap(tasks)?;
            Some(Stride { first: self.index(first), last: self.index(last), step: part.step })
        })
    }

    pub fn count(&self) -> u32 {
        self.count_up_to(u32::MAX)
    }

    /// The index of the task at `position`, which is below `count`.
    pub fn index(&self, position: u32) -> u32 {
        let part = self.0[self.0.partition_point(|part| part.offset <= position) - 1];
        (position - part.offset).saturating_mul(part.step).saturating_add(part.first)
    }

    /// The tasks whose indices lie between `low` and `high`, if there are any.
    pub fn between(&self, low: u32, high: u32) -> Option<Tasks> {
        let first = low.checked_sub(1).map_or(0, |below| self.count_up_to(below));
        let last = self.count_up_to(high).checked_sub(1)?;
        (first <= last).then_some(Tasks { first, last })
    }

    fn count_up_to(&self, index: u32) -> u32 {
        self.0[..self.0.partition_point(|part| part.first <= index)]
            .last()
            .map_or(0, |part| part.offset + (index.min(part.last) - part.first) / part.step + 1)
    }
}

impl FromStr for Indices {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let mut parts = Vec::new();
        for part in text.split(',') {
            let (bounds, step) = part.split_once(':').unwrap_or((part, "1"));
            let (Some((first, last)), Ok(step @ 1..)) = (parse_bounds::<u32>(bounds), step.parse::<u32>()) else {
                return Err(Refusal::invalid(
                    "an array looks like 1-100, 0-90:10 (with a step), 1-100%4 (four at once) or 1,5,7-9, \
                     with indices from 0 to 4294967295",
                ));
            };
            parts.push(Part { first, last: last - (last - first) % step, step, offset: 0 });
            if parts.len() > limits::ARRAY_PARTS {
                return Err(Refusal::invalid(format!("an array can have {} parts at most", limits::ARRAY_PARTS)));
            }
        }
        parts.sort_by_key(|part| part.first);
        if let Some(pair) = parts.windows(2).find(|pair| pair[0].last >= pair[1].first) {
            return Err(Refusal::invalid(format!("the array's parts overlap at {}", pair[1].first)));
        }
        let mut count = 0;
        for part in &mut parts {
            part.offset = count;
            count = count.saturating_add((part.last - part.first) / part.step).saturating_add(1);
        }
        if count > limits::ARRAY_TASKS {
            return Err(Refusal::invalid(format!("the array is over the limit of {} tasks", limits::ARRAY_TASKS)));
        }
        Ok(Self(parts))
    }
}

impl fmt::Display for Indices {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Part { first, last, step, offset } in &self.0 {
            write!(f, "{}{first}", if *offset == 0 { "" } else { "," })?;
            match step {
                _ if first == last => {}
                1 => write!(f, "-{last}")?,
                _ => write!(f, "-{last}:{step}")?,
            }
        }
        Ok(())
    }
}

serde_as_text!(Indices);

impl FromStr for ArraySpec {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let Some((indices, at_once)) = text.split_once('%') else {
            return Ok(Self { indices: text.parse()?, at_once: None });
        };
        match at_once.parse() {
            Ok(at_once @ 1..) => Ok(Self { indices: indices.parse()?, at_once: Some(at_once) }),
            _ => Err(Refusal::invalid("after % comes how many tasks may run at once, 1 or more")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_arrays_are_refused() {
        for text in ["", "5-1", "1-5:0", "1-5%0", "1-5,3", "0-4294967295", "1-100000001", "a"] {
            assert!(text.parse::<ArraySpec>().is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn positions_agree_with_a_plain_list(
            parts in proptest::collection::vec((0..20u32, 0..20u32, 1..5u32), 1..5),
            low in 0..200u32,
            high in 0..200u32,
        ) {
            let (mut texts, mut plain) = (Vec::new(), Vec::new());
            for (n, (start, length, step)) in parts.into_iter().enumerate() {
                let first = n as u32 * 40 + start;
                texts.insert(0, format!("{first}-{}:{step}", first + length));
                plain.extend((first..=first + length).step_by(step as usize));
            }
            let indices: Indices = texts.join(",").parse().unwrap();
            assert_eq!((0..indices.count()).map(|p| indices.index(p)).collect::<Vec<_>>(), plain);
            let found = indices.between(low, high).into_iter().flat_map(Tasks::positions).map(|p| indices.index(p));
            plain.retain(|index| (low..=high).contains(index));
            assert_eq!(found.collect::<Vec<_>>(), plain);
            let strides = indices.between(low, high).into_iter().flat_map(|tasks| indices.strides(tasks));
            assert_eq!(strides.flat_map(Stride::indices).collect::<Vec<_>>(), plain);
            assert_eq!(indices.to_string().parse::<Indices>().unwrap().count(), indices.count());
        }
    }
}
