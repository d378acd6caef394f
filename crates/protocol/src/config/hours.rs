//! Weekly time windows, such as `mon-fri 18:00-08:00; sat-sun`.

use std::fmt;
use std::str::FromStr;

use jiff::ZonedDateTime;
use serde::{Deserialize, Serialize};

use crate::ids::written_as_text;

const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MINUTES_PER_DAY: u32 = 24 * 60;
const MAX_WINDOWS: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum ParseHoursError {
    #[error("write days, hours or both, such as \"mon-fri 18:00-08:00; sat-sun\", or always")]
    Syntax,
    #[error(
        "it is unclear whether the hours also apply to the days before the comma; give those \
         days their own hours, or put ; after them to mean whole days"
    )]
    Ambiguous,
}

/// A set of weekly windows in wall-clock time. An empty set means the whole week.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Hours(Vec<WeeklyWindow>);

/// A range of days and a range of minutes. A window that crosses midnight belongs to the day on
/// which it begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct WeeklyWindow {
    days: (u32, u32),
    minutes: Option<(u32, u32)>,
}

impl WeeklyWindow {
    fn contains(self, day: u32, minute: u32) -> bool {
        let (first, last) = self.days;
        let begins_on = |day: u32| (day + 7 - first) % 7 <= (last + 7 - first) % 7;
        match self.minutes.unwrap_or((0, MINUTES_PER_DAY)) {
            (from, to) if from < to => begins_on(day) && (from..to).contains(&minute),
            (from, to) => begins_on(day) && minute >= from || begins_on(day + 6) && minute < to,
        }
    }
}

impl Hours {
    pub fn contains(&self, at: &ZonedDateTime) -> bool {
        let day = at.weekday().to_monday_zero_offset() as u32;
        let minute = 60 * at.hour() as u32 + at.minute() as u32;
        self.0.is_empty() || self.0.iter().any(|window| window.contains(day, minute))
    }
}

fn days(text: &str) -> Option<(u32, u32)> {
    let day = |word: &str| {
        let word = word.trim().trim_end_matches('.');
        let is_meant = |name: &&str| name.starts_with(word) || word.strip_suffix('s') == Some(name);
        DAYS.iter().position(is_meant).filter(|_| word.len() >= 2).map(|day| day as u32)
    };
    match text.trim().trim_end_matches(':') {
        "" | "daily" => Some((0, 6)),
        "weekdays" => Some((0, 4)),
        "weekend" | "weekends" => Some((5, 6)),
        text => text.split_once('-').or(Some((text, text))).and_then(|(a, b)| day(a).zip(day(b))),
    }
}

fn minute(text: &str) -> Option<u32> {
    let text = text.trim();
    let (clock, half) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (hour, minute) = clock.trim().split_once([':', '.']).unwrap_or((clock.trim(), "0"));
    let hour = hour.parse::<u8>().ok()?;
    let minute = minute.parse::<u8>().ok().filter(|&n| n < 60)?;
    let hour = match (half, hour) {
        ("" | "h", _) => hour,
        ("am", 1..=12) => hour % 12,
        ("pm", 1..=12) => hour % 12 + 12,
        _ => return None,
    };
    Some(60 * u32::from(hour) + u32::from(minute)).filter(|&minute| minute <= MINUTES_PER_DAY)
}

fn window(text: &str) -> Option<WeeklyWindow> {
    let (named, clock) =
        text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len()));
    let minutes = match clock.split_once('-') {
        None if clock.is_empty() => None,
        range => Some((minute(range?.0)? % MINUTES_PER_DAY, minute(range?.1)?)),
    };
    Some(WeeklyWindow { days: days(named)?, minutes })
}

impl FromStr for Hours {
    type Err = ParseHoursError;

    fn from_str(text: &str) -> Result<Self, ParseHoursError> {
        let text = text.to_lowercase().replace('–', "-").replace(" to ", "-");
        if text.trim() == "always" {
            return Ok(Self::default());
        }
        let mut all = Vec::new();
        for part in text.split([';', '\n']) {
            let items = part.split(',').filter(|item| !item.trim().is_empty());
            let mut last: Option<WeeklyWindow> = None;
            for item in items {
                let mut one = window(item).ok_or(ParseHoursError::Syntax)?;
                if last.is_some_and(|last| last.minutes.is_none()) && one.minutes.is_some() {
                    return Err(ParseHoursError::Ambiguous);
                }
                if item.trim_start().starts_with(|c: char| c.is_ascii_digit()) {
                    one.days = last.map_or(one.days, |last| last.days);
                }
                all.push(*last.insert(one));
            }
        }
        (1..=MAX_WINDOWS).contains(&all.len()).then_some(Self(all)).ok_or(ParseHoursError::Syntax)
    }
}

impl fmt::Display for Hours {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = |&WeeklyWindow { days: (first, last), minutes }: &WeeklyWindow| {
            let name = |day: u32| &DAYS[day as usize][..3];
            let clock = |minute: u32| format!("{:02}:{:02}", minute / 60, minute % 60);
            let last = if first == last { String::new() } else { format!("-{}", name(last)) };
            let hours = minutes.map(|(from, to)| format!(" {}-{}", clock(from), clock(to)));
            format!("{}{last}{}", name(first), hours.unwrap_or_default())
        };
        match self.0.is_empty() {
            true => f.write_str("always"),
            false => f.write_str(&self.0.iter().map(written).collect::<Vec<_>>().join("; ")),
        }
    }
}

written_as_text!(Hours);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn informal_spellings_are_parsed() {
        let clean = "mon-fri 18:00-08:00; sat-sun";
        for text in [clean, "Weekdays 6pm to 8am, weekends", " MONDAY – Friday: 18-8.00 ;Sa-Su;"]
        {
            assert_eq!(text.parse::<Hours>().unwrap().to_string(), clean, "{text}");
        }
        let lunch: Hours = "tue 12-13, 18-24".parse().unwrap();
        assert_eq!(lunch.to_string(), "tue 12:00-13:00; tue 18:00-24:00");
        for text in ["", "s", "mon 18", "25-3", "13pm-2", "mon-", "mon,wed 18-8"] {
            assert!(text.parse::<Hours>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_overnight_window_belongs_to_its_starting_day() {
        let hours: Hours = "fri-mon 18-8".parse().unwrap();
        // 2027-03-01 is a Monday.
        for (at, is_within) in [
            ("01T07:59", true),
            ("01T08:00", false),
            ("01T18:00", true),
            ("02T07:00", true),
            ("02T19:00", false),
            ("05T07:00", false),
        ] {
            let at = format!("2027-03-{at}[UTC]").parse().unwrap();
            assert_eq!(hours.contains(&at), is_within, "{at}");
        }
    }
}
