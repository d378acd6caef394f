//! Parses and formats durations, sizes and instants for users.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, Timestamp, ZonedDateTime};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// The longest duration that any interface accepts.
pub const MAX_DURATION_SECONDS: u64 = 100 * 366 * DAY;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    #[error("write a duration such as 90s, 2h30m or 2d, from one second to 100 years")]
    Duration,
    #[error("write a time limit such as 90s, 2h30m, 45 (minutes) or 1-12:00:00, above zero")]
    TimeLimit,
    #[error("write a size such as 512M, 1.5G or 4GiB, above zero")]
    Size,
    #[error(
        "write an instant such as \"2027-03-01 14:00\", \"tomorrow 9:00\", +10m, -2h or RFC 3339"
    )]
    Instant,
    #[error("a daylight-saving change skips or repeats that local time, so add its UTC offset")]
    AmbiguousInstant,
    #[error("write a time zone such as Europe/Berlin or UTC")]
    Zone,
}

/// Splits `1.5 GiB` into 1.5 and ` GiB`.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

/// Parses a duration such as `90s`, `2h30m` or `2 days` into seconds.
pub fn parse_duration(text: &str) -> Result<u64, UnitError> {
    let text = text.to_ascii_lowercase();
    let mut rest = text.trim();
    let mut seconds = 0.0;
    while !rest.is_empty() {
        let (count, tail) = leading_number(rest).ok_or(UnitError::Duration)?;
        let end = tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len());
        let unit = match &tail[..end] {
            "s" | "sec" | "secs" | "second" | "seconds" => 1,
            "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
            "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
            "d" | "day" | "days" => DAY,
            "w" | "week" | "weeks" => 7 * DAY,
            "y" | "year" | "years" => 365 * DAY,
            _ => return Err(UnitError::Duration),
        };
        seconds += count * unit as f64;
        rest = tail[end..].trim_start();
    }
    Some(seconds.round() as u64).filter(is_in_range).ok_or(UnitError::Duration)
}

fn is_in_range(seconds: &u64) -> bool {
    (1..=MAX_DURATION_SECONDS).contains(seconds)
}

/// Parses a time limit into seconds, from a duration or one of Slurm's six forms.
pub fn parse_time_limit(text: &str) -> Result<u64, UnitError> {
    let slurm = || {
        let number = |field: &str| field.parse::<u32>().ok().map(u64::from);
        let (days, clock) = match text.trim().split_once('-') {
            Some((days, clock)) => (Some(number(days)?), clock),
            None => (None, text.trim()),
        };
        let fields: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
        let units: &[u64] = match (days, fields.len()) {
            (None, 1 | 2) => &[MINUTE, 1],
            (_, 1..=3) => &[HOUR, MINUTE, 1],
            _ => return None,
        };
        let clock: u64 = fields.iter().zip(units).map(|(count, unit)| count * unit).sum();
        Some(days.unwrap_or(0) * DAY + clock).filter(is_in_range)
    };
    slurm().or_else(|| parse_duration(text).ok()).ok_or(UnitError::TimeLimit)
}

/// Parses a size such as `512M`, `1.5G`, `4GiB` or `100mb` into bytes. All units are powers of
/// 1024, and a bare number is MiB.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let text = text.trim().to_ascii_lowercase();
    let (count, unit) = leading_number(&text).ok_or(UnitError::Size)?;
    let power = match unit {
        "b" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "" | "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        "p" | "pb" | "pi" | "pib" => 5,
        _ => return Err(UnitError::Size),
    };
    let bytes = (count * 1024_f64.powi(power)).round();
    if (1.0..i64::MAX as f64).contains(&bytes) { Ok(bytes as u64) } else { Err(UnitError::Size) }
}

/// Parses an instant: RFC 3339, Unix seconds, a local time, `tomorrow 9:00`, `now`, `+10m` or
/// `-2h`.
pub fn parse_instant(text: &str, now: &ZonedDateTime) -> Result<Timestamp, UnitError> {
    let text = text.trim().to_ascii_lowercase();
    if let Ok(instant) = text.parse() {
        return Ok(instant);
    }
    // Unix seconds need nine digits or more, so that 20270301 is read as a date.
    if let Some(second) = text.parse().ok().filter(|&second: &i64| second >= 100_000_000) {
        return Timestamp::from_second(second).map_err(|_| UnitError::Instant);
    }
    let relative = text.strip_prefix("now").unwrap_or(&text).trim_start();
    if relative.is_empty() && !text.is_empty() {
        return Ok(now.timestamp());
    }
    if let Some(duration) = relative.strip_prefix(['+', '-']) {
        let seconds = parse_duration(duration).map_err(|_| UnitError::Instant)? as i64;
        let offset = if relative.starts_with('-') { -seconds } else { seconds };
        let shifted = now.timestamp().checked_add(SignedDuration::from_secs(offset));
        return shifted.map_err(|_| UnitError::Instant);
    }
    if let Some((first, _)) = whole_days(&text, now.date()) {
        return start_of_day(first, now);
    }
    let local = local_time(&text, now.date()).ok_or(UnitError::Instant)?;
    let instant = now.time_zone().to_ambiguous_timestamp(local).unambiguous();
    instant.map_err(|_| UnitError::AmbiguousInstant)
}

/// Parses the end of a period that was typed into a form. A day, a month or a year counts as part
/// of the period, so the result is the start of the next one. Anything else is read by
/// [`parse_instant`].
pub fn parse_inclusive_end(text: &str, now: &ZonedDateTime) -> Result<Timestamp, UnitError> {
    match whole_days(&text.trim().to_ascii_lowercase(), now.date()) {
        Some((first, length)) => {
            start_of_day(first.checked_add(length).map_err(|_| UnitError::Instant)?, now)
        }
        None => parse_instant(text, now),
    }
}

/// In some zones the clocks skip midnight. The day then starts at the first time that it has.
fn start_of_day(day: Date, now: &ZonedDateTime) -> Result<Timestamp, UnitError> {
    now.time_zone().to_ambiguous_timestamp(day.into()).compatible().map_err(|_| UnitError::Instant)
}

/// Parses an unambiguous date, such as `2027-12-31`, `31.12.2027` or `dec 31, 2027`.
fn date(text: &str) -> Option<Date> {
    // Dropping a leading minus would read the offset `-2027` as a year.
    let text = Some(text).filter(|text| !text.starts_with('-'))?;
    let words: Vec<&str> = text.split([' ', ',', '-', '/']).filter(|it| !it.is_empty()).collect();
    let text = words.join(" ");
    let formats = ["%Y %m %d", "%d.%m.%Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"];
    let mut dates = formats.iter().filter_map(|format| Date::strptime(format, &text).ok());
    // Count the words, because a space in a format also matches an empty string, so that `2027-12`
    // would be read as 2 January.
    dates.find(|date| date.year() > 999 && (words.len() == 3 || text.contains('.')))
}

/// Parses a day, a month or a year into its first day and its length.
fn whole_days(text: &str, today: Date) -> Option<(Date, Span)> {
    let is_weekday = |day: &Date| {
        text.len() >= 3 && day.strftime("%A").to_string().to_lowercase().starts_with(text)
    };
    let day = match text {
        "today" => Some(today),
        "tomorrow" => today.tomorrow().ok(),
        "yesterday" => today.yesterday().ok(),
        _ if text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit()) => text.parse().ok(),
        _ => date(text)
            .or_else(|| date(&format!("{text} {}", today.year())))
            .or_else(|| today.series(Span::new().days(1)).skip(1).take(7).find(is_weekday)),
    };
    let month = || date(&format!("{text}-01")).or_else(|| date(&format!("1 {text}")));
    day.zip(Some(Span::new().days(1)))
        .or_else(|| month().zip(Some(Span::new().months(1))))
        .or_else(|| date(&format!("{text}-01-01")).zip(Some(Span::new().years(1))))
}

/// Splits a sentence, such as a job's reason, after each word that is an RFC 3339 instant in UTC.
/// Each piece is the text before an instant, and the instant. The collector cannot know a reader's
/// time zone, so it writes instants that way for the command line and the pages to convert.
pub fn split_at_instants(text: &str) -> Vec<(&str, Option<Timestamp>)> {
    const LENGTH: usize = "2027-03-01T14:00:00Z".len();
    let mut pieces = Vec::new();
    let mut done = 0;
    for start in text.match_indices(' ').map(|(index, _)| index + 1) {
        let word = text.get(start..start + LENGTH).filter(|word| !word.contains(' '));
        if let Some(instant) = word.filter(|it| it.ends_with('Z')).and_then(|it| it.parse().ok()) {
            pieces.push((&text[done..start], Some(instant)));
            done = start + LENGTH;
        }
    }
    pieces.push((&text[done..], None));
    pieces
}

/// Returns a name for this machine's time zone that [`parse_zone`] accepts, if it has one.
pub fn own_zone_name() -> Option<String> {
    let name = TimeZone::system().iana_name().map(Into::into).or(std::env::var("TZ").ok());
    name.filter(|name| parse_zone(Some(name)).is_ok())
}

/// Parses a time zone name, such as `Europe/Berlin`, or a POSIX rule. The default is this machine's
/// zone.
pub fn parse_zone(name: Option<&str>) -> Result<TimeZone, UnitError> {
    let Some(name) = name.map(str::trim) else { return Ok(TimeZone::system()) };
    TimeZone::get(name).or_else(|_| TimeZone::posix(name)).map_err(|_| UnitError::Zone)
}

fn local_time(text: &str, today: Date) -> Option<DateTime> {
    if let Ok(local) = text.parse() {
        return Some(local);
    }
    // The time of day is the last word, or the last two if it ends in ` am` or ` pm`.
    let text = text.replace(" am", "am").replace(" pm", "pm");
    let (day, clock) = text.rsplit_once(' ').unwrap_or(("today", &text));
    let (day, length) = whole_days(day.trim_end_matches([' ', ',']), today)?;
    let day = Some(day).filter(|_| length.get_days() == 1)?;
    let clock = ["%H:%M:%S", "%H:%M", "%I:%M%P", "%I%P"]
        .iter()
        .find_map(|f| Time::strptime(f, clock).ok())?;
    Some(day.to_datetime(clock))
}

/// The power of 1024 that suits `bytes`, and its name.
pub fn size_unit(bytes: f64) -> (f64, &'static str) {
    let names = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
    let power = (1..names.len()).take_while(|&p| bytes >= 1024_f64.powi(p as i32)).count();
    (1024_f64.powi(power as i32), names[power])
}

/// Formats a size, such as `600 MiB` or `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    let (unit, name) = size_unit(bytes as f64);
    let count = bytes as f64 / unit;
    let digits = if count < 100.0 { format!("{count:.1}") } else { format!("{count:.0}") };
    format!("{} {name}", digits.strip_suffix(".0").unwrap_or(&digits))
}

/// Formats a duration with at most its two largest units: `50ms`, `12.3s`, `2h 30m`.
pub fn format_duration(seconds: f64) -> String {
    if seconds < 0.9995 {
        return format!("{:.0}ms", seconds * 1000.0);
    }
    if seconds < 59.95 {
        let digits = format!("{seconds:.1}");
        return format!("{}s", digits.strip_suffix(".0").unwrap_or(&digits));
    }
    let seconds = seconds.round() as u64;
    let ((large, large_name), (small, small_name)) = match seconds {
        DAY.. => ((DAY, "d"), (HOUR, "h")),
        HOUR.. => ((HOUR, "h"), (MINUTE, "m")),
        _ => ((MINUTE, "m"), (1, "s")),
    };
    match seconds % large / small {
        0 => format!("{}{large_name}", seconds / large),
        rest => format!("{}{large_name} {rest}{small_name}", seconds / large),
    }
}

/// Formats seconds as hours, with about three digits and no unit: `0.004`, `12.3`, `1234`.
pub fn format_hours(seconds: f64) -> String {
    let hours = seconds / HOUR as f64;
    let decimals =
        [100.0, 10.0, 1.0].iter().filter(|&&bound| hours != 0.0 && hours < bound).count();
    format!("{hours:.decimals$}")
}

/// Formats an energy, such as `850 J`, `1.2 Wh` or `3.4 kWh`.
pub fn format_energy(joules: f64) -> String {
    match joules / 3600.0 {
        ..1.0 => format!("{joules:.0} J"),
        watt_hours @ ..1000.0 => format!("{watt_hours:.1} Wh"),
        watt_hours => format!("{:.1} kWh", watt_hours / 1000.0),
    }
}

/// Formats a count with its noun, such as `1 CPU` or `2 CPUs`.
pub fn format_count(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Formats a name in at most `most` characters. The middle is cut, because the names of related
/// jobs and functions often differ only at the end.
pub fn format_name(name: &str, most: usize) -> String {
    let count = name.chars().count();
    if count <= most {
        return name.into();
    }
    let tail = name.chars().skip(count - most / 2);
    name.chars().take(most.saturating_sub(most / 2 + 1)).chain(['…']).chain(tail).collect()
}

/// Formats ascending numbers, such as ranks, as in `0-3,7`.
pub fn format_ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_keeps_both_ends() {
        assert_eq!(format_name("sweep-é-17", 10), "sweep-é-17");
        assert_eq!(format_name("sweep-é-170", 10), "swee…é-170");
        assert_eq!(format_name("sweep-é-170", 7), "swe…170");
    }

    #[test]
    fn time_limits_take_slurms_forms_and_durations() {
        for (text, seconds) in [
            ("45", 45 * MINUTE),
            ("4:00", 4 * MINUTE),
            ("120:0:0", 120 * HOUR),
            ("2-12", 2 * DAY + 12 * HOUR),
            ("3-00:00", 3 * DAY),
            ("1-02:03:04", DAY + 2 * HOUR + 3 * MINUTE + 4),
            ("90s", 90),
            (" 2H 30min ", 150 * MINUTE),
            ("1.5h", 90 * MINUTE),
        ] {
            assert_eq!(parse_time_limit(text), Ok(seconds), "{text}");
        }
    }

    #[test]
    fn an_unreadable_time_limit_is_never_unlimited() {
        for text in ["", "0", "soon", "1:2:3:4", "-5", "2h30", "1-", "99999999999d", "1e3s"] {
            assert_eq!(parse_time_limit(text), Err(UnitError::TimeLimit), "{text}");
        }
    }

    #[test]
    fn sizes_are_powers_of_1024() {
        for (text, bytes) in
            [("512M", 512 << 20), ("1.5G", 3 << 29), ("4 GiB", 4 << 30), ("100mb", 100 << 20)]
        {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        assert_eq!(parse_size("64"), Ok(64 << 20));
        for text in ["", "0", "-1G", "1,5G", "lots", "99999999P"] {
            assert_eq!(parse_size(text), Err(UnitError::Size), "{text}");
        }
    }

    #[test]
    fn instants_are_local_unless_they_say_otherwise() {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2027-03-01T12:00:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(berlin);
        for (text, utc) in [
            ("2027-03-01 14:00", "2027-03-01T13:00:00Z"),
            ("2027/3/1 9:05", "2027-03-01T08:05:00Z"),
            ("2027-03-01T14:00:00+02:00", "2027-03-01T12:00:00Z"),
            ("2027-07-01", "2027-06-30T22:00:00Z"),
            ("2027-7", "2027-06-30T22:00:00Z"),
            ("2027", "2026-12-31T23:00:00Z"),
            ("Tomorrow 9:00", "2027-03-02T08:00:00Z"),
            ("2 PM", "2027-03-01T13:00:00Z"),
            ("Monday 9:30am", "2027-03-08T08:30:00Z"),
            ("wed", "2027-03-02T23:00:00Z"),
            ("14:30", "2027-03-01T13:30:00Z"),
            ("+10m", "2027-03-01T12:10:00Z"),
            ("now-2h", "2027-03-01T10:00:00Z"),
            ("1798200000", "2026-12-25T12:00:00Z"),
            ("20270701", "2027-06-30T22:00:00Z"),
            ("1.7.2027", "2027-06-30T22:00:00Z"),
            ("July 1, 2027", "2027-06-30T22:00:00Z"),
            ("1 Jul 2027 9:30 pm", "2027-07-01T19:30:00Z"),
        ] {
            assert_eq!(parse_instant(text, &now), Ok(utc.parse().unwrap()), "{text}");
        }
        assert_eq!(parse_instant("2027-03-28 02:30", &now), Err(UnitError::AmbiguousInstant));
        for text in ["", "01/02/03", "01/02/2027", "later"] {
            assert_eq!(parse_instant(text, &now), Err(UnitError::Instant), "{text}");
        }
    }

    #[test]
    fn an_inclusive_end_takes_in_the_day_month_or_year_that_it_names() {
        let now =
            "2027-03-01T12:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(TimeZone::UTC);
        for text in ["2027-12-31", "31 December", "Dec 31", "2027-12", "december 2027", "2027"] {
            let end = "2028-01-01T00:00Z".parse().unwrap();
            assert_eq!(parse_inclusive_end(text, &now), Ok(end), "{text}");
        }
        assert_eq!(parse_inclusive_end("today", &now), parse_instant("tomorrow", &now));
        for text in ["2027-12-31 00:00", "2027-12-31T00:00Z", "now", "-2d", "1798200000", "soon"] {
            assert_eq!(parse_inclusive_end(text, &now), parse_instant(text, &now), "{text}");
        }
    }

    #[test]
    fn the_instants_in_a_sentence_are_found() {
        let pieces = split_at_instants("é until 2027-03-01T14:00:00Z, not 2027-13-01T14:00:00Z");
        let instant = "2027-03-01T14:00:00Z".parse().ok();
        assert_eq!(pieces, [("é until ", instant), (", not 2027-13-01T14:00:00Z", None)]);
    }

    #[test]
    fn a_day_whose_midnight_the_clocks_skip_starts_at_one() {
        let zone = TimeZone::posix("CST5CDT,M3.2.0/0,M11.1.0/1").unwrap();
        let now = Timestamp::UNIX_EPOCH.to_zoned_datetime(zone);
        assert_eq!(parse_instant("2027-03-14", &now), Ok("2027-03-14T05:00Z".parse().unwrap()));
    }

    #[test]
    fn sizes_and_durations_are_formatted_readably() {
        assert_eq!([0, 600 << 20, 3 << 29].map(format_size), ["0 B", "600 MiB", "1.5 GiB"]);
        assert_eq!(
            [0.0, 0.05, 10.0, 59.99, 9000.0].map(format_duration),
            ["0ms", "50ms", "10s", "1m", "2h 30m"]
        );
    }
}
