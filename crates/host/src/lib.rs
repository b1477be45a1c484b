//! Everything in qyard that is particular to Linux, and all of its `unsafe`.

#![allow(unsafe_code)]

pub mod accounts;
pub mod background;
pub mod cgroup;
pub mod entry;
pub mod errand;
pub mod gpu;
mod home;
pub mod journal;
pub mod machine;
pub mod network;
pub mod output;
mod process;
mod relay;
pub mod rlimits;
pub mod scratch;
pub mod seal;
pub mod shepherd;
pub mod socket;
pub mod staging;
pub mod steps;
pub mod terminal;
pub mod wire;

pub use home::Home;
pub use process::mark::Mark;
pub use process::{describe_outcome, signal_description, signal_name, signal_number};

use std::io;
use std::path::Path;

/// Adds to an I/O error what was being done, and to which path.
trait Doing<T> {
    fn doing(self, what: &str, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: &str, path: &Path) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {what} {}: {error}", path.display()))
        })
    }
}
