//! Which signals a job has asked for, and which of its processes they reach.

use std::collections::HashSet;

use qyard_model::{Particulars, Reach, Signalling};
use rustix::process::{Pid, Signal, kill_process};

use crate::process::tree;

#[derive(Clone, Copy, Default)]
pub(super) struct Wishes {
    pub(super) warned: Reach,
    pub(super) warns_of_time_only: bool,
    pub(super) end: Option<Signal>,
    pub(super) before_stop: Option<u8>,
}

impl Wishes {
    pub(super) fn of(particulars: &Particulars) -> Self {
        Self {
            // Only the program: its children would not expect it, and most signals would end them.
            warned: particulars.warned.unwrap_or(Reach::Program),
            warns_of_time_only: particulars.warns_of_time_only,
            end: particulars.end_signal.and_then(|number| Signal::from_named_raw(number.into())),
            before_stop: particulars.stop_signal,
        }
    }
}

/// `program` has not been reaped. The launchers of steps are qyard's own, and are spared.
pub(super) fn send(program: Option<Pid>, Signalling { signal, reach }: Signalling) {
    let Some(signal) = Signal::from_named_raw(signal.into()) else { return };
    let processes = tree::descendants();
    let is_launcher = |pid: Pid| processes.iter().any(|stat| stat.process.pid == pid && stat.is_launcher);
    // A job that is one step has no program but that step's tasks.
    if reach == Reach::Program && !program.is_some_and(is_launcher) {
        return program.into_iter().for_each(|program| _ = kill_process(program, signal));
    }
    let mut within_steps = HashSet::new();
    for stat in &processes {
        let is_within = stat.parent.is_some_and(|parent| within_steps.contains(&parent));
        if is_within || stat.is_launcher {
            within_steps.insert(stat.process.pid);
        }
        let is_reached = match reach {
            Reach::Program => stat.parent == program,
            Reach::Steps => is_within,
            Reach::All => true,
        };
        if is_reached && !stat.is_launcher {
            stat.process.signal(signal);
        }
    }
}
