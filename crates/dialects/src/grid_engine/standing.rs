//! How jobs and queues stand, in Grid Engine's words.

use qyard_model::api::{HostRow, HostState, QueueRow, Record};
use qyard_model::{Reason, State, Stride, Time};

use crate::records::RecordExt;
use crate::values::{local, push_padded};

pub(super) fn state(record: &Record) -> &'static str {
    match record.state {
        State::Succeeded | State::Failed | State::Cancelled => "z",
        State::Held | State::Suspended if record.is_pending() => "hqw",
        _ if record.reason == Some(Reason::Dependency) => "hqw",
        _ if record.is_pending() => "qw",
        _ if record.course().is_ending => "dr",
        State::Suspended => "s",
        _ => "r",
    }
}

/// From 0 to 1, with five decimals.
pub(super) fn urgency(record: &Record) -> String {
    let share =
        if ["hqw", "z"].contains(&state(record)) { 0 } else { (record.priority.clamp(-1023, 1024) + 1024) * 3125 / 64 };
    if share == 50_000 { "0.50000".into() } else { format!("{}.{:05}", share / 100_000, share % 100_000) }
}

/// `2-4:1,6,9,10`.
pub(super) fn format_indices(strides: &[Stride]) -> String {
    let part = |Stride { first, last, step }: &Stride| match last - first {
        0 => first.to_string(),
        gap if gap == *step => format!("{first},{last}"),
        _ => format!("{first}-{last}:{step}"),
    };
    strides.iter().map(part).collect::<Vec<_>>().join(",")
}

/// `all.q@host`, once it runs.
pub(super) fn queue_instance(record: &Record) -> String {
    record
        .course()
        .host
        .as_ref()
        .filter(|_| !record.state.is_final())
        .map(|host| format!("{}@{host}", record.queue))
        .unwrap_or_default()
}

pub(super) fn since(record: &Record) -> Time {
    record.started_at().filter(|_| !record.state.is_final()).unwrap_or(record.submitted_at)
}

pub(super) fn instance_state(queue: &QueueRow, host: &HostRow) -> &'static str {
    match host.standing.state {
        HostState::Unreachable => "au",
        state if state == HostState::Draining || queue.paused || !queue.open => "d",
        _ => "",
    }
}

/// Cut or padded to `width`, and then a blank.
pub(super) fn push_cell(text: &mut String, value: &str, width: usize) {
    push_padded(text, value.char_indices().nth(width).map_or(value, |(at, _)| &value[..at]), width, false);
    text.push(' ');
}

/// The columns from the id to the time, which all lists of jobs have.
pub(super) fn push_job(text: &mut String, record: &Record) {
    push_padded(text, &record.id.to_string(), 7, true);
    text.extend([" ", &urgency(record), " "]);
    [(record.name.as_str(), 10), (&record.user, 12), (state(record), 5)]
        .into_iter()
        .for_each(|(value, width)| push_cell(text, value, width));
    // By hand, as the formatter would take most of the time of a long list.
    let at = local(since(record));
    let (century, year) = ((at.year() / 100) as i8, (at.year() % 100) as i8);
    for (part, after) in [
        (at.month(), "/"),
        (at.day(), "/"),
        (century, ""),
        (year, " "),
        (at.hour(), ":"),
        (at.minute(), ":"),
        (at.second(), " "),
    ] {
        text.extend([part / 10, part % 10].map(|digit| char::from(b'0' + digit.unsigned_abs() % 10)));
        text.push_str(after);
    }
}

pub(super) fn long_time(time: Time) -> String {
    crate::values::format_time(time, "%a %b %e %H:%M:%S %Y")
}

/// `<name>value</name>` on a line of its own.
pub(super) fn element(depth: usize, name: &str, value: impl ToString) -> String {
    format!("{}<{name}>{}</{name}>\n", "  ".repeat(depth), quick_xml::escape::escape(value.to_string()))
}

pub(super) const XML_START: &str = "<?xml version='1.0'?>\n";
