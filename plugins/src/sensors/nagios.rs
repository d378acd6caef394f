//! A Nagios check's exit status and performance data, as the Monitoring Plugins' guidelines have them.

use anthill_protocol::metric::SeriesKey;

const MAX_ITEM_CHARS: usize = 200;

/// The metric for a unit, and what one of that unit is in it.
fn unit(text: &str) -> (&'static str, f64) {
    let text = text.to_ascii_lowercase().replace("ib", "b");
    let power = ["b", "kb", "mb", "gb", "tb", "pb"].iter().position(|size| *size == text);
    match (&*text, power) {
        (_, Some(power)) => ("check_bytes", 1024_f64.powi(power as i32)),
        ("s", _) => ("check_seconds", 1.0),
        ("ms", _) => ("check_seconds", 1e-3),
        ("us", _) => ("check_seconds", 1e-6),
        ("%", _) => ("check_ratio", 0.01),
        ("c", _) => ("check_total", 1.0),
        _ => ("check_value", 1.0),
    }
}

/// It follows a bar on the first line, and one on any later line, from which it goes on to the end.
fn performance_data(output: &str) -> String {
    let (first, rest) = output.split_once('\n').unwrap_or((output, ""));
    [first, rest].map(|part| part.split_once('|').map_or("", |(_, data)| data)).join(" ")
}

pub(super) fn series(check: &str, status: i32, output: &str) -> Vec<(SeriesKey, f64)> {
    let key = |metric: &'static str| SeriesKey::external(metric, Vec::new()).with("check", check);
    let (mut all, data) = (vec![(key("check_status"), status.into())], performance_data(output));
    let mut rest = &*data;
    while let Some((item, after)) = rest.split_once('=') {
        let (figures, later) = after.split_once(char::is_whitespace).unwrap_or((after, ""));
        let measured = figures.split(';').next().unwrap_or_default();
        let digits = measured.trim_end_matches(|c: char| !c.is_ascii_digit());
        let (metric, factor) = unit(&measured[digits.len()..]);
        let item = item.trim().trim_matches('\'').replace("''", "'");
        // `U` says that the check could not tell.
        let value = digits.replace(',', ".").parse::<f64>().ok();
        all.extend(value.map(|value| {
            (key(metric).with("item", format!("{item:.MAX_ITEM_CHARS$}")), value * factor)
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
    fn fuzzed_output_keeps_its_status() {
        crate::mutation::fuzz_text(
            &["OK | /=2MB;5;9;0;10 'C: it''s'=50%\ntext | t=1,5ms\n"],
            |text| {
                let found = series("disk", 2, text);
                assert_eq!(found[0].1, 2.0);
                found.len() == 4
            },
        );
    }
}
