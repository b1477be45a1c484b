//! Spellings that several systems share.

use std::sync::LazyLock;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use qyard_model::{Refusal, Time};

/// A value that an option cannot have.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Invalid(pub(crate) String);

static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

pub(crate) fn local(time: Time) -> DateTime {
    ZONE.to_datetime(time.timestamp())
}

pub(crate) fn from_local(local: DateTime) -> Option<Time> {
    ZONE.to_timestamp(local).ok().map(Into::into)
}

pub(crate) fn format_time(time: Time, format: &str) -> String {
    local(time).strftime(format).to_string()
}

/// `2027-01-31T08:00:00`.
pub(crate) fn iso_time(time: Time) -> String {
    format!("{:.0}", local(time))
}

/// At the commas outside brackets. Empty items are left out.
pub(crate) fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_end = move |c: char| {
        is_inside = c == '[' || (is_inside && c != ']');
        c == ',' && !is_inside
    };
    text.split(is_end).map(str::trim).filter(|item| !item.is_empty())
}

/// Plain digits.
pub(crate) fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// A number that may have a fraction, times what `unit` makes of the rest.
pub(crate) fn scaled(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let (amount, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some(amount.parse::<f64>().ok()? * unit(rest)? as f64)
        .filter(|bytes| *bytes < 2f64.powi(60))
        .map(|bytes| bytes as u64)
}

/// 1024 for `k`, and so on.
pub(crate) fn binary_unit(letter: &str) -> Option<u64> {
    ["k", "m", "g", "t", "p"].iter().position(|known| known.eq_ignore_ascii_case(letter)).map(|at| 1024 << (10 * at))
}

/// `[[hours:]minutes:]seconds`, where a part may be empty.
pub(crate) fn clock_seconds(text: &str) -> Option<f64> {
    let part = |part: &str| {
        if part.is_empty() {
            Some(0.0)
        } else {
            scaled(part, |rest| rest.is_empty().then_some(1000)).map(|it| it as f64 / 1e3)
        }
    };
    let parts = text.split(':').map(part).collect::<Option<Vec<_>>>()?;
    (!text.is_empty() && parts.len() <= 3).then(|| parts.iter().fold(0.0, |sum, part| sum * 60.0 + part))
}

/// `[[[[CC]YY]MM]DD]hhmm[.SS]`. With no day or month it is the next such time to come.
pub(crate) fn posix_time(text: &str) -> Option<Time> {
    let (digits, seconds) = text.split_once('.').unwrap_or((text, "0"));
    let now = local(Time::now());
    let full = now.strftime("%Y%m%d%H%M").to_string();
    let missing = full.get(..full.len().checked_sub(digits.len()).filter(|count| count % 2 == 0 && *count <= 8)?)?;
    let at = DateTime::strptime("%Y%m%d%H%M.%S", format!("{missing}{digits}.{seconds:0>2}")).ok()?;
    let later = match digits.len() {
        4 if at < now => jiff::Span::new().days(1),
        6 if at < now => jiff::Span::new().months(1),
        _ => jiff::Span::new(),
    };
    from_local(at.checked_add(later).ok()?)
}

/// `1:02:03`, with at least two digits for the hours.
pub(crate) fn hours_minutes_seconds(seconds: u64) -> String {
    format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

pub(crate) fn signal(name: &str) -> Result<u8, Refusal> {
    qyard_host::signal_number(name).ok_or_else(|| Refusal::invalid(format!("there is no signal {name}")))
}

/// Much quicker than the formatter, which pads a character at a time.
pub(crate) fn push_padded(text: &mut String, value: &str, width: usize, is_right: bool) {
    const BLANKS: &str = "                                ";
    text.push_str(if is_right { "" } else { value });
    let mut missing = width.saturating_sub(value.chars().count());
    while missing > 0 {
        text.push_str(&BLANKS[..missing.min(BLANKS.len())]);
        missing -= missing.min(BLANKS.len());
    }
    text.push_str(if is_right { value } else { "" });
}
