//! A seeded simulation of the real core and store, with modelled shepherds, users and faults.
//!
//! A scenario is a number of small steps: one request, one message delivered, one commit. Faults
//! strike between any two. Then the faults stop, everything must end, and what the store says is
//! held against what really ran. The same scenario always runs the same way.

pub mod cluster;
mod machine;
mod shepherd;
mod site;
mod truth;
mod users;
mod world;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// `kill -9`, or a failed commit: the open transaction and all messages in flight are lost.
    DaemonKilled,
    /// That, and every process dies, and journals keep only some of what was written to them.
    PowerLoss,
    ShepherdKilled,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::DaemonKilled, Self::PowerLoss, Self::ShepherdKilled];
}

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub seed: u64,
    pub steps: u32,
    /// Each strikes before the step with its number.
    pub faults: Vec<(u32, Fault)>,
    /// Breaks the daemon on purpose, to show that the checks can fail.
    pub acts_before_commit: bool,
}

/// What a run got to do, so that tests can tell that it was not idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub attempts: usize,
    pub granted_ahead: usize,
    pub lost_to_reboots: usize,
    pub revived: usize,
    pub routed: usize,
    pub routing_loops: usize,
    /// Commands that could not reach a host, and said so.
    pub out_of_contact: usize,
}

impl Scenario {
    /// Returns the first promise that was broken, if any was.
    pub fn run(&self) -> Result<Summary, String> {
        world::World::new(self).run(self).map_err(|broken| format!("{broken}, in {self:?}"))
    }
}

macro_rules! promise {
    ($holds:expr, $($otherwise:tt)+) => {
        if !$holds {
            return Err(format!($($otherwise)+));
        }
    };
}
use promise;

type Verdict<T = ()> = Result<T, String>;

fn sound<T>(result: Result<T, impl std::fmt::Debug>) -> T {
    result.expect("a store in memory does not fail")
}
