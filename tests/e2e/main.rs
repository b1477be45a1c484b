//! Tests through the real program. Those marked `ignore` need root; `.ci/run` runs them too.

mod arrays;
mod control;
mod crashes;
mod daemon;
mod dependencies;
mod faults;
mod foreground;
mod output;
mod processes;
mod scheduling;
mod scripts;
mod submission;
mod yard;
