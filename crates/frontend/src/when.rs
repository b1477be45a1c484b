//! Reading `--at`, in the user's time zone.

use jiff::civil::{Date, DateTime, Time, Weekday};
use jiff::tz::AmbiguousOffset;
use jiff::{Timestamp, ToSpan, ZonedDateTime};
use qyard_model::units::parse_duration;

const SPELLINGS: &str =
    "a time looks like 18:00, 6pm, \"tomorrow 3am\", \"fri 9:30\", \"2030-01-31 08:00\", +2h or now";

pub fn parse(text: &str) -> Result<qyard_model::Time, String> {
    parse_from(text, &ZonedDateTime::now()).map(Into::into)
}

/// A time of day or a weekday on its own means the next one to come.
fn parse_from(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    let text = text.trim();
    if let Ok(exact) = text.parse::<Timestamp>() {
        return Ok(exact);
    }
    let text = text.to_ascii_lowercase();
    let after_now = text.strip_prefix("now").unwrap_or(&text).trim_start();
    if let Some(delay) = after_now.strip_prefix('+').or_else(|| text.strip_prefix("in ")) {
        let delay = parse_duration(delay).map_err(|refusal| refusal.message)?;
        return now.timestamp().checked_add(delay).map_err(|error| error.to_string());
    }
    if text == "now" {
        return Ok(now.timestamp());
    }
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("{text} is ambiguous: write {text}:00 for a time of day, or +{text}m for a delay"));
    }
    let local = local_time(&text, now.datetime()).ok_or(SPELLINGS)?;
    let spelled = local.strftime("%Y-%m-%dT%H:%M");
    match now.time_zone().to_ambiguous_timestamp(local).offset() {
        AmbiguousOffset::Unambiguous { offset } => offset.to_timestamp(local).map_err(|error| error.to_string()),
        AmbiguousOffset::Gap { .. } => {
            Err(format!("the clocks skip {spelled} in your time zone; choose an earlier or later time"))
        }
        AmbiguousOffset::Fold { before, after } => {
            Err(format!("{spelled} comes twice in your time zone; write {spelled}{before} or {spelled}{after}"))
        }
    }
}

fn local_time(text: &str, now: DateTime) -> Option<DateTime> {
    if text.contains('t')
        && let Ok(exact) = text.parse()
    {
        return Some(exact);
    }
    let words: Vec<&str> = text.split_whitespace().filter(|word| *word != "at").collect();
    let (days, clock): (Vec<&str>, Vec<&str>) = words.iter().partition(|word| day(word, now.date()).is_some());
    let time = if clock.is_empty() { None } else { Some(time_of_day(&clock.concat())?) };
    let (date, repeats_in) = match days[..] {
        [] if time.is_some() => (now.date(), Some(1)),
        [word] => day(word, now.date())?,
        _ => return None,
    };
    // The midnight that people mean by "friday midnight" is the one that ends the day.
    let date = if clock == ["midnight"] && !days.is_empty() { date.tomorrow().ok()? } else { date };
    let local = date.to_datetime(time.unwrap_or(Time::midnight()));
    repeats_in.filter(|_| local <= now).map_or(Some(local), |days| local.checked_add(days.days()).ok())
}

/// With the number of days after which the word means another day, if it does.
fn day(word: &str, today: Date) -> Option<(Date, Option<i32>)> {
    match word {
        "today" => Some((today, None)),
        "tomorrow" => Some((today.tomorrow().ok()?, None)),
        _ if word.len() == 10 && word.contains('-') => Some((word.parse().ok()?, None)),
        _ => {
            let names = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
            let number = names.iter().position(|name| word.len() >= 3 && name.starts_with(word))?;
            let weekday = Weekday::from_monday_zero_offset(number as i8).ok()?;
            Some((today.yesterday().ok()?.nth_weekday(1, weekday).ok()?, Some(7)))
        }
    }
}

fn time_of_day(text: &str) -> Option<Time> {
    let text = match text {
        "noon" => "12:00",
        "midnight" => "0:00",
        text => text,
    };
    let half =
        [("am", 0), ("pm", 12)].into_iter().find_map(|(suffix, hours)| Some((text.strip_suffix(suffix)?, hours)));
    let numbers: Option<Vec<i8>> =
        half.map_or(text, |(clock, _)| clock).split(':').map(|number| number.parse().ok()).collect();
    let (hour, minute, second) = match numbers?[..] {
        [hour] if half.is_some() => (hour, 0, 0),
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let hour = half.map_or(Some(hour), |(_, hours)| (1..=12).contains(&hour).then_some(hour % 12 + hours))?;
    Time::new(hour, minute, second, 0).ok()
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;

    /// On a Wednesday at 14:00 in central Europe.
    fn at(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = jiff::civil::datetime(2030, 1, 2, 14, 0, 0, 0).to_zoned_datetime(zone.clone()).unwrap();
        parse_from(text, &now).map(|time| time.to_zoned_datetime(zone).strftime("%m-%d %H:%M").to_string())
    }

    #[test]
    fn spellings() {
        for (text, expected) in [
            ("tomorrow 3am", "01-03 03:00"),
            ("3 AM Tomorrow", "01-03 03:00"),
            ("tomorrow at 12am", "01-03 00:00"),
            ("18:00", "01-02 18:00"),
            ("9:30", "01-03 09:30"),
            ("12pm", "01-03 12:00"),
            ("midnight", "01-03 00:00"),
            ("today midnight", "01-03 00:00"),
            ("fri 9:30pm", "01-04 21:30"),
            ("wednesday noon", "01-09 12:00"),
            ("wed 15:00", "01-02 15:00"),
            ("2030-07-01 08:00", "07-01 08:00"),
            ("2030-07-01T08:00:00", "07-01 08:00"),
            ("2030-07-01T08:00:00Z", "07-01 10:00"),
            ("2030-07-01", "07-01 00:00"),
            ("+90m", "01-02 15:30"),
            ("now + 1h", "01-02 15:00"),
            ("in 2 days", "01-04 14:00"),
            ("now", "01-02 14:00"),
        ] {
            assert_eq!(at(text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn what_is_unclear_is_refused() {
        assert!(at("2030-03-31 02:30").unwrap_err().contains("skip"));
        let twice = at("2030-10-27 02:30").unwrap_err();
        assert!(twice.contains("2030-10-27T02:30+02 or 2030-10-27T02:30+01"), "{twice}");
        assert_eq!(at("2030-10-27T02:30+01").as_deref(), Ok("10-27 02:30"));
        for text in ["", "3", "13pm", "25:00", "tomorrow 3", "mon tue", "01/02/2030", "soon"] {
            assert!(at(text).is_err(), "{text}");
        }
    }
}
