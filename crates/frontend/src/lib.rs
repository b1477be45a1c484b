//! What the native commands and the dialects share: the way to the daemon, users' files and
//! surroundings, jobs in the foreground, and steps.

pub mod foreground;
pub mod printer;
pub mod session;
pub mod step;
pub mod surroundings;
pub mod text;
mod travel;
pub mod when;

use std::fmt::Display;
use std::io::{self, Write};

pub use session::Session;
pub use travel::prepare_for_travel;

/// A mistake in the command line that its parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Talk that nobody can read is no reason to fail.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("qyard: {message}\n").as_bytes());
}

/// Whoever read the output, such as `head`, has had enough.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
