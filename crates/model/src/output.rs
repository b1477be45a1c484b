//! Where a job's output goes when `-o` or `-e` names a file.

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Refusal};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    #[default]
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

/// A path, relative to the job's folder, in which `{id}`, `{task}` and `{name}` stand for the job's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputPattern(pub Bytes);

impl OutputPattern {
    pub fn check(&self) -> Result<(), Refusal> {
        if self.0.is_empty() || self.0.ends_with(b"/") {
            return Err(Refusal::invalid(format!("the path '{}' does not name a file", self.0)));
        }
        let rest = self.0.replace("{id}", "").replace("{task}", "").replace("{name}", "");
        if rest.find_byte(b'{').is_some_and(|open| rest[open..].contains(&b'}')) {
            let known = "the placeholders are {id}, {task} and {name}";
            return Err(Refusal::invalid(format!("cannot fill in the path '{}': {known}", self.0)));
        }
        Ok(())
    }

    pub fn is_per_task(&self) -> bool {
        self.0.contains_str("{task}")
    }

    /// `{task}` is 0 outside an array. A name cannot lead to another folder.
    pub fn expand(&self, job: impl ToString, index: Option<u32>, name: &[u8]) -> Bytes {
        let name = if name == b".." { b"__".to_vec() } else { name.replace("/", "_") };
        let numbered = self.0.replace("{id}", job.to_string()).replace("{task}", index.unwrap_or(0).to_string());
        Bytes(numbered.replace("{name}", name))
    }
}
