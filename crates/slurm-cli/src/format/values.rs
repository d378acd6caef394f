//! Parses and prints times, sizes and job states in Slurm's notation.

use anthill_protocol::job::JobState;
use anthill_protocol::job::JobState::*;
use anthill_protocol::units::{self, UnitError};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

/// Each job state, with Slurm's name and short code for it. Slurm shows a job on an unresponsive
/// node as running.
const STATES: [(JobState, &str, &str); 11] = [
    (Pending, "PENDING", "PD"),
    (Running, "RUNNING", "R"),
    (Unreachable, "RUNNING", "R"),
    (Suspended, "SUSPENDED", "S"),
    (Completed, "COMPLETED", "CD"),
    (Failed, "FAILED", "F"),
    (Cancelled, "CANCELLED", "CA"),
    (Timeout, "TIMEOUT", "TO"),
    (OutOfMemory, "OUT_OF_MEMORY", "OOM"),
    (NodeFail, "NODE_FAIL", "NF"),
    (Preempted, "PREEMPTED", "PR"),
];
/// Slurm's other states. They are accepted in filters, but no Anthill job is ever in one.
const OTHER_STATES: &str = "BF BOOT_FAIL CF CONFIGURING CG COMPLETING DL DEADLINE RD RESV_DEL_HOLD \
    RF REQUEUE_FED RH REQUEUE_HOLD RQ REQUEUED RS RESIZING RV REVOKED SE SPECIAL_EXIT SI SIGNALING \
    SO STAGE_OUT ST STOPPED";

pub(crate) fn state(state: JobState) -> (&'static str, &'static str) {
    STATES.iter().find(|(one, ..)| *one == state).map_or(("", ""), |&(_, name, code)| (name, code))
}

pub(crate) fn states(list: &str) -> Result<Vec<JobState>, String> {
    let mut states = Vec::new();
    for word in list.to_ascii_uppercase().split(',').map(str::trim) {
        let before = states.len();
        let named = STATES.iter().filter(|(_, name, code)| ["ALL", name, code].contains(&word));
        states.extend(named.map(|(state, ..)| state));
        if states.len() == before && !OTHER_STATES.split(' ').any(|other| other == word) {
            return Err(format!("{word} is not a job's state"));
        }
    }
    Ok(states)
}

/// Formats a duration as `sacct` does: `[DAYS-]HH:MM:SS`.
pub(crate) fn long_time(seconds: u64) -> String {
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    if seconds < 86400 { clock } else { format!("{}-{clock}", seconds / 86400) }
}

/// Formats a duration as `squeue` does: `[[DAYS-]H:]M:SS`.
pub(crate) fn short_time(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => long_time(seconds),
    }
}

pub(crate) fn cpu_time(seconds: f64) -> String {
    match (seconds * 1000.0) as u64 {
        ms @ 1..3_600_000 => format!("{:02}:{:02}.{:03}", ms / 60_000, ms / 1000 % 60, ms % 1000),
        ms => long_time(ms / 1000),
    }
}

/// Formats a size in the largest unit in which it is a multiple of one half: `200M`, `4G`, `1.50G`.
pub(crate) fn size(bytes: u64) -> String {
    let mut count = bytes.div_ceil(1 << 20) as f64;
    let mut units = "MGTP";
    while count >= 1024.0 && count % 512.0 == 0.0 && units.len() > 1 {
        (count, units) = (count / 1024.0, &units[1..]);
    }
    format!("{count:.*}{}", if count.fract() == 0.0 { 0 } else { 2 }, &units[..1])
}

/// Formats an instant, using `SLURM_TIME_FORMAT` if that holds a `strftime` format. Returns
/// `otherwise` for `None`.
pub(crate) fn time(at: Option<Timestamp>, otherwise: &str) -> String {
    let Some(at) = at.map(|at| at.to_zoned_datetime(TimeZone::system())) else {
        return otherwise.into();
    };
    let own = std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| format.contains('%'));
    let own = own.and_then(|format| jiff::fmt::strtime::format(format, &at).ok());
    own.unwrap_or_else(|| at.strftime("%FT%T").to_string())
}

/// Returns the current date and time, as `-l` prints them above a list.
pub(crate) fn date_line() -> String {
    ZonedDateTime::now().strftime("%a %b %d %T %Y").to_string()
}

/// Parses an instant in Slurm's forms or Anthill's. With `is_ahead`, a time of day that has already
/// passed means tomorrow.
pub(crate) fn instant(text: &str, is_ahead: bool) -> Result<Timestamp, UnitError> {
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
    fn times_and_sizes_are_printed_as_slurm_prints_them() {
        assert_eq!([61, 5460, 90061].map(short_time), ["1:01", "1:31:00", "1-01:01:01"]);
        assert_eq!([0.0, 61.25, 3600.5].map(cpu_time), ["00:00:00", "01:01.250", "01:00:00"]);
        assert_eq!(
            [200, 1500, 1536, 4096].map(|mib| size(mib << 20)),
            ["200M", "1500M", "1.50G", "4G"]
        );
    }

    #[test]
    fn slurm_instants_are_parsed() {
        let ahead = |text| instant(text, true).unwrap().as_second() - Timestamp::now().as_second();
        assert!(
            (3599..=3600).contains(&ahead("now+1hour")) && (59..=60).contains(&ahead("now+60"))
        );
        assert!((0..=25 * 3600).contains(&ahead("midnight")));
        assert_eq!(instant("03/01/27-14:00", false), instant("2027-03-01T14:00", false));
        assert!(instant("soon", true).is_err());
    }

    #[test]
    fn fuzzed_instants_are_read_or_refused() {
        let seeds =
            ["now+90", "now-2days", "03/01/27-14:00", "12/24", "teatime", "2027-03-01T14:00"];
        anthill_fuzz::fuzz_text(&seeds, |text| instant(text, true).is_ok());
    }
}
