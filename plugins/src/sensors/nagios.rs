//! Parses a Nagios check's exit status and performance data, following the Monitoring Plugins
//! guidelines.

use anthill_protocol::telemetry::metric::{self, SeriesKey};

const MAX_ITEM_CHARS: usize = 200;

/// Unit prefixes, from kilo up.
const LARGE_PREFIXES: [&str; 8] = ["k", "m", "g", "t", "p", "e", "z", "y"];
/// Units that take an SI prefix, in lower case.
const ELECTRICAL: [(&str, &str); 5] = [
    ("wh", "check_watt_hours"),
    ("w", "check_watts"),
    ("v", "check_volts"),
    ("a", "check_amperes"),
    ("o", "check_ohms"),
];

/// 0 for no prefix, 1 for kilo, 2 for mega, and so on.
fn large_power(prefix: &str) -> Option<i32> {
    if prefix.is_empty() {
        return Some(0);
    }
    let index = LARGE_PREFIXES.iter().position(|known| known.eq_ignore_ascii_case(prefix))?;
    Some(index as i32 + 1)
}

/// The metric and scale for a unit of data. `B` is bytes and `b` is bits. As in the Monitoring
/// Plugins, a `KB` is 1024 bytes.
fn data_unit(unit: &str) -> Option<(&'static str, f64)> {
    let prefix = unit.strip_suffix(['B', 'b'])?;
    let binary_prefix = prefix.strip_suffix(['i', 'I']);
    let power = large_power(binary_prefix.unwrap_or(prefix))?;
    let is_bytes = unit.ends_with('B');
    let base: f64 = if is_bytes || binary_prefix.is_some() { 1024.0 } else { 1000.0 };
    Some((if is_bytes { "check_bytes" } else { "check_bits" }, base.powi(power)))
}

/// The metric and scale for an electrical unit. Here `m` is milli and `M` is mega.
fn electrical_unit(unit: &str) -> Option<(&'static str, f64)> {
    let lower_case = unit.to_ascii_lowercase();
    ELECTRICAL.into_iter().find_map(|(symbol, metric)| {
        let power = match &unit[..lower_case.strip_suffix(symbol)?.len()] {
            "n" => -3,
            "u" => -2,
            "m" => -1,
            // Reject units that only look electrical. `Pa` is pascals, and a prefix with a
            // lower-case `o`, as in `Mo`, is a French unit of bytes and not ohms.
            "P" => return None,
            prefix if !prefix.is_empty() && unit.ends_with('o') => return None,
            prefix => large_power(prefix)?,
        };
        Some((metric, 1000_f64.powi(power)))
    })
}

/// The metric for a unit, and the value in that metric's base unit. The units are Icinga 2's.
fn convert(value: f64, unit: &str) -> (&'static str, f64) {
    let (metric, factor) = match unit {
        "c" => ("check_total", 1.0),
        "%" => ("check_ratio", 0.01),
        "C" | "°C" => ("check_celsius", 1.0),
        "F" | "°F" => return ("check_celsius", (value - 32.0) / 1.8),
        "K" => return ("check_celsius", value - 273.15),
        "m" => ("check_seconds", 60.0),
        "h" => ("check_seconds", 3600.0),
        "d" => ("check_seconds", 86_400.0),
        _ => match &*unit.to_ascii_lowercase() {
            "s" => ("check_seconds", 1.0),
            "ms" => ("check_seconds", 1e-3),
            "us" => ("check_seconds", 1e-6),
            "ns" => ("check_seconds", 1e-9),
            _ => data_unit(unit).or_else(|| electrical_unit(unit)).unwrap_or(("check_value", 1.0)),
        },
    };
    (metric, value * factor)
}

/// Extracts the performance data: what follows a `|` on the first line, and everything after the
/// first `|` on any later line.
fn performance_data(output: &str) -> String {
    let (first, rest) = output.split_once('\n').unwrap_or((output, ""));
    [first, rest].map(|part| part.split_once('|').map_or("", |(_, data)| data)).join(" ")
}

pub(super) fn series(check: &str, status: i32, output: &str) -> Vec<(SeriesKey, f64)> {
    let key =
        |metric: &'static str| SeriesKey::external(metric, Vec::new()).with_label("check", check);
    let mut all = vec![(key(metric::CHECK_STATUS), status.into())];
    let data = performance_data(output);
    let mut rest = &*data;
    while let Some((item, after)) = rest.split_once('=') {
        let (figures, later) = after.split_once(char::is_whitespace).unwrap_or((after, ""));
        let measured = figures.split(';').next().unwrap_or_default();
        let digits = measured.trim_end_matches(|c: char| !c.is_ascii_digit() && c != '.');
        let item = item.trim().trim_matches('\'').replace("''", "'");
        // A value of `U` means that the check could not determine it.
        let value = digits.replace(',', ".").parse::<f64>().ok();
        all.extend(value.map(|value| {
            let (metric, value) = convert(value, &measured[digits.len()..]);
            (key(metric).with_label("item", format!("{item:.MAX_ITEM_CHARS$}")), value)
        }));
        rest = later;
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_of_data_is_read_in_base_units() {
        let output = "DISK WARNING x=9 | /=2MB;5;9;0;10 'C: it''s'=50%\nlong y=8\ntext | t=1,5ms\nu=U n=-3\n";
        let found = series("disk", 1, output);
        let found: Vec<_> =
            found.iter().map(|(key, value)| (&*key.metric, key.label("item"), *value)).collect();
        assert_eq!(
            found,
            [
                ("check_status", None, 1.0),
                ("check_bytes", Some("/"), 2_097_152.0),
                ("check_ratio", Some("C: it's"), 0.5),
                ("check_seconds", Some("t"), 0.0015),
                ("check_value", Some("n"), -3.0),
            ]
        );
    }

    #[test]
    fn the_case_of_a_unit_decides_what_it_means() {
        for (measured, metric, wanted) in [
            ("45C", "check_celsius", 45.0),
            ("45c", "check_total", 45.0),
            ("212F", "check_celsius", 100.0),
            ("300K", "check_celsius", 26.85),
            ("8B", "check_bytes", 8.0),
            ("8b", "check_bits", 8.0),
            ("2kB", "check_bytes", 2048.0),
            ("2.GiB", "check_bytes", 2_147_483_648.0),
            ("2Mb", "check_bits", 2e6),
            ("2Kib", "check_bits", 2048.0),
            ("5mW", "check_watts", 0.005),
            ("5MW", "check_watts", 5e6),
            ("3kWh", "check_watt_hours", 3000.0),
            ("12V", "check_volts", 12.0),
            ("2m", "check_seconds", 120.0),
            ("2MS", "check_seconds", 0.002),
            ("7Pa", "check_value", 7.0),
            ("7Mo", "check_value", 7.0),
            ("7rpm", "check_value", 7.0),
        ] {
            let (key, value) = &series("any", 0, &format!("OK | x={measured};1;2"))[1];
            assert_eq!(key.metric, metric, "{measured}");
            assert!((value / wanted - 1.0).abs() < 1e-9, "{measured} gave {value}");
        }
    }

    #[test]
    fn fuzzed_output_keeps_its_status() {
        anthill_fuzz::fuzz_text(
            &["OK | /=2MB;5;9;0;10 'C: it''s'=50%\ntext | t=1,5ms\n"],
            |text| {
                let found = series("disk", 2, text);
                assert_eq!(found[0].1, 2.0);
                found.len() == 4
            },
        );
    }
}
