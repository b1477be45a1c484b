//! Tests through the real program. Those marked `ignore` need root; `.ci/run` runs them too.

mod arrays;
mod backfill;
mod configuration;
mod control;
mod crashes;
mod daemon;
mod dependencies;
mod faults;
mod foreground;
mod gpus;
mod lab;
mod limits;
mod notices;
mod output;
mod pipes;
mod processes;
mod queues;
mod quotas;
mod scheduling;
mod scripts;
mod service;
mod sharing;
mod submission;
mod trust;
mod upgrade;
mod yard;
