//! Parses Prometheus's text format, as sensors and jobs write it.
//!
//! Comments, types and timestamps are ignored: a value applies from when it is read, and a counter
//! is stored as its raw total.

use std::borrow::Cow;

use anthill_protocol::telemetry::metric::{self, SeriesKey};

/// The limit on a series' name and labels together.
const MAX_KEY_BYTES: usize = 1000;

pub type Labels = Vec<(Cow<'static, str>, String)>;

#[derive(Debug, thiserror::Error)]
pub enum SyntaxError {
    #[error("write a name, any labels and a number")]
    NoValue,
    #[error("only a timestamp may follow the value")]
    TextAfterValue,
    #[error("a metric's name may contain only letters, digits and underscores")]
    MetricName,
    #[error(
        "a label's name may contain only letters, digits and underscores, and may appear only once"
    )]
    LabelName,
    #[error(r#"write labels as {{name="value"}}"#)]
    NoLabelValue,
    #[error("a name and its labels may have at most 1,000 bytes")]
    TooLong,
    #[error("a }} is missing")]
    UnclosedBrace,
    #[error("a closing quote is missing")]
    UnclosedQuote,
}

#[derive(Debug, thiserror::Error)]
#[error("line {number}: {why}")]
pub struct LineError {
    number: usize,
    why: SyntaxError,
}

/// Parses each line that is not blank or a comment, or says why it is invalid. NaN and the
/// infinities are accepted as values.
pub fn parse_lines(text: &str) -> impl Iterator<Item = Result<(SeriesKey, f64), LineError>> {
    let all = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let all =
        all.flat_map(|(line, number)| line.split('\r').map(move |part| (part.trim(), number)));
    all.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| parse_sample(line).map_err(|why| LineError { number, why }))
}

fn parse_sample(line: &str) -> Result<(SeriesKey, f64), SyntaxError> {
    let (name, labels, rest) = parse_selector(line)?;
    let rest = rest.split('#').next().unwrap_or_default().trim_start();
    let mut words = rest.strip_prefix('=').unwrap_or(rest).split_whitespace();
    let value = words.next().and_then(number).ok_or(SyntaxError::NoValue)?;
    // Reject a timestamp of three digits or fewer. It is more likely the rest of a number whose
    // thousands are separated by spaces.
    if words.next().is_some_and(|time| time.len() <= 3 || number(time).is_none())
        || words.next().is_some()
    {
        return Err(SyntaxError::TextAfterValue);
    }
    Ok((SeriesKey::external(name.to_owned(), labels), value))
}

/// Parses a number. A decimal comma is accepted, unless it could also be a thousands separator.
pub(crate) fn number(text: &str) -> Option<f64> {
    match text.split_once(',') {
        Some((whole, fraction)) if fraction.len() != 3 || whole == "0" => {
            format!("{whole}.{fraction}").parse().ok()
        }
        _ => text.parse().ok(),
    }
}

/// Parses a metric's name and labels. Returns the name, the sorted labels, and the rest of the
/// text.
pub fn parse_selector(text: &str) -> Result<(&str, Labels, &str), SyntaxError> {
    let end = text.find(|c: char| c.is_whitespace() || "{=".contains(c)).unwrap_or(text.len());
    let (name, rest) = text.split_at(end);
    if !metric::is_valid_name(name) {
        return Err(SyntaxError::MetricName);
    }
    let mut labels = Labels::new();
    let mut rest = rest.trim_start();
    if let Some(inside) = rest.strip_prefix('{') {
        rest = inside.trim_start();
        while !rest.starts_with('}') && text.len() - rest.len() <= MAX_KEY_BYTES {
            let (label, after) = rest.split_once('=').ok_or(SyntaxError::NoLabelValue)?;
            let label = label.trim();
            let (value, after) = label_value(after.trim_start())?;
            let is_repeated = labels.iter().any(|(other, _)| other == label);
            if !metric::is_valid_name(label)
                || label.contains(':')
                || label.starts_with("__")
                || is_repeated
            {
                return Err(SyntaxError::LabelName);
            }
            labels.extend((!value.is_empty()).then(|| (label.to_owned().into(), value)));
            rest = after.trim_start().trim_start_matches(',').trim_start();
        }
        rest = rest.strip_prefix('}').unwrap_or(rest);
    }
    if text.len() - rest.len() > MAX_KEY_BYTES {
        return Err(SyntaxError::TooLong);
    }
    labels.sort();
    Ok((name, labels, rest))
}

/// Parses a label value in single quotes, double quotes or none.
fn label_value(text: &str) -> Result<(String, &str), SyntaxError> {
    let Some(quote) = text.chars().next().filter(|first| "\"'".contains(*first)) else {
        let (value, rest) = text.split_at(text.find([',', '}']).ok_or(SyntaxError::UnclosedBrace)?);
        return Ok((value.trim().into(), rest));
    };
    let mut value = String::new();
    let mut chars = text[1..].chars();
    loop {
        match chars.next().ok_or(SyntaxError::UnclosedQuote)? {
            '\\' => match chars.next() {
                Some('n') => value.push('\n'),
                Some(c) if c == '\\' || c == '"' || c == quote => value.push(c),
                // Any other backslash is text, as in a Windows path.
                other => value.extend(['\\'].into_iter().chain(other)),
            },
            c if c == quote => return Ok((value, chars.as_str())),
            c => value.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_line_is_reported_and_does_not_affect_the_others() {
        let text = "\u{feff}# HELP a x\r\n\r\n a{z=\"\\\"}\\n\", b=\"é\",} -1.5e3 1700000000000\r\n\
                    b 0,25\nloss=2\n9c 1\nd{x=\"1} 2\ne 1,000\nf 1 000\ng +Inf";
        let (good, bad): (Vec<_>, Vec<_>) = parse_lines(text).partition(Result::is_ok);
        let good: Vec<_> = good.into_iter().flatten().collect();
        assert_eq!(good[0].0.labels, [("b".into(), "é".into()), ("z".into(), "\"}\n".into())]);
        let values: Vec<_> = good.iter().map(|(key, value)| (&*key.metric, *value)).collect();
        assert_eq!(values, [("a", -1500.0), ("b", 0.25), ("loss", 2.0), ("g", f64::INFINITY)]);
        let bad: Vec<_> =
            bad.into_iter().map(|why| why.unwrap_err().to_string()[..6].to_owned()).collect();
        assert_eq!(bad, ["line 6", "line 7", "line 8", "line 9"]);
    }

    #[test]
    fn a_backslash_that_escapes_nothing_is_kept() {
        let (_, labels, _) = parse_selector(r#"a{p="SRV\APP\\x\"", q='it\'s'}"#).unwrap();
        assert_eq!(labels, [("p".into(), r#"SRV\APP\x""#.into()), ("q".into(), "it's".into())]);
    }

    #[test]
    fn a_name_with_its_labels_may_have_a_thousand_bytes() {
        let line = |bytes: usize| format!("a{{b=\"{}\"}} 1", "x".repeat(bytes - 7));
        assert!(parse_sample(&line(MAX_KEY_BYTES)).is_ok());
        assert!(parse_sample(&line(MAX_KEY_BYTES + 1)).is_err());
    }

    #[test]
    fn fuzzed_text_gives_good_names_or_none() {
        anthill_fuzz::fuzz_text(
            &["# TYPE a gauge\na{z=\"\\\"}\", b='é',c=3} -1.5e3 1700000000000\nb 0,25\n"],
            |text| {
                for (key, _) in parse_lines(text).flatten() {
                    assert!(metric::is_valid_name(&key.metric));
                }
                parse_lines(text).all(|line| line.is_ok())
            },
        );
    }
}
