//! Tests through the real program. Those marked `ignore` need root; `.ci/run` runs them too.

mod arrays;
mod backfill;
mod control;
mod crashes;
mod daemon;
mod dependencies;
mod faults;
mod foreground;
mod gpus;
mod limits;
mod output;
mod processes;
mod scheduling;
mod scripts;
mod submission;
mod yard;
