//! Slurm's spellings of times, sizes, ids and file names.

use jiff::civil::{Date, DateTime, Time as Clock};
use qyard_model::{Bytes, Indices, JobRef, Stride, Target, Time, limits, template};

use crate::values::{binary_unit, from_local, hours_minutes_seconds, iso_time, local, number, scaled, split_list};

/// In seconds, rounded up to a minute. 0 for no limit.
pub(super) fn time_limit(text: &str) -> Option<f64> {
    if ["infinite", "unlimited", "-1"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Some(0.0);
    }
    let (days, rest) = text.split_once('-').map_or((None, text), |(days, rest)| (Some(days), rest));
    let parts = rest.split(':').map(|part| number::<u32>(part).map(f64::from)).collect::<Option<Vec<_>>>()?;
    let seconds = match (days.is_some(), &parts[..]) {
        (false, [minutes]) => minutes * 60.0,
        (false, [minutes, seconds]) => minutes * 60.0 + seconds,
        (true, [hours]) => hours * 3600.0,
        (true, [hours, minutes]) => hours * 3600.0 + minutes * 60.0,
        (_, [hours, minutes, seconds]) => hours * 3600.0 + minutes * 60.0 + seconds,
        _ => return None,
    };
    Some(((f64::from(number::<u32>(days.unwrap_or("0"))?) * 86400.0 + seconds) / 60.0).ceil() * 60.0)
}

/// In bytes, rounded up to a megabyte.
pub(super) fn memory(text: &str) -> Option<u64> {
    let unit = |unit: &str| {
        if unit.is_empty() { Some(1 << 20) } else { binary_unit(unit.strip_suffix(['b', 'B']).unwrap_or(unit)) }
    };
    scaled(text, unit).map(|bytes| bytes.next_multiple_of(1 << 20))
}

/// A time of day alone is today's if `is_past`, and otherwise the next to come.
pub(super) fn moment(text: &str, is_past: bool) -> Option<Time> {
    let (text, now) = (text.trim().to_ascii_lowercase(), local(Time::now()));
    if let Some(offset) = text.strip_prefix("now") {
        let (sign, amount) = if offset.is_empty() { ("+", "0") } else { offset.split_at_checked(1)? };
        let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86400), ("weeks", 604_800)];
        let seconds =
            scaled(amount, |unit| units.iter().find(|(name, _)| name.starts_with(unit)).map(|(_, seconds)| *seconds))?;
        let offset = std::time::Duration::from_secs(seconds).min(limits::DURATION);
        return [("+", Time::now() + offset), ("-", Time::now() - offset)]
            .iter()
            .find(|it| it.0 == sign)
            .map(|it| it.1);
    }
    let date = |text: &str| match text {
        "today" => Some(now.date()),
        "tomorrow" => now.date().tomorrow().ok(),
        _ => ["%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y"]
            .iter()
            .find_map(|format| Date::strptime(format, text).ok())
            .or_else(|| {
                ["%m/%d %Y", "%m.%d %Y", "%m%d %Y"]
                    .iter()
                    .find_map(|format| Date::strptime(format, format!("{text} {}", now.year())).ok())
            }),
    };
    let clock = |text: &str| {
        let named = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)]
            .into_iter()
            .find(|it| it.0 == text);
        let formats = ["%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p"];
        named
            .map(|(_, hour)| Clock::constant(hour, 0, 0, 0))
            .or_else(|| formats.iter().find_map(|format| Clock::strptime(format, text.replace(' ', "")).ok()))
    };
    let both = |(at, _)| Some(DateTime::from_parts(date(&text[..at])?, clock(&text[at + 1..])?));
    let today = || {
        let at = now.date().to_datetime(clock(&text)?);
        if at < now && !is_past { at.tomorrow().ok() } else { Some(at) }
    };
    from_local(
        date(&text)
            .map(DateTime::from)
            .or_else(today)
            .or_else(|| text.rmatch_indices(['t', '-', ' ']).take(3).find_map(both))?,
    )
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StepId {
    Batch,
    Number(u32),
}

/// `12`, `12_3`, `12_[1-3,7]` or `12_*`, and any of these with a step, or with qyard's `.host`.
pub(super) fn ids(text: &str) -> Option<(Vec<Target>, Option<StepId>)> {
    let (rest, step) = match text.rsplit_once('.') {
        Some((rest, "batch" | "extern")) => (rest, Some(StepId::Batch)),
        Some((rest, step)) if let Some(step) = number(step) => (rest, Some(StepId::Number(step))),
        _ => (text, None),
    };
    let (rest, host) = rest.split_once('.').map_or((rest, None), |(rest, host)| (rest, Some(host)));
    let (job, tasks) = rest.split_once('_').unwrap_or((rest, "*"));
    let job = Target {
        jobs: JobRef::One(qyard_model::JobId(number(job)?)),
        indices: None,
        host: host.map(str::parse).transpose().ok()?,
    };
    if tasks == "*" {
        return Some((vec![job], step));
    }
    let indices: Indices = tasks.trim_matches(['[', ']']).split('%').next()?.parse().ok()?;
    Some((crate::records::ids_of_tasks(job, &indices), step))
}

/// Gives the word that is no id, if there is one. Steps are taken as their jobs.
pub(super) fn all_ids<'a>(lists: impl IntoIterator<Item = &'a String>) -> Result<Vec<Target>, &'a str> {
    let words = lists.into_iter().flat_map(|list| split_list(list)).flat_map(str::split_whitespace);
    Ok(words.map(|word| ids(word).map(|(ids, _)| ids).ok_or(word)).collect::<Result<Vec<_>, _>>()?.concat())
}

/// What a `%` letter in a file name stands for.
pub(super) enum Piece {
    Placeholder(&'static str),
    Text(String),
}

/// A template from a file name with `%j` and the like.
pub(super) fn file_pattern(name: &[u8], piece: impl Fn(u8) -> Option<Vec<Piece>>) -> Bytes {
    if name.contains(&b'\\') {
        return Bytes(template::literal(name.iter().copied().filter(|byte| *byte != b'\\').collect::<Vec<_>>()));
    }
    let (mut pattern, mut rest) = (Vec::new(), name);
    while let Some(at) = rest.iter().position(|byte| *byte == b'%') {
        pattern.extend(template::literal(&rest[..at]));
        rest = &rest[at + 1..];
        let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let width = str::from_utf8(&rest[..digits]).ok().and_then(number::<usize>).unwrap_or(0).min(10);
        let width = if rest.get(digits).is_some_and(|letter| b"Nux".contains(letter)) { 0 } else { width };
        let Some(pieces) = rest.get(digits).and_then(|letter| piece(*letter)) else {
            pattern.push(b'%');
            rest = rest.strip_prefix(b"%").unwrap_or(rest);
            continue;
        };
        for (piece, width) in pieces.into_iter().zip([width, 0, 0]) {
            pattern.extend(match piece {
                Piece::Placeholder(name) if width > 0 => format!("{{{name}:{width}}}").into_bytes(),
                Piece::Placeholder(name) => format!("{{{name}}}").into_bytes(),
                Piece::Text(text) => template::literal(format!("{text:0>width$}")),
            });
        }
        rest = &rest[digits + 1..];
    }
    Bytes([pattern, template::literal(rest)].concat())
}

/// `1:05`, `1:00:05` or `1-00:00:05`.
pub(super) fn short_duration(seconds: u64) -> String {
    match seconds {
        0..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => long_duration(seconds),
    }
}

/// `00:01:05` or `1-00:00:05`.
pub(super) fn long_duration(seconds: u64) -> String {
    let days = if seconds >= 86400 { format!("{}-", seconds / 86400) } else { String::new() };
    days + &hours_minutes_seconds(seconds % 86400)
}

/// `1500M` or `2G`.
pub(super) fn format_memory(bytes: u64) -> String {
    let exact = [(40, "T"), (30, "G")].into_iter().find(|(shift, _)| bytes.is_multiple_of(1 << shift));
    let (shift, unit) = if bytes == 0 { (0, "") } else { exact.unwrap_or((20, "M")) };
    format!("{}{unit}", bytes >> shift)
}

pub(super) fn time_or(time: Option<Time>, absent: &str) -> String {
    time.map_or(absent.into(), iso_time)
}

/// `2-4,6,10-20:2`.
pub(super) fn format_indices(strides: &[Stride]) -> String {
    let part = |Stride { first, last, step }: &Stride| match step {
        _ if first == last => first.to_string(),
        1 => format!("{first}-{last}"),
        _ => format!("{first}-{last}:{step}"),
    };
    strides.iter().map(part).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_time_limit_is_read() {
        let minutes = [
            ("5", 5),
            ("0:01", 1),
            ("1:30", 2),
            ("0:10:0", 10),
            ("1-2", 1560),
            ("1-0:5", 1445),
            ("0-1:0:0", 60),
            ("UNLIMITED", 0),
        ];
        minutes
            .into_iter()
            .for_each(|(text, minutes)| assert_eq!(time_limit(text), Some(f64::from(minutes) * 60.0), "{text}"));
        ["", "abc", "1:2:3:4", "-5", "1h", "1-"]
            .into_iter()
            .for_each(|text| assert_eq!(time_limit(text), None, "{text}"));
    }

    #[test]
    fn every_form_of_moment_is_read() {
        for text in ["2031-02-03T16:00", "2031-02-03T16:00:00", "02/03/31-16:00", "020331-4:00PM", "2031-02-03 teatime"]
        {
            assert_eq!(moment(text, false).map(iso_time).as_deref(), Some("2031-02-03T16:00:00"), "{text}");
        }
        assert!(moment("midnight", true) <= Some(Time::now()) && moment("midnight", false) > Some(Time::now()));
        assert_eq!(moment("now+2hours", false).unwrap().since(Time::now()).as_secs_f64().round(), 7200.0);
        ["", "x", "now+", "nowé", "25:00"].into_iter().for_each(|text| assert_eq!(moment(text, false), None, "{text}"));
    }
}
