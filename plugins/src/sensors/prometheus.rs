//! Prometheus's text format, as sensors and jobs write it.
//!
//! Comments, types and timestamps are passed over: a value counts from when it is read, and a
//! counter is kept as the total that it is.

use std::borrow::Cow;

use anthill_protocol::metric::{self, SeriesKey};

/// For a series' name and labels together.
const MAX_KEY_BYTES: usize = 1000;

pub(crate) type Labels = Vec<(Cow<'static, str>, String)>;

/// Each line that is not blank or a comment, or why it cannot be read. NaN and the infinities are
/// values like any other.
pub fn lines(text: &str) -> impl Iterator<Item = Result<(SeriesKey, f64), String>> {
    let all = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let all =
        all.flat_map(|(line, number)| line.split('\r').map(move |part| (part.trim(), number)));
    all.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| sample(line).map_err(|why| format!("line {number}: {why}")))
}

fn sample(line: &str) -> Result<(SeriesKey, f64), &'static str> {
    let (name, labels, rest) = selector(line)?;
    let rest = rest.split('#').next().unwrap_or_default().trim_start();
    let mut words = rest.strip_prefix('=').unwrap_or(rest).split_whitespace();
    let value = words.next().and_then(number).ok_or("write a name, any labels and a number")?;
    // With a space between thousands, the rest of a number would pass for a timestamp.
    if words.next().is_some_and(|time| time.len() <= 3 || number(time).is_none())
        || words.next().is_some()
    {
        return Err("only a timestamp may follow the value");
    }
    Ok((SeriesKey::external(name.to_owned(), labels), value))
}

/// Takes a decimal comma, unless that could as well separate thousands.
pub(crate) fn number(text: &str) -> Option<f64> {
    match text.split_once(',') {
        Some((whole, fraction)) if fraction.len() != 3 || whole == "0" => {
            format!("{whole}.{fraction}").parse().ok()
        }
        _ => text.parse().ok(),
    }
}

/// A metric's name, its labels in order, and the rest of the text.
pub(crate) fn selector(text: &str) -> Result<(&str, Labels, &str), &'static str> {
    let end = text.find(|c: char| c.is_whitespace() || "{=".contains(c)).unwrap_or(text.len());
    let (name, rest) = text.split_at(end);
    if !metric::is_name(name) {
        return Err("a metric's name is letters, digits and underscores");
    }
    let (mut labels, mut rest) = (Labels::new(), rest.trim_start());
    if let Some(inside) = rest.strip_prefix('{') {
        rest = inside.trim_start();
        while !rest.starts_with('}') && text.len() - rest.len() <= MAX_KEY_BYTES {
            let (label, after) = rest.split_once('=').ok_or(r#"write labels as {name="value"}"#)?;
            let (label, (value, after)) = (label.trim(), label_value(after.trim_start())?);
            let is_repeated = labels.iter().any(|(other, _)| other == label);
            if !metric::is_name(label)
                || label.contains(':')
                || label.starts_with("__")
                || is_repeated
            {
                return Err("a label's name is letters, digits and underscores, and comes once");
            }
            labels.extend((!value.is_empty()).then(|| (label.to_owned().into(), value)));
            rest = after.trim_start().trim_start_matches(',').trim_start();
        }
        rest = rest.strip_prefix('}').unwrap_or(rest);
    }
    if text.len() - rest.len() > MAX_KEY_BYTES {
        return Err("a name and its labels may have 1,000 bytes");
    }
    labels.sort();
    Ok((name, labels, rest))
}

/// In either kind of quotes, or none.
fn label_value(text: &str) -> Result<(String, &str), &'static str> {
    let Some(quote) = text.chars().next().filter(|first| "\"'".contains(*first)) else {
        let (value, rest) = text.split_at(text.find([',', '}']).ok_or("a } is missing")?);
        return Ok((value.trim().into(), rest));
    };
    let (mut value, mut chars) = (String::new(), text[1..].chars());
    loop {
        match chars.next().ok_or("a closing quote is missing")? {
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
    fn a_bad_line_is_named_and_costs_no_other() {
        let text = "\u{feff}# HELP a x\r\n\r\n a{z=\"\\\"}\\n\", b=\"é\",} -1.5e3 1700000000000\r\n\
                    b 0,25\nloss=2\n9c 1\nd{x=\"1} 2\ne 1,000\nf 1 000\ng +Inf";
        let (good, bad): (Vec<_>, Vec<_>) = lines(text).partition(Result::is_ok);
        let good: Vec<_> = good.into_iter().flatten().collect();
        assert_eq!(good[0].0.labels, [("b".into(), "é".into()), ("z".into(), "\"}\n".into())]);
        let values: Vec<_> = good.iter().map(|(key, value)| (&*key.metric, *value)).collect();
        assert_eq!(values, [("a", -1500.0), ("b", 0.25), ("loss", 2.0), ("g", f64::INFINITY)]);
        let bad: Vec<_> = bad.into_iter().map(|why| why.unwrap_err()[..6].to_owned()).collect();
        assert_eq!(bad, ["line 6", "line 7", "line 8", "line 9"]);
    }

    #[test]
    fn a_backslash_that_escapes_nothing_is_kept() {
        let (_, labels, _) = selector(r#"a{p="SRV\APP\\x\"", q='it\'s'}"#).unwrap();
        assert_eq!(labels, [("p".into(), r#"SRV\APP\x""#.into()), ("q".into(), "it's".into())]);
    }

    #[test]
    fn a_name_with_its_labels_may_have_a_thousand_bytes() {
        let line = |bytes: usize| format!("a{{b=\"{}\"}} 1", "x".repeat(bytes - 7));
        assert!(sample(&line(MAX_KEY_BYTES)).is_ok());
        assert!(sample(&line(MAX_KEY_BYTES + 1)).is_err());
    }

    #[test]
    fn fuzzed_text_gives_good_names_or_none() {
        crate::mutation::fuzz_text(
            &["# TYPE a gauge\na{z=\"\\\"}\", b='é',c=3} -1.5e3 1700000000000\nb 0,25\n"],
            |text| {
                lines(text).flatten().for_each(|(key, _)| assert!(metric::is_name(&key.metric)));
                lines(text).all(|line| line.is_ok())
            },
        );
    }
}
