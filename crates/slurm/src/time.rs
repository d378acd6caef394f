//! Parses and prints durations and instants in Slurm's notation.

use anthill_protocol::units::{self, UnitError};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

/// Parses `[DAYS-][HOURS:]MINUTES:SECONDS[.FRACTION]` into seconds.
pub(crate) fn parse_duration(text: &str) -> Option<f64> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts = clock.rsplit(':').map(|part| part.replace(',', ".").parse::<f64>().ok());
    let parts: Vec<f64> = parts.collect::<Option<_>>()?;
    let seconds: f64 = parts.iter().zip([1.0, 60.0, 3600.0]).map(|(n, unit)| n * unit).sum();
    let seconds = seconds + f64::from(days.parse::<u16>().ok()?) * 86400.0;
    ((2..=3).contains(&parts.len()) && (0.0..1e12).contains(&seconds)).then_some(seconds)
}

/// Formats a duration as `sacct` does: `[DAYS-]HH:MM:SS`.
pub fn long_time(seconds: u64) -> String {
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    if seconds < 86400 { clock } else { format!("{}-{clock}", seconds / 86400) }
}

/// Formats a duration as `squeue` does: `[[DAYS-]H:]M:SS`.
pub fn short_time(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => long_time(seconds),
    }
}

/// Formats CPU time as `sacct` does: `MM:SS.mmm` below an hour, and otherwise as [`long_time`].
pub fn cpu_time(seconds: f64) -> String {
    match (seconds * 1000.0) as u64 {
        ms @ 1..3_600_000 => format!("{:02}:{:02}.{:03}", ms / 60_000, ms / 1000 % 60, ms % 1000),
        ms => long_time(ms / 1000),
    }
}

/// Formats an instant, using `SLURM_TIME_FORMAT` if that holds a `strftime` format. Returns
/// `otherwise` for `None`.
pub fn format_instant(at: Option<Timestamp>, otherwise: &str) -> String {
    let Some(at) = at.map(|at| at.to_zoned_datetime(TimeZone::system())) else {
        return otherwise.into();
    };
    let own = std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| format.contains('%'));
    let own = own.and_then(|format| jiff::fmt::strtime::format(format, &at).ok());
    own.unwrap_or_else(|| at.strftime("%FT%T").to_string())
}

/// Returns the current date and time, as `-l` prints them above a list.
pub fn date_line() -> String {
    ZonedDateTime::now().strftime("%a %b %d %T %Y").to_string()
}

/// Parses an instant in Slurm's forms or Anthill's. With `is_ahead`, a time of day that has already
/// passed means tomorrow.
pub fn parse_instant(text: &str, is_ahead: bool) -> Result<Timestamp, UnitError> {
    let now = ZonedDateTime::now();
    let text = text.trim().to_ascii_lowercase();
    let named = [("midnight", "0:00"), ("noon", "12:00"), ("fika", "15:00"), ("teatime", "16:00")];
    let text =
        named.iter().find(|(name, _)| *name == text).map_or(text, |(_, time)| (*time).into());
    let (day, clock) = text.split_once('-').unwrap_or((&text, "0:00"));
    let normalized = match day.split('/').collect::<Vec<_>>()[..] {
        _ if text.starts_with("now") && text.ends_with(|c: char| c.is_ascii_digit()) => {
            format!("{text}s")
        }
        [month, day] if month.len() <= 2 => format!("{}-{month}-{day} {clock}", now.year()),
        [month, day, year] if month.len() <= 2 && year.len() == 2 => {
            format!("20{year}-{month}-{day} {clock}")
        }
        _ => text.clone(),
    };
    let at = units::parse_instant(&normalized, &now)?;
    match is_ahead
        && at < now.timestamp()
        && normalized.chars().all(|c| c.is_ascii_digit() || c == ':')
    {
        true => units::parse_instant(&format!("tomorrow {normalized}"), &now),
        false => Ok(at),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_printed_as_slurm_prints_them() {
        assert_eq!([61, 5460, 90061].map(short_time), ["1:01", "1:31:00", "1-01:01:01"]);
        assert_eq!([0.0, 61.25, 3600.5].map(cpu_time), ["00:00:00", "01:01.250", "01:00:00"]);
    }

    #[test]
    fn slurm_instants_are_parsed() {
        let ahead =
            |text| parse_instant(text, true).unwrap().as_second() - Timestamp::now().as_second();
        assert!(
            (3599..=3600).contains(&ahead("now+1hour")) && (59..=60).contains(&ahead("now+60"))
        );
        assert!((0..=25 * 3600).contains(&ahead("midnight")));
        assert_eq!(
            parse_instant("03/01/27-14:00", false),
            parse_instant("2027-03-01T14:00", false)
        );
        assert!(parse_instant("soon", true).is_err());
    }

    #[test]
    fn fuzzed_instants_are_read_or_refused() {
        let seeds =
            ["now+90", "now-2days", "03/01/27-14:00", "12/24", "teatime", "2027-03-01T14:00"];
        anthill_fuzz::fuzz_text(&seeds, |text| parse_instant(text, true).is_ok());
    }
}
