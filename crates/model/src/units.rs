//! Durations and sizes, as people type and read them.

use std::time::Duration;

use crate::{Refusal, limits};

/// Reads `90s`, `1h30m`, `1.5h`, `2 days`, `1:30:00` or `2-12:00:00`.
pub fn parse_duration(text: &str) -> Result<Duration, Refusal> {
    let text = text.trim().to_ascii_lowercase();
    if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number >= 0.0) {
        return Err(Refusal::invalid(format!("{text} has no unit: write {text}s, {text}m or {text}h")));
    }
    if let Some((big, small)) = text.split_once(':')
        && let (Ok(big), Ok(small)) = (big.parse::<u32>(), small.parse::<u32>())
    {
        return Err(Refusal::invalid(format!("{text} is ambiguous: write {big}h{small}m or {big}m{small}s")));
    }
    let seconds = if text.contains(':') { clock_seconds(&text) } else { unit_seconds(&text) }
        .ok_or_else(|| Refusal::invalid("a duration looks like 90s, 10m, 1h30m, 2d or 1:30:00"))?;
    Duration::try_from_secs_f64(seconds)
        .ok()
        .filter(|duration| *duration <= limits::DURATION)
        .ok_or_else(|| Refusal::invalid("a duration can be 100 years at most"))
}

fn clock_seconds(text: &str) -> Option<f64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let fields: Option<Vec<u32>> = [days].into_iter().chain(clock.split(':')).map(|n| n.parse().ok()).collect();
    let [days, hours, minutes, seconds] = <[u32; 4]>::try_from(fields?).ok()?.map(f64::from);
    Some(((days * 24.0 + hours) * 60.0 + minutes) * 60.0 + seconds)
}

fn unit_seconds(mut text: &str) -> Option<f64> {
    let mut total = None;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let rest = rest.trim_start();
        let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        let seconds = match unit {
            "ms" => 0.001,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            "w" | "week" | "weeks" => 604_800.0,
            _ => return None,
        };
        *total.get_or_insert(0.0) += number.parse::<f64>().ok()? * seconds;
        text = rest.trim_start();
    }
    total
}

/// The two largest units, such as `1h30m`; fractions only below a minute.
pub fn format_duration(duration: Duration) -> String {
    let pair = |big: u64, big_unit: char, small: u64, small_unit: char| match small {
        0 => format!("{big}{big_unit}"),
        _ => format!("{big}{big_unit}{small:02}{small_unit}"),
    };
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        s @ 1..10 if duration.subsec_millis() >= 100 => {
            format!("{s}.{}s", duration.subsec_millis() / 100)
        }
        s @ 1..60 => format!("{s}s"),
        s @ 60..3600 => pair(s / 60, 'm', s % 60, 's'),
        s @ 3600..86_400 => pair(s / 3600, 'h', s % 3600 / 60, 'm'),
        s => pair(s / 86_400, 'd', s % 86_400 / 3600, 'h'),
    }
}

/// Reads `512M`, `1.5G`, `4GiB` or `4gb`, all in powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, Refusal> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let spelled =
        |letter: &&str| ["", "b", "ib"].iter().any(|rest| unit.trim_start().strip_prefix(*letter) == Some(rest));
    let power =
        if unit.trim_start() == "b" { Some(0) } else { ["k", "m", "g", "t"].iter().position(spelled).map(|at| at + 1) };
    match (number.parse::<f64>(), power) {
        (Ok(0.0), _) if unit.is_empty() => Ok(0),
        (Ok(_), _) if unit.is_empty() => Err(Refusal::invalid(format!("{text} has no unit: write {text}M or {text}G"))),
        (Ok(number), Some(power)) if number < 1e6 * 1e6 => {
            Ok(((number * (1u64 << (10 * power)) as f64) as u64).min(1 << 60))
        }
        _ => Err(Refusal::invalid("a size looks like 512M, 1.5G or 4GiB")),
    }
}

pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let scaled = bytes as f64 / (1u64 << (10 * power)) as f64;
    let number = format!("{scaled:.1}");
    format!("{} {}", number.trim_end_matches(".0"), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// `1 job`, `2 jobs`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_in_every_spelling() {
        let cases = [
            ("90s", 90),
            ("1H30M", 5400),
            ("1.5h", 5400),
            ("2 days", 172_800),
            ("1:30:00", 5400),
            ("1-00:00:01", 86_401),
        ];
        for (text, seconds) in cases {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
    }

    #[test]
    fn ambiguous_durations_offer_spellings() {
        assert!(parse_duration("10").unwrap_err().message.contains("10s, 10m or 10h"));
        assert!(parse_duration("1:30").unwrap_err().message.contains("1h30m or 1m30s"));
        for text in ["", "h", "-5s", "1h30", "5y", "999999999999999999999d", "nan"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_use_powers_of_1024() {
        assert_eq!([0, 1536, 4 << 20].map(format_size), ["0 B", "1.5 KiB", "4 MiB"]);
        assert_eq!(
            ["4G", "4GiB", "4 gb", "4096m", "0"].map(|text| parse_size(text).unwrap()),
            [4 << 30, 4 << 30, 4 << 30, 4 << 30, 0]
        );
        assert!(["4", "", "G", "-1G", "4X", "1.2.3M"].iter().all(|text| parse_size(text).is_err()));
    }

    proptest::proptest! {
        #[test]
        fn a_printed_duration_reads_back_nearly(millis in 0..10_000_000_000u64) {
            let read = parse_duration(&format_duration(Duration::from_millis(millis))).unwrap();
            assert!(millis.abs_diff(read.as_millis() as u64) <= millis / 10 + 1);
        }

        #[test]
        fn no_text_panics(text in "[0-9a-zé:. -]{0,12}") {
            assert!(parse_duration(&text).map_or(true, |duration| duration <= limits::DURATION));
        }
    }
}
