//! Writing for people: results to standard output, talk to standard error.

mod progress;
mod table;

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use jiff::tz::TimeZone;
use qyard_model::{Reason, State, Time};

pub(crate) use progress::ProgressBar;
pub(crate) use qyard_frontend::{is_closed_pipe, say};
pub(crate) use table::Table;

pub(crate) fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}

pub(crate) fn has_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

pub(crate) fn style_of(state: State) -> Style {
    match state {
        State::Running | State::Staging => AnsiColor::Cyan.on_default(),
        State::Succeeded => AnsiColor::Green.on_default(),
        State::Failed => AnsiColor::Red.on_default(),
        State::Held | State::Suspended => AnsiColor::Yellow.on_default(),
        State::Cancelled => Style::new().dimmed(),
        State::Waiting | State::Queued | State::Routing => Style::new(),
    }
}

pub(crate) fn local_time(time: Time) -> String {
    time.timestamp().to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// A few words on why a job waits or how it ended. Empty where its state says all.
pub(crate) fn remark(reason: Option<Reason>, exit_code: Option<u8>, signal: Option<u8>) -> String {
    match (reason, exit_code, signal) {
        (Some(Reason::Cancelled), ..) => String::new(),
        (Some(reason), ..) => reason.to_string(),
        (None, Some(code @ 1..), _) => format!("exit code {code}"),
        (None, _, Some(signal)) => qyard_host::signal_name(signal),
        _ => String::new(),
    }
}

/// What follows a count of tasks done, such as `, 2 failed, 1 held`.
pub(crate) fn setbacks(failed: u64, cancelled: u64, held: u64) -> String {
    let counts = [(failed, State::Failed), (cancelled, State::Cancelled), (held, State::Held)];
    counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} {state}")).collect()
}
