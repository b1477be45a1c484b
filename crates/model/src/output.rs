//! Where a job's output goes when `-o` or `-e` names a file.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Refusal, limits, template};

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

/// A path, relative to the job's folder, with placeholders.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputPattern(pub Bytes);

impl OutputPattern {
    pub const PLACEHOLDERS: [&str; 5] = ["id", "task", "name", "number", "host"];

    pub fn check(&self) -> Result<(), Refusal> {
        if self.0.is_empty() || self.0.ends_with(b"/") {
            return Err(Refusal::invalid(format!("the path '{}' does not name a file", self.0)));
        }
        if template::has_unknown(&self.0, &Self::PLACEHOLDERS) {
            let known = "the placeholders are {id}, {task} and {name}, and {host}, {number} and {brace}";
            return Err(Refusal::invalid(format!("cannot fill in the path '{}': {known}", self.0)));
        }
        crate::spec::check_word("a path", &self.0, limits::PATH_BYTES)
    }

    pub fn is_per_task(&self) -> bool {
        template::mentions(&self.0, &["task", "number"])
    }
}
