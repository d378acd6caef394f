//! Parses dates as Slurm prints them and as spreadsheets save them.

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time, date};

/// The spreadsheet serial numbers of the days from 1970 to 2100.
const SERIAL_DAYS: std::ops::Range<f64> = 25_569.0..73_051.0;
const TIME_FORMATS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%p", "%I:%M%p"];
/// Formats with a month name, in which the day and month cannot be confused. Separators have
/// already been replaced by spaces.
const NAMED_MONTH_FORMATS: [&str; 4] = ["%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum DateError {
    #[error("write the year first, as in 2027-03-01T14:00:00")]
    Unreadable,
    #[error(
        "it is not clear whether the day or the month comes first, so write the year first, as \
         in 2027-03-01T14:00:00"
    )]
    Ambiguous,
}

/// What a file's unambiguous dates, such as `25/04/2025`, have shown about whether the day or the
/// month comes first.
#[derive(Debug, Clone, Copy, Default)]
pub struct DateOrder {
    has_day_first: bool,
    has_month_first: bool,
}

/// A value parsed with the day first, and with the month first.
type Interpretations = [Option<DateTime>; 2];

impl DateOrder {
    pub(crate) fn learn(&mut self, text: &str) {
        let [day_first, month_first] = interpretations(text).map(|reading| reading.is_some());
        self.has_day_first |= day_first && !month_first;
        self.has_month_first |= month_first && !day_first;
    }

    pub(super) fn parse(self, text: &str) -> Result<DateTime, DateError> {
        match interpretations(text) {
            [None, None] => Err(DateError::Unreadable),
            [Some(only), None] | [None, Some(only)] => Ok(only),
            [Some(day_first), Some(month_first)] if day_first == month_first => Ok(day_first),
            [Some(day_first), Some(month_first)] => {
                match (self.has_day_first, self.has_month_first) {
                    (true, false) => Ok(day_first),
                    (false, true) => Ok(month_first),
                    _ => Err(DateError::Ambiguous),
                }
            }
        }
    }
}

fn interpretations(text: &str) -> Interpretations {
    if let Some(time) = from_serial(text) {
        return [Some(time); 2];
    }
    let Some((date, time)) = split(text) else { return [None; 2] };
    dates(date).map(|date| date.filter(|date| date.year() >= 1970).map(|it| it.to_datetime(time)))
}

/// Parses a spreadsheet serial date: the days since 1899-12-30. A whole number is rejected, since
/// it has lost its time of day or is not a date.
fn from_serial(text: &str) -> Option<DateTime> {
    if !text.contains(['.', ',']) {
        return None;
    }
    let days = text.replace(',', ".").parse().ok().filter(|days| SERIAL_DAYS.contains(days))?;
    let since = SignedDuration::from_secs((days * 86_400.0_f64).round() as i64);
    date(1899, 12, 30).at(0, 0, 0, 0).checked_add(since).ok()
}

/// Splits a value into its date and the time of day that follows.
fn split(text: &str) -> Option<(&str, Time)> {
    let (before_colon, _) = text.split_once(':')?;
    let date = before_colon.trim_end_matches(|c: char| c.is_ascii_digit());
    let clock = text[date.len()..].replace(char::is_whitespace, "");
    let time = TIME_FORMATS.iter().find_map(|format| Time::strptime(format, &clock).ok())?;
    Some((date.trim_end_matches(|c: char| !c.is_ascii_digit()), time))
}

fn dates(text: &str) -> [Option<Date>; 2] {
    let parts: Vec<&str> =
        text.split(|c: char| !c.is_alphanumeric()).filter(|part| !part.is_empty()).collect();
    let [first, second, last] = parts[..] else { return [None; 2] };
    let of = |year: &str, month: &str, day: &str| {
        Date::new(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?).ok()
    };
    if first.len() == 4 && first.parse::<u16>().is_ok() {
        return [of(first, second, last); 2];
    }
    // A two-digit year is after 2000, since Slurm was first released in 2002.
    let year = if last.len() == 2 { format!("20{last}") } else { last.into() };
    if text.contains(char::is_alphabetic) {
        let words = format!("{first} {second} {year}");
        return [NAMED_MONTH_FORMATS.iter().find_map(|it| Date::strptime(it, &words).ok()); 2];
    }
    if text.contains('.') {
        return [of(&year, second, first); 2];
    }
    // Reject a form like `25-04-13`, in which the year could be first.
    if last.len() == 2 && text.contains('-') {
        return [None; 2];
    }
    [of(&year, second, first), of(&year, first, second)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_with_one_reading_is_read() {
        for text in [
            "2025-04-25T14:30:00",
            "2025/4/25 14:30",
            "25.04.2025 14:30",
            "25.4.25, 14:30:00",
            "25/04/2025 14:30",
            "25-04-2025 14:30:00.000",
            "4/25/25 2:30 PM",
            "4/25/2025 2:30:00\u{202f}pm",
            "25-Apr-25 14:30",
            "April 25, 2025 14:30",
            "45772.604167",
            "45772,604167",
        ] {
            assert_eq!(DateOrder::default().parse(text), Ok(date(2025, 4, 25).at(14, 30, 0, 0)));
        }
        for text in ["2025-04-25", "45772", "25-04-13 14:30", "13/13/2025 14:30", "1.5", "14:30"] {
            assert_eq!(DateOrder::default().parse(text), Err(DateError::Unreadable), "{text}");
        }
    }

    #[test]
    fn the_other_dates_of_a_file_settle_the_order_unless_they_disagree() {
        let parse = |others: &[&str]| {
            let mut order = DateOrder::default();
            for text in others.iter() {
                order.learn(text);
            }
            order.parse("03/04/2025 10:00").map(|time| time.month())
        };
        assert_eq!(parse(&["25/04/2025 10:00"]), Ok(4));
        assert_eq!(parse(&["04/25/2025 10:00"]), Ok(3));
        assert_eq!(parse(&["04/04/2025 10:00", "25.04.2025 10:00"]), Err(DateError::Ambiguous));
        assert_eq!(parse(&["25/04/2025 10:00", "04/25/2025 10:00"]), Err(DateError::Ambiguous));
    }
}
