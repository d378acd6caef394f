//! Fuzzes the parsers of user input: none may panic, and parsed values must round-trip through
//! text.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use anthill_fuzz::fuzz_text;

use crate::config::hours::Hours;
use crate::ids::address::Address;
use crate::ids::{JobId, Name, hosts};
use crate::job::pattern::PatternVars;
use crate::job::resources::{Array, Dependency};
use crate::job::slurm::SlurmCompat;
use crate::units;

fn round_trip<T: FromStr + Display + PartialEq + Debug>(seeds: &[&str]) {
    fuzz_text(seeds, |text| {
        let Ok(value) = text.parse::<T>() else { return false };
        assert_eq!(value.to_string().parse().ok(), Some(value));
        true
    });
}

#[test]
fn names_ids_addresses_and_hours() {
    round_trip::<Name>(&["node-01"]);
    round_trip::<JobId>(&["12", "12_3", "r7"]);
    round_trip::<Address>(&["head.example.org:7171", "[fd00::1]:7171", "10.0.0.1", "fd00::1"]);
    round_trip::<Hours>(&["mon-fri 18:00-08:00; sat-sun", "always"]);
}

#[test]
fn host_lists() {
    fuzz_text(&["n[01-12,20],gpu3", "r[1-2]n[8-11]"], |text| {
        let Ok(names) = hosts::parse(text) else { return false };
        assert_eq!(hosts::parse(&hosts::fold(&names)).ok(), Some(names));
        true
    });
}

#[test]
fn durations_sizes_and_instants() {
    let shown = |seconds: u64| units::format_duration(seconds as f64);
    fuzz_text(&["2h30m", "90s", "1y"], |text| units::parse_duration(text).map(shown).is_ok());
    fuzz_text(&["1-12:00:00", "4:00", "45", "2h"], |text| {
        units::parse_time_limit(text).map(shown).is_ok()
    });
    fuzz_text(&["1.5G", "100mb", "4GiB"], |text| {
        units::parse_size(text).map(units::format_size).is_ok()
    });
    let now = jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(jiff::tz::TimeZone::UTC);
    let instants = [
        "2027-03-01 14:00",
        "2027-03",
        "tomorrow 9:00",
        "friday 2pm",
        "-2h",
        "1798200000",
        "2027-03-01T14:00:00+01:00",
    ];
    fuzz_text(&instants, |text| units::parse_instant(text, &now).is_ok());
}

#[test]
fn arrays_dependencies_and_file_patterns() {
    fuzz_text(&["1,5,10-98:2%10"], |text| {
        text.parse::<Array>().inspect(|array| assert!(array.is_valid())).is_ok()
    });
    fuzz_text(&["ok:12,any:14_2"], |text| Dependency::parse_list(text).is_ok());
    let compat = SlurmCompat::default();
    let vars = PatternVars { slurm: Some(&compat), ..PatternVars::for_job(JobId::new(5)) };
    fuzz_text(&["%x-%4j-%A_%3a.out"], |text| !vars.expand(text).contains('%'));
}
